"""A table's rows as the covariates that a fit predicts from."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS

from isdm_gis.core.errors import InputError, format_names, require_type, suggest_names
from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.covariates.extract import CovariateExtractor, drop_coordinate_names
from isdm_gis.covariates.recipes import (
    COORDINATES,
    Recipe,
    get_record_requirements,
    sort_by_dependency,
)
from isdm_gis.covariates.years import YEAR, list_yearly_layers, select_year
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.fit.stacks import STACK_FILE, find_replaced_expressions, select_layers
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.points import Points
from isdm_gis.model.coarse import PRIVACY_BLOCK_KM
from isdm_gis.model.formula import SITE
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.state import GetRows
from isdm_gis.model.terms.random_effect import qualify_sites
from isdm_gis.model.variables import factorize_levels
from isdm_gis.surveys.io.columns import find_column
from isdm_gis.surveys.io.coordinates import find_points
from isdm_gis.surveys.seasons import find_seasons

MAX_RANGES_AWAY = 3
MIN_FAR_KM = 50.0
MAX_FORECAST_YEARS = 100


def prepare_rows(
    metadata: FitMetadata,
    table: pd.DataFrame,
    find_stack: Callable[[], xr.Dataset | None],
    crs: CRS | str | None,
) -> GetRows:
    """The table's covariates by year. With None, each row is in its own year, or else the last."""
    find_stack = cache(find_stack)
    own = extract_row_covariates(metadata, table, find_stack, crs)
    is_yearly = bool(metadata.covariate_years and find_stack())

    @cache
    def get_rows(year: int | None) -> pd.DataFrame:
        if year is None or not is_yearly:
            return own if year is None else own.assign(**{YEAR: year})
        rows = table.assign(**{find_column(table, YEAR) or YEAR: year})
        with suppress_notices():
            return extract_row_covariates(metadata, rows, find_stack, crs)

    return get_rows


def read_row_years(metadata: FitMetadata, values: pd.DataFrame) -> np.ndarray | None:
    """Each row's year if the model is dynamic, and so must step to it from its first."""
    if not metadata.transition_formulas:
        return None
    years = pd.to_numeric(values[YEAR], errors="coerce").to_numpy(float, na_value=np.nan)
    first, last = metadata.years[0], metadata.years[-1] + MAX_FORECAST_YEARS
    is_valid = (years >= first) & (years <= last) & (years == years.round())
    for row in np.flatnonzero(~is_valid & values[YEAR].notna().to_numpy())[:1]:
        raise InputError(
            f"the table's {YEAR} is '{values[YEAR].iloc[row]}' in row {row + 1}, but this dynamic "
            f"model predicts whole years from {first} to {last}. Correct or remove the row."
        )
    return years


def extract_row_covariates(
    metadata: FitMetadata,
    table: pd.DataFrame,
    find_stack: Callable[[], xr.Dataset | None],
    crs: CRS | str | None,
) -> pd.DataFrame:
    """A covariate comes from the table's column of its name, or else from the row's cell."""
    require_type(table, pd.DataFrame, "Read the file with pandas.")
    names = metadata.names
    covariates = drop_coordinate_names(names, metadata.spatial)
    recipes = {
        name: _select_recipe(name, metadata.recipes.get(name, {"column": name}), table)
        for name in [*metadata.recipes, *covariates]
    }
    find_stack = cache(find_stack)
    if any(recipe.expression for recipe in recipes.values()) and (stack := find_stack()):
        # A replaced expression layer is read from the cell, even if the table has its inputs.
        for name in find_replaced_expressions(stack, metadata):
            recipes[name] = _select_recipe(name, {}, table)
    _validate_missing_codes(
        metadata, table, {n: recipes[n] for n in sort_by_dependency(covariates, recipes)}
    )
    layers = [name for name in sort_by_dependency(covariates, recipes) if recipes[name].raster]
    stack = grid = points = None
    if layers:
        if (stack := find_stack()) is None:
            raise InputError(
                f"the table has no column {format_names(layers)}, and the {STACK_FILE} that the "
                "fit was made with is not beside it. Add the columns, or give the covariates."
            )
        from_cells = [n for n in sort_by_dependency(covariates, recipes) if not recipes[n].column]
        from_cells = [n for n in from_cells if not get_record_requirements([n], recipes).columns]
        stack, grid = select_layers(from_cells, stack, metadata), Grid.from_dataset(stack)
        if coarser := [n for n in layers if metadata.recipes[n].get("sample") == "point"]:
            emit_notice(f"Rows take {format_names(coarser)} from their cell, as the map does.")
    if layers or metadata.spatial:
        points = _find_points(metadata, table, crs)
    projected_crs = CRS(metadata.projected_crs) if metadata.spatial else None
    rows = _add_row_years(metadata, table.reset_index(drop=True), stack)
    values = CovariateExtractor(recipes, stack, grid, projected_crs).extract_at_records(
        names, rows, points
    )
    for name, quantiles in metadata.surveyed.quantiles.items():
        if recipes[name].column and not (metadata.years and name == YEAR):
            _validate_units(name, values[name].dropna(), quantiles)
    values = validate_rows(list(metadata.predictors.values()), values, rows)
    if metadata.years:
        values[YEAR] = rows[YEAR]
    if SITE in values and SITE not in names:
        if len(metadata.sources) == 1:
            values[SITE] = qualify_sites(next(iter(metadata.sources)), values[SITE])
        elif column := find_column(rows, "source"):
            values[SITE] = qualify_sites(rows[column].astype("str"), values[SITE])
        else:
            emit_notice("The table has no column 'source', so its sites count as new ones.")
    return values


def _add_row_years(
    metadata: FitMetadata, rows: pd.DataFrame, stack: xr.Dataset | None
) -> pd.DataFrame:
    """`rows` with the column `year`, if the model or `stack` has years; by default the map's."""
    names = list_yearly_layers(stack, map(str, () if stack is None else stack))
    if not (names or metadata.years):
        return rows
    if column := find_column(rows, YEAR):
        return rows.assign(**{YEAR: rows[column]})
    subject = format_names(names) if names else "occupancy"
    if (seasons := find_seasons(rows)) is not None:
        raise InputError(
            f"{subject} is yearly, and the table's column '{seasons.name}' seems to hold years or "
            f"dates. Give each row's year in a column '{YEAR}'."
        )
    if metadata.years:
        year = metadata.years[-1]
    elif stack is None or YEAR in metadata.names:  # extraction reports the missing column
        return rows
    else:
        year = int(select_year(stack, metadata.map_year)[YEAR])
    emit_notice(f"The table has no column '{YEAR}', so rows take {subject} of {year}.")
    return rows.assign(**{YEAR: year})


def extract_visit_covariates(
    metadata: FitMetadata, source: str, table: pd.DataFrame, crs: CRS | str | None
) -> pd.DataFrame:
    """The variables of a source's detection model, with x and y in the fit's kilometres."""
    predictor = metadata.all_predictors[source]
    is_spatial = metadata.spatial or any(term.is_spatial for term in predictor.terms)
    names = drop_coordinate_names(predictor.names, is_spatial)
    for column in {*names} - {*table}:
        raise InputError(f"the table has no column '{column}', which detection depends on.")
    values = table[names]
    if len(names) < len(predictor.names):
        kilometres = (
            _find_points(metadata, table, crs).to_metres(CRS(metadata.projected_crs)) / 1000
        )
        values = values.assign(**dict(zip(COORDINATES, kilometres.T, strict=True)))
    return validate_rows([predictor], values, table)


def validate_rows(
    predictors: Sequence[LinearPredictor], values: pd.DataFrame, table: pd.DataFrame
) -> pd.DataFrame:
    """`values`, with the groups that `table` has. A class that no survey had is refused."""
    for name, levels in (item for p in predictors for item in p.levels.items()):
        # Such a class leaves a gap in a map, but in a table it is likely a typing error.
        unseen = set(factorize_levels(values[name])[1]) - set(levels)
        if unseen and find_column(table, name) and not (name == YEAR and len(predictors) > 1):
            raise InputError(
                f"the table's column '{name}' holds {format_names(sorted(unseen))}, which no "
                f"survey had. {suggest_names(min(unseen), levels)} Or leave those cells blank."
            )
    group_names = (name for predictor in predictors for name in predictor.groups)
    groups = {name: column for name in group_names if (column := find_column(table, name))}
    values = values.assign(**{n: table[c].array for n, c in groups.items() if n not in values})
    is_missing = values[[name for p in predictors for name in p.names]].isna().any(axis=1)
    is_missing |= ~predictors[0].find_defined_rows(values)
    reason = "a blank, a location off the covariates, or a class that no survey had"
    if is_missing.all() and len(values):
        raise InputError(f"no row can be predicted: each has {reason}. Check the coordinates' CRS.")
    if is_missing.any():
        emit_notice(
            f"{is_missing.sum():,} of {len(values):,} rows get no prediction: they have {reason}."
        )
    return values


def _validate_units(name: str, values: pd.Series, quantiles: np.ndarray) -> None:
    """Refuse a column that lies several surveyed ranges away, or within a sliver of the range."""
    if not pd.api.types.is_numeric_dtype(values) or not len(values):
        return
    low, high = quantiles[0], quantiles[-1]
    is_far = np.maximum(low - values, values - high) > MAX_RANGES_AWAY * (high - low)
    # Proportions for percentages: many different values, all below nearly every survey's.
    is_small = values.nunique() >= 20 and values.abs().max() < np.median(quantiles) / 20
    if is_far.mean() > 0.5 or is_small:
        raise InputError(
            f"the table's column '{name}' runs from {values.min():g} to {values.max():g}, and the "
            f"surveys' values from {low:g} to {high:g}. Give it in the same units."
        )


def compute_survey_distances(metadata: FitMetadata, values: pd.DataFrame) -> np.ndarray:
    """For a fit with s(x, y): kilometres from each row to the nearest block with a survey."""
    distances = metadata.surveyed.make_distance_function()(values[list(COORDINATES)].to_numpy())
    span = np.ptp(metadata.surveyed.blocks, axis=0).max() + PRIVACY_BLOCK_KM
    if (is_far := distances > max(span, MIN_FAR_KM)).any():
        emit_notice(
            f"{is_far.sum():,} of {len(values):,} rows lie {distances[is_far].min():,.0f} km or "
            "more from every survey, where s(x, y) says nothing. Check the coordinates' units and "
            "CRS."
        )
    return distances


def _validate_missing_codes(
    metadata: FitMetadata, table: pd.DataFrame, recipes: dict[str, Recipe]
) -> None:
    """Refuse a code such as -999 that is far from both its column and the surveyed values."""
    for name, recipe in recipes.items():
        if recipe.column not in table or not pd.api.types.is_numeric_dtype(table[recipe.column]):
            continue
        values = table[recipe.column].to_numpy(float, na_value=np.nan)
        surveyed = np.asarray(metadata.surveyed.quantiles.get(name, []), float)
        code = NodataRule().filler_among(np.r_[values[np.isfinite(values)], surveyed])
        if code is not None and code not in surveyed:
            raise InputError(
                f"row {table.index[np.argmax(values == code)]} of the table: {recipe.column} is "
                f"{code:.10g}, which looks like a code for no data. Leave such cells blank."
            )


def _select_recipe(name: str, stored: dict[str, Any], table: pd.DataFrame) -> Recipe:
    if column := find_column(table, stored.get("column", name)):
        return Recipe(column=column)
    if "expression" in stored:
        return Recipe(expression=stored["expression"])
    if stored.keys() == {"column"}:
        return Recipe(**stored)
    return Recipe.model_construct(raster=(STACK_FILE,))


def _find_points(metadata: FitMetadata, table: pd.DataFrame, crs: CRS | str | None) -> Points:
    layouts = {
        layout
        for source in metadata.sources.values()
        if (layout := source.layout)
        and find_column(table, layout.x)
        and find_column(table, layout.y)
    }
    if not layouts or getattr(table, "active_geometry_name", None):
        return find_points(table, crs=crs)
    if len({(columns.x, columns.y, crs or columns.crs) for columns in layouts}) > 1:
        raise InputError("the fit's sources keep their coordinates in several CRSs. Give the crs.")
    layout = layouts.pop()
    return find_points(table, layout.x, layout.y, crs or layout.crs)
