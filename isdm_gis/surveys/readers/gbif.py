"""A GBIF simple download or Darwin Core archive as a source of presence-only records."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.archives import Member, open_members
from isdm_gis.surveys.io.columns import normalize_name
from isdm_gis.surveys.io.tsv import Field, TsvFile, label, number
from isdm_gis.surveys.operations.filter import apply_filters
from isdm_gis.surveys.settings import GbifSettings
from isdm_gis.surveys.table import Outcome, SurveyTable, find_listed_species, make_empty_table_error

PUBLISHED_NAMES = ("scientific_name", "published_name")
GENUS_AND_SPECIES = r"^(\p{Lu}\p{Ll}+ [\p{Ll}-]+)(?: |$)"
FIELDS = {
    "gbif_id": Field(("gbifID",), may_be_absent=True),
    "species": Field(("species",), label),
    "scientific_name": Field(("scientificName",), may_be_absent=True),
    "published_name": Field(("verbatimScientificName",), may_be_absent=True),
    "longitude": Field(("decimalLongitude",), number),
    "latitude": Field(("decimalLatitude",), number),
    "uncertainty": Field(("coordinateUncertaintyInMeters",), number),
    **{part: Field((part,), number, may_be_absent=True) for part in ("year", "month", "day")},
    "individuals": Field(("individualCount",), number, may_be_absent=True),
    "status": Field(("occurrenceStatus",), may_be_absent=True),
    "basis": Field(("basisOfRecord",), label, may_be_absent=True),
    "country": Field(("countryCode",), label, may_be_absent=True),
    "dataset": Field(("datasetKey",), label, may_be_absent=True),
    "license": Field(("license",), label, may_be_absent=True),
}
COLUMNS = [
    *("gbif_id", "longitude", "latitude", "date", "year", "day", "uncertainty"),
    *("basis", "country", "dataset", "license"),
]


def read_gbif(name: str, settings: GbifSettings, species: Sequence[str]) -> SurveyTable:
    requested = {
        species_name: [normalize_name(alias) for alias in settings.names_of(species_name)]
        for species_name in species
    }
    with open_members(settings.path) as members:
        file = TsvFile(_find_occurrence_file(members, settings.path.name))
        taxa: set[tuple] = set()
        blocks = []
        for block in file.scan(FIELDS):
            block = block.with_columns(pl.col(PUBLISHED_NAMES).str.extract(GENUS_AND_SPECIES))
            taxa.update(block.select("species", *PUBLISHED_NAMES).unique().rows())
            blocks.append(
                block.filter(
                    _match_names([alias for subset in requested.values() for alias in subset])
                )
            )
    _validate_accepted_names(requested, taxa, file.name)
    valid = [next(filter(None, taxon)) for taxon in taxa if any(taxon)]
    matches = find_listed_species(species, settings, valid, file.name)
    rows = pl.concat(blocks)
    ledger = file.ledger(name, "records")
    ledger = ledger.add_drop(ledger.used - len(rows), "species", "another species")
    for reason, unusable in _make_drop_rules(settings).items():
        kept = rows.filter(~unusable.fill_null(False))
        rows, ledger = kept, ledger.add_drop(len(rows) - len(kept), "filter", reason)

    rows = rows.with_columns(pl.col("year", "month", "day").cast(pl.Int32, strict=False))
    date = pl.format("{}-{}-{}", "year", "month", "day").str.to_date("%Y-%m-%d", strict=False)
    rows = rows.with_columns(date=date, day=date.dt.ordinal_day())
    raw = file.to_raw_table(rows.select("line", *COLUMNS))
    if not len(raw):
        raise make_empty_table_error(ledger, raw)
    individuals = rows["individuals"].to_numpy()
    outcomes = {
        species_name: Outcome.from_counts(
            np.where(
                rows.select(_match_names(requested[species_name])).to_series().to_numpy(),
                individuals,
                0,
            ),
            presence_only=True,
        )
        for species_name in matches
    }
    points = Points(rows["longitude"].to_numpy(), rows["latitude"].to_numpy(), LONGITUDE_LATITUDE)
    return apply_filters(SurveyTable(raw, ledger, outcomes, points, presence_only=True), settings)


def _find_occurrence_file(members: list[Member], archive: str) -> Member:
    matches = [member for member in members if member.name == "occurrence.txt"] or members
    if len(matches) != 1:
        raise InputError(
            f"{archive} holds {format_names(member.name for member in members) or 'nothing'}. Give "
            "a GBIF simple download, or a Darwin Core archive with an occurrence.txt."
        )
    return matches[0]


def _match_names(names: list[str]) -> pl.Expr:
    """A record that GBIF matched to no species goes by the name that it was published under."""
    name = pl.coalesce(pl.col("species").cast(pl.String), *PUBLISHED_NAMES)
    return name.is_in([species_name.capitalize() for species_name in names]).fill_null(False)


def _validate_accepted_names(
    requested: Mapping[str, list[str]], taxa: set[tuple], file: str
) -> None:
    """An old name would find only those of a species' records that were published under it."""
    matched = {taxon for taxon in taxa if taxon[0]}
    for species_name, names in requested.items():
        accepted = {taxon[0] for taxon in matched if set(map(normalize_name, taxon)) & set(names)}
        if accepted and set(map(normalize_name, accepted)).isdisjoint(names):
            raise InputError(
                f"in {file}, GBIF files the records of '{names[0].capitalize()}' under "
                f"{format_names(sorted(accepted))}. Ask for that name, as names = "
                f'{{ "{species_name}" = "{min(accepted)}" }} or '
                f'--species "{species_name}={min(accepted)}".'
            )


def _make_drop_rules(settings: GbifSettings) -> dict[str, pl.Expr]:
    x, y, uncertainty, serial = map(pl.col, ("longitude", "latitude", "uncertainty", "gbif_id"))
    basis = pl.col("basis").cast(pl.String).str.to_uppercase().str.replace("_", "")
    limit = settings.max_uncertainty
    return {
        "a second row of the same record": serial.is_not_null() & ~serial.is_first_distinct(),
        "a record of absence": (pl.col("status").str.to_uppercase() == "ABSENT")
        | (pl.col("individuals") == 0),
        "a fossil or a captive specimen": basis.is_in(["FOSSILSPECIMEN", "LIVINGSPECIMEN"]),
        "no coordinates": x.is_null() | y.is_null(),
        "coordinates of 0, 0 or out of range": ((x == 0) & (y == 0))
        | (x.abs() > 180)
        | (y.abs() > 90),
        f"coordinates uncertain by over {limit:g} m": uncertainty > limit,
        "uncertainty of the coordinates not stated": uncertainty.is_null()
        & (settings.unknown_uncertainty == "drop"),
    }
