"""The official repository's rules, and ours."""

import ast
import configparser
import re
import sys
import zipfile
from pathlib import Path, PurePosixPath

import pytest

import isdm_gis
from tests.qgis_plugin.real_qgis import ROOT, build_zip


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("zip") / "isdm.zip"
    assert "--email, --homepage, --repository, --tracker" in build_zip(path)
    return zipfile.ZipFile(path)


def metadata(archive):
    parser = configparser.ConfigParser()
    parser.read_string(archive.read("isdm/metadata.txt").decode())
    return parser["general"]


def test_it_has_one_folder_of_text_with_the_licence_and_the_source(archive):
    paths = list(map(PurePosixPath, archive.namelist()))
    assert {path.parts[0] for path in paths} == {"isdm"}
    assert not [p for p in paths if any(part.startswith((".", "__pyc")) for part in p.parts)]
    assert not [path for path in paths if b"\0" in archive.read(str(path))]
    assert archive.read("isdm/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert {"isdm/source/pyproject.toml", "isdm/source/isdm_gis/cli/main.py"} <= {*map(str, paths)}
    assert Path(archive.filename).stat().st_size < 25e6


def test_metadata_is_complete_once_contacts_are_given(archive, tmp_path):
    assert "email" not in metadata(archive)
    contact = {
        key: f"100% {key}" for key in ("author", "email", "homepage", "repository", "tracker")
    }
    output = build_zip(tmp_path / "a.zip", *(f"--{key}={value}" for key, value in contact.items()))
    actual = metadata(zipfile.ZipFile(tmp_path / "a.zip"))
    assert "also give" not in output
    assert {key: actual[key] for key in contact} == contact
    assert actual["version"] == isdm_gis.__version__
    assert (actual["qgisMinimumVersion"], actual["qgisMaximumVersion"]) == ("3.22", "4.99")
    assert actual["name"]
    assert actual["description"]
    assert "External dependencies" in actual["about"]
    assert f"isdm/{actual['icon']}" in archive.namelist()


def test_the_plugin_is_python_3_8_that_imports_only_the_standard_library_and_qgis(archive):
    names = [name for name in archive.namelist() if re.fullmatch(r"isdm/(?!source/).*\.py", name)]
    imported = set()
    for name in names:
        text = archive.read(name).decode()
        assert "shell=" not in text
        for node in ast.walk(ast.parse(text, feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - (sys.stdlib_module_names - {"tomllib", "zoneinfo", "graphlib"}) == {"qgis"}


def test_the_plugin_sets_up_the_python_that_the_tests_run_on(archive):
    version = (ROOT / ".python-version").read_text().strip()
    assert f'PYTHON = "{version}"' in archive.read("isdm/running/installer.py").decode()
