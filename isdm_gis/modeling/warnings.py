"""What a project allows, but its author may not have meant. None of it needs a fit."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from isdm_gis.core.errors import format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import drop_coordinate_names
from isdm_gis.covariates.recipes import sort_by_dependency
from isdm_gis.covariates.years import YEAR, list_yearly_layers

if TYPE_CHECKING:
    from isdm_gis.modeling.model import Model

NOTABLE_FRACTION = 0.01
MIN_DETECTIONS = 50


def emit_warnings(model: Model, *, expects_map: bool = True) -> None:
    species = model.naive.species
    if (reason := model.project.unmapped_reason) and expects_map:
        emit_notice(f"{species} is fitted but not mapped: {reason}.")
    for text in (*_find_source_warnings(model), *(() if reason else _find_map_warnings(model))):
        emit_notice(f"{species}: {text}")


def _find_source_warnings(model: Model) -> Iterator[str]:
    for name, settings in model.project.used_sources.items():
        if keys := settings.unused_keys:
            yield f"'{name}' has the role 'covariate', which does not use {format_names(keys)}."
    used = model.usage.set_index("source")["used"]
    missing = model.ledger.query("step == 'missing' and source in @used.index")
    for source, rows in missing.groupby("source", sort=False):
        if (missing_count := rows["records"].sum()) > NOTABLE_FRACTION * used[source]:
            reasons = ", ".join(rows["reason"])
            yield f"{missing_count:,} records of '{source}' are left out: {reasons}."
    for source in model.naive.sources:
        repeated = source.detections[source.trials > 1]
        if np.count_nonzero(repeated) >= MIN_DETECTIONS and repeated.max() == 1:
            yield (
                f"no record of '{source.name}' has more than one detection among its trials. If "
                "its column says only whether the species was found, remove 'trials'."
            )


def _find_map_warnings(model: Model) -> Iterator[str]:
    project, extractor = model.project, model.naive.extractor
    names = drop_coordinate_names(project.model.formula.names, project.spatial)
    names = [name for name in names if not (project.has_years and name == YEAR)]
    assert extractor.grid is not None
    if (yearly := list_yearly_layers(extractor.stack, names)) and not project.has_years:
        yield (
            f"the model has no '{YEAR}' term, so the maps take {format_names(yearly)} of "
            f"{extractor.last_year}, the last surveyed year."
        )
    region = extractor.grid.mask.sum()
    if (fraction := 1 - len(extractor.find_complete_cells(names)) / region) > NOTABLE_FRACTION:
        incomplete_names = [
            name for name in names if len(extractor.find_complete_cells([name])) < region
        ]
        yield (
            f"{fraction:.0%} of the region has a gap in {format_names(incomplete_names)}. It is "
            "not mapped, and totals leave it out. If a gap stands for a value, give that as 'fill'."
        )
    informed = {submodel.settings.scenario for submodel in model.submodels}
    for scenario, changed in project.scenarios.items():
        read = sort_by_dependency(names, project.covariates)
        if scenario not in informed and changed.keys().isdisjoint(read):
            yield (
                f"the scenario '{scenario}' changes no covariate of model.{project.model.state}, "
                "so its maps are those of the present."
            )
