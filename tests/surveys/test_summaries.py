import geopandas
import numpy as np
import pandas as pd
import pytest
from pyproj import CRS, Geod

from isdm_gis import InputError, make_grid, summarize, summarize_at
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.surveys.operations import neighbors

WGS84 = Geod(ellps="WGS84")
LOCAL = CRS('LOCAL_CS["plot",UNIT["metre",1],AXIS["X",EAST],AXIS["Y",NORTH]]')


def scattered(x, y, metres, count, rng):
    ones = np.ones(count)
    spread = metres * np.sqrt(rng.random(count))
    return Points(
        *WGS84.fwd(x * ones, y * ones, rng.uniform(0, 360, count), spread)[:2], LONGITUDE_LATITUDE
    )


def in_reach(records, centres, radius):
    """Every pair, by the geodesic."""
    pairs = np.broadcast_arrays(centres.x[:, None], centres.y[:, None], records.x, records.y)
    return WGS84.inv(*pairs)[2] <= radius


@pytest.mark.parametrize("place", [(-77, 41), (0, 0), (180, -17), (20, 78), (0, 90), (100, -89.99)])
@pytest.mark.parametrize(("radius", "spread"), [(1000, 4000), (5, 30), (100_000, 150_000)])
def test_sums_equal_a_brute_force_count(place, radius, spread, monkeypatch):
    monkeypatch.setattr(neighbors, "PAIRS_PER_CHUNK", 500)
    monkeypatch.setattr(neighbors, "CENTRES_PER_CHUNK", 64)
    rng = np.random.default_rng(1)
    records = scattered(*place, spread, 700, rng)[rng.integers(700, size=1000)]
    centres = scattered(*place, 1.5 * spread, 100, rng)[rng.integers(100, size=120)]
    birds = rng.poisson(2, 1000)
    near = in_reach(records, centres, radius)
    sums = neighbors.sum_within_radius(records, [birds], centres, radius)
    np.testing.assert_array_equal(sums, [near.sum(axis=1), near @ birds])
    assert near.sum() > 500


def test_a_local_crs_is_a_plane_and_the_rim_counts():
    x, y = 600_000 + 1000.0 * np.indices((9, 9)).reshape(2, -1)
    lattice = Points(x, y, LOCAL)
    expected = (np.hypot(x - x[:, None], y - y[:, None]) <= 5000).sum(axis=1)
    np.testing.assert_array_equal(
        neighbors.sum_within_radius(lattice, [], lattice, 5000)[0], expected
    )


@pytest.fixture
def records():
    rng = np.random.default_rng(2)
    places = scattered(15, 65, 6000, 400, rng)
    birds = rng.poisson(0.8, 400).astype(float)
    table = pd.DataFrame({"lon": places.x, "lat": places.y, "owl": (birds > 0).astype(int)})
    return table.assign(owl_count=np.where(birds == 3, np.nan, birds))


def brute_force(records, centres, radius):
    places = Points(records["lon"].to_numpy(), records["lat"].to_numpy(), LONGITUDE_LATITUDE)
    near = in_reach(places, centres.to_crs(LONGITUDE_LATITUDE), radius)
    return [near.sum(axis=1), near @ records["owl"], near @ records["owl_count"].fillna(1)]


@pytest.mark.parametrize("cells", [None, {"resolution": "0.01deg"}, {"crs": "EPSG:3857"}])
def test_rasters_use_ground_distance_in_any_crs(records, cells):
    grid = cells and make_grid(bounds=(14.9, 64.97, 15.1, 65.03), **cells)
    summary = summarize(records, grid)
    assert list(summary) == ["checklists", "owl detections", "owl birds"]
    x, y = np.meshgrid(summary["x"], summary["y"])
    inside = summary["checklists"].notnull().to_numpy()
    expected = brute_force(records, Points(x[inside], y[inside], CRS(summary.rio.crs)), 1000)
    np.testing.assert_array_equal(summary.to_dataarray().to_numpy()[:, inside], expected)
    assert np.min(np.sum(expected, axis=1)) > 50


def test_sums_at_points(records):
    places = scattered(15, 65, 7000, 50, np.random.default_rng(3))
    points = geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(places.x, places.y), crs=4326)
    points.loc[50, "geometry"] = None
    found = summarize_at(records, points.to_crs(32633), radius="2km").drop(columns="geometry")
    np.testing.assert_array_equal(found[:50].to_numpy(int).T, brute_force(records, places, 2000))
    assert found.loc[50].isna().all()


def test_the_default_grid_crosses_180_degrees():
    summary = summarize(pd.DataFrame({"lon": [179.99, -179.99], "lat": -17.0}), species=[])
    assert summary.sizes["x"] < 10
    assert 4 <= summary["checklists"].sum() <= 8


def test_refusals(records):
    with pytest.raises(InputError, match="100 km"):
        summarize(records, radius="101km")
    with pytest.raises(InputError, match="Did you mean 'owl'"):
        summarize(records, species="owls")
    with pytest.raises(InputError, match="row 1: owl is '-9999'"):
        summarize(records.assign(owl=-9999))
    with pytest.raises(InputError, match="swapped"):
        summarize(records, make_grid(bounds=(64.9, 14.9, 65.1, 15.1)))
