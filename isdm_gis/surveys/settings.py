"""The keys of a `[sources.NAME]` section that say what to read, one class a format."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    WrapValidator,
    model_validator,
)

from isdm_gis.core.errors import InputError
from isdm_gis.core.settings import InputPath, Metres, Names, Settings, as_list

if TYPE_CHECKING:
    import pandas as pd

Value = bool | int | float | str
MAX_UNCERTAINTY = 1000.0  # metres


class Condition(Settings):
    """What a column must hold for a record to stay. With no key, anything passes."""

    among: tuple[Value, ...] | None = None
    above: float | None = None
    below: float | None = None
    at_least: float | None = None
    at_most: float | None = None


def _as_condition(value: Any) -> Any:
    return value if isinstance(value, dict | Condition) else {"among": as_list(value)}


def _parse_month_day(value: object) -> int:
    """The day "05-25" as 525, which sorts as the days of any year do."""
    match = re.fullmatch(r"\s*(\d{1,2})-(\d{1,2})\s*", str(value))
    try:
        day = date(2000, int(match[1]), int(match[2])) if match else None
    except ValueError:
        day = None
    if day is None:
        raise ValueError(f'{value!r} is not a month and day. Write 25 May as "05-25".')
    return day.month * 100 + day.day


def _expand_single_year(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


def _validate_year_order(years: tuple[int, int]) -> tuple[int, int]:
    if years[0] > years[1]:
        raise ValueError(f"{list(years)} runs backwards. Give the first year, then the last.")
    return years


MonthDay = Annotated[int, BeforeValidator(_parse_month_day)]
Years = Annotated[
    tuple[int, int], BeforeValidator(_expand_single_year), AfterValidator(_validate_year_order)
]
Aliases = Annotated[tuple[int | str, ...], BeforeValidator(as_list), Field(min_length=1)]


class _Length(Settings):
    length: Metres


def metres(length: str | float) -> float:
    """A length with its unit, as "1km", or a number of metres."""
    if isinstance(length, str) and not re.fullmatch(r"\s*\d{2,}\s*", length):
        return _Length.parse({"length": length}).length
    if not 0 < float(length) < math.inf:
        raise InputError(f'{length!r} is not a length. Give metres above 0, or text such as "5km".')
    return float(length)


@dataclass(frozen=True, eq=False)
class MemoryTable:
    """A DataFrame or GeoDataFrame given as a source's `path`. It compares by identity."""

    frame: pd.DataFrame


def _accept_frame(value: Any, validate_path: Callable[[Any], Path]) -> Path | MemoryTable:
    if isinstance(value, MemoryTable):
        return value
    # Duck typing keeps pandas out of the imports of a project file.
    return (
        MemoryTable(value.copy(deep=False)) if hasattr(value, "columns") else validate_path(value)
    )


class SurveySettings(Settings):
    """What every format shares."""

    format: str
    path: InputPath
    names: dict[str, Aliases] = Field(default_factory=dict)
    keep: dict[str, Annotated[Condition, BeforeValidator(_as_condition)]] = Field(
        default_factory=dict
    )
    season: tuple[MonthDay, MonthDay] | None = None
    years: Years | None = None
    thin: Metres | None = None
    site: Names = ()
    max_missing: float = Field(0.1, ge=0, le=1)
    distinct: bool = False

    @property
    def needs_places(self) -> bool:
        """Whether a record without coordinates is of no use, whatever the model."""
        return True

    def names_of(self, species: str) -> tuple[str, ...]:
        """What this source calls a species."""
        return tuple(str(name) for name in self.names.get(species, [species]))


class TableSettings(SurveySettings):
    """A table or a layer of points. `path` may be a DataFrame or a GeoDataFrame."""

    path: Annotated[  # type: ignore[assignment]
        Path | MemoryTable,
        GetPydanticSchema(lambda _, handler: handler(InputPath)),
        WrapValidator(_accept_frame),
    ]
    format: Literal["table"] = "table"
    detections: Names = ()
    counts: Names = ()
    trials: Annotated[int, Field(ge=1)] | str | None = None
    blank: Literal["zero", "missing"] | None = None
    visits: dict[str, tuple[str | int | float, ...]] = Field(default_factory=dict)
    species_column: str | None = None
    survey: Names = ()
    x: str | None = None
    y: str | None = None
    crs: str | int | None = None
    year: str | Literal[False] | None = None
    date: str | None = None
    date_format: str | None = None
    start_time: str | None = None
    layer: str | None = None
    decimal: Literal[".", ","] | None = None
    missing: Annotated[tuple[int | float | str, ...], BeforeValidator(as_list)] | None = None
    presence_only: bool = False
    keeps_counts: ClassVar[bool] = False

    @property
    def needs_places(self) -> bool:
        return self.thin is not None or self.presence_only

    @property
    def is_unfiltered(self) -> bool:
        """Whether no key filters or merges rows, so that the row count is the record count."""
        filters = self.keep, self.years, self.season, self.thin
        return not any([*filters, self.species_column, self.presence_only])

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        outcome = self.detections or self.counts
        if self.detections and self.counts:
            raise ValueError("give 'detections' or 'counts', not both.")
        if self.presence_only:
            for key in self.model_fields_set & {"trials", "blank", "visits", "survey", "site"}:
                raise ValueError(
                    f"'{key}' is for surveys that have absences. With presence_only, each row is "
                    "one record: remove one of the two keys."
                )
            return self
        if not outcome and not self.species_column:
            raise ValueError(
                "say which column holds the results: add 'detections' (0/1) or 'counts' (animals). "
                "If the rows are sightings or specimens, set presence_only = true."
            )
        if self.trials is not None and not self.detections:
            raise ValueError("'trials' goes with 'detections', the number of trials that had one.")
        if bool(self.species_column) != bool(self.survey):
            raise ValueError(
                "a long table needs both 'species_column' and 'survey', the columns that "
                "together identify one survey. If the rows are sightings or specimens, with no "
                "complete surveys, set presence_only = true."
            )
        if len(set(outcome)) < len(outcome):
            raise ValueError(f"{list(outcome)} names a column twice. List each visit once.")
        for name, columns in self.visits.items():
            if len(columns) != len(outcome):
                raise ValueError(
                    f"visits.{name} has {len(columns)} entries for {len(outcome)} visits. "
                    "Give one for each column of 'detections' or 'counts'."
                )
        return self


class CountTableSettings(TableSettings):
    """A table whose counts are modelled: each visit is a record, and an X is not a count of 1."""

    keeps_counts: ClassVar[bool] = True


class EbirdSettings(SurveySettings):
    """The eBird Basic Dataset. `sampling` may be left out when `path` is the archive of both."""

    format: Literal["ebird"] = "ebird"
    sampling: InputPath | None = None
    region: Names = ()
    default_filters: bool = True
    same_download: bool = False
    presence_only: bool = False


class BbsSettings(SurveySettings):
    """The North American Breeding Bird Survey's 50-stop counts."""

    format: Literal["bbs"] = "bbs"
    routes: InputPath
    weather: InputPath
    species_list: InputPath | None = None
    stops: InputPath | None = None
    route_lines: InputPath | None = None
    stops_crs: str | int | None = None


class GbifSettings(SurveySettings):
    """A GBIF simple download or Darwin Core archive, as presence-only records."""

    format: Literal["gbif"] = "gbif"
    max_uncertainty: Metres = MAX_UNCERTAINTY
    unknown_uncertainty: Literal["keep", "drop"] = "keep"


FORMATS: dict[str, type[SurveySettings]] = {
    "table": TableSettings,
    "ebird": EbirdSettings,
    "bbs": BbsSettings,
    "gbif": GbifSettings,
}
