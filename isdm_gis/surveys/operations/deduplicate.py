"""Surveys that appear in two sources, which must count once."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.geodesy import to_wgs84_geocentric
from isdm_gis.surveys.settings import MemoryTable, SurveySettings, TableSettings
from isdm_gis.surveys.table import SurveyTable

# Of two copies, the one from the more structured survey stays.
PRECEDENCE = {"table": 0, "bbs": 0, "ebird": 1, "gbif": 2}
DISTANCE_TOLERANCE_METRES = 15
TIME_TOLERANCE_MINUTES = 1.5
# Two methods used side by side share point and time, but disagree more often than copies do.
MIN_TIMED_AGREEMENT = 0.9
MIN_UNDATED_DETECTIONS = 5

Pairs = tuple[np.ndarray, np.ndarray]
NO_PAIRS: Pairs = (np.array([], int), np.array([], int))


def drop_duplicates(
    surveys: Mapping[str, SurveyTable], sources: Mapping[str, SurveySettings]
) -> dict[str, SurveyTable]:
    """Drop from each source the surveys that a source of higher precedence also holds."""
    surveys = dict(surveys)
    ranked = sorted(
        (name for name in surveys if not sources[name].distinct),
        key=lambda name: (surveys[name].presence_only, PRECEDENCE[sources[name].format]),
    )
    for first, second in combinations(ranked, 2):
        kept, other = surveys[first], surveys[second]
        if not (shared := kept.outcomes.keys() & other.outcomes.keys()):
            continue
        if _is_same_input(sources[first].path, sources[second].path):
            same_results = _get_result_columns(sources[first]) == _get_result_columns(
                sources[second]
            )
            same = (
                _match_labels(_get_row_keys(kept), _get_row_keys(other))
                if same_results
                else NO_PAIRS
            )
            pairs = dict.fromkeys(shared, same)
        elif other.presence_only:
            pairs = {species: _find_duplicate_presences(kept, other, species) for species in shared}
        else:
            pairs = dict.fromkeys(shared, _find_duplicates(kept, other))
        surveys[second] = _drop_duplicate_pairs(kept, other, pairs)
    return surveys


def _is_same_input(first: Path | MemoryTable, second: Path | MemoryTable) -> bool:
    if isinstance(first, MemoryTable) and isinstance(second, MemoryTable):
        return first.frame.equals(second.frame)
    return isinstance(first, Path) and isinstance(second, Path) and first.samefile(second)


def _get_result_columns(settings: SurveySettings) -> object:
    if not isinstance(settings, TableSettings):
        return settings.format
    return settings.layer, settings.detections or settings.counts, settings.names


def _get_row_keys(survey: SurveyTable) -> pd.DataFrame:
    """What tells apart the records of one file: the line, and the visit or stop within it."""
    cells = survey.raw.data
    parts = {name: cells[name].to_numpy() for name in ("_visit", "survey_id") if name in cells}
    return pd.DataFrame({"line": cells.index, **parts})


def _match_labels(first: pd.DataFrame, second: pd.DataFrame) -> Pairs:
    """Pair rows with equal labels, one to one."""
    names = [name for name in first if name in second]
    iterate_labelled = [
        table.assign(position=np.arange(len(table))).dropna(subset=names)
        for table in (first, second)
    ]
    if not all(iterate_labelled[0][name].isin(iterate_labelled[1][name]).any() for name in names):
        return NO_PAIRS
    left, right = (table.assign(copy=table.groupby(names).cumcount()) for table in iterate_labelled)
    pairs = left.merge(right, on=[*names, "copy"])
    return pairs["position_x"].to_numpy(), pairs["position_y"].to_numpy()


def _find_duplicate_presences(kept: SurveyTable, other: SurveyTable, species: str) -> Pairs:
    """Among a point's surveys of one day, a presence is a copy of one that had the species."""
    outcomes = [survey.outcomes[species] for survey in (kept, other)]
    rows = [np.flatnonzero(outcome.usable & (outcome.detections > 0)) for outcome in outcomes]
    if not all(map(len, rows)):
        return NO_PAIRS
    first, second = _find_duplicates(kept.take(rows[0]), other.take(rows[1]))
    return rows[0][first], rows[1][second]


def _find_duplicates(kept: SurveyTable, other: SurveyTable) -> Pairs:
    if all("checklist_id" in survey.raw.data for survey in (kept, other)):
        labels = [survey.raw.text("checklist_id").to_frame() for survey in (kept, other)]
        if all(ids["checklist_id"].str.fullmatch(r"[SG]\d{6,}").all() for ids in labels):
            return _match_labels(*labels)
    if kept.points is None or other.points is None:
        return NO_PAIRS
    if kept.raw.dates is None or other.raw.dates is None:
        pairs = _match_labels(_make_undated_labels(kept), _make_undated_labels(other))
        agreement, detections = _compute_agreement(kept, other, pairs)
        convincing = agreement == 1 and detections >= MIN_UNDATED_DETECTIONS
        return pairs if convincing else NO_PAIRS
    timed = not other.presence_only and all(_hours(r) is not None for r in (kept, other))
    pairs = _match_point_and_time(kept, other, timed)
    agreement, _ = _compute_agreement(kept, other, pairs)
    if other.presence_only or agreement >= (MIN_TIMED_AGREEMENT if timed else 1):
        return pairs
    emit_notice(
        f"{len(pairs[0]):,} records of '{other.ledger.source}' share their place and day with "
        f"records of '{kept.ledger.source}'. Their results differ, so both are used."
    )
    return NO_PAIRS


def _to_geocentric_metres(survey: SurveyTable) -> np.ndarray:
    assert survey.points is not None
    return to_wgs84_geocentric(survey.points).T


def _make_undated_labels(survey: SurveyTable) -> pd.DataFrame:
    labels = pd.DataFrame(np.rint(_to_geocentric_metres(survey)))
    for name in ("year", "day", "visit"):
        if survey.raw.find(name):
            labels[name] = survey.raw.text(name).str.removesuffix(".0").array
    return labels


def _hours(survey: SurveyTable) -> np.ndarray | None:
    try:
        hours = survey.raw.numbers("time")
    except InputError:
        return None
    return hours if (hours >= 0).any() and not ((hours < 0) | (hours > 24)).any() else None


def _match_point_and_time(kept: SurveyTable, other: SurveyTable, timed: bool) -> Pairs:
    """Pair records of one point and day, and of one start time if `timed`."""
    from scipy.spatial import cKDTree

    def scaled(survey: SurveyTable) -> tuple[np.ndarray, np.ndarray]:
        days = (survey.raw.dates - pd.Timestamp(0)) / pd.Timedelta(days=1)
        minutes = (days.to_numpy() * 24 + (_hours(survey) if timed else 0)) * 60
        points = np.column_stack(
            [
                _to_geocentric_metres(survey) / DISTANCE_TOLERANCE_METRES,
                minutes / TIME_TOLERANCE_MINUTES,
            ]
        )
        valid = np.flatnonzero(np.isfinite(points).all(axis=1))
        return points[valid], valid

    (here, rows), (there, other_rows) = scaled(kept), scaled(other)
    tree = cKDTree(here, balanced_tree=False)
    distance, nearest = tree.query(there, distance_upper_bound=1, workers=-1)
    near = np.isfinite(distance)
    if other.presence_only:
        return rows[nearest[near]], other_rows[near]
    # Visits of one day share a spot in the tree, and are paired in their order.
    _, spot = np.unique(here, axis=0, return_inverse=True) if near.any() else (None, rows)
    first, second = _match_labels(pd.DataFrame(spot), pd.DataFrame(spot[nearest[near]]))
    return rows[first], other_rows[near][second]


def _compute_agreement(kept: SurveyTable, other: SurveyTable, pairs: Pairs) -> tuple[float, int]:
    """Of the pairs with a detection, the share in which both have it, and how many those are."""
    both = either = 0
    for species in kept.outcomes.keys() & other.outcomes.keys():
        here, there = kept.outcomes[species][pairs[0]], other.outcomes[species][pairs[1]]
        made = here.usable & there.usable
        both += int((made & (here.detections > 0) & (there.detections > 0)).sum())
        either += int((made & ((here.detections > 0) | (there.detections > 0))).sum())
    return both / either if either else 1.0, both


def _drop_duplicate_pairs(
    kept: SurveyTable, other: SurveyTable, pairs: Mapping[str, Pairs]
) -> SurveyTable:
    reason = f"also in the source '{kept.ledger.source}'"
    copies = {species: np.zeros(len(other), bool) for species in other.outcomes}
    for species, (first, second) in pairs.items():
        held, copy = kept.outcomes[species][first], other.outcomes[species][second]
        copies[species][second] = held.usable & copy.usable
    copied = np.any(list(copies.values()), axis=0)
    if not copied.any():
        return other
    emit_notice(
        f"{copied.sum():,} records of '{other.ledger.source}' are {reason}, and count once. "
        "If they are separate surveys, set distinct = true for either source."
    )
    outcomes = {
        species: outcome.exclude(copies[species], "duplicate", reason)
        for species, outcome in other.outcomes.items()
    }
    exhausted = copied & ~np.any([outcome.usable for outcome in outcomes.values()], axis=0)
    other = replace(other, outcomes=outcomes)
    return other if exhausted.all() else other.drop(exhausted, "duplicate", reason)
