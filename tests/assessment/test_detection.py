"""The size and power of the score tests of detection, by simulation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import isdm_gis
from isdm_gis.assessment.checks import suggest_spatial_term
from isdm_gis.assessment.detection import run_score_tests
from isdm_gis.model.data import SourceData
from isdm_gis.model.settings import ObservationSettings
from tests.model.models import build_model
from tests.projects import GRID, HEIGHT, PROJECT, survey_table, true_occupancy, write_project
from tests.workflow.test_random_effects import build_training

VISIT_COUNT, OBSERVER_COUNT = 3, 12


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_training(write_project(tmp_path_factory.mktemp("template")))


def simulate_training(template, rng, slope=0.0, observer_sd=0.0, site_count=400, **settings):
    """Detection follows effort, and may follow height and observers. Records are shuffled."""
    sites = pd.DataFrame(rng.normal(size=(site_count, 2)), columns=["height", "rain"])
    site = rng.permutation(np.arange(site_count).repeat(VISIT_COUNT))
    visits = pd.DataFrame({"hours": rng.uniform(0.5, 2, len(site))})
    # Most visits to a site are by its usual observer.
    is_usual = rng.random(len(site)) < 0.7
    observer = np.where(is_usual, site, rng.integers(1000, size=len(site))) % OBSERVER_COUNT
    shift = slope * sites["height"].to_numpy()[site]
    shift += rng.normal(0, observer_sd, OBSERVER_COUNT)[observer]
    hours = visits["hours"].to_numpy()
    p = 1 - 0.5 ** (hours * np.exp(shift)) if "effort" in settings else expit(hours - 1.3 + shift)
    is_occupied = rng.random(site_count) < expit(sites["height"] - sites["rain"] / 2).to_numpy()
    detections, trials = rng.binomial(1, p * is_occupied[site]), np.ones(len(site), int)
    settings = ObservationSettings.parse(settings or {"detection": "hours"})
    source = SourceData("atlas", settings, sites, site, visits, detections, trials)
    sources = [replace(source, observers=pd.Series(observer, name="observer"))]
    return replace(template, sources=sources, model=build_model("height + rain", sources))


def estimate_parameters(model):
    """The maximum likelihood estimate, as one draw."""
    (component,), sizes = model.components, [p.size for p in model.named_parameters.values()]

    def split(points):
        return dict(zip(model.named_parameters, np.hsplit(points, np.cumsum(sizes)), strict=False))

    def evaluate(point):
        points = point + 1e-6 * np.eye(len(point) + 1, len(point), -1)
        inputs = component.compute_inputs(split(points))
        values = -component.likelihood.log_prob(inputs, component.data).mean(axis=1)
        return values[0], (values[1:] - values[0]) / 1e-6

    return split(minimize(evaluate, np.full(sum(sizes), 0.7), jac=True, tol=1e-3).x[None])


def simulate_p_values(template, count, **arguments):
    rng, rows = np.random.default_rng(0), []
    for _ in range(count):
        training = simulate_training(template, rng, **arguments)
        location = np.arange(len(training.sources[0].sites))
        tests = run_score_tests(training, estimate_parameters(training.model), location, rng)
        rows.append({test.term: test.p for test in tests})
    return pd.DataFrame(rows)


@pytest.mark.parametrize("settings", [{}, {"effort": "hours"}])
def test_false_alarm_rate(template, settings):
    p = simulate_p_values(template, 150, **settings)
    assert list(p) == ["height", "rain", "(1 | observer)"]
    assert (p < 0.1).mean().between(0.04, 0.17).all()
    assert (p < 0.01 / 3).any(axis=1).mean() < 0.03


@pytest.mark.parametrize("settings", [{}, {"effort": "hours"}])
@pytest.mark.parametrize(
    ("term", "effect"), [("height", {"slope": 0.6}), ("(1 | observer)", {"observer_sd": 0.9})]
)
def test_power(template, settings, term, effect):
    p = simulate_p_values(template, 25, **effect, **settings)
    assert ((p[term] < 0.01 / 3) & (p.idxmin(axis=1) == term)).mean() >= 0.8


def fit_and_list_warnings(directory, detection):
    rng = np.random.default_rng(0)
    keys = f'trials = 4\ndetection = "{detection}"'
    project = write_project(directory, PROJECT.replace("trials = 4", keys))
    cells, observer = rng.choice(GRID.mask.size, 800), rng.integers(20, size=800)
    p = expit((HEIGHT.ravel()[cells] - 580) / 150 + rng.normal(size=20)[observer])
    lark = rng.binomial(4, p * (rng.random(800) < true_occupancy().ravel()[cells]))
    survey_table(cells, rng, lark=lark, Observer=observer).to_csv(directory / "atlas.csv")
    isdm_gis.run_project(project, directory / "out", maps=False)
    summary = json.loads((directory / "out/lark/summary.json").read_text(encoding="utf-8"))
    return summary["checks"]["warnings"]


def test_warnings_name_the_terms_until_they_are_added(tmp_path):
    text = " ".join(fit_and_list_warnings(tmp_path / "plain", "1"))
    assert "Add height to its 'detection' formula." in text
    assert "Add (1 | Observer) to its 'detection' formula." in text
    assert fit_and_list_warnings(tmp_path / "full", "height + (1 | observer)") == []


def test_spatial_advice_names_only_a_missing_term():
    assert "s(x, y)" not in suggest_spatial_term("a + s(y, x)")
    assert "Add a covariate or s(x, y)" in suggest_spatial_term("a + s(x, y, by=a)")
    assert "Add" not in suggest_spatial_term("s(x, y, k=20)")
