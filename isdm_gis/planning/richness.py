"""Expected richness, the sum of ψ over species, from the joint draws of a community."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import SUFFIXES, summaries
from isdm_gis.planning.totals import Tile, UnitSums, map_bands
from isdm_gis.planning.units import Units

MAX_DRAWS = 1000
type Layers = dict[str, np.ndarray]


@dataclass(frozen=True)
class JointRichness:
    """`fits` are of one community, so their draws with the same index belong together."""

    fits: Sequence[Fit]

    @classmethod
    def from_fits(cls, fits: Sequence[Fit]) -> JointRichness | None:
        identifiers = {fit.metadata.community and fit.metadata.community.identifier for fit in fits}
        return cls(fits) if len(identifiers) == 1 and None not in identifiers else None

    def cell_draws(self, stack: xr.Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """As `Fit.cell_draws`. Species are added in turn, so memory does not grow with them."""
        tiles = list(self.fits[0].cell_draws(stack, most=MAX_DRAWS))
        for fit in self.fits[1:]:
            for (_, total), (_, draws) in zip(
                tiles, fit.cell_draws(stack, most=MAX_DRAWS), strict=True
            ):
                total += draws
        return (tile for tile in tiles if len(tile[0]))

    def summarize(self, units: Units | None) -> tuple[Layers, Layers]:
        """`richness_sd`, `_lower` and `_upper` by cell as (y, x), and averaged by unit."""
        stack = self.fits[0].covariates()
        shape = stack.sizes["y"], stack.sizes["x"]
        by_cell = np.full((len(SUFFIXES), np.prod(shape)), np.nan, np.float32)
        unit_sums = units and UnitSums(units.weights)

        def process_band(first: int, tiles: Iterator[Tile]) -> tuple[int, dict]:
            pending: dict[int, np.ndarray] = {}
            for cells, (draws,) in tiles:
                if unit_sums:
                    unit_sums.add(cells, draws, first, pending)
                by_cell[:, cells] = summaries(draws)
            return first, pending

        for first, pending in map_bands(self, [stack], process_band):
            if unit_sums:
                unit_sums.join(pending, first)
        names = [f"richness{suffix}" for suffix in SUFFIXES[1:]]
        layers = dict(zip(names, by_cell[1:].reshape(-1, *shape), strict=True))
        if not (units and unit_sums):
            return layers, {}
        unit_sums.join({}, np.inf)
        covered = units.weights @ np.isfinite(by_cell[0]).astype(float)
        by_unit = unit_sums.statistics[1:] / np.where(covered > 0, covered, np.nan)
        return layers, dict(zip(names, by_unit, strict=True))
