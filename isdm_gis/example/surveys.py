"""Simulated surveys. Each record's site is occupied, or not, by a draw of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from isdm_gis.example.landscape import ALBERS, STOPS_PER_ROAD, Landscape
from isdm_gis.geo.grid import Grid
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points

YEARS = (2021, 2022, 2023)
CHECKLISTS, ATLAS_SITES, ATLAS_VISITS, SIGHTINGS = 3200, 2000, 4, 500
# The effort that finds a species on half of the checklists from sites that it occupies.
EFFORT_PER_MINUTE, EFFORT_PER_KILOMETRE = 1 / 60, 0.3
RUN_HOURS = 4.5


@dataclass(frozen=True)
class SurveySimulator:
    """Each method returns one row per survey, with coordinates and one column per species."""

    landscape: Landscape
    grid: Grid
    truth: Mapping[str, np.ndarray]
    rng: np.random.Generator

    def simulate_checklists(self) -> pd.DataFrame:
        """Birders stay near roads, and find more the longer they look and the further they walk."""
        rng, count = self.rng, CHECKLISTS
        points = self._sample_road_biased(count)
        protocol = rng.choice(["Traveling", "Stationary", "Incidental"], count, p=[0.6, 0.36, 0.04])
        duration = 5 + rng.gamma(1.6, 40, count).round()
        distance = np.where(protocol == "Traveling", rng.gamma(1.5, 1.3, count) + 0.1, 0).round(2)
        detection = 1 - 0.5 ** (EFFORT_PER_MINUTE * duration + EFFORT_PER_KILOMETRE * distance)
        return self._build_table(points, self._simulate_counts(points, detection)).assign(
            date=self._sample_dates(count, first_day=143, last_day=188),
            time=rng.integers(5 * 60, 12 * 60, count) / 60,
            protocol=protocol,
            duration=duration,
            distance=distance,
            observers=rng.geometric(0.7, count),
            complete=(protocol != "Incidental") & (rng.random(count) < 0.96),
        )

    def simulate_stops(self) -> pd.DataFrame:
        """Every road is a route, run once a year. Birds sing less as the morning goes on."""
        roads = self.landscape.roads
        route, year, stop = np.indices((len(roads), len(YEARS), STOPS_PER_ROAD)).reshape(3, -1)
        run = route * len(YEARS) + year
        points = Points(*roads[route, stop].T, ALBERS)  # type: ignore[call-arg]
        start = (self.rng.integers(290, 330, run.max() + 1) / 60)[run]
        time = start + (RUN_HOURS - 0.05) * stop / (STOPS_PER_ROAD - 1)
        day = self.rng.integers(150, 180, run.max() + 1)[run]
        return self._build_table(
            points, self._simulate_counts(points, expit(-0.2 - 0.3 * (time - 7.5)))
        ).assign(
            route=route + 1, stop=stop + 1, date=_to_dates(np.array(YEARS)[year], day), time=time
        )

    def simulate_atlas(self) -> pd.DataFrame:
        """Point counts all over the region, each split into intervals that are repeat visits."""
        points = self.landscape.sample_uniform(ATLAS_SITES, self.rng)
        date = self._sample_dates(ATLAS_SITES, first_day=145, last_day=185)
        time = self.rng.integers(5 * 60, 10 * 60, ATLAS_SITES) / 60
        detection = expit(-0.3 - 0.02 * (date.day_of_year.to_numpy() - 165) - 0.25 * (time - 7.5))
        visits = {
            f"{name} {visit}": (occupied & (self.rng.random(ATLAS_SITES) < detection)).astype(int)
            for name, occupied in self._simulate_occupancy(points).items()
            for visit in range(1, ATLAS_VISITS + 1)
        }
        return self._build_table(points, {"date": date, "time": time, **visits})

    def simulate_sightings(self) -> pd.DataFrame:
        """Opportunistic records, with no effort data."""
        points = self._sample_road_biased(SIGHTINGS)
        return self._build_table(
            points, self._simulate_counts(points, np.full(SIGHTINGS, 0.6))
        ).assign(
            date=self._sample_dates(SIGHTINGS, first_day=130, last_day=210),
            uncertainty=self.rng.choice([5, 30, 250, 5000, np.nan], SIGHTINGS),
        )

    def _sample_road_biased(self, count: int) -> Points:
        near = self.landscape.sample_near_roads(count // 3, self.rng)
        far = self.landscape.sample_uniform(count - len(near), self.rng)
        return Points(np.append(near.x, far.x), np.append(near.y, far.y), ALBERS)

    def _simulate_occupancy(self, points: Points) -> dict[str, np.ndarray]:
        cells = self.grid.find_cells(points)
        return {
            name: self.rng.random(len(cells)) < occupancy.ravel()[cells]
            for name, occupancy in self.truth.items()
        }

    def _simulate_counts(self, points: Points, detection: np.ndarray) -> dict[str, np.ndarray]:
        count = len(points)
        return {
            name: occupied * (self.rng.random(count) < detection) * self.rng.geometric(0.6, count)
            for name, occupied in self._simulate_occupancy(points).items()
        }

    def _sample_dates(self, count: int, first_day: int, last_day: int) -> pd.DatetimeIndex:
        days = self.rng.integers(first_day, last_day + 1, count)
        return _to_dates(self.rng.choice(YEARS, count), days)

    def _build_table(self, points: Points, columns: Mapping[str, object]) -> pd.DataFrame:
        degrees = points.to_crs(LONGITUDE_LATITUDE)
        position = {"longitude": degrees.x.round(5), "latitude": degrees.y.round(5)}
        return pd.DataFrame({**position, **columns})


def _to_dates(year: np.ndarray, day: np.ndarray) -> pd.DatetimeIndex:
    return pd.to_datetime((year * 1000 + day).astype(str), format="%Y%j")


def format_time(hours: pd.Series, time_format: str) -> pd.Series:
    minutes = pd.to_timedelta((hours * 60).round(), unit="min")
    return (pd.Timestamp(0) + minutes).dt.strftime(time_format)
