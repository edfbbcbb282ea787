"""Bad input exits 2, names its cause, and leaves earlier outputs as they were."""

import shutil

import numpy as np
import pandas as pd
import pytest

from tests.projects import HEIGHT, PROJECT, contents, isdm, write_layer, write_project


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    assert isdm("run", write_project(folder), "-o", folder / "out").exit_code == 0
    return folder


@pytest.fixture
def folder(earlier, tmp_path):
    return shutil.copytree(earlier, tmp_path / "copy")


def assert_refused(folder, *words):
    before = contents(folder / "out")
    for command in (["check"], ["run", "-o", folder / "out"]):
        result = isdm(*command, folder / "project.toml")
        assert result.exit_code == 2
        assert all(word in result.stderr for word in words), result.stderr
    assert contents(folder / "out") == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("atlas.csv", "atlass.csv", ["atlass.csv", "does not exist"]),
        ('"{species}"', '"larks"', ["no column 'larks'", "'lark'"]),
        ("height + rain", "height + rian", ["'rian'", "'rain'"]),
        ("trials = 4", "trails = 4", ["sources.atlas", "'trails'", "'trials'"]),
        ("[model]", "[modle]", ["'modle'", "'model'"]),
        ("trials = 4", "trials = 2", ["atlas.csv, line", "trials"]),
        ("trials = 4", 'trials = 4\nx = "latitude"\ny = "longitude"', ["swapped"]),
        ('"lark"', '"wren"', ["no detections"]),
        ('"lark"', '"lark", "Lark"', ["share one folder"]),
        ("trials = 4", "trials = 4\nkeep = { lark = { above = 0 } }", ["every site"]),
        ("trials = 4", 'trials = 4\nsite = "wren"', ["same site", "support"]),
        ("trials = 4", 'trials = 4\neffort = "longitude"', ["line 2", "negative"]),
        ("trials = 4", 'trials = 4\neffort = "wren"', ["every effort", "is 0"]),
        ('"rain.tif"', '"height.tif"', ["'rain' repeats 'height'"]),
        ('"atlas.csv"', '"C:\\data\\atlas.csv"', ["TOML", "line"]),
        ("[model]", "[sampling]\ness = 50\n[model]", ["sampling.ess", "400"]),
        ("[model]", "[overrides.larc]\nseed = 2\n[model]", ["'larc'", "'lark'"]),
    ],
)
def test_a_fault_in_the_project(folder, old, new, words):
    (folder / "project.toml").write_text(PROJECT.replace(old, new))
    assert_refused(folder, *words)


def test_swapped_columns(folder):
    atlas = pd.read_csv(folder / "atlas.csv")
    swapped = atlas.rename(columns={"longitude": "latitude", "latitude": "longitude"})
    swapped.to_csv(folder / "atlas.csv", index=False)
    assert_refused(folder, "swapped")


def test_holes_in_a_layer(folder):
    write_layer(folder / "rain.tif", np.where(HEIGHT > 700, np.nan, HEIGHT**2))
    assert_refused(folder, "'rain'", "fill", "max_missing")


def test_somebody_elses_file_is_found_before_fitting(folder):
    (folder / "out" / "lark" / "occupancy.tif").write_text("not ours")
    before = contents(folder / "out")
    result = isdm("run", folder / "project.toml", "-o", folder / "out", "--progress", "json")
    assert (result.exit_code, contents(folder / "out")) == (2, before)
    assert "--overwrite" in result.stderr
    assert "Sampling" not in result.stderr


def test_a_file_that_is_not_a_fit(folder):
    result = isdm("predict", folder / "atlas.csv", "-o", folder / "maps")
    assert result.exit_code == 2
    assert "not a fit" in result.stderr
