import numpy as np
import pandas as pd
import pytest

from isdm_gis.report import verdict
from tests.projects import PROJECT, isdm, true_occupancy, write_layer, write_project

PLANNING = '[planning]\nhexagons = "10km"\n'
SUBMODEL = '[submodels.growth]\nprobability = "growth.tif"\nweight = {weight}\n'
UNRELIABLE = "do not rely on it"


@pytest.fixture
def failing_calibration(monkeypatch):
    """Any error on held-out records gives the lowest verdict."""
    monkeypatch.setattr(verdict, "MAX_P_VALUE", 2)
    monkeypatch.setattr(verdict, "CAUTION_ERROR", 0)
    monkeypatch.setattr(verdict, "BAD_ERROR", 0)


def run_successfully(*arguments):
    result = isdm(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def read_verdicts(path):
    return set(pd.read_csv(path)["verdict"])


def test_validation_updates_the_project_plan_and_range_table(tmp_path, failing_calibration):
    project = write_project(tmp_path, PROJECT + SUBMODEL.format(weight=0.01) + PLANNING)
    write_layer(tmp_path / "growth.tif", true_occupancy())
    output = tmp_path / "out"
    tables = output / "planning/species.csv", output / "lark/range.csv"
    run_successfully("run", project, "-o", output)
    assert (output / "planning/marxan/input.dat").is_file()
    assert list(map(read_verdicts, tables)) == [{"untested"}] * 2
    ranges = pd.read_csv(tables[1]).drop(columns="verdict")

    run_successfully("validate", project, "-o", output)
    assert list(map(read_verdicts, tables)) == [{UNRELIABLE}] * 2
    assert pd.read_csv(tables[1]).drop(columns="verdict").equals(ranges)
    names = {path.name for path in (output / "planning").iterdir()}
    assert names.isdisjoint({"marxan", "prioritizr", "zonation", "richness.tif"})
    assert "up to date" in run_successfully("run", project, "-o", output)


@pytest.mark.parametrize("command", ["validate", "run"])
def test_validation_removes_a_plan_that_it_cannot_rebuild(tmp_path, failing_calibration, command):
    project, output = write_project(tmp_path), tmp_path / "out"
    run_successfully("run", project, "-o", output)
    run_successfully("plan", output, "--hexagons", "10km")
    run_successfully("plan", output, "--hexagons", "10km", "-o", tmp_path / "elsewhere")
    project.write_text(PROJECT + "[validation]\nholdout = 0.2\n")

    assert "has been removed" in run_successfully(command, project, "-o", output)
    assert not (output / "planning").exists()
    messages = run_successfully("report", output, "--planning", tmp_path / "elsewhere")
    assert "predates a lower verdict on lark" in messages


def test_validation_keeps_a_plan_whose_verdict_it_does_not_lower(tmp_path):
    project, output = write_project(tmp_path), tmp_path / "out"
    run_successfully("run", project, "-o", output)
    run_successfully("plan", output, "--hexagons", "10km")
    run_successfully("validate", project, "-o", output)
    assert (output / "planning/marxan/input.dat").is_file()


def test_the_range_table_of_a_relative_fit_has_no_areas(tmp_path):
    text = PROJECT.replace("trials = 4", "") + SUBMODEL.format(weight=0.3)
    project = write_project(tmp_path, text, sites=1500)
    write_layer(tmp_path / "growth.tif", true_occupancy())
    atlas = pd.read_csv(tmp_path / "atlas.csv")
    atlas.assign(lark=np.minimum(atlas["lark"], 1)).to_csv(tmp_path / "atlas.csv", index=False)
    run_successfully("run", project, "-o", tmp_path / "out")

    naive = pd.read_csv(tmp_path / "out/lark/range.csv").query("model == 'naive'")
    assert set(naive["verdict"]) == {"use with care"}
    assert not naive["quantity"].str.endswith("km2").any()
