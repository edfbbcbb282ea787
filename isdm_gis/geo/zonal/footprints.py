"""Footprints: the boxes and discs over which a covariate is aggregated."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from isdm_gis.geo.geodesy import GroundScale, get_metres_per_unit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Points
from isdm_gis.geo.raster.mosaic import RasterSource
from isdm_gis.geo.zonal.tiles import to_pixels

# An edge this long deviates about half a metre from straight in another projection.
MAX_EDGE_METRES = 5000
MAX_EDGES_PER_SIDE = 32
# A polygon with a circle's area and this many sides stays within 0.4% of its radius.
DISC_SIDES = 32


class PixelPolygons(NamedTuple):
    """Polygons in a raster's columns and rows. `x` and `y` have the shape (vertices, polygons)."""

    x: np.ndarray
    y: np.ndarray
    signed_area: np.ndarray


@dataclass(frozen=True)
class Boxes:
    """Rectangles along the axes of their centres' CRS, each sized in its units."""

    centres: Points
    width: np.ndarray
    height: np.ndarray

    @classmethod
    def from_cell_size(cls, grid: Grid, centres: Points) -> Boxes:
        """Boxes with the size and the bearing of the grid's cells."""
        sides = abs(grid.transform.a), abs(grid.transform.e)
        return cls(centres.to_crs(grid.crs), *(np.broadcast_to(s, len(centres)) for s in sides))

    @classmethod
    def from_side_length(cls, centres: Points, metres: float) -> Boxes:
        """Boxes that are `metres` wide and high on the ground."""
        scale = GroundScale.from_points(centres)
        return cls(centres, metres / scale.along_per_x, metres / scale.across_per_y)

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, rows: Any) -> Boxes:
        return Boxes(self.centres[rows], self.width[rows], self.height[rows])

    @property
    def radius(self) -> float:
        """Half the longest side of any box, in nominal metres."""
        longest = max(np.fmax.reduce(side, initial=0) for side in (self.width, self.height))
        return float(longest) * get_metres_per_unit(self.centres.crs) / 2

    def to_pixel_polygons(self, source: RasterSource) -> PixelPolygons:
        edges = min(math.ceil(2 * self.radius / MAX_EDGE_METRES), MAX_EDGES_PER_SIDE)
        is_same_crs = source.crs == self.centres.crs
        side = np.linspace(-0.5, 0.5, 1 if is_same_crs else max(edges, 1), endpoint=False)
        half = np.full_like(side, 0.5)
        x = self.centres.x + np.outer(np.r_[side, half, -side, -half], self.width)
        y = self.centres.y + np.outer(np.r_[-half, side, half, -side], self.height)
        x, y = to_pixels(source, Points(x, y, self.centres.crs))
        y_differences = np.roll(y, -1, axis=0) - np.roll(y, 1, axis=0)
        return PixelPolygons(x, y, np.einsum("vp,vp->p", x - x[0], y_differences) / 2)


@dataclass(frozen=True)
class Discs:
    """Circles on the ground, with a radius in metres."""

    centres: Points
    radius: float

    def __len__(self) -> int:
        return len(self.centres)

    def __getitem__(self, rows: Any) -> Discs:
        return replace(self, centres=self.centres[rows])

    def to_pixel_polygons(self, source: RasterSource) -> PixelPolygons:
        angle_step = 2 * np.pi / DISC_SIDES
        angles = np.arange(DISC_SIDES) * angle_step
        radius = self.radius * np.sqrt(angle_step / np.sin(angle_step))
        circle = np.c_[radius * np.cos(angles), radius * np.sin(angles), np.ones(DISC_SIDES)]
        centres = self.centres.to_crs(source.crs)
        columns, rows = GroundScale.from_points(centres).pixels_per_metre(source.transform)
        x, y = (
            np.einsum("vk,kp->vp", circle, np.vstack([per_metre, middle]))
            for per_metre, middle in zip((columns, rows), to_pixels(source, centres), strict=True)
        )
        return PixelPolygons(
            x, y, np.pi * self.radius**2 * (columns[0] * rows[1] - columns[1] * rows[0])
        )


Footprints = Boxes | Discs
