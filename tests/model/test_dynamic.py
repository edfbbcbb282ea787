"""The forward algorithm against enumeration, and the dynamic state against direct simulation."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import binom

from isdm_gis.model.data import Observations
from isdm_gis.model.formula import parse_formula
from isdm_gis.model.likelihoods.dynamic import DynamicOccupancy, DynamicPerfectDetection
from isdm_gis.model.prediction import Levels, PredictorDraws
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import DYNAMIC_PARTS, FALSE_POSITIVE_RATE
from isdm_gis.model.state import StateDraws
from isdm_gis.model.terms.base import TermOptions

LOCATION_COUNT, YEAR_COUNT, FALSE_RATE = 6, 5, 0.07
SITE_COUNT = LOCATION_COUNT * YEAR_COUNT
LIKELIHOODS = {
    "imperfect": DynamicOccupancy(year_count=YEAR_COUNT),
    "false positives": DynamicOccupancy(year_count=YEAR_COUNT, has_false_positives=True),
    "perfect": DynamicPerfectDetection(year_count=YEAR_COUNT),
}


def make_case(kind, scale=1.5):
    """Inputs and observations with uneven visits and missed years."""
    rng, is_perfect = np.random.default_rng(0), kind == "perfect"
    site = np.arange(SITE_COUNT).repeat(1 if is_perfect else rng.integers(1, 4, SITE_COUNT))
    trials = rng.integers(1, 2 if is_perfect else 4, len(site))
    trials *= (rng.random(SITE_COUNT) > 0.25)[site]
    data = Observations.from_records(site, rng.binomial(trials, 0.25), trials=trials)
    inputs = {part: rng.normal(0, scale, SITE_COUNT) for part in DYNAMIC_PARTS}
    inputs |= {"detection": rng.normal(0, scale, len(site))}
    return inputs | {FALSE_POSITIVE_RATE: np.array([FALSE_RATE])}, data


def enumerate_log_likelihoods(kind, inputs, data):
    """By location, summed over all 2^years sequences of states."""
    rates = {
        "imperfect": (0, expit(inputs["detection"])),
        "false positives": (FALSE_RATE, expit(inputs["detection"])),
        "perfect": (0, 1),
    }[kind]
    emissions = [
        np.multiply.reduceat(
            binom.pmf(data.outcome.astype(int), data.records["trials"].astype(int), rate),
            np.searchsorted(data.record_site, np.arange(SITE_COUNT)),
        ).reshape(-1, YEAR_COUNT)
        for rate in rates
    ]
    initial, gain, loss = (inputs[part].reshape(-1, YEAR_COUNT) for part in DYNAMIC_PARTS)
    total = 0
    for states in product((0, 1), repeat=YEAR_COUNT):
        probability, logit = 1, initial[:, 0]
        for year, state in enumerate(states):
            probability = (
                probability * expit(logit if state else -logit) * emissions[state][:, year]
            )
            logit = -loss[:, year] if state else gain[:, year]
        total = total + probability
    return np.log(total)


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.parametrize("scale", [1.5, 8])
@pytest.mark.parametrize("convert", [np.asarray, jnp.float32], ids=["numpy", "jax"])
def test_forward_algorithm_equals_enumeration(kind, scale, convert):
    (inputs, data), likelihood = make_case(kind, scale), LIKELIHOODS[kind]
    actual = likelihood.log_prob(jax.tree.map(convert, inputs), data)
    actual = np.reshape(actual + likelihood.log_constant(data), (-1, YEAR_COUNT)).sum(axis=1)
    np.testing.assert_allclose(actual, enumerate_log_likelihoods(kind, inputs, data), rtol=2e-5)


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_gradient_equals_finite_differences_of_enumeration(kind):
    inputs, data = make_case(kind)
    gradient = jax.grad(lambda values: LIKELIHOODS[kind].log_prob(values, data).sum())(
        jax.tree.map(jnp.float32, inputs)
    )
    baseline, rng = enumerate_log_likelihoods(kind, inputs, data).sum(), np.random.default_rng(1)
    for name in (*DYNAMIC_PARTS, "detection"):
        direction = rng.normal(size=len(inputs[name]))
        shifted = inputs | {name: inputs[name] + 1e-6 * direction}
        expected = (enumerate_log_likelihoods(kind, shifted, data).sum() - baseline) / 1e-6
        assert float(gradient[name] @ direction) == pytest.approx(expected, abs=1e-3)


def test_gradient_is_finite_at_extreme_logits():
    inputs, data = make_case("imperfect", scale=60)
    gradient = jax.grad(lambda values: LIKELIHOODS["imperfect"].log_prob(values, data).sum())(
        jax.tree.map(jnp.float32, inputs)
    )
    assert all(np.isfinite(values).all() for values in gradient.values())


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_simulation_has_the_predicted_means(kind):
    (inputs, data), likelihood = make_case(kind), LIKELIHOODS[kind]
    repeated = {name: np.tile(values, (20_000, 1)) for name, values in inputs.items()}
    outcomes = likelihood.simulate(repeated, data, np.random.default_rng(0))
    np.testing.assert_allclose(outcomes.mean(0), likelihood.predict_mean(inputs, data), atol=0.04)
    is_detected = data.sum_by_site(outcomes) > 0
    expected = likelihood.predict_detected(inputs, data)
    np.testing.assert_allclose(is_detected.mean(0), expected, atol=0.015)


def test_trajectory_is_averaged_over_persistent_site_effects():
    intercepts, sd, draw_count = (0.5, -1.5, -2.0), 1.5, 400
    table = pd.DataFrame({"site": ["a", "b"]})
    predictor = LinearPredictor.fit(parse_formula("(1 | site)"), table, TermOptions())
    (term,) = predictor.indexed_terms
    levels = {term.label: Levels(np.zeros(0, np.int64), np.zeros((0, draw_count), np.float32))}
    sds = {term.sd_name: np.full(draw_count, sd, np.float32)}
    parts = {
        part: PredictorDraws(predictor, np.full((1, draw_count), value, np.float32), sds, levels)
        for part, value in zip(DYNAMIC_PARTS, intercepts, strict=True)
    }
    actual = StateDraws(parts, range(2001, 2011)).predict(lambda year: table, 2010)
    effects = np.random.default_rng(0).normal(0, sd, (3, 400_000))
    occupancy, gain, loss = expit(np.array(intercepts)[:, None] + effects)
    for _ in range(9):
        occupancy = occupancy * (1 - loss) + (1 - occupancy) * gain
    assert actual.compute_probability().mean() == pytest.approx(occupancy.mean(), abs=0.005)
