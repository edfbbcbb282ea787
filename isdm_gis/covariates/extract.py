"""Covariate values at records and at cells, the same for fitting and for prediction.

Raster modules are imported on use, so that a project with no grid does not load them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis.core.errors import InputError, add_error_context, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.covariates.recipes import COORDINATES, Recipe, get_record_requirements
from isdm_gis.covariates.years import (
    YEAR,
    find_nearest_indices,
    get_stack_years,
    list_yearly_layers,
    match_years,
    parse_record_years,
)
from isdm_gis.geo.points import Points
from isdm_gis.storage.cache import get_or_compute

if TYPE_CHECKING:
    import xarray as xr

    from isdm_gis.geo.grid import Grid


class GridSource:
    """A layer of the stack as a RasterSource."""

    striped = wraps = False

    def __init__(self, layer: np.ndarray, grid: Grid) -> None:
        self.layer, self.grid = layer, grid
        self.crs, self.transform, self.shape = grid.crs, grid.transform, grid.shape

    def read(self, rows: slice, columns: slice) -> np.ma.MaskedArray:
        values = self.layer[rows, columns]
        return np.ma.MaskedArray(values, np.isnan(values) | ~self.grid.mask[rows, columns])


def sample_layer(
    recipe: Recipe, layer: np.ndarray, grid: Grid, points: Points, support: float | None
) -> np.ndarray:
    """The values that records at `points` take of a recipe whose `layer` is on the grid."""
    from isdm_gis.covariates.raster import Resampler
    from isdm_gis.covariates.stack import measure_at_points
    from isdm_gis.geo.grid import OUTSIDE
    from isdm_gis.geo.zonal.footprints import Boxes

    if not len(points):
        return np.empty(0)
    if recipe.sample == "point" and not exceeds_cell_size(support, grid):
        key = recipe, grid, points
        return get_or_compute("sample", key, lambda: measure_at_points(*key), contains_records=True)
    if support:
        squares = Boxes.from_side_length(points.to_crs(grid.crs), support)
        resampler = Resampler([GridSource(layer, grid)])
        return resampler.majority(squares) if recipe.categorical else resampler.area_mean(squares)
    cells = grid.find_cells(points)
    return np.where(cells == OUTSIDE, np.nan, layer.ravel()[cells].astype(float))


def sample_yearly_layer(
    recipe: Recipe,
    layer: xr.DataArray,
    grid: Grid,
    points: Points,
    years: np.ndarray,
    support: float | None,
) -> np.ndarray:
    """`sample_layer` once for each distinct layer that `years` select. A NaN year gives NaN."""
    from isdm_gis.covariates.yearly_recipes import list_layer_years, merge_similar_notices

    layers, dated_rows = layer.to_numpy(), np.flatnonzero(~np.isnan(years))
    years, axis = years[dated_rows].astype(int), layer[YEAR].to_numpy().astype(int)
    indices = match_years([str(layer.name)], axis, years)
    # Years that share a file are measured together.
    groups = indices
    if reads_files := recipe.sample == "point" and not exceeds_cell_size(support, grid):
        available = list_layer_years(recipe)
        groups = available[find_nearest_indices(available, years)]
    values = np.full(len(points), np.nan)
    with merge_similar_notices():
        for group, first in zip(*np.unique(groups, return_index=True), strict=True):
            rows = dated_rows[groups == group]
            resolved = recipe.resolve_year(int(group)) if reads_files else recipe
            values[rows] = sample_layer(
                resolved, layers[indices[first]], grid, points[rows], support
            )
    return values


def exceeds_cell_size(support: float | None, grid: Grid) -> bool:
    """Whether `support`, in metres, is larger than a cell of `grid`."""
    from isdm_gis.geo.zonal.tiles import get_pixel_size_metres

    return (support or 0) > get_pixel_size_metres(grid)


def extract_covariates(
    names: Sequence[str],
    recipes: Mapping[str, Recipe],
    stack: xr.Dataset | None,
    grid: Grid | None,
    points: Points | None,
    table: pd.DataFrame,
    support: float | None = None,
) -> pd.DataFrame:
    """One row for each record of `table` and one column a name, with NaN where there is no value.

    A record takes the value of its cell, unless the recipe names a `column` of `table` or has
    `sample = "point"`. A name with no recipe is a column. `support` is the side, in metres, of
    the square of ground that each record covers; layers are then averaged over that square.
    A yearly layer is read at the year in the column `year` of `table`.
    `stack`, `grid` and `points` may be None when every name comes from columns.
    """

    def evaluate_expression(recipe: Recipe) -> np.ndarray:
        inputs = {other: get_values(other) for other in recipe.inputs}
        return Expression.parse(str(recipe.expression)).evaluate(inputs)

    @cache
    def get_values(name: str) -> np.ndarray | pd.Series:
        recipe = recipes.get(name) or Recipe(column=name)
        if recipe.column:
            if recipe.column not in table:
                hint = suggest_names(recipe.column, map(str, table))
                raise InputError(f"covariate '{name}' needs the column '{recipe.column}'. {hint}")
            return table[recipe.column]
        requirements = get_record_requirements([name], recipes)
        if requirements.columns:
            return evaluate_expression(recipe)
        if stack is None or grid is None or points is None:
            raise InputError(
                f"covariate '{name}' is a layer, so it needs a [grid] and records with "
                "coordinates. Add them, or name the records' own values with column."
            )

        if (
            recipe.expression
            and requirements.varies_within_cell
            and not exceeds_cell_size(support, grid)
        ):
            return evaluate_expression(recipe)
        with add_error_context(f"covariate '{name}'"):
            if list_yearly_layers(stack, [name]):
                years = parse_record_years(table)
                return sample_yearly_layer(recipe, stack[name], grid, points, years, support)
            return sample_layer(recipe, stack[name].to_numpy(), grid, points, support)

    return pd.DataFrame({name: get_values(name) for name in names}, index=table.index)


@dataclass(frozen=True)
class CovariateExtractor:
    """With a `projected_crs`, x and y are kilometres in it. Otherwise they are ordinary names.

    Records take the layers of their own year. Cells take those of the argument `year`, by default
    the stack's last, and the name `year` yields that year. A missing year takes the nearest.
    """

    recipes: Mapping[str, Recipe]
    stack: xr.Dataset | None
    grid: Grid | None
    projected_crs: CRS | None

    def extract_at_records(
        self,
        names: Sequence[str],
        table: pd.DataFrame,
        points: Points | None,
        support: float | None = None,
    ) -> pd.DataFrame:
        covariates = drop_coordinate_names(names, self.projected_crs is not None)
        values = extract_covariates(
            covariates, self.recipes, self.stack, self.grid, points, table, support
        )
        if len(covariates) == len(names):
            return values
        assert points is not None
        kilometres = self.to_kilometres(points)
        requirements = get_record_requirements(covariates, self.recipes)
        if self.grid and not support and not requirements.varies_within_cell:
            # Records of one cell then share a row of the design, and agree with the map.
            cells = self.grid.find_cells(points)
            kilometres[cells >= 0] = self.to_kilometres(
                self.grid.get_cell_centres(cells[cells >= 0])
            )
        return values.assign(**dict(zip(COORDINATES, kilometres.T, strict=True)))

    def find_complete_cells(self, names: Sequence[str], year: int | None = None) -> np.ndarray:
        """The cells in the grid's mask that have a value of every name."""
        assert self.grid is not None
        complete = self.grid.mask.ravel().copy()
        for name in drop_coordinate_names(names, self.projected_crs is not None):
            complete &= np.isfinite(self._get_layer(name, year))
        return np.flatnonzero(complete)

    def extract_at_cells(
        self, names: Sequence[str], cells: np.ndarray, year: int | None = None
    ) -> pd.DataFrame:
        assert self.grid is not None
        covariates = drop_coordinate_names(names, self.projected_crs is not None)
        values = {name: self._get_layer(name, year)[cells] for name in covariates}
        if len(covariates) < len(names):
            kilometres = self.to_kilometres(self.grid.get_cell_centres(cells))
            values |= dict(zip(COORDINATES, kilometres.T, strict=True))
        return pd.DataFrame(values, index=range(len(cells)))

    def to_kilometres(self, points: Points) -> np.ndarray:
        assert self.projected_crs is not None
        return points.to_metres(self.projected_crs) / 1000

    @property
    def last_year(self) -> int | None:
        """None if the stack has no years."""
        return max(get_stack_years(self.stack).tolist(), default=None)

    def _get_layer(self, name: str, year: int | None) -> np.ndarray:
        assert self.stack is not None
        assert self.grid is not None
        if name == YEAR and YEAR not in self.stack.data_vars:
            if (year := self.last_year if year is None else year) is None:
                raise InputError(
                    f"cells need a '{YEAR}', but none was given and the stack has none."
                )
            return np.broadcast_to(np.float64(year), self.grid.mask.size)
        layer = self.stack[name].to_numpy()
        if layer.ndim == 3:
            years = get_stack_years(self.stack)
            layer = layer[find_nearest_indices(years, years.max() if year is None else year)]
        return layer.ravel()


def drop_coordinate_names(names: Sequence[str], spatial: bool) -> list[str]:
    return [name for name in names if not (spatial and name in COORDINATES)]
