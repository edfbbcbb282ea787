"""CPU time of the survey commands with each hand-written kernel, and with a library in its place.

    python benchmarks/surveys_libraries.py DIRECTORY --millions 2 --gigabytes 0.5

Each pair must write the same output. Inputs are written to DIRECTORY on first use, and kept.
"""

import argparse
import contextlib
import io
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import rasterio
import surveys_data as data
from h3ronpy.vector import coordinates_to_cells
from scipy.spatial import cKDTree

import isdm_gis
from isdm_gis.cli import surveys as commands
from isdm_gis.geo.geodesy import EARTH_RADIUS, to_geocentric
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from isdm_gis.surveys.io import tsv
from isdm_gis.surveys.operations import aggregate, thin

REPEAT_COUNT = 5


def index_with_h3ronpy(degrees, resolution):
    return pd.factorize(np.asarray(coordinates_to_cells(degrees.y, degrees.x, resolution)))


def refine_with_polars(draws, hashes, kept):
    rows = np.arange(len(kept)) if draws.rows is None else draws.rows
    table = pl.DataFrame({"group": draws.group, "hash": hashes[rows], "row": rows})
    table = table.sort("group", "hash").with_columns(run=pl.struct("group", "hash").rle_id())
    runs, rows = table["run"].to_numpy(), table["row"].to_numpy()
    drawn = np.cumsum(draws.sizes) - draws.sizes + draws.position
    starts = np.searchsorted(runs, runs[drawn])
    sizes = np.searchsorted(runs, runs[drawn], "right") - starts
    tied = sizes > 1
    kept[rows[drawn[~tied]]] = True
    group, slots = thin.expand_ranges(starts[tied], sizes[tied])
    return thin._Draws(
        rows[slots], group, sizes[tied], (drawn - starts)[tied], draws.random_bits[tied]
    )


def sum_with_scipy(records, values, centres, radius):
    """Records at one point are merged first, as the hand-written search does."""
    records, centres = (points.to_crs(LONGITUDE_LATITUDE) for points in (records, centres))
    codes, _ = pd.factorize(records.x + 1j * records.y)
    representative = np.empty(codes.max() + 1, int)
    representative[codes] = np.arange(len(codes))
    weights = [np.bincount(codes, column) for column in (None, *values)]
    tree = cKDTree(to_geocentric(records[representative]).T, balanced_tree=False)
    chord = 2 * EARTH_RADIUS * np.sin(radius / (2 * EARTH_RADIUS)) * (1 + 1e-8)
    sums = []
    for chunk in np.array_split(to_geocentric(centres).T, len(centres) // 4000 + 1):
        pairs = cKDTree(chunk).sparse_distance_matrix(tree, chord, output_type="ndarray")
        sums.append([np.bincount(pairs["i"], w[pairs["j"]], len(chunk)) for w in weights])
    return np.hstack(sums)


def read_block_with_polars(reader, block):
    """Polars reads and filters every line. It does not count fields, so that check stays."""
    assert tsv.UniformLines.from_bytes(block, reader.file.tabs) is not None
    positions = {name: reader.file.position(*f.headers) for name, f in reader.fields.items()}
    lines = pl.scan_csv(
        block.tobytes(), separator="\t", quote_char=None, has_header=False, infer_schema=False
    )
    text = lines.select(pl.nth(i).alias(name) for name, i in positions.items()).collect()
    line_count, text = len(text), text.with_row_index("line")
    if only := reader.only:
        is_named = pl.any_horizontal(pl.col(only.fields).str.to_lowercase().is_in(only.texts))
        text = text.filter(is_named | (pl.col("line") % only.stride == 0))
    rows = text.select("line", *(f.parse(pl.col(n)).alias(n) for n, f in reader.fields.items()))
    return tsv._Block(rows, line_count, 0, [])


def run_command(command, arguments, output):
    """The CPU seconds of one run, and its output."""
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        command.main([*map(str, arguments), "-o", str(output)], standalone_mode=False)
    seconds = time.process_time() - start
    if output.suffix == ".tif":
        with rasterio.open(output) as raster:
            return seconds, pd.DataFrame(raster.read().reshape(raster.count, -1).T)
    return seconds, pd.read_parquet(output)


def run_thin(records):
    start = time.process_time()
    thinned = isdm_gis.thin(records)
    return time.process_time() - start, thinned


def compare_kernels(directory, millions, gigabytes, only):
    table = directory / f"checklists_{millions:g}M.csv"
    ebd, sampling = (directory / f"ebd_{gigabytes:g}GB{end}.txt" for end in ("", "_sampling"))
    if not table.exists():
        data.write_checklist_table(table, int(millions * 1e6))
    if not ebd.exists():
        data.write_download(ebd, sampling, gigabytes)
    layer, raster = directory / "output.parquet", directory / "output.tif"
    species = [f"--species={data.common_name(rank)}" for rank in range(5, 200, 10)]
    thin_function = partial(run_thin, pd.read_csv(table))
    thin_command = partial(run_command, commands.thin, [table], layer)
    summarize = partial(run_command, commands.summarize, output=raster)
    ebird = partial(run_command, commands.ebird, output=layer)
    tsv_reader = tsv._BlockReader, "read", read_block_with_polars
    h3ronpy = thin, "index_hexagons", index_with_h3ronpy
    polars = thin._Draws, "refine", refine_with_polars
    scipy = aggregate, "sum_within_radius", sum_with_scipy
    for name, job, replacement in [
        ("thin(): H3 lattice", thin_function, h3ronpy),
        ("thin(): packed sort", thin_function, polars),
        ("isdm thin: H3 lattice", thin_command, h3ronpy),
        ("isdm thin: packed sort", thin_command, polars),
        ("isdm summarize, 1 km", partial(summarize, [table]), scipy),
        ("isdm summarize, 5 km", partial(summarize, [table, "--radius=5km"]), scipy),
        ("isdm import ebird, 20 species", partial(ebird, [ebd, sampling, *species]), tsv_reader),
        ("isdm import ebird, 1 species", partial(ebird, [ebd, sampling, species[0]]), tsv_reader),
    ]:
        if only not in name:
            continue
        timings = []
        for _ in range(REPEAT_COUNT):  # alternating, so that both meet the same load
            seconds, expected = job()
            with patch.object(*replacement):
                library_seconds, actual = job()
            pd.testing.assert_frame_equal(actual, expected)
            timings.append((seconds, library_seconds))
        seconds, library_seconds = np.min(timings, axis=0)
        ratio = library_seconds / seconds
        print(
            f"{name}: {seconds:.2f} s, with the library {library_seconds:.2f} s ({ratio:.2f} times)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--millions", type=float, default=2)
    parser.add_argument("--gigabytes", type=float, default=0.5)
    parser.add_argument("--only", default="", help="Run the rows whose name contains this text.")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    compare_kernels(options.directory, options.millions, options.gigabytes, options.only)
