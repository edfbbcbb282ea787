"""Exact sums over the records within a ground distance of each of many centres.

Records are sorted into narrow strips of latitude, and by longitude within each. A circle covers
one run of each strip wholly, which running totals sum at once, so only records near its rim are
measured one by one. The work grows with the square root of a circle's records.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from isdm_gis.core.arrays import expand_ranges, split_by_cost
from isdm_gis.core.errors import InputError
from isdm_gis.core.parallel import (
    CHUNK_SIZE,
    compute_in_chunks,
    make_slices,
    map_parallel,
    map_threads,
)
from isdm_gis.core.progress import track_progress
from isdm_gis.geo.geodesy import (
    EARTH_RADIUS,
    ECCENTRICITY_SQUARED,
    SEMI_MAJOR_AXIS,
    get_metres_per_unit,
    to_geocentric,
)
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points

MIN_RADIUS, MAX_RADIUS = 1, 100_000
MAX_STRIPS = 1 << 18
# Meridians curve most at the equator, so a degree of latitude is shortest there.
MIN_DEGREE_METRES = np.radians(SEMI_MAJOR_AXIS * (1 - ECCENTRICITY_SQUARED))
# A local CRS is laid on the equator at this scale, where so small a patch is flat.
LOCAL_CRS_SCALE = 1e-3
# A record at exactly the radius counts, whatever the rounding.
RADIUS_TOLERANCE = 1e-8
CENTRES_PER_CHUNK, PAIRS_PER_CHUNK = 1 << 14, 1 << 18


def sum_within_radius(
    records: Points, values: Sequence[np.ndarray], centres: Points, radius: float
) -> np.ndarray:
    """The number of records within `radius` metres of each centre, then the sums of `values`.

    `values` are integers of 0 or more, one a record. The result has shape
    (1 + values, centres), and is NaN for a centre with no point. Records with none are ignored.
    """
    if not MIN_RADIUS <= radius <= MAX_RADIUS:
        raise InputError(
            f"a radius of {radius:g} m is outside the limits of {MIN_RADIUS} m and "
            f"{MAX_RADIUS // 1000} km. Check its unit."
        )
    if records.crs.is_engineering or centres.crs.is_engineering:
        centres, radius = centres.to_crs(records.crs), radius * LOCAL_CRS_SCALE
    records, centres = _to_geographic(records), _to_geographic(centres)
    sums = np.zeros((1 + len(values), len(centres))) + 0 * centres.x
    radius_degrees = 1.001 * radius / MIN_DEGREE_METRES
    south, north = (
        np.fmin.reduce(records.y) - radius_degrees,
        np.fmax.reduce(records.y) + radius_degrees,
    )
    if not ((centres.y >= south) & (centres.y <= north)).any():
        return sums

    chord = 2 * EARTH_RADIUS * np.sin(radius / (2 * EARTH_RADIUS)) * (1 + RADIUS_TOLERANCE)
    height = max(
        radius_degrees / _estimate_strips_per_radius(records, centres, chord),
        (north - south) / MAX_STRIPS,
    )
    strips = _Strips(south, north, height, max(len(records), len(centres)).bit_length())
    sources, targets = strips.sort(records), strips.sort(centres)
    edges = np.clip(south + height * np.arange(strips.count + 1), -90, 90)
    search = _Search(
        sources,
        [sources.starts, *map_threads(sources.compute_prefix_sums, values)],
        to_geocentric(Points(0 * edges, edges, LONGITUDE_LATITUDE))[::2],
        int(np.ceil(radius_degrees / height)),
        strips.turn,
        chord**2,
    )
    parts = make_slices(len(targets.keys), CENTRES_PER_CHUNK)
    matches = []
    with track_progress("Summing records", len(parts)) as bar:
        for part in map_parallel(
            lambda at: search.around(targets.keys[at], targets.xyz[:, at]), parts
        ):
            matches.append(part)
            bar.advance()
    sums[:, targets.order] = np.repeat(np.hstack(matches), np.diff(targets.starts), axis=1)
    return sums


def _to_geographic(points: Points) -> Points:
    if not points.crs.is_engineering:
        return points.to_crs(LONGITUDE_LATITUDE)
    metres = get_metres_per_unit(points.crs) * LOCAL_CRS_SCALE
    east, north = metres / np.radians(SEMI_MAJOR_AXIS), metres / MIN_DEGREE_METRES
    return Points(points.x * east, points.y * north, LONGITUDE_LATITUDE)


def _estimate_strips_per_radius(records: Points, centres: Points, chord: float) -> float:
    """Narrower strips leave fewer records to measure, but take more look-ups. A sample decides."""
    rng = np.random.default_rng(0)
    sample, around = (
        records[rng.integers(len(records), size=4000)],
        centres[rng.integers(len(centres), size=200)],
    )
    apart = ((to_geocentric(sample)[:, None] - to_geocentric(around)[:, :, None]) ** 2).sum(axis=0)
    # Records at one point are merged, and cost no more than one.
    distinct = len(np.unique(sample.x)) / len(sample)
    in_a_circle = ((apart <= chord**2) & (apart > 0)).mean() * len(records) * distinct
    return float(np.clip(np.round(0.3 * np.sqrt(in_a_circle)), 1, 256))


@dataclass(frozen=True)
class _SortedPoints:
    """Distinct points in order of key. Point i is the rows `order[starts[i]:starts[i + 1]]`."""

    keys: np.ndarray
    xyz: np.ndarray
    order: np.ndarray
    starts: np.ndarray

    def compute_prefix_sums(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over all the points before each point, and at last over all."""
        totals = np.zeros(len(self.order) + 1, np.int64)
        for part in make_slices(len(self.order), CHUNK_SIZE):
            after = totals[part.start + 1 : part.stop + 1]
            np.cumsum(values.take(self.order[part]).astype(np.int64), out=after)
            after += totals[part.start]
        return totals.take(self.starts)


@dataclass(frozen=True)
class _Strips:
    """A point's key is its strip, then its longitude in `turn` steps around the Earth."""

    south: float
    north: float
    height: float
    row_bits: int

    @property
    def count(self) -> int:
        return int((self.north - self.south) / self.height) + 1

    @property
    def turn(self) -> int:
        return 1 << min(62 - self.row_bits - self.count.bit_length(), 40)

    def sort(self, points: Points) -> _SortedPoints:
        """Sort the points that lie in the strips. Key and row share a number, which sorts fast."""

        def packed(part: slice) -> np.ndarray:
            x, y = points.x[part], points.y[part]
            with np.errstate(invalid="ignore"):
                strip = ((y - self.south) / self.height).astype(np.int64)
                step = np.floor((x + 180) * (self.turn / 360)).astype(np.int64) & self.turn - 1
            keys = strip * self.turn + step << self.row_bits | np.arange(part.start, part.stop)
            return np.where((y >= self.south) & (y <= self.north), keys, -1)

        def is_new_point(part: slice) -> np.ndarray:
            rows = order[part.start : part.stop + 1]
            x, y = points.x.take(rows), points.y.take(rows)
            return (x[1:] != x[:-1]) | (y[1:] != y[:-1])

        keys = compute_in_chunks(packed, len(points), np.int64)
        keys.sort()
        keys = keys[np.searchsorted(keys, 0) :]
        order = keys & (1 << self.row_bits) - 1
        later = compute_in_chunks(is_new_point, len(order) - 1, bool)
        starts = np.flatnonzero(np.concatenate([[True], later, [True]]))
        first = order.take(starts[:-1])
        xyz = compute_in_chunks(
            lambda part: to_geocentric(points[first[part]]), len(first), float, rows=3
        )
        return _SortedPoints(keys.take(starts[:-1]) >> self.row_bits, xyz, order, starts)


@dataclass(frozen=True)
class _Search:
    """`edges` holds the strips' borders, as distances from the Earth's axis and the equator."""

    sources: _SortedPoints
    totals: list[np.ndarray]
    edges: np.ndarray
    strips_each_way: int
    turn: int
    chord_squared: float

    def around(self, keys: np.ndarray, xyz: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.totals), len(keys)))
        own_strip, step = np.divmod(keys, self.turn)
        meridian = np.array([np.hypot(xyz[0], xyz[1]), xyz[2]])
        for offset in range(-self.strips_each_way, self.strips_each_way + 1):
            strip = own_strip + offset
            rows = np.flatnonzero((strip >= 0) & (strip < self.edges.shape[1] - 1))
            outer, inner = self._compute_half_widths(
                meridian[:, rows], strip[rows], within=offset == 0
            )
            bounds = step[rows] + np.array([-outer, -inner, inner, outer])
            # What lies past 180° is found one turn back or forward.
            for shift in (0, -self.turn, self.turn):
                near = np.flatnonzero((bounds[3] + shift > 0) & (bounds[0] + shift < self.turn))
                requested = strip[rows[near]] * self.turn + np.clip(
                    bounds[:, near] + shift, 0, self.turn
                )
                self._add(sums, xyz, rows[near], np.searchsorted(self.sources.keys, requested))
        return sums

    def _compute_half_widths(
        self, centre: np.ndarray, strip: np.ndarray, *, within: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Steps of longitude beyond which none of the strip is in reach, and within which all is.

        For two points p and q from the axis, chord² = (chord in a meridian)² + 4pq sin²(Δλ / 2).
        """
        borders = np.array([self.edges.take(strip, axis=1), self.edges.take(strip + 1, axis=1)])
        apart = ((borders - centre) ** 2).sum(axis=1)
        widest = np.where(borders[0, 1] * borders[1, 1] < 0, SEMI_MAJOR_AXIS, borders[:, 0].max(0))

        def steps(in_meridian: np.ndarray | float, from_axis: np.ndarray) -> np.ndarray:
            sine_squared = (self.chord_squared - in_meridian) / (4 * centre[0] * from_axis + 1e-30)
            return np.arcsin(np.sqrt(np.clip(sine_squared, 0, 1))) * (self.turn / np.pi)

        outer = steps(0 if within else apart.min(axis=0), borders[:, 0].min(axis=0)) * 1.0001 + 2
        inner = steps(apart.max(axis=0), widest) * 0.9999 - 2
        return np.minimum(outer, self.turn // 2).astype(np.int64), np.maximum(inner, 0).astype(
            np.int64
        )

    def _add(self, sums: np.ndarray, xyz: np.ndarray, rows: np.ndarray, at: np.ndarray) -> None:
        """Add the run from at[1] to at[2] whole, and what is in reach of the runs beside it."""
        for total, running in zip(sums, self.totals, strict=True):
            total[rows] += running.take(at[2]) - running.take(at[1])
        owners, starts, counts = np.tile(rows, 2), at[::2].ravel(), (at[1::2] - at[::2]).ravel()
        for part in split_by_cost(counts, PAIRS_PER_CHUNK):
            run, source = expand_ranges(starts[part], counts[part])
            centre = owners[part].take(run)
            axes = zip(self.sources.xyz, xyz, strict=True)
            squared = sum((there.take(source) - here.take(centre)) ** 2 for there, here in axes)
            inside = np.flatnonzero(squared <= self.chord_squared)
            centre, source = centre.take(inside), source.take(inside)
            for total, running in zip(sums, self.totals, strict=True):
                values = running[1:].take(source) - running.take(source)
                total += np.bincount(centre, values, len(total))
