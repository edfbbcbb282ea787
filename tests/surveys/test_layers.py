from xml.etree import ElementTree

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio

from isdm_gis import InputError, make_grid, write_layer
from isdm_gis.surveys.io.export import write_observations
from tests.surveys.downloads import read

ODD = '=1+1 "<b>" ../é'


@pytest.fixture
def layer():
    table = {"fid": ["a", "a"], ODD: [1, 0], f"{ODD}_count": pd.array([None, 0], "Int32")}
    points = geopandas.points_from_xy([291_000, 292_000], [4_597_000] * 2, crs=26918)
    return geopandas.GeoDataFrame(table, geometry=points)


@pytest.mark.parametrize("suffix", [".gpkg", ".parquet"])
def test_layers_reopen_the_same_and_have_a_style(layer, tmp_path, suffix):
    path = tmp_path / f"mes données{suffix}"
    write_layer(layer, path)
    back = (geopandas.read_file if suffix == ".gpkg" else geopandas.read_parquet)(path)
    assert back.crs == layer.crs
    assert back.geometry.geom_equals(layer.geometry).all()
    assert back[["fid", ODD]].to_numpy().tolist() == [["a", 1], ["a", 0]]
    assert back[f"{ODD}_count"].isna().tolist() == [True, False]
    rules = ElementTree.parse(path.with_suffix(".qml")).findall(".//rule")
    assert rules[1].get("filter") == '"=1+1 ""<b>"" ../é" > 0'


def test_a_csv_has_degrees_and_no_formula_and_reads_back(layer, tmp_path):
    write_layer(layer, tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv").columns[1] == f"'{ODD}"
    source = {"path": tmp_path / "a.csv", "detections": "{species}"}
    records = read({"a": source}, [ODD])["a"].select_species(ODD)
    assert records.detections.tolist() == [1, 0]
    np.testing.assert_allclose(records.points.x, layer.to_crs(4326).geometry.x)


def test_somebody_elses_file_stays(layer, tmp_path):
    (tmp_path / "a.qml").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_layer(layer, tmp_path / "a.gpkg")
    assert [path.name for path in tmp_path.iterdir()] == ["a.qml"]


def test_a_runs_observations(tmp_path):
    (tmp_path / "a.csv").write_text("lon,lat,v1,v2,note\n-77.02,41.02,3,2,x\n-77.08,41.08,0,,y\n")
    (tmp_path / "b.csv").write_text("id,v1\n1,1\n2,0\n")
    sources = {
        "../Atlas": {"path": tmp_path / "a.csv", "counts": ["v1", "v2"]},
        "plots": {"path": tmp_path / "b.csv", "detections": "v1"},
    }
    directory = tmp_path / "observations"
    write_observations(read(sources), make_grid(bounds=(-77.1, 41, -77, 41.1)), directory)
    written = geopandas.read_file(directory / "___atlas.gpkg").drop(columns="geometry")
    assert written.to_dict("list") == {
        "line_in_file": [2, 3],
        "bird": [2, 0],
        "bird_count": [5, 0],
        "bird_trials": [2, 1],
    }
    assert pd.read_csv(directory / "plots.csv")["bird"].tolist() == [1, 0]
    with rasterio.open(directory / "___atlas_summary.tif") as raster:
        assert raster.descriptions == ("checklists", "bird detections", "bird birds")
        assert np.nanmax(raster.read(), (1, 2)).tolist() == [1, 1, 5]
