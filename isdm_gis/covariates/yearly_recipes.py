"""Recipes with `{year}`: the years that their files hold, and one evaluation for each year."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import numpy as np

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.core.progress import defer_notices, emit_notice, suppress_notices
from isdm_gis.covariates.recipes import YEAR_PLACEHOLDER, Recipe, extract_year
from isdm_gis.covariates.years import match_years
from isdm_gis.geo.raster.mosaic import open_mosaics, read_headers
from isdm_gis.geo.raster.source import open_dataset, read_band_dates, read_band_names
from isdm_gis.storage.cache import get_or_compute

MONTHS_PER_YEAR = 12


def list_layer_years(recipe: Recipe) -> np.ndarray:
    """The sorted years for which a yearly recipe has data."""
    if files := recipe.files_by_year:
        return np.array(sorted(files))
    return get_or_compute("years", recipe, partial(_read_layer_years, recipe))


def _read_layer_years(recipe: Recipe) -> np.ndarray:
    read_labels = read_band_dates if recipe.time else read_band_names
    options = recipe.model_copy(update={"band": 1, "time": None})
    labels = set[str]()
    for file in read_headers(recipe.files, options):
        with open_dataset(file.address) as dataset:
            labels.update(filter(None, read_labels(dataset)))
    if recipe.time:
        patterns = [f"{end.replace(' ', 'T')}*" for end in recipe.time]
        subject = f"no dated step matches time = {list(recipe.time)}"
    else:
        patterns, subject = (
            [glob.escape(str(recipe.band))],
            f"no band name matches band = '{recipe.band}'",
        )
    years = set.intersection(
        *({year for label in labels if (year := extract_year(each, label))} for each in patterns)
    )
    if not years:
        raise InputError(
            f"{format_names(recipe.files, 2)}: {subject}, where {YEAR_PLACEHOLDER} is four digits. "
            + (
                f"The bands are {format_names(sorted(labels))}."
                if labels
                else "Use band for named bands, time for dated NetCDF steps, or one file a year."
            )
        )
    return np.array(sorted(years))


def list_stack_years(recipes: Mapping[str, Recipe]) -> np.ndarray:
    """The years of the yearly recipes if all have the same, or else their whole range."""
    year_sets = set()
    for name, recipe in recipes.items():
        if recipe.is_yearly:
            with add_error_context(f"covariate '{name}'"):
                year_sets.add(tuple(list_layer_years(recipe)))
    years = np.unique(np.concatenate(list(year_sets)))
    # With gaps, the stack's nearest year could differ from a layer's nearest year.
    return years if len(year_sets) == 1 else np.arange(years[0], years[-1] + 1)


def measure_years(
    name: str, recipe: Recipe, years: np.ndarray, measure: Callable[[Recipe], np.ndarray]
) -> np.ndarray:
    """Stack the results of `measure` for the layers nearest to `years`, reading each once."""
    available = list_layer_years(recipe)
    needed, inverse = np.unique(
        available[match_years([name], available, years)], return_inverse=True
    )
    if recipe.combine:
        _validate_step_counts(name, recipe, needed.tolist())
    layers = []
    with merge_similar_notices():
        for year in needed.tolist():
            with add_error_context(f"year {year}"):
                layers.append(measure(recipe.resolve_year(year)))
    return np.stack([layers[index] for index in inverse])


@contextmanager
def merge_similar_notices() -> Iterator[None]:
    """Emit only the first of the notices that differ in nothing but numbers."""
    notices: list[str] = []
    with defer_notices(notices):
        yield
    groups: dict[str, list[str]] = {}
    for message in notices:
        groups.setdefault(re.sub(r"\d[\d,]*", "", message), []).append(message)
    for first, *others in groups.values():
        emit_notice(first + f" Similarly in {len(others)} more of its years." * bool(others))


def _validate_step_counts(name: str, recipe: Recipe, years: Iterable[int]) -> None:
    """The sum or mean of an incomplete year would look like a change in the covariate."""
    counts = {}
    for year in years:
        resolved = recipe.resolve_year(year)
        with add_error_context(f"year {year}"), suppress_notices():
            counts[year] = get_or_compute("steps", resolved, partial(_count_steps, resolved))
    max_count = max(counts.values())
    # Daily and weekly series vary by one step with the calendar.
    min_count = max_count - (max_count > MONTHS_PER_YEAR)
    if not (incomplete := [year for year, count in counts.items() if count < min_count]):
        return
    year = incomplete[-1]
    problem = (
        f"combine = '{recipe.combine}' has {counts[year]} layers in {year} "
        f"({format_names(recipe.resolve_year(year).files, 1)}), and {max_count} in another year."
    )
    is_regular = 2 * len(incomplete) <= len(counts)
    if is_regular or recipe.combine == "sum":
        raise InputError(
            f"{problem} Complete that year, or remove its files. With time = ['{{year}}-01', "
            "'{year}-12'], a year that lacks either month takes the nearest complete one."
        )
    emit_notice(f"'{name}': {problem}")


def _count_steps(recipe: Recipe) -> int:
    with open_mosaics(recipe.files, recipe) as mosaics:
        return len(mosaics[0].series[0])
