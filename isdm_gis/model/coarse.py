"""Coarse descriptions of where surveys lie. A fit gets shared, and places must not be."""

import numpy as np

from isdm_gis.core.errors import InputError

PRIVACY_BLOCK_KM = 10.0
STEPS_ACROSS_BOX = 16
STEPS_ACROSS_RANGE = 32
MIN_VALUES_PER_INTERVAL = 10
MAX_INTERVAL_COUNT = 20


def coarse_box(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half-widths of a box around `points`, rounded outwards."""
    span = np.ptp(points, axis=0).max()
    if span == 0:
        raise InputError("every record is at one place, so s(x, y) cannot be estimated.")
    step = 2.0 ** np.floor(np.log2(span / STEPS_ACROSS_BOX))
    low, high = points.min(axis=0) // step * step, (points.max(axis=0) // step + 1) * step
    return (low + high) / 2, (high - low) / 2


def compute_coarse_quantiles(values: np.ndarray) -> np.ndarray:
    """Rounded quantiles at evenly spaced probabilities, from which no single value can be read.

    The first and last are rounded outwards, so they bound `values`.
    """
    interval_count = np.clip(
        len(np.unique(values)) // MIN_VALUES_PER_INTERVAL, 2, MAX_INTERVAL_COUNT
    )
    quantiles = np.quantile(values, np.linspace(0, 1, interval_count + 1))
    range_step = (np.ptp(values) or abs(values[0]) or 1) / STEPS_ACROSS_RANGE
    # Interior steps follow the local spacing, which preserves the shape of a skewed covariate.
    local_steps = (quantiles[2:] - quantiles[:-2]) / 4
    steps = np.r_[range_step, np.where(local_steps > 0, local_steps, range_step), range_step]
    steps = 2.0 ** np.floor(np.log2(steps))
    scaled = quantiles / steps
    rounded = np.r_[np.floor(scaled[0]), scaled[1:-1].round(), np.ceil(scaled[-1])] * steps
    return np.sort(rounded.clip(rounded[0], rounded[-1]))


def resample_quantiles(quantiles: np.ndarray, count: int) -> np.ndarray:
    """`count` evenly spaced quantiles, by linear interpolation."""
    return np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(quantiles)), quantiles)


def occupied_blocks(kilometres: np.ndarray) -> np.ndarray:
    """The centres of the 10-km blocks that hold a point."""
    blocks = np.unique(kilometres // PRIVACY_BLOCK_KM @ [1, 1j])
    return (np.column_stack([blocks.real, blocks.imag]) + 0.5) * PRIVACY_BLOCK_KM
