"""Exact sums of pixels under polygons, each pixel weighted by its covered fraction.

By Green's theorem, the integral of f over a polygon is the integral of F dy around its outline,
where F is the running sum of f along a row. So the cost of a polygon follows its perimeter and
not its area, and a polygon's parts in different tiles simply add up.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from isdm_gis.core.arrays import expand_ranges, split_by_cost
from isdm_gis.core.parallel import map_parallel
from isdm_gis.geo.geodesy import EARTH_RADIUS
from isdm_gis.geo.points import apply_affine
from isdm_gis.geo.raster.mosaic import RasterSource
from isdm_gis.geo.zonal.footprints import Boxes, Footprints
from isdm_gis.geo.zonal.tiles import Tile, find_tiles, get_pixel_size_metres

# Arrays of this many segments stay in the processor's cache.
SEGMENT_BATCH_SIZE = 80_000
MAX_CACHED_CHUNKS = 4
# One column for all that lies left of a window, one for all right of it, and one to end that.
PADDING_COLUMNS = 3
WORD_BITS = 64
# Bounds the memory for a legend of many classes.
CHANNEL_BATCH_SIZE = 16
# Less than this fraction of the sums that cancelled to give a result is rounding error.
ROUNDING_TOLERANCE = 1e-12
# The key of the channel that is 1 wherever there are data.
VALID_KEY = math.inf
# The arrays to be summed in a window, each under a key and each 0 at nodata pixels.
Channels = Callable[[np.ma.MaskedArray], Iterable[tuple[float, np.ndarray]]]


def get_padded_width(width: int) -> int:
    """`width` plus PADDING_COLUMNS, rounded up to a multiple of WORD_BITS."""
    return -(-(width + PADDING_COLUMNS) // WORD_BITS) * WORD_BITS


@dataclass(frozen=True)
class EdgeSegments:
    """Edges cut at every side of a pixel, edge after edge."""

    starts: np.ndarray  # of each edge's segments
    row: np.ndarray
    pixel: np.ndarray  # its index in the flattened window, whose rows are padded
    rise: np.ndarray  # the change in y
    x: np.ndarray  # of its middle
    offset: np.ndarray  # of its middle from the left side of its pixel
    _bit: list[np.ndarray] = field(default_factory=list)

    @property
    def bit(self) -> tuple[np.ndarray, np.ndarray]:
        """The word of its pixel, and the shift that makes the pixel that word's highest bit."""
        if not self._bit:  # cached_property would lock the other threads out
            self._bit.extend(
                [self.pixel // WORD_BITS, (~self.pixel & WORD_BITS - 1).view(np.uint64)]
            )
        return self._bit[0], self._bit[1]


class Edges:
    """The parts of polygons' edges that cross the rows of a window, all running down the rows.

    `x` and `y` have the shape (vertices, polygons). Where polygons are `adjacent`, an edge that
    two of them share is kept once, which halves the work on a grid.
    """

    def __init__(
        self, x: np.ndarray, y: np.ndarray, shape: tuple[int, ...], adjacent: bool
    ) -> None:
        self.height, self.width = shape
        self.polygons = x.shape[1]
        x, y, next_x, next_y = (
            axis.ravel() for axis in (x, y, np.roll(x, -1, 0), np.roll(y, -1, 0))
        )
        crossing = np.flatnonzero(y.clip(0, self.height) != next_y.clip(0, self.height))
        ends = np.array(
            [x.take(crossing), y.take(crossing), next_x.take(crossing), next_y.take(crossing)]
        )
        down = ends[3] > ends[1]
        ends = np.where(down, ends, ends[[2, 3, 0, 1]])
        self._polygon_index, self._sign = crossing % self.polygons, np.where(down, 1.0, -1.0)
        self._edge = np.arange(len(crossing))
        if adjacent:
            order = np.argsort(ends[0] + ends[2] + 1e5 * (ends[1] + ends[3]))
            ends = ends.take(order, axis=1)
            new = np.diff(ends, axis=1, prepend=np.nan).any(axis=0)
            self._edge[order] = np.cumsum(new) - 1
            ends = ends.compress(new, axis=1)
        self.ends = ends
        x, y = ends[::2].clip(0, self.width), ends[1::2].clip(0, self.height)
        self._chunks = split_by_cost(np.abs(x[1] - x[0]) + y[1] - y[0] + 1, SEGMENT_BATCH_SIZE)
        self.cached = list(self._cut_all()) if len(self._chunks) <= MAX_CACHED_CHUNKS else None

    def __len__(self) -> int:
        return self.ends.shape[1]

    def sum_by_polygon(self, along_edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integrals along edges summed around each polygon, and their summed sizes."""
        terms = along_edges.take(self._edge) * self._sign
        sizes = np.bincount(self._polygon_index, np.abs(terms), self.polygons)
        return np.bincount(self._polygon_index, terms, self.polygons), sizes

    def cut(self) -> Iterable[tuple[slice, EdgeSegments]]:
        """Chunks of edges with their segments, recomputed on each call unless `cached`."""
        return self.cached or self._cut_all()

    def _cut_all(self) -> Iterator[tuple[slice, EdgeSegments]]:
        return ((chunk, self._cut(*self.ends[:, chunk])) for chunk in self._chunks)

    def _cut(self, x0: np.ndarray, y0: np.ndarray, x1: np.ndarray, y1: np.ndarray) -> EdgeSegments:
        low, high = np.maximum(y0, 0), np.minimum(y1, self.height)
        slope = (x1 - x0) / (y1 - y0)

        # Each edge into strips, one for each row that it crosses.
        rows_crossed = np.ceil(high).astype(int) - low.astype(int)
        edge, row = expand_ranges(low.astype(int), rows_crossed)
        top, bottom = np.maximum(row, low.take(edge)), np.minimum(row + 1, high.take(edge))
        rise, slope = bottom - top, slope.take(edge)
        x_top = x0.take(edge) + slope * (top - y0.take(edge))
        x_bottom = x_top + slope * rise
        left, right = np.minimum(x_top, x_bottom), np.maximum(x_top, x_bottom)
        vertical = np.flatnonzero(left == right)

        # Each strip into segments, one for each column.
        first, last = (np.floor(end.clip(-1, self.width)).astype(int) + 1 for end in (left, right))
        columns_crossed = last + 1 - first
        strip, column = expand_ranges(first, columns_crossed)
        sides = np.r_[-np.inf, 0 : self.width + 1, np.inf]
        start = np.maximum(left.take(strip), sides.take(column))
        stop = np.minimum(right.take(strip), sides[1:].take(column))

        first_segments = np.cumsum(columns_crossed) - columns_crossed
        with np.errstate(divide="ignore", invalid="ignore"):
            rises = (rise / (right - left)).take(strip) * (stop - start)
        rises[first_segments.take(vertical)] = rise.take(vertical)
        row, middle = row.take(strip), (start + stop) * 0.5
        return EdgeSegments(
            starts=first_segments.take(np.cumsum(rows_crossed) - rows_crossed),
            row=row,
            pixel=row * get_padded_width(self.width) + column,
            rise=rises,
            x=middle,
            offset=middle - (column - 1),
        )


class RunningSums:
    """Row-wise cumulative sums of a numeric channel, in multiples of `unit`.

    NumPy adds integers ten times as fast as floats, and they gather no rounding error.
    """

    def __init__(self, channel: np.ndarray) -> None:
        height, width = channel.shape
        small = channel.dtype.kind != "f" and channel.itemsize <= 2
        sums = np.empty((height, get_padded_width(width)), np.int32 if small else np.int64)
        sums[:, :2] = sums[:, width + 2 :] = 0
        inside, self.unit = sums[:, 2 : width + 2], 1.0
        if small:
            inside[:] = channel
        else:
            largest = max(-float(channel.min()), float(channel.max()), 1e-200)
            self.unit = 2.0 ** (math.frexp(largest * width)[1] - 62)
            np.multiply(channel, np.float64(1 / self.unit), out=inside, casting="unsafe")
        self._sums = np.cumsum(sums, axis=1, dtype=sums.dtype, out=sums).ravel()

    def evaluate(self, segments: EdgeSegments) -> np.ndarray:
        before = self._sums.take(segments.pixel)
        sums = segments.offset * (self._sums[1:].take(segments.pixel) - before)
        sums += before
        return sums


class RunningCounts:
    """Row-wise cumulative sums of a boolean channel, packed into 64-bit words."""

    unit = 1.0

    def __init__(self, channel: np.ndarray) -> None:
        height, width = channel.shape
        padded = np.zeros((height, get_padded_width(width)), bool)
        padded[:, 1 : width + 1] = channel
        self._words = np.packbits(padded, bitorder="little").view("<u8")
        counts = np.bitwise_count(self._words).reshape(height, -1)
        self._before = (np.cumsum(counts, axis=1, dtype=np.int32) - counts).ravel()

    def evaluate(self, segments: EdgeSegments) -> np.ndarray:
        word, shift = segments.bit
        up_to = self._words.take(word)
        up_to <<= shift
        pixel_bit = up_to >= np.uint64(1 << WORD_BITS - 1)
        before = self._before.take(word)
        before += np.bitwise_count(up_to) - pixel_bit
        sums = segments.offset * pixel_bit
        sums += before
        return sums


class ZonalSums(NamedTuple):
    """For each footprint, in pixels: its area, the part with data, and each channel's sum."""

    area: np.ndarray
    valid_area: np.ndarray
    sums: dict[float, np.ndarray]


def compute_zonal_sums(
    source: RasterSource,
    footprints: Footprints,
    channels: Channels,
    advance: Callable[[float], None],
) -> ZonalSums:
    """Sum each channel under each footprint. `advance` receives the completed count."""
    x, y, signed_area = footprints.to_pixel_polygons(source)
    left, right = x.min(axis=0), x.max(axis=0)
    # Exclude a polygon that crosses the projection's seam or contains a pole.
    geographic = source.crs.is_geographic
    max_metres = EARTH_RADIUS * (np.pi if geographic else 1)
    is_split = (right - left) * get_pixel_size_metres(source) > max_metres
    tiles = find_tiles(
        source, y.min(axis=0), y.max(axis=0), np.where(is_split, np.nan, left), right
    )

    def process(tile: Tile) -> dict[float, np.ndarray]:
        values = source.read(tile.rows, tile.columns)
        edges = Edges(
            x.take(tile.items, axis=1) - tile.columns.start,
            y.take(tile.items, axis=1) - tile.rows.start,
            values.shape,
            adjacent=isinstance(footprints, Boxes),
        )
        rows = np.arange(tile.rows.start, tile.rows.stop) + 0.5
        weights = _compute_relative_area(source, rows) if geographic else None
        valid = ~np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
        pending, totals = chain([(VALID_KEY, valid)], channels(values)), {}
        # A channel on its own stays in the cache, but several at once share the cutting.
        while subset := dict(islice(pending, 1 if edges.cached else CHANNEL_BATCH_SIZE)):
            totals.update(_integrate_window(edges, subset, weights))
        return totals

    sums: dict[float, np.ndarray] = defaultdict(lambda: np.zeros(len(footprints)))
    for tile, tile_sums in zip(tiles, map_parallel(process, tiles), strict=True):
        for key, tile_sum in tile_sums.items():
            sums[key][tile.items] += tile_sum
        advance(len(footprints) / len(tiles))
    scale = np.sign(signed_area) / (_compute_relative_area(source, y.mean(0)) if geographic else 1)
    valid = sums.pop(VALID_KEY, 0) * scale
    for total in sums.values():
        total *= scale
    return ZonalSums(np.abs(signed_area), valid, dict(sums))


def _compute_relative_area(source: RasterSource, rows: np.ndarray) -> np.ndarray:
    """The area of geographic pixels in `rows`, relative to that at the equator."""
    _, latitude = apply_affine(source.transform, 0, rows)
    return np.cos(np.radians(latitude.clip(-89.999, 89.999)))


def _integrate_window(
    edges: Edges, channels: dict[float, np.ndarray | None], row_weights: np.ndarray | None
) -> dict[float, np.ndarray]:
    """Each channel's signed sum under each polygon. None denotes a channel of ones."""
    running = {
        key: RunningCounts(channel) if channel.dtype == bool else RunningSums(channel)
        for key, channel in channels.items()
        if channel is not None
    }
    along_edges = {key: np.empty(len(edges)) for key in channels}
    for chunk, segments in edges.cut():
        rise = (
            segments.rise if row_weights is None else segments.rise * row_weights.take(segments.row)
        )
        for key, integrals in along_edges.items():
            if key in running:
                terms, unit = running[key].evaluate(segments), running[key].unit
            else:
                terms, unit = segments.x.clip(0, edges.width), 1
            terms *= rise
            integrals[chunk] = np.add.reduceat(terms, segments.starts) * unit
    totals = {}
    for key, integrals in along_edges.items():
        total, size = edges.sum_by_polygon(integrals)
        totals[key] = np.where(np.abs(total) > ROUNDING_TOLERANCE * size, total, 0)
    return totals
