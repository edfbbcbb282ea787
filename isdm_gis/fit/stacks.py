"""Covariate stacks as a fit needs them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from isdm_gis.core.errors import InputError, format_names, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.years import (
    YEAR,
    find_nearest_indices,
    get_stack_years,
    list_yearly_layers,
    reindex_years,
)
from isdm_gis.fit.metadata import FitMetadata
from isdm_gis.storage.layout import ModelLayout, OutputLayout

if TYPE_CHECKING:
    import xarray as xr

STACK_FILE = OutputLayout.covariates
MAX_FIT_DEPTH = 4  # directories below the output directory


def stack_checksum(stack: xr.Dataset, names: Iterable[str]) -> str:
    """Of the coordinates and values of the named layers, whether built or read from a file."""
    digest = hashlib.sha256()
    layers = sorted(name for name in names if name in stack.data_vars)
    axes = ["x", "y", YEAR] if list_yearly_layers(stack, layers) else ["x", "y"]
    for name in [*axes, *layers]:
        digest.update(np.nan_to_num(stack[name].to_numpy().astype(np.float32), nan=-1e30).data)
    return digest.hexdigest()


def read_run_covariates(fit_file: Path | None, metadata: FitMetadata) -> xr.Dataset | None:
    """The run's covariates, if they still lie beside the fit and are those it was made with."""
    from isdm_gis.covariates.io import read_stack

    directories = fit_file.parents[:MAX_FIT_DEPTH] if fit_file else ()
    summaries = [ModelLayout(directory).block_summaries for directory in directories]
    # A fit stored without block averages has the checksum of its exact summaries.
    summaries += [
        OutputLayout(directory).get_exact_summaries(metadata.species) for directory in directories
    ]
    summaries = [file for file in summaries if metadata.summaries and file.is_file()]
    for file in filter(
        Path.is_file, (OutputLayout(directory).covariates for directory in directories)
    ):
        stack = read_stack(file)
        if metadata.covariate_years:
            stack = reindex_years(stack, np.array(metadata.covariate_years))
        if summaries:
            stack = stack.assign(read_stack(summaries[0]))
        if stack_checksum(stack, metadata.recipes) == metadata.stack_checksum:
            if summaries and summaries[0].name != ModelLayout.block_summaries.name:
                emit_notice(
                    f"{metadata.species}: this fit predicts from exact summary covariates, so "
                    "its maps reveal record locations. Run the project again before sharing them."
                )
            return stack
    return None


def complete_stack(
    stack: xr.Dataset, find_run_stack: Callable[[], xr.Dataset | None], metadata: FitMetadata
) -> xr.Dataset:
    """Add the run's summary covariates that `stack` lacks, and recompute stale expressions."""

    @cache
    def read_run_stack() -> xr.Dataset | None:
        if (run := find_run_stack()) is None:
            return None
        if YEAR in run.dims and len(years := get_stack_years(stack)):
            indices = find_nearest_indices(get_stack_years(run), years)
            run = run.isel({YEAR: indices.reshape(stack[YEAR].shape)})
        tolerance = abs(run.rio.resolution()[0]) / 100
        return run.reindex(x=stack.x, y=stack.y, method="nearest", tolerance=tolerance)

    missing = [name for name in metadata.summaries if name not in stack]
    if missing and (run := read_run_stack()) is not None:
        stack = stack.assign({name: (run[name].dims, run[name].data) for name in missing})
    return _recompute_stale_layers(stack, metadata, read_run_stack)


def _recompute_stale_layers(
    stack: xr.Dataset, metadata: FitMetadata, read_run_stack: Callable[[], xr.Dataset | None]
) -> xr.Dataset:
    """Recompute each expression layer whose inputs were replaced, unless it was replaced too.

    A replacement is detected by the stack's provenance or, if the stack is a crop or has no
    provenance, by comparison with the run's stack.
    """
    from isdm_gis.covariates.stack import PROVENANCE_KEY, ExpressionRecord
    from isdm_gis.geo.grid import Grid

    provenance = json.loads(stack.attrs.get(PROVENANCE_KEY, "{}"))
    records = {name: ExpressionRecord(*fields) for name, fields in provenance.items()}
    expressions = _get_expressions(metadata)
    if PROVENANCE_KEY in stack.attrs:
        expressions = {name: text for name, text in expressions.items() if name not in stack}
        expressions |= {name: record.expression for name, record in records.items()}
    recomputed: dict[str, tuple[tuple[str, ...], np.ndarray]] = {}

    def is_stale(name: str, stored: np.ndarray) -> bool:
        actual = ExpressionRecord.from_layer(expressions[name], grid, stored, years)
        if name in records and records[name].grid_checksum == actual.grid_checksum:
            return records[name] == actual
        inputs = Expression.parse(expressions[name]).names
        if (run := read_run_stack()) is not None and all(key in run for key in (name, *inputs)):
            if _is_close(stored, read_layer(run, name)):
                return True
            if all(_is_close(resolve_layer(key), read_layer(run, key)) for key in inputs):
                return False
        raise InputError(
            f"the layer '{name}' differs from its expression, {expressions[name]}, and the stack "
            f"does not record whether it or {format_names(inputs)} was replaced. Drop the layer "
            "to have it recomputed, or build the stack with align and a scenario."
        )

    @cache
    def resolve_layer(name: str) -> np.ndarray | None:
        stored = read_layer(stack, name)
        computed = _evaluate_expression(expressions.get(name), resolve_layer)
        if stored is None:
            return computed
        if computed is None or _is_close(stored, computed) or not is_stale(name, stored):
            return stored
        recomputed[name] = _attach_dimensions(computed)
        records[name] = ExpressionRecord.from_layer(expressions[name], grid, computed, years)
        return computed

    if expressions:
        grid, years = Grid.from_dataset(stack), get_stack_years(stack)
        for name in [name for name in metadata.recipes if name in expressions]:
            resolve_layer(name)
    if recomputed and PROVENANCE_KEY in stack.attrs:
        stack = stack.assign_attrs({PROVENANCE_KEY: json.dumps(records)})
    return stack.assign(recomputed)


def find_replaced_expressions(stack: xr.Dataset, metadata: FitMetadata) -> list[str]:
    """The expression covariates whose layer in `stack` is not what the fit's expression gives."""
    return [
        name
        for name, text in _get_expressions(metadata).items()
        if name in stack
        and (computed := _evaluate_expression(text, lambda key: read_layer(stack, key))) is not None
        and not _is_close(read_layer(stack, name), computed)
    ]


def select_layers(names: Iterable[str], stack: xr.Dataset, metadata: FitMetadata) -> xr.Dataset:
    """The named layers in memory, as (y, x) or (year, y, x). A missing expression is computed."""
    expressions = _get_expressions(metadata)

    def resolve_layer(name: str) -> np.ndarray | None:
        if name in stack.data_vars:
            return read_layer(stack, name)
        return _evaluate_expression(expressions.get(name), resolve_layer)

    layers = {}
    for name in names:
        if (values := resolve_layer(name)) is None:
            hint = suggest_names(name, map(str, stack.data_vars))
            raise InputError(f"the covariates have no layer '{name}', which the fit needs. {hint}")
        layers[name] = _attach_dimensions(values)
    return stack.drop_vars(stack.data_vars).assign(layers)


def _get_expressions(metadata: FitMetadata) -> dict[str, str]:
    recipes = metadata.recipes.items()
    return {name: text for name, recipe in recipes if (text := recipe.get("expression"))}


def _evaluate_expression(
    text: str | None, get_layer: Callable[[str], np.ndarray | None]
) -> np.ndarray | None:
    """None if there is no expression, or if one of its inputs has no layer."""
    if text is None:
        return None
    expression = Expression.parse(text)
    inputs = {name: layer for name in expression.names if (layer := get_layer(name)) is not None}
    if len(inputs) < len(expression.names):
        return None
    return expression.evaluate(inputs).astype(np.float32)


def read_layer(stack: xr.Dataset, name: str) -> np.ndarray | None:
    if name not in stack.data_vars:
        return None
    layer = stack[name].squeeze([axis for axis in stack[name].dims if axis not in (YEAR, "y", "x")])
    if (nodata := layer.rio.nodata) is not None:
        layer = layer.where(layer != nodata)
    # A layer may be a scalar, as after stack.assign(forest=0).
    axes = (YEAR, "y", "x") if YEAR in layer.dims else ("y", "x")
    return np.ascontiguousarray(layer.variable.set_dims({axis: stack.sizes[axis] for axis in axes}))


def _attach_dimensions(layer: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    return (YEAR, "y", "x")[-layer.ndim :], layer


def _is_close(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    """Equality up to float32 rounding."""
    if first is None or second is None:
        return False
    return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
