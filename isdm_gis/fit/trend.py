"""Yearly maps, yearly totals and their changes, from one tiled pass over joint draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from isdm_gis.core.errors import InputError
from isdm_gis.core.parallel import make_slices, map_distributed
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.fit.predict import CellCovariates, build_attributes
from isdm_gis.fit.summaries import SUFFIXES, summaries
from isdm_gis.geo.geodesy import compute_cell_areas
from isdm_gis.geo.grid import Grid
from isdm_gis.model.formula import YEAR
from isdm_gis.model.settings import ABUNDANCE, COLONIZATION, EXTINCTION, OCCUPANCY, list_quantities
from isdm_gis.model.state import GetRows, StateDraws

DECLINE_PROBABILITY = "decline_probability"
ABUNDANCE_CHANGE, ABUNDANCE_DECLINE = "abundance_change_percent", "abundance_decline_probability"
CHANGE_BANDS = (*(f"change{suffix}" for suffix in SUFFIXES), DECLINE_PROBABILITY)
MIN_DRAW_COUNT = 500
MAX_VALUES = 200_000_000  # cells × years × draws, beyond which the draws are thinned
VALUES_PER_TILE = 2**24


@dataclass(frozen=True)
class Trend:
    """A fit's trend over the cells that have a value in every year.

    Attributes
    ----------
    table : pandas.DataFrame
        A row a year, as `Fit.compute_trend` returns it.
    maps : xarray.Dataset
        `occupancy` and `occupancy_sd` with dimensions (year, y, x). With (y, x): `change` from the
        first year to the last with `_sd`, `_lower` and `_upper`, and `decline_probability`. A
        dynamic model adds `colonization` and `extinction` with `_sd`, averaged over the years.
    """

    table: pd.DataFrame
    maps: xr.Dataset


class TileTrend(NamedTuple):
    """`layers` have rows on their last axis. `sums` are weighted, as (quantity, year, draw)."""

    layers: dict[str, np.ndarray]
    sums: np.ndarray
    weight: float


def predict_trend(metadata: FitMetadata, state: StateDraws, stack: xr.Dataset) -> Trend:
    covariates, grid = CellCovariates.from_stack(metadata, stack), Grid.from_dataset(stack)
    cells = _find_trend_cells(covariates, state)
    state, tiles = _plan_tiles(state, len(cells))

    def compute_tile(tile: slice) -> TileTrend:
        areas = compute_cell_areas(grid, cells[tile])
        return summarize_years(state, covariates.select(cells[tile]), areas)

    layers: dict[str, np.ndarray] = {}
    sums, area = np.zeros((len(state.years), state.draw_count)), 0.0
    with track_progress("Mapping the years", len(cells)) as progress, threadpool_limits(1, "blas"):
        for tile, result in zip(tiles, map_distributed(compute_tile, tiles), strict=True):
            for name, values in result.layers.items():
                if name not in layers:
                    layers[name] = np.full((*values.shape[:-1], grid.mask.size), np.nan, np.float32)
                layers[name][..., cells[tile]] = values
            sums, area = sums + result.sums, area + result.weight
            progress.advance(tile.stop - tile.start)
    table = build_trend_table(metadata, sums, area, has_area=True)
    maps = grid.to_dataset({n: v.reshape(grid.shape) for n, v in layers.items() if v.ndim == 1})
    yearly = {
        name: ((YEAR, "y", "x"), values.reshape(-1, *grid.shape))
        for name, values in layers.items()
        if values.ndim == 2
    }
    attributes = {"first_year": str(state.years[0]), "last_year": str(state.years[-1])}
    maps = maps.assign(yearly).assign_coords({YEAR: list(state.years)})
    return Trend(table, maps.assign_attrs(build_attributes(metadata) | attributes))


def compute_row_trend(
    metadata: FitMetadata, state: StateDraws, get_rows: GetRows, row_count: int
) -> pd.DataFrame:
    """The trend of the mean over some rows, which have no area."""

    def get_tile_rows(tile: slice, year: int | None) -> pd.DataFrame:
        return get_rows(year).iloc[tile]

    state, tiles = _plan_tiles(state, row_count)
    sums, count = np.zeros((len(state.years), state.draw_count)), 0.0
    for tile in tiles:
        weights = np.ones(tile.stop - tile.start)
        result = summarize_years(state, partial(get_tile_rows, tile), weights)
        sums, count = sums + result.sums, count + result.weight
    return build_trend_table(metadata, sums, count, has_area=False)


def iterate_change_draws(
    metadata: FitMetadata, state: StateDraws, stack: xr.Dataset
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cell indices in ascending order, and the last year's ψ less the first's as (cell, draw)."""
    covariates = CellCovariates.from_stack(metadata, stack)
    cells = _find_trend_cells(covariates, state, warn=False)
    state, tiles = _plan_tiles(state, len(cells))

    def compute_change(tile: slice) -> tuple[np.ndarray, np.ndarray]:
        get_rows = covariates.select(cells[tile])
        first, last = (state.predict(get_rows, state.years[index]) for index in (0, -1))
        change = last.compute_probability() - first.compute_probability()
        is_known = ~np.isnan(change[:, 0])
        return cells[tile][is_known], change[is_known]

    with threadpool_limits(1, "blas"):
        yield from map_distributed(compute_change, tiles)


def summarize_years(state: StateDraws, get_rows: GetRows, weights: np.ndarray) -> TileTrend:
    """A row that lacks a value in any year is NaN in every layer, and is left out of the sums."""
    quantities = list_quantities(next(iter(state.parts)))
    shape = len(quantities), len(state.years), len(weights), state.draw_count
    occupancy = (states := np.empty(shape, np.float32))[0]
    rates = dict.fromkeys(state.parts.keys() & {COLONIZATION, EXTINCTION}, np.zeros(1, "f4"))
    for index, step in enumerate(state.iterate_years(get_rows)):
        for quantity, by_year in zip(quantities, states, strict=True):
            by_year[index] = step.pop(quantity)
        rates |= {part: rates[part] + values for part, values in step.items()}
    is_unknown = np.isnan(occupancy[..., 0]).any(axis=0)
    states[:, :, is_unknown], weights = 0, np.where(is_unknown, 0, weights)
    sums, change = weights.astype(np.float32) @ states, occupancy[-1] - occupancy[0]
    layers = {DECLINE_PROBABILITY: compute_decline_probability(change)}
    layers |= dict(zip(CHANGE_BANDS, summaries(change), strict=False))
    means = {part: total / np.float32(len(state.years) - 1) for part, total in rates.items()}
    for name, draws in {OCCUPANCY: occupancy, **means}.items():
        layers[name] = draws.mean(axis=-1)
        draws -= layers[name][..., None]
        layers[f"{name}_sd"] = np.sqrt(np.vecdot(draws, draws) / (state.draw_count - 1))
    for values in layers.values():
        values[..., is_unknown] = np.nan
    return TileTrend(layers, sums, float(weights.sum()))


def compute_decline_probability(change: np.ndarray) -> np.ndarray:
    """From (row, draw). A tie, as where ψ rounds to 0 or 1 in both years, counts as a half."""
    return (1 - np.sign(change).mean(axis=1)) / 2


def build_trend_table(
    metadata: FitMetadata, sums: np.ndarray, weight: float, *, has_area: bool
) -> pd.DataFrame:
    """From the weighted `sums` as (quantity, year, draw), and the total `weight`."""
    if not weight:
        raise InputError("no cell or row has a value of every covariate in every year.")
    mean = sums[0] / weight
    quantities = {OCCUPANCY: mean}
    if has_area and not metadata.relative_reason:
        quantities["occupied_km2"] = sums[0]
    quantities |= {"change": mean - mean[0], "change_percent": 100 * (mean / mean[0] - 1)}
    changes = {DECLINE_PROBABILITY: quantities["change"]}
    if metadata.has_abundance:
        quantities[ABUNDANCE] = sums[1] / weight
        if has_area and metadata.sites_per_km2:
            quantities["population"] = sums[1] * metadata.sites_per_km2
        quantities[ABUNDANCE_CHANGE] = changes[ABUNDANCE_DECLINE] = 100 * (sums[1] / sums[1, 0] - 1)
    columns = {
        name + suffix: values
        for name, draws in quantities.items()
        for suffix, values in zip(SUFFIXES, summaries(draws.copy()), strict=True)
    }
    columns |= {n: np.r_[np.nan, compute_decline_probability(c[1:])] for n, c in changes.items()}
    scales = {f"{quantity}_scale": metadata.scale for quantity in metadata.quantities}
    return pd.DataFrame({YEAR: metadata.years, **columns, **scales})


def _find_trend_cells(
    covariates: CellCovariates, state: StateDraws, *, warn: bool = True
) -> np.ndarray:
    cells, mapped = covariates.find_cells(state.years), covariates.find_cells(state.years[-1:])
    if warn and len(cells) < len(mapped):
        emit_notice(
            f"{len(mapped) - len(cells):,} of {len(mapped):,} cells lack a covariate in some year, "
            "so the trend leaves them out of every year."
        )
    return cells


def _plan_tiles(state: StateDraws, row_count: int) -> tuple[StateDraws, list[slice]]:
    """The state with the draws that the rows can afford, and tiles that hold all of its years."""
    year_count = len(state.years)
    state = state.thin(max(MAX_VALUES // max(row_count * year_count, 1), MIN_DRAW_COUNT))
    tile_size = np.clip(VALUES_PER_TILE // (year_count * state.draw_count), 16, 4096)
    return state, make_slices(row_count, int(tile_size))
