"""Raster covariates: means, slopes, class fractions and majority classes over footprints."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from isdm_gis.core.errors import InputError, add_error_context, format_names
from isdm_gis.core.parallel import map_parallel
from isdm_gis.covariates import screening
from isdm_gis.covariates.recipes import Recipe
from isdm_gis.covariates.screening import check_class_codes
from isdm_gis.geo.geodesy import GroundScale, get_metres_per_unit
from isdm_gis.geo.nodata import NodataRule
from isdm_gis.geo.points import Points, apply_affine
from isdm_gis.geo.raster.mosaic import Mosaic, RasterSource
from isdm_gis.geo.zonal.footprints import Boxes, Footprints
from isdm_gis.geo.zonal.sums import Channels, ZonalSums, compute_zonal_sums
from isdm_gis.geo.zonal.tiles import OverlapMaskedSource, Tile, find_tiles, mask_overlaps, to_pixels

# The size of a pixel on the ground is taken once for each row and this many columns.
SCALE_BLOCK_WIDTH = 256
FOOTPRINT_BATCH_SIZE = 150_000
TOLERANCE = 1e-5
METRES_PER_ELEVATION_UNIT = {
    "m": 1.0,
    "ft": 0.3048,
    "dm": 0.1,
    "cm": 0.01,
    "mm": 0.001,
    "km": 1000.0,
}
# How files spell those units.
UNIT_PATTERNS = {
    "ft": "ft|foot|feet",
    "dm": r"\bdm\b|decimet",
    "cm": r"\bcm\b|centimet",
    "mm": r"\bmm\b|millimet",
    "km": r"\bkm\b|kilomet",
    "m": r"\bm\b|\bmet[er]",
}


class Slope:
    """A RasterSource of slopes in degrees, by Horn's method as in gdaldem, over ground distances.

    `metres_per_unit` is the length of one unit of `elevation`.
    """

    def __init__(self, elevation: RasterSource, metres_per_unit: float) -> None:
        self.elevation, self.metres_per_unit = elevation, metres_per_unit
        self.crs, self.transform, self.shape = elevation.crs, elevation.transform, elevation.shape
        self.striped, self.wraps = elevation.striped, elevation.wraps

    def read(self, rows: slice, columns: slice) -> np.ma.MaskedArray:
        window = self.elevation.read(*(slice(s.start - 1, s.stop + 1) for s in (rows, columns)))
        heights = np.ma.filled(window.astype(np.float32, copy=False), np.nan)
        per_column, per_row = _compute_horn_gradient(heights), _compute_horn_gradient(heights.T).T
        slopes = np.empty_like(per_column)
        for block, inverse in self._pixels_per_metre(rows, columns):
            along = inverse[0, 0] * per_column[:, block] + inverse[0, 1] * per_row[:, block]
            across = inverse[1, 0] * per_column[:, block] + inverse[1, 1] * per_row[:, block]
            slopes[:, block] = np.arctan(np.sqrt(along**2 + across**2)) * (180 / np.pi)
        is_nodata = np.isnan(slopes) | np.isnan(heights[1:-1, 1:-1])
        return np.ma.MaskedArray(slopes, is_nodata if is_nodata.any() else np.ma.nomask)

    def _pixels_per_metre(self, rows: slice, columns: slice) -> list[tuple[slice, np.ndarray]]:
        """Blocks of the window's columns, each with the columns and rows in one metre.

        The arrays' axes are: along or across; column or row; the window's rows; 1.
        """
        starts = np.arange(
            columns.start // SCALE_BLOCK_WIDTH * SCALE_BLOCK_WIDTH, columns.stop, SCALE_BLOCK_WIDTH
        )
        middles = (starts + np.minimum(starts + SCALE_BLOCK_WIDTH, self.shape[1])) / 2
        column, row = np.meshgrid(middles, np.arange(rows.start, rows.stop) + 0.5, indexing="ij")
        points = Points(*apply_affine(self.transform, column.ravel(), row.ravel()), self.crs)
        inverse = GroundScale.from_points(points).pixels_per_metre(self.transform).swapaxes(0, 1)
        inverse *= self.metres_per_unit
        inverse = inverse.astype(np.float32).reshape(2, 2, *column.shape, 1)
        return [
            (slice(max(start, 0), start + SCALE_BLOCK_WIDTH), inverse[:, :, index])
            for index, start in enumerate(starts - columns.start)
        ]


def _compute_horn_gradient(heights: np.ndarray) -> np.ndarray:
    """The rise from one column to the next, for all but the outermost pixels.

    Beside nodata or an edge it uses the neighbours that there are, so that a coast keeps its cells.
    """
    differences = heights[:, 2:] - heights[:, :-2]
    rise = (differences[:-2] + 2 * differences[1:-1] + differences[2:]) / 8
    is_missing = np.isnan(rise) & ~np.isnan(heights[1:-1, 1:-1])
    if is_missing.any():
        row, column = np.nonzero(is_missing)
        near = np.arange(3)
        neighbourhood = heights[row[:, None, None] + near[:, None], column[:, None, None] + near]
        steps = np.diff(neighbourhood, axis=2)
        weights = ~np.isnan(steps) * np.array([[1], [2], [1]])
        with np.errstate(invalid="ignore"):
            rise[is_missing] = np.nansum(steps * weights, axis=(1, 2)) / weights.sum(axis=(1, 2))
    return rise


def interpolate(source: RasterSource, points: Points) -> np.ndarray:
    """Bilinear interpolation with no weight on nodata. NaN where a point's pixel is nodata."""
    x, y = to_pixels(source, points)
    tiles = find_tiles(source, y, np.floor(y) + 1, x, np.floor(x) + 1)

    def process(tile: Tile) -> np.ndarray:
        rows, columns = (slice(span.start - 1, span.stop + 1) for span in (tile.rows, tile.columns))
        window = source.read(rows, columns)
        return _interpolate_bilinear(
            window, x[tile.items] - columns.start, y[tile.items] - rows.start
        )

    values = np.full(len(points), np.nan)
    for tile, tile_values in zip(tiles, map_parallel(process, tiles), strict=True):
        values[tile.items] = tile_values
    return values


def _interpolate_bilinear(window: np.ma.MaskedArray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    values, is_valid, width = window.filled(0), ~np.ma.getmaskarray(window), window.shape[1]
    (across, left), (down, top) = np.modf(x - 0.5), np.modf(y - 0.5)
    corner = (top * width + left).astype(int)
    total, weights = np.zeros((2, len(x)))
    for row, row_weight in enumerate((1 - down, down)):
        for column, column_weight in enumerate((1 - across, across)):
            pixel = corner + (row * width + column)
            weight = row_weight * column_weight * is_valid.take(pixel)
            total += weight * values.take(pixel)
            weights += weight
    return total / np.where(is_valid[y.astype(int), x.astype(int)], weights, np.nan)


@dataclass(frozen=True)
class Resampler:
    """Measures one layer, whose `sources` may differ in CRS and pixel size.

    Every method gives one value a footprint, or NaN. `advance` receives the completed count.
    """

    sources: Sequence[RasterSource]
    advance: Callable[[float], None] = lambda done: None

    def mean(self, footprints: Footprints) -> np.ndarray:
        """The mean by area. A box no larger than a pixel is interpolated at its centre.

        A mean needs data under half of its footprint, or a whole pixel of it.
        """
        if not isinstance(footprints, Boxes):
            return self.area_mean(footprints, min_pixels=1)
        values = np.full(len(footprints), np.nan)
        large = np.ones(len(footprints), bool)
        for source in self.sources:
            small = np.flatnonzero(_is_subpixel(source, footprints) & np.isnan(values))
            values[small] = interpolate(source, footprints.centres[small])
            large[small] = False
        # A finer source may yet fill what a coarser one left open.
        large |= np.isnan(values) & (len(self.sources) > 1)
        self.advance(len(large) - int(large.sum()))
        values[large] = self.area_mean(footprints[large], min_pixels=1)
        return values

    def area_mean(self, footprints: Footprints, min_pixels: float = 0) -> np.ndarray:
        """The mean by area, where `min_pixels` pixels or half of the footprint have data."""
        return self._reduce(
            footprints,
            lambda window: [(0, window.filled(0))],
            lambda totals: _compute_ratio(totals, min_pixels),
        )

    def class_fraction(self, footprints: Footprints, classes: Sequence[int]) -> np.ndarray:
        """The fraction of the area with data that has one of `classes`."""

        def make_channels(window: np.ma.MaskedArray) -> Iterator[tuple[float, np.ndarray]]:
            yield 0, _make_class_mask(window, classes)

        return self._reduce(footprints, make_channels, _compute_ratio).clip(0, 1)

    def majority(self, footprints: Footprints) -> np.ndarray:
        """The class with the largest area. A tie goes to the lowest code."""
        return self._reduce(footprints, _iterate_class_masks, _find_majority)

    def _reduce(
        self,
        footprints: Footprints,
        channels: Channels,
        finalize: Callable[[ZonalSums], np.ndarray],
    ) -> np.ndarray:
        def advance(done: float) -> None:
            self.advance(done / len(self.sources))

        values = np.full(len(footprints), np.nan)
        for batch in self._make_batches(footprints):
            parts = (
                compute_zonal_sums(s, footprints[batch], channels, advance) for s in self.sources
            )
            values[batch] = finalize(reduce(_merge_sums, parts))
        return values

    def _make_batches(self, footprints: Footprints) -> Iterator[np.ndarray]:
        """Bands along the raster's rows, so that few pixels are read for two batches."""
        order = np.arange(len(footprints))
        if len(order) > FOOTPRINT_BATCH_SIZE:
            order = np.argsort(to_pixels(self.sources[0], footprints.centres)[1])
        for start in range(0, len(order), FOOTPRINT_BATCH_SIZE):
            yield np.sort(order[start : start + FOOTPRINT_BATCH_SIZE])


def _is_subpixel(source: RasterSource, boxes: Boxes) -> np.ndarray:
    def compute_areas(subset: Boxes) -> np.ndarray:
        return np.abs(subset.to_pixel_polygons(source).signed_area)

    # Most often a few boxes settle it for all, which saves projecting every corner.
    sample_areas = compute_areas(boxes[:: len(boxes) // 500 + 1])
    if (sample_areas < 0.5).all() or (sample_areas > 2).all():
        return np.full(len(boxes), (sample_areas < 0.5).all())
    return compute_areas(boxes) <= 1 + TOLERANCE


def _iterate_class_masks(window: np.ma.MaskedArray) -> Iterator[tuple[float, np.ndarray]]:
    """A few rows show the usual codes, which leaves few pixels to search for the others."""
    left = ~np.ma.getmaskarray(window)
    for rows in (slice(None, None, 64), slice(None)):
        codes = np.unique(window.data[rows][left[rows]])
        check_class_codes(codes)
        for code in codes.tolist():
            matches = _make_class_mask(window, [code])
            left ^= matches
            yield code, matches


def _make_class_mask(window: np.ma.MaskedArray, codes: Sequence[float]) -> np.ndarray:
    matches = reduce(np.logical_or, (window.data == code for code in codes))
    return matches & ~window.mask if np.ma.is_masked(window) else matches


def _merge_sums(first: ZonalSums, second: ZonalSums) -> ZonalSums:
    """The totals of two sources, in the pixels of the one that has more of them."""
    area = np.fmax(first.area, second.area)

    def add_fractions(left: np.ndarray | float, right: np.ndarray | float) -> np.ndarray:
        return area * (np.nan_to_num(left / first.area) + np.nan_to_num(right / second.area))

    keys = {*first.sums, *second.sums}
    sums = {key: add_fractions(first.sums.get(key, 0), second.sums.get(key, 0)) for key in keys}
    return ZonalSums(area, add_fractions(first.valid_area, second.valid_area), sums)


def _has_data(totals: ZonalSums, min_pixels: float = 0) -> np.ndarray:
    needed = np.minimum(min_pixels, totals.area / 2) * (1 - TOLERANCE)
    return totals.valid_area > np.maximum(needed, TOLERANCE * np.minimum(totals.area, 1))


def _compute_ratio(totals: ZonalSums, min_pixels: float = 0) -> np.ndarray:
    valid_area = np.where(_has_data(totals, min_pixels), totals.valid_area, np.nan)
    return totals.sums.get(0, 0) / valid_area + 0.0  # never -0


def _find_majority(totals: ZonalSums) -> np.ndarray:
    best, max_area = np.full(len(totals.valid_area), np.nan), np.zeros(len(totals.valid_area))
    for code, area in sorted(totals.sums.items()):
        larger = area > max_area * (1 + TOLERANCE)
        best, max_area = np.where(larger, code, best), np.where(larger, area, max_area)
    return np.where(_has_data(totals), best, np.nan)


class RasterLayer:
    """A recipe with its rasters open and their values screened around `points`."""

    def __init__(self, recipe: Recipe, mosaics: list[Mosaic], points: Points) -> None:
        self.recipe, self.mosaics = recipe, mosaics
        self.extents = [mosaic.extent for mosaic in mosaics]
        self.notices: list[str] = []
        if recipe.classes or recipe.categorical:
            self._screen_classes(points)
        elif recipe.derive != "mean":
            self._screen_continuous(points)
        for mosaic in mosaics:
            mosaic.fill = recipe.fill
        is_slope = recipe.derive == "slope"
        self.sources = mask_overlaps(
            [
                Slope(mosaic, self._get_elevation_scale(mosaic)) if is_slope else mosaic
                for mosaic in mosaics
            ]
        )
        if recipe.fill is not None and any(
            isinstance(source, OverlapMaskedSource) for source in self.sources
        ):
            raise InputError(
                f"{format_names(recipe.files, 3)} overlap and have different pixels, so fill would "
                "hide the data of one under the empty margin of another. Merge them in a GIS, or "
                "remove fill."
            )

    def _screen_continuous(self, points: Points) -> None:
        """Reject class codes. Heights may have a colour table or few values, but not both."""
        is_tagged = any(file.is_categorical for mosaic in self.mosaics for file in mosaic.files)
        windows = screening.sample_windows(
            [mosaic.get_first_layer() for mosaic in self.mosaics], points
        )
        codes = screening.get_unique_values(windows)
        indicators = is_tagged, screening.is_categorical(codes, windows)
        if all(indicators) if self.recipe.derive == "slope" else any(indicators):
            evidence = "a colour table or a legend" if is_tagged else "only a few integers"
            path, examples = self.mosaics[0].files[0].path, screening.format_examples(codes)
            raise InputError(
                f"{path}: has {evidence} ({examples}), so it "
                "seems to hold class codes. Give classes = [...] for their "
                "fraction, or derive = 'majority' for the most frequent class. If the values are "
                "continuous, give derive = 'mean'."
            )

    def _screen_classes(self, points: Points) -> None:
        """Determine which codes are background, and not a class."""
        nodata, requested, path = (
            self.recipe.nodata,
            self.recipe.classes or (),
            self.recipe.files[0],
        )
        rule = NodataRule.from_nodata(nodata)
        self._set_rule(rule._replace(byte_sentinels=()))
        codes = screening.get_unique_values(screening.sample_windows(self.mosaics, points))
        observed, background = set(codes.tolist()), tuple[int, ...]()
        if invalid_codes := screening.find_non_nlcd_codes(observed, requested):
            self.notices.append(
                f"asks for {invalid_codes}, which NLCD lacks, and {path} seems to be NLCD."
            )
        with add_error_context(str(path)):
            screening.check_class_codes(codes)
            if nodata != ():
                background = screening.find_background_codes(
                    observed, [c for c in requested if c not in invalid_codes]
                )
        # An explicit nodata disables the sentinel check, as 254 may be a class.
        sentinels = tuple(
            code for code in rule.byte_sentinels if not nodata and code not in requested
        )
        self._set_rule(
            rule._replace(nodata_values=rule.nodata_values + background, byte_sentinels=sentinels)
        )
        if present := sorted(observed.intersection(background)):
            self.notices.append(f"takes {present} in {path} for NLCD's background, and so no data.")
        elif 0 in observed and 0 not in requested and nodata is None and len(observed) > 2:
            self.notices.append(
                f"counts 0 in {path} as a class. Give nodata = 0 if it is background."
            )

    def _set_rule(self, rule: NodataRule) -> None:
        for mosaic in self.mosaics:
            mosaic.nodata_rule = rule

    def measure(self, footprints: Footprints, advance: Callable[[float], None]) -> np.ndarray:
        resampler = Resampler(self.sources, advance)
        if self.recipe.classes:
            return resampler.class_fraction(footprints, self.recipe.classes)
        if self.recipe.categorical:
            return resampler.majority(footprints)
        return resampler.mean(footprints)

    def _get_elevation_scale(self, mosaic: Mosaic) -> float:
        file = mosaic.files[0]
        declared = (file.unit or "").lower()
        if self.recipe.elevation_unit:
            return METRES_PER_ELEVATION_UNIT[self.recipe.elevation_unit]
        for unit, pattern in UNIT_PATTERNS.items():
            if re.search(pattern, declared):
                return METRES_PER_ELEVATION_UNIT[unit]
        if file.crs.is_geographic or get_metres_per_unit(file.crs) == 1:
            return METRES_PER_ELEVATION_UNIT["m"]
        raise InputError(
            f"{file.path}: its CRS counts in {file.crs.axis_info[0].unit_name}, and it does not "
            "say whether its heights do too. Give elevation_unit = 'ft' or 'm'."
        )
