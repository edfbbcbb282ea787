import geopandas as gpd
import numpy as np
import pytest
import rioxarray
import shapely
from affine import Affine
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import Geod

from isdm_gis import InputError, make_grid
from isdm_gis.geo.grid import OUTSIDE
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from tests.rasters import LOCAL, NORTH, UTM, WEST, get_cell_boxes, write_features, write_tif

TRIANGLE = shapely.Polygon([(-78, 40), (-77.2, 40.1), (-77.7, 40.6)])


def cells_at(grid, x, y):
    return grid.find_cells(Points(np.array(x, float), np.array(y, float), LONGITUDE_LATITUDE))


def test_cells_are_snapped_and_are_those_that_overlap_the_region():
    region = gpd.GeoSeries([TRIANGLE], crs=4326)
    grid = make_grid(region, resolution="2km")
    assert np.all(np.array(grid.bounds) % 2000 == 0)
    all_items = type(grid)(grid.crs, grid.transform, np.ones(grid.shape, bool))
    outline = region.segmentize(0.001).to_crs(grid.crs).iloc[0]
    overlap = get_cell_boxes(all_items).intersection(outline).area.to_numpy()
    assert grid.mask.ravel()[overlap > 1].all()
    assert not grid.mask.ravel()[overlap == 0].any()


def test_default_cells_are_square_kilometres_on_the_ground():
    grid = make_grid(bounds=[10, 60, 14, 62])
    for cell in get_cell_boxes(grid).iloc[[0, -1]].to_crs(4326):
        assert abs(Geod(ellps="WGS84").geometry_area_perimeter(cell)[0]) == pytest.approx(1e6, 1e-5)


@pytest.mark.parametrize(
    ("resolution", "shape"), [("0.5deg", (90, 160)), ("30arcmin", (90, 160)), (".1°", (450, 800))]
)
def test_bounds_on_cell_edges_gain_no_cells(resolution, shape):
    grid = make_grid(bounds=[-130, 20, -50, 65], resolution=resolution)
    assert grid.shape == shape
    assert grid.mask.all()
    assert_allclose(grid.bounds, (-130, 20, -50, 65))


def test_crs_in_feet_still_gets_kilometres():
    grid = make_grid(bounds=[-78, 40, -77.9, 40.1], crs="EPSG:2272")
    assert grid.transform.a == pytest.approx(3280.833, abs=0.001)


@pytest.mark.parametrize("resolution", ["0.5deg", "50km"])
@pytest.mark.parametrize("split", [False, True])
def test_region_across_180_is_in_one_piece(resolution, split):
    halves = gpd.GeoSeries(
        [shapely.box(177, -19, 180, -16), shapely.box(-180, -19, -178, -16)], crs=4326
    )
    keys = {"region": halves} if split else {"bounds": [177, -19, -178, -16]}
    grid = make_grid(**keys, resolution=resolution)
    assert grid.shape[1] < 15
    cells = cells_at(grid, [178.2, -179.2, 180.8, 0, np.nan], [-17.2] * 5)
    assert OUTSIDE not in cells[:3]
    assert cells[1] == cells[2] != cells[0]
    assert list(cells[3:]) == [OUTSIDE, OUTSIDE]


def test_whole_world():
    grid = make_grid(bounds=[-180, -90, 180, 90], resolution="10deg")
    assert grid.shape == (18, 36)
    assert grid.mask.all()


def test_grid_over_the_limit_is_rejected_with_its_size():
    with pytest.raises(InputError, match=r"cells and need [\d,.]+ GB.*limit is 25,000,000"):
        make_grid(bounds=[-125, 25, -65, 50], resolution="1m")


def test_keep_and_layer_choose_the_region(tmp_path):
    path = tmp_path / "états unis.gpkg"
    boxes = [shapely.box(WEST + at, NORTH, WEST + at + 2000, NORTH + 1000) for at in (0, 9000)]
    write_features(path, boxes, layer="states", name=["Île", "O'Brien"])
    write_features(path, boxes, layer="other")
    with pytest.raises(InputError, match="Name one with layer"):
        make_grid(path)
    with pytest.raises(InputError, match="Did you mean 'Île'"):
        make_grid(path, layer="states", keep={"name": "île"})
    grid = make_grid(path, layer="states", keep={"name": "O'Brien"}, crs=UTM)
    assert grid.bounds == boxes[1].bounds


def test_self_crossing_region_keeps_both_halves():
    bow_tie = shapely.Polygon([(0, 0), (8, 8), (8, 0), (0, 8)])
    mask = make_grid(gpd.GeoSeries([bow_tie], crs=4326), resolution="1deg").mask
    assert_array_equal(mask[[4, 4, 0], [0, 7, 4]], [True, True, False])


def test_region_in_a_local_crs(tmp_path):
    grid = make_grid(write_features(tmp_path / "a.gpkg", [shapely.box(0, 0, 3000, 1500)], LOCAL))
    assert grid.bounds == (0, 0, 3000, 2000)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one of"),
        ({"bounds": [0, 50, 1, 40]}, "not bounds"),
        ({"bounds": [500000, 4e6, 600000, 5e6]}, "in degrees"),
        ({"bounds": [0, 0, 1, 1], "resolution": 1000}, "with a unit"),
        ({"bounds": [0, 0, 1, 1], "crs": "EPSG:4326"}, "does not suit"),
        ({"bounds": [0, 0, 1, 1], "crs": "albers"}, "not a CRS"),
        ({"region": "nowhere.gpkg"}, "does not exist"),
        ({"region": __file__}, "cannot be read as a vector"),
        ({"region": gpd.GeoSeries([shapely.Point(0, 0)], crs=4326)}, "polygons"),
        ({"region": gpd.GeoSeries([TRIANGLE])}, "no CRS"),
        ({"region": gpd.GeoSeries([shapely.box(5e5, 4e6, 6e5, 5e6)], crs=4326)}, "are metres"),
    ],
)
def test_bad_grids_are_rejected(keys, message):
    with pytest.raises(InputError, match=message):
        make_grid(**keys)


def test_template_gives_its_cells_and_nodata_but_real_values_stay(tmp_path):
    heights = np.array([[255, 0, -32768], [-9999, 300, 254]], np.int16)
    path = write_tif(tmp_path / "dem.tif", heights, nodata=-32768)
    grid = make_grid(like=path)
    assert grid.transform == Affine(30, 0, WEST, 0, -30, NORTH)
    assert_array_equal(grid.mask, [[True, True, False], [False, True, True]])
    with rioxarray.open_rasterio(path, masked=True) as array:
        assert_array_equal(make_grid(like=array).mask, grid.mask)


def test_template_stored_south_first_is_turned_north_up(tmp_path):
    upwards = Affine(30, 0, WEST, 0, 30, NORTH - 60)
    grid = make_grid(like=write_tif(tmp_path / "a.tif", [[np.nan], [1.0]], transform=upwards))
    assert grid.transform == Affine(30, 0, WEST, 0, -30, NORTH)
    assert_array_equal(grid.mask, [[True], [False]])
