"""How much of each cell each polygon covers, exactly and for all polygons at once."""

from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from isdm_gis.core.arrays import expand_ranges, split_by_cost
from isdm_gis.geo.geodesy import compute_cell_areas, get_metres_per_unit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.vector.segments import PolygonEdges
from isdm_gis.geo.zonal.sums import SEGMENT_BATCH_SIZE, Edges, get_padded_width

# Cells' areas change so slowly that they can be interpolated over this distance.
AREA_SPACING_METRES = 10_000
# Coverage below this fraction of a cell, or of a smaller polygon, is rounding error.
SLIVER_TOLERANCE = 1e-7


class Coverage(NamedTuple):
    """`fractions` has shape (polygon, cell). `on_grid` is each polygon's fraction on the grid."""

    fractions: csr_array
    on_grid: np.ndarray

    @classmethod
    def from_geometries(cls, geometries: np.ndarray, grid: Grid) -> Self:
        """`geometries` are valid polygons in the grid's CRS."""
        count, (height, width) = len(geometries), grid.shape
        edges = _to_cell_coordinates(PolygonEdges.from_geometries(geometries), grid)
        size = edges.compute_areas(count)  # negative where the rows run from north to south
        ends, polygons = edges.get_endpoints(), edges.polygon_index
        if grid.crs.is_geographic and (period := 360 / abs(grid.transform.a)) < 2 * width:
            shifts = [np.array([[k * period], [0], [k * period], [0]]) for k in (-1, 0, 1)]
            ends, polygons = (np.hstack([ends + shift for shift in shifts]), np.tile(polygons, 3))
        polygons, pixel, fraction = _scan_edges(ends, polygons, grid.shape)
        fraction *= -np.sign(size[polygons])
        row, column = np.divmod(pixel, get_padded_width(width))
        is_covered = fraction > SLIVER_TOLERANCE * np.minimum(np.abs(size), 1)[polygons]
        is_covered &= (column > 0) & (column <= width)
        indices = polygons[is_covered], (row * width + column - 1)[is_covered]
        fractions = csr_array((fraction[is_covered].clip(max=1), indices), (count, height * width))
        return cls(fractions, fractions.sum(axis=1) / np.where(size, np.abs(size), 1))


def compute_grid_areas(grid: Grid) -> np.ndarray:
    """Square kilometres, for every cell of the flattened grid."""
    step = max(int(AREA_SPACING_METRES / abs(grid.transform.a * get_metres_per_unit(grid.crs))), 1)
    rows, columns = (np.unique(np.r_[0:side:step, side - 1]) for side in grid.shape)
    areas = compute_cell_areas(grid, (rows[:, None] * grid.shape[1] + columns).ravel())
    areas = areas.reshape(len(rows), -1)
    for knots, side in zip((columns, rows), grid.shape[::-1], strict=True):
        areas = np.array([np.interp(np.arange(side), knots, line) for line in areas]).T
    return np.nan_to_num(areas).ravel()


def _to_cell_coordinates(edges: PolygonEdges, grid: Grid) -> PolygonEdges:
    transform = grid.transform
    column, row = (edges.x - transform.c) / transform.a, (edges.y - transform.f) / transform.e
    if grid.crs.is_geographic:
        # A cell in degrees is wider on the equator's side, so its row is divided by area.
        row_start = np.floor(row)
        top, bottom, actual = (
            np.sin(np.radians((transform.f + transform.e * position).clip(-90, 90)))
            for position in (row_start, row_start + 1, row)
        )
        row = row_start + np.divide(
            actual - top, bottom - top, row - row_start, where=bottom != top
        )
    return edges._replace(x=column, y=row)


class _OrientedEdges(Edges):
    """Edges that already run down the rows, of polygons with any number of vertices."""

    def __init__(self, ends: np.ndarray, shape: tuple[int, int]) -> None:
        self.height, self.width = shape
        self.ends, self.cached = ends, None
        x, y = ends[::2].clip(0, self.width), ends[1::2].clip(0, self.height)
        self._chunks = split_by_cost(np.abs(x[1] - x[0]) + y[1] - y[0] + 1, SEGMENT_BATCH_SIZE)


def _scan_edges(
    ends: np.ndarray, polygons: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Polygons, pixels as `Edges` numbers them, and signed fractions.

    A segment of an edge covers the part of its pixel that is to its right, and the rest of its row,
    until the polygon's far side takes that away again.
    """
    crossing = np.flatnonzero(ends[1].clip(0, shape[0]) != ends[3].clip(0, shape[0]))
    if not len(crossing):
        return crossing, crossing, np.zeros(0)
    ends, polygons, pixels = (
        ends[:, crossing],
        polygons[crossing],
        shape[0] * get_padded_width(shape[1]),
    )
    down = ends[3] > ends[1]
    parts = []
    for chunk, segments in _OrientedEdges(np.where(down, ends, ends[[2, 3, 0, 1]]), shape).cut():
        repeats = np.diff(segments.starts, append=len(segments.rise))
        rise = segments.rise * np.repeat(np.where(down[chunk], 1, -1), repeats)
        key = np.repeat(polygons[chunk], repeats) * pixels + segments.pixel
        parts.append((key, rise, rise * segments.offset))
    key, rise, on_left = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(key, kind="stable")
    first = np.flatnonzero(np.diff(key[order], prepend=-1))
    key, beyond = key[order[first]], np.add.reduceat(rise[order], first).cumsum()
    cut = beyond - np.add.reduceat(on_left[order], first)
    same_row = np.diff(key // get_padded_width(shape[1])) == 0
    interiors = np.flatnonzero(same_row & (np.abs(beyond[:-1]) > 1e-11))
    run_index, inner = expand_ranges(key[interiors] + 1, np.diff(key)[interiors] - 1)
    zone, pixel = np.divmod(np.r_[key, inner], pixels)
    return zone, pixel, np.r_[cut, beyond[interiors][run_index]]
