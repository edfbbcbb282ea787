"""Each step on the sample, as a call in Python, as a command, and from an open QGIS.

python benchmarks/interfaces.py

The Python call is the baseline: the others add only the start of a process. Needs QGIS.
"""

import logging
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from measuring import ISDM, command, timed

import isdm_gis
from isdm_gis.cli.main import main

sys.path.append(str(Path(__file__).parents[1]))
from tests.qgis_plugin.real_qgis import Profile, Qgis

BIRD = "Ridge Warbler"


def steps(sample: Path) -> dict[str, tuple[list, str, dict]]:
    """By algorithm: the command's arguments, its output's suffix, and QGIS's parameters."""
    ebd, sampling = sample / "ebird/ebd.txt", sample / "ebird/ebd_sampling.txt"
    region, dem = sample / "landscape/region.gpkg", sample / "landscape/dem.tif"
    project, results, lists = sample / "project.toml", sample / "results", sample / "lists.gpkg"
    fit, parcels = results / "ridge_warbler/fit.nc", sample / "land/parcels.gpkg"
    return {
        "import_ebird": (
            ["import", "ebird", ebd, sampling, "-s", BIRD],
            ".gpkg",
            {"PATH": ebd, "SAMPLING": sampling, "SPECIES": BIRD},
        ),
        "thin": (["thin", lists], ".gpkg", {"INPUT": lists}),
        "summarize": (["summarize", lists], ".tif", {"INPUT": lists}),
        "grid": (["grid", "--region", region], ".tif", {"REGION": region}),
        "align": (
            ["align", dem, "--region", region],
            ".tif",
            {"COVARIATES": [dem], "REGION": region},
        ),
        "predict": (["predict", fit], "", {"FIT": fit, "COVARIATES": results / "covariates.tif"}),
        "plan": (["plan", results, "--units", parcels], "", {"RESULTS": results, "UNITS": parcels}),
        "run": (["run", project], "", {"PROJECT": project}),
    }


def in_python(arguments: list) -> None:
    with redirect_stdout(None):
        main([*map(str, arguments), "--progress", "none"], standalone_mode=False)


if __name__ == "__main__":
    logging.getLogger("isdm_gis").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, Qgis(Profile(Path(name, "qgis"))) as qgis:
        isdm_gis.write_example(sample := Path(name, "sample"))
        isdm_gis.run_project(sample / "project.toml", sample / "results")
        in_python([*steps(sample)["import_ebird"][0], "-o", sample / "lists.gpkg"])
        qgis.run("setup", ENVIRONMENT=sys.prefix)
        print("| Step | Python | Command | QGIS |")
        for step, (arguments, suffix, parameters) in steps(sample).items():
            warming, *outputs = (Path(name, f"{step}{n}{suffix}") for n in range(4))
            in_python([*arguments, "-o", warming])
            seconds = [
                timed(partial(in_python, [*arguments, "-o", outputs[0]]))[1],
                command([*ISDM, *arguments, "-o", outputs[1]])[0],
                timed(partial(qgis.run, step, OUTPUT=outputs[2], **parameters))[1],
            ]
            print(f"| {step} |", *(f"{one:.2g} s |" for one in seconds))
