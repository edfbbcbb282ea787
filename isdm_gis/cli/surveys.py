"""isdm import, isdm thin and isdm summarize."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from isdm_gis.cli.options import EXISTING_FILE, OUTPUT_FILE, overwrite_option, reporting
from isdm_gis.core.errors import InputError

if TYPE_CHECKING:
    from isdm_gis.geo.points import Points
    from isdm_gis.surveys.io.columns import RawTable
    from isdm_gis.surveys.operations.aggregate import RecordSums

DOWNLOAD = click.Path(exists=True, path_type=Path)
BOUNDS = {"<": "below", "<=": "at_most", ">": "above", ">=": "at_least"}
SHARED_OPTIONS = (
    click.option(
        "-s",
        "--species",
        multiple=True,
        required=True,
        help="A species, and the name of its column; repeat for more. NAME=OTHER,... looks for it "
        "under other names or codes.",
    ),
    click.option(
        "-o", "--output", required=True, type=OUTPUT_FILE, help=".gpkg, .parquet or .csv."
    ),
    click.option("--years", type=(int, int), metavar="FIRST LAST", help="Both are included."),
    click.option("--season", type=(str, str), metavar="MM-DD MM-DD", help="Both are included."),
    click.option(
        "--keep",
        multiple=True,
        metavar="CONDITION",
        help="Such as 'time<10' or 'protocol=Stationary,Area'; repeat for more.",
    ),
    click.option("--within", type=DOWNLOAD, help="Keep what lies in this layer's polygons."),
    click.option("--bounds", type=float, nargs=4, metavar="W S E N", help="Or in these degrees."),
    click.option("--max-missing", type=float, help="The share that may lack coordinates [0.1]."),
    overwrite_option,
)
RECORD_OPTIONS = (
    click.option("--layer", help="The layer or worksheet of RECORDS, if it has several."),
    click.option("--x", help="The column of longitude or easting, if its name is unusual."),
    click.option("--y", help="The column of latitude or northing."),
    click.option("--crs", help="The CRS of a table that is not in longitude and latitude."),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The mark, if 1,234 is in doubt."
    ),
    overwrite_option,
)


def _add_import_options(command: Callable[..., None]) -> Callable[..., None]:
    command = reporting(command)
    for option in reversed(SHARED_OPTIONS):
        command = option(command)
    return command


@click.group("import")
def import_group() -> None:
    """Turn a download into a layer: one row a survey, one 0/1 column a species.

    Each command prints what it dropped and why, and writes that beside the layer.
    """


@import_group.command()
@click.argument("path", metavar="EBD", type=DOWNLOAD)
@click.argument("sampling", type=DOWNLOAD, required=False)
@click.option("--region", multiple=True, help="An eBird code, such as US-PA; repeat for more.")
@click.option("--protocol", multiple=True, help="Repeat for more [Stationary and Traveling].")
@click.option("--max-duration", type=float, help="Keep under so many minutes [300].")
@click.option("--max-distance", type=float, help="Keep under so many km [10].")
@click.option("--max-observers", type=float, help="Keep under so many observers [10].")
@click.option("--default-filters/--no-default-filters", default=True, help="The four in brackets.")
@click.option("--presence-only", is_flag=True, help="Read EBD alone, which gives no zeros.")
@click.option("--same-download", is_flag=True, help="Skip the checks that the two files match.")
@_add_import_options
def ebird(protocol: tuple[str, ...], keep: tuple[str, ...], **keys: Any) -> None:
    """Zero-fill the complete checklists of an eBird Basic Dataset.

    EBD and SAMPLING are plain or gzipped. EBD alone may be the downloaded archive of both.
    """
    limits = {name: keys.pop(f"max_{name}") for name in ("duration", "distance", "observers")}
    conditions = [f"{name}<{limit}" for name, limit in limits.items() if limit is not None]
    if limits["duration"] is not None:
        conditions.append("duration>0")
    conditions += [f"protocol={name}" for name in protocol]
    _run("ebird", keep=(*conditions, *keep), **keys)


@import_group.command()
@click.argument("path", metavar="COUNTS", type=DOWNLOAD)
@click.option("--routes", required=True, type=EXISTING_FILE, help="Routes.csv.")
@click.option("--weather", required=True, type=EXISTING_FILE, help="Weather.csv.")
@click.option("--species-list", type=EXISTING_FILE, help="SpeciesList, to ask by name.")
@click.option("--stops", type=EXISTING_FILE, help="A table or layer of the stops' places.")
@click.option("--stops-crs", help="The CRS of that table, if it is not in degrees.")
@click.option("--route-lines", type=DOWNLOAD, help="Lines along which to place the stops.")
@_add_import_options
def bbs(**keys: Any) -> None:
    """Zero-fill the stops of the Breeding Bird Survey's accepted runs.

    COUNTS is a 50-stop file, or a zip or folder of them. Give a species by its AOU code, as
    "Wood Thrush=7550", or by name with --species-list. Without --stops or --route-lines, only
    stop 1 has a place.
    """
    _run("bbs", **keys)


@import_group.command()
@click.argument("path", metavar="DOWNLOAD", type=DOWNLOAD)
@click.option("--max-uncertainty", default="1km", show_default=True, help="Of the coordinates.")
@click.option(
    "--unknown-uncertainty",
    type=click.Choice(["keep", "drop"]),
    default="keep",
    show_default=True,
    help="For records that state none.",
)
@_add_import_options
def gbif(max_uncertainty: str, **keys: Any) -> None:
    """Read the presences in a GBIF simple download or Darwin Core archive.

    Give species by their scientific names.
    """
    from isdm_gis.surveys.settings import metres

    _run("gbif", max_uncertainty=f"{metres(max_uncertainty):f}m", **keys)


def _run(
    kind: str,
    species: tuple[str, ...],
    keep: tuple[str, ...],
    output: Path,
    overwrite: bool,
    **keys: Any,
) -> None:
    from isdm_gis.surveys.io.export import check_layer_output, save_layer
    from isdm_gis.surveys.read import import_download

    inputs = [value for value in keys.values() if isinstance(value, Path)]
    check_layer_output(output, inputs, overwrite=overwrite)
    names = dict(map(_parse_species_aliases, species))
    keys |= {"names": names, "keep": _build_conditions(keep)}
    table, survey = import_download(kind, list(names), keys)
    save_layer(output, table, survey.points, survey.ledger.to_frame(), overwrite=overwrite)
    click.echo(survey.ledger)
    for species_name, outcome in survey.outcomes.items():
        click.echo(f"{species_name}: {outcome.detections.sum():,} detections")
    click.echo(f"Wrote {output}")


def _parse_species_aliases(value: str) -> tuple[str, list[str]]:
    name, _, others = value.rpartition("=")
    if not name.strip():
        return value.strip(), [value]
    return name.strip(), [other.strip() for other in others.split(",")]


def _build_conditions(provided: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    keep: dict[str, dict[str, Any]] = {}
    for text in provided:
        match = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|<|>|==?)\s*(.+?)\s*", text)
        if not match:
            raise InputError(
                f"--keep '{text}' is not a condition. Write a column, one of < <= > >= =, and a "
                "value, such as 'duration<120'."
            )
        name, sign, value = match.groups()
        condition = keep.setdefault(name, {})
        if sign in BOUNDS:
            condition[BOUNDS[sign]] = value
        else:
            condition.setdefault("among", []).extend(part.strip() for part in value.split(","))
    return keep


def _add_record_options(command: Callable[..., None]) -> Callable[..., None]:
    command = reporting(command)
    for option in reversed(RECORD_OPTIONS):
        command = option(command)
    return click.argument("records", type=EXISTING_FILE)(command)


def _open(
    path: Path, layer: str | None = None, decimal: str | None = None, **coordinates: Any
) -> tuple[RawTable, Points]:
    from dataclasses import replace

    from isdm_gis.surveys.io.coordinates import read_points
    from isdm_gis.surveys.io.tables import open_table

    raw = replace(open_table(path, layer), decimal=decimal)
    return raw, read_points(raw, **coordinates)


@click.command()
@click.option("-o", "--output", required=True, type=OUTPUT_FILE, help=".gpkg, .parquet or .csv.")
@click.option("--spacing", default="1km", show_default=True, help="Between hexagons' centres.")
@click.option("--seed", default=1, show_default=True, help="Another seed keeps other records.")
@_add_record_options
def thin(
    records: Path, output: Path, spacing: str, seed: int, overwrite: bool, **options: Any
) -> None:
    """Keep one of RECORDS in each H3 hexagon.

    The draw depends on neither the rows' order nor their results. H3 has fixed sizes: the one
    nearest to --spacing is used, and reported. A drawn location keeps a record of each of its
    years, except in eBird and GBIF data.
    """
    from isdm_gis.surveys.io.export import check_layer_output, convert_column_types, save_layer
    from isdm_gis.surveys.operations.thin import thin_raw_table
    from isdm_gis.surveys.settings import metres

    check_layer_output(output, [records], overwrite=overwrite)
    size = metres(spacing)
    raw, points = _open(records, **options)
    rows, hexagons, ledger = thin_raw_table(raw, points, size, seed)
    table = convert_column_types(raw.take(rows), output)
    save_layer(output, table, points[rows], ledger.to_frame(), overwrite=overwrite)
    click.echo(f"{hexagons}\n{ledger}\nWrote {output}")


@click.command()
@click.option("-o", "--output", required=True, type=OUTPUT_FILE, help=".tif; with --at, a layer.")
@click.option(
    "-s",
    "--species",
    multiple=True,
    help="A column of detections or counts; repeat for more [every imported species].",
)
@click.option("--radius", default="1000m", show_default=True, help="On the ground.")
@click.option("--like", "--grid", type=EXISTING_FILE, help="A raster whose cells to use.")
@click.option("--region", type=EXISTING_FILE, help="Or polygons to cover [the records' extent].")
@click.option("--resolution", help="The size of the cells, without --like [1km].")
@click.option("--at", type=EXISTING_FILE, help="Sum around these points, instead of cells.")
@click.option("--at-crs", help="Their CRS, if they are a table that is not in degrees.")
@_add_record_options
def summarize(
    records: Path,
    output: Path,
    species: tuple[str, ...],
    radius: str,
    like: Path | None,
    region: Path | None,
    resolution: str | None,
    at: Path | None,
    at_crs: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Count the checklists, detections and birds within a radius of each cell or point."""
    from isdm_gis.surveys.io.export import SUFFIXES, check_layer_output
    from isdm_gis.surveys.operations.aggregate import RecordSums
    from isdm_gis.surveys.settings import metres

    cells = {"like": like, "region": region, "resolution": resolution}
    cells = {key: value for key, value in cells.items() if value}
    if at and cells:
        raise InputError(f"--at sums around points, so it does not go with --{next(iter(cells))}.")
    suffixes = SUFFIXES if at else (".tif", ".tiff")
    check_layer_output(output, [records, like, region, at], overwrite=overwrite, suffixes=suffixes)
    radius_metres = metres(radius)
    opened = _open(records, **options)
    record_sums = RecordSums.from_raw_table(*opened, species or None)
    if at:
        points = opened if at.samefile(records) else _open(at, crs=at_crs)
        _write_at_points(record_sums, radius_metres, *points, output, overwrite)
    else:
        _write_on_grid(record_sums, radius_metres, cells, output, overwrite)
    bands = ", ".join(["checklists", *record_sums.values])
    click.echo(f"Wrote {output}: {bands} within {radius_metres:g} m")


def _write_at_points(
    record_sums: RecordSums,
    radius: float,
    raw: RawTable,
    points: Points,
    output: Path,
    overwrite: bool,
) -> None:
    from isdm_gis.surveys.io.export import convert_column_types, save_layer
    from isdm_gis.surveys.operations.aggregate import add_sums

    table = add_sums(convert_column_types(raw, output), record_sums.around(points, radius))
    save_layer(output, table, points, None, overwrite=overwrite)


def _write_on_grid(
    record_sums: RecordSums, radius: float, cells: dict[str, Any], output: Path, overwrite: bool
) -> None:
    from isdm_gis.geo.build import build_grid
    from isdm_gis.geo.settings import GridSettings
    from isdm_gis.storage.atomic import write_file_atomically
    from isdm_gis.surveys.operations.aggregate import make_grid_around, write_summary

    if cells.keys() - {"resolution"}:
        grid = build_grid(GridSettings.parse(cells))
    else:
        grid = make_grid_around(record_sums.points, radius, **cells)
    bands = record_sums.on_grid(grid, radius)
    with write_file_atomically(output, overwrite=overwrite) as temporary_path:
        write_summary(temporary_path, grid, bands, radius)
