"""Multi-season and dynamic models through a project file and through Model, against a truth."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from scipy.special import expit

import isdm_gis
from isdm_gis import InputError, Model, Source
from isdm_gis.core.progress import collect_notices
from tests.projects import GRID, HEIGHT, isdm, survey_table, write_layer
from tests.rasters import read_band

YEARS = np.arange(2011, 2017)
STORAGE_ERROR = 1e-3  # fit.nc quantizes the draws of random effects
SCALED_HEIGHT = (HEIGHT - 580) / 120
FOREST = {
    year: np.random.default_rng(year).uniform(0, 1, GRID.shape).astype(np.float32) for year in YEARS
}
PROJECT = """
species = ["lark"]

[grid]
like = "height.tif"

[covariates]
height = { raster = "height.tif" }
forest = { raster = "forest_{year}.tif" }

[sources.plots]
path = "plots.csv"
site = "site"
detections = "{species}"
trials = 3

[model]
"""
STATIC = 'occupancy = "year * height + (1 | year)"\n'
DYNAMIC = 'occupancy = "height"\ncolonization = "forest"\nextinction = "height + (1 | year)"\n'
PRODUCTS = """
[scenarios.higher]
height = { raster = "higher.tif" }

[planning]
hexagons = "15km"

[validation]
years = 2016
"""
SUBMODEL = '[submodels.growth]\nprobability = "growth.tif"\nweight = 0.05\n'


def compute_static_truth():
    return np.array([expit(0.8 + SCALED_HEIGHT * (1 - 0.1 * t) - 0.3 * t) for t in range(6)])


def compute_rates(year):
    return expit(4 * FOREST[year] - 3.5), expit(-0.7 - SCALED_HEIGHT)


def compute_dynamic_truth():
    occupancy = [expit(1 + SCALED_HEIGHT)]
    for year in YEARS[:-1]:
        gain, loss = compute_rates(year)
        occupancy.append(occupancy[-1] * (1 - loss) + (1 - occupancy[-1]) * gain)
    return np.array(occupancy)


def simulate_plots(is_dynamic=False, site_count=400):
    """One row a site and year. A fifth are missed, and so is all of 2013."""
    rng = np.random.default_rng(0)
    cells = rng.choice(GRID.mask.size, site_count, replace=False)
    sites, tables = survey_table(cells, rng, site=range(site_count), cell=cells), []
    probability = compute_dynamic_truth()[0].flat[cells]
    for year, static in zip(YEARS, compute_static_truth(), strict=True):
        state = rng.random(site_count) < (probability if is_dynamic else static.flat[cells])
        table = sites.assign(year=year, lark=rng.binomial(3, 0.6 * state), state=state.astype(int))
        tables.append(table[(rng.random(site_count) < 0.8) & (year != 2013)])
        gain, loss = (rate.flat[cells] for rate in compute_rates(year))
        probability = np.where(state, 1 - loss, gain)
    return pd.concat(tables).sample(frac=1, random_state=0, ignore_index=True)


def write_project(directory, model, plots):
    layers = {"height": HEIGHT, "higher": HEIGHT + 60, "growth": expit(SCALED_HEIGHT)}
    for name, layer in (layers | {f"forest_{year}": FOREST[year] for year in YEARS}).items():
        write_layer(directory / f"{name}.tif", layer)
    plots.to_csv(directory / "plots.csv", index=False)
    (directory / "project.toml").write_text(PROJECT + model, encoding="utf-8")
    return directory / "project.toml"


def read_bands(path):
    with rasterio.open(path) as raster:
        return dict(zip(raster.descriptions, raster.read(), strict=True))


@pytest.fixture(scope="module", params=["static", "dynamic"])
def run(request, tmp_path_factory):
    """A species' directory, its fit, and its true occupancy by year."""
    directory, is_dynamic = tmp_path_factory.mktemp(request.param), request.param == "dynamic"
    model = (DYNAMIC if is_dynamic else STATIC) + PRODUCTS
    project = write_project(directory, model, simulate_plots(is_dynamic))
    (fit,) = isdm_gis.run_project(project, directory / "out").values()
    truth = compute_dynamic_truth() if is_dynamic else compute_static_truth()
    by_year = dict(zip(YEARS, truth, strict=True))
    return directory / "out/lark", fit, by_year


def test_trend_table_recovers_the_decline(run):
    directory, fit, truth = run
    table = pd.read_csv(directory / "trend.csv")
    is_dynamic = bool(fit.metadata.transition_formulas)
    assert table["year"].tolist() == [year for year in YEARS if is_dynamic or year != 2013]
    expected = np.array([truth[year].mean() for year in table["year"]])
    assert (abs(table["occupancy"] - expected) < 3 * table["occupancy_sd"]).all()
    np.testing.assert_allclose(table["occupied_km2"], table["occupancy"] * 2000, rtol=2e-3)
    last = table.iloc[-1]
    assert last["change_lower"] < expected[-1] - expected[0] < last["change_upper"] < 0
    assert last["decline_probability"] > 0.99
    assert table["verdict"].nunique() == 1
    reloaded, columns = fit.compute_trend(), ["year", "occupancy", "occupancy_sd", "change"]
    assert [*reloaded, "verdict"] == [*table]
    np.testing.assert_allclose(reloaded[columns], table[columns], atol=STORAGE_ERROR)


def test_maps_are_of_the_last_year_and_changes_run_forwards(run):
    directory, _, truth = run
    yearly, trend = (read_bands(directory / n) for n in ("years/occupancy.tif", "trend.tif"))
    sds = read_bands(directory / "years/occupancy_sd.tif")
    for year, layer in yearly.items():
        assert (np.abs(layer - truth[int(year)]) < 4 * sds[year]).all()
        assert sds[year].max() < 0.08
    np.testing.assert_allclose(read_band(directory / "occupancy.tif"), yearly["2016"], atol=1e-5)
    np.testing.assert_allclose(trend["change"], yearly["2016"] - yearly["2011"], atol=1e-5)
    assert (trend["decline_probability"][trend["change_upper"] < 0] >= 0.97).all()
    assert (read_band(directory / "extrapolation.tif") > 5).mean() > 0.5


def test_table_rows_take_their_own_year(run):
    directory, fit, _ = run
    rows = simulate_plots().head(50)
    yearly = read_bands(directory / "years/occupancy.tif")
    expected = [yearly[str(row.year)].flat[row.cell] for row in rows.itertuples()]
    np.testing.assert_allclose(fit.predict_table(rows)["occupancy"], expected, atol=STORAGE_ERROR)
    np.testing.assert_allclose(fit.occupancy_draws(rows).mean(axis=(0, 1)), expected, atol=0.01)
    with collect_notices() as notices:
        undated = fit.predict_table(rows.drop(columns="year"))["occupancy"]
    np.testing.assert_allclose(undated, yearly["2016"].flat[rows["cell"]], atol=STORAGE_ERROR)
    assert "of 2016" in notices[0]


def test_unit_trend_is_the_mean_change_of_its_cells(run):
    directory, fit, _ = run
    west, south, east, north = GRID.bounds
    boxes = [shapely.box(west, south, west + 10_000, north), shapely.box(west, south, east, north)]
    units = isdm_gis.summarize_units(fit, gpd.GeoDataFrame(geometry=boxes, crs=GRID.crs))
    change, last = read_band(directory / "trend.tif"), fit.compute_trend().iloc[-1]
    np.testing.assert_allclose(units["trend"], [change[:, :10].mean(), change.mean()], atol=1e-3)
    assert units["trend_sd"][1] == pytest.approx(last["change_sd"], rel=1e-2)
    table = pd.read_csv(directory.parent / "planning/units.csv").query("scenario.isna()")
    assert table["decline_probability"].between(0, 1).all()


def test_scenario_report_and_held_out_year(run):
    directory, _, _ = run
    assert read_band(directory / "scenarios/higher/change.tif").mean() > 0.02
    report = (directory / "report.html").read_text(encoding="utf-8")
    assert "The data show a decline: from 2011 to 2016" in report
    assert "The maps are of 2016" in report
    assert "pooled" not in report
    (scores,) = pd.read_csv(directory.parent / "validation.csv").itertuples()
    assert scores.held_out == "the records of 2016"
    assert scores.records == (pd.read_csv(directory.parents[1] / "plots.csv")["year"] == 2016).sum()
    assert scores.expected == pytest.approx(scores.detected, rel=0.25)


@pytest.mark.parametrize("run", ["dynamic"], indirect=True)
def test_dynamic_outputs_and_counts_exclude_missed_years(run):
    directory, fit, _ = run
    gain, loss = np.mean([compute_rates(year) for year in YEARS[:-1]], axis=0)
    assert np.abs(read_band(directory / "colonization.tif") - gain).mean() < 0.04
    assert np.abs(read_band(directory / "extinction.tif") - loss).mean() < 0.04
    assert (read_band(directory / "extinction_sd.tif") > 0).all()
    parts = set(pd.read_csv(directory / "coefficients.csv")["part"])
    assert parts == {"occupancy", "colonization", "extinction", "plots"}
    source = json.loads((directory / "summary.json").read_text())["sources"]["plots"]
    assert source["records"] == source["sites"] == len(simulate_plots(True))
    with pytest.raises(InputError, match="whole years from 2011"):
        fit.predict_table(simulate_plots().assign(year=2010))


def test_a_dynamic_model_refuses_a_submodel(tmp_path):
    project = write_project(tmp_path, DYNAMIC + SUBMODEL, simulate_plots(True, 40))
    with pytest.raises(InputError, match=r"submodels\.growth: a dynamic model"):
        isdm_gis.check_project(project)


def test_raster_submodel_keeps_the_trend(tmp_path):
    project = write_project(tmp_path, STATIC + SUBMODEL, simulate_plots(False, 200))
    (fit,) = isdm_gis.run_project(project, tmp_path / "out").values()
    naive = isdm_gis.load_fit(tmp_path / "out/lark/naive/fit.nc").compute_trend().iloc[-1]
    assert 0 < fit.metadata.information_shares["growth"] < 1
    assert abs(fit.compute_trend()["change"].iloc[-1] - naive["change"]) < 2.5 * naive["change_sd"]


def test_perfect_detection_estimates_the_observed_transition_rates():
    plots = simulate_plots(True).query("year > 2013").pivot_table("state", "site", "year").dropna()
    table = plots.stack().rename("state").reset_index()
    source = Source(table, site="site", detections="state", detection="perfect")
    fit = Model("1", {"plots": source}, colonization="1", extinction="1").fit()
    before, after = plots.to_numpy()[:, :-1], plots.to_numpy()[:, 1:]
    expected = [before[:, 0].mean(), after[before == 0].mean(), 1 - after[before == 1].mean()]
    np.testing.assert_allclose(expit(fit.coefficients()["mean"]), expected, atol=0.01)
    trend = fit.compute_trend()
    np.testing.assert_allclose(trend["occupancy"], plots.mean(), atol=0.04)
    assert "occupied_km2" not in trend


def test_relative_occupancy_has_no_area():
    plots = simulate_plots().assign(lark=lambda table: table["lark"].clip(0, 1))
    stack = GRID.to_dataset({"height": HEIGHT})
    trend = Model("year + height", {"plots": Source(plots, detections="lark")}, stack).fit()
    trend = trend.compute_trend()
    assert set(trend["occupancy_scale"]) == {"relative"}
    assert not trend.filter(like="km2").size


def make_source(table, **keys):
    return Source(table, **{"detections": "lark", "trials": 3, "site": "site"} | keys)


@pytest.mark.parametrize(
    ("formula", "keys"),
    [("year", {}), ("(1 | year)", {}), ("1", {"colonization": "1", "extinction": "1"})],
)
def test_single_year_is_refused(formula, keys):
    with pytest.raises(InputError, match="single year, 2012"):
        Model(formula, {"plots": make_source(simulate_plots().query("year == 2012"))}, **keys)


def test_effect_that_maps_average_over_is_no_trend():
    assert not Model("(1 | site:year)", {"plots": make_source(simulate_plots())}).naive.years


def test_sources_that_confound_the_trend_are_refused():
    plots = simulate_plots()
    is_early, is_west = plots["year"] < 2013, plots["longitude"] < plots["longitude"].median()
    sources = {"old": plots[is_early & is_west], "new": plots[~is_early & ~is_west]}
    with pytest.raises(InputError, match=r"'old' \(2011 to 2012\).*never overlap in time or space"):
        Model("year", {name: make_source(table) for name, table in sources.items()})
    old, new = (plots.query(f"year == {year}") for year in (2011, 2016))
    with collect_notices() as notices:
        Model("year", {"old": make_source(old), "new": make_source(new)})
    assert "rests on their detection models" in notices[0]
    single_visits = Source(new, detections="state")
    with pytest.raises(InputError, match="cannot be told apart"):
        Model("year", {"old": make_source(old), "new": single_visits})


def test_presences_are_pooled_in_their_median_year():
    plots = simulate_plots()
    presences = Source(
        plots.query("lark > 0")[["longitude", "latitude", "year"]],
        presence_only=True,
        distinct=True,
    )
    sources, stack = (
        {"plots": make_source(plots), "museum": presences},
        GRID.to_dataset({"h": HEIGHT}),
    )
    with collect_notices() as notices:
        model = Model("year + h + (1 | year)", sources, stack)
    assert model.naive.sources[1].sites["year"].unique().tolist() == [2012]
    assert any("median year, 2012" in notice for notice in notices)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('colonization = "forest"\n', "", "needs both 'colonization' and 'extinction'"),
        ('occupancy = "height"', 'occupancy = "year"', "of the first year alone"),
        ('site = "site"\n', "", "no site was surveyed in more than one year"),
        ("trials = 3", 'trials = 3\nrole = "covariate"', "does not take the role 'covariate'"),
        ("trials = 3", 'trials = 3\nlikelihood = "occupancy"', "the key 'likelihood'"),
        ("trials = 3", 'trials = 3\ndetection = "perfect"', "3 plots or visits in one year"),
        (
            "[model]",
            '[sources.museum]\npath = "plots.csv"\npresence_only = true\n[model]',
            "sources.museum: a dynamic model .* does not take presence-only records",
        ),
        ("[sources.plots]", "[sources.extinction]", "the model's own part"),
    ],
)
def test_unsupported_dynamic_projects_are_refused(tmp_path, old, new, message):
    project = write_project(tmp_path, DYNAMIC, simulate_plots(True, 40))
    project.write_text(project.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        isdm_gis.check_project(project)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (STATIC, "years = 2020", "the surveys are of 2011 to 2012 and 2014 to 2016"),
        (STATIC, "years = [2000, 2020]", "leave others to fit"),
        (STATIC, "years = 2016\nfolds = 2", "remove 'folds'"),
        (DYNAMIC, "years = 2011", "needs its first year"),
    ],
)
def test_invalid_held_out_years_are_refused(tmp_path, model, keys, message):
    project = write_project(tmp_path, f"{model}[validation]\n{keys}", simulate_plots(True, 40))
    result = isdm("validate", project, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())


@pytest.mark.parametrize("model", ['occupancy = "year"', DYNAMIC.replace("forest", "1")])
def test_source_without_years_is_refused(tmp_path, model):
    plots = simulate_plots().query("year == 2011").drop(columns="year")
    with pytest.raises(InputError, match="'plots' has no years"):
        isdm_gis.check_project(write_project(tmp_path, model, plots))
