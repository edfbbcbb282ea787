"""Refusing repeat visits that span seasons which no `year` column declares."""

import re
from datetime import date

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.surveys.io.columns import TEXT, normalize_name
from isdm_gis.surveys.table import SurveyTable

SEASON_WORDS = {
    *("year", "years", "yr", "yy", "yyyy", "season", "saison", "primary", "jahr", "jaar"),
    *("année", "annee", "año", "ano", "anio", "anno", "år", "rok", "vuosi"),
}
NON_SEASON_WORDS = {
    *("day", "doy", "week", "month", "since", "hour", "hhmm", "start", "end", "elevation"),
    *("elev", "altitude", "alt", "id", "observer", "x", "y"),
}
YEAR = r"(?:19|20)\d\d"
SEASON_PATTERN = rf"(?:[^\W\d]+[ _-]?)?({YEAR})(?:\.0|[/_-](?:\d\d|{YEAR})|[ _-]?[^\W\d]+)?"
DATE_PATTERNS = (
    rf"({YEAR})(?:[/.-]\d\d?[/.-]\d\d?|[01]\d[0-3]\d)(?:[T ].*)?",
    rf"\w{{1,9}}[/. -]\w{{1,9}},?[/. -]({YEAR})(?:[T ].*)?",
    r"\d\d?/\d\d?/(\d\d)(?: .*)?",
)
SAMPLE_SIZE = 50


def validate_seasons(survey: SurveyTable, site: np.ndarray) -> None:
    """Raise if a column of years or dates varies within a `site` and the source has no `year`."""
    raw = survey.raw
    if survey.single_season or raw.find("year"):
        return
    for name, column in raw.data.items():
        if str(name).startswith("_") or (seasons := _extract_seasons(str(name), column)) is None:
            continue
        first = seasons.groupby(site).transform("first")
        for row in np.flatnonzero(seasons.notna() & (seasons != first))[:1]:
            is_date = any(re.fullmatch(p, str(column.iloc[row]).strip()) for p in DATE_PATTERNS)
            raise InputError(
                f"{raw.locate(row)}: the column '{name}' has the season {seasons.iloc[row]}, and "
                f"an earlier visit to the same site has {first.iloc[row]}. Repeat visits must be "
                f'in one season. Set {"date" if is_date else "year"} = "{name}" in the source, or '
                "year = false if all records are of one season."
            )


def find_seasons(table: pd.DataFrame) -> pd.Series | None:
    """Season labels from the column `year`, or else from the first column of years or dates."""
    columns = sorted(table.items(), key=lambda item: normalize_name(item[0]) != "year")
    seasons = (_extract_seasons(str(name), column) for name, column in columns)
    return next((labels for labels in seasons if labels is not None), None)


def _extract_seasons(name: str, column: pd.Series) -> pd.Series | None:
    """A season label for each row, or None if neither the name nor the values suggest seasons."""
    words = set(re.findall(r"[^\W\d_]+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))
    if words & SEASON_WORDS and not words & NON_SEASON_WORDS:
        return column.astype(TEXT).str.strip().str.lower()
    sample = column.dropna().head(SAMPLE_SIZE).astype(str).str.strip()
    may_be_years = not words & {*NON_SEASON_WORDS, "time"}
    for pattern in (*DATE_PATTERNS, *[SEASON_PATTERN] * may_be_years):
        if sample.str.fullmatch(pattern).mean() > 0.8:
            text = column.astype(TEXT).str.strip()
            years = text.str.extract(f"^{pattern}$", expand=False)
            is_plausible = years.astype(float).max() <= date.today().year
            if is_plausible and years.count() > 0.8 * text.count():
                return years
    return None
