from dataclasses import replace

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from pyproj import CRS, Geod
from rasterio.transform import from_origin

from isdm_gis import load_fit, make_hexagons, run_project, summarize_units
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.zonal.coverage import Coverage
from isdm_gis.planning import totals as totals_module
from tests.projects import GRID, HEIGHT, RAIN, isdm, true_occupancy, write_project

HALF_DEGREES = Grid(CRS.from_epsg(4326), from_origin(-90, 62, 0.5, 0.5), GRID.mask)


def make_cell_boxes(grid):
    rows, columns = np.indices(grid.shape).reshape(2, -1)
    return shapely.box(*grid.transform * (columns, rows + 1), *grid.transform * (columns + 1, rows))


def make_irregular_shapes(grid, rng, count=25):
    """From a tenth of a cell to half the map; some have holes, two parts, or overhang the map."""
    west, south, east, north = grid.bounds
    centres = shapely.points(rng.uniform((west, south), (east, north), (count, 2)))
    radii = grid.transform.a * np.geomspace(0.1, 12, count)
    shapes = shapely.buffer(centres, radii, quad_segs=2)
    shapes[::3] = shapely.difference(shapes[::3], shapely.buffer(centres[::3], radii[::3] / 2))
    shapes[1] = shapely.union(shapes[1], shapes[-4])
    return np.array([*shapes, make_cell_boxes(grid)[77]])


def compute_geodesic_km2(shapes, crs):
    fine = gpd.GeoSeries(shapes, crs=crs).segmentize(0.02 if crs.is_geographic else 500)
    outlines = shapely.orient_polygons(fine.to_crs(4326).to_numpy())
    return np.array([Geod(ellps="WGS84").geometry_area_perimeter(s)[0] for s in outlines]) / 1e6


@pytest.mark.parametrize("seed", range(8))
def test_cell_fractions_equal_exact_intersections(seed):
    rng = np.random.default_rng(seed)
    grid = replace(GRID, mask=np.ones(rng.integers(9, 34, 2), bool))
    shapes, boxes = make_irregular_shapes(grid, rng), make_cell_boxes(grid)
    expected = shapely.area(shapely.intersection(shapes[:, None], boxes)) / 1e6
    assert (
        np.abs(Coverage.from_geometries(shapes, grid).fractions.toarray() - expected).max() < 1e-6
    )


@pytest.mark.parametrize("grid", [GRID, HALF_DEGREES], ids=["1 km", "0.5 degrees"])
def test_unit_summaries_equal_brute_force_from_the_draws(planned, grid, monkeypatch):
    monkeypatch.setattr(totals_module, "CELLS_PER_BAND", 300)  # so that units straddle bands
    fit, height = load_fit(planned / "lark/fit.nc"), HEIGHT.copy()
    height[10:20, 5:15], height[25:, 30:] = np.nan, 2000
    stack = grid.to_dataset({"height": height.astype("f4"), "rain": RAIN.astype("f4")})
    shapes, boxes = make_irregular_shapes(grid, np.random.default_rng(1)), make_cell_boxes(grid)
    actual = summarize_units(fit, gpd.GeoDataFrame(geometry=shapes, crs=grid.crs), stack)

    table = pd.DataFrame({"height": height.ravel(), "rain": RAIN.ravel()})
    psi = fit.occupancy_draws(table).to_numpy().reshape(-1, len(table))
    outside = fit.predict(stack)["mess"].to_numpy().ravel() < 0
    for shape, row in zip(shapes, actual.itertuples(), strict=True):
        cells = np.flatnonzero(shapely.intersects(shape, boxes) & ~np.isnan(psi[0]))
        if not len(cells):
            assert (np.isnan(row.occupancy), row.covered_share) == (True, 0)
            continue
        pieces = shapely.buffer(shapely.intersection(shape, boxes[cells]), 0)
        km2 = compute_geodesic_km2(pieces, grid.crs)
        occupied = psi[:, cells] @ km2
        expected = np.r_[occupied.mean(), occupied.std(), np.quantile(occupied, [0.025, 0.975])]
        for name, scale in {"occupied_km2": 1, "occupancy": km2.sum()}.items():
            got = [getattr(row, name + end) for end in ("", "_sd", "_lower", "_upper")]
            assert got == pytest.approx(expected / scale, rel=2e-3, abs=1e-6)
        assert row.extrapolated_share == pytest.approx(km2 @ outside[cells] / km2.sum(), abs=1e-3)
        assert row.area_km2 == pytest.approx(compute_geodesic_km2([shape], grid.crs)[0], rel=2e-3)
        assert row.covered_share == pytest.approx(km2.sum() / row.area_km2, abs=2e-3)


def test_intervals_of_units_cover_the_truth(tmp_path):
    covered = []
    for seed in range(12):
        project = write_project(tmp_path / str(seed), seed=100 + seed)
        fit = run_project(project, project.parent / "out", maps=False)["lark"]
        units = summarize_units(fit, make_hexagons(fit.covariates(), "8km"))
        shares = Coverage.from_geometries(units.geometry.to_numpy(), GRID).fractions
        truth = shares @ true_occupancy().ravel() / shares.sum(axis=1)
        covered.append(((units.occupancy_lower < truth) & (truth < units.occupancy_upper)).mean())
    assert np.mean(covered) > 0.88


@pytest.mark.parametrize("grid", [GRID, HALF_DEGREES], ids=["1 km", "0.5 degrees"])
def test_hexagons_have_their_true_size_and_tile_the_map(grid):
    size = 9000 if grid.crs.is_geographic else 25
    hexagons = make_hexagons(grid.to_dataset({"height": HEIGHT}), f"{size}km2")
    assert compute_geodesic_km2(hexagons.geometry.to_numpy(), hexagons.crs) == pytest.approx(
        size, rel=0.01
    )
    placed = hexagons.segmentize(2000).to_crs(grid.crs).geometry.to_numpy()
    assert Coverage.from_geometries(placed, grid).fractions.sum(axis=0) == pytest.approx(
        1, abs=1e-4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--units", "parcels.gpkg", "--id", "owner"], "identifier of its own"),
        (["--units", "parcels.gpkg", "--cost", "prize"], "price"),
        (["--units", "parcels.gpkg", "--cost", "owner"], "not a field of numbers"),
        (["--units", "parcels.gpkg", "--hexagons", "5km"], "not both"),
        (["--units", "elsewhere.gpkg"], "no planning unit lies on the map"),
        (["--protected", "elsewhere.gpkg"], "no protected area lies on the map"),
        (["--units", "atlas.csv"], "atlas.csv"),
        (["--hexagons", "5"], "is not a size"),
        (["--hexagons", "10m"], "limit"),
        (["--target", "30"], "such as 0.3"),
        (["--species", "larc"], "lark"),
        (["--scenario", "dry"], "no scenario 'dry'"),
        (["--export", "marxan"], "needs 'units' or 'hexagons'"),
    ],
)
def test_bad_options_are_named_and_write_nothing(planned, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(planned.parent)
    gpd.GeoSeries([shapely.box(10, 50, 11, 51)], crs=4326).to_file("elsewhere.gpkg")
    result = isdm("plan", planned, "-o", tmp_path / "plan", *options)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.rglob("*.*"))
