"""The survey commands as Python functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import pandas as pd

from isdm_gis.surveys.io.columns import filter_rows
from isdm_gis.surveys.io.coordinates import read_points
from isdm_gis.surveys.io.export import save_layer
from isdm_gis.surveys.io.tables import make_point_layer, wrap_frame
from isdm_gis.surveys.operations.aggregate import RecordSums, add_sums, make_grid_around
from isdm_gis.surveys.operations.thin import thin_raw_table
from isdm_gis.surveys.read import import_download
from isdm_gis.surveys.settings import metres

if TYPE_CHECKING:
    import xarray as xr
    from geopandas import GeoDataFrame

    from isdm_gis.geo.grid import Grid

File = str | Path
Names = str | Sequence[str]


class Filters(TypedDict, total=False):
    """Keys of a project's source, with `within` (a file of polygons) and `bounds` (degrees)."""

    names: Mapping[str, int | str | Sequence[int | str]]
    years: int | tuple[int, int]
    season: tuple[str, str]
    keep: Mapping[str, Any]
    max_missing: float
    within: File
    bounds: tuple[float, float, float, float]


class Coordinates(TypedDict, total=False):
    """The columns and the CRS of a plain table's coordinates, where they are not the usual."""

    x: str
    y: str
    crs: str | int


def import_ebird(
    observations: File,
    sampling: File | None = None,
    *,
    species: Names,
    region: Names = (),
    default_filters: bool = True,
    presence_only: bool = False,
    same_download: bool = False,
    **filters: Unpack[Filters],
) -> GeoDataFrame:
    """Read an eBird Basic Dataset as zero-filled complete checklists.

    Parameters
    ----------
    observations, sampling : path
        The two files. Omit `sampling` if `observations` is the archive of both.
    species : str or sequence of str
        Common or scientific names.
    region : str or sequence of str
        eBird codes of countries, states or counties, such as "US-PA".
    default_filters : bool
        Keep stationary and travelling checklists under 300 minutes, 10 km and 10 observers.
    presence_only : bool
        Read `observations` alone, which gives no zeros.
    same_download : bool
        Skip the checks that the two files belong together.
    **filters
        `names`, `years`, `season`, `keep` and `max_missing` as in a project's source; `within`, a
        file of polygons; `bounds`, (west, south, east, north) in degrees.

    Returns
    -------
    GeoDataFrame
        One row a checklist, with a 0/1 column and NAME_count for each species. `attrs["ledger"]`
        lists the dropped records, as rows for `pandas.DataFrame`.
    """
    return _import_layer(
        "ebird",
        species,
        path=observations,
        sampling=sampling,
        region=region,
        default_filters=default_filters,
        presence_only=presence_only,
        same_download=same_download,
        **filters,
    )


def import_bbs(
    counts: File,
    routes: File,
    weather: File,
    *,
    species: Names,
    species_list: File | None = None,
    stops: File | None = None,
    route_lines: File | None = None,
    stops_crs: str | int | None = None,
    **filters: Unpack[Filters],
) -> GeoDataFrame:
    """Read the Breeding Bird Survey's 50-stop counts as zero-filled stops.

    Parameters
    ----------
    counts, routes, weather : path
        The 50-stop data (a file, zip or directory), Routes.csv and Weather.csv.
    species : str or sequence of str
        AOU codes, or names that `species_list` or `names` map to codes.
    species_list : path, optional
        SpeciesList.csv or SpeciesList.txt.
    stops, route_lines : path, optional
        The stops' coordinates, or the routes as lines. With neither, only stop 1 is used.
    stops_crs : str or int, optional
        The CRS of `stops`, if it is a table that is not in degrees.
    **filters
        `names`, `years`, `season`, `keep` and `max_missing` as in a project's source; `within`, a
        file of polygons; `bounds`, (west, south, east, north) in degrees.

    Returns
    -------
    GeoDataFrame
        One row a stop of an accepted run, with the species columns and ledger of `import_ebird`.
    """
    return _import_layer(
        "bbs",
        species,
        path=counts,
        routes=routes,
        weather=weather,
        species_list=species_list,
        stops=stops,
        route_lines=route_lines,
        stops_crs=stops_crs,
        **filters,
    )


def import_gbif(
    download: File,
    *,
    species: Names,
    max_uncertainty: str | float = "1km",
    unknown_uncertainty: Literal["keep", "drop"] = "keep",
    **filters: Unpack[Filters],
) -> GeoDataFrame:
    """Read the presences in a GBIF download.

    Parameters
    ----------
    download : path
        A simple download or a Darwin Core archive.
    species : str or sequence of str
        Accepted scientific names.
    max_uncertainty : str or float
        The largest coordinate uncertainty, with a unit ("1km") or in metres.
    unknown_uncertainty : {"keep", "drop"}
        The treatment of records that state no uncertainty.
    **filters
        `names`, `years`, `season`, `keep` and `max_missing` as in a project's source; `within`, a
        file of polygons; `bounds`, (west, south, east, north) in degrees.

    Returns
    -------
    GeoDataFrame
        One row a presence. A species' column is 1 on its own records and missing on the others.
    """
    limit = f"{metres(max_uncertainty):f}m"
    keys = {"max_uncertainty": limit, "unknown_uncertainty": unknown_uncertainty}
    return _import_layer("gbif", species, path=download, **keys, **filters)


def _import_layer(kind: str, species: Names, **keys: Any) -> GeoDataFrame:
    table, survey = import_download(kind, species, keys)
    assert survey.points is not None
    layer = make_point_layer(table, survey.points)
    layer.attrs["ledger"] = survey.ledger.to_frame().to_dict("records")
    return layer


def thin[Table: pd.DataFrame](
    records: Table,
    spacing: str | float = "1km",
    *,
    seed: int = 1,
    **coordinates: Unpack[Coordinates],
) -> Table:
    """Draw one record from each H3 hexagon, independently of row order and results.

    A drawn location keeps one record of each of its years, except in eBird and GBIF data.

    Parameters
    ----------
    records : DataFrame or GeoDataFrame
        One row a survey.
    spacing : str or float
        The target distance between hexagon centres, with a unit ("1km") or in metres.
    seed : int
        The same seed selects the same records.
    **coordinates
        `x`, `y` and `crs` of a DataFrame that lacks longitude and latitude columns.

    Returns
    -------
    DataFrame or GeoDataFrame
        The retained rows. `attrs` has the actual size under "hexagons", and the "ledger".
    """
    raw = wrap_frame(records)
    rows, hexagons, ledger = thin_raw_table(
        raw, read_points(raw, **coordinates), metres(spacing), seed
    )
    thinned = records[rows] if raw.geometry is not None else filter_rows(records, rows)
    thinned.attrs = {
        **records.attrs,
        "hexagons": {**vars(hexagons), "spacing_km": hexagons.spacing_km},
        "ledger": [*records.attrs.get("ledger", []), *ledger.to_frame().to_dict("records")],
    }
    return thinned


def summarize(
    records: pd.DataFrame,
    grid: Grid | xr.Dataset | None = None,
    *,
    species: Names | None = None,
    radius: str | float = "1000m",
    **coordinates: Unpack[Coordinates],
) -> xr.Dataset:
    """Sum the records within a radius of each cell's centre.

    Parameters
    ----------
    records : DataFrame or GeoDataFrame
        One row a survey.
    grid : Grid or xarray.Dataset, optional
        The default is 1-km cells over the records.
    species : str or sequence of str, optional
        Columns of detections or counts. The default is every imported species.
    radius : str or float
        The geodesic radius, with a unit ("1km") or in metres.
    **coordinates
        `x`, `y` and `crs` of a DataFrame that lacks longitude and latitude columns.

    Returns
    -------
    xarray.Dataset
        "checklists", and "NAME detections" and "NAME birds" by species, with dimensions (y, x).
    """
    from isdm_gis.geo.grid import Grid

    record_sums, radius_metres = _make_record_sums(records, species, coordinates), metres(radius)
    if grid is None:
        grid = make_grid_around(record_sums.points, radius_metres)
    cells = grid if isinstance(grid, Grid) else Grid.from_dataset(grid)
    return cells.to_dataset(record_sums.on_grid(cells, radius_metres)).assign_attrs(
        radius_metres=radius_metres
    )


def summarize_at[Table: pd.DataFrame](
    records: pd.DataFrame,
    points: Table,
    *,
    species: Names | None = None,
    radius: str | float = "1000m",
    **coordinates: Unpack[Coordinates],
) -> Table:
    """Sum the records within a radius of each point.

    Parameters
    ----------
    records : DataFrame or GeoDataFrame
        One row a survey.
    points : DataFrame or GeoDataFrame
        The centres. A DataFrame needs longitude and latitude columns.
    species : str or sequence of str, optional
        Columns of detections or counts. The default is every imported species.
    radius : str or float
        The geodesic radius, with a unit ("1km") or in metres.
    **coordinates
        `x`, `y` and `crs` of a DataFrame that lacks longitude and latitude columns.

    Returns
    -------
    DataFrame or GeoDataFrame
        `points`, with the variables of `summarize` as new columns.
    """
    sums = _make_record_sums(records, species, coordinates).around(
        read_points(wrap_frame(points)), metres(radius)
    )
    return add_sums(points, sums)


def _make_record_sums(
    records: pd.DataFrame, species: Names | None, coordinates: Coordinates
) -> RecordSums:
    raw = wrap_frame(records)
    names = [species] if isinstance(species, str) else species
    return RecordSums.from_raw_table(raw, read_points(raw, **coordinates), names)


def write_layer(records: pd.DataFrame, path: File, *, overwrite: bool = False) -> None:
    """Write points as a layer, with a QGIS style and any `attrs["ledger"]` beside it.

    Parameters
    ----------
    records : DataFrame or GeoDataFrame
        A DataFrame needs longitude and latitude columns.
    path : path
        Ends in .gpkg, .parquet or .csv.
    overwrite : bool
        Also replace a file that isdm did not write.
    """
    raw = wrap_frame(records)
    ledger = pd.DataFrame(records.attrs["ledger"]) if "ledger" in records.attrs else None
    save_layer(Path(path), raw.data, read_points(raw), ledger, overwrite=overwrite)
