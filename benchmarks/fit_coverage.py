"""How often the paper-sized fit's 95% intervals hold the true occupancy.

python benchmarks/fit_coverage.py [--seeds N] [--scale F]
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import pandas as pd
from paper_workload import write_paper_project

import isdm_gis

FIRST_SEED = 101


def measure(seed: int, rare: bool, scale: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        project = write_paper_project(Path(folder), seed, rare=rare, scale=scale)
        start = time.perf_counter()
        fit = isdm_gis.run_project(project, Path(folder) / "results", maps=False)["simulated"]
        seconds = time.perf_counter() - start
        table = pd.read_csv(project.with_suffix(".csv"))
    found = fit.predict_table(table)
    return {
        "species": "rare" if rare else "common",
        "coverage": table.true_psi.between(found.occupancy_lower, found.occupancy_upper).mean(),
        "rmse": ((found.occupancy - table.true_psi) ** 2).mean() ** 0.5,
        "seconds": seconds,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--scale", type=float, default=1)
    given = parser.parse_args()
    logging.getLogger("isdm_gis").setLevel(logging.ERROR)
    seeds = range(FIRST_SEED, FIRST_SEED + given.seeds)
    runs = pd.DataFrame(measure(s, rare, given.scale) for rare in (False, True) for s in seeds)
    print(runs.groupby("species").agg(["mean", "min", "max"]).round(3).to_string())
