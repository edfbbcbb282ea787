"""Model and Source on the Hubbard Brook Ovenbirds, through our sampler, NumPyro and ArviZ."""

import arviz
import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood

import isdm_gis

# spOccupancy's vignette (Doser et al.): PGOcc medians.
PUBLISHED = {"occupancy": [2.1307, -1.6494, -0.4280], "hubbard": [0.7926, -0.0925, -0.0422, 0.0291]}
# In posterior SDs. The published medians are of 1,000 correlated draws.
TOLERANCE = 0.3
SITE_COUNT, DETECTED_SITE_COUNT = 373, 274


@pytest.fixture(scope="module")
def model(shared):
    frame = pd.read_csv(shared / "data/hubbard_brook/hbef2015.csv")
    source = isdm_gis.Source(frame, detections="OVEN", site="site", detection="day+tod+I(day**2)")
    return isdm_gis.Model("elevation + I(elevation**2)", sources={"hubbard": source}, prior_sd=1.65)


@pytest.fixture(scope="module")
def fit(model):
    return model.fit(seed=1, ess=2000)


@pytest.fixture(scope="module")
def samples(model):
    mcmc = MCMC(NUTS(model.to_numpyro()), num_warmup=500, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc.get_samples()


@pytest.mark.parametrize("part", PUBLISHED)
def test_fit_matches_the_published_medians(fit, part):
    rows = fit.coefficients().query("part == @part")
    assert (np.abs(rows["median"] - PUBLISHED[part]) / rows["sd"]).max() < TOLERANCE


@pytest.mark.parametrize("part", PUBLISHED)
def test_stock_nuts_matches_the_published_medians_and_the_fit(fit, samples, part):
    draws, rows = samples[f"{part}.coefficients"], fit.coefficients().query("part == @part")
    assert (np.abs(np.median(draws, axis=0) - PUBLISHED[part]) / rows["sd"]).max() < TOLERANCE
    np.testing.assert_allclose(draws.std(axis=0), rows["sd"], rtol=0.15)


@pytest.mark.parametrize("keywords", [{}, {"observed": False}])
def test_posterior_predictive_simulates_surveys(model, samples, keywords):
    predictive = Predictive(model.to_numpyro(), {name: v[::10] for name, v in samples.items()})
    histories = np.asarray(predictive(jax.random.key(1), **keywords)["hubbard"])
    assert histories.shape == (300, SITE_COUNT, 3)
    detected_counts = histories.any(axis=2).sum(axis=1)
    assert detected_counts.mean() == pytest.approx(DETECTED_SITE_COUNT, abs=8)
    assert 5 < detected_counts.std() < 15


def test_prior_predictive_simulates_surveys(model):
    histories = Predictive(model.to_numpyro(), num_samples=200)(jax.random.key(1))["hubbard"]
    assert set(np.unique(histories)) == {0, 1}
    assert histories.mean(axis=(1, 2)).std() > 0.1


def test_arviz_reads_the_fit(model, fit, samples):
    tree = fit.to_arviz()
    loo = arviz.loo(tree)
    assert loo.p == pytest.approx(7, abs=2)  # the number of coefficients
    assert not arviz.diagnose(tree, show_diagnostics=False)
    assert not tree["sample_stats"]["diverging"].any()
    expected = log_likelihood(model.to_numpyro(), samples)["hubbard"].sum(axis=1).mean()
    actual = tree["log_likelihood"]["surveys"].sum("location").mean()
    assert float(actual) == pytest.approx(float(expected), abs=0.5)
