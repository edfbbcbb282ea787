"""Dynamic occupancy: a location's yearly states are summed out by the forward algorithm."""

from abc import abstractmethod
from typing import Self

import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.base import Inputs, Likelihood
from isdm_gis.model.likelihoods.binomial import PerfectDetection
from isdm_gis.model.likelihoods.functions import sigmoid
from isdm_gis.model.likelihoods.occupancy import LOG_ZERO, ImperfectDetection
from isdm_gis.model.parameters import Array
from isdm_gis.model.settings import (
    COLONIZATION,
    DYNAMIC_PARTS,
    EXTINCTION,
    OCCUPANCY,
    ModelSettings,
)

# Its square, in the gradient of a division, is still a normal float32.
MIN_PROBABILITY = 1e-18


class MarkovStates(Likelihood):
    """Sites come in runs of `year_count`: one location in each year, in order.

    The first year's row of "occupancy" is the initial logit ψ. A year's rows of "colonization" and
    "extinction" lead to the next year.
    """

    year_count: int = 1

    @classmethod
    def from_source(cls, source: SourceData, settings: ModelSettings) -> Self:
        if not settings.is_dynamic:
            raise InputError("a dynamic likelihood needs model.colonization and model.extinction.")
        likelihood = super().from_source(source, settings)
        return likelihood.model_copy(update={"year_count": source.year_count})

    @property
    def block_size(self) -> int:
        return self.year_count

    @abstractmethod
    def compute_emissions(self, inputs: Inputs, data: Observations) -> tuple[Array, Array]:
        """By site, log P(history | occupied) and log P(history | unoccupied)."""

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        """Each year's log-likelihood given the earlier years, so a location's values add up."""
        xp = inputs[OCCUPANCY].__array_namespace__()
        present, absent = self.compute_emissions(inputs, data)
        # One of the two likelihoods is 1 after this shift, so their sum cannot underflow.
        shift = xp.where(present > absent, present, absent)
        totals = self._run_filter(inputs, xp.exp(present - shift), xp.exp(absent - shift))[0]
        return xp.log(totals) + shift

    def predict_occupancy(self, inputs: Inputs) -> np.ndarray:
        ones = np.ones_like(inputs[OCCUPANCY])
        return self._run_filter(inputs, ones, ones)[1]

    def predict_detected(self, inputs: Inputs, data: Observations) -> np.ndarray:
        present, absent = self.compute_emissions(inputs, data.replace_outcome(0 * data.outcome))
        occupancy = self.predict_occupancy(inputs)
        return -occupancy * np.expm1(present) - (1 - occupancy) * np.expm1(absent)

    def draw_states(self, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
        initial, gain, loss = (sigmoid(self._split_years(inputs[part])) for part in DYNAMIC_PARTS)
        uniform, probability = rng.random(initial.shape, np.float32), initial[0]
        states = np.empty(initial.shape, bool)
        for year in range(self.year_count):
            states[year] = uniform[year] < probability
            probability = np.where(states[year], 1 - loss[year], gain[year])
        return np.moveaxis(states, 0, -1).reshape(inputs[OCCUPANCY].shape)

    def to_single_year(self) -> Self:
        return self.model_copy(update={"year_count": 1})

    def _split_years(self, values: Array) -> Array:
        """From (..., sites) to (years, ..., locations)."""
        by_year = values.reshape(*values.shape[:-1], -1, self.year_count)
        return values.__array_namespace__().moveaxis(by_year, -1, 0)

    def _run_filter(self, inputs: Inputs, present: Array, absent: Array) -> list[Array]:
        """By site: the likelihood given the earlier years, and ψ given them."""
        xp, shape = (logit := inputs[OCCUPANCY]).__array_namespace__(), logit.shape
        # A single year has no transition, so it needs no rates.
        gain, loss = (inputs.get(part, logit) for part in (COLONIZATION, EXTINCTION))
        columns = [
            self._split_years(xp.broadcast_to(v, shape)) for v in (present, absent, gain, loss)
        ]
        columns[2:] = [sigmoid(sign * values) for values in columns[2:] for sign in (1, -1)]

        def advance(state: tuple[Array, Array], year: list[Array]) -> tuple[tuple, tuple]:
            # Both ψ and 1 - ψ are carried, as either may be too small to find from the other.
            present, absent, gain, no_gain, loss, no_loss = year
            occupied, empty = state[0] * present, state[1] * absent
            total = occupied + empty + MIN_PROBABILITY
            occupied, empty = occupied / total, empty / total
            following = occupied * no_loss + empty * gain, occupied * loss + empty * no_gain
            return following, (total, state[0])

        initial = self._split_years(logit)[0]
        state = sigmoid(initial), sigmoid(-initial)
        if xp is np:
            rows = []
            for year in zip(*columns, strict=True):
                state, row = advance(state, list(year))
                rows.append(row)
            results = tuple(map(np.array, zip(*rows, strict=True)))
        else:
            import jax

            results = jax.lax.scan(advance, state, columns)[1]
        return [xp.moveaxis(values, 0, -1).reshape(shape) for values in results]


class DynamicOccupancy(MarkovStates, ImperfectDetection):
    """Surveys with imperfect detection, of sites that are colonized and go extinct."""

    kind: str = "dynamic"

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return settings.is_dynamic

    def compute_emissions(self, inputs: Inputs, data: Observations) -> tuple[Array, Array]:
        return ImperfectDetection.compute_emissions(self, inputs, data)


class DynamicPerfectDetection(MarkovStates, PerfectDetection):
    """Plots whose state is known in each year that they are surveyed."""

    kind: str = "dynamic-perfect"

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return settings.is_dynamic and source.settings.perfect

    def validate_data(self, source: SourceData) -> None:
        if (trial_count := np.bincount(source.site, source.trials).max()) > 1:
            raise InputError(
                f"a site has {trial_count:g} plots or visits in one year, but perfect detection in "
                "a dynamic model takes one. Give each plot its own 'site', or remove "
                'detection = "perfect".'
            )

    def compute_emissions(self, inputs: Inputs, data: Observations) -> tuple[Array, Array]:
        xp = inputs[OCCUPANCY].__array_namespace__()
        counts = data.records["trials"] - data.outcome, data.outcome
        present, absent = (xp.where(count > 0, LOG_ZERO, 0) for count in counts)
        return present, absent

    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        return data.records["trials"] * self.predict_occupancy(inputs)

    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        return data.records["trials"] * self.draw_states(inputs, rng)
