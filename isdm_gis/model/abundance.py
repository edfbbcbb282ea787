"""The distribution of N, the number of individuals at a site, for NumPy and JAX arrays alike.

N has mean λ and variance λ + αλ², where α is 1 / dispersion. An `alpha` of None is the Poisson.
"""

from collections.abc import Mapping

import numpy as np

from isdm_gis.model.parameters import Array, Parameter

LOG_DISPERSION = "log(dispersion)"
DISPERSION_PARAMETER = Parameter(LOG_DISPERSION, [LOG_DISPERSION], sd=2.5)
MAX_COUNT = 1000
# These keep λ² and α³ finite in float32.
MAX_LOG_MEAN, MAX_LOG_DISPERSION = 25.0, 12.0
STIRLING_SHIFT = 4  # from which three terms of Stirling's series are within 4e-8


def compute_mean(log_mean: Array) -> Array:
    xp = log_mean.__array_namespace__()
    return xp.exp(xp.clip(log_mean, -2 * MAX_LOG_MEAN, MAX_LOG_MEAN))


def compute_alpha(parameters: Mapping[str, Array]) -> Array | None:
    if (values := parameters.get(LOG_DISPERSION)) is None:
        return None
    xp = values.__array_namespace__()
    return xp.exp(-xp.clip(values, -MAX_LOG_DISPERSION, MAX_LOG_DISPERSION))


def compute_log_zero(mean: Array, alpha: Array | None) -> Array:
    """log P(N = 0)"""
    return -mean if alpha is None else -mean.__array_namespace__().log1p(alpha * mean) / alpha


def compute_occupancy(log_mean: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """P(N > 0)"""
    return -np.expm1(compute_log_zero(compute_mean(log_mean), alpha))


def compute_log_shrinkage(mean: Array, alpha: Array | None) -> Array:
    """log(1 + αλ)"""
    return 0.0 if alpha is None else mean.__array_namespace__().log1p(alpha * mean)


def compute_log_rising(count: Array, alpha: Array | None) -> Array:
    """Σ log(1 + iα) over i < `count`.

    As a difference of log-gamma functions it would lose all precision in float32 as α falls to 0.
    """
    if alpha is None:
        return 0.0
    xp, shifted = alpha.__array_namespace__(), 1 / alpha + STIRLING_SHIFT

    def compute_remainder(x: Array) -> Array:
        return (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x

    factors = 1 + count * alpha
    for index in range(1, STIRLING_SHIFT):
        factors = factors * (1 + count * (alpha / (1 + index * alpha)))
    return (
        (count + shifted - 0.5) * xp.log1p(count / shifted)
        + count * (xp.log1p(STIRLING_SHIFT * alpha) - 1)
        + (compute_remainder(count + shifted) - compute_remainder(shifted))
        - xp.log(factors)
    )


def draw_abundance(
    mean: np.ndarray, alpha: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    if alpha is not None:
        mean = mean * rng.gamma(np.broadcast_to(1 / alpha, mean.shape)) * alpha
    return rng.poisson(mean.clip(max=1e9))
