"""Timing, for all the benchmarks. Peak memory needs GNU time."""

import os
import subprocess
import sys
import time
from pathlib import Path

ISDM = [sys.executable, "-m", "isdm_gis"]


def command(arguments, output=os.devnull, **environment):
    """Seconds and peak gigabytes of one process."""
    start = time.perf_counter()
    with Path(output).open("wb") as out:
        # GNU time is the parent, so that this process's own memory is not inherited as the peak.
        done = subprocess.run(
            ["time", "-f", "%M", *map(str, arguments)],
            stdout=out,
            stderr=subprocess.PIPE,
            env=os.environ | environment,
        )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, int(done.stderr.split()[-1]) * 1024 / 1e9


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start
