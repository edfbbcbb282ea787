import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyproj import CRS, Geod, Transformer

from isdm_gis import Grid, InputError
from isdm_gis.geo.geodesy import GroundScale, approximate_transform
from isdm_gis.geo.grid import OUTSIDE
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from tests.rasters import LOCAL, NORTH, UTM, WEST, make_plain_grid


def test_every_centre_finds_its_cell_from_another_crs():
    grid, cells = make_plain_grid((7, 9), 1000), np.arange(63)
    assert_array_equal(
        grid.find_cells(grid.get_cell_centres(cells).to_crs(LONGITUDE_LATITUDE)), cells
    )


def test_points_beside_the_grid_or_in_masked_cells_have_no_cell():
    full = make_plain_grid((2, 2), 10)
    grid = Grid(full.crs, full.transform, np.array([[True, False], [True, True]]))
    x, y = np.array([-0.1, 5, 15, 20.1, 15, np.nan]), np.array([5, -0.1, 5, 15, 15, 5])
    cells = grid.find_cells(Points(WEST + x, NORTH - y, grid.crs))
    assert list(cells) == [OUTSIDE] * 4 + [3, OUTSIDE]


def test_crop_of_a_stack_has_its_own_transform():
    grid = make_plain_grid((6, 6), 100)
    stack = grid.to_dataset({"a": np.zeros(grid.shape)})
    assert Grid.from_dataset(stack).transform == grid.transform
    crop = Grid.from_dataset(stack.isel(x=slice(2, 5), y=slice(1, 3)))
    assert crop.bounds == (WEST + 200, NORTH - 300, WEST + 500, NORTH - 100)


@pytest.mark.parametrize("count", [0, 1, 5, 700_000])
def test_points_move_as_pyproj_moves_them_and_the_originals_stay(count):
    points = Points(np.linspace(-76, -75, count), np.full(count, 40), LONGITUDE_LATITUDE)
    transformed = points.to_crs(CRS(UTM))
    expected = Transformer.from_crs(4326, UTM, always_xy=True).transform(
        list(points.x), [40] * count
    )
    assert_array_equal([transformed.x, transformed.y], expected)
    assert (points.x < 0).all()


def test_point_that_cannot_be_projected_is_unknown():
    transformed = Points(np.array([0.0, -75]), np.array([95.0, 40]), LONGITUDE_LATITUDE).to_crs(
        CRS(UTM)
    )
    assert list(np.isnan(transformed.x)) == list(np.isnan(transformed.y)) == [True, False]


def test_local_crs_cannot_be_converted():
    with pytest.raises(InputError, match="local CRS"):
        Points(np.zeros(1), np.zeros(1), CRS(LOCAL)).to_crs(LONGITUDE_LATITUDE)


def test_ground_plane_of_points_round_180_keeps_their_distance():
    points = Points(np.array([179.5, -179.5]), np.array([-17.0, -17]), LONGITUDE_LATITUDE)
    first, second = points.to_metres(points.make_equal_area_crs())
    true = Geod(ellps="WGS84").inv(179.5, -17, -179.5, -17)[2]
    assert np.linalg.norm(first - second) == pytest.approx(true, rel=1e-4)


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:2272", "+proj=sinu +datum=WGS84"])
@pytest.mark.parametrize("latitude", [41.0, -41.0])
def test_ground_scale_gives_geodesic_metres(crs, latitude):
    projected = Points(np.array([-77.0]), np.array([latitude]), LONGITUDE_LATITUDE).to_crs(CRS(crs))
    bearings = np.linspace(0, 6, 7)
    x, y = GroundScale.from_points(projected).from_metres(
        100 * np.cos(bearings), 100 * np.sin(bearings)
    )
    ring = Points(projected.x + x, projected.y + y, projected.crs).to_crs(LONGITUDE_LATITUDE)
    distances = Geod(ellps="WGS84").inv([-77] * 7, [latitude] * 7, ring.x, ring.y)[2]
    assert_allclose(distances, 100, rtol=1e-4)


@pytest.mark.parametrize(
    ("source", "target", "box", "is_approximated"),
    [
        (4326, 5070, (-80, 40, -75, 42), True),
        (4326, 5070, (-170, -60, -20, 70), False),
        (4326, 3857, (178, 50, 182, 52), False),
        (4326, 3857, (10, 88, 12, 91), False),
    ],
)
def test_polynomial_approximates_a_projection_only_where_it_fits(
    source, target, box, is_approximated
):
    x, y = np.random.default_rng(0).uniform(box[:2], box[2:], (30_000, 2)).T
    points, transformed = Points(x, y, CRS(source)), []

    def transform_points(subset):
        transformed.append(len(subset))
        projected = subset.to_crs(CRS(target))
        return np.array([projected.x, projected.y])

    actual = approximate_transform(transform_points, points, 0.001)
    assert (sum(transformed) < 1000) == is_approximated
    np.testing.assert_allclose(actual, transform_points(points), atol=0.001, rtol=0)
