from functools import partial

import arviz
import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.special import expit

from isdm_gis.inference import sampler, surrogate
from isdm_gis.inference.diagnostics import Diagnostics
from isdm_gis.inference.hmc import Chains
from isdm_gis.inference.hyperspace import NO_WARP, HyperSpace
from isdm_gis.inference.laplace import Density, find_mode
from isdm_gis.inference.preconditioner import Preconditioner
from isdm_gis.inference.sampler import sample
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.data import SourceData
from isdm_gis.model.numpyro_model import run_model
from isdm_gis.model.settings import ObservationSettings
from tests.model.models import build_model


def build_smooth_model(site_count=300, formula="s(u, k=5) + s(x, y, k=5)"):
    rng = np.random.default_rng(3)
    table = pd.DataFrame(rng.uniform(0, 50, (site_count, 4)), columns=["u", "x", "y", "hours"])
    is_occupied = rng.random(site_count) < expit(1.5 * np.sin(table.u / 8) + (table.x - 25) / 25)
    detections = rng.binomial(3, is_occupied * (1 - 0.5 ** (table.hours / 25)))
    observation, trials = ObservationSettings.parse({"effort": "hours"}), np.full(site_count, 3)
    source = SourceData("s", observation, table, np.arange(site_count), table, detections, trials)
    return build_model(formula, [source])


def build_random_effect_model(site_count=300):
    """The routes join the dense block, and the 140 observers form the indexed block."""
    rng, site = np.random.default_rng(4), np.arange(site_count).repeat(3)
    sites = pd.DataFrame({"u": rng.normal(size=site_count), "route": np.arange(site_count) % 20})
    visits = pd.DataFrame({"observer": rng.permutation(len(site)) % 140})
    is_occupied = rng.random(site_count) < expit(sites.u + rng.normal(size=20)[sites.route])
    p = is_occupied.to_numpy()[site] * expit(0.5 + rng.normal(size=140)[visits.observer])
    observation = ObservationSettings.parse({"detection": "(1 | observer)"})
    trials = np.full(len(site), 2)
    source = SourceData("s", observation, sites, site, visits, rng.binomial(trials, p), trials)
    return build_model("u + (1 | route)", [source])


def stack_draws(model, draws):
    """Shape (chain, draw, quantity). Of an indexed term, only the first ten levels."""
    names = [*model.named_parameters, *model.named_hyperparameters]
    columns = [np.reshape(draws[name], (*draws[name].shape[:2], -1))[..., :10] for name in names]
    return np.concatenate(columns, axis=-1)


def assert_same_distribution(actual, expected):
    """Every parameter's mean and quartiles agree within 4.5 Monte Carlo errors."""
    quartiles = np.quantile(expected, [0.25, 0.75], axis=(0, 1))
    for measure in (lambda x: x, lambda x: x < quartiles[0], lambda x: x < quartiles[1]):
        pair = [measure(draws).astype(float) for draws in (actual, expected)]
        errors = [arviz.mcse(draws) for draws in pair]
        difference = pair[0].mean(axis=(0, 1)) - pair[1].mean(axis=(0, 1))
        assert np.abs(difference / np.hypot(*errors)).max() < 4.5


@pytest.mark.parametrize(
    ("build", "nuts_draws"), [(build_smooth_model, 12_000), (build_random_effect_model, 3000)]
)
def test_the_sampler_agrees_with_stock_nuts(build, nuts_draws):
    # Built twice, because JAX remembers the precision in which it first saw an array.
    model, copy = build(), build()
    kernel = NUTS(partial(run_model, model), target_accept_prob=0.95)
    nuts = MCMC(kernel, num_warmup=600, num_samples=nuts_draws, progress_bar=False)
    nuts.run(jax.random.key(0))
    posterior = sample(copy, lambda d: [stack_draws(copy, d)], SamplingSettings(ess=4000), seed=1)
    assert posterior.convergence.is_met
    expected = stack_draws(model, nuts.get_samples(group_by_chain=True))
    assert_same_distribution(stack_draws(copy, posterior.draws), expected)


@pytest.mark.parametrize("build", [build_smooth_model, build_random_effect_model])
def test_whiten_inverts_transform(build):
    density, rng = Density.from_model(build()), np.random.default_rng(0)
    approximation, point, centre = find_mode(density)
    spread = approximation.compute_hyperparameter_covariance(centre)
    hyperspace = HyperSpace.from_moments(centre, spread, np.resize([1.0, NO_WARP], len(centre)))
    preconditioner = Preconditioner.from_approximation(approximation, hyperspace)
    position = rng.standard_normal((density.lane_count, point.size + len(centre)), np.float32)
    chains = Chains(density, rng)
    chains.restart(preconditioner, position)
    assert preconditioner.whiten(approximation, chains.state) == pytest.approx(position, abs=1e-3)

    for _ in range(5):
        chains.advance()
        chains.record()
    before = chains.point
    chains.refine()
    assert np.abs(chains.point.position - before.position).max() > 0.05
    assert chains.point.values == pytest.approx(before.values, abs=1e-3)
    assert chains.point.hyperparameters == pytest.approx(before.hyperparameters, rel=1e-3)


def draw_posterior(model, ess):
    posterior = sample(model, lambda d: [stack_draws(model, d)], SamplingSettings(ess=ess), seed=1)
    assert posterior.convergence.is_met
    statistics = posterior.statistics
    return stack_draws(model, posterior.draws), statistics.refusals / max(statistics.checks, 1)


def test_a_poor_surrogate_does_not_change_the_posterior(monkeypatch):
    model = build_smooth_model(formula="u + I(u**2) + x")
    expected, _ = draw_posterior(model, 6000)

    def build_biased_surrogate(density, *_):
        size = density.layout.size
        slope = np.pad(0.2 / expected.std(axis=(0, 1)), (0, size - expected.shape[-1]))
        return surrogate.Surrogate(
            density.likelihood, np.zeros(size), slope, np.zeros((size, size))
        )

    monkeypatch.setattr(sampler, "build_surrogate", build_biased_surrogate)
    actual, refused_fraction = draw_posterior(model, 3000)
    assert refused_fraction > 0.1
    assert_same_distribution(actual, expected)


def test_many_sites_use_a_surrogate_and_give_the_exact_posterior(monkeypatch):
    model = build_smooth_model(15_000, "s(u, k=5) + x")
    actual, refused_fraction = draw_posterior(model, 1000)
    assert 0 < refused_fraction < 0.2
    monkeypatch.setattr(surrogate, "MIN_RECORDS", 10**9)
    assert_same_distribution(actual, draw_posterior(model, 1000)[0])


def test_diagnostics_agree_with_arviz():
    rng = np.random.default_rng(0)
    draws = rng.standard_t(4, (4, 1000, 4))
    for step in range(1, 1000):
        draws[:, step] += [0, 0.5, 0.9, -0.2] * draws[:, step - 1]
    draws[0, :, 1] += 0.5
    diagnostics = Diagnostics.from_draws(draws)
    assert diagnostics.r_hat == pytest.approx(arviz.rhat(draws), abs=1e-4)
    assert diagnostics.bulk_ess == pytest.approx(arviz.ess(draws), rel=0.05)
    tail = arviz.ess(draws, method="tail", prob=(0.05, 0.95))
    assert diagnostics.tail_ess == pytest.approx(tail, rel=0.05)


def test_chains_that_never_move_are_not_converged():
    diagnostics = Diagnostics.from_draws(np.ones((4, 100, 1)))
    assert diagnostics.r_hat[0] > 1.01
    assert diagnostics.bulk_ess[0] == 0
