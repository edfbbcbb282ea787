import hashlib
import os
import re
import shutil

import geopandas as gpd
import pandas as pd
import pytest
from PIL import Image
from selenium import webdriver

from isdm_gis import __version__, load_fit, run_project
from tests.projects import PROJECT, RAIN, contents, isdm, write_flock, write_project

HOSTILE = "<img src=x onerror=alert(1)> & co"
EXTRA = """
[scenarios.wet]
rain = { expression = "rain + 400" }
[validation]
holdout = 0.5
[planning]
hexagons = "10km"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = write_flock(tmp_path_factory.mktemp("report"), ("lark", HOSTILE), EXTRA)
    run_project(project, project.parent / "out")
    return project.parent / "out"


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        assert not os.environ.get("ISDM_REQUIRE_BROWSER"), "Chromium is not installed"
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    flags = ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chromium:
        yield chromium


def get_text(browser, selector):
    return browser.find_element("css selector", selector).text


def test_a_report_stands_alone_in_a_browser_and_opens_with_its_verdict(run, browser, tmp_path):
    browser.get(shutil.copy(run / "lark/report.html", tmp_path / "alone.html").as_uri())
    sections = [item.get_attribute("id") for item in browser.find_elements("tag name", "section")]
    assert sections[:2] == ["verdict", "maps"]
    assert {"response", "detection", "validation", "ledger", "odmap"} <= set(sections)
    verdict = get_text(browser, "#verdict")
    # The stored range is rounded outwards, so it is the fit's and not the raster's.
    max_rain = load_fit(run / "lark/fit.nc").response("rain")["rain"].max().item()
    assert max_rain == pytest.approx(RAIN.max(), abs=(RAIN.max() - RAIN.min()) / 32)
    too_wet = f"{(max_rain < RAIN + 400).mean():.0%} extrapolated"
    for answer in ("Converged", "Calibrated on held-out", "Absolute occupancy", too_wet):
        assert answer in verdict
    odmap = get_text(browser, "#odmap")
    assert hashlib.sha256((run.parent / "atlas.csv").read_bytes()).hexdigest() in odmap
    assert all(fact in odmap for fact in (__version__, "50% of places"))
    assert len(browser.find_elements("css selector", "#maps image, #maps img")) >= 3
    charts = browser.find_elements("css selector", "#response img")
    assert [chart.get_attribute("alt") for chart in charts] == [
        "occupancy against height",
        "occupancy against rain",
    ]
    assert browser.execute_script("return [...document.images].every(image => image.naturalWidth)")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_the_index_leads_to_each_species_and_names_stay_text(run, browser):
    browser.get((run / "report.html").as_uri())
    browser.find_element("link text", HOSTILE).click()
    assert get_text(browser, "h1") == HOSTILE
    assert "barely tells places apart" in get_text(browser, "#verdict")  # its records are noise
    assert not browser.find_elements("css selector", "[onerror]")


def test_the_slide_is_wide_screen(run):
    with Image.open(run / "lark/maps.png") as slide:
        assert slide.width * 9 == slide.height * 16 >= 1080 * 16


def test_no_report_or_export_holds_record_coordinates(run):
    atlas = pd.read_csv(run.parent / "atlas.csv")
    points = gpd.GeoSeries.from_xy(atlas.longitude, atlas.latitude, crs=4326)
    places = {f"{abs(value):.6f}"[:7] for value in [*points.x, *points.y]}
    shared = [path for path in contents(run) if "observations" not in path.parts]
    for path in [path for path in shared if path.suffix == ".html"]:
        assert not places & set(re.findall(r"\b\d\d\.\d{4}", path.read_text())), path
    for path in [path for path in shared if path.suffix == ".gpkg"]:
        assert set(gpd.read_file(path).geom_type) <= {"Polygon", "MultiPolygon"}
    exact = [b"%.6f" % atlas.latitude[0], atlas.latitude[0].tobytes()]
    assert not any(item in path.read_bytes() for path in shared for item in exact)


def test_reports_are_written_again_from_the_results_alone(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved", ignore=shutil.ignore_patterns("observations"))
    assert isdm("report", moved, "-o", tmp_path / "again").exit_code == 0
    assert (tmp_path / "again/lark/report.html").read_text() == (
        run / "lark/report.html"
    ).read_text()


def test_the_verdict_flags_relative_and_untested_maps(tmp_path):
    project = write_project(tmp_path, PROJECT.replace("trials = 4", ""))
    atlas = pd.read_csv(tmp_path / "atlas.csv")
    atlas.assign(lark=atlas.lark.clip(upper=1)).to_csv(tmp_path / "atlas.csv", index=False)
    run_project(project, tmp_path / "out")
    page = (tmp_path / "out/lark/report.html").read_text()
    for answer in ("Use this map with care", "Relative occupancy only", "Not tested on held-out"):
        assert answer in page
