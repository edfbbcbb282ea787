"""Rows that need special handling: flagged absences, unusable coordinates and totals."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from isdm_gis.core.progress import emit_notice
from isdm_gis.surveys.io.columns import RawTable, normalize_name
from isdm_gis.surveys.settings import MAX_UNCERTAINTY, TableSettings
from isdm_gis.surveys.table import SurveyTable

ABSENT = "_absent"
ABSENT_PATTERN = r"(?:.*[/#:])?(?:absent|absence|not[ _-]?(?:detected|found|seen|present))"
FALSE_VALUES = ("0", "0.0", "false", "f", "no", "n", "a")
TRUE_VALUES = ("1", "1.0", "true", "t", "yes", "y")
STATUS_COLUMNS = (
    *("occurrenceStatus", "presence", "present", "presence_absence", "presence/absence", "pa"),
    *("occurrence", "detected"),
)
COUNT_COLUMNS = (
    *("individualCount", "organismQuantity", "count", "counts", "observation_count"),
    *("abundance", "individuals", "quantity", "how_many"),
)
# These names are also used for row numbers that start at 0.
AMBIGUOUS_COUNT_COLUMNS = ("n", "number")
UNCERTAINTY_COLUMNS = (
    *("public_positional_accuracy", "positional_accuracy", "coordinateUncertaintyInMeters"),
)
TOTAL_PATTERN = (
    r"(?:grand |sub[ -]?)?(?:totals?|totale|totales|totaal|totalt|totaux)"
    r"|gesamt(?:ergebnis|summe)?|insgesamt|summe|summa|somme|suma|soma|итого|合计|合計"
)
# These are also ordinary labels, so they count only in the footer or with matching sums.
STATISTIC_PATTERN = r"sum|mean|average|avg|median|min|max|sd|all|overall"
LABEL_COLUMN_COUNT = 3
FOOTER_ROW_COUNT = 6
MAX_SUBTOTAL_COUNT = 10_000


def flag_absences(raw: RawTable, settings: TableSettings) -> RawTable:
    """Add the boolean column `ABSENT`, if any row of a long or presence table states an absence.

    With `detections` or `counts` set, only `occurrenceStatus` can override them.
    """
    has_results = bool(settings.detections or settings.counts)
    absent = np.zeros(len(raw), bool)
    for name in _find_columns(raw, STATUS_COLUMNS[:1] if has_results else STATUS_COLUMNS):
        absent |= _match_values(raw, name, "|".join([ABSENT_PATTERN, *FALSE_VALUES]))
    if not has_results:
        for name in _find_columns(raw, ["status"]):
            absent |= _match_values(raw, name, ABSENT_PATTERN)
        ambiguous = _find_columns(raw, AMBIGUOUS_COUNT_COLUMNS)
        names = _find_columns(raw, COUNT_COLUMNS)
        names += [name for name in ambiguous if not raw.column(name).is_unique]
        if names:
            is_zero = np.array([_match_values(raw, name, r"0+(?:[.,]0*)?") for name in names])
            is_blank = np.array([raw.blank(name) for name in names])
            absent |= is_zero.any(axis=0) & (is_zero | is_blank).all(axis=0)
    if not absent.any():
        return raw
    emit_notice(
        f"{absent.sum():,} rows state an absence by their status or a count of 0, so they are "
        f"not detections. The first is {raw.locate(np.argmax(absent))}."
    )
    return raw.with_columns({ABSENT: absent})


def drop_flagged_rows(survey: SurveyTable, settings: TableSettings) -> SurveyTable:
    """Drop obscured, captive and imprecise records. A `keep` on a column replaces its rule."""
    raw = survey.raw
    overridden = {raw.find(name) for name in settings.keep}
    is_true = "|".join(TRUE_VALUES)
    rules = []
    uses_private_coordinates = normalize_name(settings.x).startswith("private")
    if not uses_private_coordinates:
        flags = _find_columns(raw, ["coordinates_obscured"])
        for name in flags or _find_columns(raw, ["geoprivacy", "taxon_geoprivacy"]):
            obscured = _match_values(raw, name, f"obscured|private|{is_true}")
            rules.append((name, obscured, f"coordinates obscured ({name})"))
    if settings.presence_only:
        for name in _find_columns(raw, ["captive_cultivated"]):
            rules.append((name, _match_values(raw, name, is_true), "captive or cultivated"))
        for name in _find_columns(raw, ["basisOfRecord"]):
            specimen = _match_values(raw, name, "(?:fossil|living)[ _]?specimen")
            rules.append((name, specimen, "a fossil or a captive specimen"))
        for name in _find_columns(raw, UNCERTAINTY_COLUMNS[uses_private_coordinates:])[:1]:
            uncertainty = pd.to_numeric(raw.text(name).str.replace(",", "."), errors="coerce")
            reason = f"coordinates uncertain by over {MAX_UNCERTAINTY:g} m ({name})"
            rules.append((name, np.asarray(uncertainty > MAX_UNCERTAINTY), reason))
    remaining = np.ones(len(raw), bool)
    for name, flagged, reason in rules:
        if name not in overridden:
            hint = f"To use these records, set keep = {{ {name} = {{}} }}."
            survey = survey.drop(flagged[remaining], "filter", reason, hint)
            remaining &= ~flagged
    return survey


def _find_columns(raw: RawTable, names: Collection[str]) -> list[str]:
    return [column for name in names if (column := raw.find(name))]


def _match_values(raw: RawTable, name: str, pattern: str) -> np.ndarray:
    return raw.text(name).str.lower().str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def find_total_rows(raw: RawTable, key_columns: Sequence[str]) -> np.ndarray:
    """A mask of total, subtotal and footer rows. `key_columns` identify a site or a survey."""
    is_total = np.zeros(len(raw), bool)
    columns = raw.data.columns
    leading = [name for name in columns[:LABEL_COLUMN_COUNT] if (columns == name).sum() == 1]
    for name in dict.fromkeys([*leading, *key_columns]):
        if raw.column(name).dtype.kind == "O":
            is_total |= _find_labelled_rows(raw, name, name in [*leading[:1], *key_columns])
    if len(raw) > 2 and not is_total.any():
        # An unlabelled total has a blank in a column that every other row fills.
        blank = np.flatnonzero(raw.data.iloc[-1].isna())
        if any(raw.data.iloc[:-1, index].notna().all() for index in blank):
            is_total[-1] = _equals_column_sums(raw, 0, len(raw) - 1, require_all=True)
    return is_total


def _find_labelled_rows(raw: RawTable, name: str, is_key: bool) -> np.ndarray:
    text = raw.text(name)
    pattern = rf"(?:^|\s)(?:{TOTAL_PATTERN}|{STATISTIC_PATTERN})(?:$|[\s:(])"
    # Arrow is called directly: pandas would run this pattern in Python.
    matches = pc.match_substring_regex(pa.array(text), pattern, ignore_case=True)
    rows = np.flatnonzero(matches.fill_null(False))
    is_total = np.zeros(len(raw), bool)
    if not 0 < len(rows) <= MAX_SUBTOTAL_COUNT:
        return is_total
    labels = text.iloc[rows].str.lower().str.rstrip(": ")
    is_unique = ~labels.duplicated(keep=False).to_numpy()
    footer = np.arange(len(raw) - len(rows), len(raw)) == rows
    footer &= rows >= len(raw) - FOOTER_ROW_COUNT
    is_total[rows] = is_unique & (
        ((is_key | footer) & labels.str.fullmatch(f"(?:{TOTAL_PATTERN})").to_numpy(bool))
        | (is_key & footer & labels.str.fullmatch(f"(?:{STATISTIC_PATTERN})").to_numpy(bool))
    )
    # Labels such as "North total" are subtotals if one of them has the sums of its block.
    is_subtotal = labels.str.contains(rf"(?:^|\s)(?:{TOTAL_PATTERN})(?:$|[\s:(])").to_numpy(bool)
    subtotals = rows[is_subtotal]
    blocks = list(zip([0, *(subtotals + 1)], subtotals, strict=False))[:20]
    if any(_equals_column_sums(raw, start, row, require_all=False) for start, row in blocks):
        is_total[subtotals] = True
    return is_total


def _equals_column_sums(raw: RawTable, start: int, row: int, *, require_all: bool) -> bool:
    """Whether `row` holds the sums of rows `start` to `row - 1`, in all or any numeric columns."""
    has_evidence = False
    last = pd.to_numeric(raw.data.iloc[row].astype(str), errors="coerce").to_numpy(float)
    for index in np.flatnonzero(np.isfinite(last)):
        values = pd.to_numeric(raw.data.iloc[start:row, index], errors="coerce").dropna()
        if np.isclose(values.sum(), last[index]):
            has_evidence |= bool((values != 0).sum() > 1)
        elif require_all:
            return False
    return has_evidence
