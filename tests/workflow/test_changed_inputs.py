"""Inputs that are saved again while a command runs."""

import json
import subprocess
import sys

import geopandas as gpd
import pandas as pd
import pytest
import shapely

from isdm_gis import load_fit
from isdm_gis.covariates import stack
from isdm_gis.fit import build
from isdm_gis.modeling import inputs, model
from isdm_gis.storage.atomic import compute_checksum
from tests.projects import GRID, PROJECT, RAIN, isdm, true_occupancy, write_layer, write_project

SUBMODEL = '[submodels.growth]\nprobability = "growth.tif"\nweight = 0.01\n'
EDITOR_SCRIPT = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.executescript("PRAGMA journal_mode=WAL; CREATE TABLE notes (note TEXT)")
print("ready", flush=True)
sys.stdin.read()
"""


def run_command(project, command="fit"):
    return isdm(command, project, "-o", project.parent / "out")


def call_before(patch, module, function_name, action):
    """Run `action` once, just before the first call of the function."""
    function, pending = getattr(module, function_name), [action]

    def wrapper(*arguments, **options):
        while pending:
            pending.pop()()
        return function(*arguments, **options)

    patch.setattr(module, function_name, wrapper)


def reverse_detections(path):
    table = pd.read_csv(path)
    table.assign(lark=2 * (table["lark"] == 0)).to_csv(path, index=False)


def reverse_rain(path):
    write_layer(path, 2000 - RAIN)


def get_coefficient(project, term):
    table = load_fit(project.parent / "out/lark/fit.nc").coefficients()
    return table.query("part == 'occupancy'").set_index("term")["mean"][term]


def get_recorded_checksums(project):
    summary = json.loads((project.parent / "out/lark/summary.json").read_text())
    return {entry["file"]: entry["sha256"] for entry in summary["provenance"]["inputs"]}


@pytest.mark.parametrize(
    ("name", "edit"), [("atlas.csv", reverse_detections), ("rain.tif", reverse_rain)]
)
def test_a_file_saved_during_sampling_is_fitted_by_the_next_run(tmp_path, monkeypatch, name, edit):
    project, path = write_project(tmp_path), tmp_path / name
    original_checksum = compute_checksum(path)
    call_before(monkeypatch, build, "sample", lambda: edit(path))
    result = run_command(project)
    assert result.exit_code == 0
    assert f"{name}' changed during this command" in result.stderr
    assert get_recorded_checksums(project)[name] == original_checksum
    assert get_coefficient(project, "rain") < 0

    assert "up to date" not in run_command(project).stdout
    assert get_recorded_checksums(project)[name] == compute_checksum(path)
    assert get_coefficient(project, "rain") > 0
    assert "up to date" in run_command(project).stdout


def test_a_project_file_saved_during_sampling_is_fitted_by_the_next_run(tmp_path, monkeypatch):
    project, text = write_project(tmp_path), PROJECT.replace("height + rain", "height")
    call_before(monkeypatch, build, "sample", lambda: project.write_text(text))
    for expected in ("height + rain", "height"):
        assert run_command(project).exit_code == 0
        assert load_fit(tmp_path / "out/lark/fit.nc").summary()["formula"] == expected


@pytest.mark.parametrize("command", ["fit", "validate"])
@pytest.mark.parametrize(
    ("name", "module", "function_name"),
    [
        ("atlas.csv", inputs, "read_sources"),
        ("height.tif", stack, "measure_grid"),
        ("rain.tif.aux.xml", stack, "measure_grid"),
        ("growth.tif", model, "read_prior_fit"),
    ],
)
def test_a_file_saved_before_it_is_read_is_refused(
    tmp_path, monkeypatch, command, name, module, function_name
):
    project, path = write_project(tmp_path, PROJECT + SUBMODEL), tmp_path / name
    write_layer(tmp_path / "growth.tif", true_occupancy())
    # Even the same bytes: the file could have had others in between.
    content = path.read_bytes() if path.exists() else b"<PAMDataset/>"
    call_before(monkeypatch, module, function_name, lambda: path.write_bytes(content))
    result = run_command(project, command)
    assert result.exit_code == 2
    assert f"{name}' changed after this command started" in result.stderr
    assert not (tmp_path / "out/lark").exists()


@pytest.mark.parametrize("editor_crashed", [False, True])
def test_a_geopackage_with_a_write_ahead_log_is_read(tmp_path, editor_crashed):
    region = 'region = "region.gpkg"\nresolution = "1km"'
    project = write_project(tmp_path, PROJECT.replace('like = "height.tif"', region))
    frame = gpd.GeoDataFrame(geometry=[shapely.box(*GRID.bounds)], crs=GRID.crs)
    frame.to_file(tmp_path / "region.gpkg")
    command = [sys.executable, "-c", EDITOR_SCRIPT, tmp_path / "region.gpkg"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as editor:
        editor.stdout.readline()
        if editor_crashed:
            editor.kill()
            editor.wait()
        assert (tmp_path / "region.gpkg-wal").stat().st_size
        result = isdm("check", project)
    assert result.exit_code == 0, result.stderr
