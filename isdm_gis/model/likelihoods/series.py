"""The sum over N of an N-mixture likelihood, at the sites where it has no closed form.

Each term follows from the last by their ratio. The bound on N is not fixed: the sum runs until the
rest is negligible at the current parameters, or for MAX_TERM_COUNT terms.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from isdm_gis.model.data import Observations
from isdm_gis.model.likelihoods.overlaps import IS_FINITE, LOG_RATIOS
from isdm_gis.model.parameters import Array

MAX_TERM_COUNT = 5000
# Of the rest of the sum, relative to the sum, by the item size of the floats.
TOLERANCES = {4: 1e-6, 8: 1e-13}
MAX_LOG_MISS = -1e-30
MAX_LOG_RATIO = 40.0  # beside a larger ratio the earlier terms vanish, and float32 may overflow


class Series(NamedTuple):
    """The terms are P(N) ∏ P(record | N), from N = `start`, where `is_needed`.

    With `counts` y, and `detections` d that have no count, a term is proportional to
    rate^N ∏(1 + iα) / N! × ∏ N! / (N - y)! × ∏ (1 - miss^N)^d. Unless `is_infinite`, the sum is
    instead over the individuals found, as `overlaps` describes.
    """

    data: Observations
    counts: Array
    detections: Array
    start: Array
    is_needed: Array
    is_infinite: Array

    @classmethod
    def from_data(cls, data: Observations) -> Series:
        """A site with only one count above 0, or only one detection, has a closed form."""
        xp = data.outcome.__array_namespace__()
        counts = data.outcome * data.records["is_counted"]
        detections = data.outcome - counts
        is_needed = data.sum_by_site(xp.minimum(counts, 1) + detections) > 1
        start = xp.maximum(data.max_by_site(counts), is_needed)
        is_infinite = is_needed & ~data.sites[IS_FINITE] if IS_FINITE in data.sites else is_needed
        return cls(data, counts, detections, start, is_needed, is_infinite)


class _State(NamedTuple):
    """`means` are derivatives of `log_sum`, which are means over the terms so far."""

    term_count: Array
    is_open: Array  # by site: the rest is not yet negligible
    log_sum: Array  # less the first term's log, apart from its detections
    weight: Array  # of the last term in the sum
    hit: Array  # by record, 1 - miss^N
    log_hits: Array  # the last term's factor for its detections
    rising_slope: Array  # the last term's derivative by α
    means: dict[str, Array]


def sum_series(
    series: Series, log_rate: Array, alpha: Array | None, log_miss: Array
) -> tuple[Array, Array]:
    """By site, the log of the sum and whether it stopped at the bound. Both are 0 if not needed."""
    if not isinstance(log_rate, np.ndarray):
        log_sum, is_open = _define_sum()(series, log_rate, alpha, log_miss)
        return log_sum, is_open > 0
    log_sum, is_open = np.zeros_like(log_rate), np.zeros(log_rate.shape, bool)
    needed = series.is_needed.reshape(-1, series.data.site_count).any(axis=0)
    if len(sites := np.flatnonzero(needed)):
        records, site = series.data.find_records(sites)
        subset = Series.from_data(series.data.take(sites, records, site))
        arguments = subset, log_rate[..., sites], alpha, log_miss[..., records]
        state = _run_loop(*arguments, (), subset.detections.any(), _loop_in_python)
        log_sum[..., sites], is_open[..., sites] = state.log_sum, state.is_open
    return np.where(series.is_needed, log_sum, 0), is_open


def _run_loop(
    series: Series,
    log_rate: Array,
    alpha: Array | None,
    log_miss: Array,
    derivatives: tuple[str, ...],
    has_detections: bool,
    while_loop: Callable[..., _State],
) -> _State:
    xp, data = log_rate.__array_namespace__(), series.data
    tolerance, zeros = TOLERANCES[log_rate.dtype.itemsize], xp.zeros_like(log_rate)
    start = xp.asarray(series.start, dtype=log_rate.dtype)
    start_by_record = data.expand_to_records(start)
    log_miss = xp.minimum(log_miss, MAX_LOG_MISS)
    probability = -xp.expm1(log_miss) if has_detections else 0.0

    def evaluate_detections(number: Array, hit: Array) -> tuple[Array, Array]:
        """Their log probability by site, and its derivative by each record's `log_miss`."""
        if not has_detections:
            return 0.0, 0.0
        log_hits = data.sum_by_site(series.detections * xp.log(hit))
        return log_hits, series.detections * number * (1 - 1 / hit) if derivatives else 0.0

    def add_term(state: _State) -> _State:
        offset = xp.asarray(state.term_count, dtype=log_rate.dtype)
        number, number_by_record = start + offset, start_by_record + offset
        hit = state.hit + probability * (1 - state.hit) if has_detections else 0.0
        log_hits, miss_slope = evaluate_detections(number_by_record, hit)
        log_choices = data.sum_by_site(xp.log1p(series.counts / (number_by_record - series.counts)))
        log_factor = log_choices - xp.log(number)
        if (table := data.sites.get(LOG_RATIOS)) is not None:
            row = xp.asarray(table)[xp.minimum(state.term_count, len(table)) - 1]
            log_factor = xp.where(series.is_infinite, log_factor, row)
        log_ratio = log_rate + log_factor + (log_hits - state.log_hits)
        ratio = limit = xp.exp(clipped := xp.minimum(log_ratio, MAX_LOG_RATIO))
        rising_slope = state.rising_slope
        if alpha is not None:
            ratio = ratio * (factor := 1 + (number - 1) * alpha)
            limit = xp.maximum(ratio, final_ratio)
            rising_slope = rising_slope + (number - 1) / factor if derivatives else 0.0
        growth = 1 + state.weight * ratio
        weight, means = state.weight * ratio / growth, dict(state.means)
        for name, value in {"rate": offset, "alpha": rising_slope, "miss": miss_slope}.items():
            if name in means and (name != "miss" or has_detections):
                share = data.expand_to_records(weight) if name == "miss" else weight
                means[name] = means[name] + share * (value - means[name])
        # No later ratio exceeds `limit`, so a geometric series bounds the rest.
        is_open = series.is_needed & (weight * limit > tolerance * (1 - limit))
        log_sum = state.log_sum + xp.log(growth) + (log_ratio - clipped)
        return _State(
            state.term_count + 1, is_open, log_sum, weight, hit, log_hits, rising_slope, means
        )

    final_ratio = 0.0 if alpha is None else xp.exp(log_rate) * alpha * series.is_infinite
    hit = -xp.expm1(xp.maximum(start_by_record, 1) * log_miss) if has_detections else 0.0
    log_hits, miss_slope = evaluate_detections(start_by_record, hit)
    means = {"rate": zeros, "alpha": zeros, "miss": xp.zeros_like(log_miss) + miss_slope}
    first = _State(
        term_count=1,
        is_open=xp.broadcast_to(series.is_needed, zeros.shape),
        log_sum=zeros + log_hits,
        weight=zeros + 1,
        hit=hit,
        log_hits=log_hits,
        rising_slope=zeros if derivatives else 0.0,
        means={name: means[name] for name in derivatives},
    )
    return while_loop(lambda s: s.is_open.any() & (s.term_count < MAX_TERM_COUNT), add_term, first)


def _loop_in_python(
    condition: Callable[[_State], bool], body: Callable[[_State], _State], state: _State
) -> _State:
    while condition(state):
        state = body(state)
    return state


@cache
def _define_sum() -> Callable[..., tuple[Array, Array]]:
    """JAX cannot differentiate a loop of unknown length in reverse, so the loop finds slopes."""
    import jax
    import jax.numpy as jnp

    def evaluate(series: Series, log_rate: Array, alpha: Array, log_miss: Array) -> tuple:
        names = ("rate", "miss") if alpha is None else ("rate", "miss", "alpha")

        def run(*, has_detections: bool) -> tuple:
            arguments = series, log_rate, alpha, log_miss, names, has_detections
            state = _run_loop(*arguments, jax.lax.while_loop)
            return state.log_sum, state.is_open.astype(log_rate.dtype), state.means

        branches = (partial(run, has_detections=value) for value in (True, False))
        log_sum, is_open, means = jax.lax.cond(series.detections.any(), *branches)
        return (jnp.where(series.is_needed, log_sum, 0), is_open), means

    def differentiate(primals: tuple, tangents: tuple) -> tuple:
        (series, *_), (_, rate, alpha, miss) = primals, tangents
        results, means = evaluate(*primals)
        change = means["rate"] * rate + series.data.sum_by_site(means["miss"] * miss)
        change = change if alpha is None else change + means["alpha"] * alpha
        return results, (jnp.where(series.is_needed, change, 0), jnp.zeros_like(change))

    function = jax.custom_jvp(lambda *arguments: evaluate(*arguments)[0])
    function.defjvp(differentiate)
    return function
