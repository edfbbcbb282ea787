"""The tools for surveys and rasters, each beside the command that it stands for."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
from geopandas.testing import assert_geodataframe_equal

from tests.qgis_plugin.real_qgis import are_rasters_equal


def assert_same_layer(one, other):
    assert_geodataframe_equal(geopandas.read_file(one), geopandas.read_file(other))


def test_the_example_loads_with_its_model(qgis, tmp_path):
    qgis.run("example", OUTPUT=tmp_path)
    assert {"atlas", "elevation", "land_cover", "region", "roads"} <= set(qgis("legend()"))
    assert (tmp_path / "ebird_to_map.model3").exists()


def test_ebird_import_thinning_and_summary(qgis, isdm, sample, tmp_path):
    files = sample / "ebird/ebd.txt", sample / "ebird/ebd_sampling.txt"
    region = sample / "landscape/region.gpkg"
    imported = qgis.attempt(
        "import_ebird",
        PATH=files[0],
        SAMPLING=files[1],
        SPECIES="Ridge Warbler, Valley Pipit",
        SEASON="05-25, 07-05",
        FIRST_YEAR=2021,
        MAX_DURATION=120,
        KEEP="time<10; observers=1,2",
        WITHIN=region,
    )
    isdm(
        *(
            "import",
            "ebird",
            *files,
            "-s",
            "Ridge Warbler",
            "-s",
            "Valley Pipit",
            "--within",
            region,
        ),
        *("--season", "05-25", "07-05", "--years", 2021, 2100, "--max-duration", 120),
        *("--keep", "time<10", "--keep", "observers=1,2", "-o", tmp_path / "ebird.gpkg"),
    )
    assert_same_layer(imported["results"]["OUTPUT"], tmp_path / "ebird.gpkg")
    assert "Reading ebd.txt" in imported["tasks"]
    assert 100 in imported["percents"]
    assert len(pd.read_csv(imported["results"]["LEDGER"])) > 2

    thinned = qgis.run("thin", INPUT="ebird", SPACING="3km", SEED=7)
    isdm("thin", tmp_path / "ebird.gpkg", "--spacing=3km", "--seed=7", "-o", tmp_path / "t.gpkg")
    assert_same_layer(thinned["OUTPUT"], tmp_path / "t.gpkg")

    summary = qgis.run("summarize", INPUT="ebird", RADIUS="2km", REGION=region, RESOLUTION="2km")
    options = "--radius=2km", "--resolution=2km", "--region", region
    isdm("summarize", tmp_path / "ebird.gpkg", *options, "-o", tmp_path / "s.tif")
    assert are_rasters_equal(summary["OUTPUT"], tmp_path / "s.tif")
    assert qgis("legend()") == {
        "ebird": ["RuleRenderer", True],
        "ebird thinned": ["RuleRenderer", True],
        "ebird: checklists within 2km": ["singlebandpseudocolor", True],
    }


def test_bbs_import(qgis, isdm, sample, tmp_path):
    counts, *rest = (sample / "bbs" / f"{n}.csv" for n in ("fifty1", "routes", "weather", "stops"))
    files = dict(zip(("ROUTES", "WEATHER", "STOPS"), rest, strict=True))
    actual = qgis.run("import_bbs", PATH=counts, SPECIES="Ridge Warbler=99010", **files)
    options = [f"--{name.lower()}={path}" for name, path in files.items()]
    isdm("import", "bbs", counts, *options, "-s", "Ridge Warbler=99010", "-o", tmp_path / "b.gpkg")
    assert_same_layer(actual["OUTPUT"], tmp_path / "b.gpkg")


def test_gbif_import_within_an_extent(qgis, sample):
    actual = qgis.run(
        "import_gbif",
        PATH=sample / "gbif.csv",
        SPECIES="Ridge Warbler=Fictornis montanus",
        MAX_UNCERTAINTY="200m",
        UNKNOWN_UNCERTAINTY=1,
        BOUNDS="-77.7,-70,40,42 [EPSG:4326]",
    )
    records = geopandas.read_file(actual["OUTPUT"])
    assert len(records)
    assert (records["uncertainty"] <= 200).all()
    assert (records.geometry.x >= -77.7).all()


def test_grids_from_a_region_an_extent_and_a_raster(qgis, isdm, sample, tmp_path):
    region = sample / "landscape/region.gpkg"
    created = qgis.run("grid", REGION=region, RESOLUTION="2km", CRS="EPSG:5070")["OUTPUT"]
    isdm(
        "grid", "--region", region, "--resolution=2km", "--crs=EPSG:5070", "-o", tmp_path / "g.tif"
    )
    assert are_rasters_equal(created, tmp_path / "g.tif")
    assert are_rasters_equal(qgis.run("grid", LIKE=created)["OUTPUT"], created)
    extent = "-1113194.9079327357,0,0,1118889.9748579597 [EPSG:3857]"  # 10° by 10°
    with rasterio.open(qgis.run("grid", EXTENT=extent, RESOLUTION="0.5deg")["OUTPUT"]) as grid:
        assert tuple(grid.bounds) == (-10, 0, 0, 10)
    assert "Fill in one of 'Region to map'" in qgis.error("grid")
    assert "Fill in only one of" in qgis.error("grid", REGION=region, LIKE=created)
    assert "leave 'Cell size" in qgis.error("grid", LIKE=created, RESOLUTION="5km")


def test_every_recipe_aligns_as_in_a_project_file(qgis, isdm, sample, tmp_path):
    dem, cover, roads, region = (
        sample / "landscape" / name
        for name in ("dem.tif", "land_cover.tif", "roads.gpkg", "region.gpkg")
    )
    recipes = {
        "forest": {"MEASURE": 1, "RASTER": cover, "CLASSES": "41, 42 43", "RADIUS": "400m"},
        "cover": {"MEASURE": 2, "RASTER": cover},
        "slope": {"MEASURE": 3, "RASTER": dem, "ELEVATION_UNIT": 2},
        "roads": {"MEASURE": 4, "FEATURES": roads},
        "remote": {"MEASURE": 5, "FEATURES": roads},
        "log_roads": {"MEASURE": 6, "EXPRESSION": "log(roads + 1)"},
    }
    for name, recipe in recipes.items():
        qgis.run("define_covariate", NAME=name, **recipe)
    qgis(f"add({str(dem)!r}, 'höhe (m)', 'gdal')")
    chosen = ["höhe (m)", *(f"{name} (covariate)" for name in recipes)]
    aligned = qgis.run("align", COVARIATES=chosen, REGION=region, RESOLUTION="2km")["OUTPUT"]
    (tmp_path / "recipes.toml").write_text(f"""
        grid = {{ region = "{region}", resolution = "2km" }}
        [covariates]
        "höhe_m" = {{ raster = "{dem}" }}
        forest = {{ raster = "{cover}", classes = [41, 42, 43], radius = "400m" }}
        cover = {{ raster = "{cover}", derive = "majority" }}
        slope = {{ raster = "{dem}", derive = "slope", elevation_unit = "ft" }}
        roads = {{ lines = "{roads}" }}
        remote = {{ distance = "{roads}" }}
        log_roads = {{ expression = "log(roads + 1)" }}
    """)
    isdm("align", "--recipes", tmp_path / "recipes.toml", "-o", tmp_path / "stack.tif")
    assert are_rasters_equal(aligned, tmp_path / "stack.tif")
    # A stack brings its own grid and names, and its classes stay classes.
    again = qgis.run("align", COVARIATES=[aligned])["OUTPUT"]
    assert are_rasters_equal(again, aligned)
    with rasterio.open(again) as stack:
        assert stack.tags(3)["categorical"] == "1"


def test_no_data_and_crs_set_in_a_rasters_properties_count(qgis, tmp_path):
    values = np.random.default_rng(1).uniform(1, 2, (1, 20, 20)).astype(np.float32)
    values[:, :10] = 0
    profile = {"count": 1, "width": 20, "height": 20, "dtype": "float32"}
    profile["transform"] = rasterio.Affine(0.5, 0, 10, 0, -0.5, 50)
    with rasterio.open(tmp_path / "bare.tif", "w", **profile) as raster:
        raster.write(values)
    qgis(f"""
        bare = add({str(tmp_path / "bare.tif")!r}, 'rain', 'gdal')
        bare.setCrs(QgsCoordinateReferenceSystem('EPSG:4326'))
        bare.dataProvider().setUserNoDataValue(1, [QgsRasterRange(0, 0)])
    """)
    with rasterio.open(
        qgis.run("align", COVARIATES=["rain"], RESOLUTION="0.5deg")["OUTPUT"]
    ) as out:
        actual = out.read(masked=True)
    assert actual.mask[:, :10].all()
    np.testing.assert_allclose(actual[:, 10:], values[:, 10:], rtol=1e-6)
    assert "takes its CRS from QGIS" in qgis.error("grid", LIKE="rain")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"MEASURE": 1}, "needs 'Classes, for a share'"),
        ({"MEASURE": 1, "CLASSES": "forest"}, "is 'forest'. Give numbers"),
        ({"CLASSES": "41"}, "Classes are given, so choose 'Share"),
        ({"MEASURE": 4}, "needs 'Features"),
        ({"EXPRESSION": "a + b"}, "Fill in only one of 'Raster' and 'Expression'"),
    ],
)
def test_a_recipe_that_contradicts_itself_is_refused(qgis, sample, parameters, message):
    cover = sample / "landscape/land_cover.tif"
    assert message in qgis.error("define_covariate", NAME="a", RASTER=cover, **parameters)


def test_errors_are_the_command_lines_own(qgis, isdm, sample, tmp_path):
    files = sample / "ebird/ebd.txt", sample / "ebird/ebd_sampling.txt"
    shown = qgis.error("import_ebird", PATH=files[0], SAMPLING=files[1], SPECIES="Rige <b>Warbler")
    output = isdm("import", "ebird", *files, "-s", "Rige <b>Warbler", "-o", tmp_path / "e.gpkg")
    assert output == f"Error: {shown}\n"
    assert "Did you mean 'Ridge Warbler'" in shown


def test_somebody_elses_file_is_replaced_only_when_asked(qgis, sample, tmp_path):
    (output := tmp_path / "mine.tif").write_text("precious")
    parameters = {"REGION": sample / "landscape/region.gpkg", "OUTPUT": output}
    assert "isdm did not write it" in qgis.error("grid", **parameters)
    assert output.read_text() == "precious"
    qgis.run("grid", OVERWRITE=True, **parameters)
    width = qgis("layer('grid').width()")
    # The layer that is already in the project then shows the new file.
    qgis.run("grid", RESOLUTION="5km", **parameters)
    with rasterio.open(output) as grid:
        assert qgis("layer('grid').width()") == grid.width < width
