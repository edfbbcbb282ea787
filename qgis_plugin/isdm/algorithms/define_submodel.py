"""A mechanistic model's raster, an experiment or an earlier fit as a [submodels.NAME] section."""

from __future__ import annotations

from typing import Any

from qgis.core import QgsProcessingException

from ..forms.inputs import (
    Band,
    Column,
    Columns,
    Features,
    File,
    Flag,
    Number,
    Raster,
    Text,
    TextList,
)
from ..forms.job import Job
from ..projects.sections import (
    QUADRATIC,
    ProjectSection,
    format_terms,
    to_identifier,
    write_section,
)
from .base import Algorithm
from .define_source import DEFINITION

FITS = "Fits (*.nc)"


class DefineSubmodel(Algorithm):
    """Adds knowledge that does not come from surveys. The result is a small table: choose it under
    'Sub-models' in 'Fit a metamodel'. Give one of three things.

    <b>A raster</b> of the probability of presence (0 to 1) from a mechanistic model, for the
    present or for a scenario.

    <b>An experiment</b>, with a row for each treatment: the population's growth rate, its standard
    error, and the conditions, in fields named as the model's covariates are.

    <b>An earlier fit</b>, to update with new surveys.

    The weight says how far you trust it: 1 counts it in full, and 0 not at all.
    """

    key, title, section = "define_submodel", "Define sub-model", "define"
    form = (
        Text("NAME", "Name of the sub-model", required=True),
        Raster("RASTER", "A raster of probabilities"),
        Band("BAND", "Band, if it has several", advanced=True),
        Features("EXPERIMENT", "Or the table of an experiment"),
        Column("GROWTH", "Its growth rate", parent="EXPERIMENT"),
        Column("STANDARD_ERROR", "The standard error of that", parent="EXPERIMENT"),
        Columns(
            "VARIED",
            "The conditions that it varied",
            "Each gets a humped curve.",
            parent="EXPERIMENT",
        ),
        File("FIT", "Or an earlier fit (fit.nc)", file_filter=FITS),
        Number("WEIGHT", "Weight", default=1.0, maximum=1e6),
        Text("SCENARIO", "It applies to the scenario called", "If blank, to the present."),
        TextList("SPECIES", "Only for these species", advanced=True),
        Flag(
            "BY_SITES",
            "Each cell of the raster counts as much as its survey sites (trials)",
            "Otherwise each counts as one site.",
            advanced=True,
        ),
        Column(
            "PROBABILITY",
            "The experiment's probability of persisting, in place of growth",
            parent="EXPERIMENT",
            advanced=True,
        ),
        Text("FORMULA", "Or the experiment's formula", "As: rain + I(rain**2)", advanced=True),
        TextList(
            "AT",
            "Other covariates in the experiment (at)",
            "As: temperature=12, ph=6.5. If blank, their averages.",
            advanced=True,
        ),
        DEFINITION,
    )

    def execute(self, job: Job) -> dict[str, Any]:
        kind = job.require_exactly_one("RASTER", "EXPERIMENT", "FIT")
        if kind == "RASTER":
            keys = {"probability": job[kind].path, **job[kind].keys, **job.get_values("BAND")}
            keys.update({"trials": "sites"} if job["BY_SITES"] else {})
        else:
            keys = _build_experiment_keys(job) if kind == "EXPERIMENT" else job.get_values("FIT")
        keys.update(job.get_values("WEIGHT", "SCENARIO", "SPECIES"))
        return write_section(job, ProjectSection("submodels", to_identifier(job["NAME"]), keys))


def _build_experiment_keys(job: Job) -> dict[str, Any]:
    job.require_exactly_one("VARIED", "FORMULA")
    keys = {"experiment": job["EXPERIMENT"].path, **job["EXPERIMENT"].keys}
    keys.update(job.get_values("GROWTH", "STANDARD_ERROR", "PROBABILITY"))
    keys["formula"] = job["FORMULA"] or " + ".join(format_terms(job["VARIED"], QUADRATIC))
    for setting in job["AT"] or ():
        name, _, value = setting.partition("=")
        try:
            keys.setdefault("at", {})[name.strip()] = float(value)
        except ValueError:
            raise QgsProcessingException(
                f"{job.format_label('AT')} has '{setting}'. Write a name, = and a number: "
                "temperature=12"
            ) from None
    return keys
