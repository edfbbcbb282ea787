"""Evaluating recipes on a grid or at points, for the present and for scenarios."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from isdm_gis.core.errors import InputError, add_error_context, format_names, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.covariates.raster import RasterLayer
from isdm_gis.covariates.recipes import Recipe, list_mappable_covariates, sort_by_dependency
from isdm_gis.covariates.yearly_recipes import list_stack_years, measure_years
from isdm_gis.covariates.years import YEAR, get_stack_years, validate_year_count, validate_years
from isdm_gis.geo.grid import DIMENSIONS, OUTSIDE, Grid
from isdm_gis.geo.points import Extent, GeoreferencingError, Points
from isdm_gis.geo.raster.mosaic import CACHE_BYTES, open_mosaics
from isdm_gis.geo.zonal.footprints import Boxes, Discs, Footprints
from isdm_gis.storage.cache import get_or_compute

if TYPE_CHECKING:
    import xarray as xr

CELL_BATCH_SIZE = 1_500_000
SCREENING_CELL_COUNT = 4096
# Of the grid. More than this beyond a file's lines suggests that the file is for a smaller area.
MAX_UNCOVERED_FRACTION = 0.1
COORDINATES = ("x", "y", "spatial_ref")
# A stack's attribute and GeoTIFF tag: JSON with an ExpressionRecord for each computed layer.
PROVENANCE_KEY = "expression_layers"


class Layer(Protocol):
    """A recipe with its files open."""

    extents: list[Extent]

    def measure(self, footprints: Footprints, advance: Callable[[float], None]) -> np.ndarray:
        """One value a footprint, or NaN. `advance` receives the completed count."""


def measure_grid(name: str, recipe: Recipe, grid: Grid) -> np.ndarray:
    """A float32 array of the grid's shape. A layer that misses the grid is rejected."""
    cells = np.flatnonzero(grid.mask)
    values = np.full(grid.shape, np.nan, np.float32)
    try:
        with (
            _open_layer(recipe, grid) as layer,
            track_progress(f"Measuring {name}", len(cells)) as progress,
        ):
            for start in range(0, len(cells), CELL_BATCH_SIZE):
                subset = cells[start : start + CELL_BATCH_SIZE]
                footprints = _make_footprints(recipe, grid, grid.get_cell_centres(subset))
                values.ravel()[subset] = layer.measure(footprints, progress.advance)
        for message in layer.notices if isinstance(layer, RasterLayer) else ():
            emit_notice(f"'{name}' {message}")
        _validate_coverage(name, recipe, layer.extents, values, grid)
    except GeoreferencingError as error:
        raise GeoreferencingError(
            f"{error} The grid spans {Extent(*grid.bounds, grid.crs)}."
        ) from None
    return values


def measure_at_points(recipe: Recipe, grid: Grid, points: Points) -> np.ndarray:
    """What a cell of the grid would hold if it were centred on each point."""
    locations, inverse = np.unique(points.x + 1j * points.y, return_inverse=True)
    footprints = _make_footprints(recipe, grid, Points(locations.real, locations.imag, points.crs))
    with (
        _open_layer(recipe, grid) as layer,
        track_progress("Measuring at records", len(locations)) as progress,
    ):
        values = layer.measure(footprints, progress.advance)
    if not recipe.raster:  # beyond both the grid and the file, to find no feature says nothing
        centres = footprints.centres
        values[
            (grid.find_cells(centres) == OUTSIDE) & ~_is_within_extents(layer.extents, centres)
        ] = np.nan
    return values.astype(np.float32).astype(float)[inverse]  # rounded as the stack is


@contextmanager
def _open_layer(recipe: Recipe, grid: Grid) -> Iterator[Layer]:
    if recipe.raster:
        # A slope's windows overlap, so it pays to keep the blocks of the row before.
        cache_bytes = CACHE_BYTES * (8 if recipe.derive == "slope" else 1)
        with open_mosaics(recipe.files, recipe, cache_bytes) as mosaics:
            yield RasterLayer(recipe, mosaics, grid.get_cell_centres(_sample_cells(grid)))
    else:
        # Imported here because pyogrio takes as long to load as a raster takes to average.
        from isdm_gis.covariates.vector import DistanceLayer, LineLayer
        from isdm_gis.geo.vector.source import FeatureFile

        files = FeatureFile.from_paths(recipe.files, recipe.layer, recipe.keep, recipe.crs)
        yield LineLayer(files) if recipe.lines else DistanceLayer(files)


def _make_footprints(recipe: Recipe, grid: Grid, centres: Points) -> Footprints:
    return Discs(centres, recipe.radius) if recipe.radius else Boxes.from_cell_size(grid, centres)


def _sample_cells(grid: Grid) -> np.ndarray:
    cells = np.flatnonzero(grid.mask)
    return cells[:: len(cells) // SCREENING_CELL_COUNT + 1]


def _is_within_extents(extents: list[Extent], points: Points) -> np.ndarray:
    return np.any([extent.contains(points) for extent in extents], axis=0)


def _validate_coverage(
    name: str, recipe: Recipe, extents: list[Extent], values: np.ndarray, grid: Grid
) -> None:
    """Reject a layer that misses the grid, and tell of one that covers it doubtfully."""
    cells = _sample_cells(grid)
    covered = _is_within_extents(extents, grid.get_cell_centres(cells))
    uncovered = np.mean(
        ~covered & (values.take(cells) == 0 if recipe.lines else np.isnan(values.take(cells)))
    )
    values = values[grid.mask]
    files, spans = format_names(recipe.files, 2), "; ".join(map(str, extents[:3]))
    if np.isnan(values).all() or (recipe.lines and not covered.any() and not values.any()):
        problem = "has only no-data in the region" if covered.any() else "misses the region"
        raise GeoreferencingError(
            f"{files} {problem}. Check that it is the right file, and that its CRS is true; a "
            f"recipe's crs replaces a faulty one. It spans {spans}."
        )
    if recipe.raster and uncovered > MAX_UNCOVERED_FRACTION:
        emit_notice(
            f"'{name}' has no value in the {uncovered:.0%} of cells that lie beyond {files}."
        )
    if recipe.lines and uncovered > MAX_UNCOVERED_FRACTION:
        emit_notice(
            f"'{name}' is 0 in the {uncovered:.0%} of cells that lie beyond the lines of {files}. "
            "Check that the file covers the whole region."
        )
    if recipe.distance and np.nanmin(values) > 100_000:
        emit_notice(f"'{name}' is over 100 km everywhere: {files} spans {spans}. Check its CRS.")
    if recipe.classes and np.nanmax(values) == 0:
        emit_notice(f"'{name}' is 0 everywhere: {files} has none of {list(recipe.classes)} here.")


class ExpressionRecord(NamedTuple):
    """How a layer was computed, from which a later edit of the layer can be detected."""

    expression: str
    grid_checksum: int
    values_checksum: int

    @classmethod
    def from_layer(
        cls, expression: str, grid: Grid, values: np.ndarray, years: Iterable[int]
    ) -> ExpressionRecord:
        canonical = np.nan_to_num(values.astype(np.float32, order="C"), nan=-1e30, copy=False)
        geometry = np.array(
            [*grid.shape, *grid.transform[:6], *(years if values.ndim == 3 else ())]
        )
        return cls(expression, zlib.crc32(geometry.data), zlib.crc32(canonical.data))


@dataclass(frozen=True)
class Layers:
    """A stack as plain arrays, for commands, which start faster without xarray.

    A yearly layer has the shape (year, y, x), with one entry for each of `years`.
    """

    grid: Grid
    values: dict[str, np.ndarray]
    categorical: Collection[str]
    provenance: str | None = None
    years: tuple[int, ...] = ()

    @classmethod
    def from_dataset(cls, stack: xr.Dataset, grid: Grid | None = None) -> Layers:
        if not hasattr(stack, "data_vars") or any(
            set(layer.dims) - {YEAR} != {"x", "y"} for layer in stack.values()
        ):
            raise InputError(
                "a stack is a Dataset whose layers have only the dimensions y and x, and "
                "optionally year. Use to_dataset, or select one time."
            )
        if grid and (stack.sizes.get("y"), stack.sizes.get("x")) != grid.shape:
            raise InputError(f"the stack does not lie on the grid of {grid}. Give its own grid.")
        values = {
            str(name): layer.transpose(*DIMENSIONS[-layer.ndim :]).to_numpy()
            for name, layer in stack.items()
        }
        categorical = [name for name in values if stack[name].attrs.get("categorical")]
        provenance = stack.attrs.get(PROVENANCE_KEY)
        years = tuple(get_stack_years(stack).tolist())
        return cls(grid or Grid.from_dataset(stack), values, categorical, provenance, years)

    def to_stack(self) -> xr.Dataset:
        stack = self.grid.to_dataset(self.values)
        if self.years:
            stack = stack.assign_coords({YEAR: list(self.years)})
        if self.provenance:
            stack.attrs[PROVENANCE_KEY] = self.provenance
        for name in self.categorical:
            stack[name].attrs["categorical"] = 1
        return stack


def build_stack(
    recipes: Mapping[str, Recipe], grid: Grid, years: Iterable[int] | None = None
) -> xr.Dataset:
    """One float32 layer a recipe, with NaN in nodata and outside the grid's mask.

    Recipes without a layer are skipped. Layers of class codes have the attribute `categorical`.
    Yearly recipes are evaluated for `years`, by default for all that their files hold.
    """
    return build_layers(recipes, grid, years).to_stack()


def build_scenario(
    recipes: Mapping[str, Recipe],
    replacements: Mapping[str, Recipe],
    present: xr.Dataset,
    grid: Grid,
) -> xr.Dataset:
    """The `present` stack of `recipes` with layers replaced by name, and expressions recomputed.

    In a replacement's expression its own name is the present layer, as in "temperature + 2".
    """
    layers = Layers.from_dataset(present, grid)
    return build_scenario_layers(recipes, replacements, layers).to_stack()


def build_layers(
    recipes: Mapping[str, Recipe], grid: Grid, years: Iterable[int] | None = None
) -> Layers:
    names, axis = list_mappable_covariates(recipes), np.empty(0, int)
    if any(recipe.is_yearly for recipe in recipes.values()):
        if YEAR in recipes:
            raise InputError(f"covariate '{YEAR}': that is the axis of yearly layers. Rename it.")
        axis = list_stack_years(recipes) if years is None else np.array(list(years))
        axis = np.sort(validate_years(axis, "years"))
        validate_year_count(axis, grid.mask.size)
    elif years is not None:
        raise InputError("years applies to recipes with {year}, and there is none. Remove it.")
    return _evaluate_recipes(names, recipes, grid, tuple(axis.tolist()), precomputed={})


def build_scenario_layers(
    recipes: Mapping[str, Recipe], replacements: Mapping[str, Recipe], present: Layers
) -> Layers:
    names = list_mappable_covariates(recipes)
    scenario, precomputed = {**recipes, **replacements}, {}
    for name, replacement in replacements.items():
        if name not in names:
            raise InputError(
                f"'{name}' is not a covariate with a layer, so a scenario cannot replace it. "
                f"{suggest_names(name, names)}"
            )
        if replacement.is_yearly and not present.years:
            raise InputError(
                f"'{name}' is yearly in the scenario, but no present covariate is. Name one year."
            )
        _validate_replacement(name, recipes[name], replacement)
        if name in replacement.inputs:
            baseline_name = f"{name} at present"
            expression = Expression.parse(str(replacement.expression)).rename_variable(
                name, baseline_name
            )
            scenario[name], scenario[baseline_name] = Recipe(expression=expression), recipes[name]
            precomputed[baseline_name] = present.values[name]
    for name in set(replacements).difference(list_mappable_covariates(scenario)):
        raise InputError(f"'{name}' needs a layer in a scenario; a column cannot be mapped.")
    unchanged = [
        name
        for name in names
        if replacements.keys().isdisjoint(sort_by_dependency([name], scenario))
    ]
    if unchanged:
        emit_notice(
            f"these layers stay at present values in the scenario: {format_names(unchanged, 100)}."
        )
    precomputed |= {name: present.values[name] for name in unchanged}
    return _evaluate_recipes(names, scenario, present.grid, present.years, precomputed)


def _validate_replacement(name: str, present: Recipe, replacement: Recipe) -> None:
    """A replacement inherits no keys, so one that was forgotten would look like change."""
    if replacement.categorical != present.categorical:
        raise InputError(
            f"'{name}' holds class codes at one date and continuous values at the other. Give "
            "derive = 'majority' in both recipes or in neither."
        )
    keys = ("derive", "classes", "radius", "fill", "keep", "combine")
    differing = [key for key in keys if getattr(present, key) != getattr(replacement, key)]
    if differing and present.files and replacement.files:
        emit_notice(
            f"'{name}' differs in {format_names(differing)} between the present and the scenario. "
            "A scenario's recipe takes no keys from the present one."
        )


def _evaluate_recipes(
    names: list[str],
    recipes: Mapping[str, Recipe],
    grid: Grid,
    years: tuple[int, ...],
    precomputed: Mapping[str, np.ndarray],
) -> Layers:
    check_layer_names(names)
    layers = dict(precomputed)
    for name in sort_by_dependency(names, recipes):
        if name not in layers:
            with add_error_context(f"covariate '{name}'"):
                if expression := recipes[name].expression:
                    layers[name] = np.where(grid.mask, _evaluate(name, expression, layers), np.nan)
                elif recipes[name].is_yearly:
                    measure = partial(_get_or_measure_grid, name, grid=grid)
                    layers[name] = measure_years(name, recipes[name], np.array(years), measure)
                else:
                    layers[name] = _get_or_measure_grid(name, recipes[name], grid)
    categorical = [name for name in names if recipes[name].categorical]
    records = {
        name: ExpressionRecord.from_layer(expression, grid, layers[name], years)
        for name in names
        if (expression := recipes[name].expression)
    }
    values = {name: layers[name] for name in names}
    return Layers(grid, values, categorical, json.dumps(records), years)


def _get_or_measure_grid(name: str, recipe: Recipe, grid: Grid) -> np.ndarray:
    key = name, recipe, grid
    return get_or_compute("layer", key, partial(measure_grid, *key))


def check_layer_names(names: Collection[str]) -> None:
    for name in names:
        if name in COORDINATES or not name.strip():
            raise InputError(
                f"a layer cannot be called '{name}': a name is needed, and "
                f"{format_names(COORDINATES)} are the grid's coordinates. Rename it."
            )


def _evaluate(name: str, expression: str, layers: Mapping[str, np.ndarray]) -> np.ndarray:
    parsed = Expression.parse(expression)
    values = parsed.evaluate(layers)
    values = np.where(np.abs(values) > np.finfo(np.float32).max, np.nan, values).astype(np.float32)
    is_valid = reduce(np.logical_and, (~np.isnan(layers[other]) for other in parsed.names))
    undefined = np.count_nonzero(is_valid & np.isnan(values))
    if undefined:
        emit_notice(
            f"'{name}' has no data in {undefined:,} cells where {expression} is undefined, as a "
            "division by 0 or the log of 0 is."
        )
    return values
