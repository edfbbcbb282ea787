"""Screening a sample of a raster for class codes and background values."""

from collections.abc import Sequence

import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.geo.points import Points
from isdm_gis.geo.raster.mosaic import Mosaic
from isdm_gis.geo.zonal.tiles import to_pixels

SAMPLE_WINDOW_COUNT = 16
SAMPLE_WINDOW_SIDE = 48
MAX_CLASSES = 300
# A measured quantity takes more values than this; a legend seldom has more.
SMALL_LEGEND_SIZE = 24
MAX_LEGEND_SIZE = 100
MAX_CODE = 999
# The National Land Cover Database's classes, and the background of older and newer releases.
NLCD_CLASSES = {11, 12, 21, 22, 23, 24, 31, 41, 42, 43, 51, 52, 71, 72, 73, 74, 81, 82, 90, 95}
NLCD_CLASSES |= {32, 33, 61, 83, 84, 85, 91, 92}  # of 1992 only
NLCD_BACKGROUND = (0, 250)


def sample_windows(mosaics: list[Mosaic], points: Points) -> list[np.ma.MaskedArray]:
    """A few small windows, spread over those `points` that lie on the rasters."""
    windows = []
    for mosaic in mosaics:
        x, y = to_pixels(mosaic, points)
        inside = np.flatnonzero((x >= 0) & (x < mosaic.shape[1]) & (y >= 0) & (y < mosaic.shape[0]))
        # Golden-ratio steps do not line up with the rows of a grid.
        sampled = inside[
            (np.arange(SAMPLE_WINDOW_COUNT if len(inside) else 0) * 0.618 % 1 * len(inside)).astype(
                int
            )
        ]
        corners = (
            np.c_[y[sampled], x[sampled]].astype(int) // SAMPLE_WINDOW_SIDE * SAMPLE_WINDOW_SIDE
        )
        for corner in set(map(tuple, corners.tolist())):
            windows.append(
                mosaic.read(*(slice(start, start + SAMPLE_WINDOW_SIDE) for start in corner))
            )
    return windows


def get_unique_values(windows: list[np.ma.MaskedArray]) -> np.ndarray:
    return np.unique(np.concatenate([np.empty(0, np.uint8), *(w.compressed() for w in windows)]))


def is_categorical(codes: np.ndarray, windows: list[np.ma.MaskedArray]) -> bool:
    """Whether `codes`, the distinct values of `windows`, seem to be those of a legend."""
    is_integer = (codes == codes.round()) & (codes >= 0)
    if np.count_nonzero(codes) < 2 or len(codes) > MAX_LEGEND_SIZE or not is_integer.all():
        return False
    pixels = sum(window.count() for window in windows)
    few = len(codes) <= min(SMALL_LEGEND_SIZE, pixels / 8) and codes[-1] <= MAX_CODE
    # A longer legend, such as CORINE's, leaves most numbers in its range unused.
    scattered = len(codes) <= min(3 * SMALL_LEGEND_SIZE, pixels / 25, int(np.ptp(codes)) / 3)
    patchy = len(codes) <= pixels / 25 and _is_patchy(codes, windows)
    return few or scattered or patchy or is_nlcd(set(codes.tolist()))


def _is_patchy(codes: np.ndarray, windows: list[np.ma.MaskedArray]) -> bool:
    """Whether most neighbours are equal, and the others jump. A level amount changes by steps."""
    # Zeros are excluded because continuous values such as tree cover have wide plains of them.
    ranks = [np.where(w.filled(0) == 0, np.nan, np.searchsorted(codes, w.data)) for w in windows]
    steps = np.abs(np.diff(ranks, axis=2))
    equal, by_one, jumps = (steps == 0).sum(), (steps == 1).sum(), (steps > 1).sum()
    return bool(equal > by_one + jumps and jumps > 2 * by_one)


def find_background_codes(codes: set[float], requested: Sequence[int]) -> tuple[int, ...]:
    """The background codes of the legend that the sampled `codes` and `requested` belong to."""
    if not is_nlcd(codes.union(requested)):
        return ()
    background = tuple(code for code in NLCD_BACKGROUND if code not in requested)
    if 0 in background and 0 in codes and codes != {0} and codes <= {0, *requested}:
        raise InputError(
            "holds only the classes asked for and 0, which may be NLCD's background or all other "
            "land. Give nodata = 0 to leave it out of the fraction, or nodata = [] to count it."
        )
    return background


def find_non_nlcd_codes(codes: set[float], requested: Sequence[int]) -> list[int]:
    """The classes requested that look mistyped, where enough `codes` show the legend."""
    if len(codes.difference(NLCD_BACKGROUND)) < 5 or not is_nlcd(codes):
        return []
    return [code for code in requested if code not in {*NLCD_CLASSES, *NLCD_BACKGROUND}]


def check_class_codes(codes: np.ndarray) -> None:
    """Reject to count classes among the distinct values of a measured quantity."""
    if len(codes) > MAX_CLASSES or (codes != codes.round()).any():
        raise InputError(
            f"holds {format_examples(codes)}, but class codes are integers, and at most "
            f"{MAX_CLASSES} different ones. To take its mean, remove classes or "
            "derive, or give each layer a recipe of its own."
        )


def is_nlcd(codes: set[float]) -> bool:
    """Whether these are NLCD's codes. In MODIS's, 0 to 17, the code 0 is a real class."""
    classes = codes.difference(NLCD_BACKGROUND)
    return classes <= NLCD_CLASSES and max(classes, default=0) > 20


def format_examples(values: np.ndarray) -> str:
    return ", ".join(f"{value:g}" for value in values[:12]) + (", ..." if len(values) > 12 else "")
