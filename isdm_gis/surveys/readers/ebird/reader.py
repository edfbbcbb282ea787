"""The eBird Basic Dataset as a source: one row a checklist, zero-filled."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.archives import open_members
from isdm_gis.surveys.io.columns import normalize_name
from isdm_gis.surveys.io.tsv import Field, Selection, TsvFile
from isdm_gis.surveys.operations.filter import apply_filters
from isdm_gis.surveys.readers.ebird.pairing import (
    check_coverage,
    check_releases,
    find_file,
    make_mismatch_error,
)
from isdm_gis.surveys.readers.ebird.schema import (
    CHECKLIST,
    OBSERVATION,
    OBSERVATION_GUARDS,
    UNCOUNTED,
)
from isdm_gis.surveys.settings import Condition, EbirdSettings
from isdm_gis.surveys.table import (
    Ledger,
    Outcome,
    SurveyTable,
    find_listed_species,
    make_empty_table_error,
)

# Other species' rows show which checklists the file covers. A sample of this size is enough.
COVERAGE_SAMPLE_BYTES = 40e6
ABOVE_SPECIES = re.compile(r" sp\.|/| x |\(hybrid\)")
DEFAULT_FILTERS = {
    "protocol": Condition(among=("Stationary", "Traveling")),
    "duration": Condition(above=0, below=300),
    "distance": Condition(below=10),
    "observers": Condition(below=10),
}
REGIONS = ("country", "state", "county")
COLUMNS = [
    *("checklist_id", "longitude", "latitude", "date", "year", "day", "time", "duration"),
    *("distance", "observers", "protocol", "observer_id", "locality_id", *REGIONS),
]
# A shared checklist goes by its group's number, negated to keep it apart from events' numbers.
KEY = pl.coalesce(-pl.col("group"), pl.col("event")).alias("key")


@dataclass(frozen=True)
class Observations:
    """`rows` holds each species' rows and a sample of the others; `taxa` their two names."""

    file: TsvFile
    rows: pl.DataFrame
    taxa: list[tuple[str, str]]
    names: Mapping[str, set[str]]

    def match_species(self, species: Sequence[str]) -> pl.Expr:
        """The rows of these species. A subspecies' row carries its species' names."""
        return pl.col("common").is_in(
            [name for species_name in species for name in self.names[species_name]]
        )

    def reporting(self, species: Sequence[str]) -> pl.Expr:
        return self.match_species(species) & pl.col("approved").fill_null(True)

    def find_malformed_events(self, species: str) -> list[int]:
        """The checklists on which a malformed row names the species."""
        spellings = {
            name for taxon in self.taxa if taxon[0] in self.names[species] for name in taxon
        }
        return [
            event
            for row in self.file.malformed
            if not spellings.isdisjoint(row.text.split("\t"))
            for event in identifiers(row.text, "S")
        ]


def identifiers(text: str, letter: str) -> list[int]:
    """The serial numbers, such as that of S123, among the fields of a malformed row."""
    return [int(serial) for serial in re.findall(rf"(?:^|\s){letter}(\d{{1,18}})(?=\s|$)", text)]


def read_observations(
    file: TsvFile,
    settings: EbirdSettings,
    species: Sequence[str],
    also: Mapping[str, Field] = {},
) -> Observations:
    """Read every species in one pass, with the fields in `also`."""
    requested = {
        species_name: {normalize_name(name) for name in settings.names_of(species_name)}
        for species_name in species
    }
    everything = sorted(set().union(*requested.values()))
    stride = int(file.member.size / COVERAGE_SAMPLE_BYTES) + 1
    only = Selection(("common", "scientific"), everything, stride)
    blocks = file.scan({**OBSERVATION, **also}, only, OBSERVATION_GUARDS)
    rows = pl.concat(block if also else block.drop("line") for block in blocks)

    taxa = rows.select("common", "scientific").unique().cast(pl.String).fill_null("").rows()
    spellings = {name: taxon[0] for taxon in taxa for name in taxon}
    matches = find_listed_species(species, settings, spellings, file.name)
    names = {
        species_name: {
            common
            for name, common in spellings.items()
            if normalize_name(name) in requested[species_name]
        }
        for species_name in matches
    }
    for name in set().union(*names.values()):
        if ABOVE_SPECIES.search(name):
            raise InputError(
                f"'{name}' is a hybrid or a group of species. A complete checklist implies zeros "
                "only for species: ask for one."
            )
    return Observations(file, rows, taxa, names)


def sum_counts_by_checklist(rows: pl.DataFrame) -> pl.DataFrame:
    """Roll subspecies up within an event, then take each checklist's first event that has any.

    `rows` has `key`, `event` and `birds`. The result's `birds` is null where any part is uncounted.
    """
    counts = pl.col("birds").fill_null(UNCOUNTED)
    events = (
        rows.with_columns(counts)
        .group_by("key", "event")
        .agg(pl.col("birds").sum(), least=pl.col("birds").min())
        .select("key", "event", birds=pl.when(pl.col("least") >= 0).then("birds"))
    )
    return events.sort(pl.col("event").cast(pl.String)).unique("key", keep="first")


def read_ebird(name: str, settings: EbirdSettings, species: Sequence[str]) -> SurveyTable:
    with ExitStack() as stack:
        ebd, sampling = _open_files(settings, stack)
        if sampling is None:
            return _read_presences(
                name, read_observations(ebd, settings, species, CHECKLIST), settings
            )
        if not settings.same_download:
            check_releases(ebd, sampling)
        observations = read_observations(ebd, settings, species)
        keys, checklists, ledger = _read_sampling(name, sampling, settings)

    rows = observations.rows.join(keys, on="event", how="left")
    orphans = rows.filter(pl.col("key").is_null())["event"]
    if len(orphans) and not settings.same_download:
        evidence = f"observations on S{orphans[0]} and {orphans.n_unique() - 1:,} other checklists"
        raise make_mismatch_error(ebd, sampling, f"{evidence} have no row in the sampling file")
    companion = ebd.ledger(f"{name} observations", "observation rows")
    requested = rows.filter(observations.match_species(list(observations.names)))
    paired = requested.drop_nulls("key")
    companion = companion.add_drop(
        len(requested) - len(paired), "pairing", "not in the sampling file"
    )
    companion = companion.add_drop(int((~paired["approved"]).sum()), "filter", "not approved")
    observations = replace(observations, rows=rows)

    copies = _find_duplicates(checklists)
    ledger = ledger.add_drop(int(copies.sum()), "merge", "a copy of a shared checklist")
    checklists = checklists.filter(pl.col("complete") & ~copies)
    ledger = ledger.add_drop(ledger.used - len(checklists), "filter", "incomplete checklist")
    everything = _make_survey_table(sampling, checklists, replace(ledger, companion=companion))
    reported = checklists["key"].is_in(rows["key"].implode()).to_numpy()
    del checklists
    survey = apply_filters(everything, settings, _build_conditions(settings))
    if not settings.same_download:
        cells = everything.raw.data
        kept = np.isin(cells.index, survey.raw.data.index, kind="table")
        check_coverage(ebd, sampling, cells, reported, kept, len(observations.taxa))
        del cells
    del everything
    return _add_outcomes(survey, observations, keys)


def _open_files(settings: EbirdSettings, stack: ExitStack) -> tuple[TsvFile, TsvFile | None]:
    members = stack.enter_context(open_members(settings.path))
    matches = members[0] if len(members) == 1 else find_file(members, sampling=False)
    if matches is None:
        raise InputError(f"{settings.path.name} holds no eBird file, such as ebd_relMay-2025.txt.")
    ebd = TsvFile(matches)
    if ebd.position("COMMON NAME") is None:
        raise InputError(
            f"{ebd.name} has no column COMMON NAME, so it is not an eBird Basic Dataset. Give the "
            "observations first (the key 'path'), and the sampling file second ('sampling')."
        )
    if settings.presence_only:
        return ebd, None
    if settings.sampling:
        members = stack.enter_context(open_members(settings.sampling))
    alone = settings.sampling and len(members) == 1
    matches = members[0] if alone else find_file([m for m in members if m is not matches], True)
    if matches is None:
        raise InputError(
            "zeros come from the sampling file, and there is none. Download the data with "
            "sampling events included and give that file too (the key 'sampling'), or read "
            "presences alone with presence_only = true (--presence-only)."
        )
    sampling = TsvFile(matches)
    if sampling.position("COMMON NAME") is not None:
        raise InputError(
            f"{sampling.name} holds observations, so it lacks the checklists that had none. Give "
            "the sampling file, whose name ends in _sampling.txt."
        )
    return ebd, sampling


def _read_sampling(
    name: str, file: TsvFile, settings: EbirdSettings
) -> tuple[pl.DataFrame, pl.DataFrame, Ledger]:
    """Every event's key, the rows in the region, and the ledger so far."""
    keys, inside, codes = [], [], set()
    for block in file.scan(CHECKLIST):
        block = block.with_columns(KEY).drop("group")
        keys.append(block.select("event", "key"))
        inside.append(block.filter(_match_region(settings)))
        codes |= _collect_region_codes(block, settings)
    _check_region(settings, codes, file)
    checklists = pl.concat(inside)
    outside = sum(map(len, keys)) - len(checklists)
    # A report on a malformed row's checklist still counts for the valid copies in its group.
    rescued = [
        (event, -groups[0] if (groups := identifiers(row.text, "G")) else event)
        for row in file.malformed
        for event in identifiers(row.text, "S")
    ]
    keys.append(pl.DataFrame(rescued, keys[0].schema, orient="row"))
    ledger = file.ledger(name, "checklists").add_drop(
        outside, "region", _describe_outside(settings)
    )
    return pl.concat(keys).unique("event", keep="first"), checklists, ledger


def _match_region(settings: EbirdSettings) -> pl.Expr:
    codes = [code.strip().upper() for code in settings.region]
    return (
        pl.any_horizontal(pl.col(REGIONS).is_in(codes)).fill_null(False) if codes else pl.lit(True)
    )


def _describe_outside(settings: EbirdSettings) -> str:
    return f"outside {' and '.join(settings.region)}"


def _collect_region_codes(rows: pl.DataFrame, settings: EbirdSettings) -> set[str]:
    levels = REGIONS if settings.region else ()
    return {code for level in levels for code in rows[level].drop_nulls().unique()}


def _check_region(settings: EbirdSettings, codes: set[str], file: TsvFile) -> None:
    for code in settings.region:
        if code.strip().upper() not in codes:
            raise InputError(
                f"{file.name} has no checklist in the region '{code}'. Give eBird's code of a "
                f"country, state or county. {suggest_names(code, sorted(codes))}"
            )


def _find_duplicates(checklists: pl.DataFrame) -> pl.Series:
    """Mark a checklist's rows but one: of the complete ones, the first by identifier as text."""
    ordered = np.sort(checklists["key"].to_numpy())
    repeated = pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).implode()
    shared = checklists.select("key", "event", "line", "complete").filter(
        pl.col("key").is_in(repeated)
    )
    by_text = shared.sort(~pl.col("complete"), pl.col("event").cast(pl.String), "line")
    copies = by_text.filter(~pl.col("key").is_first_distinct())["line"]
    return checklists["line"].is_in(copies.implode())


def _make_survey_table(file: TsvFile, checklists: pl.DataFrame, ledger: Ledger) -> SurveyTable:
    distance = pl.col("distance")
    stood_still = (pl.col("protocol") == "Stationary") & distance.is_null()
    raw = file.to_raw_table(
        checklists.drop("event", "complete").with_columns(
            checklist_id=pl.when(pl.col("key") < 0).then(pl.lit("G")).otherwise(pl.lit("S"))
            + pl.col("key").abs().cast(pl.String),
            distance=pl.when(stood_still).then(0.0).otherwise(distance),
            year=pl.col("date").dt.year(),
            day=pl.col("date").dt.ordinal_day(),
        )
    )
    if not len(raw):
        raise make_empty_table_error(ledger, raw)
    return SurveyTable(raw, ledger)


def _build_conditions(settings: EbirdSettings) -> dict[str, Condition]:
    """The default filters, each replaced by any that `keep` has for its column."""
    keep = {normalize_name(name): condition for name, condition in settings.keep.items()}
    if "protocol" in keep and keep["protocol"].among:
        spelled = [normalize_name(name) for name in keep["protocol"].among]
        value = zip(spelled, keep["protocol"].among, strict=True)
        keep["protocol"] = Condition(
            among=tuple(
                "Traveling" if normalized == "travelling" else name for normalized, name in value
            )
        )
    return (DEFAULT_FILTERS if settings.default_filters else {}) | keep


def _add_outcomes(
    survey: SurveyTable, observations: Observations, keys: pl.DataFrame
) -> SurveyTable:
    cells = survey.raw.data
    positions = pl.DataFrame({"key": cells["key"].to_numpy()}).with_row_index("position")
    rows = observations.rows.join(positions, on="key", how="semi")
    outcomes = {}
    for species_name in observations.names:
        reports = sum_counts_by_checklist(rows.filter(observations.reporting([species_name])))
        reports = reports.join(positions, on="key")
        counts = np.zeros(len(cells), np.float32)
        counts[reports["position"].to_numpy()] = reports["birds"].cast(pl.Float32).to_numpy()
        outcome = Outcome.from_counts(counts, presence_only=survey.presence_only)
        if events := observations.find_malformed_events(species_name):
            ambiguous = np.isin(cells["key"], keys.filter(pl.col("event").is_in(events))["key"])
            reason = "its row of this species is damaged"
            outcome = outcome.exclude(ambiguous & (counts == 0), "damaged", reason)
        outcomes[species_name] = outcome
    points = Points(cells["longitude"].to_numpy(), cells["latitude"].to_numpy(), LONGITUDE_LATITUDE)
    raw = replace(survey.raw, data=cells[COLUMNS])
    return replace(survey, raw=raw, outcomes=outcomes, points=points)


def _read_presences(name: str, observations: Observations, settings: EbirdSettings) -> SurveyTable:
    """With no sampling file, the checklists on which any of the species was reported."""
    file = observations.file
    rows = observations.rows.filter(observations.reporting(list(observations.names)))
    ledger = file.ledger(name, "observation rows")
    ledger = ledger.add_drop(ledger.used - len(rows), "species", "another species, or not approved")
    _check_region(settings, _collect_region_codes(observations.rows, settings), file)
    inside = rows.filter(_match_region(settings)).with_columns(KEY)
    ledger = ledger.add_drop(len(rows) - len(inside), "region", _describe_outside(settings))
    merged = inside.select("line", "key", *CHECKLIST).filter(~_find_duplicates(inside))
    ledger = ledger.add_drop(len(inside) - len(merged), "merge", "a further row of one checklist")
    survey = replace(_make_survey_table(file, merged, ledger), presence_only=True)
    survey = apply_filters(survey, settings, _build_conditions(settings))
    return _add_outcomes(survey, replace(observations, rows=inside), inside)
