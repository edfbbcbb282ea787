"""The public Source, and the arguments of a Model as the inputs of its builder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyproj import CRS

from isdm_gis.core.errors import InputError, add_error_context, format_names, require_type
from isdm_gis.core.progress import emit_notice
from isdm_gis.covariates.recipes import YEAR_PLACEHOLDER, Recipe
from isdm_gis.covariates.years import YEAR, get_stack_years
from isdm_gis.fit.stacks import STACK_FILE, read_layer
from isdm_gis.modeling.inputs import Inputs, Rasters, read_surveys
from isdm_gis.modeling.settings import SourceSettings, Specification
from isdm_gis.surveys.io.tables import read_chunks
from isdm_gis.surveys.readers.tabular.layouts import PLACEHOLDER
from isdm_gis.surveys.settings import TableSettings

if TYPE_CHECKING:
    import xarray as xr

DEFAULT_SPECIES = "species"


class Source:
    """One data set, and how it observes the species.

    Parameters
    ----------
    data : pandas.DataFrame, geopandas.GeoDataFrame or path
        The records. A frame is not modified.
    **keys
        The keys of a project's ``[sources.NAME]``, such as ``detections``, ``site``,
        ``detection`` and ``crs``. A length is text with its unit, as ``thin="1km"``.

    Raises
    ------
    InputError
        If a key is unknown, or its value is invalid.
    """

    def __init__(self, data: pd.DataFrame | PathLike | str, **keys: Any) -> None:
        if not isinstance(data, pd.DataFrame | PathLike | str):
            raise InputError(
                f"a Source takes a DataFrame, GeoDataFrame or path, not a {type(data).__name__}."
            )
        if "path" in keys:
            raise InputError("a Source's path is its first argument. Remove 'path'.")
        keys = {key: v.to_wkt() if isinstance(v, CRS) else v for key, v in keys.items()}
        self.settings = SourceSettings.parse({"path": data, **keys})


def build_inputs(
    sections: Mapping[str, Any],
    sources: Any,
    covariates: xr.Dataset | None,
    species: Any,
    *,
    is_community: bool = False,
) -> Inputs[Specification]:
    """Validate a Model's arguments and read its sources. `sections` are as in a project file."""
    require_type(sources, Mapping, 'Name each source, as sources={"atlas": Source(frame, ...)}.')
    for name, source in sources.items():
        with add_error_context(f"source '{name}'"):
            require_type(source, Source, "Wrap it, as Source(frame, detections=...).")
            if species is None and _selects_species(source.settings):
                raise InputError("it finds its records by species name. Give the Model 'species'.")
    species = DEFAULT_SPECIES if species is None else species
    if is_community:
        species = list(species)
    elif not isinstance(species, str) or not species.strip():
        raise InputError(f"species = {species!r}: a Model is of one species. Give its name.")
    settings = {name: source.settings for name, source in sources.items()}
    document = {**sections, "species": species, "sources": settings}
    rasters = Rasters() if covariates is None else _convert_dataset(covariates)
    specification = Specification.parse(document | {"covariates": _build_recipes(rasters)})
    if rasters.stack is not None:
        columns = _find_covariate_columns(specification)
        recipes = _build_recipes(rasters, columns)
        specification = Specification.parse(document | {"covariates": recipes})
        _validate_layers(specification, rasters.stack)
    jobs = [(name, specification) for name in specification.species]
    return Inputs(specification, rasters, read_surveys(jobs, rasters.grid))


def _selects_species(source: SourceSettings) -> bool:
    survey = source.survey
    if not isinstance(survey, TableSettings):
        return True
    is_templated = any(PLACEHOLDER in name for name in (*survey.detections, *survey.counts))
    return bool(is_templated or survey.species_column or survey.names)


def _convert_dataset(dataset: xr.Dataset) -> Rasters:
    """Its layers as float32. The region is the cells where any layer has a value in any year."""
    import xarray as xr

    from isdm_gis.geo.grid import Grid, check_grid_size

    with add_error_context("covariates"):
        require_type(dataset, xr.Dataset, "Use read_stack, align, or a DataArray's to_dataset.")
        grid, layers = Grid.from_dataset(dataset), {}
        check_grid_size(grid.shape, "Crop or coarsen the Dataset.")
        dataset = dataset.squeeze(YEAR) if dataset.sizes.get(YEAR) == 1 else dataset
        for name, layer in dataset.items():
            if not {"x", "y"} <= {*layer.dims}:  # such as a grid mapping
                continue
            if (
                layer.size != grid.mask.size * layer.sizes.get(YEAR, 1)
                or layer.dtype.kind not in "biuf"
            ):
                raise InputError(
                    f"the layer '{name}' is {layer.dtype} with sizes {dict(layer.sizes)}, but a "
                    "layer has one number a cell, or one a cell and 'year'. Select one time or "
                    "band, or drop the layer."
                )
            layers[str(name)] = np.array(read_layer(dataset, str(name)), np.float32)
        masks = [np.isfinite(v).reshape(-1, *grid.shape).any(axis=0) for v in layers.values()]
        if not (mask := np.any(masks, axis=0)).any():
            raise InputError("the Dataset has no (y, x) layer with a value.")
        stack = grid.to_dataset(layers).assign_attrs(dataset.attrs)
        if YEAR in stack.dims:
            stack = stack.assign_coords({YEAR: get_stack_years(dataset)})
    for name in layers:
        if dataset[name].attrs.get("categorical"):
            stack[name].attrs["categorical"] = 1
    return Rasters(replace(grid, mask=mask), stack)


def _build_recipes(rasters: Rasters, columns: list[str] | None = None) -> dict[str, Recipe]:
    """A recipe for each layer. Records take the layers `columns` from their own table."""
    return {
        str(name): Recipe.model_construct(
            raster=(STACK_FILE,),
            band=YEAR_PLACEHOLDER if YEAR in layer.dims else None,
            derive="majority" if layer.attrs.get("categorical") else None,
            column=name if name in (columns or ()) else None,
        )
        for name, layer in (rasters.stack or {}).items()
    }


def _list_used_layers(specification: Specification) -> list[str]:
    names = {name for formula in specification.formulas for name in formula.columns}
    names |= {name for s in specification.used_sources.values() for name in s.observation.effort}
    return [name for name in specification.covariates if name in names]


def _find_covariate_columns(specification: Specification) -> list[str]:
    """The layers that every survey which reads them also has as a column."""
    layers, columns = _list_used_layers(specification), []
    headers = {
        name: next(read_chunks(source.survey.path, source.survey.layer), None)
        for name, source in specification.used_sources.items()
        if layers and isinstance(source.survey, TableSettings)
    }
    for layer in layers:
        readers = {
            name: source
            for name, source in specification.used_sources.items()
            if (source.by_record or source.presence_only)
            and layer in (*specification.model.formula.columns, *source.observation.columns)
        }
        holders = [n for n in readers if (raw := headers.get(n)) is not None and raw.find(layer)]
        if holders and holders == [name for name in readers if readers[name].by_record]:
            columns.append(layer)
            emit_notice(f"Records take '{layer}' from their column, and maps from the layer.")
        elif holders:
            emit_notice(
                f"All records take '{layer}' from the layer, not from the column of "
                f"{format_names(holders)}. For that, every survey and no presence-only source "
                "must have it."
            )
    return columns


def _validate_layers(specification: Specification, stack: xr.Dataset) -> None:
    from isdm_gis.geo.nodata import NodataRule

    for name in _list_used_layers(specification):
        values = stack[name].to_numpy()
        if (code := NodataRule().filler_among(values[~np.isnan(values)])) is not None:
            raise InputError(
                f"covariates: the layer '{name}' holds {code:g}, which usually means no data. Set "
                "those cells to NaN, or tag the value with rio.write_nodata."
            )
