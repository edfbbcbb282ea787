import zipfile

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
from pyproj import Geod

from isdm_gis import InputError, import_bbs
from isdm_gis.core.progress import collect_notices
from tests.surveys.downloads import dropped, read

STOP_HEADER = ",".join(f"Stop{stop}" for stop in range(1, 51))
STARTS = {72: (-77.0, 41.0), 61: (-75.0, 43.0)}
WGS84 = Geod(ellps="WGS84")


def counts_row(state, year, aou, birds, rpid=101):
    stops = ",".join(f"{birds.get(stop, 0)!s:<6}" for stop in range(1, 51))
    return f"840,{state:02},001,{rpid},{year},{aou:05},{stops}"


@pytest.fixture
def files(tmp_path):
    """Route 1 in two states, padded as the USGS pads it."""
    texts = {
        "fifty1.csv": [
            f"CountryNum,StateNum,Route,RPID,Year,AOU,{STOP_HEADER}",
            counts_row(72, 2019, 7550, {1: 2, 50: 1}),
            counts_row(72, 2019, 6550, {3: 1}),
            counts_row(72, 2019, 6560, {3: 2, 4: "NULL"}),
            counts_row(61, 2019, 4880, {1: 1}),
            counts_row(72, 2018, 7550, {2: 1}),
            counts_row(72, 2019, 7550, {7: 1}, rpid=102),
        ],
        "routes.csv": [
            "CountryNum,StateNum,Route,RouteName,Latitude,Longitude",
            "840,72,001,RIVIÈRE,41.0  ,-77.0 ",
            "840,61,001,CAÑON,43.0  ,-75.0 ",
        ],
        "weather.csv": [
            "CountryNum,StateNum,Route,RPID,Year,Month,Day,StartTime,EndTime,RunType",
            "840,72,001,101,2019,6,10,0500,0908,1",
            "840,61,001,101,2019,6,11,530,NULL,1",
            "840,72,001,101,2018,6,10,0500,0900,0",
            "840,72,001,102,2019,6,20,0500,0900,1",
            "840,72,001,101,1985,6,10,0500,0900,1",
        ],
    }
    for name, lines in texts.items():
        (tmp_path / name).write_bytes("\r\n".join([*lines, ""]).encode("latin-1"))
    return [tmp_path / name for name in texts]


def stop_table():
    return pd.DataFrame(
        [(state, 1, n, x + n / 100, y) for state, (x, y) in STARTS.items() for n in range(1, 51)],
        columns=["StateNum", "Route", "Stop", "lon", "lat"],
    )


def saved(table, directory):
    table.to_csv(directory / "stops.csv", index=False)
    return directory / "stops.csv"


def test_zeros_come_only_from_accepted_runs_with_stop_data(files, tmp_path):
    stops = saved(stop_table(), tmp_path)
    layer = import_bbs(*files, species="thrush", names={"thrush": 7550}, stops=stops)
    assert dropped(layer) == {
        "run not accepted (RunType is not 1)": 50,
        "not the standard protocol (RPID is not 101)": 50,
        "run without stop-level counts": 50,
    }
    found = layer[layer["thrush"] == 1]
    assert found["survey_id"].tolist() == ["840-72-1-2019-1", "840-72-1-2019-50"]
    assert found["thrush_count"].tolist() == [2, 1]
    assert found["time"].tolist() == pytest.approx([5, 9 + 5 / 60])
    assert found.geometry.x.tolist() == [-76.99, -76.5]
    assert layer.groupby("state")["day"].first().to_dict() == {61: 162, 72: 161}


def test_without_places_only_stop_1_is_used(files):
    with collect_notices() as notices:
        layer = import_bbs(*files, species="7550")
    assert layer[["stop", "longitude", "7550"]].to_numpy().tolist() == [[1, -77, 1], [1, -75, 0]]
    assert dropped(layer)["the stop has no known place; only stop 1 is at a route's start"] == 98
    assert "only their stop 1" in notices[0]


def test_a_name_covers_its_subspecies_codes(files, tmp_path):
    (tmp_path / "list.csv").write_text(
        "AOU,English_Common_Name,Genus,Species\n"
        "6550,(Myrtle Warbler) Yellow-rumped Warbler,Setophaga,coronata coronata\n"
        "6560,(Audubon's Warbler) Yellow-rumped Warbler,Setophaga,coronata auduboni\n"
    )
    keys = {"species_list": tmp_path / "list.csv", "stops": saved(stop_table(), tmp_path)}
    for name in ("Yellow-rumped Warbler", "Setophaga coronata"):
        layer = import_bbs(*files, species=name, **keys)
        assert layer[f"{name}_count"][:5].fillna(-1).tolist() == [0, 0, 3, -1, 0]
    with pytest.raises(InputError, match="Did you mean 'Yellow-rumped Warbler'"):
        import_bbs(*files, species="Yellowrumped Warbler", **keys)
    with pytest.raises(InputError, match="AOU codes"):
        import_bbs(*files, species="Wood Thrush")
    with pytest.raises(InputError, match="no record of '7551'"):
        import_bbs(*files, species="7551")


def test_nested_archives(files, tmp_path):
    with zipfile.ZipFile(tmp_path / "Fifty1.zip", "w") as inner:
        inner.write(files[0], "fifty1.csv")
    with zipfile.ZipFile(tmp_path / "50-StopData.zip", "w") as outer:
        outer.write(tmp_path / "Fifty1.zip", "1997ToPresent_SurveyWide/Fifty1.zip")
    layer = import_bbs(tmp_path / "50-StopData.zip", *files[1:], species="7550")
    pd.testing.assert_frame_equal(layer, import_bbs(*files, species="7550"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stops: stops.assign(lon=-77), "at one place"),
        (lambda stops: stops.drop(columns="StateNum"), "which state"),
        (
            lambda stops: stops.rename(columns={"lon": "lat", "lat": "lon"}),
            "from its route's start",
        ),
        (lambda stops: stops.assign(Stop=stops["Stop"] - 1), "numbered 1 to 50"),
        (lambda stops: pd.concat([stops, stops[:1].assign(lat=41.01)]), "elsewhere"),
        (lambda stops: stops.assign(StateNum=42), "Pennsylvania is 72"),
    ],
)
def test_bad_stop_tables(files, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        import_bbs(*files, species="7550", stops=saved(change(stop_table()), tmp_path))


@pytest.mark.parametrize(("kilometres", "placed"), [(45, 50), (10, 13)])
def test_stops_along_a_line_drawn_backwards_in_pieces(files, tmp_path, kilometres, placed):
    x, y, _ = WGS84.fwd(
        *np.broadcast_arrays(-77.0, 41.0, 60.0, np.linspace(0, kilometres * 1e3, 9))
    )
    vertices = np.c_[x, y]
    pieces = shapely.MultiLineString([vertices[4:], vertices[4::-1]])
    lines = geopandas.GeoDataFrame({"rteno": [72001]}, geometry=[pieces], crs=4326)
    lines.to_crs(5070).to_file(tmp_path / "lines.gpkg")
    layer = import_bbs(*files, species="7550", route_lines=tmp_path / "lines.gpkg")
    along = layer[layer["state"] == 72]
    apart = WGS84.inv(*np.broadcast_arrays(-77.0, 41.0, along["longitude"], along["latitude"]))[2]
    np.testing.assert_allclose(apart, 804.672 * np.arange(placed), atol=0.01)
    assert layer.loc[layer["state"] == 61, "stop"].tolist() == [1]


@pytest.mark.parametrize(("seen", "listed"), [(1, ["Hermit Thrush"]), (40, [])])
def test_a_species_that_only_the_list_has_is_zeros_in_whole_counts(files, tmp_path, seen, listed):
    pd.read_csv(files[2]).assign(TotalSpp=seen).to_csv(files[2], index=False)
    (tmp_path / "list.csv").write_text(
        "AOU,English_Common_Name,Genus,Species\n7550,Wood Thrush,Hylocichla,mustelina\n"
        "7590,Hermit Thrush,Catharus,guttatus\n"
    )
    with pytest.raises(InputError, match="no record of 'Hermit Thrush'"):
        import_bbs(*files, species="Hermit Thrush", species_list=tmp_path / "list.csv")
    keys = dict(zip(["path", "routes", "weather"], files, strict=True))
    source = {"format": "bbs", "species_list": tmp_path / "list.csv", **keys}
    survey = read({"bbs": source}, ["Wood Thrush", "Hermit Thrush"])["bbs"]
    assert survey.species == ("Wood Thrush", *listed)


def test_codes_that_the_species_list_lacks_are_reported(files, tmp_path):
    species_list = tmp_path / "list.csv"
    species_list.write_text(
        "AOU,English_Common_Name,Genus,Species\n6550,Myrtle Warbler,Setophaga,coronata\n"
        "7550,Wood Thrush,Hylocichla,mustelina\n4880,American Crow,Corvus,brachyrhynchos\n"
    )
    keys = {"species": "Myrtle Warbler", "species_list": species_list}
    with collect_notices() as notices:
        import_bbs(*files, **keys)
        import_bbs(*files, **keys, names={"Myrtle Warbler": [6550, 6560]})
    (notice,) = [text for text in notices if "AOU" in text]
    assert "lacks: 6560 (nearest: 6550, Myrtle Warbler)." in notice


def test_stop_is_one_site_in_every_year(files, tmp_path):
    weather = files[2].read_text().replace("0500,0900,0", "0500,0900,1")
    files[2].write_text(weather)
    source = dict(zip(["path", "routes", "weather"], files, strict=True))
    source |= {"format": "bbs", "names": {"bird": 7550}, "thin": "1km"}
    table = read({"a": source})["a"]
    assert sorted(zip(table.points.x, table.year, strict=True)) == [
        (-77, 2018),
        (-77, 2019),
        (-75, 2019),
    ]
    assert len(set(table.site)) == 2
