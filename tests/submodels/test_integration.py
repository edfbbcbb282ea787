"""Sub-models together with everything else, against a known truth."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from scipy.special import expit

from isdm_gis import load_fit, read_stack, run_project
from isdm_gis.modeling.metamodel import Influence
from tests.metamodels import prepared
from tests.projects import GRID, HEIGHT, PROJECT, RAIN, isdm, survey_table, write_layer

TRUE_LOGIT = 1.5 - ((HEIGHT - 560) / 110) ** 2 - (RAIN - 970) / 250
SURVEYED = HEIGHT < 580
SAMPLE = Path(__file__).parents[2] / "sample_data/metamodel"
TEXT = PROJECT.replace("height + rain", "s(height) + s(rain) + s(x, y, k=20)")
TEXT += """
[sources.ebird]
path = "ebird.csv"
detections = "{species}"
effort = ["duration"]

[submodels.growth]
probability = "growth.tif"
"""


def write_project(folder, raster_logit, seed=0):
    rng = np.random.default_rng(seed)
    write_layer(folder / "height.tif", HEIGHT)
    write_layer(folder / "rain.tif", RAIN)
    write_layer(folder / "growth.tif", expit(raster_logit + rng.normal(0, 0.5, GRID.shape)))

    def visited(count):
        cells = rng.choice(np.flatnonzero(SURVEYED), count)
        return cells, rng.random(count) < expit(TRUE_LOGIT).ravel()[cells]

    cells, present = visited(400)
    atlas = survey_table(cells, rng, lark=rng.binomial(4, 0.4 * present))
    atlas.to_csv(folder / "atlas.csv", index=False)
    (cells, present), minutes = visited(1200), rng.uniform(5, 120, 1200).round()
    seen = rng.binomial(1, present * (1 - 0.5 ** (minutes / 50)))
    survey_table(cells, rng, lark=seen, duration=minutes).to_csv(folder / "ebird.csv", index=False)
    (folder / "project.toml").write_text(TEXT)
    return folder / "project.toml"


def layer(path):
    with rasterio.open(path) as raster:
        return raster.read(1)


def test_a_biased_noisy_raster_helps_beyond_the_surveyed_climate(tmp_path):
    run_project(write_project(tmp_path, 0.8 * TRUE_LOGIT + 0.3), tmp_path / "out")
    folder = tmp_path / "out/lark"
    naive, integrated = (layer(one / "occupancy.tif") for one in (folder / "naive", folder))
    errors = [
        np.sqrt(np.mean((one - expit(TRUE_LOGIT))[~SURVEYED] ** 2)) for one in (naive, integrated)
    ]
    assert errors[1] < 0.5 * errors[0]

    change = layer(folder / "occupancy_sd.tif") - layer(folder / "naive/occupancy_sd.tif")
    np.testing.assert_allclose(layer(folder / "sd_change.tif"), change, atol=1e-6)
    assert change[~SURVEYED].mean() < 0
    apart = layer(tmp_path / "growth.tif") - naive
    np.testing.assert_allclose(layer(folder / "disagreement_growth.tif"), apart, atol=1e-6)
    shares = json.loads((folder / "summary.json").read_text())["information_shares"]
    assert shares.keys() == {"prior", "atlas", "ebird", "growth"}
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["growth"] > shares["atlas"] > 0


def test_a_misleading_raster_is_reported(tmp_path):
    result = isdm("run", write_project(tmp_path, -TRUE_LOGIT), "-o", tmp_path / "out")
    assert result.exit_code == 0
    assert "'growth' conflicts with the surveys" in result.stderr
    summary = json.loads((tmp_path / "out/lark/summary.json").read_text())
    assert summary["submodels"]["growth"]["conflict"]
    with rasterio.open(tmp_path / "out/lark/occupancy.tif") as raster:
        assert raster.tags()["in_conflict"] == "growth"


@pytest.mark.parametrize("seed", range(1, 6))
def test_conflict_is_found_only_where_there_is_one(tmp_path, seed):
    def conflict(raster_logit):
        metamodel = prepared(write_project(tmp_path, raster_logit, seed)).metamodel()
        return Influence(metamodel, np.zeros((0, 0))).conflict("growth")["conflict"]

    assert not conflict(TRUE_LOGIT)
    assert conflict(TRUE_LOGIT + 2 * (RAIN - 970) / 250)


def test_the_sample_gives_every_output_and_recovers_its_future(tmp_path):
    assert isdm("run", SAMPLE / "project.toml", "-o", tmp_path).exit_code == 0
    folder, truth = tmp_path / "frost_oak", layer(SAMPLE / "truth/2080.tif")
    future = folder / "scenarios/2080"
    assert np.abs(layer(future / "occupancy.tif") - truth).mean() < 0.05
    assert np.abs(layer(folder / "naive/scenarios/2080/occupancy.tif") - truth).mean() > 0.3
    figures = {path.stem for path in (folder / "figures").glob("*.png")}
    assert figures == {"response", "surface", "weights", "held_out"}

    # The scenario's raster is in its own fit alone, and that fit gives both dates of the change.
    fit = load_fit(future / "fit.nc")
    assert [*fit.metadata.submodels] == ["watering", "growth_model"]
    assert [*load_fit(folder / "fit.nc").metadata.submodels] == ["watering"]
    change = layer(future / "occupancy.tif") - fit.predict()["occupancy"]
    np.testing.assert_allclose(layer(future / "change.tif"), change, atol=1e-5)

    stack = read_stack(future / "covariates.tif")
    cells = stack.to_dataframe().reset_index()
    draws = fit.occupancy_draws(cells[["temperature", "rain"]]).stack(sample=("chain", "draw"))
    areas = (0.5 * 111.3) ** 2 * np.cos(np.radians(cells["y"].to_numpy()))
    ranges = pd.read_csv(folder / "range.csv").set_index(["model", "scenario", "quantity"])
    found, area = ranges.sort_index().loc["integrated for 2080", "2080"], areas @ draws.to_numpy()
    assert found.loc["area_km2", "mean"] == pytest.approx(area.mean(), rel=0.01)
    assert found.loc["area_km2", "sd"] == pytest.approx(area.std(), rel=0.15)
    latitude = (areas * cells["y"].to_numpy()) @ draws.to_numpy() / area
    assert found.loc["centre_latitude", "mean"] == pytest.approx(latitude.mean(), abs=0.03)
    assert found.loc["shift_north_km", "lower"] > 0

    held = pd.read_csv(folder / "held_out.csv", index_col="model")
    assert (held["auc_lower"] < held["auc_upper"]).all()
    assert held.loc["integrated", "auc"] == pd.read_csv(tmp_path / "validation.csv")["auc"][0]
    weights = pd.read_csv(folder / "weights.csv").query("submodel == 'growth_model'")
    assert weights["mean_change"].is_monotonic_increasing
    used = weights.query("weight == 0.2")["mean_occupancy"].item()
    assert used == pytest.approx(layer(future / "occupancy.tif").mean(), abs=0.01)
