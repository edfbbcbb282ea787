"""A real QGIS with a profile of its own, and the plugin unpacked from a freshly built zip.

It is the one on PATH, or the one that ISDM_TEST_QGIS leads to, as "micromamba run -p ENV".
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import rasterio

ROOT = Path(__file__).resolve().parents[2]
LAUNCHER = shlex.split(os.environ.get("ISDM_TEST_QGIS", ""))


def build_command(name):
    if LAUNCHER:
        return [*LAUNCHER, "env", "PROJ_NETWORK=OFF", name]  # conda turns it on
    # Debian's qgis_process is a wrapper that passes an option which the program refuses.
    directory = Path(shutil.which("qgis_process")).parent
    return [str(next(filter(Path.exists, [directory / f"{name}.bin", directory / name])))]


def is_installed():
    return bool(LAUNCHER or shutil.which("qgis_process"))


def build_zip(path, *options):
    command = [sys.executable, ROOT / "qgis_plugin/build_zip.py", "--output", path, *options]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Profile:
    def __init__(self, directory, **variables):
        self.directory = directory
        (directory / "runtime").mkdir(mode=0o700, parents=True)
        build_zip(directory / "isdm.zip")
        zipfile.ZipFile(directory / "isdm.zip").extractall(directory / "plugins")
        self.variables = os.environ | {
            "QGIS_PLUGINPATH": str(directory / "plugins"),
            "QGIS_CUSTOM_CONFIG_PATH": str(directory / "settings"),
            "XDG_RUNTIME_DIR": str(directory / "runtime"),
            "XDG_DATA_HOME": str(directory / "data"),
            "QT_QPA_PLATFORM": "offscreen",
            "PROJ_NETWORK": "OFF",
            "UV_PYTHON_DOWNLOADS": "never",
            **variables,
        }

    def start(self, *arguments):
        """qgis_process, running."""
        command = [*build_command("qgis_process"), *map(str, arguments)]
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, env=self.variables, text=True, **pipes)

    def process(self, algorithm, *parameters):
        """The results of an algorithm that qgis_process runs."""
        running = self.start("run", algorithm, "--json", "--", *parameters)
        output, errors = running.communicate()
        assert running.returncode == 0, errors + output
        return json.loads(output[output.index("{") :])["results"]

    def set_up(self):
        """Enable the plugin, and have it use the environment that runs this."""
        self.start("plugins", "enable", "isdm").communicate()
        self.process("isdm:setup", f"ENVIRONMENT={sys.prefix}")


class Qgis:
    """One QGIS that stays open, as on a desktop. Call it with code whose last line is a value."""

    def __init__(self, profile):
        self.profile = profile
        command = [*build_command("python3"), Path(__file__).with_name("inside_qgis.py")]
        pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
        self.process = subprocess.Popen(command, env=profile.variables, text=True, **pipes)

    def __call__(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)
        response = json.loads(self.process.stdout.readline())
        assert "value" in response, response["traceback"]
        return response["value"]

    def attempt(self, name, **parameters):
        return self(f"run({name!r}, {json.loads(json.dumps(parameters, default=str))!r})")

    def run(self, name, **parameters):
        outcome = self.attempt(name, **parameters)
        assert outcome["ok"], outcome["error"]
        return outcome["results"]

    def error(self, name, **parameters):
        outcome = self.attempt(name, **parameters)
        assert not outcome["ok"]
        assert "Traceback" not in outcome["error"], outcome["error"]
        return outcome["error"]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()


def read_definition(qgis, name):
    """The keys in the loaded table that a 'Define' tool wrote."""
    rows = qgis(f"[[row['key'], row['value']] for row in layer({name!r}).getFeatures()]")
    return {key: json.loads(value) for key, value in rows}


def are_rasters_equal(one, other):
    with rasterio.open(one) as a, rasterio.open(other) as b:
        alike = (a.crs, a.transform, a.descriptions) == (b.crs, b.transform, b.descriptions)
        return alike and np.array_equal(a.read(), b.read(), equal_nan=True)


def find_process_ids(text):
    """The ids of the running processes whose command line holds `text`."""
    actual = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            actual += [int(file.parent.name)] * (str(text).encode() in file.read_bytes())
    return actual


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
