"""Whether the variant meant for a fault in the data gives a better map than the model without it.

python benchmarks/planted_faults.py RESULTS
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from simulated_species import DELTA, SPECIES, Landscape, draw_smooth_noise
from study import build_parser, format_mean, run_study

from isdm_gis import Model
from isdm_gis.assessment.variants import list_variants
from isdm_gis.model.settings import FALSE_POSITIVE_RATE
from isdm_gis.workflow.inputs import Reader
from isdm_gis.workflow.project import ProjectFile

FIRST_SEED = 2001
FALSE_RATE = 0.1
# For each fault, pairs of a remedy and the same model without it. The matching remedy is first.
PAIRS = {
    "clustered effort": [("R1", "F2"), ("R1", "F5")],
    "false positives": [("E1", "R1")],
    "shifted range": [("O3", "R2"), ("O2", "R2"), ("O1", "R2")],
}


def simulate_surveys(landscape: Landscape, fault: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    atlas = landscape.simulate_atlas(landscape.draw_sites(300))
    if fault == "clustered effort":
        sites = pd.concat([landscape.draw_sites(1000), landscape.draw_hotspots(25, 1000)])
        return atlas, landscape.simulate_checklists(
            sites, effort_factor=np.exp(0.7 * draw_smooth_noise(landscape.rng, 8))
        )
    if fault == "false positives":
        return atlas, landscape.simulate_checklists(landscape.draw_sites(1200), FALSE_RATE)
    old_atlas = landscape.simulate_atlas(landscape.draw_sites(400, former=True))
    sites = pd.concat([landscape.draw_sites(700), landscape.draw_sites(600, former=True)])
    return pd.concat([atlas, old_atlas]), landscape.simulate_checklists(sites)


def measure_variants(seed: int, fault: str) -> list[dict]:
    landscape, rows = Landscape.draw(seed, "common"), []
    with tempfile.TemporaryDirectory() as directory:
        path = landscape.write_project(Path(directory), *simulate_surveys(landscape, fault))
        file = ProjectFile.open(path)
        for variant in list_variants(file.project):
            if variant.name not in np.ravel(PAIRS[fault]):
                continue
            project = file.changed(SPECIES, variant.changes, variant.name)
            model = Model.from_inputs(SPECIES, Reader([(SPECIES, project)]).inputs(project))
            fit, metrics = landscape.evaluate_model(model)
            means = fit.metadata.sources["checklists"].effort_means
            truth = {name: DELTA[name] * mean for name, mean in means.items()}
            truth[FALSE_POSITIVE_RATE] = FALSE_RATE
            for row in fit.coefficients().query("part == 'checklists'").itertuples():
                if row.term in truth:
                    metrics[row.term] = float(row.lower <= truth[row.term] <= row.upper)
            rows.append({"variant": variant.name, **metrics})
    return rows


def print_report(runs: pd.DataFrame) -> None:
    groups = runs.groupby(["fault", "variant"])
    table = groups.agg(
        converged=("converged", "sum"), rmse=("rmse", "mean"), coverage=("coverage", "mean")
    )
    covered = groups[[*DELTA, FALSE_POSITIVE_RATE]].sum(min_count=1)
    print(table.join(covered.add_prefix("covers ")).round(3).to_string())
    for fault, pairs in PAIRS.items():
        errors = runs[runs["fault"] == fault].pivot_table("rmse", "seed", "variant")
        for remedy, baseline in pairs:
            gain = (errors[baseline] - errors[remedy]).dropna()
            print(
                f"{fault}: {remedy} lowers the error of {baseline} by {format_mean(gain)} "
                f"({gain.mean() / gain.sem():.1f} SE), in {(gain > 0).sum()} of {len(gain)} seeds"
            )


if __name__ == "__main__":
    arguments = build_parser(__doc__, seed_count=20).parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    jobs = [{"seed": seed, "fault": fault} for seed in seeds for fault in PAIRS]
    print_report(run_study(jobs, measure_variants, arguments))
