"""The surveys' model with sub-models added: how much each counts, and whether it conflicts.

Influence comes from posterior modes and the curvature there, so it needs no further sampling.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from isdm_gis.core.errors import add_error_context
from isdm_gis.core.progress import suppress_notices
from isdm_gis.fit.build import Training
from isdm_gis.inference.laplace import DIFFERENCE_STEP, Approximation, Density, Mode, find_mode
from isdm_gis.inference.likelihood import LogLikelihood
from isdm_gis.model.joint import JointModel
from isdm_gis.model.parameters import qualify
from isdm_gis.model.settings import OCCUPANCY
from isdm_gis.model.terms.base import Term
from isdm_gis.model.terms.spline import ThinPlate
from isdm_gis.submodels.base import Submodel
from isdm_gis.submodels.prior_fit import PriorFit

PRIOR = "prior"
MULTIPLES = (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
NO_WEIGHT = 1e-9  # with 0, the models would not share a layout
MAX_CONFLICT_SITES = 5000
CONFLICT_SDS, CONFLICT_FRACTION = 3.0, 0.1
NEGLIGIBLE_SD = 0.05  # of the naive SD; it keeps rounding errors from counting as shifts


@dataclass(frozen=True, eq=False)
class Metamodel:
    """`submodels` may have weight 0. They are then described, but change nothing."""

    naive: Training
    submodels: Sequence[Submodel]

    @property
    def weights(self) -> dict[str, float]:
        """Of the sub-models that count."""
        return {
            submodel.name: submodel.settings.weight
            for submodel in self.submodels
            if submodel.settings.weight
        }

    @cached_property
    def training(self) -> Training:
        if not self.weights:
            return self.naive
        active, described = (
            [submodel for submodel in self.submodels if submodel.name in self.weights],
            {},
        )
        for submodel in active:
            with add_error_context(f"sub-model '{submodel.name}'"):
                described[submodel.name] = submodel.describe()
        model = self.build_model(self.weights, imputed=True)
        return replace(
            self.naive,
            model=model,
            submodels=described,
            imputations=[
                each for submodel in active for each in submodel.imputations(model.predictor)
            ],
            prior_fit=self.prior.fit if self.prior else None,
        )

    @property
    def prior(self) -> PriorFit | None:
        fits = (submodel for submodel in self.submodels if isinstance(submodel, PriorFit))
        return next((submodel for submodel in fits if submodel.settings.weight), None)

    def build_model(self, weights: Mapping[str, float], *, imputed: bool = False) -> JointModel:
        """With one more component for each of `weights`, in their order."""
        model, by_name = (
            self._survey_model,
            {submodel.name: submodel for submodel in self.submodels},
        )
        for name, weight in weights.items():
            with add_error_context(f"sub-model '{name}'"):
                model = by_name[name].add_to(model, weight, imputed=imputed)
        return model

    @cached_property
    def _survey_model(self) -> JointModel:
        """The naive model, with room in its smooths to bend wherever a sub-model has rows."""
        naive, predictor = self.naive, self.naive.model.predictor
        extra_rows = [
            submodel.covariates for submodel in self.submodels if submodel.name in self.weights
        ]
        specs = {
            spec.label: spec
            for spec in naive.settings.formulas[OCCUPANCY].smooths
            if not spec.is_spatial
        }
        if self.prior or not extra_rows or not specs:
            return naive.model

        def widen(term: Term) -> Term:
            if not isinstance(term, ThinPlate) or term.is_spatial:
                return term
            spec = replace(specs[term.label], size=term.column_count + 1)
            (wider,) = ThinPlate.fit(spec, naive.visited, naive.options, pd.concat(extra_rows))
            return wider.model_copy(update={"by": term.by})

        wider = predictor.replace_terms([widen(term) for term in predictor.terms])
        with suppress_notices():
            return JointModel.build(
                naive.settings,
                naive.sources,
                naive.options,
                {**naive.model.predictors, OCCUPANCY: wider},
            )


@dataclass(frozen=True, eq=False)
class Influence:
    """`rows` are design rows of the places that the fit is for."""

    metamodel: Metamodel
    rows: np.ndarray

    def information_shares(self) -> dict[str, float]:
        """By source, sub-model and prior: the share of the precision of logit ψ at `rows`."""
        mode, precision = self._integrated, _get_precision(self._integrated)
        density = mode.approximation.density
        model, layout, size = density.model, density.layout, density.layout.dense_size
        prior = np.diag(density.evaluate_prior(mode.hyperparameters).precision[:size])
        basis = DIFFERENCE_STEP * np.linalg.inv(np.linalg.cholesky(precision)).T[None]

        def get_dense_index(part: str) -> np.ndarray:
            index = layout.get_index(*(qualify(part, p.name) for p in model.parameters[part]))
            return index[index < size]

        shared = get_dense_index(OCCUPANCY)
        precisions = {PRIOR: prior[np.ix_(shared, shared)]}
        for component in model.components:
            likelihood = LogLikelihood.from_components((component,), layout, density.lane_count)
            alone, own = replace(density, likelihood=likelihood), get_dense_index(component.name)
            information = alone.compute_information(mode.point[None], basis)[0]
            # What a source spends on its own detection parameters says nothing of ψ.
            cross = information[np.ix_(own, shared)]
            nuisance_information = cross.T @ np.linalg.solve(
                (information[:size] + prior)[np.ix_(own, own)], cross
            )
            precisions[component.name] = information[np.ix_(shared, shared)] - nuisance_information
        rows = _expand_rows(self.rows, mode)[:, shared]
        spread = np.linalg.solve(sum(precisions.values()), rows.T).T
        shares = {
            name: max(np.mean(np.vecdot(spread @ block, spread) / np.vecdot(spread, rows)), 0)
            for name, block in precisions.items()
        }
        return {name: float(fraction / sum(shares.values())) for name, fraction in shares.items()}

    def conflict(self, name: str) -> dict[str, Any]:
        """Whether it moves ψ at the surveyed sites further than evidence of the same truth would.

        If both were right, the shift in logit ψ would have the variance that it takes away.
        """
        weights = self.metamodel.weights
        naive, naive_precision = self._naive, _get_precision(self._naive)
        joint = find_mode(
            self._build_density({name: weights[name]}), naive, fix_hyperparameters=True
        )
        without = Approximation.from_points(
            naive.approximation.density,
            joint.point[None, None],
            joint.hyperparameters,
            joint.approximation,
        )
        added = joint.approximation.information[0] - without.information[0]
        values, vectors = np.linalg.eigh(added)
        added = (vectors * values.clip(min=0)) @ vectors.T

        rows = _expand_rows(self._surveyed_rows(), naive)
        before, after = (
            np.vecdot(np.linalg.solve(precision, rows.T).T, rows)
            for precision in (naive_precision, naive_precision + added)
        )
        logits = [rows @ mode.point[0, : rows.shape[1]] for mode in (naive, joint)]
        allowed = np.sqrt(before - after + NEGLIGIBLE_SD**2 * before)
        # A shift between two logits that both mean "absent" matters to nobody.
        variance = np.max([expit(logit) * expit(-logit) for logit in logits], axis=0)
        is_shifted = np.abs(logits[1] - logits[0]) > CONFLICT_SDS * allowed
        fraction = float(np.average(is_shifted, weights=variance + 1e-12))
        note = (
            f"the sub-model '{name}' conflicts with the surveys: at {fraction:.0%} of the surveyed "
            f"sites where occupancy is in doubt, it moves occupancy by over {CONFLICT_SDS:g} times "
            "what chance allows. The intervals are then too narrow. Look at its disagreement map, "
            "and lower its weight or leave it out."
        )
        result = fraction > CONFLICT_FRACTION
        return {
            "conflict": result,
            "conflict_share": fraction,
            "conflict_note": note if result else None,
        }

    def by_weight(self, name: str) -> pd.DataFrame:
        """The answer at the mode, for weights around the sub-model's own."""
        weights, mode, prior = self.metamodel.weights, self._naive, self.metamodel.prior
        max_weight = 1 if prior and prior.name == name else np.inf
        trial_weights, result = (
            [*dict.fromkeys(min(weights[name] * k, max_weight) for k in MULTIPLES)],
            [],
        )
        for weight in trial_weights:
            density = self._build_density(weights | {name: weight})
            mode = find_mode(density, mode)
            index = density.layout.get_index(*density.model.coefficient_names)
            result.append(density.constrain(mode.point[None])[0][0, 0, index])
        coefficients = np.array(result)
        occupancy = expit(coefficients @ self.rows.T)
        terms = self.metamodel.training.model.predictor.reported_columns
        answer = {
            "submodel": name,
            "weight": trial_weights,
            "mean_occupancy": occupancy.mean(axis=1),
            "mean_change": np.abs(occupancy - occupancy[0]).mean(axis=1),
        }
        return pd.DataFrame(answer | {f"mode of {t}": coefficients[:, i] for i, t in terms.items()})

    @cached_property
    def _naive(self) -> Mode:
        return find_mode(self._build_density({}))

    @cached_property
    def _integrated(self) -> Mode:
        return find_mode(self._build_density(self.metamodel.weights), self._naive)

    def _build_density(self, weights: Mapping[str, float]) -> Density:
        all_results = {name: weights.get(name) or NO_WEIGHT for name in self.metamodel.weights}
        return Density.from_model(self.metamodel.build_model(all_results))

    def _surveyed_rows(self) -> np.ndarray:
        training = self.metamodel.training
        sites = training.visited[:: len(training.visited) // MAX_CONFLICT_SITES + 1]
        rows = training.model.predictor.build_matrix(sites, covariates_only=True)
        return rows[rows.any(axis=1)]


def _expand_rows(rows: np.ndarray, mode: Mode) -> np.ndarray:
    """Rows of the occupancy matrix, with a column for each entry of the dense block."""
    density = mode.approximation.density
    expanded = np.zeros((len(rows), density.layout.dense_size))
    expanded[:, density.layout.get_index(*density.model.coefficient_names)] = rows
    return expanded


def _get_precision(mode: Mode) -> np.ndarray:
    prior = mode.approximation.density.evaluate_prior(mode.hyperparameters)
    return mode.approximation.add_prior(prior.precision)[0]
