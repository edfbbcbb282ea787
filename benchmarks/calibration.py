"""Coverage and error of maps of simulated species, and the choice of two defaults.

python benchmarks/calibration.py RESULTS {field,single_visit,smoothing_prior,summary_form}

A default is the option with the lower map error over all arms, on seeds from TUNING_SEED. The
defaults are then reported on seeds from REPORTING_SEED, which play no part in any choice.
"""

from itertools import product

import numpy as np
import pandas as pd
from simulated_species import COVARIATE_TERMS, MEAN_OCCUPANCY, Landscape, build_sources
from study import build_parser, format_mean, run_study

from isdm_gis import Model

TUNING_SEED, REPORTING_SEED = 1, 3001
LATTICE, FIXED_BASIS = "s(x, y)", "s(x, y, k=30)"
# Each study's arms, as (visits to an atlas site, patch SD, options). The default option is first.
STUDIES = {
    "field": [(4, 1, (LATTICE,)), (4, 0, (LATTICE, FIXED_BASIS))],
    "single_visit": [(1, 0, (LATTICE, FIXED_BASIS))],
    "smoothing_prior": [(visits, 0, ("lognormal", "jagam")) for visits in (4, 1)],
    # Summaries help only where checklists see patches that the covariates miss.
    "summary_form": [(4, 1, ("log", "raw"))],
}
TUNING_STUDIES = ("smoothing_prior", "summary_form")
TUNING_MAX_DRAWS = 12_000  # a fifth of the default limit


def measure_fit(
    study: str, seed: int, abundance: str, visits: int, patch_sd: int, option: str
) -> list[dict]:
    landscape, keys = Landscape.draw(seed, abundance, patch_sd), {}
    if study == "summary_form":
        atlas_sites, keys = landscape.draw_sites(1500), {"role": "covariate"}
        sites = pd.concat([landscape.draw_sites(6000), landscape.draw_hotspots(100, 3000)])
    else:
        atlas_sites, sites = landscape.draw_sites(600), landscape.draw_sites(900)
    sources = build_sources(
        landscape.simulate_atlas(atlas_sites, visits), landscape.simulate_checklists(sites), **keys
    )
    if study in TUNING_STUDIES:
        formula = f"{COVARIATE_TERMS} + {FIXED_BASIS}"
        model = Model(formula, sources, landscape.covariates, **{study: option})
        return [landscape.evaluate_model(model, max_draws=TUNING_MAX_DRAWS)[1]]
    model = Model(f"{COVARIATE_TERMS} + {option}", sources, landscape.covariates)
    return [landscape.evaluate_model(model)[1]]


def print_report(runs: pd.DataFrame, options: tuple[str, ...]) -> None:
    table = runs.groupby(["patch_sd", "abundance", "visits", "option"]).agg(
        fits=("seed", "size"),
        converged=("converged", "sum"),
        relative=("relative", "sum"),
        coverage=("coverage", lambda values: format_mean(100 * values, 1)),
        min_coverage=("coverage", "min"),
        rmse=("rmse", format_mean),
        cpu_seconds=("cpu_seconds", "median"),
    )
    print(table.round(2).to_string())
    errors = np.log(runs.pivot_table("rmse", ["seed", "abundance", "visits", "patch_sd"], "option"))
    changes = 100 * (errors[options[0]] - errors[options[1]]).dropna()
    print(f"100 × log(error with {options[0]} / with {options[1]}):")
    for abundance, arm in [*changes.groupby("abundance"), ("all", changes)]:
        # The arms of one seed share a landscape, so a seed is the independent unit.
        print(f"  {abundance}: {format_mean(arm.groupby('seed').mean(), 1)}")


if __name__ == "__main__":
    parser = build_parser(__doc__, seed_count=10)
    parser.add_argument("study", choices=STUDIES)
    arguments = parser.parse_args()
    study, arms = arguments.study, STUDIES[arguments.study]
    first_seed = TUNING_SEED if study in TUNING_STUDIES else REPORTING_SEED
    jobs = [
        {"study": study, "seed": seed, "abundance": abundance}
        | {"visits": visits, "patch_sd": patch_sd, "option": option}
        for seed, abundance, (visits, patch_sd, options) in product(
            range(first_seed, first_seed + arguments.seeds), MEAN_OCCUPANCY, arms
        )
        for option in options
    ]
    runs = run_study(jobs, measure_fit, arguments)
    print_report(runs[runs["study"] == study], arms[-1][2])
