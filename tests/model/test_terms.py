"""The priors of temporal and spatial terms, and prediction with random effects."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import norm

from isdm_gis import InputError
from isdm_gis.model.prediction import Levels, PredictorDraws
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.terms.lattice import LatticeField
from tests.model.models import fit_predictor

DRAW_COUNT = 4000
STANDARD_NORMALS = norm.ppf((np.arange(200_000) + 0.5) / 200_000)


@pytest.mark.parametrize("rho", [-0.9, 0.0, 0.4, 0.95])
def test_ar1_covariance(rho):
    (term,) = fit_predictor("ar1(year) - 1", pd.DataFrame({"year": [2010, 2011, 2018]})).terms
    years = np.arange(2010, 2024)  # with gaps and five years of forecast
    columns = np.empty((len(years), term.column_count))
    term.fill_columns(pd.DataFrame({"year": years}), columns)
    factor = columns * term.get_parameters(TermOptions())[0].compute_sd([1.5, np.array(rho)])
    expected = 1.5**2 * rho ** np.abs(years - years[:, None])
    assert factor @ factor.T == pytest.approx(expected, abs=1e-6)


def make_prior_field(surveys, spacing=2.0):
    """One lattice with an SD of 1, whose nodes near `surveys` have stored draws."""
    term = LatticeField(label="s(x, y)[2 km]", spacing=spacing)
    keys = np.unique(term.locate_levels(surveys).keys)
    values = np.random.default_rng(0).standard_normal((len(keys), DRAW_COUNT), np.float32)
    return PredictorDraws(
        fit_predictor("1", surveys).replace_terms([term]),
        np.zeros((0, DRAW_COUNT), np.float32),
        {term.sd_name: np.ones(DRAW_COUNT, np.float32)},
        {term.label: Levels(keys, values)},
    )


@pytest.mark.parametrize("offset", [0, 18, 300, -5000])
def test_lattice_is_stationary_among_and_beyond_the_surveys(offset):
    rng = np.random.default_rng(0)
    field = make_prior_field(pd.DataFrame(rng.uniform(0, 40, (2000, 2)), columns=["x", "y"]))
    starts = pd.DataFrame(rng.uniform(5, 25, (200, 2)) + offset, columns=["x", "y"])
    first = field.predict(starts).compute_mean()
    assert first.var(axis=1).mean() == pytest.approx(1, abs=0.03)
    assert first.std(axis=1) == pytest.approx(1, abs=0.13)
    # The autocorrelation of a quadratic B-spline is the quintic one: 66, 26, 1, 0 at whole lags.
    for lag, expected in enumerate(np.array([26, 1, 0, 0]) / 66, start=1):
        second = field.predict(starts.assign(x=starts.x + 2 * lag)).compute_mean()
        assert (first * second).mean() == pytest.approx(expected, abs=0.02)


def test_correlation_of_a_basis_field_decays_beyond_the_surveys():
    surveys = pd.DataFrame(np.random.default_rng(0).uniform(0, 40, (99, 2)), columns=["x", "y"])
    term = fit_predictor("s(x, y, k=30)", surveys).terms[-1]
    hyperparameters = {f"{term.label}[sd]": np.ones(DRAW_COUNT), f"{term.label}[km]": [13.0]}
    distances = np.array([0, 5, 13, 26, 80])
    table = pd.DataFrame({"x": 100.0 + distances, "y": 20.0})
    weights, draws = term.predict_exterior(table, hyperparameters, "")
    scaled = np.sqrt(3) * distances / 13
    matern = (1 + scaled) * np.exp(-scaled)
    assert np.corrcoef(weights @ draws)[0] == pytest.approx(matern, abs=0.12)


def test_a_distant_source_keeps_the_fine_lattices():
    rng = np.random.default_rng(0)
    valley = pd.DataFrame(rng.uniform(0, 7, (370, 2)), columns=["x", "y"])
    both = pd.concat([valley, valley[:80] + 40])
    spacings = [
        {term.spacing for term in fit_predictor("s(x, y)", table).indexed_terms}
        for table in (valley, both)
    ]
    assert spacings[0] < spacings[1]


@pytest.mark.parametrize("sd", [0.1, 0.5, 1, 1.5, 2, 3, 3.5, 5, 8, 15])
def test_prediction_integrates_over_random_effects(sd):
    """Against stratified Monte Carlo, with a relative tolerance that holds in the tails."""
    table = pd.DataFrame({"u": np.linspace(-14, 14, 29), "route": np.arange(29) % 3})
    predictor = fit_predictor("u + (1 | route)", table, standardize=False)
    draws = PredictorDraws(
        predictor,
        np.array([[0, 0], [1, 1]], np.float32),
        {"sd(route)": np.array([sd, sd / 2], np.float32)},
        {"route": Levels(predictor.collect_keys(table)["route"], np.ones((3, 2), np.float32))},
    )
    actual = draws.predict(table[["u"]]).compute_probability()
    for draw, scale in enumerate([sd, sd / 2]):
        expected = expit(table[["u"]].to_numpy() + scale * STANDARD_NORMALS).mean(axis=1)
        assert actual[:, draw] == pytest.approx(expected, abs=0.002)
        assert actual[:, draw] == pytest.approx(expected, rel=0.02)
    seen = draws.predict(table).compute_probability()[:, 0]
    assert seen == pytest.approx(expit(table["u"] + 1), abs=1e-6)


def test_random_slopes_add_their_variance():
    table = pd.DataFrame({"u": [-3.0, 0.0, 20.0], "route": [1, 2, 3]})
    predictor = fit_predictor("u + (1 + u | route)", table, standardize=False)
    levels = Levels(np.zeros(0, np.int64), np.zeros((0, 1), np.float32))
    draws = PredictorDraws(
        predictor,
        np.full((2, 1), [[-3], [0]], np.float32),
        {"sd(route)": np.array([0.6]), "sd(u | route)": np.array([0.4])},
        dict.fromkeys(["route", "u | route"], levels),
    )
    sd, prediction = np.hypot(0.6, 0.4 * table[["u"]].to_numpy()), draws.predict(table)
    assert prediction.compute_sd() == pytest.approx(sd)
    expected = expit(-3 + sd * STANDARD_NORMALS).mean(axis=1)
    assert prediction.compute_probability()[:, 0] == pytest.approx(expected, abs=0.002)


def test_level_limit():
    table = pd.DataFrame({"observer": np.arange(100_001)})
    assert fit_predictor("(1 | observer)", table[1:]).indexed_terms
    with pytest.raises(InputError, match=r"100,001 level.* 2 to 100,000"):
        fit_predictor("(1 | observer)", table)
