"""How often the 95% interval of the regional change covers the truth, over simulated decades.

    python benchmarks/trend_coverage.py [--count 30]

Each simulation has 50 monitored sites with three visits a year, and single-visit checklists. The
species avoids towns. In one case it declines, and effort is constant. In the other it is stable,
while checklists triple and move towards the towns.
"""

import argparse

import numpy as np
import pandas as pd
from pyproj import CRS
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from isdm_gis import Model, Source
from isdm_gis.core.progress import suppress_notices
from isdm_gis.geo.grid import Grid

CRS_NAME = "EPSG:32618"
GRID = Grid(CRS(CRS_NAME), from_origin(400_000, 4_540_000, 1000, 1000), np.ones((30, 30), bool))
YEARS = np.arange(2011, 2021)
SITE_COUNT, CHECKLIST_COUNT, TOWN_COUNT = 50, 100, 4
FORMULA = "year + forest + s(town_distance, k=5)"
SLOPES = {"decline": -0.1, "stable": 0.0}  # of logit occupancy, a year


def simulate_layers(rng):
    forest = gaussian_filter(rng.standard_normal(GRID.shape), 2)
    cells = np.indices(GRID.shape)[..., None]
    towns = rng.uniform(0, GRID.shape[0], (2, 1, 1, TOWN_COUNT))
    distance = np.linalg.norm(cells - towns, axis=0).min(axis=-1)
    return {"forest": expit(1.5 * forest / forest.std()), "town_distance": distance}


def make_source(cells, keys, **columns):
    centres = GRID.get_cell_centres(cells)
    table = pd.DataFrame({"x": centres.x, "y": centres.y, **columns})
    return Source(table, crs=CRS_NAME, detections="detected", distinct=True, **keys)


def run_simulation(case, seed):
    """The true change, its estimate, and the change in the checklists' raw reporting rate."""
    rng = np.random.default_rng([seed, case == "stable"])
    layers = simulate_layers(rng)
    forest, distance = (layer.ravel() for layer in layers.values())
    logit = -1.8 + 2 * forest + 2 * np.tanh(distance / 8)
    occupancy = expit(logit + SLOPES[case] * np.arange(len(YEARS))[:, None])

    cells = np.tile(rng.choice(len(forest), SITE_COUNT, replace=False), len(YEARS))
    offset = np.arange(len(YEARS)).repeat(SITE_COUNT)
    detected = rng.binomial(3, 0.45 * (rng.random(len(cells)) < occupancy[offset, cells]))
    keys = {"site": "site", "trials": 3}
    monitoring = make_source(cells, keys, site=cells, year=YEARS[offset], detected=detected)

    growth = np.linspace(0, case == "stable", len(YEARS))
    counts = (CHECKLIST_COUNT * (1 + 2 * growth)).astype(int)
    weights = np.exp(-growth[:, None] * distance / 3)
    by_year = zip(counts, weights / weights.sum(axis=1, keepdims=True), strict=True)
    cells = np.concatenate([rng.choice(len(forest), count, p=p) for count, p in by_year])
    offset, duration = np.arange(len(YEARS)).repeat(counts), 5 + rng.gamma(2, 30, len(cells))
    detected = rng.random(len(cells)) < occupancy[offset, cells] * (1 - 0.5 ** (duration / 50))
    columns = {"year": YEARS[offset], "duration": duration, "detected": detected.astype(int)}
    checklists = make_source(cells, {"effort": "duration"}, **columns)

    sources = {"monitoring": monitoring, "checklists": checklists}
    with suppress_notices():
        last = Model(FORMULA, sources, GRID.to_dataset(layers)).fit(seed=seed).compute_trend()
    return last.iloc[-1].filter(regex="^change(_lower|_upper)?$|decline").to_dict() | {
        "truth": occupancy[-1].mean() - occupancy[0].mean(),
        "reporting_change": detected[offset == offset[-1]].mean() / detected[offset == 0].mean()
        - 1,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30)
    count = parser.parse_args().count
    for case in SLOPES:
        table = pd.DataFrame([run_simulation(case, seed) for seed in range(count)])
        is_covered = table["truth"].between(table["change_lower"], table["change_upper"])
        print(
            f"{case}: covered in {is_covered.sum()} of {count}; mean change "
            f"{table['change'].mean():.3f} (true {table['truth'].mean():.3f}); a decline shown in "
            f"{(table['decline_probability'] >= 0.975).sum()}; raw reporting rate "
            f"{table['reporting_change'].mean():+.0%}",
            flush=True,
        )
