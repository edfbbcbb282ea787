"""The [grid] section of the project file, and the keys that say how to read a raster."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from isdm_gis.core.settings import METRES_PER_UNIT, InputPath, Settings, as_list

DEGREES_PER_UNIT = {"deg": 1.0, "°": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600}


class Resolution(NamedTuple):
    """The side of a cell, in degrees or else in metres."""

    size: float
    in_degrees: bool

    @classmethod
    def parse(cls, text: str) -> Resolution:
        units = METRES_PER_UNIT | DEGREES_PER_UNIT
        match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(\S+)\s*", text.lower())
        if not match or match[2] not in units or float(match[1]) == 0:
            raise ValueError(
                f'{text!r} is not a cell size. Give it with a unit, as "250m", "1km", "0.5deg", '
                '"2.5arcmin" or "30arcsec".'
            )
        return cls(float(match[1]) * units[match[2]], match[2] in DEGREES_PER_UNIT)


def _validate_resolution(value: object) -> str:
    Resolution.parse(str(value))
    return str(value)


def _validate_crs(value: object) -> str:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        CRS.from_user_input(str(value))
    except CRSError:
        raise ValueError(
            f'{value!r} is not a CRS. Give a code such as "EPSG:5070", a PROJ string or WKT.'
        ) from None
    return str(value)


def _validate_bounds(bounds: tuple[float, ...]) -> tuple[float, ...]:
    if len(bounds) == 4:
        west, south, east, north = bounds
        across_180 = west - east >= 180 and west > 0 > east
        longitudes = min(west, east) >= -180 and max(west, east) <= 360
        if longitudes and -90 <= south < north <= 90 and (0 < east - west <= 360 or across_180):
            return bounds
    raise ValueError(
        f"{list(bounds)} are not bounds. Give west, south, east and north in degrees, as "
        "[-80.6, 39.7, -74.6, 42.3], or [170, -20, -170, -10] across 180°."
    )


def _to_strings(value: object) -> list[str]:
    """TOML reads 1999 as a number and 1999-06-01 as a date."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]


Period = Annotated[tuple[str, ...], Field(min_length=1, max_length=2), BeforeValidator(_to_strings)]
CrsString = Annotated[str, BeforeValidator(_validate_crs)]
# The values that a feature's fields must have, by field.
FieldValues = dict[str, Annotated[tuple[str | int | float, ...], BeforeValidator(as_list)]]


class RasterOptions(Settings):
    """The bands of a raster file to read, and overrides of its metadata."""

    band: int | str | None = None
    variable: str | None = None
    time: Period | None = None
    combine: Literal["mean", "sum", "min", "max"] | None = None
    crs: CrsString | None = None
    nodata: Annotated[tuple[float, ...], BeforeValidator(as_list)] | None = None

    @model_validator(mode="after")
    def _check_bands(self) -> Self:
        if self.band is not None and self.time:
            raise ValueError("band names one band, so it does not go with time.")
        return self


class GridSettings(Settings):
    """Where the grid lies: over a `region`, within `bounds` in degrees, or `like` a raster.

    `layer` and `keep` choose features of the region's file, and `variable` a NetCDF template's.
    """

    region: InputPath | None = None
    layer: str | None = None
    keep: FieldValues | None = None
    bounds: Annotated[tuple[float, ...], AfterValidator(_validate_bounds)] | None = None
    like: InputPath | None = None
    variable: str | None = None
    resolution: Annotated[str, BeforeValidator(_validate_resolution)] | None = None
    crs: CrsString | None = None

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if sum(key is not None for key in (self.region, self.bounds, self.like)) != 1:
            raise ValueError("give exactly one of region, bounds and like.")
        if self.like and (self.resolution or self.crs):
            raise ValueError(
                "like takes the resolution and the crs from its raster; remove those keys, or "
                "give region or bounds."
            )
        if self.variable and not self.like:
            raise ValueError("variable chooses part of the raster in like; give one, or drop it.")
        if not self.region and (self.layer or self.keep):
            raise ValueError("layer and keep choose features of a region; give one, or drop them.")
        return self
