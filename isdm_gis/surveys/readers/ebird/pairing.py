"""Finding a download's two files, and refusing two that do not belong together.

A checklist in the sampling file is a zero unless the observation file has a row for it, so a
sampling file that covers more than the observation file makes false zeros.
"""

import re

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.surveys.io.archives import Member
from isdm_gis.surveys.io.tsv import TsvFile
from isdm_gis.surveys.readers.ebird.schema import RELEASE_MARKER_COLUMNS

RELEASE = re.compile(r"rel([A-Z][a-z]{2}-\d{4})")
# A stretch with no observation is a gap when this many checklists there should have had one.
# It matters when this many of those have passed the filters.
MIN_EXPECTED_IN_GAP, MIN_EXPECTED_AMONG_KEPT = 15, 4
EDGE_REPORT_COUNT = 10
ARRIVAL_MARGIN_DAYS = 31
# So many taxa cannot all be out of range or out of season.
MIN_TAXA_IN_FULL_DOWNLOAD = 30


def find_file(members: list[Member], sampling: bool) -> Member | None:
    """The observation file, or the sampling file, among those of an archive or a directory."""
    matches = [
        member
        for member in members
        if re.fullmatch(r"(?i).*ebd.*\.txt", member.name)
        and ("sampling" in member.name.lower()) == sampling
        and not re.search(r"(?i)_(unvetted|provisional)\.txt", member.name)
    ]
    if len(matches) > 1:
        raise InputError(
            f"there are several eBird files, {format_names(m.name for m in matches)}. Give one."
        )
    return matches[0] if matches else None


def make_mismatch_error(observations: TsvFile, sampling: TsvFile, evidence: str) -> InputError:
    return InputError(
        f"{observations.name} and {sampling.name} are not of one download: {evidence}. Together "
        "they would make false zeros. Use both files of one download, or filter by the region "
        "and years that both cover. If they do belong together, set same_download = true "
        "(--same-download)."
    )


def check_releases(observations: TsvFile, sampling: TsvFile) -> None:
    releases = [RELEASE.search(file.name) for file in (observations, sampling)]
    if releases[0] and releases[1] and releases[0][1] != releases[1][1]:
        evidence = f"they are of the releases {releases[0][1]} and {releases[1][1]}"
        raise make_mismatch_error(observations, sampling, evidence)
    for header in RELEASE_MARKER_COLUMNS:
        if (observations.position(header) is None) != (sampling.position(header) is None):
            evidence = f"only one has the column {header}, so they are of different releases"
            raise make_mismatch_error(observations, sampling, evidence)


def check_coverage(
    observations: TsvFile,
    sampling: TsvFile,
    checklists: pd.DataFrame,
    reported: np.ndarray,
    kept: np.ndarray,
    taxa: int,
) -> None:
    """Refuse `kept` checklists from regions or dates in which none is `reported` in observations.

    For a few species such a gap may be their range or season. It then passes, with a notice, if
    the two files bear the names that eBird gives to one download.
    """
    if reported.sum() < EDGE_REPORT_COUNT:
        return
    gap = _find_region_gap(checklists, reported, kept) or _find_date_gap(checklists, reported, kept)
    if not gap:
        return
    named_as_one = sampling.name.replace("_sampling", "") == observations.name
    if not (named_as_one and RELEASE.search(sampling.name) and taxa < MIN_TAXA_IN_FULL_DOWNLOAD):
        raise make_mismatch_error(observations, sampling, gap)
    emit_notice(
        f"{observations.name}: {gap}. They count as zeros, as the two files are of one download."
    )


def _find_region_gap(checklists: pd.DataFrame, reported: np.ndarray, kept: np.ndarray) -> str:
    """A download is of one county, state or country."""
    for level in ("county", "state", "country"):
        codes, names = checklists[level].cat.codes.to_numpy(), checklists[level].cat.categories
        code = codes[reported].max()
        if code >= 0 and (codes[reported] == code).all():
            elsewhere = (codes != code) & (codes >= 0)
            if _is_gap(elsewhere * reported[codes == code].mean(), kept):
                others = (kept & elsewhere).sum()
                return f"every observation is from {names[code]}, but {others:,} checklists are not"
    return ""


def _find_date_gap(checklists: pd.DataFrame, reported: np.ndarray, kept: np.ndarray) -> str:
    for column, sign, phrase in (
        ("date", 1, "dated after"),
        ("date", -1, "dated before"),
        ("edited", 1, "entered or edited after"),
    ):
        dates = checklists[column].to_numpy("datetime64[D]")
        days = sign * dates.astype(np.int64)
        last = days[reported].max()
        beyond = days > last
        if not _is_gap(beyond, kept):
            continue
        covered = (days >= days[reported].min()) & (days <= last)
        matches = _is_gap(beyond * _compute_edge_rate(days[covered], reported[covered]), kept)
        if column == "date":
            month = dates.astype("datetime64[M]").astype(np.int64) % 12
            made = np.bincount(month[covered], minlength=12)
            rates = np.bincount(month[reported], minlength=12) / np.maximum(made, 1)
            matches |= _is_gap(rates[month] * (days > last + ARRIVAL_MARGIN_DAYS), kept)
        if matches:
            edge, others = np.datetime64(int(sign * last), "D"), (kept & beyond).sum()
            return f"no observation is {phrase} {edge}, but {others:,} checklists are"
    return ""


def _is_gap(probabilities: np.ndarray, kept: np.ndarray) -> bool:
    """`chances` are of a report on each checklist of a stretch that has none, and 0 elsewhere."""
    return bool(
        probabilities.sum() >= MIN_EXPECTED_IN_GAP
        and probabilities[kept].sum() >= MIN_EXPECTED_AMONG_KEPT
    )


def _compute_edge_rate(days: np.ndarray, reported: np.ndarray) -> float:
    """How often checklists report up to the last day; 0 if reports tail off, as migrants' do."""
    edge = days >= np.partition(days[reported], -EDGE_REPORT_COUNT)[-EDGE_REPORT_COUNT]
    rate, overall = reported[edge].mean(), reported.mean()
    return float(min(rate, overall)) if rate >= overall / 2 else 0.0
