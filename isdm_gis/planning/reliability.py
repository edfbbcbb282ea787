"""Whether a map is determined by the data or by the prior, and the verdict that a plan carries."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.covariates.years import select_year
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import INTERVAL

if TYPE_CHECKING:
    import xarray as xr

UNRELIABLE = "do not rely on it"
SAMPLE_CELL_COUNT, SAMPLE_DRAW_COUNT = 2000, 500
MAX_INTERVAL_WIDTH = 0.5
MIN_DETECTED_SITES = 20


def mask_cells(stack: xr.Dataset, cells: np.ndarray) -> xr.Dataset:
    """Return `stack` with NaN wherever the flattened mask `cells` is false."""
    shape = stack.sizes["y"], stack.sizes["x"]
    return stack.where(stack.assign(is_selected=(("y", "x"), cells.reshape(shape)))["is_selected"])


@dataclass(frozen=True)
class MapUncertainty:
    """Posterior uncertainty of a map's level and of its spatial pattern.

    The pattern is each draw divided by its mean over cells, so it is identified even where the
    level is not. `pattern_error` is its RMS posterior SD, and `pattern_contrast` is the SD over
    cells of its posterior mean. `interval_width` is of the median cell's 95% interval.
    """

    interval_width: float
    pattern_error: float
    pattern_contrast: float
    detected_site_count: int

    @classmethod
    def from_fit(cls, fit: Fit, stack: xr.Dataset | None = None) -> Self:
        """Estimate from a fixed random sample of cells, by default of the run's covariates."""
        stack = fit.covariates(stack)
        is_valid = select_year(stack, fit.metadata.map_year).notnull()
        is_complete = is_valid.to_dataarray().all("variable")
        in_region = is_complete.transpose("y", "x").to_numpy().flatten()
        if not in_region.any():  # a layer that the formula does not use may be empty
            in_region[:] = True
        sample = np.random.default_rng(0).permutation(np.flatnonzero(in_region))
        in_region[sample[SAMPLE_CELL_COUNT:]] = False
        stack, draws = mask_cells(stack, in_region), []
        for quantity in fit.metadata.quantities:
            tiles = fit.cell_draws(stack, most=SAMPLE_DRAW_COUNT, quantity=quantity)
            if not (values := [tile for _, tile in tiles if len(tile)]):
                raise InputError(
                    "no cell has a value of every covariate, so there is nothing to map."
                )
            draws.append(np.concatenate(values))
        detected = sum(source.sites_detected for source in fit.metadata.sources.values())
        return cls.from_draws(draws[0], detected, *draws[1:])

    @classmethod
    def from_draws(
        cls, draws: np.ndarray, detected_site_count: int, abundance: np.ndarray | None = None
    ) -> Self:
        """`draws` is occupancy with shape (cell, draw). The pattern is that of any `abundance`."""
        lower, upper = np.quantile(draws, INTERVAL, axis=1)
        draws = draws if abundance is None else abundance
        pattern = draws / draws.mean(axis=0, dtype=float).clip(1e-30)
        return cls(
            float(np.median(upper - lower)),
            float(np.sqrt(pattern.var(axis=1).mean())),
            float(pattern.mean(axis=1).std()),
            detected_site_count,
        )

    def explain_prior_dominance(self) -> str | None:
        """Return the evidence that the prior dominates the map, or None if it does not."""
        error, contrast = self.pattern_error, self.pattern_contrast
        has_few_detections = self.detected_site_count < MIN_DETECTED_SITES
        detections = f"the species was detected at {self.detected_site_count:,} sites"
        if self.interval_width > MAX_INTERVAL_WIDTH and (
            has_few_detections or error > max(0.25, 0.7 * contrast)
        ):
            return (
                f"{detections}, and the median cell's 95% interval is "
                f"{self.interval_width:.2f} wide on a scale of 0 to 1"
            )
        if has_few_detections and error > max(0.5, contrast):
            return f"{detections}, and the differences between cells are smaller than their error"
        return None
