"""Projects that would run, but not as their authors meant."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import isdm_gis
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from tests.projects import COLUMN, GRID, HEIGHT, PROJECT, RAIN, isdm, write_layer, write_project

OWN_HEIGHT = PROJECT.replace('"height.tif" }', '"height.tif", column = "own" }')


def change_atlas(folder, **columns):
    pd.read_csv(folder / "atlas.csv").assign(**columns).to_csv(folder / "atlas.csv", index=False)


def cells_of(atlas):
    return GRID.find_cells(
        Points(atlas.longitude.values, atlas.latitude.values, LONGITUDE_LATITUDE)
    )


def checked(project):
    result = isdm("check", project)
    assert result.exit_code == 0, result.stderr
    return result.stderr


def test_a_sound_project_gets_no_caution(tmp_path):
    assert checked(write_project(tmp_path)) == ""


@pytest.mark.parametrize("factor", [0.01, 3.28, -1])
def test_a_column_in_other_units_than_its_layer_is_refused(tmp_path, factor):
    project = write_project(tmp_path, OWN_HEIGHT)
    change_atlas(tmp_path, own=lambda atlas: factor * HEIGHT.ravel()[cells_of(atlas)])
    result = isdm("check", project)
    assert result.exit_code == 2
    assert "the column 'own' averages" in result.stderr


def test_a_column_may_differ_from_its_cells(tmp_path):
    project = write_project(tmp_path, OWN_HEIGHT)
    noise = np.random.default_rng(0).normal(100, 200, 600)
    change_atlas(tmp_path, own=lambda atlas: HEIGHT.ravel()[cells_of(atlas)] + noise)
    assert checked(project) == ""


def test_a_row_without_effort_is_no_survey(tmp_path):
    text = PROJECT.replace("trials = 4", 'trials = 4\neffort = "hours"')
    project = write_project(tmp_path, text)
    change_atlas(tmp_path, hours=lambda atlas: 1.0 * ((atlas.lark > 0) | (atlas.index % 2 == 0)))
    surveyed = pd.read_csv(tmp_path / "atlas.csv")["hours"].sum()
    assert isdm_gis.check_project(project)["used"].item() == surveyed < 500


def test_gaps_in_a_layer_are_told(tmp_path):
    project = write_project(tmp_path)
    write_layer(tmp_path / "rain.tif", np.where(COLUMN < 3, np.nan, RAIN))
    lost = (cells_of(pd.read_csv(tmp_path / "atlas.csv")) % 50 < 3).sum()
    said = checked(project)
    assert "6% of the region has a gap in 'rain'" in said
    assert f"{lost} records of 'atlas' are left out: no value for rain" in said


def test_a_scenario_that_the_model_cannot_feel_is_told(tmp_path):
    scenarios = "".join(
        f'[scenarios.{name}]\n{layer} = {{ expression = "{layer} + 50" }}\n'
        for name, layer in {"wet": "rain", "high": "height"}.items()
    )
    said = checked(write_project(tmp_path, PROJECT.replace("height + rain", "height") + scenarios))
    assert "'wet' changes no covariate" in said
    assert "'high' changes" not in said


def test_trials_that_cannot_be_and_single_visits_are_told(tmp_path):
    project = write_project(tmp_path)
    change_atlas(tmp_path, lark=lambda atlas: atlas.lark.clip(upper=1))
    assert "remove 'trials'" in checked(project)
    project.write_text(PROJECT.replace("trials = 4", ""))
    assert "occupancy will be relative" in checked(project)


def test_a_misspelt_species_under_names_is_refused(tmp_path):
    def check(name):
        text = PROJECT.replace("trials = 4", f'trials = 4\nnames = {{ "{name}" = "lark" }}')
        return isdm("check", write_project(tmp_path, text))

    assert "Did you mean 'lark'" in check("Lark").stderr
    assert check("pipit").exit_code == 0


@pytest.fixture(scope="module")
def far_beyond(tmp_path_factory):
    """A run whose unsurveyed west is so high that occupancy there is 1 to the last digit."""
    folder = tmp_path_factory.mktemp("far")
    project = write_project(folder)
    atlas = pd.read_csv(folder / "atlas.csv")
    atlas[cells_of(atlas) % 50 >= 10].to_csv(folder / "atlas.csv", index=False)
    write_layer(folder / "height.tif", np.where(COLUMN < 10, 100 * HEIGHT, HEIGHT))
    return folder / "out", isdm("run", project, "-o", folder / "out")


def test_a_saturated_map_converges_and_its_verdict_is_said_aloud(far_beyond):
    output, run = far_beyond
    assert run.exit_code == 0
    warning = "lark: Use this map with care. 20% extrapolated."
    assert warning in run.stderr
    assert "Where to survey next" not in (report := output / "lark/report.html").read_text()
    assert warning in isdm("plan", output).stderr
    assert "Where to survey next" in report.read_text()


def test_python_takes_a_constant_layer_and_names_a_wrong_argument(far_beyond):
    fit = isdm_gis.load_fit(far_beyond[0] / "lark/fit.nc")
    stack = fit.covariates()
    whole = stack.assign(rain=xr.full_like(stack["rain"], 900))
    xr.testing.assert_equal(fit.predict(stack.assign(rain=900)), fit.predict(whole))
    for call in (fit.predict, fit.predict_table, lambda path: isdm_gis.summarize_units(fit, path)):
        with pytest.raises(isdm_gis.InputError, match="is needed, not a str"):
            call("a file")
