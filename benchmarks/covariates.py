"""Time and memory of covariate recipes, beside the tools that people use for them today.

    python benchmarks/covariates.py DIRECTORY [--size 10 --no-peers] [--only share roads]

DIRECTORY keeps the simulated inputs. Each job runs in a process of its own, `--repeats` times, and
the fastest counts. "Whole" is the time from the start of the process, and "work" leaves out
Python's imports. Needs Linux, exactextract and GDAL's command line programs.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

FOREST = [41, 42, 43]
RECIPES = {
    "share": {"raster": "cover.tif", "classes": FOREST, "radius": "400m"},
    "roads": {"lines": "roads.gpkg", "radius": "400m"},
    "roads_in_cell": {"lines": "roads.gpkg"},
    "mean": {"raster": "dem.tif"},
    "majority": {"raster": "cover.tif", "derive": "majority"},
    "slope": {"raster": "dem.tif", "derive": "slope"},
    "distance": {"distance": "roads.gpkg"},
}
PEERS = {
    "share": "exactextract",
    "roads": "GeoPandas overlay",
    "roads_in_cell": "GeoPandas overlay",
    "mean": "gdalwarp",
    "majority": "gdalwarp",
    "slope": "gdaldem, gdalwarp",
    "distance": "GeoPandas sjoin_nearest",
}
# The fastest of the settings that were tried.
WARP_SETTINGS = (
    "-multi -wo NUM_THREADS=ALL_CPUS -wm 16 --config GDAL_NUM_THREADS ALL_CPUS "
    "--config GDAL_CACHEMAX 64"
)


def run(*commands):
    """Seconds, peak megabytes, and the seconds of work if the last command prints them."""
    start, peak = time.perf_counter(), 0
    for command in commands:
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as job:
            printed = job.stdout.read()
            _, status, usage = os.wait4(job.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        peak = max(peak, usage.ru_maxrss / 1024)
    total = time.perf_counter() - start
    return total, peak, float(printed[5:]) if printed.startswith("work ") else total


def make_child_command(*arguments):
    return [sys.executable, __file__, ".", "--child", *arguments]


def make_isdm_command(name):
    keys = dict(RECIPES[name])
    options = [keys.pop("raster")] if "raster" in keys else []
    for key, value in keys.items():
        options += [f"--{key}", ",".join(map(str, value)) if key == "classes" else value]
    isdm = [sys.executable, "-m", "isdm_gis"]
    return [*isdm, "align", *options, "--like", "grid.tif", "-o", "ours.tif", "--overwrite"]


def make_peer_commands(name):
    if not PEERS[name].startswith("gdal"):
        return [make_child_command("peer", name)]
    grid = json.loads(Path("grid.json").read_text())
    warp = ["gdalwarp", "-q", "-overwrite", *WARP_SETTINGS.split(), "-t_srs", grid["crs"]]
    warp += ["-te", *grid["bounds"], "-tr", 1000, 1000]
    if name == "majority":
        return [[*warp, "-r", "mode", "cover.tif", "theirs.tif"]]
    average = [*warp, "-r", "average", "-ot", "Float32"]
    if name == "mean":
        return [[*average, "dem.tif", "theirs.tif"]]
    return [
        ["gdaldem", "slope", "-q", "dem.tif", "slope.tif"],
        [*average, "slope.tif", "theirs.tif"],
    ]


def prepare(size, crs):
    import numpy as np
    from covariates_data import simulate

    from isdm_gis import make_grid, save_stack

    simulate(Path(), float(size))
    grid = make_grid("region.gpkg", crs=crs or None)
    save_stack(
        grid.to_dataset({"region": np.where(grid.mask, 1, np.nan)}), "grid.tif", overwrite=True
    )
    Path("grid.json").write_text(json.dumps({"crs": grid.crs.to_wkt(), "bounds": grid.bounds}))
    print(f"Size {size}: {grid}.", file=sys.stderr)


def run_isdm(name):
    import rioxarray  # noqa: F401

    from isdm_gis import align, make_grid

    start = time.perf_counter()
    align({name: RECIPES[name]}, make_grid(like="grid.tif"))
    print("work", time.perf_counter() - start)


def window():
    """How much of the land cover is read for a square of 50 km in its middle."""
    import geopandas as gpd

    from isdm_gis import align, make_grid

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    grid = make_grid(gpd.read_file("region.gpkg").centroid.buffer(25_000, cap_style=3))
    for _ in range(2):  # the first also reads Python's modules
        start, before = time.perf_counter(), bytes_read()
        align({"share": RECIPES["share"]}, grid)
    print(
        f"A 50 km square: {time.perf_counter() - start:.2f} s, {(bytes_read() - before) / 1e6:.1f} "
        f"MB read of {Path('cover.tif').stat().st_size / 1e6:.0f} MB.",
        file=sys.stderr,
    )


def peer(name):
    import geopandas as gpd
    import numpy as np
    import rasterio
    from exactextract import exact_extract

    start = time.perf_counter()
    with rasterio.open("grid.tif") as grid:
        layer, profile = grid.read(1), grid.profile
        rows, columns = np.nonzero(layer == 1)
        centres = gpd.GeoSeries.from_xy(*grid.xy(rows, columns), crs=grid.crs)
    if name == "share":
        with rasterio.open("cover.tif") as cover:
            discs = centres.to_crs(cover.crs).buffer(400, 8).to_frame("geometry")
            table = exact_extract(cover, discs, ["unique", "frac"], output="pandas")
        values = [fractions[np.isin(codes, FOREST)].sum() for codes, fractions in table.to_numpy()]
    else:
        roads = gpd.read_file("roads.gpkg", use_arrow=True).to_crs(centres.crs)
        if name == "distance":
            nearest = centres.to_frame("geometry").sjoin_nearest(roads, distance_col="metres")
            values = nearest.metres.groupby(level=0).first()
        else:
            zones = centres.buffer(400, 8) if name == "roads" else centres.buffer(500, cap_style=3)
            segments = roads.overlay(zones.to_frame("geometry").reset_index(names="cell"))
            values = np.bincount(segments.cell, segments.length, len(zones))
    print("work", time.perf_counter() - start)
    layer[rows, columns] = values
    with rasterio.open("theirs.tif", "w", **profile) as output:
        output.write(layer, 1)


def compare(name):
    import numpy as np
    import rasterio

    with rasterio.open("ours.tif") as one, rasterio.open("theirs.tif") as other:
        first, second = one.read(1), other.read(1)
    first, second = first[~np.isnan(first)], second[~np.isnan(first)]
    if name == "majority":
        print(f"{np.mean(first != second):.2%} of cells")
    else:
        print(f"{np.abs(first - second).mean() / np.abs(second).mean():.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--size", default="1", help="in multiples of Pennsylvania")
    parser.add_argument("--crs", default="", help="of the grid; the rasters' is EPSG:5070")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        job, *arguments = options.child
        return {job.__name__: job for job in (prepare, run_isdm, window, peer, compare)}[job](
            *arguments
        )

    def time_fastest(*commands):
        runs = [run(*commands)]
        while len(runs) < options.repeats and runs[0][0] < 10:  # a longer run varies little
            runs.append(run(*commands))
        total, peaks, work = zip(*runs, strict=True)
        return min(total), max(peaks), min(work)

    directory = options.directory / f"size_{options.size}"
    directory.mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    run(make_child_command("prepare", options.size, options.crs))
    run(make_child_command("window"))
    for name in options.only:
        total, peak, _ = time_fastest(make_isdm_command(name))
        _, python_peak, work = time_fastest(make_child_command("run_isdm", name))
        line = f"{name}: whole {total:.2f} s, work {work:.2f} s, {max(peak, python_peak):.0f} MB"
        if not options.no_peers:
            peer_total, peer_peak, peer_work = time_fastest(*make_peer_commands(name))
            difference_text = subprocess.check_output(
                make_child_command("compare", name), text=True
            ).strip()
            line += (
                f" | {PEERS[name]}: whole {peer_total:.2f} s ({peer_total / total:.1f}×), work "
                f"{peer_work:.2f} s ({peer_work / work:.1f}×), {peer_peak:.0f} MB, "
                f"{difference_text} apart"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
