import geopandas as gpd
import numpy as np
import pytest
import shapely

from isdm_gis import run_project
from tests.projects import GRID, write_flock

WEST, SOUTH, EAST, NORTH = GRID.bounds
PLANNING = """
[scenarios.wet]
rain = { expression = "rain + 150" }

[planning]
units = "parcels.gpkg"
id = "parcel"
cost = "price"
protected = "reserves.gpkg"
threshold = 0.5
"""


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    """The output of a run whose parcels tile the map, with one more that lies beside it."""
    directory, rng = tmp_path_factory.mktemp("planned"), np.random.default_rng(0)
    seeds = shapely.multipoints(rng.uniform((WEST, SOUTH), (EAST, NORTH), (60, 2)))
    whole = shapely.box(*GRID.bounds)
    cells = shapely.get_parts(shapely.voronoi_polygons(seeds, extend_to=whole))
    shapes = [*shapely.intersection(cells, whole), shapely.box(EAST, SOUTH, EAST + 3e3, NORTH)]
    fields = {"parcel": rng.permutation(61) * 3 + 7, "price": rng.uniform(1, 9, 61), "owner": "=A1"}
    gpd.GeoDataFrame(fields, geometry=shapes, crs=GRID.crs).to_file(directory / "parcels.gpkg")
    overlapping = shapely.buffer(shapely.points([WEST + 14e3, WEST + 20e3], SOUTH + 15e3), 9e3)
    gpd.GeoSeries(overlapping, crs=GRID.crs).to_crs(4326).to_file(directory / "reserves.gpkg")
    run_project(write_flock(directory, ("lark", "Öl's pipit"), PLANNING), directory / "out")
    return directory / "out"
