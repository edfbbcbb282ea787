"""Small simulated projects with a known truth."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyogrio
from click.testing import CliRunner
from pyproj import CRS
from rasterio.transform import from_origin
from scipy.special import expit

from isdm_gis.cli.main import main
from isdm_gis.fit.netcdf import read_fit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from isdm_gis.geo.raster.geotiff import write_raster

GRID = Grid(
    CRS.from_epsg(32618), from_origin(400_000, 4_540_000, 1000, 1000), np.ones((40, 50), bool)
)
ROW, COLUMN = np.indices(GRID.shape)
HEIGHT = 500 + 200 * np.sin(COLUMN / 7) + 4 * ROW
RAIN = 900 + 150 * np.cos(ROW / 5) + 3 * COLUMN

PROJECT = """
species = ["lark"]

[grid]
like = "height.tif"

[covariates]
height = { raster = "height.tif" }
rain = { raster = "rain.tif" }

[sources.atlas]
path = "atlas.csv"
detections = "{species}"
trials = 4

[model]
occupancy = "height + rain"
"""


def true_occupancy(height=HEIGHT, rain=RAIN):
    return expit((height - 580) / 120 - (rain - 970) / 200)


def write_layer(path, values, grid=GRID):
    write_raster(path, grid, {path.stem: values})


def survey_table(cells, rng, **columns):
    """Points within `cells`, with their place in degrees."""
    centres = GRID.get_cell_centres(cells)
    x, y = np.array([centres.x, centres.y]) + rng.uniform(-450, 450, (2, len(cells)))
    points = type(centres)(x, y, GRID.crs).to_crs(LONGITUDE_LATITUDE)
    return pd.DataFrame({"longitude": points.x, "latitude": points.y, **columns}).round(6)


def write_project(directory, text=PROJECT, sites=600, seed=0):
    """Two rasters, and an atlas with four trials a site. The wren is never found."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    write_layer(directory / "height.tif", HEIGHT)
    write_layer(directory / "rain.tif", RAIN)
    cells = rng.choice(GRID.mask.size, sites)
    present = rng.random(sites) < true_occupancy().ravel()[cells]
    atlas = survey_table(cells, rng, lark=rng.binomial(4, 0.5 * present), wren=0)
    atlas.to_csv(directory / "atlas.csv", index=False)
    (directory / "project.toml").write_text(text, encoding="utf-8")
    return directory / "project.toml"


def isdm(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_flock(directory, species=("lark", "pipit", "finch"), extra=""):
    """The small project with several species, each with detections of its own."""
    text = PROJECT.replace('["lark"]', str(list(species))) + extra
    project, atlas = write_project(directory, text), pd.read_csv(directory / "atlas.csv")
    for name in [name for name in species if name not in atlas]:
        rng = np.random.default_rng(list(name.encode()))
        atlas[name] = rng.binomial(4, 0.6 * (rng.random(len(atlas)) < 0.4))
    atlas.to_csv(directory / "atlas.csv", index=False)
    return project


def visible(directory):
    """By name, the bytes of the files that a user sees."""
    files = {path.relative_to(directory): path for path in directory.rglob("*") if path.is_file()}
    return {
        name.as_posix(): _content(path)
        for name, path in files.items()
        if not any(part.startswith(".") for part in name.parts)
    }


def _content(path):
    """A GeoPackage holds its time of writing, HDF5's layout varies, and plan.json has checksums."""
    if path.suffix == ".gpkg":
        return pyogrio.read_dataframe(path).to_csv().encode()
    if path.suffix == ".nc":
        metadata, data = read_fit(path)
        values = (array.values.tobytes() for array in data.draws.values())
        return b"".join([metadata.model_dump_json().encode(), *values])
    if path.name == "plan.json":
        return re.sub(rb'"[0-9a-f]{32,}"', b"", path.read_bytes())
    return path.read_bytes()


def differing(actual, expected):
    return sorted(name for name in {*actual, *expected} if actual.get(name) != expected.get(name))


def start_isdm(*arguments, **options):
    command = [sys.executable, "-m", "isdm_gis", *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes, **options)
