"""The change in each planning unit's occupancy from the first year to the last."""

import numpy as np
import xarray as xr

from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import SUFFIXES
from isdm_gis.fit.trend import DECLINE_PROBABILITY, iterate_change_draws
from isdm_gis.planning.totals import UnitSums
from isdm_gis.planning.units import Units


def summarize_unit_trends(fit: Fit, stack: xr.Dataset, units: Units) -> dict[str, np.ndarray]:
    """`trend` with its SD and interval, and `decline_probability`, if the fit has years."""
    if not fit.metadata.years:
        return {}
    sums, is_mapped = UnitSums(units.weights, is_change=True), np.zeros(units.weights.shape[1])
    pending: dict[int, np.ndarray] = {}
    for cells, change in iterate_change_draws(fit.metadata, fit.get_state(), stack):
        if len(cells):
            is_mapped[cells] = 1
            sums.add(cells, change, 0, pending)
    sums.join(pending, np.inf)
    area = units.weights @ is_mapped
    statistics = sums.statistics / np.where(area > 0, area, np.nan)
    columns = {f"trend{suffix}": row for suffix, row in zip(SUFFIXES, statistics, strict=True)}
    return columns | {DECLINE_PROBABILITY: np.where(area > 0, sums.decline_probability, np.nan)}
