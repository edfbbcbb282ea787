"""Checklists, detections and birds within a radius of grid cells or of points."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.geodesy import EARTH_RADIUS
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.geo.settings import GridSettings
from isdm_gis.storage.styles import MAGMA, Style
from isdm_gis.surveys.io.columns import COUNTED, RawTable, downcast_integers
from isdm_gis.surveys.io.coordinates import explain_outside_region
from isdm_gis.surveys.operations.neighbors import sum_within_radius
from isdm_gis.surveys.table import COUNT_SUFFIX, Outcome

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid

DEFAULT_RADIUS = 1000.0


@dataclass(frozen=True)
class RecordSums:
    """What each record adds to a summary, by band. Every record adds 1 to "checklists"."""

    points: Points
    values: Mapping[str, np.ndarray]

    @classmethod
    def from_outcomes(cls, points: Points, outcomes: Mapping[str, Outcome]) -> RecordSums:
        """A detection whose birds were not counted is one bird."""
        values: dict[str, np.ndarray] = {}
        for species, outcome in outcomes.items():
            detected = (outcome.detections > 0) & outcome.usable
            counts = detected if outcome.counts is None else np.fmax(outcome.counts, detected)
            counts *= detected
            values |= {f"{species} detections": detected, f"{species} birds": counts}
        return cls(points, values)

    @classmethod
    def from_raw_table(
        cls, raw: RawTable, points: Points, species: Sequence[str] | None
    ) -> RecordSums:
        """Of the species' columns, or else of those that have a column of counts beside them."""
        if species is None:
            names = [str(name) for name in raw.data.columns]
            species = [name for name in names if name + COUNT_SUFFIX in names]
            if not species:
                emit_notice(
                    f"only checklists are summed. Name the species' columns of {raw.path.name}."
                )
        if unlocated := np.isnan(points.x).sum():
            emit_notice(
                f"{unlocated:,} records of {raw.path.name} have no coordinates, and are left out."
            )
        outcomes = {}
        for species_name in species:
            results = _read_count_column(raw, species_name)
            counts = (
                _read_count_column(raw, name)
                if (name := raw.find(species_name + COUNT_SUFFIX))
                else results
            )
            outcomes[species_name] = Outcome(results > 0, np.ones(len(raw), np.int8), counts)
        return cls.from_outcomes(points, outcomes)

    def around(self, centres: Points, radius: float) -> dict[str, np.ndarray]:
        sums = sum_within_radius(self.points, list(self.values.values()), centres, radius)
        return dict(zip(["checklists", *self.values], sums, strict=True))

    def on_grid(self, grid: Grid, radius: float) -> dict[str, np.ndarray]:
        """Sums around the centres of the cells, NaN outside the region."""
        cells = np.flatnonzero(grid.mask)
        bands = {}
        for name, sums in self.around(grid.get_cell_centres(cells), radius).items():
            bands[name] = np.full(grid.shape, np.nan, np.float32)
            bands[name].ravel()[cells] = sums
        if not np.nanmax(bands["checklists"]) > 0 and (grid.find_cells(self.points) < 0).all():
            raise InputError(
                f"no record lies in the region. {explain_outside_region(self.points, grid)}"
            )
        return bands


def _read_count_column(raw: RawTable, name: str) -> np.ndarray:
    counts = raw.numbers(name, COUNTED)
    invalid = (counts < 0) | (counts > 1e9)
    if raw.column(name).dtype.kind not in "iub":
        invalid |= counts > np.floor(counts)
    raw.raise_for_rows(invalid, name, "Results must be whole numbers, from 0 to a billion.")
    return counts


def add_sums(points: pd.DataFrame, sums: Mapping[str, np.ndarray]) -> pd.DataFrame:
    for name in sums:
        if name in points.columns:
            raise InputError(f"the points already have a column '{name}'. Rename or remove it.")
    return points.assign(**{name: downcast_integers(values) for name, values in sums.items()})


def make_grid_around(points: Points, radius: float, resolution: str | None = None) -> Grid:
    """A grid that reaches `radius` metres beyond the outermost points."""
    from isdm_gis.geo.build import build_grid

    keys = {"resolution": resolution} if resolution else {}
    return build_grid(
        GridSettings.parse({"bounds": _compute_padded_bounds(points, radius), **keys})
    )


def _compute_padded_bounds(points: Points, radius: float) -> tuple[float, float, float, float]:
    degrees = points.to_crs(LONGITUDE_LATITUDE)
    if np.isnan(degrees.x).all():
        raise InputError("no record has coordinates. Check their columns.")
    x = degrees.x
    if _compute_range(x) > 180:  # they may lie across 180°
        x = min(x % 360, (x + 180) % 360 - 180, key=_compute_range)
    margin = 1.01 * np.degrees(radius / EARTH_RADIUS)
    south, north = max(np.nanmin(degrees.y) - margin, -90), min(np.nanmax(degrees.y) + margin, 90)
    margin /= np.cos(np.radians(max(-south, north)))
    west, east = np.nanmin(x) - margin, np.nanmax(x) + margin
    if east - west >= 360:
        return -180, south, 180, north
    turn = 360 * (int(west < -180) - int(east > 360))
    return west + turn, south, east + turn, north


def _compute_range(values: np.ndarray) -> float:
    return float(np.nanmax(values) - np.nanmin(values))


def write_summary(path: Path, grid: Grid, bands: Mapping[str, np.ndarray], radius: float) -> None:
    """Write straight to `path`, with a style for the band of checklists."""
    from isdm_gis.geo.raster.geotiff import write_raster

    visited = bands["checklists"][bands["checklists"] > 0]
    style = Style.sequential(0, np.ceil(np.quantile(visited, 0.98)) if len(visited) else 1, MAGMA)
    write_raster(path, grid, bands, tags={"RADIUS_METRES": f"{radius:g}"}, style=style)
