"""Abundance models through a project file and through Model, against a simulated truth."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from scipy import stats

import isdm_gis
from isdm_gis import InputError, Model, Source
from isdm_gis.core.progress import collect_notices
from tests.projects import GRID, HEIGHT, isdm, survey_table, write_layer
from tests.rasters import read_band
from tests.surveys.downloads import THRUSH, checklist, report, write_ebird

DISPERSION, SITES_PER_CELL = 2.0, 4
VISITS = ["n1", "n2", "n3"]
PROJECT = """
species = ["lark"]

[grid]
like = "height.tif"

[covariates]
height = { raster = "height.tif" }

[sources.plots]
path = "plots.csv"
counts = ["n1", "n2", "n3"]

[sources.atlas]
path = "atlas.csv"
detections = "lark"
trials = 3

[sources.museum]
path = "museum.csv"
presence_only = true

[model]
abundance = "height"
abundance_distribution = "negative-binomial"
site_area = "25ha"
"""
PRODUCTS = """
[scenarios.higher]
height = { expression = "height + 30" }

[planning]
hexagons = "15km"

[validation]
holdout = 0.1
"""


def compute_truth(height=HEIGHT):
    return np.exp(0.5 + 0.7 * (height - 580) / 120)


def draw_sites(site_count, rng):
    cells = rng.choice(GRID.mask.size, site_count, replace=False)
    mean = compute_truth().ravel()[cells]
    return cells, rng.negative_binomial(DISPERSION, DISPERSION / (DISPERSION + mean))


def write_project(directory, text=PROJECT):
    rng = np.random.default_rng(0)
    write_layer(directory / "height.tif", HEIGHT)
    cells, numbers = draw_sites(255, rng)
    counts = rng.binomial(numbers, 0.75, (3, len(cells)))
    labels = np.where((counts > 0) & (rng.random(counts.shape) < 0.25), "X", counts.astype(str))
    plots = survey_table(cells, rng, **dict(zip(VISITS, labels, strict=True)))
    plots.to_csv(directory / "plots.csv", index=False)
    cells, numbers = draw_sites(255, rng)
    atlas = survey_table(cells, rng, lark=rng.binomial(3, 1 - 0.8**numbers))
    atlas.to_csv(directory / "atlas.csv", index=False)
    cells = np.arange(GRID.mask.size).repeat(rng.poisson(0.05 * compute_truth().ravel()))
    survey_table(cells, rng).to_csv(directory / "museum.csv", index=False)
    (directory / "project.toml").write_text(text, encoding="utf-8")
    return directory / "project.toml"


def assert_near_truth(row, name, expected, max_relative_sd):
    assert abs(row[name] - expected) < 3 * row[f"{name}_sd"] < 3 * max_relative_sd * expected


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("abundance")
    result = isdm("run", write_project(directory, PROJECT + PRODUCTS), "-o", directory / "out")
    assert result.exit_code == 0, result.output
    return directory / "out"


def test_maps_recover_abundance_and_occupancy(output):
    truth = compute_truth()
    occupancy = stats.nbinom.sf(0, DISPERSION, DISPERSION / (DISPERSION + truth))
    change = compute_truth(HEIGHT + 30) - truth
    layers = {
        "abundance": truth,
        "occupancy": occupancy,
        "scenarios/higher/abundance_change": change,
    }
    for name, expected in layers.items():
        mean, sd, lower, upper = (
            read_band(output / f"lark/{name}{end}.tif") for end in ("", "_sd", "_lower", "_upper")
        )
        assert (np.abs(mean - expected) < 3 * sd).all()
        np.testing.assert_allclose(upper - lower, 3.92 * sd, rtol=0.1)
        assert np.median(sd / expected) < 0.15
    with rasterio.open(output / "lark/abundance.tif") as raster:
        assert raster.tags()["abundance_scale"] == "absolute"
    table = pd.read_csv(output / "lark/coefficients.csv").query("part == 'abundance'")
    dispersion = table.set_index("term").loc["log(dispersion)"]
    assert abs(dispersion["mean"] - np.log(DISPERSION)) < 3 * dispersion["sd"] < 1


def test_population_totals_use_the_site_area(output):
    present, higher = pd.read_csv(output / "planning/species.csv").to_dict("records")
    assert_near_truth(present, "population", SITES_PER_CELL * compute_truth().sum(), 0.1)
    assert_near_truth(higher, "population_change_share", np.exp(0.7 / 4) - 1, 0.1)
    mapped = SITES_PER_CELL * read_band(output / "lark/abundance.tif").sum()
    units = pd.read_csv(output / "planning/units.csv").query("scenario.isna()")
    assert [present["population"], units["population"].sum()] == pytest.approx([mapped] * 2, 2e-3)
    assert units["population_share"].sum() == pytest.approx(1, 1e-4)

    west, south, _, north = GRID.bounds
    strip = gpd.GeoDataFrame(geometry=[shapely.box(west, south, west + 2500, north)], crs=GRID.crs)
    row = isdm_gis.summarize_units(isdm_gis.load_fit(output / "lark/fit.nc"), strip).iloc[0]
    total = (compute_truth()[:, :3] @ [1, 1, 0.5]).sum()
    assert_near_truth(row, "population", SITES_PER_CELL * total, 0.1)
    assert_near_truth(row, "abundance", total / 100, 0.1)


def test_checks_and_scores_accept_the_true_model(output):
    checks = json.loads((output / "lark/summary.json").read_bytes())["checks"]
    assert not checks["warnings"]
    assert "individuals counted" in {row["statistic"] for row in checks["posterior_predictive"]}
    scores = pd.read_csv(output / "validation.csv").set_index("source")
    assert abs(scores.loc["plots", "count_bias"]) < 3 * scores.loc["plots", "count_bias_se"]
    assert -2 < scores.loc["plots", "count_log_score"] < scores.loc["plots", "log_score"]
    assert np.isnan(scores.loc["atlas", "count_log_score"])
    page = (output / "lark/report.html").read_text(encoding="utf-8")
    for text in ("Absolute abundance", "Expected population", "log abundance: height", "N-mixture"):
        assert text in page


def test_a_predicted_table_equals_the_map(output, tmp_path):
    pd.DataFrame({"height": HEIGHT[0]}).to_csv(table := tmp_path / "rows.csv", index=False)
    isdm("predict", output / "lark/fit.nc", "--table", table, "-o", tmp_path / "out.csv")
    predicted = pd.read_csv(tmp_path / "out.csv")
    for name in ("abundance", "abundance_upper", "occupancy"):
        np.testing.assert_allclose(predicted[name], read_band(output / f"lark/{name}.tif")[0], 1e-4)


@pytest.fixture(scope="module")
def stack():
    return GRID.to_dataset({"height": HEIGHT.astype(np.float32)})


@pytest.fixture(scope="module")
def whole_map():
    return gpd.GeoDataFrame(geometry=[shapely.box(*GRID.bounds)], crs=GRID.crs)


def test_single_counts_give_relative_abundance_and_no_total(stack, whole_map):
    rng = np.random.default_rng(1)
    cells = rng.choice(GRID.mask.size, 500)
    table = survey_table(cells, rng, count=rng.poisson(0.5 * compute_truth().ravel()[cells]))
    sources = {"walks": Source(table, counts="count")}
    fit = Model(abundance="height", sources=sources, covariates=stack, site_area="1km2").fit()
    maps, truth = fit.predict(), compute_truth() / compute_truth(fit.metadata.typical["height"])
    assert maps.attrs["abundance_scale"].startswith("relative")
    assert (np.abs(maps["abundance"] - truth) < 3 * maps["abundance_sd"] + 1e-3).all()
    assert (maps["abundance_sd"] < 0.15 * truth).all()
    with collect_notices() as notices:
        units = isdm_gis.summarize_units(fit, whole_map)
    assert "population" not in units
    assert any("no totals" in notice for notice in notices)


def test_a_larger_support_leaves_the_level_to_the_finer_source(stack):
    rng, sources = np.random.default_rng(3), {}
    for name, factor, keys in [
        ("plots", 1, {"detection": "perfect"}),
        ("blocks", 5, {"support": "2km"}),
    ]:
        cells = rng.choice(GRID.mask.size, 500)
        table = survey_table(cells, rng, n=rng.poisson(factor * compute_truth().ravel()[cells]))
        sources[name] = Source(table, counts="n", **keys)
    maps = Model(abundance="height", sources=sources, covariates=stack).fit().predict()
    assert maps.attrs["abundance_scale"] == "absolute"
    np.testing.assert_allclose(maps["abundance"].mean(), compute_truth().mean(), rtol=0.1)


def test_trend_is_of_abundance_and_has_no_total_without_a_site_area(stack, whole_map):
    rng = np.random.default_rng(2)
    cells, year = rng.choice(GRID.mask.size, 500), np.arange(500) % 5
    count = rng.poisson(8 * compute_truth().ravel()[cells] * np.exp(-0.1 * year))
    table = survey_table(cells, rng, count=count, year=2020 + year)
    sources = {"plots": Source(table, counts="count", detection="perfect")}
    fit = Model(abundance="height + year", sources=sources, covariates=stack).fit()
    last, expected = fit.compute_trend().iloc[-1], 8 * compute_truth().mean() * np.exp(-0.4)
    assert last["abundance"] == pytest.approx(expected, rel=0.1)
    assert abs(last["abundance_change_percent"] - 100 * np.expm1(-0.4)) < 5
    assert last["abundance_decline_probability"] == 1
    assert "population" not in last
    assert "population" not in isdm_gis.summarize_units(fit, whole_map)


def test_an_x_is_a_detection_and_each_visit_is_a_record():
    covariates = {f"bio{n}": np.arange(3.0) ** n for n in (1, 2, 3)}
    table = pd.DataFrame({"n1": ["X", "1", "0"], "n2": [4, None, 0], "n3": ["0", "present", "2"]})
    sources = {"plots": Source(table.assign(**covariates), counts=VISITS)}
    source = Model(abundance="bio2", sources=sources).training.sources[0]
    np.testing.assert_array_equal(source.counts, [np.nan, 4, 0, 1, np.nan, 0, 0, 2])
    np.testing.assert_array_equal(source.detections, [1, 1, 0, 1, 1, 0, 0, 1])
    np.testing.assert_array_equal(source.site, [0, 0, 0, 1, 1, 2, 2, 2])


def test_an_ebird_x_is_a_detection_without_a_count(tmp_path):
    checklists = [checklist(number) for number in range(3)]
    reports = [report(checklists[0], count="X"), report(checklists[1], count=7)]
    path, sampling = write_ebird(tmp_path, checklists, reports)
    sources = {"ebird": Source(path, format="ebird", sampling=sampling)}
    data = Model(abundance="1", sources=sources, species=THRUSH).training.model.sources[0].data
    assert sorted(zip(data.outcome, data.records["is_counted"], strict=True)) == [
        (0, 1),
        (1, 0),
        (7, 1),
    ]
    layer = isdm_gis.import_ebird(path, species=[THRUSH], sampling=sampling)
    sources = {"layer": Source(layer, counts=f"{THRUSH}_count")}
    source = Model(abundance="1", sources=sources).training.sources[0]
    assert sorted(source.detections) == [0, 1, 1]
    np.testing.assert_array_equal(np.sort(source.counts), [0, 7, np.nan])
    assert Model("1", sources).usage["detected"].item() == 2


@pytest.mark.parametrize(
    ("count", "message"),
    [(-1, "whole numbers, 0 or more"), (2.5, "whole numbers"), (1001, r"is 1,001.*limit.*1,000")],
)
def test_invalid_counts_are_refused(count, message):
    with pytest.raises(InputError, match=message):
        Model(abundance="1", sources={"a": Source(pd.DataFrame({"n": [0, count]}), counts="n")})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[model]", '[model]\noccupancy = "1"', "'occupancy' or 'abundance', not both"),
        ("[model]", '[model]\ncolonization = "1"\nextinction = "1"', "not take 'colonization'"),
        ("[model]", '[submodels.a]\nprobability = "height.tif"\n[model]', "not take sub-models"),
        ("trials = 3", 'trials = 3\nrole = "false-positive"', "not take the role 'false-positive'"),
        ("trials = 3", 'trials = 3\nlikelihood = "occupancy"', "is for model.occupancy"),
        ("counts =", 'species_column = "a"\nsurvey = "b"\ncounts =', "several columns of 'counts'"),
        ("abundance =", "occupancy =", "'abundance_distribution' needs 'abundance'"),
        ("[model]", "[model]\ncommunity = true", "not take 'abundance'"),
        ("25ha", "25", "is not an area"),
    ],
)
def test_check_refuses_unsupported_features_by_name(tmp_path, old, new, message):
    species = '["lark", "wren"]' if "community" in new else '["lark"]'
    text = PROJECT.replace(old, new).replace('["lark"]', species)
    result = isdm("check", write_project(tmp_path, text))
    assert result.exit_code == 2
    assert message in " ".join(result.output.split())
