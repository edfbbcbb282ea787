"""An experiment, as a constraint on logit ψ along the covariates that it varied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import ndtr

from isdm_gis.core.errors import InputError, NotConvergedError, add_error_context, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.covariates.recipes import COORDINATES, Recipe, sort_by_dependency
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import coefficient_table, summarize_rows
from isdm_gis.inference.sampler import sample
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.data import Observations
from isdm_gis.model.formula import Formula, parse_formula
from isdm_gis.model.joint import JointModel
from isdm_gis.model.likelihoods.constraints import BetaRegression, NormalConstraint
from isdm_gis.model.prediction import Prediction
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import OCCUPANCY
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.terms.linear import Column, Linear
from isdm_gis.submodels.base import Submodel, SubmodelContext
from isdm_gis.submodels.settings import ExperimentSettings
from isdm_gis.surveys.io.columns import RawTable
from isdm_gis.surveys.io.tables import open_table

MIN_PROBABILITY = 1e-4
MAX_TREATMENTS = 10_000
DRAWS_FOR_CURVES = 2000
PRIOR_SD = 31.6
# A few treatments give heavy tails, and the covariance needs this many draws to settle.
EFFECTIVE_DRAWS = 20_000
POINTS_BETWEEN = 200


@dataclass(frozen=True)
class Conditions:
    """The model's covariates in an experiment: varied, computed from those, or else `held`."""

    names: tuple[str, ...]
    derived: Mapping[str, str]  # expressions, each after its inputs
    held: Mapping[str, float | str]

    @classmethod
    def from_context(
        cls, varied: list[str], at: Mapping[str, float | str], context: SubmodelContext
    ) -> Self:
        recipes: Mapping[str, Recipe] = context.extractors[None].recipes
        readable = sort_by_dependency(context.names, recipes)
        for name in {*varied, *at} - {*readable}:
            raise InputError(
                f"'{name}' is not a covariate of model.occupancy. {suggest_names(name, readable)}"
            )
        derived: dict[str, str] = {}
        needed = set(context.names)
        for name in readable:
            inputs = set(recipes[name].inputs) if name in recipes else set()
            if name not in {*varied, *at} and inputs & {*varied, *derived}:
                derived[name] = str(recipes[name].expression)
                needed |= inputs
        held = {n: {**context.typical, **at}.get(n) for n in sorted(needed - {*varied, *derived})}
        for name, value in held.items():
            if value is None:
                raise InputError(
                    f"a covariate of the model is computed from '{name}' and from what the "
                    f"experiment varied. Give its value there, as at = {{ {name} = … }}."
                )
            if isinstance(value, str) and name not in context.classes:
                raise InputError(f"at: '{name}' is '{value}', and it must be a number.")
        return cls(tuple(context.names), derived, {n: v for n, v in held.items() if v is not None})

    def at(self, varied: pd.DataFrame) -> pd.DataFrame:
        table = varied.assign(**self.held)
        for name, text in self.derived.items():
            expression = Expression.parse(text)
            table[name] = expression.evaluate(
                {n: table[n].to_numpy(float) for n in expression.names}
            )
        return table[list(self.names)]


@dataclass(frozen=True, eq=False)
class Experiment(Submodel):
    settings: ExperimentSettings
    curve: GrowthCurve
    conditions: Conditions

    @classmethod
    def read(
        cls,
        name: str,
        settings: ExperimentSettings,
        context: SubmodelContext,
        naive: LinearPredictor,
    ) -> Self:
        formula = parse_formula(settings.formula)
        conditions = Conditions.from_context(formula.names, settings.at, context)
        raw = open_table(settings.experiment, settings.layer)
        raw = replace(raw, decimal=settings.decimal or raw.decimal)
        if len(raw) > MAX_TREATMENTS:
            raise InputError(
                f"{raw.path.name} has {len(raw):,} rows, and the limit is {MAX_TREATMENTS:,}. "
                "Give one row a treatment."
            )
        for column in formula.names:
            raw.raise_for_rows(raw.blank(column), column, "Fill it in, or remove the treatment.")
        treatments = pd.DataFrame({column: raw.values(column).array for column in formula.names})
        probability = _probabilities(raw, settings)
        with add_error_context("formula"):
            curve = GrowthCurve.from_treatments(
                formula, treatments, probability, [*context.classes], context.seed
            )
        covariates = conditions.at(treatments)
        for row in np.flatnonzero(~naive.find_defined_rows(covariates))[:1]:
            raise InputError(
                f"{raw.locate(row)}: model.occupancy has no value at this treatment, with the "
                "others held as 'at' says. It holds a class that no survey had, or a term is "
                "undefined there."
            )
        return cls(name, settings, covariates, curve, conditions)

    def add_to(self, model: JointModel, weight: float, *, imputed: bool) -> JointModel:
        """The model's curve, projected on the experiment's terms, has those terms' posterior.

        What is left of it is near 0, with their mean variance. Otherwise a smooth could meet the
        constraint by wiggling around the experiment's curve.
        """
        design, basis, draws = model.predictor, self.curve.basis, np.concatenate(self.curve.draws)
        projected = (
            basis.T @ design.build_matrix(self.covariates, covariates_only=True) / len(basis)
        )
        covariance = np.atleast_2d(np.cov(draws.T))
        among = self.curve.among_treatments()
        left = design.build_matrix(self.conditions.at(among), covariates_only=True)
        left = (left - self.curve.matrix(among) @ projected)[np.isfinite(left).all(axis=1)]
        left = np.asarray(np.linalg.qr(left / np.sqrt(len(left)), mode="r"))
        rows, data = NormalConstraint.whiten(
            np.vstack([projected, left]),
            np.r_[draws.mean(axis=0), np.zeros(len(left))],
            block_diag(covariance, covariance.diagonal().mean() * np.eye(len(left))),
            weight,
        )
        return model.add_factor(self.name, NormalConstraint(), rows, data)

    def occupancy(self, varied: pd.DataFrame) -> np.ndarray:
        """The experiment's own mean, SD and 95% interval, as (4, rows)."""
        draws = np.concatenate(self.curve.draws)
        matrix = self.curve.matrix(varied).astype(np.float32)
        coefficients = draws[:: len(draws) // DRAWS_FOR_CURVES].T.astype(np.float32)
        return summarize_rows(lambda rows: Prediction(matrix[rows], coefficients), len(matrix))

    def disagreement(
        self, naive: Fit, naive_map: np.ndarray, extractor: CovariateExtractor
    ) -> np.ndarray:
        """Along the varied covariates alone, in the cells that lie within the treatments' range."""
        treatments = self.curve.treatments
        cells = np.flatnonzero(~np.isnan(naive_map))
        varied = extractor.extract_at_cells(list(treatments), cells)
        amounts = [name for name in treatments if name not in self.curve.design.levels]
        low, high = treatments[amounts].min(), treatments[amounts].max()
        within = ((varied[amounts] >= low) & (varied[amounts] <= high)).all(axis=1).to_numpy()
        varied, draws = varied[within], naive.get_draws()
        table = self.conditions.at(varied)
        predicted = summarize_rows(
            lambda rows: draws.predict(table.iloc[rows], covariates_only=True), len(table)
        )
        difference = np.full(naive_map.shape, np.nan, np.float32)
        difference.ravel()[cells[within]] = self.occupancy(varied)[0] - predicted[0]
        return difference

    def describe(self) -> dict[str, Any]:
        terms = self.curve.design.labels
        table = coefficient_table(self.name, terms, self.curve.coefficients)
        return super().describe() | {
            "formula": self.settings.formula,
            "treatments": len(self.covariates),
            "at": {
                name: value
                for name, value in self.conditions.held.items()
                if name not in COORDINATES
            },
            "coefficients": table.to_dict("records"),
        }


def _probabilities(raw: RawTable, settings: ExperimentSettings) -> np.ndarray:
    """P(growth > 0) at each treatment."""

    def numbers(column: str) -> np.ndarray:
        values = raw.numbers(column, {})
        raw.raise_for_rows(np.isnan(values), column, "Fill it in, or remove the treatment.")
        return values

    if settings.probability:
        probability = numbers(settings.probability)
        rule = "A probability lies from 0 to 1. If these are percentages, divide them by 100."
        raw.raise_for_rows((probability < 0) | (probability > 1), settings.probability, rule)
    else:
        column = str(settings.standard_error)
        error = numbers(column)
        rule = "A standard error must be above 0. Correct it, or remove the treatment."
        raw.raise_for_rows(error <= 0, column, rule)
        probability = ndtr(numbers(str(settings.growth)) / error)
    clipped = probability.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    if count := np.count_nonzero(clipped != probability):
        emit_notice(
            f"{raw.path.name}: {count} probabilities are taken as {MIN_PROBABILITY:g} from 0 "
            "or 1, which a beta regression cannot reach."
        )
    return clipped


@dataclass(frozen=True, eq=False)
class GrowthCurve:
    """It is sampled on `basis`: orthogonal columns of unit size, whatever the covariates' units."""

    design: LinearPredictor
    treatments: pd.DataFrame
    probability: np.ndarray
    basis: np.ndarray
    to_own_units: np.ndarray
    seed: int

    @classmethod
    def from_treatments(
        cls,
        formula: Formula,
        treatments: pd.DataFrame,
        probability: np.ndarray,
        classes: list[str],
        seed: int,
    ) -> Self:
        design = LinearPredictor.fit(formula, treatments, TermOptions(False, classes))
        if len(treatments) <= design.column_count:
            raise InputError(
                f"{len(treatments)} treatments are too few for {design.column_count} coefficients "
                "and the scatter around them. Use a simpler formula."
            )
        axes, triangle = np.linalg.qr(_matrix(design, treatments))
        size = np.sqrt(len(treatments))
        return cls(
            design, treatments, probability, axes * size, np.linalg.inv(triangle) * size, seed
        )

    @cached_property
    def draws(self) -> np.ndarray:
        """Of the coefficients of `basis`, as (chain, draw, coefficient)."""
        return _sampled(tuple(map(tuple, self.basis)), tuple(self.probability), self.seed)

    @property
    def coefficients(self) -> np.ndarray:
        """The draws in the covariates' own units."""
        return self.draws @ self.to_own_units.T

    def among_treatments(self) -> pd.DataFrame:
        """The treatments, and seeded points between pairs of them."""
        rng, table = np.random.default_rng(0), self.treatments
        first, second = (
            table.iloc[rng.integers(len(table), size=POINTS_BETWEEN)] for _ in range(2)
        )
        fraction = rng.random(POINTS_BETWEEN)
        mixed = {
            name: fraction * first[name].to_numpy() + (1 - fraction) * second[name].to_numpy()
            for name in table
            if name not in self.design.levels
        }
        return pd.concat([table, first.assign(**mixed)], ignore_index=True)

    def matrix(self, table: pd.DataFrame) -> np.ndarray:
        """The rows of `basis` at any covariates."""
        return _matrix(self.design, table) @ self.to_own_units


def _matrix(design: LinearPredictor, table: pd.DataFrame) -> np.ndarray:
    """In float64, since powers of unscaled covariates nearly cancel."""
    return np.column_stack(
        [v for term in design.dense_terms for _, v in term.get_linear_columns(table)]
    )


@lru_cache(maxsize=16)  # every fold and variant asks for the same one
def _sampled(basis: tuple, probability: tuple, seed: int) -> np.ndarray:
    matrix = np.array(basis)
    columns = [Column(label=str(index), factors=()) for index in range(matrix.shape[1])]
    predictor = LinearPredictor(names=(), terms=(Linear(columns=tuple(columns)),))
    parameters = predictor.get_dense_parameters(TermOptions(prior_sd=PRIOR_SD))
    model = JointModel({OCCUPANCY: predictor}, {}, {OCCUPANCY: parameters}, ())
    data = Observations.from_records(None, np.array(probability))
    model = model.add_factor("treatments", BetaRegression(), matrix, data)

    def monitor(draws: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [np.concatenate(list(draws.values()), axis=-1)[:, :, 0]]

    posterior = sample(model, monitor, SamplingSettings(ess=EFFECTIVE_DRAWS), seed)
    if failures := posterior.convergence.failures:
        raise NotConvergedError(
            f"the experiment's own fit did not converge ({'; '.join(failures)}). Use a simpler "
            "formula, or more treatments."
        )
    return posterior.draws[model.coefficient_names[0]][:, :, 0].astype(float)
