"""Writing rasters as cloud-optimised GeoTIFFs."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import rasterio

from isdm_gis import __version__
from isdm_gis.geo.grid import Grid
from isdm_gis.storage.styles import Style

NO_DATA = np.nan
# A pixel-interleaved tile holds all bands, which takes 1 MB a band for each thread.
MAX_PIXEL_INTERLEAVED_BANDS = 16


def write_raster(
    path: Path,
    grid: Grid,
    bands: Mapping[str, np.ndarray],
    *,
    tags: Mapping[str, str] = {},
    style: Style | None = None,
    band_tags: Mapping[str, Mapping[str, str]] = {},
) -> None:
    """Write arrays of the grid's shape as named float32 bands, with a QGIS style if given.

    NaN and the cells outside the mask become no-data. This writes straight to `path`: wrap it in
    `storage.atomic.write_file_atomically`.
    """
    # Through memory, as GDAL can fail to write a disk without saying so.
    with rasterio.MemoryFile() as memory:
        _write_bands(memory, grid, bands, tags, band_tags)
        path.write_bytes(memory.getbuffer())
    if style:
        style.write_sidecar(path)


def _write_bands(
    memory: rasterio.MemoryFile,
    grid: Grid,
    bands: Mapping[str, np.ndarray],
    tags: Mapping[str, str],
    band_tags: Mapping[str, Mapping[str, str]],
) -> None:
    with memory.open(
        driver="COG",
        height=grid.shape[0],
        width=grid.shape[1],
        count=len(bands),
        dtype="float32",
        crs=grid.crs.to_wkt(),
        transform=grid.transform,
        nodata=NO_DATA,
        compress="deflate",
        level=1,
        predictor="yes",
        interleave="band" if len(bands) > MAX_PIXEL_INTERLEAVED_BANDS else "pixel",
        # Overviews that pick cells, so that class codes are never blended.
        overview_resampling="nearest",
        bigtiff="if_safer",
        num_threads="all_cpus",
    ) as raster:
        raster.update_tags(**{**tags, "TIFFTAG_SOFTWARE": f"isdm-gis {__version__}"})
        for number, (name, values) in enumerate(bands.items(), start=1):
            is_valid = grid.mask & ~np.isnan(values)
            raster.write(np.where(is_valid, values, NO_DATA).astype(np.float32), number)
            raster.set_band_description(number, name)
            raster.update_tags(number, **band_tags.get(name, {}))
