"""A model's rasters and surveys: read, less what is held out, split at a year, and thinned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context, format_names, suggest_names
from isdm_gis.covariates.extract import drop_coordinate_names
from isdm_gis.covariates.recipes import RecordRequirements, get_record_requirements
from isdm_gis.model.formula import SITE, YEAR
from isdm_gis.model.settings import ObservationSettings
from isdm_gis.modeling.cost import TYPICAL_COEFFICIENT_COUNT, Cost, FitSize
from isdm_gis.modeling.settings import Specification
from isdm_gis.surveys.read import read_sources, thin_survey
from isdm_gis.surveys.settings import CountTableSettings, TableSettings
from isdm_gis.surveys.table import SurveyTable

if TYPE_CHECKING:
    import xarray as xr

    from isdm_gis.geo.grid import Grid

HISTORIC = "historic"
UNLISTED = "no source lists this species. Check its name, or set 'names' in a source."
MAX_RECORDS = 10_000_000


@dataclass(frozen=True, eq=False)
class Rasters:
    grid: Grid | None = None
    stack: xr.Dataset | None = None
    scenarios: Mapping[str, xr.Dataset] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Inputs[Section: Specification]:
    """What a project's species are fitted from. `surveys` are filtered, but not yet thinned."""

    project: Section
    rasters: Rasters
    surveys: Mapping[str, SurveyTable]

    @cached_property
    def subsets(self) -> list[SourceSubset]:
        """With nothing held out."""
        return select_subsets(self.project, self.surveys)


def _keep_counts(survey: TableSettings) -> TableSettings:
    if not survey.counts:
        return survey
    return CountTableSettings.model_construct(survey.model_fields_set, **dict(survey))


def read_surveys(
    jobs: Sequence[tuple[str, Specification]], grid: Grid | None
) -> dict[str, SurveyTable]:
    """Read the sources once for several species and settings, which must filter them alike."""
    project = jobs[0][1]
    columns = {
        name: sorted(
            {c for _, specification in jobs for c in _get_requirements(specification, name).columns}
        )
        for name in project.used_sources
    }
    yearly = {
        name: sorted(
            {c for _, specification in jobs for c in specification.list_yearly_inputs(name)}
        )
        for name in columns
    }
    columns |= {name: sorted({*columns[name], YEAR}) for name in columns if yearly[name]}
    species = list(dict.fromkeys(name for name, _ in jobs))
    sources = {name: source.survey for name, source in project.used_sources.items()}
    projects = [specification for _, specification in jobs]
    if any(specification.model.abundance for specification in projects):
        for name, survey in sources.items():
            if isinstance(survey, TableSettings) and project.sources[name].by_record:
                sources[name] = _keep_counts(survey)
    classes, groups = _list_label_columns(projects)
    try:
        surveys = read_sources(
            sources,
            species,
            columns,
            grid=grid,
            within_grid=list_gridded_sources(project),
            need_places=need_places(project),
            seed=None,
            categorical=classes,
            groups=groups,
            check_record_count=partial(_check_record_count, project),
        )
    except InputError as error:
        for name, covariates in yearly.items():
            message = str(error)
            if covariates and f"source '{name}'" in message and f"no column '{YEAR}'" in message:
                raise InputError(
                    f"source '{name}' has no years, but {format_names(covariates)} is yearly, so "
                    "each record needs one. Name its column with the key 'year' or 'date', or "
                    "give the covariate a single layer."
                ) from None
            if (
                project.has_years
                and f"source '{name}'" in message
                and f"no column '{YEAR}'" in message
            ):
                raise InputError(
                    f"source '{name}' has no years, but the model has a trend, so each record "
                    "needs one. Name its column with the key 'year' or 'date'."
                ) from None
        # A misspelt covariate is looked for among the columns.
        for name in {name for names in columns.values() for name in names} - {*project.covariates}:
            if project.covariates and f"no column '{name}'" in str(error):
                near = suggest_names(name, project.covariates)
                raise InputError(f"{error} Nor is it in [covariates]. {near}") from None
        raise
    if any(map(_groups_by_site, projects)):
        return {name: add_site_labels(survey) for name, survey in surveys.items()}
    return surveys


def _list_label_columns(projects: Sequence[Specification]) -> tuple[set[str], set[str]]:
    """The columns of classes and those of groups, less any that a formula reads as numbers."""
    classes, groups, numeric = set[str](), set[str](), {YEAR}
    for project in projects:
        columns = {name: recipe.column or "" for name, recipe in project.covariates.items()}
        for formula in project.formulas:
            classes.update(columns.get(n, n) for n in (*formula.categories, *project.classes))
            groups.update(columns.get(name, name) for name in formula.groups)
            names = [name for name in formula.expression_names if name not in project.classes]
            names += [name for name in formula.columns if columns.get(name) == ""]
            numeric.update(get_record_requirements(names, project.covariates).columns)
        numeric.update(n for source in project.sources.values() for n in source.observation.effort)
    return classes - numeric, groups - numeric


def _groups_by_site(project: Specification) -> bool:
    """Whether a formula has the built-in group `site`, which needs no column of that name."""
    names = [*project.covariates, *(name for f in project.formulas for name in f.names)]
    return SITE not in names and any(SITE in formula.groups for formula in project.formulas)


def add_site_labels(survey: SurveyTable) -> SurveyTable:
    """With the covariate `site`: a label that a site keeps in every year, fold and variant."""
    raw = survey.raw
    if columns := survey.site_columns or [SITE] * bool(raw.find(SITE)):
        labels, *others = map(raw.class_labels, columns)
        for other in others:
            labels = labels + "\t" + other.array
    else:
        labels = pd.Series(raw.data.index if survey.site is None else survey.site).astype("str")
        if survey.points:
            # Codes depend on the filters, so alone they could name another variant's site.
            coordinates = pd.Series(survey.points.x).groupby(labels).transform("first")
            labels += "\t" + coordinates.astype("str").fillna("")
    return replace(survey, covariates=survey.covariates.assign(**{SITE: labels.array}))


def _check_record_count(project: Specification, name: str, record_count: int) -> None:
    """Apply the record limit, unless the source may stay out of the likelihood."""
    observation = project.sources[name].observation
    if observation.role != "covariate" and observation.split_year is None:
        check_records(record_count)


def _get_requirements(project: Specification, name: str) -> RecordRequirements:
    source = project.sources[name]
    names = (
        [*project.model.formula.columns, *source.observation.columns] if source.by_record else []
    )
    names += [YEAR] * (source.by_record and project.model.is_dynamic)
    names = [name for name in names if name != SITE or not _groups_by_site(project)]
    return get_record_requirements(
        drop_coordinate_names(names, project.spatial), project.covariates
    )


def need_places(project: Specification) -> bool:
    summarised = any("covariate" in source.roles for source in project.sources.values())
    return project.spatial or summarised or project.has_validation_blocks


def list_gridded_sources(project: Specification) -> list[str]:
    """The sources that must lie in the region: all but those that bring their own covariates."""
    names = drop_coordinate_names(project.model.formula.names, project.spatial)
    own_covariates = bool(get_record_requirements(names, project.covariates).columns)
    return [
        name
        for name, source in project.used_sources.items()
        if not own_covariates
        or _get_requirements(project, name).needs_cell
        or source.observation.site_by_cell
        or source.presence_only
    ]


@dataclass(frozen=True)
class SourceSubset:
    """A source, or its historic or current records. `settings.role` is this part's."""

    name: str
    source: str
    settings: ObservationSettings
    survey: SurveyTable

    @property
    def historic(self) -> bool:
        return self.name != self.source


def select_subsets(
    project: Specification,
    surveys: Mapping[str, SurveyTable],
    left_out: Mapping[str, np.ndarray] | None = None,
    thin: bool = True,
) -> list[SourceSubset]:
    """`left_out` marks records by source. A part that would have no record is left out too."""
    subsets = []
    for name, source in project.used_sources.items():
        held = (left_out or {}).get(name, np.zeros(1, bool))
        if name not in surveys or held.all():
            continue
        with add_error_context(f"source '{name}'"):
            survey = surveys[name].drop(held, "validation", "held out")
            for subset in _split_at_year(SourceSubset(name, name, source.observation, survey)):
                role, metres = subset.settings.role, source.survey.thin
                # A summary counts the checklists themselves, so it takes them all.
                if thin and metres and role in ("likelihood", "false-positive"):
                    subset = replace(
                        subset, survey=thin_survey(subset.survey, metres, project.seed)
                    )
                if role != "excluded":
                    subsets.append(subset)
    return subsets


def read_years(survey: SurveyTable) -> np.ndarray:
    raw = survey.raw
    with add_error_context(
        "a split needs each record's year, from a 'year' column or the key 'date'"
    ):
        years = raw.numbers("year")
        raw.raise_for_rows(np.isnan(years), "year", "Fill it in, or filter it out with 'years'.")
    return years


def _split_at_year(subset: SourceSubset) -> list[SourceSubset]:
    year, settings = subset.settings.split_year, subset.settings
    if year is None:
        return [subset]
    old, subsets = read_years(subset.survey) < year, []
    if not old.all():
        subsets.append(replace(subset, survey=subset.survey.drop(old, "split", f"before {year}")))
    if old.any():
        name = f"{subset.name} ({HISTORIC})"
        survey = subset.survey.drop(~old, "split", f"from {year} on")
        survey = replace(survey, ledger=replace(survey.ledger, source=name))
        settings = settings.model_copy(update={"role": settings.historic_role or settings.role})
        subsets.append(SourceSubset(name, subset.name, settings, survey))
    return subsets


def check_records(records: int) -> None:
    if records > MAX_RECORDS:
        size = FitSize(records, records // 10 * TYPICAL_COEFFICIENT_COUNT)
        cost = Cost.from_species_costs([Cost.from_fit_size(size)])
        raise InputError(
            f"the likelihood would have {records:,} records, which need {cost} or more. The limit "
            f"is {MAX_RECORDS:,}. Thin the sources, or keep fewer years."
        )
