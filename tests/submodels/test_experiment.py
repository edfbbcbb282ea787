import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

from isdm_gis.fit.build import make_fit
from isdm_gis.inference.settings import SamplingSettings
from tests.metamodels import edited, prepared
from tests.projects import isdm, write_project

TREATMENTS = pd.DataFrame(
    {
        "rain": [700, 800, 900, 1000, 1100, 1200, 1300, 1400],
        "r": [-0.3, 0.02, 0.2, 0.31, 0.25, 0.19, -0.05, -0.35],
        "se": [0.3, 0.28, 0.3, 0.31, 0.27, 0.3, 0.29, 0.3],
    }
)
SECTION = """
[submodels.watering]
experiment = "watering.csv"
growth = "r"
standard_error = "se"
formula = "rain + I(rain**2)"
at = { height = 600 }
"""


@pytest.fixture
def project(tmp_path):
    path = write_project(tmp_path, sites=150)
    text = path.read_text().replace('"height + rain"', '"height + rain + I(rain**2)"')
    path.write_text(text + SECTION)
    TREATMENTS.to_csv(tmp_path / "watering.csv", index=False)
    return path


def constraint(project):
    """The experiment's log density as a function of the model's logit ψ at the treatments."""
    built = prepared(project)
    model = built.training.model
    component, rows = model.components[-1], built.submodels[0].covariates

    def density(logits):
        coefficients = np.linalg.lstsq(model.predictor.build_matrix(rows).astype(float), logits)[0]
        inputs = component.compute_inputs({"occupancy.coefficients": coefficients})
        return (
            component.likelihood.log_prob(inputs, component.data) @ component.data.sites["weight"]
        )

    return density


def test_the_constraint_means_the_same_with_or_without_standardising(project):
    standardised = constraint(project)
    raw = constraint(edited(project, "[model]", "[model]\nstandardize = false"))
    scaled = (TREATMENTS["rain"].to_numpy() - 1000) / 300
    for curve in (1 - 2 * scaled**2, 0.5 * scaled, 0.3 + scaled - scaled**2):
        assert standardised(curve) < -1
        assert raw(curve) == pytest.approx(standardised(curve), rel=1e-3)


@pytest.mark.parametrize("formula", ["height + rain + I(rain**2)", "height + s(rain)"])
def test_a_heavy_weight_draws_the_model_onto_the_experiment(project, formula):
    heavy = edited(project, "at = {", "weight = 30\nat = {")
    built = prepared(edited(heavy, "height + rain + I(rain**2)", formula))
    fit = make_fit(built.training, SamplingSettings(), 1).fit
    curve = fit.response(rain=TREATMENTS["rain"], at={"height": 600})["occupancy"]
    np.testing.assert_allclose(curve, ndtr(TREATMENTS["r"] / TREATMENTS["se"]), atol=0.12)
    own = built.submodels[0].curve.coefficients.mean(axis=(0, 1))
    in_own_units = expit(np.polyval(own[::-1], TREATMENTS["rain"]))
    np.testing.assert_allclose(in_own_units, built.submodels[0].occupancy(TREATMENTS)[0], atol=0.02)


def test_covariates_computed_from_a_varied_one_follow_it(project):
    ratio = edited(project, "[sources", 'wetness = { expression = "rain / height" }\n[sources')
    ratio = edited(ratio, '"height + rain + I(rain**2)"', '"wetness + I(wetness**2)"')
    (built,) = prepared(ratio).submodels
    np.testing.assert_allclose(built.covariates["wetness"], TREATMENTS["rain"] / 600)
    result = isdm("check", edited(ratio, "at = { height = 600 }", ""))
    assert result.exit_code == 2
    assert "at = { height" in result.stderr


def test_other_covariates_are_held_at_their_means(project):
    built = prepared(edited(project, "at = { height = 600 }", ""))
    mean = built.naive.sources[0].sites["height"].mean()
    np.testing.assert_allclose(built.submodels[0].covariates["height"], mean)


def test_the_table_can_come_from_a_spreadsheet_or_give_probabilities(project, tmp_path):
    clean = prepared(project).submodels[0].curve.probability
    typed = TREATMENTS.rename(columns=str.upper).to_csv(sep=";", decimal=",", index=False)
    (tmp_path / "watering.csv").write_bytes(
        (typed + "\n").replace("\n", "\r\n").encode("utf-8-sig")
    )
    np.testing.assert_array_equal(prepared(project).submodels[0].curve.probability, clean)
    TREATMENTS.assign(p=clean).to_csv(tmp_path / "watering.csv", index=False)
    given = edited(project, 'growth = "r"\nstandard_error = "se"', 'probability = "p"')
    np.testing.assert_allclose(prepared(given).submodels[0].curve.probability, clean)


@pytest.mark.parametrize(
    ("table", "change", "told"),
    [
        (TREATMENTS.replace(0.28, 0), None, ["watering.csv, line 3", "se is '0", "above 0"]),
        (TREATMENTS.replace(0.28, -0.28), None, ["line 3", "above 0"]),
        (TREATMENTS.replace(0.02, np.nan), None, ["line 3", "r is blank"]),
        (TREATMENTS[:3], None, ["3 treatments are too few"]),
        (TREATMENTS.drop(columns="se"), None, ["no column 'se'"]),
        (
            TREATMENTS.assign(p=55),
            ('growth = "r"\nstandard_error = "se"', 'probability = "p"'),
            ["line 2", "percentages"],
        ),
        (TREATMENTS, ('standard_error = "se"', ""), ["'growth' and 'standard_error'"]),
        (TREATMENTS, ("height = 600", "hieght = 600"), ["'hieght'", "Did you mean 'height'"]),
        (TREATMENTS, ("height = 600", 'height = "high"'), ["must be a number"]),
        (TREATMENTS, ("height = 600", "rain = 600"), ["varies 'rain'"]),
        (TREATMENTS, ('formula = "rain + I(rain**2)"', 'formula = "r"'), ["not a covariate"]),
        (TREATMENTS, ('formula = "rain + I(rain**2)"', 'formula = "s(rain)"'), ["cannot hold s()"]),
    ],
)
def test_bad_input_is_named(project, tmp_path, table, change, told):
    table.to_csv(tmp_path / "watering.csv", index=False)
    result = isdm("check", edited(project, *change) if change else project)
    assert result.exit_code == 2
    assert all(words in result.stderr for words in told), result.stderr
