"""CPU time of `isdm align` on lines, with `approximate_transform` and with pyproj alone.

python benchmarks/covariates_transform.py DIRECTORY
"""

import os
import resource
import subprocess
import sys
from pathlib import Path

from covariates_data import simulate_vectors

PROGRAMS = {
    "polynomial": "",
    "pyproj": "segments.approximate_transform = lambda transform, points, _: transform(points)",
}
TEMPLATE = """
from isdm_gis.__main__ import start
from isdm_gis.geo.vector import segments
{}
start()
"""
REPEAT_COUNT = 2


def measure_cpu_seconds(program, option):
    arguments = ["align", option, "roads.gpkg", "--region", "region.gpkg", "-o", "layer.tif"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-c", TEMPLATE.format(program), *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    simulate_vectors(Path(sys.argv[1]), size=1)
    os.chdir(sys.argv[1])
    for option in ("--lines", "--distance"):
        for label, program in PROGRAMS.items():
            seconds = min(measure_cpu_seconds(program, option) for _ in range(REPEAT_COUNT))
            print(f"{option} with {label}: {seconds:.2f} s", flush=True)
