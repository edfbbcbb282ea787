"""The columns of a SurveyTable, from a file or from memory."""

import geopandas
import numpy as np
import pandas as pd
import pytest

from isdm_gis.core.errors import InputError
from tests.surveys.downloads import read

VISITS = pd.DataFrame(
    {
        "plot": ["b", "b", "a", "b", "a"],
        "year": [2020, 2020, 2020, 2021, 2021],
        "bird": [3, 0, 1, 2, np.nan],
        "wind": [0.5, 1.5, 2.5, 3.5, 4.5],
        "lon": [-77.1, -77.1, -77.2, -77.1, -77.2],
        "lat": 41.0,
    }
)
KEYS = {"counts": "bird", "site": "plot"}


@pytest.mark.parametrize("form", ["file", "frame", "indexed", "categorical", "geometry"])
def test_site_year_visit_and_count_stay_separate(tmp_path, form):
    VISITS.to_csv(tmp_path / "visits.csv", index=False)
    points = geopandas.points_from_xy(VISITS.lon, VISITS.lat, crs=4326)
    path = {
        "file": tmp_path / "visits.csv",
        "frame": VISITS,
        "indexed": VISITS.set_index(["plot", "year"]),
        "categorical": VISITS.astype({"plot": "category", "bird": "Int64"}),
        "geometry": geopandas.GeoDataFrame(VISITS.drop(columns=["lon", "lat"]), geometry=points),
    }[form]
    table = read({"a": {"path": path, **KEYS}}, columns=["wind"])["a"].select_species("bird")
    assert table.site.tolist() == [1, 1, 0, 1]
    assert table.year.tolist() == [2020, 2020, 2020, 2021]
    assert table.visit.tolist() == [0, 1, 0, 0]
    assert table.counts.tolist() == [3, 0, 1, 2]
    assert table.detections.tolist() == [1, 0, 1, 1]
    assert table.compute_site_year_codes().tolist() == [0, 0, 1, 2]
    assert table.covariates["wind"].tolist() == [0.5, 1.5, 2.5, 3.5]
    assert table.points.x.tolist() == [-77.1, -77.1, -77.2, -77.1]


def test_frame_in_two_sources_counts_once():
    frame = VISITS.drop(columns=["lon", "lat"])
    tables = read({name: {"path": frame, **KEYS} for name in "ab"})
    assert [table.species for table in tables.values()] == [("bird",), ()]


def test_invalid_frame_is_refused_by_row():
    with pytest.raises(InputError, match=r"row 3: bird is '-1'"):
        read({"a": {"path": VISITS.assign(bird=[1, 0, -1, 0, 1]), **KEYS}})
    with pytest.raises(InputError, match="no rows"):
        read({"a": {"path": VISITS.iloc[:0], **KEYS}})
    with pytest.raises(InputError, match="not to a DataFrame"):
        read({"a": {"path": VISITS, "layer": "plots", **KEYS}})
