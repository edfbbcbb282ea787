"""Making a grid, and defining and aligning covariates."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from qgis.core import QgsProcessingException, QgsProcessingUtils

from ..forms.inputs import (
    Band,
    Choice,
    Features,
    Flag,
    Layers,
    Number,
    Raster,
    RasterOutput,
    Text,
    TextList,
)
from ..forms.job import Job
from ..forms.loading import name_output
from ..projects.from_layers import build_grid_and_covariates, build_grid_keys
from ..projects.sections import ProjectSection, format_project, to_identifier, write_section
from .base import GRID, OVERWRITE, Algorithm
from .define_source import DEFINITION

COVARIATES = Layers(
    "COVARIATES",
    "Covariates: rasters, or tables from 'Define covariate'",
    "A raster is averaged over each cell, and takes its layer's name. Each named band of a stack "
    "is a covariate. For land cover, slope, roads or distances, use 'Define covariate' first.",
    required=True,
)


class MakeGrid(Algorithm):
    """Makes the cells that a map will have: a raster that is 1 wherever a cell overlaps the region.

    The other tools can make their own grid. Make one here to have several analyses share it.
    """

    key, title, section = "grid", "Make grid", "prepare"
    form = (*GRID, OVERWRITE, RasterOutput("OUTPUT", "Grid"))

    def execute(self, job: Job) -> dict[str, Any]:
        job.require_exactly_one("REGION", "EXTENT", "LIKE")
        job.run_command("grid", **(build_grid_keys(job) or {}))
        return {"OUTPUT": name_output(job, job["OUTPUT"], "grid")}


class Align(Algorithm):
    """Puts covariates on one grid, whatever their CRS and cell size, as a raster with a named band
    for each. The log lists their ranges and gaps, and any two that are much alike.

    Rasters are averaged over each cell. For the share of forest, slope, the length of roads or a
    distance, use 'Define covariate' first and choose its table here.

    Fitting does this by itself. Align first to look at the covariates, to reuse them, or to make
    the layers for 'Predict a scenario'.
    """

    key, title, section = "align", "Align covariates", "prepare"
    form = (
        COVARIATES,
        *GRID,
        Text(
            "SCENARIO",
            "Scenario",
            "Replace covariates by those that were defined for this scenario.",
            advanced=True,
        ),
        OVERWRITE,
        RasterOutput("OUTPUT", "Aligned covariates"),
    )

    def execute(self, job: Job) -> dict[str, Any]:
        recipes = Path(QgsProcessingUtils.generateTempFilename("covariates.toml"))
        text = format_project({}, build_grid_and_covariates(job), recipes.parent)
        recipes.write_text(text, encoding="utf-8")
        job.run_command("align", recipes=recipes, scenario=job["SCENARIO"])
        name = ", ".join(filter(None, ["covariates", job["SCENARIO"]]))
        return {"OUTPUT": name_output(job, job["OUTPUT"], name)}


# Each measure with the parameter that it reads, that parameter's key, and its further keys.
MEASURES: dict[str, tuple[str, str, dict[str, str]]] = {
    "Average of a raster": ("RASTER", "raster", {}),
    "Share of some classes of a raster, such as forest": ("RASTER", "raster", {}),
    "Commonest class of a raster (majority)": ("RASTER", "raster", {"derive": "majority"}),
    "Slope, from a raster of elevation": ("RASTER", "raster", {"derive": "slope"}),
    "Length of lines, such as roads": ("FEATURES", "lines", {}),
    "Distance to the nearest feature": ("FEATURES", "distance", {}),
    "An expression of other covariates": ("EXPRESSION", "expression", {}),
    "Average of amounts that look like classes (mean)": ("RASTER", "raster", {"derive": "mean"}),
}
SHARE = list(MEASURES)[1]


class DefineCovariate(Algorithm):
    """Says what to measure of a raster or a vector layer. The result is a small table: choose it
    under 'Covariates' when you align or fit. A raster that only needs averaging can be chosen
    there directly.

    <b>Examples.</b> Forest within 400 m: the share of classes 41, 42, 43 of a land cover raster,
    with a radius of 400m. Roads: the length of lines. Wetness: the expression <i>rain / pet</i>.

    <b>For a scenario</b>, such as a future climate, define the covariate again under the same name,
    from the other raster, and name the scenario. Choose both tables when you fit, and it gets its
    own maps.
    """

    key, title, section = "define_covariate", "Define covariate", "define"
    form = (
        Text("NAME", "Name of the covariate", "One word, such as forest.", required=True),
        Choice("MEASURE", "What to measure", options={name: name for name in MEASURES}),
        Raster("RASTER", "Raster"),
        Band("BAND", "Band, if it has several"),
        TextList("CLASSES", "Classes, for a share", "Their codes: 41, 42, 43", separator=r"[,;\s]"),
        Features("FEATURES", "Features, for a length or a distance"),
        Text("EXPRESSION", "Expression", "Such as: log(roads + 1), or: rain / pet"),
        Text("RADIUS", "Measure within this radius", "As 400m. If blank, within the cell."),
        Text("SCENARIO", "Only for the scenario called", "Such as 2100. If blank, the present."),
        Flag(
            "AT_POINT",
            "Records take the value at their own place, not their cell's (sample)",
            advanced=True,
        ),
        Text("COLUMN", "Or records take this field of their source (column)", advanced=True),
        Number("FILL", "Fill the raster's gaps with (fill)", minimum=-1e9, advanced=True),
        TextList(
            "NODATA",
            "Values that stand for no data (nodata)",
            "Besides those that the file states. Type none if all others are real.",
            advanced=True,
        ),
        TextList(
            "TIME", "NetCDF date, or first and last (time)", "As: 1999-05, 1999-07", advanced=True
        ),
        Choice(
            "COMBINE",
            "Combine several bands or dates by (combine)",
            options={"": None, "Mean": "mean", "Sum": "sum", "Lowest": "min", "Highest": "max"},
            advanced=True,
        ),
        Choice(
            "ELEVATION_UNIT",
            "Unit of elevation, for slope (elevation_unit)",
            options={"As the file states, or else metres": None, "Metres": "m", "Feet": "ft"},
            advanced=True,
        ),
        DEFINITION,
    )

    def execute(self, job: Job) -> dict[str, Any]:
        parameter, key, derive = MEASURES[job["MEASURE"]]
        is_fraction = job["MEASURE"] == SHARE
        for needed in [parameter, *["CLASSES"] * is_fraction]:
            if job[needed] is None:
                raise QgsProcessingException(
                    f"'{job['MEASURE']}' needs {job.format_label(needed)}."
                )
        job.require_at_most_one("RASTER", "FEATURES", "EXPRESSION")
        if job["CLASSES"] and not is_fraction:
            raise QgsProcessingException(f"Classes are given, so choose '{SHARE}', or clear them.")
        value = job[parameter]
        keys = {key: getattr(value, "path", value), **getattr(value, "keys", {}), **derive}
        keys.update(
            job.get_values("BAND", "RADIUS", "COLUMN", "FILL", "TIME", "COMBINE", "ELEVATION_UNIT")
        )
        if is_fraction:
            keys["classes"] = _parse_numbers(job, "CLASSES", int)
        if job["NODATA"]:
            none = [item.lower() for item in job["NODATA"]] == ["none"]
            keys["nodata"] = keys.get("nodata", []) + (
                [] if none else _parse_numbers(job, "NODATA", float)
            )
        if job["AT_POINT"]:
            keys["sample"] = "point"
        parent = f"scenarios.{job['SCENARIO']}" if job["SCENARIO"] else "covariates"
        return write_section(job, ProjectSection(parent, to_identifier(job["NAME"]), keys))


def _parse_numbers(job: Job, name: str, kind: type) -> list[Any]:
    try:
        return [kind(item) for item in job[name]]
    except ValueError:
        raise QgsProcessingException(
            f"{job.format_label(name)} is '{', '.join(job[name])}'. Give numbers, "
            "separated by commas."
        ) from None
