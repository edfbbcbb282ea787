"""Temporary files for xarray and GeoPandas inputs, so that one reader validates all inputs."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.geo.grid import check_even_spacing

ENCODING_ATTRIBUTES = (
    *("scale_factor", "add_offset", "_FillValue", "missing_value", "fill_value", "nodata"),
    "grid_mapping",
)


@contextmanager
def write_temporary_inputs(keys: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`keys` with each xarray or GeoPandas object written to a temporary file."""
    import geopandas as gpd
    import xarray as xr

    with tempfile.TemporaryDirectory(prefix="isdm-") as directory:
        resolved = dict(keys)
        for key, value in keys.items():
            if isinstance(value, xr.Dataset):
                value = _select_variable(key, value, keys.get("variable"))
                resolved["variable"] = None
            if isinstance(value, range | set | np.ndarray):
                resolved[key] = np.array(list(value)).tolist()
            elif isinstance(value, gpd.GeoDataFrame | gpd.GeoSeries):
                resolved[key] = Path(directory, f"{key}.gpkg")
                _write_features(value, resolved[key], keys)
            elif isinstance(value, xr.DataArray):
                resolved[key] = Path(directory, f"{key}.tif")
                _write_array(value, resolved[key], keys)
                is_selected = any(keys.get(other) for other in ("band", "time", "combine"))
                if key == "raster" and value.sizes.get("year", 0) > 1 and not is_selected:
                    resolved["band"] = "{year}"
        yield resolved


def _select_variable(key: str, dataset: Any, name: str | None) -> Any:
    names = [str(other) for other, layer in dataset.items() if layer.ndim >= 2]
    if name is None and (len(names) == 1 or (names and key == "like")):
        return dataset[names[0]]
    if name not in names:
        raise InputError(f"{key}: name one of {format_names(names, 30)} with variable.")
    return dataset[name]


def _write_features(features: Any, path: Path, keys: Mapping[str, Any]) -> None:
    if features.crs is None and (path.stem == "region" or not keys.get("crs")):
        raise InputError(f"{path.stem}: the features have no CRS. Give them one with set_crs.")
    table = features.to_frame("geometry") if features.ndim == 1 else features
    fields = [field for field in keys.get("keep") or () if field in table]
    table = table[[*fields, table.geometry.name]]
    table = table if table.crs else table.set_crs(keys["crs"])
    table.to_file(path, index=False, spatial_index=False)


def _write_array(array: Any, path: Path, keys: Mapping[str, Any]) -> None:
    from rioxarray.exceptions import RioXarrayError

    names = {"lon": "x", "longitude": "x", "lat": "y", "latitude": "y"}
    array = array.rename({name: names[name] for name in array.dims if name in names})
    if array.rio.crs is None and not keys.get("crs"):
        raise InputError(f"{path.stem}: the array has no CRS. Give it one with rio.write_crs.")
    try:
        array = array.astype("uint8") if array.dtype == bool else array
        array = array.transpose(..., array.rio.y_dim, array.rio.x_dim).copy(deep=False)
        for axis in array.dims[-2:]:
            check_even_spacing(axis, array[axis].to_numpy())
        # A packing that was read with the array may no longer suit its values.
        retained = ("grid_mapping",)
        array.encoding = {key: array.encoding[key] for key in retained if key in array.encoding}
        attributes = array.attrs
        array.attrs = {key: attributes[key] for key in ENCODING_ATTRIBUTES if key in attributes}
        array.rio.to_raster(path, tiled=True, bigtiff="if_safer")
    except RioXarrayError as error:
        raise InputError(f"{path.stem}: the array cannot be used as a raster: {error}") from None
    if array.dims[:-2] == ("year",):
        attributes = attributes | {
            "long_name": [f"{year}".removesuffix(".0") for year in array["year"].values]
        }
    _describe_bands(path, attributes)


def _describe_bands(path: Path, attributes: Mapping[str, Any]) -> None:
    """An array that was cut from several bands still has the attributes of them all."""
    if "scales" in attributes or "offsets" in attributes:
        raise InputError(
            f"{path.stem}: the array's bands are packed with different scales. Open it with "
            "mask_and_scale=True."
        )
    with rasterio.open(path, "r+") as raster:
        for key, field in (("long_name", "descriptions"), ("units", "units")):
            texts = np.atleast_1d(attributes.get(key, [])).astype(str).tolist()
            if len(texts) == raster.count:
                setattr(raster, field, texts)
        if attributes.get("categorical") or "flag_values" in attributes:
            raster.update_tags(1, categorical="1")
