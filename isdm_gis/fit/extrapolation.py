"""How far a location lies from what was surveyed, in its covariates and on the ground."""

from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import pandas as pd

from isdm_gis.model.coarse import (
    PRIVACY_BLOCK_KM,
    compute_coarse_quantiles,
    occupied_blocks,
    resample_quantiles,
)
from isdm_gis.model.formula import YEAR
from isdm_gis.model.variables import FloatArray, Serializable

MAX_QUANTILES = 1001


class SurveyExtent(Serializable):
    """The training sites, too coarsely to find one: rounded quantiles, and 10-km blocks."""

    quantiles: dict[str, FloatArray]
    blocks: FloatArray
    is_coarse: bool = False  # False in stored fits whose quantiles are the sites' own values

    @classmethod
    def from_sites(cls, sites: pd.DataFrame, names: Iterable[str], kilometres: np.ndarray) -> Self:
        quantiles = {name: _round_quantiles(sites[name].to_numpy(float)) for name in names}
        is_known = kilometres[~np.isnan(kilometres).any(axis=1)]
        return cls(quantiles=quantiles, blocks=occupied_blocks(is_known), is_coarse=True)

    def joined(self, other: SurveyExtent) -> Self:
        """With the sites of another fit of the same covariates, in the same projected CRS."""
        quantiles = {
            name: _round_quantiles(np.r_[values, other.quantiles.get(name, [])])
            for name, values in self.quantiles.items()
        }
        blocks = np.vstack([extent.blocks.reshape(-1, 2) for extent in (self, other)])
        return type(self)(quantiles=quantiles, blocks=occupied_blocks(blocks), is_coarse=True)

    def coarsen_quantiles(self) -> Self:
        if self.is_coarse:
            return self
        quantiles = {name: _round_quantiles(values) for name, values in self.quantiles.items()}
        return type(self)(quantiles=quantiles, blocks=self.blocks, is_coarse=True)

    def similarity(self, table: pd.DataFrame) -> np.ndarray:
        """MESS (Elith et al. 2010): 100 at the sites' medians, below 0 outside their range."""
        minimum = np.full(len(table), 100.0)
        for name, quantiles in self.quantiles.items():
            values, low, high = table[name].to_numpy(float), quantiles[0], quantiles[-1]
            below = 100 * np.searchsorted(quantiles, values) / len(quantiles)
            inside = 2 * np.minimum(below, 100 - below)
            outside = 100 * np.minimum(values - low, high - values) / (high - low or 1)
            similarity = np.where(outside > 0, inside, outside)
            if name == YEAR:  # the last year, which is the one mapped, is no extrapolation
                similarity = np.where(outside >= 0, 100, outside)
            minimum = np.minimum(minimum, similarity)
        return minimum

    def make_distance_function(self) -> Callable[[np.ndarray], np.ndarray]:
        """From points to the edge of the nearest block that holds a survey, all in kilometres."""
        from scipy.spatial import KDTree

        tree = KDTree(self.blocks) if len(self.blocks) else None

        def distances(kilometres: np.ndarray) -> np.ndarray:
            result, is_known = np.full(len(kilometres), np.nan), ~np.isnan(kilometres).any(axis=1)
            if tree is not None:
                nearest = self.blocks[tree.query(kilometres[is_known])[1]]
                beyond = np.abs(kilometres[is_known] - nearest) - PRIVACY_BLOCK_KM / 2
                result[is_known] = np.linalg.norm(beyond.clip(min=0), axis=1)
            return result

        return distances


def _round_quantiles(values: np.ndarray) -> np.ndarray:
    # The length is the site count, which weights the two fits in `joined`.
    count = int(np.clip(len(values), 2, MAX_QUANTILES))
    return resample_quantiles(compute_coarse_quantiles(values), count)
