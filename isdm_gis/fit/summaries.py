"""Posterior means, SDs and 95% intervals of the state, its change, and coefficients."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from isdm_gis.core.parallel import make_slices, map_distributed
from isdm_gis.core.progress import track_progress
from isdm_gis.inference.diagnostics import Diagnostics
from isdm_gis.model.settings import ABUNDANCE, OCCUPANCY
from isdm_gis.model.state import AnyPrediction, compute_draws

SUFFIXES = ("", "_sd", "_lower", "_upper")
CHANGE_NAMES = {OCCUPANCY: "change", ABUNDANCE: "abundance_change"}
INTERVAL = (0.025, 0.975)
ROWS_PER_TILE = 4096
VALUES_PER_TILE = 2**22
VALUES_PER_BLOCK = 2**17  # a block of draws stays in the processor's cache


def name_statistics[Value](name: str, statistics: Iterable[Value]) -> dict[str, Value]:
    """From values in the order of SUFFIXES."""
    return {name + suffix: value for suffix, value in zip(SUFFIXES, statistics, strict=True)}


def list_layer_names(quantities: Sequence[str], *, has_baseline: bool = False) -> list[str]:
    """The rows of `summarize_tile`."""
    changes = [CHANGE_NAMES[name] for name in quantities] if has_baseline else []
    return [name + suffix for name in (*quantities, *changes) for suffix in SUFFIXES]


def summarize_rows(
    predict: Callable[[slice], AnyPrediction],
    row_count: int,
    quantities: Sequence[str] = (OCCUPANCY,),
) -> np.ndarray:
    """Shape (layers, rows), in the order of `list_layer_names`. `predict` takes some rows."""
    layer_count = len(quantities) * len(SUFFIXES)
    return compute_by_tile(
        lambda tile: summarize_tile(predict(tile), None, quantities), layer_count, row_count
    )


def compute_by_tile(
    compute_tile: Callable[[slice], np.ndarray], layer_count: int, row_count: int
) -> np.ndarray:
    """Shape (layers, rows), from a function that gives some of the rows."""
    out = np.empty((layer_count, row_count), np.float32)
    tiles = make_slices(row_count, ROWS_PER_TILE)
    with track_progress("Mapping", row_count) as progress, threadpool_limits(1, "blas"):
        for tile, values in zip(tiles, map_distributed(compute_tile, tiles), strict=True):
            out[:, tile] = values
            progress.advance(values.shape[1])
    return out


def summarize_tile(
    prediction: AnyPrediction,
    baseline: AnyPrediction | None = None,
    quantities: Sequence[str] = (OCCUPANCY,),
) -> np.ndarray:
    """Four rows a quantity. With `baseline`, four more for each one's change, draw by draw."""
    shape = 1 if baseline is None else 2, len(quantities), len(SUFFIXES), len(prediction)
    out = np.empty(shape, np.float32)
    for block in make_slices(len(prediction), max(VALUES_PER_BLOCK // prediction.draw_count, 16)):
        for index, quantity in enumerate(quantities):
            values = compute_draws(prediction, quantity, block)
            if baseline is not None:
                change = values - compute_draws(baseline, quantity, block)
                out[1, index, :, block] = summaries(change)
            out[0, index, :, block] = summaries(values)
    return np.concatenate(np.concatenate(out))


def summaries(values: np.ndarray) -> np.ndarray:
    """The rows of SUFFIXES, from (quantity, draw), which is overwritten."""
    # A vectorised sort is several times faster than the partition behind np.quantile.
    values.sort(axis=1)
    count, limits = values.shape[1], []
    for share in INTERVAL:
        below, fraction = divmod(share * (count - 1), 1)
        low, high = values[:, int(below)], values[:, int(below) + 1]
        limits.append(low + fraction * (high - low))
    mean = values.mean(axis=1)
    values -= mean[:, None]
    return np.array([mean, np.sqrt(np.vecdot(values, values) / (count - 1)), *limits])


def coefficient_table(part: str, terms: Sequence[str], values: np.ndarray) -> pd.DataFrame:
    """From `values` as (chain, draw, term)."""
    lower, median, upper = np.quantile(values, [INTERVAL[0], 0.5, INTERVAL[1]], axis=(0, 1))
    diagnostics = Diagnostics.from_draws(values)
    columns = {
        "part": part,
        "term": terms,
        "mean": values.mean(axis=(0, 1)),
        "sd": values.std(axis=(0, 1), ddof=1),
        "lower": lower,
        "median": median,
        "upper": upper,
        "ess": diagnostics.bulk_ess.round(),
        "r_hat": diagnostics.r_hat,
    }
    return pd.DataFrame(columns)
