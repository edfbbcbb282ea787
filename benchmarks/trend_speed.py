"""Time trend and dynamic fits beside spOccupancy and JAGS, and measure a 20-year map's memory.

    python benchmarks/trend_speed.py [--scale F] [CASE ...]

The cases are trend_iid, trend_spatial, dynamic and memory. `--scale` multiplies the peers'
iterations and the map's cells. Our time is the whole warm `isdm fit` process, and a peer's is
projected to an ESS of 400 on two cores. Needs R with spOccupancy and rjags, and GNU time.
"""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import ISDM, command
from paper_workload import SHARED
from pyproj import CRS
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from isdm_gis.geo.grid import Grid
from isdm_gis.geo.raster.geotiff import write_raster

HUBBARD_TERMS = "year + elevation + I(elevation**2)"
HUBBARD_FORMULAS = {
    "trend_iid": f"{HUBBARD_TERMS} + (1 | site) + (1 | year)",
    "trend_spatial": f"{HUBBARD_TERMS} + ar1(year) + s(x, y)",
}
CROSSBILL_TERMS = "elevation + I(elevation**2) + forest"
SPOCCUPANCY_ITERATIONS, JAGS_ITERATIONS = 3000, 150  # the first has a burn-in of 1,000
WARM_UP_DRAWS = 400
MAP_SHAPE, MAP_YEARS, MAP_SITE_COUNT = (300, 400), np.arange(2001, 2021), 500
MAP_PROJECT = """
species = ["lark"]
grid.like = "height.tif"
covariates.height.raster = "height.tif"
covariates.forest.raster = "forest_{year}.tif"
model.occupancy = "year + s(height) + forest + s(x, y, k=30) + (1 | year)"

[sources.plots]
path = "plots.csv"
crs = "EPSG:32618"
site = "site"
detections = "lark"
trials = 3
"""


def time_fit(directory, name, **formulas):
    """Seconds of a shared project with other formulas, once the compile cache is warm."""
    text = (SHARED / f"projects/{name}.toml").read_text().replace('"../', f'"{SHARED}/')
    for key, formula in formulas.items():
        text = re.sub(rf"(?m)^{key} = .*", f'{key} = "{formula}"', text)
    project = directory / "project.toml"
    fit, cache = [*ISDM, "fit", project, "-o"], {"XDG_CACHE_HOME": str(directory)}
    # A short fit fills the cache. It need not converge.
    project.write_text(f"{text}\n[sampling]\nmax_draws = {WARM_UP_DRAWS}\n")
    subprocess.run([*fit, directory / "short"], env=os.environ | cache, capture_output=True)
    project.write_text(text)
    seconds = command([*fit, directory / "timed"], **cache)[0]
    print(f"  isdm fit: {seconds:.1f} s", flush=True)
    return seconds


def run_peer(directory, *arguments):
    command(["Rscript", *arguments], output := directory / "peer.txt", OPENBLAS_NUM_THREADS="1")
    return output.read_text().strip()


def compare_with_spoccupancy(directory, case, scale):
    seconds = time_fit(directory, "hubbard_brook_trend", occupancy=HUBBARD_FORMULAS[case])
    iterations = 1000 + 25 * max(round((SPOCCUPANCY_ITERATIONS - 1000) * scale / 25), 1)
    script, surveys = "bench/spoccupancy_models.R", "data/hubbard_brook_trends/surveys.csv"
    output = run_peer(directory, SHARED / script, SHARED / surveys, case, "REVI", iterations)
    print(f"  spOccupancy {output}\n  ratio {float(output.split()[-2]) / seconds:.1f}")


def compare_with_jags(directory, case, scale):
    rates = dict.fromkeys(["colonization", "extinction"], f"{CROSSBILL_TERMS} + (1 | year)")
    formulas = {"occupancy": CROSSBILL_TERMS, "detection": "date + forest + (1 | year)", **rates}
    seconds = time_fit(directory, "crossbill_dynamics", **formulas)
    script, iterations = Path(__file__).with_name("dynamic_jags.R"), int(JAGS_ITERATIONS * scale)
    surveys = SHARED / "data/swiss_crossbill/crossbill_long.csv"
    output = run_peer(directory, script, surveys, max(iterations, 20))
    setup, sampling, ess = map(float, output.split()[-3:])
    projected = setup + sampling * 400 / ess
    print(f"  JAGS: {setup + sampling:.0f} s, least ESS {ess:.0f}; ESS 400 in {projected:.0f} s")
    print(f"  ratio {projected / seconds:.1f}")


def measure_map_memory(directory, case, scale):
    rng, shape = np.random.default_rng(0), [int(side * scale**0.5) for side in MAP_SHAPE]
    grid = Grid(CRS(32618), from_origin(300_000, 4_700_000, 1000, 1000), np.ones(shape, bool))
    height, forest = (gaussian_filter(rng.standard_normal(shape), 5) * 18 for _ in range(2))
    write_raster(directory / "height.tif", grid, {"height": height})
    cells = rng.choice(grid.mask.size, MAP_SITE_COUNT)
    centres, tables = grid.get_cell_centres(cells), []
    for offset, year in enumerate(MAP_YEARS):
        layer = expit(forest - 0.03 * offset)
        write_raster(directory / f"forest_{year}.tif", grid, {"forest": layer})
        occupancy = expit(height + 2 * layer - 0.05 * offset).flat[cells]
        lark = rng.binomial(3, 0.5 * (rng.random(len(cells)) < occupancy))
        columns = {"site": range(len(cells)), "x": centres.x, "y": centres.y}
        tables.append(pd.DataFrame(columns | {"year": year, "lark": lark}))
    pd.concat(tables).to_csv(directory / "plots.csv", index=False)
    (project := directory / "project.toml").write_text(MAP_PROJECT)
    seconds, gigabytes = command([*ISDM, "run", project, "-o", directory / "results"])
    print(f"  isdm run, 20 years of {grid.mask.size:,} cells: {seconds:.0f} s, {gigabytes:.2f} GB")


CASES = dict.fromkeys(HUBBARD_FORMULAS, compare_with_spoccupancy)
CASES |= {"dynamic": compare_with_jags, "memory": measure_map_memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as name:
            CASES[case](Path(name), case, arguments.scale)
