from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio

from isdm_gis import InputError, import_bbs, import_ebird, run_project, write_example
from tests.rasters import read_band

SAMPLE_DATA = Path(__file__).resolve().parents[2] / "sample_data"
WARBLER = "Ridge Warbler"


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("[!.]*") if path.is_file())


def content(path):
    if path.suffix == ".tif":
        with rasterio.open(path) as raster:
            return raster.crs, raster.transform, np.nan_to_num(raster.read(), nan=-1).tolist()
    if path.suffix == ".gpkg":
        return geopandas.read_file(path).to_wkt(rounding_precision=3).to_dict()
    return path.read_text("utf-8")


def test_sample_data_is_the_example(tmp_path):
    assert write_example(tmp_path) == tmp_path / "project.toml"
    assert files_in(tmp_path) == files_in(SAMPLE_DATA)
    for name in files_in(tmp_path):
        same = content(tmp_path / name) == content(SAMPLE_DATA / name)
        assert same, f"{name} differs: run isdm example sample_data --overwrite"
    assert sum((tmp_path / name).stat().st_size for name in files_in(tmp_path)) < 2e6


def test_an_edited_project_is_not_replaced(tmp_path):
    (tmp_path / "project.toml").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_example(tmp_path)
    assert files_in(tmp_path) == [Path("project.toml")]


def assert_follows_the_truth(table, detected, detection):
    """In each third of the expected rates, detections are within 3.5 standard errors."""
    points = geopandas.points_from_xy(table["longitude"], table["latitude"], crs=4326).to_crs(5070)
    with rasterio.open(SAMPLE_DATA / "truth" / "ridge_warbler.tif") as raster:
        occupancy = raster.read(1)[rasterio.transform.rowcol(raster.transform, points.x, points.y)]
    expected = occupancy * np.asarray(detection)
    for rows in np.array_split(np.argsort(expected), 3):
        error = np.sqrt((expected[rows] * (1 - expected[rows])).sum())
        assert abs(np.asarray(detected)[rows].sum() - expected[rows].sum()) < 3.5 * error


def test_the_files_follow_the_truth_that_the_readme_states():
    ebird = import_ebird(SAMPLE_DATA / "ebird", species=WARBLER)
    effort = ebird["duration"] / 60 + 0.3 * ebird["distance"]
    assert_follows_the_truth(ebird, ebird[WARBLER], 1 - 0.5**effort)

    counts, routes, weather, stops = (
        SAMPLE_DATA / "bbs" / f"{name}.csv" for name in ("fifty1", "routes", "weather", "stops")
    )
    bbs = import_bbs(counts, routes, weather, species="99010", stops=stops)
    assert_follows_the_truth(bbs, bbs["99010"], 1 / (1 + np.exp(0.2 + 0.3 * (bbs["time"] - 7.5))))

    atlas = pd.read_csv(SAMPLE_DATA / "atlas.csv", parse_dates=["date"])
    hours = pd.to_timedelta(atlas["start_time"] + ":00") / pd.Timedelta(hours=1)
    logit = -0.3 - 0.02 * (atlas["date"].dt.day_of_year - 165) - 0.25 * (hours - 7.5)
    assert_follows_the_truth(atlas, atlas[f"{WARBLER} 2"], 1 / (1 + np.exp(-logit)))


def test_trend_project_recovers_the_true_decline(tmp_path):
    run_project(SAMPLE_DATA / "trend/project.toml", tmp_path)
    actual = pd.read_csv(tmp_path / "lowland_bunting/trend.csv")
    expected = pd.read_csv(SAMPLE_DATA / "trend/truth/trend.csv")["occupancy"]
    assert (abs(actual["occupancy"] - expected) < 3 * actual["occupancy_sd"]).all()
    assert "The data show a decline" in (tmp_path / "report.html").read_text(encoding="utf-8")
    change, truth = (
        read_band(directory / "trend.tif")
        for directory in (tmp_path / "lowland_bunting", SAMPLE_DATA / "trend/truth")
    )
    assert np.nanmean(np.abs(change - truth)) < 0.05
