"""Sources as a run reads them."""

import numpy as np
import pandas as pd

from tests.projects import PROJECT, isdm, survey_table, write_project

THINNED = """
species = ["lark"]
sources.plots = { path = "plots.csv", detections = "lark", trials = 4, thin = "1km" }
model.occupancy = "height"
"""


def run_thinned(directory, change):
    rng = np.random.default_rng(0)
    plots = survey_table(
        np.arange(0, 2000, 20), rng, lark=rng.integers(3, size=100), height=rng.random(100)
    )
    change(plots).to_csv(directory / "plots.csv", index=False)
    (directory / "project.toml").write_text(THINNED)
    return isdm("run", directory / "project.toml", "-o", directory / "out")


def test_a_thinned_source_must_have_coordinates(tmp_path):
    result = run_thinned(tmp_path, lambda plots: plots.drop(columns=["longitude", "latitude"]))
    assert result.exit_code == 2
    assert "no columns called longitude" in result.stderr


def test_its_blank_coordinates_are_counted(tmp_path):
    result = run_thinned(tmp_path, lambda plots: plots.assign(latitude=plots["latitude"][20:]))
    assert result.exit_code == 2
    assert "20 of 100 records (20.0%) lack a value: 'coordinates'" in result.stderr


def test_museum_records_enter_a_fit_as_presences(tmp_path):
    museum = (
        '[sources.museum]\npath = "museum.csv"\nspecies_column = "name"\npresence_only = true\n'
    )
    project = write_project(tmp_path, PROJECT + museum)
    rng = np.random.default_rng(1)
    specimens = survey_table(rng.choice(2000, 60), rng, name=["lark", "lark", "owl"] * 20)
    specimens.to_csv(tmp_path / "museum.csv")
    assert isdm("run", project, "-o", tmp_path / "out").exit_code == 0
    ledger = pd.read_csv(tmp_path / "out/lark/ledger.csv").query("source == 'museum'")
    assert ledger[["step", "records"]].values.tolist() == [
        ["read", 60],
        ["species", 20],
        ["used", 40],
    ]
