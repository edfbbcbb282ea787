"""Time the survey toolbox beside its peers, on simulated data.

    python benchmarks/surveys.py ebird DIRECTORY --gigabytes 10
    python benchmarks/surveys.py checklists DIRECTORY --millions 5

Inputs are written to DIRECTORY on first use, and kept. Needs gawk, and Linux for peak memory.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import surveys_data as data
from measuring import ISDM, command, timed

import isdm_gis

# From the 6th commonest species to the 196th: a tenth of all rows.
SPECIES = [data.common_name(rank) for rank in range(5, 200, 10)]
# As auk writes it: the species test comes first, so most rows are never split further.
AWK = """
BEGIN {{ FS = OFS = "\\t"; split("{species}", names, "|"); for (i in names) species[names[i]] = 1 }}
NR == 1 || ({of_species} ${complete} == 1 &&
  (${protocol} == "Stationary" || ${protocol} == "Traveling") && {in_season}
  ${duration} > 0 && ${duration} < 300 && ${distance} + 0 < 10 && ${observers} < 10)
"""
AWK_COLUMNS = {
    "complete": "ALL SPECIES REPORTED",
    "protocol": "PROTOCOL NAME",
    "duration": "DURATION MINUTES",
    "distance": "EFFORT DISTANCE KM",
    "observers": "NUMBER OBSERVERS",
}


def awk_program(season):
    column = {name: place for place, name in enumerate(data.OBSERVATION_HEADER, 1)}
    day = f"substr(${column['OBSERVATION DATE']}, 6, 5)"
    return AWK.format(
        species="|".join(SPECIES),
        of_species=f"${column['COMMON NAME']} in species &&",
        in_season=f'{day} >= "{season[0]}" && {day} <= "{season[1]}" &&' if season else "",
        **{name: column[header] for name, header in AWK_COLUMNS.items()},
    )


def ebird(directory, gigabytes, season):
    ebd, sampling = (directory / f"ebd_{gigabytes:g}GB{end}.txt" for end in ("", "_sampling"))
    if not ebd.exists():
        data.write_download(ebd, sampling, gigabytes)
    command(["cat", ebd, sampling])  # both programs read from the page cache
    arguments = [*ISDM, "import", "ebird", ebd, sampling, *(f"--species={s}" for s in SPECIES)]
    arguments += ["--season", *season] if season else []
    ours = {}
    for suffix in ("parquet", "gpkg"):
        ours[suffix], memory = command([*arguments, "-o", directory / f"imported.{suffix}"])
        print(f"isdm import ebird, both files, to {suffix}: {ours[suffix]:.1f} s, {memory:.2f} GB")
    for locale in ("C.UTF-8", "C"):
        peer, _ = command(["gawk", awk_program(season), ebd], directory / "awk.txt", LC_ALL=locale)
        ratios = " and ".join(f"{peer / seconds:.1f}" for seconds in ours.values())
        print(f"gawk, observations only, locale {locale}: {peer:.1f} s ({ratios} times ours)")

    # The two must agree on every checklist that is not shared; gawk merges none.
    ids = ["SAMPLING EVENT IDENTIFIER", "GROUP IDENTIFIER", "COMMON NAME"]
    rows = pd.read_csv(directory / "awk.txt", sep="\t", quoting=3, usecols=ids)
    expected = rows[rows["GROUP IDENTIFIER"].isna()]["COMMON NAME"].value_counts()
    layer = pd.read_parquet(directory / "imported.parquet", columns=["checklist_id", *SPECIES])
    actual = layer[layer["checklist_id"].str.startswith("S")][SPECIES].sum()
    assert actual.tolist() == expected.reindex(SPECIES, fill_value=0).tolist()
    print(f"{len(layer):,} checklists; both found {actual.sum():,} detections on unshared ones")


def typical_seconds(call):
    """The median of five, since a first call also imports."""
    return np.median([timed(call)[1] for _ in range(5)])


def checklists(directory, millions):
    path = directory / f"checklists_{millions:g}M.csv"
    if not path.exists():
        data.write_checklist_table(path, int(millions * 1e6))
    table, peer = pd.read_csv(path), typical_seconds(lambda: pd.read_csv(path))
    print(f"pandas.read_csv: {peer:.2f} s")
    bounds = (data.WEST, data.SOUTH, data.EAST, data.NORTH)
    grid = isdm_gis.make_grid(bounds=bounds)
    points = data.checklists(50_000, np.random.default_rng(3))
    for name, step in {
        "thin": lambda: isdm_gis.thin(table),
        f"summarize, {grid.mask.sum():,} cells": lambda: isdm_gis.summarize(table, grid),
        "summarize, radius 10 km": lambda: isdm_gis.summarize(table, grid, radius="10km"),
        "summarize_at, 50,000 points": lambda: isdm_gis.summarize_at(table, points),
    }.items():
        seconds = typical_seconds(step)
        print(f"{name}: {seconds:.2f} s ({seconds / peer:.2f} of pandas)")

    whole_peer, _ = command(
        [sys.executable, "-c", f"import pandas; pandas.read_csv({str(path)!r})"]
    )
    print(f"pandas.read_csv as a command: {whole_peer:.1f} s")
    for name, output in (("thin", "thinned.parquet"), ("summarize", "summary.tif")):
        seconds, memory = command([*ISDM, name, path, "-o", directory / output])
        print(f"isdm {name}: {seconds:.1f} s ({seconds / whole_peer:.2f} of it), {memory:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("benchmark", choices=["ebird", "checklists"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--gigabytes", type=float, default=0.5)
    parser.add_argument("--season", nargs=2, metavar="MM-DD")
    parser.add_argument("--millions", type=float, default=5)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    if options.benchmark == "ebird":
        ebird(options.directory, options.gigabytes, options.season)
    else:
        checklists(options.directory, options.millions)
