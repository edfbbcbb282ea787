"""Building a grid from a region, bounds or a template raster.

The vector libraries are imported on use, because a template does not need them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from affine import Affine
from pyproj import CRS
from rasterio.features import rasterize

from isdm_gis.core.errors import InputError
from isdm_gis.geo.geodesy import get_metres_per_unit
from isdm_gis.geo.grid import Grid, check_grid_size
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.geo.raster.memory import write_temporary_inputs
from isdm_gis.geo.raster.mosaic import open_mosaics
from isdm_gis.geo.settings import GridSettings, RasterOptions, Resolution

if TYPE_CHECKING:
    import geopandas as gpd
    import xarray as xr

    from isdm_gis.geo.vector.source import Features

DEFAULT_RESOLUTION = "1km"
# In cells. An outline this close to a cell's edge is on it.
SLIVER_TOLERANCE = 1e-4


def build_grid(settings: GridSettings) -> Grid:
    """The grid that `settings` describe."""
    if settings.like:
        return build_template_grid(settings.like, settings.variable)
    return build_region_grid(settings)


def make_grid(
    region: str | Path | gpd.GeoDataFrame | gpd.GeoSeries | None = None,
    *,
    bounds: Sequence[float] | None = None,
    like: str | Path | xr.DataArray | xr.Dataset | None = None,
    variable: str | None = None,
    resolution: str | None = None,
    crs: str | int | CRS | None = None,
    layer: str | None = None,
    keep: Mapping[str, object] | None = None,
) -> Grid:
    """Build a grid from exactly one of `region`, `bounds` and `like`.

    Parameters
    ----------
    region : path, GeoDataFrame or GeoSeries, optional
        Polygons. The mask includes every cell that overlaps them.
    bounds : sequence of float, optional
        West, south, east and north, in degrees.
    like : path, DataArray or Dataset, optional
        A template raster, which gives the CRS, the cells and, by its nodata, the mask.
    variable : str, optional
        The variable of a NetCDF template.
    resolution : str, optional
        The cell size with its unit, such as "1km" (the default) or "0.5deg".
    crs : str, int or pyproj.CRS, optional
        By default an equal-area CRS centred on the region, or WGS 84 for cells in degrees.
    layer : str, optional
        The layer of `region`, in a file with several.
    keep : mapping, optional
        By field name, the values that select features of `region`.

    Returns
    -------
    Grid
        At most 25 million cells.
    """
    extent_keys = {"region": region, "bounds": bounds, "like": like, "layer": layer, "keep": keep}
    with write_temporary_inputs(
        {**extent_keys, "variable": variable, "resolution": resolution, "crs": crs}
    ) as keys:
        return build_grid(GridSettings.parse(keys))


def build_region_grid(settings: GridSettings) -> Grid:
    """The grid over the region or the bounds of `settings`.

    Cell edges lie on multiples of the resolution, and every cell that overlaps the region is in
    the mask, so that no record inside the region is left without a cell.
    """
    import shapely

    resolution = Resolution.parse(settings.resolution or DEFAULT_RESOLUTION)
    region = _read_region(settings).densify()
    crs = _choose_crs(settings.crs, resolution, region)
    size = resolution.size if resolution.in_degrees else resolution.size / get_metres_per_unit(crs)
    polygons = _project(region, crs)
    extent = shapely.total_bounds(polygons) / size
    west, south = (math.floor(edge + SLIVER_TOLERANCE) for edge in extent[:2])
    east, north = (math.ceil(edge - SLIVER_TOLERANCE) for edge in extent[2:])
    shape = north - south, east - west
    check_grid_size(shape, "Choose a coarser resolution or a smaller region.")
    transform = Affine(size, 0, west * size, 0, -size, north * size)
    inner = shapely.buffer(
        shapely.make_valid(polygons), -SLIVER_TOLERANCE * size, join_style="mitre"
    )
    inner = inner[~shapely.is_empty(inner)]
    if not len(inner):
        raise InputError("the region has no area. Check its polygons, or choose smaller cells.")
    mask = rasterize(inner, shape, transform=transform, all_touched=True, dtype="uint8")
    return Grid(crs, transform, mask.astype(bool))


def _read_region(settings: GridSettings) -> Features:
    import shapely

    from isdm_gis.geo.vector.source import FeatureFile, Features

    if settings.bounds:
        west, south, east, north = settings.bounds
        box = shapely.box(west, south, east if east > west else east + 360, north)
        return Features(np.array([box]), LONGITUDE_LATITUDE)
    assert settings.region
    region = FeatureFile.from_path(settings.region, settings.layer, settings.keep).read_polygons()
    if not len(region.geometries):
        raise InputError(
            f"{settings.region} has only points or lines, and a region is made of polygons. "
            "Buffer them in a GIS, or give bounds."
        )
    return region


def _choose_crs(requested: str | None, resolution: Resolution, region: Features) -> CRS:
    if requested is None:
        return (
            LONGITUDE_LATITUDE
            if resolution.in_degrees
            else _get_centre(region).make_equal_area_crs()
        )
    crs = CRS.from_user_input(requested).to_2d()
    if crs.is_geographic != resolution.in_degrees:
        raise InputError(
            f"the unit of crs '{requested}' is the {crs.axis_info[0].unit_name}, which does not "
            f"suit a resolution in {'degrees' if resolution.in_degrees else 'metres'}. Change the "
            "resolution, or leave crs out."
        )
    return crs


def _get_centre(region: Features) -> Points:
    """The middle of the region's extent, which unlike its vertices' mean ignores a ragged coast."""
    import shapely

    crs = region.crs if region.crs.is_engineering else LONGITUDE_LATITUDE
    west, south, east, north = shapely.total_bounds(_project(region, crs))
    return Points(np.array([(west + east) / 2]), np.array([(south + north) / 2]), crs)


def _project(region: Features, crs: CRS) -> np.ndarray:
    vertices = region.get_vertices().to_crs(crs)
    if np.isnan(vertices.x).any():
        raise InputError(
            "part of the region lies beyond what the grid's CRS can show. Choose another crs, or "
            "a resolution in degrees."
        )
    if crs.is_geographic:
        eastward = vertices.x % 360
        if np.ptp(eastward) < min(np.ptp(vertices.x), 360) - 10:  # it lies across 180°
            vertices = Points(eastward, vertices.y, crs)
    return region.with_vertices(vertices).geometries


def build_template_grid(path: Path, variable: str | None) -> Grid:
    """A template's cells, masked where its first band has nodata, unless it is empty throughout."""
    options = RasterOptions(band=1, variable=variable, nodata=())
    with open_mosaics([path], options) as (template, *others):
        transform, (height, width) = template.transform, template.shape
        if others or transform.b or transform.d:
            raise InputError(
                f"{path} is rotated, or holds rasters with different cells, so it cannot be a "
                "template. Give a region or bounds."
            )
        check_grid_size((height, width), "Choose a smaller template, or give a region or bounds.")
        values = template.read(slice(0, height), slice(0, width))
    mask = ~np.ma.getmaskarray(values)
    # In a mask of bytes, 255 marks the inside as often as the outside.
    sentinel = NodataRule(byte_sentinels=()).filler_among(values.compressed())
    if sentinel is not None:
        mask &= values.data != sentinel
    extent = template.extent
    north_up = Affine(abs(transform.a), 0, extent.west, 0, -abs(transform.e), extent.north)
    mask = mask[:: 1 if transform.e < 0 else -1, :: 1 if transform.a > 0 else -1]
    return Grid(template.crs, north_up, mask.copy() if mask.any() else ~mask)
