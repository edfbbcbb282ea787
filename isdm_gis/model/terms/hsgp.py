"""s(x, y, k=): a Hilbert-space Gaussian process (Solin and Särkkä 2020)."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from isdm_gis.covariates.recipes import COORDINATES
from isdm_gis.model.coarse import coarse_box
from isdm_gis.model.design import build_levels
from isdm_gis.model.formula import SmoothSpec
from isdm_gis.model.parameters import Array, Hyperparameter, Parameter, make_log_normal
from isdm_gis.model.terms.base import DenseTerm, TermOptions
from isdm_gis.model.terms.lattice import draw_prior_levels, locate_nodes
from isdm_gis.model.variables import FloatArray

MARGIN_FRACTION = 0.15
SD_PRIOR = make_log_normal(0.7, 0.75)
LENGTH_FRACTION, LENGTH_LOG_SD = 0.2, 0.6  # of the surveys' extent
SPACING_PER_LENGTH = 1.2  # a lattice this wide has about the correlation of the Matérn 3/2


class HilbertSpaceField(DenseTerm):
    """Sine functions on a box around the surveys, which fall to zero across its margin.

    A stationary field from the prior, with the fitted SD and length scale, rises to replace them.
    Format 1 has `has_exterior_column` in its place: one unknown level for all land beyond the box.
    """

    kind: str = "gp"
    centre: FloatArray
    half_width: FloatArray
    margin: float
    basis_indices: FloatArray  # (functions, 2): half-periods across the box along x and y
    has_exterior_column: bool = False

    @classmethod
    def fit(cls, spec: SmoothSpec, table: pd.DataFrame, options: TermOptions) -> Sequence[Self]:
        centre, half_width = coarse_box(table[list(COORDINATES)].to_numpy())
        margin = MARGIN_FRACTION * 2 * np.sqrt(half_width.prod())
        indices = np.indices((spec.size, spec.size)).reshape(2, -1).T + 1
        order = np.argsort(((indices / (half_width + margin)) ** 2).sum(axis=1), kind="stable")
        box = {"centre": centre, "half_width": half_width, "margin": margin}
        return [cls(label=spec.label, basis_indices=indices[order[: spec.size]], **box)]

    @property
    def is_spatial(self) -> bool:
        return True

    @property
    def resolution(self) -> float:
        """The shortest half-period of its functions."""
        return float((2 * (self.half_width + self.margin) / self.basis_indices).min())

    @property
    def column_count(self) -> int:
        return len(self.basis_indices) + self.has_exterior_column

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        frequencies = np.pi * self.basis_indices / (2 * (self.half_width + self.margin))
        length = make_log_normal(LENGTH_FRACTION * self.margin / MARGIN_FRACTION, LENGTH_LOG_SD)
        parameter = Parameter(
            self.label,
            [f"{self.label}[{number + 1}]" for number in range(self.column_count)],
            hyperparameters=(
                Hyperparameter(f"{self.label}[sd]", SD_PRIOR),
                Hyperparameter(f"{self.label}[km]", length),
            ),
            spectrum=compute_matern_spectrum,
            frequencies=np.pad((frequencies**2).sum(axis=1), (0, int(self.has_exterior_column))),
            is_reported=False,
        )
        return [parameter]

    def fill_columns(self, table: pd.DataFrame, out: np.ndarray) -> None:
        offset = table[list(COORDINATES)].to_numpy() - self.centre
        phase = np.pi / 2 * (1 + np.clip(offset / (self.half_width + self.margin), -1, 1))
        # √2 gives each function a mean square of 1 over the box.
        along_x, along_y = (
            (np.sqrt(2) * np.sin(phase[:, [axis]] * np.arange(indices.max() + 1)))
            .astype(np.float32)
            .take(indices, axis=1)
            for axis, indices in enumerate(self.basis_indices.astype(int).T)
        )
        np.multiply(along_x, along_y, out[:, : len(self.basis_indices)])
        if self.has_exterior_column:
            out[:, -1] = self._compute_exterior_weight(table)

    def predict_exterior(
        self, table: pd.DataFrame, hyperparameters: Mapping[str, np.ndarray], salt: str
    ) -> tuple[csr_array, np.ndarray] | None:
        if self.has_exterior_column:
            return None
        weight = np.nan_to_num(self._compute_exterior_weight(table)).astype(np.float32)
        if not weight.any():
            return None
        sd = hyperparameters[f"{self.label}[sd]"]
        length = np.median(hyperparameters[f"{self.label}[km]"])
        keys, weights = locate_nodes(table, SPACING_PER_LENGTH * length)
        weights = weights * weight[:, None] * self.compute_multiplier(table)
        return build_levels(
            keys, weights, lambda nodes: sd * draw_prior_levels(nodes, self.label + salt, len(sd))
        )

    def _compute_exterior_weight(self, table: pd.DataFrame) -> np.ndarray:
        distance = np.abs(table[list(COORDINATES)].to_numpy() - self.centre) - self.half_width
        taper = np.cos(np.pi / 2 * np.clip(distance / self.margin, 0, 1)) ** 2
        return np.sqrt(np.abs(1 - taper.prod(axis=1)))


def compute_matern_spectrum(squared_frequencies: Array, length: Array) -> Array:
    """The Matérn 3/2 spectrum in two dimensions, as fractions of the field's variance."""
    base = 3 + length**2 * squared_frequencies
    power = 1 / (base * base * base**0.5)
    return power / power.sum()
