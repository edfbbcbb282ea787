"""A fit's predictions over a covariate stack and along response curves."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.core.parallel import make_slices
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.covariates.recipes import (
    COORDINATES,
)
from isdm_gis.covariates.years import YEAR, get_stack_years, list_yearly_layers, select_year
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.fit.stacks import select_layers
from isdm_gis.fit.summaries import (
    VALUES_PER_TILE,
    compute_by_tile,
    list_layer_names,
    summarize_rows,
    summarize_tile,
)
from isdm_gis.geo.grid import Grid
from isdm_gis.model.state import AnyPrediction, GetRows, StateDraws, compute_draws

UNKNOWN_MESS = -100
POINTS_PER_AXIS = {1: 101, 2: 41}
MAX_RESPONSE_POINTS = 1_000_000


@dataclass(frozen=True)
class CellCovariates:
    """The variables of a fit's state at the cells of a stack."""

    metadata: FitMetadata
    extractor: CovariateExtractor

    @classmethod
    def from_stack(cls, metadata: FitMetadata, stack: xr.Dataset) -> Self:
        grid, names = Grid.from_dataset(stack), metadata.layer_names
        if not names and stack.data_vars:
            # With no covariate to leave gaps, the stack's layers show where the region is.
            is_valid = select_year(stack, metadata.map_year).notnull()
            grid = replace(grid, mask=is_valid.to_dataarray().any("variable").values)
        projected_crs = CRS(metadata.projected_crs) if metadata.spatial else None
        layers = select_layers(names, stack, metadata)
        return cls(metadata, CovariateExtractor({}, layers, grid, projected_crs))

    def find_cells(self, years: Iterable[int | None] | None = None) -> np.ndarray:
        """The cells with every covariate in all `years`, by default those that the map needs."""
        metadata = self.metadata
        if years is None:
            years = metadata.years[:-1] if metadata.transition_formulas else [metadata.map_year]
        cells = (self.extractor.find_complete_cells(metadata.layer_names, year) for year in years)
        return reduce(partial(np.intersect1d, assume_unique=True), cells)

    def select(self, cells: np.ndarray) -> GetRows:
        """Only the yearly layers are read again for each year."""
        metadata, extract = self.metadata, self.extractor.extract_at_cells
        table = extract(metadata.names, cells, metadata.map_year)
        yearly = list_yearly_layers(self.extractor.stack, metadata.names)

        def get_rows(year: int | None) -> pd.DataFrame:
            if year is None or not metadata.years:
                return table
            return table.assign(**extract(yearly, cells, year), **{YEAR: year})

        return get_rows


def predict_maps(
    metadata: FitMetadata,
    state: StateDraws,
    stack: xr.Dataset,
    baseline: xr.Dataset | None,
) -> xr.Dataset:
    from isdm_gis.fit.rasters import EXTRAPOLATION_BANDS

    covariates = CellCovariates.from_stack(metadata, stack)
    grid, year = Grid.from_dataset(stack), metadata.map_year
    if not len(cells := covariates.find_cells()):
        raise InputError("no cell has a value of every covariate, so there is nothing to map.")

    if baseline is not None and not (baseline.x.equals(stack.x) and baseline.y.equals(stack.y)):
        raise InputError("a change map needs both stacks on one grid. Align them first.")
    before = None if baseline is None else CellCovariates.from_stack(metadata, baseline)
    surveyed, quantities = metadata.surveyed, metadata.quantities
    projected_crs, distances = (
        metadata.projected_crs and CRS(metadata.projected_crs),
        surveyed.make_distance_function(),
    )

    def compute_layers(tile: slice) -> np.ndarray:
        get_rows = covariates.select(tile_cells := cells[tile])
        table = get_rows(year)
        baseline_prediction = state.predict(before.select(tile_cells), year) if before else None
        distance = np.full(len(tile_cells), np.nan)
        if metadata.spatial:
            distance = distances(table[list(COORDINATES)].to_numpy())
        elif projected_crs:
            distance = distances(grid.get_cell_centres(tile_cells).to_metres(projected_crs) / 1000)
        summaries = summarize_tile(state.predict(get_rows, year), baseline_prediction, quantities)
        return np.vstack([summaries, surveyed.similarity(table), distance], dtype=np.float32)

    names = [*list_layer_names(quantities, has_baseline=bool(before)), *EXTRAPOLATION_BANDS]
    layers = dict(zip(names, compute_by_tile(compute_layers, len(names), len(cells)), strict=True))
    mess = layers["mess"]
    if (unknown := np.isnan(layers["occupancy"])).any():
        mess[unknown] = np.minimum(mess[unknown], UNKNOWN_MESS)
        emit_notice(
            f"{unknown.sum():,} cells are left blank: they hold a class that no survey had, or a "
            "term of the formula is undefined there."
        )

    def on_grid(values: np.ndarray) -> np.ndarray:
        full = np.full(grid.shape, np.nan, np.float32)
        full.ravel()[cells] = values
        return full

    maps = grid.to_dataset({name: on_grid(values) for name, values in layers.items()})
    return maps.assign_attrs(
        build_attributes(metadata) | _describe_map_year(metadata, covariates.extractor)
    )


def _describe_map_year(metadata: FitMetadata, extractor: CovariateExtractor) -> dict[str, str]:
    """`year` and `covariate_year`, with a notice if the stack does not end in `map_year`."""
    stack, attributes = extractor.stack, {YEAR: str(metadata.map_year)} if metadata.years else {}
    if stack is None or not list_yearly_layers(stack, metadata.names):
        return attributes
    year = int(select_year(stack, metadata.map_year)[YEAR])
    if len(get_stack_years(stack)) > 1 and extractor.last_year != metadata.map_year:
        reason = "nearest to the last surveyed year" if metadata.map_year else "last"
        emit_notice(
            f"{metadata.species}: the maps take the layers of {year}, the stack's {reason}. To map "
            "another year, give a stack of that year alone."
        )
    return attributes | {"covariate_year": str(year)}


def iterate_cell_draws(
    metadata: FitMetadata, state: StateDraws, stack: xr.Dataset, quantity: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    covariates = CellCovariates.from_stack(metadata, stack)
    cells = covariates.find_cells()
    for tile in make_slices(len(cells), max(VALUES_PER_TILE // state.draw_count, 16)):
        values = state.predict(covariates.select(cells[tile]), metadata.map_year)
        is_known = ~np.isnan((draws := compute_draws(values, quantity))[:, 0])
        yield (cells[tile], draws) if is_known.all() else (cells[tile][is_known], draws[is_known])


def build_attributes(metadata: FitMetadata) -> dict[str, str]:
    reason = metadata.relative_reason
    scale = f"relative: {reason}" if reason else "absolute"
    return {
        "species": metadata.species,
        "formula": metadata.formula,
        **{f"{part}_formula": text for part, text in metadata.transition_formulas.items()},
        "seed": str(metadata.seed),
        "interval": "95%",
        "submodels": ", ".join(metadata.submodels) or "none",
        "in_conflict": ", ".join(
            n for n, entry in metadata.submodels.items() if entry.get("conflict")
        )
        or "none",
        **{f"{quantity}_scale": scale for quantity in metadata.quantities},
        **({"abundance_unit": metadata.abundance_unit} if metadata.has_abundance else {}),
    }


def response(
    metadata: FitMetadata,
    state: StateDraws,
    axes: Mapping[str, Any],
    at: Mapping[str, Any],
) -> xr.Dataset:
    """An axis whose values are None runs over the surveyed range, or over the classes."""
    levels, typical = metadata.levels, metadata.typical
    for name in {*axes, *at} - {*metadata.covariates}:
        is_known = suggest_names(name, metadata.covariates)
        raise InputError(f"'{name}' is not a covariate of the fit. {is_known}")

    def surveyed(name: str) -> Any:
        if name in levels:
            return list(levels[name])
        if name == YEAR and metadata.years:
            return list(metadata.years)
        quantiles = metadata.surveyed.quantiles[name]
        return np.linspace(quantiles[0], quantiles[-1], POINTS_PER_AXIS.get(len(axes), 11))

    values = {n: surveyed(n) if given is None else np.ravel(given) for n, given in axes.items()}
    if not values or np.prod([len(axis) for axis in values.values()]) > MAX_RESPONSE_POINTS:
        raise InputError(
            f"name at least one covariate, and at most {MAX_RESPONSE_POINTS:,} points."
        )
    points = pd.MultiIndex.from_product(values.values(), names=list(values)).to_frame(index=False)
    held = {name: value for name, value in {**typical, **at}.items() if name not in values}
    table = points.assign(**held)

    def predict_tile(tile: slice) -> AnyPrediction:
        def get_rows(year: int | None) -> pd.DataFrame:
            return table.iloc[tile].assign(**{} if year is None else {YEAR: year})

        return state.predict(get_rows, None, covariates_only=True)

    rows = summarize_rows(predict_tile, len(table), metadata.quantities)
    shape = [len(axis) for axis in values.values()]
    named_rows = zip(list_layer_names(metadata.quantities), rows, strict=True)
    layers = {name: (list(values), row.reshape(shape)) for name, row in named_rows}
    return xr.Dataset(layers, values)
