"""The map error of candidate default detection models, where occupancy is known.

python benchmarks/detection_defaults.py RESULTS {ebird,ebird_alone,bbs}

Effort is shorter in forest, and each observer surveys near one point, so a detection model that
omits either biases the map. The truths have several forms, and the candidates nest only some.
"""

from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit
from simulated_species import DELTA, GRID, SPECIES, Landscape
from study import build_parser, format_mean, run_study

from isdm_gis import Model, Source

OCCUPANCY = "s(height, k=5) + s(forest, k=5) + s(x, y, k=30)"
LOG_EFFORT = "log1p(duration) + log1p(distance)"
TIMING = "s(day, k=5) + s(time, k=5)"
EBIRD_CANDIDATES = {
    "paper": {"effort": list(DELTA)},
    "log effort": {"detection": LOG_EFFORT},
    "timing": {"detection": f"{LOG_EFFORT} + {TIMING}"},
    "timing, observer": {"detection": f"{LOG_EFFORT} + {TIMING} + (1 | observer)"},
}
BBS_CANDIDATES = {
    "constant": {"detection": "1"},
    "timing": {"detection": TIMING},
    "timing, route": {"detection": f"{TIMING} + (1 | route)"},
    "timing, observer": {"detection": f"{TIMING} + (1 | observer)"},
}
# Each study's truths and candidates. The first candidate is the reference.
STUDIES = {
    "ebird": (("paper", "hazard", "logit"), EBIRD_CANDIDATES),
    "ebird_alone": (("paper", "hazard", "logit"), EBIRD_CANDIDATES),
    "bbs": (("constant", "observers", "observers and routes"), BBS_CANDIDATES),
}
FIRST_SEED = 101
CHECKLIST_COUNT, OBSERVER_COUNT, ATLAS_SITE_COUNT = 2000, 120, 200
ROUTE_COUNT, STOP_COUNT, YEAR_COUNT = 20, 25, 4
OBSERVER_SD, OBSERVER_RANGE_KM, ROUTE_SD = 0.7, 4, 0.5


def compute_timing_effect(day: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Song peaks at dawn, with a smaller peak at dusk, and declines late in the season."""
    diurnal = 1.2 * np.exp(-(((time - 6.5) / 2.5) ** 2)) + 0.6 * np.exp(-(((time - 19) / 2) ** 2))
    return diurnal - 0.4 - 0.8 * expit((day - 175) / 5)


def simulate_checklists(landscape: Landscape, truth: str) -> pd.DataFrame:
    rng, count = landscape.rng, CHECKLIST_COUNT
    activity = rng.lognormal(0, 1.3, OBSERVER_COUNT)
    observer = rng.choice(OBSERVER_COUNT, count, p=activity / activity.sum())
    centers = rng.uniform(0, GRID.shape, (OBSERVER_COUNT, 2))
    position = rng.normal(centers[observer], OBSERVER_RANGE_KM).astype(int)
    sites = landscape.locate_sites(np.ravel_multi_index(position.T, GRID.shape, mode="clip"))
    factor = np.exp(-0.4 * landscape.layers["forest"][sites["cell"]])
    duration = (3 + factor * rng.gamma(1.3, 35, count)).round().clip(max=299)
    distance = (factor * rng.gamma(1.5, 1.2, count) * (rng.random(count) < 0.6)).round(2).clip(0, 9)
    day = rng.integers(145, 187, count)
    time = (rng.uniform(5, 9, OBSERVER_COUNT)[observer] + rng.gamma(1.2, 3, count)).clip(max=21)
    effort = DELTA["duration"] * duration + DELTA["distance"] * distance
    shift = compute_timing_effect(day, time) + rng.normal(0, OBSERVER_SD, OBSERVER_COUNT)[observer]
    probability = {
        "paper": 1 - 0.5**effort,
        "hazard": 1 - 0.5 ** (effort**0.6 * np.exp(0.7 * shift)),
        "logit": expit(-1.5 + 2.5 * duration / (duration + 40) + 0.2 * distance + shift),
    }[truth]
    detected = sites["occupied"] & (rng.random(count) < probability)
    columns = {"duration": duration, "distance": distance, "day": day, "time": time}
    return sites.assign(**columns, observer=observer, lark=detected.astype(int))


def simulate_stops(landscape: Landscape, truth: str) -> pd.DataFrame:
    """Straight routes. An observer runs two of them, and each has one change of observer."""
    rng = landscape.rng
    route, year, stop = np.indices((ROUTE_COUNT, YEAR_COUNT, STOP_COUNT)).reshape(3, -1)
    start, end = rng.uniform(0, GRID.shape, (2, ROUTE_COUNT, 2))
    direction = (end - start) / np.linalg.norm(end - start, axis=1, keepdims=True)
    position = (start[route] + 0.8 * stop[:, None] * direction[route]).astype(int)
    sites = landscape.locate_sites(np.ravel_multi_index(position.T, GRID.shape, mode="clip"))
    pair = start[:, 1].argsort().argsort() // 2
    observer = 2 * pair[route] + (year >= rng.integers(1, 3 * YEAR_COUNT, ROUTE_COUNT)[route])
    day = rng.integers(148, 186, (ROUTE_COUNT, YEAR_COUNT))[route, year]
    time = rng.uniform(4.8, 5.5, (ROUTE_COUNT, YEAR_COUNT))[route, year] + 4.5 * stop / STOP_COUNT
    shift = compute_timing_effect(day, time) + rng.normal(0, OBSERVER_SD, ROUTE_COUNT)[observer]
    logit = {
        "constant": 0,
        "observers": shift,
        "observers and routes": shift + rng.normal(0, ROUTE_SD, ROUTE_COUNT)[route],
    }[truth]
    detected = sites["occupied"] & (rng.random(len(route)) < expit(logit - 0.3))
    return sites.assign(day=day, time=time, route=route, observer=observer, lark=detected * 1)


def measure_fit(study: str, seed: int, truth: str, candidate: str) -> list[dict]:
    landscape = Landscape.draw(seed, "common")
    records = (simulate_stops if study == "bbs" else simulate_checklists)(landscape, truth)
    sources = {"records": Source(records, detections=SPECIES, **STUDIES[study][1][candidate])}
    if study != "ebird_alone":
        atlas = landscape.simulate_atlas(landscape.draw_sites(ATLAS_SITE_COUNT))
        sources["atlas"] = Source(atlas, detections=SPECIES, trials="visits")
    return [landscape.evaluate_model(Model(OCCUPANCY, sources, landscape.covariates))[1]]


def print_report(runs: pd.DataFrame, reference: str) -> None:
    errors = np.log(runs.pivot_table("rmse", ["seed", "truth"], "candidate"))
    changes = 100 * errors.sub(errors[reference], axis=0).stack().rename("change")
    table = (
        runs.join(changes, on=["seed", "truth", "candidate"])
        .groupby(["truth", "candidate"], sort=False)
        .agg(
            fits=("seed", "size"),
            converged=("converged", "sum"),
            rmse=("rmse", "mean"),
            change=("change", lambda values: format_mean(values, 1)),
            coverage=("coverage", "mean"),
            cpu_seconds=("cpu_seconds", "median"),
        )
    )
    print(f"change is 100 × log(error / error with '{reference}').\n{table.round(3).to_string()}")


if __name__ == "__main__":
    parser = build_parser(__doc__, seed_count=6)
    parser.add_argument("study", choices=STUDIES)
    arguments = parser.parse_args()
    truths, candidates = STUDIES[arguments.study]
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    jobs = [
        {"study": arguments.study, "seed": seed, "truth": truth, "candidate": candidate}
        for seed, truth, candidate in product(seeds, truths, candidates)
    ]
    runs = run_study(jobs, measure_fit, arguments)
    print_report(runs[runs["study"] == arguments.study], next(iter(candidates)))
