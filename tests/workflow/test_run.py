import json
import shutil
import subprocess
import sys

import arviz
import numpy as np
import pandas as pd
import pytest
import rasterio
from rio_cogeo import cog_validate

import isdm_gis
from isdm_gis.covariates.io import read_stack
from isdm_gis.geo.raster.geotiff import write_raster
from tests.projects import (
    GRID,
    HEIGHT,
    PROJECT,
    RAIN,
    isdm,
    survey_table,
    true_occupancy,
    write_layer,
    write_project,
)

SCENARIO = '[scenarios."Wet 2100"]\nrain = { raster = "wetter.tif" }\n'


def band(path, number=1):
    with rasterio.open(path) as raster:
        return raster.read(number)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("größe mit Leerzeichen")
    project = write_project(folder, PROJECT.replace("+ rain", "+ rain + s(x, y, k=8)") + SCENARIO)
    write_layer(folder / "wetter.tif", RAIN + 200)
    assert isdm("run", project, "--output", folder / "out").exit_code == 0
    return folder / "out"


def test_the_maps_recover_the_truth(run):
    mean, sd, lower, upper = (
        band(run / "lark" / f"occupancy{end}.tif") for end in ("", "_sd", "_lower", "_upper")
    )
    truth = true_occupancy()
    assert np.sqrt(np.mean((mean - truth) ** 2)) < 0.06
    assert np.mean((lower < truth) & (truth < upper)) > 0.85
    assert np.median((upper - lower) / sd) == pytest.approx(3.9, abs=0.2)


def test_rasters_are_cloud_optimised_named_tagged_and_styled(run):
    for path in (run / "lark").rglob("*.tif"):
        assert cog_validate(path, strict=True)[0]
        assert path.with_suffix(".qml").exists()
        with rasterio.open(path) as raster:
            assert (raster.transform, raster.crs.to_epsg()) == (GRID.transform, 32618)
            assert all(raster.descriptions)
            assert path.stem == "covariates" or raster.tags()["occupancy_scale"] == "absolute"


def test_a_scenario_keeps_the_present_scaling_and_maps_change_and_extrapolation(run):
    scenario = run / "lark" / "scenarios" / "wet_2100"
    future, present = band(scenario / "occupancy.tif"), band(run / "lark" / "occupancy.tif")
    assert np.mean(future - true_occupancy(rain=RAIN + 200)) == pytest.approx(0, abs=0.06)
    assert band(scenario / "change.tif") == pytest.approx(future - present, abs=1e-5)
    assert (band(scenario / "change_upper.tif") < 0).all()
    limit = RAIN.max() + np.ptp(RAIN) / 32  # a fit stores its range rounded outwards
    assert (band(scenario / "extrapolation.tif")[limit < RAIN + 200] < 0).all()


def test_tables_and_summary(run):
    coefficients = pd.read_csv(run / "lark" / "coefficients.csv").set_index(["part", "term"])
    assert list(coefficients) == ["mean", "sd", "lower", "median", "upper", "ess", "r_hat"]
    assert coefficients.lower["atlas", "Intercept"] < 0 < coefficients.upper["atlas", "Intercept"]
    ledger = pd.read_csv(run / "lark" / "ledger.csv")
    assert dict(zip(ledger.step, ledger.records, strict=True)) == {"read": 600, "used": 600}
    summary = json.loads((run / "lark" / "summary.json").read_text())
    assert summary["converged"]
    assert summary["convergence"]["r_hat"] <= 1.01
    assert summary["map"]["cells"] == GRID.mask.size


def test_arviz_opens_the_fit(run):
    posterior = arviz.from_netcdf(run / "lark" / "fit.nc").posterior
    assert arviz.ess(posterior).occupancy.sel(occupancy_term="height") > 400


def test_a_fit_holds_no_coordinates_and_no_folders(run):
    fit = isdm_gis.load_fit(run / "lark" / "fit.nc")
    text = fit.metadata.model_dump_json()
    assert run.parent.name not in text
    assert not any(f"{x:.3f}" in text for x in pd.read_csv(run.parent / "atlas.csv").longitude)
    assert (fit.metadata.surveyed.blocks % 10 == 5).all()


def test_a_saved_fit_predicts_the_same_in_a_new_process(run, tmp_path):
    command = ["-m", "isdm_gis", "predict", run / "lark" / "fit.nc", "-o", tmp_path]
    subprocess.run([sys.executable, *command], check=True)
    for name in ("occupancy", "occupancy_sd", "occupancy_upper", "extrapolation"):
        assert np.array_equal(band(tmp_path / f"{name}.tif"), band(run / "lark" / f"{name}.tif"))


def test_a_crop_a_flip_and_a_table_give_the_maps_values(run):
    fit, stack = isdm_gis.load_fit(run / "lark" / "fit.nc"), read_stack(run / "covariates.tif")
    whole = band(run / "lark" / "occupancy.tif")
    crop = fit.predict(stack.isel(x=slice(7, 19), y=slice(3, 30))[["rain", "height"]])
    assert crop.occupancy.values == pytest.approx(whole[3:30, 7:19], abs=1e-6)
    flipped = fit.predict(stack.isel(y=slice(None, None, -1)).transpose("x", "y"))
    assert flipped.occupancy.values == pytest.approx(whole[::-1], abs=1e-6)
    cells = np.arange(0, 2000, 37)
    draws = fit.occupancy_draws(survey_table(cells, np.random.default_rng(0)))
    assert draws.dims == ("chain", "draw", "row")
    assert draws.mean(["chain", "draw"]).values == pytest.approx(whole.ravel()[cells], abs=1e-5)


def test_predict_at_a_table_keeps_its_columns_and_blanks_rows_off_the_map(run, tmp_path):
    table = survey_table(np.array([5, 900]), np.random.default_rng(0), plot=["007", "=1+1"])
    table.loc[1, "latitude"] += 5
    table.to_csv(tmp_path / "plots.csv", index=False)
    options = "--table", tmp_path / "plots.csv", "-o", tmp_path / "found.csv"
    assert "1 of 2 rows" in isdm("predict", run / "lark" / "fit.nc", *options).stderr
    found = pd.read_csv(tmp_path / "found.csv")
    assert list(found["plot"]) == ["007", "'=1+1"]
    assert found.occupancy[0] == pytest.approx(band(run / "lark" / "occupancy.tif")[0, 5], abs=1e-5)
    assert np.isnan(found.occupancy[1])


def test_covariates_that_changed_since_the_fit_are_not_taken_silently(run, tmp_path):
    shutil.copy(run / "lark" / "fit.nc", tmp_path)
    write_raster(tmp_path / "covariates.tif", GRID, {"height": HEIGHT * 3.28, "rain": RAIN})
    result = isdm("predict", tmp_path / "fit.nc", "-o", tmp_path / "maps")
    assert result.exit_code == 2
    assert "has changed" in result.stderr


def test_a_run_is_repeatable_and_a_failed_fit_leaves_no_maps(tmp_path):
    project, out = write_project(tmp_path), tmp_path / "out"
    first, second = (isdm_gis.run_project(project, out)["lark"].coefficients() for _ in range(2))
    assert first.equals(second)
    project.write_text(PROJECT + "[sampling]\nmax_draws = 40\n")
    result = isdm("run", project, "-o", out)
    assert result.exit_code == 3
    assert "max_draws" in result.stderr
    assert not isdm_gis.load_fit(out / "lark" / "fit.nc").converged
    assert not list((out / "lark").glob("*.tif"))
    assert isdm("predict", out / "lark" / "fit.nc", "-o", tmp_path / "maps").exit_code == 3


def test_other_species_go_on_when_one_is_never_detected(tmp_path):
    project = write_project(tmp_path, PROJECT.replace('["lark"]', '["wren", "lark"]'))
    result = isdm("run", project, "-o", tmp_path / "out", "--progress", "json")
    events = [json.loads(line) for line in result.stderr.splitlines()]
    assert result.exit_code == 2
    assert events[-1]["message"].startswith("wren: there are no detections")
    assert any(event.get("task") == "Sampling" for event in events)
    assert (tmp_path / "out" / "lark" / "occupancy.tif").exists()
    assert not (tmp_path / "out" / "wren").exists()


def test_single_visits_are_marked_as_relative_and_overrides_apply(tmp_path):
    text = PROJECT.replace('detections = "{species}"\ntrials = 4', 'counts = "lark"')
    text = text.replace('["lark"]', '["../<b>"]') + '[overrides."../<b>"]\nmodel.occupancy = "rain"'
    fit = isdm_gis.run_project(write_project(tmp_path, text), tmp_path / "out")["../<b>"]
    assert fit.path == tmp_path / "out" / "____b_" / "fit.nc"
    assert list(fit.coefficients().term) == ["Intercept", "rain", "Intercept"]
    assert fit.predict().attrs["occupancy_scale"].startswith("relative")
