"""The mallard's negative binomial N-mixture model, beside JAGS with the same priors.

    python benchmarks/abundance_speed.py [--iterations N]

Needs R with rjags. JAGS's time is projected to an ESS of 400, with one chain on each of two cores.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from fit_speed import time_command, time_model, write_shared_project
from paper_workload import SHARED
from trend_speed import run_peer

RUN_COUNT = 3

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=3000)
    iterations = parser.parse_args().iterations
    with tempfile.TemporaryDirectory() as name:
        project = write_shared_project(directory := Path(name), "mallard")
        cold, *warm = (time_command(project, directory)[0] for _ in range(1 + RUN_COUNT))
        in_memory = [time_model(project) for _ in range(1 + RUN_COUNT)][1:]
        script = Path(__file__).with_name("abundance_jags.R")
        output = run_peer(directory, script, SHARED / "data/counts/mallard.csv", iterations)
    setup, sampling, ess = map(float, output.split()[-3:])
    projected = setup + sampling * 400 / ess
    print(f"JAGS: {setup + sampling:.1f} s, least ESS {ess:.0f}; ESS 400 in {projected:.1f} s")
    timings = {"isdm fit, cold": [cold], "isdm fit, warm": warm, "Model.fit, warm": in_memory}
    for label, seconds in timings.items():
        median = statistics.median(seconds)
        print(f"{label}: {median:.2f} s, ratio {projected / median:.1f}")
