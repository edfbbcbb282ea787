"""The command line and the resumable job loop of the accuracy studies."""

import argparse
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd


def build_parser(description: str, seed_count: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, help="A JSON-lines file; a study resumes from it.")
    parser.add_argument("--timeout", type=float, default=np.inf, help="Seconds; no later job runs.")
    if seed_count:
        parser.add_argument("--seeds", type=int, default=seed_count, help="The number of seeds.")
    return parser


def run_study(
    jobs: Iterable[dict], measure: Callable[..., list[dict]], arguments: argparse.Namespace
) -> pd.DataFrame:
    """The rows of `measure(**job)` for every job. Exits with status 1 after the timeout."""
    logging.getLogger("isdm_gis").setLevel(logging.ERROR)
    deadline, path = time.monotonic() + arguments.timeout, arguments.results
    completed = pd.read_json(path, lines=True) if path.exists() else None
    for job in jobs:
        if completed is None or job not in completed.reindex(columns=[*job]).to_dict("records"):
            if time.monotonic() > deadline:
                raise SystemExit("--timeout was reached. Run the same command to resume.")
            rows = pd.DataFrame([job | row for row in measure(**job)])
            rows.to_json(path, orient="records", lines=True, mode="a")
    return pd.read_json(path, lines=True)


def format_mean(values: pd.Series, digits: int = 4) -> str:
    """The mean of `values`, with its standard error."""
    return f"{values.mean():.{digits}f} ± {values.sem():.{digits}f}"
