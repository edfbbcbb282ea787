"""Each likelihood against enumeration of every site's true state."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp
from scipy.stats import binom, poisson

from isdm_gis.inference import likelihood
from isdm_gis.inference.laplace import Density
from isdm_gis.model.data import SourceData
from isdm_gis.model.likelihoods.functions import softplus
from isdm_gis.model.settings import ObservationSettings
from tests.model.models import build_model

SITE_COUNT = 8
SOURCES = {
    "formula": {"detection": "a + I(b**2) + (1 + a | observer)"},
    "effort": {"effort": ["a", "b"], "support": "5km"},
    "false": {"detection": "a", "role": "false-positive"},
    "false_effort": {"effort": ["a", "b"], "role": "false-positive"},
    "plots": {"detection": "perfect"},
    "presences": {"bias": "a + (1 | observer)"},
}
# With classes the design is wide enough to be multiplied by distinct row.
OCCUPANCY = "u + I(u**2) + C(soil) + (1 | route)"
SOIL_COUNT, ROUTE_COUNT, OBSERVER_COUNT = 7, 3, 4


def make_source(name, rng):
    site = np.arange(SITE_COUNT)
    if name != "presences":
        site = rng.permutation(np.r_[site, rng.integers(SITE_COUNT, size=2 * SITE_COUNT)])
    trials = rng.integers(1, 4, len(site))
    visits = pd.DataFrame(rng.uniform(0.2, 3, (len(site), 2)), columns=["a", "b"])
    visits["observer"] = np.arange(len(site)) % OBSERVER_COUNT
    detections = np.where(site == 1, 1, rng.binomial(trials, 0.5) * (site % 2))
    number = list(SOURCES).index(name) * 2 + np.arange(SITE_COUNT) % 3  # sites share design rows
    sites = pd.DataFrame({"u": np.sqrt(number), "soil": number % SOIL_COUNT})
    sites["route"] = rng.permutation(SITE_COUNT) % ROUTE_COUNT
    area = rng.uniform(1, 2, SITE_COUNT) if name == "presences" else None
    settings = ObservationSettings.parse(SOURCES[name])
    return SourceData(name, settings, sites, site, visits, detections, trials, area)


def standardize(values, reference):
    return (values - reference.mean()).to_numpy() / reference.std()


def lookup_levels(model, values, name, table):
    """Each row's level of a random effect. Keys are hashes, so the term orders them."""
    part, label = name.split(".")
    (term,) = (t for t in model.all_predictors[part].indexed_terms if t.label == label)
    keys = term.locate_levels(table).keys[:, 0]
    return values[name][np.searchsorted(model.named_parameters[name].keys, keys)]


def enumerate_states(model, sources, values):
    """The log-likelihood by source, from parameters by name."""
    all_u, result = pd.concat([source.visited.u for source in sources]), {}
    states = np.array(list(product([0, 1], repeat=SITE_COUNT)))
    for source in sources:
        name, sites, visits, y = source.name, source.sites, source.visits, source.detections
        beta, own = values["occupancy.coefficients"], values.get(f"{name}.coefficients")
        logit = np.polyval(beta[2::-1], standardize(sites.u, all_u))
        logit += np.r_[0, beta[3:]][sites.soil] + values.get(f"{name}.occupancy offset", 0)
        psi = expit(logit + lookup_levels(model, values, "occupancy.route", sites))
        a, b = (standardize(column, column) for column in (visits.a, visits.b))
        effort = np.ones(len(visits))
        if name == "plots":
            totals = (np.bincount(source.site, column) for column in (y, source.trials))
            result[name] = binom.logpmf(*totals, psi).sum()
            continue
        if source.settings.effort:
            effort = (visits / visits.mean())[["a", "b"]].to_numpy() @ values[f"{name}.effort"]
            p = 1 - 0.5**effort
        else:
            predictor = own[0] + own[1] * a
            if name != "false":
                predictor += lookup_levels(model, values, f"{name}.observer", visits)
            if name == "formula":
                slopes = lookup_levels(model, values, "formula.a | observer", visits)
                predictor += own[2] * b**2 + slopes * a
            p = expit(predictor)
        if name == "presences":
            exposure = source.area * y.sum() / source.area.sum()
            result[name] = poisson.logpmf(y, -exposure * np.log1p(-psi) * np.exp(predictor)).sum()
            continue
        f = 1 - (1 - values.get(f"{name}.false positive rate", 0)) ** effort
        histories = binom.logpmf(y, source.trials, np.where(states[:, source.site], p, f))
        result[name] = logsumexp(binom.logpmf(states, 1, psi).sum(1) + histories.sum(1))
    return result


class Problem:
    """A model of all SOURCES in chunks of about five records, and a point for each lane."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.sources = [make_source(name, rng) for name in SOURCES]
        self.model = build_model(OCCUPANCY, self.sources)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(likelihood, "VALUES_PER_CHUNK", 0)
            patch.setattr(likelihood, "MIN_RECORDS_PER_CHUNK", 5)
            self.density = Density.from_model(self.model)
        self.slices = self.density.layout.slices
        self.points = rng.normal(0, 0.5, (self.density.lane_count, 1, self.density.layout.size))
        for name, parameter in self.model.named_parameters.items():
            if parameter.prior:  # efforts and false positive rates are positive
                self.points[..., self.slices[name]] = rng.uniform(0.1, 0.25, parameter.size)
        self.constant = sum(c.likelihood.log_constant(c.data).sum() for c in self.model.components)

    def split_point(self, point):
        return {name: point[..., entries] for name, entries in self.slices.items()}

    def compute_total(self, point):
        return sum(enumerate_states(self.model, self.sources, self.split_point(point)).values())


@pytest.mark.parametrize("seed", range(5))
def test_likelihood_equals_enumeration_of_z(seed):
    problem = Problem(seed)
    points, model = problem.points[:4, 0], problem.model
    expected = pd.DataFrame(
        enumerate_states(model, problem.sources, problem.split_point(point)) for point in points
    )
    for component in model.components:
        inputs, data = component.compute_inputs(problem.split_point(points)), component.data
        by_site = component.likelihood.log_prob(inputs, data)
        actual = (by_site + component.likelihood.log_constant(data)).sum(axis=1)
        assert actual == pytest.approx(expected[component.name].to_numpy(), rel=1e-5)
    assert len(problem.density.likelihood.chunks) > 2 * len(SOURCES)
    totals = problem.density.likelihood.evaluate(problem.points)[0][:4, 0] + problem.constant
    assert totals == pytest.approx(expected.sum(axis=1).to_numpy(), rel=1e-5)


def test_gradient_equals_differences_of_the_enumeration():
    problem = Problem(0)
    point, gradient = problem.points[0, 0], problem.density.likelihood.evaluate(problem.points)[1]
    steps = 1e-5 * np.eye(len(point))[problem.density.layout.get_index(*problem.slices)]
    differences = [
        problem.compute_total(point + s) - problem.compute_total(point - s) for s in steps
    ]
    assert steps @ gradient[0, 0] / 1e-5 == pytest.approx(np.array(differences) / 2e-5, abs=1e-3)


def test_indexed_block_gives_the_same_likelihood_as_the_dense_block(monkeypatch):
    def evaluate(problem):
        points = np.zeros_like(problem.points)
        for name, values in dense.split_point(dense.points).items():
            points[..., problem.slices[name]] = values
        value, gradient = problem.density.likelihood.evaluate(points)
        return value, np.dstack([gradient[..., problem.slices[name]] for name in dense.slices])

    dense = Problem(0)
    monkeypatch.setattr("isdm_gis.inference.layout.MAX_DENSE_TERM_LEVELS", 0)
    indexed = Problem(0)
    assert indexed.density.layout.size > indexed.density.layout.dense_size
    for actual, expected in zip(evaluate(indexed), evaluate(dense), strict=True):
        assert actual == pytest.approx(expected, rel=1e-5)


def test_information_equals_differences_of_the_enumeration():
    problem = Problem(0)
    density, point = problem.density, problem.points[0, 0]
    size, rng = density.layout.dense_size, np.random.default_rng(1)

    def compute_total(point):
        values = np.array(density.constrain(np.tile(point, (density.lane_count, 1, 1)))[0])[0, 0]
        is_constrained = np.abs(values - point) > 1e-5  # the others keep their 64 bits
        return problem.compute_total(np.where(is_constrained, values, point))

    bases = [step * np.eye(size)[None] for step in (0.005, -0.005)]  # central differences
    information = np.mean([density.compute_information(point[None, None], b)[0] for b in bases], 0)
    for first, second in 0.02 * rng.normal(size=(20, 2, size)) / np.sqrt(size):
        steps = np.pad([first, second], [(0, 0), (0, len(point) - size)])
        signs = product([1, -1], repeat=2)
        difference = sum(np.prod(s) * compute_total(point + s @ steps) for s in signs) / 4
        expected = pytest.approx(-difference / 0.02**2, abs=1e-3)
        assert first @ information[:size] @ second / 0.02**2 == expected


def test_extreme_parameters_stay_finite():
    density = Problem(0).density
    points = np.multiply.outer([-15, -8, 8, 15] * 4, np.ones((1, density.layout.size)))
    is_bias = density.layout.get_index("presences.coefficients", "presences.observer")
    points[..., is_bias] /= 4  # exp of the bias is a count
    assert np.isfinite(density.evaluate_likelihood(points)[0]).all()


def test_sites_with_equal_covariates_share_a_design_row():
    sites, detections = pd.DataFrame({"u": np.tile([0.0, 1.0, 3.0], 50)}), np.arange(150) % 2
    settings = ObservationSettings()
    source = SourceData("s", settings, sites, np.arange(150), sites, detections, 1 + detections)
    assert build_model("u", [source]).components[0].designs["occupancy"].matrix.shape == (3, 2)


def test_softplus_derivative_equals_autodiff():
    x = jnp.array([-80, -20, -3, -1e-3, 0, 1e-3, 3, 20, 80])
    expected, actual = (jax.vmap(jax.value_and_grad(f))(x) for f in (jax.nn.softplus, softplus))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(softplus(np.asarray(x)), expected[0], rtol=1e-5)
