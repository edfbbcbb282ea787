"""What a released isdm-gis stored must open in every later one. Never write these files again.

In stored/version_1, inputs/NAME.toml produced NAME/lark/fit.nc, and expected/NAME has what that
release predicted. `results` is a complete output directory, without its cache. All data are
simulated. These tests use the public API only.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

from isdm_gis import check_project, load_fit, run_project
from tests.projects import isdm, write_project

VERSION_1 = Path(__file__).with_name("stored") / "version_1"
PROJECT_NAMES = [
    "covariate_role",
    "earlier_fit",
    "experiment",
    "false_positives",
    "presences",
    "raster_submodel",
    "results",
]


@pytest.fixture
def stored_copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "version_1")


def load_stored_fit(name):
    return load_fit(VERSION_1 / name / "lark/fit.nc")


def read_expected(name, kind):
    return pd.read_csv(VERSION_1 / "expected" / name / f"{kind}.csv")


def assert_columns_match(actual, expected):
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-5, check_dtype=False)


def assert_rasters_match(actual_path, expected_path):
    with rasterio.open(actual_path) as actual, rasterio.open(expected_path) as expected:
        assert (actual.crs, actual.transform) == (expected.crs, expected.transform)
        np.testing.assert_allclose(actual.read(1), expected.read(1), atol=1e-5)


def run_successfully(*arguments):
    result = isdm(*arguments)
    assert result.exit_code == 0, result.stderr


def test_a_stored_fit_predicts_without_its_covariate_stack():
    fit, expected = load_fit(VERSION_1 / "fit.nc"), pd.read_csv(VERSION_1 / "predicted.csv")
    assert_columns_match(fit.predict_table(expected), expected.loc[:, "occupancy":])
    assert fit.coefficients()["r_hat"].max() < 1.01


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_a_stored_fit_predicts_its_table(name):
    points = pd.read_csv(VERSION_1 / "inputs/points.csv")
    assert_columns_match(load_stored_fit(name).predict_table(points), read_expected(name, "table"))


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_a_stored_fit_has_its_coefficients(name):
    assert_columns_match(load_stored_fit(name).coefficients(), read_expected(name, "coefficients"))


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_a_stored_fit_predicts_its_maps(name):
    maps, expected = load_stored_fit(name).predict(), read_expected(name, "map")
    actual = pd.DataFrame({layer: maps[layer].to_numpy().ravel() for layer in expected})
    assert_columns_match(actual, expected)


def test_a_stored_project_opens_with_new_data(tmp_path):
    assert len(check_project(write_project(tmp_path, (VERSION_1 / "project.toml").read_text())))


@pytest.mark.parametrize("name", PROJECT_NAMES)
def test_a_stored_project_opens(name):
    assert set(check_project(VERSION_1 / f"inputs/{name}.toml")["species"]) == {"lark"}


def test_stored_results_can_be_reported(stored_copy):
    report_path = stored_copy / "results/lark/report.html"
    report_path.unlink()
    run_successfully("report", stored_copy / "results")
    assert "drier" in report_path.read_text(encoding="utf-8")


def test_stored_results_can_be_planned(stored_copy):
    run_successfully("plan", stored_copy / "results", "--hexagons", "10km")
    columns = ["species", "scenario", "occupied_km2"]
    for name in ("planning/species.csv", "planning/units.csv"):
        expected = pd.read_csv(VERSION_1 / "results" / name)[columns]
        assert_columns_match(pd.read_csv(stored_copy / "results" / name), expected)


def test_stored_results_can_be_predicted_from(stored_copy, tmp_path):
    results, output_directory = stored_copy / "results", tmp_path / "maps"
    fit_path, scenario = results / "lark/fit.nc", results / "lark/scenarios/drier"
    stacks = "--covariates", scenario / "covariates.tif", "--baseline", results / "covariates.tif"
    run_successfully("predict", fit_path, *stacks, "-o", output_directory)
    for name in ("occupancy.tif", "occupancy_sd.tif", "change.tif", "change_lower.tif"):
        assert_rasters_match(output_directory / name, scenario / name)

    table_path = tmp_path / "predicted.csv"
    points_path = stored_copy / "inputs/points.csv"
    run_successfully("predict", fit_path, "--table", points_path, "-o", table_path)
    assert_columns_match(pd.read_csv(table_path), read_expected("results", "table"))


def test_stored_results_serve_as_an_earlier_fit(stored_copy, tmp_path):
    fit = run_project(stored_copy / "inputs/earlier_fit.toml", tmp_path / "out", maps=False)["lark"]
    actual = fit.predict_table(pd.read_csv(stored_copy / "inputs/points.csv"))
    expected = read_expected("earlier_fit", "table")
    # At the minimum ESS of 400, the Monte Carlo error of this difference is under 0.07 SD.
    errors = (actual["occupancy"] - expected["occupancy"]) / expected["occupancy_sd"]
    assert errors.abs().max() < 0.25
    np.testing.assert_allclose(actual["occupancy_sd"], expected["occupancy_sd"], rtol=0.15)


def test_a_run_replaces_stored_results(stored_copy):
    run_successfully("run", stored_copy / "inputs/results.toml", "-o", stored_copy / "results")
    with rasterio.open(stored_copy / "results/lark/occupancy.tif") as raster:
        occupancy = raster.read(1).ravel()
    np.testing.assert_allclose(occupancy, read_expected("results", "map")["occupancy"], atol=0.1)
