"""What a fit with random effects and a lattice field predicts, stores and withholds."""

import numpy as np
import pandas as pd
import pytest
from pyproj import CRS
from scipy.special import expit

import isdm_gis
from isdm_gis import InputError
from isdm_gis.core.progress import collect_notices
from isdm_gis.fit.build import make_fit
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.inference.diagnostics import Convergence
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.prediction import PredictorDraws
from isdm_gis.model.terms.lattice import PUBLIC_SPACING
from tests.projects import (
    COLUMN,
    GRID,
    HEIGHT,
    PROJECT,
    ROW,
    survey_table,
    write_layer,
    write_project,
)
from tests.workflow.test_random_effects import build_training

FORMULA = "height + soil + s(x, y) + (1 | site) + (1 | route)"
ISOLATED_CELL = 20 * GRID.shape[1] + 46
RARE_OBSERVER = "observer of one site"


def make_surveys():
    """400 sites in the western 25 km, and one far to the east with a detection at every trial."""
    rng = np.random.default_rng(0)
    cells = np.r_[rng.choice(np.flatnonzero(COLUMN < 25), 400, replace=False), ISOLATED_CELL]
    logit = (HEIGHT - 580) / 150 + 2.5 * np.sin(ROW / 2) * np.cos(COLUMN / 2)
    detections = rng.binomial(4, 0.6 * (rng.random(len(cells)) < expit(logit.ravel()[cells])))
    table = survey_table(cells, rng, lark=detections, height=HEIGHT.ravel()[cells])
    table["site"] = [f"secret site {number}" for number in range(len(cells))]
    table["route"] = rng.choice(["1.1", "1.10", "2"], len(cells))
    table["observer"] = rng.choice(["a", "b", "c"], len(cells))
    table["soil"] = (ROW.ravel()[cells] // 5) % 2 + 1
    table.loc[len(cells) - 1, ["lark", "observer"]] = 4, RARE_OBSERVER
    return table


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("indexed")
    text = PROJECT.replace("height + rain", FORMULA)
    text = text.replace("trials = 4", 'trials = 4\ndetection = "(1 | observer)"')
    soil = 'soil = { raster = "soil.tif", derive = "majority" }\n'
    write_project(directory, text.replace("[covariates]\n", "[covariates]\n" + soil))
    write_layer(directory / "soil.tif", (ROW // 5) % 2 + 1.0)
    make_surveys().to_csv(directory / "atlas.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def fits(directory):
    """The fit in memory, with every level's draws, and the fit as it was saved."""
    with pytest.MonkeyPatch.context() as patch:
        # Storage and prediction take any draws, so a short run is enough.
        patch.setattr(Convergence, "failures", [])
        training = build_training(directory / "project.toml")
        fitted = make_fit(training, SamplingSettings(max_draws=1280), 1)
        fitted.fit.save(directory / "fit.nc")
        yield fitted, isdm_gis.load_fit(directory / "fit.nc")


@pytest.fixture(scope="module")
def stack(fits):
    return fits[0].training.extractor.stack


def to_kilometres(fit, table):
    points = Points(table.longitude.to_numpy(), table.latitude.to_numpy(), LONGITUDE_LATITUDE)
    kilometres = points.to_metres(CRS(fit.metadata.projected_crs)) / 1000
    return pd.DataFrame(kilometres, columns=["x", "y"])


def test_saved_fit_predicts_what_the_unsaved_one_does(fits, stack):
    fitted, saved = fits
    assert saved.predict(stack).equals(fitted.fit.predict(stack))
    table = make_surveys().drop(columns="site")
    difference = saved.predict_table(table) - fitted.fit.predict_table(table)
    assert difference["occupancy"].abs().max() < 0.005


def test_stored_levels_give_the_map_of_the_sampled_ones(fits):
    fitted, saved = fits
    model, sites = fitted.training.model, fitted.training.visited.drop(columns=["site", "route"])
    parameters = model.parameters["occupancy"]
    sampled = PredictorDraws.from_draws("occupancy", model.predictor, parameters, fitted.draws)
    expected, actual = (
        draws.predict(sites[:-1]).compute_probability() for draws in (sampled, saved.get_draws())
    )
    assert np.abs(actual.mean(axis=1) - expected.mean(axis=1)).mean() < 0.005
    assert actual.std(axis=1).mean() == pytest.approx(expected.std(axis=1).mean(), rel=0.02)


def test_crops_and_tiles_give_the_same_map(fits, stack, monkeypatch):
    saved, window = fits[1], {"x": slice(17, 43), "y": slice(5, 22)}
    expected = saved.predict(stack).isel(window)
    monkeypatch.setattr("isdm_gis.fit.summaries.ROWS_PER_TILE", 37)
    actual = saved.predict(stack.isel(window))
    for name in ("occupancy", "occupancy_sd", "occupancy_lower"):
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_fit_has_no_fine_node_near_an_isolated_record(fits):
    saved = fits[1]
    kilometres = to_kilometres(saved, make_surveys())
    fields = [t for t in saved.metadata.predictor.indexed_terms if t.is_spatial]
    assert min(term.spacing for term in fields) <= 2
    for term in (term for term in fields if term.spacing < PUBLIC_SPACING):
        keys = term.locate_levels(kilometres).keys
        (stored,) = (levels.keys for levels in saved.data.levels if levels.label == term.label)
        assert np.isin(stored, keys[:-1]).all()


def test_map_has_no_peak_at_an_isolated_record(fits, stack):
    """Cells of equal covariates, within 3 km of it. Only the coarse lattices may differ."""
    flat = stack.assign(height=stack.height * 0 + 580, soil=stack.soil * 0 + 1)
    maps = fits[1].predict(flat).isel(y=slice(17, 24), x=slice(43, 50))
    for name in ("occupancy", "occupancy_sd"):
        values = maps[name].to_numpy()
        ring = np.r_[values[0], values[-1], values[:, 0], values[:, -1]]
        assert abs(values[3, 3] - ring.mean()) < 0.015


def test_fit_withholds_rare_levels_and_all_labels(fits, directory):
    counts = {(levels.part, levels.label): len(levels.keys) for levels in fits[1].data.levels}
    assert counts["occupancy", "site"] == 0
    assert counts["occupancy", "route"] == counts["atlas", "observer"] == 3
    content = (directory / "fit.nc").read_bytes()
    assert b"secret site" not in content
    assert RARE_OBSERVER.encode() not in content


def test_unsaved_fit_uses_a_known_sites_level(fits):
    table = make_surveys()
    known, new = (fits[0].fit.predict_table(t) for t in (table, table.drop(columns="site")))
    change = (known - new)["occupancy"].groupby(table["lark"] > 0).mean()
    assert change[False] < 0 < change[True]


def test_table_in_other_units_is_refused(fits):
    table = make_surveys()
    with pytest.raises(InputError, match=r"column 'height' runs from .* same units"):
        fits[1].predict_table(table.assign(height=table["height"] / 1000))


def test_table_with_an_unseen_class_is_refused(fits):
    with pytest.raises(InputError, match="column 'soil' holds '3', which no survey had"):
        fits[1].predict_table(make_surveys().assign(soil=3))


def test_coordinates_in_kilometres_are_reported(fits):
    table = pd.DataFrame({"x": [410.0, 415.0], "y": 4520.0, "height": 600, "soil": 1})
    with collect_notices() as notices:
        result = fits[1].predict_table(table, crs=GRID.crs)
    assert (result["survey_distance_km"] > 4000).all()
    assert "Check the coordinates' units" in notices[-1]
