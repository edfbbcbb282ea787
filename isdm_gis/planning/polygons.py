"""Reading, repairing and reprojecting polygons, and writing them as styled GeoPackages."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import geopandas as gpd
import numpy as np
import pyogrio
import shapely
from pyarrow import parquet
from pyproj import CRS

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Extent, Points, validate_crs, wrap_longitude
from isdm_gis.geo.vector.source import POLYGON, FeatureFile, Features
from isdm_gis.planning.results import CLASS_COLOURS
from isdm_gis.storage.styles import VIRIDIS, StyleRule, write_rule_style
from isdm_gis.storage.tables import GEOPACKAGE_OPTIONS, make_unique_name

MAX_UNITS = 1_000_000
PARQUET = (".parquet", ".geoparquet")
POLYGONAL = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)


def read_polygons(path: Path, layer: str | None, near: Grid | None = None) -> gpd.GeoDataFrame:
    """A file's features. With `near`, only the shapes, and perhaps only those near that grid.

    Without `near` they are planning units, whose count is checked before they are loaded.
    """
    try:
        if path.suffix.lower() in PARQUET:
            if near is None:
                _check_unit_count(path, parquet.ParquetDataset(path).read([]).num_rows)
            frame = gpd.read_parquet(path)
            validate_crs(path, frame.crs, frame.total_bounds)
            return frame
        file = FeatureFile.from_path(path, layer, None)
        if near is None:
            info = pyogrio.read_info(path, layer=file.layer, force_feature_count=True)
            _check_unit_count(path, info["features"])
        box = _compute_buffered_extent(near, file.crs) if near else None
        if box and file.crs.is_geographic and max(box.east, -box.west, file.extent.east) > 181:
            box = None  # the two may count longitude differently
        return gpd.read_file(
            path,
            bbox=box and (box.west, box.south, box.east, box.north),
            layer=file.layer,
            columns=[] if near else None,
            on_invalid="fix",
        )
    except InputError:
        raise
    except (ValueError, OSError, RuntimeError) as error:
        raise InputError(f"{path} cannot be read as polygons: {error}") from None


def _check_unit_count(path: Path, unit_count: int) -> None:
    if unit_count > MAX_UNITS:
        raise InputError(
            f"{path} has {unit_count:,} units, and the limit is {MAX_UNITS:,}. Merge or clip them."
        )


def to_valid_polygons(shapes: gpd.GeoSeries, label: str) -> np.ndarray:
    """One valid shape a row, which is empty where the row has no area."""
    if shapes.crs is None:
        raise InputError(f"the {label} have no CRS. Set one with set_crs.")
    geometries = shapes.to_numpy().copy()
    if is_invalid := repair_in_place(geometries):
        emit_notice(f"{is_invalid:,} of the {label} had invalid outlines, which were repaired.")
    for row in np.flatnonzero(~np.isin(shapely.get_type_id(geometries), POLYGONAL)):
        parts = Features(geometries[[row]], shapes.crs).make_valid().select_dimension(POLYGON)
        geometries[row] = shapely.union_all(parts.geometries) if len(parts) else shapely.Polygon()
    if (empty := shapely.is_empty(geometries)).all():
        raise InputError(f"none of the {label} is a polygon. Buffer points and lines in a GIS.")
    if empty.any():
        emit_notice(
            f"{empty.sum():,} of the {label} have no area: they are points, lines or blank."
        )
    return geometries


def repair_in_place(geometries: np.ndarray) -> int:
    """Make shapes valid in place, keeping all the ground that they enclose, and count them."""
    is_invalid = shapely.is_geometry(geometries) & ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(
        geometries[is_invalid], method="structure", keep_collapsed=False
    )
    return int(is_invalid.sum())


def project_to_grid(geometries: np.ndarray, crs: CRS, grid: Grid) -> np.ndarray:
    """The shapes in the grid's CRS. Those far from it, where a projection can tear, are empty."""
    if crs == grid.crs and not crs.is_geographic:
        return geometries
    near = np.flatnonzero(_is_near_grid(geometries, crs, grid))
    shapes = Features(geometries[near], crs).densify()
    coordinates, polygon_index = shapely.get_coordinates(shapes.geometries, return_index=True)
    vertices = Points(coordinates[:, 0], coordinates[:, 1], crs).to_crs(grid.crs)
    is_unprojectable = np.isnan(vertices.x)
    x, y = np.nan_to_num([vertices.x, vertices.y])
    if grid.crs.is_geographic:
        x = _unwrap_longitudes(
            x, polygon_index, (grid.bounds[0] + grid.bounds[2]) / 2, jumps=not crs.is_geographic
        )
    projected = np.full(len(geometries), shapely.Polygon())
    projected[near] = shapes.with_vertices(Points(x, y, grid.crs)).geometries
    projected[near[polygon_index[is_unprojectable]]] = shapely.Polygon()
    return projected


def _unwrap_longitudes(
    longitude: np.ndarray, polygon_index: np.ndarray, middle: float, jumps: bool
) -> np.ndarray:
    """Each shape in one piece, moved by whole turns to lie nearest to `middle`."""
    if jumps:
        longitude = wrap_longitude(
            longitude, longitude[np.searchsorted(polygon_index, polygon_index)]
        )
    centre = (np.bincount(polygon_index, longitude) / np.bincount(polygon_index).clip(1))[
        polygon_index
    ]
    return longitude - 360 * np.round((centre - middle) / 360)


def _compute_buffered_extent(grid: Grid, crs: CRS) -> Extent | None:
    """The grid's extent in another CRS with room to spare, unless that CRS cannot show it all."""
    lattice = Extent(*grid.bounds, grid.crs).make_lattice(41).to_crs(crs)
    if np.isnan(lattice.x).any():
        return None
    return Extent.from_points(lattice).buffer(0.05 * max(np.ptp(lattice.x), np.ptp(lattice.y)))


def _is_near_grid(geometries: np.ndarray, crs: CRS, grid: Grid) -> np.ndarray:
    if (box := _compute_buffered_extent(grid, crs)) is None:
        return ~shapely.is_empty(geometries)
    west, south, east, north = shapely.bounds(geometries).T
    middle = (west + east) / 2
    shift = wrap_longitude(middle, (box.west + box.east) / 2) - middle if crs.is_geographic else 0
    across = (west + shift <= box.east) & (east + shift >= box.west)
    return across & (south <= box.north) & (north >= box.south)


def write_polygons(frame: gpd.GeoDataFrame, path: Path, rules: Sequence[StyleRule] = ()) -> None:
    """Write straight to `path`. A column whose name is taken, in any letter case, gains a _."""
    taken, names = {"fid", "geom", frame.geometry.name.lower()}, {}
    for column in frame.columns.drop(frame.geometry.name):
        names[column] = make_unique_name(str(column), taken)
    frame.rename(columns=names).to_file(
        path,
        index=False,
        use_arrow=True,
        geometry_type="MultiPolygon" if frame.empty else None,
        dataset_options=GEOPACKAGE_OPTIONS,
    )
    if rules:
        write_rule_style(path, "fill", rules)


def make_class_rules(names: Sequence[str]) -> list[StyleRule]:
    return [StyleRule(name, f"\"class\" = '{name}'", CLASS_COLOURS[name]) for name in names]


def make_graduated_rules(column: str, values: np.ndarray) -> list[StyleRule]:
    """Equal steps from zero to the largest value."""
    edges = np.linspace(0, np.nanmax(values, initial=1e-6), len(VIRIDIS) + 1)
    edges = np.array([float(f"{edge:.2g}") for edge in edges])
    return [
        StyleRule(
            f"{column} {low:g} to {high:g}",
            f'"{column}" >= {low:g}' + f' AND "{column}" < {high:g}' * int(high < edges[-1]),
            colour,
        )
        for (low, high), colour in zip(pairwise(edges), VIRIDIS, strict=True)
    ]
