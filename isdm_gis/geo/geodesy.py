"""Ground distances and areas in any CRS, and fast approximate coordinate transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from affine import Affine
from numpy.polynomial.chebyshev import chebpts1
from pyproj import CRS

from isdm_gis.core.parallel import map_parallel
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Extent, Points

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid

POINT_BATCH_SIZE = 10_000
EARTH_RADIUS = 6_371_000
# WGS 84. Other ellipsoids differ from it by too little to matter in a length.
SEMI_MAJOR_AXIS = 6_378_137.0
ECCENTRICITY_SQUARED = 0.00669437999014
DEGREE = 8
CHECK_POINT_COUNT = 500
POLYNOMIAL_CHUNK_SIZE = 3000
NODES = chebpts1(DEGREE + 1)
INVERSE_VANDERMONDE = np.linalg.inv(np.vander(NODES, increasing=True))


def get_metres_per_unit(crs: CRS) -> float:
    """The nominal length of one unit of a CRS; of a degree, along a meridian."""
    factor = crs.axis_info[0].unit_conversion_factor
    return factor * EARTH_RADIUS if crs.is_geographic else factor


def to_geocentric(points: Points) -> np.ndarray:
    """Metres from the Earth's centre, with shape (3, points). A local CRS is a plane in space."""
    if points.crs.is_engineering:
        return np.array([points.x, points.y, 0 * points.x]) * get_metres_per_unit(points.crs)
    angles = points.to_crs(points.crs.geodetic_crs or LONGITUDE_LATITUDE)
    radians = angles.crs.axis_info[0].unit_conversion_factor
    longitude, latitude = angles.x * radians, angles.y * radians
    sine = np.sin(latitude)
    normal = SEMI_MAJOR_AXIS / np.sqrt(1 - ECCENTRICITY_SQUARED * sine**2)
    from_axis = normal * np.cos(latitude)
    height = normal * (1 - ECCENTRICITY_SQUARED) * sine
    return np.array([from_axis * np.cos(longitude), from_axis * np.sin(longitude), height])


def to_wgs84_geocentric(points: Points) -> np.ndarray:
    """Geocentric metres on WGS 84. National datums differ by up to 500 m."""
    return to_geocentric(points if points.crs.is_engineering else points.to_crs(LONGITUDE_LATITUDE))


class GroundScale(NamedTuple):
    """How short steps in a CRS turn into metres, at each of some points.

    The metres are measured `along` the CRS's x axis and `across` it at a right angle.
    """

    along_per_x: np.ndarray
    along_per_y: np.ndarray
    across_per_y: np.ndarray

    @classmethod
    def from_points(cls, points: Points) -> GroundScale:
        if len(points) > POINT_BATCH_SIZE:
            starts = range(0, len(points), POINT_BATCH_SIZE)
            chunks = map_parallel(
                cls.from_points, (points[start : start + POINT_BATCH_SIZE] for start in starts)
            )
            return cls(*np.hstack(list(chunks)))
        step = 10 / get_metres_per_unit(points.crs)
        # Stepping towards the equator never passes a pole.
        step_y = np.copysign(step, -points.y)
        x = np.concatenate([points.x, points.x + step, points.x])
        y = np.concatenate([points.y, points.y, points.y + step_y])
        projected, past_x, past_y = np.split(to_geocentric(Points(x, y, points.crs)), 3, axis=1)
        per_x, per_y = (past_x - projected) / step, (past_y - projected) / step_y
        along_per_x = np.linalg.norm(per_x, axis=0)
        along_per_y = (per_x * per_y).sum(axis=0) / along_per_x
        return cls(along_per_x, along_per_y, np.sqrt((per_y**2).sum(axis=0) - along_per_y**2))

    def take(self, index: np.ndarray | tuple) -> GroundScale:
        return GroundScale(*(chunk[index] for chunk in self))

    def to_metres(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.along_per_x * x + self.along_per_y * y, self.across_per_y * y

    def from_metres(self, along: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        y = across / self.across_per_y
        return (along - self.along_per_y * y) / self.along_per_x, y

    def pixels_per_metre(self, transform: Affine) -> np.ndarray:
        """With the axes: a raster's columns or rows; metres along or across; points."""
        x, y = self.from_metres(*np.eye(2)[:, :, None])
        inverse = ~transform
        return np.array([inverse.a * x + inverse.b * y, inverse.d * x + inverse.e * y])


def approximate_transform(
    convert: Callable[[Points], np.ndarray], points: Points, tolerance: float
) -> np.ndarray:
    """`convert(points)`, with the shape (axes, points), to within `tolerance`.

    The polynomial is used only if it matches all over the points' extent, and at a sample of the
    points. It does not across 180°, or where a datum shift changes.
    """
    box = Extent.from_points(points)
    if len(points) < 20 * CHECK_POINT_COUNT or not box.area > 0:
        return convert(points)
    low, high = np.array([[box.west], [box.south]]), np.array([[box.east], [box.north]])
    middle, half = (low + high) / 2, (high - low) / 2
    nodes = middle + half * np.reshape(np.meshgrid(NODES, NODES), (2, -1))
    lattice, sample = box.make_lattice(16), points[:: len(points) // CHECK_POINT_COUNT]
    checked = np.hstack([[lattice.x, lattice.y], [sample.x, sample.y]])
    x, y = np.hstack([nodes, checked])
    at_nodes, exact = np.split(convert(Points(x, y, points.crs)), [nodes.shape[1]], axis=1)
    terms = (
        INVERSE_VANDERMONDE @ at_nodes.reshape(-1, DEGREE + 1, DEGREE + 1) @ INVERSE_VANDERMONDE.T
    )

    def evaluate_polynomial(coordinates: np.ndarray) -> np.ndarray:
        unit = (coordinates - middle) / half
        powers = np.ones((DEGREE + 1, *unit.shape))
        for power in range(DEGREE):
            np.multiply(powers[power], unit, out=powers[power + 1])
        return np.einsum("ayp,yp->ap", terms @ powers[:, 0], powers[:, 1])

    # Points that do not move stay exact, or a line along a cell's edge would zigzag across it.
    if (
        np.array_equal(checked, exact)
        or not np.abs(evaluate_polynomial(checked) - exact).max() <= tolerance
    ):
        return convert(points)
    chunks = np.array_split(
        np.array([points.x, points.y]), len(points) // POLYNOMIAL_CHUNK_SIZE + 1, axis=1
    )
    return np.hstack([evaluate_polynomial(chunk) for chunk in chunks])


def compute_cell_areas(grid: Grid, cells: np.ndarray) -> np.ndarray:
    """The ground area of `cells`, in square kilometres."""
    scale = GroundScale.from_points(grid.get_cell_centres(cells))
    return scale.along_per_x * scale.across_per_y * abs(grid.transform.determinant) / 1e6
