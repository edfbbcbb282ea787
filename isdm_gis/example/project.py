"""Writing the example project and its inputs."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd

from isdm_gis.example.downloads import write_bbs, write_ebird, write_gbif
from isdm_gis.example.gis_files import write_landscape, write_parcels
from isdm_gis.example.landscape import ALBERS, compute_true_occupancy, simulate_landscape
from isdm_gis.example.metamodel import write_metamodel
from isdm_gis.example.surveys import SurveySimulator, format_time
from isdm_gis.example.trend import write_trend
from isdm_gis.geo.build import build_grid
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.geo.settings import GridSettings
from isdm_gis.storage.atomic import to_directory_name, write_directory_atomically
from isdm_gis.storage.styles import Style

SEED = 1


def write_example(folder: Path | str, overwrite: bool = False) -> Path:
    """Write a simulated project with its inputs and true maps. The output is deterministic.

    Parameters
    ----------
    folder : path
        The output directory.
    overwrite : bool
        Also replace files that isdm did not write, or that were edited since.

    Returns
    -------
    pathlib.Path
        The path of its project.toml.
    """
    directory = Path(folder)
    rng = np.random.default_rng(SEED)
    with write_directory_atomically(directory, overwrite=overwrite) as temporary_directory:
        for name in ("project.toml", "README.md"):
            (temporary_directory / name).write_bytes(
                (files(__package__) / "texts" / name).read_bytes()
            )
        for name in ("landscape", "ebird", "bbs", "truth"):
            (temporary_directory / name).mkdir()
        landscape = simulate_landscape(rng)
        write_landscape(temporary_directory / "landscape", landscape)
        grid_keys = {
            "region": "landscape/region.gpkg",
            "crs": ALBERS.to_string(),
            "resolution": "1km",
        }
        grid = build_grid(GridSettings.parse(grid_keys, temporary_directory.absolute()))
        truth = compute_true_occupancy(landscape, grid)
        for name, occupancy in truth.items():
            path = temporary_directory / "truth" / f"{to_directory_name(name)}.tif"
            write_raster(path, grid, {"true occupancy": occupancy}, style=Style.sequential(0, 1))

        simulator = SurveySimulator(landscape, grid, truth, rng)
        write_ebird(temporary_directory / "ebird", simulator.simulate_checklists(), rng)
        write_bbs(temporary_directory / "bbs", simulator.simulate_stops())
        _write_atlas(temporary_directory / "atlas.csv", simulator.simulate_atlas())
        write_gbif(temporary_directory / "gbif.csv", simulator.simulate_sightings())
        write_parcels(temporary_directory / "land", landscape, np.random.default_rng(SEED))
        write_metamodel(temporary_directory / "metamodel", np.random.default_rng(SEED))
        write_trend(temporary_directory / "trend", landscape, grid, np.random.default_rng(SEED))
    return directory / "project.toml"


def _write_atlas(path: Path, atlas: pd.DataFrame) -> None:
    table = atlas.assign(time=format_time(atlas["time"], "%H:%M")).rename(
        columns={"time": "start_time"}
    )
    table.set_axis(table.index + 1).to_csv(path, index_label="point", lineterminator="\n")
