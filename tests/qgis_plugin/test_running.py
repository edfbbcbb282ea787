"""The plugin under qgis_process, in the Modeler and in batch mode; cancelling; and set-up."""

import signal
import sys
import venv
from pathlib import Path

import numpy as np
import psutil
import pytest
import rasterio
from rasterio.vrt import WarpedVRT

from tests.projects import PROJECT, visible, write_project
from tests.qgis_plugin.real_qgis import Profile, find_process_ids, wait_until

LONG_RUNNING = PROJECT + "[sampling]\ness = 50000\n"


@pytest.fixture(scope="module")
def profile(needs_qgis, tmp_path_factory):
    created = Profile(tmp_path_factory.mktemp("headless"))
    created.set_up()
    return created


def test_the_modeler_chain_runs_from_a_download_to_a_map(profile, sample, tmp_path):
    files = {
        "EBD": "ebird/ebd.txt",
        "SAMPLING": "ebird/ebd_sampling.txt",
        "REGION": "landscape/region.gpkg",
        "COVARIATES": "landscape/dem.tif",
    }
    parameters = [f"{name}={sample / file}" for name, file in files.items()]
    parameters += ["SPECIES=Ridge Warbler", "SEASON=05-25, 07-05", f"fit:Results={tmp_path}"]
    profile.process(sample / "ebird_to_map.model3", *parameters)
    with (
        rasterio.open(tmp_path / "ridge_warbler/occupancy.tif") as actual,
        rasterio.open(sample / "truth/ridge_warbler.tif") as truth,
        WarpedVRT(actual, crs=truth.crs, transform=truth.transform, width=100, height=80) as warped,
    ):
        maps = [raster.read(masked=True).ravel() for raster in (warped, truth)]
    assert np.ma.corrcoef(*maps)[0, 1] > 0.6


def test_every_algorithm_has_help_and_is_offered_everywhere(qgis):
    actual = qgis("""
        tools, flag = registry.providerById("isdm").algorithms(), QgsProcessingAlgorithm.Flag
        asked = flag.FlagHideFromModeler | flag.FlagHideFromToolbox | flag.FlagSupportsBatch
        [[bool(a.shortHelpString()), a.flags() & asked == flag.FlagSupportsBatch] for a in tools]
    """)
    assert actual == [[True, True]] * 22


def test_cancelling_leaves_no_process_and_no_file(qgis, tmp_path):
    parameters = {
        "PROJECT": str(write_project(tmp_path, LONG_RUNNING)),
        "OUTPUT": str(tmp_path / "out"),
    }
    outcome = qgis(f"run('run', {parameters!r}, lambda feedback: 'Sampling' in feedback.tasks)")
    assert (outcome["ok"], outcome["error"]) == (False, "Cancelled."), outcome
    assert find_process_ids(tmp_path) == []
    assert visible(tmp_path / "out") == {}
    assert not [*tmp_path.rglob(".isdm-scratch*")]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_fit_does_not_outlive_qgis(profile, tmp_path, stop):
    project = write_project(tmp_path, LONG_RUNNING)
    profile.start("run", "isdm:run", "--", f"PROJECT={project}", f"OUTPUT={tmp_path}/out")
    wait_until(lambda: [*tmp_path.glob("out/.isdm-scratch*")])
    for process in map(psutil.Process, find_process_ids(f"PROJECT={project}")):
        if process.name().startswith("qgis_process"):
            process.send_signal(stop)
    wait_until(lambda: not find_process_ids(tmp_path), 30)
    assert visible(tmp_path / "out") == {}


def test_set_up_builds_an_environment_that_fits(needs_qgis, tmp_path):
    """It downloads the libraries, as it does for a user."""
    fresh = Profile(tmp_path / "profile")
    fresh.start("plugins", "enable", "isdm").communicate()
    assert "Run 'Set up'" in "".join(
        fresh.start("run", "isdm:example", "--", f"OUTPUT={tmp_path}/a").communicate()
    )
    python = Path(fresh.process("isdm:setup")["PYTHON"])
    assert python.is_relative_to(tmp_path)
    assert not python.is_relative_to(sys.prefix)
    project = write_project(tmp_path / "study")
    actual = fresh.process("isdm:run", f"PROJECT={project}", f"OUTPUT={tmp_path}/out")
    assert Path(actual["OCCUPANCY"]).is_file()


def test_an_environment_without_isdm_is_refused(qgis, tmp_path):
    venv.create(tmp_path)
    assert "pip install" in qgis.error("setup", ENVIRONMENT=tmp_path)
    assert "wheel" in qgis.error("setup", WHEELS=tmp_path, FOLDER=tmp_path)
    assert not [*tmp_path.glob("env-*")]
