import os
import subprocess
import sys

import pytest

from tests.qgis_plugin.real_qgis import Profile, Qgis, is_installed


@pytest.fixture(scope="session")
def needs_qgis():
    if not is_installed():
        assert not os.environ.get("ISDM_REQUIRE_QGIS"), "QGIS is not installed"
        pytest.skip("needs QGIS")


@pytest.fixture(scope="session")
def open_qgis(needs_qgis, tmp_path_factory):
    with Qgis(Profile(tmp_path_factory.mktemp("profile"))) as qgis:
        qgis.run("setup", ENVIRONMENT=sys.prefix)
        yield qgis


@pytest.fixture
def qgis(open_qgis):
    open_qgis("project.clear()")
    return open_qgis


@pytest.fixture(scope="session")
def sample(open_qgis, tmp_path_factory):
    """The example, in a folder whose name a shell or an old code page would spoil."""
    directory = tmp_path_factory.mktemp("sample") / "Grün & 'blå' 森"
    open_qgis.run("example", OUTPUT=directory, LOAD=False)
    return directory


@pytest.fixture(scope="session")
def isdm():
    """The bare command line."""

    def run(*arguments):
        command = [sys.executable, "-m", "isdm_gis", *map(str, arguments)]
        completed = subprocess.run(command, capture_output=True, text=True)
        return completed.stdout + completed.stderr

    return run
