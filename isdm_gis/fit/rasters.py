"""Maps as the GeoTIFFs of an output directory."""

from pathlib import Path

import numpy as np
import xarray as xr

from isdm_gis.fit.summaries import CHANGE_NAMES, list_layer_names
from isdm_gis.fit.trend import CHANGE_BANDS, Trend
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.model.settings import list_quantities
from isdm_gis.storage.layout import ModelLayout
from isdm_gis.storage.styles import MAGMA, Style, round_up
from isdm_gis.storage.tables import write_csv

EXTRAPOLATION_BANDS = ("mess", "survey_distance_km")
RATE_LAYERS = ("colonization", "colonization_sd", "extinction", "extinction_sd")


def map_files(directory: Path, state: str, *, has_baseline: bool = False) -> list[Path]:
    """What `write_maps` writes for a model of occupancy or of abundance."""
    stems = list_layer_names(list_quantities(state), has_baseline=has_baseline)
    rasters = map(ModelLayout(directory).get_raster, [*stems, "extrapolation"])
    return [file for raster in rasters for file in (raster, raster.with_suffix(".qml"))]


def write_maps(maps: xr.Dataset, directory: Path) -> None:
    """One file a layer, with the two extrapolation layers as bands of one. Not atomic."""
    layout = ModelLayout(directory)
    directory.mkdir(parents=True, exist_ok=True)
    grid, tags = Grid.from_dataset(maps), _tags(maps)
    layers = {str(name): layer.to_numpy() for name, layer in maps.items()}
    bands = {name: layers.pop(name) for name in EXTRAPOLATION_BANDS}
    write_raster(
        layout.get_raster("extrapolation"), grid, bands, tags=tags, style=Style.diverging(100)
    )
    for name, values in layers.items():
        style = _style(name, layers)
        write_raster(layout.get_raster(name), grid, {name: values}, tags=tags, style=style)


def list_trend_files(directory: Path, *, is_dynamic: bool) -> list[Path]:
    """What `write_trend` writes."""
    layout = ModelLayout(directory)
    rasters = [layout.trend, layout.yearly_occupancy, layout.yearly_occupancy_sd]
    rasters += map(layout.get_raster, RATE_LAYERS if is_dynamic else ())
    return [layout.trend_table, *rasters, *(raster.with_suffix(".qml") for raster in rasters)]


def write_trend(trend: Trend, directory: Path) -> None:
    """The yearly maps, the change, a dynamic model's rates, and trend.csv. Not atomic."""
    layout, grid, tags = ModelLayout(directory), Grid.from_dataset(trend.maps), _tags(trend.maps)
    layers = {str(name): layer.to_numpy() for name, layer in trend.maps.items()}
    years = list(map(str, trend.table["year"]))
    layout.yearly_occupancy.parent.mkdir(parents=True, exist_ok=True)
    for path in (layout.yearly_occupancy, layout.yearly_occupancy_sd):
        bands = dict(zip(years, layers[path.stem], strict=True))
        write_raster(path, grid, bands, tags=tags, style=_style(path.stem, layers))
    bands = {name: layers[name] for name in CHANGE_BANDS}
    write_raster(layout.trend, grid, bands, tags=tags, style=_style("change", layers))
    for name in filter(layers.__contains__, RATE_LAYERS):
        style = _style(name, layers)
        write_raster(layout.get_raster(name), grid, {name: layers[name]}, tags=tags, style=style)
    write_csv(trend.table, layout.trend_table)


def write_difference(path: Path, band: str, values: np.ndarray, like: xr.Dataset) -> None:
    """A map around zero, with the grid and the provenance of the maps `like`."""
    style = Style.diverging(_compute_limit(values))
    write_raster(path, Grid.from_dataset(like), {band: values}, tags=_tags(like), style=style)


def _tags(maps: xr.Dataset) -> dict[str, str]:
    return {str(key): str(value) for key, value in maps.attrs.items()}


def _style(name: str, layers: dict[str, np.ndarray]) -> Style:
    """A mean and its interval share one scale, which reaches as far as the map does."""
    if name.endswith("_sd"):
        return Style.sequential(0, _compute_limit(layers[name]), MAGMA)
    for change in filter(name.startswith, CHANGE_NAMES.values()):
        return Style.diverging(_compute_limit(layers[change]))
    return Style.sequential(0, _compute_limit(layers[name.partition("_")[0]]))


def _compute_limit(values: np.ndarray) -> float:
    """The largest size of a value, rounded up to one digit."""
    return round_up(float(np.nanmax(np.abs(values), initial=1e-6)))
