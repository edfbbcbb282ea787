"""Points and extents with their CRS."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from pyproj import CRS, Transformer
from pyproj.exceptions import ProjError

from isdm_gis.core.errors import InputError
from isdm_gis.core.parallel import map_parallel

LONGITUDE_LATITUDE = CRS.from_epsg(4326)
# Each thread first builds its own transformer, which takes as long as moving 100,000 points.
MIN_PARALLEL_POINTS = 600_000


@lru_cache(maxsize=64)
def _get_transformer(source: CRS, target: CRS) -> Transformer:
    return Transformer.from_crs(source, target, always_xy=True)


@dataclass(frozen=True)
class Points:
    """Points as arrays. `x` is always easting or longitude; an unknown point is NaN."""

    x: np.ndarray
    y: np.ndarray
    crs: CRS

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> Points:
        return Points(self.x[rows], self.y[rows], self.crs)

    def to_crs(self, crs: CRS) -> Points:
        if self.crs == crs:
            return self
        try:
            transformer = _get_transformer(self.crs, crs)
        except ProjError:
            raise InputError(
                f"coordinates in '{self.crs.name}' cannot be converted to '{crs.name}'. "
                "A local CRS works only when every layer and source shares it."
            ) from None
        transformed = np.array([self.x, self.y], float, order="C")
        flat = transformed.reshape(2, -1)

        def transform_chunk(chunk: np.ndarray) -> None:
            chunk[:] = transformer.transform(chunk[0], chunk[1])

        if flat.shape[1] == 1:  # pyproj warns of an array of one
            flat[:] = transformer.transform(*flat.tolist())
        elif flat.shape[1] < MIN_PARALLEL_POINTS:
            transform_chunk(flat)
        else:
            list(map_parallel(transform_chunk, np.array_split(flat, 16, axis=1)))
        np.copyto(transformed, np.nan, where=~np.isfinite(transformed).all(axis=0))
        return Points(transformed[0], transformed[1], crs)

    def to_metres(self, projected_crs: CRS) -> np.ndarray:
        """Coordinates in `projected_crs` as metres, with shape (points, 2)."""
        flat = self.to_crs(projected_crs)
        return np.column_stack([flat.x, flat.y]) * projected_crs.axis_info[0].unit_conversion_factor

    def make_equal_area_crs(self) -> CRS:
        """An equal-area CRS centred on the whole degree nearest these points' middle.

        Rounding keeps the CRS from disclosing a location. A local CRS is returned unchanged.
        """
        if self.crs.is_engineering:
            return self.crs
        degrees = self.to_crs(LONGITUDE_LATITUDE)
        # A circular mean, so that points on both sides of 180° centre there.
        longitude = np.angle(np.nanmean(np.exp(1j * np.radians(degrees.x))), deg=True)
        latitude = np.nanmean(degrees.y)
        return CRS.from_dict(
            {"proj": "laea", "lon_0": round(longitude), "lat_0": round(latitude), "datum": "WGS84"}
        )


class GeoreferencingError(InputError):
    """A layer cannot be georeferenced to the grid. The caller appends the grid's extent."""


@dataclass(frozen=True)
class Extent:
    """A rectangle in a CRS, or in unknown coordinates where `crs` is None."""

    west: float
    south: float
    east: float
    north: float
    crs: CRS | None

    @classmethod
    def from_points(cls, points: Points) -> Extent:
        """The smallest extent that holds the known points; all NaN when there are none."""
        west, south = (np.fmin.reduce(axis, initial=np.nan) for axis in (points.x, points.y))
        east, north = (np.fmax.reduce(axis, initial=np.nan) for axis in (points.x, points.y))
        return cls(west, south, east, north, points.crs)

    @classmethod
    def from_transform(cls, transform: Affine, shape: tuple[int, int], crs: CRS) -> Extent:
        columns, rows = np.array([0, 1, 1, 0]) * shape[1], np.array([0, 0, 1, 1]) * shape[0]
        return cls.from_points(Points(*apply_affine(transform, columns, rows), crs))

    def buffer(self, margin: float) -> Extent:
        west, south = self.west - margin, self.south - margin
        return Extent(west, south, self.east + margin, self.north + margin, self.crs)

    @property
    def area(self) -> float:
        return (self.east - self.west) * (self.north - self.south)

    def make_lattice(self, side: int) -> Points:
        """`side` × `side` points that fill it evenly, out to its edges."""
        assert self.crs
        x, y = np.meshgrid(
            np.linspace(self.west, self.east, side), np.linspace(self.south, self.north, side)
        )
        return Points(x.ravel(), y.ravel(), self.crs)

    def to_crs(self, crs: CRS) -> Extent:
        return Extent.from_points(self.make_lattice(41).to_crs(crs))

    def contains(self, points: Points) -> np.ndarray:
        assert self.crs
        projected = points.to_crs(self.crs)
        middle = (self.west + self.east) / 2
        x = wrap_longitude(projected.x, middle) if self.crs.is_geographic else projected.x
        return (
            (self.west <= x)
            & (x <= self.east)
            & (self.south <= projected.y)
            & (projected.y <= self.north)
        )

    def __str__(self) -> str:
        formatted = self.to_crs(LONGITUDE_LATITUDE) if self.crs and self.crs.is_projected else self
        x, y = (
            ("longitude", "latitude")
            if formatted.crs and formatted.crs.is_geographic
            else ("x", "y")
        )
        west, south, east, north = (
            f"{edge:.2f}".rstrip("0").rstrip(".")
            for edge in (formatted.west, formatted.south, formatted.east, formatted.north)
        )
        return f"{x} {west} to {east}, {y} {south} to {north}"


def validate_crs(path: Path, declared: object, bounds: Sequence[float]) -> CRS:
    """The CRS stated for a file, which is rejected if it is missing or cannot hold the bounds."""
    (west, east), (south, north) = sorted(bounds[::2]), sorted(bounds[1::2])
    extent = Extent(west, south, east, north, None)
    if not declared:
        raise GeoreferencingError(
            f"{path} has no CRS. Keep its .prj file beside it, or assign its true CRS, in a GIS or "
            f'in a recipe as crs = "EPSG:4326". It spans {extent}.'
        )
    crs = CRS.from_user_input(declared).to_2d()
    if crs.is_geographic and (max(-west, east) > 540 or max(-south, north) > 95):
        raise GeoreferencingError(
            f"{path} has a CRS in degrees, but its coordinates are metres, or longitude and "
            f"latitude are swapped. Correct it in a GIS, or with crs. It spans {extent}."
        )
    return crs


def apply_affine(
    transform: Affine, x: np.ndarray | float, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    a, b, c, d, e, f = transform[:6]
    return a * x + b * y + c, d * x + e * y + f


def wrap_longitude(longitude: np.ndarray, middle: np.ndarray | float) -> np.ndarray:
    """`longitude` shifted by multiples of 360° to lie within 180° of `middle`."""
    return longitude - 360 * np.round((longitude - middle) / 360)
