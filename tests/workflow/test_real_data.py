"""The shared projects, as they stand."""

import numpy as np
import pandas as pd
import pytest

import isdm_gis
from isdm_gis.covariates.io import read_stack

# spOccupancy's vignette (Doser et al.): intPGOcc medians for the Ovenbird.
PUBLISHED = {
    "occupancy": [2.2426, -1.2564, -0.5926],
    "hubbard": [0.8013, -0.0899, -0.0457, 0.0310],
}


def test_hubbard_brook_matches_the_published_fit(shared, tmp_path):
    fit = isdm_gis.run_project(shared / "projects" / "hubbard_brook.toml", tmp_path)["OVEN"]
    table = pd.read_csv(tmp_path / "oven" / "coefficients.csv")
    for part, medians in PUBLISHED.items():
        rows = table[table.part == part]
        assert (np.abs(rows["median"] - medians) / rows.sd).max() < 0.3
    # Records take the column and maps the raster, which nearly agree.
    sites = pd.read_csv(shared / "data" / "hubbard_brook" / "hbef2015.csv")
    from_raster = fit.predict_table(sites.drop(columns="elevation")).occupancy
    assert (fit.predict_table(sites).occupancy - from_raster).abs().median() == pytest.approx(
        0, abs=0.005
    )


def test_the_warbler_lives_in_high_forest(shared, tmp_path):
    (fit,) = isdm_gis.run_project(shared / "projects/pennsylvania_warbler.toml", tmp_path).values()
    stack, occupancy = read_stack(tmp_path / "covariates.tif"), fit.predict().occupancy
    assert occupancy.count() > 115_000
    assert occupancy.where((stack.elevation > 550) & (stack.canopy > 70)).mean() > 0.15
    assert occupancy.where(stack.elevation < 250).mean() < 0.005
