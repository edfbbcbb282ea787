"""The length of lines within footprints, in metres on the ground."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from pyproj import CRS

from isdm_gis.core.arrays import expand_ranges, split_by_cost
from isdm_gis.core.parallel import map_parallel
from isdm_gis.geo.geodesy import GroundScale, get_metres_per_unit, to_geocentric
from isdm_gis.geo.points import Points, wrap_longitude
from isdm_gis.geo.vector.segments import Polylines, Segments, group_batches
from isdm_gis.geo.zonal.footprints import Boxes, Discs, Footprints

PAIR_BATCH_SIZE = 30_000
ROW_BATCH_SIZE = 30_000
# Smaller buckets would only cut the lines into more segments.
MIN_BUCKET_METRES = 250
BUCKETS_PER_RADIUS = 24
MAX_BUCKETS = 6_000_000
# Up to this radius, the projection's scale at a footprint's centre is used throughout it.
CONSTANT_SCALE_METRES = 1000


def compute_line_lengths(
    batches: Iterable[Polylines], crs: CRS, footprints: Footprints, advance: Callable[[float], None]
) -> np.ndarray:
    """The metres of line within each footprint. `batches` are in `crs`."""
    projected_crs = footprints.centres.crs if isinstance(footprints, Boxes) else crs
    points = footprints.centres.to_crs(projected_crs)
    lengths = np.where(np.isnan(points.x + points.y), np.nan, 0)
    valid = np.flatnonzero(lengths == 0)
    if len(valid):
        clipper = Clipper(footprints[valid], points[valid])
        binned = map_parallel(partial(clipper.bin_lines, crs=crs), batches)
        for parts in group_batches(binned, lambda part: len(part.buckets)):
            lengths[valid] += clipper.sum_lengths(parts)
    advance(len(lengths))
    return lengths


class BinnedSegments(NamedTuple):
    """Short segments, with the bucket of each and, for wide footprints, its length."""

    rows: np.ndarray  # x, y and their steps side by side, to be fetched from memory as one
    buckets: np.ndarray
    metres: np.ndarray


class Clipper:
    """Footprints in a plane of square buckets, by which the segments near each are found.

    A segment belongs to the bucket that holds its middle, and is no longer than a bucket's side.
    """

    def __init__(self, footprints: Footprints, points: Points) -> None:
        self.footprints, self.projected_crs = footprints, points.crs
        self.scale = GroundScale.from_points(points)
        self.wide = footprints.radius > CONSTANT_SCALE_METRES
        self.centres = np.array([points.x, points.y], float)
        self.meridian = None
        if self.projected_crs.is_geographic:
            self.meridian = np.angle(np.exp(1j * np.radians(points.x)).sum(), deg=True)
            self.centres[0] = wrap_longitude(self.centres[0], self.meridian)
        if isinstance(footprints, Boxes):
            self.half_extent = np.array([footprints.width, footprints.height]) / 2
        else:
            along, across = np.eye(2)[:, :, None] * footprints.radius
            self.half_extent = np.hypot(*np.swapaxes(self.scale.from_metres(along, across), 0, 1))
        low, high = (
            (self.centres - self.half_extent).min(axis=1),
            (self.centres + self.half_extent).max(axis=1),
        )
        metres = max(footprints.radius / BUCKETS_PER_RADIUS, MIN_BUCKET_METRES)
        self.side = max(
            metres / get_metres_per_unit(self.projected_crs),
            ((high - low).prod() / MAX_BUCKETS) ** 0.5,
        )
        self.origin = low[:, None] - self.side
        self.columns, self.rows = self._find_bucket(high[:, None])[:, 0] + 2

    def bin_lines(self, lines: Polylines, crs: CRS) -> BinnedSegments:
        """The lines' segments in the plane, less those beyond all buckets."""
        is_same_crs = crs == self.projected_crs
        convert = None if is_same_crs else self._project
        segments = Segments.from_polylines(
            lines, crs, convert, get_metres_per_unit(self.projected_crs)
        )
        if self.meridian is not None and not is_same_crs:
            segments.step[0] = wrap_longitude(segments.step[0], 0)
        segments = segments.subdivide(self.side)
        if self.meridian is not None:
            segments = self._wrap_segments(segments)
        column, row = self._find_bucket(segments.middle)
        near = (column >= 0) & (column < self.columns) & (row >= 0) & (row < self.rows)
        segments = segments.filter(near)
        return BinnedSegments(
            rows=np.column_stack([*segments.start, *segments.step]),
            buckets=(row * self.columns + column)[near].astype(np.int32),
            metres=self._compute_lengths(segments) if self.wide else np.empty(0),
        )

    def _project(self, vertices: Points) -> np.ndarray:
        transformed = vertices.to_crs(self.projected_crs)
        return np.array([transformed.x, transformed.y])

    def _wrap_segments(self, segments: Segments) -> Segments:
        """Longitudes moved to the buckets', and repeated where these go around the Earth."""
        west = self.origin[0, 0]
        segments.start[0] -= 360 * np.floor((segments.middle[0] - west) / 360)
        twice = np.flatnonzero(segments.middle[0] + 360 < west + self.columns * self.side)
        repeated = segments.take(np.r_[: len(segments), twice])
        repeated.start[0, len(segments) :] += 360
        return repeated

    def sum_lengths(self, parts: list[BinnedSegments]) -> np.ndarray:
        """The length of the segments in each footprint."""
        rows, buckets, metres = (np.concatenate(field) for field in zip(*parts, strict=True))
        # Sorting numbers that carry their own index is several times as fast as argsort.
        order = np.left_shift(buckets, 32, dtype=np.int64)
        order |= np.arange(len(order))
        order.sort()
        order &= 2**32 - 1
        starts = np.bincount(buckets + 1, minlength=self.rows * self.columns + 1)
        np.cumsum(starts, out=starts)
        metres = metres.take(order) if self.wide else metres
        running = np.r_[0, metres.cumsum()]

        def process(subset: slice) -> np.ndarray:
            footprint_index, bounds = self._find_bucket_runs(subset)
            left, inner_left, inner_right, right = starts.take(bounds)
            total = np.zeros(subset.stop - subset.start)
            if self.wide:
                interior_length = running.take(inner_right) - running.take(inner_left)
                total += np.bincount(footprint_index - subset.start, interior_length, len(total))
                footprint_index = np.r_[footprint_index, footprint_index]
                left, right = np.r_[left, inner_right], np.r_[inner_left, right]
            for runs in split_by_cost(right - left + 1, PAIR_BATCH_SIZE):
                run, index = expand_ranges(left[runs], right[runs] - left[runs])
                owners, near = (
                    footprint_index[runs].take(run),
                    rows.take(order.take(index), axis=0).T,
                )
                fraction, length = self._clip(Segments(near[:2], near[2:]), owners)
                fraction *= metres.take(index) if self.wide else length
                total += np.bincount(owners - subset.start, fraction, len(total))
            return total

        tasks = split_by_cost(2 * self.half_extent[1] / self.side + 2, ROW_BATCH_SIZE)
        return np.concatenate(list(map_parallel(process, tasks)))

    def _find_bucket(self, points: np.ndarray) -> np.ndarray:
        return np.floor((points - self.origin) / self.side).astype(int)

    def _compute_lengths(self, segments: Segments) -> np.ndarray:
        start, stop = segments.start, segments.start + segments.step
        ends = [to_geocentric(Points(x, y, self.projected_crs)) for x, y in (start, stop)]
        return np.nan_to_num(np.linalg.norm(ends[1] - ends[0], axis=0))

    def _find_bucket_runs(self, subset: slice) -> tuple[np.ndarray, np.ndarray]:
        """For each bucket row that a footprint touches, its index and four bucket indices.

        The first and the last bound the segments that may reach into the footprint. The two
        between bound those that lie wholly inside it, and need no clipping.
        """
        half = self.side / 2
        bottom, top = (
            self._find_bucket(
                self.centres[:, subset] + sign * (self.half_extent[:, subset] + half)
            )[1]
            for sign in (-1, 1)
        )
        footprint_index, row = expand_ranges(bottom, top + 1 - bottom)
        footprint_index += subset.start
        x, y = self.centres.take(footprint_index, axis=1) - self.origin
        # The row's segments lie within one side of its middle line.
        y = (row + 0.5) * self.side - y
        nearest, furthest = np.maximum(np.abs(y) - self.side, 0), np.abs(y) + self.side
        if isinstance(self.footprints, Discs):
            scale, radius = self.scale.take(footprint_index), self.footprints.radius
            shear = scale.along_per_y / scale.along_per_x
            x, margin = x - shear * y, half + np.abs(shear) * self.side
            outer, inner = (
                np.sqrt(np.maximum(radius**2 - (scale.across_per_y * far) ** 2, 0))
                / scale.along_per_x
                for far in (nearest, furthest)
            )
        else:
            outer, height = self.half_extent.take(footprint_index, axis=1)
            inner, margin = np.where(furthest < height, outer, 0), half
        outer, inner = outer + margin, inner - margin
        bounds = np.floor(np.array([x - outer, x - inner, x + inner, x + outer]) / self.side)
        bounds += np.array([[0], [1], [0], [1]])
        bounds[1:3] = np.where(bounds[1] < bounds[2], bounds[1:3], bounds[0])
        return footprint_index, row * self.columns + bounds.clip(0, self.columns).astype(int)

    def _clip(self, near: Segments, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each segment's fraction inside its footprint, and its length at the scale there."""
        offset, scale = near.start - self.centres.take(owners, axis=1), self.scale.take(owners)
        step = scale.to_metres(*near.step)
        length = np.sqrt(step[0] ** 2 + step[1] ** 2)
        if isinstance(self.footprints, Boxes):
            return _clip_to_box(offset, near.step, self.half_extent.take(owners, axis=1)), length
        start = scale.to_metres(*offset)
        return _clip_to_disc(start, step, length, self.footprints.radius), length


def _clip_to_disc(
    start: tuple[np.ndarray, np.ndarray],
    step: tuple[np.ndarray, np.ndarray],
    length: np.ndarray,
    radius: float,
) -> np.ndarray:
    """The fraction of each segment inside a disc. Coordinates are metres from its centre."""
    per_metre = 1 / (length + 1e-12)
    along = (start[0] * step[0] + start[1] * step[1]) * per_metre
    aside = (start[0] * step[1] - start[1] * step[0]) * per_metre
    half_chord = np.sqrt(np.maximum(radius**2 - aside**2, 0))
    inside = np.minimum(along + length, half_chord) - np.maximum(along, -half_chord)
    return np.maximum(inside, 0) * per_metre


def _clip_to_box(start: np.ndarray, step: np.ndarray, half: np.ndarray) -> np.ndarray:
    """The fraction of each segment inside a box at the origin, by Liang-Barsky clipping."""
    # The offset assigns a line that runs along an edge to just one of the two boxes.
    start = start + half * np.array([[1e-7], [-1e-7]]) * (step == 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = (-half - start) / step, (half - start) / step
    enters = np.fmin(low, high).max(axis=0).clip(0, 1)
    leaves = np.fmax(low, high).min(axis=0).clip(0, 1)
    return np.maximum(leaves - enters, 0)
