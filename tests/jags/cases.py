"""Four small projects that between them use every observation model.

To remake answers.csv, with JAGS and R's rjags installed:

    python -m tests.jags.cases FOLDER
    Rscript tests/jags/answers.R FOLDER tests/jags/answers.csv
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pyproj import CRS
from rasterio.transform import from_origin
from scipy.special import expit

from isdm_gis.geo.grid import Grid
from isdm_gis.geo.raster.geotiff import write_raster

GRID = Grid(
    CRS.from_epsg(32618), from_origin(490_000, 4_500_000, 1000, 1000), np.ones((15, 20), bool)
)
SOURCES = {
    "trials": 'detections = "found"\ntrials = 4\ndetection = "day + I(day**2)"',
    "visits": 'detections = "found"\nsite = "site"\ndetection = "wind"',
    "effort": 'detections = "found"\neffort = ["duration", "distance"]',
    "perfect": 'detections = "found"\ntrials = 3\ndetection = "perfect"',
    "false_effort": 'detections = "found"\neffort = ["duration", "distance"]\n'
    'role = "false-positive"',
    "false_formula": 'detections = "found"\ntrials = 5\nrole = "false-positive"',
    "lists": 'counts = "found"\nrole = "covariate"',
    "coarse": 'detections = "found"\ntrials = 4\nsupport = "3km"',
    "sightings": 'counts = "found"\npresence_only = true\nbias = "road"\ndistinct = true',
}
CASES = {
    "detection": ["visits", "effort", "perfect"],
    "false_positives": ["trials", "false_effort", "false_formula"],
    "covariate": ["trials", "lists"],
    "presences_and_support": ["trials", "coarse", "sightings"],
}
HEAD = """
species = ["lark"]
grid.like = "height.tif"
covariates = { height.raster = "height.tif", road.raster = "road.tif" }
model.occupancy = "height + I(height**2)"
sampling.ess = 2000
"""


def write_cases(folder):
    # RandomState's streams never change between releases of NumPy, so the stored answers hold.
    rng = np.random.RandomState(5)
    row, column = np.indices(GRID.shape)
    height = 500 + 120 * np.sin(column / 3) + 8 * row + rng.normal(0, 50, GRID.shape).round()
    road = rng.gamma(2, 1, GRID.shape).round(2)
    for name, layer in {"height": height, "road": road}.items():
        write_raster(folder / f"{name}.tif", GRID, {name: layer})
    cells = pd.DataFrame(
        {
            "x": 490_500 + 1000 * column.ravel(),
            "y": 4_499_500 - 1000 * row.ravel(),
            "height": height.ravel(),
            "road": road.ravel(),
        }
    )
    cells.to_csv(folder / "cells.csv", index=False)
    scaled = (cells["height"].to_numpy() - 560) / 110
    logit = 0.1 + scaled - 0.3 * scaled**2 + rng.normal(0, 0.7, len(cells))

    def sites(count, among=cells.index, jitter=450, offset=0):
        chosen = rng.choice(among, count)
        table = cells.loc[chosen, ["x", "y"]] + rng.randint(-jitter, jitter + 1, (count, 2))
        return table.reset_index(drop=True), rng.rand(count) < expit(logit[chosen] + offset)

    def checklists(count, false_rate):
        table, present = sites(count)
        duration = rng.randint(5, 150, count)
        distance = (rng.gamma(1.5, 1.5, count) * (rng.rand(count) < 0.6)).round(1)
        chance = 1 - np.where(present, 0.5, 1 - false_rate) ** (duration / 60 + 0.3 * distance)
        return table.assign(duration=duration, distance=distance, found=rng.binomial(1, chance))

    tables = {"effort": checklists(250, 0), "false_effort": checklists(300, 0.1)}
    table, present = sites(200)
    day = rng.randint(140, 190, 200)
    chance = expit(0.2 - 0.02 * (day - 165) - 0.002 * (day - 165) ** 2)
    tables["trials"] = table.assign(day=day, found=rng.binomial(4, present * chance))
    table, present = sites(100)
    site = rng.permutation(np.repeat(np.arange(100), rng.randint(1, 5, 100)))
    wind = rng.randint(0, 7, len(site))
    found = rng.binomial(1, present[site] * expit(1 - 0.4 * wind))
    tables["visits"] = table.iloc[site].assign(site=site, wind=wind, found=found)
    chosen = rng.choice(cells.index, 60)
    tables["perfect"] = cells.loc[chosen, ["x", "y"]].assign(
        found=rng.binomial(3, expit(logit[chosen]))
    )
    table, present = sites(150)
    tables["false_formula"] = table.assign(found=rng.binomial(5, np.where(present, 0.6, 0.08)))
    table, present = sites(900)
    tables["lists"] = table.assign(found=present * rng.poisson(1.2, 900))
    inner = np.flatnonzero((row % 14 > 0) & (column % 19 > 0))
    table, present = sites(120, inner, jitter=0, offset=1)
    tables["coarse"] = table.assign(found=rng.binomial(4, present * 0.5))
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)

    counts = rng.poisson(0.5 * np.logaddexp(0, logit) * np.exp(0.3 * cells["road"].to_numpy()))
    cells.assign(found=counts).to_csv(folder / "sightings_by_cell.csv", index=False)
    sightings = cells.loc[np.repeat(cells.index, counts), ["x", "y"]].assign(found=1)
    sightings.to_csv(folder / "sightings.csv", index=False)

    for case, names in CASES.items():
        sections = [
            f'[sources.{name}]\npath = "{name}.csv"\nx = "x"\ny = "y"\ncrs = 32618\n'
            f"{SOURCES[name]}\n"
            for name in names
        ]
        (folder / f"{case}.toml").write_text(HEAD + "".join(sections))


if __name__ == "__main__":
    write_cases(Path(sys.argv[1]))
