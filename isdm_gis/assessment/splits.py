"""Folds that keep the records of one place, block or site together, and never see an outcome."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pyproj import CRS

from isdm_gis.core.errors import InputError
from isdm_gis.geo.points import Points

NO_FOLD = -1


class Keys(NamedTuple):
    """Complex numbers, one a record, that are equal within a place and within a block."""

    place: np.ndarray
    block: np.ndarray | None = None


def compute_block_keys(points: Points, metres: float, projected_crs: CRS) -> np.ndarray:
    return points.to_metres(projected_crs) // metres @ [1, 1j]


@dataclass(frozen=True)
class Folds:
    """The fold of each place and block, and each place's unit. Keys are in sorted order."""

    places: np.ndarray
    unit: np.ndarray
    fold: np.ndarray
    blocks: np.ndarray
    block_fold: np.ndarray

    @classmethod
    def draw(
        cls,
        keys: Keys,
        site: np.ndarray,
        scored: np.ndarray,
        shares: Sequence[float],
        seed: int,
    ) -> Self:
        """Deal whole units into folds with these shares of the `scored` records.

        Records that share a place or a site, directly or through others, are one unit. With
        blocks, so are all those whose first place is in one block: were a site on a border to join
        its two blocks, dense surveys would join them all.
        """
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        points, first, place = np.unique(keys.place, return_index=True, return_inverse=True)
        size = len(points) + site.max() + 1
        links = coo_array((np.ones(len(place), bool), (place, len(points) + site)), (size, size))
        unit, blocks = connected_components(links, directed=False)[1][: len(points)], points[:0]
        if keys.block is not None:
            anchors = first[np.unique(unit, return_index=True)[1]]
            blocks, unit = np.unique(keys.block[anchors][unit], return_inverse=True)
        fold = _assign_folds(np.bincount(unit[place], scored), shares, seed)
        return cls(points, unit, fold[unit], blocks, fold[: len(blocks)])

    def find_folds(self, keys: Keys) -> np.ndarray:
        """A place that was not in the draw goes with its block, if it has one."""
        otherwise = NO_FOLD if keys.block is None else self.find_block_folds(keys.block)
        return _map_keys(keys.place, self.places, self.fold, otherwise)

    def find_block_folds(self, blocks: np.ndarray) -> np.ndarray:
        return _map_keys(blocks, self.blocks, self.block_fold, NO_FOLD)

    def find_units(self, keys: Keys) -> np.ndarray:
        return _map_keys(keys.place, self.places, self.unit, NO_FOLD)


def _assign_folds(records: np.ndarray, shares: Sequence[float], seed: int) -> np.ndarray:
    """Each unit's fold, from its number of records. A single share leaves the rest in none."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(records))
    groups, position = max(len(shares), 2), np.arange(len(order))
    if len(order) < groups:
        raise InputError(
            f"the records lie in {len(order)} separate places or blocks, which is too few to "
            "hold some out. Use a smaller block, or fewer folds."
        )
    reached = (records[order].cumsum() - records[order] / 2) / records.sum()
    group = np.searchsorted(np.cumsum(shares), reached)
    # A unit larger than a share would step over a pile, and leave it empty.
    lag = np.minimum.accumulate(group - position).clip(groups - len(order), 0)
    fold = np.full(len(records), NO_FOLD)
    fold[order] = np.where(position + lag < len(shares), position + lag, NO_FOLD)
    return fold


def _map_keys(
    keys_to_find: np.ndarray, keys: np.ndarray, values: np.ndarray, otherwise: np.ndarray | int
) -> np.ndarray:
    position = np.searchsorted(keys, keys_to_find).clip(max=len(keys) - 1)
    return np.where(keys[position] == keys_to_find, values[position], otherwise)
