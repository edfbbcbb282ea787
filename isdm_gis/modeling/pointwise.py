"""The surveys' log-likelihood by location, for leave-one-out estimates."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from isdm_gis.core.parallel import make_slices, map_parallel
from isdm_gis.fit.build import Fitted, Training
from isdm_gis.geo.points import LONGITUDE_LATITUDE, Points

LOCATION_STEP_DEGREES, LOCATION_STEP_METRES = 1e-4, 10.0
VALUES_PER_BLOCK = 2**18  # draws × records
DRAWS_PER_BATCH = 100


def compute_location_keys(points: Points) -> np.ndarray:
    """NaN where the place is unknown."""
    if points.crs.is_engineering:
        return (points.to_metres(points.crs) / LOCATION_STEP_METRES).round() @ [1, 1j]
    degrees = points.to_crs(LONGITUDE_LATITUDE)
    return (np.c_[degrees.x % 360, degrees.y] / LOCATION_STEP_DEGREES).round() @ [1, 1j]


class DrawBudget(NamedTuple):
    """The draws × records to spend, and the limits on the draws."""

    value_count: float
    min_draws: int
    max_draws: int

    def select_draws(self, fitted: Fitted) -> dict[str, np.ndarray]:
        """Evenly spaced draws of every parameter."""
        record_count = sum(len(part.data.outcome) for part in fitted.training.model.sources)
        available = len(next(iter(fitted.draws.values())))
        count = min(np.clip(int(self.value_count / record_count), *self[1:]), available)
        chosen = np.linspace(0, available - 1, count).astype(int)
        return {name: values[chosen] for name, values in fitted.draws.items()}


def find_locations(training: Training) -> tuple[np.ndarray, np.ndarray]:
    """Each survey site's location, as a number, and each location's kilometres."""
    keys, kilometres = [], []
    for number, model in enumerate(training.model.observation.values()):
        if model.likelihood.has_absences:
            kilometres.append(training.site_kilometres[number])
            points = training.site_points[number]
            keys.append(kilometres[-1][:, 0] if points is None else compute_location_keys(points))
    _, first, location = np.unique(np.concatenate(keys), True, True, equal_nan=False)
    return location, np.vstack(kilometres)[first]


def iterate_log_likelihoods(
    fitted: Fitted, location: np.ndarray, budget: DrawBudget | None = None
) -> Iterator[np.ndarray]:
    """Batches of the surveys' log-likelihoods, each with shape (draws, locations)."""
    draws, model = budget.select_draws(fitted) if budget else fitted.draws, fitted.training.model
    surveys = [c for c in model.sources if model.observation[c.name].likelihood.has_absences]
    size = VALUES_PER_BLOCK // DRAWS_PER_BATCH
    blocks = [survey.take(sites) for survey in surveys for sites in survey.split_sites(size)]
    constants = [block.likelihood.log_constant(block.data) for block in blocks]
    gather = csr_array((np.ones(len(location), np.float32), (location, np.arange(len(location)))))

    def evaluate(batch: Mapping[str, np.ndarray], number: int) -> np.ndarray:
        block = blocks[number]
        values = block.likelihood.log_prob(block.compute_inputs(batch), block.data)
        return (values + constants[number]).T

    for rows in make_slices(len(next(iter(draws.values()))), DRAWS_PER_BATCH):
        batch = {name: values[rows] for name, values in draws.items()}
        by_site = map_parallel(partial(evaluate, batch), range(len(blocks)))
        yield (gather @ np.vstack(list(by_site))).T


def compute_log_likelihood(fitted: Fitted) -> dict[str, np.ndarray]:
    """Of every draw, as (draw, location). A location's records are left out together."""
    batches = iterate_log_likelihoods(fitted, find_locations(fitted.training)[0])
    return {"surveys": np.vstack(list(batches), dtype=float)}
