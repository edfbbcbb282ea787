"""A second example: a tree surveyed only in the cool north, under a climate that will warm."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter
from scipy.special import expit, ndtri

from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.storage.styles import Style

GRID = Grid(LONGITUDE_LATITUDE, from_origin(-105, 56, 0.5, 0.5), np.ones((44, 60), bool))
PLOTS, WARMEST_SURVEYED, DRIEST_SURVEYED = 500, 9.0, 650.0
GREENHOUSE_TEMPERATURE, WATERING = 8.0, np.arange(300, 1301, 125)


def compute_true_logit(temperature: np.ndarray | float, rain: np.ndarray) -> np.ndarray:
    return 1.6 - ((temperature - 8) / 3.2) ** 2 - ((rain - 950) / 330) ** 2


def write_metamodel(directory: Path, rng: np.random.Generator) -> None:
    def noise(cells: float) -> np.ndarray:
        field = gaussian_filter(rng.standard_normal(GRID.shape), cells)
        return (field - field.mean()) / field.std()

    def write_probability(name: str, band: str, logit: np.ndarray) -> None:
        layer = {band: expit(logit).round(3)}
        write_raster(directory / name, GRID, layer, style=Style.sequential(0, 1))

    (directory / "truth").mkdir(parents=True)
    for name in ("project.toml", "README.md"):
        (directory / name).write_bytes((files(__package__) / "texts/metamodel" / name).read_bytes())
    south, east = np.indices(GRID.shape) / np.array(GRID.shape)[:, None, None]
    temperature = (-2 + 16 * south + noise(2.5)).round(1)
    rain = (500 + 700 * east + 90 * noise(3)).round()
    climates = {
        "present": (temperature, rain),
        "2080": ((temperature + 5 - 2 * south).round(1), (rain * (1 - 0.25 * south)).round()),
    }
    for date, climate in climates.items():
        bands = dict(zip(("temperature", "rain"), climate, strict=True))
        write_raster(directory / f"climate_{date}.tif", GRID, bands)
        write_probability(f"truth/{date}.tif", "true occupancy", compute_true_logit(*climate))
    mechanistic = 0.9 * compute_true_logit(*climates["2080"]) + 0.1 + 0.4 * noise(0.7)
    write_probability("growth_model_2080.tif", "probability of presence", mechanistic)
    _simulate_plots(temperature, rain, rng).to_csv(
        directory / "plots.csv", index=False, lineterminator="\n"
    )
    _simulate_experiment(rng).to_csv(directory / "watering.csv", index=False, lineterminator="\n")


def _simulate_plots(
    temperature: np.ndarray, rain: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    surveyed = (temperature <= WARMEST_SURVEYED) & (rain >= DRIEST_SURVEYED)
    cells = rng.choice(np.flatnonzero(surveyed), PLOTS)
    present = rng.random(PLOTS) < expit(compute_true_logit(temperature, rain)).ravel()[cells]
    centres = GRID.get_cell_centres(cells)
    x, y = (np.array([centres.x, centres.y]) + rng.uniform(-0.24, 0.24, (2, PLOTS))).round(3)
    return pd.DataFrame({"longitude": x, "latitude": y, "present": present.astype(int)})


def _simulate_experiment(rng: np.random.Generator) -> pd.DataFrame:
    error = rng.uniform(0.22, 0.3, len(WATERING))
    logit = compute_true_logit(GREENHOUSE_TEMPERATURE, WATERING) + rng.normal(0, 0.2, len(WATERING))
    table = {"rain": WATERING, "growth": ndtri(expit(logit)) * error, "se": error}
    return pd.DataFrame(table).round(3)
