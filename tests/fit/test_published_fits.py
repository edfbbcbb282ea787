"""Against spOccupancy's published fits of the Hubbard Brook surveys."""

import pandas as pd
import pytest

import isdm_gis

SPATIAL_PROJECT = """
species = ["OVEN"]
[sources.hubbard]
path = '{path}'
crs = "EPSG:26919"
site = "site"
detections = "OVEN"
detection = "day + tod + I(day**2)"
[model]
occupancy = "elevation + I(elevation**2) + s(x, y)"
prior_sd = 1.65
"""


@pytest.mark.parametrize(("model", "tolerance"), [("spatial_2015", 0.5), ("trend_iid", 0.3)])
def test_coefficients_agree_with_spoccupancy(shared, tmp_path, model, tolerance):
    project = shared / "projects/hubbard_brook_trend.toml"
    if model == "spatial_2015":
        text = SPATIAL_PROJECT.format(path=shared / "data/hubbard_brook/hbef2015.csv")
        (project := tmp_path / "project.toml").write_text(text, encoding="utf-8")
    (fit,) = isdm_gis.run_project(project, tmp_path / "out", maps=False).values()
    published = pd.read_csv(shared / "data/hubbard_brook_trends/published.csv")
    expected = published.query("model == @model and block in ('occurrence', 'detection')")
    actual = fit.coefficients()
    actual = actual[~actual["term"].str.contains("sd")]  # the rest are in the published order
    errors = (actual["mean"].to_numpy() - expected["mean"]) / expected["sd"]
    assert errors.abs().max() < tolerance
