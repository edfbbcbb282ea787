"""Writing surveys as GeoPackage, GeoParquet or CSV, for a command or a run's observations/."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.geo.geodesy import get_metres_per_unit
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.storage.atomic import check_writable, to_directory_name, write_file_atomically
from isdm_gis.storage.styles import write_point_style
from isdm_gis.storage.tables import GEOPACKAGE_OPTIONS, make_unique_name, write_csv
from isdm_gis.surveys.io.columns import RawTable, downcast_integers
from isdm_gis.surveys.io.coordinates import find_coordinate_columns
from isdm_gis.surveys.io.tables import PARQUET
from isdm_gis.surveys.operations.aggregate import DEFAULT_RADIUS, RecordSums, write_summary
from isdm_gis.surveys.operations.neighbors import MAX_RADIUS
from isdm_gis.surveys.table import COUNT_SUFFIX, Outcome, SurveyTable

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid

IDENTIFIERS = ("checklist_id", "survey_id", "gbif_id")
SUFFIXES = (".gpkg", ".parquet", ".geoparquet", ".csv")
WKB_POINT = np.dtype([("little_endian", "u1"), ("kind", "<u4"), ("x", "<f8"), ("y", "<f8")])
# Text that a number would not reproduce: 007, +44, 1E5, and more digits than a float holds.
IDENTIFIER_PATTERN = r"\s*(-?0\d|\+\d+\s*$|-?\d{16}|\d+[eE]\d+\s*$)"
IDENTIFIER_NAME = r"(?i).*(id|code|name|site|plot|tag|station|point|route|transect|survey|unit)s?"


def check_layer_output(
    path: Path,
    inputs: Iterable[Path | None],
    *,
    overwrite: bool,
    suffixes: tuple[str, ...] = SUFFIXES,
) -> None:
    """Refuse, before the work, a layer that could not or must not be written."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"the output {path.name} must end in one of {format_names(suffixes)}.")
    if path.exists() and any(value and path.samefile(value) for value in inputs):
        raise InputError(f"{path} is also an input, which would be lost. Choose another output.")
    check_writable([path], overwrite=overwrite)


def save_layer(
    path: Path,
    table: pd.DataFrame,
    points: Points | None,
    ledger: pd.DataFrame | None,
    *,
    overwrite: bool,
) -> None:
    """Write the layer, its style, and its ledger as NAME_ledger.csv: all of them or none."""
    check_layer_output(path, (), overwrite=overwrite)
    with write_file_atomically(path, overwrite=overwrite) as temporary_path:
        write_points(temporary_path, table, points)
        if ledger is not None:
            write_csv(ledger, temporary_path.with_name(f"{path.stem}_ledger.csv"))


def write_points(
    path: Path, table: pd.DataFrame, points: Points | None, styled_by: str | None = None
) -> None:
    """Write straight to `path`. The style shows `styled_by`, or else the first imported species."""
    table = table.rename(columns=str)
    if path.suffix.lower() == ".csv":
        write_csv(table if points is None else _add_coordinates(table, points), path)
        return
    if points is None:
        raise InputError(f"{path.name} needs points, and the table has none. Write a .csv.")
    _validate_unique_names(table.columns, path)
    geometry = make_unique_name("geometry", {*table.columns.str.lower()})
    columns = {name: _to_arrow_column(column) for name, column in table.items()}
    arrow = pa.table({**columns, geometry: _encode_wkb(points)})
    if path.suffix.lower() in PARQUET:
        _write_parquet(path, arrow, geometry, points)
    else:
        _write_geopackage(path, arrow, geometry, points)
    imported = (name for name in table.columns if name + COUNT_SUFFIX in table.columns)
    write_point_style(path, styled_by or next(imported, None))


def make_species_columns(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """Detections, then any counts and trials. What a survey does not tell is blank, never 0."""
    detections, others = {}, {}
    for species, outcome in outcomes.items():
        unknown = ~outcome.usable
        values = outcome.detections.astype(np.int32)
        detections[species] = pd.arrays.IntegerArray(values, unknown) if unknown.any() else values
        if outcome.counts is not None:
            counts = np.where(unknown, np.nan, outcome.counts)
            others[species + COUNT_SUFFIX] = downcast_integers(counts)
        if outcome.trials.max() > 1:
            others[f"{species}_trials"] = outcome.trials
    return detections | others


def write_observations(
    surveys: Mapping[str, SurveyTable], grid: Grid | None, directory: Path
) -> None:
    """Write each source's filtered and thinned records, and with a grid their summary raster.

    This writes straight into `directory`. A source without coordinates becomes a CSV.
    """
    directory.mkdir(parents=True, exist_ok=True)
    stems: list[str] = []
    for name, survey in surveys.items():
        stem = to_directory_name(name)
        stems.append(stem := f"{stem}_{len(stems) + 1}" if stem in stems else stem)
        points, outcomes = survey.points, survey.outcomes
        layer = directory / f"{stem}.{'csv' if points is None else 'gpkg'}"
        write_points(layer, _make_observation_table(survey), points, next(iter(outcomes), None))
        if grid is None or points is None or points.crs.is_engineering != grid.crs.is_engineering:
            continue
        if (grid.find_cells(points) >= 0).any():
            # Circles smaller than the cells would miss most records.
            cell = abs(grid.transform.a) * get_metres_per_unit(grid.crs)
            radius = float(np.clip(round(cell), DEFAULT_RADIUS, MAX_RADIUS))
            bands = RecordSums.from_outcomes(points, outcomes).on_grid(grid, radius)
            write_summary(directory / f"{stem}_summary.tif", grid, bands, radius)


def _make_observation_table(survey: SurveyTable) -> pd.DataFrame:
    """Where each record stands in its file, what is known of it as numbers, and its results."""
    raw = survey.raw
    valid = {
        str(name): column.array
        for name, column in raw.data.items()
        if (name in IDENTIFIERS or column.dtype.kind != "O" or column.dtype == "category")
        and not str(name).startswith("_")
    }
    columns = {
        f"{raw.row_unit}_in_file": raw.data.index.to_numpy(),
        **valid,
        **{str(name): column.array for name, column in survey.covariates.items()},
        **make_species_columns(survey.outcomes),
    }
    # Of names that differ only in case, the last stays: results before the file's own columns.
    return pd.DataFrame(dict({name.lower(): (name, v) for name, v in columns.items()}.values()))


def convert_column_types(raw: RawTable, output: Path) -> pd.DataFrame:
    """The cells to write to `output`, with identifiers unchanged.

    A CSV keeps all text but decimal commas. In a layer, columns of quantities become numbers.
    """
    _validate_unique_names(raw.data.columns, raw.path)
    table = raw.data.copy(deep=False)
    coordinates: tuple[str, ...] = ()
    with suppress(InputError):
        coordinates = find_coordinate_columns(raw)
    for name in table.select_dtypes("string"):
        if output.suffix.lower() == ".csv" and not table[name].str.contains(",").any():
            continue
        with suppress(InputError):
            raw.take(np.arange(min(len(raw), 50))).numbers(name, {})  # most text fails at once
            numbers = raw.numbers(name, {})
            is_quantity = name in coordinates or not _is_identifier(name, raw.text(name).dropna())
            if np.isfinite(numbers).any() and is_quantity:
                table[name] = downcast_integers(numbers)
    for name in table.select_dtypes("float"):
        if str(name).endswith(COUNT_SUFFIX):  # integers with blanks are read as floats
            table[name] = downcast_integers(table[name].to_numpy(float))
    return table


def _is_identifier(name: str, text: pd.Series) -> bool:
    """Whether numeric text is a label. 1.10 is one, except in a column of fixed precision."""
    if text.str.match(IDENTIFIER_PATTERN).any():
        return True
    if not text.str.contains(r"[.,]\d+0$").any():
        return False
    decimal_counts = text.str.replace(r"^.*[.,]|^[^.,]*$", "", regex=True).str.len()
    return decimal_counts.nunique() > 1 or bool(re.fullmatch(IDENTIFIER_NAME, name))


def _validate_unique_names(names: pd.Index, path: Path) -> None:
    """GeoPackage, like any SQL table, does not tell upper from lower case."""
    duplicates = names[
        (names.str.lower() if path.suffix.lower() == ".gpkg" else names).duplicated()
    ]
    if len(duplicates):
        raise InputError(
            f"{path.name} cannot have two columns called '{duplicates[0]}'. Rename one."
        )


def _add_coordinates(table: pd.DataFrame, points: Points) -> pd.DataFrame:
    """A CSV has no CRS, so it gets degrees unless it has them."""
    if points.crs.is_engineering:
        default = {"x": points.x, "y": points.y}
        return table if set(default) <= set(table.columns) else table.assign(**default)
    degrees = points.to_crs(LONGITUDE_LATITUDE)
    with suppress(InputError):
        raw = RawTable(table, Path())
        x, y = map(raw.numbers, find_coordinate_columns(raw))
        if np.allclose([x, y], [degrees.x, degrees.y], rtol=0, atol=1e-5, equal_nan=True):
            return table
    return table.assign(longitude=degrees.x, latitude=degrees.y)


def _to_arrow_column(column: pd.Series) -> pa.Array | pa.ChunkedArray:
    """A column in a type that every GIS reads."""
    if column.dtype.kind == "M" and column.dt.tz is None and column.equals(column.dt.normalize()):
        return pa.array(column).cast(pa.date32())
    try:
        values = pa.array(column)
    except pa.ArrowException:  # Python objects of mixed kinds
        values = pa.array(column.astype("string"))
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    return values.cast(pa.string()) if pa.types.is_null(values.type) else values


def _encode_wkb(locations: Points) -> pa.Array:
    """Points without a Python object each, which is many times faster."""
    points = np.ones(len(locations), WKB_POINT)
    points["x"], points["y"] = locations.x, locations.y
    valid = pa.array(np.isfinite(locations.x)).buffers()[1]
    kind = pa.binary(WKB_POINT.itemsize)
    fixed = pa.Array.from_buffers(kind, len(points), [valid, pa.py_buffer(points.view(np.uint8))])
    return fixed.cast(pa.binary())


def _write_parquet(path: Path, table: pa.Table, geometry: str, points: Points) -> None:
    from pyarrow.parquet import write_table

    column = {"encoding": "WKB", "geometry_types": ["Point"], "crs": points.crs.to_json_dict()}
    geo = {"version": "1.0.0", "primary_column": geometry, "columns": {geometry: column}}
    write_table(table.replace_schema_metadata({"geo": json.dumps(geo)}), path)


def _write_geopackage(path: Path, table: pa.Table, geometry: str, points: Points) -> None:
    from pyogrio.raw import write_arrow

    taken = {name.lower() for name in table.column_names}
    write_arrow(
        table,
        path,
        layer=f"_{path.stem}" if path.stem.lower().startswith(("gpkg", "sqlite_")) else path.stem,
        driver="GPKG",
        geometry_name=geometry,
        geometry_type="Point",
        crs=points.crs.to_wkt(),
        dataset_options=GEOPACKAGE_OPTIONS,
        layer_options={"FID": make_unique_name("fid", taken), "GEOMETRY_NAME": geometry},
    )
