"""The columns of the eBird Basic Dataset, in its layouts since 2017."""

from datetime import date

import polars as pl

from isdm_gis.surveys.io.tsv import Field, label, number

PROTOCOLS_OF_2017 = {
    "eBird - Stationary Count": "Stationary",
    "eBird - Traveling Count": "Traveling",
    "eBird - Casual Observation": "Incidental",
    "eBird - Exhaustive Area Count": "Area",
}
UNCOUNTED = -1


def _make_serial_field(letter: str, header: str, *, may_be_blank: bool) -> Field:
    def parse(text: pl.Expr) -> pl.Expr:
        serial = text.str.strip_prefix(letter).cast(pl.Int64, strict=False)
        return pl.when(text.str.starts_with(letter)).then(serial)

    return Field((header,), parse, may_be_blank)


def _make_flag_field(header: str) -> Field:
    def parse(text: pl.Expr) -> pl.Expr:
        return pl.when((text == "0") | (text == "1")).then(text == "1")

    return Field((header,), parse, may_be_blank=False)


def _make_degrees_field(header: str, limit: int) -> Field:
    return Field((header,), lambda text: pl.when(number(text).abs() <= limit).then(number(text)))


def _make_effort_field(header: str) -> Field:
    return Field((header,), lambda text: pl.when(number(text) >= 0).then(number(text)))


def _parse_date(text: pl.Expr) -> pl.Expr:
    return text.str.head(10).str.to_date("%Y-%m-%d", strict=False)


def _hours(text: pl.Expr) -> pl.Expr:
    nanoseconds = text.str.to_time("%H:%M:%S", strict=False).cast(pl.Int64)
    return (nanoseconds / 3.6e12).round(6)


def _parse_count(text: pl.Expr) -> pl.Expr:
    return pl.when(text == "X").then(UNCOUNTED).otherwise(text.cast(pl.Int32, strict=False))


EVENT = _make_serial_field("S", "SAMPLING EVENT IDENTIFIER", may_be_blank=False)
CHECKLIST = {
    "event": EVENT,
    "group": _make_serial_field("G", "GROUP IDENTIFIER", may_be_blank=True),
    "complete": _make_flag_field("ALL SPECIES REPORTED"),
    "longitude": _make_degrees_field("LONGITUDE", 180),
    "latitude": _make_degrees_field("LATITUDE", 90),
    "date": Field(("OBSERVATION DATE",), _parse_date, may_be_blank=False),
    "time": Field(("TIME OBSERVATIONS STARTED",), _hours),
    "duration": _make_effort_field("DURATION MINUTES"),
    "distance": _make_effort_field("EFFORT DISTANCE KM"),
    "observers": _make_effort_field("NUMBER OBSERVERS"),
    "protocol": Field(
        ("PROTOCOL NAME", "PROTOCOL TYPE", "OBSERVATION TYPE"),
        lambda text: label(text.replace(PROTOCOLS_OF_2017)),
    ),
    "observer_id": Field(("OBSERVER ID",), may_be_absent=True),
    "locality_id": Field(("LOCALITY ID",), may_be_absent=True),
    "country": Field(("COUNTRY CODE",), label, may_be_absent=True),
    "state": Field(("STATE CODE",), label, may_be_absent=True),
    "county": Field(("COUNTY CODE",), label, may_be_absent=True),
    # Only a hint at the release, so a value that is no date does not cost the row.
    "edited": Field(
        ("LAST EDITED DATE",), lambda text: _parse_date(text).fill_null(date.min), True, True
    ),
}
OBSERVATION = {
    "event": EVENT,
    "common": Field(("COMMON NAME",), label),
    "scientific": Field(("SCIENTIFIC NAME",), label),
    "birds": Field(("OBSERVATION COUNT",), _parse_count),
    "approved": Field(("APPROVED",), _make_flag_field("APPROVED").parse, may_be_absent=True),
}
OBSERVATION_GUARDS = {
    "group": CHECKLIST["group"],
    "complete": CHECKLIST["complete"],
    "reviewed": _make_flag_field("REVIEWED"),
}
# Columns that came or went between releases, in both files at once.
RELEASE_MARKER_COLUMNS = ("FIRST NAME", "PROTOCOL CODE", "PROTOCOL NAME", "OBSERVER ORCID ID")
