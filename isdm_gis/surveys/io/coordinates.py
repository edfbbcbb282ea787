"""Finding a table's coordinates, and telling when they are not what they claim to be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pyproj import CRS
from pyproj.exceptions import CRSError

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.columns import RawTable
from isdm_gis.surveys.io.tables import wrap_frame

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid

X_NAMES = ("longitude", "lon", "long", "lng", "decimalLongitude", "lon_dd", "long_dd")
Y_NAMES = ("latitude", "lat", "decimalLatitude", "lat_dd")
PROJECTED_X_NAMES = ("x", "easting", "coordx", "xcoord", "point_x", "utm_x", "utm_e")
PROJECTED_Y_NAMES = ("y", "northing", "coordy", "ycoord", "point_y", "utm_y", "utm_n")
SWAP_HINT = "Exchange the two columns' names, or name them with the keys x and y."
# Sources whose middles are this many degrees apart are not of one study area.
MIN_SEPARATION_DEGREES = 20


def find_points(
    table: pd.DataFrame,
    x: str | None = None,
    y: str | None = None,
    crs: CRS | str | int | None = None,
) -> Points:
    """The points of a layer's points, or of a table's coordinates under their usual names.

    They are longitude and latitude unless `crs` or the layer says otherwise. Blanks are NaN.
    """
    return read_points(wrap_frame(table), x, y, crs)


def read_points(
    raw: RawTable, x: str | None = None, y: str | None = None, crs: CRS | str | int | None = None
) -> Points:
    """The points of a table's rows. A table with no coordinates is refused."""
    stated = _parse_crs(crs)
    if raw.geometry is not None and not (x or y):
        subset = raw.geometry.crs
        if subset and stated and not subset.equals(stated, ignore_axis_order=True):
            raise InputError(
                f"{raw.path.name} is in '{subset.name}', but crs says '{stated.name}'. "
                "Remove the key, or correct the layer's CRS."
            )
        points = Points(raw.geometry.x, raw.geometry.y, subset or stated or LONGITUDE_LATITUDE)
    else:
        x, y = find_coordinate_columns(raw, x, y, stated)
        in_degrees = replace(raw, is_below_thousand=not stated or stated.is_geographic)
        east, north = in_degrees.numbers(x), in_degrees.numbers(y)
        if (blank := np.isnan(east) | np.isnan(north)).any():
            east, north = np.where(blank, np.nan, [east, north])
        points = Points(east, north, stated or LONGITUDE_LATITUDE)
    if points.crs.is_geographic:
        _check_degrees(points, raw)
    return points


def find_coordinate_columns(
    raw: RawTable, x: str | None = None, y: str | None = None, crs: CRS | None = None
) -> tuple[str, str]:
    """The names of the columns of coordinates. A table may have both degrees and metres."""
    default = [(X_NAMES, Y_NAMES), (PROJECTED_X_NAMES, PROJECTED_Y_NAMES)]
    for x_names, y_names in reversed(default) if crs and not crs.is_geographic else default:
        east, north = x or raw.find(*x_names), y or raw.find(*y_names)
        if east and north:
            return east, north
    raise InputError(
        f"{raw.path.name} has no columns called longitude and latitude, or x and y. Name its "
        "coordinates with the keys x and y. Its columns are "
        f"{format_names(raw.data.columns, 30)}."
    )


def _parse_crs(crs: CRS | str | int | None) -> CRS | None:
    try:
        return None if crs is None else CRS.from_user_input(crs)
    except CRSError:
        raise InputError(f'crs = "{crs}" is not a known CRS. Give one as "EPSG:26919".') from None


def _check_degrees(points: Points, raw: RawTable) -> None:
    invalid = (points.y < -90) | (points.y > 90) | (points.x < -180) | (points.x > 360)
    if not invalid.any():
        return
    first = np.argmax(invalid)
    if invalid.sum() < np.isfinite(points.x).sum() / 10:
        hint = "Correct it, or leave it blank."
    elif np.nanmax(np.abs(points.x)) <= 90 and np.nanmax(np.abs(points.y)) <= 360:
        hint = f"Longitude and latitude look swapped. {SWAP_HINT}"
    else:
        hint = 'They look like metres taken for degrees. Give their CRS, as crs = "EPSG:26919".'
    raise InputError(
        f"{raw.locate(first)}: longitude {points.x[first]:.10g} and latitude "
        f"{points.y[first]:.10g} are out of range for degrees. {hint}"
    )


def explain_outside_region(points: Points, grid: Grid) -> str:
    """The likely reason why no point lies in the grid's region."""
    if (grid.find_cells(Points(points.y, points.x, points.crs)) >= 0).any():
        return f"Longitude and latitude (x and y) look swapped. {SWAP_HINT}"
    if points.crs.is_geographic:
        if (grid.find_cells(Points(-points.x, points.y, points.crs)) >= 0).any():
            return "The longitudes seem to have lost their sign: west of Greenwich is negative."
    elif np.nanmax(np.abs([points.x, points.y])) <= 360:
        return f"They look like degrees, but are read in '{points.crs.name}'. Correct the crs."
    middle = grid.get_cell_centres(np.array([grid.mask.size // 2])).to_crs(points.crs)
    return (
        f"In '{points.crs.name}' they lie near ({np.nanmedian(points.x):.0f}, "
        f"{np.nanmedian(points.y):.0f}) and the region near ({middle.x[0]:.0f}, "
        f"{middle.y[0]:.0f}). Check the region, and the source's crs."
    )


def validate_axis_order(sources: Mapping[str, Points]) -> None:
    """Refuse a source that is far from another, and lies on it when its axes are exchanged."""
    middles = {
        name: np.array([np.nanmedian(points.x), np.nanmedian(points.y)])
        for name, points in sources.items()
        if points.crs.is_geographic and np.isfinite(points.x).any()
    }
    for name, middle in reversed(middles.items()):
        for other, there in middles.items():
            apart, swapped = np.hypot(*(middle - there)), np.hypot(*(middle[::-1] - there))
            if apart > MIN_SEPARATION_DEGREES and swapped < apart / 10:
                raise InputError(
                    f"the sources '{name}' and '{other}' are far apart, and lie together when "
                    f"longitude and latitude are swapped in one. '{name}' is near longitude "
                    f"{middle[0]:.0f}, latitude {middle[1]:.0f}. In the wrong one: {SWAP_HINT}"
                )
