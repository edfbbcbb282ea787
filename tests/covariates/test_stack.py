import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import shapely
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from rio_cogeo import cog_validate

from isdm_gis import (
    Grid,
    InputError,
    align,
    describe_stack,
    make_grid,
    read_stack,
    sample_covariates,
    save_stack,
)
from isdm_gis.core.progress import collect_notices
from isdm_gis.covariates.recipes import Recipe
from tests.rasters import NORTH, UTM, WEST, make_plain_grid, write_tif

WHOLE = make_plain_grid((4, 5), 30)
GRID = Grid(WHOLE.crs, WHOLE.transform, np.arange(20).reshape(4, 5) > 1)
RAIN, HEAT = np.random.default_rng(0).uniform(1, 9, (2, 4, 5)).astype(np.float32)


def array(values):
    return WHOLE.to_dataset({"a": values})["a"]


def inside(values):
    return np.where(GRID.mask, values, np.nan)


@pytest.fixture
def climate(tmp_path):
    path = write_tif(tmp_path / "now.tif", [RAIN, HEAT], names=["rain", "heat"])
    layers = {name: {"raster": path, "band": name} for name in ("rain", "heat")}
    return {"wet": {"expression": "rain / heat"}, **layers}


def test_expressions_come_after_their_inputs_in_any_order(climate):
    stack = align(climate, GRID)
    assert list(stack) == ["wet", "rain", "heat"]
    assert stack.wet.dtype == np.float32
    assert_allclose(stack.wet, inside(RAIN / HEAT), rtol=1e-6)


def test_scenario_matches_by_name_and_lists_what_stays(climate, tmp_path):
    later = write_tif(tmp_path / "later.tif", [HEAT + 3, RAIN], names=["heat", "rain"])
    with collect_notices() as notices:
        stack = align(climate, GRID, {"heat": {"raster": later, "band": "heat"}})
    assert_allclose(stack.wet, inside(RAIN / (HEAT + 3)), rtol=1e-6)
    assert notices == ["these layers stay at present values in the scenario: 'rain'."]


def test_scenario_can_shift_the_present(climate):
    shifts = {"heat": {"expression": "max(heat, 2) + 2"}, "rain": {"expression": "rain * 0.5"}}
    stack = align(climate, GRID, shifts)
    assert list(stack) == list(climate)
    assert_allclose(stack.wet, inside(RAIN * 0.5 / (HEAT.clip(2) + 2)), rtol=1e-6)


def test_key_forgotten_in_a_scenario_is_reported():
    with collect_notices() as notices:
        align({"a": {"raster": array(RAIN), "radius": "50m"}}, GRID, {"a": array(HEAT)})
    assert "differs in 'radius'" in notices[0]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"haet": array(HEAT)}, "Did you mean 'heat'"),
        ({"heat": {"column": "heat"}}, "needs a layer"),
        ({"heat": {"raster": array(HEAT), "derive": "majority"}}, "class codes at one date"),
        ({"heat": {"expression": "wet"}}, "circular dependency"),
    ],
)
def test_bad_scenarios_are_rejected(climate, scenario, message):
    with pytest.raises(InputError, match=message):
        align(climate, GRID, scenario)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one of"),
        ({"raster": __file__, "lines": __file__}, "exactly one of"),
        ({"raster": "missing*.tif"}, "does not exist"),
        ({"raster": __file__, "clases": [1]}, "Did you mean 'classes'"),
        ({"raster": __file__, "radius": 400}, "with a unit"),
        ({"raster": __file__, "radius": "400km"}, "limit of 100 km"),
        ({"raster": __file__, "classes": 1, "derive": "slope"}, "not both"),
        ({"raster": __file__, "classes": 1, "combine": "sum"}, "cannot be combined"),
        ({"distance": __file__, "radius": "1km"}, "'radius' goes with raster or lines"),
        ({"expression": "2 + 2"}, "another covariate"),
    ],
)
def test_bad_recipes_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        Recipe.parse(keys)


def test_layer_cannot_take_a_coordinates_name():
    with pytest.raises(InputError, match="cannot be called 'x'"):
        align({"x": array(RAIN)}, GRID)


def test_objects_in_memory_stand_for_files():
    road = shapely.LineString([(WEST, NORTH - 40), (WEST + 150, NORTH - 40)])
    roads = gpd.GeoDataFrame({"kind": ["A", "B"]}, geometry=[road, road], crs=UTM)
    flipped = array(RAIN).sortby("y").transpose("x", "y")
    stack = align({"rain": flipped, "roads": {"lines": roads, "keep": {"kind": "A"}}}, GRID)
    assert_array_equal(stack.rain, inside(RAIN))
    assert_allclose(stack.roads[1], 30 / 0.9996, rtol=1e-5)


def test_band_cut_from_an_opened_file_keeps_its_meaning(tmp_path):
    path = write_tif(tmp_path / "a.tif", [RAIN, RAIN * 10], names=["a", "b"])
    with rioxarray.open_rasterio(path) as bands:
        stack = align({"cut": bands.sel(band=2), "named": {"raster": bands, "band": "a"}}, GRID)
    assert_array_equal(stack.cut, inside(RAIN * 10))
    assert_array_equal(stack.named, inside(RAIN))
    packed = array(RAIN).assign_attrs(scale_factor=0.5)
    assert_array_equal(align({"a": packed}, GRID).a, inside(RAIN / 2))
    with pytest.raises(InputError, match="mask_and_scale"):
        align({"a": array(RAIN).assign_attrs(scales=(1, 0.1))}, GRID)


def test_arrays_unit_and_legend_count():
    feet = array(np.tile(np.arange(5) * 30.012 / 0.3048, (4, 1))).assign_attrs(units="ft")
    slope = align({"a": {"raster": feet, "derive": "slope"}}, GRID).a
    assert_allclose(slope.values[GRID.mask], 45, atol=0.001)
    with pytest.raises(InputError, match="class codes"):
        align({"a": array(RAIN.round()).assign_attrs(categorical=1)}, GRID)


def test_dataset_serves_as_raster_and_as_template():
    stack = align({"a": array(RAIN), "b": array(RAIN + 1)}, GRID)
    grid = make_grid(like=stack)
    assert_array_equal(grid.mask, GRID.mask)
    assert_array_equal(align({"c": {"raster": stack, "variable": "b"}}, grid).c, stack.b)
    with pytest.raises(InputError, match="name one of 'a', 'b'"):
        align({"c": stack}, grid)
    with pytest.raises(InputError, match="make_grid"):
        align({"c": stack.a}, stack)


def test_array_in_degrees_needs_its_crs():
    argument = xr.DataArray(RAIN, {"lat": 3.5 - np.arange(4), "lon": np.arange(5) + 0.5})
    grid = make_plain_grid((4, 5), 1, 0, 4, "EPSG:4326")
    with pytest.raises(InputError, match="no CRS"):
        align({"a": argument}, grid)
    assert_array_equal(align({"a": {"raster": argument, "crs": "EPSG:4326"}}, grid).a, RAIN)


def test_array_with_uneven_coordinates_is_rejected():
    with pytest.raises(InputError, match="'x' does not run in equal steps"):
        align({"a": array(RAIN).isel(x=[0, 1, 2, 4])}, GRID)


def test_stack_round_trips_through_geotiff(tmp_path):
    cover = {"raster": array(RAIN.round()), "derive": "majority"}
    stack = align({"pluie é": array(RAIN), "<b>": cover}, GRID)
    save_stack(stack, tmp_path / "a.tif")
    xr.testing.assert_identical(read_stack(tmp_path / "a.tif"), stack)
    assert stack["<b>"].attrs["categorical"]
    assert cog_validate(tmp_path / "a.tif", quiet=True)[0]
    assert "colorrampshader" in (tmp_path / "a.qml").read_text()


def test_foreign_stack_is_read_with_the_same_care(tmp_path):
    path = tmp_path / "a.tif"
    with pytest.raises(InputError, match="needs its covariate's name"):
        read_stack(write_tif(path, RAIN))
    with pytest.raises(InputError, match="-9999"):
        read_stack(write_tif(path, np.where(GRID.mask, RAIN, -9999), names=["a"]))
    packed = write_tif(path, np.array([[-1, 25]], np.int16), names=["a"], nodata=-1)
    with rasterio.open(packed, "r+") as raster:
        raster.scales = [0.1]
    assert_array_equal(read_stack(path).a, [[np.nan, 2.5]])


def test_table_of_ranges_nodata_and_correlations():
    holed = np.where(HEAT > 7, np.nan, HEAT)
    layers = {"rain": array(RAIN), "heat": array(holed), "flat": {"expression": "0 * rain"}}
    stack = align({**layers, "cover": {"raster": array(RAIN.round()), "derive": "majority"}}, GRID)
    table = describe_stack(stack, GRID).set_index("covariate")
    cells = pd.DataFrame({"rain": RAIN[GRID.mask], "heat": holed[GRID.mask]}, dtype=float)
    assert_allclose(
        table.loc[["rain", "heat"], ["cells", "min", "mean", "max", "sd"]],
        cells.agg(["count", "min", "mean", "max", "std"]).T,
    )
    assert table.gaps["heat"] == cells.heat.isna().sum() > 0
    assert table.r_rain["heat"] == pytest.approx(cells.corr().rain["heat"])
    assert table.r_rain[["flat", "cover"]].isna().all()
    assert np.isnan(table["mean"]["cover"])


def test_what_is_not_a_stack_on_the_grid_is_rejected(tmp_path):
    stack = align({"a": array(RAIN)}, GRID)
    for other in (stack.a, stack.expand_dims("time")):
        with pytest.raises(InputError, match="a stack is a Dataset"):
            save_stack(other, tmp_path / "a.tif")
    with pytest.raises(InputError, match="does not lie on the grid"):
        describe_stack(stack, make_plain_grid((2, 2), 30))
    with pytest.raises(InputError, match="number of metres"):
        sample_covariates({"a": stack.a}, GRID, gpd.GeoSeries(crs=UTM).to_frame(), "1km")
