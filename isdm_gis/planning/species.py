"""One species' ranges, totals and unit summaries, from one pass over the draws of its map."""

from collections.abc import Sequence
from dataclasses import dataclass

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import xarray as xr
from rasterio.features import shapes

from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.covariates.years import select_year
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.stacks import select_layers
from isdm_gis.fit.summaries import SUFFIXES
from isdm_gis.geo.grid import Grid
from isdm_gis.planning.population import summarize_population, warn_of_missing_population
from isdm_gis.planning.reliability import MapUncertainty, mask_cells
from isdm_gis.planning.results import CHANGE_CLASSES, RANGE_CLASSES
from isdm_gis.planning.settings import PlanningSettings
from isdm_gis.planning.totals import DrawAccumulator, SurveyPriority
from isdm_gis.planning.trends import summarize_unit_trends
from isdm_gis.planning.units import PlanningArea


@dataclass(frozen=True)
class SpeciesPlan:
    """`totals` are over the whole map. `units` has a row a planning unit, if any were given.

    `cell_amounts` and `unit_amounts` are what the exports hold: extrapolated cells count at their
    lower bound, and a relative species' amounts are shares of its total.
    """

    threshold: float
    totals: dict[str, float]
    maps: xr.Dataset
    range: gpd.GeoDataFrame
    range_change: gpd.GeoDataFrame | None
    units: pd.DataFrame | None
    cell_amounts: np.ndarray
    unit_amounts: np.ndarray | None


def summarize_units(
    fit: Fit, units: gpd.GeoDataFrame, stack: xr.Dataset | None = None
) -> gpd.GeoDataFrame:
    """Summarize a fit's map by planning unit, over the part of each unit that is on the map.

    Parameters
    ----------
    fit : Fit
        A converged fit.
    units : geopandas.GeoDataFrame
        Polygons in any CRS.
    stack : xarray.Dataset, optional
        Covariates with dimensions (y, x). By default those of the fit's run.

    Returns
    -------
    geopandas.GeoDataFrame
        `units` with `area_km2`, `covered_share`, `extrapolated_share`, and `occupancy` and
        `occupied_km2` with `_sd`, `_lower` and `_upper` (95%). A relative species has
        `occupied_share`, of its total on the map, instead of `occupied_km2`. A fit with
        years adds `trend`, the change in occupancy from the first to the last, with `_sd`,
        `_lower` and `_upper`, and `decline_probability`. An abundance model adds `abundance` per
        site, `population_share` and, with `site_area` and absolute abundance, `population`.
    """
    fit.require_convergence()
    stack = fit.covariates(stack)
    _warn_of_limitations(fit, stack)
    planning_area = PlanningArea.from_stack(stack, units)
    assert planning_area.units
    accumulator = DrawAccumulator(planning_area, _compute_extrapolation_mask(fit, stack))
    accumulator.run(fit, [stack])
    trends = summarize_unit_trends(fit, stack, planning_area.units)
    population = summarize_population(fit, [stack], planning_area, accumulator.extrapolated)[1]
    table = accumulator.make_unit_table(planning_area.units).assign(**trends, **population)
    table = table.set_axis(units.index)
    return units.assign(area_km2=planning_area.units.area, **table)


def plan_species(
    fit: Fit,
    stack: xr.Dataset | None = None,
    *,
    baseline: xr.Dataset | None = None,
    units: gpd.GeoDataFrame | None = None,
    protected: gpd.GeoDataFrame | None = None,
    threshold: float | None = None,
    survey_detection: float = 1.0,
) -> SpeciesPlan:
    """Compute one species' range, totals and unit summaries in memory.

    Parameters
    ----------
    fit : Fit
        A converged fit.
    stack : xarray.Dataset, optional
        Covariates with dimensions (y, x). By default those of the fit's run.
    baseline : xarray.Dataset, optional
        Covariates on the same grid, from which gain and loss are computed.
    units, protected : geopandas.GeoDataFrame, optional
        Planning units and protected areas, as polygons in any CRS.
    threshold : float, optional
        The occupancy above which a cell is in the range. By default, that at which the range (of
        `baseline`, if given) is as large as the expected occupied area.
    survey_detection : float
        The probability that a new survey detects the species at an occupied site.

    Returns
    -------
    SpeciesPlan
        Areas are in km², and `maps` has dimensions (y, x).
    """
    settings = PlanningSettings.parse(
        {"threshold": threshold, "survey_detection": survey_detection}
    )
    fit.require_convergence()
    stack = fit.covariates(stack)
    _warn_of_limitations(fit, stack)
    planning_area = PlanningArea.from_stack(stack, units, protected)
    if baseline is not None and threshold is None:
        before = fit.predict(baseline)["occupancy"].to_numpy().ravel()
        threshold = compute_equal_area_threshold(before, planning_area.cell_area)
    return compute_species_plan(
        planning_area, fit, stack, baseline, threshold, settings.survey_detection
    )


def compute_species_plan(
    planning_area: PlanningArea,
    fit: Fit,
    stack: xr.Dataset,
    baseline: xr.Dataset | None,
    threshold: float | None,
    survey_detection: float,
    amount: str = "mean",
) -> SpeciesPlan:
    with suppress_notices():
        maps = fit.predict(stack, baseline=baseline)
    flat = {name: layer.to_numpy().ravel() for name, layer in maps.items()}
    threshold = threshold or compute_equal_area_threshold(
        flat["occupancy"], planning_area.cell_area
    )
    accumulator, stacks = (
        DrawAccumulator(planning_area, flat["mess"] < 0, threshold),
        [fit.covariates(stack)],
    )
    if baseline is None:
        variance = flat["occupancy_sd"].astype(float) ** 2 * planning_area.cell_area
        accumulator.priority = SurveyPriority.from_fit(fit, stacks[0], variance, survey_detection)
    else:
        both = ~np.isnan(flat["change"])
        stacks = [mask_cells(date, both) for date in (stacks[0], fit.covariates(baseline))]
    if amount == "lower":
        accumulator.lower_bound = flat["occupancy_lower"]
    accumulator.run(fit, stacks)

    def make_polygons(codes: np.ndarray, names: Sequence[str]) -> gpd.GeoDataFrame:
        if not accumulator.is_relative:
            return make_class_polygons(codes, names, planning_area.grid, planning_area.cell_area)
        occupied = np.nan_to_num(flat["occupancy"]) * planning_area.cell_area
        polygons = make_class_polygons(codes, names, planning_area.grid, occupied / occupied.sum())
        return polygons.rename(columns={"area_km2": "occupied_share"})

    layers, change = accumulator.layers, None
    if baseline is not None:
        probabilities = np.array(
            [layers.pop("absent"), *(layers[name] for name in CHANGE_CLASSES[1:])]
        )
        codes = np.nan_to_num(probabilities).argmax(axis=0)
        layers["range_change"] = np.where(accumulator.mapped, codes, np.nan).astype(np.float32)
        change = make_polygons(codes, CHANGE_CLASSES[1:])
    codes = compute_range_codes(layers["exceedance"])
    if baseline is None and codes.max() < 2:
        emit_notice(
            f"{fit.species}: no cell is likely to have occupancy over {threshold:g}, so its range "
            f"is empty. The map reaches {np.nanmax(flat['occupancy']):.2g}; lower the threshold."
        )
    added = {
        name: (("y", "x"), cells.reshape(planning_area.grid.shape))
        for name, cells in layers.items()
    }
    totals, population = summarize_population(fit, stacks, planning_area, accumulator.extrapolated)
    unit_table = None
    if units := planning_area.units:
        trends = summarize_unit_trends(fit, stacks[0], units) if baseline is None else {}
        unit_table = accumulator.make_unit_table(units).assign(**trends, **population)
        unit_table = unit_table.set_axis(units.frame.index)
    return SpeciesPlan(
        threshold,
        accumulator.compute_totals() | totals,
        maps.assign(added).assign_attrs(threshold=f"{threshold:g}"),
        make_polygons(codes, list(RANGE_CLASSES)),
        change,
        unit_table,
        *_compute_amounts(accumulator, flat["occupancy"], flat["occupancy_lower"]),
    )


def _compute_amounts(
    accumulator: DrawAccumulator, mean: np.ndarray, lower: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the exported amounts by cell, as a raster, and by planning unit."""
    planning_area = accumulator.planning_area
    at_lower_bound = accumulator.extrapolated | (accumulator.lower_bound is not None)
    occupancy = np.where(at_lower_bound, lower, mean)
    total = np.nansum(occupancy * planning_area.cell_area) if accumulator.is_relative else 1.0
    by_cell = occupancy * planning_area.cell_area / total if accumulator.is_relative else occupancy
    by_unit = None
    if "export" in accumulator.by_unit:
        # Quantiles are not additive, so the substitution could otherwise raise a lower bound.
        names = "export", "share" if accumulator.is_relative else "occupancy"
        by_unit = np.minimum(
            *(accumulator.by_unit[n].statistics[SUFFIXES.index("_lower")] for n in names)
        )
    elif planning_area.units:
        by_unit = planning_area.units.weights @ np.where(accumulator.mapped, occupancy, 0) / total
        by_unit[planning_area.units.weights @ accumulator.mapped.astype(float) == 0] = np.nan
    return by_cell.astype(np.float32).reshape(planning_area.grid.shape), by_unit


def _warn_of_limitations(fit: Fit, stack: xr.Dataset) -> None:
    fit.warn_if_relative()
    warn_of_missing_population(fit)
    if reason := MapUncertainty.from_fit(fit, stack).explain_prior_dominance():
        emit_notice(f"{fit.species}: Do not rely on this map. The prior dominates it: {reason}.")


def _compute_extrapolation_mask(fit: Fit, stack: xr.Dataset) -> np.ndarray:
    metadata = fit.metadata
    surveyed = {n: q for n, q in metadata.surveyed.quantiles.items() if n in metadata.layer_names}
    layers = select_layers(surveyed, select_year(stack, metadata.map_year), metadata)
    outside = np.zeros((stack.sizes["y"], stack.sizes["x"]), bool)
    for name, quantiles in surveyed.items():
        values = layers[name].to_numpy()
        outside |= (values < quantiles[0]) | (values > quantiles[-1])
    return outside.ravel()


def compute_equal_area_threshold(occupancy: np.ndarray, area: np.ndarray) -> float:
    """The occupancy above which the map is as large as the expected occupied area, to 2 digits."""
    valid = np.flatnonzero(~np.isnan(occupancy))
    descending = valid[np.argsort(-occupancy[valid])]
    index = np.searchsorted(np.cumsum(area[descending]), occupancy[valid] @ area[valid])
    level = occupancy[descending[min(index, len(valid) - 1)]]
    return float(np.clip(float(f"{level:.2g}"), 1e-9, 0.99))


def compute_range_codes(exceedance: np.ndarray) -> np.ndarray:
    """0 outside the range and off the map, and then RANGE_CLASSES from 1."""
    return np.digitize(np.nan_to_num(exceedance), np.array([*RANGE_CLASSES.values()], np.float32))


def make_class_polygons(
    codes: np.ndarray, names: Sequence[str], grid: Grid, cell_area: np.ndarray
) -> gpd.GeoDataFrame:
    """One multipolygon for each of the codes 1, 2, ... that the flattened map has."""
    raster = codes.reshape(grid.shape).astype(np.uint8)
    patches: dict[int, list] = {}
    for patch, code in shapes(raster, raster > 0, transform=grid.transform):
        patches.setdefault(int(code), []).append(patch["coordinates"])
    present_codes = sorted(patches, reverse=True)
    columns = {
        "class": np.array([names[code - 1] for code in present_codes], object),
        "area_km2": np.bincount(raster.ravel(), cell_area)[present_codes],
    }
    outlines = [_make_multipolygon(patches[code]) for code in present_codes]
    return gpd.GeoDataFrame(columns, geometry=outlines, crs=grid.crs)


def _make_multipolygon(patches: list[list[list[tuple[float, float]]]]) -> shapely.MultiPolygon:
    rings = [ring for patch in patches for ring in patch]
    vertices = np.array([vertex for ring in rings for vertex in ring])
    offsets = [np.cumsum([0, *map(len, nested)]) for nested in (rings, patches, [patches])]
    return shapely.from_ragged_array(shapely.GeometryType.MULTIPOLYGON, vertices, offsets)[0]
