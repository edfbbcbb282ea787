"""One species' fits: for the present, without sub-models, and for scenarios with their own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import add_error_context
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.fit.build import Fitted, make_fit
from isdm_gis.fit.fit import Fit
from isdm_gis.inference.runtime import limit_blas_threads
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.modeling.metamodel import Influence, Metamodel

if TYPE_CHECKING:
    from isdm_gis.modeling.model import Model

NAIVE, INTEGRATED = "naive", "integrated"
MAX_INFLUENCE_ROWS = 4000


@dataclass(frozen=True, eq=False)
class ModelFit:
    """`by_weight` has, for each sub-model that counts, the answer at other weights."""

    fitted: Fitted
    metamodel: Metamodel
    by_weight: pd.DataFrame | None = None


@dataclass(frozen=True)
class ModelFits:
    """`naive` is None where the species has no sub-model. Models that are alike are one object."""

    present: ModelFit
    naive: ModelFit | None
    scenarios: Mapping[str, ModelFit]

    @classmethod
    def fit(cls, owner: Model) -> Self:
        fits: dict[tuple[str, ...], ModelFit] = {}

        def model(metamodel: Metamodel, scenario: str | None = None) -> ModelFit:
            key = tuple(metamodel.weights)
            if key not in fits:
                fits[key] = fit_metamodel(
                    owner, metamodel, owner.project.sampling, owner.project.seed, scenario
                )
            return fits[key]

        present = model(owner.metamodel())
        naive = model(Metamodel(owner.naive, ())) if owner.submodels else None
        informed = dict.fromkeys(submodel.settings.scenario for submodel in owner.submodels)
        scenarios = {name: model(owner.metamodel(name), name) for name in informed if name}
        return cls(present, naive, scenarios)

    @classmethod
    def from_member(cls, owner: Model, fitted: Fitted) -> Self:
        """Of a species that was fitted in its community."""
        return cls(ModelFit(fitted, owner.metamodel()), None, {})

    def iterate_labelled(self) -> Iterator[tuple[str, ModelFit]]:
        """The naive model and the integrated ones, as tables and figures name them."""
        if self.naive:
            yield NAIVE, self.naive
        if self.present is not self.naive:
            yield INTEGRATED, self.present
        for name, model in self.scenarios.items():
            if model is not self.present:
                yield f"{INTEGRATED} for {name}", model

    def get_converged_fits(self) -> dict[str, Fit]:
        return {
            label: model_fit.fitted.fit
            for label, model_fit in self.iterate_labelled()
            if model_fit.fitted.fit.converged
        }

    def require_convergence(self) -> None:
        self.present.fitted.fit.require_convergence()
        for label, model in self.iterate_labelled():
            with add_error_context(f"the model '{label}'"):
                model.fitted.fit.require_convergence()


def fit_metamodel(
    owner: Model,
    metamodel: Metamodel,
    sampling: SamplingSettings,
    seed: int,
    scenario: str | None = None,
) -> ModelFit:
    fitted = make_fit(metamodel.training, sampling, seed)
    if not metamodel.weights or not fitted.fit.converged:
        return ModelFit(fitted, metamodel)
    rows = _sample_design_rows(metamodel, owner.extractors[scenario])
    influence, metadata = Influence(metamodel, rows), fitted.fit.metadata
    with track_progress("Weighing the evidence"), limit_blas_threads():
        shares = influence.information_shares()
        submodels = {
            name: described | {"information_share": shares[name]} | influence.conflict(name)
            for name, described in metadata.submodels.items()
        }
        by_weight = pd.concat(map(influence.by_weight, metamodel.weights), ignore_index=True)
    for note in filter(None, (entry["conflict_note"] for entry in submodels.values())):
        emit_notice(f"{metadata.species}: {note}")
    metadata = metadata.model_copy(update={"submodels": submodels, "information_shares": shares})
    return ModelFit(
        replace(fitted, fit=replace(fitted.fit, metadata=metadata)), metamodel, by_weight
    )


def _sample_design_rows(metamodel: Metamodel, extractor: CovariateExtractor) -> np.ndarray:
    """An even sample of the map's cells, or with no map the sites and the treatments."""
    training = metamodel.training
    design = training.model.predictor
    if training.mappable:
        year = max(training.years, default=None)
        cells = extractor.find_complete_cells(design.names, year)
        table = extractor.extract_at_cells(
            design.names, cells[:: len(cells) // MAX_INFLUENCE_ROWS + 1], year
        )
    else:
        sites = pd.concat([source.visited for source in training.sources])
        covariates = [
            submodel.covariates for submodel in metamodel.submodels if len(submodel.covariates)
        ]
        table = pd.concat([sites[:: len(sites) // MAX_INFLUENCE_ROWS + 1], *covariates])
    rows = design.build_matrix(table, covariates_only=True)
    return rows[np.isfinite(rows).all(axis=1) & rows.any(axis=1)]
