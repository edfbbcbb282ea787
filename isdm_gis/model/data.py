"""One source's records of one species, as tables and as the arrays that a likelihood reads."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from isdm_gis.model.parameters import Array
from isdm_gis.model.settings import OCCUPANCY, ObservationSettings

DERIVED_PREFIX = "derived_"


@dataclass(frozen=True)
class SourceData:
    """Records with no missing values.

    A presence-only source has one record and site for each cell, with its `area`. In a dynamic
    model, sites are runs of `year_count`: one location in each year. A year with no survey is then
    padding, with one record that has no trials. So is a record that only other species of a
    community have.
    """

    name: str
    settings: ObservationSettings
    sites: pd.DataFrame  # occupancy covariates, one row a site
    site: np.ndarray  # each record's row in `sites`
    visits: pd.DataFrame  # detection covariates, one row a record
    detections: np.ndarray
    trials: np.ndarray
    area: np.ndarray | None = None
    counts: np.ndarray | None = None  # individuals, or NaN where present but not counted
    observers: pd.Series | None = None  # by record, for the checks alone
    year_count: int = 1

    @property
    def presence_only(self) -> bool:
        return self.area is not None

    @property
    def visited(self) -> pd.DataFrame:
        """The sites where somebody is known to have been."""
        return self.sites[self.is_visited] if self.presence_only or self.has_padding else self.sites

    @property
    def has_padding(self) -> bool:
        return self.year_count > 1 or not self.trials.all()

    @property
    def is_visited(self) -> np.ndarray:
        """By site."""
        counts = self.detections if self.presence_only else self.trials
        return np.bincount(self.site, counts, len(self.sites)) > 0

    @property
    def has_counts(self) -> bool:
        return self.counts is not None and bool((self.counts > 0).any())

    @property
    def uncounted_fraction(self) -> float:
        """The fraction of its detections that have no count."""
        if self.counts is None:
            return 1.0
        return int(np.isnan(self.counts).sum()) / (int(np.count_nonzero(self.detections)) or 1)

    @property
    def record_count(self) -> int:
        return (
            int(self.detections.sum()) if self.presence_only else int(np.count_nonzero(self.trials))
        )

    @property
    def detected_site_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.site, self.detections)))

    def drop_padding(self) -> SourceData:
        """With only the sites and records of real surveys."""
        if not self.has_padding:
            return self
        source, is_visited = self.take_records(np.flatnonzero(self.trials)), self.is_visited
        site = (is_visited.cumsum() - 1)[source.site]
        return replace(source, sites=self.sites[is_visited], site=site, year_count=1)

    def find_state_rows(self, part: str) -> np.ndarray:
        """For each site, the site whose covariates the state's `part` reads.

        Occupancy is of a run's first year. No transition follows its last year, which so repeats
        the year before.
        """
        location, offset = np.divmod(np.arange(len(self.sites)), self.year_count)
        last_offset = 0 if part == OCCUPANCY else self.year_count - 2
        return location * self.year_count + offset.clip(max=last_offset)

    def take_records(self, rows: np.ndarray | slice) -> SourceData:
        """With the same sites."""
        return replace(
            self,
            site=self.site[rows],
            visits=self.visits.iloc[rows],
            detections=self.detections[rows],
            trials=self.trials[rows],
            counts=None if self.counts is None else self.counts[rows],
            observers=None if self.observers is None else self.observers.iloc[rows],
        )


class Observations(NamedTuple):
    """float32 arrays whose last axis is sites or records. Sites are independent.

    `site` is each record's site in ascending order, or None where each record is its own site.
    `sites` holds `weight` and `total`, the sum of the site's outcomes. `records` holds `outcome`.
    """

    site: np.ndarray | None
    sites: dict[str, Array]
    records: dict[str, Array]

    @classmethod
    def from_records(
        cls, site: np.ndarray | None, outcome: np.ndarray, weight: float = 1, **columns: np.ndarray
    ) -> Observations:
        site_count = len(outcome) if site is None else site[-1] + 1
        site = None if site is None or site_count == len(site) else site.astype(np.int32)
        records = {name: np.asarray(values, np.float32) for name, values in columns.items()}
        data = cls(site, {"weight": np.full(site_count, weight, np.float32)}, records)
        return data.replace_outcome(np.asarray(outcome, np.float32))

    @property
    def site_count(self) -> int:
        return self.sites["weight"].shape[-1]

    @property
    def outcome(self) -> Array:
        return self.records["outcome"]

    @property
    def record_site(self) -> np.ndarray:
        return np.arange(self.site_count) if self.site is None else self.site

    def replace_outcome(self, outcome: Array) -> Observations:
        sites = self.drop_derived().sites | {"total": self.sum_by_site(outcome)}
        return self._replace(sites=sites, records=self.records | {"outcome": outcome})

    def drop_derived(self) -> Observations:
        """Without the optional arrays that a likelihood derived from the outcome, for speed."""
        sites = {name: v for name, v in self.sites.items() if not name.startswith(DERIVED_PREFIX)}
        return self._replace(sites=sites)

    def sum_by_site(self, values: Array) -> Array:
        """From shape (..., records) to (..., sites)."""
        return self._reduce_by_site(values, np.add, "segment_sum")

    def max_by_site(self, values: Array) -> Array:
        return self._reduce_by_site(values, np.maximum, "segment_max")

    def _reduce_by_site(self, values: Array, ufunc: np.ufunc, jax_name: str) -> Array:
        if self.site is None:
            return values
        if isinstance(values, np.ndarray):
            first = np.searchsorted(self.site, np.arange(self.site_count))
            return ufunc.reduceat(values, first, axis=-1)
        import jax

        # With records first, each addition moves a contiguous vector of lanes.
        by_record = jax.numpy.moveaxis(values, -1, 0)
        reduce = getattr(jax.ops, jax_name)
        results = reduce(by_record, self.site, self.site_count, indices_are_sorted=True)
        return jax.numpy.moveaxis(results, 0, -1)

    def expand_to_records(self, values: Array) -> Array:
        """From shape (..., sites) to (..., records)."""
        return values if self.site is None else values[..., self.site]

    def find_records(self, sites: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The records of `sites`, and the index in `sites` of each one's site."""
        if self.site is None:
            return sites, None
        first = np.searchsorted(self.site, sites)
        counts = np.searchsorted(self.site, sites, side="right") - first
        site = np.repeat(np.arange(len(sites), dtype=np.int32), counts)
        return np.arange(len(site)) + (first - counts.cumsum() + counts)[site], site

    def take(self, sites: np.ndarray, records: np.ndarray, site: np.ndarray | None) -> Observations:
        return Observations(
            site,
            {name: values[..., sites] for name, values in self.sites.items()},
            {name: values[..., records] for name, values in self.records.items()},
        )
