"""Draws of occupancy at any rows in any year, whether the state is static or dynamic."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from isdm_gis.core.parallel import make_slices
from isdm_gis.model.abundance import compute_alpha
from isdm_gis.model.formula import YEAR
from isdm_gis.model.prediction import AbundancePrediction, Prediction, PredictorDraws, apply_sigmoid
from isdm_gis.model.settings import ABUNDANCE, COLONIZATION, EXTINCTION, OCCUPANCY

NODE_COUNT = 16
VALUES_PER_BLOCK = 2**18
MIN_PROBABILITY = 1e-7

# From a year, or None in a model without years, to the same rows' covariates in that year.
type GetRows = Callable[[int | None], pd.DataFrame]


@dataclass(frozen=True, eq=False)
class Probabilities:
    """Occupancy as (row, draw), with the methods of a Prediction."""

    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)

    @property
    def draw_count(self) -> int:
        return self.values.shape[1]

    def compute_probability(self, rows: slice = slice(None)) -> np.ndarray:
        return self.values[rows].copy()

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        values = self.values.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return np.log(values) - np.log1p(-values)


type AnyPrediction = Prediction | Probabilities


def compute_draws(
    prediction: AnyPrediction, quantity: str, rows: slice = slice(None)
) -> np.ndarray:
    """Occupancy or abundance, as (row, draw)."""
    if quantity == OCCUPANCY:
        return prediction.compute_probability(rows)
    assert isinstance(prediction, AbundancePrediction)
    return prediction.compute_abundance(rows)


@dataclass(frozen=True, eq=False)
class StateDraws:
    """The state's predictors by part. `years` are those of the trend, if the model has any.

    Where abundance is relative, it is divided in each draw by that of the one row `reference`.
    """

    parts: Mapping[str, PredictorDraws]
    years: Sequence[int] = ()
    reference: pd.DataFrame | None = None

    @property
    def is_dynamic(self) -> bool:
        return COLONIZATION in self.parts

    @property
    def draw_count(self) -> int:
        return next(iter(self.parts.values())).draw_count

    def thin(self, max_count: int | None) -> Self:
        return replace(self, parts={n: part.thin(max_count) for n, part in self.parts.items()})

    def predict(
        self, get_rows: GetRows, year: int | np.ndarray | None, *, covariates_only: bool = False
    ) -> AnyPrediction:
        """Occupancy in one `year`, or in each row's. With None, rows carry their own year."""
        if not self.is_dynamic:
            rows = get_rows(None if isinstance(year, np.ndarray) else year)
            return self._predict_static(rows, covariates_only=covariates_only)
        years = np.asarray(self.years[-1] if year is None else year, float)
        last = int(np.nanmax(years, initial=self.years[0]))
        result = None
        for offset, step in enumerate(self._iterate_dynamics(get_rows, last, covariates_only)):
            if result is None:
                result = np.full_like(step[OCCUPANCY], np.nan)
            np.copyto(result, step[OCCUPANCY], where=(years == self.years[0] + offset)[..., None])
        assert result is not None
        return Probabilities(result)

    def iterate_years(
        self, get_rows: GetRows, *, integrate: bool = True
    ) -> Iterator[dict[str, np.ndarray]]:
        """For each of `years`, occupancy and the other parts, as (row, draw).

        Colonization and extinction are those that lead to the year, so the first has neither.
        Without `integrate`, a random effect whose level has no draws is 0.
        """
        if self.is_dynamic:
            yield from self._iterate_dynamics(get_rows, self.years[-1], False, integrate)
            return
        for year in self.years:
            prediction = self._predict_static(get_rows(year))
            prediction = prediction if integrate else replace(prediction, variances=())
            values = np.empty((len(prediction), self.draw_count), np.float32)
            for rows in make_slices(len(values), VALUES_PER_BLOCK // self.draw_count + 1):
                values[rows] = prediction.compute_probability(rows)
            step = {OCCUPANCY: values}
            if isinstance(prediction, AbundancePrediction):
                step[ABUNDANCE] = prediction.compute_abundance()
            yield step

    def _predict_static(self, rows: pd.DataFrame, *, covariates_only: bool = False) -> Prediction:
        if ABUNDANCE not in self.parts:
            return self.parts[OCCUPANCY].predict(rows, covariates_only=covariates_only)
        draws, unit = self.parts[ABUNDANCE], 1.0
        if self.reference is not None:
            reference = draws.predict(self.reference, covariates_only=True)
            unit = AbundancePrediction(**vars(reference)).compute_abundance()[0]
        prediction = draws.predict(rows, covariates_only=covariates_only)
        alpha = compute_alpha(draws.hyperparameters)
        return AbundancePrediction(**vars(prediction), alpha=alpha, unit=unit)

    def _iterate_dynamics(
        self, get_rows: GetRows, last_year: int, covariates_only: bool, integrate: bool = True
    ) -> Iterator[dict[str, np.ndarray]]:
        """ψ(t + 1) = ψ(t) (1 - extinction) + (1 - ψ(t)) colonization, with year t's covariates.

        A site's random effect persists, so the whole trajectory is averaged over nodes of it.
        """

        def predict(part: str, table: pd.DataFrame) -> Prediction:
            prediction = self.parts[part].predict(table, covariates_only=covariates_only)
            return prediction if integrate else replace(prediction, variances=())

        table = get_rows(first_year := self.years[0])
        shape = len(table), self.draw_count
        blocks = make_slices(len(table), VALUES_PER_BLOCK // self.draw_count + 1)
        initial, occupancy = predict(OCCUPANCY, table), np.empty(shape, np.float32)
        states = [_evaluate_nodes(initial, rows, OCCUPANCY, first_year) for rows in blocks]
        for rows, state in zip(blocks, states, strict=True):
            occupancy[rows] = state.mean(axis=0)
        yield {OCCUPANCY: occupancy}
        for year in range(first_year, last_year):
            table = table if year == first_year else get_rows(year)
            rates = {part: predict(part, table) for part in (COLONIZATION, EXTINCTION)}
            step = {part: np.empty(shape, np.float32) for part in self.parts}
            for index, rows in enumerate(blocks):
                gain, loss = (_evaluate_nodes(p, rows, part, year) for part, p in rates.items())
                states[index] = states[index] * (1 - loss) + (1 - states[index]) * gain
                for part, values in zip(
                    (OCCUPANCY, COLONIZATION, EXTINCTION), (states[index], gain, loss), strict=True
                ):
                    step[part][rows] = values[0] if len(values) == 1 else values.mean(axis=0)
            yield step


def _evaluate_nodes(prediction: Prediction, rows: slice, part: str, year: int) -> np.ndarray:
    """Probabilities as (node, row, draw), over a Latin hypercube of the effects without draws."""
    values = prediction.compute_mean(rows)[None]
    for by_row, by_draw, term in prediction.variances:
        key = f"{part} {term.label} {year if YEAR in getattr(term, 'groups', ()) else ''}"
        nodes = _make_nodes(key, len(by_draw))
        values = values + nodes[:, None] * np.sqrt(by_row[rows, None] * by_draw)
    return apply_sigmoid(values)


@lru_cache(64)
def _make_nodes(key: str, draw_count: int) -> np.ndarray:
    """Normal quantiles with variance 1 as (node, draw), shuffled in each draw by `key`."""
    nodes = ndtri((np.arange(NODE_COUNT) + 0.5) / NODE_COUNT)
    nodes = np.tile(nodes[:, None] / nodes.std(), draw_count).astype(np.float32)
    return np.random.default_rng(zlib.crc32(key.encode())).permuted(nodes, axis=0)
