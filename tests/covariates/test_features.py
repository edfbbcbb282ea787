import geopandas as gpd
import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import Geod

from isdm_gis import InputError, make_grid
from isdm_gis.geo.vector import segments, source
from tests.rasters import (
    LOCAL,
    get_cell_boxes,
    get_cell_centres,
    make_plain_grid,
    measure,
    write_features,
)

GEOD = Geod(ellps="WGS84")
PLOT = make_plain_grid((2, 2), 1000, 0, 2000, LOCAL)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "FEATURE_BATCH_SIZE", 7)
    monkeypatch.setattr(segments, "SEGMENT_GROUP_SIZE", 300)


def make_random_lines(seed, extent=12_000, count=40):
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(count, 5, 2)) * rng.lognormal(6, 1.2, (count, 1, 1))
    return shapely.linestrings(rng.uniform(-extent, extent, (count, 1, 2)) + steps.cumsum(axis=1))


def clipped(zones, lines):
    return shapely.length(shapely.intersection(zones.to_numpy()[:, None], lines)).sum(axis=1)


@pytest.mark.parametrize(
    ("size", "radius"), [(900, None), (5000, None), (900, 150), (900, 800), (1500, 7000)]
)
@pytest.mark.parametrize("seed", range(2))
def test_lengths_equal_shapelys(tmp_path, small_batches, seed, size, radius):
    lines, grid = make_random_lines(seed), make_plain_grid((8, 9), size, -4 * size, 4 * size, LOCAL)
    zones = get_cell_centres(grid).buffer(radius, 512) if radius else get_cell_boxes(grid)
    path = write_features(tmp_path / "a.gpkg", lines, LOCAL)
    actual = measure(grid, lines=path, radius=radius and f"{radius}m")
    assert_allclose(actual.ravel(), clipped(zones, lines), rtol=1e-5, atol=0.05)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "+proj=sinu +datum=WGS84"])
@pytest.mark.parametrize("radius", [None, 600, 4000])
def test_lengths_are_on_the_ground_whatever_the_files_crs(tmp_path, crs, radius):
    flat = "+proj=aeqd +lon_0=-77 +lat_0=55 +datum=WGS84"
    lines, grid = make_random_lines(3, 5000), make_plain_grid((8, 8), 1000, -4000, 4000, flat)
    stored = gpd.GeoSeries(lines, crs=flat).segmentize(100).to_crs(crs)
    path = write_features(tmp_path / "a.gpkg", stored, crs)
    zones = get_cell_centres(grid).buffer(radius, 256) if radius else get_cell_boxes(grid)
    actual = measure(grid, lines=path, radius=radius and f"{radius}m")
    assert_allclose(actual.ravel(), clipped(zones, lines), rtol=2e-3, atol=1)


@pytest.mark.parametrize("bounds", [[178, 59, -178, 62], [-180, -90, 180, 90]])
def test_cells_in_degrees_partition_the_geodesic_length_across_180(tmp_path, bounds):
    lines = shapely.linestrings([[(178.2, 59.3), (180, 60.4)], [(-180, 60.4), (-178.6, 61.9)]])
    grid = make_grid(bounds=bounds, resolution="1deg")
    actual = measure(grid, lines=write_features(tmp_path / "a.gpkg", lines, 4326))
    true = sum(GEOD.geometry_length(line.segmentize(0.01)) for line in lines)
    assert actual.sum() == pytest.approx(true, rel=1e-5)


def test_line_along_an_edge_counts_once(tmp_path):
    cross = shapely.linestrings([[(1000, 0), (1000, 2000)], [(0, 1000), (2000, 1000)]])
    assert measure(PLOT, lines=write_features(tmp_path / "a.gpkg", cross, LOCAL)).sum() == 4000


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp", "a.fgb"])
def test_parts_heights_and_missing_geometries(tmp_path, name):
    parts = shapely.MultiLineString([[(0, 10, 5), (300, 10, 900)], [(1200, 10, 0), (1600, 10, 0)]])
    shapes = [parts] if name == "a.fgb" else [None, parts, shapely.LineString()]
    path = write_features(tmp_path / name, shapes, LOCAL)
    assert_allclose(measure(PLOT, lines=path, crs=LOCAL), [[0, 0], [300, 400]])


def test_arcs_are_followed(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('id,WKT\n1,"CIRCULARSTRING(100 100,400 400,700 100)"\n')
    assert measure(PLOT, lines=path, crs=LOCAL).sum() == pytest.approx(300 * np.pi, rel=1e-3)


@pytest.mark.parametrize("name", ["a.gpkg", "a.shp"])
def test_keep_chooses_lines_and_does_not_depend_on_the_window(tmp_path, name):
    lines = [shapely.LineString([(0, y), (y % 1000, y)]) for y in (100, 200, 400, 90_500)]
    fields = {"kind": ["A", "B", "A", "C"], "lanes": [2, None, 4, 2]}
    keys = {"lines": write_features(tmp_path / name, lines, LOCAL, **fields), "crs": LOCAL}
    assert measure(PLOT, **keys, keep={"kind": "A"}).sum() == 500
    assert measure(PLOT, **keys, keep={"kind": ["A", "B"], "lanes": 2}).sum() == 100
    assert measure(PLOT, **keys, keep={"kind": "C"}).sum() == 0
    with pytest.raises(InputError, match="no feature has kind = 'Z'"):
        measure(PLOT, **keys, keep={"kind": "Z"})
    with pytest.raises(InputError, match="Did you mean 'kind'"):
        measure(PLOT, **keys, keep={"KIND": "A"})


def test_lines_elsewhere_or_polygons_never_become_zeros(tmp_path):
    far = write_features(tmp_path / "a.gpkg", [shapely.LineString([(9e4, 0), (1e5, 5)])], LOCAL)
    with pytest.raises(InputError, match=r"misses the region.*x 90000.*grid spans x 0"):
        measure(PLOT, lines=far)
    with pytest.raises(InputError, match="no lines"):
        measure(PLOT, lines=write_features(tmp_path / "b.gpkg", [shapely.box(0, 0, 9, 9)], LOCAL))


def test_shapefile_without_its_prj_is_rejected(tmp_path):
    path = write_features(tmp_path / "a.shp", make_random_lines(0))
    path.with_suffix(".prj").unlink()
    with pytest.raises(InputError, match="no CRS"):
        measure(PLOT, lines=path)


@pytest.mark.parametrize("name", ["a.shp", "a.shx", "a.dbf", "a.gpkg", "a.fgb", "a.geojson"])
@pytest.mark.parametrize("keep", [None, {"kind": "A"}])
def test_truncated_vector_file_is_rejected(tmp_path, name, keep):
    malformed = tmp_path / name
    path = malformed.with_suffix(".shp") if name in ("a.shx", "a.dbf") else malformed
    write_features(path, make_random_lines(0, 500, 2000), kind=["A"] * 2000)
    malformed.write_bytes(malformed.read_bytes()[: malformed.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="download"):
        measure(make_plain_grid((2, 2), 9000, -9000, 9000), lines=path, keep=keep)


@pytest.mark.parametrize("seed", range(4))
def test_distances_equal_shapelys(tmp_path, small_batches, seed):
    lines = make_random_lines(seed, count=12)
    dense = shapely.segmentize(lines[:3], 5)
    ring = shapely.Point(2000, 1000).buffer(4000).difference(shapely.Point(2000, 0).buffer(1500))
    shapes = [*dense, *lines[3:], ring, shapely.MultiPoint([(-9000, 0), (50, -7000)])]
    grid = make_plain_grid((40, 40), 700 * 5**seed, -14_000 * 5**seed, 14_000 * 5**seed, LOCAL)
    actual = measure(grid, distance=write_features(tmp_path / "a.gpkg", shapes, LOCAL))
    expected = shapely.distance(get_cell_centres(grid).to_numpy()[:, None], shapes).min(axis=1)
    assert_allclose(actual.ravel(), expected, rtol=1e-4)


@pytest.mark.parametrize("west", [0, 30_000, 60_000])
def test_feature_beyond_the_first_window_is_still_found(tmp_path, west):
    shapes = [
        *shapely.points([(-8000, -8000), (3000, 14_000), (9e5, 9e5)]),
        shapely.box(4e4, -5e4, 1e5, 5e4),
    ]
    grid = make_plain_grid((5, 5), 1000, west, 5000, LOCAL)
    actual = measure(grid, distance=write_features(tmp_path / "a.gpkg", shapes, LOCAL))
    expected = shapely.distance(get_cell_centres(grid).to_numpy()[:, None], shapes).min(axis=1)
    assert_allclose(actual.ravel(), expected, rtol=1e-6)


def test_distances_are_geodesic_and_cross_180(tmp_path):
    grid = make_grid(bounds=[170, 50, -170, 60], resolution="1deg")
    town = write_features(tmp_path / "a.gpkg", [shapely.Point(-179, 52)], 4326)
    x, y = shapely.get_coordinates(get_cell_centres(grid)).T
    true = GEOD.inv(x, y, 0 * x - 179, 0 * y + 52)[2]
    assert_allclose(measure(grid, distance=town).ravel(), true, rtol=1e-4)
    lake = write_features(tmp_path / "b.gpkg", [shapely.box(-180, 50, -175, 60)], 4326)
    assert_array_equal(measure(grid, distance=lake)[0] == 0, np.isin(range(20), range(10, 15)))


@pytest.mark.parametrize(
    ("crs", "west", "south"),
    [(27700, -1, 52), (2056, 8, 47), (26717, -80, 41), (27572, 2, 47), (4301, 139, 36)],
)
@pytest.mark.parametrize("of_grid", [False, True])
def test_distances_hold_on_national_datums(tmp_path, crs, west, south, of_grid):
    own_values = {"crs": crs, "resolution": "0.01deg" if crs == 4301 else "1km"} if of_grid else {}
    grid = make_grid(bounds=[west, south, west + 0.03, south + 0.02], **own_values)
    x, y = shapely.get_coordinates(get_cell_centres(grid).to_crs(4326)).T
    file_crs = 4326 if of_grid else crs
    town = gpd.GeoSeries([shapely.Point(west, south)], crs=4326).to_crs(file_crs)
    actual = measure(grid, distance=write_features(tmp_path / "a.gpkg", town, file_crs))
    assert_allclose(actual[grid.mask], GEOD.inv(x, y, 0 * x + west, 0 * y + south)[2], atol=0.5)


@pytest.mark.parametrize("kind", ["lines", "distance"])
@pytest.mark.parametrize("keep", [None, {"road": "A"}])
def test_files_of_counties_give_what_the_whole_gives(tmp_path, kind, keep):
    lines, road = make_random_lines(0), np.array(["B"] * 25 + ["A", "B", "B"] * 5)
    for start in range(0, 40, 10):
        part = slice(start, start + 10)
        write_features(tmp_path / f"county_{start}.gpkg", lines[part], LOCAL, road=road[part])
    full = write_features(tmp_path / "state.gpkg", lines, LOCAL, road=road)
    grid = make_plain_grid((8, 8), 3000, -12_000, 12_000, LOCAL)
    actual = measure(grid, keep=keep, **{kind: tmp_path / "county_*.gpkg"})
    assert_allclose(actual, measure(grid, keep=keep, **{kind: full}), rtol=1e-6)


def test_parts_of_a_layer_in_two_crss_are_rejected(tmp_path):
    files = [write_features(tmp_path / f"{c}.gpkg", make_random_lines(0), c) for c in (3857, 5070)]
    with pytest.raises(InputError, match="share one CRS"):
        measure(PLOT, lines=files)


def test_copy_of_a_file_does_not_double_its_lines(tmp_path):
    files = [write_features(tmp_path / name, make_random_lines(0)) for name in ("a.shp", "a.gpkg")]
    with pytest.raises(InputError, match="copy of the other"):
        measure(PLOT, lines=files)
