"""Yearly layers: recipes with {year}, their stack, and their values at records and cells."""

import shlex

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
from click.testing import CliRunner

import isdm_gis
from isdm_gis.cli.main import main
from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import collect_notices
from isdm_gis.covariates import stack as stack_module
from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.covariates.recipes import Recipe
from isdm_gis.covariates.stack import build_stack
from isdm_gis.fit.metadata import serialize_recipe
from isdm_gis.fit.stacks import stack_checksum
from isdm_gis.storage.cache import Cache, use_cache
from isdm_gis.storage.hashing import compute_cache_key
from tests.rasters import NORTH, UTM, WEST, make_plain_grid, write_features, write_tif

YEARS = (2001, 2005, 2011)
GRID = make_plain_grid((4, 6), 60)
PIXELS = {
    year: np.random.default_rng(year).uniform(0, 1, (8, 12)).astype(np.float32) for year in YEARS
}
CELLS = {year: pixels.reshape(4, 2, 6, 2).mean(axis=(1, 3)) for year, pixels in PIXELS.items()}
FOREST = {"raster": "forest_{year}.tif"}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for year, pixels in PIXELS.items():
        write_tif(tmp_path / f"forest_{year}.tif", pixels)
    write_tif(tmp_path / "static.tif", PIXELS[2001] + 10)


def assert_layer_years(layer, years):
    assert layer.dims == ("year", "y", "x")
    np.testing.assert_allclose(layer, [CELLS[year] for year in years], rtol=1e-5)


def make_array(dimension, coordinates, values):
    layer = make_plain_grid((8, 12), 30).to_dataset({"rain": PIXELS[2001]})["rain"]
    return layer.expand_dims({dimension: coordinates}).copy(data=np.array(values))


def make_points(rows, columns, years):
    """At corners of the 30 m pixels."""
    geometry = shapely.points(WEST + 30 * np.array(columns), NORTH - 30 * np.array(rows))
    return gpd.GeoDataFrame({"year": years}, geometry=geometry, crs=UTM)


def test_files_bands_and_steps_give_the_same_layers():
    values = list(PIXELS.values())
    write_tif("bands.tif", [*values, values[0]], names=[*(f"f[{y}]" for y in YEARS), "other"])
    make_array("time", pd.to_datetime([f"{y}-07-01" for y in YEARS]), values).to_netcdf("t.nc")
    make_array("year", list(YEARS), values).to_netcdf("y.nc")
    recipes = {
        "files": FOREST,
        "table": {"raster": {str(year): f"forest_{year}.tif" for year in YEARS}},
        "bands": {"raster": "bands.tif", "band": "f[{year}]"},
        "steps": {"raster": "t.nc", "time": "{year}"},
        "axis": {"raster": "y.nc", "band": "{year}"},
        "array": make_array("year", list(YEARS), values),
    }
    stack = isdm_gis.align(recipes, GRID)
    assert stack["year"].to_numpy().tolist() == list(YEARS)
    for name in recipes:
        assert_layer_years(stack[name], YEARS)


def test_missing_years_take_the_nearest_and_only_needed_files_are_read(monkeypatch, tmp_path):
    (tmp_path / "forest_2011.tif").write_text("truncated")
    read_files, measure_grid = [], stack_module.measure_grid

    def record_read(name, recipe, grid):
        read_files.append(recipe.files[0].name)
        return measure_grid(name, recipe, grid)

    monkeypatch.setattr(stack_module, "measure_grid", record_read)
    with collect_notices() as notices:
        stack = isdm_gis.align({"forest": FOREST}, GRID, years=range(2000, 2007))
    assert_layer_years(stack["forest"], [2001] * 4 + [2005] * 3)
    assert read_files == ["forest_2001.tif", "forest_2005.tif"]
    assert notices == [
        "'forest': a year with no layer takes the nearest: 2001 for 2000 and 2002 to 2003; "
        "2005 for 2004 and 2006."
    ]
    with pytest.raises(InputError, match=r"'forest': year 2011: .*forest_2011.tif: cannot be read"):
        isdm_gis.align({"forest": FOREST}, GRID, years=2010)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"raster": "nlcd_{year}.tif"}, r"no file matches .*nlcd_\{year\}.tif"),
        ({"raster": ["forest_{year}.tif", "static.tif"]}, "'static.tif' lacks"),
        ({"raster": {"2001": "absent.tif"}}, "absent.tif does not exist"),
        ({"raster": "static.tif", "band": "{year}"}, "static.tif': no band name matches"),
        ({"raster": "static.tif", "time": "{year}"}, "static.tif': no dated step matches"),
        ({"raster": "static.tif", "time": ["2001", "{year}"]}, "both ends of time"),
        ({"raster": "*_{year}*.img"}, "could be any of '2019', '2021'"),
    ],
)
def test_invalid_patterns_are_rejected(keys, message, tmp_path):
    (tmp_path / "nlcd_2019_l48_20210604.img").touch()
    with pytest.raises(InputError, match=message):
        isdm_gis.align({"forest": keys}, GRID)


def test_an_incomplete_year_is_never_summed():
    months = pd.date_range("2001-01", periods=30, freq="MS")
    values = [PIXELS[2001] * (month.year - 2000) for month in months]
    make_array("time", months, values).to_netcdf("rain.nc")
    keys = {"raster": "rain.nc", "combine": "sum"}
    with pytest.raises(InputError, match=r"has 6 layers in 2003 .*rain.nc.* and 12"):
        isdm_gis.align({"rain": keys | {"time": "{year}"}}, GRID)
    period = {"time": ["{year}-01", "{year}-12"]}
    with collect_notices() as notices:
        rain = isdm_gis.align({"rain": keys | period}, GRID, years=range(2001, 2004))["rain"]
    np.testing.assert_allclose(rain, np.multiply.outer([12, 24, 24], CELLS[2001]), rtol=1e-5)
    assert len(notices) == 2  # the nearest year, and the steps of all years


def test_vector_files_and_different_year_sets():
    for year, offset in ((2002, 100), (2004, 200)):
        write_features(f"towns_{year}.gpkg", [shapely.Point(WEST + 30 - offset, NORTH - 30)])
    stack = isdm_gis.align({"forest": FOREST, "town": {"distance": "towns_{year}.gpkg"}}, GRID)
    assert stack["year"].to_numpy().tolist() == list(range(2001, 2012))
    np.testing.assert_allclose(stack["town"][:, 0, 0], [100] * 3 + [200] * 8, rtol=1e-3)


def test_expressions_and_scenarios():
    recipes = {"forest": FOREST, "base": "static.tif", "sum": {"expression": "forest + base"}}
    present = isdm_gis.align(recipes, GRID)
    assert present["base"].dims == ("y", "x")
    expected = np.array(list(CELLS.values())) + CELLS[2001] + 10
    np.testing.assert_allclose(present["sum"], expected, rtol=1e-5)
    replaced = isdm_gis.align(recipes, GRID, {"forest": "forest_2005.tif"})
    np.testing.assert_allclose(replaced["sum"], expected[1], rtol=1e-5)
    doubled = isdm_gis.align(recipes, GRID, {"forest": {"expression": "2 * forest"}})
    assert_layer_years(doubled["forest"] / 2, YEARS)
    with pytest.raises(InputError, match="yearly in the scenario"):
        isdm_gis.align({"forest": "static.tif"}, GRID, {"forest": FOREST})


def test_records_take_their_own_year():
    points = make_points([3, 3, 3, 3], [3, 5, 3, 3], [2011, 2001, 2004, None])
    recipes = {
        "cell": FOREST,
        "point": FOREST | {"sample": "point"},
        "disc": FOREST | {"sample": "point", "radius": "10m"},
        "own": FOREST | {"column": "measured"},
        "sum": {"expression": "own + cell"},
    }
    values = isdm_gis.sample_covariates(recipes, GRID, points.assign(measured=7.0))
    expected = [CELLS[2011][1, 1], CELLS[2001][1, 2], CELLS[2005][1, 1], np.nan]
    for name in ("cell", "point", "disc"):
        np.testing.assert_allclose(values[name], expected, rtol=1e-3)
    np.testing.assert_allclose(values["sum"], np.add(expected, 7), rtol=1e-5)

    corners = make_points([2, 2], [4, 4], [2001, 2011])
    values = isdm_gis.sample_covariates({"point": recipes["point"]}, GRID, corners)
    expected = [PIXELS[year][1:3, 3:5].mean() for year in corners.year]
    np.testing.assert_allclose(values["point"], expected, rtol=1e-4)
    values = isdm_gis.sample_covariates({"cell": FOREST}, GRID, corners, support=120)
    expected = [CELLS[year][:2, 1:3].mean() for year in corners.year]
    np.testing.assert_allclose(values["cell"], expected, rtol=1e-2)


@pytest.mark.parametrize("year", ["2001/02", 2001.5, 1])
def test_invalid_record_years_are_rejected(year):
    with pytest.raises(InputError, match=f"row 0: year is '{year}'"):
        isdm_gis.sample_covariates({"forest": FOREST}, GRID, make_points([1], [1], [year]))


def test_cells_take_the_given_year_or_the_last():
    stack = isdm_gis.align({"forest": FOREST}, GRID)
    stack["forest"][0, 0, 0] = np.nan
    extractor = CovariateExtractor({}, stack, GRID, None)
    assert len(extractor.find_complete_cells(["forest", "year"])) == 24
    assert len(extractor.find_complete_cells(["forest", "year"], 2002)) == 23
    for year, layer_year in ((None, 2011), (2004, 2005)):
        table = extractor.extract_at_cells(["forest", "year"], np.array([7]), year)
        assert table.iloc[0].tolist() == pytest.approx([CELLS[layer_year][1, 1], year or 2011])


def test_saved_stacks_keep_their_years():
    write_tif("cover_2001.tif", np.full((8, 12), 41, np.uint8))
    recipes = {
        "base": "static.tif",
        "forest": FOREST,
        "cover": {"raster": "cover_{year}.tif", "derive": "majority"},
    }
    stack = isdm_gis.align(recipes, GRID, years=YEARS)
    isdm_gis.save_stack(stack.isel(year=[2, 0, 1]), "stack.tif")
    restored = isdm_gis.read_stack("stack.tif")
    xr.testing.assert_equal(restored, stack)
    realigned = isdm_gis.align({"f": {"raster": "stack.tif", "band": "forest (year {year})"}}, GRID)
    assert_layer_years(realigned["f"], YEARS)
    assert restored["cover"].attrs["categorical"]
    assert stack_checksum(restored, recipes) == stack_checksum(stack, recipes)
    shifted = stack.assign_coords(year=stack["year"] + 1)
    assert stack_checksum(shifted, recipes) != stack_checksum(stack, recipes)
    table = isdm_gis.describe_stack(restored).query("covariate != 'cover'")
    assert table["year"].tolist() == [pd.NA, *YEARS]
    assert table["mean"].tolist()[1:] == pytest.approx([CELLS[year].mean() for year in YEARS])
    assert table["r_base"].iloc[1] == pytest.approx(1)


def test_align_command_writes_the_requested_years():
    line = (
        "align forest=forest_{year}.tif --like static.tif --years 2003 2004 -o a.tif --table a.csv"
    )
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert "forest 2004" in result.output
    np.testing.assert_allclose(
        isdm_gis.read_stack("a.tif")["forest"], [PIXELS[2001], PIXELS[2005]], atol=1e-6
    )
    assert pd.read_csv("a.csv")["year"].tolist() == [2003, 2004]


def test_cache_keys_cover_every_file(tmp_path):
    def build_forest():
        return build_stack({"forest": Recipe.parse(FOREST)}, GRID)["forest"]

    with use_cache(Cache(tmp_path / "cache", tmp_path / "records", b"test")):
        key = compute_cache_key(Recipe.parse(FOREST))
        assert_layer_years(build_forest(), YEARS)
        write_tif("forest_2005.tif", PIXELS[2011])
        assert compute_cache_key(Recipe.parse(FOREST)) != key
        assert_layer_years(build_forest(), [2001, 2011, 2011])


def test_stored_recipes_have_no_directories():
    recipe = Recipe.parse(FOREST)
    assert Recipe.parse(recipe.model_dump(mode="json")) == recipe
    expected = {str(year): [f"forest_{year}.tif"] for year in YEARS}
    assert serialize_recipe(recipe) == {"raster": expected}
