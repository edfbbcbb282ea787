"""A table or point layer as a source, with timestamps converted to local time."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from isdm_gis.surveys.io.columns import (
    RawTable,
    extract_hours,
    make_calendar_columns,
    read_dates,
    read_times,
    read_utc_offsets,
)
from isdm_gis.surveys.io.coordinates import read_points
from isdm_gis.surveys.operations.filter import apply_filters
from isdm_gis.surveys.readers.tabular.layouts import (
    expand_visits,
    find_species_names,
    find_visit_columns,
    make_outcome,
    match_species_rows,
    pivot_species,
    read_species_columns,
    read_valid_results,
)
from isdm_gis.surveys.readers.tabular.rows import drop_flagged_rows, find_total_rows, flag_absences
from isdm_gis.surveys.settings import TableSettings
from isdm_gis.surveys.table import Ledger, Outcome, SurveyTable

DATE_NAMES = ("date", "observation_date", "eventDate", "survey_date", "observed_on")
TIME_NAMES = ("start_time", "time_observations_started", "time")


def compute_local_shifts(
    raw: RawTable, name: str, timestamps: pd.DatetimeIndex | None, settings: TableSettings
) -> np.ndarray:
    """The hours to add to each value of the column `name` to get local time; 0 without an offset.

    `timestamps` are the column's naive dates and times, or None if the dates are unknown.
    """
    offsets = read_utc_offsets(raw, name)
    if np.isnan(offsets).all():
        return np.zeros(len(raw))
    zones = None if timestamps is None else _find_zones(raw, settings)
    if timestamps is None or zones is None:
        return np.nan_to_num(_infer_local_offsets(raw, name, offsets) - offsets)
    instants = timestamps - pd.to_timedelta(offsets, unit="h")
    shifts = np.zeros(len(raw))
    for zone, rows in zones.groupby(zones).indices.items():
        local = instants[rows].tz_localize("UTC").tz_convert(str(zone)).tz_localize(None)
        shifts[rows] = (local - timestamps[rows]) / pd.Timedelta(hours=1)
    return np.nan_to_num(shifts)


def _find_zones(raw: RawTable, settings: TableSettings) -> pd.Series | None:
    """Each row's IANA time zone, or None without geographic coordinates."""
    from tzfpy import get_tz

    locations = None
    with suppress(InputError):  # reported later, if the model needs coordinates
        locations = read_points(raw, settings.x, settings.y, settings.crs)
    if locations is None or locations.crs.is_engineering:
        return None
    degrees = locations.to_crs(LONGITUDE_LATITUDE)
    codes, points = pd.factorize((degrees.x + 180) % 360 - 180 + 1j * degrees.y)
    names = [get_tz(point.real, point.imag) or None for point in points]
    zones = pd.Series(np.array([*names, None], object)[codes])
    return zones.fillna(zones.mode().iloc[0]) if zones.notna().any() else None


def _infer_local_offsets(raw: RawTable, name: str, offsets: np.ndarray) -> np.ndarray:
    """Without coordinates, a nonzero offset is local, and UTC values take the only such offset."""
    local_offsets = np.unique(offsets[np.abs(offsets) > 0])
    if not (is_utc := offsets == 0).any():
        return offsets
    if len(local_offsets) > 1:
        raw.raise_for_rows(
            is_utc,
            name,
            "The column mixes UTC with several offsets, so the local time is unknown. Add "
            "coordinates and dates, or write every value in local time.",
        )
    offset = local_offsets[0] if len(local_offsets) else 0.0
    emit_notice(
        f"{raw.path.name}: local time needs coordinates and dates, so the UTC values of "
        f"'{name}' are read at UTC{offset:+g}."
    )
    return np.where(is_utc, offset, offsets)


def read_table_source(
    name: str,
    raw: RawTable,
    settings: TableSettings,
    species: Sequence[str],
    columns: Collection[str],
) -> SurveyTable:
    """Filter a table and work out each species' results. `columns` are those the model needs."""
    raw = _apply_parse_settings(raw, settings)
    survey = SurveyTable(
        raw,
        Ledger(name, len(raw)),
        presence_only=settings.presence_only,
        single_season=settings.year is False,
    )
    visits = {} if settings.presence_only else find_visit_columns(raw, settings, columns)
    keys = [key for key in (*settings.site, *settings.survey) if raw.find(key)]
    survey = survey.drop(find_total_rows(raw, keys), "filter", "a row of totals")
    if visits:
        survey = expand_visits(survey, visits)
    raw = _add_calendar_columns(survey.raw, settings, columns)
    if settings.presence_only or settings.species_column:
        raw = flag_absences(raw, settings)
    survey = replace(survey, raw=raw)
    if settings.presence_only:
        return drop_flagged_rows(_add_presences(survey, settings, species), settings)
    if settings.species_column:
        survey, results = pivot_species(survey, settings, species, columns)
    else:
        survey = apply_filters(survey, settings)
        results = read_species_columns(survey, settings, species)
    outcomes = {
        species_name: make_outcome(survey.raw, settings, matches)
        for species_name, matches in results.items()
    }
    site = survey.raw.data.index.to_numpy() if visits else None
    return drop_flagged_rows(replace(survey, outcomes=outcomes, site=site), settings)


def count_records(raw: RawTable, settings: TableSettings, columns: Collection[str]) -> int:
    """The records of an unfiltered table, without expanding it. `{species}` counts every visit."""
    if not find_visit_columns(raw, settings, columns):
        return len(raw)
    names = settings.detections or settings.counts
    if settings.blank == "zero" or any("{" in name for name in names):
        return len(raw) * len(names)
    raw = _apply_parse_settings(raw, settings)
    return sum(int((~raw.blank(name)).sum()) for name in names)


def _apply_parse_settings(raw: RawTable, settings: TableSettings) -> RawTable:
    missing = tuple(map(str, settings.missing or ()))
    return replace(
        raw, decimal=settings.decimal, missing=missing, check_missing_codes=settings.missing != ()
    )


def _add_calendar_columns(
    raw: RawTable, settings: TableSettings, columns: Collection[str]
) -> RawTable:
    """Derive date, year, day and time. Columns that no key names never replace the table's own."""
    requested = {name.casefold() for name in [*columns, *settings.keep]}
    requested |= {"year"} if settings.years or (settings.site and settings.year is None) else set()
    absent_columns = {name for name in requested if not raw.find(name)}
    absent_columns -= {"year"} if settings.year else set()
    derived, dates = {}, None
    if date := settings.date or raw.find(*DATE_NAMES):
        try:
            dates = read_dates(raw, date, settings.date_format)
        except InputError:
            day_numbers = raw.text(date).dropna().str.fullmatch(r"[-\d]{1,3}([.,]\d*)?").all()
            needed = settings.season or (absent_columns & {"year", "day"} and not day_numbers)
            if settings.date or settings.date_format or needed:
                raise
    elif settings.date_format:
        raise InputError("'date_format' needs a column of dates. Name it with the key 'date'.")
    has_time = np.zeros(len(raw), bool) if dates is None else extract_hours(dates) > 0
    if date and dates is not None and has_time.any():  # a date alone has no time
        has_time |= np.isfinite(read_utc_offsets(raw, date))
        dates += pd.to_timedelta(compute_local_shifts(raw, date, dates, settings), unit="h")
        if settings.date or not raw.find("time"):
            derived["time"] = np.where(has_time, extract_hours(dates), np.nan)
    clock = _find_time_column(raw, settings, "time" in absent_columns - derived.keys())
    if clock and not (clock == date and "time" in derived and has_time.all()):
        derived["time"], day_shifts = _read_local_times(raw, clock, dates, settings)
        if dates is not None and not has_time.any():
            dates += pd.to_timedelta(day_shifts, unit="D")
    if dates is not None:
        calendar = make_calendar_columns(dates).items()
        derived |= {k: v for k, v in calendar if settings.date or k == "date" or not raw.find(k)}
    if settings.year:
        derived["year"] = raw.column(settings.year)
    return raw.with_columns(derived)


def _find_time_column(raw: RawTable, settings: TableSettings, is_required: bool) -> str | None:
    """`start_time`, or a column with a usual name that is required or holds valid clock times."""
    clock = settings.start_time or raw.find(*TIME_NAMES)
    if settings.start_time or is_required or not clock:
        return clock
    if raw.find("time") in (None, clock):
        with suppress(InputError):
            if raw.column(clock).head(100).astype(str).str.contains(":").any():
                read_times(raw, clock)
                return clock
    return None


def _read_local_times(
    raw: RawTable, name: str, dates: pd.DatetimeIndex | None, settings: TableSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Local hours after midnight, and the days that the conversion adds to `dates`."""
    hours = read_times(raw, name)
    has_offset = np.isfinite(read_utc_offsets(raw, name))
    if not has_offset.any():
        return hours, np.zeros(len(raw))
    timestamps = None if dates is None else dates.normalize() + pd.to_timedelta(hours, unit="h")
    has_own_dates = False
    with suppress(InputError):  # the column may hold times alone
        timestamps, has_own_dates = read_dates(raw, name), True
    days, hours = np.divmod(hours + compute_local_shifts(raw, name, timestamps, settings), 24)
    return hours, np.nan_to_num(days) * (not has_own_dates)


def _add_presences(
    survey: SurveyTable, settings: TableSettings, species: Sequence[str]
) -> SurveyTable:
    """Each row is one record. A 0 implies no survey, so it is dropped and not taken as absence."""
    listed = find_species_names(survey, settings, species) if settings.species_column else {}
    survey = apply_filters(survey, settings)
    if settings.species_column:
        results = {}
        for species_name, names in listed.items():
            rows = match_species_rows(survey.raw, settings, names)
            subset = read_valid_results(survey.raw.take(rows), settings)
            results[species_name] = np.full((len(survey), subset.shape[1]), np.nan)
            # The name alone is a presence: specimens often have no count.
            results[species_name][rows] = np.where(
                np.isnan(subset).all(axis=1, keepdims=True), 1, subset
            )
    else:
        results = read_species_columns(survey, settings, species)
    outcomes = {}
    for species_name, matches in results.items():
        counts, stated = np.nansum(matches, axis=1), ~np.isnan(matches).all(axis=1)
        outcome = Outcome((counts > 0).astype(np.int8), stated.astype(np.int8), counts)
        outcomes[species_name] = outcome.exclude(
            stated & (counts == 0), "filter", "a record of absence"
        )
    return replace(survey, outcomes=outcomes)
