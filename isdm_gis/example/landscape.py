"""A simulated landscape of 100 by 80 km, and the true occupancy of its species."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import shapely
from pyproj import CRS
from scipy.ndimage import gaussian_filter, zoom
from scipy.special import expit

from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import Points

ALBERS = CRS.from_epsg(5070)
WEST, NORTH, WIDTH, HEIGHT = 1_480_000, 2_160_000, 100_000, 80_000
# The rasters reach this far past the region, so that its edge has neighbours.
MARGIN = 2_000
ELEVATION_PIXEL, COVER_PIXEL = 250, 125
# Codes of the National Land Cover Database.
WATER, DEVELOPED, DECIDUOUS, EVERGREEN, MIXED, PASTURE, CROPS = 11, 22, 41, 42, 43, 81, 82
FOREST = (DECIDUOUS, EVERGREEN, MIXED)
ROAD_COUNT, STOPS_PER_ROAD, METRES_BETWEEN_STOPS = 24, 50, 804.672
CELL = 1000


@dataclass(frozen=True)
class Landscape:
    """`roads` has shape (roads, vertices, 2), with a vertex every half mile."""

    region: shapely.Polygon
    elevation: np.ndarray
    land_cover: np.ndarray
    roads: np.ndarray

    def sample_uniform(self, count: int, rng: np.random.Generator) -> Points:
        """Points distributed uniformly over the region."""
        x, y = rng.uniform((WEST, NORTH - HEIGHT), (WEST + WIDTH, NORTH), (3 * count, 2)).T
        inside = shapely.contains_xy(self.region.buffer(-100), x, y)
        return Points(x[inside][:count], y[inside][:count], ALBERS)

    def sample_near_roads(self, count: int, rng: np.random.Generator) -> Points:
        vertices = self.roads.reshape(-1, 2)
        x, y = (rng.choice(vertices, count) + rng.uniform(-700, 700, (count, 2))).T
        return Points(x, y, ALBERS)


def simulate_landscape(rng: np.random.Generator) -> Landscape:
    def field(metres: float) -> np.ndarray:
        return _simulate_field(metres, rng)

    relief = field(6000) + 0.5 * field(2000) + 0.12 * field(500)
    elevation = 520 + 150 * (relief - relief.mean()) / relief.std()
    wooded = 0.35 * relief + field(2500) + 0.6 * field(400)
    kind = field(1200)
    trees = np.select([kind > 0.9, kind > 0.4], [EVERGREEN, MIXED], DECIDUOUS)
    open_land = np.select([kind < -1.3, kind < 0], [DEVELOPED, CROPS], PASTURE)
    zoom_factor = ELEVATION_PIXEL // COVER_PIXEL
    is_forest = zoom(wooded, zoom_factor, order=1) > np.quantile(wooded, 0.45)
    cover = np.where(
        is_forest, *(np.kron(c, np.ones((zoom_factor, zoom_factor))) for c in (trees, open_land))
    )
    cover[zoom(elevation, zoom_factor, order=1) < np.quantile(elevation, 0.005)] = WATER
    region = _build_outline()
    roads = np.array([_simulate_road(region, rng) for _ in range(ROAD_COUNT)])
    return Landscape(region, elevation.round().astype(np.int16), cover.astype(np.uint8), roads)


def _simulate_field(metres: float, rng: np.random.Generator) -> np.ndarray:
    """Noise with a standard deviation of 1 that is smooth over `metres`."""
    shape = [(side + 2 * MARGIN) // ELEVATION_PIXEL for side in (HEIGHT, WIDTH)]
    noise = gaussian_filter(rng.standard_normal(shape), metres / ELEVATION_PIXEL, mode="wrap")
    return (noise - noise.mean()) / noise.std()


def _build_outline() -> shapely.Polygon:
    east = [0.06, 0.35, 0.62, 0.93, 0.995, 0.97, 0.995, 0.7, 0.42, 0.08, 0.005, 0.03]
    south = [0.03, 0.005, 0.05, 0.005, 0.3, 0.62, 0.95, 0.995, 0.94, 0.995, 0.66, 0.35]
    return shapely.Polygon(np.c_[WEST + WIDTH * np.array(east), NORTH - HEIGHT * np.array(south)])


def _simulate_road(region: shapely.Polygon, rng: np.random.Generator) -> np.ndarray:
    """A winding road that stays a kilometre inside the region."""
    while True:
        start = rng.uniform((WEST, NORTH - HEIGHT), (WEST + WIDTH, NORTH))
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.2, STOPS_PER_ROAD))
        steps = METRES_BETWEEN_STOPS * np.c_[np.cos(heading), np.sin(heading)]
        vertices = (start + np.cumsum(steps, axis=0)).round(1)
        if region.buffer(-1000).contains(shapely.LineString(vertices)):
            return vertices


@dataclass(frozen=True)
class Species:
    """`logit` takes elevation (m), the forest fraction, and km east and north of the middle."""

    name: str
    scientific_name: str
    aou: int
    logit: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def _compute_warbler_logit(
    elevation: np.ndarray, forest: np.ndarray, east: np.ndarray, north: np.ndarray
) -> np.ndarray:
    spatial_effect = np.exp(-((east + 20) ** 2 + (north - 10) ** 2) / (2 * 22**2))
    return -2.4 + 1.4 * np.tanh((elevation - 520) / 150) + 2.6 * forest + 1.4 * spatial_effect


def _compute_pipit_logit(
    elevation: np.ndarray, forest: np.ndarray, east: np.ndarray, north: np.ndarray
) -> np.ndarray:
    elevation_effect = np.exp(-(((elevation - 430) / 140) ** 2))
    return -0.7 + 1.8 * elevation_effect - 2.2 * forest**2 + 0.8 * np.sin((east - north / 2) / 28)


SPECIES = (
    Species("Ridge Warbler", "Fictornis montanus", 99010, _compute_warbler_logit),
    Species("Valley Pipit", "Fictornis campestris", 99020, _compute_pipit_logit),
)


def compute_true_occupancy(landscape: Landscape, grid: Grid) -> dict[str, np.ndarray]:
    """Each species' probability of occupying a site, in every cell of the 1-km grid."""
    elevation = compute_cell_means(landscape.elevation, grid)
    forest = compute_cell_means(np.isin(landscape.land_cover, FOREST), grid)
    south, east = np.indices(grid.shape) + 0.5 - np.array(grid.shape)[:, None, None] / 2
    return {
        species.name: expit(species.logit(elevation, forest, east, -south)) for species in SPECIES
    }


def compute_cell_means(pixels: np.ndarray, grid: Grid) -> np.ndarray:
    edge = MARGIN // CELL
    rows, columns = (side + 2 * edge for side in grid.shape)
    means = pixels.reshape(rows, -1, columns, pixels.shape[1] // columns).mean(axis=(1, 3))
    return means[edge:-edge, edge:-edge]
