"""Choices in a dialog that would otherwise make a wrong map, or lose a file."""

import tomllib

import geopandas
import pytest

from tests.qgis_plugin.real_qgis import read_definition

BIRD = "Ridge Warbler"


@pytest.fixture
def model(qgis, sample, tmp_path):
    """The parameters of a fit. Its source has one field, which does not name the species."""
    points = geopandas.points_from_xy([-77.5, -77.6, -77.7], [40.6] * 3, crs=4326)
    table = geopandas.GeoDataFrame({"seen": [0, 1, 1], "distance": 2.0, BIRD: 1}, geometry=points)
    table.to_file(tmp_path / "walks.gpkg")
    qgis(f"add({str(tmp_path / 'walks.gpkg')!r}, 'walks')")
    qgis(f"add({str(sample / 'landscape/dem.tif')!r}, 'elevation', 'gdal')")
    qgis.run("define_source", INPUT="walks", RESULTS=["seen"], SPECIES=BIRD, EFFORT=["distance"])
    return {"SOURCES": ["walks (source)"], "COVARIATES": ["elevation"], "OUTPUT": tmp_path / "out"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SPECIES": "Valley Pipit"}, "'walks' holds Ridge Warbler, which is not among"),
        ({"SOURCES": ["walks"]}, "Fill in 'Species'"),
        ({"SOURCES": ["walks"], "SPECIES": "Wren"}, "'walks' has no field called 'Wren'"),
        ({"SOURCES": ["walks"], "SPECIES": BIRD}, "Every record of 'walks' is a detection"),
        ({"SOURCES": ["walks (source)"] * 2}, "Two sources are called 'walks'"),
        ({"COVARIATES": ["walks (source)"]}, "defines a source, not a covariate"),
        ({"COVARIATES": ["walks"]}, "'walks' is not a raster. Use 'Define covariate'"),
        ({"COVARIATES": ["elevation", "gone.tif"]}, "COVARIATES"),
        ({"COVARIATES": []}, "Fill in one of 'Region to map'"),
    ],
)
def test_a_fit_is_refused_before_anything_is_written(qgis, model, change, message):
    assert message in qgis.error("fit", **model | change)
    assert not model["OUTPUT"].exists()


def test_a_raster_cannot_take_the_place_of_an_effort_field(qgis, model):
    qgis("layer('elevation').setName('distance')")
    assert "Rename the covariate" in qgis.error("fit", **model | {"COVARIATES": ["distance"]})


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"RESULTS": ["seen"]}, "Type one name under 'Species"),
        ({"RESULTS": ["sen"], "SPECIES": BIRD}, "no field 'sen'"),
        ({"RESULTS": [BIRD], "SPECIES": BIRD}, "choose 'Presences only'"),
        ({"EFFORT": ["distance"], "TIMING": [1]}, "Fill in only one of 'Effort"),
        ({"EFFORT": ["distance"], "KIND": 2}, "nothing is missed"),
        ({"SEASON": "05-25"}, "Give its first and last day"),
    ],
)
def test_a_source_that_contradicts_itself_is_refused(qgis, model, parameters, message):
    assert message in qgis.error("define_source", INPUT="walks", **parameters)


def test_choices_become_a_sources_keys(qgis, model):
    choices = {"TIMING": [0], "CONDITIONS": [BIRD], "CLASSES": ["seen"], "CURVED": True}
    qgis.run("define_source", INPUT="walks", NAME="a", ROLE=1, LAST_YEAR=2020, **choices)
    keys = read_definition(qgis, "a (source)")
    assert keys["detection"] == f"day + I(day**2) + `{BIRD}` + I(`{BIRD}`**2) + C(seen)"
    assert (keys["role"], keys["years"]) == ("false-positive", [1, 2020])
    qgis.run("define_source", INPUT="walks", NAME="b", KIND=3, BIAS="elevation")
    assert read_definition(qgis, "b (source)")["presence_only"] is True


def test_a_project_file_is_never_lost(qgis, model):
    """These fits fail, as the region lies elsewhere."""
    project, model = model["OUTPUT"] / "project.toml", model | {"EXTENT": "0,1,0,1 [EPSG:4326]"}
    assert "elevation" in qgis.error("fit", **model)
    first = project.read_bytes()
    qgis.error("fit", SEED=2, **model)
    assert project.read_bytes() == first
    assert "seed = 2" in project.with_name("project.unfinished.toml").read_text()
    project.write_bytes(edited := first + b"# mine\n")
    assert "has been edited since" in qgis.error("fit", **model)
    assert project.read_bytes() == edited


@pytest.mark.parametrize("name", ['../x "y"\\', "=1+1 <b>", "Grünspecht 森\x7f\t."])
def test_any_name_stays_text_in_the_project_file(qgis, name):
    text = qgis(f"""
        from pathlib import Path
        from isdm.projects.sections import ProjectSection
        from isdm.projects.sections import format_project
        name = {name!r}
        piece = ProjectSection('scenarios.' + name, name, {{name: {{name: [name, 1e-7, True]}}}})
        format_project({{}}, [piece], Path('/'))
    """)
    assert tomllib.loads(text) == {"scenarios": {name: {name: {name: {name: [name, 1e-7, True]}}}}}
