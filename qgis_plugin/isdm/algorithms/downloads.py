"""eBird, BBS and GBIF downloads: imported as layers, or defined as sources of a model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Sequence

from ..forms.inputs import (
    Choice,
    Crs,
    Extent,
    Features,
    File,
    Flag,
    Kind,
    Number,
    PointsOutput,
    Text,
    TextList,
)
from ..forms.job import Input, Job
from ..projects.sections import ProjectSection, to_identifier, write_section
from .base import OVERWRITE, Algorithm
from .define_source import BIAS, DEFINITION, HISTORY, ROLE, SITE_BY_CELL, THIN
from .surveys import LEDGER, PERIOD, build_period_keys, build_point_results

TABLES = "Downloads (*.txt *.csv *.gz *.zip *.tar)"
LIMITS = {"MAX_DURATION": "duration", "MAX_DISTANCE": "distance", "MAX_OBSERVERS": "observers"}
EBIRD = (
    File(
        "PATH",
        "eBird Basic Dataset",
        "The file of observations, or the archive just as it was downloaded.",
        required=True,
        file_filter=TABLES,
    ),
    File(
        "SAMPLING",
        "Its sampling file",
        "The list of all checklists, which tells where the species was not found. Leave it blank "
        "if the archive holds both.",
        file_filter=TABLES,
    ),
    TextList(
        "SPECIES", "Species", "Common or scientific names, separated by commas.", required=True
    ),
    *PERIOD,
    TextList("REGION", "eBird regions", "Codes such as US-PA, separated by commas.", advanced=True),
    TextList("PROTOCOL", "Protocols (Stationary, Traveling if blank)", advanced=True),
    Number("MAX_DURATION", "Keep checklists under so many minutes (300)", advanced=True),
    Number("MAX_DISTANCE", "Keep checklists under so many km (10)", advanced=True),
    Number("MAX_OBSERVERS", "Keep checklists with fewer observers than (10)", advanced=True),
    Flag("SAME_DOWNLOAD", "Skip the checks that the two files match", advanced=True),
)
BBS = (
    File(
        "PATH", "50-stop counts", "One file, or the zip of all.", required=True, file_filter=TABLES
    ),
    File("ROUTES", "Routes.csv", required=True, file_filter=TABLES),
    File("WEATHER", "Weather.csv", required=True, file_filter=TABLES),
    File("SPECIES_LIST", "Species list", "Needed to ask for species by name.", file_filter=TABLES),
    TextList(
        "SPECIES",
        "Species",
        "Separated by commas. Without the species list, add the AOU code: Wood Thrush=7550.",
        required=True,
    ),
    Features(
        "STOPS",
        "Places of the stops",
        "Points, or a table with coordinates. With neither stops nor routes' lines, only stop 1 "
        "has a place.",
        single_layer=True,
    ),
    Features("ROUTE_LINES", "Or the routes as lines", kind=Kind.TypeVectorLine, single_layer=True),
    *PERIOD,
    Crs("STOPS_CRS", "CRS of a table of stops that is not in degrees", advanced=True),
)
GBIF = (
    File(
        "PATH",
        "GBIF download",
        "A simple download or a Darwin Core archive.",
        required=True,
        file_filter=TABLES,
    ),
    TextList(
        "SPECIES",
        "Species",
        "Scientific names, separated by commas. To match your other surveys, write: "
        "Wood Thrush=Hylocichla mustelina.",
        required=True,
    ),
    Text("MAX_UNCERTAINTY", "Drop records whose place is less certain than", default="1km"),
    Choice(
        "UNKNOWN_UNCERTAINTY",
        "Records that state no uncertainty",
        options={"Keep": "keep", "Drop": "drop"},
    ),
    *PERIOD,
)
IMPORT_OPTIONS = (
    Features("WITHIN", "Keep only what lies in", kind=Kind.TypeVectorPolygon, single_layer=True),
    Extent("BOUNDS", "Keep only what lies in this extent", advanced=True),
    TextList(
        "KEEP",
        "Further conditions",
        "Separated by semicolons, as: time<10; year=2020,2022",
        advanced=True,
        separator=";",
    ),
    OVERWRITE,
    PointsOutput("OUTPUT", "Surveys"),
)


def _build_download_keys(job: Job, form: Sequence[Input]) -> dict[str, Any]:
    """What `form` says, under the names that the commands and a project share."""
    keys = job.get_values(*(parameter.name for parameter in form if parameter not in PERIOD))
    return {
        **{k: getattr(value, "path", value) for k, value in keys.items()},
        **build_period_keys(job),
    }


class _Import(Algorithm):
    section = "prepare"
    results = LEDGER
    download: ClassVar[Sequence[Input]]

    def execute(self, job: Job) -> dict[str, Any]:
        kind = self.key.partition("_")[2]
        options = _build_download_keys(job, [*self.download, *IMPORT_OPTIONS])
        files: list[Path] = [options.pop("path"), options.pop("sampling", None)]
        job.run_command("import", kind, *files, **options)
        return build_point_results(job, kind)


class ImportEbird(_Import):
    """Turns an eBird Basic Dataset into points: one for each complete checklist, with a field for
    each species that is 1 where it was reported and 0 where not.

    Shared checklists are merged and subspecies are rolled up. Unless you change the limits, it
    keeps stationary and travelling counts of under 5 hours, 10 km and 10 observers. Give a season
    if the species migrates.

    The log and the ledger say how many checklists were dropped, and why.
    """

    key, title, download = "import_ebird", "Import eBird", EBIRD
    form = (*EBIRD, *IMPORT_OPTIONS)


class ImportBbs(_Import):
    """Turns the North American Breeding Bird Survey's 50-stop counts into points: one for each stop
    of each accepted run, with a field for each species that is 1 where it was counted and 0 where
    not.

    The survey publishes only where each route starts. Give the stops' places or the routes'
    lines, or only stop 1 is kept.
    """

    key, title, download = "import_bbs", "Import Breeding Bird Survey", BBS
    form = (*BBS, *IMPORT_OPTIONS)


class ImportGbif(_Import):
    """Turns a GBIF download into points, dropping records whose place is too vague.

    These are presences only: they do not say where the species was sought and not found. To use
    them in a model beside real surveys, see 'Define GBIF source'.
    """

    key, title, download = "import_gbif", "Import GBIF", GBIF
    form = (*GBIF, *IMPORT_OPTIONS)


class _DefineDownload(Algorithm):
    section = "define"
    download: ClassVar[Sequence[Input]]
    use: ClassVar[Sequence[Input]]

    def keys(self, job: Job) -> dict[str, Any]:
        keys = _build_download_keys(job, [*self.download, *self.use])
        spellings = [[part.strip() for part in entry.split("=", 1)] for entry in keys["species"]]
        keys["species"] = [spelling[0] for spelling in spellings]
        if names := dict(spelling for spelling in spellings if len(spelling) == 2):
            keys["names"] = names
        return {"format": self.key.partition("_")[2], **keys}

    def execute(self, job: Job) -> dict[str, Any]:
        keys = self.keys(job)
        return write_section(
            job, ProjectSection("sources", to_identifier(job["NAME"] or keys["format"]), keys)
        )


NAME = Text("NAME", "Name of this source", advanced=True)


class DefineEbird(_DefineDownload):
    """Uses an eBird download in a model as it is, with no import. The result is a small table to
    choose under 'Surveys' when you fit.

    Checklists are filtered as in 'Import eBird', and thinned. Longer checklists, and those that
    cover more ground, are taken to detect more.

    Use this for 'Compare variants', which needs the checklists before filtering and thinning.
    """

    key, title, download = "define_ebird", "Define eBird source", EBIRD
    use = (
        replace(THIN, default="1km"),
        ROLE,
        TextList("EFFORT", "Effort", default="duration, distance", advanced=True),
        SITE_BY_CELL,
        *HISTORY,
    )
    form = (*download, *use, NAME, DEFINITION)

    def keys(self, job: Job) -> dict[str, Any]:
        keys = super().keys(job)
        keep = {LIMITS[key.upper()]: {"below": keys.pop(key)} for key in job.get_values(*LIMITS)}
        keep.get("duration", {}).update(above=0)
        if "protocol" in keys:
            keep["protocol"] = keys.pop("protocol")
        return {**keys, "keep": keep} if keep else keys


class DefineBbs(_DefineDownload):
    """Uses the Breeding Bird Survey's files in a model as they are, with no import. The result is
    a small table to choose under 'Surveys' when you fit.

    Each stop is a site. Unless you say otherwise, detection changes with the time of day.
    """

    key, title, download = "define_bbs", "Define Breeding Bird Survey source", BBS
    use = (
        ROLE,
        Text("DETECTION", "Detection formula", "Such as: time + day", "time", advanced=True),
        SITE_BY_CELL,
        *HISTORY,
    )
    form = (*download, *use, NAME, DEFINITION)


class DefineGbif(_DefineDownload):
    """Uses a GBIF download in a model, as presences only. The result is a small table to choose
    under 'Surveys' when you fit.

    Such records sharpen the shape of a map, but need a source with non-detections to set its
    level. They also show where people go: name the covariates that explain that, such as roads.
    """

    key, title, download = "define_gbif", "Define GBIF source", GBIF
    use = (replace(BIAS, advanced=False), THIN)
    form = (*download, *use, NAME, DEFINITION)
