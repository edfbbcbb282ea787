import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from scipy.stats import norm

from isdm_gis.assessment.checks import NEIGHBOURS, morans_i
from isdm_gis.assessment.loo import leave_one_out, smoothed


def normal_mean(values, draws=2000):
    """Log-likelihoods as (draw, value), for a unit normal whose mean has a flat prior."""
    means = np.random.default_rng(0).normal(values.mean(), len(values) ** -0.5, (draws, 1))
    return norm.logpdf(values, means)


def test_pareto_smoothing_is_that_of_arviz():
    # The tail is then a whole 150 draws. ArviZ rounds its length down, and isdm up.
    log_likelihood = normal_mean(np.r_[np.random.default_rng(1).normal(size=20), 9], 2500).T
    weights, shape = array_stats.psislw(log_likelihood)
    left_out, our_shape = smoothed(log_likelihood)
    assert our_shape == pytest.approx(shape, abs=1e-6)
    assert left_out == pytest.approx(logsumexp(weights + log_likelihood, axis=1), abs=1e-6)


def test_loo_is_what_refitting_gives():
    values = np.random.default_rng(2).normal(size=60)
    others = (values.sum() - values) / 59
    exact = norm.logpdf(values, others, np.sqrt(1 + 1 / 59))
    found = leave_one_out(np.split(normal_mean(values, 4000), 80))
    assert found["elpd"] == pytest.approx(exact.sum(), abs=0.1)
    assert found["elpd_se"] == pytest.approx(np.sqrt(60 * exact.var()), rel=0.02)
    assert found["effective_parameters"] == pytest.approx(values.var(), rel=0.1)
    assert found["unreliable_places"] == 0


def test_a_place_that_sways_the_fit_is_counted():
    values = np.r_[np.random.default_rng(3).normal(size=20), 30]
    assert leave_one_out([normal_mean(values)])["unreliable_places"] == 1


def test_morans_i_and_its_p_value_are_those_of_permutation():
    rng = np.random.default_rng(4)
    points = rng.random((300, 2))
    residuals = rng.normal(size=300) + 0.3 * np.sin(8 * points[:, 0])
    weights = np.isin(cdist(points, points).argsort().argsort(), range(1, NEIGHBOURS + 1))
    z = (residuals - residuals.mean()) / residuals.std()
    shuffled = np.vstack([z, rng.permuted(np.tile(z, (10_000, 1)), axis=1)])
    real, *by_chance = (shuffled @ weights * shuffled).sum(axis=1) / weights.sum()
    found = morans_i(points, residuals)
    assert found["morans_i"] == pytest.approx(real)
    score = (real - np.mean(by_chance)) / np.std(by_chance)
    assert norm.isf(found["p"]) == pytest.approx(score, abs=0.08)
    assert morans_i(points[:10], residuals[:10]) is None
