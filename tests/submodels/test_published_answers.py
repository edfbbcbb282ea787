"""The second paper's examples, against the tables in their data's READMEs."""

import json

import numpy as np
import pandas as pd
import pytest

from isdm_gis import read_stack
from tests.projects import isdm


def reference(readme, rows_are_terms):
    """The README's cells of the form "mean (SD)", as {model: array of (mean, SD) by term}."""
    lines = [line for line in readme.read_text().splitlines() if line.startswith("|")]
    start = next(i for i, line in enumerate(lines) if "mean (SD)" in line)
    rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines[start:]]
    table = pd.DataFrame(rows[2:], columns=rows[0]).set_index("mean (SD)")
    table = table if rows_are_terms else table.T
    return {
        model: column.str.extract(r"(\S+) \((\S+)\)").dropna().to_numpy(float)
        for model, column in table.items()
    }


def assert_matches(folder, expected, part="occupancy"):
    found = pd.read_csv(folder / "coefficients.csv").query("part == @part")
    mean, sd = expected.T
    assert len(found) == len(mean)
    assert (np.abs(found["mean"] - mean) < 0.25 * sd).all()
    np.testing.assert_allclose(found["sd"], sd, rtol=0.1)


def run(shared, name, output):
    assert isdm("run", shared / f"projects/{name}.toml", "-o", output).exit_code == 0


def test_the_annual_plant(shared, tmp_path):
    run(shared, "experiment", tmp_path)
    tables = reference(shared / "data/metamodel_experiment/README.md", rows_are_terms=False)
    assert_matches(tmp_path / "annual_plant/naive", tables["naive"])
    assert_matches(tmp_path / "annual_plant", tables["integrated"])
    assert_matches(tmp_path / "annual_plant", tables["sub-model"], part="watering")


@pytest.mark.parametrize(
    ("date", "own_folder", "latitude", "sd"),
    [("present", ".", 48.0, 0.0137), ("future", "scenarios/2100", 46.9, 0.0064)],
)
def test_the_sugar_maple(shared, tmp_path, date, own_folder, latitude, sd):
    run(shared, f"sugar_maple_{date}", tmp_path)
    folder = tmp_path / "sugar_maple"
    tables = reference(shared / "data/sugar_maple/README.md", rows_are_terms=True)
    assert_matches(folder / "naive", tables["Naive"])
    assert_matches(folder / own_folder, tables[f"Integrated-{date}"])
    if date == "future":  # a scenario's sub-model must not reach the present
        assert_matches(folder, tables["Naive"])

    def mean_latitude(where):
        occupancy = read_stack(where / "scenarios/2100/occupancy.tif")["occupancy"]
        return float((occupancy * occupancy.y).sum() / occupancy.sum())

    assert mean_latitude(folder / "naive") == pytest.approx(48.8, abs=0.15)
    assert mean_latitude(folder) == pytest.approx(latitude, abs=0.15)
    spread = read_stack(folder / "scenarios/2100/occupancy_sd.tif")["occupancy_sd"]
    assert float(spread.mean()) == pytest.approx(sd, rel=0.1)
    scenario = json.loads((folder / "summary.json").read_text())["scenarios"]["2100"]
    assert scenario["fit"] == ("fit.nc" if date == "present" else "scenarios/2100/fit.nc")
