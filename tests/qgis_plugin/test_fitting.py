"""From layers to maps, and on from the maps."""

import json
import shutil
import tomllib
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio

from tests.qgis_plugin.real_qgis import are_rasters_equal, read_definition

BIRD = "Ridge Warbler"
VISITS = [f"{BIRD} {visit}" for visit in (1, 2, 3, 4)]
MAPS = ("occupancy", "occupancy_sd", "occupancy_lower", "occupancy_upper", "extrapolation")


def ebird_files(sample):
    return {"PATH": sample / "ebird/ebd.txt", "SAMPLING": sample / "ebird/ebd_sampling.txt"}


def bbs_files(sample):
    names = {"PATH": "fifty1", "ROUTES": "routes", "WEATHER": "weather", "STOPS": "stops"}
    return {key: sample / "bbs" / f"{name}.csv" for key, name in names.items()}


def define_atlas(qgis, sample, **more):
    keys = {"RESULTS": VISITS, "SPECIES": BIRD, **more}
    return qgis.run("define_source", INPUT=sample / "atlas.csv", **keys)["OUTPUT"]


def small_model(sample):
    landscape = sample / "landscape"
    where = {"REGION": landscape / "region.gpkg", "RESOLUTION": "4km"}
    return {"COVARIATES": [landscape / "dem.tif"], "SHAPE": 2, "SPATIAL": False, **where}


def correlation(one, other):
    with rasterio.open(one) as a, rasterio.open(other) as b:
        return np.ma.corrcoef(a.read(masked=True).ravel(), b.read(masked=True).ravel())[0, 1]


@pytest.fixture(scope="module")
def fitted(open_qgis, sample, tmp_path_factory):
    """Three survey layers and two rasters, with no formula. Two of the layers are temporary."""
    qgis, landscape = open_qgis, sample / "landscape"
    qgis("project.clear()")
    qgis.run("import_ebird", SPECIES=BIRD, SEASON="05-25, 07-05", **ebird_files(sample))
    qgis.run("import_bbs", SPECIES=f"{BIRD}=99010", **bbs_files(sample))
    qgis(f"add({str(landscape / 'dem.tif')!r}, 'elevation', 'gdal')")
    cover = {"RASTER": landscape / "land_cover.tif", "CLASSES": "41, 42, 43"}
    outcome = qgis.attempt(
        "fit",
        SOURCES=[
            qgis.run("define_source", INPUT="ebird", EFFORT=["duration", "distance"], THIN="1km")[
                "OUTPUT"
            ],
            qgis.run("define_source", INPUT="bbs", CONDITIONS=["time"])["OUTPUT"],
            define_atlas(qgis, sample, TIMING=[0, 1]),
        ],
        COVARIATES=[
            "elevation",
            qgis.run("define_covariate", NAME="forest", MEASURE=1, **cover)["OUTPUT"],
        ],
        REGION=landscape / "region.gpkg",
        CRS="EPSG:5070",
        SEED=5,
        OUTPUT=tmp_path_factory.mktemp("fit") / "résultats du jour",
    )
    assert outcome["ok"], outcome["error"]
    return {**outcome, **outcome["results"], "legend": qgis("legend()")}


def test_the_map_is_right_named_styled_and_reported(fitted, sample):
    assert correlation(fitted["OCCUPANCY"], sample / "truth/ridge_warbler.tif") > 0.95
    assert fitted["legend"][f"{BIRD}: occupancy"] == ["singlebandpseudocolor", True]
    assert fitted["legend"][f"{BIRD}: uncertainty (SD)"] == ["singlebandpseudocolor", False]
    assert BIRD in Path(fitted["REPORT"]).read_text(encoding="utf-8")
    assert {"Measuring forest", "Sampling", "Mapping"} <= set(fitted["tasks"])
    assert len({percent for percent in fitted["percents"] if 0 < percent < 100}) > 0
    assert any("thinned to one record a hexagon" in text for text in fitted["warnings"])


def test_the_rasters_are_the_command_lines(fitted, isdm, sample, tmp_path):
    """Here the project is written by hand, over layers that the command line imports."""
    ebird, bbs = ebird_files(sample), bbs_files(sample)
    season = "--season", "05-25", "07-05"
    isdm("import", "ebird", *ebird.values(), "-s", BIRD, *season, "-o", tmp_path / "e.gpkg")
    files = [bbs.pop("PATH"), *(f"--{key.lower()}={path}" for key, path in bbs.items())]
    isdm("import", "bbs", *files, "-s", f"{BIRD}=99010", "-o", tmp_path / "b.gpkg")
    (tmp_path / "project.toml").write_text(f"""
        species = ["{BIRD}"]
        seed = 5
        grid = {{ region = "{sample}/landscape/region.gpkg", crs = "EPSG:5070" }}
        model.occupancy = "s(elevation) + s(forest) + s(x, y)"
        [covariates]
        elevation = {{ raster = "{sample}/landscape/dem.tif" }}
        forest = {{ raster = "{sample}/landscape/land_cover.tif", classes = [41, 42, 43] }}
        [sources.ebird]
        path = "e.gpkg"
        detections = "{BIRD}"
        effort = ["duration", "distance"]
        thin = "1km"
        [sources.bbs]
        path = "b.gpkg"
        detections = "{BIRD}"
        detection = "time"
        [sources.atlas]
        path = "{sample}/atlas.csv"
        detections = {VISITS}
        detection = "day + time"
    """)
    output = isdm("run", tmp_path / "project.toml", "-o", tmp_path / "out")
    assert "converged" in output
    for name in MAPS:
        ours = Path(fitted["FIT"]).with_name(f"{name}.tif")
        assert are_rasters_equal(ours, tmp_path / "out/ridge_warbler" / ours.name), name


def test_the_saved_project_needs_no_temporary_file_and_can_move(fitted, isdm, tmp_path):
    project = shutil.copytree(fitted["OUTPUT"], tmp_path / "moved") / "project.toml"
    sources = tomllib.loads(project.read_text(encoding="utf-8"))["sources"]
    assert sources["ebird"]["path"].startswith("observations/inputs/ebird-")
    assert "No problems found" in isdm("check", project)


def test_predicting_a_scenario(qgis, fitted, tmp_path):
    today = Path(fitted["OUTPUT"], "covariates.tif")
    felled = {"NAME": "forest", "MEASURE": 6, "EXPRESSION": "forest / 2", "SCENARIO": "felled"}
    change = qgis.run("define_covariate", **felled)["OUTPUT"]
    stack = qgis.run("align", COVARIATES=[today, change], SCENARIO="felled")["OUTPUT"]
    qgis.run(
        "predict",
        FIT=fitted["FIT"],
        COVARIATES=stack,
        BASELINE=today,
        NAME="felled",
        OUTPUT=tmp_path,
    )
    with rasterio.open(tmp_path / "change.tif") as raster:
        assert raster.read(masked=True).mean() < -0.05  # the bird lives in forest
    assert qgis("legend()")[f"{BIRD}: change in occupancy, felled"][0] == "singlebandpseudocolor"


def test_planning_over_selected_units(qgis, fitted, tmp_path):
    hexagons = qgis.run("plan", RESULTS=fitted["OUTPUT"], HEXAGONS="20km", OUTPUT=tmp_path / "a")
    assert {"planning units", "species richness", f"{BIRD}: range"} <= set(qgis("legend()"))
    assert (tmp_path / "a/marxan/input.dat").exists()
    parcels = geopandas.read_file(hexagons["SUMMARY"])[["geometry"]]
    parcels.assign(code=parcels.index + 100, price=7.5).to_file(tmp_path / "parcels.gpkg")
    qgis(f"add({str(tmp_path / 'parcels.gpkg')!r}, 'parcels').selectByExpression('code < 105')")
    parameters = {"RESULTS": fitted["OUTPUT"], "ID": "code", "COST": "price", "EXPORT": [1]}
    actual = qgis(f"""
        units = QgsProcessingFeatureSourceDefinition(layer('parcels').id(), True)
        run('plan', dict({parameters!r}, UNITS=units, OUTPUT={str(tmp_path / "b")!r}))
    """)
    assert actual["ok"], actual["error"]
    assert len(geopandas.read_file(actual["results"]["SUMMARY"])) == 5
    assert [(tmp_path / "b" / tool).exists() for tool in ("marxan", "prioritizr")] == [False, True]


def test_validating_and_running_its_project_again(qgis, sample, tmp_path):
    keys = {"SOURCES": [define_atlas(qgis, sample)], "FOLDS": 2, "BLOCK": "10km"}
    actual = qgis.run("validate", OUTPUT=tmp_path / "a", **keys, **small_model(sample))
    scores = pd.read_csv(actual["SCORES"])
    assert 0.55 < scores["auc"].item() < 1
    assert "validation" in qgis("legend()")
    again = qgis.run("run", PROJECT=actual["PROJECT"], ACTION=2, OUTPUT=tmp_path / "b")
    pd.testing.assert_frame_equal(pd.read_csv(again["SCORES"]), scores)


def test_comparing_variants(qgis, sample, tmp_path):
    ebird = qgis.run("define_ebird", SPECIES=BIRD, SEASON="06-01, 06-10", **ebird_files(sample))
    keys = {"SOURCES": [ebird["OUTPUT"], define_atlas(qgis, sample)], "SPLIT_YEAR": 2022}
    actual = qgis.run("compare", OUTPUT=tmp_path, **keys, **small_model(sample))
    assert pd.read_csv(actual["SCORES"]).dropna(subset="brier")["variant"].nunique() == 14


def test_downloads_and_presences_as_sources_of_two_species(qgis, sample, tmp_path):
    """The definitions lie in files, as qgis_process would leave them."""
    both, gbif = f"{BIRD}=99010, Valley Pipit=99020", {"PATH": sample / "gbif.csv"}
    gbif["SPECIES"] = f"{BIRD}=Fictornis montanus"
    limits = {"MAX_DURATION": 60, "PROTOCOL": "Traveling", "OUTPUT": tmp_path / "e.gpkg"}
    sources = [
        qgis.run("define_bbs", SPECIES=both, OUTPUT=tmp_path / "b.csv", **bbs_files(sample)),
        qgis.run("define_ebird", SPECIES=BIRD, **limits, **ebird_files(sample)),
        qgis.run("define_gbif", BIAS="dem", **gbif),
    ]
    assert read_definition(qgis, "ebird (source)")["keep"] == {
        "duration": {"above": 0, "below": 60},
        "protocol": ["Traveling"],
    }
    sources = [*(source["OUTPUT"] for source in sources), define_atlas(qgis, sample)]
    actual = qgis.run("fit", SOURCES=sources, OUTPUT=tmp_path / "out", **small_model(sample))
    summary = json.loads((tmp_path / "out/ridge_warbler/summary.json").read_bytes())
    assert summary["sources"]["gbif"]["role"] == "presence-only"
    summary = json.loads((tmp_path / "out/valley_pipit/summary.json").read_bytes())
    assert {"bbs", "ebird", "atlas"} == set(summary["sources"])
    assert Path(actual["REPORT"]).name == "report.html"
    assert [name for name, (kind, shown) in qgis("legend()").items() if kind and shown] == [
        f"{BIRD}: occupancy"
    ]


def test_a_metamodel_gives_the_rasters_of_the_samples_project(qgis, sample, tmp_path):
    directory = sample / "metamodel"
    plots = {
        "INPUT": directory / "plots.csv",
        "RESULTS": ["present"],
        "SPECIES": "Frost Oak",
        "KIND": 2,
    }
    future = [
        qgis.run(
            "define_covariate",
            NAME=name,
            RASTER=directory / "climate_2080.tif",
            BAND=band,
            SCENARIO="2080",
        )
        for band, name in enumerate(("temperature", "rain"), start=1)
    ]
    columns = {
        "GROWTH": "growth",
        "STANDARD_ERROR": "se",
        "VARIED": ["rain"],
        "AT": "temperature=8",
    }
    submodels = [
        qgis.run(
            "define_submodel",
            NAME="watering",
            EXPERIMENT=directory / "watering.csv",
            WEIGHT=0.5,
            **columns,
        ),
        qgis.run(
            "define_submodel",
            NAME="growth_model",
            RASTER=directory / "growth_model_2080.tif",
            WEIGHT=0.2,
            SCENARIO="2080",
        ),
    ]
    qgis.run(
        "metamodel",
        SOURCES=[qgis.run("define_source", **plots)["OUTPUT"]],
        COVARIATES=[directory / "climate_present.tif", *(one["OUTPUT"] for one in future)],
        SUBMODELS=[one["OUTPUT"] for one in submodels],
        EXTENT="-105,-75,34,56 [EPSG:4326]",
        RESOLUTION="0.5deg",
        SHAPE=0,
        OUTPUT=tmp_path / "dialog",
    )
    titles = ("occupancy", "occupancy, naive", "occupancy, 2080", "change in occupancy, 2080")
    assert {f"Frost Oak: {title}" for title in titles} <= set(qgis("legend()"))
    actual = qgis.run("run", PROJECT=directory / "project.toml", OUTPUT=tmp_path / "file")
    assert len(actual["MAPS"]) > 6
    for path in map(Path, actual["MAPS"]):
        assert are_rasters_equal(path, tmp_path / "dialog" / path.relative_to(tmp_path / "file")), (
            path
        )
