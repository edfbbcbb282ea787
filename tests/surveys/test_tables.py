import geopandas
import numpy as np
import pandas as pd
import pytest

from isdm_gis import InputError, make_grid
from isdm_gis.core.progress import collect_notices
from tests.surveys.downloads import read

CLEAN = """site,longitude,latitude,date,start,wind,bird
Étang,-77.125,41.25,2020-06-13,05:30,1.5,1
B,-77.25,41.5,2020-06-02,17:15,0.25,0
C,-77.5,41.75,2021-06-03,06:00,2,1
"""
KEYS = {"detections": "bird", "date": "date", "start_time": "start"}


@pytest.fixture
def table(tmp_path):
    def records(content, columns=(), species=("bird",), grid=None, **keys):
        path = tmp_path / "relevés 1.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        survey = read({"plots": {"path": path, **keys}}, species, columns, grid)["plots"]
        return survey.select_species(species[0])

    return records


def assert_clean(records):
    assert records.detections.tolist() == [1, 0, 1]
    assert records.points.x.tolist() == [-77.125, -77.25, -77.5]
    assert records.covariates.to_dict("list") == {
        "site": ["Étang", "B", "C"],
        "wind": [1.5, 0.25, 2],
        "day": [165, 154, 154],
        "time": [5.5, 17.25, 6],
        "year": [2020, 2020, 2021],
    }


def with_dates(*dates):
    text = CLEAN
    for old, new in zip(("2020-06-13", "2020-06-02", "2021-06-03"), dates, strict=True):
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", ",\r\n") + ",,,,,,,\r\n",
        "Plots of 2020\n\n" + CLEAN,
        "Plots of 2020, north\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Plots of 2020,,,,,,\n" + CLEAN,
        CLEAN.replace("longitude", "LONGITUDE").replace("bird", "Bird"),
        CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n"),
        CLEAN.replace("05:30", "5:30 AM").replace("17:15", "5:15 PM"),
        CLEAN.replace(":", ""),
        with_dates("13/06/2020", "02/06/2020", "03/06/2021"),
        with_dates("6/13/2020", "6/2/2020", "6/3/2021"),
        with_dates("13 Jun 2020", "2 Jun 2020", "3 Jun 2021"),
        with_dates("20200613", "20200602", "20210603"),
    ],
)
def test_files_as_people_save_them(table, content):
    assert_clean(table(content, ["site", "wind", "day", "time"], **KEYS))


@pytest.mark.parametrize("suffix", [".xlsx", ".gpkg", ".parquet"])
def test_workbooks_and_layers(tmp_path, suffix):
    (tmp_path / "a.csv").write_text(CLEAN, "utf-8")
    rows, path = pd.read_csv(tmp_path / "a.csv", parse_dates=["date"]), tmp_path / f"a{suffix}"
    points = geopandas.points_from_xy(rows["longitude"], rows["latitude"], crs=4326)
    layer = geopandas.GeoDataFrame(rows.drop(columns=["longitude", "latitude"]), geometry=points)
    if suffix == ".xlsx":
        rows.to_excel(path, startrow=2, index=False)
    else:
        (layer.to_file if suffix == ".gpkg" else layer.to_parquet)(path)
    survey = read({"a": {"path": path, **KEYS}}, columns=["site", "wind", "day", "time"])["a"]
    assert_clean(survey.select_species("bird"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_dates("01/06/2020", "02/06/2020", "03/06/2021"), "line 2.*date_format"),
        (with_dates("2020-06-13", "2020-06", "2021-06-03"), "line 3.*not a date"),
        (with_dates("13/06/2020", "06/14/2020", "03/06/2021"), "not written like the others"),
        (with_dates("2020-06-13", "02/06/2020", "2021-06-03"), "line 3.*not written like"),
        (with_dates("13/06/65", "14/06/65", "15/06/65"), "line 2.*four digits"),
        (with_dates(*["13 Jun 06:30"] * 3), "line 2.*four digits"),
        (CLEAN.replace(":", "."), "line 2.*minutes or parts of an hour"),
        (CLEAN.replace(":", "").replace("0600", "6.5"), "line 4.*not a time of day"),
        (CLEAN.replace("B,", '"B,').replace("C,", 'C",'), "line 3 opens a double quote"),
        (CLEAN.replace("17:15", "25:15"), "line 3.*not a time of day"),
        (CLEAN.replace(",1.5,", ',"1,500",').replace("0.25", "3"), "decimals or thousands"),
        (CLEAN.replace("0.25", "calm"), "line 3: wind is 'calm'"),
        (CLEAN.replace("0.25", "-9999"), "code for no data"),
        (CLEAN.replace("0.25,0", "0.25,2"), "more detections than trials"),
        (CLEAN.replace("0.25,0", "0.25,"), 'blank = "zero"'),
        (CLEAN.replace("B,", "B,north,"), "line 3 has 8 fields"),
        (CLEAN.replace("bird", "birds"), "Did you mean 'birds'"),
        (CLEAN.split("\n")[0], "no rows"),
        ("", "empty"),
        (CLEAN.replace("B,", "B\0,"), "line 3 holds a NUL"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(table, content, message):
    with pytest.raises(InputError, match=message):
        table(content, ["wind"], **KEYS)


def test_keys_settle_what_is_unclear(table):
    dates = with_dates("01/06/2020", "02/06/2020", "03/06/2021")
    assert (
        table(dates, ["day"], date_format="%d/%m/%Y", **KEYS).covariates["day"].tolist()[0] == 153
    )
    for mark, value in ((".", 1500), (",", 1.5)):
        text = 'bird,wind\n1,"1,500"\n0,3\n'
        assert (
            table(text, ["wind"], detections="bird", decimal=mark).covariates["wind"].iloc[0]
            == value
        )
    blanks = "id,bird\n1,1\n2,\n"
    assert table(blanks, detections="bird", blank="zero").detections.tolist() == [1, 0]
    assert table(blanks, detections="bird", blank="missing").detections.tolist() == [1]


@pytest.mark.parametrize("number", ["1,234.5", "1.234,5", "1\u00a0234,5", "1'234.5", "1234,5"])
def test_thousands_that_leave_no_doubt(table, number):
    text = f'bird,height\n1,"{number}"\n0,"−{number}"\n'
    assert table(text, ["height"], detections="bird").covariates["height"].tolist() == [
        1234.5,
        -1234.5,
    ]


def test_one_grouped_number_does_not_settle_another(table):
    with pytest.raises(InputError, match=r"line 3.*decimals or thousands"):
        table('bird,height\n1,"1,234.5"\n0,"1,234"\n', ["height"], detections="bird")


def test_degrees_have_no_thousands(table):
    assert table("lon;lat;bird\n-77,125;41.250;1\n", detections="bird").points.x == [-77.125]


def test_spellings_of_one_label(table):
    text = "site,cover,bird\nÉtang,field,1\nE\u0301TANG,Field,0\nB,field,0\n"
    records = table(text, ["cover"], detections="bird", site="site")
    assert records.covariates["cover"].tolist() == ["field"] * 3
    assert records.site.tolist() == [1, 1, 0]


def test_visits_trials_and_counts(table):
    text = "v1,v2,v3,n,day1,day2,day3\n1,0,1,4,1,2,3\n0,,0,2,4,,6\n,,,3,,,\n"
    summed = table(text, detections=["v1", "v2", "v3"])
    assert (summed.detections.tolist(), summed.trials.tolist()) == ([2, 0], [3, 2])
    assert summed.ledger.drops == (("visits", "visit not made", 1),)
    apart = table(text, ["day"], detections=["v1", "v2", "v3"])
    assert apart.covariates["day"].tolist() == [1, 2, 3, 4, 6]
    assert (apart.detections.tolist(), apart.site.tolist()) == ([1, 0, 1, 0, 0], [2, 2, 2, 3, 3])
    assert table(text, detections="v1", trials="n").trials.tolist() == [4, 2]
    assert table("id,n\n1,7\n2,X\n3,0\n", counts="n").detections.tolist() == [1, 1, 0]


def test_a_long_table_is_zero_filled(table):
    text = "plot,visit,code,n,band\nA,1,OVEN,2,near\nA,1,REVI,1,near\nA,2,REVI,1,near\n"
    text += "B,1,OVEN,1,far\nB,1,REVI,1,near\n"
    keys = {"species_column": "code", "survey": ["plot", "visit"], "names": {"bird": "oven"}}
    assert table(text, counts="n", **keys).detections.tolist() == [1, 0, 1]
    typed_once = "plot,visit,code,lon,lat\nA,1,REVI,,\nA,1,OVEN,-77,41\n"
    assert table(typed_once, **keys).points.x.tolist() == [-77]
    assert table(text, keep={"band": "near"}, **keys).detections.tolist() == [1, 0, 0]


def test_a_species_that_is_not_listed_is_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("owl,=1+1\n0,1\n0,0\n")
    keys = {"path": tmp_path / "a.csv", "detections": "{species}"}
    with collect_notices() as notices:
        assert read({"a": keys}, ["owl", "=1+1", "owls"])["a"].species == ("owl", "=1+1")
    assert "left out for owls" in notices[0]


def test_a_site_does_not_span_years(table):
    text = "site,year,bird\nA,2020,1\nA,2020,0\nA,2021,0\nB,2020,1\n"
    records = table(text, detections="bird", site="site")
    assert records.compute_site_year_codes().tolist() == [0, 0, 1, 2]


def test_filters_are_counted_in_order(table):
    keys = {"years": 2020, "season": ["06-10", "06-30"], "keep": {"wind": {"below": 2}}}
    ledger = table(CLEAN, **KEYS, **keys).ledger
    assert [drop.records for drop in ledger.drops] == [1, 1]
    assert ledger.to_frame()["records"].tolist() == [3, 1, 1, 1]
    with pytest.raises(InputError, match="Did you mean 'Étang'"):
        table(CLEAN, **KEYS, keep={"site": "Etang"})


@pytest.fixture(scope="module")
def grid():
    return make_grid(bounds=(-78, 41, -77, 42), resolution="10km")


def plots(**changes):
    table = pd.DataFrame({"lon": -77.5, "lat": np.linspace(41.1, 41.9, 20), "wind": 1.0, "bird": 1})
    return table.assign(**changes).to_csv(index=False)


def first(count, value, otherwise):
    return np.where(np.arange(20) < count, value, otherwise)


def test_blanks_are_counted_and_refused_above_a_tenth(table, grid):
    few = table(plots(lon=first(2, np.nan, -77.5)), detections="bird", grid=grid)
    assert few.ledger.drops == (("missing", "no value for coordinates", 2),)
    with pytest.raises(InputError, match=r"3 of 20 records \(15.0%\).*'coordinates'"):
        table(plots(lon=first(3, np.nan, -77.5)), detections="bird", grid=grid)
    windless = table(plots(wind=first(2, np.nan, 1)), ["wind"], detections="bird")
    assert windless.drop_missing(windless.covariates)[0].ledger.drops[0][1:] == (
        "no value for wind",
        2,
    )
    windless = table(plots(wind=first(3, np.nan, 1)), ["wind"], detections="bird")
    with pytest.raises(InputError, match=r"'wind' in 3.*line 2"):
        windless.drop_missing(windless.covariates)


def test_points_outside_the_region(table, grid):
    some = table(plots(lon=first(15, -70, -77.5)), detections="bird", grid=grid)
    assert some.ledger.drops == (("region", "outside the region", 15),)
    for changes, cause in [
        ({"lon": 41.5, "lat": -77.5}, "swapped"),
        ({"lon": 77.5}, "lost their sign"),
        ({"lon": 291_000, "lat": 4_597_000}, "metres taken for degrees"),
    ]:
        with pytest.raises(InputError, match=cause):
            table(plots(**changes), detections="bird", grid=grid)
    metres = plots(lon=291_000, lat=4_597_000)
    assert len(table(metres, detections="bird", grid=grid, crs="EPSG:26918")) == 20


SPECIMENS = "taxon,lon,lat,n\nowl,-77.1,41,2\nOwl,-77.2,41,\nwren,-77.3,41,1\nowl,-77.4,41,0\n"


@pytest.mark.parametrize(
    ("keys", "longitudes"),
    [
        ({}, [-77.1, -77.2, -77.3, -77.4]),
        ({"counts": "n"}, [-77.1, -77.3]),
        ({"species_column": "taxon"}, [-77.1, -77.2, -77.4]),
        ({"species_column": "taxon", "counts": "n"}, [-77.1, -77.2]),
    ],
)
def test_presences_in_a_plain_table(table, keys, longitudes):
    records = table(SPECIMENS, species=["owl"], presence_only=True, **keys)
    assert records.presence_only
    assert records.points.x.tolist() == longitudes
    assert records.detections.tolist() == [1] * len(longitudes)
    assert (records.ledger.read, records.ledger.used) == (4, len(longitudes))


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (SPECIMENS, {}, "all 2 species the same results"),
        (SPECIMENS, {"species_column": "taxon", "survey": "lon"}, "'survey' is for surveys"),
        ("taxon,n\nowl,1\n", {"species_column": "taxon"}, "no columns called longitude"),
    ],
)
def test_presences_that_are_unclear_are_refused(table, content, keys, message):
    with pytest.raises(InputError, match=message):
        table(content, species=["owl", "wren"], presence_only=True, **keys)


LONG = {"species_column": "code", "survey": "plot"}


@pytest.mark.parametrize("limit", [{"season": ["06-01", "06-30"]}, {"years": 2020}])
def test_a_date_typed_once_holds_for_the_whole_survey(table, limit):
    text = "plot,date,code\nA,2020-06-13,wren\nA,,bird\nB,2020-06-14,wren\nC,2019-01-01,bird\n"
    assert table(text, **LONG, **limit).detections.tolist() == [1, 0]


def test_a_survey_does_not_span_years(table):
    with pytest.raises(InputError, match=r"line 3: year is '2021'.*the key 'survey'"):
        table("plot,year,code\nA,2020,bird\nA,2021,wren\n", **LONG)


def test_a_visit_not_made_is_no_zero_for_the_species_that_a_survey_lacks(table):
    text = "plot,code,v1,v2,v3\nA,bird,1,0,1\nB,wren,1,0,\nC,,,,\n"
    assert table(text, detections=["v1", "v2", "v3"], **LONG).trials.tolist() == [3, 2, 3]


@pytest.mark.parametrize("label", ["Wood Thrush (northern)", "Wood Thrsh", "*wood thrush*"])
def test_a_near_name_that_is_not_counted_is_pointed_out(table, label):
    with collect_notices() as notices:
        table(f"plot,code\nA,Wood Thrush\nB,{label}\nC,Wood Duck\n", [], ["Wood Thrush"], **LONG)
    assert len(notices) == 1
    assert f": '{label}' will not count as Wood Thrush" in notices[0]


def test_unreadable_coordinates_that_are_not_needed_are_pointed_out(table):
    with collect_notices() as notices:
        assert table("lon,lat,bird\n(77),41,1\n", detections="bird").points is None
        table("id,bird\n1,1\n", detections="bird")
    assert len(notices) == 1
    assert "coordinates cannot be read" in notices[0]
    assert "77" not in notices[0]  # notices reach shareable reports


@pytest.mark.parametrize(
    "notes", [('"big oak', "x", "y"), ('"', '"', "y"), ('"oak', "x", '2" gap')]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_stray_quote_swallows_no_rows(table, notes, line_end):
    lines = ["id,bird,note", "0,1,plain", *(f"1,0,{note}" for note in notes)]
    with pytest.raises(InputError, match="line 3 opens a double quote"):
        table(line_end.join(lines), detections="bird")


def test_values_and_headers_that_span_lines(table):
    text = 'id,bird,"wind\n(m/s)",note\n1,1,2,"oak,\nand ash"\n2,0,3,x\n'
    records = table(text, ["wind (m/s)"], detections="bird")
    assert records.covariates["wind (m/s)"].to_dict() == {3: 2, 5: 3}


def test_times_near_midnight(table):
    text = "bird,date,start\n1,2020-06-13 05:30,0015\n0,2020-06-14,0020\n"
    assert table(text, ["time"], **KEYS).covariates["time"].tolist() == pytest.approx(
        [1 / 4, 1 / 3]
    )
    assert table(text, ["time"], detections="bird").covariates["time"].fillna(-1).tolist() == [
        5.5,
        -1,
    ]


def test_a_usual_column_of_clock_numbers_gives_the_time(table):
    records = table("start_time,bird\n0530,1\n0615,0\n", ["time"], detections="bird")
    assert list(records.covariates["time"]) == [5.5, 6.25]
