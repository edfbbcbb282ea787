"""Compare estimates of `isdm check` with warm runs: python benchmarks/cost_estimates.py [CASE]"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from fit_speed import time_command, write_shared_project
from paper_workload import write_paper_project
from scipy.special import expit

import isdm_gis

SOURCE = """
[sources.survey{index}]
path = "survey{index}.csv"
site = "site"
detections = "lark"
detection = "{detection}"
"""


def write_surveys(directory, site_count, visit_count, detection, source_count=1, occupancy="a + b"):
    rng = np.random.default_rng(7100)
    text = f'species = ["lark"]\nmodel.occupancy = "{occupancy}"\n'
    for index in range(source_count):
        count = int(site_count * rng.uniform(0.5, 1.5)) if source_count > 1 else site_count
        sites = pd.DataFrame(rng.standard_normal((count, 4)).round(3), columns=list("abcd"))
        is_occupied = rng.random(count) < expit(sites["a"].to_numpy())
        site = np.arange(count).repeat(visit_count)
        day, team = rng.standard_normal(len(site)).round(4), rng.integers(80, size=len(site))
        lark = is_occupied[site] & (rng.random(len(site)) < expit(0.5 * day - 1))
        table = sites.loc[site].assign(site=site, day=day, team=team, lark=lark * 1)
        table.to_csv(directory / f"survey{index}.csv", index=False)
        text += SOURCE.format(index=index, detection=detection)
    (project := directory / "project.toml").write_text(text)
    return project


def write_sample(directory):
    isdm_gis.write_example(directory / "sample")
    return directory / "sample/project.toml"


SHARED_PROJECTS = (
    "hubbard_brook",
    "hubbard_brook_trend",
    "crossbill_dynamics",
    "pennsylvania_songbirds",
    "pennsylvania_warbler",
)
CASES = {name: partial(write_shared_project, name=name) for name in SHARED_PROJECTS} | {
    "sample": write_sample,
    "paper": partial(write_paper_project, seed=7100),
    "sources": partial(
        write_surveys, site_count=60, visit_count=3, detection="day", source_count=200
    ),
    "visits": partial(
        write_surveys, site_count=5000, visit_count=100, detection="s(day) + C(team)"
    ),
    "coefficients": partial(
        write_surveys,
        site_count=5000,
        visit_count=3,
        detection="day",
        occupancy="s(a, b, k=200) + s(c, d, k=200)",
    ),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as name:
            project = CASES[case](Path(name))
            estimate = isdm_gis.check_project(project).attrs
            cold, _ = time_command(project, name, name="run")
            seconds, gigabytes = time_command(project, name, name="run")
        print(
            f"{case}: {seconds:.1f} s ({cold:.1f} cold), {gigabytes:.2f} GB; estimated "
            f"{estimate['seconds']:.1f} s, {estimate['bytes'] / 1e9:.2f} GB",
            flush=True,
        )
