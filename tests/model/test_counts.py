"""The abundance likelihoods against enumeration of N with SciPy's distributions."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp, softmax

from isdm_gis.model.abundance import LOG_DISPERSION
from isdm_gis.model.data import SourceData
from isdm_gis.model.likelihoods.counts import NMixture, PerfectCounts
from isdm_gis.model.prediction import AbundancePrediction
from isdm_gis.model.settings import ObservationSettings

X = np.nan
COUNTS = [[0], [7], [X], [0, 0, 0], [0, 4, 0], [0, X], [1, 1], [41, 30, 38], [X, X, 0], [3, X, 1]]
COUNTS += [[1000, 940], [2, 0, 1, 3, 2, 2, 1, 0, 4, 2]]
DETECTIONS = [[(0, 5)], [(1, 5)], [(5, 5)], [(2, 3), (0, 1), (1, 2)], [(1, 1)], [(37, 50)]]
NUMBERS = np.arange(6000)[:, None]


@jax.jit
@jax.grad
def compute_gradients(inputs, data):
    return NMixture().log_prob(inputs, data).sum()


def build_source(histories):
    site = np.repeat(np.arange(len(histories)), list(map(len, histories)))
    values = np.concatenate(histories)
    if values.ndim == 2:
        counts, (detections, trials) = None, values.T
    else:
        counts, detections, trials = values, (values != 0).astype(int), np.ones(len(site), int)
    tables = pd.DataFrame(index=range(len(histories))), site, pd.DataFrame(index=range(len(site)))
    return SourceData("survey", ObservationSettings(), *tables, detections, trials, counts=counts)


def draw_inputs(source, log_dispersion, seed=0):
    rng = np.random.default_rng(seed)
    counts = source.detections if source.counts is None else np.nan_to_num(source.counts)
    level = np.log1p(pd.Series(counts).groupby(source.site).max().to_numpy())
    inputs = {"abundance": rng.normal(level, 0.5), "detection": rng.normal(0, 1, len(counts))}
    return inputs | ({} if log_dispersion is None else {LOG_DISPERSION: np.array([log_dispersion])})


def enumerate_prior(inputs):
    mean = np.exp(inputs["abundance"])
    if LOG_DISPERSION not in inputs:
        return stats.poisson.logpmf(NUMBERS, mean)
    size = np.exp(inputs[LOG_DISPERSION])
    return stats.nbinom.logpmf(NUMBERS, size, size / (size + mean))


def enumerate_log_likelihood(source, inputs):
    p, terms = expit(inputs["detection"]), enumerate_prior(inputs)
    for row, site in enumerate(source.site):
        if source.counts is not None and not np.isnan(source.counts[row]):
            terms[:, site] += stats.binom.logpmf(source.counts[row], NUMBERS[:, 0], p[row])
        else:
            misses, missed = source.trials[row] - source.detections[row], (1 - p[row]) ** NUMBERS
            terms[:, site] += stats.binom.logpmf(
                misses, source.trials[row], missed[:, 0].clip(1e-300)
            )
    return logsumexp(terms, axis=0)


@pytest.mark.parametrize("log_dispersion", [None, -2.0, 1.0, 11.0])
@pytest.mark.parametrize("histories", [COUNTS, DETECTIONS], ids=["counts", "detections"])
def test_likelihood_equals_enumeration(histories, log_dispersion):
    source, likelihood = build_source(histories), NMixture()
    data, inputs = likelihood.build_data(source), draw_inputs(source, log_dispersion)
    data = data._replace(records={name: v.astype(float) for name, v in data.records.items()})
    expected = enumerate_log_likelihood(source, inputs) - likelihood.log_constant(data)
    np.testing.assert_allclose(
        likelihood.log_prob(inputs, data.drop_derived()), expected, atol=1e-6
    )
    # The finite sums take their coefficients from a float32 table.
    np.testing.assert_allclose(likelihood.log_prob(inputs, data), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("histories", "log_dispersion"),
    [(COUNTS, 0.5), (COUNTS, 11.0), (DETECTIONS, None)],
)
def test_float32_gradient_equals_differences_of_enumeration(histories, log_dispersion):
    source, likelihood = build_source(histories), NMixture()
    data, inputs = likelihood.build_data(source), draw_inputs(source, log_dispersion)
    for name, gradient in compute_gradients(inputs, data).items():
        direction = np.random.default_rng(1).normal(size=gradient.shape)
        above, below = (
            enumerate_log_likelihood(source, inputs | {name: inputs[name] + step * direction}).sum()
            for step in (1e-3, -1e-3)
        )
        assert gradient @ direction == pytest.approx((above - below) / 2e-3, rel=1e-3, abs=2e-3)


def test_likelihood_broadcasts_over_lanes_and_species():
    likelihood = NMixture()
    sources = [build_source(h) for h in ([[0, 2], [3, 1, 2]], [[X, X], [0, 0, 0]])]
    by_species = [likelihood.build_data(source).drop_derived() for source in sources]
    data = jax.tree.map(lambda *v: np.stack(v), *by_species)._replace(site=by_species[0].site)
    inputs = [[draw_inputs(s, seed - 1.0, seed) for s in sources] for seed in range(3)]
    expected = [list(map(enumerate_log_likelihood, sources, lane, strict=True)) for lane in inputs]
    stacked = {n: np.array([[each[n] for each in lane] for lane in inputs]) for n in inputs[0][0]}
    for evaluate in (likelihood.log_prob, jax.jit(likelihood.log_prob)):
        actual = evaluate(stacked, data) + likelihood.log_constant(data)
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("log_dispersion", [None, 0.3])
@pytest.mark.parametrize("histories", [[[0], [12], [X], [3, 0]], DETECTIONS])
def test_perfect_detection_equals_the_distribution_of_n(histories, log_dispersion):
    source, likelihood = build_source(histories), PerfectCounts()
    data, inputs = likelihood.build_data(source), draw_inputs(source, log_dispersion)
    prior = enumerate_prior(inputs)[:, source.site]
    expected = stats.binom.logpmf(
        source.trials - source.detections, source.trials, np.exp(prior[0])
    )
    for row, count in enumerate([] if source.counts is None else source.counts):
        expected[row] = expected[row] if np.isnan(count) else prior[int(count), row]
    actual = likelihood.log_prob(inputs, data) + likelihood.log_constant(data)
    np.testing.assert_allclose(actual, np.bincount(source.site, expected), atol=1e-4)


@pytest.mark.parametrize("likelihood", [NMixture(), PerfectCounts()], ids=lambda each: each.kind)
@pytest.mark.parametrize("histories", [[[0, 2], [5, 3]], [[(1, 4)], [(0, 2), (2, 2)]]])
def test_simulated_outcomes_match_the_likelihood(likelihood, histories):
    source, draw_count = build_source(histories), 200_000
    data, inputs = likelihood.build_data(source), draw_inputs(source, 0.5)
    repeated = {name: np.tile(values, (draw_count, 1)) for name, values in inputs.items()}
    outcomes = likelihood.simulate(repeated, data, np.random.default_rng(0))
    np.testing.assert_allclose(outcomes.mean(0), likelihood.predict_mean(inputs, data), rtol=0.02)
    matches = (data.sum_by_site((outcomes != data.outcome).astype(int)) == 0).sum(axis=0)
    expected = draw_count * np.exp(
        likelihood.log_prob(inputs, data) + likelihood.log_constant(data)
    )
    assert (np.abs(matches - expected) < 4 * np.sqrt(expected)).all()


def test_a_sum_that_reaches_its_bound_is_reported():
    likelihood = NMixture()
    data = likelihood.build_data(build_source([[5, X], [5, X], [5, 4]]))
    inputs = {"abundance": np.log([[20, 2e4, 2e4]]), "detection": np.full((1, 6), -8.0)}
    assert likelihood.find_truncated_sites(inputs, data).tolist() == [[False, True, False]]


@pytest.mark.parametrize("sd", [0.3, 1, 2.5])
def test_predictions_average_over_a_random_effect(sd):
    log_means, effects = np.linspace(-4, 3, 15)[:, None], np.linspace(-10, 10, 2001) * sd
    variances = [(np.ones(15), np.full(1, sd**2), None)]
    prediction = AbundancePrediction(log_means, np.ones((1, 1)), variances=variances)
    means, weights = np.exp(log_means + effects), softmax(stats.norm.logpdf(effects, 0, sd))
    np.testing.assert_allclose(prediction.compute_abundance()[:, 0], means @ weights, rtol=1e-5)
    occupancy = stats.poisson.sf(0, means) @ weights
    np.testing.assert_allclose(prediction.compute_probability()[:, 0], occupancy, atol=0.002)


def test_counts_need_no_bound_on_n():
    source, likelihood, numbers = build_source([[41, 30, 38]]), NMixture(), np.arange(500_000)
    inputs = {
        "abundance": np.log([2e4]),
        "detection": np.full(3, -7.0),
        LOG_DISPERSION: np.zeros(1),
    }
    terms = stats.binom.logpmf(source.counts[:, None], numbers, expit(-7)).sum(axis=0)
    expected = logsumexp(terms + stats.nbinom.logpmf(numbers, 1, 1 / (1 + 2e4)))
    data = likelihood.build_data(source)
    actual = likelihood.log_prob(inputs, data) + likelihood.log_constant(data)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
