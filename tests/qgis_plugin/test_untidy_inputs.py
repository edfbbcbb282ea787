"""Inputs that QGIS reads in its own way before isdm sees them."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio

from tests.qgis_plugin.real_qgis import read_definition
from tests.rasters import LOCAL, read_band, write_tif
from tests.surveys.downloads import read

POINTS = "xField=ost&yField=nord&crs=EPSG:4258"
ROWS = [f"{'Müller' if n % 2 else 'Möller'},{n}.125,45.5,{n % 2}" for n in range(12)]
SOURCE = {"INPUT": "it", "RESULTS": ["bird"], "SPECIES": "bird"}
VALUES = np.random.default_rng(1).integers(1000, 2000, (20, 20)).astype(np.int16)


def table(rows=ROWS):
    return "\n".join(["site,ost,nord,bird", *rows]) + "\n"


@pytest.fixture
def load(qgis, tmp_path):
    def load(text, options=POINTS, encoding="utf-8"):
        (path := tmp_path / "Zählung 1.csv").write_bytes(text.encode(encoding))
        address = (f"{path.as_uri()}?{options}", "delimitedtext") if options else (str(path), "ogr")
        qgis(f"add({address[0]!r}, 'it', {address[1]!r})")

    return load


@pytest.mark.parametrize(
    ("text", "options", "encoding"),
    [
        (table(), "", "latin-1"),
        (table().replace("\n", "\r"), "", "utf-8-sig"),
        (table().replace(",", ";").replace(".", ","), "&delimiter=;&decimalPoint=,", "utf-8"),
        (table().replace(",", ";").replace(".", ","), "&delimiter=;", "utf-8"),
        (table().replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"), "", "utf-8"),
        ("Counts of 2021\n" + table(), "&skipLines=1", "utf-8"),
    ],
    ids=["latin-1", "bare CR", "decimal commas", "unstated decimal commas", "TRUE", "title"],
)
def test_a_spreadsheets_text_reads_as_the_clean_file(qgis, load, text, options, encoding):
    load(text, POINTS + options, encoding)
    qgis.run("define_source", **SOURCE)
    keys = read_definition(qgis, "it (source)")
    del keys["species"]
    survey = read({"it": keys}, columns=["site"])["it"]
    assert list(survey.covariates["site"]) == ["Möller", "Müller"] * 6
    assert list(survey.outcomes["bird"].detections) == [0, 1] * 6
    assert list(survey.points.x) == [n + 0.125 for n in range(12)]
    assert survey.points.crs == "EPSG:4258"


def test_a_row_without_a_place_is_in_the_ledger(qgis, load):
    load(table([*ROWS, "x,,45.5,1"]))
    thinned = qgis.run("thin", INPUT="it")
    assert len(geopandas.read_file(thinned["OUTPUT"])) == 12
    assert list(pd.read_csv(thinned["LEDGER"])["records"][:2]) == [13, 1]


def test_coordinates_named_in_the_dialog_do_not_take_the_layers_crs(qgis, load):
    load(table())
    qgis.run("define_source", X="nord", Y="ost", DECIMAL=1, MISSING="-9999, ?", **SOURCE)
    keys = read_definition(qgis, "it (source)")
    assert (keys["x"], keys["y"], keys.get("crs")) == ("nord", "ost", None)
    assert (keys["decimal"], keys["missing"]) == (".", ["-9999", "?"])


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        (POINTS, ["x,,45.5,1"] * 3, "reads only 12 of the 15 rows"),
        (POINTS, ["x,1,5,45.5,1"], "row 7 under the header has 5 fields"),
        (None, ["x,45.5,1"], "row 7 under the header has 3 fields"),
        (None, ['"x,1,45.5,1'], "row 7 under the header has 1 fields"),
    ],
)
def test_a_copy_never_hides_rows_that_qgis_misreads(qgis, load, options, rows, message):
    load(table(ROWS[:6] + rows + ROWS[6:]), options)
    qgis("layer('it').selectAll()")
    chosen = "QgsProcessingFeatureSourceDefinition(layer('it').id(), True)"
    assert message in qgis(f"run('thin', {{'INPUT': {chosen}}})")["error"]


def test_a_stray_quote_is_refused_unless_qgis_reads_every_row(qgis, load):
    """Older versions of GDAL take the rows below it as one value."""
    load(table([*ROWS[:6], '5" tall,1,45.5,1', *ROWS[6:]]), None)
    qgis("layer('it').selectAll()")
    chosen = "QgsProcessingFeatureSourceDefinition(layer('it').id(), True)"
    actual = qgis(f"run('define_source', {SOURCE!r} | {{'INPUT': {chosen}}})")
    if qgis("layer('it').featureCount()") == 13:
        assert len(geopandas.read_file(read_definition(qgis, "it (source)")["path"])) == 13
    else:
        assert "of the 13 rows" in actual["error"]


def test_a_few_lost_rows_and_lost_letters_get_warnings(qgis, load):
    load(table([*ROWS, "x,,45.5,1"]), encoding="latin-1")
    qgis("layer('it').setSubsetString('ost < 3')")
    rows, letters = qgis.attempt("define_source", **SOURCE)["warnings"]
    assert "reads only 12 of the 13 rows" in rows
    assert "Set the encoding" in letters
    assert len(geopandas.read_file(read_definition(qgis, "it (source)")["path"])) == 3


def test_a_title_row_is_named_as_the_cause(qgis, load):
    load("Counts of 2021,,,\n" + table(), None)
    assert "Remove any title rows" in qgis.error("define_source", **SOURCE)


@pytest.mark.parametrize(
    ("extent", "code", "bounds"),
    [
        ((0, 0, 700_000, 1_200_000), 27700, [-9, 50, 3, 61]),
        ((-5, 40, 5, 50), 4258, [-5, 40, 5, 50]),
        ((2_226_390, 4_838_472, 4_452_779, 6_413_524), 3832, [170, 40, -170, 50]),
        ((-20_037_508, -8e6, 20_037_508, 8e6), 3857, [-180, -58, 180, 58]),
        ((-1e6, -1e6, 1e6, 1e6), 3031, [-180, -90, 180, -77]),
    ],
)
def test_extents_across_greenwich_the_date_line_and_a_pole(qgis, extent, code, bounds):
    actual = qgis(f"""
        from isdm.forms.layer_files import compute_bounds_in_degrees
        crs = QgsCoordinateReferenceSystem('EPSG:{code}')
        compute_bounds_in_degrees(QgsRectangle{extent}, crs, QgsProcessingContext())
    """)
    assert actual == pytest.approx(bounds, abs=0.5)


def test_no_data_set_in_qgis_is_in_the_units_that_it_shows(qgis, tmp_path):
    stored = np.where(np.arange(20) < 5, np.int16(-1), VALUES)
    path = write_tif(tmp_path / "packed.tif", stored, 0.5, 10, 50, "EPSG:4326")
    with rasterio.open(path, "r+") as raster:
        raster.scales, raster.offsets = [0.01], [100]
    qgis(f"""
        it = add({str(path)!r}, 'it', 'gdal')
        shown = it.dataProvider().block(1, it.extent(), 20, 20).value(0, 0)
        it.dataProvider().setUserNoDataValue(1, [QgsRasterRange(shown, shown)])
    """)
    actual = read_band(qgis.run("align", COVARIATES=["it"], RESOLUTION="0.5deg")["OUTPUT"])
    np.testing.assert_allclose(actual, np.where(stored < 0, np.nan, stored / 100 + 100), rtol=1e-6)


@pytest.mark.parametrize(
    ("profile", "change", "message"),
    [
        ({"nodata": 0}, "setUseSourceNoDataValue(1, False)", "no-data value unticked"),
        ({}, "setUserNoDataValue(1, [QgsRasterRange(0, 0)])", "bands of 'it' differ"),
        ({"crs": None}, "name()", "No raster states its CRS"),
        ({"crs": LOCAL}, "name()", "has no longitude and latitude"),
    ],
)
def test_a_raster_is_refused_with_the_cause(qgis, tmp_path, profile, change, message):
    path = write_tif(tmp_path / "it.tif", [VALUES, VALUES], **profile)
    qgis(f"add({str(path)!r}, 'it', 'gdal').dataProvider().{change}")
    assert message in qgis.error("align", COVARIATES=["it"])
