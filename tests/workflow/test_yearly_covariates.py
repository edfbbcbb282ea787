"""Yearly covariates through a project file and through Model, against a simulated truth."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import isdm_gis
from isdm_gis import InputError, Model, Source
from isdm_gis.core.progress import collect_notices
from tests.projects import GRID, HEIGHT, isdm, survey_table, write_layer
from tests.rasters import read_band

# Independent layers, so that a record with the wrong year's value carries no information.
FOREST = {
    year: np.random.default_rng(year).uniform(0, 1, GRID.shape).astype(np.float32)
    for year in (2005, 2010, 2011, 2014, 2020)
}
LAYER_YEARS = {2010: 2010, 2011: 2011, 2012: 2011, 2013: 2014, 2014: 2014}
PROJECT = """
species = ["lark"]

[grid]
like = "height.tif"

[covariates]
height = { raster = "height.tif" }
forest = { raster = "forest_{year}.tif" }
percent = { expression = "100 * forest" }

[sources.atlas]
path = "atlas.csv"
detections = "{species}"
trials = 4

[model]
occupancy = "percent + height"
"""
PRODUCTS = """
[scenarios.past]
forest = { raster = "forest_2005.tif" }

[planning]
hexagons = "10km"

[validation]
folds = 2
"""


def compute_true_occupancy(forest):
    return expit(6 * (forest - 0.5))


def simulate_atlas(record_count=1500):
    """With each record's cell and true covariate value."""
    rng = np.random.default_rng(0)
    cells, years = rng.choice(GRID.mask.size, record_count), rng.integers(2010, 2015, record_count)
    forest = np.array([FOREST[LAYER_YEARS[y]].flat[c] for y, c in zip(years, cells, strict=True)])
    lark = rng.binomial(4, 0.6 * (rng.random(record_count) < compute_true_occupancy(forest)))
    return survey_table(cells, rng, year=years, lark=lark, cell=cells, truth=forest)


def write_project(directory, text=PROJECT, atlas=None):
    write_layer(directory / "height.tif", HEIGHT)
    for year, layer in FOREST.items():
        write_layer(directory / f"forest_{year}.tif", layer)
    (simulate_atlas() if atlas is None else atlas).to_csv(directory / "atlas.csv", index=False)
    (directory / "project.toml").write_text(text)
    return directory / "project.toml"


def make_dataset():
    """Unsorted years, and the year axis last."""
    stack = GRID.to_dataset({"forest": np.array(list(FOREST.values()))})
    return stack.assign_coords(year=list(FOREST)).isel(year=[3, 0, 4, 1, 2]).transpose(..., "year")


def make_model(atlas, **sources):
    sources["atlas"] = Source(atlas, detections="lark", trials=4)
    return Model("forest", sources, make_dataset())


def assert_map_of_year(occupancy, year):
    assert np.abs(occupancy - compute_true_occupancy(FOREST[year])).max() < 0.1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("yearly")
    project = write_project(directory, PROJECT + PRODUCTS)
    (directory / "forest_2020.tif").write_text("not a surveyed year, so never read")
    result = isdm("run", project, "-o", directory / "out")
    assert result.exit_code == 0, result.output
    return directory / "out", result.output


@pytest.fixture(scope="module")
def fit(run):
    return isdm_gis.load_fit(run[0] / "lark" / "fit.nc")


def test_run_maps_the_last_surveyed_year(run, fit):
    output_directory, messages = run
    assert_map_of_year(read_band(output_directory / "lark" / "occupancy.tif"), 2014)
    assert_map_of_year(read_band(output_directory / "lark/scenarios/past/occupancy.tif"), 2005)
    assert "2011 for 2012; 2014 for 2013" in messages
    assert "of 2014, the last surveyed year" in messages
    stack = isdm_gis.read_stack(output_directory / "covariates.tif")
    assert stack["year"].to_numpy().tolist() == list(LAYER_YEARS)
    assert fit.predict().attrs["covariate_year"] == "2014"
    summary = (output_directory / "lark" / "summary.json").read_text()
    assert json.dumps(str(output_directory.parent / "forest"))[:-1] not in summary


def test_validation_and_planning_use_the_right_years(run):
    assert pd.read_csv(run[0] / "validation.csv")["auc"].iloc[0] > 0.8
    totals = pd.read_csv(run[0] / "planning" / "species.csv")
    expected = [compute_true_occupancy(FOREST[year]).sum() for year in (2014, 2005)]
    assert totals["occupied_km2"].tolist() == pytest.approx(expected, rel=0.06)


def test_predict_takes_one_year_and_recomputes_expressions(fit):
    stack = fit.covariates()
    assert_map_of_year(fit.predict(stack.sel(year=2010))["occupancy"], 2010)
    replacement = ("y", "x"), FOREST[2005]
    for subset in (stack, stack.sel(year=2010), stack.sel(year=[2011, 2014])):
        assert_map_of_year(fit.predict(subset.assign(forest=replacement))["occupancy"], 2005)
    with collect_notices() as notices:
        assert_map_of_year(
            fit.predict(make_dataset().assign(height=stack["height"]))["occupancy"], 2014
        )
    assert "layers of 2014, the stack's nearest to the last surveyed year" in notices[0]


def test_table_rows_take_their_own_year(fit):
    rows = simulate_atlas(50)
    predicted = fit.predict_table(rows.rename(columns={"year": "Year"}))["occupancy"]
    expected = fit.predict_table(rows.assign(forest=rows["truth"]))["occupancy"]
    np.testing.assert_allclose(predicted, expected, atol=1e-5)
    with collect_notices() as notices:
        undated = fit.predict_table(rows[["longitude", "latitude"]])["occupancy"]
    assert "no column 'year'" in notices[0]
    np.testing.assert_allclose(
        undated, fit.predict()["occupancy"].values.flat[rows["cell"]], atol=1e-5
    )
    with pytest.raises(InputError, match="'Yr' seems to hold years"):
        fit.predict_table(rows.rename(columns={"year": "Yr"}))


def test_model_matches_a_dataset_to_dates():
    atlas = simulate_atlas(200)
    dated = atlas.assign(date=atlas["year"].astype(str) + "-06-01").drop(columns="year")
    with collect_notices() as notices:
        model = make_model(dated)
    np.testing.assert_allclose(model.naive.sources[0].sites["forest"], atlas["truth"], atol=1e-6)
    assert model.rasters.stack["year"].to_numpy().tolist() == list(LAYER_YEARS)
    assert sum("takes the nearest" in message for message in notices) == 1


def test_records_with_a_blank_year_are_dropped():
    atlas = simulate_atlas(200).astype({"year": float})
    atlas.loc[0, "year"] = np.nan
    ledger = make_model(atlas).ledger
    assert ledger.query("step == 'missing'")["reason"].tolist() == ["no value for year"]


def test_a_source_without_years_is_refused_by_name(tmp_path):
    atlas = simulate_atlas(200).drop(columns="year")
    message = "source 'atlas' has no years, but '(forest|percent)' is yearly"
    with pytest.raises(InputError, match=message):
        make_model(atlas)
    result = isdm("check", write_project(tmp_path, atlas=atlas))
    assert result.exit_code == 2
    assert "source 'atlas' has no years, but 'percent' is yearly" in result.output


def test_presences_take_the_layer_of_their_period():
    atlas = simulate_atlas(200)
    presences = atlas.query("lark > 0")[["longitude", "latitude", "year", "lark"]]
    keys = {"presence_only": True, "counts": "lark", "distinct": True}
    model = make_model(atlas, museum=Source(presences.query("2011 <= year <= 2012"), **keys))
    np.testing.assert_array_equal(model.naive.sources[0].sites["forest"], FOREST[2011].ravel())
    with pytest.raises(InputError, match=r"source 'museum'.*layers of 2012 and 2014 differ"):
        make_model(atlas, museum=Source(presences, **keys))


def test_a_column_is_compared_with_the_layer_of_its_year():
    atlas = simulate_atlas(200)
    dataset = make_dataset() + 100 * (make_dataset()["year"] - 2010)
    atlas["forest"] = atlas["truth"] + 100 * (atlas["year"].map(LAYER_YEARS) - 2010)
    atlas.loc[0, "year"] = 2014
    atlas = atlas[(atlas["year"] == 2010) | (atlas.index == 0)]
    model = Model("forest", {"atlas": Source(atlas, detections="lark", trials=4)}, dataset)
    np.testing.assert_allclose(model.naive.sources[0].sites["forest"], atlas["forest"], rtol=1e-6)


def test_a_raster_submodel_takes_the_last_surveyed_year(tmp_path):
    write_layer(tmp_path / "process.tif", compute_true_occupancy(FOREST[2014]))
    sources = {"atlas": Source(simulate_atlas(100), detections="lark", trials=4)}
    submodels = {"process": {"probability": tmp_path / "process.tif"}}
    fit = Model("forest", sources, make_dataset(), submodels=submodels).fit()
    assert_map_of_year(fit.predict()["occupancy"], 2014)


def test_each_species_keeps_its_own_years(tmp_path):
    atlas = simulate_atlas(600)
    atlas["pipit"] = atlas["lark"].where(atlas["year"] <= 2011)
    project = write_project(tmp_path, atlas=atlas)
    for species in (["pipit"], ["lark", "pipit"]):
        project.write_text(PROJECT.replace('["lark"]', str(species)))
        result = isdm("fit", project, "-o", tmp_path / "out")
        assert result.exit_code == 0, result.output
    for species, year in (("pipit", 2011), ("lark", 2014)):
        stack = isdm_gis.load_fit(tmp_path / "out" / species / "fit.nc").covariates()
        assert stack["year"].to_numpy().tolist() == list(range(2010, year + 1))
