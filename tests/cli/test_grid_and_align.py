import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import shapely
from click.testing import CliRunner
from numpy.testing import assert_allclose

from isdm_gis import read_stack
from isdm_gis.cli.main import main
from tests.rasters import NORTH, UTM, WEST, write_features, write_tif

HEIGHTS = np.random.default_rng(0).uniform(100, 200, (8, 8))
MEANS = HEIGHTS.reshape(2, 4, 2, 4).mean(axis=(1, 3))
PROJECT = """
species = ["Wood Thrush"]
[grid]
like = "../grid.tif"
[covariates]
height = { raster = "../my dem.tif" }
"=double" = { expression = "2 * height" }
[scenarios.2100]
height = { expression = "height + 1" }
[sources.atlas]
path = "not needed here.csv"
"""


def isdm(line):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tif("my dem.tif", HEIGHTS, 25)
    write_tif("cover.tif", np.where(HEIGHTS > 150, 41, 82).astype(np.uint8), 25)
    write_features("région.gpkg", [shapely.box(WEST, NORTH - 200, WEST + 200, NORTH)])
    road = shapely.LineString([(WEST, NORTH - 50), (WEST + 200, NORTH - 50)])
    write_features("roads.gpkg", [road, road], kind=["A", "B"])
    result = isdm(f"grid --region région.gpkg --resolution 100m --crs {UTM} -o grid.tif")
    assert "2 × 2 cells of 100 metre" in result.stdout
    return tmp_path


def test_grid_in_degrees():
    assert isdm("grid --bounds -130 20 -50 65 --resolution 0.5deg -o world.tif").exit_code == 0
    stack = read_stack("world.tif")
    assert stack.rio.bounds() == (-130, 20, -50, 65)
    assert stack.region.sum() == 90 * 160


def test_files_of_every_kind_become_named_bands():
    result = isdm(
        "align 'my dem.tif' --lines roads.gpkg --distance far=roads.gpkg --keep kind=A "
        "--expression 'high=`my dem` >= 150' --like grid.tif -o out/stack.tif"
    )
    stack = read_stack("out/stack.tif")
    assert list(stack) == ["my dem", "roads", "far", "high"]
    assert_allclose(stack["my dem"], MEANS, rtol=1e-6)
    assert_allclose(stack.roads, [[100, 100], [0, 0]], rtol=1e-3)
    assert_allclose(stack.far, [[0, 0], [100, 100]], atol=0.1)
    assert_allclose(stack.high, MEANS >= 150)
    assert "roads and far are correlated: r = -1.00" in result.stdout


def test_class_fractions():
    isdm("align forest=cover.tif --classes 41,42 --nodata '' --like grid.tif -o a.tif")
    assert_allclose(read_stack("a.tif").forest, (HEIGHTS > 150).reshape(2, 4, 2, 4).mean((1, 3)))


def test_project_file_with_a_scenario_and_the_table(directory):
    (directory / "sub").mkdir()
    (directory / "sub/p.toml").write_text(PROJECT, encoding="utf-8-sig", newline="\r\n")
    isdm("align --recipes sub/p.toml --scenario 2100 -o a.tif --table a.csv")
    assert_allclose(read_stack("a.tif")["=double"], 2 * (MEANS + 1), rtol=1e-6)
    table = pd.read_csv("a.csv")
    assert list(table.covariate) == ["height", "'=double"]
    assert_allclose(table.r_height, 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("grid", "exactly one of"),
        ("grid --bounds -125 25 -65 50 --resolution 1m", "The limit is"),
        ("grid --region région.gpkg --keep name", "FIELD=VALUE"),
        ("align cover.tif", "--like"),
        ("align --like grid.tif", "nothing to align"),
        ("align cover.tif --like grid.tif", "class codes"),
        ("align missing.tif --like grid.tif", "does not exist"),
        ("align roads.gpkg --like grid.tif", "cannot be read as a raster"),
        ("align cover.tif cover.tif --like grid.tif", "two layers are called"),
        ("align '*.tif' --like grid.tif", "needs a name"),
        ("align cover.tif --classes forest --like grid.tif", "integer"),
        ("align --lines roads.gpkg --classes 41 --like grid.tif", "--classes applies to no file"),
        ("align 'my dem.tif' --like grid.tif --scenario 2100", "--recipes"),
        ("align 'my dem.tif' --like grid.tif --table a.xlsx", "End its name in .csv"),
        ("align --recipes cover.tif", "is TOML text in UTF-8"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(directory, line, message):
    before = set(directory.iterdir())
    result = isdm(f"{line} -o a.tif")
    assert result.exit_code == 2
    assert message in result.stderr
    assert set(directory.iterdir()) == before


def test_only_registered_files_are_replaced_without_overwrite(directory):
    before = (directory / "cover.tif").read_bytes()
    assert isdm("align 'my dem.tif' --like grid.tif -o cover.tif").exit_code == 2
    assert (directory / "cover.tif").read_bytes() == before
    assert isdm("align 'my dem.tif' --like grid.tif -o cover.tif --overwrite").exit_code == 0
    assert isdm("align 'my dem.tif' --like grid.tif -o cover.tif").exit_code == 0


def test_input_is_never_replaced_by_its_own_result(directory):
    before = (directory / "grid.tif").read_bytes()
    result = isdm("align 'my dem.tif' --like grid.tif -o grid.tif")
    assert "also an input" in result.stderr
    assert (directory / "grid.tif").read_bytes() == before


def test_aligning_a_raster_loads_no_table_library():
    code = (
        "import sys; from isdm_gis.cli.main import main;"
        "main(['align', 'my dem.tif', '--like', 'grid.tif', '-o', 'a.tif'], standalone_mode=False);"
        "assert not {'pandas', 'xarray', 'scipy', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_commands_that_fit_nothing_do_not_import_jax():
    modules = "cli.main", *(f"workflow.commands.{name}" for name in ("predict", "plan", "report"))
    code = "".join(f"import isdm_gis.{name}; " for name in modules)
    code += "import sys; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
