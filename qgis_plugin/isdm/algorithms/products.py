"""What is made from a finished fit: maps of other conditions, and products for planners."""

from __future__ import annotations

from typing import Any

from qgis.core import (
    QgsProcessingOutputMultipleLayers,
    QgsProcessingOutputRasterLayer,
    QgsProcessingOutputVectorLayer,
)

from ..forms.inputs import (
    Choice,
    Choices,
    Column,
    Directory,
    DirectoryOutput,
    Features,
    File,
    Kind,
    Number,
    Raster,
    Text,
    TextList,
)
from ..forms.job import Job
from ..forms.loading import TITLES, load_layer, load_maps, read_summary
from .base import LOAD, OVERWRITE, Algorithm
from .define_submodel import FITS


class Predict(Algorithm):
    """Maps a fitted model under other conditions, such as a future climate, or in another region,
    without fitting again.

    Make the covariates with 'Align covariates', under the names that they had in the fit. Give
    today's too (covariates.tif among the fit's results) for a map of the change.

    Look at the map of extrapolation: below 0, conditions lie outside all that was surveyed.
    """

    key, title, section = "predict", "Predict a scenario", "use"
    form = (
        File("FIT", "Fit (fit.nc in the species' folder)", required=True, file_filter=FITS),
        Raster("COVARIATES", "Aligned covariates of the scenario", required=True),
        Raster("BASELINE", "Aligned covariates to map the change from"),
        Text("NAME", "Name of the scenario, for the legend", default="scenario"),
        LOAD,
        OVERWRITE,
        DirectoryOutput("OUTPUT", "Folder for the maps"),
    )
    results = (
        (QgsProcessingOutputRasterLayer, "OCCUPANCY", "Occupancy"),
        (QgsProcessingOutputMultipleLayers, "MAPS", "Main maps"),
    )

    def execute(self, job: Job) -> dict[str, Any]:
        directory = job["OUTPUT"]
        stacks = {
            key: file.require_path()
            for key, file in job.get_values("COVARIATES", "BASELINE").items()
        }
        job.run_command("predict", job["FIT"], **stacks)
        summary = read_summary(job["FIT"].parent)
        stems = [stem for stem in TITLES if stem != "change" or job["BASELINE"]]
        maps = load_maps(job, directory, summary, [job["NAME"] or "scenario"], stems, visible=True)
        return {
            "OUTPUT": str(directory),
            "OCCUPANCY": str(directory / "occupancy.tif"),
            "MAPS": maps,
        }


class Plan(Algorithm):
    """Sums a fit up for planners. For each planning unit and species, it gives the mean occupancy
    and the area expected to be occupied, with intervals.

    You also get each species' range (core, likely, possible), species richness, where new surveys
    would help most, and the input files of Marxan, prioritizr and Zonation.

    A species with the verdict 'Do not rely on it' is left out of richness and those files.

    Give your own units, such as parcels, or the size of hexagons to make.
    """

    key, title, section = "plan", "Planning summary", "use"
    form = (
        Directory("RESULTS", "Folder with the results of a fit", required=True),
        Features("UNITS", "Planning units", kind=Kind.TypeVectorPolygon),
        Column("ID", "The field that identifies a unit", parent="UNITS"),
        Column("COST", "The field of its cost (its area if blank)", parent="UNITS"),
        Text("HEXAGONS", "Or make hexagons of this size", "A width or an area: 5km, 25km2, 100ha."),
        Features("PROTECTED", "Protected areas", kind=Kind.TypeVectorPolygon),
        Choice(
            "AMOUNT",
            "What to export",
            options={"The best estimate (mean)": "mean", "A cautious one (lower bound)": "lower"},
        ),
        TextList("SPECIES", "Only these species", advanced=True),
        TextList(
            "INCLUDE_UNRELIABLE", "Species to export despite 'Do not rely on it'", advanced=True
        ),
        Number(
            "THRESHOLD",
            "Occupancy above which a cell is in the range",
            "If not set, the one that makes the range as large as the expected occupied area.",
            maximum=1,
            advanced=True,
        ),
        Number("TARGET", "Share of each species to protect (0.3)", maximum=1, advanced=True),
        Number(
            "SURVEY_DETECTION", "Chance that a new survey detects (1)", maximum=1, advanced=True
        ),
        Text("SCENARIO", "Export this scenario, not the present", advanced=True),
        Choices(
            "EXPORT",
            "Export only for",
            options={"Marxan": "marxan", "prioritizr": "prioritizr", "Zonation": "zonation"},
            advanced=True,
        ),
        LOAD,
        OVERWRITE,
        DirectoryOutput("OUTPUT", "Folder for the planners' files"),
    )
    results = ((QgsProcessingOutputVectorLayer, "SUMMARY", "Planning units with their summaries"),)

    def execute(self, job: Job) -> dict[str, Any]:
        directory = job["OUTPUT"]
        job.require_at_most_one("UNITS", "HEXAGONS")
        options = job.get_values(
            "ID", "COST", "HEXAGONS", "AMOUNT", "SPECIES", "THRESHOLD", "TARGET"
        )
        options.update(
            job.get_values("SURVEY_DETECTION", "SCENARIO", "EXPORT", "INCLUDE_UNRELIABLE")
        )
        for key, layer in job.get_values("UNITS", "PROTECTED").items():
            options.update({key: layer.path, f"{key}_layer": layer.keys.get("layer")})
        job.run_command("plan", job["RESULTS"], **options)
        units = directory / "units.gpkg"
        if (directory / "richness.tif").exists():  # absent if every species is unreliable
            load_layer(
                job, directory / "richness.tif", "species richness", visible=not units.exists()
            )
        load_layer(job, directory / "survey_priority.tif", "where to survey next")
        for file in sorted(directory.glob("species/*/range.gpkg")):
            summary = read_summary(job["RESULTS"] / file.parent.name)
            load_layer(job, file, f"{summary.get('species', file.parent.name)}: range")
        results = (
            {"SUMMARY": load_layer(job, units, "planning units", True)} if units.exists() else {}
        )
        return {"OUTPUT": str(directory), **results}
