"""Detections and counts from each table layout: one row a survey, long, or wide."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from typing import cast

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, format_names, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.surveys.io.columns import COUNTED, DETECTED, TEXT, WIDE_ROW, RawTable, normalize_name
from isdm_gis.surveys.io.coordinates import find_coordinate_columns
from isdm_gis.surveys.operations.filter import apply_filters, evaluate_condition
from isdm_gis.surveys.readers.tabular.rows import ABSENT
from isdm_gis.surveys.settings import Condition, TableSettings
from isdm_gis.surveys.table import COUNT_SUFFIX, Outcome, SurveyTable

PLACEHOLDER = "{species}"
VISIT = "_visit"
UNCOUNTED = np.inf  # present with no count, which any sum of results keeps
# Each species' results as they stand in the file, with shape (rows, visits) and NaN for a blank.
Results = dict[str, np.ndarray]
# Column names, as lower-case words, that describe one sighting and never a whole survey.
SIGHTING_NAME = (
    r".*\b(confidence|conf|certainty|logit|verified|validated|confirmed|sex|life ?stage)\b.*"
    r"|((birdnet|detection|classification|classifier|model|match|species|id|max|top) ?)?"
    r"(score|probability|prob|likelihood)|occurrence ?status|individual ?count|count"
)
VisitColumns = dict[str, Sequence[str | float]]


def read_species_columns(
    survey: SurveyTable, settings: TableSettings, species: Sequence[str]
) -> Results:
    raw = survey.raw
    templates = settings.detections or settings.counts
    if not any(PLACEHOLDER in template for template in templates):
        owners = [
            species_name for species_name in species if species_name in settings.names
        ] or species
        if len(owners) > 1:
            holder = f"the column '{templates[0]}'" if templates else raw.path.name
            raise InputError(
                f"{holder} would give all {len(owners)} species the same results. Write "
                f'"{PLACEHOLDER}" for the part of a column\'s name that varies, give a '
                "'species_column', or list the one species that this source holds under 'names'."
            )
        return {
            species_name: read_valid_results(raw, settings, templates) for species_name in owners
        }
    results = {}
    for species_name in species:
        layouts = [
            [template.replace(PLACEHOLDER, alias) for template in templates]
            for alias in settings.names_of(species_name)
        ]
        if species_name in settings.names or any(raw.find(name) for name in layouts[0]):
            parts = np.array([read_valid_results(raw, settings, layout) for layout in layouts])
            merged = np.nansum(parts, axis=0) if settings.counts else np.fmax.reduce(parts)
            results[species_name] = np.where(np.isnan(parts).all(axis=0), np.nan, merged)
        else:
            report_unlisted_species(
                survey, species_name, layouts[0][0], list(map(str, (raw.wide or raw).data))
            )
    return results


def report_unlisted_species(
    survey: SurveyTable, species: str, looked_for: str, valid: list[str]
) -> None:
    emit_notice(
        f"{survey.raw.path.name} does not list '{looked_for}', so the source "
        f"'{survey.ledger.source}' is left out for {species}. {suggest_names(looked_for, valid)}"
    )


def read_valid_results(
    raw: RawTable, settings: TableSettings, names: Sequence[str] = ()
) -> np.ndarray:
    """The values of one species' columns. With no such column, each row is a detection."""
    names = names or settings.detections or settings.counts
    absent = raw.data[[ABSENT]].to_numpy() if ABSENT in raw.data else np.False_
    if not names or not len(raw):
        return np.where(absent, 0, np.ones((len(raw), len(names) or 1)))
    trials = _read_trials(raw, settings)
    if raw.wide is None:
        results = np.column_stack([_read_results(raw, settings, name, trials) for name in names])
    else:
        results = _read_wide_results(raw, raw.wide, settings, names, trials)
    results = np.where(absent & (~np.isnan(results) | (len(names) == 1)), 0, results)
    blank = np.isnan(results)
    if settings.blank is None and not settings.presence_only and not (results == 0).any():
        row, visit = np.unravel_index(np.argmax(blank), blank.shape)
        raw.raise_for_rows(
            blank[:, visit],
            names[raw.data[VISIT].iloc[row] if VISIT in raw.data else int(visit)],
            "The column has blanks and no zeros, so a blank could mean either not detected or not "
            'surveyed. Set blank = "zero" or blank = "missing".',
        )
    return np.where(blank, 0, results) if settings.blank == "zero" else results


def _read_results(
    raw: RawTable, settings: TableSettings, name: str, trials: np.ndarray
) -> np.ndarray:
    values = raw.numbers(name, COUNTED if settings.counts else DETECTED)
    raw.validate_missing_codes(name, values)
    raw.raise_for_rows(
        (values < 0) | (values % 1 > 0),
        name,
        "Results must be whole numbers, 0 or more. Leave a visit that was not made blank.",
    )
    if settings.detections:
        raw.raise_for_rows(
            values > trials,
            name,
            f"That is more detections than trials ({settings.trials or 1}). Use the key "
            "'counts' for numbers of animals, or set 'trials'.",
        )
    if settings.keeps_counts:
        is_word = values > raw.numbers(name, dict.fromkeys(COUNTED, 0))
        values = np.where(is_word, UNCOUNTED, values)
    # An imported layer has an X as a blank count beside a detection.
    is_imported = settings.counts and name.casefold().endswith(COUNT_SUFFIX)
    if is_imported and (column := raw.find(name[: -len(COUNT_SUFFIX)])):
        is_uncounted = np.isnan(values) & raw.text(column).isin(["1", "1.0"]).to_numpy(bool)
        return np.where(is_uncounted, UNCOUNTED if settings.keeps_counts else 1, values)
    return values


def _read_wide_results(
    raw: RawTable,
    wide: RawTable,
    settings: TableSettings,
    names: Sequence[str],
    trials: np.ndarray,
) -> np.ndarray:
    """Shape (rows, 1): each expanded row's result, from its visit's column of `wide`."""
    results = np.empty((len(raw), 1))
    wide_rows = raw.data[WIDE_ROW].to_numpy()
    for visit, rows in raw.data.groupby(VISIT).indices.items():
        name = names[cast(int, visit)]
        column = replace(wide, data=wide.column(name).iloc[wide_rows[rows]].to_frame())
        results[rows, 0] = _read_results(column, settings, name, trials[rows])
    return results


def _read_trials(raw: RawTable, settings: TableSettings) -> np.ndarray:
    if not isinstance(settings.trials, str):
        return np.full(len(raw), settings.trials or 1)
    trials = raw.numbers(settings.trials)
    raw.validate_missing_codes(settings.trials, trials)
    raw.raise_for_rows(
        (trials < 0) | (trials % 1 > 0), settings.trials, "Trials must be whole numbers, 0 or more."
    )
    return trials


def make_outcome(raw: RawTable, settings: TableSettings, results: np.ndarray) -> Outcome:
    """Sum a row's visits: with the same covariates, they are binomial trials."""
    made = (~np.isnan(results)).sum(axis=1)
    if settings.counts:
        counts = np.nansum(results, axis=1)
        return Outcome(
            (results > 0).sum(axis=1), made, np.where(counts == UNCOUNTED, np.nan, counts)
        )
    trials = _read_trials(raw, settings)
    if isinstance(settings.trials, str):
        rule = "A survey with a result needs its number of trials."
        raw.raise_for_rows(np.isnan(trials) & (made > 0), settings.trials, rule)
    return Outcome(np.nansum(results, axis=1).astype(int), made * np.nan_to_num(trials).astype(int))


def pivot_species(
    table: SurveyTable, settings: TableSettings, species: Sequence[str], columns: Collection[str]
) -> tuple[SurveyTable, Results]:
    """Turn one row a species into one row a survey, with zeros for the species it lacks."""
    full = table.raw
    listed = find_species_names(table, settings, species)
    for name in settings.survey:
        full.raise_for_rows(
            full.blank(name), name, "Every row must say which survey it belongs to."
        )
    # A filter on something that varies within a survey, such as a distance band, removes
    # sightings. The survey was still made, and stays as a zero.
    survey = full.codes(settings.survey)
    on_rows = {
        name: condition
        for name, condition in settings.keep.items()
        if _is_sighting_column(full, name, survey, settings, columns)
    }
    on_surveys = {k: v for k, v in settings.keep.items() if k not in on_rows}
    calendar = [name for name in ("year", "date") if full.find(name)]
    full = _fill_within_surveys(full, [*on_surveys, *calendar], survey)
    # A filter on dates that differ would take a survey's sightings and leave its zeros.
    is_checked = {"year": settings.years or settings.year is not False, "date": settings.season}
    _validate_constant_in_survey(full, [name for name in calendar if is_checked[name]], survey)
    table = apply_filters(replace(table, raw=full), settings, on_surveys)

    raw = table.raw
    survey = survey if len(raw) == len(full) else raw.codes(settings.survey)
    trials = [settings.trials] if isinstance(settings.trials, str) else []
    shared = [*columns, *settings.site, *trials]
    _validate_constant_in_survey(raw, shared, survey)
    counted = np.all(
        [np.ones(len(raw), bool), *(evaluate_condition(raw, *c) for c in on_rows.items())], 0
    )
    defaults = _make_default_results(raw, settings, survey)
    results = {}
    for species_name, names in listed.items():
        rows = np.flatnonzero(counted & match_species_rows(raw, settings, names))
        grouped = pd.DataFrame(read_valid_results(raw.take(rows), settings)).groupby(survey[rows])
        merged = grouped.sum(min_count=1) if settings.counts else grouped.max()
        results[species_name] = defaults.copy()
        results[species_name][merged.index] = merged

    first = ~pd.Series(survey).duplicated().to_numpy()
    with suppress(InputError):
        shared += find_coordinate_columns(raw, settings.x, settings.y)
    table = replace(table, raw=_fill_within_surveys(raw, shared, survey))
    table = table.drop(~first, "merge", "a further row of the same survey")
    return table, {species_name: values[survey[first]] for species_name, values in results.items()}


def _is_sighting_column(
    raw: RawTable,
    name: str,
    survey: np.ndarray,
    settings: TableSettings,
    columns: Collection[str],
) -> bool:
    """Whether a `keep` on the column `name` removes sightings, as opposed to whole surveys."""
    if _find_varying_rows(raw, name, survey).any():
        return True
    column = raw.find(name)
    if column in map(raw.find, [*settings.survey, *settings.site, *columns]):
        return False
    assert settings.species_column
    own_columns = [settings.species_column, *settings.detections, *settings.counts]
    words = " ".join(re.findall(r"[^\W_]+", normalize_name(name)))
    if column in map(raw.find, own_columns) or re.fullmatch(SIGHTING_NAME, words):
        return True
    is_blank, is_empty_survey = raw.blank(name), raw.blank(settings.species_column)
    if (~is_blank & is_empty_survey).any() or pd.Series(survey[~is_blank]).duplicated().sum() > 2:
        return False
    # With one row a survey, only the values tell: a lower bound on a fraction is a score threshold.
    condition = settings.keep[name]
    threshold = condition.above if condition.at_least is None else condition.at_least
    is_score = threshold is not None and (
        bool(re.search("score|prob", words))
        or (0 < threshold < 1 and np.nanmax(raw.numbers(name), initial=0) <= 1)
    )
    if is_score:
        emit_notice(
            f"{raw.path.name}: '{name}' is read as a score, so a row that fails 'keep' is a "
            "non-detection. To drop such surveys instead, add the column to the key 'survey'."
        )
    return is_score


def find_species_names(
    survey: SurveyTable, settings: TableSettings, species: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """What the table calls each of the species that it lists. The others get a notice."""
    assert settings.species_column
    raw, matches = survey.raw, {}
    labels = raw.text(settings.species_column).dropna().unique().tolist()
    requested = {
        normalize_name(name) for species_name in species for name in settings.names_of(species_name)
    }
    others = [label for label in labels if normalize_name(label) not in requested]
    for species_name in species:
        names = settings.names_of(species_name)
        if not match_species_rows(raw, settings, names).any():
            report_unlisted_species(survey, species_name, names[0], labels)
            continue
        matches[species_name] = names
        if near := _find_similar_labels(names, others):
            emit_notice(
                f"{raw.path.name}: {format_names(near)} will not count as {species_name}. If "
                "it should, correct it, or list every spelling under the key 'names'."
            )
    return matches


def _find_similar_labels(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Subspecies and misspellings, whose rows would otherwise be taken for zeros unseen."""
    normalized = {normalize_name(label): label for label in labels}
    near = [
        text
        for name in names
        for text in get_close_matches(normalize_name(name), normalized, cutoff=0.9)
    ]
    within = "|".join(re.escape(normalize_name(name)) for name in names)
    near += [text for text in normalized if re.search(rf"(?<!\w)(?:{within})(?!\w)", text)]
    return [normalized[text] for text in dict.fromkeys(near)]


def match_species_rows(
    raw: RawTable, settings: TableSettings, names: tuple[str, ...]
) -> np.ndarray:
    assert settings.species_column
    return evaluate_condition(raw, settings.species_column, Condition(among=names))


def _make_default_results(raw: RawTable, settings: TableSettings, survey: np.ndarray) -> np.ndarray:
    """Zeros by survey and visit, but NaN for a visit that all of a survey's rows leave blank."""
    names = settings.detections or settings.counts
    if len(names) < 2 or settings.blank == "zero":
        return np.zeros((survey.max() + 1, len(names) or 1))
    filled = pd.DataFrame({name: ~np.isnan(raw.numbers(name, COUNTED)) for name in names})
    made = filled.groupby(survey).any().to_numpy()
    # A survey that found nothing may have one row with no species and no results.
    return np.where(made | ~made.any(axis=1, keepdims=True), 0.0, np.nan)


def _validate_constant_in_survey(raw: RawTable, names: Collection[str], survey: np.ndarray) -> None:
    for name in names:
        raw.raise_for_rows(
            _find_varying_rows(raw, name, survey),
            name,
            "An earlier row of the same survey has another value. Correct it, or add the column "
            "that tells the surveys apart to the key 'survey'.",
        )


def _find_varying_rows(raw: RawTable, name: str, survey: np.ndarray) -> np.ndarray:
    text = raw.text(name).str.lower()
    return (text.notna() & (text != text.groupby(survey).transform("first"))).to_numpy()


def _fill_within_surveys(raw: RawTable, names: Collection[str], survey: np.ndarray) -> RawTable:
    """Give every row of a survey the values that people often type only on one."""
    incomplete = {name: blank for name in names if (blank := raw.blank(name)).any()}
    valid = {name: raw.column(name).mask(blank) for name, blank in incomplete.items()}
    return raw.with_columns({n: v.groupby(survey).transform("first") for n, v in valid.items()})


def find_visit_columns(
    raw: RawTable, settings: TableSettings, columns: Collection[str]
) -> VisitColumns:
    """The covariates that have a column a visit: those listed, and date1 beside det1."""
    visits: VisitColumns = dict(settings.visits)
    results = settings.detections or settings.counts
    for name in [*columns, settings.date, settings.start_time, settings.year]:
        if name and len(results) > 1 and name not in visits and not raw.find(name):
            siblings = [name + re.sub(r"^\D*", "", result) for result in results]
            if all(map(raw.find, siblings)):
                visits[name] = siblings
    if visits and settings.species_column:
        raise InputError(
            "a table with a species_column cannot have 'visits', covariates with a column a visit. "
            "Give each visit its own rows, and add the visit to 'survey'."
        )
    if settings.keeps_counts and len(results) > 1 and not visits:
        return {VISIT: range(len(results))}
    return visits


def expand_visits(survey: SurveyTable, visits: VisitColumns) -> SurveyTable:
    """One row a visit. Per-visit columns stay in `RawTable.wide`: repeating them is quadratic."""
    raw = survey.raw
    visit_count = len(next(iter(visits.values())))
    rows, visit = np.divmod(np.arange(len(raw) * visit_count), visit_count)
    stacked = {
        name: pd.concat(
            (
                raw.text(entry)
                if isinstance(entry, str)
                else pd.Series(str(entry), range(len(raw)), TEXT)
                for entry in entries
            ),
            ignore_index=True,
        ).array.take(visit * len(raw) + rows)
        for name, entries in visits.items()
    }
    stems = [re.sub(r"\d+", "#", str(name)) for name in raw.data.columns]
    stem_counts = Counter(stems)
    is_repeated = [stem_counts[stem] < visit_count for stem in stems]
    narrow = replace(raw, data=raw.data.loc[:, is_repeated]).take(rows)
    expanded = narrow.with_columns({**stacked, VISIT: visit, WIDE_ROW: rows})
    ledger = survey.ledger.times(visit_count, "visits")
    return replace(survey, raw=replace(expanded, wide=raw), ledger=ledger)
