"""Detection of nodata, both tagged values and untagged sentinels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from isdm_gis.core.errors import InputError

# Numbers that programs write for "no data".
SENTINELS = (
    *(offset - 10**digits for digits in range(2, 10) for offset in (1, 0.1, 0.01)),  # -99, -99.9
    *(10**digits - offset for digits in range(4, 10) for offset in (1, 0.1, 0.01)),
    *(sign * 10.0**digits for digits in range(9, 19) for sign in (-1, 1)),
    *(999.9, -9998, -9997, -8888, -88888, -7777, -128),
    *(step - 2**bits for bits in (15, 31) for step in (0, 1, 2)),
    *(2**bits - step for bits in (15, 16, 31, 32) for step in (1, 2, 3)),
)
BYTE_SENTINELS = (127, 250, 251, 252, 253, 254, 255)
# No measurement is this large, while 1e20 and 3.4e38 are usual sentinels.
MIN_HUGE_SENTINEL = 1e19


class NodataRule(NamedTuple):
    """How to treat raw values that a file does not tag as nodata."""

    nodata_values: tuple[float, ...] = ()  # these are nodata too
    reject_sentinels: bool = True  # whether a usual sentinel is rejected
    byte_sentinels: tuple[int, ...] = BYTE_SENTINELS

    @classmethod
    def from_nodata(cls, nodata: tuple[float, ...] | None) -> NodataRule:
        """From a recipe's `nodata`, where an empty list says that every value is real."""
        return cls(nodata or (), reject_sentinels=nodata != ())

    def filler_among(self, values: np.ndarray) -> np.number | None:
        """The lowest or the highest of `values`, if it is a usual sentinel that stands apart."""
        for extreme in (values.min(), values.max()) if values.size else ():
            if abs(float(extreme)) >= MIN_HUGE_SENTINEL or self._is_sentinel(extreme, values):
                return extreme
        return None

    def validate_sentinels(self, values: np.ndarray) -> None:
        if self.reject_sentinels and (sentinel := self.filler_among(values)) is not None:
            huge = abs(float(sentinel)) >= MIN_HUGE_SENTINEL
            formatted = f"{sentinel:.2g}" if huge else f"{float(str(sentinel)):.10g}"
            raise InputError(
                f"holds the value {formatted}, which usually means no data, but the file does not "
                f"tag it so. Give nodata = {formatted} (in a list with any others), or nodata = [] "
                "if every value is real."
            )

    def _is_sentinel(self, extreme: np.number, values: np.ndarray) -> bool:
        is_byte = values.dtype == np.uint8
        sentinels = self.byte_sentinels if is_byte else SENTINELS
        if not any(abs(float(extreme) / sentinel - 1) < 1e-7 for sentinel in sentinels):
            return False
        # True depths may reach -999, and true codes 254, but then others come close.
        others = values[values != extreme].astype(float)
        others = others[~np.isin(others, sentinels)]
        # Beside a small sentinel, even the top of a percentage is not close.
        tolerance = 0.2 if extreme == 127 else 0.55 if abs(float(extreme)) < 256 else 0.05
        return not (np.abs(others / float(extreme) - 1) < tolerance).any()


def find_nodata(raw: np.ndarray, nodata_values: Iterable[float | None]) -> np.ndarray:
    """Where `raw` is one of `nodata_values` or not finite. Returns `nomask` if there is none."""
    low, high = float(raw.min()), float(raw.max())
    is_nodata = np.ma.nomask if np.isfinite([low, high]).all() else ~np.isfinite(raw)
    for nodata_value in nodata_values:
        if nodata_value is None or np.isnan(nodata_value):
            continue
        if abs(nodata_value) >= MIN_HUGE_SENTINEL:
            # People and headers round these: -3.4e38 stands for -3.4028235e38 too.
            if not max(-low, high) < MIN_HUGE_SENTINEL:
                is_nodata = is_nodata | (
                    raw >= MIN_HUGE_SENTINEL if nodata_value > 0 else raw <= -MIN_HUGE_SENTINEL
                )
        elif not (nodata_value < low - 1 or nodata_value > high + 1):
            is_integer = raw.dtype.kind != "f" and float(nodata_value).is_integer()
            is_nodata = is_nodata | (raw == (int(nodata_value) if is_integer else nodata_value))
    return is_nodata if is_nodata.any() else np.ma.nomask  # type: ignore[return-value]
