"""Where the stops of BBS routes are: from a table, along route lines, or stop 1 at the start."""

from pathlib import Path

import numpy as np
import pandas as pd
from pyproj import Geod

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.io.columns import RawTable
from isdm_gis.surveys.io.coordinates import read_points
from isdm_gis.surveys.io.tables import open_layer, open_table
from isdm_gis.surveys.settings import BbsSettings

STOPS = 50
ROUTE_KEY = ["country", "state", "route"]
HEADERS = {
    "country": ("CountryNum", "country"),
    "state": ("StateNum", "state"),
    "route": ("Route", "RouteNum", "route_number"),
    "stop": ("Stop", "StopNum", "StopNumber", "stop_no"),
}
METRES_BETWEEN_STOPS = 804.672  # half a mile
# A line that falls this little short of the last stop was drawn with its bends cut.
MAX_SHORTFALL_FRACTION = 0.1
METRES_FROM_START_TO_LINE = 5000
METRES_FROM_START_TO_STOP = 100_000
WGS84 = Geod(ellps="WGS84")


def locate_stops(settings: BbsSettings, routes: pd.DataFrame) -> np.ndarray:
    """Longitude and latitude with shape (2, routes, stops), NaN where a stop has no known point.

    `routes` has the route's key, and the `longitude` and `latitude` of its start.
    """
    points = np.full((2, len(routes), STOPS), np.nan)
    if settings.route_lines:
        _locate_along_lines(points, settings.route_lines, routes)
    if settings.stops:
        _locate_from_table(points, open_table(settings.stops), routes, settings.stops_crs)
    unlocated = np.isnan(points[0]).all(axis=1)
    points[:, unlocated, 0] = routes[["longitude", "latitude"]].to_numpy().T[:, unlocated]
    value = settings.stops or settings.route_lines
    if value and unlocated.all():
        first = routes.iloc[0]
        raise InputError(
            f"{value.name} places none of the routes that were run, such as route "
            f"{first['route']:.0f} of state {first['state']:.0f}. Its codes must be the BBS's "
            "(Pennsylvania is 72), and a route's line must end near its start."
        )
    if unlocated.any():
        emit_notice(
            f"{unlocated.sum():,} of {len(routes):,} BBS routes have no places for their stops, so "
            "only their stop 1 is used, at the route's start. Give 'stops' or 'route_lines'."
        )
    return points


def _find_route_rows(raw: RawTable, routes: pd.DataFrame) -> np.ndarray:
    """Each row's position in `routes`, or -1."""
    if raw.find("rteno") and not raw.find(*HEADERS["state"]):
        rest, route = np.divmod(raw.read_integers("rteno"), 1000)
        keys = {"state": rest % 100, "route": route}
    else:
        named = [key for key in ROUTE_KEY if key == "route" or raw.find(*HEADERS[key])]
        keys = {key: raw.read_integers(*HEADERS[key]) for key in named}
    valid = pd.MultiIndex.from_frame(routes[list(keys)])
    if not valid.is_unique:
        raise InputError(
            f"{raw.path.name} does not say which state and country each route is in, and route "
            "numbers repeat between them. Add the columns CountryNum and StateNum."
        )
    return valid.get_indexer(pd.MultiIndex.from_arrays(list(keys.values())))


def _locate_from_table(
    points: np.ndarray, raw: RawTable, routes: pd.DataFrame, crs: str | int | None
) -> None:
    route = _find_route_rows(raw, routes)
    raw, route = raw.take(np.flatnonzero(route >= 0)), route[route >= 0]
    name = raw.find(*HEADERS["stop"]) or "Stop"
    stop = raw.read_integers(name)
    raw.raise_for_rows((stop < 1) | (stop > STOPS), name, f"Stops are numbered 1 to {STOPS}.")
    degrees = read_points(raw, crs=crs).to_crs(LONGITUDE_LATITUDE)
    rows = pd.DataFrame({"route": route, "stop": stop, "x": degrees.x, "y": degrees.y})
    valid = rows["x"].notna()
    raw.raise_for_rows(
        valid & rows.where(valid).duplicated(["route", "stop"]) & ~rows.duplicated(),
        name,
        "An earlier row puts that stop of the route elsewhere. Keep one of them.",
    )
    spread = rows[valid].groupby("route").nunique().reindex(route)
    raw.raise_for_rows(
        (spread["stop"] > 2) & (spread["x"] == 1) & (spread["y"] == 1),
        name,
        "All the stops of that route are at one place, and a route is 39 km long. Give each stop "
        "its own place, or leave the route out.",
    )
    start = routes.iloc[route]
    apart = WGS84.inv(start["longitude"], start["latitude"], degrees.x, degrees.y)[2]
    raw.raise_for_rows(
        np.asarray(apart) > METRES_FROM_START_TO_STOP,
        name,
        f"It lies over {METRES_FROM_START_TO_STOP // 1000} km from its route's start. Check the "
        "route's codes, the order of longitude and latitude, and the CRS (the key 'stops_crs').",
    )
    points[:, route[valid], stop[valid] - 1] = degrees.x[valid], degrees.y[valid]


def _locate_along_lines(points: np.ndarray, path: Path, routes: pd.DataFrame) -> None:
    import shapely

    layer = open_layer(path)
    if getattr(layer, "crs", None) is None:
        raise InputError(f"{path.name} must be a layer of lines with a CRS. Set one in a GIS.")
    fields = pd.DataFrame(layer.drop(columns=layer.geometry.name))
    route = _find_route_rows(
        RawTable(fields.set_axis(range(1, len(fields) + 1)), path, "feature"), routes
    )
    parts, owner = shapely.get_parts(np.asarray(layer.geometry.array), return_index=True)
    parts, route = parts[~shapely.is_empty(parts)], route[owner][~shapely.is_empty(parts)]
    if (shapely.get_dimensions(parts) != 1).any():
        raise InputError(f"{path.name} holds other shapes than lines. Give points as 'stops'.")
    for position in np.unique(route[route >= 0]):
        lines = [shapely.get_coordinates(part).T for part in parts[route == position]]
        moved = [Points(x, y, layer.crs).to_crs(LONGITUDE_LATITUDE) for x, y in lines]
        start = routes[["longitude", "latitude"]].to_numpy()[position]
        if (path_taken := _join_segments(moved, start)) is not None:
            points[:, position] = _interpolate_stops(path_taken)


def _join_segments(segments: list[Points], start: np.ndarray) -> np.ndarray | None:
    """The pieces' vertices in driving order, or None if no piece ends near the route's start."""
    waiting = [np.array([segment.x, segment.y]) for segment in segments]
    driven: list[np.ndarray] = []
    while waiting:
        here = driven[-1][:, -1] if driven else start
        ends = np.hstack([segment[:, [0, -1]] for segment in waiting])
        distances = WGS84.inv(*np.broadcast_to(here[:, None], ends.shape), *ends)[2]
        if not distances.min() <= METRES_FROM_START_TO_LINE:
            break
        nearest, backwards = divmod(int(distances.argmin()), 2)
        driven.append(waiting.pop(nearest)[:, :: -1 if backwards else 1])
    return np.hstack(driven) if driven else None


def _interpolate_stops(vertices: np.ndarray) -> np.ndarray:
    heading, _, lengths = WGS84.inv(*vertices[:, :-1], *vertices[:, 1:])
    reached = np.append(0, np.cumsum(lengths))
    along = np.arange(STOPS) * METRES_BETWEEN_STOPS
    if 1 - MAX_SHORTFALL_FRACTION <= reached[-1] / along[-1] < 1:
        along = np.linspace(0, reached[-1], STOPS)
    leg = np.clip(np.searchsorted(reached, along, "right") - 1, 0, len(lengths) - 1)
    x, y, _ = WGS84.fwd(vertices[0, leg], vertices[1, leg], heading[leg], along - reached[leg])
    return np.where(along <= reached[-1] + 1, [x, y], np.nan)
