"""A cheap approximation of a large data set's log-likelihood, used only to propose moves.

With many sites the log-likelihood is nearly quadratic. The surrogate is the full data's quadratic,
plus the remainder at a weighted sample of sites, drawn where the remainder is largest. Each move is
then accepted or rejected with the full likelihood, so the draws come from the true posterior (the
surrogate transition method: Liu 2001, section 9.4.3).
"""

from dataclasses import dataclass, replace

import numpy as np

from isdm_gis.inference.laplace import Density
from isdm_gis.inference.likelihood import LogLikelihood
from isdm_gis.model.joint import Component

MIN_RECORDS = 12_000  # with fewer, the full likelihood costs little more than the rest of a step
MIN_SITES_PER_COMPONENT = 256
MAX_SAMPLED_FRACTION = 0.4  # a larger sample would not pay for the check
DIFFERENCE_STEP = 0.3  # in posterior SDs
STRIDES = np.array([-0.5, 0, 0.5, 1])


@dataclass(frozen=True, eq=False)
class Surrogate:
    """`sample`'s log-likelihood, plus a quadratic about `centre` for all that it leaves out."""

    sample: LogLikelihood
    centre: np.ndarray
    gradient: np.ndarray
    information: np.ndarray

    def evaluate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, gradient = self.sample.evaluate(values)
        shift = (values - self.centre)[:, 0]
        slope = self.gradient - shift @ self.information
        value += np.vecdot(shift, (self.gradient + slope) / 2)[:, None]
        return value, gradient + slope[:, None].astype(np.float32)


def build_surrogate(
    density: Density,
    points: np.ndarray,
    basis: np.ndarray,
    error_variance: float,
    rng: np.random.Generator,
) -> Surrogate | None:
    """One whose error in log density over `points` has about that variance, if it would be quicker.

    `points` are posterior draws as (lane, 1, entry), and `basis` is a root of their covariance.
    """
    model, layout = density.model, density.layout
    record_count = sum(component.data.outcome.shape[-1] for component in model.components)
    if layout.size > layout.dense_size or model.species_count > 1 or record_count < MIN_RECORDS:
        return None
    draws = np.asarray(density.constrain(points)[0], float)[:, 0]
    centres, slopes = density.constrain(np.tile(points.mean(axis=0), (len(points), 1, 1)))
    centre = np.asarray(centres[:1], float)
    remainders = [_measure_remainder(c, density, centre[0, 0], draws) for c in model.components]
    by_component = np.split(
        _choose_probabilities(np.concatenate(remainders), error_variance),
        np.cumsum([len(values) for values in remainders])[:-1],
    )
    probabilities = [p.clip(min(MIN_SITES_PER_COMPONENT / len(p), 1)) for p in by_component]
    if np.concatenate(probabilities).mean() > MAX_SAMPLED_FRACTION:
        return None
    pairs = zip(model.components, probabilities, strict=True)
    components = tuple(_sample_sites(component, p, rng) for component, p in pairs)
    sample = LogLikelihood.from_components(components, layout, density.lane_count)
    sample = replace(sample, map=density.likelihood.map)

    def compute_gradient(values: np.ndarray) -> np.ndarray:
        return density.likelihood.evaluate(values)[1].astype(float) - sample.evaluate(values)[1]

    steps = DIFFERENCE_STEP * basis * np.broadcast_to(slopes, points.shape)[0][..., None]
    information = density.compute_information(centre, steps, compute_gradient)
    return Surrogate(sample, centre, compute_gradient(centres)[0, 0], information[0])


def _measure_remainder(
    component: Component, density: Density, centre: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Each block of sites' typical departure from a quadratic: third differences towards draws."""
    lines = centre + STRIDES[:, None, None] * (draws - centre)
    lines = lines.reshape(-1, len(centre)).astype(np.float32)
    values = {name: lines[:, entries] for name, entries in density.layout.slices.items()}
    with np.errstate(all="ignore"):
        log_prob = component.likelihood.log_prob(component.compute_inputs(values), component.data)
        log_prob = log_prob * component.data.sites["weight"]
        shape = len(STRIDES), len(draws), -1, component.likelihood.block_size
        back, still, half, full = log_prob.reshape(shape).sum(axis=-1)
        # A step backwards may leave a parameter's range.
        squares = np.nan_to_num((full - 3 * (half - still) - back) / (6 * 0.5**3)) ** 2
    return np.sqrt(squares.mean(axis=0), dtype=float)


def _choose_probabilities(remainder: np.ndarray, error_variance: float) -> np.ndarray:
    """The smallest in proportion to `remainder` that keep the error's variance in bounds."""
    # A few draws misjudge single sites, so none is left with almost no probability.
    remainder = remainder + 0.2 * np.median(remainder) + 1e-12
    low, high = 0.0, 40.0
    for _ in range(10):
        probability = np.minimum(2 ** (middle := (low + high) / 2) * remainder, 1)
        is_enough = remainder**2 @ (1 / probability - 1) <= error_variance
        low, high = (low, middle) if is_enough else (middle, high)
    return np.minimum(2**high * remainder, 1)


def _sample_sites(
    component: Component, probability: np.ndarray, rng: np.random.Generator
) -> Component:
    """A systematic sample, weighted by the inverse of its probabilities."""
    blocks = np.flatnonzero(np.diff(np.floor(np.r_[0, probability.cumsum()] + rng.random())))
    size = component.likelihood.block_size
    sample = component.take((blocks[:, None] * size + np.arange(size)).ravel())
    sample.data.sites["weight"] /= probability[blocks].repeat(size)
    return sample
