"""Any number of raster tiles and time steps, read window by window as one raster."""

import threading
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import rasterio
from affine import Affine
from pyproj import CRS
from rasterio import DatasetReader

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.points import Extent, Points, apply_affine
from isdm_gis.geo.raster.source import RasterFile, open_dataset, select_dates
from isdm_gis.geo.settings import RasterOptions

COMBINERS = {"mean": np.add, "sum": np.add, "min": np.minimum, "max": np.maximum}
# As a fraction of the smaller file. Tiles overlap only in a margin, where values may differ.
MAX_TILE_OVERLAP = 0.5
PROBES_PER_SIDE = 7
# Suffixes of the rasters searched for in a directory or a zip archive.
RASTER_SUFFIXES = (".tif", ".tiff", ".img", ".bil", ".asc", ".flt", ".hgt", ".grd", ".dem", ".nc")
# Each window is read once, so GDAL's usual cache of 5% of the memory would only fill up.
CACHE_BYTES = 16 * 2**20
# In pixels. Tiles whose edges agree this well are mosaicked without resampling.
ALIGNMENT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Series:
    """Files with the same pixels. Most often it is one band of one file."""

    files: list[RasterFile]
    combine: str | None

    def __len__(self) -> int:
        return sum(len(file.bands) for file in self.files)

    def get_first_layer(self) -> Series:
        return Series([replace(self.files[0], bands=self.files[0].bands[:1])], None)

    def read(
        self,
        get_dataset: Callable[[RasterFile], DatasetReader],
        rows: slice,
        columns: slice,
        rule: NodataRule,
    ) -> np.ma.MaskedArray:
        """A window of the combined bands, with nodata wherever any band has nodata."""
        layers = (
            file.read(get_dataset(file), band, rows, columns, rule)
            for file in self.files
            for band in file.bands
        )
        first = next(layers)
        values, is_nodata = first.data, np.ma.getmask(first)
        with np.errstate(all="ignore"):  # nodata pixels may overflow
            for layer in layers:
                values = COMBINERS[str(self.combine)](values, layer.data, dtype=float)
                is_nodata = is_nodata | np.ma.getmask(layer)
            return np.ma.MaskedArray(
                values / len(self) if self.combine == "mean" else values, is_nodata
            )


def select_period(files: list[RasterFile], period: tuple[str, ...]) -> list[RasterFile]:
    """The files that have steps in `period`, each with only those bands."""
    for file in files:
        if not file.dates:
            raise InputError(
                f"{file.path}: its bands have no dates, so time cannot choose any. Use band."
            )
    with add_error_context(format_names((file.path for file in files), 2)):
        selected = select_dates(sorted({d for file in files for d in file.dates}), period)
    if len(selected) > 1:
        emit_notice(
            f"time = {list(period)} takes {len(selected)} steps of {files[0].path.name}, from "
            f"{min(selected)[:10]} to {max(selected)[:10]}."
        )
    subsets = [
        replace(file, bands=tuple(n for n in file.bands if file.dates[n - 1] in selected))
        for file in files
    ]
    return [file for file in subsets if file.bands]


def group_series(
    files: list[RasterFile], starts: np.ndarray, options: RasterOptions
) -> list[Series]:
    """Group files on one lattice by the row and column at which they start, and by shape."""
    groups = defaultdict(list)
    for file, start in zip(files, starts.tolist(), strict=True):
        groups[*start, *file.shape].append(file)
    all_series = [Series(group, options.combine) for group in groups.values()]
    first = all_series[0]
    for series in all_series:
        _validate_series(series, options)
        if len(series) != len(first):
            raise InputError(
                f"{first.files[0].path} is one of {len(first)} layers to combine, but the "
                f"tile {series.files[0].path} is one of {len(series)}. Give every tile the same."
            )
    return all_series


def _validate_series(series: Series, options: RasterOptions) -> None:
    names = format_names((file.path for file in series.files), 3)
    if options.time:
        dates = [file.dates[band - 1] for file in series.files for band in file.bands]
        if len(set(dates)) < len(dates):
            raise InputError(
                f"{names}: there are several bands for each time, such as depths or models. Name "
                f"one file, and choose with band; those in that time are "
                f"{format_names(series.files[0].bands)}."
            )
    if len(series) > 1 and not options.combine:
        description = (
            f"steps in time = {list(options.time)}" if options.time else "layers, and not tiles"
        )
        raise InputError(
            f"{names}: the same ground is covered by {len(series)} {description}. Name one, or "
            f"say how to join them, with combine = {format_names(COMBINERS)}."
        )


def validate_overlaps(files: list[RasterFile], rule: NodataRule) -> None:
    """Reject two files that cover much the same ground with different values.

    Clips of one layer to neighbouring counties pass: where both have data, they agree.
    """
    if len(files) < 2:
        return
    crs = files[0].crs
    extents = [file.extent if file.crs == crs else file.extent.to_crs(crs) for file in files]
    low = np.array([(extent.west, extent.south) for extent in extents])
    high = np.array([(extent.east, extent.north) for extent in extents])
    areas = (high - low).prod(axis=1)
    for index in range(len(files)):
        start, stop = np.maximum(low[index], low[:index]), np.minimum(high[index], high[:index])
        shared = (stop - start).clip(0).prod(axis=1) / np.minimum(areas[index], areas[:index])
        for other in np.flatnonzero(shared > MAX_TILE_OVERLAP):
            (west, south), (east, north) = start[other], stop[other]
            probes = Extent(west, south, east, north, crs).make_lattice(PROBES_PER_SIDE + 2)
            first, second = (
                _sample_file(files[file_index], probes, rule) for file_index in (other, index)
            )
            is_valid = ~np.isnan(first + second)
            if (~np.isclose(first, second, rtol=1e-3))[is_valid].sum() > is_valid.sum() / 10:
                raise InputError(
                    f"{files[other].path} and {files[index].path} cover the same ground with "
                    "different values, so they are not tiles of one layer. Name one of them, or "
                    "merge them in a GIS."
                )


def _sample_file(file: RasterFile, points: Points, rule: NodataRule) -> np.ndarray:
    projected = points.to_crs(file.crs)
    x, y = apply_affine(~file.transform, projected.x, projected.y)
    values = np.full(len(points), np.nan)
    with open_dataset(file.address) as dataset:
        for probe in np.flatnonzero(
            (x >= 0) & (x < file.shape[1]) & (y >= 0) & (y < file.shape[0])
        ):
            rows, columns = (slice(int(at[probe]), int(at[probe]) + 1) for at in (y, x))
            pixel = file.read(dataset, file.bands[0], rows, columns, rule)
            values[probe] = np.nan if np.ma.is_masked(pixel) else pixel.item()
    return values


class RasterSource(Protocol):
    """Pixels that can be read by window, from any thread."""

    crs: CRS
    transform: Affine
    shape: tuple[int, int]
    striped: bool  # whether whole rows are cheapest to read
    wraps: bool  # whether the columns go right around the Earth

    def read(self, rows: slice, columns: slice) -> np.ma.MaskedArray:
        """A window, which may overrun the edges. Nodata and what lies beyond are masked."""


class Mosaic:
    """A RasterSource of files on one lattice. Where they overlap, the last with a value shows.

    `fill` takes the place of nodata, but only within the files.
    """

    def __init__(self, files: list[RasterFile], options: RasterOptions) -> None:
        first = files[0]
        self.files, self.series = files, group_series(files, _get_offsets(first, files), options)
        tiles = [series.files[0] for series in self.series]
        starts = _get_offsets(first, tiles)
        top, left = starts.min(axis=0)
        self.crs, self.striped = first.crs, first.striped and len(tiles) == 1
        self.transform = first.transform @ Affine.translation(left, top)
        self.fill: float | None = None
        self.nodata_rule = NodataRule.from_nodata(options.nodata)
        self._starts = starts - (top, left)
        self._stops = self._starts + [file.shape for file in tiles]
        self.shape: tuple[int, int] = tuple(self._stops.max(axis=0).tolist())
        self._period = round(360 / abs(self.transform.a)) if self.crs.is_geographic else 0
        self.wraps = 0 < self._period <= self.shape[1]
        self._datasets: dict[int, tuple[RasterFile, rasterio.DatasetReader]] = {}

    @property
    def extent(self) -> Extent:
        return Extent.from_transform(self.transform, self.shape, self.crs)

    def get_first_layer(self) -> Mosaic:
        """A view of the first of the layers that are combined. It closes with this Mosaic."""
        view = copy(self)
        view.series = [series.get_first_layer() for series in self.series]
        return view

    def read(self, rows: slice, columns: slice) -> np.ma.MaskedArray:
        shape = rows.stop - rows.start, columns.stop - columns.start
        windows = list(self._read_windows(rows, columns))
        if len(windows) == 1 and windows[0][1].shape == shape:
            values, is_nodata, inside = (
                windows[0][1].data,
                np.ma.getmask(windows[0][1]),
                np.array(True),
            )
        else:
            values = np.zeros(shape, np.result_type(np.uint8, *(window for _, window in windows)))
            is_nodata, inside = np.ones(shape, bool), np.zeros(shape, bool)
            for target, window in windows:
                np.copyto(values[target], window.data, where=~np.ma.getmask(window))
                is_nodata[target] &= np.ma.getmask(window)
                inside[target] = True
        if self.fill is not None and is_nodata.any():
            values, is_nodata = np.where(is_nodata, np.float64(self.fill), values), ~inside
        return np.ma.MaskedArray(values, is_nodata if is_nodata.any() else np.ma.nomask)

    def _read_windows(
        self, rows: slice, columns: slice
    ) -> Iterator[tuple[tuple[slice, ...], np.ma.MaskedArray]]:
        """What each file holds of a window, and where in the window that goes."""
        for shift in (-self._period, self._period, 0) if self.wraps else (0,):
            corner = np.array([rows.start, columns.start + shift])
            starts = np.maximum(self._starts, corner)
            stops = np.minimum(self._stops, (rows.stop, columns.stop + shift))
            for file_index in np.flatnonzero((starts < stops).all(axis=1)):
                span = np.array([starts[file_index], stops[file_index]])
                down, along = map(slice, *(span - self._starts[file_index]), strict=True)
                window = self.series[file_index].read(
                    self._get_dataset, down, along, self.nodata_rule
                )
                yield tuple(map(slice, *(span - corner), strict=True)), window

    def _get_dataset(self, file: RasterFile) -> rasterio.DatasetReader:
        """GDAL's datasets serve one thread each. A thread keeps its last one open."""
        thread = threading.get_ident()
        if thread in self._datasets and self._datasets[thread][0] is not file:
            self._datasets.pop(thread)[1].close()
        if thread not in self._datasets:
            self._datasets[thread] = file, open_dataset(file.address)
        return self._datasets[thread][1]

    def close(self) -> None:
        while self._datasets:
            self._datasets.popitem()[1][1].close()


@contextmanager
def open_mosaics(
    paths: Iterable[Path], options: RasterOptions, cache_bytes: int = CACHE_BYTES
) -> Iterator[list[Mosaic]]:
    """Open the rasters in files, directories and zip archives, as one Mosaic per pixel lattice."""
    with rasterio.Env(GDAL_CACHEMAX=cache_bytes):
        headers = read_headers(paths, options)
        lattices: list[list[RasterFile]] = []
        for file in select_period(headers, options.time) if options.time else headers:
            aligned = next((files for files in lattices if _is_aligned(files[0], file)), None)
            if aligned:
                aligned.append(file)
            else:
                lattices.append([file])
        mosaics = [Mosaic(files, options) for files in lattices]
        tiles = [series.files[0] for mosaic in mosaics for series in mosaic.series]
        validate_overlaps(tiles, NodataRule(options.nodata or (), reject_sentinels=False))
        try:
            yield mosaics
        finally:
            for mosaic in mosaics:
                mosaic.close()


def read_headers(paths: Iterable[Path], options: RasterOptions) -> list[RasterFile]:
    rasters = [raster for path in paths for raster in _list_rasters(path)]
    return [RasterFile.from_path(path, address, options) for path, address in rasters]


def _list_rasters(path: Path) -> list[tuple[Path, str]]:
    """Each raster's path for messages, and its address for GDAL."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            addresses = {path / name: f"/vsizip/{path}/{name}" for name in archive.namelist()}
    elif path.is_dir() and not (path / "hdr.adf").exists():  # an ArcInfo grid is a directory
        addresses = {file: str(file) for file in path.rglob("*")}
    else:
        return [(path, str(path))]
    rasters = [
        (file, address)
        for file, address in sorted(addresses.items())
        if file.suffix.lower() in RASTER_SUFFIXES and not file.name.startswith(".")
    ]
    if not rasters:
        raise InputError(
            f"{path} holds no file that ends in {', '.join(RASTER_SUFFIXES)}. Unpack it if it is "
            "an archive, and name the raster itself."
        )
    return rasters


def _get_offset(first: RasterFile, file: RasterFile, row: int = 0, column: int = 0) -> np.ndarray:
    """Where a pixel of `file` starts among the rows and columns of `first`."""
    return np.array((~first.transform @ file.transform @ (column, row))[::-1])


def _get_offsets(first: RasterFile, files: list[RasterFile]) -> np.ndarray:
    return np.array([np.round(_get_offset(first, file)) for file in files], int)


def _is_aligned(first: RasterFile, file: RasterFile) -> bool:
    start = np.round(_get_offset(first, file))
    corners = (0, 0), file.shape
    return first.crs == file.crs and all(
        np.abs(_get_offset(first, file, *corner) - start - corner).max() < ALIGNMENT_TOLERANCE
        for corner in corners
    )
