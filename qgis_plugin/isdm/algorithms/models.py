"""Fitting, validating and comparing: each writes a project file, and runs it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from qgis.core import (
    QgsProcessingException,
    QgsProcessingOutputFile,
    QgsProcessingOutputHtml,
    QgsProcessingOutputMultipleLayers,
    QgsProcessingOutputRasterLayer,
    QgsProcessingOutputVectorLayer,
)

from ..forms.inputs import Choice, DirectoryOutput, File, Flag, Kind, Layers, Number, Text, TextList
from ..forms.job import Job
from ..forms.loading import link_report, load_layer, load_species
from ..projects import from_layers
from ..projects.sections import (
    LINEAR,
    QUADRATIC,
    SMOOTH,
    ProjectSection,
    build_occupancy_formula,
    check_replaceable,
    format_project,
    save_project,
    to_identifier,
)
from ..running.command import run_inspect
from .base import GRID, LOAD, OVERWRITE, Algorithm
from .covariates import COVARIATES
from .surveys import SEED

SPATIAL = Flag(
    "SPATIAL",
    "Allow for patterns that the covariates miss",
    "Adds a smooth surface over space, s(x, y), which fades away from the surveys.",
    default=True,
)
DATA = (
    TextList(
        "SPECIES",
        "Species",
        "Separated by commas. If blank, those that the sources were defined for.",
    ),
    Layers(
        "SOURCES",
        "Surveys: tables from 'Define source', or layers",
        "A layer can be chosen directly if it has a field named after the species. It is then "
        "used without effort or repeat visits.",
        required=True,
        kind=Kind.TypeVector,
    ),
    replace(COVARIATES, required=False),
)
SHAPE = Choice(
    "SHAPE",
    "Shape of the response to each covariate",
    options={
        "Smooth: as the data suggest": SMOOTH,
        "Humped: one optimum": QUADRATIC,
        "Steadily rising or falling": LINEAR,
    },
)
MODEL_GRID = tuple(
    replace(parameter, advanced=parameter.name not in ("REGION", "RESOLUTION"))
    for parameter in GRID
)
TUNING = (
    Text(
        "FORMULA",
        "Occupancy formula, in place of the shape and the patterns",
        "Such as: s(elevation) + forest + I(forest**2) + s(x, y, k=50)",
        advanced=True,
    ),
    Number("PRIOR_SD", "Prior SD of coefficients (2.5)", minimum=0.001, advanced=True),
    Number(
        "ESS", "Effective draws (400)", minimum=400, maximum=50_000, integer=True, advanced=True
    ),
    SEED,
)
HOLDOUT = (
    Number(
        "FOLDS",
        "Folds",
        "If not set, a fifth is held out, once.",
        minimum=2,
        maximum=20,
        integer=True,
    ),
    Text(
        "BLOCK",
        "Hold out whole blocks this wide",
        "Such as 50km, which tests the map far from surveys. If blank, places are drawn singly.",
    ),
)
RESULTS = (LOAD, OVERWRITE, DirectoryOutput("OUTPUT", "Folder for the results"))
PROJECT = ((QgsProcessingOutputFile, "PROJECT", "Project file"),)
SCORES = ((QgsProcessingOutputVectorLayer, "SCORES", "Scores"),)
MAPS = (
    (QgsProcessingOutputRasterLayer, "OCCUPANCY", "Occupancy of the first species"),
    (QgsProcessingOutputRasterLayer, "OCCUPANCY_SD", "Its uncertainty (SD)"),
    (QgsProcessingOutputFile, "FIT", "Its fit"),
    (QgsProcessingOutputMultipleLayers, "MAPS", "Main maps of all species"),
    (QgsProcessingOutputHtml, "REPORT", "Report"),
)


def _run(job: Job, command: str, project: Path) -> dict[str, Any]:
    directory = job["OUTPUT"]
    if command == "check":
        job.run_command(command, project, output=None, overwrite=None)
        return {"OUTPUT": str(directory)}
    job.run_command(command, project)
    if command == "run":
        return {"OUTPUT": str(directory), **_load_results(job, project)}
    name = "validation" if command == "validate" else "comparison"
    return {"OUTPUT": str(directory), "SCORES": load_layer(job, directory / f"{name}.csv", name)}


def _load_results(job: Job, project: Path) -> dict[str, Any]:
    directories = [
        job["OUTPUT"] / name for name in run_inspect(["folders", project], job.feedback).values()
    ]
    maps = [
        path
        for directory in directories
        for path in load_species(job, directory, directory == directories[0])
    ]
    files = {
        "OCCUPANCY": directories[0] / "occupancy.tif",
        "OCCUPANCY_SD": directories[0] / "occupancy_sd.tif",
        "FIT": directories[0] / "fit.nc",
    }
    report = (
        directories[0] / "report.html" if len(directories) == 1 else job["OUTPUT"] / "report.html"
    )
    results = {name: str(path) for name, path in files.items() if path.exists()}
    return {**results, "MAPS": maps, **link_report(job, report)}


class _Model(Algorithm):
    section = "fit"
    command: ClassVar[str] = "run"
    file_name: ClassVar[str] = "project.toml"

    def build_extra_sections(self, job: Job) -> list[ProjectSection]:
        return []

    def execute(self, job: Job) -> dict[str, Any]:
        directory = job["OUTPUT"]
        project = directory / self.file_name
        check_replaceable(project, job["OVERWRITE"])
        sources, species = from_layers.build_sources_and_species(job)
        # A formula over the sources' own fields can be fitted and scored without any raster.
        gridded = (
            job["COVARIATES"] or job.get_values("REGION", "EXTENT", "LIKE") or not job["FORMULA"]
        )
        layers = from_layers.build_grid_and_covariates(job) if gridded else []
        from_layers.check_shadowed_fields(sources, layers)
        formula = job["FORMULA"] or build_occupancy_formula(layers, job["SHAPE"], job["SPATIAL"])
        sections = [
            *(section.persist_temporary_files(directory / "inputs") for section in layers),
            # Raw records are kept in one place, to be left out when results are shared.
            *(
                section.persist_temporary_files(directory / "observations" / "inputs")
                for section in sources
            ),
            *(
                section.persist_temporary_files(directory / "inputs")
                for section in self.build_extra_sections(job)
            ),
            ProjectSection("model", "", {"occupancy": formula, **job.get_values("PRIOR_SD")}),
            *([ProjectSection("sampling", "", job.get_values("ESS"))] if job["ESS"] else []),
        ]
        job.feedback.pushInfo(f"Occupancy formula: {formula}")
        text = format_project({"species": species, "seed": job["SEED"]}, sections, directory)
        with save_project(project, text):
            try:
                return {**_run(job, self.command, project), "PROJECT": str(project)}
            except QgsProcessingException:
                if not job.feedback.isCanceled():
                    job.feedback.pushInfo(
                        "A key that the message below names is an option of a 'Define' tool, often "
                        "under Advanced Parameters."
                    )
                raise


class Fit(_Model):
    """Maps the probability that a species occupies each place, from any number of surveys at once,
    allowing for the times that it was present and missed.

    Choose the surveys, the covariates and the region. You get maps of occupancy, of its
    uncertainty, and of where the covariates lie outside what was surveyed. <b>Read the report</b>
    before you use them: it opens with a verdict on how far they can be trusted.

    Choose a folder, or the results go when QGIS closes. It also receives project.toml, which
    repeats the analysis here or on the command line.
    """

    key, title = "fit", "Fit an integrated model"
    form = (*DATA, *MODEL_GRID, SHAPE, SPATIAL, *TUNING, *RESULTS)
    results = (*MAPS, *PROJECT)


class Metamodel(_Model):
    """Fits the surveys together with sub-models: a mechanistic model's map, an experiment, or an
    earlier fit. They steady the map where surveys say little, as under a future climate.

    You get the maps with the sub-models and, marked 'naive', without them. The report says how
    much each one weighs, and whether it conflicts with the surveys.

    A raster chosen directly is a probability of presence today, at full weight. For anything
    else, use 'Define sub-model'.
    """

    key, title = "metamodel", "Fit a metamodel"
    form = (
        *DATA,
        Layers(
            "SUBMODELS", "Sub-models: rasters, or tables from 'Define sub-model'", required=True
        ),
        *MODEL_GRID,
        replace(SHAPE, default=1),
        replace(SPATIAL, default=False),
        *TUNING,
        *RESULTS,
    )
    results = Fit.results

    def build_extra_sections(self, job: Job) -> list[ProjectSection]:
        return from_layers.build_submodels(job)


class Validate(_Model):
    """Fits the model to part of the records, and scores how well it predicts the rest.

    A lower <b>Brier score</b> is better. An <b>AUC</b> of 0.5 is chance, and 1 is perfect. Holding
    out whole blocks is the harder test, and the fairer one for places that nobody has surveyed.

    For a model that you have already fitted, give its project.toml to 'Run a project file'.
    """

    key, title, command, file_name = "validate", "Validate", "validate", "validation.toml"
    form = (
        *(*DATA, *MODEL_GRID, SHAPE, SPATIAL),
        *(replace(HOLDOUT[0], default=5, help=""), HOLDOUT[1]),
        *(*TUNING, *RESULTS),
    )
    results = (*SCORES, *PROJECT)

    def build_extra_sections(self, job: Job) -> list[ProjectSection]:
        return [ProjectSection("validation", "", job.get_values("FOLDS", "BLOCK"))]


class Compare(_Model):
    """Finds the best way to use a less reliable source, such as eBird, and old records: with or
    without filters, thinning and effort; with false positives; as a covariate; or not at all.

    It fits 14 variants and scores them on the same held-out records, so it takes a while. A winner
    is named only where the data show one.

    Give eBird through 'Define eBird source'. A layer that is already filtered or thinned cannot
    show what the filters are worth.
    """

    key, title, command, file_name = "compare", "Compare variants", "compare", "comparison.toml"
    form = (
        *DATA,
        Text("UNRELIABLE", "Name of the less reliable source", "If blank, the one from eBird."),
        Number(
            "SPLIT_YEAR",
            "First year that counts as current",
            default=2015,
            maximum=9999,
            integer=True,
        ),
        *(*MODEL_GRID, SHAPE, SPATIAL),
        *(replace(parameter, advanced=True) for parameter in HOLDOUT),
        *(*TUNING, *RESULTS),
    )
    results = Validate.results

    def build_extra_sections(self, job: Job) -> list[ProjectSection]:
        keys = {"unreliable": to_identifier(job["UNRELIABLE"])} if job["UNRELIABLE"] else {}
        return [
            ProjectSection("compare", "", {**keys, **job.get_values("SPLIT_YEAR")}),
            ProjectSection("validation", "", job.get_values("FOLDS", "BLOCK")),
        ]


class RunProject(Algorithm):
    """Runs a project file: one that a fit saved, that a colleague sent, or that you wrote. Such a
    file can hold settings that the dialogs do not offer.

    Checking takes seconds, and finds problems in the inputs without fitting.
    """

    key, title, section = "run", "Run a project file", "fit"
    form = (
        File("PROJECT", "Project file", required=True, file_filter="Projects (*.toml)"),
        Choice(
            "ACTION",
            "What to do",
            options={
                "Fit and map": "run",
                "Only check the inputs": "check",
                "Validate": "validate",
                "Compare variants": "compare",
            },
        ),
        *RESULTS,
    )
    results = (*MAPS, *SCORES)

    def execute(self, job: Job) -> dict[str, Any]:
        return _run(job, job["ACTION"], job["PROJECT"])
