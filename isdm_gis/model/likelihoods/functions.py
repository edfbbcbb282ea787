"""Stable functions of logits, for NumPy and JAX arrays alike."""

from collections.abc import Callable
from functools import cache

import numpy as np

from isdm_gis.model.parameters import Array


def softplus(x: Array) -> Array:
    """log(1 + exp(x))"""
    if isinstance(x, np.ndarray):
        return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return _define_softplus()(x)


def sigmoid(x: Array) -> Array:
    xp = x.__array_namespace__()
    return 1 / (1 + xp.exp(-xp.maximum(x, -80)))


def log_binomial_kernel(log_miss: Array, detections: Array, trials: Array) -> Array:
    """The log-likelihood of `detections` in `trials`, from the log probability of a miss."""
    xp = log_miss.__array_namespace__()
    # A record with no effort has p = 0 and no detections; keep log 0 out of its gradient.
    log_detection = xp.log(-xp.expm1(xp.where(detections > 0, xp.minimum(log_miss, -1e-30), -1)))
    return log_detection * detections + log_miss * (trials - detections)


def log_gamma(x: Array) -> Array:
    if isinstance(x, np.ndarray):
        from scipy.special import gammaln

        return gammaln(x)
    import jax

    return jax.lax.lgamma(x)


def log_binomial_coefficient(trials: Array, detections: Array) -> Array:
    return log_gamma(trials + 1) - log_gamma(detections + 1) - log_gamma(trials - detections + 1)


@cache
def _define_softplus() -> Callable[[Array], Array]:
    """jax.nn.softplus also guards against infinities, and is much slower."""
    import jax
    import jax.numpy as jnp

    def evaluate(x: Array) -> tuple[Array, Array]:
        # The value and the slope share one exponential.
        decay = jnp.exp(-jnp.abs(x))
        return jnp.maximum(x, 0) + jnp.log1p(decay), jnp.where(x > 0, 1, decay) / (1 + decay)

    def differentiate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, slope = evaluate(*primals)
        return value, slope * tangents[0]

    function = jax.custom_jvp(lambda x: evaluate(x)[0])
    function.defjvp(differentiate)
    return function
