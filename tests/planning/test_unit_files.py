import shutil

import geopandas as gpd
import pytest
import shapely

from isdm_gis import InputError, write_plan
from isdm_gis.planning import polygons
from isdm_gis.planning.units import PlanningArea
from tests.test_stored import VERSION_1


def create_units(unit_count):
    boxes = [shapely.box(400_000, 4_520_000, 410_000, 4_530_000)] * unit_count
    return gpd.GeoDataFrame(geometry=boxes, crs=32618)


@pytest.mark.parametrize(("name", "method"), [("u.gpkg", "to_file"), ("u.parquet", "to_parquet")])
def test_the_unit_limit_is_checked_by_the_reader(tmp_path, monkeypatch, name, method):
    getattr(create_units(3), method)(tmp_path / name)
    assert len(polygons.read_polygons(tmp_path / name, None)) == 3
    monkeypatch.setattr(polygons, "MAX_UNITS", 2)
    with pytest.raises(InputError, match="has 3 units, and the limit is 2"):
        polygons.read_polygons(tmp_path / name, None)


def test_units_saved_while_they_are_read_are_refused(tmp_path, monkeypatch):
    results = shutil.copytree(VERSION_1 / "results", tmp_path / "results")
    create_units(1).to_parquet(path := tmp_path / "units.parquet")
    read_land = PlanningArea.read

    def read_and_save(*arguments):
        planning_area = read_land(*arguments)
        create_units(2).to_parquet(path)
        return planning_area

    monkeypatch.setattr(PlanningArea, "read", read_and_save)
    with pytest.raises(InputError, match=r"units\.parquet' changed"):
        write_plan(results, units=path)
