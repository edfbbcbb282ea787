"""Thinning across years, numeric-looking classes, and the record limit."""

import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, make_grid, thin
from isdm_gis.surveys import read as reader
from isdm_gis.surveys.io import tables
from isdm_gis.surveys.settings import TableSettings
from tests.surveys.downloads import read

YEARS = [2019, 2020, 2021]


@pytest.fixture
def panel():
    """Two hexagons, each with two routes a metre apart, run twice in each of three years."""
    index = pd.MultiIndex.from_product([range(4), YEARS, [1, 2]], names=["route", "year", "run"])
    table = index.to_frame(index=False)
    return table.assign(
        lon=-77.0 + table.route // 2 + table.route * 1e-5, lat=41.0, bird=table.run - 1
    )


@pytest.mark.parametrize(("keys", "runs"), [({"site": "route"}, 2), ({}, 1)])
def test_thinned_source_keeps_every_year_of_a_location(panel, keys, runs):
    source = {"path": panel, "detections": "bird", "thin": "1km", **keys}
    kept = read({"a": source}, columns=["route"])["a"].covariates
    assert kept.groupby(kept.route // 2)["route"].nunique().tolist() == [1, 1]
    assert kept.groupby("route")["year"].agg(sorted).tolist() == [sorted(YEARS * runs)] * 2


@pytest.mark.parametrize("column", ["year", "Yr", "date"])
def test_thin_keeps_every_year_of_a_location_in_any_row_order(panel, column):
    seasons = panel.year.map("{}-06-01".format) if column == "date" else panel.year
    records = panel.drop(columns="year").assign(**{column: seasons})
    kept = panel.loc[thin(records).index]
    assert kept.groupby("route")["year"].agg(sorted).tolist() == [YEARS] * 2
    assert set(thin(records.sample(frac=1, random_state=0)).index) == set(kept.index)


def test_checklists_and_single_seasons_keep_one_record_a_hexagon(panel):
    assert len(thin(panel.assign(checklist_id=range(len(panel))))) == 2
    assert len(thin(panel.assign(protocol="Stationary"))) == 2
    assert (
        len(read({"a": {"path": panel, "detections": "bird", "thin": "1km", "year": False}})["a"])
        == 2
    )


def read_sources(sources, columns=(), grid=None, **options):
    return reader.read_sources(
        {name: TableSettings.parse(keys) for name, keys in sources.items()},
        ["bird"],
        dict.fromkeys(sources, columns),
        grid=grid,
        within_grid=sources if grid else (),
        need_places=False,
        seed=None,
        **options,
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("1.1", "1.10", ["1.1", "1.10"]),
        ("7", "007", ["7", "007"]),
        ("12345678901", "12345678902", ["12345678901", "12345678902"]),
        ("41", "41.0", [41, 41]),
        ("02", "10", [2, 10]),
    ],
)
def test_classes_stay_distinct_across_sources(first, second, expected):
    frames = [
        pd.DataFrame({"plot": [label], "cover": [label], "bird": 1}) for label in (first, second)
    ]
    sources = {str(n): {"path": frame, "detections": "bird"} for n, frame in enumerate(frames)}
    surveys = read_sources(sources, ["plot", "cover"], categorical=["plot"])
    values = pd.concat(survey.covariates for survey in surveys.values())
    assert values["plot"].tolist() == expected
    assert values["cover"].tolist() == [float(first), float(second)]


def test_table_to_predict_keeps_the_classes_of_the_fit(tmp_path):
    (tmp_path / "t.csv").write_text("plot,cover\n1.10,02\n")
    table = tables.read_table(tmp_path / "t.csv", {"plot": ["1.1", "1.10"], "cover": ["2", "3"]})
    assert table.iloc[0].tolist() == ["1.10", 2]


LONG = {"species_column": "taxon", "survey": "survey"}
PRESENCES = {"species_column": "taxon", "presence_only": True}
WIDE = {"detections": ["bird", "second"], "visits": {"round": [1, 2]}}


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("keys", "bounds", "record_count"),
    [
        ({"detections": "bird", "years": 2020}, None, 100),
        ({"detections": "bird"}, (-77.1, 40.9, -76.9, 41.1), 200),
        (LONG, None, 50),
        (PRESENCES, None, 200),
        (WIDE, None, 800),
        ({**WIDE, "years": 2020}, None, 200),
    ],
)
def test_limit_applies_to_filtered_records_before_the_full_read(
    tmp_path, monkeypatch, suffix, keys, bounds, record_count
):
    row = np.arange(400)
    frame = pd.DataFrame({"survey": row % 50, "bird": row % 2, "second": row % 2, "lat": 41.0})
    frame = frame.assign(lon=-77 + row % 2, taxon=np.where(row < 200, "bird", "other"))
    frame = frame.assign(year=2020 + row // 100) if "years" in keys else frame
    path = tmp_path / f"t.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    monkeypatch.setattr(tables, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(tables, "CHUNK_VALUES", 300)

    def read_with_limit(limit):
        def check(name, count):
            if count > limit:
                raise InputError(f"{count} records")

        grid = bounds and make_grid(bounds=bounds)
        return read_sources({"a": {"path": path, **keys}}, grid=grid, check_record_count=check)

    assert len(read_with_limit(record_count)["a"]) == record_count
    monkeypatch.setattr(reader, "open_table", lambda *_: pytest.fail("the table was loaded"))
    with pytest.raises(InputError, match=f"{record_count} records"):
        read_with_limit(record_count - 1)
