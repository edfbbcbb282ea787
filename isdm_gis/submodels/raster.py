"""A mechanistic model's map of the probability of presence."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.covariates.raster import Resampler
from isdm_gis.fit.fit import Fit
from isdm_gis.geo.grid import OUTSIDE, Grid
from isdm_gis.geo.points import Extent
from isdm_gis.geo.raster.mosaic import Mosaic, open_mosaics
from isdm_gis.geo.zonal.footprints import Boxes
from isdm_gis.geo.zonal.tiles import to_pixels
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import JointModel
from isdm_gis.model.likelihoods.binomial import PerfectDetection
from isdm_gis.model.likelihoods.constraints import Imputations
from isdm_gis.model.predictor import LinearPredictor, validate_design_size
from isdm_gis.model.variables import aggregate_groups
from isdm_gis.submodels.base import Submodel, SubmodelContext
from isdm_gis.submodels.settings import RasterSettings

PIXELS_PER_STRIP = 2**22
ROUNDING = 1e-6
# Fewer changes of value than this could fall on a coarser lattice by chance.
MIN_EDGES = 5


@dataclass(frozen=True, eq=False)
class ProbabilityRaster(Submodel):
    """`reach`, `probability` and `trials` are by cell of the coarser of raster and grid."""

    probability: np.ndarray
    trials: np.ndarray
    on_grid: np.ndarray
    seed: int

    @classmethod
    def read(
        cls, name: str, settings: RasterSettings, context: SubmodelContext, naive: LinearPredictor
    ) -> Self:
        if reason := context.unmapped_reason:
            raise InputError(f"a probability raster needs every covariate on a grid, but {reason}.")
        extractor = context.extractors[settings.scenario]
        assert extractor.grid is not None
        grid, cells = extractor.grid, extractor.find_complete_cells(context.names, context.year)
        probability, code = read_cells(settings, grid, cells)
        on_grid = np.full(grid.mask.size, np.nan, np.float32)
        on_grid[cells] = probability
        is_known = ~np.isnan(probability)
        cells, group = cells[is_known], pd.factorize(code[is_known])[0]
        covariates = extractor.extract_at_cells(context.names, cells, context.year)
        if context.year and YEAR in covariates:
            # The raster has no date. In the last year, its level would tilt the trend.
            covariates[YEAR] = float(context.typical[YEAR])
        covariates = aggregate_groups(covariates, group, context.classes)
        probability = np.bincount(group, probability[is_known]) / np.bincount(group)

        trials = np.full(len(covariates), settings.trials if settings.trials != "sites" else 1)
        if settings.trials == "sites":
            under = [grid.find_cells(points) for points in context.survey_points]
            surveyed = np.concatenate([np.zeros(0, int), *under])
            sites = np.bincount(surveyed[surveyed != OUTSIDE], minlength=grid.mask.size)
            trials = np.bincount(group, sites[cells]).clip(min=1).astype(int)

        usable = naive.find_defined_rows(covariates)
        if not usable.any():
            raise InputError("the model's formula has no value in any of the raster's cells.")
        if not usable.all():
            emit_notice(
                f"sub-model '{name}': {np.count_nonzero(~usable):,} cells are left out: they hold "
                "a class that no survey had, or a term of the formula is undefined there."
            )
        by_cell = covariates[usable], probability[usable], trials[usable]
        return cls(name, settings, *by_cell, on_grid.reshape(grid.shape), context.seed)

    def add_to(self, model: JointModel, weight: float, *, imputed: bool) -> JointModel:
        unseen = self._unseen(model.predictor, weight)
        data = unseen.build_data(imputed=imputed)
        return model.add_factor(self.name, PerfectDetection(), unseen.matrix, data)

    def imputations(self, design: LinearPredictor) -> list[Imputations]:
        return [self._unseen(design, self.settings.weight)]

    def disagreement(
        self, naive: Fit, naive_map: np.ndarray, extractor: CovariateExtractor
    ) -> np.ndarray:
        return self.on_grid - naive_map

    def covers_scenario(self, scenario: str | None) -> bool:
        return scenario == self.settings.scenario

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "cells": len(self.covariates),
            "trials": int(self.trials.sum()),
        }

    def _unseen(self, design: LinearPredictor, weight: float) -> Imputations:
        validate_design_size(
            len(self.covariates), design.column_count, "cells", "Coarsen the raster, or lower k."
        )
        matrix = design.build_matrix(self.covariates, covariates_only=True)
        return Imputations(matrix, self.probability, self.trials, weight, self.seed)


@dataclass(frozen=True)
class Lattice:
    """Along one axis, the raster's own cells are `step` pixels long and one starts at `start`."""

    start: int
    step: int

    @classmethod
    def from_edges(cls, edges: np.ndarray) -> Lattice | None:
        return cls(edges[0], math.gcd(*np.diff(edges))) if len(edges) >= MIN_EDGES else None

    def find_cells(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels - self.start) // self.step


def read_cells(
    settings: RasterSettings, grid: Grid, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `cells`, the mean probability or NaN, and a code of the raster's cell there."""
    centres = grid.get_cell_centres(cells)
    with open_mosaics(settings.probability, settings) as mosaics:
        if len(mosaics) > 1:
            raise InputError(
                f"{format_names(settings.files, 2)} differ in CRS, cell size or alignment. Merge "
                "them into one raster."
            )
        (mosaic,) = mosaics
        across, down = _infer_lattices(mosaic, grid, settings)
        probability = Resampler(mosaics).area_mean(
            Boxes.from_cell_size(grid, centres), min_pixels=np.inf
        )
        if np.isnan(probability).all():
            raise InputError(
                f"{format_names(settings.files, 2)} has no value in any cell that has covariates. "
                "Check "
                f"that it is the right file, and that its CRS is true. It spans {mosaic.extent}, "
                f"and the grid {Extent(*grid.bounds, grid.crs)}."
            )
        column, row = to_pixels(mosaic, centres)
    return probability.clip(0, 1), across.find_cells(column) + 1j * down.find_cells(row)


def _infer_lattices(
    mosaic: Mosaic, grid: Grid, settings: RasterSettings
) -> tuple[Lattice, Lattice]:
    """A raster that was only cut finer still changes value just at the edges of its old cells."""
    edges = _scan(mosaic, grid, settings)
    lattices = [Lattice.from_edges(axis_edges) for axis_edges in edges]
    steps = [lattice.step for lattice in lattices if lattice]
    if min(steps, default=1) == 1:
        return Lattice(0, 1), Lattice(0, 1)
    across, down = (
        lattice
        or Lattice(axis_edges[0] if len(axis_edges) else 0, math.gcd(*np.diff(axis_edges), *steps))
        for lattice, axis_edges in zip(lattices, edges, strict=True)
    )
    emit_notice(
        f"{settings.files[0].name} repeats its values in blocks of {across.step} × {down.step} "
        "pixels, so each block counts as one cell."
    )
    return across, down


def _scan(mosaic: Mosaic, grid: Grid, settings: RasterSettings) -> list[np.ndarray]:
    """Check the pixels under the grid. Return the columns and the rows at which values change."""
    outline = to_pixels(mosaic, Extent(*grid.bounds, grid.crs).make_lattice(41))
    (left, right), (top, bottom) = (
        np.clip([np.fmin.reduce(a, initial=size) - 1, np.fmax.reduce(a, initial=0) + 2], 0, size)
        .astype(int)
        .tolist()
        for a, size in zip(outline, mosaic.shape[::-1], strict=True)
    )
    columns, rows = np.zeros(mosaic.shape[1], bool), np.zeros(mosaic.shape[0], bool)
    height = PIXELS_PER_STRIP // max(right - left, 1) + 1
    for first in range(top, bottom, height) if left < right else ():
        last = min(first + height + 1, bottom)
        strip = mosaic.read(slice(first, last), slice(left, right))
        values = np.ma.filled(strip.astype(np.float32), np.nan)
        _validate_range(values, settings)
        columns[left + 1 : right] |= (np.abs(np.diff(values, axis=1)) > 0).any(axis=0)
        rows[first + 1 : last] |= (np.abs(np.diff(values, axis=0)) > 0).any(axis=1)
    return [np.flatnonzero(columns), np.flatnonzero(rows)]


def _validate_range(values: np.ndarray, settings: RasterSettings) -> None:
    low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    if low < -ROUNDING or high > 1 + ROUNDING:
        hint = (
            "If these are percentages, divide the raster by 100."
            if low >= 0 and high <= 100
            else "If a value stands for no data, give it as 'nodata'; otherwise rescale the raster."
        )
        raise InputError(
            f"{format_names(settings.files, 2)} holds {low if low < -ROUNDING else high:g}, and a "
            f"probability lies from 0 to 1. {hint}"
        )
