"""Covariates from Python: on a grid, and at points."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import pandas as pd
import xarray as xr

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.covariates.extract import extract_covariates
from isdm_gis.covariates.recipes import Recipe
from isdm_gis.covariates.stack import build_scenario, build_stack
from isdm_gis.covariates.years import parse_record_years
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Points
from isdm_gis.geo.raster.memory import write_temporary_inputs

# The keys of a recipe, or just its raster.
Covariates = Mapping[str, Mapping[str, Any] | str | Path | xr.DataArray]


def align(
    covariates: Covariates,
    grid: Grid,
    scenario: Covariates | None = None,
    *,
    years: Iterable[int] | int | None = None,
) -> xr.Dataset:
    """Resample covariates onto a grid.

    Parameters
    ----------
    covariates : mapping
        By layer name, a recipe with the keys of the project file, or only its raster. An xarray
        object may replace a raster path, and a GeoDataFrame a vector path.
    grid : Grid
        The target grid, from `make_grid`.
    scenario : mapping, optional
        Recipes that replace layers by name. Dependent expressions are recomputed.
    years : int or iterable of int, optional
        The years of the layers whose recipe has ``{year}``; by default all that the files hold.

    Returns
    -------
    xarray.Dataset
        One float32 layer per recipe, with NaN for nodata and outside `grid.mask`. Its dimensions
        are (y, x), or (year, y, x) if it is yearly.

    Examples
    --------
    >>> align({"slope": {"raster": "dem.tif", "derive": "slope"}}, grid)  # doctest: +SKIP
    """
    _validate_grid(grid)
    with _parse_recipes(covariates) as recipes, _parse_recipes(scenario or {}) as replacements:
        present = build_stack(
            recipes, grid, years if years is None or isinstance(years, Iterable) else [years]
        )
        return build_scenario(recipes, replacements, present, grid) if scenario else present


def sample_covariates(
    covariates: Covariates, grid: Grid, points: gpd.GeoDataFrame, support: float | None = None
) -> pd.DataFrame:
    """Extract the covariate values that a model would use at points.

    Parameters
    ----------
    covariates : mapping
        Recipes by name, as for `align`.
    grid : Grid
        A point takes the value of its cell, unless the recipe has `sample="point"` or `column`.
    points : geopandas.GeoDataFrame
        Point geometries with a CRS, and any columns that the recipes name. Yearly recipes need
        the column `year`.
    support : float, optional
        The side, in metres, of a square around each point over which layers are averaged.

    Returns
    -------
    pandas.DataFrame
        One column per covariate, indexed as `points`, with NaN for nodata.
    """
    _validate_grid(grid)
    if support is not None and not (isinstance(support, Real) and support > 0):
        raise InputError(f"support = {support!r}: give a positive number of metres.")
    if points.crs is None or (points.geom_type.dropna() != "Point").any():
        raise InputError("points must have a CRS and hold only points. Use set_crs or centroid.")
    locations = Points(points.geometry.x.to_numpy(), points.geometry.y.to_numpy(), points.crs)
    with _parse_recipes(covariates) as recipes:
        years = None
        for name in [name for name, recipe in recipes.items() if recipe.is_yearly][:1]:
            with add_error_context(f"covariate '{name}'"):
                years = parse_record_years(points)
            years = np.unique(years[~np.isnan(years)])
        stack = build_stack(recipes, grid, years)
        return extract_covariates(list(recipes), recipes, stack, grid, locations, points, support)


def _validate_grid(grid: object) -> None:
    if not isinstance(grid, Grid):
        raise InputError("grid must be a Grid. Make one with make_grid, as make_grid(like=raster).")


@contextmanager
def _parse_recipes(covariates: Covariates) -> Iterator[dict[str, Recipe]]:
    with ExitStack() as files:
        recipes = {}
        for name, value in covariates.items():
            with add_error_context(f"covariate '{name}'"):
                is_keys = isinstance(value, Mapping) and not isinstance(value, xr.Dataset)
                keys: Any = value if is_keys else {"raster": value}
                recipes[name] = Recipe.parse(files.enter_context(write_temporary_inputs(keys)))
        yield recipes
