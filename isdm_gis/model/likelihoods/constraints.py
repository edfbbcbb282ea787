"""What sub-models add to the density: normal constraints, beta regression and imputed data."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from isdm_gis.model.data import Observations
from isdm_gis.model.likelihoods.base import Factor, Inputs
from isdm_gis.model.likelihoods.functions import log_gamma, sigmoid
from isdm_gis.model.parameters import Array, Parameter, Prior

ROOT_PRECISION = "root precision"
MAX_ROOT_PRECISION = 50.0


class NormalConstraint(Factor):
    """The outcome is Normal(predictor, 1)."""

    @staticmethod
    def whiten(
        combinations: np.ndarray, mean: np.ndarray, covariance: np.ndarray, weight: float
    ) -> tuple[np.ndarray, Observations]:
        """Independent rows for: combinations @ coefficients ~ Normal(mean, covariance / weight)."""
        root = np.linalg.cholesky(covariance)
        data = Observations.from_records(None, np.linalg.solve(root, mean), weight)
        return np.linalg.solve(root, combinations), data

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        return -((inputs["occupancy"] - data.outcome) ** 2) / 2


class BetaRegression(Factor):
    """The outcome is a probability, Beta(ψU², (1 - ψ)U²), with U uniform up to 50."""

    def get_parameters(self) -> list[Parameter]:
        prior = Prior("Uniform", (0.0, MAX_ROOT_PRECISION))
        return [Parameter(ROOT_PRECISION, [ROOT_PRECISION], prior=prior)]

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        # The terms are large and nearly cancel, so float32 would not do.
        xp, logit = inputs["occupancy"].__array_namespace__(), inputs["occupancy"].astype(float)
        precision, outcome = inputs[ROOT_PRECISION].astype(float) ** 2, data.outcome.astype(float)
        a, b = precision * sigmoid(logit), precision * sigmoid(-logit)
        kernel = a * xp.log(outcome) + b * xp.log1p(-outcome)
        return kernel + log_gamma(precision) - log_gamma(a) - log_gamma(b)


@dataclass(frozen=True)
class Imputations:
    """Unobserved occurrences ~ Binomial(trials, probability), at the rows of `matrix`.

    The log-likelihood is linear in them, so another imputation only tilts it: it adds tilt · θ.
    """

    matrix: np.ndarray
    probability: np.ndarray
    trials: np.ndarray
    weight: float
    seed: int

    def build_data(self, *, imputed: bool) -> Observations:
        """The first imputation, or else the expected occurrences."""
        occurrences = self._first if imputed else self.trials * self.probability
        return Observations.from_records(None, occurrences, self.weight, trials=self.trials)

    def draw_tilts(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Shape (count, coefficients): from the first imputation to each of `count` new ones."""
        changes = (self._draw(count, rng) - self._first).astype(np.float32)
        return self.weight * (changes @ self.matrix).astype(float)

    @cached_property
    def _first(self) -> np.ndarray:
        return self._draw(1, np.random.default_rng([self.seed, len(self.matrix)]))[0]

    def _draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """With the noise of weight × trials, so that the weight acts as a sample size."""
        expected, shape = self.trials * self.probability, (count, len(self.matrix))
        if self.trials.max() == 1:
            occurrences = (rng.random(shape) < self.probability).astype(int)
        else:
            occurrences = rng.binomial(self.trials, self.probability, shape)
        return expected + (occurrences - expected) / np.sqrt(self.weight)
