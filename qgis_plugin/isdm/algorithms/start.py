"""Set-up, and the example."""

from __future__ import annotations

import shutil
from typing import Any

from qgis.core import QgsProcessingOutputFile

from ..forms.inputs import Directory, DirectoryOutput, File
from ..forms.job import Job
from ..forms.loading import load_layer
from ..running import command, installer
from .base import LOAD, OVERWRITE, Algorithm

MODEL = command.PLUGIN_DIRECTORY / "ebird_to_map.model3"


class SetUp(Algorithm):
    """Run this once before the other tools, and again after updating the plugin. Leave everything
    blank and press Run.

    It downloads the libraries that fit the models, and puts them in a folder of their own (about
    1.5 GB). That needs the internet, but no administrator, and changes nothing in QGIS.

    <b>Without the internet</b>, give a folder of wheels that was prepared on another computer.

    <b>If you already use isdm</b> on the command line, give its environment, and nothing is
    installed.
    """

    key, title, section = "setup", "Set up", "start"
    form = (
        Directory(
            "ENVIRONMENT",
            "Use an existing Python environment",
            "A virtual or conda environment that has this plugin's version of isdm-gis.",
        ),
        Directory(
            "WHEELS",
            "Or install offline from a folder of wheels",
            "The .whl files of uv, hatchling and all that isdm-gis needs.",
        ),
        Directory(
            "FOLDER", "Install in", "By default, with your user's programs' data.", advanced=True
        ),
        File("BASE", f"Python {installer.PYTHON} to build on", advanced=True),
    )
    results = ((QgsProcessingOutputFile, "PYTHON", "The Python that runs isdm"),)

    def execute(self, job: Job) -> dict[str, Any]:
        if job.require_at_most_one("ENVIRONMENT", "WHEELS") == "ENVIRONMENT":
            python = command.find_python(job["ENVIRONMENT"])
            hint = f'Install it there, with: pip install "{installer.SOURCE}"'
            command.check_version(python, job.feedback, hint)
            command.save_python_path(python)
        else:
            previous, directory = command.load_python_path(), job["FOLDER"]
            python = installer.build_environment(
                directory or installer.get_default_directory(),
                job["WHEELS"],
                job["BASE"],
                job.feedback,
            )
            command.save_python_path(python)
            if previous:
                installer.remove_managed_environment(previous)
        job.feedback.pushInfo(f"Ready: isdm-gis {command.read_plugin_version()} runs in {python}")
        return {"PYTHON": str(python)}


class LoadExample(Algorithm):
    """Writes a small simulated study and adds it to the map: two invented birds, an atlas with
    repeat visits, elevation, land cover and roads.

    The folder also has downloads in the formats of eBird, the Breeding Bird Survey and GBIF, the
    true maps to compare with, a project file for 'Run a project file', and a chain of tools to
    open in the Graphical Modeler.
    """

    key, title, section = "example", "Load the example", "start"
    form = (LOAD, OVERWRITE, DirectoryOutput("OUTPUT", "Folder for the example"))
    results = ((QgsProcessingOutputFile, "PROJECT", "Project file"),)

    def execute(self, job: Job) -> dict[str, Any]:
        directory = job["OUTPUT"]
        job.run_command("example", directory, output=None)
        if not (directory / MODEL.name).exists():
            shutil.copyfile(MODEL, directory / MODEL.name)
        for file in sorted((directory / "landscape").iterdir()):
            if file.suffix in (".tif", ".gpkg"):
                load_layer(
                    job, file, {"dem": "elevation"}.get(file.stem, file.stem), file.stem == "dem"
                )
        for file in sorted((directory / "truth").glob("*.tif")):
            load_layer(job, file, f"{file.stem.replace('_', ' ').title()}: true occupancy")
        load_layer(job, directory / "atlas.csv", "atlas")
        return {"OUTPUT": str(directory), "PROJECT": str(directory / "project.toml")}
