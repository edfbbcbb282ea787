"""How often the 95% intervals of population totals cover the truth.

    python benchmarks/abundance_coverage.py [--count 100] [CASE ...]

Each simulation has a new landscape of 30 × 30 cells in nine planning units, and 250 sites with
three counts. The truth is the expected population.
"""

import argparse

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from trend_coverage import CRS_NAME, GRID

from isdm_gis import Model, Source, summarize_units
from isdm_gis.core.progress import suppress_notices

SITE_COUNT, VISIT_COUNT, SITES_PER_CELL, UNIT_SIDE = 250, 3, 4, 10
# The dispersion, and the logit of detection.
CASES = {
    "poisson": (None, 0),
    "negative-binomial": (2, 0),
    "integrated": (2, 0),
    "weak": (None, -1.5),
}


def make_source(cells, columns, **keys):
    centres = GRID.get_cell_centres(cells)
    table = pd.DataFrame({"x": centres.x, "y": centres.y, **columns})
    return Source(table, crs=CRS_NAME, distinct=True, **keys)


def make_units():
    """The whole map, and then its squares in row order."""
    west, _, _, north = GRID.bounds
    side, (rows, columns) = 1000 * UNIT_SIDE, np.divmod(np.arange(9), 3)
    x, y = west + side * columns, north - side * rows
    squares = shapely.box(x, y - side, x + side, y)
    return gpd.GeoDataFrame(geometry=[shapely.box(*GRID.bounds), *squares], crs=CRS_NAME)


def run_simulation(case, seed):
    """Whether each unit's interval covers the truth, or None if there are no totals."""
    (dispersion, logit), rng = CASES[case], np.random.default_rng(seed)
    fields = gaussian_filter(rng.standard_normal((2, *GRID.shape)), (0, 3, 3))
    forest, height = fields / fields.std(axis=(1, 2), keepdims=True)
    mean = np.exp(0.5 + 0.6 * forest + 0.3 * height - 0.3 * height**2).ravel()

    def draw_sites():
        cells = rng.choice(mean.size, SITE_COUNT, replace=False)
        noise = rng.gamma(dispersion, 1 / dispersion, SITE_COUNT) if dispersion else 1
        return cells, rng.poisson(mean[cells] * noise)

    cells, numbers = (values.repeat(VISIT_COUNT) for values in draw_sites())
    wind = rng.standard_normal(len(cells))
    counts, sources = rng.binomial(numbers, expit(logit - 0.5 * wind)), {}
    if case == "integrated":
        counts = np.where((counts > 0) & (rng.random(len(counts)) < 0.1), "X", counts.astype(str))
        atlas, numbers = draw_sites()
        found = {"found": rng.binomial(3, 1 - 0.8**numbers)}
        sources["atlas"] = make_source(atlas, found, detections="found", trials=3)
        presences = np.arange(mean.size).repeat(rng.poisson(0.1 * mean))
        sources["museum"] = make_source(presences, {}, presence_only=True)
    columns = {"site": cells, "wind": wind, "count": counts}
    sources["plots"] = make_source(cells, columns, site="site", counts="count", detection="wind")
    fit = Model(
        abundance="forest + height + I(height**2)",
        abundance_distribution="negative-binomial" if dispersion else "poisson",
        site_area=f"{1 / SITES_PER_CELL}km2",
        sources=sources,
        covariates=GRID.to_dataset({"forest": forest, "height": height}),
    ).fit(seed=seed)
    if not fit.converged or "population" not in (units := summarize_units(fit, make_units())):
        return None
    squares = mean.reshape(3, UNIT_SIDE, 3, UNIT_SIDE).sum(axis=(1, 3)).ravel()
    truth = SITES_PER_CELL * np.r_[mean.sum(), squares]
    return (units["population_lower"] < truth) & (truth < units["population_upper"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--count", type=int, default=100)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        first = 1000 * list(CASES).index(case)
        with suppress_notices():
            results = [run_simulation(case, first + index) for index in range(arguments.count)]
        covered = np.array([result for result in results if result is not None])
        print(
            f"{case}: {len(covered)} of {len(results)} fits have totals. Coverage is "
            f"{covered[:, 0].mean():.1%} for the map and {covered[:, 1:].mean():.1%} for units.",
            flush=True,
        )
