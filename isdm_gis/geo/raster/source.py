"""Reading one raster file: bands, georeferencing, and NetCDF axes and dates."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from pyproj import CRS
from rasterio import DatasetReader
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioIOError
from rasterio.transform import array_bounds
from rasterio.windows import Window

from isdm_gis.core.errors import InputError, add_error_context, format_names, suggest_names
from isdm_gis.geo.grid import check_even_spacing
from isdm_gis.geo.nodata import NodataRule, find_nodata
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Extent, GeoreferencingError, validate_crs
from isdm_gis.geo.settings import RasterOptions

DIMENSION_TAG = "NETCDF_DIM_"
ASCII_GRID_DRIVERS = ("AAIGrid", "GRASSASCIIGrid")
ASCII_GRID_HEADER = re.compile(
    rb"(?:\s*(?:n(?:cols|rows)|[xy]ll\w+|cellsize|d[xy]|nodata_value|[a-z]+:)[ \t]*\S+)*", re.I
)


def read_horizontal_axes(path: Path, variable: str) -> list[str | None]:
    """What runs down a variable's rows and along its columns: longitude, latitude or None."""
    import xarray as xr  # slow to import, and other formats need none of it

    try:
        file = xr.open_dataset(path, decode_cf=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"its coordinates cannot be read: {error} Unpack it if it is in an archive, or convert "
            "it with nccopy -k nc4."
        ) from None
    with file:
        dimensions = list(map(str, file[variable].dims[-2:])) if variable in file else []
        for name in dimensions:  # GDAL looks at only three of the steps
            check_even_spacing(name, file[name].to_numpy())
        return [_identify_axis(name, file[name].attrs) for name in dimensions]


def _identify_axis(name: str, attributes: Mapping[str, object]) -> str | None:
    units = str(attributes.get("units", "")).lower()
    for axis, direction in (("longitude", "e"), ("latitude", "n")):
        if name.lower() in (axis, axis[:3]) or re.match(rf"degrees?_?{direction}", units):
            return axis
    return None


def read_band_dates(dataset: DatasetReader) -> list[str]:
    """Each band's time as YYYY-MM-DDTHH:MM:SS, or an empty list if the bands are not dated."""
    import cftime

    tags = dataset.tags()
    for key in dataset.tags(1):
        dimension = key.removeprefix(DIMENSION_TAG)
        units = tags.get(f"{dimension}#units", "")
        if key.startswith(DIMENSION_TAG) and " since " in units:
            steps = [float(dataset.tags(band)[key]) for band in dataset.indexes]
            calendar = tags.get(f"{dimension}#calendar", "standard")
            try:
                return [date.isoformat() for date in cftime.num2date(steps, units, calendar)]
            except ValueError:  # such as "months since", which have no fixed length
                break
    return []


def read_band_names(dataset: DatasetReader) -> list[str | None]:
    """Each band's description, or its coordinate on a NetCDF axis of four-digit years."""
    axes = [key for key in dataset.tags(1) if key.startswith(DIMENSION_TAG)]
    if len(axes) == 1 and not any(dataset.descriptions):
        units = dataset.tags().get(f"{axes[0].removeprefix(DIMENSION_TAG)}#units", "")
        steps = [dataset.tags(band)[axes[0]] for band in dataset.indexes]
        if " since " not in units and all(re.fullmatch(r"\d{4}", step) for step in steps):
            return steps
    return list(dataset.descriptions)


def select_dates(dates: list[str], period: tuple[str, ...]) -> set[str]:
    """Those of the sorted `dates` from the first to the last of `period`, both included.

    Either may be a year, a month, a day or a moment, written as in ISO 8601.
    """
    first, last = (moment.replace(" ", "T") for moment in (period[0], period[-1]))
    for end in (first, last):
        if not any(date.startswith(end) for date in dates) or not re.fullmatch(
            r"\d{4}(-\d\d(-\d\d(T[\d:]+)?)?)?", end
        ):
            raise InputError(
                f"has no time step in '{end}'. Write a time as 1999, 1999-06 or 1999-06-30; its "
                f"steps end on {dates[-1][:10]}, and are "
                f"{format_names(date[:10] for date in dates)}."
            )
    selected = {date for date in dates if date >= first and date[: len(last)] <= last}
    if not selected:
        raise InputError(f"time = {list(period)} ends before it starts. Put the earlier first.")
    return selected


@dataclass(frozen=True)
class RasterFile:
    """The header of a file, with the `bands` that were chosen."""

    path: Path
    address: str  # what GDAL opens: the path, or a variable or an archive's member under it
    bands: tuple[int, ...]
    dates: list[str]  # of all its bands, if they are chosen by time
    nodata_values: tuple[float, ...]  # in addition to GDAL's nodata value
    crs: CRS
    transform: Affine
    shape: tuple[int, int]
    transposed: bool  # stored with longitude down the rows
    striped: bool  # stored in whole rows, so that reading part of a row costs as much as all
    is_categorical: bool
    unit: str | None
    ascii_values: np.ndarray | None = field(compare=False)  # see parse_ascii_grid

    @classmethod
    def from_path(cls, path: Path, address: str, options: RasterOptions) -> RasterFile:
        with add_error_context(str(path)):
            dataset = _open_variable(address, options.variable)
        with dataset:
            with add_error_context(str(path)):
                bands = _choose_bands(dataset, options)
                is_ascii = dataset.driver in ASCII_GRID_DRIVERS
                ascii_values = parse_ascii_grid(path, dataset) if is_ascii else None
                is_netcdf = dataset.driver == "netCDF"
                axes = read_horizontal_axes(path, _get_variable_name(dataset)) if is_netcdf else []
            transposed = axes == ["longitude", "latitude"]
            transform, (height, width) = dataset.transform, dataset.shape
            if transform.is_identity:
                raise GeoreferencingError(
                    f"{path} has no CRS and no regular coordinates. Georeference it, or warp it "
                    f"onto a regular grid, in a GIS. It spans {width} × {height} pixels."
                )
            if transposed:
                transform = Affine(transform.e, 0, transform.f, 0, transform.a, transform.c)
                height, width = width, height
            declared = dataset.crs or (LONGITUDE_LATITUDE if axes and all(axes) else None)
            bounds = array_bounds(height, width, transform)
            return cls(
                path=path,
                address=dataset.name,
                bands=tuple(bands),
                dates=read_band_dates(dataset) if options.time else [],
                nodata_values=_read_missing_values(dataset, bands[0]),
                crs=validate_crs(path, options.crs or declared, bounds),
                transform=transform,
                shape=(height, width),
                transposed=transposed,
                striped=dataset.block_shapes[0][1] >= dataset.width,
                is_categorical=_is_tagged_categorical(dataset, bands[0]),
                unit=dataset.units[bands[0] - 1] or _get_vertical_unit(options.crs or declared),
                ascii_values=ascii_values,
            )

    @property
    def extent(self) -> Extent:
        return Extent.from_transform(self.transform, self.shape, self.crs)

    def read(
        self,
        dataset: rasterio.DatasetReader,
        band: int,
        rows: slice,
        columns: slice,
        rule: NodataRule,
    ) -> np.ma.MaskedArray:
        """A window of this file's open `dataset`, in real units and with its nodata masked."""
        window = Window.from_slices(*((columns, rows) if self.transposed else (rows, columns)))
        with add_error_context(str(self.path)), _translate_read_errors():
            if self.ascii_values is None:
                stored, nodata = dataset.read(band, window=window), dataset.nodatavals[band - 1]
            else:
                stored, nodata = self.ascii_values[rows, columns].copy(), None
            is_nodata = find_nodata(stored, [nodata, *self.nodata_values, *rule.nodata_values])
            if MaskFlags.per_dataset in dataset.mask_flag_enums[band - 1]:
                is_nodata = is_nodata | (dataset.read_masks(band, window=window) == 0)
            rule.validate_sentinels(stored[~is_nodata] if is_nodata.any() else stored)
        scale, offset = dataset.scales[band - 1], dataset.offsets[band - 1]
        if (scale, offset) != (1, 0):
            stored = stored * np.float64(scale) + offset
        values: np.ma.MaskedArray = np.ma.MaskedArray(stored, is_nodata)
        return values.T if self.transposed else values


def parse_ascii_grid(path: Path, dataset: DatasetReader) -> np.ndarray | None:
    """The values of an ASCII grid with tokens such as `nan` or `NA`, which GDAL reads as 0.

    Those tokens and the header's nodata value become NaN. Returns None if all tokens are numeric.
    """
    if dataset.name.startswith("/vsizip/"):
        archive = next(parent for parent in path.parents if parent.is_file())
        with zipfile.ZipFile(archive) as members:
            text = members.read(path.relative_to(archive).as_posix())
    else:
        text = path.read_bytes()
    header = next(ASCII_GRID_HEADER.finditer(text))[0]
    nodata = re.findall(rb"(?:nodata_value|null:)\s*(\S+)", header, re.I) or [b"nan"]
    # \x1a is the end-of-file character of DOS programs.
    body = text[len(header) :].rstrip(b"\x1a")
    numeric = b"0123456789+-.,eE \t\r\n"
    if not body.translate(None, numeric) and not dataset.nodata == 0 != _to_float(nodata[0]):
        return None
    tokens = (token for line in body.splitlines() for token in line.split())
    values = np.fromiter(map(_to_float, tokens), float)
    if values.size != dataset.height * dataset.width:
        raise InputError(
            f"has {values.size:,} values, but its header declares {dataset.width} × "
            f"{dataset.height}. Export the grid again."
        )
    values[values == _to_float(nodata[0])] = np.nan
    return values.reshape(dataset.shape)


def _to_float(token: bytes) -> float:
    try:
        return float(token.replace(b",", b"."))
    except ValueError:
        return np.nan


def open_dataset(address: str | Path) -> rasterio.DatasetReader:
    with _translate_read_errors():
        return rasterio.open(address)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except RasterioIOError as error:
        raise InputError(
            f"cannot be read as a raster: {error.__cause__ or error} Check that the download is "
            "complete, and that a header file such as .hdr lies beside it."
        ) from None


def _open_variable(address: str, variable: str | None) -> rasterio.DatasetReader:
    with warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning):
        dataset = open_dataset(address)
        if dataset.count and variable in (None, _get_variable_name(dataset)):
            return dataset
        with dataset:
            tags = dataset.tags(ns="SUBDATASETS")
            subdatasets = [name for key, name in tags.items() if key.endswith("_NAME")]
            variables = {name.rpartition(":")[2].strip('/"'): name for name in subdatasets}
            names = list(variables or filter(None, [_get_variable_name(dataset)]))
        if variable in variables:
            return open_dataset(variables[variable])
        gridded = [name for name in names if not name.endswith(("_bnds", "_bounds"))]
        if variable is None and len(gridded) == 1:
            return open_dataset(variables[gridded[0]])
    if variable is None:
        raise InputError(
            f"holds the variables {format_names(gridded, 30)}. Name one with variable."
        )
    raise InputError(f"has no variable '{variable}'. {suggest_names(variable, gridded)}")


def _get_variable_name(dataset: rasterio.DatasetReader) -> str:
    return dataset.tags(1).get("NETCDF_VARNAME", "") if dataset.count else ""


def _choose_bands(dataset: rasterio.DatasetReader, options: RasterOptions) -> list[int]:
    if options.time:
        return list(dataset.indexes)
    names = read_band_names(dataset)
    if options.band is not None and names.count(str(options.band)) == 1:
        return [names.index(str(options.band)) + 1]
    if str(options.band) in map(str, dataset.indexes):
        return [int(str(options.band))]
    data_bands = [n for n in dataset.indexes if dataset.colorinterp[n - 1] != ColorInterp.alpha]
    if options.band is None and (len(data_bands) == 1 or options.combine):
        return data_bands
    dates = [date[:10] for date in read_band_dates(dataset)]
    labels = [f"{n}: {name}" if name else n for n, name in enumerate(dates or names, start=1)]
    problem = "several bands" if options.band is None else f"no single band '{options.band}'"
    raise InputError(
        f"has {problem}. Choose one with band{' or time' if dates else ''}, from "
        f"{format_names(labels, 24)}."
    )


def _read_missing_values(dataset: rasterio.DatasetReader, band: int) -> tuple[float, ...]:
    """NetCDF's missing_value, which GDAL passes over where there is a _FillValue too."""
    attribute = dataset.tags(band).get("missing_value", "")
    return tuple(map(float, re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", attribute.lower())))


def _get_vertical_unit(crs: object) -> str | None:
    """The unit of the vertical axis of a compound CRS, such as NAVD88 in feet."""
    axes = CRS.from_user_input(crs).axis_info
    return next((axis.unit_name for axis in axes if axis.direction == "up"), None)


def _is_tagged_categorical(dataset: rasterio.DatasetReader, band: int) -> bool:
    """Whether `band` has a colour table, or a categorical tag of isdm, ERDAS or CF."""
    tags = dataset.tags(band)
    return (
        dataset.colorinterp[band - 1] == ColorInterp.palette
        or tags.get("categorical") == "1"
        or tags.get("LAYER_TYPE") == "thematic"
        or "flag_values" in tags
    )
