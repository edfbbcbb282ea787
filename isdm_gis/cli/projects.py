"""The commands that create, check, fit and map a project, and write its plans and reports."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from isdm_gis.cli.options import (
    EXISTING_FILE,
    OUTPUT_FOLDER,
    overwrite_option,
    reporting,
    show_statuses,
)

EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
# A file geodatabase is a directory.
VECTOR_DATA = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("directory", metavar="DIR", type=OUTPUT_FOLDER)
@overwrite_option
@reporting
def example(directory: Path, overwrite: bool) -> None:
    """Write a simulated project as DIR/project.toml.

    It has raw eBird, BBS and GBIF files, an atlas, rasters, and the true maps to compare with.
    DIR/metamodel/project.toml is a second one, with a future climate and sub-models.
    """
    from isdm_gis.example import write_example

    click.echo(f"Wrote {write_example(directory, overwrite)}")


def _project_options(command: Callable[..., None]) -> Callable[..., None]:
    output = click.option("-o", "--output", required=True, type=OUTPUT_FOLDER, help="A directory.")
    project = click.argument("project", type=EXISTING_FILE)
    scheduler = click.option(
        "--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster."
    )
    return project(output(overwrite_option(scheduler(reporting(command)))))


@click.command()
@_project_options
def run(project: Path, output: Path, **options: Any) -> None:
    """Do all that PROJECT asks: covariates, fits and maps."""
    _run(project, output, maps=True, **options)


@click.command()
@_project_options
def fit(project: Path, output: Path, **options: Any) -> None:
    """Fit each species of PROJECT to a fit.nc, without mapping."""
    _run(project, output, maps=False, **options)


def _run(project: Path, output: Path, **options: Any) -> None:
    from isdm_gis.workflow.commands.run import run_batch

    show_statuses(run_batch(project, output, **options).statuses)
    click.echo(f"Results are in {output}")


@click.command()
@_project_options
def validate(project: Path, output: Path, **options: Any) -> None:
    """Score PROJECT on records held out of its fits."""
    from isdm_gis.workflow.commands.validate import validate_project

    scores = validate_project(project, output, **options).scores
    click.echo(scores.round(4).to_string(index=False))
    click.echo(f"Results are in {output / 'validation.csv'}")


@click.command()
@_project_options
def compare(project: Path, output: Path, **options: Any) -> None:
    """Score ways of using PROJECT's sources, on the same held-out records."""
    from isdm_gis.workflow.commands.compare import compare_project

    comparison = compare_project(project, output, **options)
    shown = ["species", "variant", "brier", "auc", "log_score", "verdict", "description"]
    click.echo(comparison.scores[shown].round(4).to_string(index=False))
    for row in comparison.conclusions.itertuples():
        click.echo(f"{row.species}, against {row.reference}: {row.conclusion}")
    click.echo(f"Results are in {output / 'comparison.csv'}")


@click.command()
@click.argument("project", type=EXISTING_FILE)
@reporting
def check(project: Path) -> None:
    """Find the problems in PROJECT's inputs, and estimate its time and memory, without fitting."""
    from isdm_gis.modeling.cost import Cost
    from isdm_gis.workflow.commands.check import check_project

    table = check_project(project)
    click.echo(table.to_string(index=False))
    click.echo(f"No problems found. A run will take {Cost(**table.attrs)}.")


@click.command()
@click.argument("fit_file", metavar="FIT", type=EXISTING_FILE)
@click.option(
    "--covariates", type=EXISTING_FILE, help="A GeoTIFF of named bands; by default the run's."
)
@click.option("--baseline", type=EXISTING_FILE, help="Covariates to map the change from.")
@click.option("--table", type=EXISTING_FILE, help="Predict at its rows, instead of mapping.")
@click.option("--crs", help="Of the table's coordinates, if it differs from the sources'.")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    help="A directory for maps, or with --table a CSV file.",
)
@overwrite_option
@reporting
def predict(
    fit_file: Path,
    covariates: Path | None,
    baseline: Path | None,
    table: Path | None,
    crs: str | None,
    output: Path,
    overwrite: bool,
) -> None:
    """Map a saved FIT, or predict at the rows of a table."""
    if (table and baseline) or (crs and not table):
        raise click.UsageError("--baseline goes with maps, and --crs with --table.")
    from isdm_gis.workflow.commands.predict import predict_maps, predict_rows

    if table:
        predict_rows(fit_file, table, output, covariates, crs, overwrite=overwrite)
    else:
        predict_maps(fit_file, output, covariates, baseline, overwrite=overwrite)
    click.echo(f"Results are in {output}")


@click.command()
@click.argument("results", type=EXISTING_DIRECTORY)
@click.option("--units", type=VECTOR_DATA, help="Planning units, as polygons.")
@click.option("--units-layer", help="Their layer, if the file has several.")
@click.option("--id", help="The field that identifies a unit.")
@click.option("--cost", help="The field of a unit's cost; by default its area.")
@click.option("--hexagons", metavar="SIZE", help="Make the units: 5km wide, or 25km2, or 100ha.")
@click.option("--protected", type=VECTOR_DATA, help="Protected areas, as polygons.")
@click.option("--protected-layer", help="Their layer, if the file has several.")
@click.option("--species", multiple=True, help="Only this species; repeat for more.")
@click.option(
    "--threshold",
    type=float,
    help="The occupancy above which a cell is in the range. By default each species' own, at "
    "which its range is as large as its expected occupied area.",
)
@click.option(
    "--survey-detection",
    type=float,
    help="The probability that a new survey detects the species where it is present (default 1).",
)
@click.option(
    "--export",
    "exports",
    multiple=True,
    type=click.Choice(["marxan", "prioritizr", "zonation", "none"], case_sensitive=False),
    help="Repeat for more; by default all.",
)
@click.option(
    "--amount",
    type=click.Choice(["mean", "lower"]),
    help="Export the mean (the default), or the cautious lower end of the 95% interval.",
)
@click.option("--target", type=float, help="The share of each species to protect (default 0.3).")
@click.option(
    "--include-unreliable",
    multiple=True,
    metavar="SPECIES",
    help="Keep this species in richness and exports despite the verdict 'Do not rely on it'; "
    "repeat for more.",
)
@click.option("--scenario", help="Export this scenario rather than the present.")
@click.option(
    "-o", "--output", type=OUTPUT_FOLDER, help="A directory; by default RESULTS/planning."
)
@overwrite_option
@reporting
def plan(
    results: Path,
    output: Path | None,
    species: tuple[str, ...],
    exports: tuple[str, ...],
    overwrite: bool,
    **settings: Any,
) -> None:
    """Make planners' tables, ranges and exports from a run's RESULTS directory."""
    from isdm_gis.workflow.commands.plan import write_plan

    settings["exports"] = [name for name in exports if name != "none"] if exports else None
    options = {key: value for key, value in settings.items() if value is not None}
    written = write_plan(results, output, species=species, overwrite=overwrite, **options)
    click.echo("\n".join(written.sentences()))
    click.echo(f"Results are in {written.folder}")


@click.command()
@click.argument("results", type=EXISTING_DIRECTORY)
@click.option(
    "--planning", type=EXISTING_DIRECTORY, help="What isdm plan wrote; by default RESULTS/planning."
)
@click.option("-o", "--output", type=OUTPUT_FOLDER, help="A directory; by default RESULTS.")
@overwrite_option
@reporting
def report(results: Path, planning: Path | None, output: Path | None, overwrite: bool) -> None:
    """Write report.html and maps.png for each species in RESULTS, and an index."""
    from isdm_gis.workflow.commands.report import write_reports

    index = write_reports(results, output, planning=planning, overwrite=overwrite)
    click.echo(f"The report is {index}")
