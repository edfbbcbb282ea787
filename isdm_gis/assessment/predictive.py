"""What the posterior predicts of records: held-out ones, and replicates of those that it saw."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from isdm_gis.core.parallel import make_slices, map_parallel
from isdm_gis.fit.build import Fitted
from isdm_gis.fit.fit import Fit
from isdm_gis.model.abundance import LOG_DISPERSION
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.formula import YEAR
from isdm_gis.model.joint import DETECTION, Component, get_offset_name
from isdm_gis.model.likelihoods import Likelihood
from isdm_gis.model.likelihoods.base import Inputs
from isdm_gis.model.settings import ABUNDANCE
from isdm_gis.modeling.dynamics import History
from isdm_gis.modeling.pointwise import VALUES_PER_BLOCK, DrawBudget

PREDICTION_DRAWS = 1000
MIN_REMOVAL_DETECTIONS = 5
REPLICATION_BUDGET = DrawBudget(4e6, 100, 1000)


def predict_detected(fit: Fit, source: SourceData, history: History | None = None) -> np.ndarray:
    """The probability of at least one detection, as (draw, record), for records not in the fit.

    A random effect takes a level's posterior if training saw it, and its prior if not. A dynamic
    model needs the sites' `history`.
    """
    blocks = _iterate_inputs(fit, source, history)
    return np.hstack([own.predict_detected(inputs, data) for own, inputs, data in blocks])


def predict_counts(fit: Fit, source: SourceData) -> dict[str, np.ndarray]:
    """By held-out record: `count`, `count_predicted` and `count_log_score`, NaN with no count.

    Some detections lack a count, which no zero does, so predictions are given that it has one.
    """
    if not fit.metadata.has_abundance or source.counts is None:
        return {}
    means, log_probs, detected = [], [], []
    for likelihood, inputs, data in _iterate_inputs(fit, source, None):
        means.append(likelihood.predict_mean(inputs, data).mean(axis=0, dtype=float))
        log_prob = likelihood.log_prob(inputs, data) + likelihood.log_constant(data)
        log_probs.append(logsumexp(log_prob, axis=0) - np.log(len(log_prob)))
        detected.append(likelihood.predict_detected(inputs, data).mean(axis=0, dtype=float))
    fraction, is_counted = source.uncounted_fraction, ~np.isnan(source.counts)
    has_count = np.where(is_counted & (fraction < 1), 1 - fraction * np.hstack(detected), np.nan)
    factor = np.where(source.counts > 0, 1 - fraction, 1) / has_count
    return {
        "count": np.where(np.isnan(has_count), np.nan, source.counts),
        "count_predicted": np.hstack(means) * (1 - fraction) / has_count,
        "count_log_score": np.hstack(log_probs) + np.log(factor),
    }


def _iterate_inputs(
    fit: Fit, source: SourceData, history: History | None
) -> Iterator[tuple[Likelihood, Inputs, Observations]]:
    """The likelihood with its arguments, for blocks of records."""
    observation, rng = fit.metadata.sources[source.name].observation, np.random.default_rng(0)
    state = fit.get_state(thin=False).thin(PREDICTION_DRAWS)
    own = observation.predictor and fit.get_draws(source.name).thin(PREDICTION_DRAWS)
    chosen = np.linspace(0, fit.get_draws().draw_count - 1, state.draw_count).astype(int)
    scalars = {term: values[chosen, None] for term, values in fit.get_terms(source.name).items()}
    part = fit.metadata.state
    scalars |= {n: v[chosen, None] for n, v in fit.get_terms(part).items() if n == LOG_DISPERSION}
    for rows in make_slices(len(source.site), 8 * VALUES_PER_BLOCK // state.draw_count):
        # Each record is a site of its own.
        records = source.take_records(rows)
        sites = source.sites.iloc[records.site]
        if history:
            get_rows = partial(history.get_rows, records.site)
            occupancy = state.predict(get_rows, sites[YEAR].to_numpy())
        else:
            occupancy = state.predict(lambda _, sites=sites: sites, None)  # type: ignore[misc]
        records = replace(records, sites=sites, site=np.arange(len(sites)))
        offset = scalars.get(get_offset_name(part), 0)
        inputs = scalars | {part: occupancy.draw(rng).T + offset}
        if own:
            inputs[DETECTION] = own.predict(records.visits).draw(rng).T
        likelihood = observation.likelihood.to_single_year()
        yield likelihood, inputs, likelihood.build_data(records)


def replicate_sources(fitted: Fitted, rng: np.random.Generator) -> tuple[list[dict], np.ndarray]:
    """Statistics of real and replicated data, and each survey site's residual with its variance."""
    draws, rows, residuals = REPLICATION_BUDGET.select_draws(fitted), [], []
    size = VALUES_PER_BLOCK // len(next(iter(draws.values()))) + 1
    for source in fitted.training.model.sources:
        likelihood = fitted.training.model.observation[source.name].likelihood
        visit_count = _find_removal_visits(source.data)
        blocks = source.split_sites(size)
        jobs = zip(blocks, rng.spawn(len(blocks)), strict=True)
        replicate = partial(_replicate_sites, source, likelihood, draws, visit_count)
        statistics, by_block = zip(*map_parallel(replicate, list(jobs)), strict=True)
        for name, real in _compute_statistics(likelihood, source.data, visit_count).items():
            replicated = sum(block.get(name, 0) for block in statistics)
            rows.append(_compare_statistic(source.name, name, real, np.asarray(replicated)))
        if likelihood.has_absences:
            residuals += by_block
    return rows, np.hstack(residuals)


def _find_removal_visits(data: Observations) -> int | None:
    """If surveys stop at the first detection, the number of visits that they would have had."""
    if data.site is None or "trials" not in data.records or data.records["trials"].max() > 1:
        return None
    counts, is_detected = np.bincount(data.site), data.sites["total"] > 0
    if is_detected.sum() < MIN_REMOVAL_DETECTIONS or is_detected.all():
        return None
    planned = int(np.median(counts[~is_detected]))
    is_last = data.outcome[counts.cumsum() - 1].sum() == data.outcome.sum()
    return planned if is_last and (counts[is_detected] < planned).any() else None


def _replicate_sites(
    source: Component,
    likelihood: Likelihood,
    draws: Mapping[str, np.ndarray],
    visit_count: int | None,
    job: tuple[np.ndarray, np.random.Generator],
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Statistics by draw, and each site's residual and its variance."""
    sites, rng = job
    block = source.take(sites)
    if visit_count:
        # The visits that a detection cut short are made, in the conditions of the last one.
        counts = np.bincount(block.data.record_site)
        missing = np.where(block.data.sites["total"] > 0, visit_count - counts, 0).clip(0)
        repeats = 1 + np.bincount(counts.cumsum() - 1, missing).astype(int)
        records = np.arange(len(repeats)).repeat(repeats)
        block = block.take(np.arange(len(sites)), records, block.data.record_site[records])
    inputs = block.compute_inputs(draws)
    replicates = block.data.replace_outcome(likelihood.simulate(inputs, block.data, rng))
    statistics, total = (
        _compute_statistics(likelihood, replicates, visit_count),
        block.data.sites["total"],
    )
    if likelihood.state == ABUNDANCE and not visit_count:  # a common species is always detected
        roots = np.sqrt(replicates.sites["total"], dtype=float)
        variance = roots.var(axis=0) + 1 / len(roots)
        return statistics, np.array([np.sqrt(total) - roots.mean(axis=0), variance])
    few = {name: values[:: len(values) // 100 + 1] for name, values in inputs.items()}
    probability = likelihood.predict_detected(few, block.data).mean(axis=0)
    probability = probability.astype(float).clip(1e-6, 1 - 1e-6)
    return statistics, np.array([(total > 0) - probability, probability * (1 - probability)])


def _compute_statistics(
    likelihood: Likelihood, data: Observations, visit_count: int | None
) -> dict[str, np.ndarray]:
    if not visit_count:
        return likelihood.compute_statistics(data)
    # Only what a survey that stops at its first detection would show.
    first = np.searchsorted(data.record_site, np.arange(data.site_count))
    return {
        "sites with a detection": (data.sites["total"] > 0).sum(axis=-1),
        "sites detected at the first visit": (data.outcome[..., first] > 0).sum(axis=-1),
    }


def _compare_statistic(source: str, statistic: str, real: Any, replicated: np.ndarray) -> dict:
    return {
        "source": source,
        "statistic": statistic,
        "observed": int(real),
        "expected": float(replicated.mean()),
        "sd": float(replicated.std()),
        "p": float((replicated > real).mean() + (replicated == real).mean() / 2),
    }
