"""The North American Breeding Bird Survey as a source: one row a stop of a run, zero-filled."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.archives import open_members, wrap_archive_errors
from isdm_gis.surveys.io.columns import (
    TEXT,
    RawTable,
    convert_hhmm_to_hours,
    downcast_integers,
    make_calendar_columns,
    normalize_name,
)
from isdm_gis.surveys.io.coordinates import read_points
from isdm_gis.surveys.io.tables import WORKBOOKS, open_table, parse_text
from isdm_gis.surveys.operations.filter import apply_filters
from isdm_gis.surveys.readers.bbs.stops import HEADERS, ROUTE_KEY, STOPS, locate_stops
from isdm_gis.surveys.settings import BbsSettings
from isdm_gis.surveys.table import Ledger, Outcome, SurveyTable, find_listed_species

RUN_KEY = [*ROUTE_KEY, "rpid", "year"]
STOP_COLUMNS = [f"Stop{stop}" for stop in range(1, STOPS + 1)]
STANDARD_PROTOCOL = 101
MINUTES_PER_STOP = 3.0
MAX_LISTED_CODES = 20
# Of the species that the weather file totals, which include the migrants kept in another file.
MIN_COMPLETE_FRACTION = 0.9


def read_aou_codes(settings: BbsSettings, species: Sequence[str]) -> dict[str, set[int]]:
    """The codes of every name in the species list, and of the codes that `species` go by.

    A species' name covers its subspecies groups, such as "(Myrtle Warbler) Yellow-rumped Warbler".
    """
    codes: dict[str, set[int]] = defaultdict(set)
    if settings.species_list:
        raw = _open_list(settings.species_list)
        columns = [
            raw.text(name).fillna("") for name in ("English_Common_Name", "Genus", "Species")
        ]
        for code, english, genus, epithet in zip(raw.read_integers("AOU"), *columns, strict=True):
            names = [english, re.sub(r"^\(.*\) ", "", english), f"{genus} {epithet}"]
            if re.fullmatch(r"\w+ \w+", epithet):
                names.append(f"{genus} {epithet.split()[0]}")
            for name in names:
                codes[name].add(int(code))
    value = [
        name
        for species_name in species
        for name in settings.names_of(species_name)
        if name.isdecimal()
    ]
    if not codes and not value:
        raise InputError(
            "the BBS knows species by their AOU codes. Give its SpeciesList file (the key "
            "'species_list', or --species-list), or each code, as names = "
            '{ "Wood Thrush" = 7550 } or --species "Wood Thrush=7550".'
        )
    return {**codes, **{name: {int(name)} for name in value}}


def get_codes(names: Sequence[str], codes: dict[str, set[int]]) -> set[int]:
    requested = set(map(normalize_name, names))
    return {
        code
        for name, subset in codes.items()
        if normalize_name(name) in requested
        for code in subset
    }


def _report_unlisted_codes(
    counted: set[int], codes: Mapping[str, set[int]], wanted: Mapping[str, set[int]], path: Path
) -> None:
    """After a taxonomic change, a species' records may be under codes that the list lacks."""
    listed = {code: name for name, subset in reversed(list(codes.items())) for code in subset}
    requested = set().union(*wanted.values())
    unlisted = sorted(counted - listed.keys() - requested)
    if not unlisted:
        return
    # AOU codes follow taxonomic order, so the nearest listed code suggests the taxon.
    nearest = {code: min(listed, key=lambda other: abs(other - code)) for code in unlisted}
    unlisted.sort(key=lambda code: nearest[code] not in requested)
    described = [f"{code} (nearest: {nearest[code]}, {listed[nearest[code]]})" for code in unlisted]
    omitted = len(described) - MAX_LISTED_CODES
    emit_notice(
        f"the counts hold AOU codes that {path.name} lacks: "
        f"{', '.join(described[:MAX_LISTED_CODES])}"
        f"{f' and {omitted} more' if omitted > 0 else ''}. They count for no species. If one "
        'belongs to yours, list all its codes, as names = { "NAME" = [4880, 4882] } or '
        '--species "NAME=4880,4882".'
    )


def _open_list(path: Path) -> RawTable:
    """SpeciesList.csv, or the older SpeciesList.txt, whose dashes give its columns' widths."""
    if path.suffix.lower() == ".txt":
        text = path.read_text("latin-1")
        if rule := re.search(r"^-+ -+ -.*", text, re.MULTILINE):
            header = text.count("\n", 0, rule.start())
            cells = pd.read_fwf(
                io.StringIO(text),
                colspecs=[dashes.span() for dashes in re.finditer("-+", rule[0])],
                skiprows=header - 1,
                skip_blank_lines=False,
                dtype=TEXT,
            )
            cells.index += header + 1
            return RawTable(cells.iloc[1:].dropna(how="all"), path)
    return open_table(path)


def read_bbs(name: str, settings: BbsSettings, species: Sequence[str]) -> SurveyTable:
    codes = read_aou_codes(settings, species)
    requested = {
        species_name: get_codes(settings.names_of(species_name), codes) for species_name in species
    }
    rows, counts = _read_counts(settings.path, set().union(*requested.values()))
    runs, full = _select_accepted_runs(name, _read_single_table(settings.weather), rows)
    counted = set(rows["aou"].unique().tolist())
    valid = [valid for valid, subset in codes.items() if subset & counted] or list(
        map(str, counted)
    )
    if full and settings.species_list:  # then a listed species that nobody detected is all zeros
        valid += [
            species_name
            for species_name in species
            if requested[species_name] and species_name not in settings.names
        ]
    if settings.species_list:
        _report_unlisted_codes(counted, codes, requested, settings.species_list)
    matches = find_listed_species(species, settings, valid, settings.path.name)

    routes = _read_routes(_read_single_table(settings.routes))
    route = _find_key_rows(_read_keys(runs.raw, ROUTE_KEY), routes)
    runs = runs.drop(route < 0, "routes", f"its route is not in {settings.routes.name}")
    in_use, route = np.unique(route[route >= 0], return_inverse=True)
    routes = routes.iloc[in_use]
    x, y = locate_stops(settings, routes)[:, route].reshape(2, -1)

    run = _find_key_rows(counts[RUN_KEY], _read_keys(runs.raw, RUN_KEY))
    outcomes = {
        species_name: _zero_fill_counts(
            counts, np.where(counts["aou"].isin(requested[species_name]), run, -1), len(runs)
        )
        for species_name in matches
    }
    stops = _make_stop_table(runs.raw, routes.iloc[route]).assign(longitude=x, latitude=y)
    survey = SurveyTable(
        RawTable(stops, settings.weather),
        runs.ledger.times(STOPS, f"stops, {STOPS} a run"),
        outcomes,
        Points(x, y, LONGITUDE_LATITUDE),
        site=(route[:, None] * STOPS + np.arange(STOPS)).ravel(),
    )
    reason = "the stop has no known place; only stop 1 is at a route's start"
    return apply_filters(survey.drop(np.isnan(x), "stops", reason), settings)


def _read_tables(path: Path) -> Iterator[RawTable]:
    """The tables in a file, an archive or a directory."""
    if path.suffix.lower() in WORKBOOKS:
        yield open_table(path)
        return
    with open_members(path) as members:
        tables = [member for member in members if member.name.lower().endswith(".csv")] or members
        tables = [member for member in tables if "fifty" in member.name.lower()] or tables
        with track_progress(f"Reading {path.name}", sum(member.size for member in tables)) as bar:
            for member in tables:
                with wrap_archive_errors(member.name):
                    content = member.stream.read()
                yield parse_text(content, Path(member.name))
                bar.advance(member.size)


def _read_single_table(path: Path) -> RawTable:
    tables = list(_read_tables(path))
    if len(tables) != 1:
        held = format_names(raw.path.name for raw in tables) or "nothing"
        raise InputError(f"{path.name} holds {held}. Give the one file that is meant.")
    return tables[0]


def _read_keys(raw: RawTable, names: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({name: raw.read_integers(*HEADERS.get(name, [name])) for name in names})


def _find_key_rows(keys: pd.DataFrame, among: pd.DataFrame) -> np.ndarray:
    """The position in `among`, whose keys are distinct, of each row of `keys`; or -1."""
    valid = pd.MultiIndex.from_frame(among[keys.columns])
    return valid.get_indexer(pd.MultiIndex.from_frame(keys))


def _read_counts(path: Path, codes: set[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The run and species of every row, and with them the counts of the rows with these codes."""
    rows, counts = [], []
    for raw in _read_tables(path):
        if raw.find("Count10") and not raw.find("Stop1"):
            raise InputError(
                f"{raw.path.name} has sums of ten stops (Count10 to Count50), not stops. Give "
                "the 50-stop data: 50-StopData.zip, or one of its files, such as fifty7.csv."
            )
        rows.append(_read_keys(raw, [*RUN_KEY, "aou"]))
        chosen = np.flatnonzero(rows[-1]["aou"].isin(codes))
        part, individuals = raw.take(chosen), {}
        for stop in STOP_COLUMNS:
            individuals[stop] = part.numbers(stop)
            invalid = (individuals[stop] < 0) | (individuals[stop] % 1 > 0)
            part.raise_for_rows(invalid, stop, "Counts must be whole numbers, 0 or more.")
        counts.append(rows[-1].iloc[chosen].assign(**individuals))
    if not rows:
        raise InputError(f"{path.name} holds no file. Give the 50-stop data.")
    return pd.concat(rows), pd.concat(counts).drop_duplicates()


def _select_accepted_runs(
    name: str, weather: RawTable, rows: pd.DataFrame
) -> tuple[SurveyTable, bool]:
    """The runs that meet the survey's rules and were entered by stop: only they imply zeros.

    With them, whether the counts are known to hold all the species that were seen.
    """
    keys = _read_keys(weather, RUN_KEY)
    entered = rows.value_counts(RUN_KEY).reset_index()
    unmatched = entered["count"][_find_key_rows(entered[RUN_KEY], keys.drop_duplicates()) < 0].sum()
    companion = Ledger(f"{name} counts", len(rows), "rows of counts")
    companion = companion.add_drop(unmatched, "runs", f"its run is not in {weather.path.name}")
    taxa = np.append(entered["count"], 0)[_find_key_rows(keys, entered)]
    runs = SurveyTable(weather, Ledger(name, len(weather), "runs", companion=companion))
    masks = {
        "run not accepted (RunType is not 1)": weather.numbers("RunType") != 1,
        "not the standard protocol (RPID is not 101)": keys["rpid"].to_numpy() != STANDARD_PROTOCOL,
        "run without stop-level counts": taxa == 0,
        "a second row of the same run": keys.duplicated().to_numpy(),
    }
    runs = runs.drop_each({("runs", reason): mask for reason, mask in masks.items()})
    expected = np.nansum(_read_optional_numbers(weather, "TotalSpp")[taxa > 0])
    if taxa.sum() < expected / 2:
        emit_notice(
            f"the counts hold {taxa.sum() / expected:.0%} of the species that "
            f"{weather.path.name} says were seen. If rows were removed from them, the runs "
            "left with none are lost, and their zeros too. Give the 50-stop file whole."
        )
    return runs, bool(0 < expected <= taxa.sum() / MIN_COMPLETE_FRACTION)


def _read_routes(raw: RawTable) -> pd.DataFrame:
    start = read_points(raw)
    routes = _read_keys(raw, ROUTE_KEY).assign(
        longitude=start.x, latitude=start.y, route_type=_read_optional_numbers(raw, "RouteTypeID")
    )
    return routes.drop_duplicates(ROUTE_KEY)


def _read_optional_numbers(raw: RawTable, name: str) -> np.ndarray:
    return raw.numbers(name) if raw.find(name) else np.full(len(raw), np.nan)


def _zero_fill_counts(counts: pd.DataFrame, run: np.ndarray, runs: int) -> Outcome:
    """Sum the rows whose `run` is not -1. A blank stop is unknown unless another row has birds."""
    values = counts[STOP_COLUMNS].to_numpy(np.float32)[run >= 0]
    individuals, blank = np.zeros((runs, STOPS), np.float32), np.zeros((runs, STOPS), bool)
    np.add.at(individuals, run[run >= 0], np.nan_to_num(values))
    np.logical_or.at(blank, run[run >= 0], np.isnan(values))
    outcome = Outcome.from_counts(individuals.ravel())
    unknown = (blank & (individuals == 0)).ravel()
    return (
        outcome.exclude(unknown, "missing", "the stop's count is blank")
        if unknown.any()
        else outcome
    )


def _make_stop_table(weather: RawTable, routes: pd.DataFrame) -> pd.DataFrame:
    """One row a stop. Its time lies evenly between the run's start and its end."""
    runs = _read_keys(weather, [*ROUTE_KEY, "year"])
    parts = {part: weather.numbers(part) for part in ("Year", "Month", "Day")}
    dates = make_calendar_columns(pd.to_datetime(pd.DataFrame(parts), errors="coerce"))
    start, end = (
        convert_hhmm_to_hours(_read_optional_numbers(weather, name))
        for name in ("StartTime", "EndTime")
    )
    pace = np.where(end > start, end - start - MINUTES_PER_STOP / 60, np.nan) / (STOPS - 1)
    label = runs["country"].astype(TEXT).str.cat(runs.drop(columns="country").astype(TEXT), sep="-")
    runs = runs.assign(
        date=dates["date"],
        day=dates["day"],
        observer_id=downcast_integers(_read_optional_numbers(weather, "ObsN")),
        wind=_read_optional_numbers(weather, "StartWind"),
        sky=_read_optional_numbers(weather, "StartSky"),
        route_type=routes["route_type"].to_numpy(),
    )
    run, stop = np.divmod(np.arange(len(runs) * STOPS), STOPS)
    suffixes = pd.array([f"-{number}" for number in range(1, STOPS + 1)], TEXT)
    stops = runs.iloc[run].set_axis(weather.data.index[run])
    stops.insert(0, "survey_id", label.array[run] + suffixes[stop])
    stops.insert(4, "stop", stop + 1)
    return stops.assign(
        time=(start[run] + np.where(stop > 0, stop * pace[run], 0)).round(6),
        duration=MINUTES_PER_STOP,
        distance=0.0,
        observers=1,
        protocol=pd.Categorical.from_codes(np.zeros(len(run), np.int8), ["BBS"]),
    )
