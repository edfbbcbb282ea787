"""Leave-one-place-out by Pareto-smoothed importance sampling (Vehtari et al. 2024)."""

from collections.abc import Iterable

import numpy as np
from scipy.special import logsumexp, softmax

# Weights this even have no tail for smoothing to change, and most places of a large fit have them.
EVEN_WEIGHTS_SD = 0.15
LOCATIONS_PER_BLOCK = 512


def leave_one_out(log_likelihoods: Iterable[np.ndarray]) -> dict[str, float]:
    """From batches of log-likelihoods, each with shape (draws, places)."""
    uneven_draws, draws = [], 0
    for batch in log_likelihoods:
        if not draws:
            centre, uneven = batch.mean(axis=0), np.flatnonzero(batch.std(axis=0) > EVEN_WEIGHTS_SD)
            sums = np.zeros((2, len(centre)))
        uneven_draws.append(batch[:, uneven])
        with np.errstate(all="ignore"):
            ratio = np.exp(batch - centre)
            sums += ratio.sum(axis=0), np.reciprocal(ratio).sum(axis=0)
        draws += len(batch)
    fitted, left_out = centre + np.log(sums / draws) * [[1], [-1]]
    shape = np.zeros(len(centre))
    for block in np.array_split(np.arange(len(uneven)), len(uneven) // LOCATIONS_PER_BLOCK + 1):
        values = np.concatenate([batch[:, block] for batch in uneven_draws], dtype=float).T
        fitted[uneven[block]] = logsumexp(values, axis=1) - np.log(draws)
        left_out[uneven[block]], shape[uneven[block]] = smoothed(values)
    return {
        "elpd": float(left_out.sum()),
        "elpd_se": float(np.sqrt(len(left_out) * left_out.var())),
        "effective_parameters": float((fitted - left_out).sum()),
        "places": len(left_out),
        "unreliable_places": int((shape > min(1 - 1 / np.log10(draws), 0.7)).sum()),
    }


def smoothed(log_likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's left-out log density, and the Pareto shape k of its weights."""
    ordered = -np.sort(-log_likelihood, axis=1)
    weights, draws = np.exp(ordered[:, -1:] - ordered), ordered.shape[1]
    tail = int(np.ceil(min(draws / 5, 3 * np.sqrt(draws))))
    cut = weights[:, [-tail - 1]]
    with np.errstate(all="ignore"):
        shape, scale = _generalised_pareto(weights[:, -tail:] - cut)
        quantiles = np.expm1(-shape * np.log1p(-(np.arange(tail) + 0.5) / tail)) * scale / shape
        fitted = np.minimum(cut + quantiles, 1)
        weights[:, -tail:] = np.where(np.isfinite(fitted), fitted, weights[:, -tail:])
    return logsumexp(ordered, b=weights, axis=1) - np.log(weights.sum(axis=1)), shape[:, 0]


def _generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Zhang and Stephens' (2009) shape and scale for each ascending row, as columns."""
    count = excess.shape[1]
    points = 30 + int(np.sqrt(count))
    spread = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    rates = 1 / excess[:, [-1]] + spread / (3 * excess[:, [int(count / 4 + 0.5) - 1]])
    shapes = np.log1p(-rates[:, :, None] * excess[:, None, :]).mean(axis=2)
    profile = count * (np.log(-rates / shapes) - shapes - 1)
    rate = (rates * softmax(profile, axis=1)).sum(axis=1, keepdims=True)
    shape = np.log1p(-rate * excess).mean(axis=1, keepdims=True)
    return (count * shape + 5) / (count + 10), -shape / rate
