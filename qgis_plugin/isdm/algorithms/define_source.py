"""A layer or table of surveys as a [sources.NAME] section."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from qgis.core import QgsProcessingException

from ..forms.inputs import (
    Choice,
    Choices,
    Column,
    Columns,
    Flag,
    Number,
    TableOutput,
    Text,
    TextList,
)
from ..forms.job import Job
from ..projects.from_layers import SPECIES, check_has_absences
from ..projects.sections import (
    ProjectSection,
    build_detection_formula,
    to_identifier,
    write_section,
)
from .base import Algorithm
from .surveys import COORDINATES, PERIOD, RECORDS, build_period_keys, build_record_keys

DEFINITION = TableOutput("OUTPUT", "Definition")
ROLES = {
    "Yes: use its detections and non-detections": None,
    "It may hold misidentifications (false positives)": "false-positive",
    "Only as a hint: use nearby records as a covariate": "covariate",
}
ROLE = Choice(
    "ROLE",
    "Can this source be trusted? (role)",
    "'Compare variants' tests which of these predicts best.",
    options=ROLES,
)
THIN = Text("THIN", "Thin to one record in every", "A distance with its unit, such as 1km.")
SITE_BY_CELL = Flag(
    "SITE_BY_CELL", "Records in one cell and year are repeat visits (site_by_cell)", advanced=True
)
BIAS = Text(
    "BIAS",
    "What makes a place more often visited (bias)",
    "For presences only: covariates joined by +, such as: roads + towns",
    advanced=True,
)
HISTORY = (
    Number(
        "SPLIT_YEAR", "First year that counts as current", maximum=9999, integer=True, advanced=True
    ),
    Choice(
        "HISTORIC_ROLE",
        "Can earlier records be trusted? (historic_role)",
        options={
            "As much as the current ones": None,
            **dict([*ROLES.items()][1:]),
            "No: leave them out": "excluded",
        },
        advanced=True,
    ),
)
# Those that are keys of the section just as they are filled in.
PASSTHROUGH_KEYS = (
    *("EFFORT", "SITE", "THIN", "ROLE", "BLANK", "TRIALS", "SITE_BY_CELL", "SUPPORT", "BIAS"),
    *("SPECIES_COLUMN", "SURVEY", "DATE", "DATE_FORMAT", "START_TIME", "MISSING"),
    *("SPLIT_YEAR", "HISTORIC_ROLE"),
)


class DefineSource(Algorithm):
    """Says how a layer or table of surveys is to be read. The result is a small table: choose it
    under 'Surveys' when you fit. Do this once for each survey.

    <b>Results.</b> Choose one field, or one for each repeat visit, and type the species that they
    are of. For an imported layer, whose fields are named after the species, leave both blank.

    <b>Detection.</b> A species can be present and missed. Say what makes it easier to find: either
    effort (minutes, kilometres), or conditions such as the time of day.

    Repeat visits are what tells 'absent' from 'missed'. If no source has any, the map shows only
    where the species is more or less likely.
    """

    key, title, section = "define_source", "Define source", "define"
    form = (
        RECORDS,
        Text("NAME", "Name of this source", "If blank, the layer's name."),
        Columns("RESULTS", "Fields with the results, one for each visit"),
        TextList("SPECIES", "Species that those fields are of"),
        Choice(
            "KIND",
            "The results are",
            options={
                "Detections (1 or 0): the species may have been missed": "detections",
                "Counts of animals: the species may have been missed": "counts",
                "Presence and true absence, as in plots of trees": "perfect",
                "Presences only, such as sightings or specimens": "presence_only",
            },
        ),
        Columns("EFFORT", "Effort: more of it detects more", "Such as minutes and kilometres."),
        Choices(
            "TIMING",
            "Or detection changes with",
            "From the fields called date and start_time, or those named under Advanced Parameters.",
            options={"Day of the year": "day", "Time of day": "time"},
        ),
        Columns("CONDITIONS", "And with these numbers", "Such as wind speed or noise."),
        Columns("SITE", "Rows are repeat visits if they share (site)", "Such as a point's number."),
        THIN,
        ROLE,
        Columns(
            "CLASSES",
            "Detection differs between these classes",
            "Such as observers.",
            advanced=True,
        ),
        Flag("CURVED", "Detection may peak at a middle value", "Adds squares.", advanced=True),
        Text("DETECTION", "Or a detection formula", "Such as: day + I(day**2)", advanced=True),
        Choice(
            "BLANK",
            "A blank result means (blank)",
            options={
                "No visit, if the field also has zeros": None,
                "Not detected (zero)": "zero",
                "No visit (missing)": "missing",
            },
            advanced=True,
        ),
        TextList(
            "MISSING", "Codes that stand for no data (missing)", "As: -9999, ?", advanced=True
        ),
        Column("TRIALS", "Detections are out of this many trials", advanced=True),
        SITE_BY_CELL,
        Text("SUPPORT", "Each record covers an area this wide (support)", "As: 5km", advanced=True),
        BIAS,
        Column(
            "SPECIES_COLUMN",
            "With one row for each species: the field that names it",
            advanced=True,
        ),
        Columns("SURVEY", "And the fields that identify one survey", advanced=True),
        Column("DATE", "Date", advanced=True),
        Text("DATE_FORMAT", "Its format, if in doubt (date_format)", "As: %d/%m/%Y", advanced=True),
        Column("START_TIME", "Start time", advanced=True),
        *(replace(parameter, advanced=True) for parameter in PERIOD),
        *HISTORY,
        *COORDINATES,
        DEFINITION,
    )

    def execute(self, job: Job) -> dict[str, Any]:
        records = job["INPUT"]
        keys = {
            "path": records.path,
            **build_record_keys(job),
            **_build_result_keys(job),
            **_build_detection_keys(job),
        }
        keys.update(**job.get_values(*PASSTHROUGH_KEYS, "SPECIES"), **build_period_keys(job))
        return write_section(
            job, ProjectSection("sources", to_identifier(job["NAME"] or records.name), keys)
        )


def _build_result_keys(job: Job) -> dict[str, Any]:
    kind, fields, species = job["KIND"], job["RESULTS"], job["SPECIES"] or []
    key = "detections" if kind == "detections" or job["TRIALS"] else "counts"
    keys: dict[str, Any] = {"presence_only": True} if kind == "presence_only" else {}
    if job["SPECIES_COLUMN"]:
        return {**keys, key: fields} if fields else keys
    if not keys:
        source = job.read("Source", "INPUT")
        names = source.fields().names()
        imported = [name for name in names if f"{name}_count" in names]
        check_has_absences(source, fields or [n for n in species if n in names] or imported)
    if not fields:
        return {**keys, key: SPECIES}
    if len(species) != 1:
        raise QgsProcessingException(
            f"Type one name under {job.format_label('SPECIES')}: {', '.join(fields)}."
        )
    if all(species[0] in field for field in fields):
        # So that the same definition serves the layer's other species.
        fields = [field.replace(species[0], SPECIES) for field in fields]
    return {**keys, key: fields, "names": {species[0]: species[0]}}


def _build_detection_keys(job: Job) -> dict[str, Any]:
    picked = job.get_values("TIMING", "CONDITIONS", "CLASSES")
    job.require_at_most_one("EFFORT", "DETECTION", *[name.upper() for name in picked][:1])
    if job["KIND"] == "perfect":
        for name in [*picked, *job.get_values("EFFORT", "DETECTION")]:
            raise QgsProcessingException(
                f"With true absences nothing is missed, so leave "
                f"{job.format_label(name.upper())} blank."
            )
        return {"detection": "perfect"}
    if picked:
        numbers = [*picked.get("timing", []), *picked.get("conditions", [])]
        classes = picked.get("classes", [])
        formula = build_detection_formula(numbers, classes, job["CURVED"])
        return {"detection": formula, "fields": numbers + classes}
    return job.get_values("DETECTION")
