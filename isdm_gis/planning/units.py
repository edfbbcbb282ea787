"""Planning units, generated hexagons and protected areas, laid over a grid."""

from dataclasses import dataclass, replace
from typing import Self

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import xarray as xr
from pyproj import CRS
from scipy.sparse import csr_array

from isdm_gis.core.errors import InputError, add_error_context, require_type, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.geodesy import GroundScale, get_metres_per_unit
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Extent
from isdm_gis.geo.vector.source import Features
from isdm_gis.geo.zonal.coverage import Coverage, compute_grid_areas
from isdm_gis.planning.polygons import (
    MAX_UNITS,
    project_to_grid,
    read_polygons,
    repair_in_place,
    to_valid_polygons,
)
from isdm_gis.planning.settings import PlanningSettings

# Counted in half widths and quarter heights, so that neighbours share their corners exactly.
CORNERS = np.array([(1, -1), (1, 1), (0, 2), (-1, 1), (-1, -1), (0, -2)])
MAX_IDENTIFIER = 2**31 - 1  # that Marxan reads


def make_hexagons(stack: xr.Dataset, size: str) -> gpd.GeoDataFrame:
    """Make hexagonal planning units over the cells where `stack` has a value.

    Parameters
    ----------
    stack : xarray.Dataset
        Covariates with dimensions (y, x) and a CRS.
    size : str
        The width between opposite sides, as "5km", or the area, as "25km2" or "100ha".

    Returns
    -------
    geopandas.GeoDataFrame
        A row per hexagon, from north-west to south-east, in a CRS that preserves area.
    """
    width, grid = PlanningSettings.parse({"hexagons": size}).hexagons, Grid.from_dataset(stack)
    assert width
    frame = _make_hexagon_lattice(grid, width)
    fractions = Coverage.from_geometries(
        project_to_grid(frame.geometry.to_numpy(), frame.crs, grid), grid
    ).fractions
    return frame[fractions @ compute_valid_mask(stack).astype(float) > 0].reset_index(drop=True)


def compute_valid_mask(stack: xr.Dataset) -> np.ndarray:
    """The flattened cells where any layer has a value, in any year."""
    layers = (
        layer.notnull().any({*layer.dims} - {"y", "x"}).transpose("y", "x").to_numpy()
        for layer in stack.values()
    )
    return np.any(list(layers), axis=0).ravel()


def _make_hexagon_lattice(grid: Grid, width: float) -> gpd.GeoDataFrame:
    """Over the grid's whole extent, from north-west to south-east."""
    projected_crs = _choose_equal_area_crs(grid)
    box = Extent(*grid.bounds, grid.crs).to_crs(projected_crs)
    step = np.array([1 / 2, 1 / np.sqrt(12)]) * width / get_metres_per_unit(projected_crs)
    if (count := box.area / (6 * step.prod())) > MAX_UNITS:
        raise InputError(
            f"hexagons {width:,.0f} m wide would number {count:,.0f} over the map's extent, and "
            f"the limit is {MAX_UNITS:,}. Choose larger ones."
        )
    rows = np.arange(box.north // (3 * step[1]) + 2, box.south // (3 * step[1]) - 2, -1)
    columns = np.arange(box.west // (2 * step[0]) - 1, box.east // (2 * step[0]) + 2)
    column, row = (axis.ravel() for axis in np.meshgrid(columns, rows))
    centres = np.column_stack([2 * column + row % 2, 3 * row])
    return gpd.GeoDataFrame(
        geometry=shapely.polygons((centres[:, None] + CORNERS) * step), crs=projected_crs
    )


def _choose_equal_area_crs(grid: Grid) -> CRS:
    """The grid's own CRS where it keeps areas to within 1%."""
    lattice = Extent(*grid.bounds, grid.crs).make_lattice(9)
    if not grid.crs.is_geographic:
        scale = GroundScale.from_points(lattice)
        ratio = scale.along_per_x * scale.across_per_y / get_metres_per_unit(grid.crs) ** 2
        if np.nanmax(np.abs(ratio - 1)) < 0.01:
            return grid.crs
    elif np.ptp(lattice.x) > 180:  # no azimuthal projection shows that much
        middle = round(float(lattice.x.mean()))
        return CRS.from_dict({"proj": "cea", "lat_ts": 30, "lon_0": middle, "datum": "WGS84"})
    return lattice.make_equal_area_crs()


@dataclass(frozen=True)
class Units:
    """`weights` is (unit, cell) in square kilometres, and `projected` is in the grid's CRS."""

    frame: gpd.GeoDataFrame
    projected: np.ndarray
    weights: csr_array
    area: np.ndarray

    @classmethod
    def from_frame(cls, frame: gpd.GeoDataFrame, grid: Grid, cell_area: np.ndarray) -> Self:
        if len(frame) > MAX_UNITS:
            raise InputError(f"there are {len(frame):,} units, and the limit is {MAX_UNITS:,}.")
        shapes = to_valid_polygons(frame.geometry, "planning units")
        projected = project_to_grid(shapes, frame.crs, grid)
        coverage = Coverage.from_geometries(projected, grid)
        weights = coverage.fractions
        weights.data *= cell_area[weights.indices]
        area = weights.sum(axis=1)
        partly = (coverage.on_grid < 1 - 1e-6) & ~shapely.is_empty(shapes)
        if partly.any():
            outer = Features(shapes[partly], frame.crs).densify()
            vertices = outer.get_vertices()
            projected_crs = vertices.make_equal_area_crs()
            flat = outer.with_vertices(vertices.to_crs(projected_crs)).geometries
            full_area = (
                shapely.area(flat) * projected_crs.axis_info[0].unit_conversion_factor ** 2 / 1e6
            )
            area[partly] = np.fmax(full_area, area[partly])
        repaired = gpd.GeoSeries(shapes, frame.index, frame.crs, name=frame.geometry.name)
        return cls(frame.set_geometry(repaired), projected, weights, area)

    def take(self, rows: np.ndarray) -> Self:
        frame = self.frame.iloc[rows].reset_index(drop=True)
        return type(self)(frame, self.projected[rows], self.weights[rows], self.area[rows])

    def validate_overlap(self, grid: Grid, mapped: np.ndarray) -> None:
        if not (self.weights @ mapped.astype(float)).any():
            raise _make_off_map_error("planning unit", self.frame.geometry, grid)


@dataclass(frozen=True)
class Protected:
    """`parts` do not overlap, and are in the grid's CRS. `fraction` is of each flattened cell."""

    parts: np.ndarray
    fraction: np.ndarray

    @classmethod
    def from_shapes(cls, shapes: gpd.GeoSeries, grid: Grid, mapped: np.ndarray) -> Self:
        parts, fraction = np.empty(0, object), np.zeros(len(mapped))
        if len(shapes):
            projected = project_to_grid(
                to_valid_polygons(shapes, "protected areas"), shapes.crs, grid
            )
            repair_in_place(projected)
            # Designations overlap, and land under two of them is protected once.
            parts = shapely.get_parts(shapely.disjoint_subset_union_all(projected))
            parts = parts[shapely.area(parts) > 0]
            fraction = Coverage.from_geometries(parts, grid).fractions.sum(axis=0).clip(0, 1)
        if not fraction[mapped].any():
            raise _make_off_map_error("protected area", shapes, grid)
        return cls(parts, fraction)

    def compute_unit_fractions(self, units: Units) -> np.ndarray:
        part, unit = shapely.STRtree(units.projected).query(self.parts, "intersects")
        shapely.prepare(self.parts)
        intersections = units.projected[unit]
        is_crossing = ~shapely.contains_properly(self.parts[part], intersections)
        repair_in_place(intersections)
        intersections[is_crossing] = shapely.intersection(
            self.parts[part[is_crossing]], intersections[is_crossing]
        )
        full_area = shapely.area(units.projected)
        protected_area = np.bincount(unit, shapely.area(intersections), len(full_area))
        return (protected_area / np.where(full_area, full_area, np.nan)).clip(0, 1)


@dataclass(frozen=True)
class PlanningArea:
    """The grid, units and protected areas of a plan. `attributes` has a row per unit."""

    grid: Grid
    cell_area: np.ndarray
    units: Units | None = None
    protected: Protected | None = None
    attributes: pd.DataFrame | None = None

    @classmethod
    def from_stack(
        cls,
        stack: xr.Dataset,
        units: gpd.GeoDataFrame | None = None,
        protected: gpd.GeoDataFrame | None = None,
    ) -> Self:
        for values in (units, protected):
            if values is not None:
                require_type(values, gpd.GeoDataFrame, "Read the file with GeoPandas.")
        grid, mapped = Grid.from_dataset(stack), compute_valid_mask(stack)
        planning_area = cls(grid, compute_grid_areas(grid))
        if units is not None:
            gridded_units = Units.from_frame(units, grid, planning_area.cell_area)
            gridded_units.validate_overlap(grid, mapped)
            planning_area = replace(planning_area, units=gridded_units)
        if protected is not None:
            planning_area = replace(
                planning_area, protected=Protected.from_shapes(protected.geometry, grid, mapped)
            )
        return planning_area

    @classmethod
    def read(cls, stack: xr.Dataset, settings: PlanningSettings) -> Self:
        planning_area, mapped = cls.from_stack(stack), compute_valid_mask(stack)
        grid, protected = planning_area.grid, None
        if settings.protected:
            shapes = read_polygons(settings.protected, settings.protected_layer, grid).geometry
            with add_error_context(settings.protected.name):
                protected = Protected.from_shapes(shapes, grid, mapped)
        if settings.units:
            frame = read_polygons(settings.units, settings.units_layer).reset_index(drop=True)
            with add_error_context(settings.units.name):
                attributes = _read_identifiers(frame, settings.id)
                cost = _read_costs(frame, settings.cost) if settings.cost else None
                units = Units.from_frame(frame, grid, planning_area.cell_area)
                units.validate_overlap(grid, mapped)
            _warn_of_unit_coverage(units, mapped, planning_area.cell_area)
        elif settings.hexagons:
            units = Units.from_frame(
                _make_hexagon_lattice(grid, settings.hexagons), grid, planning_area.cell_area
            )
            on_map = units.weights @ mapped.astype(float)
            units, cost = units.take(np.flatnonzero(on_map)), on_map[on_map > 0]
            attributes = _read_identifiers(units.frame, None)
        else:
            return replace(planning_area, protected=protected)
        attributes["area_km2"] = units.area
        if protected:
            attributes["protected_share"] = protected.compute_unit_fractions(units)
        attributes["cost"] = units.area if cost is None else cost
        return replace(planning_area, units=units, protected=protected, attributes=attributes)


def _make_off_map_error(label: str, shapes: gpd.GeoSeries, grid: Grid) -> InputError:
    west, south, east, north = shapes.total_bounds
    extent = Extent(west, south, east, north, CRS.from_user_input(shapes.crs))
    return InputError(
        f"no {label} lies on the map, which spans {Extent(*grid.bounds, grid.crs)}."
        + (f" They span {extent}." if len(shapes) else "")
        + " Check that this is the right file, and that its CRS is the true one."
    )


def _warn_of_unit_coverage(units: Units, mapped: np.ndarray, cell_area: np.ndarray) -> None:
    covered = units.weights @ mapped.astype(float)
    off, partly = (covered == 0).sum(), ((covered > 0) & (covered < 0.99 * units.area)).sum()
    if off or partly:
        emit_notice(
            f"Of {len(covered):,} planning units, {off:,} are off the map and {partly:,} are "
            "partly off it. Figures are of the part on the map: see covered_share."
        )
    if (units.weights.sum(axis=0) > 1.01 * cell_area).any():
        emit_notice(
            "Some planning units overlap. Each is summarized in full, so Marxan and prioritizr "
            "would count their common land twice."
        )


def _get_field(frame: gpd.GeoDataFrame, name: str) -> pd.Series:
    fields = [str(field) for field in frame.columns if field != frame.geometry.name]
    if name not in fields:
        raise InputError(f"has no field '{name}'. {suggest_names(name, fields)}")
    return frame[name]


def _raise_if_any(values: pd.Series, is_invalid: pd.Series, rule: str) -> None:
    if is_invalid.any():
        row = int(np.argmax(is_invalid))
        text = "blank" if pd.isna(values.iloc[row]) else f"'{values.iloc[row]}'"
        raise InputError(
            f"'{values.name}' is {text} in feature {row + 1} "
            f"({is_invalid.sum():,} such in all). {rule}"
        )


def _read_identifiers(frame: gpd.GeoDataFrame, name: str | None) -> pd.DataFrame:
    """`unit` is the identifier if Marxan can take it, or else a number beside it as `name`."""
    attributes = pd.DataFrame({"unit": np.arange(1, len(frame) + 1)})
    if name is None:
        return attributes
    values = _get_field(frame, name)
    rule = "Each unit needs an identifier of its own: correct it, or choose another field."
    _raise_if_any(values, values.isna() | values.duplicated(), rule)
    if values.dtype.kind in "iuf" and ((values % 1 == 0) & values.between(1, MAX_IDENTIFIER)).all():
        return attributes.assign(unit=values.to_numpy(int))
    return attributes.assign(name=values)


def _read_costs(frame: gpd.GeoDataFrame, name: str) -> np.ndarray:
    values = _get_field(frame, name)
    if values.dtype.kind not in "iuf":
        raise InputError(f"the cost '{name}' is not a field of numbers. Convert it in a GIS.")
    costs = values.astype(float)
    _raise_if_any(
        values, ~np.isfinite(costs) | (costs < 0), "A cost is a number, 0 or more: correct it."
    )
    return costs.to_numpy()
