"""A source's sites as a dynamic model takes them: every location in every year."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.covariates.extract import CovariateExtractor, drop_coordinate_names
from isdm_gis.covariates.recipes import get_record_requirements, list_yearly_covariates
from isdm_gis.model.data import SourceData
from isdm_gis.model.formula import YEAR
from isdm_gis.modeling.inputs import MAX_RECORDS
from isdm_gis.modeling.sites import Sites


@dataclass(frozen=True, eq=False)
class History:
    """`table` has the covariates of each location in each of `years`, in that order.

    `row` is each surveyed site's row of it, and `nearest` each row's surveyed site of the nearest
    year at its location.
    """

    table: pd.DataFrame
    years: Sequence[int]
    row: np.ndarray
    nearest: np.ndarray

    def get_rows(self, sites: np.ndarray, year: int | None) -> pd.DataFrame:
        """The covariates of the locations of `sites` in `year`."""
        assert year is not None
        first_rows = self.row[sites] // len(self.years) * len(self.years)
        return self.table.iloc[first_rows + year - self.years[0]]


def build_history(sites: Sites, years: Sequence[int], extractor: CovariateExtractor) -> History:
    """A year with no survey takes its own yearly layers, and the nearest year's other values."""
    source, year_count = sites.source, len(years)
    first_record = np.unique(source.site, return_index=True)[1]
    codes = first_record if sites.location is None else sites.location[first_record]
    location, labels = pd.factorize(codes)
    if (row_count := len(labels) * year_count) > MAX_RECORDS:
        raise InputError(
            f"a dynamic model follows its {len(labels):,} sites through {year_count} years, which "
            f"is {row_count:,} states, and the limit is {MAX_RECORDS:,}. Thin it, or keep "
            "fewer years."
        )
    offset = pd.to_numeric(source.sites[YEAR]).to_numpy().astype(int) - years[0]
    row = location * year_count + offset
    # Locations lie so far apart on this axis that the nearest key is always of the same one.
    keys = pd.Series(np.arange(len(row)), 2 * location * year_count + offset).sort_index()
    all_locations, all_offsets = np.divmod(np.arange(row_count), year_count)
    nearest = keys.reindex(
        2 * all_locations * year_count + all_offsets, method="nearest"
    ).to_numpy()
    table = source.sites.iloc[nearest].reset_index(drop=True)
    table[YEAR] = all_offsets + years[0]
    missed = np.flatnonzero(row[nearest] != np.arange(row_count))
    if len(missed) and (yearly := list_yearly_covariates(list(table), extractor.recipes)):
        records = first_record[nearest[missed]]
        rows = sites.records.covariates.iloc[records].assign(**{YEAR: table[YEAR].array[missed]})
        points = sites.records.points and sites.records.points[records]
        with suppress_notices():
            values = extractor.extract_at_records(yearly, rows, points, source.settings.support)
        table.update(values.set_axis(missed).astype(table[yearly].dtypes))
    return History(table, years, row, nearest)


def expand_years(sites: Sites, years: Sequence[int], extractor: CovariateExtractor) -> Sites:
    """With a site for each location and year. A year with no survey has a record with no trials."""
    source = sites.source
    with add_error_context(f"source '{source.name}'"):
        history = build_history(sites, years, extractor)
    missed = np.setdiff1d(np.arange(len(history.table)), history.row, assume_unique=True)
    first_record = np.unique(source.site, return_index=True)[1]
    site = np.r_[history.row[source.site], missed]
    order = np.argsort(site, kind="stable")
    records = np.r_[np.arange(len(source.site)), first_record[history.nearest[missed]]]
    padded, is_real = source.take_records(records[order]), order < len(source.site)
    padded = replace(
        padded,
        sites=history.table,
        site=site[order],
        detections=padded.detections * is_real,
        trials=padded.trials * is_real,
        year_count=len(years),
    )
    if len(missed) and (names := _list_varying_columns(padded, extractor)):
        emit_notice(
            f"'{source.name}': a site's {format_names(names)} changes between years. In the "
            f"{len(missed):,} site-years with no survey it takes that of the nearest surveyed year."
        )
    return Sites(padded, sites.places and sites.places[history.nearest], sites.records)


def validate_resurveys(sources: Sequence[SourceData]) -> None:
    year_counts = (s.is_visited.reshape(-1, s.year_count).sum(axis=1) for s in sources)
    if all(counts.max() == 1 for counts in year_counts):
        raise InputError(
            "no site was surveyed in more than one year, so nothing shows colonization or "
            "extinction. Name the column that identifies a site in every year with the key 'site', "
            "or fit a trend with a year term instead."
        )


def _list_varying_columns(source: SourceData, extractor: CovariateExtractor) -> list[str]:
    """The covariates that come from the records, and change between years at some location."""
    names = drop_coordinate_names(list(source.sites), extractor.projected_crs is not None)
    return [
        name
        for name in names
        if {*get_record_requirements([name], extractor.recipes).columns} - {YEAR}
        and (
            (runs := source.sites[name].to_numpy().reshape(-1, source.year_count)) != runs[:, :1]
        ).any()
    ]
