"""Splitting a raster into tiles, and masking the overlap of rasters with different pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isdm_gis.core.arrays import expand_ranges
from isdm_gis.geo.geodesy import get_metres_per_unit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Extent, Points, apply_affine, wrap_longitude
from isdm_gis.geo.raster.mosaic import RasterSource

TILE_SIDE = 1024
MAX_TILE_WIDTH = 32768
PROBES_PER_SIDE = 65


class Tile(NamedTuple):
    """A window of a raster, and the indices of the items that intersect it."""

    rows: slice
    columns: slice
    items: np.ndarray


def get_pixel_size_metres(source: RasterSource | Grid) -> float:
    """The nominal side of a pixel or a cell."""
    return abs(source.transform.determinant) ** 0.5 * get_metres_per_unit(source.crs)


def to_pixels(source: RasterSource, points: Points) -> tuple[np.ndarray, np.ndarray]:
    """Fractional columns and rows. `points` may have two axes, with one polygon to a column."""
    projected = points.to_crs(source.crs)
    x = projected.x
    if source.crs.is_geographic:
        middle, _ = source.transform @ (source.shape[1] / 2, source.shape[0] / 2)
        x = wrap_longitude(x, wrap_longitude(x[0], middle) if x.ndim == 2 else middle)
    # Rounded so that an edge or a centre which matches the raster's does so exactly.
    columns, rows = apply_affine(~source.transform, x, projected.y)
    return columns.round(6, out=columns), rows.round(6, out=rows)


def find_tiles(
    source: RasterSource, top: np.ndarray, bottom: np.ndarray, left: np.ndarray, right: np.ndarray
) -> list[Tile]:
    """Windows that do not overlap, and together cover each item's span of pixels.

    Items that are NaN or off the raster are in none.
    """
    height, width = source.shape
    overrun = width if source.wraps else 0
    top, bottom = np.floor(top).clip(0, height), np.ceil(bottom).clip(0, height)
    left, right = (x.clip(-overrun, width + overrun) for x in (np.floor(left), np.ceil(right)))
    items = np.flatnonzero((top < bottom) & (left < right))
    if not len(items):
        return []
    top, bottom, left, right = (edge[items].astype(int) for edge in (top, bottom, left, right))

    tile_height = tile_width = TILE_SIDE
    if source.striped and width > TILE_SIDE:
        tile_width = MAX_TILE_WIDTH
        tile_height = max(1, TILE_SIDE**2 // min(width, MAX_TILE_WIDTH))
    first_row, first_column = top // tile_height, left // tile_width
    in_row, row = expand_ranges(first_row, (bottom - 1) // tile_height + 1 - first_row)
    across = (right - 1) // tile_width + 1 - first_column
    in_tile, column = expand_ranges(first_column[in_row], across[in_row])
    member, row = in_row[in_tile], row[in_tile]

    number = row * (np.ptp(column) + 1) + column
    order = np.argsort(number, kind="stable")
    tiles = []
    for group in np.split(order, np.flatnonzero(np.diff(number[order])) + 1):
        inside, y, x = member[group], row[group[0]] * tile_height, column[group[0]] * tile_width
        rows = slice(max(y, top[inside].min()), min(y + tile_height, bottom[inside].max()))
        columns = slice(max(x, left[inside].min()), min(x + tile_width, right[inside].max()))
        tiles.append(Tile(rows, columns, items[inside]))
    return tiles


class OverlapMaskedSource:
    """A RasterSource masked wherever those `above` it have data at all four corners of a pixel."""

    def __init__(self, source: RasterSource, above: list[RasterSource]) -> None:
        self.source, self.above = source, above
        self.crs, self.transform, self.shape = source.crs, source.transform, source.shape
        self.striped, self.wraps = source.striped, source.wraps

    def read(self, rows: slice, columns: slice) -> np.ma.MaskedArray:
        window = self.source.read(rows, columns)
        above = [other for other in self.above if _overlaps(self, rows, columns, other)]
        if not above:
            return window
        corners = _make_pixel_points(
            self, *(np.arange(span.start, span.stop + 1) for span in (rows, columns))
        )
        covered = np.any([_has_data(other, corners) for other in above], axis=0)
        covered = covered.reshape(window.shape[0] + 1, -1)
        hidden = covered[:-1, :-1] & covered[:-1, 1:] & covered[1:, :-1] & covered[1:, 1:]
        return np.ma.MaskedArray(window.data, np.ma.getmask(window) | hidden)


def mask_overlaps(sources: Sequence[RasterSource]) -> list[RasterSource]:
    """The coarser lie on top, so that the window under one of a finer source is small."""
    ordered = sorted(sources, key=get_pixel_size_metres, reverse=True)
    layered: list[RasterSource] = []
    for index, source in enumerate(ordered):
        full_window = slice(0, source.shape[0]), slice(0, source.shape[1])
        above = [other for other in ordered[:index] if _overlaps(source, *full_window, other)]
        layered.append(OverlapMaskedSource(source, above) if above else source)
    return layered


def _make_pixel_points(source: RasterSource, rows: np.ndarray, columns: np.ndarray) -> Points:
    column, row = np.meshgrid(columns, rows)
    return Points(*apply_affine(source.transform, column.ravel(), row.ravel()), source.crs)


def _overlaps(source: RasterSource, rows: slice, columns: slice, other: RasterSource) -> bool:
    """Whether a window of `source` may reach over a pixel into `other`."""
    spans = (np.linspace(span.start, span.stop, PROBES_PER_SIDE) for span in (rows, columns))
    box = Extent.from_points(
        Points(*to_pixels(other, _make_pixel_points(source, *spans)), other.crs)
    )
    height, width = other.shape
    return box.east > 1 and box.west < width - 1 and box.north > 1 and box.south < height - 1


def _has_data(source: RasterSource, points: Points) -> np.ndarray:
    x, y = to_pixels(source, points)
    height, width = source.shape
    is_valid = (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    if is_valid.any():
        row = y[is_valid].astype(int).clip(0, height - 1)
        column = x[is_valid].astype(int).clip(0, width - 1)
        window = source.read(*(slice(index.min(), index.max() + 1) for index in (row, column)))
        is_valid[is_valid] = ~np.ma.getmaskarray(window)[row - row.min(), column - column.min()]
    return is_valid
