import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError
from isdm_gis.core.progress import collect_notices
from isdm_gis.model.formula import parse_formula
from isdm_gis.model.predictor import LinearPredictor
from tests.model.models import fit_predictor


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    columns = dict(zip("abxy", rng.uniform(1, 100, (4, 300)), strict=True))
    return pd.DataFrame(columns).assign(soil=rng.choice(["clay", "sand", "silt"], 300), same=3.0)


def test_covariates_are_standardised_before_squaring(table):
    predictor = fit_predictor("a + I(a**2) + a:b", table)
    a, b = ((table[name] - table[name].mean()) / table[name].std() for name in "ab")
    assert predictor.labels == ["Intercept", "a", "I(a**2)", "a:b"]
    assert predictor.build_matrix(table) == pytest.approx(np.c_[a**0, a, a**2, a * b], abs=1e-5)


def test_scaling_and_bases_are_kept_for_new_data(table):
    predictor = fit_predictor("poly(a, 2) + s(b) + soil + s(x, y, k=20)", table)
    stored = LinearPredictor.model_validate_json(predictor.model_dump_json())
    assert np.array_equal(stored.build_matrix(table[:7]), predictor.build_matrix(table)[:7])
    warmer = stored.build_matrix(table.assign(a=table.a + table.a.std()))
    assert warmer[:, 1].mean() == pytest.approx(1, abs=1e-5)


def test_an_unknown_class_gives_no_value(table):
    matrix = fit_predictor("soil", table).build_matrix(
        pd.DataFrame({"soil": ["clay", "silt", "peat"]})
    )
    assert matrix[:2].tolist() == [[1, 0, 0], [1, 0, 1]]
    assert np.isnan(matrix[2]).any()


@pytest.mark.parametrize("jagam", [False, True])
@pytest.mark.parametrize("text", ["s(a)", "s(a, b)", "s(x, y, bs='tp')", "s(x, y, k=100)"])
def test_a_smooth_can_follow_a_curve(table, text, jagam):
    first, last = (table[parse_formula(text).names[end]] for end in (0, -1))
    curve = np.sin(first / 20) + np.cos(last / 30)
    matrix = fit_predictor(text, table, jagam=jagam).build_matrix(table).astype(float)
    assert np.std(curve - matrix @ np.linalg.lstsq(matrix, curve)[0]) < 0.02


def test_the_spatial_field_returns_to_its_prior_far_from_data(table):
    far = pd.DataFrame({"x": [500.0, -900.0], "y": [50.0, 4000.0]})
    predictor = fit_predictor("s(x, y, k=20) - 1", table)
    assert predictor.build_matrix(far) == pytest.approx(np.zeros((2, 20)), abs=1e-6)
    hyperparameters = {"s(x, y, k=20)[sd]": np.full(4000, 2.0), "s(x, y, k=20)[km]": [10.0]}
    weights, draws = predictor.terms[0].predict_exterior(far, hyperparameters, "")
    assert (weights @ draws).std(axis=1) == pytest.approx(2, rel=0.1)
    assert abs(np.corrcoef(weights @ draws)[0, 1]) < 0.1


def test_k_is_lowered_to_the_distinct_values(table):
    with collect_notices() as notices:
        predictor = fit_predictor("s(a)", table.assign(a=table.a // 25))
    assert predictor.column_count == 4
    assert "k is 4" in notices[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a + same", "'same' is 3 in every record"),
        ("a + s(same)", "'same' is 3 in every record"),
        ("a + b + I(a + b)", "repeats"),
        ("log(a - 50)", "undefined"),
        ("s(soil)", "holds text"),
        ("s(a, k=2)", "k is a whole number"),
        ("s(a):b", "interaction"),
        ("psi ~ a", "right of ~"),
        ("a + (1 | same)", "'same' has 1 level"),
        ("C(a)", r"use a random effect: \(1 \| a\)"),
        ("a + 1 | soil", "add a random effect in brackets"),
        ("(1 | soil) + (1 + a | soil)", "'soil' twice"),
        ("(s(a) | soil)", "numeric variables"),
        ("ar1(a)", "whole numbers"),
        ("a +", "cannot be read"),
        ("a + a^2", r"\^ is not arithmetic"),
        ("a + a**2", r"\*\* is not arithmetic"),
        ("a / b", "/ is not arithmetic"),
        ("a - b", "- is not arithmetic"),
        ("I(open('made', 'w'))", "open"),
        ("I(a.real)", "a.real"),
    ],
)
def test_bad_formulas_are_refused_with_the_cause(table, text, cause):
    with pytest.raises(InputError, match=cause):
        fit_predictor(text, table)
