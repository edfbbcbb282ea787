"""Simulated land cover, elevation and roads for benchmarks/covariates.py.

At size 1 the rasters are as large as Pennsylvania at 30 m, and the region holds about 120,000
cells of 1 km. Pixels, roads and cells all grow in proportion to the size.
"""

from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import shapely
from affine import Affine
from scipy.ndimage import gaussian_filter

CRS = "EPSG:5070"
PIXEL = 30
WEST, NORTH = 1_270_005, 2_300_025
# A pattern of this many pixels repeats. It shares no factor with a file's blocks or with a cell.
PATTERN = 2039
NLCD = np.array([11, 90, 82, 81, 21, 22, 23, 41, 43, 42, 52], np.uint8)
CUMULATIVE_FRACTIONS = np.cumsum([0.02, 0.03, 0.10, 0.14, 0.07, 0.04, 0.02, 0.42, 0.09, 0.04])
VERTICES_PER_ROAD = 12


def simulate(directory: Path, size: float, seed: int = 1) -> None:
    """Write cover.tif, dem.tif, roads.gpkg and region.gpkg, unless they are there."""
    if (directory / "region.gpkg").exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    height, width = _get_shape(size)
    patches = _simulate_field(rng, 2) + _simulate_field(rng, 12)
    cover = NLCD[np.searchsorted(np.quantile(patches, CUMULATIVE_FRACTIONS), patches)]
    heights = 500 + 120 * _simulate_field(rng, 40) + 10 * _simulate_field(rng, 4)
    _write_repeated(directory / "cover.tif", cover, height, width, nodata=250)
    _write_repeated(directory / "dem.tif", heights.astype(np.int16), height, width, nodata=-32768)
    simulate_vectors(directory, size, rng)


def simulate_vectors(directory: Path, size: float, seed: int | np.random.Generator = 1) -> None:
    """Write roads.gpkg and region.gpkg."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    height, width = _get_shape(size)
    extent = np.array([width, -height]) * PIXEL
    count = round(200_000 * size)
    bearings = rng.uniform(0, 2 * np.pi, (count, 1))
    bearings = bearings + rng.normal(0, 0.3, (count, VERTICES_PER_ROAD)).cumsum(axis=1)
    steps = np.stack([np.cos(bearings), np.sin(bearings)], axis=2)
    steps *= rng.lognormal(4.3, 0.6, (count, 1, 1))
    roads = (WEST, NORTH) + rng.uniform(0, 1, (count, 1, 2)) * extent + steps.cumsum(axis=1)
    gpd.GeoSeries(shapely.linestrings(roads), crs=CRS).to_file(directory / "roads.gpkg")
    corners = np.array([WEST, NORTH]) + np.outer([0.045, 0.955], extent)
    gpd.GeoSeries([shapely.box(*corners.ravel())], crs=CRS).to_file(directory / "region.gpkg")


def _get_shape(size: float) -> tuple[int, int]:
    return round(10_000 * size**0.5), round(16_000 * size**0.5)


def _simulate_field(rng: np.random.Generator, smoothness: float) -> np.ndarray:
    field = gaussian_filter(rng.normal(size=(PATTERN, PATTERN)), smoothness, mode="wrap")
    return field / field.std()


def _write_repeated(path: Path, pattern: np.ndarray, height: int, width: int, nodata: int) -> None:
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=height,
        width=width,
        count=1,
        dtype=pattern.dtype,
        crs=CRS,
        transform=Affine(PIXEL, 0, WEST, 0, -PIXEL, NORTH),
        nodata=nodata,
        tiled=True,
        blockxsize=512,
        blockysize=512,
        compress="deflate",
        zlevel=1,
        bigtiff="if_safer",
        num_threads="all_cpus",
    ) as raster:
        for top in range(0, height, 512):
            rows = np.arange(top, min(top + 512, height))
            band = pattern.take(rows, 0, mode="wrap").take(np.arange(width) % PATTERN, 1)
            raster.write(band, 1, window=((top, rows[-1] + 1), (0, width)))
