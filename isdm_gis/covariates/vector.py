"""Vector covariates: line length, and distance to the nearest feature.

Distances are measured in space, so they hold for any region and across 180°.

SciPy is imported on use, because line lengths do not need it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
import shapely
from pyproj import CRS

from isdm_gis.core.arrays import split_by_cost
from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.parallel import map_parallel
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.line_length import compute_line_lengths
from isdm_gis.geo.geodesy import EARTH_RADIUS, GroundScale, to_wgs84_geocentric
from isdm_gis.geo.points import Extent, Points
from isdm_gis.geo.vector.segments import Polylines, Segments, group_batches
from isdm_gis.geo.vector.source import POINT, POLYGON, FeatureBatch, FeatureFile
from isdm_gis.geo.zonal.footprints import Footprints

SEGMENT_METRES = 250
PAIR_BATCH_SIZE = 30_000
# The search stops once no segment could be nearer by more than this fraction.
TOLERANCE = 1e-4
# Features are first sought this near, in a window of the files around so many points.
SEARCH_RADIUS_METRES = 6000
POINTS_PER_WINDOW = 150_000


def compute_distances(batches: Iterable[FeatureBatch], crs: CRS, points: Points) -> np.ndarray:
    """Metres to the nearest feature: 0 inside a polygon, and NaN for a NaN point."""
    projected = points.to_crs(crs)
    # A point beyond the reach of the features' projection still has a distance.
    positions = to_wgs84_geocentric(projected if crs.is_engineering else points)
    chords = np.where(np.isfinite(positions).all(axis=0), np.inf, np.nan)

    @cache
    def build_point_index() -> shapely.STRtree:
        shifts = (0, -360, 360) if crs.is_geographic else (0,)
        x = np.concatenate([projected.x + shift for shift in shifts])
        near = np.abs(x) <= (360 if crs.is_geographic else np.inf)
        return shapely.STRtree(
            np.where(near, shapely.points(x, np.resize(projected.y, len(x))), None)
        )

    def mark_interior_points() -> Iterator[FeatureBatch]:
        for batch in batches:
            polygons = batch.others.select_dimension(POLYGON).geometries
            if len(polygons):
                chords[
                    build_point_index().query(polygons, predicate="intersects")[1] % len(projected)
                ] = 0
            yield batch

    for parts in group_batches(map_parallel(_to_geocentric_segments, mark_interior_points()), len):
        _update_distances(chords, positions, Segments.concatenate(parts))
    if crs.is_engineering or np.isinf(chords).any():
        return chords
    return 2 * EARTH_RADIUS * np.arcsin(np.minimum(chords / 2 / EARTH_RADIUS, 1))


def _to_geocentric_segments(batch: FeatureBatch) -> Segments:
    points, polygons = (batch.others.select_dimension(kind).geometries for kind in (POINT, POLYGON))
    polylines = Polylines.concatenate(
        batch.lines, Polylines.from_geometries(np.r_[points, shapely.get_rings(polygons)])
    )
    return Segments.from_polylines(polylines, batch.others.crs, to_wgs84_geocentric).subdivide(
        SEGMENT_METRES
    )


def _update_distances(chords: np.ndarray, positions: np.ndarray, segments: Segments) -> None:
    """Lower `chords` to the distances from `positions` to `segments`.

    It tries the segments at the nearest vertices, and more until no other could be nearer.
    """
    from scipy.spatial import KDTree

    tree = KDTree(segments.start.T, leafsize=32, balanced_tree=False, compact_nodes=False)
    longest_squared = np.einsum("as,as->s", segments.step, segments.step).max()

    def process(subset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        to_vertex, index = tree.query(positions[:, subset].T, range(1, neighbour_count + 1))
        near = segments.take(np.c_[index, index - 1])  # those that start there, and that end there
        offset = positions[:, subset, None] - near.start
        along = (offset * near.step).sum(axis=0) / ((near.step**2).sum(axis=0) + 1e-12)
        best = np.linalg.norm(offset - along.clip(0, 1) * near.step, axis=0).min(axis=1)
        # By Pythagoras, a segment with both ends further than the last vertex comes no nearer.
        return best, np.sqrt(np.maximum(to_vertex[:, -1] ** 2 - longest_squared / 4, 0))

    unresolved, neighbour_count = np.flatnonzero(chords > 0), min(3, len(segments))
    while len(unresolved):
        tasks = [
            unresolved[task]
            for task in split_by_cost(np.full(len(unresolved), neighbour_count), PAIR_BATCH_SIZE)
        ]
        best, bound = np.hstack(list(map_parallel(process, tasks)))
        chords[unresolved] = np.minimum(chords[unresolved], best)
        unresolved = unresolved[
            (bound < (1 - TOLERANCE) * chords[unresolved]) & (neighbour_count < len(segments))
        ]
        neighbour_count = min(4 * neighbour_count, len(segments))


class FeatureLayer:
    """The features of one or more files in one CRS."""

    def __init__(self, files: list[FeatureFile]) -> None:
        self.files, self.crs = files, files[0].crs
        self.extents = [file.extent for file in files]
        self.names = format_names((file.path for file in files), 2)

    def read_batches(self, within: Extent | None = None) -> Iterator[FeatureBatch]:
        return (batch for file in self.files for batch in file.read_batches(within))

    def get_window(self, points: Points, metres: float) -> Extent | None:
        """The part within `metres` of `points`, or None where reading only that saves little."""
        corners = np.array([[(e.west, e.east), (e.south, e.north)] for e in self.extents])
        full_extent = Extent.from_points(
            Points(corners[:, 0].ravel(), corners[:, 1].ravel(), self.crs)
        )
        projected = points.to_crs(self.crs)
        scale = GroundScale.from_points(projected[:: len(projected) // 500 + 1])
        units_per_metre = np.hypot(*scale.from_metres(*np.eye(2)[:, :, None]))
        window = Extent.from_points(projected).buffer(
            metres * np.fmax.reduce(units_per_metre, axis=None)
        )
        may_wrap = self.crs.is_geographic and max(-window.west, window.east, full_extent.east) > 180
        return window if window.area < full_extent.area / 2 and not may_wrap else None


class LineLayer(FeatureLayer):
    """The length of the lines."""

    def measure(self, footprints: Footprints, advance: Callable[[float], None]) -> np.ndarray:
        return compute_line_lengths(self._read_lines(footprints), self.crs, footprints, advance)

    def _read_lines(self, footprints: Footprints) -> Iterator[Polylines]:
        lines = others = 0
        for batch in self.read_batches(self.get_window(footprints.centres, 3 * footprints.radius)):
            lines, others = lines + len(batch.lines.counts), others + len(batch.others)
            yield batch.lines
        if others and not lines:
            raise InputError(
                f"{self.names} has points or polygons but no lines, so it has no length. "
                "Use distance in place of lines, or turn the outlines into lines in a GIS."
            )
        if others:
            emit_notice(f"{others:,} points and polygons in {self.names} add no length.")


class DistanceLayer(FeatureLayer):
    """The distance from a footprint's centre to the nearest feature."""

    def measure(self, footprints: Footprints, advance: Callable[[float], None]) -> np.ndarray:
        points = footprints.centres
        distances = np.full(len(points), np.inf)
        # Bands along the files' own axes, whose windows hardly overlap.
        order = np.argsort(points.to_crs(self.crs).y)
        for band in split_by_cost(np.ones(len(points)), POINTS_PER_WINDOW):
            subset = np.sort(order[band])
            if window := self.get_window(points[subset], 1.5 * SEARCH_RADIUS_METRES):
                distances[subset] = compute_distances(
                    self.read_batches(window), self.crs, points[subset]
                )
                advance(np.sum(~(distances[subset] > SEARCH_RADIUS_METRES)).item())
        far = distances > SEARCH_RADIUS_METRES
        if far.any():
            distances[far] = compute_distances(self.read_batches(), self.crs, points[far])
            advance(far.sum())
        if np.isinf(distances).any():
            raise InputError(f"{self.names} has only empty features. Check its export.")
        return distances
