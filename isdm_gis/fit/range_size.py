"""The area and the centre of a species' range, and how they change, draw by draw."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from isdm_gis.geo.geodesy import compute_cell_areas
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE

KM_PER_DEGREE = 111.2


@dataclass(frozen=True)
class RangeSize:
    """One value a draw. The centre is a mean by occupied area: degrees, or km in a local CRS."""

    area: np.ndarray
    east: np.ndarray
    north: np.ndarray
    in_degrees: bool

    @classmethod
    def from_tiles(cls, tiles: Iterable[tuple[np.ndarray, np.ndarray]], grid: Grid) -> Self:
        """From cell numbers with their draws of ψ as (cell, draw)."""
        in_degrees, sums = not grid.crs.is_engineering, np.zeros((3, 1))

        def coordinates(cells: np.ndarray) -> np.ndarray:
            if not in_degrees:
                return grid.get_cell_centres(cells).to_metres(grid.crs).T / 1000
            degrees = grid.get_cell_centres(cells).to_crs(LONGITUDE_LATITUDE)
            return np.array([degrees.x, degrees.y])

        rows, columns = grid.shape
        middle = coordinates(np.array([rows // 2 * columns + columns // 2]))
        for cells, draws in tiles:
            east, north = coordinates(cells) - middle
            east = (east + 180) % 360 - 180 if in_degrees else east
            weights = compute_cell_areas(grid, cells) * np.array([np.ones(len(cells)), east, north])
            sums = sums + weights.astype(np.float32) @ draws
        east, north = sums[1:] / sums[0] + middle
        return cls(sums[0], east, north, in_degrees)

    def quantities(self) -> dict[str, np.ndarray]:
        east, north = ("longitude", "latitude") if self.in_degrees else ("x_km", "y_km")
        return {"area_km2": self.area, f"centre_{east}": self.east, f"centre_{north}": self.north}

    def change_from(self, before: RangeSize) -> dict[str, np.ndarray]:
        east, north = self.east - before.east, self.north - before.north
        if self.in_degrees:
            narrowing = np.cos(np.radians(self.north + before.north) / 2)
            east, north = KM_PER_DEGREE * narrowing * east, KM_PER_DEGREE * north
        return {
            "area_change_km2": self.area - before.area,
            "area_change_percent": 100 * (self.area / before.area - 1),
            "shift_north_km": north,
            "shift_east_km": east,
            "shift_km": np.hypot(east, north),
        }
