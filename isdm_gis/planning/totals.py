"""One pass over the joint draws of a map: totals, cell probabilities and sums by unit."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from isdm_gis.core.parallel import map_parallel
from isdm_gis.core.progress import track_progress
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import SUFFIXES, summaries
from isdm_gis.fit.trend import compute_decline_probability
from isdm_gis.planning.reliability import mask_cells
from isdm_gis.planning.results import CHANGE_CLASSES
from isdm_gis.planning.units import PlanningArea, Units

CELLS_PER_BAND = 30_000
VALUES_PER_BLOCK = 2**18
# Cell numbers, and for each stack its ψ as (cell, draw).
Tile = tuple[np.ndarray, Sequence[np.ndarray]]
# The sum over j is taken from this many cells, drawn in proportion to their share of the variance.
SAMPLED_CELLS = 600
RETAINED_FRACTION = 0.995  # of the squared eigenvalues


class MapDraws(Protocol):
    def cell_draws(self, stack: xr.Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]: ...


def map_bands[Result](
    fit: MapDraws, stacks: Sequence[xr.Dataset], function: Callable[[int, Iterator[Tile]], Result]
) -> Iterator[Result]:
    """Call `function` on bands of rows in parallel, with a band's first cell index and its tiles.

    The stacks must have nodata in the same cells.
    """
    height, width = stacks[0].sizes["y"], stacks[0].sizes["x"]
    count = max(min(-(-height * width // CELLS_PER_BAND), height // 2), 1)
    bands = list(pairwise(np.linspace(0, height, count + 1).astype(int)))

    def run(band: tuple[int, int]) -> Result:
        first = band[0] * width
        streams = [fit.cell_draws(stack.isel(y=slice(*band))) for stack in stacks]
        tiles = zip(*streams, strict=True)
        return function(first, ((first + tile[0][0], [d for _, d in tile]) for tile in tiles))

    with track_progress("Summing draws", count) as progress, threadpool_limits(1, "blas"):
        for result in map_parallel(run, bands):
            yield result
            progress.advance()


class UnitSums:
    """Each unit's weighted sum of ψ. A unit's draws are held only until its last cell is seen."""

    def __init__(self, weights: csr_array, *, is_change: bool = False) -> None:
        self.by_cell = weights.astype(np.float32).T.tocsr()
        weights.sort_indices()
        cells = np.r_[weights.indices, 0]
        self.first, self.last = cells[weights.indptr[:-1]], cells[weights.indptr[1:] - 1]
        self.statistics = np.full((len(SUFFIXES), weights.shape[0]), np.nan)
        self.is_change, self.decline_probability = is_change, np.full(weights.shape[0], np.nan)
        self.pending: dict[int, np.ndarray] = {}

    def add(
        self, cells: np.ndarray, draws: np.ndarray, band_start: int, pending: dict[int, np.ndarray]
    ) -> None:
        """Add a tile of the band from cell `band_start`. `pending` has its partial sums."""
        rows = self.by_cell[cells]
        touched, column = np.unique(rows.indices, return_inverse=True)
        weights = csr_array((rows.data, column, rows.indptr), (len(cells), len(touched))).T.tocsr()
        step = max(VALUES_PER_BLOCK // draws.shape[1], 1)
        for start in range(0, len(touched), step):
            units, sums = touched[start : start + step], weights[start : start + step] @ draws
            done = (self.first[units] >= band_start) & (self.last[units] <= cells[-1])
            for unit, row, complete in zip(units.tolist(), sums, done.tolist(), strict=True):
                if unit in pending:
                    row += pending.pop(unit)
                if not complete:
                    pending[unit] = row.copy()
            self._finish_units(units[done], sums[done])

    def join(self, pending: dict[int, np.ndarray], before: float) -> None:
        """Merge a band's partial sums, and finish the units that end below cell `before`."""
        for unit, sums in pending.items():
            self.pending[unit] = self.pending.get(unit, 0) + sums
        if done := [unit for unit in self.pending if self.last[unit] < before]:
            self._finish_units(np.array(done), np.array([self.pending.pop(u) for u in done]))

    def _finish_units(self, units: np.ndarray, sums: np.ndarray) -> None:
        if self.is_change:
            self.decline_probability[units] = compute_decline_probability(sums)
        self.statistics[:, units] = summaries(sums)


@dataclass(frozen=True)
class SurveyPriority:
    """The expected reduction in the map's summed variance from one more survey, in percent.

    A survey at cell c detects the species with probability q = p ψ_c. Its outcome y is binary, so
    Var(ψ_j) falls on average by Cov(ψ_j, y)² / Var(y) = p² Cov(ψ_j, ψ_c)² / q (1 - q).
    `patterns` is (draw, pattern): the principal components of the map's draws.
    """

    patterns: np.ndarray
    detection: float

    @classmethod
    def from_fit(cls, fit: Fit, stack: xr.Dataset, variance: np.ndarray, detection: float) -> Self:
        """`variance` is each flattened cell's, times its area."""
        total = np.nancumsum(variance, dtype=float)
        quantiles = (np.arange(SAMPLED_CELLS) + 0.5) / SAMPLED_CELLS * total[-1]
        counts = np.bincount(np.searchsorted(total, quantiles), minlength=len(total))
        cells, draws = map(
            np.concatenate, zip(*fit.cell_draws(mask_cells(stack, counts > 0)), strict=True)
        )
        draws -= draws.mean(axis=1, keepdims=True, dtype=float).astype(np.float32)
        draws /= np.linalg.norm(draws, axis=1, keepdims=True).clip(1e-30)
        draws *= np.sqrt(counts[cells] / SAMPLED_CELLS / draws.shape[1], dtype=np.float32)[:, None]
        values, vectors = np.linalg.eigh(draws @ draws.T)
        minor = np.cumsum(values**2) < (1 - RETAINED_FRACTION) * np.sum(values**2)
        return cls(draws.T @ vectors[:, ~minor], detection)

    def evaluate(self, draws: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """For cells with these draws of ψ, as (cell, draw), and this mean."""
        projections = draws @ self.patterns - np.outer(mean, self.patterns.sum(axis=0))
        spread = mean.clip(1e-12) * (1 - self.detection * mean).clip(1e-6)
        return 100 * self.detection * np.vecdot(projections, projections) / spread


class DrawAccumulator:
    """The results of one pass. Without a threshold, only the sums by unit are computed."""

    def __init__(
        self, planning_area: PlanningArea, extrapolated: np.ndarray, threshold: float | None = None
    ):
        self.planning_area, self.extrapolated, self.threshold = (
            planning_area,
            extrapolated,
            threshold,
        )
        self.priority: SurveyPriority | None = None
        self.mapped = np.zeros(len(extrapolated), bool)
        self.layers: dict[str, np.ndarray] = {}
        self.by_unit: dict[str, UnitSums] = {}
        self.is_relative = False
        # Each draw's total over the map, which converts a relative species' km² to shares.
        self.draw_totals: np.ndarray | None = None
        # If set, the "export" sums take these values in extrapolated cells.
        self.lower_bound: np.ndarray | None = None
        # Draws of km² as (all, extrapolated, protected), by quantity.
        self.sums: dict[str, np.ndarray] = {}

    def run(self, fit: Fit, stacks: list[xr.Dataset]) -> None:
        """`stacks` are the one to map and perhaps a baseline."""
        names = ["exceedance"] * bool(self.threshold) + ["survey_priority"] * bool(self.priority)
        names += CHANGE_CLASSES if len(stacks) > 1 else ()
        self.layers = {name: np.full(len(self.mapped), np.nan, np.float32) for name in names}
        self.is_relative = bool(fit.metadata.relative_reason)
        if self.planning_area.units:
            quantities = ["occupancy"] + ["change"] * (len(stacks) > 1)
            quantities += ["share"] * self.is_relative + ["export"] * (self.lower_bound is not None)
            self.by_unit = {name: UnitSums(self.planning_area.units.weights) for name in quantities}
            if self.is_relative:
                self.draw_totals = np.sum([*map_bands(fit, stacks[:1], self._sum_band)], axis=0)
        for first, pending, sums in map_bands(fit, stacks, self._process_band):
            for unit_sums, band_pending in zip(self.by_unit.values(), pending, strict=True):
                unit_sums.join(band_pending, first)
            self.sums |= {
                name: self.sums.get(name, 0) + partial_sum for name, partial_sum in sums.items()
            }
        for unit_sums in self.by_unit.values():
            unit_sums.join({}, np.inf)

    def _sum_band(self, first: int, tiles: Iterator[Tile]) -> np.ndarray:
        area = self.planning_area.cell_area.astype(np.float32)
        return sum((area[cells] @ draws for cells, (draws,) in tiles), np.zeros(1))

    def _compute_quantity(
        self, name: str, cells: np.ndarray, draws: np.ndarray, before: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the (cell, draw) values that `by_unit[name]` sums."""
        if name == "occupancy":
            return draws
        if name == "change":
            return draws - before
        totals = np.ones(1) if self.draw_totals is None else self.draw_totals
        values = draws / totals.astype(np.float32)
        if name == "export" and self.lower_bound is not None:
            rows = self.extrapolated[cells]
            values[rows] = self.lower_bound[cells[rows], None] / totals.mean()
        return values

    def _process_band(self, first: int, tiles: Iterator[Tile]) -> tuple[int, list[dict], dict]:
        pending: list[dict] = [{} for _ in self.by_unit]
        sums: Any = Counter()
        for cells, (draws, *before) in tiles:
            if not len(cells):
                continue
            self.mapped[cells] = True
            for (name, unit_sums), band_pending in zip(self.by_unit.items(), pending, strict=True):
                unit_sums.add(
                    cells, self._compute_quantity(name, cells, draws, *before), first, band_pending
                )
            if self.threshold:
                for name, partial_sum in self._process_tile(cells, draws, *before):
                    sums[name] += partial_sum.astype(float)
        return first, pending, sums

    def _process_tile(
        self, cells: np.ndarray, draws: np.ndarray, before: np.ndarray | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        fractions = [np.ones(len(cells)), self.extrapolated[cells]]
        fractions += (
            [self.planning_area.protected.fraction[cells]] if self.planning_area.protected else []
        )
        weights = (np.array(fractions) * self.planning_area.cell_area[cells]).astype(np.float32)
        ones = np.ones(draws.shape[1], np.float32)

        def accumulate(layer: str, mask: np.ndarray) -> np.ndarray:
            numbers = mask.astype(np.float32)  # for BLAS, which sums several times faster
            self.layers[layer][cells] = numbers @ ones / len(ones)
            return weights @ numbers

        inside = draws > self.threshold
        yield "occupied", weights @ draws
        yield "range", accumulate("exceedance", inside)
        if self.priority:
            self.layers["survey_priority"][cells] = self.priority.evaluate(
                draws, draws @ ones / len(ones)
            )
        if before is not None:
            yield "occupied_before", weights @ before
            was_inside = before > self.threshold
            yield "loss", accumulate("loss", was_inside > inside)
            yield "gain", accumulate("gain", was_inside < inside)
            yield "stable", accumulate("stable", was_inside & inside)
            others = sum(self.layers[name][cells] for name in CHANGE_CLASSES[1:])
            self.layers["absent"][cells] = 1 - others

    def compute_totals(self) -> dict[str, float]:
        sums, area = self.sums, self.planning_area.cell_area
        draws = {f"{name}_km2": sums[name][0] for name in ("occupied", "range")}
        with np.errstate(invalid="ignore"):
            for name in ("occupied", "range") if self.planning_area.protected else ():
                draws[f"{name}_protected_share"] = sums[name][2] / sums[name][0]
        if "gain" in sums:
            draws["occupied_change_km2"] = sums["occupied"][0] - sums["occupied_before"][0]
            draws |= {f"{name}_km2": sums[name][0] for name in CHANGE_CLASSES[1:]}
        if self.is_relative:
            draws = _convert_to_shares(draws)
        totals = {
            "mapped_km2": area[self.mapped].sum(),
            "occupied_extrapolated_share": sums["occupied"][1].sum() / sums["occupied"][0].sum(),
        }
        if self.planning_area.protected:
            protected = area[self.mapped] @ self.planning_area.protected.fraction[self.mapped]
            totals["mapped_protected_share"] = protected / totals["mapped_km2"]
        for name, values in draws.items():
            # A share of the range is of the draws that have a range.
            valid = values[None, ~np.isnan(values)]
            statistics = summaries(valid)[:, 0] if valid.size > 1 else [np.nan] * len(SUFFIXES)
            totals |= {name + end: value for end, value in zip(SUFFIXES, statistics, strict=True)}
        return {name: float(value) for name, value in totals.items()}

    def make_unit_table(self, units: Units) -> pd.DataFrame:
        covered = units.weights @ self.mapped.astype(float)
        valid = np.where(covered > 0, covered, np.nan)
        outside = units.weights @ (self.mapped & self.extrapolated).astype(float)
        sums = {name: sums.statistics for name, sums in self.by_unit.items()}
        quantities = {"occupancy": (sums["occupancy"] / valid).clip(max=1)}
        if self.is_relative:
            quantities["occupied_share"] = sums["share"]
        else:
            quantities["occupied_km2"] = sums["occupancy"]
        if "change" in sums:
            quantities["change"] = sums["change"] / valid
        columns = {
            name + end: values
            for name, rows in quantities.items()
            for end, values in zip(SUFFIXES, rows, strict=True)
        }
        columns["covered_share"] = (covered / np.where(units.area, units.area, 1)).round(6)
        columns["extrapolated_share"] = (outside / valid).round(6)
        return pd.DataFrame(columns)


def _convert_to_shares(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Drop the areas in km², and express their changes as shares of the baseline's total."""
    shares = {name: values for name, values in draws.items() if not name.endswith("_km2")}
    if (change := draws.get("occupied_change_km2")) is not None:
        shares["occupied_change_share"] = change / (draws["occupied_km2"] - change)
        baseline_range = draws["stable_km2"] + draws["loss_km2"]
        baseline_range[baseline_range == 0] = np.nan
        for name in CHANGE_CLASSES[1:]:
            shares[f"{name}_share"] = draws[f"{name}_km2"] / baseline_range
    return shares
