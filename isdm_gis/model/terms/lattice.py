"""The default s(x, y): a sum of quadratic B-spline surfaces on nested lattices.

Each lattice has independent normal nodes with an SD of its own, so the data choose which scales
matter. The lattices cover the whole plane, so the field is as stationary beyond the surveys as
among them. Only nodes near a survey are sampled.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd

from isdm_gis.covariates.recipes import COORDINATES
from isdm_gis.model.coarse import coarse_box
from isdm_gis.model.formula import SmoothSpec
from isdm_gis.model.parameters import Hyperparameter, Parameter, make_log_normal
from isdm_gis.model.terms.base import IndexedTerm, Lookup, TermOptions

# Spacings are BASE_SPACING × SPACING_RATIO^n km, whatever the surveys' extent, so that a distant
# source adds coarse lattices and leaves the fine ones as they are.
BASE_SPACING, SPACING_RATIO = 2.0, 3.0
MAX_LATTICES = 7
# A lattice is used while it has few enough nodes, and enough locations share its cells.
NODES_PER_LOCATION, NODE_LIMITS = 2, (3000, 12_000)
MIN_SHARED_COUNT = 100
NODE_OFFSETS = np.add.outer([-1, 0, 1], [-1j, 0, 1j]).ravel()
MIN_SHARED_LOCATIONS = 3
PUBLIC_SPACING = 30.0  # km; a coarser node identifies no location
SD_PRIOR = make_log_normal(0.3, 1.0)
SLOPE_SD_PRIOR = make_log_normal(0.15, 1.0)
MEAN_SQUARED_WEIGHT = 11 / 20  # of a quadratic B-spline, summed over its three nodes
NOISE_ROWS = 2039
KEY_STRIDE = 2**32


class LatticeField(IndexedTerm):
    """One lattice, with nodes `spacing` km apart."""

    kind: str = "lattice"
    spacing: float

    @classmethod
    def fit(cls, spec: SmoothSpec, table: pd.DataFrame, options: TermOptions) -> Sequence[Self]:
        locations = np.unique(table[list(COORDINATES)].to_numpy(float) @ [1, 1j])
        extent = 2 * coarse_box(np.column_stack([locations.real, locations.imag]))[1].max()
        exponent = np.floor(np.log(extent / 2 / BASE_SPACING) / np.log(SPACING_RATIO))
        spacings = [BASE_SPACING * SPACING_RATIO**exponent]
        # A slope has far less information than the level, so its field stays coarser.
        min_locations = 4 if spec.by else 2
        max_nodes = np.clip(NODES_PER_LOCATION * len(locations), *NODE_LIMITS)
        while (spacing := spacings[-1] / SPACING_RATIO) >= 1.99 * options.cell_size:
            cells = (locations.real / spacing).round() + 1j * (locations.imag / spacing).round()
            cells, counts = np.unique(cells, return_counts=True)
            node_count = len(np.unique(cells[:, None] + NODE_OFFSETS))
            shared_count = counts[counts >= min_locations].sum()
            if node_count > max_nodes or shared_count < min(len(locations) / 10, MIN_SHARED_COUNT):
                break
            spacings.append(spacing)
        return [
            cls(label=f"{spec.label}[{spacing:.3g} km]", spacing=spacing)
            for spacing in spacings[:MAX_LATTICES]
        ]

    @property
    def is_spatial(self) -> bool:
        return True

    @property
    def resolution(self) -> float:
        return self.spacing

    @property
    def sd_name(self) -> str:
        return self.label.removesuffix("]") + " sd]"

    @property
    def min_locations(self) -> int:
        return MIN_SHARED_LOCATIONS if self.spacing < PUBLIC_SPACING else 0

    def locate_levels(self, table: pd.DataFrame) -> Lookup:
        keys, weights = locate_nodes(table, self.spacing)
        return Lookup(keys, weights * self.compute_multiplier(table))

    def get_parameter(self, keys: np.ndarray, options: TermOptions) -> Parameter:
        hyperparameters = (Hyperparameter(self.sd_name, SLOPE_SD_PRIOR if self.by else SD_PRIOR),)
        return Parameter(self.label, keys=keys, hyperparameters=hyperparameters, is_reported=False)


def locate_nodes(table: pd.DataFrame, spacing: float) -> Lookup:
    """The nine nodes around each row. Standard normal nodes give the surface a variance of 1."""
    scaled = table[list(COORDINATES)].to_numpy(float) / spacing
    nearest = np.nan_to_num(scaled.round())
    offset = (scaled - nearest).astype(np.float32)
    along = np.stack([(0.5 - offset) ** 2 / 2, 0.75 - offset**2, (0.5 + offset) ** 2 / 2], axis=-1)
    nodes = nearest.astype(np.int64)[:, :, None] + [-1, 0, 1]
    keys = nodes[:, 0, :, None] * KEY_STRIDE + nodes[:, 1, None, :]
    weights = along[:, 0, :, None] * along[:, 1, None, :] / MEAN_SQUARED_WEIGHT
    return Lookup(keys.reshape(-1, 9), weights.reshape(-1, 9))


def draw_prior_levels(keys: np.ndarray, label: str, draw_count: int) -> np.ndarray:
    """Standard normals as (key, draw), which depend on nothing else, so that tiles agree."""
    salt = pd.util.hash_array(np.array([label], object))
    hashes = pd.util.hash_array(keys.view(np.uint64) ^ salt)
    noise, row_count = _make_noise(draw_count), np.uint64(NOISE_ROWS)
    # Two rows a key, so that no two nodes of a large map move together.
    first, second = hashes % row_count, hashes // row_count % row_count
    return noise[0, first] + noise[1, second]


@lru_cache(maxsize=2)
def _make_noise(draw_count: int) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal((2, NOISE_ROWS, draw_count), np.float32)
    # Rows in pairs of opposite sign cancel the correlation of nodes that share a row.
    noise[:, 1::2] = -noise[:, :-1:2]
    return (noise - noise.mean(axis=2, keepdims=True) * (draw_count > 20)) * np.float32(0.5**0.5)
