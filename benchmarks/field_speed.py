"""Time the default spatial field and random effects: python benchmarks/field_speed.py [CASE ...]

`spatial_2015` needs R with spOccupancy.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from fit_speed import time_command, time_model, time_peer
from measuring import command
from paper_workload import SHARED
from scipy.ndimage import gaussian_filter
from scipy.special import expit

import isdm_gis

CHECKLIST_COUNT, OBSERVER_COUNT, SITE_COUNT, SIDE_KM = 100_000, 5000, 40_000, 350
PROJECT = """
species = ["{species}"]
model = {{ occupancy = "{occupancy}", prior_sd = 1.65 }}
[sources.surveys]
path = '{path}'
crs = "EPSG:26919"
site = "site"
detections = "{species}"
detection = "{detection}"
"""


def write_project(directory, name, **keys):
    (project := directory / f"{name}.toml").write_text(PROJECT.format(**keys))
    return project


def simulate_checklists(rng):
    """Observers differ in skill and in their number of checklists, and sites in their visits."""
    position = rng.uniform(0, SIDE_KM, (SITE_COUNT, 2))
    surfaces = [gaussian_filter(rng.standard_normal((SIDE_KM,) * 2), km) for km in (10, 3, 15)]
    height, forest, field = ((s / s.std())[*position.astype(int).T] for s in surfaces)
    is_occupied = rng.random(SITE_COUNT) < expit(forest - 0.5 * height**2 + 0.8 * field)
    site = rng.integers(SITE_COUNT, size=CHECKLIST_COUNT)
    activity = rng.lognormal(0, 1, OBSERVER_COUNT)
    observer = rng.choice(OBSERVER_COUNT, CHECKLIST_COUNT, p=activity / activity.sum())
    duration = rng.standard_normal(CHECKLIST_COUNT)
    detection = expit(0.5 * duration + rng.normal(0, 0.7, OBSERVER_COUNT)[observer])
    x, y = (1000 * position + [300_000, 4_600_000]).T
    sites = pd.DataFrame({"x": x, "y": y, "height": height, "forest": forest})
    lark = is_occupied[site] & (rng.random(CHECKLIST_COUNT) < detection)
    return sites.loc[site].assign(site=site, observer=observer, duration=duration, lark=lark * 1)


def measure_observers(directory):
    simulate_checklists(np.random.default_rng(7100)).to_csv(
        path := directory / "a.csv", index=False
    )
    seconds = []
    for field, observer in (("", ""), (" + s(x, y)", " + (1 | observer)")):
        formulas = {
            "occupancy": f"s(height) + s(forest){field}",
            "detection": f"duration{observer}",
        }
        project = write_project(directory, "lark", species="lark", path=path, **formulas)
        (cold, _), (warm, gigabytes) = (time_command(project, directory) for _ in range(2))
        print(f"  {formulas}: {cold:.1f} s cold, {warm:.1f} s warm, {gigabytes:.2f} GB", flush=True)
        seconds.append(warm)
    print(f"  ratio {seconds[1] / seconds[0]:.1f}")


def compare_spatial(directory):
    path = SHARED / "data/hubbard_brook/hbef2015.csv"
    keys = {"path": path, "occupancy": "elevation + I(elevation**2) + s(x, y)"}
    keys["detection"] = "day + tod + I(day**2)"
    projects = [write_project(directory, name, species=name, **keys) for name in ("REVI", "OVEN")]
    (cold, _), (warm, _) = (time_command(project, directory) for project in projects)
    _, running = map(time_model, projects)
    print(f"  isdm: {cold:.1f} s cold, {warm:.1f} s warm; Model.fit {running:.1f} s")
    surveys = SHARED / "data/hubbard_brook_trends/surveys.csv"
    script = SHARED / "bench/spoccupancy_models.R"
    peer = time_peer(directory, script, surveys, "spatial_2015", "OVEN", 10_000)
    print(f"  peer / isdm: {peer / warm:.1f}; peer / Model.fit: {peer / running:.1f}")
    (fit,) = isdm_gis.run_project(projects[1], directory / "results", maps=False).values()
    sites = pd.read_csv(path).groupby("site")[["x", "y", "elevation"]].mean()
    ours = fit.predict_table(sites, crs="EPSG:26919")["occupancy"]
    script, output = Path(__file__).with_name("field_spoccupancy.R"), directory / "occupancy.txt"
    command(["Rscript", script, path], output)
    print(f"  correlation of site occupancy: {np.corrcoef(ours, np.loadtxt(output))[0, 1]:.3f}")


CASES = {"observers": measure_observers, "spatial_2015": compare_spatial}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as name:
            CASES[case](Path(name))
