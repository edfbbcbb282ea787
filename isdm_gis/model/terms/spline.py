"""Eigen-truncated thin-plate splines (Wood 2003), rotated so that their prior is independent."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.covariates.recipes import COORDINATES
from isdm_gis.model.coarse import (
    MIN_VALUES_PER_INTERVAL,
    PRIVACY_BLOCK_KM,
    coarse_box,
    compute_coarse_quantiles,
    resample_quantiles,
)
from isdm_gis.model.formula import SmoothSpec
from isdm_gis.model.parameters import (
    GAMMA_PRECISION,
    Hyperparameter,
    Parameter,
    Prior,
    make_log_normal,
)
from isdm_gis.model.terms.base import DenseTerm, TermOptions
from isdm_gis.model.variables import FloatArray, Scaled

KNOTS_PER_FUNCTION = 4
ROWS_PER_BLOCK = 2048
MAX_TRAINING_ROWS = 10_000
# Of a root mean square in logits.
SLOPE_SD_PRIOR, CURVE_SD_PRIOR = make_log_normal(0.5, 1.0), make_log_normal(0.3, 1.0)
JAGAM_SD_PRIOR = Prior(GAMMA_PRECISION, (0.05, 0.005))


class ThinPlate(DenseTerm):
    """Columns are [radial functions at the knots, 1, variables] @ weights.

    The first columns are the straight-line part, one a variable. The rest are the curved part,
    whose coefficients are independent with one SD.
    """

    kind: str = "tp"
    variables: tuple[Scaled, ...]
    knots: FloatArray
    weights: FloatArray

    @classmethod
    def fit(
        cls,
        spec: SmoothSpec,
        table: pd.DataFrame,
        options: TermOptions,
        extra_rows: pd.DataFrame | None = None,
    ) -> Sequence[Self]:
        """The knots also spread over `extra_rows`. Scaling and prior follow `table` alone."""
        variables = _fit_variables(spec, table)
        spanned = [
            np.column_stack([variable.evaluate(rows) for variable in variables])
            for rows in (table, extra_rows)
            if rows is not None
        ]
        points, knots = spanned[0], _place_knots(spec, np.vstack(spanned), variables[0].scale)
        if len(knots) < spec.size:
            raise InputError(
                f"'{spec.label}': the records have too few distinct values for k = {spec.size}. "
                "Lower k."
            )
        weights, penalty = _truncate_basis(knots, spec.size)
        # The rotation needs only the spread of the data, which an even sample in sorted order has.
        stride = -(-len(points) // MAX_TRAINING_ROWS)
        sample = points[np.lexsort(points.T)[stride // 2 :: stride]]
        rotate = _compute_jagam_rotation if options.jagam else _compute_unit_rotation
        weights = weights @ rotate(
            _evaluate_basis(sample, knots) @ weights, penalty, len(variables)
        )
        return [cls(label=spec.label, variables=variables, knots=knots, weights=weights)]

    @property
    def is_spatial(self) -> bool:
        return tuple(variable.expression for variable in self.variables) == COORDINATES

    @property
    def resolution(self) -> float | None:
        """The spacing of its knots."""
        if not self.is_spatial:
            return None
        distances = np.linalg.norm(self.knots[1:] - self.knots[0], axis=1)
        return float(distances.min() * self.variables[0].scale)

    @property
    def column_count(self) -> int:
        return self.weights.shape[1]

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        label, dimension = self.label, len(self.variables)
        priors = [JAGAM_SD_PRIOR] * 2 if options.jagam else [SLOPE_SD_PRIOR, CURVE_SD_PRIOR]
        axes = [""] if dimension == 1 else [f" {axis + 1}" for axis in range(dimension)]
        linear = Parameter(
            f"{label}[linear]",
            [f"{label}[linear{axis}]" for axis in axes],
            hyperparameters=(Hyperparameter(f"{label}[linear sd]", priors[0]),),
        )
        curved = Parameter(
            label,
            [f"{label}[{number + 1}]" for number in range(dimension, self.column_count)],
            hyperparameters=(Hyperparameter(f"{label}[sd]", priors[1]),),
            is_reported=False,
        )
        return [linear, curved]

    def fill_columns(self, table: pd.DataFrame, out: np.ndarray) -> None:
        points = np.column_stack([variable.evaluate(table) for variable in self.variables])
        for start in range(0, len(points), ROWS_PER_BLOCK):
            block = slice(start, start + ROWS_PER_BLOCK)
            out[block] = _evaluate_basis(points[block], self.knots) @ self.weights

    def get_linear_columns(self, table: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
        return [(self.label, variable.evaluate(table)) for variable in self.variables]


def _fit_variables(spec: SmoothSpec, table: pd.DataFrame) -> tuple[Scaled, ...]:
    if not spec.is_spatial:
        return tuple(Scaled.fit(expression, table) for expression in spec.expressions)
    centre, half = coarse_box(table[list(spec.expressions)].to_numpy())
    return tuple(
        Scaled(expression=name, centre=middle, scale=half.mean() / np.sqrt(3))
        for name, middle in zip(spec.expressions, centre, strict=True)
    )


def _place_knots(spec: SmoothSpec, points: np.ndarray, scale: float) -> np.ndarray:
    """Coarse quantiles in one dimension and a lattice in two, so no knot identifies a site."""
    count = KNOTS_PER_FUNCTION * spec.size
    if points.shape[1] == 1:
        distinct, site_counts = np.unique(points, return_counts=True)
        if len(distinct) > count or site_counts.min() < MIN_VALUES_PER_INTERVAL:
            quantiles = np.unique(compute_coarse_quantiles(distinct))
            return resample_quantiles(quantiles, min(count, len(distinct)))[:, None]
        return distinct[:, None]
    centre, half = coarse_box(points)
    spacing = 2 * np.sqrt(half.prod() / count)
    for _ in range(4):
        block = max(spacing, PRIVACY_BLOCK_KM / scale if spec.is_spatial else 0)
        axes = [np.arange(spacing / 2, 2 * extent + spacing / 2, spacing) for extent in half]
        lattice = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
        occupied = (points - centre + half) // block @ [1, 1j]
        knots = lattice[np.isin(lattice // block @ [1, 1j], occupied)]
        if len(knots) >= count / 2:
            break
        spacing /= 1.5
    return knots + centre - half


def _evaluate_basis(points: np.ndarray, knots: np.ndarray) -> np.ndarray:
    squared = sum((points[:, [axis]] - knots[:, axis]) ** 2 for axis in range(points.shape[1]))
    if points.shape[1] == 1:
        radial = squared * np.sqrt(squared)
    else:
        radial = squared * np.log(np.maximum(squared, 1e-300))
    return np.column_stack([radial, np.ones(len(points)), points])


def _truncate_basis(knots: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Weights for the columns (1, variables, curved), and the curved columns' diagonal penalty."""
    radial, straight = np.hsplit(_evaluate_basis(knots, knots), [len(knots)])
    flat = straight.shape[1]
    values, vectors = np.linalg.eigh(radial)
    leading = vectors[:, np.argsort(-np.abs(values))[:size]]
    curved = leading @ np.linalg.qr(leading.T @ straight, mode="complete").Q[:, flat:]
    penalty, axes = np.linalg.eigh(curved.T @ radial @ curved)
    weights = np.zeros((len(knots) + flat, size))
    weights[len(knots) :, :flat] = np.eye(flat)
    weights[: len(knots), flat:] = curved @ axes
    return weights, np.maximum(penalty, penalty[-1] * 1e-12)


def _compute_unit_rotation(basis: np.ndarray, penalty: np.ndarray, dimension: int) -> np.ndarray:
    """Make the curved part orthogonal to lines, with a root mean square of 1 at unit SD."""
    flat = dimension + 1
    rotation = np.eye(basis.shape[1])
    rotation[:flat, flat:] = -np.linalg.lstsq(basis[:, :flat], basis[:, flat:])[0]
    curved = rotation[:, flat:] / np.sqrt(penalty)
    curved /= np.linalg.norm(basis @ curved) / np.sqrt(len(basis))
    return np.column_stack([rotation[:, 1:flat], curved])


def _compute_jagam_rotation(basis: np.ndarray, penalty: np.ndarray, dimension: int) -> np.ndarray:
    """Scale and centre as mgcv's jagam does, which gives its prior on λ the same meaning."""
    rotation = np.diag(1 / np.sqrt((basis**2).mean(axis=0)))
    full = rotation @ np.diag(np.r_[np.zeros(dimension + 1), penalty]) @ rotation
    full *= np.linalg.norm(basis @ rotation, np.inf) ** 2 / np.linalg.norm(full, 1)
    centred = np.linalg.qr((basis @ rotation).mean(axis=0)[:, None], mode="complete").Q[:, 1:]
    values, vectors = np.linalg.eigh(centred.T @ full @ centred)
    values[:dimension] = 1
    return rotation @ centred @ vectors / np.sqrt(values)
