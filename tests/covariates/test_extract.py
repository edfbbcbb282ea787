import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal

from isdm_gis import Grid, InputError, align, sample_covariates
from isdm_gis.covariates.extract import extract_covariates
from isdm_gis.covariates.recipes import Recipe, get_record_requirements
from tests.rasters import (
    NORTH,
    UTM,
    WEST,
    get_cell_centres,
    make_plain_grid,
    write_features,
    write_tif,
)

GRID = make_plain_grid((6, 6), 300, WEST + 600, NORTH - 600)


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("layers"), np.random.default_rng(0)
    dem = write_tif(directory / "dem.tif", rng.uniform(0, 50, (100, 100)))
    rain = write_tif(directory / "rain.tif", rng.uniform(0, 50, (3, 3)), 1000)
    cover = write_tif(directory / "cover.tif", rng.integers(1, 4, (100, 100)).astype(np.uint8))
    lines = shapely.linestrings(rng.uniform(0, 3000, (20, 2, 2)) + np.array([WEST, NORTH - 3000]))
    roads = write_features(directory / "roads.gpkg", lines)
    return {
        "height": {"raster": dem},
        "rain": {"raster": rain},
        "slope": {"raster": dem, "derive": "slope"},
        "cover": {"raster": cover, "derive": "majority"},
        "share": {"raster": cover, "classes": 1},
        "near": {"raster": cover, "classes": 1, "radius": "200m"},
        "roads": {"lines": roads},
        "roads_near": {"lines": roads, "radius": "200m"},
        "to_road": {"distance": roads},
    }


def at_points(recipes):
    return {name: {**keys, "sample": "point"} for name, keys in recipes.items()}


def points(*offsets):
    shapes = [offset and shapely.Point(WEST + offset[0], NORTH - offset[1]) for offset in offsets]
    return gpd.GeoDataFrame(geometry=shapes, crs=UTM)


def test_point_gets_what_a_cell_centred_on_it_would_hold(recipes):
    product = {"product": {"expression": "near * height"}}
    shifted = Grid(GRID.crs, GRID.transform @ Affine.translation(0.31, 0.17), GRID.mask)
    records = get_cell_centres(shifted).to_crs(4326).to_frame("geometry")
    own_values = sample_covariates(at_points(recipes) | product, GRID, records)
    cell = sample_covariates(recipes | product, GRID, records)
    on_shifted, on_grid = align(recipes | product, shifted), align(recipes | product, GRID)
    for name in on_grid:
        assert_allclose(own_values[name], on_shifted[name].values.ravel(), rtol=1e-5, atol=1e-4)
        assert_array_equal(cell[name], on_grid[name].values.ravel())


@pytest.mark.parametrize("support", [None, 900])
@pytest.mark.parametrize("sample", ["cell", "point"])
def test_points_off_the_map_or_unknown_have_no_value(recipes, sample, support):
    requested = at_points(recipes) if sample == "point" else recipes
    table = sample_covariates(requested, GRID, points((1500, 1500), (90_000, 0), None), support)
    assert table.iloc[0].notna().all()
    assert table.iloc[1:].isna().all(axis=None)


@pytest.mark.parametrize("offsets", [[], [None], [(1500, 1500)]])
def test_few_or_no_points(recipes, offsets):
    table = sample_covariates(at_points(recipes), GRID, points(*offsets))
    assert list(table.notna().all(axis=1)) == list(map(bool, offsets))


def test_support_averages_the_cells_under_it(recipes):
    layers = {"height": recipes["height"], "square": {"expression": "height ** 2"}}
    table = sample_covariates(layers, GRID, points((1050, 1050)), support=900 / 0.9996)
    cells = align(layers, GRID).height.values[:3, :3]
    assert_allclose(table.iloc[0], [cells.mean(), (cells**2).mean()], rtol=1e-5)


def test_columns_need_no_grid_and_feed_expressions():
    recipes = {"a": Recipe(column="elev"), "b": Recipe(expression="a * 2")}
    table = pd.DataFrame({"elev": [1.0, np.nan], "day": [3, 4]}, index=[7, 9])
    assert not get_record_requirements(["b", "day"], recipes).needs_cell
    values = extract_covariates(["b", "day"], recipes, None, None, None, table)
    pd.testing.assert_frame_equal(values, pd.DataFrame({"b": [2, np.nan], "day": [3, 4]}, [7, 9]))
    with pytest.raises(InputError, match="Did you mean 'day'"):
        extract_covariates(["days"], recipes, None, None, None, table)
