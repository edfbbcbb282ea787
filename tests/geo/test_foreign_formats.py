"""ASCII grids with non-numeric tokens, and an incompatible PROJ database in the environment."""

import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import rasterio

from isdm_gis import InputError
from tests.rasters import NORTH, UTM, WEST, make_plain_grid, measure, read_band, write_tif

ESRI_HEADER = f"ncols 3\nnrows 2\nxllcorner {WEST}\nyllcorner {NORTH - 60}\ncellsize 30\n"
GRASS_HEADER = (
    f"north: {NORTH}\nsouth: {NORTH - 60}\neast: {WEST + 90}\nwest: {WEST}\nrows: 2\ncols: 3\n"
)


def measure_file(path):
    return measure(make_plain_grid((2, 3), 30), raster=path, crs=UTM)


@pytest.mark.parametrize("token", ["nan", "NaN", "-nan", "NA", "null", "-1.#IND", "*", "inf"])
@pytest.mark.parametrize("header", [ESRI_HEADER, GRASS_HEADER], ids=["esri", "grass"])
@pytest.mark.parametrize("index", [0, 4])
def test_non_numeric_token_is_nodata(tmp_path, token, header, index):
    expected = np.array([[3.0, 0, 5], [6, 7, 8]])
    tokens = expected.astype(int).astype(object)
    tokens.flat[index], expected.flat[index] = token, np.nan
    (tmp_path / "a.asc").write_text(header + "\n".join(" ".join(map(str, row)) for row in tokens))
    np.testing.assert_array_equal(measure_file(tmp_path / "a.asc"), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NODATA_value -9999\n1 NA 0\n-9999 2.5 4", [[1, np.nan, 0], [np.nan, 2.5, 4]]),
        ("NODATA_value NA\n1 NA 0\n3 2 4", [[1, np.nan, 0], [3, 2, 4]]),
        ("NODATA_value NA\n1 5 0\n3 2 4", [[1, 5, 0], [3, 2, 4]]),
        ("NODATA_value 0\n1 5 0\n3 2 4", [[1, 5, np.nan], [3, 2, 4]]),
    ],
)
def test_header_nodata_in_a_zipped_grid(tmp_path, text, expected):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("tiles/a.asc", ESRI_HEADER + text)
    np.testing.assert_array_equal(measure_file(tmp_path / "a.zip"), expected)


def test_truncated_ascii_grid_is_rejected(tmp_path):
    (tmp_path / "a.asc").write_text(ESRI_HEADER + "1 NA 0\n3 2")
    with pytest.raises(InputError, match="has 5 values, but its header declares 3 × 2"):
        measure_file(tmp_path / "a.asc")


@pytest.mark.parametrize(
    ("variable", "imports"), [("PROJ_LIB", "sys"), ("PROJ_DATA", "rasterio, pyogrio")]
)
def test_old_proj_database_is_ignored(tmp_path, variable, imports):
    shutil.copy(Path(rasterio.__file__).with_name("proj_data") / "proj.db", tmp_path)
    with closing(sqlite3.connect(tmp_path / "proj.db")) as database, database:
        database.execute("UPDATE metadata SET value = 2 WHERE key LIKE '%LAYOUT.VERSION.MINOR'")
    path = write_tif(tmp_path / "a.tif", np.arange(6.0).reshape(2, 3))
    command = [sys.executable, "-c", f"import {imports}, isdm_gis.__main__ as m; m.start()"]
    subprocess.run(
        [*command, "align", path, "--like", path, "-o", tmp_path / "output.tif"],
        env=os.environ | {variable: str(tmp_path)},
        check=True,
    )
    np.testing.assert_array_equal(read_band(tmp_path / "output.tif"), read_band(path))
    with rasterio.open(tmp_path / "output.tif") as raster:
        assert raster.crs.to_epsg() == 32618
