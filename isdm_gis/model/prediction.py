"""A linear predictor's posterior draws at new rows, and occupancy from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from isdm_gis.model import abundance
from isdm_gis.model.design import build_levels
from isdm_gis.model.parameters import Parameter, qualify
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.terms.base import IndexedTerm
from isdm_gis.model.terms.lattice import draw_prior_levels

MAX_HERMITE_SD, MAX_QUADRATURE_SD = 3, 16
TRAPEZOID_STEP, TRAPEZOID_RANGE = 2.2, 5.5  # in logits, and in SDs


class Levels(NamedTuple):
    """Draws of an indexed term, as (level, draw), for the sorted `keys`."""

    keys: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Prediction:
    """Factors of the draws at some rows, so that they can be computed a block of rows at a time.

    `variances` are of the random effects whose level at a row has no draws.
    """

    matrix: np.ndarray
    coefficients: np.ndarray
    levels: Sequence[tuple[csr_array, np.ndarray]] = ()
    variances: Sequence[tuple[np.ndarray, np.ndarray, IndexedTerm]] = ()  # by row, and by draw

    def __len__(self) -> int:
        return len(self.matrix)

    @property
    def draw_count(self) -> int:
        return self.coefficients.shape[1]

    def compute_mean(self, rows: slice = slice(None)) -> np.ndarray:
        """The predictor as (row, draw), with those random effects at 0."""
        values = self.matrix[rows] @ self.coefficients
        for weights, draws in self.levels:
            values += weights[rows] @ draws
        return values

    def compute_sd(self, rows: slice = slice(None)) -> np.ndarray:
        by_row, by_draw = map(
            np.array, zip(*((r[rows], d) for r, d, _ in self.variances), strict=True)
        )
        return np.sqrt(by_row.T @ by_draw)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """The predictor as (row, draw), with those random effects drawn for each row."""
        values = self.compute_mean()
        if self.variances:
            values += self.compute_sd() * rng.standard_normal(values.shape, np.float32)
        return values

    def compute_probability(self, rows: slice = slice(None)) -> np.ndarray:
        """Its inverse logit as (row, draw), averaged over those random effects."""
        return self._integrate(apply_sigmoid, rows)

    def _integrate(
        self, inverse_link: Callable[[np.ndarray], np.ndarray], rows: slice, steepness: float = 1
    ) -> np.ndarray:
        """`steepness` is that of `inverse_link`, relative to the inverse logit's."""
        values = self.compute_mean(rows)
        if not self.variances:
            return inverse_link(values)
        sd = self.compute_sd(rows)
        # A row's rule depends on that row alone, so that tiles agree.
        variance = sum(r[rows] * np.quantile(d, 0.99) for r, d, _ in self.variances)
        bounds = np.ceil(2 * steepness * np.sqrt(np.nan_to_num(variance))) / 2
        bounds = bounds.clip(max=MAX_QUADRATURE_SD)
        for bound in np.unique(bounds).tolist():
            is_selected = bounds == bound
            means, sds = values[is_selected], sd[is_selected]
            terms = (w * inverse_link(means + z * sds) for z, w in _make_quadrature(bound))
            values[is_selected] = sum(terms)
        return values


@dataclass(frozen=True, eq=False)
class AbundancePrediction(Prediction):
    """The predictor is log λ. `alpha` is by draw, and so is `unit`, which divides abundance."""

    alpha: np.ndarray | None = None
    unit: np.ndarray | float = 1.0

    def compute_probability(self, rows: slice = slice(None)) -> np.ndarray:
        """P(N > 0) as (row, draw), averaged over those random effects."""
        return self._integrate(partial(abundance.compute_occupancy, alpha=self.alpha), rows, 2)

    def compute_abundance(self, rows: slice = slice(None)) -> np.ndarray:
        """λ as (row, draw), averaged over those random effects."""
        values = self.compute_mean(rows) - np.log(self.unit, dtype=np.float32)
        if self.variances:
            values += self.compute_sd(rows) ** 2 / 2
        return abundance.compute_mean(values)


@dataclass(frozen=True, eq=False)
class PredictorDraws:
    """A linear predictor with float32 posterior draws. `coefficients` is (column, draw)."""

    predictor: LinearPredictor
    coefficients: np.ndarray
    hyperparameters: Mapping[str, np.ndarray]
    levels: Mapping[str, Levels]
    salt: str = ""  # of the noise of nodes that have no draws

    @classmethod
    def from_draws(
        cls,
        part: str,
        predictor: LinearPredictor,
        parameters: Sequence[Parameter],
        draws: Mapping[str, np.ndarray],
    ) -> Self:
        """From a model's draws by name, as (draw, size), and the `parameters` of its `part`."""
        dense = [draws[qualify(part, p.name)] for p in predictor.get_dense_parameters()]
        draw_count = len(next(iter(draws.values())))
        names = [h.name for parameter in parameters for h in parameter.hyperparameters]
        names += [p.name for p in parameters if p.name == abundance.LOG_DISPERSION]
        return cls(
            predictor,
            np.hstack([np.zeros((draw_count, 0), np.float32), *dense]).T.copy(),
            {name: draws[qualify(part, name)].astype(np.float32).ravel() for name in names},
            {
                p.name: Levels(p.keys, draws[qualify(part, p.name)].T)
                for p in parameters
                if p.keys is not None
            },
        )

    @property
    def draw_count(self) -> int:
        return self.coefficients.shape[1]

    def thin(self, max_count: int | None) -> Self:
        """With at most that many evenly spaced draws."""
        if not max_count or max_count >= self.draw_count:
            return self
        chosen = np.linspace(0, self.draw_count - 1, max_count).astype(int)
        return replace(
            self,
            coefficients=self.coefficients.take(chosen, axis=1),
            hyperparameters={name: values[chosen] for name, values in self.hyperparameters.items()},
            levels={name: Levels(k, v.take(chosen, 1)) for name, (k, v) in self.levels.items()},
        )

    def predict(self, table: pd.DataFrame, *, covariates_only: bool = False) -> Prediction:
        """At the rows of `table`. With `covariates_only`, without spatial or signed terms."""
        levels, variances = [], []
        for term in self.predictor.dense_terms:
            if not covariates_only and (
                draws := term.predict_exterior(table, self.hyperparameters, self.salt)
            ):
                levels.append(draws)
        for indexed in self.predictor.indexed_terms:
            if covariates_only and indexed.is_spatial:
                continue
            keys, weights = indexed.locate_levels(table)
            is_unseen = ~np.isin(keys, self.levels[indexed.label].keys) & indexed.is_integrated
            if not is_unseen.all():
                levels.append(build_levels(keys, weights, partial(self._get_levels, indexed)))
            if is_unseen.any():
                variance = self.hyperparameters[indexed.sd_name] ** 2
                variances.append(((is_unseen * weights**2).sum(axis=1), variance, indexed))
        matrix = self.predictor.build_matrix(table, covariates_only=covariates_only)
        return Prediction(matrix, self.coefficients, levels, variances)

    def _get_levels(self, term: IndexedTerm, keys: np.ndarray) -> np.ndarray:
        levels, sd = self.levels[term.label], self.hyperparameters[term.sd_name]
        is_seen, draws = np.isin(keys, levels.keys), np.zeros((len(keys), len(sd)), np.float32)
        draws[is_seen] = levels.values[np.searchsorted(levels.keys, keys[is_seen])]
        if not term.is_integrated:
            draws[~is_seen] = sd * draw_prior_levels(
                keys[~is_seen], term.label + self.salt, len(sd)
            )
        return draws


@cache
def _make_quadrature(max_sd: float) -> list[tuple[float, float]]:
    """Standard normal nodes and weights that integrate a sigmoid to 0.002, up to that SD."""
    if max_sd <= MAX_HERMITE_SD:
        nodes, weights = np.polynomial.hermite_e.hermegauss(int(3 + max_sd + 2 * max_sd**2))
    else:  # Gauss-Hermite needs nodes in proportion to the variance, and this rule to the SD
        count = int(2 * TRAPEZOID_RANGE * max_sd / TRAPEZOID_STEP) + 2
        nodes = np.linspace(-TRAPEZOID_RANGE, TRAPEZOID_RANGE, count)
        weights = np.exp(-(nodes**2) / 2)
    return list(zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True))


def apply_sigmoid(values: np.ndarray) -> np.ndarray:
    """In place."""
    with np.errstate(over="ignore"):
        np.exp(np.negative(values, out=values), out=values)
    values += 1
    return np.reciprocal(values, out=values)
