"""The years of a model's state, and the checks that its records can show a trend."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.years import MAX_YEAR_COUNT, format_years
from isdm_gis.fit.build import Training
from isdm_gis.model.data import SourceData
from isdm_gis.model.formula import YEAR
from isdm_gis.modeling.settings import Specification
from isdm_gis.surveys.table import SurveyTable

MIN_OVERLAP_FRACTION = 0.1
MAX_COMPARED_SITES = 5000
OVERLAP_MARGIN_KM = 1.0


def find_state_years(
    project: Specification, sources: Sequence[SourceData], prior_years: Sequence[int] = ()
) -> tuple[int, ...]:
    """The surveyed years, or every year between them in a dynamic model. Empty with no trend."""
    surveys = [source for source in sources if not source.presence_only]
    if not project.has_years or not surveys:
        return ()
    labels = pd.concat([source.sites[YEAR].drop_duplicates() for source in surveys])
    values = pd.to_numeric(labels, errors="coerce").to_numpy(float)
    for label in labels[values != values.round()].iloc[:1]:
        message = f"the year '{label}' is not an integer, so the years cannot be put in order"
        needs_year = YEAR in project.model.formula.names and not project.unmapped_reason
        if project.model.is_dynamic or needs_year:
            raise InputError(f"{message}. Give each season as the year that it starts in.")
        emit_notice(f"There is no trend: {message}.")
        return ()
    years = sorted({*map(int, values), *prior_years})
    if len(years) == 1:
        fix = "'colonization' and 'extinction'" if project.model.is_dynamic else "its year terms"
        raise InputError(
            f"every survey is of a single year, {years[0]}, and a trend needs at least two. Add "
            f"other years, check the sources' 'years' filters, or remove {fix} from [model]."
        )
    if years[-1] - years[0] >= MAX_YEAR_COUNT:
        raise InputError(
            f"the surveys' years run from {years[0]} to {years[-1]}, and the limit is a span of "
            f"{MAX_YEAR_COUNT}. Correct the years, or filter them with 'years'."
        )
    return tuple(range(years[0], years[-1] + 1) if project.model.is_dynamic else years)


def find_median_year(records: SurveyTable) -> int:
    """The one year in which a model with year terms places a presence-only source."""
    years = pd.to_numeric(records.covariates.get(YEAR, pd.Series()), errors="coerce").dropna()
    if not len(years):
        raise InputError(
            "the model has a year term, but these records have no years. Name their column "
            "with the key 'year' or 'date'."
        )
    year = int(years.quantile(0.5, interpolation="lower"))
    if years.nunique() > 1:
        emit_notice(
            f"'{records.name}' has no absences, so growth in recording would read as a trend. Its "
            f"records are pooled in their median year, {year}."
        )
    return year


def validate_source_overlap(training: Training) -> None:
    """Refuse a trend that only the difference between two groups of sources could show."""
    if not training.years:
        return
    sources, observation = training.sources, training.model.observation
    years = {
        index: pd.to_numeric(source.visited[YEAR]).astype(int).unique()
        for index, source in enumerate(sources)
        if not source.presence_only
    }
    periods: list[list[int]] = []  # sources whose spans of years overlap, directly or by others
    for index in sorted(years, key=lambda index: years[index].min()):
        if not periods or years[index].min() > max(years[i].max() for i in periods[-1]):
            periods.append([])
        periods[-1].append(index)

    def list_years(period: list[int]) -> set[int]:
        return {int(year) for index in period for year in years[index]}

    def sets_level(index: int) -> bool:
        model = observation[sources[index].name]
        return model.likelihood.separates_detection(sources[index]) and not model.has_offset

    for pair in pairwise(periods):
        subject = " and ".join(
            f"{format_names([sources[i].name for i in period])} "
            f"({format_years(list_years(period))})"
            for period in pair
        )
        points = [np.vstack([training.site_kilometres[i] for i in period]) for period in pair]
        has_levels = all(any(map(sets_level, period)) for period in pair)
        if not _overlap_in_space(*points):
            cause = "never overlap in time or space"
        elif not has_levels and all(len(list_years(period)) == 1 for period in periods):
            cause = "never overlap in time, and not both have repeat visits at one support"
        else:
            emit_notice(
                f"The sources {subject} never overlap in time, so the trend between them "
                + ("rests on their detection models." if has_levels else "is extrapolated.")
            )
            continue
        raise InputError(
            f"the sources {subject} {cause}, so a trend cannot be told apart from a difference "
            "between the sources. Add a source that spans both periods, or fit them separately."
        )


def _overlap_in_space(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some of either's sites lie in the other's convex hull, or have no coordinates."""
    import shapely

    samples = [points[~np.isnan(points[:, 0])] for points in (first, second)]
    samples = [points[:: len(points) // MAX_COMPARED_SITES + 1] for points in samples]
    if not all(map(len, samples)):
        return True
    hulls = [shapely.multipoints(p).convex_hull.buffer(OVERLAP_MARGIN_KM) for p in samples]
    return any(
        shapely.contains_xy(hull, *points.T).mean() >= MIN_OVERLAP_FRACTION
        for hull, points in zip(hulls, samples[::-1], strict=True)
    )
