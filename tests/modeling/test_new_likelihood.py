"""A likelihood defined here with public names only, then fitted, validated and reported."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import poisson, zscore

import isdm_gis
from isdm_gis.model.likelihoods import LIKELIHOODS
from tests.projects import GRID, HEIGHT, PROJECT, RAIN, survey_table, true_occupancy, write_project

RATE = 1.5


class ZeroInflatedPoisson(isdm_gis.Likelihood):
    """A record's count is Poisson(rate) at an occupied site, and 0 at another."""

    kind: str = "zero-inflated-poisson"

    def get_parameters(self):
        return [isdm_gis.Parameter("rate", ["rate"], prior=isdm_gis.Prior("Uniform", (0.0, 10.0)))]

    def fit_predictor(self, source, options):
        return None

    def build_data(self, source):
        return isdm_gis.Observations.from_records(source.site, source.counts, trials=source.trials)

    def separates_detection(self, source):
        return True

    def log_prob(self, inputs, data):
        logit, rate = inputs["occupancy"], inputs["rate"]
        xp = logit.__array_namespace__()
        log_odds = logit + data.sum_by_site(data.outcome * xp.log(rate) - rate)
        mixture = xp.where(data.sites["total"] > 0, log_odds, xp.logaddexp(0.0, log_odds))
        return mixture - xp.logaddexp(0.0, logit)

    def predict_mean(self, inputs, data):
        return data.expand_to_records(expit(inputs["occupancy"])) * inputs["rate"]

    def simulate(self, inputs, data, rng):
        is_occupied = rng.random(inputs["occupancy"].shape) < expit(inputs["occupancy"])
        return rng.poisson(data.expand_to_records(is_occupied) * inputs["rate"])


def estimate_occupancy(cells, counts):
    """The maximum-likelihood map, computed independently with SciPy."""
    matrix = np.column_stack([np.ones(HEIGHT.size), zscore(HEIGHT.ravel()), zscore(RAIN.ravel())])

    def compute_deviance(point):
        occupancy = expit(matrix[cells] @ point[1:])
        present = occupancy * poisson.pmf(counts, np.exp(point[0]))
        return -2 * np.log(present + (1 - occupancy) * (counts == 0)).sum()

    return expit(matrix @ minimize(compute_deviance, np.zeros(4)).x[1:]).reshape(GRID.shape)


@pytest.fixture
def project(tmp_path):
    keys = 'counts = "lark"\nlikelihood = "zero-inflated-poisson"'
    text = PROJECT.replace('detections = "{species}"\ntrials = 4', keys)
    path, rng = (
        write_project(tmp_path, text + "[validation]\nholdout = 0.3\n"),
        np.random.default_rng(0),
    )
    cells = rng.choice(GRID.mask.size, 1000, replace=False)
    is_occupied = rng.random(len(cells)) < true_occupancy().ravel()[cells]
    table = survey_table(cells, rng, lark=rng.poisson(RATE * is_occupied))
    table.to_csv(tmp_path / "atlas.csv", index=False)
    isdm_gis.register_likelihood(ZeroInflatedPoisson)
    yield path, estimate_occupancy(cells, table["lark"].to_numpy())
    del LIKELIHOODS["zero-inflated-poisson"]


def test_a_registered_likelihood_is_fitted_validated_and_reported(project, tmp_path):
    project, expected = project
    output = tmp_path / "results"
    isdm_gis.run_project(project, output)
    fit = isdm_gis.load_fit(output / "lark/fit.nc")
    rate = fit.coefficients().set_index("term").loc["rate"]
    assert abs(rate["mean"] - RATE) < 3 * rate["sd"] < 0.3
    assert np.abs(fit.predict()["occupancy"] - expected).max() < 0.02
    assert pd.read_csv(output / "validation.csv")["auc"].item() > 0.65
    page = (output / "lark/report.html").read_text(encoding="utf-8")
    assert "Calibrated on held-out" in page
    assert "sites with a detection" in page
