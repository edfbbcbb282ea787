"""Thinning and summarising records, and what all tools for surveys share."""

from __future__ import annotations

from typing import Any

from qgis.core import QgsProcessingException, QgsProcessingOutputFile

from ..forms.inputs import (
    Choice,
    Column,
    Columns,
    Crs,
    Features,
    Kind,
    Number,
    PointsOutput,
    Raster,
    RasterOutput,
    Text,
    TextList,
)
from ..forms.job import Job
from ..forms.loading import name_output
from .base import OVERWRITE, Algorithm

LEDGER = ((QgsProcessingOutputFile, "LEDGER", "Ledger of dropped records"),)
PERIOD = (
    TextList("SEASON", "Season", "Its first and last day, as month-day: 05-25, 07-05"),
    Number("FIRST_YEAR", "First year", minimum=1, maximum=9999, integer=True, advanced=True),
    Number("LAST_YEAR", "Last year", minimum=1, maximum=9999, integer=True, advanced=True),
)
RECORDS = Features(
    "INPUT",
    "Survey records",
    "Points, or a table with longitude and latitude.",
    required=True,
    records=True,
)
COORDINATES = (
    Column("X", "A table's longitude or easting (x), if its name is unusual", advanced=True),
    Column("Y", "A table's latitude or northing (y)", advanced=True),
    Crs("CRS", "A table's CRS, if it is not in degrees", advanced=True),
    Choice(
        "DECIMAL",
        "A table's decimal mark, if 1,234 is in doubt (decimal)",
        options={"": None, "Point": ".", "Comma": ","},
        advanced=True,
    ),
)
SEED = Number(
    "SEED", "Random seed", "The same seed gives the same result.", 1, integer=True, advanced=True
)


def build_record_keys(job: Job) -> dict[str, Any]:
    """How to read the records. Coordinates named in the dialog replace a layer's, and its CRS."""
    replaced = ("x", "y", "crs") if job.get_values("X", "Y") else ()
    keys = {key: value for key, value in job["INPUT"].keys.items() if key not in replaced}
    return {**keys, **job.get_values(*(parameter.name for parameter in COORDINATES))}


def build_period_keys(job: Job) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if season := job["SEASON"]:
        if len(season) != 2:
            raise QgsProcessingException(
                f"'Season' is '{', '.join(season)}'. Give its first and last day, with a comma "
                "between: 05-25, 07-05"
            )
        keys["season"] = tuple(season)
    if job.get_values("FIRST_YEAR", "LAST_YEAR"):
        keys["years"] = (job["FIRST_YEAR"] or 1, job["LAST_YEAR"] or 9999)
    return keys


def build_point_results(job: Job, name: str) -> dict[str, Any]:
    output = job["OUTPUT"]
    ledger = output.with_name(f"{output.stem}_ledger.csv")
    return {"OUTPUT": name_output(job, output, name), "LEDGER": str(ledger)}


class Thin(Algorithm):
    """Keeps one record, drawn at random, in each hexagon, so that much-visited places do not
    outweigh the rest.

    The draw does not look at what was found, which would bias the map. Hexagons come in fixed
    sizes (H3): the nearest to your spacing is used, and the log states it.
    """

    key, title, section = "thin", "Thin records", "prepare"
    form = (
        RECORDS,
        Text("SPACING", "Distance between hexagons' centres", "With its unit.", "1km"),
        SEED,
        *COORDINATES,
        OVERWRITE,
        PointsOutput("OUTPUT", "Thinned records"),
    )
    results = LEDGER

    def execute(self, job: Job) -> dict[str, Any]:
        records = job["INPUT"]
        options = job.get_values("SPACING", "SEED")
        job.run_command("thin", records.path, **build_record_keys(job), **options)
        return build_point_results(job, f"{records.name} thinned")


class Summarize(Algorithm):
    """Counts the checklists, the detections and the birds within a radius of each cell, on the
    ground. The result has one band for each; the checklists are shown.

    It tells where the survey effort lies, and where the gaps are.
    """

    key, title, section = "summarize", "Summary rasters", "prepare"
    form = (
        RECORDS,
        Columns("SPECIES", "Fields of detections or counts", "If blank, every imported species."),
        Text("RADIUS", "Radius", "With its unit.", "1000m"),
        Features(
            "REGION",
            "Region (the records' extent if blank)",
            kind=Kind.TypeVectorPolygon,
            single_layer=True,
        ),
        Text("RESOLUTION", "Cell size (1km if blank)"),
        Raster("LIKE", "Or a raster whose cells to use"),
        *COORDINATES,
        OVERWRITE,
        RasterOutput("OUTPUT", "Summary"),
    )

    def execute(self, job: Job) -> dict[str, Any]:
        records = job["INPUT"]
        options = job.get_values("SPECIES", "RADIUS", "RESOLUTION")
        options.update(
            (k, v.require_path("nodata")) for k, v in job.get_values("REGION", "LIKE").items()
        )
        job.run_command("summarize", records.path, **build_record_keys(job), **options)
        name = f"{records.name}: checklists within {job['RADIUS']}"
        return {"OUTPUT": name_output(job, job["OUTPUT"], name)}
