"""Real files against exactextract, shapely, gdaldem and gdalwarp."""

import tomllib

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
import xarray as xr
from exactextract import exact_extract
from numpy.testing import assert_allclose, assert_array_equal

import isdm_gis
from isdm_gis import InputError, make_grid
from isdm_gis.covariates.recipes import RecipeFile
from isdm_gis.covariates.stack import build_scenario, build_stack
from isdm_gis.geo.build import build_grid
from tests.rasters import (
    get_cell_boxes,
    get_cell_centres,
    make_plain_grid,
    measure,
    read_band,
    run_gdal,
)

ZION = [-113.2, 37.17, -112.9, 37.48]
FREDERICK = [-77.52, 39.31, -77.26, 39.5]
GEORGIA = [-84.5, 31.5, -82.5, 34]
UTAH_CRS = "EPSG:32612"
PRISM = "prism/PRISM_ppt_30yr_normal_4kmD1_0301_bil.bil"
MODIS = "georgia/landcover_mcd12q1_umd_us-ga_2014-2022.tif"


@pytest.fixture
def rasters(shared):
    return shared / "data" / "rasters"


def extract(path, polygons, operations):
    with rasterio.open(path) as raster:
        zones = polygons.segmentize(500).to_crs(raster.crs).to_frame("geometry")
        return exact_extract(raster, zones, operations, output="pandas")


def warp(source, grid, target, method):
    west, south, east, north = grid.bounds
    run_gdal(
        *("gdalwarp", "-r", method, "-ot", "Float32", "-et", 0, "-dstnodata", "nan"),
        *("-t_srs", grid.crs.to_wkt(), "-te", west, south, east, north),
        *("-ts", grid.shape[1], grid.shape[0], source, target),
    )
    return read_band(target)[grid.mask]


def difference(label, actual, expected, relative=False):
    """The largest difference, which `pytest -rP` shows."""
    assert len(actual) > 100
    max_difference = np.abs(actual / expected - 1 if relative else actual - expected).max()
    print(f"{label}: {max_difference:.2g} over {len(actual):,} values")
    return max_difference


@pytest.mark.parametrize("radius", [400, None])
@pytest.mark.parametrize(
    ("file", "bounds", "classes"),
    [
        ("zion/nlcd2011.tif", ZION, [41, 42, 43]),
        ("frederick/nlcd_2016_crs_fixed.tif", FREDERICK, [21, 22, 23, 24]),
    ],
)
def test_fractions_agree_with_exactextract(rasters, file, bounds, classes, radius):
    grid = make_grid(bounds=bounds)
    zones = get_cell_centres(grid).buffer(radius, 64) if radius else get_cell_boxes(grid)
    table = extract(rasters / file, zones, ["unique", "frac"])
    expected = [frac[np.isin(codes, classes)].sum() for codes, frac in table.to_numpy()]
    actual = measure(grid, raster=rasters / file, classes=classes, radius=radius and f"{radius}m")
    assert difference("share", actual[grid.mask], expected) < 0.002


def test_modis_fractions_and_majority_agree_with_exactextract(rasters):
    """The pixels are sheared by 40° here, and water is the code 0."""
    grid = make_grid(bounds=GEORGIA, resolution="6km")
    table = extract(rasters / MODIS, get_cell_boxes(grid), ["unique", "frac", "majority"])
    water = [
        frac[codes == 0].sum()
        for codes, frac in zip(table.band_9_unique, table.band_9_frac, strict=True)
    ]
    actual = measure(grid, raster=rasters / MODIS, band="2022", classes=0)[grid.mask]
    assert max(water) > 0.1
    assert difference("share", actual, water) < 0.002
    majority = measure(grid, raster=rasters / MODIS, band=2022, derive="majority")[grid.mask]
    assert_array_equal(majority, table.band_9_majority)


@pytest.mark.parametrize("radius", [400, 3000, None])
def test_road_lengths_agree_with_shapely(rasters, radius):
    roads = gpd.read_file(rasters / "utah_roads/roads.shp")
    grid = make_grid(gpd.GeoSeries([shapely.box(*roads.total_bounds)], crs=roads.crs))
    zones = get_cell_centres(grid).buffer(radius, 256) if radius else get_cell_boxes(grid)
    lines = roads.to_crs(grid.crs).geometry.to_numpy()
    zone, line = shapely.STRtree(lines).query(zones, "intersects")
    segments = shapely.intersection(zones.to_numpy()[zone], lines[line])
    expected = np.bincount(zone, shapely.length(segments), len(zones))
    keys = {"lines": rasters / "utah_roads/roads.shp", "radius": radius and f"{radius}m"}
    actual = measure(grid, **keys)[grid.mask]
    assert_array_equal(actual > 0, expected > 0)
    assert difference("length", actual[expected > 0], expected[expected > 0], relative=True) < 0.005


def test_distances_agree_with_shapely(rasters):
    grid = make_grid(like=rasters / "utah_roads/coyote_cougar_habitat.tif")
    roads = gpd.read_file(rasters / "utah_roads/roads.shp").query("DOT_CLASS == 'B'")
    flat = "+proj=aeqd +lon_0={} +lat_0={}".format(
        *shapely.get_coordinates(get_cell_centres(grid).to_crs(4326)).mean(axis=0)
    )
    tree = shapely.STRtree(roads.to_crs(flat).geometry)
    _, expected = tree.query_nearest(
        get_cell_centres(grid).to_crs(flat), return_distance=True, all_matches=False
    )
    actual = measure(grid, distance=rasters / "utah_roads/roads.shp", keep={"DOT_CLASS": "B"})
    assert_allclose(actual[grid.mask], expected, rtol=1e-4, atol=0.01)


def test_slope_agrees_with_gdaldem(rasters, tmp_path):
    dem = rasters / "utah_roads/coyote_cougar_habitat.tif"
    run_gdal("gdaldem", "slope", "-b", 1, dem, tmp_path / "slope.tif")
    expected = read_band(tmp_path / "slope.tif")
    actual = measure(make_grid(like=dem), raster=dem, band=1, derive="slope")
    is_valid = ~np.isnan(expected)
    # gdaldem takes UTM's metres for true ones, and they are 0.03% short here.
    assert difference("slope", actual[is_valid], expected[is_valid]) < 0.02


def test_slope_in_degrees_agrees_with_gdaldem_given_true_pixel_sizes(rasters, tmp_path):
    dem = rasters / "zion/srtm.tif"
    grid = make_grid(like=dem)
    west, south, east, north = grid.bounds
    geod, middle = grid.crs.get_geod(), (south + north) / 2
    width, height = geod.inv(west, middle, east, middle)[2], geod.inv(0, south, 0, north)[2]
    flat = tmp_path / "flat.tif"
    run_gdal("gdal_translate", "-a_srs", UTAH_CRS, "-a_ullr", 0, height, width, 0, dem, flat)
    run_gdal("gdaldem", "slope", flat, tmp_path / "slope.tif")
    expected, actual = read_band(tmp_path / "slope.tif"), measure(grid, raster=dem, derive="slope")
    # One width for all rows is 0.25% off in the first and the last.
    assert difference("slope", actual[1:-1, 1:-1].ravel(), expected[1:-1, 1:-1].ravel()) < 0.08


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("zion/srtm.tif", {"bounds": ZION, "resolution": "0.011deg"}),
        ("georgia/elevation_gmted_1km_us-ga.tif", {"bounds": GEORGIA, "resolution": "0.07deg"}),
        (PRISM, {"bounds": [-110, 36, -90, 45], "resolution": "0.5deg", "crs": "EPSG:4269"}),
    ],
)
def test_averages_agree_with_gdalwarp(rasters, tmp_path, file, keys):
    grid = make_grid(**keys)
    expected = warp(rasters / file, grid, tmp_path / "mean.tif", "average")
    actual = measure(grid, raster=rasters / file)[grid.mask]
    # gdalwarp gives the larger pixels in the south of a cell no more weight.
    assert difference("mean", actual, expected, relative=True) < 0.002


def test_averages_across_projections_agree_with_exactextract_and_gdalwarp(rasters, tmp_path):
    dem, grid = rasters / "zion/srtm.tif", make_grid(bounds=ZION)
    actual = measure(grid, raster=dem)[grid.mask]
    assert (
        difference("exactextract", actual, extract(dem, get_cell_boxes(grid), "mean")["mean"])
        < 0.02
    )
    expected = warp(dem, grid, tmp_path / "mean.tif", "average")
    assert difference("gdalwarp", actual, expected, relative=True) < 0.002


def test_refining_agrees_with_gdalwarp(rasters, tmp_path):
    grid = make_grid(bounds=GEORGIA, crs="+proj=laea +lon_0=-83 +lat_0=33 +datum=NAD83")
    expected = warp(rasters / PRISM, grid, tmp_path / "fine.tif", "bilinear")
    actual = measure(grid, raster=rasters / PRISM)[grid.mask]
    assert difference("bilinear", actual, expected, relative=True) < 1e-5


def test_netcdf_months_agree_with_xarray(rasters):
    path = rasters / "netcdf/bcsd_obs_1999.nc"
    grid = make_plain_grid((33, 81), 0.125, -85, 37.125, "EPSG:4326")
    with xr.open_dataset(path) as file:
        rain = file.pr.sel(time=slice("1999-05", "1999-07")).sortby("latitude", ascending=False)
        expected = rain.sum("time", skipna=False).to_numpy()
    actual = measure(grid, raster=path, variable="pr", time=["1999-05", "1999-07"], combine="sum")
    assert_allclose(actual, expected, rtol=1e-6)


def test_packed_netcdf_from_0_to_360_lands_in_the_atlantic(rasters):
    path = rasters / "netcdf/reduced.nc"
    actual = measure(
        make_plain_grid((20, 40), 2, -61, 40, "EPSG:4326"), raster=path, variable="sst"
    )
    with xr.open_dataset(path) as file:
        expected = file.sst.squeeze().sel(lon=np.arange(-60, 20, 2) % 360, lat=np.arange(39, 0, -2))
        assert_allclose(actual, expected, rtol=1e-6)


def test_wrong_crs_is_rejected_with_both_extents_and_can_be_replaced(rasters):
    grid, faulty = make_grid(bounds=FREDERICK), rasters / "frederick/nlcd_2016_frederick_md.tif"
    with pytest.raises(InputError, match=r"misses the region.*longitude 1\d.*longitude -77"):
        measure(grid, raster=faulty, classes=41)
    fixed = rasters / "frederick/nlcd_2016_crs_fixed.tif"
    with rasterio.open(fixed) as raster:
        actual = measure(grid, raster=faulty, classes=41, crs=raster.crs.to_wkt())
    assert_array_equal(actual, measure(grid, raster=fixed, classes=41))


@pytest.mark.parametrize(
    ("file", "keys"),
    [("zion/nlcd2011.tif", {}), ("frederick/nlcd_2016_crs_fixed.tif", {}), (MODIS, {"band": 1})],
)
def test_real_land_cover_is_never_averaged(rasters, file, keys):
    with pytest.raises(InputError, match="class codes"):
        measure(make_grid(like=rasters / file), raster=rasters / file, **keys)


def test_rasters_in_a_local_crs_pass_through(shared):
    directory = shared / "data" / "swiss_crossbill"
    grid = make_grid(like=directory / "elevation.tif")
    stack = isdm_gis.align({path.stem: path for path in directory.glob("*.tif")}, grid)
    for name in ("elevation", "forest", "water"):
        assert_array_equal(
            stack[name].values[grid.mask], read_band(directory / f"{name}.tif")[grid.mask]
        )


def test_maples_climate_passes_through_unchanged(shared):
    project = RecipeFile.read(shared / "projects" / "sugar_maple_future.toml")
    grid = build_grid(project.grid)
    present = build_stack(project.covariates, grid)
    future = build_scenario(project.covariates, project.get_scenario("2100"), present, grid)
    for stack, file in ((present, "climate_present.tif"), (future, "climate_2100.tif")):
        with rasterio.open(shared / "data" / "sugar_maple" / file) as raster:
            bands = raster.read(masked=True).filled(np.nan)
            bands = dict(zip(raster.descriptions, bands, strict=True))
        for name in ("ddeg", "an_prcp", "pet"):
            assert_array_equal(stack[name], bands[name])
        assert_allclose(stack.pToPET, bands["an_prcp"] / bands["pet"], rtol=1e-6)


@pytest.mark.parametrize("name", ["hubbard_brook", "pennsylvania_warbler", "sugar_maple_present"])
def test_projects_layers_cover_their_grids(shared, name):
    path = shared / "projects" / f"{name}.toml"
    project = RecipeFile.read(path)
    grid = build_grid(project.grid)
    table = isdm_gis.describe_stack(build_stack(project.covariates, grid), grid)
    assert list(table.covariate) == list(tomllib.loads(path.read_text())["covariates"])
    assert table.gap_share.max() < (0.5 if "maple" in name else 0.01)  # its bounds hold much sea
