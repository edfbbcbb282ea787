"""Surveys with imperfect detection, with each site's true state summed out."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.base import Inputs, Likelihood, draw_binomial
from isdm_gis.model.likelihoods.functions import (
    log_binomial_coefficient,
    log_binomial_kernel,
    sigmoid,
    softplus,
)
from isdm_gis.model.parameters import Array, Parameter, Prior
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import FALSE_POSITIVE_RATE, ModelSettings
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.terms.linear import Effort
from isdm_gis.model.variables import evaluate_expression

LOG_HALF = float(np.log(0.5))
LOG_ZERO = np.float32("-inf")
MAX_FALSE_POSITIVE_RATE = 0.25
MAX_FRACTION_NEAR_BOUND = 0.3  # of the rate's draws, in the top tenth of its range


class DetectionModel(Likelihood):
    """The predictor is logit p or, with `uses_effort`, the effort E in p = 1 - 0.5^E."""

    uses_effort: bool = False

    @classmethod
    def from_source(cls, source: SourceData, settings: ModelSettings) -> Self:
        return cls(uses_effort=bool(source.settings.effort))  # type: ignore[call-arg]

    def fit_predictor(self, source: SourceData, options: TermOptions) -> LinearPredictor | None:
        if not self.uses_effort:
            return super().fit_predictor(source, options)
        means = {}
        for name in source.settings.effort:
            if mean := evaluate_expression(f"`{name}`", source.visits).mean():
                means[name] = mean
            else:
                emit_notice(
                    f"{source.name}: the effort '{name}' is 0 in every record, so it is left out."
                )
        if not means:
            raise InputError("every effort is 0 in every record. Name other columns in 'effort'.")
        return LinearPredictor(names=tuple(means), terms=(Effort.from_means(means),))

    def compute_log_miss(self, inputs: Inputs) -> Array:
        """log(1 - p), by record."""
        detection = inputs["detection"]
        return detection * LOG_HALF if self.uses_effort else -softplus(detection)

    def predict_detection(self, inputs: Inputs) -> np.ndarray:
        return -np.expm1(self.compute_log_miss(inputs))


class ImperfectDetection(DetectionModel):
    """A site's likelihood is ψ ∏ Binomial(y; n, p) + (1 - ψ) ∏ Binomial(y; n, f).

    With `has_false_positives`, f = 1 - (1 - rate)^E, where E is 1 without effort. Otherwise f is 0.
    """

    kind: str = "occupancy"
    has_false_positives: bool = False

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return True

    @classmethod
    def from_source(cls, source: SourceData, settings: ModelSettings) -> Self:
        return cls(
            uses_effort=bool(source.settings.effort),
            has_false_positives=source.settings.role == "false-positive",
        )

    def get_parameters(self) -> list[Parameter]:
        prior = Prior("Uniform", (0.0, MAX_FALSE_POSITIVE_RATE))
        rate = Parameter(FALSE_POSITIVE_RATE, [FALSE_POSITIVE_RATE], prior=prior)
        return [rate] if self.has_false_positives else []

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        logit = inputs["occupancy"]
        present, absent = self.compute_emissions(inputs, data)
        log_odds = logit + present
        if self.has_false_positives:
            return absent + softplus(log_odds - absent) - softplus(logit)
        xp = logit.__array_namespace__()
        return xp.where(data.sites["total"] > 0, log_odds, softplus(log_odds)) - softplus(logit)

    def compute_emissions(self, inputs: Inputs, data: Observations) -> tuple[Array, Array]:
        """By site, log P(history | occupied) and log P(history | unoccupied)."""
        outcome = data.outcome, data.records["trials"]
        if self.uses_effort:
            present = log_binomial_kernel(self.compute_log_miss(inputs), *outcome)
        else:
            present = inputs["detection"] * outcome[0] - softplus(inputs["detection"]) * outcome[1]
        if self.has_false_positives:
            absent = log_binomial_kernel(self._compute_log_silence(inputs), *outcome)
            return data.sum_by_site(present), data.sum_by_site(absent)
        xp = present.__array_namespace__()
        return data.sum_by_site(present), xp.where(data.sites["total"] > 0, LOG_ZERO, 0)

    def log_constant(self, data: Observations) -> Array:
        return data.sum_by_site(log_binomial_coefficient(data.records["trials"], data.outcome))

    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        occupancy = self.predict_occupancy(inputs)
        return data.records["trials"] * self._predict_report(occupancy, inputs, data)

    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        probability = self._predict_report(self.draw_states(inputs, rng), inputs, data)
        return draw_binomial(data.records["trials"], probability, rng)

    def predict_occupancy(self, inputs: Inputs) -> np.ndarray:
        return sigmoid(inputs["occupancy"])

    def draw_states(self, inputs: Inputs, rng: np.random.Generator) -> np.ndarray:
        occupancy = self.predict_occupancy(inputs)
        return rng.random(occupancy.shape, np.float32) < occupancy

    def get_misfit_hint(self) -> str:
        if self.has_false_positives:
            return super().get_misfit_hint()
        return "Its detection model may lack a covariate, or it may have false positives."

    def find_warnings(self, source: str, parameters: Inputs) -> Iterator[str]:
        if self.has_false_positives:
            fraction = (parameters[FALSE_POSITIVE_RATE] > 0.9 * MAX_FALSE_POSITIVE_RATE).mean()
            if fraction > MAX_FRACTION_NEAR_BOUND:
                yield (
                    f"the false positive rate of '{source}' piles up at its bound, "
                    f"{MAX_FALSE_POSITIVE_RATE} ({fraction:.0%} of draws are near it). Use it as "
                    "a covariate instead."
                )

    def _predict_report(
        self, occupancy: np.ndarray, inputs: Inputs, data: Observations
    ) -> np.ndarray:
        """The probability that one trial reports the species, by record."""
        occupancy = data.expand_to_records(occupancy).astype(np.float32)
        probability = occupancy * self.predict_detection(inputs)
        if self.has_false_positives:
            probability -= (1 - occupancy) * np.expm1(self._compute_log_silence(inputs))
        return probability

    def _compute_log_silence(self, inputs: Inputs) -> Array:
        """log(1 - f), by record."""
        xp, detection = inputs["detection"].__array_namespace__(), inputs["detection"]
        effort = detection if self.uses_effort else xp.ones_like(detection)
        return effort * xp.log1p(-inputs[FALSE_POSITIVE_RATE])
