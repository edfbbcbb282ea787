"""The immutable grid that every raster operation takes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from affine import Affine
from pyproj import CRS

from isdm_gis.core.errors import InputError
from isdm_gis.geo.points import Points

if TYPE_CHECKING:
    import xarray as xr

OUTSIDE = -1
DIMENSIONS = ("year", "y", "x")
MAX_CELLS = 25_000_000


@dataclass(frozen=True, eq=False)
class Grid:
    """An immutable grid of unrotated cells. A cell's index is its position in the flattened mask.

    Attributes
    ----------
    crs : pyproj.CRS
        The coordinate reference system.
    transform : affine.Affine
        From (column, row) to (x, y), in the units of `crs`.
    mask : numpy.ndarray
        Boolean, with shape (rows, columns). True inside the region.
    """

    crs: CRS
    transform: Affine
    mask: np.ndarray

    def __post_init__(self) -> None:
        self.mask.flags.writeable = False

    def __str__(self) -> str:
        axis, projection = self.crs.axis_info[0], self.crs.coordinate_operation
        name = (
            projection.method_name if projection and self.crs.name == "unknown" else self.crs.name
        )
        return (
            f"{self.shape[1]:,} × {self.shape[0]:,} cells of {abs(self.transform.a):g} "
            f"{axis.unit_name} in {name}, {self.mask.sum():,} of them in the region"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.mask.shape[0], self.mask.shape[1]

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north, in the grid's CRS."""
        xs = self.transform.c, self.transform.c + self.transform.a * self.shape[1]
        ys = self.transform.f, self.transform.f + self.transform.e * self.shape[0]
        return min(xs), min(ys), max(xs), max(ys)

    def find_cells(self, points: Points) -> np.ndarray:
        """The index of the cell under each point, or OUTSIDE where the region has none."""
        projected = points.to_crs(self.crs)
        west = self.bounds[0]
        x = (projected.x - west) % 360 + west if self.crs.is_geographic else projected.x
        column = np.floor((x - self.transform.c) / self.transform.a)
        row = np.floor((projected.y - self.transform.f) / self.transform.e)
        is_inside = (row >= 0) & (row < self.shape[0]) & (column >= 0) & (column < self.shape[1])
        cells = np.where(is_inside, row * self.shape[1] + column, 0).astype(np.int64)
        return np.where(is_inside & self.mask.ravel()[cells], cells, OUTSIDE)

    def get_cell_centres(self, cells: np.ndarray) -> Points:
        row, column = np.divmod(cells, self.shape[1])
        return Points(self._x(column), self._y(row), self.crs)

    def to_dataset(self, layers: Mapping[str, np.ndarray]) -> xr.Dataset:
        """(y, x) or (year, y, x) arrays as a Dataset that carries the CRS and the transform."""
        import rioxarray  # noqa: F401  (registers .rio; slow to import, and fits need no grid)
        import xarray as xr

        coords = {"y": self._y(np.arange(self.shape[0])), "x": self._x(np.arange(self.shape[1]))}
        variables = {name: (DIMENSIONS[-data.ndim :], data) for name, data in layers.items()}
        dataset = xr.Dataset(variables, coords)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lost in conversion to CF")  # the WKT keeps it
            return dataset.rio.write_crs(self.crs).rio.write_transform(self.transform)

    @classmethod
    def from_dataset(cls, stack: xr.Dataset) -> Grid:
        """The grid under a (y, x) Dataset or a crop of one, with no cell masked."""
        import rioxarray  # noqa: F401

        if not {"x", "y"} <= set(stack.dims) or stack.rio.crs is None:
            raise InputError(
                "a stack needs the dimensions y and x, and a CRS: set one with rio.write_crs."
            )
        for axis in ("x", "y"):
            check_even_spacing(axis, stack[axis].to_numpy())
        mask = np.ones((stack.sizes["y"], stack.sizes["x"]), bool)
        # The stored transform is exact, but it is stale once the stack has been cropped.
        stored, implied = stack.rio.transform(), stack.rio.transform(recalc=True)
        is_current = stored.almost_equals(implied, precision=1e-9 * abs(implied.a))
        return cls(CRS.from_user_input(stack.rio.crs), stored if is_current else implied, mask)

    def _x(self, column: np.ndarray) -> np.ndarray:
        return self.transform.c + self.transform.a * (column + 0.5)

    def _y(self, row: np.ndarray) -> np.ndarray:
        return self.transform.f + self.transform.e * (row + 0.5)


def check_even_spacing(name: str, centres: np.ndarray) -> None:
    """Reject coordinates that deviate from equal steps by more than Gaussian latitudes do."""
    steps = np.linspace(centres[0], centres[-1], len(centres), dtype=float)
    if len(centres) > 2 and np.abs(centres - steps).max() > 0.1 * abs(steps[1] - steps[0]):
        raise InputError(
            f"the coordinate '{name}' does not run in equal steps. Sort it, or interpolate onto a "
            "regular grid."
        )


def check_grid_size(shape: tuple[int, int], hint: str) -> None:
    """Reject a grid of over MAX_CELLS cells."""
    cells = shape[0] * shape[1]
    if cells > MAX_CELLS:
        raise InputError(
            f"the grid would have {shape[1]:,} × {shape[0]:,} = {cells:,} cells and need "
            f"{cells * 4 / 1e9:,.1f} GB a layer. The limit is {MAX_CELLS:,} cells. {hint}"
        )
