"""Polylines, segments and polygon edges as arrays, without a GEOS object for each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely
from pyproj import CRS

from isdm_gis.core.arrays import expand_ranges
from isdm_gis.geo.geodesy import approximate_transform, get_metres_per_unit
from isdm_gis.geo.points import Points

# How little-endian WKB starts for a line in two dimensions, and for a multi-line of one such part.
LINE_START = b"\x01\x02\x00\x00\x00"
ONE_PART_START = b"\x01\x05\x00\x00\x00\x01\x00\x00\x00" + LINE_START
COUNT_BYTES, VERTEX_BYTES = 4, 16
# Bounds the memory, whatever the size of the file.
SEGMENT_GROUP_SIZE = 3_000_000
TOLERANCE_METRES = 0.001
VERTEX_SPACING_METRES = 2000


class Polylines(NamedTuple):
    """`vertices` has the shape (2, vertices), line after line. `counts` has each line's number."""

    vertices: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_geometries(cls, geometries: np.ndarray) -> Polylines:
        """From shapely lines, rings or points."""
        return cls(shapely.get_coordinates(geometries).T, shapely.get_num_coordinates(geometries))

    @classmethod
    def concatenate(cls, *parts: Polylines) -> Polylines:
        nonempty = [part for part in parts if len(part.counts)]
        return nonempty[0] if len(nonempty) == 1 else cls(*map(np.hstack, zip(*parts, strict=True)))


def split_simple_lines(shapes: pa.Array) -> tuple[Polylines, np.ndarray]:
    """The plain lines in an array of WKB, and the positions of the other shapes."""
    parts, others = [], np.ones(len(shapes), bool)
    for start in (LINE_START, ONE_PART_START):
        selected = pc.starts_with(shapes, start).fill_null(False)
        others &= ~selected.to_numpy(zero_copy_only=False)
        header = len(start) + COUNT_BYTES
        bodies = pc.binary_replace_slice(shapes.filter(selected), 0, header, b"")
        counts = pc.binary_length(bodies).to_numpy() // VERTEX_BYTES
        vertices = np.frombuffer(bodies.buffers()[2] or b"", "<f8", 2 * counts.sum())
        parts.append(Polylines(vertices.reshape(-1, 2).T, counts[counts > 0]))
    return Polylines.concatenate(*parts), np.flatnonzero(others)


@dataclass(frozen=True)
class Segments:
    """Each runs from `start` to `start + step`. Both have the shape (axes, segments)."""

    start: np.ndarray
    step: np.ndarray

    def __len__(self) -> int:
        return self.start.shape[1]

    @classmethod
    def from_polylines(
        cls,
        polylines: Polylines,
        crs: CRS,
        convert: Callable[[Points], np.ndarray] | None = None,
        metres_per_unit: float = 1,
    ) -> Segments:
        """One from each vertex to the next, and one of no length from each polyline's last.

        `convert` maps vertices from `crs` to units of `metres_per_unit`, after long
        segments are subdivided. Segments with a NaN vertex are excluded.
        """
        segments = cls._from_vertices(
            np.ascontiguousarray(polylines.vertices), polylines.counts.cumsum() - 1
        )
        if convert:
            short = segments._drop_nonfinite().subdivide(
                VERTEX_SPACING_METRES / get_metres_per_unit(crs)
            )
            (x, y), (x_step, y_step) = short.start, short.step
            transformed = approximate_transform(
                convert, Points(x, y, crs), TOLERANCE_METRES / metres_per_unit
            )
            segments = cls._from_vertices(transformed, (x_step == 0) & (y_step == 0))
        return segments._drop_nonfinite()

    @classmethod
    def _from_vertices(cls, vertices: np.ndarray, last: np.ndarray) -> Segments:
        step = np.zeros_like(vertices)
        np.subtract(vertices[:, 1:], vertices[:, :-1], out=step[:, :-1])
        step[:, last] = 0
        return cls(vertices, step)

    def _drop_nonfinite(self) -> Segments:
        return self.filter(np.isfinite(self.start[0] + self.step[0] + self.step[1]))

    @classmethod
    def concatenate(cls, parts: list[Segments]) -> Segments:
        return cls(np.hstack([s.start for s in parts]), np.hstack([s.step for s in parts]))

    @property
    def middle(self) -> np.ndarray:
        return self.start + self.step / 2

    def take(self, index: np.ndarray) -> Segments:
        return Segments(self.start.take(index, axis=1), self.step.take(index, axis=1))

    def filter(self, mask: np.ndarray) -> Segments:
        return self if mask.all() else self.take(np.flatnonzero(mask))

    def subdivide(self, max_length: float) -> Segments:
        """Cut into equal parts that reach no further than `max_length` along any axis."""
        counts = (np.abs(self.step).max(axis=0) / max_length).astype(int) + 1
        if counts.sum() == len(self):
            return self
        parent_index, part = expand_ranges(np.zeros_like(counts), counts)
        step = (self.step / counts).take(parent_index, axis=1)
        return Segments(self.start.take(parent_index, axis=1) + step * part, step)


def group_batches[Item](
    batches: Iterable[Item], size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Small batches in as few lists as the memory allows. Empty ones are excluded.

    A list is emptied when the next is requested.
    """
    pending: list[Item] = []
    for batch in filter(size, batches):
        pending.append(batch)
        if sum(map(size, pending)) >= SEGMENT_GROUP_SIZE:
            yield pending
            pending.clear()
    if pending:
        yield pending


class PolygonEdges(NamedTuple):
    """Edges from the vertices `start` to `stop`, each with its polygon's inside on the left."""

    x: np.ndarray
    y: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    polygon_index: np.ndarray

    @classmethod
    def from_geometries(cls, geometries: np.ndarray) -> Self:
        vertices, polygon_index = shapely.get_coordinates(geometries, return_index=True)
        ring, is_hole = polygon_index, np.zeros(len(geometries), bool)
        is_simple = shapely.get_type_id(geometries) == shapely.GeometryType.POLYGON
        if not is_simple.all() or shapely.get_num_interior_rings(geometries).any():
            rings, part = shapely.get_rings(shapely.get_parts(geometries), return_index=True)
            ring = np.repeat(np.arange(len(rings)), shapely.get_num_coordinates(rings))
            is_hole = np.diff(part, prepend=-1) == 0
        x, y = np.ascontiguousarray(vertices.T)
        start = np.flatnonzero(ring[1:] == ring[:-1])
        area = np.bincount(
            ring[start], _compute_trapezoid_areas(x, y, start, start + 1), len(is_hole)
        )
        backwards = ((area < 0) != is_hole)[ring[start]]
        return cls(x, y, start + backwards, start + ~backwards, polygon_index[start])

    def compute_areas(self, count: int) -> np.ndarray:
        """The planar area of each of the `count` polygons."""
        return np.bincount(
            self.polygon_index,
            _compute_trapezoid_areas(self.x, self.y, self.start, self.stop),
            count,
        )

    def get_endpoints(self) -> np.ndarray:
        """Shape (4, edges): x and y of the start, then x and y of the stop."""
        return np.array([axis[end] for end in (self.start, self.stop) for axis in (self.x, self.y)])


def _compute_trapezoid_areas(
    x: np.ndarray, y: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    return (x[start] + x[stop]) / 2 * (y[stop] - y[start])
