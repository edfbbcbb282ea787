"""Index arithmetic for runs of unequal length, in place of Python loops."""

from itertools import pairwise

import numpy as np


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate ranges. Returns the range index of each element, and the elements.

    >>> expand_ranges(np.array([5, 9]), np.array([2, 1]))
    (array([0, 0, 1]), array([5, 6, 9]))
    """
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) + (starts + counts - np.cumsum(counts)).take(runs)


def split_by_cost(costs: np.ndarray, budget: float) -> list[slice]:
    """Consecutive slices that each cost about `budget`, or hold one costlier item."""
    batch_index = (np.cumsum(costs) - costs) // budget
    boundaries = [0, *(np.flatnonzero(np.diff(batch_index)) + 1).tolist(), len(costs)]
    return [slice(*pair) for pair in pairwise(boundaries)] if len(costs) else []
