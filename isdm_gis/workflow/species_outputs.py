"""Filling one species' folder from its fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from isdm_gis.assessment.checks import check_fit
from isdm_gis.core.errors import NotConvergedError
from isdm_gis.core.progress import collect_notices, emit_notice, suppress_notices
from isdm_gis.fit.build import Fitted
from isdm_gis.fit.fit import Fit
from isdm_gis.modeling.fits import ModelFit, ModelFits
from isdm_gis.modeling.inputs import Inputs
from isdm_gis.modeling.model import Model
from isdm_gis.modeling.warnings import emit_warnings
from isdm_gis.planning.reliability import MapUncertainty
from isdm_gis.planning.summary import MapSummary
from isdm_gis.storage.atomic import make_staging_directory
from isdm_gis.storage.layout import ModelLayout, OutputLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.workflow import outputs
from isdm_gis.workflow.provenance import compute_median_detection, provenance

MUCH_EXTRAPOLATION = 0.05


def write_species(
    species: str,
    inputs: Inputs,
    member: tuple[Model, Fitted] | None = None,
    *,
    maps: bool,
    own_covariates: bool,
    reading_notices: Sequence[str],
    scratch: Path,
) -> tuple[Path, str | None]:
    """A folder in `scratch`, laid out as a run's, and why its fits did not converge, if so."""
    with collect_notices() as notices:
        prepared = member[0] if member else Model.from_inputs(species, inputs)
        emit_warnings(prepared)
        models = ModelFits.from_member(*member) if member else ModelFits.fit(prepared)
        fit = models.present.fitted.fit
        fit.warn_if_relative()
        with make_staging_directory(scratch, destination=scratch.parent) as root:
            (layout := OutputLayout(root).get_species(species)).root.mkdir()
            if own_covariates:
                outputs.write_covariates(inputs.rasters, layout)
            extra = SpeciesFolder(inputs, prepared, models, maps).write_results(layout)
            extra |= {"notices": [*reading_notices, *notices], "provenance": provenance(prepared)}
            extra["median_detection"] = compute_median_detection(prepared, fit)
            outputs.write_tables(fit, prepared.ledger, extra, layout)
            exact = prepared.summaries.add_to_rasters(inputs.rasters, None)
            outputs.write_summaries(
                fit, prepared.rasters, exact, OutputLayout(root), extra["mapped"]
            )
    try:
        models.require_convergence()
    except NotConvergedError as error:
        return root, str(error)
    return root, None


@dataclass(frozen=True)
class SpeciesFolder:
    """Without `maps`, it gets only fits and tables."""

    inputs: Inputs
    prepared: Model
    models: ModelFits
    maps: bool
    _checks: dict[ModelFit, dict[str, Any]] = field(default_factory=dict)

    def write_results(self, layout: ModelLayout) -> dict[str, Any]:
        """All but the tables of the present fit. Returns what its summary.json adds."""
        models, naive = self.models, self.models.naive
        summary, naive_summary = self._outline(models.present), {}
        if naive:
            with suppress_notices():
                naive_summary = self._outline(naive)
        for scenario in self.prepared.extractors:
            model = models.scenarios.get(scenario or "", models.present)
            where = layout.get_scenario(scenario)
            figures = self._write_date(model, scenario, where, layout.naive, naive_summary)
            if scenario in models.scenarios:
                outputs.write_fit_files(model.fitted.fit, where)
            _note(summary, scenario, figures | self._about(model, scenario))
        if naive:
            outputs.write_tables(
                naive.fitted.fit, self.prepared.ledger, naive_summary, layout.naive
            )
            self._write_comparisons(layout)
        self._write_trend(models.present.fitted.fit, layout)
        return summary | self._about(models.present, None)

    def _write_trend(self, fit: Fit, layout: ModelLayout) -> None:
        """With no map, trend.csv is of the mean over the surveyed sites."""
        if not (fit.metadata.years and fit.converged and self.maps):
            return
        if self._why_not_mapped(fit):
            write_csv(fit.compute_trend(), layout.trend_table)
            return
        from isdm_gis.fit.rasters import write_trend

        write_trend(fit.predict_trend(self.prepared.extractors[None].stack), layout.root)

    def _outline(self, model: ModelFit) -> dict[str, Any]:
        why_not = self._why_not_mapped(model.fitted.fit)
        if model.fitted.fit.converged and model not in self._checks:
            self._checks[model] = check_fit(model.fitted, self.inputs.project.seed)
        fields = {
            "mapped": not why_not,
            "why_not_mapped": why_not,
            "checks": self._checks.get(model),
        }
        stack = self.prepared.extractors[None].stack
        uncertainty = None if why_not else MapUncertainty.from_fit(model.fitted.fit, stack)
        return fields | {"map_uncertainty": uncertainty}

    def _why_not_mapped(self, fit: Fit) -> str | None:
        if why := self.inputs.project.unmapped_reason:
            return why
        if not fit.converged:
            return "the fit did not converge"
        return None if self.maps else "only the fit was asked for"

    def _about(self, model: ModelFit, scenario: str | None) -> dict[str, Any]:
        """The sub-models behind a date's maps, those of weight 0 included."""
        about = model.fitted.fit.metadata
        idle = {"information_share": 0.0, "conflict": False, "conflict_note": None}
        submodels = {
            one.name: about.submodels.get(one.name) or one.settings.described | idle
            for one in self.prepared.metamodel(scenario).submodels
        }
        if scenario is None:
            return {"submodels": submodels}
        own = ModelLayout(Path()).get_scenario(
            scenario if scenario in self.models.scenarios else None
        )
        return {
            "fit": own.fit.as_posix(),
            "converged": about.convergence.is_met,
            "submodels": submodels,
            "information_shares": about.information_shares,
        }

    def _write_date(
        self,
        model: ModelFit,
        scenario: str | None,
        layout: ModelLayout,
        naive_layout: ModelLayout,
        naive_summary: dict[str, Any],
    ) -> dict[str, Any]:
        maps = self._write_maps(model, scenario, layout)
        if maps is not None and scenario:
            from isdm_gis.covariates.io import write_stack

            write_stack(self.inputs.rasters.scenarios[scenario], layout.covariates)
        if naive := self.models.naive:
            where = naive_layout.get_scenario(scenario)
            with suppress_notices():
                theirs = self._write_maps(naive, scenario, where, maps if model is naive else None)
                _note(naive_summary, scenario, _figures(theirs))
                if maps is not None and theirs is not None:
                    from isdm_gis.workflow.metamodel_outputs import write_differences

                    write_differences(self.prepared, self.models, scenario, maps, theirs, layout)
        figures = _figures(maps)
        if (share := figures.get("extrapolated_share", 0)) > MUCH_EXTRAPOLATION:
            label = f"the scenario '{scenario}'" if scenario else "the map"
            emit_notice(
                f"{model.fitted.fit.species}: {share:.0%} of {label} has covariates outside the "
                "surveyed range. See extrapolation.tif."
            )
        return figures

    def _write_maps(
        self, model: ModelFit, scenario: str | None, layout: ModelLayout, maps: Any = None
    ) -> Any:
        """The Dataset of maps, if there can be one. `maps` spares predicting it again."""
        fit, lookups = model.fitted.fit, self.prepared.extractors
        if self._why_not_mapped(fit):
            return None
        from isdm_gis.fit.rasters import write_maps

        if maps is None:
            baseline = lookups[None].stack if scenario else None
            maps = fit.predict(lookups[scenario].stack, baseline=baseline)
        write_maps(maps, layout.root)
        return maps

    def _write_comparisons(self, layout: ModelLayout) -> None:
        from isdm_gis.workflow.metamodel_outputs import range_table, write_comparisons

        write_comparisons(self.models, layout)
        if self.maps:
            from isdm_gis.workflow.metamodel_outputs import draw_figures

            draw_figures(self.prepared, self.models, layout)
        if self.maps and not self.inputs.project.unmapped_reason:
            write_csv(range_table(self.prepared, self.models), layout.range_table)


def _figures(maps: Any) -> dict[str, Any]:
    if maps is None:
        return {}
    mess = maps["mess"].to_numpy()
    share = float((mess < 0).sum() / np.isfinite(mess).sum())
    figures = {"cells": int(maps["occupancy"].count()), "extrapolated_share": share}
    if (abundance := maps.get("abundance")) is not None:
        figures["abundance_extrapolated_share"] = float(
            abundance.where(mess < 0).sum() / abundance.sum()
        )
    return figures


def _note(summary: dict[str, Any], scenario: str | None, figures: Mapping[str, Any]) -> None:
    scenarios = summary.setdefault("scenarios", {})
    if scenario:
        scenarios[scenario] = dict(figures)
    elif "cells" in figures:
        summary["map"] = {key: figures[key] for key in MapSummary.model_fields if key in figures}
