"""isdm grid and isdm align."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from isdm_gis.cli.options import EXISTING_FILE, OUTPUT_FILE, overwrite_option, reporting
from isdm_gis.core.errors import InputError, add_error_context

# Some formats are directories: a file geodatabase, an ArcInfo grid, a set of tiles.
EXISTING = click.Path(exists=True, path_type=Path)
GRID_KEYS = ("region", "bounds", "like", "resolution", "crs")
FILE = "[NAME=]FILE"
# Beyond this, a model can hardly tell two covariates' effects apart.
HIGH_CORRELATION = 0.7


def add_grid_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(
        [
            click.option("--region", type=EXISTING, help="Polygons that the grid covers."),
            click.option(
                "--bounds",
                type=float,
                nargs=4,
                metavar="W S E N",
                help="Or the grid's extent in degrees.",
            ),
            click.option("--like", type=EXISTING, help="Or a raster whose cells the grid takes."),
            click.option("--resolution", help="A cell's side, as 1km (the default) or 0.5deg."),
            click.option("--crs", help="The grid's CRS. By default it is equal-area, or degrees."),
            click.option(
                "-o", "--output", type=OUTPUT_FILE, required=True, help="The GeoTIFF to write."
            ),
            overwrite_option,
        ]
    ):
        command = option(command)
    return command


def parse_keep_options(pairs: Iterable[str]) -> dict[str, list[str]] | None:
    """What repeated --keep FIELD=VALUE options ask for."""
    requested: dict[str, list[str]] = {}
    for pair in pairs:
        field, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--keep {pair}: write it as FIELD=VALUE, once for each value.")
        requested.setdefault(field.strip(), []).append(value.strip())
    return requested or None


def validate_geotiff_output(
    output: Path, inputs: Iterable[Path | None], *, overwrite: bool
) -> None:
    from isdm_gis.storage.atomic import check_writable

    if output.suffix.lower() not in (".tif", ".tiff"):
        raise InputError(f"--output {output}: the output is a GeoTIFF. End its name in .tif.")
    if output.exists() and any(map(output.samefile, filter(None, inputs))):
        raise InputError(f"--output {output} is also an input. Choose another name.")
    check_writable([output, output.with_suffix(".qml")], overwrite=overwrite)


@click.command()
@add_grid_options
@click.option("--variable", help="The variable of a NetCDF template with several.")
@click.option("--layer", help="The region's layer, in a file with several.")
@click.option(
    "--keep", multiple=True, metavar="FIELD=VALUE", help="Use only these features of the region."
)
@reporting
def grid(output: Path, overwrite: bool, keep: tuple[str, ...], **keys: Any) -> None:
    """Make a grid: a raster that is 1 in every cell that overlaps the region.

    \b
    isdm grid --region state.gpkg --resolution 1km -o grid.tif
    isdm grid --bounds -130 20 -50 65 --resolution 0.5deg -o grid.tif
    """
    from isdm_gis.geo.build import build_grid
    from isdm_gis.geo.raster.geotiff import write_raster
    from isdm_gis.geo.settings import GridSettings
    from isdm_gis.storage.atomic import write_file_atomically
    from isdm_gis.storage.styles import Style

    settings = GridSettings.parse({**keys, "keep": parse_keep_options(keep)})
    validate_geotiff_output(output, [settings.like], overwrite=overwrite)
    result = build_grid(settings)
    with write_file_atomically(output, overwrite=overwrite) as staging_path:
        write_raster(
            staging_path, result, {"region": result.mask * 1.0}, style=Style.sequential(0, 2)
        )
    click.echo(f"Wrote {output}: {result}.")


def _split_commas(
    context: click.Context, option: click.Parameter, text: str | None
) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split()


@click.command()
@click.argument("raster", nargs=-1, metavar=f"[{FILE}]...")
@add_grid_options
@click.option("--lines", multiple=True, metavar=FILE, help="Add the metres of these lines.")
@click.option("--distance", multiple=True, metavar=FILE, help="Add the metres to these features.")
@click.option("--expression", multiple=True, metavar="NAME=TEXT", help="Add a computed layer.")
@click.option("--recipes", type=EXISTING_FILE, help="Add the covariates of a project file.")
@click.option("--scenario", help="Replace layers as this scenario of the project file does.")
@click.option(
    "--years", type=int, nargs=2, metavar="FIRST LAST", help="Of recipes with {year}. Default: all."
)
@click.option("--table", type=OUTPUT_FILE, help="A CSV for ranges, gaps and correlations.")
@click.option("--derive", type=click.Choice(["mean", "majority", "slope"]), help="What to measure.")
@click.option(
    "--classes", callback=_split_commas, help="Take the fraction of these codes, as 41,42,43."
)
@click.option("--radius", help="Measure within this distance of a cell's centre, as 400m.")
@click.option("--band", help="A band's name or number.")
@click.option("--variable", help="A NetCDF variable.")
@click.option(
    "--time", callback=_split_commas, help="A date or a period, as 1999 or 1999-05,1999-07."
)
@click.option(
    "--combine", type=click.Choice(["mean", "sum", "min", "max"]), help="Join bands or files."
)
@click.option("--nodata", callback=_split_commas, help="Nodata values, or '' if all are real.")
@click.option("--fill", type=float, help="The value for nodata, before resampling.")
@click.option("--elevation-unit", type=click.Choice(["m", "ft"]), help="Of heights, for slope.")
@click.option("--source-crs", help="The files' true CRS, where theirs is missing or faulty.")
@click.option("--layer", help="The layer of a vector file with several.")
@click.option("--keep", multiple=True, metavar="FIELD=VALUE", help="Use only these features.")
@reporting
def align(
    output: Path,
    overwrite: bool,
    recipes: Path | None,
    scenario: str | None,
    years: tuple[int, int] | None,
    table: Path | None,
    **options: Any,
) -> None:
    """Put covariates on a grid, as one GeoTIFF with a named band for each.

    A FILE may be a directory, a zip archive or a quoted pattern of tiles. The options from --derive
    on apply to every file named here that can take them; --recipes gives each its own.

    \b
    isdm align elevation=dem.tif ppt.bil --like grid.tif -o covariates.tif
    isdm align forest=nlcd.tif --classes 41,42,43 --radius 400m --like grid.tif -o forest.tif
    isdm align --recipes project.toml -o covariates.tif --table covariates.csv
    """
    from isdm_gis.covariates.io import describe_layers, write_layers
    from isdm_gis.covariates.recipes import RecipeFile
    from isdm_gis.covariates.stack import build_layers, build_scenario_layers
    from isdm_gis.geo.build import build_grid
    from isdm_gis.geo.settings import GridSettings
    from isdm_gis.storage.atomic import check_writable, write_file_atomically

    project = RecipeFile.read(recipes) if recipes else None
    grid_keys = {key: value for key in GRID_KEYS if (value := options.pop(key))}
    settings = project.grid if project and not grid_keys else None
    if not (settings or grid_keys):
        raise InputError("say where the grid lies, with --region, --bounds or --like.")
    settings = settings or GridSettings.parse(grid_keys)
    covariates = _add_recipes(dict(project.covariates) if project else {}, options)
    if scenario and not project:
        raise InputError("--scenario names a scenario of a project file. Give it with --recipes.")
    replacements = project.get_scenario(scenario) if project and scenario else None
    all_recipes = [*covariates.values(), *(replacements or {}).values()]
    inputs = [settings.like, *(file for recipe in all_recipes for file in recipe.files)]
    validate_geotiff_output(output, inputs, overwrite=overwrite)
    if table and table.suffix.lower() != ".csv":
        raise InputError(f"--table {table}: the table is a CSV file. End its name in .csv.")
    check_writable(filter(None, [table]), overwrite=overwrite)

    if years and not 1000 <= years[0] <= years[1] <= 9999:
        raise InputError(f"--years {years[0]} {years[1]}: give four-digit years in order.")
    year_range = range(years[0], years[1] + 1) if years else None
    layers = build_layers(covariates, build_grid(settings), year_range)
    if replacements is not None:
        layers = build_scenario_layers(covariates, replacements, layers)
    with write_file_atomically(output, overwrite=overwrite) as staging_path:
        write_layers(layers, staging_path)
    rows = describe_layers(layers, layers.grid.mask)
    if table:
        _write_table(rows, table, overwrite=overwrite)
    click.echo("\n".join([f"Wrote {output}: {layers.grid}.", *_format_table(rows)]))


def _add_recipes(recipes: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Add the layers named on the command line, each with the options that its kind takes."""
    from isdm_gis.covariates.recipes import KEYS_BY_KIND, Recipe

    layers = [(kind, text) for kind in KEYS_BY_KIND for text in options.pop(kind)]
    options |= {"keep": parse_keep_options(options["keep"]), "crs": options.pop("source_crs")}
    provided = {key: value for key, value in options.items() if value is not None}
    for key in set(provided).difference(*(KEYS_BY_KIND[kind] for kind, _ in layers)):
        option = "source-crs" if key == "crs" else key.replace("_", "-")
        raise InputError(f"--{option} applies to no file named on the command line. Remove it.")
    for kind, text in layers:
        name, source = _parse_named_layer(kind, text)
        if name in recipes:
            raise InputError(f"two layers are called '{name}'. Name each, as NAME={source}.")
        keys = {key: value for key, value in provided.items() if key in KEYS_BY_KIND[kind]}
        with add_error_context(f"covariate '{name}'"):
            recipes[name] = Recipe.parse({kind: source, **keys})
    if not recipes:
        raise InputError("there is nothing to align. Name a raster, --lines or --recipes.")
    return recipes


def _parse_named_layer(kind: str, text: str) -> tuple[str, str]:
    name, equals, source = text.partition("=")
    if equals and (kind == "expression" or not Path(text).exists()):
        return name.strip(), source
    if kind == "expression" or (not Path(text).exists() and set(text) & set("*?[{")):
        raise InputError(f"'{text}' needs a name. Write it as 'NAME={text}'.")
    return Path(text).stem, text


def _write_table(rows: list[dict[str, Any]], path: Path, *, overwrite: bool) -> None:
    from isdm_gis.covariates.io import tabulate_rows
    from isdm_gis.storage.atomic import write_file_atomically
    from isdm_gis.storage.tables import write_csv

    with write_file_atomically(path, overwrite=overwrite) as staging_path:
        write_csv(tabulate_rows(rows), staging_path)


def _format_table(rows: list[dict[str, Any]]) -> list[str]:
    labels = [f"{row['covariate']} {row.get('year') or ''}".rstrip() for row in rows]
    width = max(map(len, ["covariate", *labels]))
    numbers = ("min", "mean", "max", "sd")
    lines = [f"{'covariate':{width}}{'gaps':>8}" + "".join(f"{key:>12}" for key in numbers)]
    for label, row in zip(labels, rows, strict=True):
        cells = ("" if math.isnan(row[key]) else f"{row[key]:.5g}" for key in numbers)
        figures = "".join(f"{cell:>12}" for cell in cells)
        lines.append(f"{label:{width}}{row['gap_share']:8.1%}{figures}".rstrip())
    rows = list({row["covariate"]: row for row in rows}.values())  # the last year of each
    for index, row in enumerate(rows):
        for other in (previous["covariate"] for previous in rows[:index]):
            if abs(r := row.get(f"r_{other}", 0)) >= HIGH_CORRELATION:
                lines.append(f"{other} and {row['covariate']} are correlated: r = {r:.2f}.")
    return lines
