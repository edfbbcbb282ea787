"""The one form of survey records between a reader and the model, and its ledger."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from types import MappingProxyType
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.points import Points
from isdm_gis.surveys.io.columns import RawTable, normalize_name
from isdm_gis.surveys.settings import SurveySettings

# In a layer, a species' column holds detections, and its name with this ending the animals.
COUNT_SUFFIX = "_count"
OBSERVER_COLUMNS = ("observer", "observer_id", "observer_name", "ObsN", "surveyor", "recordedBy")


class Drop(NamedTuple):
    step: str
    reason: str
    records: int


@dataclass(frozen=True)
class Ledger:
    """How many records were read, and how many each step dropped. It never holds coordinates.

    `companion` is the ledger of the source's second file, shown when it lost any row.
    """

    source: str
    read: int
    unit: str = "rows"
    drops: tuple[Drop, ...] = ()
    companion: Ledger | None = None

    @property
    def used(self) -> int:
        return self.read - sum(drop.records for drop in self.drops)

    def add_drop(self, records: SupportsInt, step: str, reason: str) -> Ledger:
        if not records:
            return self
        return replace(self, drops=(*self.drops, Drop(step, reason, int(records))))

    def times(self, factor: int, unit: str) -> Ledger:
        """The same ledger, where each record so far is `factor` smaller ones."""
        drops = tuple(drop._replace(records=drop.records * factor) for drop in self.drops)
        return replace(self, read=self.read * factor, unit=unit, drops=drops)

    def to_frame(self) -> pd.DataFrame:
        """Columns source, step, reason and records, from step "read" to step "used"."""
        rows = [
            (ledger.source, *row)
            for ledger in self._list_ledgers()
            for row in [
                ("read", ledger.unit, ledger.read),
                *ledger.drops,
                ("used", "", ledger.used),
            ]
        ]
        return pd.DataFrame(rows, columns=["source", "step", "reason", "records"])

    def __str__(self) -> str:
        width = max(len(f"{ledger.read:,}") for ledger in self._list_ledgers())
        return "\n".join(
            f"{records:>{width},} {text}"
            for ledger in self._list_ledgers()
            for records, text in [
                (ledger.read, f"read ({ledger.unit})"),
                *((drop.records, f"dropped: {drop.reason}") for drop in ledger.drops),
                (ledger.used, "used"),
            ]
        )

    def _list_ledgers(self) -> list[Ledger]:
        return [self, self.companion] if self.companion and self.companion.drops else [self]


@dataclass(frozen=True)
class Outcome:
    """One species' results, an element a survey. A survey with no trials was not made.

    `counts` is NaN where the species was present but not counted, and None where a source does
    not count. `unusable` marks surveys that are dropped for this species alone, by step and reason.
    """

    detections: np.ndarray
    trials: np.ndarray
    counts: np.ndarray | None = None
    unusable: Mapping[tuple[str, str], np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_counts(cls, counts: np.ndarray, *, presence_only: bool = False) -> Outcome:
        """The results of single visits. In presence-only data, a count of 0 is no trial."""
        detections = (counts != 0).astype(np.int8)
        return cls(detections, detections if presence_only else np.ones_like(detections), counts)

    def __getitem__(self, rows: np.ndarray) -> Outcome:
        counts = None if self.counts is None else self.counts[rows]
        unusable = {reason: mask[rows] for reason, mask in self.unusable.items()}
        return Outcome(self.detections[rows], self.trials[rows], counts, unusable)

    def exclude(self, mask: np.ndarray, step: str, reason: str) -> Outcome:
        return replace(self, unusable={**self.unusable, (step, reason): mask})

    @property
    def usable(self) -> np.ndarray:
        return ~reduce(np.logical_or, self.unusable.values(), self.trials == 0)


@dataclass(frozen=True)
class SurveyTable:
    """One source's records, from its reader to the model. Every array has one element a record.

    Attributes
    ----------
    raw
        The file's columns, unparsed. The index is the line or row in the file, which the visits
        of one row share.
    outcomes
        Detections, trials and counts by species.
    site
        Non-negative codes that identify a site in every year. None if each record is its own site.
    covariates
        The parsed columns that the model requested, and `year` if the source has one. It has the
        index of `raw`, and is empty until `read_sources` fills it.
    """

    raw: RawTable
    ledger: Ledger
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)
    points: Points | None = None
    site: np.ndarray | None = None
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    presence_only: bool = False
    single_season: bool = False
    site_columns: tuple[str, ...] = ()
    max_missing: float = 1.0

    def __len__(self) -> int:
        return len(self.raw)

    @property
    def name(self) -> str:
        return self.ledger.source

    @property
    def species(self) -> tuple[str, ...]:
        """The requested species that have a usable record."""
        return tuple(name for name, outcome in self.outcomes.items() if outcome.usable.any())

    @property
    def year(self) -> np.ndarray | None:
        """Each record's season, as a number or a label. None if the source has only one."""
        if self.single_season or "year" not in self.covariates:
            return None
        return self.covariates["year"].to_numpy()

    @property
    def observers(self) -> pd.Series | None:
        """The column of observers as text, under its own name, if there is one."""
        name = self.raw.find(*OBSERVER_COLUMNS)
        return self.raw.text(name).astype("category").rename(name) if name else None

    @property
    def visit(self) -> np.ndarray:
        """Each record's index among those of its site and year, in file order."""
        codes = self.compute_site_year_codes()
        return pd.Series(codes).groupby(codes).cumcount().to_numpy()

    @property
    def detections(self) -> np.ndarray:
        """Of a table with one species, as are `trials` and `counts`."""
        return self._outcome.detections.astype(np.int64, copy=False)

    @property
    def trials(self) -> np.ndarray:
        return self._outcome.trials.astype(np.int64, copy=False)

    @property
    def counts(self) -> np.ndarray | None:
        return self._outcome.counts

    @property
    def _outcome(self) -> Outcome:
        (outcome,) = self.outcomes.values()
        return outcome

    @property
    def no_trial_reason(self) -> tuple[str, str]:
        """The ledger's step and reason for a record with no trial of a species."""
        if self.presence_only:
            return "species", "not a record of this species"
        return "visits", "visit not made"

    def compute_site_year_codes(self, site: np.ndarray | None = None) -> np.ndarray:
        """The sites of a single-season model: one code a site and year, by first appearance.

        `site` replaces the table's own codes, for example with grid cells.
        """
        site = self.site if site is None else site
        if site is None:
            return np.arange(len(self))
        if self.year is not None:
            year, levels = pd.factorize(self.year, use_na_sentinel=False)
            site = site * len(levels) + year
        return pd.factorize(site)[0]

    def locate(self, index: int | np.integer) -> str:
        """A record's position in its file, such as "counts.csv, line 12"."""
        return self.raw.locate(index)

    def select_species(self, species: str) -> SurveyTable:
        """The usable records of one species. Of `raw`, only sites and observers remain."""
        if species not in self.outcomes:
            raise InputError(f"the source '{self.name}' does not list {species}.")
        outcome = self.outcomes[species]
        names = filter(None, (*self.site_columns, self.raw.find(*OBSERVER_COLUMNS)))
        labels = {name: self.raw.column(name).array for name in names}
        data = pd.DataFrame(labels, self.raw.data.index, copy=False)
        raw = RawTable(data, self.raw.path, self.raw.row_unit)
        table = replace(self, raw=raw, outcomes={species: replace(outcome, unusable={})})
        return table.drop_each({self.no_trial_reason: outcome.trials == 0, **outcome.unusable})

    def take(self, rows: np.ndarray) -> SurveyTable:
        """The rows at these indices, or under this mask. The ledger is unchanged."""
        return replace(
            self,
            raw=self.raw.take(rows),
            outcomes={species: outcome[rows] for species, outcome in self.outcomes.items()},
            points=None if self.points is None else self.points[rows],
            site=None if self.site is None else self.site[rows],
            covariates=self.covariates.iloc[rows] if len(self.covariates) else self.covariates,
        )

    def drop(self, mask: Any, step: str, reason: str, hint: str = "") -> SurveyTable:
        """Drop and count the rows under `mask`. Raises InputError if none would remain."""
        if not np.any(mask):
            return self
        rows = np.flatnonzero(~np.asarray(mask))
        ledger = self.ledger.add_drop(len(self) - len(rows), step, reason)
        if not len(rows):
            raise make_empty_table_error(ledger, self.raw, hint)
        return replace(self.take(rows), ledger=ledger)

    def drop_each(self, masks: Mapping[tuple[str, str], np.ndarray]) -> SurveyTable:
        """Apply masks by (step, reason). A row counts under the first mask that covers it."""
        table, remaining = self, np.ones(len(self), bool)
        for (step, reason), mask in masks.items():
            table = table.drop(mask[remaining], step, reason)
            remaining &= ~mask
        return table

    def drop_missing(
        self, values: pd.DataFrame, hints: Mapping[str, str] = MappingProxyType({})
    ) -> tuple[SurveyTable, pd.DataFrame]:
        """Drop the records for which `values` has a NaN, and those rows of `values`.

        Raises InputError, with the `hints` of those columns, if they exceed `max_missing`.
        """
        masks = {str(name): column.isna().to_numpy() for name, column in values.items()}
        validate_missing_fraction(masks, self.max_missing, self.raw, hints)
        table = self.drop_each({("missing", f"no value for {k}"): v for k, v in masks.items()})
        return table, values if table is self else values.dropna()


def make_empty_table_error(ledger: Ledger, raw: RawTable, hint: str = "") -> InputError:
    return InputError(
        f"no record of {raw.path.name} is left: {ledger.drops[-1].reason}. "
        f"{hint or 'Check the file and the filters.'}\n{ledger}"
    )


def validate_missing_fraction(
    missing: Mapping[str, np.ndarray], max_missing: float, raw: RawTable, hint: Mapping[str, str]
) -> None:
    """Refuse blanks, marked by column, that together take over `max_missing` of the records."""
    missing = {name: blank for name, blank in missing.items() if blank.any()}
    lost = np.any(list(missing.values()), axis=0)
    if not missing or (lost.mean() <= max_missing and not lost.all()):
        return
    columns = ", ".join(f"'{name}' in {blank.sum():,}" for name, blank in missing.items())
    hints = dict.fromkeys(hint[name] for name in missing if name in hint)
    raise InputError(
        f"{lost.sum():,} of {len(lost):,} records ({lost.mean():.1%}) lack a value: {columns}. "
        f"The first is {raw.locate(np.argmax(lost))}. That is over max_missing = "
        f"{max_missing:g}, and dropping so many could bias the result. "
        + " ".join([*hints, "Fill in the values, or raise max_missing for this source."])
    )


def find_listed_species(
    species: Sequence[str], settings: SurveySettings, valid: Iterable[str], file: str
) -> list[str]:
    """The species that go by a `known` name. The others are never given zeros.

    They are left out with a notice, unless `names` says that the source has them, or it has none.
    """
    spellings = sorted(set(valid))
    present = set(map(normalize_name, spellings))
    matches = [
        species_name
        for species_name in species
        if present & set(map(normalize_name, settings.names_of(species_name)))
    ]
    for species_name in species:
        if species_name not in matches:
            name = settings.names_of(species_name)[0]
            absent = f"{file} has no record of '{name}'"
            near = suggest_names(name, spellings)
            if species_name in settings.names or not matches:
                raise InputError(
                    f"{absent}. {near} Names change from year to year, and a download says "
                    "nothing of a species that it was not made for."
                )
            emit_notice(f"{absent}, so that source is left out for {species_name}. {near}")
    return matches
