import json
import shlex
import shutil
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
from click.testing import CliRunner

import isdm_gis
from isdm_gis.cli.main import main

SAMPLE_DATA = Path(__file__).resolve().parents[2] / "sample_data"
EBIRD = "import ebird ebird/ebd.txt ebird/ebd_sampling.txt -s 'Ridge Warbler'"


@pytest.fixture
def isdm(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE_DATA, tmp_path / "my données"))

    def run(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


def test_from_a_download_to_a_summary_as_in_python(isdm):
    filters = "--season 05-25 07-05 --years 2021 2022 --max-duration 120 --keep 'time<10'"
    imported = isdm(f"{EBIRD} {filters} --within landscape/region.gpkg -o a.gpkg --progress json")
    assert json.loads(imported.stderr.splitlines()[-1])["finished"]
    expected = isdm_gis.import_ebird(
        "ebird",
        species="Ridge Warbler",
        season=("05-25", "07-05"),
        years=(2021, 2022),
        keep={"duration": {"above": 0, "below": 120}, "time": {"below": 10}},
    )
    ledger = pd.read_csv("a_ledger.csv")["records"]
    assert ledger.iloc[0] == ledger[1:].sum()
    assert ledger.iloc[-1] == len(geopandas.read_file("a.gpkg")) == len(expected)

    assert "H3 resolution 7" in isdm("thin a.gpkg --spacing 3km --seed 5 -o b.csv").stdout
    thinned = isdm_gis.thin(expected, "3km", seed=5)
    assert pd.read_csv("b.csv")["checklist_id"].tolist() == thinned["checklist_id"].tolist()

    isdm("summarize b.csv --like truth/ridge_warbler.tif --radius 2km -o c.tif")
    grid = isdm_gis.make_grid(like="truth/ridge_warbler.tif")
    with rasterio.open("c.tif") as raster:
        summary = isdm_gis.summarize(thinned, grid, radius=2000)
        np.testing.assert_array_equal(raster.read(), summary.to_dataarray())

    isdm("summarize b.csv --at atlas.csv -o d.parquet")
    at_points = isdm_gis.summarize_at(thinned, pd.read_csv("atlas.csv"))
    assert pd.read_parquet("d.parquet")["checklists"].equals(at_points["checklists"])


def test_bbs_and_gbif(isdm):
    files = "bbs --routes bbs/routes.csv --weather bbs/weather.csv --stops bbs/stops.csv"
    isdm(f"import bbs {files} -s 'warbler=99010' -s 'either=99010,99020' -o bbs.csv")
    stops = pd.read_csv("bbs.csv")
    assert len(stops) == 3500
    assert 0 < stops["warbler"].sum() < stops["either"].sum()
    isdm("import gbif gbif.csv -s 'Fictornis montanus' --max-uncertainty 100m -o gbif.parquet")
    assert pd.read_parquet("gbif.parquet")["uncertainty"].max() == 30


def test_thinning_keeps_codes_as_text(isdm):
    Path("a.csv").write_text("plot;country;lon;lat\n007;NA;17,5;-22,25\n")
    isdm("thin a.csv -o b.csv")
    assert Path("b.csv").read_text().replace('"', "").split()[1] == "007,NA,17.5,-22.25"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{EBIRD} -s 'Vally Pipit' -o out.csv", "Did you mean 'Valley Pipit'"),
        (f"{EBIRD} -s 'date=Valley Pipit' -o out.csv", "two columns called 'date'"),
        (f"{EBIRD} -o out.shp", "must end in"),
        (f"{EBIRD} --keep 'duration~3' -o out.csv", "not a condition"),
        (f"{EBIRD} --keep 'duraton<3' -o out.csv", "Did you mean 'duration'"),
        (f"{EBIRD} --season 25-05 05-07 -o out.csv", "not a month and day"),
        (f"{EBIRD} --bounds 40 -79 42 -77 -o out.csv", "longitude first"),
        ("import gbif atlas.csv -s x -o out.csv", "tab-separated"),
        ("thin atlas.csv -o atlas.csv --overwrite", "also an input"),
        ("thin landscape/roads.gpkg -o out.csv", "must be one point"),
        ("thin landscape/dem.tif -o out.csv", "dem.tif"),
        ("summarize atlas.csv --radius 5 -o out.tif", "unit"),
        ("summarize atlas.csv --resolution 1m -o out.tif", "limit"),
        ("example .", "--overwrite"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(isdm, line, message):
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*.*")}
    assert message in isdm(line, status=2).stderr
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*.*")} == before


def test_sums_around_points_in_metres(isdm):
    Path("a.csv").write_text("x,y,bird\n291000,4597000,2\n291900,4597000,0\n295000,4597000,1\n")
    shutil.copy("a.csv", "b.csv")
    for at in ("a.csv", "b.csv --at-crs EPSG:26918"):
        isdm(f"summarize a.csv -s bird --crs EPSG:26918 --at {at} -o c.csv")
        assert pd.read_csv("c.csv")["checklists"].tolist() == [2, 2, 1]
