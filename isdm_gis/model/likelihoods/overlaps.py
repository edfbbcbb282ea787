"""A finite form of the sum over N, for sites whose every detection has a count.

The product of falling factorials ∏ N! / (N - y)! equals Σ c(k) N! / (N - k)!, where k, the number
of distinct individuals found, runs from the highest count to the sum of the counts. Each of those
has a closed-form mean over N, so the sum over k is exact however large N may be.
"""

import numpy as np

from isdm_gis.model.data import DERIVED_PREFIX, Observations

LOG_RATIOS, IS_FINITE = f"{DERIVED_PREFIX}log_ratios", f"{DERIVED_PREFIX}is_finite"
MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_VALUES = 32, 512, 4_000_000
LOG_ZERO = -1e4


def add_overlap_ratios(data: Observations) -> Observations:
    """With log c(k + 1) / c(k) as (k - highest count, site), within the limits on its size."""
    if data.site is None:
        return data
    counts = (data.outcome * data.records["is_counted"]).astype(int)
    highest, totals = data.max_by_site(counts), data.sum_by_site(counts)
    lengths, max_length = totals - highest, min(MAX_ROW_COUNT, MAX_VALUES // data.site_count)
    is_finite = (totals == data.sites["total"]) & (lengths > 0) & (lengths < max_length)
    if not len(sites := np.flatnonzero(is_finite)):
        return data
    lengths, row_count = (
        lengths[sites],
        max(1 << int(lengths[sites].max()).bit_length(), MIN_ROW_COUNT),
    )

    # Each count y but a site's highest multiplies by N - j for each j < y.
    order = np.lexsort((-counts, data.site))
    others = counts[order] * is_finite[data.site] * (np.diff(data.site, prepend=-1) == 0)
    roots = np.arange(others.sum()) - (others.cumsum() - others).repeat(others)
    log_c = np.full((row_count + 1, len(sites)), -np.inf)
    log_c[0], first_root = 0, lengths.cumsum() - lengths
    for step in range(lengths.max()):
        active = np.flatnonzero(lengths > step)
        previous = log_c[: step + 1, active]
        factors = (
            np.arange(step + 1)[:, None] + highest[sites[active]] - roots[first_root[active] + step]
        )
        log_c[: step + 1, active] += np.log(factors)
        log_c[1 : step + 2, active] = np.logaddexp(log_c[1 : step + 2, active], previous)

    ratios = np.full((row_count, data.site_count), LOG_ZERO, np.float32)
    with np.errstate(invalid="ignore"):
        ratios[:, sites] = np.fmax(np.diff(log_c, axis=0), LOG_ZERO)
    return data._replace(sites=data.sites | {LOG_RATIOS: ratios, IS_FINITE: is_finite})
