"""Simulation-based calibration of the sampler, with random effects and a spatial field.

python benchmarks/rank_calibration.py RESULTS

Each fit is of data simulated from a draw of the prior. If the sampler is exact, the rank of that
draw among the posterior's is uniform. Exits with status 1 if a test rejects uniformity.
"""

from functools import partial

import jax
import numpy as np
import pandas as pd
from numpyro.infer import Predictive
from scipy.stats import chisquare
from study import build_parser, run_study

from isdm_gis import InputError, Model, Source
from isdm_gis.fit.build import make_fit
from isdm_gis.inference.settings import SamplingSettings

SITE_COUNT, VISIT_COUNT, REGION_COUNT, OBSERVER_COUNT = 80, 4, 8, 10
DRAW_COUNT, BIN_COUNT, FAMILY_ERROR_RATE = 99, 10, 0.05
SOURCE = "surveys"


def build_design() -> pd.DataFrame:
    """One row a visit, in the order of the sites."""
    rng = np.random.default_rng(0)
    # Sites 5 km apart give the field two lattices.
    row, column = np.divmod(np.arange(SITE_COUNT), 9)
    sites = pd.DataFrame(
        {
            "site": np.arange(SITE_COUNT),
            "longitude": -76 + 0.06 * column,
            "latitude": 41 + 0.045 * row,
            "forest": rng.normal(size=SITE_COUNT),
            "region": np.arange(SITE_COUNT) % REGION_COUNT,
        }
    )
    visits = sites.loc[sites.index.repeat(VISIT_COUNT)].reset_index(drop=True)
    observer = rng.integers(OBSERVER_COUNT, size=len(visits))
    return visits.assign(day=rng.normal(size=len(visits)), observer=observer)


def build_model(visits: pd.DataFrame, detected: np.ndarray) -> Model:
    keys = {"detections": "detected", "site": "site", "detection": "day + (1 | observer)"}
    sources = {SOURCE: Source(visits.assign(detected=detected), **keys)}
    return Model("forest + (1 | region) + s(x, y)", sources, prior_sd=1)


def compute_ranks(visits: pd.DataFrame, prior: dict[str, np.ndarray], seed: int) -> list[dict]:
    """Of every scalar, and of two entries of each vector: all coefficients, and some levels."""
    try:
        model = build_model(visits, prior[SOURCE][seed].ravel())
    except InputError:  # all sites or none have a detection; selection on data keeps ranks uniform
        return [{"converged": None}]
    fitted = make_fit(model.training, SamplingSettings(), seed)
    row: dict[str, int] = {"converged": fitted.fit.converged}
    for name, draws in fitted.draws.items():
        thinned = draws[np.linspace(0, len(draws) - 1, DRAW_COUNT).astype(int)]
        ranks = np.ravel((thinned < prior[name][seed]).sum(axis=0))
        row |= {f"{name} #{index}": ranks[index] for index in sorted({0, len(ranks) // 2})}
    return [row]


def summarize_ranks(runs: pd.DataFrame) -> pd.DataFrame:
    """By quantity: a chi-square test of the binned ranks, their mean, and the central 90%."""
    ranks = runs.drop(columns=["seed", "converged"]).astype(int)
    bins = ranks * BIN_COUNT // (DRAW_COUNT + 1)
    return pd.DataFrame(
        {
            "p": bins.apply(lambda v: chisquare(np.bincount(v, minlength=BIN_COUNT)).pvalue),
            "mean_rank": ranks.mean(),
            "coverage_90": ((ranks >= 5) & (ranks <= DRAW_COUNT - 5)).mean(),
        }
    )


if __name__ == "__main__":
    arguments = build_parser(__doc__, seed_count=200).parse_args()
    visits = build_design()
    template = build_model(visits, visits["site"].to_numpy() % 2).to_numpyro()
    # One key a seed, so that a draw does not depend on --seeds.
    predictive = jax.jit(Predictive(template, num_samples=1))
    samples = [predictive(jax.random.key(seed)) for seed in range(arguments.seeds)]
    prior = {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}
    jobs = [{"seed": seed} for seed in range(arguments.seeds)]
    runs = run_study(jobs, partial(compute_ranks, visits, prior), arguments).dropna()
    table = summarize_ranks(runs)
    print(table.round(3).to_string())
    adjusted_p = min(1, len(table) * table["p"].min())
    print(f"{runs['converged'].sum():.0f} of {len(runs)} fits converged.")
    print(f"The smallest p, with Bonferroni's correction, is {adjusted_p:.2f}.")
    raise SystemExit(int(adjusted_p < FAMILY_ERROR_RATE))
