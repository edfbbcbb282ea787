"""A third example: a species that is declining in the lowlands, surveyed for ten years."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from isdm_gis.example.landscape import FOREST, Landscape, compute_cell_means
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE
from isdm_gis.geo.raster.geotiff import write_raster
from isdm_gis.storage.styles import Style

SPECIES = "Lowland Bunting"
YEARS = np.arange(2014, 2024)
SITE_COUNT, VISIT_COUNT, SURVEYED_FRACTION = 250, 3, 0.7


def compute_true_logit(elevation: np.ndarray, forest: np.ndarray, year: int) -> np.ndarray:
    slope = -0.12 + 0.06 * (elevation - 520) / 150
    return 1.6 - 2.4 * forest + slope * (year - YEARS[0])


def write_trend(
    directory: Path, landscape: Landscape, grid: Grid, rng: np.random.Generator
) -> None:
    (directory / "truth").mkdir(parents=True)
    for name in ("project.toml", "README.md"):
        (directory / name).write_bytes((files(__package__) / "texts/trend" / name).read_bytes())
    elevation = compute_cell_means(landscape.elevation, grid)
    forest = compute_cell_means(np.isin(landscape.land_cover, FOREST), grid)
    occupancy = expit([compute_true_logit(elevation, forest, int(year)) for year in YEARS])
    change = {"true change": occupancy[-1] - occupancy[0]}
    write_raster(directory / "truth/trend.tif", grid, change, style=Style.diverging(0.5))
    tables = {
        "truth/trend.csv": pd.DataFrame(
            {"year": YEARS, "occupancy": occupancy[:, grid.mask].mean(axis=1).round(4)}
        ),
        "monitoring.csv": _simulate_monitoring(occupancy, grid, rng),
    }
    for name, table in tables.items():
        table.to_csv(directory / name, index=False, lineterminator="\n")


def _simulate_monitoring(
    occupancy: np.ndarray, grid: Grid, rng: np.random.Generator
) -> pd.DataFrame:
    """One row a site and year. Each site misses some years."""
    cells = rng.choice(np.flatnonzero(grid.mask), SITE_COUNT, replace=False)
    points = grid.get_cell_centres(cells).to_crs(LONGITUDE_LATITUDE)
    site, offset = np.nonzero(rng.random((SITE_COUNT, len(YEARS))) < SURVEYED_FRACTION)
    is_occupied = rng.random(len(site)) < occupancy.reshape(len(YEARS), -1)[offset, cells[site]]
    minutes = rng.choice([5, 10, 15, 20], len(site))
    is_detected = is_occupied & (rng.random((VISIT_COUNT, len(site))) < expit(-1 + 0.08 * minutes))
    columns = {
        "site": site + 1,
        "longitude": points.x[site].round(3),
        "latitude": points.y[site].round(3),
        "year": YEARS[offset],
        "minutes": minutes,
    }
    columns |= {f"{SPECIES} {n}": visit.astype(int) for n, visit in enumerate(is_detected, 1)}
    return pd.DataFrame(columns)
