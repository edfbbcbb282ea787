"""The `keep`, `years` and `season` filters."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.surveys.io.columns import TRUTHS, RawTable, normalize_name
from isdm_gis.surveys.settings import Condition, SurveySettings, Value
from isdm_gis.surveys.table import SurveyTable, make_empty_table_error

BOUNDS = {
    "above": operator.gt,
    "at_least": operator.ge,
    "below": operator.lt,
    "at_most": operator.le,
}


# Rows that fail, why, and what to advise if no other is left.
Failure = tuple[np.ndarray, str, str]


def apply_filters(
    survey: SurveyTable, settings: SurveySettings, keep: Mapping[str, Condition] | None = None
) -> SurveyTable:
    """Apply the source's years, its season, and `keep`, which is its own unless given."""
    tests: list[tuple[str, Callable[[RawTable], list[Failure]]]] = []
    if settings.years:
        if not survey.raw.find("year"):
            raise InputError(
                f"'years' needs each record's year, and {survey.raw.path.name} has no column "
                "'year'. Name the column with the key 'year' or 'date'."
            )
        span = Condition(at_least=settings.years[0], at_most=settings.years[1])
        tests.append(("year", partial(_find_failures, "year", span)))
    if settings.season:
        if survey.raw.dates is None:
            raise InputError(
                f"a season needs dates. Name the column of {survey.raw.path.name} that holds "
                "them with the key 'date'."
            )
        tests.append(("date", partial(_find_out_of_season, *settings.season)))
    for name, condition in (settings.keep if keep is None else keep).items():
        tests.append((name, partial(_find_failures, name, condition, warn=name in settings.keep)))

    rows, ledger = np.arange(len(survey)), survey.ledger
    for name, test in tests:
        column = survey.raw.column(name).iloc[rows].to_frame()
        passing = np.ones(len(rows), bool)
        for failing, reason, hint in test(replace(survey.raw, data=column)):
            ledger = ledger.add_drop((failing & passing).sum(), "filter", reason)
            passing &= ~failing
            if not passing.any():
                raise make_empty_table_error(ledger, survey.raw, hint)
        rows = rows[passing]
    return replace(survey.take(rows), ledger=ledger) if len(rows) < len(survey) else survey


def evaluate_condition(raw: RawTable, name: str, condition: Condition) -> np.ndarray:
    """Which rows meet a condition. A blank meets none but the empty one."""
    passing = np.ones(len(raw.column(name)), bool)
    if condition.among is not None:
        passing &= _match_any(raw, name, condition.among)
    if bounds := condition.model_dump(exclude={"among"}, exclude_none=True):
        numbers = raw.numbers(name)
        for key, bound in bounds.items():
            passing &= BOUNDS[key](numbers, bound)
        raw.validate_missing_codes(name, numbers, passing)
    return passing


def _find_failures(
    name: str, condition: Condition, raw: RawTable, warn: bool = False
) -> list[Failure]:
    failing = ~evaluate_condition(raw, name, condition)
    if condition.among and all(isinstance(value, str) for value in condition.among):
        failing |= _find_other_identifiers(raw, name, condition.among)
    if not failing.any():
        return []
    hint = _suggest_values(raw, name, condition.among or ())
    if warn and hint and not failing.all():
        emit_notice(f"{raw.path.name}: {hint}")
    blank = np.zeros(len(raw), bool)
    blank[failing] = replace(raw, data=raw.data[failing]).blank(name)
    return [
        (blank, f"{name} is blank", ""),
        (failing, f"{name} is not {_describe_condition(condition)}", hint),
    ]


def _match_any(raw: RawTable, name: str, requested: tuple[Value, ...]) -> np.ndarray:
    codes, labels = pd.factorize(raw.column(name))
    meanings = {_normalize_value(value) for value in requested}
    return np.array([_normalize_value(label) in meanings for label in labels] + [False])[codes]


def _find_other_identifiers(raw: RawTable, name: str, expected: tuple[Value, ...]) -> np.ndarray:
    """Rows such as "1.1" or "7", when the column also has the expected "1.10" or "007" verbatim."""
    codes, labels = pd.factorize(raw.column(name))
    texts = [normalize_name(label) for label in labels]
    verbatim = {normalize_name(value) for value in expected} & set(texts)
    meanings = {_normalize_value(text) for text in verbatim if text[:1].isdigit()}
    is_other = [
        t[:1].isdigit() and t not in verbatim and _normalize_value(t) in meanings for t in texts
    ]
    return np.array([*is_other, False])[codes]


def _normalize_value(value: object) -> object:
    """What is the same in 2, "02" and "2.0", or in true, "TRUE" and 1."""
    text = normalize_name(value).removesuffix(" 00:00:00")
    try:
        return float(TRUTHS.get(text, text.replace(",", ".")))
    except ValueError:
        return text


def _suggest_values(raw: RawTable, name: str, requested: tuple[Value, ...]) -> str:
    """Point out a word that the filter asks for and no row has: it may be misspelt."""
    words = [value for value in requested if isinstance(value, str)]
    labels = [str(label) for label in raw.column(name).dropna().unique()] if words else []
    present = {_normalize_value(label) for label in labels}
    absent = [word for word in words if _normalize_value(word) not in present]
    return f"No {name} is '{absent[0]}'. {suggest_names(absent[0], labels)}" if absent else ""


def _describe_condition(condition: Condition) -> str:
    parts = [
        " or ".join(map(str, value)) if key == "among" else f"{key.replace('_', ' ')} {value:g}"
        for key, value in condition.model_dump(exclude_none=True).items()
    ]
    return " and ".join(parts)


def _find_out_of_season(first: int, last: int, raw: RawTable) -> list[Failure]:
    codes, dates = pd.factorize(raw.dates)
    day = (dates.month * 100 + dates.day).to_numpy()
    after, before = day >= first, day <= last
    inside = np.append(after & before if first <= last else after | before, False)[codes]
    span = " to ".join(f"{end // 100:02}-{end % 100:02}" for end in (first, last))
    return [(codes < 0, "date is blank", ""), (~inside, f"outside the season {span}", "")]
