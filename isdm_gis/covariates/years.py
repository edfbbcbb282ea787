"""The year axis of a stack, and nearest-year lookup along it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.core.progress import emit_notice

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

YEAR = "year"
MAX_YEAR_COUNT = 500
MAX_YEARLY_VALUES = 250_000_000  # years × cells of one layer


def is_valid_year(values: np.ndarray) -> np.ndarray:
    return (values >= 1000) & (values <= 9999) & (values == np.round(values))


def validate_years(values: Any, subject: str) -> np.ndarray:
    """`values` as a 1-D integer array. They must be distinct four-digit years."""
    years = np.atleast_1d(values)
    is_numeric = years.size and years.ndim == 1 and years.dtype.kind in "iuf"
    if not (is_numeric and is_valid_year(years).all() and len(set(years)) == len(years)):
        raise InputError(
            f"{subject} must hold distinct four-digit integers, such as 2019, but holds "
            f"{format_names(years, 6) or 'nothing'}."
        )
    return years.astype(np.int64)


def validate_year_count(years: np.ndarray, cell_count: int) -> None:
    if len(years) > MAX_YEAR_COUNT or len(years) * cell_count > MAX_YEARLY_VALUES:
        raise InputError(
            f"a yearly layer would have {len(years):,} years ({years.min()} to {years.max()}) of "
            f"{cell_count:,} cells. The limits are {MAX_YEAR_COUNT} years and "
            f"{MAX_YEARLY_VALUES:,} values. Keep fewer years with 'years', or coarsen the grid."
        )


def get_stack_years(stack: xr.Dataset | None) -> np.ndarray:
    """The `year` coordinate as a 1-D array, which is empty if there is none."""
    if stack is None or not (YEAR in stack.coords or YEAR in stack.dims):
        return np.empty(0, np.int64)
    return validate_years(stack[YEAR].to_numpy(), f"the stack's coordinate '{YEAR}'")


def list_yearly_layers(stack: xr.Dataset | None, names: Iterable[str]) -> list[str]:
    """Those of `names` that are layers of `stack` with a year axis."""
    layers = {} if stack is None else stack.data_vars
    return [name for name in names if name in layers and YEAR in layers[name].dims]


def find_nearest_indices(available: np.ndarray, years: np.ndarray | int) -> np.ndarray:
    """For each of `years`, the index of the nearest of `available`. A tie takes the earlier."""
    order = np.argsort(available)
    return order[np.searchsorted((available[order][1:] + available[order][:-1]) / 2, years)]


def match_years(names: Iterable[str], available: np.ndarray, years: np.ndarray) -> np.ndarray:
    """`find_nearest_indices`, with a notice of the `years` that the layers `names` lack."""
    missing = np.setdiff1d(years, available)
    nearest = available[find_nearest_indices(available, missing)]
    if substitutions := [
        f"{year} for {format_years(missing[nearest == year])}" for year in np.unique(nearest)
    ]:
        emit_notice(
            f"{format_names(names)}: a year with no layer takes the nearest: "
            f"{'; '.join(substitutions)}."
        )
    return find_nearest_indices(available, years)


def format_years(years: Iterable[int]) -> str:
    """Join consecutive years into ranges, as "2015 to 2018 and 2021"."""
    groups = groupby(enumerate(sorted(years)), lambda pair: pair[1] - pair[0])
    runs = [[year for _, year in group] for _, group in groups]
    ranges = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return " and ".join(filter(None, [", ".join(ranges[:-1]), *ranges[-1:]]))


def select_year(stack: xr.Dataset, year: int | None = None) -> xr.Dataset:
    """A (y, x) view of `stack` at the year nearest to `year`, by default its last."""
    if YEAR not in stack.dims:
        return stack
    years = get_stack_years(stack)
    return stack.isel({YEAR: find_nearest_indices(years, years.max() if year is None else year)})


def reindex_years(stack: xr.Dataset, years: np.ndarray) -> xr.Dataset:
    """`stack` with the axis `years`, each of which takes the nearest layer."""
    if YEAR not in stack.dims or np.array_equal(available := get_stack_years(stack), years):
        return stack
    return stack.isel({YEAR: find_nearest_indices(available, years)}).assign_coords({YEAR: years})


def parse_record_years(
    table: pd.DataFrame, locate: Callable[[Any], str] | None = None
) -> np.ndarray:
    """The column `year` as floats, with NaN for blanks. `locate` describes a row index."""
    import pandas as pd

    if YEAR not in table:
        raise InputError(f"its layers are yearly, so each row needs a column '{YEAR}'. Add it.")
    years = pd.to_numeric(table[YEAR], errors="coerce").to_numpy(float, na_value=np.nan)
    for index in np.flatnonzero(~is_valid_year(years) & table[YEAR].notna().to_numpy())[:1]:
        row = locate(index) if locate else f"row {table.index[index]}"
        raise InputError(
            f"{row}: {YEAR} is '{table[YEAR].iloc[index]}', but a yearly layer "
            "needs a four-digit year, such as 2019."
        )
    return years
