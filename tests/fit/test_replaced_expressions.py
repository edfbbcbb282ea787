"""A replaced expression layer is used, and one whose input was replaced is recomputed."""

import numpy as np
import pytest

from isdm_gis import InputError, load_fit, make_hexagons, read_stack, save_stack, summarize_units
from tests.projects import GRID, PROJECT, isdm, survey_table, write_project
from tests.rasters import read_band

SCENARIOS = """
[covariates.temperature]
expression = "10 - height / 100"
[covariates.index]
expression = "2 * temperature"

[scenarios.warm]
temperature = { expression = "temperature + 2" }
[scenarios.lower]
height = { expression = "height - 200" }
[scenarios.both]
height = { expression = "height - 200" }
temperature = { expression = "temperature" }
"""
CROP = {"x": slice(5, 20), "y": slice(3, 30)}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("expressions")
    text = PROJECT.replace("height + rain", "index + rain") + SCENARIOS
    result = isdm("run", write_project(directory, text), "-o", directory / "results")
    assert result.exit_code == 0, result.output
    return directory / "results"


@pytest.fixture
def fit(results):
    return load_fit(results / "lark/fit.nc")


@pytest.fixture
def stack(results):
    return read_stack(results / "covariates.tif")


@pytest.fixture
def expected(fit, stack):
    """The map at 2 degrees warmer, from a stack without the expression's inputs."""
    return fit.predict(stack[["rain"]].assign(index=stack["index"] + 4)).occupancy


def test_scenarios(results, expected):
    scenarios = results / "lark/scenarios"
    assert (read_band(scenarios / "warm/change.tif") < 0).all()
    for name in ("warm", "lower"):
        np.testing.assert_allclose(read_band(scenarios / name / "occupancy.tif"), expected, 1e-4)
    assert not read_band(scenarios / "both/change.tif").any()


@pytest.mark.parametrize("crop", [{}, CROP], ids=["full", "crop"])
@pytest.mark.parametrize("has_provenance", [True, False])
@pytest.mark.parametrize(("name", "change"), [("index", 4), ("temperature", 2), ("height", -200)])
def test_edited_stack(fit, stack, expected, crop, has_provenance, name, change):
    stack = stack.isel(crop).assign({name: stack[name] + change})
    if not has_provenance:
        stack.attrs = {}
    np.testing.assert_allclose(fit.predict(stack).occupancy, expected.isel(crop), 1e-4)


@pytest.mark.parametrize(("name", "change"), [("temperature", 2), ("height", -200)])
def test_command_with_a_fit_moved_from_its_run(fit, stack, expected, tmp_path, name, change):
    fit.save(tmp_path / "fit.nc")
    save_stack(stack.assign({name: stack[name] + change}), tmp_path / "edited.tif")
    options = "--covariates", tmp_path / "edited.tif", "-o", tmp_path / "maps"
    result = isdm("predict", tmp_path / "fit.nc", *options)
    assert result.exit_code == 0, result.output
    np.testing.assert_allclose(read_band(tmp_path / "maps/occupancy.tif"), expected, 1e-4)


def test_layer_and_input_both_replaced(fit, stack, expected):
    stack = stack.assign(height=stack.height + 50, temperature=stack.temperature + 2)
    np.testing.assert_allclose(fit.predict(stack).occupancy, expected, 1e-4)
    with pytest.raises(InputError, match="'temperature' differs from its expression"):
        fit.predict(stack.isel(CROP))


def test_input_replaced_twice(fit, stack, expected):
    stack = fit.covariates(stack.assign(height=stack.height - 100))
    actual = fit.predict(stack.assign(height=stack.height - 100)).occupancy
    np.testing.assert_allclose(actual, expected, 1e-4)


def test_table_and_planning_units(fit, stack, expected):
    cells = np.arange(0, GRID.mask.size, 97)
    table = survey_table(cells, np.random.default_rng(0))
    warm = stack.assign(temperature=stack.temperature + 2)
    for rows in (table, table.assign(height=stack.height.to_numpy().ravel()[cells])):
        actual = fit.predict_table(rows, warm).occupancy
        np.testing.assert_allclose(actual, expected.to_numpy().ravel()[cells], 1e-4)
    units = make_hexagons(stack, "10km")
    lower = stack.assign(height=stack.height - 200)
    areas = [summarize_units(fit, units, s).occupied_km2.sum() for s in (stack, warm, lower)]
    assert areas[0] > areas[1] == pytest.approx(areas[2], rel=1e-4)
