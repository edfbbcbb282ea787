"""ar1(year): autocorrelated effects of whole-numbered times."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.model.formula import SmoothSpec
from isdm_gis.model.parameters import Array, Hyperparameter, Parameter, Prior
from isdm_gis.model.terms.base import DenseTerm, TermOptions
from isdm_gis.model.terms.random_effect import INTERCEPT_SD_PRIOR
from isdm_gis.model.variables import evaluate_expression

MAX_STEPS = 200
FORECAST_STEPS = 5


class Autoregression(DenseTerm):
    """A stationary AR(1) process, embedded in a circle of 2 × `max_lag` steps.

    On the circle its Fourier coefficients are independent, and its covariance is exact at every
    lag up to `max_lag`.
    """

    kind: str = "ar1"
    expression: str
    start: int
    max_lag: int

    @classmethod
    def fit(cls, spec: SmoothSpec, table: pd.DataFrame, options: TermOptions) -> Sequence[Self]:
        times = np.unique(evaluate_expression(spec.expressions[0], table))
        if (times != times.round()).any() or len(times) < 3 or np.ptp(times) > MAX_STEPS:
            raise InputError(
                f"'{spec.label}' needs at least 3 different whole numbers, at most {MAX_STEPS} "
                f"apart. The records have {len(times)}, from {times[0]:g} to {times[-1]:g}."
            )
        start, max_lag = int(times[0]), int(np.ptp(times)) + FORECAST_STEPS
        return [cls(label=spec.label, expression=spec.expressions[0], start=start, max_lag=max_lag)]

    @property
    def column_count(self) -> int:
        return 2 * self.max_lag

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        # Each eigenvalue is a polynomial in rho, whose coefficients are a row of `frequencies`.
        lags = np.arange(self.max_lag + 1)
        multiplicity = np.where((lags == 0) | (lags == self.max_lag), 1, 2)
        parameter = Parameter(
            self.label,
            [f"{self.label}[{number + 1}]" for number in range(self.column_count)],
            hyperparameters=(
                Hyperparameter(
                    f"{self.label}[sd]", options.random_effect_prior or INTERCEPT_SD_PRIOR
                ),
                Hyperparameter(f"{self.label}[rho]", Prior("Uniform", (-1.0, 1.0))),
            ),
            spectrum=compute_ar1_spectrum,
            frequencies=multiplicity * np.cos(np.outer(self._angles, lags)) / self.column_count,
            is_reported=False,
        )
        return [parameter]

    def fill_columns(self, table: pd.DataFrame, out: np.ndarray) -> None:
        times, row = np.unique(evaluate_expression(self.expression, table), return_inverse=True)
        phase = np.outer(times - self.start, self._angles)
        out[:] = (np.cos(phase) + np.sin(phase))[row]  # the Hartley basis

    @property
    def _angles(self) -> np.ndarray:
        return np.pi * np.arange(self.column_count) / self.max_lag


def compute_ar1_spectrum(polynomials: Array, rho: Array) -> Array:
    xp = polynomials.__array_namespace__()
    powers = xp.cumprod(xp.where(xp.arange(polynomials.shape[1]) == 0, 1, rho))
    return xp.maximum(polynomials @ powers, 1e-12)
