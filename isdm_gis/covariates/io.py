"""A stack as a GeoTIFF with named bands, and as a table of summary statistics."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from itertools import combinations_with_replacement
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.covariates.stack import PROVENANCE_KEY, Layers, check_layer_names
from isdm_gis.covariates.years import YEAR, validate_year_count, validate_years
from isdm_gis.geo.grid import Grid, check_grid_size
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.geo.raster.source import RasterFile, open_dataset
from isdm_gis.geo.settings import RasterOptions
from isdm_gis.storage.atomic import write_file_atomically
from isdm_gis.storage.styles import Style

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# Correlations over this many evenly spread cells are right to about 0.002.
CORRELATION_SAMPLE_SIZE = 500_000
# The band of one year of a yearly layer.
YEARLY_BAND = re.compile(r"(?P<name>.+) \(year (?P<year>\d{4})\)", re.DOTALL)


def save_stack(stack: xr.Dataset, path: str | Path, *, overwrite: bool = False) -> None:
    """Write a stack atomically as a float32 cloud-optimised GeoTIFF with named bands.

    Parameters
    ----------
    stack : xarray.Dataset
        Layers with dimensions (y, x) or (year, y, x), and a CRS. A yearly layer has one band a
        year, named as ``forest (year 2019)``.
    path : str or Path
        The output file. A QGIS style is written beside it.
    overwrite : bool
        Whether to replace a file that isdm did not write, or that was edited since.
    """
    with write_file_atomically(Path(path), overwrite=overwrite) as staging_path:
        write_stack(stack, staging_path)


def write_stack(stack: xr.Dataset, path: Path) -> None:
    """Write `stack` straight to `path`, with a QGIS style for its first layer."""
    write_layers(Layers.from_dataset(stack), path)


def write_layers(layers: Layers, path: Path) -> None:
    if not layers.values:
        raise InputError("there is no layer to write. Give a covariate with a raster or features.")
    bands, band_tags = dict[str, np.ndarray](), dict[str, dict[str, str]]()
    for name, layer in layers.values.items():
        if YEARLY_BAND.fullmatch(name):
            raise InputError(f"the layer '{name}' has the name of a yearly band. Rename it.")
        names = [f"{name} (year {year})" for year in layers.years] if layer.ndim == 3 else [name]
        bands |= dict(zip(names, layer.reshape(-1, *layers.grid.shape), strict=True))
        if name in layers.categorical:
            band_tags |= {band: {"categorical": "1"} for band in names}
    first = np.ma.masked_invalid(next(iter(bands.values()))).compressed()
    style = Style.sequential(first.min(), first.max()) if first.size else None
    tags = {PROVENANCE_KEY: layers.provenance} if layers.provenance else {}
    write_raster(path, layers.grid, bands, tags=tags, style=style, band_tags=band_tags)


def read_stack(path: str | Path) -> xr.Dataset:
    """Read a raster with named bands as a stack.

    Parameters
    ----------
    path : str or Path
        An unrotated raster whose bands have unique names, such as `save_stack` writes.

    Returns
    -------
    xarray.Dataset
        One float32 (y, x) layer per band, with NaN for nodata. Bands named as
        ``forest (year 2019)`` form one (year, y, x) layer.
    """
    file = RasterFile.from_path(Path(path), str(path), RasterOptions(band=1))
    with open_dataset(file.address) as raster:
        names = list(raster.descriptions)
        with add_error_context(str(path)):
            _check_stack(file, names)
            bands, years = _group_bands(names)
            if years:
                validate_year_count(validate_years(years, "the band names"), math.prod(file.shape))
        # isdm's files tag all nodata, and a layer's maximum may well be 9999.
        is_isdm_output = raster.tags().get("TIFFTAG_SOFTWARE", "").startswith("isdm-gis")
        rows, columns = (slice(0, size) for size in file.shape)
        values, categorical, provenance = {}, [], raster.tags().get(PROVENANCE_KEY)
        rule = NodataRule(reject_sentinels=not is_isdm_output)
        for name, numbers in bands.items():
            values[name] = np.empty((*numbers.shape, *file.shape), np.float32)
            for index, band in np.ndenumerate(numbers):
                layer = file.read(raster, int(band), rows, columns, rule)
                values[name][index] = np.ma.filled(layer.astype(np.float32), np.nan)
            if raster.tags(int(numbers.flat[0])).get("categorical") == "1":
                categorical.append(name)
    grid = Grid(file.crs, file.transform, np.ones(file.shape, bool))
    return Layers(grid, values, categorical, provenance, years).to_stack()


def _group_bands(names: list[str]) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """By layer, its band number or an array of them by year; and the sorted years."""
    numbers: dict[str, dict[int, int]] = {}  # a static layer has the key 0
    for number, name in enumerate(names, start=1):
        match = YEARLY_BAND.fullmatch(name)
        layer, year = (match["name"], int(match["year"])) if match else (name, 0)
        numbers.setdefault(layer, {})[year] = number
    years = sorted({year for by_year in numbers.values() for year in by_year} - {0})
    for name, by_year in numbers.items():
        if sorted(by_year) not in ([0], years) or (years and name == YEAR):
            raise InputError(
                f"the layer '{name}' needs either one band, or one for each year of the stack "
                f"({format_names(years)}), and no layer may be called '{YEAR}'. Use isdm align."
            )
    return {
        name: np.array(by_year.get(0) or [by_year[year] for year in years])
        for name, by_year in numbers.items()
    }, tuple(years)


def _check_stack(file: RasterFile, names: list[str]) -> None:
    hint = "Make a stack from it with isdm align."
    if not all(names) or len(set(names)) < len(names):
        raise InputError(
            "each band of a stack needs its covariate's name, and these are "
            f"{format_names(name or '' for name in names)}. {hint}"
        )
    if file.transform.b or file.transform.d:
        raise InputError(f"is rotated. {hint}")
    check_layer_names(names)
    check_grid_size(file.shape, hint)


def describe_stack(stack: xr.Dataset, grid: Grid | None = None) -> pd.DataFrame:
    """Compute summary statistics and correlations of a stack's layers.

    Parameters
    ----------
    stack : xarray.Dataset
        Layers with dimensions (y, x) or (year, y, x), and a CRS.
    grid : Grid, optional
        Its mask selects the cells. By default they are the cells with a value in any layer.

    Returns
    -------
    pandas.DataFrame
        One row per layer: `covariate`, `cells` (with a value), `gaps`, `gap_share`, `min`, `mean`,
        `max`, `sd`, and `r_NAME`, Pearson's correlation with each layer. The mean, SD and
        correlations of a categorical layer are NaN. A yearly layer has one row per year, and the
        table then has the column `year`. Such a row's correlations are within its year, and
        those of a static layer are in the last year.
    """
    layers = Layers.from_dataset(stack, grid)
    is_valid = (~np.isnan(v).reshape(-1, *layers.grid.shape).all(0) for v in layers.values.values())
    mask = grid.mask if grid else np.any(list(is_valid), axis=0)
    return tabulate_rows(describe_layers(layers, mask))


def tabulate_rows(rows: list[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(rows)
    return table.astype({YEAR: "Int64"}) if YEAR in table else table


def describe_layers(layers: Layers, mask: np.ndarray) -> list[dict[str, Any]]:
    """The rows of `describe_stack`."""
    if not (yearly := [name for name, layer in layers.values.items() if layer.ndim == 3]):
        return _describe_static_layers(layers, mask)
    rows: dict[str, list[dict[str, Any]]] = {name: [] for name in layers.values}
    for index, year in sorted(enumerate(layers.years), key=itemgetter(1)):
        values = layers.values | {name: layers.values[name][index] for name in yearly}
        for row in _describe_static_layers(replace(layers, values=values), mask):
            if (name := row["covariate"]) in yearly or year == max(layers.years):
                rows[name].append({"covariate": name, YEAR: year if name in yearly else None} | row)
    return [row for group in rows.values() for row in group]


def _describe_static_layers(layers: Layers, mask: np.ndarray) -> list[dict[str, Any]]:
    cells = np.flatnonzero(mask)
    sample = cells[
        np.linspace(0, len(cells) - 1, min(len(cells), CORRELATION_SAMPLE_SIZE)).astype(int)
    ]
    continuous = {
        name: layer.take(sample).astype(float)
        for name, layer in layers.values.items()
        if name not in layers.categorical
    }
    r = {}
    for first, second in combinations_with_replacement(continuous, 2):
        r[first, second] = r[second, first] = _compute_correlation(
            continuous[first], continuous[second]
        )
    rows = []
    for name, layer in layers.values.items():
        values = np.ma.masked_invalid(layer.take(cells)).compressed().astype(float)
        nodata_count, is_continuous = len(cells) - len(values), name in continuous
        row = {
            "covariate": name,
            "cells": len(values),
            "gaps": nodata_count,
            "gap_share": nodata_count / max(len(cells), 1),
            "min": values.min() if len(values) else np.nan,
            "mean": values.mean() if is_continuous and len(values) else np.nan,
            "max": values.max() if len(values) else np.nan,
            "sd": values.std(ddof=1) if is_continuous and len(values) > 1 else np.nan,
        }
        rows.append(row | {f"r_{second}": r.get((name, second), np.nan) for second in continuous})
    return rows


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    is_valid = np.isfinite(first + second)
    first, second = first[is_valid], second[is_valid]
    if not len(first) or not (np.ptp(first) and np.ptp(second)):
        return np.nan
    return float(np.corrcoef(first, second)[0, 1])
