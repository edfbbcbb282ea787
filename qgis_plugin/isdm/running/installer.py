"""Building isdm's own Python environment with uv, from the source that the plugin carries."""

from __future__ import annotations

import os
import platform
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Sequence

from qgis.core import QgsProcessingException, QgsProcessingFeedback, QgsSettings
from qgis.PyQt.QtCore import QStandardPaths, QUrl

from .command import PLUGIN_DIRECTORY, check_version, find_python, run_subprocess

SOURCE = PLUGIN_DIRECTORY / "source"
MARKER_FILE = "made-by-the-qgis-plugin"
PYTHON = "3.14"  # the newest that every library is built for
UV = "uv.exe" if os.name == "nt" else "uv"
LIBRARIES = "jax, numpyro, rasterio, pyogrio, polars, h5netcdf"


def get_default_directory() -> Path:
    """Not QGIS's profile, which on Windows is copied to a server at each log-off."""
    data = QStandardPaths.writableLocation(QStandardPaths.StandardLocation.GenericDataLocation)
    return Path(data, "isdm-gis")


def build_environment(
    directory: Path, wheels: Path | None, base: Path | None, feedback: QgsProcessingFeedback
) -> Path:
    """Make a new environment under `directory` and return its Python. A failure leaves nothing."""
    directory.mkdir(parents=True, exist_ok=True)
    environment = Path(tempfile.mkdtemp(prefix="env-", dir=directory))
    try:
        with tempfile.TemporaryDirectory(prefix="download-", dir=directory) as temporary_directory:
            _Installer(Path(temporary_directory), wheels, feedback).install(environment, base)
        check_version(find_python(environment), feedback, "Run 'Set up' again.")
        (environment / MARKER_FILE).touch()
    except BaseException:
        shutil.rmtree(environment, ignore_errors=True)
        raise
    return find_python(environment)


def remove_managed_environment(python: Path) -> None:
    environment = python.parent.parent
    if (environment / MARKER_FILE).exists():
        shutil.rmtree(environment, ignore_errors=True)


def find_qgis_python() -> Path | None:
    """QGIS's own interpreter. sys.executable is QGIS itself on Windows and macOS."""
    name = "python{}.{}".format(*sys.version_info)
    beside_qgis = Path(sys.executable).parent
    candidates = [Path(sys.prefix, "python.exe"), Path(sys.prefix, "bin", name)]
    candidates += [beside_qgis / name, beside_qgis / "bin" / name]
    return next(filter(Path.is_file, candidates), None)


class _Installer:
    def __init__(
        self, temporary_directory: Path, wheels: Path | None, feedback: QgsProcessingFeedback
    ) -> None:
        self.temporary_directory, self.wheels, self.feedback = temporary_directory, wheels, feedback
        self.variables = {
            **_get_proxy_variables(),
            "UV_PYTHON_INSTALL_DIR": str(temporary_directory.parent / "python"),
            "UV_SYSTEM_CERTS": "1",  # an employer's network often has its own
            "NO_COLOR": "1",
        }
        if "UV_CACHE_DIR" not in os.environ:
            self.variables["UV_CACHE_DIR"] = str(temporary_directory / "cache")

    def install(self, environment: Path, base: Path | None) -> None:
        uv: list[str | Path] = [self._find_uv(), "--directory", self.temporary_directory]
        uv += ["--offline"] if self.wheels else []
        self._run_step(
            "Making the environment",
            10,
            [*uv, "venv", "--no-project", "--python", base or PYTHON, environment],
            f"It needs Python {PYTHON}, which uv downloads when it is online. Check the "
            "connection, or choose an installed Python under Advanced Parameters.",
        )
        python = find_python(environment)
        # Building leaves files in the source, and the plugin's folder may be read-only.
        source = shutil.copytree(SOURCE, self.temporary_directory / "source")
        install = [*uv, "pip", "install", "--python", python, "--compile-bytecode"]
        install += ["--only-binary", ":all:", "--no-binary", "isdm-gis"]
        hint = "Check the connection, and the proxy under Settings > Options > Network."
        if self.wheels:
            install += ["--no-index", "--find-links", self.wheels.as_uri()]
            hint = "The folder needs every library's wheel, for this system and this Python."
        self._run_step(
            "Installing the libraries, which takes a few minutes", 20, [*install, source], hint
        )
        self._run_step(
            "Trying the libraries",
            90,
            [python, "-I", "-c", f"import {LIBRARIES}"],
            "One of them does not run on this computer; the lines above say which.",
        )

    def _find_uv(self) -> Path:
        """From the folder of wheels, or already installed, or fetched by QGIS's pip."""
        if self.wheels and (unpacked := self._unpack_uv(self.wheels)):
            return unpacked
        if installed := shutil.which(UV) or shutil.which(UV, path=Path.home() / ".local/bin"):
            return Path(installed)
        if self.wheels:
            raise QgsProcessingException(
                f"{self.wheels} has no wheel of uv for this system. Add one: pip download uv"
            )
        hint = (
            "Check the connection. If QGIS's Python has no pip, install pip (python3-pip) or uv, "
            "which needs no administrator."
        )
        if python := find_qgis_python():
            download = ["-m", "pip", "download", "--only-binary=:all:", "--no-deps", "uv"]
            # Unlike the others, this child is QGIS's Python, and needs QGIS's variables.
            command: list[str | Path] = [python, *download, "--dest", self.temporary_directory]
            self._run_step("Fetching the installer, uv", 0, command, hint, dict(os.environ))
        if unpacked := self._unpack_uv(self.temporary_directory):
            return unpacked
        raise QgsProcessingException(f"The installer, uv, could not be fetched. {hint}")

    def _unpack_uv(self, directory: Path) -> Path | None:
        system = {"win32": "win", "darwin": "macosx"}.get(sys.platform, "linux")
        for wheel in directory.glob(f"uv-*{system}*{platform.machine().lower()}*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if name.endswith(f".data/scripts/{UV}"):
                        program = Path(archive.extract(name, self.temporary_directory))
                        program.chmod(0o700)
                        return program
        return None

    def _run_step(
        self,
        description: str,
        percent: int,
        command: Sequence[str | Path],
        hint: str,
        inherited: dict[str, str] | None = None,
    ) -> None:
        self.feedback.setProgressText(description)
        self.feedback.setProgress(percent)
        show = self.feedback.pushConsoleInfo
        variables = {**(inherited or {}), **self.variables}
        if run_subprocess(command, self.feedback, show, show, variables=variables):
            raise QgsProcessingException(f"Set-up failed at the step '{description}'. {hint}")


def _get_proxy_variables() -> dict[str, str]:
    """The web proxy under Settings > Options > Network, as uv and pip look for it."""
    settings = QgsSettings()
    host = settings.value("proxy/proxyHost", "")
    if not (host and settings.value("proxy/proxyEnabled", False, type=bool)):
        return {}
    address = QUrl()
    address.setScheme("socks5" if settings.value("proxy/proxyType") == "Socks5Proxy" else "http")
    address.setHost(host)
    address.setPort(int(settings.value("proxy/proxyPort", "") or -1))
    if user := settings.value("proxy/proxyUser", ""):
        address.setUserName(user)
        address.setPassword(settings.value("proxy/proxyPassword", ""))
    return dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), bytes(address.toEncoded()).decode())
