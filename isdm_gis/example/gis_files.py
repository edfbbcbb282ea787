"""The landscape, planning units and protected areas as GeoPackages and GeoTIFFs."""

from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from rasterio.transform import from_origin

from isdm_gis.example.landscape import (
    ALBERS,
    COVER_PIXEL,
    ELEVATION_PIXEL,
    HEIGHT,
    MARGIN,
    NORTH,
    WEST,
    WIDTH,
    Landscape,
)
from isdm_gis.storage.tables import GEOPACKAGE_OPTIONS

ELEVATION_NODATA, COVER_NODATA = -32768, 250
PARCEL_SIDE, MIN_PARCEL_AREA = 5000, 1e6
# Kilometres east and south of the corner, and a radius. The last two overlap, as real ones do.
RESERVES = ((22, 24, 8), (70, 18, 5), (15, 62, 5), (84, 58, 4), (48, 50, 7), (55, 54, 4))


def write_landscape(directory: Path, landscape: Landscape) -> None:
    write_features(directory / "region.gpkg", [landscape.region], "Polygon")
    west, south, east, north = landscape.region.buffer(MARGIN).bounds
    highways = [[(west, south), (east, north)], [(west, north), (east, south)]]
    roads = [*shapely.linestrings(landscape.roads), *shapely.linestrings(highways)]
    write_features(directory / "roads.gpkg", roads, "LineString")
    _write_geotiff(directory / "dem.tif", landscape.elevation, ELEVATION_PIXEL, ELEVATION_NODATA, 2)
    _write_geotiff(directory / "land_cover.tif", landscape.land_cover, COVER_PIXEL, COVER_NODATA, 1)


def write_features(
    path: Path, shapes: list[shapely.Geometry], kind: str, **fields: np.ndarray
) -> None:
    names = np.array([f"Simulated {path.stem} {n + 1}" for n in range(len(shapes))], object)
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapes),
        [names, *fields.values()],
        ["name", *fields],
        geometry_type=kind,
        crs=ALBERS.to_string(),
        dataset_options=GEOPACKAGE_OPTIONS,
    )


def _write_geotiff(path: Path, pixels: np.ndarray, side: int, nodata: int, predictor: int) -> None:
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        height=pixels.shape[0],
        width=pixels.shape[1],
        count=1,
        dtype=pixels.dtype,
        crs=ALBERS.to_string(),
        transform=from_origin(WEST - MARGIN, NORTH + MARGIN, side, side),
        nodata=nodata,
        tiled=True,
        compress="deflate",
        predictor=predictor,
    ) as raster:
        raster.write(pixels, 1)
        raster.update_tags(TIFFTAG_IMAGEDESCRIPTION="Simulated; not a real place")


def write_parcels(directory: Path, landscape: Landscape, rng: np.random.Generator) -> None:
    directory.mkdir()
    east, south = np.mgrid[-1 : WIDTH // PARCEL_SIDE + 2, -1 : HEIGHT // PARCEL_SIDE + 2]
    corners = np.dstack([WEST + PARCEL_SIDE * east, NORTH - PARCEL_SIDE * south])
    corners = corners + rng.integers(-1400, 1400, corners.shape)
    rings = np.stack([corners[:-1, :-1], corners[1:, :-1], corners[1:, 1:], corners[:-1, 1:]], 2)
    intersections = shapely.intersection(shapely.polygons(rings).ravel(), landscape.region)
    parcels = shapely.normalize(shapely.get_parts(intersections))
    parcels = parcels[shapely.area(parcels) > MIN_PARCEL_AREA]
    price = (shapely.area(parcels) / 1e4 * rng.lognormal(0, 0.4, len(parcels))).round()
    number = 1001 + np.arange(len(parcels))
    write_features(directory / "parcels.gpkg", list(parcels), "Polygon", parcel=number, price=price)

    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    reserves = []
    for x, y, radius in 1000 * np.array(RESERVES):
        radii = radius * rng.uniform(0.8, 1.2, len(angles))
        outline = np.c_[WEST + x + radii * np.cos(angles), NORTH - y + radii * np.sin(angles)]
        reserves.append(shapely.Polygon(outline.round()))
    write_features(directory / "reserves.gpkg", reserves, "Polygon")
