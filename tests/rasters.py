"""Small rasters and vector files for tests, and short ways to measure them."""

import shutil
import subprocess

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from affine import Affine
from pyproj import CRS

from isdm_gis.covariates.recipes import Recipe
from isdm_gis.covariates.stack import build_stack
from isdm_gis.geo.grid import Grid

# A corner on the central meridian of UTM zone 18, where a metre on the map is 1.0004 on the ground.
UTM = "EPSG:32618"
WEST, NORTH = 500_000, 4_500_000
LOCAL = 'LOCAL_CS["plot",UNIT["metre",1],AXIS["E",EAST],AXIS["N",NORTH]]'


def write_tif(
    path, values, size=30, west=WEST, north=NORTH, crs=UTM, names=None, transform=None, **profile
):
    """Write one array, or a stack of them as bands."""
    bands = np.asarray(values).reshape(-1, *np.shape(values)[-2:])
    with rasterio.open(
        path,
        "w",
        **{"driver": "GTiff", **profile},
        count=len(bands),
        height=bands.shape[1],
        width=bands.shape[2],
        dtype=bands.dtype,
        crs=crs,
        transform=transform or Affine(size, 0, west, 0, -size, north),
    ) as raster:
        raster.write(bands)
        if names:
            raster.descriptions = names
    return path


def write_features(path, geometries, crs=UTM, layer=None, **fields):
    gpd.GeoDataFrame(fields, geometry=list(geometries), crs=crs).to_file(path, layer=layer)
    return path


def make_plain_grid(shape, size, west=WEST, north=NORTH, crs=UTM):
    transform = Affine(size, 0, west, 0, -size, north)
    return Grid(CRS.from_user_input(crs), transform, np.ones(shape, bool))


def measure(grid, **keys):
    """The layer of one recipe."""
    return build_stack({"layer": Recipe.parse(keys)}, grid)["layer"].to_numpy()


def get_cell_centres(grid):
    points = grid.get_cell_centres(np.flatnonzero(grid.mask))
    return gpd.GeoSeries(shapely.points(points.x, points.y), crs=grid.crs)


def get_cell_boxes(grid):
    half = grid.transform.a / 2
    x, y = shapely.get_coordinates(get_cell_centres(grid)).T
    return gpd.GeoSeries(shapely.box(x - half, y - half, x + half, y + half), crs=grid.crs)


def run_gdal(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}, from GDAL's command line programs")
    subprocess.run([program, *map(str, arguments), "-q"], check=True)


def read_band(path):
    with rasterio.open(path) as raster:
        return raster.read(1, masked=True).astype(float).filled(np.nan)
