"""One source's records of one species, joined to their covariates and gathered into sites."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.covariates.extract import CovariateExtractor, drop_coordinate_names
from isdm_gis.covariates.recipes import (
    get_record_requirements,
    list_mappable_covariates,
    list_yearly_covariates,
    sort_by_dependency,
)
from isdm_gis.covariates.years import (
    YEAR,
    find_nearest_indices,
    get_stack_years,
    list_yearly_layers,
    parse_record_years,
)
from isdm_gis.geo.geodesy import compute_cell_areas
from isdm_gis.geo.points import Points
from isdm_gis.model.abundance import MAX_COUNT
from isdm_gis.model.data import SourceData
from isdm_gis.model.formula import SITE
from isdm_gis.model.settings import ModelSettings, ObservationSettings
from isdm_gis.model.terms.random_effect import qualify_sites
from isdm_gis.model.variables import aggregate_groups, evaluate_expression, format_level
from isdm_gis.modeling.default_detection import DefaultDetection
from isdm_gis.modeling.inputs import SourceSubset
from isdm_gis.modeling.settings import Specification
from isdm_gis.modeling.yearly import find_presence_year
from isdm_gis.modeling.years import find_median_year
from isdm_gis.surveys.seasons import validate_seasons
from isdm_gis.surveys.table import SurveyTable

MAX_SITE_METRES = 2000.0  # metres, unless the source states a support
MIN_COMPARED_RECORDS = 20
ROUNDING_TOLERANCE = 0.01  # standard deviations of the column


@dataclass(frozen=True)
class Sites:
    """A source as the model takes it, with its sites' places and the records that it kept."""

    source: SourceData
    places: Points | None
    records: SurveyTable
    location: np.ndarray | None = None  # by record, its site's code in every year


def gather_sites(
    subset: SourceSubset, records: SurveyTable, model: ModelSettings, extractor: CovariateExtractor
) -> Sites:
    settings, formula = subset.settings, model.formula
    names = list(dict.fromkeys([*formula.columns, *[YEAR] * model.is_dynamic]))
    records = _drop_undated_records(records, [*names, *settings.columns], extractor)
    values = extractor.extract_at_records(
        names, records.covariates, records.points, settings.support
    )
    if own := [column for column in settings.columns if column not in values]:
        more = extractor.extract_at_records(
            own, records.covariates, records.points, settings.support
        )
        if isinstance(settings, DefaultDetection):
            more = settings.impute_blanks(subset.name, more)
        values = values.assign(**{column: more[column].array for column in own})
    records, values = records.drop_missing(values, _build_nodata_hints(list(values), extractor))
    _validate_units(records, values, extractor)
    validate_counts(records, model)
    if (
        settings.effort
        and not (has_no_effort := _find_zero_effort(records, values, settings)).all()
    ):
        records, values = (
            records.drop(has_no_effort, "visits", "no effort, so no survey"),
            values[~has_no_effort],
        )

    cells = None
    if settings.site_by_cell and extractor.grid and subset.survey.points and records.points:
        validate_seasons(subset.survey, extractor.grid.find_cells(subset.survey.points))
        cells = extractor.grid.find_cells(records.points)
        if SITE in values and SITE not in formula.names:
            values = values.assign(**{SITE: cells.astype(str)})
    site = records.compute_site_year_codes(cells)
    sites, points = values[names].reset_index(drop=True), records.points
    if SITE in formula.groups and SITE not in formula.names:
        sites[SITE] = qualify_sites(subset.source, sites[SITE])
    if site.max() + 1 < len(site):
        layers = [name for name, recipe in extractor.recipes.items() if not recipe.column]
        _validate_site_groups(records, site, values[[g for g in formula.groups if g not in layers]])
        if not settings.site_by_cell:
            _validate_site_extent(records, site, settings.support)
            if not settings.support:
                covariates = drop_coordinate_names(
                    formula.names, extractor.projected_crs is not None
                )
                _validate_site_covariates(
                    records, site, get_record_requirements(covariates, extractor.recipes).columns
                )
        classes = [n for n, recipe in extractor.recipes.items() if recipe.categorical]
        classes += formula.categories + formula.groups
        sites = aggregate_groups(sites, site, classes)
        points = points and points[np.unique(site, return_index=True)[1]]
    if settings.site_by_cell and extractor.grid and points:
        points = extractor.grid.get_cell_centres(extractor.grid.find_cells(points))
    visits = values[settings.columns]
    if isinstance(settings, DefaultDetection):
        settings = settings.drop_inestimable_terms(visits)
    source = SourceData(
        subset.name,
        settings,
        sites,
        site,
        visits,
        records.detections,
        records.trials,
        counts=records.counts,
        observers=records.observers,
    )
    return Sites(source, points, records, records.site if cells is None else cells)


def count_in_cells(
    subset: SourceSubset,
    records: SurveyTable,
    project: Specification,
    extractor: CovariateExtractor,
    held_cells: Callable[[Points], np.ndarray] | None,
) -> Sites:
    """Presence-only records as a count in every cell of the map, zeros included."""
    grid, bias = extractor.grid, subset.settings.columns
    if reason := project.unmapped_reason:
        raise InputError(f"presence-only records are counted in the cells of a map, but {reason}.")
    project.check_presence_covariates(subset.source, subset.survey.raw.find)
    assert grid is not None
    for name in {*drop_coordinate_names(bias, project.spatial)} - {
        *list_mappable_covariates(project.covariates)
    }:
        raise InputError(f"the bias formula needs '{name}' in every cell. Add it to [covariates].")
    names = list(dict.fromkeys([*project.model.formula.columns, *bias]))
    records = _drop_undated_records(records, names, extractor)
    assert records.points is not None
    assert extractor.stack is not None
    year = find_presence_year(records, extractor.stack, names)
    year = find_median_year(records) if project.has_years else year
    at_records = extractor.extract_at_cells(names, grid.find_cells(records.points), year)
    records, _ = records.drop_missing(at_records, _build_nodata_hints(names, extractor))
    assert records.points is not None
    cells = extractor.find_complete_cells(names, year)
    cells = cells[~held_cells(grid.get_cell_centres(cells))] if held_cells else cells
    counts = np.bincount(grid.find_cells(records.points), minlength=grid.mask.size)[cells]
    values, each = extractor.extract_at_cells(names, cells, year), np.arange(len(cells))
    sites, areas = values[project.model.formula.columns], compute_cell_areas(grid, cells)
    source = SourceData(
        subset.name, subset.settings, sites, each, values[bias], counts, np.ones_like(each), areas
    )
    return Sites(source, grid.get_cell_centres(cells), records)


def validate_counts(records: SurveyTable, model: ModelSettings) -> None:
    if model.abundance is None or records.counts is None:
        return
    for row in np.flatnonzero(records.counts > MAX_COUNT)[:1]:
        raise InputError(
            f"{records.locate(row)}: the count is {records.counts[row]:,.0f}, and the limit of "
            f"model.abundance is {MAX_COUNT:,}. Correct it, or fit model.occupancy: an N-mixture "
            "model does not describe flocks or colonies."
        )


def _drop_undated_records(
    records: SurveyTable, names: list[str], extractor: CovariateExtractor
) -> SurveyTable:
    if not list_yearly_covariates(names, extractor.recipes):
        return records
    return records.drop_missing(records.covariates[[YEAR]], {})[0]


def _build_nodata_hints(names: list[str], extractor: CovariateExtractor) -> dict[str, str]:
    recipes, hints = extractor.recipes, {}
    for name in names:
        inputs = [other for other in sort_by_dependency([name], recipes) if other in recipes]
        if layers := [o for o in inputs if recipes[o].raster and not recipes[o].column]:
            hints[name] = (
                f"The layer '{layers[0]}' has holes there, or does not reach them. If its holes "
                "stand for a value, such as no trees, give that as 'fill' in its recipe."
            )
    return hints


def _validate_units(
    records: SurveyTable, values: pd.DataFrame, extractor: CovariateExtractor
) -> None:
    """A fit on records' own shares would otherwise be mapped over a layer of percentages."""
    grid, stack, recipes = extractor.grid, extractor.stack, extractor.recipes
    if grid is None or stack is None or records.points is None:
        return
    for name in values.select_dtypes("number"):
        recipe = recipes.get(name)
        if not (recipe and recipe.column and name in stack) or recipe.categorical:
            continue
        cells = grid.find_cells(records.points)
        by_cell = stack[name].to_numpy().reshape(-1, grid.mask.size)
        year_index: np.ndarray | int = 0
        if list_yearly_layers(stack, [name]):
            years = parse_record_years(records.covariates)
            year_index = find_nearest_indices(get_stack_years(stack), years)
        layer = np.where(cells < 0, np.nan, by_cell[year_index, cells])
        pairs = np.array([values[name].to_numpy(float), layer])[:, np.isfinite(layer)]
        if pairs.shape[1] < MIN_COMPARED_RECORDS:
            continue
        own, mapped = pairs.mean(axis=1)
        # A point may differ much from its cell, but not by this much on average.
        if abs(own - mapped) > max(3 * pairs.std(axis=1).min(), max(abs(own), abs(mapped)) / 2):
            raise InputError(
                f"the column '{recipe.column}' averages {own:.3g}, but the layer '{name}' averages "
                f"{mapped:.3g} at the same places, so the map would be wrong. Put them in the same "
                "units, or remove 'column' from the recipe."
            )


def _find_zero_effort(
    records: SurveyTable, values: pd.DataFrame, settings: ObservationSettings
) -> np.ndarray:
    """Mark the records whose every effort is 0. One with a detection is refused."""
    efforts = np.column_stack(
        [evaluate_expression(f"`{name}`", values) for name in settings.effort]
    )
    for row, column in np.argwhere(efforts < 0)[:1]:
        raise InputError(
            f"{records.locate(row)}: the effort '{settings.effort[column]}' is "
            f"{efforts[row, column]:g}, and effort cannot be negative. Give it as measured, not "
            "centred or logged."
        )
    has_no_effort = efforts.sum(axis=1) == 0
    for row in np.flatnonzero(has_no_effort & (records.detections > 0))[:1]:
        raise InputError(
            f"{records.locate(row)}: the species was detected, but every effort "
            f"({', '.join(settings.effort)}) is 0. Correct the effort, or filter such records out "
            "with 'keep'."
        )
    return has_no_effort


def _validate_site_covariates(
    records: SurveyTable, site: np.ndarray, columns: Iterable[str]
) -> None:
    """Refuse an occupancy covariate column that has two values within a site and year."""
    first_row = np.unique(site, return_index=True)[1][site]
    for name in columns:
        values = records.covariates[name].to_numpy()
        differs = values != values[first_row]
        if values.dtype.kind == "f":  # tolerate rounding
            tolerance = ROUNDING_TOLERANCE * np.nanstd(values)
            differs = np.abs(values - values[first_row]) > tolerance
        for row in np.flatnonzero(differs)[:1]:
            raise InputError(
                f"{records.locate(row)}: {name} is {values[row]}, but it is "
                f"{values[first_row[row]]} at {records.locate(first_row[row])}, in the same site"
                f"{_describe_site(records, row)} and year. An occupancy covariate needs one "
                "value there. Correct it, move it to 'detection', name the column of seasons with "
                "'year', or give the site's size as 'support' to average it."
            )


def _validate_site_groups(records: SurveyTable, site: np.ndarray, groups: pd.DataFrame) -> None:
    first_row = np.unique(site, return_index=True)[1][site]
    for name, labels in groups.items():
        codes = pd.factorize(labels)[0]
        for row in np.flatnonzero(codes != codes[first_row])[:1]:
            label, first_label = map(format_level, labels.iloc[[row, first_row[row]]])
            raise InputError(
                f"{records.locate(row)}: {name} is '{label}', but it is '{first_label}' at "
                f"{records.locate(first_row[row])}, in the same site{_describe_site(records, row)} "
                "and year. A random effect in occupancy needs one level there. Correct it, or "
                f"keep (1 | {name}) for 'detection' alone."
            )


def _describe_site(records: SurveyTable, row: np.integer) -> str:
    return "".join(f" '{records.raw.column(name).iloc[row]}'" for name in records.site_columns)


def _validate_site_extent(records: SurveyTable, site: np.ndarray, support: float | None) -> None:
    """Site names that repeat from one area to the next would pass for repeat visits."""
    if records.points is None or np.isnan(records.points.x).all():
        return
    metres = pd.DataFrame(records.points.to_metres(records.points.make_equal_area_crs()))
    distances = np.linalg.norm(metres - metres.groupby(site).transform("first"), axis=1)
    for row in np.flatnonzero(distances > max(MAX_SITE_METRES, 1.5 * (support or 0)))[:1]:
        raise InputError(
            f"{records.locate(row)} lies {distances[row] / 1000:.1f} km from "
            f"{records.locate(np.argmax(site == site[row]))}, yet they have the same site. If "
            "site names repeat, list more columns under 'site'. If sites are that large, give "
            "their size as 'support'."
        )
