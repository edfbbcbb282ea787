import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from isdm_gis.fit import summaries
from isdm_gis.fit.extrapolation import SurveyExtent
from isdm_gis.model.prediction import Prediction


def by_numpy(draws):
    return np.array([draws.mean(1), draws.std(1, ddof=1), *np.quantile(draws, [0.025, 0.975], 1)])


@pytest.mark.parametrize("tile", [7, 4096])
def test_summaries_equal_numpys_at_any_tile_size(monkeypatch, tile):
    monkeypatch.setattr(summaries, "ROWS_PER_TILE", tile)
    rng = np.random.default_rng(0)
    draws = rng.normal([1, -2, 30], 0.3, (801, 3))
    now, then = rng.normal(size=(2, 500, 3)).astype(np.float32) ** 3
    coefficients = draws.T.astype(np.float32)
    found = summaries.summarize_rows(lambda rows: Prediction(now[rows], coefficients), 500)
    assert found == pytest.approx(by_numpy(expit(now @ draws.T)), abs=2e-6)
    change = summaries.summarize_tile(*(Prediction(m, coefficients) for m in (then, now)))[4:]
    assert change == pytest.approx(by_numpy(expit(then @ draws.T) - expit(now @ draws.T)), abs=2e-6)


def test_mess_follows_its_definition():
    # These sites' quantiles are round numbers, which coarsening leaves unchanged.
    sites = pd.DataFrame({"a": np.linspace(0, 128, 80), "b": np.linspace(0, 1024, 80)})
    places = pd.DataFrame({"a": [64, 12.5, -12.8, 64, 128], "b": [512, 512, 512, 1536, 512]})
    found = SurveyExtent.from_sites(sites, "ab", np.zeros((0, 2))).similarity(places)
    assert found == pytest.approx([100, 20, -10, -50, 0])


def test_no_training_site_is_extrapolated():
    sites = pd.DataFrame({"a": np.random.default_rng(0).lognormal(size=5000)})
    assert SurveyExtent.from_sites(sites, "a", np.zeros((0, 2))).similarity(sites).min() >= 0


def test_distance_is_to_a_block_and_not_to_the_survey():
    places = np.array([[11.0, 21.0], [19.0, 29.0], [50.0, 25.0], [23.0, 34.0]])
    for survey in ([12.3, 24.5], [18.8, 20.1]):
        surveyed = SurveyExtent.from_sites(pd.DataFrame(), [], np.array([survey]))
        assert surveyed.make_distance_function()(places).tolist() == [0, 0, 30, 5]
