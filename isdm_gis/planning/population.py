"""An abundance model's totals, over the map and by planning unit, from joint draws.

Abundance is per survey site, so a total is Σ λ × cell area / site area. Without the site's area, or
where abundance is relative, there are only means and shares.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from isdm_gis.core.progress import emit_notice
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import name_statistics, summaries
from isdm_gis.model.settings import ABUNDANCE
from isdm_gis.planning.totals import Tile, UnitSums, map_bands
from isdm_gis.planning.units import PlanningArea


@dataclass(frozen=True)
class AbundanceDraws:
    fit: Fit

    def cell_draws(self, stack: xr.Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return self.fit.cell_draws(stack, quantity=ABUNDANCE)


def summarize_population(
    fit: Fit, stacks: Sequence[xr.Dataset], planning_area: PlanningArea, extrapolated: np.ndarray
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Columns of species.csv and of units.csv. `stacks` are the map's and perhaps a baseline."""
    if not fit.metadata.has_abundance:
        return {}, {}
    source, protected = AbundanceDraws(fit), planning_area.protected
    fractions = [
        np.ones(len(extrapolated)),
        extrapolated,
        *([protected.fraction] if protected else []),
    ]
    weights, is_mapped = np.array(fractions) * planning_area.cell_area, np.zeros(len(extrapolated))

    def sum_band(first: int, tiles: Iterator[Tile]) -> np.ndarray | float:
        sums: np.ndarray | float = 0.0
        for cells, draws in tiles:
            is_mapped[cells] = 1
            sums = sums + np.array([weights[:, cells] @ values for values in draws])
        return sums

    (total, outside, *inside), *baseline = sum(map_bands(source, stacks, sum_band))  # type: ignore[misc]
    draws = {ABUNDANCE: total / (planning_area.cell_area @ is_mapped)}
    if sites_per_km2 := fit.metadata.sites_per_km2:
        draws["population"] = total * sites_per_km2
    if inside:
        draws["population_protected_share"] = inside[0] / total
    if baseline:
        draws["population_change_share"] = total / baseline[0][0] - 1
    totals = {"population_extrapolated_share": float(outside.sum() / total.sum())}
    for name, values in draws.items():
        totals |= name_statistics(name, summaries(values[None].copy())[:, 0].tolist())
    if not (units := planning_area.units):
        return totals, {}

    sums, shares = UnitSums(units.weights), UnitSums(units.weights)
    add_band = partial(_add_band, sums, shares, total.astype(np.float32))
    for first, pending in map_bands(source, stacks[:1], add_band):
        for unit_sums, band_pending in zip((sums, shares), pending, strict=True):
            unit_sums.join(band_pending, first)
    for unit_sums in (sums, shares):
        unit_sums.join({}, np.inf)
    area = units.weights @ is_mapped
    columns = name_statistics(ABUNDANCE, sums.statistics / np.where(area > 0, area, np.nan))
    if sites_per_km2:
        columns |= name_statistics("population", sums.statistics * sites_per_km2)
    return totals, columns | name_statistics("population_share", shares.statistics)


def warn_of_missing_population(fit: Fit) -> None:
    if fit.metadata.has_abundance and not fit.metadata.sites_per_km2:
        cause = "relative"
        if not fit.metadata.relative_reason:
            cause = "per survey site, and model.site_area is not set"
        emit_notice(
            f"{fit.species}: abundance is {cause}, so there are shares of the population but no "
            "totals."
        )


def _add_band(
    sums: UnitSums, shares: UnitSums, total: np.ndarray, first: int, tiles: Iterator[Tile]
) -> tuple[int, tuple[dict, dict]]:
    pending: tuple[dict, dict] = {}, {}
    for cells, (draws,) in tiles:
        if len(cells):
            sums.add(cells, draws, first, pending[0])
            shares.add(cells, draws / total, first, pending[1])
    return first, pending
