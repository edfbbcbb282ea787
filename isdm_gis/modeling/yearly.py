"""The years of a model's yearly covariates, and the checks that its sources need for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.covariates.years import (
    YEAR,
    get_stack_years,
    list_yearly_layers,
    match_years,
    parse_record_years,
    reindex_years,
    select_year,
    validate_year_count,
)
from isdm_gis.modeling.inputs import Inputs, Rasters, select_subsets
from isdm_gis.modeling.settings import Specification
from isdm_gis.surveys.table import SurveyTable

if TYPE_CHECKING:
    import xarray as xr


def find_surveyed_years(
    project: Specification, surveys: Mapping[str, SurveyTable], species: str | None = None
) -> range | None:
    """From the first to the last year of the records that take a yearly covariate, if any do."""
    if not any(map(project.list_yearly_inputs, project.used_sources)):
        return None
    bounds = []
    for subset in select_subsets(project, surveys, thin=False):
        survey, names = subset.survey, project.list_yearly_inputs(subset.source)
        if not names or subset.settings.role == "covariate":
            continue
        with add_error_context(f"source '{subset.name}'"):
            years = parse_record_years(survey.covariates, survey.locate)
            if np.isnan(years).all():
                raise InputError(
                    f"every record's year is blank, and {format_names(names)} is yearly. Fill "
                    "in the years."
                )
        if species is not None:
            years = (
                years[survey.outcomes[species].usable] if species in survey.species else years[:0]
            )
        bounds += [int(year) for year in np.unique(years) if not np.isnan(year)]
    return range(min(bounds), max(bounds) + 1) if bounds else None


def select_surveyed_years(inputs: Inputs, species: str) -> Rasters:
    """The rasters with exactly the species' surveyed years, held-out records included."""
    project, rasters = inputs.project, inputs.rasters
    if rasters.stack is None or rasters.grid is None:
        return rasters
    if (surveyed := find_surveyed_years(project, inputs.surveys, species)) is None:
        return rasters
    years = np.array(surveyed)
    validate_year_count(years, rasters.grid.mask.size)
    names = {name for source in project.used_sources for name in project.list_yearly_inputs(source)}
    match_years(sorted(names), get_stack_years(rasters.stack), years)
    scenarios = {name: reindex_years(stack, years) for name, stack in rasters.scenarios.items()}
    return replace(rasters, stack=reindex_years(rasters.stack, years), scenarios=scenarios)


def find_presence_year(records: SurveyTable, stack: xr.Dataset, names: Iterable[str]) -> int | None:
    """The year whose cells presences are compared with. All their years must share its layers."""
    if not (yearly := list_yearly_layers(stack, names)):
        return None
    years = np.unique(parse_record_years(records.covariates)).astype(int)
    last = select_year(stack[yearly], years[-1])
    for year in years[-2::-1]:
        if not select_year(stack[yearly], year).drop_vars(YEAR).equals(last.drop_vars(YEAR)):
            raise InputError(
                f"its presence-only records are compared with one map of {format_names(yearly)}, "
                f"but they span {years[0]} to {years[-1]}, and the layers of {year} and "
                f"{years[-1]} differ. Use 'years' to keep the records of one layer's period; each "
                "other period can be a source of its own."
            )
    return int(years[-1])
