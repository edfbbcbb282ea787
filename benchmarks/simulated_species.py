"""A small landscape with a known map of occupancy, surveys of it, and the error of a fit's map.

The truth is not drawn from the model's prior: its curves are steps, humps and parabolas, and its
spatial field is blurred noise.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import CRS
from rasterio.transform import from_origin
from scipy.ndimage import gaussian_filter
from scipy.optimize import brentq
from scipy.special import expit

from isdm_gis import Fit, Model, Source
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points
from isdm_gis.geo.raster.geotiff import write_raster

GRID = Grid(
    CRS.from_epsg(32618), from_origin(400_000, 4_550_000, 1000, 1000), np.ones((50, 60), bool)
)
SPECIES = "lark"
MEAN_OCCUPANCY = {"common": 0.4, "rare": 0.05}
ATLAS_DETECTION = 0.4
DELTA = {"duration": 1 / 60, "distance": 0.3}  # per minute, and per kilometre
COVARIATE_TERMS = "s(height) + s(forest) + s(rain)"
PROJECT = """
species = ["lark"]
grid.like = "height.tif"
model.occupancy = "s(height) + s(forest) + s(rain) + s(x, y, k=30)"
compare.unreliable = "checklists"

[covariates]
height.raster = "height.tif"
forest.raster = "forest.tif"
rain.raster = "rain.tif"

[sources.atlas]
path = "atlas.csv"
detections = "lark"
trials = "visits"

[sources.checklists]
path = "checklists.csv"
counts = "lark"
effort = ["duration", "distance"]
"""


def draw_smooth_noise(rng: np.random.Generator, scale_km: float) -> np.ndarray:
    """One standardised value a cell."""
    noise = gaussian_filter(rng.normal(size=np.add(GRID.shape, 80)), scale_km)[40:-40, 40:-40]
    return ((noise - noise.mean()) / noise.std()).ravel()


def _draw_curve(rng: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    amplitude, center = rng.choice([-1, 1]) * rng.uniform(0.6, 1.3), rng.uniform(-0.7, 0.7)
    return [
        lambda v: amplitude * 0.8 * v,
        lambda v: amplitude * np.tanh(1.5 * (v - center)),
        lambda v: 2 * abs(amplitude) * np.exp(-((v - center) ** 2) / 1.5),
        lambda v: -0.35 * abs(amplitude) * (v - center) ** 2,
    ][rng.integers(4)]


@dataclass(frozen=True)
class Landscape:
    """Arrays have one value a cell. Rain has no effect."""

    rng: np.random.Generator
    layers: dict[str, np.ndarray]
    occupancy: np.ndarray
    former_occupancy: np.ndarray  # before the range moved one SD uphill and 15 km east

    @classmethod
    def draw(cls, seed: int, abundance: str, patch_sd: float = 0) -> Self:
        """`patch_sd` is the SD, in logits, of 1.5-km patches that no covariate explains."""
        rng = np.random.default_rng(seed)
        scales = {"height": 4, "forest": 1.5, "rain": 3}
        layers = {name: draw_smooth_noise(rng, scale) for name, scale in scales.items()}
        height_effect, forest_effect = _draw_curve(rng), _draw_curve(rng)
        field = rng.uniform(0.3, 1) * draw_smooth_noise(rng, rng.uniform(5, 12))
        other_terms = forest_effect(layers["forest"]) + patch_sd * draw_smooth_noise(rng, 1.5)

        def scale_to_mean(logits: np.ndarray) -> np.ndarray:
            target = MEAN_OCCUPANCY[abundance]
            return expit(logits + brentq(lambda a: expit(logits + a).mean() - target, -20, 20))

        shifted_field = np.pad(field.reshape(GRID.shape), [(0, 0), (0, 15)], "reflect")[
            :, 15:
        ].ravel()
        current = scale_to_mean(height_effect(layers["height"]) + other_terms + field)
        return cls(
            rng,
            layers,
            current,
            scale_to_mean(height_effect(layers["height"] + 1) + other_terms + shifted_field),
        )

    def draw_sites(self, count: int, *, former: bool = False) -> pd.DataFrame:
        return self.locate_sites(self.rng.choice(GRID.mask.size, count), former=former)

    def locate_sites(self, cells: np.ndarray, *, former: bool = False) -> pd.DataFrame:
        """A random point in each of `cells`, with an independent occupancy state."""
        centres, count = GRID.get_cell_centres(cells), len(cells)
        x, y = np.array([centres.x, centres.y]) + self.rng.uniform(-490, 490, (2, count))
        degrees = Points(x, y, GRID.crs).to_crs(LONGITUDE_LATITUDE)
        occupancy = (self.former_occupancy if former else self.occupancy)[cells]
        return pd.DataFrame(
            {
                "longitude": degrees.x.round(6),
                "latitude": degrees.y.round(6),
                "year": 2005 if former else 2020,
                "cell": cells,
                "occupied": self.rng.random(count) < occupancy,
            }
        )

    def draw_hotspots(self, count: int, visits: int) -> pd.DataFrame:
        """A few sites, each repeated as often as it is popular."""
        popularity = 1 / np.arange(2, count + 2)
        return self.draw_sites(count).iloc[
            self.rng.choice(count, visits, p=popularity / popularity.sum())
        ]

    def simulate_atlas(self, sites: pd.DataFrame, visits: int = 4) -> pd.DataFrame:
        detections = self.rng.binomial(visits, ATLAS_DETECTION * sites["occupied"])
        return sites.assign(visits=visits, lark=detections)

    def simulate_checklists(
        self, sites: pd.DataFrame, false_rate: float = 0, effort_factor: np.ndarray | None = None
    ) -> pd.DataFrame:
        """`effort_factor` multiplies the effort in each cell."""
        rng, count = self.rng, len(sites)
        factor = 1 if effort_factor is None else effort_factor[sites["cell"]]
        duration = (5 + factor * rng.gamma(1.6, 30, count)).round()
        distance = (factor * rng.gamma(1.5, 1.2, count) * (rng.random(count) < 0.6)).round(2)
        effort = DELTA["duration"] * duration + DELTA["distance"] * distance
        probability = 1 - np.where(sites["occupied"], 0.5, 1 - false_rate) ** effort
        counts = (rng.random(count) < probability) * rng.geometric(0.6, count)
        return sites.assign(duration=duration, distance=distance, lark=counts)

    @property
    def covariates(self) -> xr.Dataset:
        return GRID.to_dataset({name: v.reshape(GRID.shape) for name, v in self.layers.items()})

    def write_project(self, directory: Path, atlas: pd.DataFrame, checklists: pd.DataFrame) -> Path:
        for layer, values in self.layers.items():
            write_raster(directory / f"{layer}.tif", GRID, {layer: values.reshape(GRID.shape)})
        for source, table in {"atlas": atlas, "checklists": checklists}.items():
            table.drop(columns="occupied").to_csv(directory / f"{source}.csv", index_label="id")
        (directory / "project.toml").write_text(PROJECT)
        return directory / "project.toml"

    def evaluate_model(self, model: Model, **sampling: int) -> tuple[Fit, dict[str, float]]:
        """The fit, and its map's coverage and error. An unconverged fit has neither."""
        start = time.process_time()
        fit = model.fit(**sampling)
        metrics = {"converged": fit.converged, "cpu_seconds": time.process_time() - start}
        if fit.converged:
            maps = fit.predict()
            mean, lower, upper = (
                maps[f"occupancy{suffix}"].to_numpy().ravel() for suffix in ("", "_lower", "_upper")
            )
            metrics["coverage"] = ((lower <= self.occupancy) & (self.occupancy <= upper)).mean()
            metrics["rmse"] = np.sqrt(((mean - self.occupancy) ** 2).mean())
            metrics["relative"] = fit.metadata.relative_reason is not None
        return fit, metrics


def build_sources(atlas: pd.DataFrame, checklists: pd.DataFrame, **keys: str) -> dict[str, Source]:
    """The sources of PROJECT. `keys` are further keys of the checklists."""
    return {
        "atlas": Source(atlas, detections=SPECIES, trials="visits"),
        "checklists": Source(checklists, counts=SPECIES, effort=list(DELTA), **keys),
    }
