import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from scipy.special import expit

from isdm_gis import load_fit, plan_species, summarize_units, write_plan
from isdm_gis.covariates.years import format_years
from isdm_gis.planning.exports import Problem
from isdm_gis.planning.reliability import MapUncertainty
from tests.projects import GRID, HEIGHT, PROJECT, isdm, survey_table, true_occupancy, write_project

SETTINGS = """
[sources.single]
path = "single.csv"
detections = "{species}"
[sources.lowland]
path = "lowland.csv"
detections = "{species}"
trials = 4
[sources.timed]
path = "timed.csv"
detections = "{species}"
site = "site"
effort = ["minutes"]
[scenarios.wet]
rain = { expression = "rain + 50" }
[planning]
hexagons = "10km"
"""
SPECIES = ["lark", "relative", "rare", "lowland", "timed"]


def read_band(path):
    with rasterio.open(path) as raster:
        return raster.read(1)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("verdicts"), np.random.default_rng(1)
    project = write_project(directory, PROJECT.replace('["lark"]', str(SPECIES)) + SETTINGS)

    def simulate_presence(cells):
        return rng.random(len(cells)) < true_occupancy().ravel()[cells]

    atlas = pd.read_csv(directory / "atlas.csv")
    atlas.assign(rare=(atlas.index < 3) * 1).to_csv(directory / "atlas.csv", index=False)
    cells = rng.choice(GRID.mask.size, 1500)
    table = survey_table(cells, rng, relative=rng.binomial(1, 0.7 * simulate_presence(cells)))
    table.to_csv(directory / "single.csv", index=False)
    cells = rng.choice(np.flatnonzero(np.quantile(HEIGHT, 0.35) > HEIGHT), 500)
    table = survey_table(cells, rng, lowland=rng.binomial(4, 0.5 * simulate_presence(cells)))
    table.to_csv(directory / "lowland.csv", index=False)
    cells = rng.choice(GRID.mask.size, 300)
    table = survey_table(cells, rng, site=np.arange(300), present=simulate_presence(cells))
    table = table.assign(year=rng.choice([2015, 2016, 2017, 2021], 300)).loc[
        np.repeat(range(300), 3)
    ]
    table["minutes"] = rng.choice([10, 300], len(table), p=[0.8, 0.2])
    table["timed"] = rng.binomial(1, table.pop("present") * (1 - 0.5 ** (table["minutes"] / 10)))
    table.to_csv(directory / "timed.csv", index=False)
    result = isdm("run", project, "-o", directory / "out")
    assert result.exit_code == 0, result.output
    (directory / "output.txt").write_text(result.output, encoding="utf-8")
    return directory / "out"


def test_unreliable_species_are_left_out_of_richness_and_exports(results):
    plan, expected = results / "planning", ["lark", "relative", "timed"]
    assert list(pd.read_csv(plan / "marxan/input/spec.dat")["name"]) == expected
    assert list(pd.read_csv(plan / "prioritizr/features.csv")["name"]) == expected
    assert sorted(path.stem for path in plan.glob("zonation/*.tif")) == expected
    richness = sum(read_band(results / name / "occupancy.tif") for name in expected)
    assert read_band(plan / "richness.tif") == pytest.approx(richness, abs=1e-4)
    output = (results.parent / "output.txt").read_text(encoding="utf-8")
    for name in ("rare", "lowland"):
        assert f"{name} has the verdict 'do not rely on it', so it is left out" in output
        for path in ("species.csv", "units.csv", f"species/{name}/range.gpkg"):
            table = gpd.read_file(plan / path)
            assert set(table["verdict"][table["species"] == name]) == {"do not rely on it"}
    page = (results / "rare/report.html").read_text(encoding="utf-8")
    assert "Dominated by the prior" in page
    assert "Use the values to rank" not in page


def test_include_unreliable_exports_extrapolated_cells_at_their_lower_bound(results, tmp_path):
    options = "--species", "lowland", "--hexagons", "10km", "-o", tmp_path
    assert isdm("plan", results, *options, "--include-unreliable", "lowland").exit_code == 0
    mean, lower, mess = (
        read_band(results / f"lowland/{name}.tif")
        for name in ("occupancy", "occupancy_lower", "extrapolation")
    )
    expected = np.where(mess < 0, lower, mean)
    assert read_band(tmp_path / "zonation/lowland.tif") == pytest.approx(expected, abs=1e-5)
    amounts = pd.read_csv(tmp_path / "marxan/input/puvspr.dat")["amount"]
    assert amounts.sum() == pytest.approx(expected.sum(), rel=2e-3)
    assert list(pd.read_csv(tmp_path / "marxan/features.csv")["verdict"]) == ["do not rely on it"]

    result = isdm("plan", results, *options, "--include-unreliable", "lowlnd")
    assert result.exit_code == 2
    assert "'lowlnd'" in result.output


def test_a_plan_of_only_unreliable_species_has_no_exports(results, tmp_path):
    write_plan(results, tmp_path / "plan", species="rare", hexagons="10km")
    names = {path.name for path in (tmp_path / "plan").iterdir()}
    assert names.isdisjoint({"marxan", "prioritizr", "zonation", "richness.tif"})
    assert isdm("report", results, "--planning", tmp_path / "plan", "-o", tmp_path).exit_code == 0


def test_relative_species_have_shares_and_no_areas(results):
    plan = results / "planning"
    for name in ("species.csv", "units.csv"):
        rows = pd.read_csv(plan / name).query("species == 'relative'")
        assert rows.filter(regex="(occupied|range|gain|loss|stable).*km2").isna().all(axis=None)
    assert rows["occupied_share"].sum() == pytest.approx(2, rel=1e-3)  # two dates
    assert gpd.read_file(plan / "units.gpkg").filter(regex="relative.*km2").columns.empty
    assert "area_km2" not in gpd.read_file(plan / "species/relative/range.gpkg")
    amounts = pd.read_csv(plan / "marxan/input/puvspr.dat").query("species == 2")["amount"]
    assert amounts.sum() == pytest.approx(1, rel=1e-3)
    assert gpd.read_file(plan / "prioritizr/units.gpkg")["relative"].sum() == pytest.approx(1, 1e-3)
    assert read_band(plan / "zonation/relative.tif").sum() == pytest.approx(1, rel=1e-3)
    assert "km²" not in (results / "relative/report.html").read_text(encoding="utf-8")


def test_python_functions_give_relative_shares_draw_by_draw(results):
    fit = load_fit(results / "relative/fit.nc")
    west, south, east, north = GRID.bounds
    half = shapely.box(west, south, (west + east) / 2, north)
    unit = summarize_units(fit, gpd.GeoDataFrame(geometry=[half], crs=GRID.crs)).iloc[0]
    cells, draws = map(np.concatenate, zip(*fit.cell_draws(), strict=True))
    shares = draws[cells % 50 < 25].sum(axis=0) / draws.sum(axis=0)
    actual = [unit[f"occupied_share{suffix}"] for suffix in ("", "_lower", "_upper")]
    assert actual == pytest.approx([shares.mean(), *np.quantile(shares, [0.025, 0.975])], abs=1e-3)
    assert "occupied_km2" not in unit
    assert [name for name in plan_species(fit).totals if "km2" in name] == ["mapped_km2"]


@pytest.mark.parametrize(
    ("intercept", "intercept_sd", "slope", "slope_sd", "detected_sites", "is_dominated"),
    [
        (0, 2.5, 0, 2.5, 50, True),  # the prior itself
        (0, 1.5, 1, 0.1, 5, True),  # few detections and an unknown level
        (-6, 0.7, 0, 1.0, 2, True),  # a known level but no known pattern
        (0, 1.5, 1, 0.1, 300, False),  # relative, with a known pattern
        (-4, 0.3, 1, 0.2, 15, False),  # rare and well estimated
        (0, 0.1, 0, 0.1, 300, False),  # uniform and well estimated
    ],
)
def test_prior_dominance(intercept, intercept_sd, slope, slope_sd, detected_sites, is_dominated):
    rng = np.random.default_rng(0)
    slopes = np.outer(np.linspace(-2, 2, 100), rng.normal(slope, slope_sd, 500))
    draws = expit(rng.normal(intercept, intercept_sd, 500) + slopes)
    reason = MapUncertainty.from_draws(draws, detected_sites).explain_prior_dominance()
    assert bool(reason) == is_dominated


def test_costs_and_amounts_are_scaled_into_the_presolve_limits(tmp_path):
    shapes = gpd.GeoSeries(shapely.box(np.arange(3), 0, np.arange(3) + 1, 1), crs=GRID.crs)
    attributes = pd.DataFrame({"unit": [1, 2, 3], "cost": [5e9, 2e7, 0.0]})
    amounts = pd.DataFrame({"large": [9e5] * 3, "tiny": [1e-8] * 3, "usual": [1.0, 2, np.nan]})
    species = pd.DataFrame({"name": amounts.columns, "occupancy_scale": "absolute"})
    problem = Problem(shapes, attributes, amounts, species, 0.5)
    problem.write_marxan(tmp_path / "marxan")
    problem.write_prioritizr(tmp_path / "prioritizr")
    units = gpd.read_file(tmp_path / "prioritizr/units.gpkg")
    marxan_costs = pd.read_csv(tmp_path / "marxan/input/pu.dat")["cost"]
    assert list(units["cost"]) == list(marxan_costs) == [5000, 20, 0]
    assert "divided by 1,000,000" in (tmp_path / "prioritizr/README.txt").read_text()
    divisors = pd.read_csv(tmp_path / "prioritizr/features.csv")["amount_divisor"].to_numpy()
    assert divisors == pytest.approx([1e3, 1e-6, 1])
    assert (units[amounts.columns] * divisors).to_numpy() == pytest.approx(amounts.fillna(0).values)
    assert (0.5 * units[amounts.columns].sum()).between(1e-6, 1e6).all()


def test_the_report_gives_the_median_visit_and_the_pooled_years(results):
    summary = json.loads((results / "timed/summary.json").read_text(encoding="utf-8"))
    median = summary["median_detection"]["timed"][0]
    assert median == pytest.approx(0.5, abs=0.08)  # at the mean effort it is 0.99
    page = (results / "timed/report.html").read_text(encoding="utf-8")
    assert f"(the median record): {median:.0%}" in page
    assert "timed, 2015 to 2017 and 2021. These years are pooled" in page
    assert "pooled" not in (results / "lark/report.html").read_text(encoding="utf-8")
    assert format_years([2020]) == "2020"
