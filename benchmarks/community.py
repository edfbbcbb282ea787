"""The community model's speed, held-out scores and coverage: python benchmarks/community.py [CASE]

`hubbard_brook` needs R with spOccupancy.
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from fit_speed import time_command, time_peer, write_shared_project
from paper_workload import SHARED
from scipy.special import expit
from study import format_mean

import isdm_gis

SWISS_SURVEYS = SHARED / "data/counts/swiss_community_2014.csv"
SWISS_PROJECT = """
species = {species}
validation.folds = 2
model.occupancy = "elevation + I(elevation**2) + forest"
model.community = {community}
[sources.squares]
path = '{path}'
site = "site"
counts = "{{species}}"
detection = "date + I(date**2) + duration"
"""
MAX_RARE_DETECTIONS = 20


def count_swiss_detections():
    counts = (pd.read_csv(SWISS_SURVEYS).iloc[:, 10:] > 0).sum()
    return counts[counts > 0]


def write_swiss_project(directory, species, is_community=True):
    keys = {"species": json.dumps(list(species)), "community": json.dumps(is_community)}
    (project := directory / "swiss.toml").write_text(
        SWISS_PROJECT.format(path=SWISS_SURVEYS, **keys)
    )
    return project


def compare_hubbard_brook(directory):
    project = write_shared_project(directory, "hubbard_brook_community")
    (cold, _), (warm, gigabytes) = (time_command(project, directory) for _ in range(2))
    print(f"  isdm fit: {cold:.1f} s cold, {warm:.1f} s warm, {gigabytes:.2f} GB")
    script, surveys = "bench/spoccupancy_models.R", "data/hubbard_brook_trends/surveys.csv"
    peer = time_peer(directory, SHARED / script, SHARED / surveys, "community_2015", "OVEN", 10_000)
    print(f"  ratio {peer / warm:.1f}")


def time_swiss_species(directory):
    for step in (4, 1):
        species = count_swiss_detections().sort_values().index[::step]
        seconds, gigabytes = time_command(write_swiss_project(directory, species), directory)
        print(f"  {len(species)} species: {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)


def score_rare_species(directory):
    """Alone, a species needs a detection in every training fold, so not all are scored."""
    counts, apart = count_swiss_detections(), []
    for name in counts.index[counts < MAX_RARE_DETECTIONS]:
        try:
            apart.append(isdm_gis.validate_project(write_swiss_project(directory, [name], False)))
        except (isdm_gis.InputError, isdm_gis.NotConvergedError) as error:
            print(f"  alone, {str(error)[:80]}", flush=True)
    together = isdm_gis.validate_project(write_swiss_project(directory, counts.index)).predictions
    apart = pd.concat([validation.predictions for validation in apart])
    both = apart.merge(together, on=["species", "record", "observed", "unit"])
    scores = [
        np.log(np.where(both["observed"], both[name], 1 - both[name]))
        for name in ("predicted_x", "predicted_y")
    ]
    gain = pd.Series(scores[1] - scores[0]) * both["unit"].nunique() / len(both)
    print(f"  {both['species'].nunique()} species; log score apart {scores[0].mean():.5f}")
    print(f"  gain, paired by site: {format_mean(gain.groupby(both['unit']).sum(), 5)}")


def measure_richness_coverage(directory, seed_count=30, species_count=8, site_count=150):
    """Intercepts are uniform over the species, and so not drawn from the model's prior."""
    coverage, names = [], [f"species {number}" for number in range(species_count)]
    for seed in range(7100, 7100 + seed_count):
        rng = np.random.default_rng(seed)
        beta = rng.normal([0, 0.5, -0.3], [0, 0.8, 0.5], (species_count, 3))
        beta[:, 0] = rng.uniform(-3, 1.5, species_count)
        sites = pd.DataFrame(rng.standard_normal((site_count + 200, 2)), columns=["a", "b"])
        occupancy = expit(beta[:, 0] + sites.to_numpy() @ beta[:, 1:].T)
        detection = (rng.random(occupancy.shape) < occupancy) * rng.uniform(0.2, 0.7, species_count)
        table = sites.join(pd.DataFrame(rng.binomial(4, detection), columns=names))[:site_count]
        sources = {"atlas": isdm_gis.Source(table, detections="{species}", trials=4)}
        fits = isdm_gis.Community("a + b", sources, species=names).fit()
        assert all(fit.converged for fit in fits.values())
        richness = sum(fit.occupancy_draws(sites[site_count:]) for fit in fits.values())
        lower, upper = richness.quantile([0.025, 0.975], ["chain", "draw"]).to_numpy()
        truth = occupancy[site_count:].sum(axis=1)
        coverage.append(100 * np.mean((lower < truth) & (truth < upper)))
    print(f"  95% intervals cover {format_mean(pd.Series(coverage), 1)}% of new sites")


CASES = {
    "hubbard_brook": compare_hubbard_brook,
    "swiss": time_swiss_species,
    "rare_species": score_rare_species,
    "richness": measure_richness_coverage,
}

if __name__ == "__main__":
    logging.getLogger("isdm_gis").setLevel(logging.ERROR)
    for case in sys.argv[1:] or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as name:
            CASES[case](Path(name))
