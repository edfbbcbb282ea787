"""What the user sees of a layer in QGIS is what isdm gets."""

import geopandas
import pandas as pd
import pytest

from isdm_gis.surveys.read import read_sources
from isdm_gis.surveys.settings import TableSettings
from tests.qgis_plugin.real_qgis import read_definition

SELECTED = "QgsProcessingFeatureSourceDefinition(points.id(), True)"


@pytest.fixture
def points(qgis, tmp_path):
    """The second layer of a GeoPackage, loaded as `points`."""
    points = geopandas.points_from_xy(range(6), [45] * 6, crs=4326)
    table = geopandas.GeoDataFrame({"n": range(6), "seen": [0, 1] * 3}, geometry=points)
    table.head(2).to_file(path := tmp_path / "two layers.gpkg", layer="other")
    table.to_file(path, layer="points")
    qgis(f"points = add({f'{path}|layername=points'!r}, 'points')\nNone")
    return path


def read_exported_layer(qgis, source="points.id()"):
    actual = qgis(f"run('define_source', {{'INPUT': {source}, 'NAME': 'it'}})")
    assert actual["ok"], actual["error"]
    keys = read_definition(qgis, "it (source)")
    return geopandas.read_file(keys["path"], layer=keys.get("layer")), keys


def test_a_saved_layer_is_not_copied(qgis, points):
    table, keys = read_exported_layer(qgis)
    assert (keys["path"], keys["layer"], len(table)) == (str(points), "points", 6)


@pytest.mark.parametrize(
    ("change", "source", "numbers"),
    [
        ("points.selectByExpression('n > 3')", SELECTED, [4, 5]),
        ("points.selectByExpression('n > 3')", "points.id()", range(6)),
        ("points.setSubsetString('n < 2')", "points.id()", [0, 1]),
        ("None", "QgsProcessingFeatureSourceDefinition(points.id(), False, 3)", [0, 1, 2]),
        ("points.startEditing(), points.deleteFeature(1)", "points.id()", range(1, 6)),
        ("project.addMapLayer(copy := points.materialize(QgsFeatureRequest()))", "copy", range(6)),
    ],
)
def test_selections_filters_edits_and_memory_layers(qgis, points, change, source, numbers):
    qgis(change)
    assert list(read_exported_layer(qgis, source)[0]["n"]) == list(numbers)


def test_virtual_fields_and_an_assigned_crs(qgis, points):
    qgis("""
        points.addExpressionField('n * 10', QgsField('minutes', points.fields()[1].type()))
        points.setCrs(QgsCoordinateReferenceSystem('EPSG:4269'))
    """)
    table, _ = read_exported_layer(qgis)
    assert list(table["minutes"]) == [0, 10, 20, 30, 40, 50]
    assert table.crs == "EPSG:4269"


def test_an_empty_selection_is_refused(qgis, points):
    assert "has no features" in qgis(f"run('thin', {{'INPUT': {SELECTED}}})")["error"]


def test_a_saved_definition_keeps_its_selection_after_qgis_closes(qgis, points, tmp_path):
    qgis("points.selectByExpression('n > 3')")
    output = tmp_path / "mine.csv"
    assert qgis(f"run('define_source', {{'INPUT': {SELECTED}, 'OUTPUT': {str(output)!r}}})")["ok"]
    [copy] = (tmp_path / "mine_files").rglob("*.gpkg")
    assert read_definition(qgis, "points (source)")["path"] == str(copy)
    assert list(geopandas.read_file(copy)["n"]) == [4, 5]


@pytest.mark.parametrize(
    "geometry", ["xField=longitude&yField=latitude&crs=EPSG:4326", "geomType=none"]
)
def test_delimited_text_gives_the_same_model_inputs_as_its_file(qgis, sample, geometry):
    """A filtered layer is copied, with dates, times and 0/1 columns as QGIS has typed them."""
    address = f"{(sample / 'atlas.csv').as_uri()}?{geometry}"
    qgis(f"add({address!r}, 'typed', 'delimitedtext').setSubsetString('point > 0')")
    visits = [f"Ridge Warbler {visit}" for visit in (1, 2, 3, 4)]
    qgis.run("define_source", INPUT="typed", RESULTS=visits, SPECIES="Ridge Warbler", TIMING=[0, 1])
    keys = read_definition(qgis, "typed (source)")
    assert keys["path"].endswith(".gpkg")

    def read(path):
        parameters = {"path": path, "detections": keys["detections"]}
        sources = {"atlas": TableSettings.parse(parameters)}
        survey = read_sources(
            sources,
            ["Ridge Warbler"],
            {"atlas": ["day", "time"]},
            grid=None,
            within_grid=(),
            need_places=True,
            seed=1,
        )["atlas"]
        outcome, points = survey.outcomes["Ridge Warbler"], survey.points
        table = survey.covariates.reset_index(drop=True)
        return table.assign(y=outcome.detections, n=outcome.trials, east=points.x, north=points.y)

    pd.testing.assert_frame_equal(read(keys["path"]), read(sample / "atlas.csv"), check_dtype=False)
