"""Time fits beside spOccupancy and beside an earlier checkout.

    python benchmarks/fit_speed.py [--baseline CHECKOUT] [--seeds N] [--iterations N] [CASE ...]

Each case runs once with an empty compile cache, and then on data that the cache has not seen. The
peer needs R with spOccupancy, mgcv and coda; `--iterations 0` omits it. Linux only.
"""

import argparse
import re
import statistics
import tempfile
import tomllib
from functools import partial
from pathlib import Path

from measuring import ISDM, command, timed
from paper_workload import SHARED, write_paper_project

import isdm_gis

CHECKOUT = Path(__file__).resolve().parents[1]
FIRST_SEED = 7100
SONGBIRDS = SHARED / "data/pennsylvania_songbirds/surveys.csv"


def write_shared_project(directory, name, species=None, extra=""):
    text = (SHARED / f"projects/{name}.toml").read_text().split("[sampling]")[0]
    text = text.replace('"../', f'"{SHARED}/')
    if species:
        text = re.sub(r"(?m)^species = .*", f'species = ["{species}"]', text)
    (project := directory / f"{species or name}.toml").write_text(text + extra)
    return project


def time_command(project, cache, checkout=CHECKOUT, name="fit"):
    """Seconds and peak gigabytes of a whole process."""
    with tempfile.TemporaryDirectory() as output:  # an earlier result there would be reused
        environment = {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(checkout)}
        return command([*ISDM, name, project, "-o", output], PYTHONSAFEPATH="1", **environment)


def time_model(project):
    """Seconds to read the sources, and to build and fit a Model, in this process."""
    keys = tomllib.loads(project.read_text())
    sources = {
        name: isdm_gis.Source(project.parent / source.pop("path"), **source)
        for name, source in keys["sources"].items()
    }
    model = partial(
        isdm_gis.Model, keys["model"].pop("occupancy", None), sources, None, *keys["species"]
    )
    fit, seconds = timed(lambda: model(**keys["model"]).fit())
    assert fit.converged
    return seconds


def time_peer(directory, *arguments):
    """Seconds to an ESS of 400 on two cores, as the peer's script projects them."""
    command(["Rscript", *arguments], output := directory / "peer.txt", OPENBLAS_NUM_THREADS="1")
    print("  spOccupancy:", *output.read_text().split(), flush=True)
    return float(re.findall(r"would take (\d+) s", output.read_text())[0])


def compare(directory, projects, options, peer=None, name="fit"):
    """The first project only fills the caches. Ratios are medians over the others."""
    first, *unseen = projects
    seconds = {}
    for label, checkout in {"isdm": CHECKOUT, "baseline": options.baseline}.items():
        if checkout:
            run = partial(time_command, cache=directory / label, checkout=checkout, name=name)
            cold, _ = run(first)
            seconds[label], gigabytes = zip(*map(run, unseen), strict=True)
            warm = ", ".join(f"{value:.1f}" for value in seconds[label])
            print(f"  {label}: {cold:.1f} s cold; {warm} s warm; {max(gigabytes):.2f} GB")
    if peer:
        seconds["Model.fit"] = [time_model(project) for project in projects][1:]
        print("  Model.fit:", ", ".join(f"{value:.2f}" for value in seconds["Model.fit"]), "s")
        if options.iterations:
            seconds["peer"] = [time_peer(directory, *peer(p), options.iterations) for p in unseen]
    for slow, fast in (("baseline", "isdm"), ("peer", "isdm"), ("peer", "Model.fit")):
        if slow in seconds:
            ratios = (a / b for a, b in zip(seconds[slow], seconds[fast], strict=True))
            print(f"  {slow} / {fast}: {statistics.median(ratios):.1f}", flush=True)


def compare_simulated(directory, options, scale=1, rare=False):
    projects = []
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds + 1):
        (directory / str(seed)).mkdir()
        projects.append(write_paper_project(directory / str(seed), seed, rare=rare, scale=scale))

    def get_peer_arguments(project):
        return SHARED / "bench/spoccupancy.R", project.with_suffix(".csv")

    compare(directory, projects, options, None if rare or scale > 1 else get_peer_arguments)


def compare_songbird(directory, options, species):
    write = partial(write_shared_project, directory, "pennsylvania_songbirds")
    peer = Path(__file__).with_name("songbirds_spoccupancy.R"), SONGBIRDS, species
    projects = [write("cerulean_warbler"), write(species)]
    compare(directory, projects, options, (lambda _: peer) if species == "wood_thrush" else None)


def compare_validation(directory, options):
    write = partial(write_shared_project, directory, "pennsylvania_songbirds")
    projects = [write("wood_thrush", "[validation]\n"), write(None, "[validation]\nfolds = 5\n")]
    compare(directory, projects, options, name="validate")


def compare_variants(directory, options):
    isdm_gis.write_example(directory / "sample")
    compare(directory, [directory / "sample/project.toml"] * 2, options, name="compare")


CASES = {
    "paper": compare_simulated,
    "tenth": partial(compare_simulated, scale=0.1),
    "tenfold": partial(compare_simulated, scale=10),
    "rare": partial(compare_simulated, rare=True),
    "rare_tenth": partial(compare_simulated, scale=0.1, rare=True),
    "wood_thrush": partial(compare_songbird, species="wood_thrush"),
    "golden_winged": partial(compare_songbird, species="golden_winged_warbler"),
    "validate": compare_validation,
    "compare": compare_variants,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(CASES))
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=1000)
    options = parser.parse_args()
    for case in options.cases or CASES:
        print(case, flush=True)
        with tempfile.TemporaryDirectory() as name:
            CASES[case](Path(name), options)
