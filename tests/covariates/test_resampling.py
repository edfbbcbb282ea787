import numpy as np
import pytest
import shapely
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import Geod

from isdm_gis import Grid, InputError, make_grid
from isdm_gis.covariates import raster
from isdm_gis.geo.zonal import sums, tiles
from tests.rasters import (
    LOCAL,
    NORTH,
    WEST,
    get_cell_boxes,
    get_cell_centres,
    make_plain_grid,
    measure,
    write_tif,
)

GEOD = Geod(ellps="WGS84")


def overlaps(zones, transform, shape):
    """The area of each pixel in each zone, by shapely."""
    rows, columns = np.indices(shape).reshape(2, -1, 1)
    corners = transform @ (columns + np.array([0, 1, 1, 0]), rows + np.array([0, 0, 1, 1]))
    pixels = shapely.polygons(np.stack(corners, axis=2))
    return shapely.area(shapely.intersection(zones.to_numpy()[:, None], pixels))


@pytest.mark.parametrize("seed", range(12))
def test_means_fractions_and_majorities_equal_those_of_clipped_pixels(tmp_path, seed, monkeypatch):
    """Turned, sheared and flipped rasters with nodata, under cells that overrun them."""
    monkeypatch.setattr(tiles, "TILE_SIDE", 5)
    monkeypatch.setattr(sums, "CHANNEL_BATCH_SIZE", 2)
    monkeypatch.setattr(sums, "SEGMENT_BATCH_SIZE", 5 if seed % 4 else 1000)
    rng = np.random.default_rng(seed)
    turn = Affine.rotation(rng.choice([0, 90, rng.uniform(0, 360)])) @ Affine.shear(seed % 3 * 10)
    transform = turn @ Affine.scale(10, rng.choice([-12, 12])) @ Affine.translation(-8, -7)
    codes = rng.integers(1, 6, (14, 16)).astype(rng.choice(["uint8", "int32", "float32"]))
    profile = {"tiled": True, "blockxsize": 16, "blockysize": 16} if seed % 2 else {}
    path = write_tif(tmp_path / "a.tif", codes, crs=LOCAL, transform=transform, nodata=5, **profile)
    grid = make_plain_grid((6, 6), rng.uniform(25, 40), -100, 100, LOCAL)
    areas = overlaps(get_cell_boxes(grid), transform, codes.shape)
    by_class = areas @ (codes.reshape(-1, 1) == [1, 2, 3, 4])
    is_valid = np.where(by_class.sum(axis=1) > 0, by_class.sum(axis=1), np.nan)

    # Corners are rounded to a millionth of a pixel, and some cells have data in under one pixel.
    fraction = measure(grid, raster=path, classes=[1, 3]).ravel()
    assert_allclose(fraction, by_class[:, [0, 2]].sum(axis=1) / is_valid, atol=1e-5)
    mean = measure(grid, raster=path, derive="mean").ravel()
    enough = is_valid >= abs(transform.determinant) * (1 - 1e-9)
    assert_allclose(mean, np.where(enough, by_class @ [1, 2, 3, 4] / is_valid, np.nan), atol=1e-5)
    majority = measure(grid, raster=path, derive="majority").ravel()
    assert_array_equal(majority, by_class.round(3).argmax(axis=1) + 1 + 0 * is_valid)


@pytest.mark.parametrize("radius", [20, 90])
def test_discs_that_overlap_each_other(tmp_path, radius):
    codes = np.random.default_rng(1).integers(1, 4, (20, 20)).astype(np.uint8)
    path = write_tif(tmp_path / "a.tif", codes, 15, 0, 0, LOCAL)
    grid = make_plain_grid((5, 5), 55, 3, -7, LOCAL)
    areas = overlaps(get_cell_centres(grid).buffer(radius, 64), Affine.scale(15, -15), codes.shape)
    fraction = measure(grid, raster=path, classes=2, radius=f"{radius}m")
    assert_allclose(fraction.ravel(), areas @ (codes.ravel() == 2) / areas.sum(axis=1), atol=1e-3)


@pytest.mark.parametrize(
    ("crs", "size"), [("EPSG:4326", 1e-4), ("EPSG:3857", 15), ("EPSG:2272", 30)]
)
def test_radius_is_in_metres_on_the_ground(tmp_path, crs, size):
    grid = make_plain_grid((1, 1), 0.01, -77.005, 60.005, "EPSG:4326")
    x, y = shapely.get_coordinates(get_cell_centres(grid).to_crs(crs))[0]
    pixels = make_plain_grid((200, 200), size, x - 100 * size, y + 100 * size, crs)
    longitude, latitude = shapely.get_coordinates(get_cell_centres(pixels).to_crs(4326)).T
    metres = GEOD.inv(longitude, latitude, 0 * longitude - 77, 0 * latitude + 60)[2]
    path = write_tif(
        tmp_path / "a.tif", metres.reshape(200, 200), transform=pixels.transform, crs=crs
    )
    # The mean distance from the centre of a disc is two thirds of its radius.
    assert measure(grid, raster=path, radius="400m") == pytest.approx(400 * 2 / 3, rel=1e-3)


def test_pixels_in_degrees_count_by_their_true_area(tmp_path):
    path = write_tif(
        tmp_path / "a.tif", np.repeat([1, 2], 50).reshape(10, 10), 0.05, 0, 80, "EPSG:4326"
    )
    north, south = (
        GEOD.geometry_area_perimeter(shapely.box(0, top - 0.25, 0.5, top).segmentize(0.01))[0]
        for top in (80, 79.75)
    )
    fraction = measure(make_plain_grid((1, 1), 0.5, 0, 80, "EPSG:4326"), raster=path, classes=1)
    assert fraction == pytest.approx(north / (north + south), abs=2e-5)
    assert fraction < 0.495


def test_only_the_cell_that_holds_the_pole_is_excluded(tmp_path):
    path = write_tif(tmp_path / "a.tif", np.full((30, 3600), 0.5), 0.1, -180, 90, "EPSG:4326")
    means = measure(make_plain_grid((3, 3), 1e5, -1.5e5, 1.5e5, "EPSG:3413"), raster=path)
    assert_array_equal(means.ravel(), [0.5] * 4 + [np.nan] + [0.5] * 4)


def test_pure_cells_are_exactly_zero_and_one(tmp_path):
    codes = np.tile(np.repeat([1, 2], 4), (4, 40)).astype(np.uint8)
    fraction = measure(
        make_plain_grid((1, 80), 120), raster=write_tif(tmp_path / "a.tif", codes), classes=1
    )
    assert_array_equal(fraction[0], [1, 0] * 40)


def test_small_values_beside_large_ones_keep_their_precision(tmp_path):
    values = np.tile(np.repeat([3e6, 2e-3], 2), (2, 100))
    mean = measure(make_plain_grid((1, 200), 60), raster=write_tif(tmp_path / "a.tif", values))
    assert_allclose(mean[0], [3e6, 2e-3] * 100, rtol=1e-4)


def test_refining_reproduces_a_plane_and_leaves_nodata_empty(tmp_path):
    def plane(grid):
        centres = get_cell_centres(grid)
        return (0.3 * (centres.x - WEST) + 0.7 * (centres.y - NORTH)).to_numpy().reshape(grid.shape)

    coarse = plane(make_plain_grid((6, 6), 100)).copy()
    fine = make_plain_grid((20, 20), 20, WEST + 100, NORTH - 100)
    assert_allclose(
        measure(fine, raster=write_tif(tmp_path / "a.tif", coarse, 100)), plane(fine), atol=1e-3
    )
    coarse[1, 1] = np.nan
    is_nodata = np.isnan(measure(fine, raster=write_tif(tmp_path / "a.tif", coarse, 100)))
    assert is_nodata[:5, :5].all()
    assert is_nodata.sum() == 25


def test_refining_classes_never_blends_them(tmp_path):
    codes = np.array([[11, 95], [41, 82]], np.uint8)
    path = write_tif(tmp_path / "a.tif", codes, 100)
    majority = measure(make_plain_grid((10, 10), 20), raster=path, derive="majority")
    assert_array_equal(majority, codes.repeat(5, 0).repeat(5, 1))


@pytest.mark.parametrize(
    "keys",
    [{}, {"derive": "slope"}, {"radius": "700m"}, {"classes": [1, 2]}, {"derive": "majority"}],
)
def test_crops_tiles_and_batches_change_nothing(tmp_path, keys, monkeypatch):
    rng = np.random.default_rng(2)
    values = rng.uniform(0, 5, (300, 400))
    values[rng.random(values.shape) < 0.1] = np.nan
    if "classes" in keys or keys.get("derive") == "majority":
        values = np.ceil(values)
    keys = {
        "raster": write_tif(tmp_path / "a.tif", values, 0.0005, -75.2, 40.1, "EPSG:4326"),
        **keys,
    }
    grid = make_grid(bounds=[-75.21, 39.96, -75.02, 40.09], resolution="500m")
    full = measure(grid, **keys)
    monkeypatch.setattr(tiles, "TILE_SIDE", 37)
    monkeypatch.setattr(raster, "FOOTPRINT_BATCH_SIZE", 100)
    crop = Grid(grid.crs, grid.transform @ Affine.translation(7, 4), grid.mask[4:20, 7:25])
    assert_allclose(measure(crop, **keys), full[4:20, 7:25], rtol=2e-7)


@pytest.mark.parametrize(
    ("crs", "size", "keys"),
    [
        ("EPSG:4326", 0.001, {}),
        ("EPSG:3857", 100, {}),
        ("+proj=sinu +datum=WGS84", 50, {}),
        ("EPSG:2272", 100, {"elevation_unit": "m"}),
    ],
)
def test_slope_of_a_ramp_is_true_in_any_crs_up_to_its_edges(tmp_path, crs, size, keys):
    middle = get_cell_centres(make_plain_grid((1, 1), 2, -78, 61, "EPSG:4326")).to_crs(crs).iloc[0]
    grid = make_plain_grid((20, 20), size, middle.x, middle.y, crs)
    flat = get_cell_centres(grid).to_crs("+proj=aeqd +lon_0=-77 +lat_0=60 +datum=WGS84")
    heights = (0.3 * flat.x + 0.4 * flat.y).to_numpy().reshape(20, 20).copy()
    heights[5, 5] = np.nan
    path = write_tif(tmp_path / "a.tif", heights, transform=grid.transform, crs=crs)
    expected = np.degrees(np.arctan(0.5)) + 0 * heights
    assert_allclose(measure(grid, raster=path, derive="slope", **keys), expected, atol=0.01)


def test_slope_is_taken_before_coarsening(tmp_path):
    ridges = np.tile(np.abs(np.arange(400) % 20 - 10) * 10.0, (100, 1))
    path = write_tif(tmp_path / "a.tif", ridges, 10, crs=LOCAL)
    slope = measure(make_plain_grid((1, 4), 1000, crs=LOCAL), raster=path, derive="slope")
    assert_allclose(slope[0, 1:3], 45 * 18 / 20, rtol=1e-6)  # crests and valleys are level


def test_heights_on_a_map_in_feet_need_their_unit(tmp_path):
    ramp = np.tile(np.arange(5) * 30.0, (5, 1))
    path = write_tif(tmp_path / "a.tif", ramp, 30, 2e6, 3e5, "EPSG:2272")
    with pytest.raises(InputError, match="elevation_unit"):
        measure(make_grid(like=path), raster=path, derive="slope")
    slope = measure(make_grid(like=path), raster=path, derive="slope", elevation_unit="ft")
    assert_allclose(slope, 45, atol=0.01)
