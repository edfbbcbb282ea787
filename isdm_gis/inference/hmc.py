"""Hamiltonian Monte Carlo in which all chains advance together.

The posterior is split into a standard normal, whose flow is an exact rotation, and a residual
that kicks the momentum (Casas, Sanz-Serna and Shaw 2022). Where the preconditioner is good, the
residual is small, and a quarter turn of two or three steps gives an independent draw. A Metropolis
test keeps the draws exact whatever the residual.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isdm_gis.inference.laplace import Density
from isdm_gis.inference.preconditioner import Preconditioner, State, pull_back, transform
from isdm_gis.inference.runtime import put_on_device
from isdm_gis.inference.surrogate import Surrogate

QUARTER_TURN = 1.65  # slightly over π/2, to offset the correlation that rejections add
TARGET_ACCEPTANCE = 0.85
MAX_STEPS = 256
DIVERGENT_ENERGY = 1000.0
MAX_SURROGATE_ERROR = 20.0


@dataclass
class SamplerStatistics:
    """What happened since warm-up, over all chains."""

    transitions: int = 0
    gradients: int = 0
    divergences: int = 0
    rejections: int = 0
    checks: int = 0  # of the surrogate's moves against the full data
    refusals: int = 0

    @property
    def divergent_fraction(self) -> float:
        return self.divergences / max(self.transitions, 1)


class Point(NamedTuple):
    """One row a chain. `residual` is the log density less a standard normal's."""

    position: np.ndarray
    residual: np.ndarray
    force: np.ndarray
    values: np.ndarray
    hyperparameters: np.ndarray
    unconstrained_dense: np.ndarray
    unconstrained_hyperparameters: np.ndarray
    log_likelihood: np.ndarray  # the surrogate's, if there is one


class Chains:
    def __init__(self, density: Density, rng: np.random.Generator) -> None:
        self.density, self.rng = density, rng
        self.step_size, self.trajectory_length = QUARTER_TURN / 3, QUARTER_TURN
        self.max_step_size = QUARTER_TURN / 2
        self.surrogate: Surrogate | None = None
        self.tilt: np.ndarray | None = None
        self.statistics = SamplerStatistics()
        self._error: tuple[Point | None, np.ndarray] = None, np.zeros(0)

    def restart(self, preconditioner: Preconditioner, position: np.ndarray) -> None:
        self.preconditioner, self._on_device = preconditioner, put_on_device(preconditioner)
        self.history, self._squares = list[np.ndarray](), list[np.ndarray]()
        self._products = 0 * preconditioner.drift
        self.point = self._evaluate(position)
        while (is_invalid := ~np.isfinite(self.point.residual)).any() and position.any():
            position = np.where(is_invalid[:, None], (position / 2).round(3), position)
            self.point = self._evaluate(position)

    def record(self) -> None:
        """Count the current states among those that `refine` fits."""
        self.history.append(self.point.unconstrained_hyperparameters)
        products, squares = self.preconditioner.measure(self.point.position, self.point.force)
        self._products += products
        self._squares.append(squares)

    def refine(self) -> None:
        """Recentre the space on the recorded states."""
        draws = np.concatenate(self.history), self._products, np.hstack(self._squares)
        self.restart(*self.preconditioner.refine(*draws, self.point.position))

    def set_tilt(self, tilt: np.ndarray) -> None:
        """Add tilt · θ to each chain's log density. Its state moves with the space."""
        self.tilt = tilt
        self.point = self._evaluate(self.point.position)

    @property
    def state(self) -> State:
        """Unconstrained."""
        point, mean = self.point, self.density.layout.prior.mean
        values = (point.values if mean is None else point.values - mean).astype(float)
        values[..., : point.unconstrained_dense.shape[-1]] = point.unconstrained_dense
        return State(values, point.unconstrained_hyperparameters)

    @property
    def step_count(self) -> int:
        return min(int(np.ceil(self.trajectory_length / self.step_size - 0.2)) or 1, MAX_STEPS)

    def warm_up(self, transition_count: int, first: int = 0) -> None:
        """Find the step size that has the target acceptance. A stuck chain takes shorter steps.

        A later `first` transition adapts more gently.
        """
        start, scales = self.point, np.ones(len(self.point.position))
        for done in range(first, first + transition_count):
            acceptance = self.advance(scales)[0]
            excess = (acceptance.mean() - TARGET_ACCEPTANCE) / np.sqrt(1 - TARGET_ACCEPTANCE)
            self.step_size *= np.exp(np.clip(excess, -1, 1) * min(4 / (done + 4), 0.7))
            self.step_size = float(np.clip(self.step_size, 1e-3, self.max_step_size))
            scales = np.minimum(scales * np.where(acceptance < 0.02, 0.5, 2), 1)
        if self.surrogate:  # far from its centre it may lead away from the posterior
            error, previous = self._compute_error(self.point), self._compute_error(start)
            is_lost = ~(error > np.minimum(previous, np.median(previous)) - MAX_SURROGATE_ERROR)
            self.point = _choose_points(is_lost, start, self.point)
        self.statistics = SamplerStatistics()

    def draw(self, transition_count: int) -> np.ndarray:
        """Move under the true posterior. Returns whether each chain diverged."""
        start = self.point
        is_divergent = np.any([self.advance()[1] for _ in range(transition_count)], axis=0)
        if self.surrogate:
            # The reverse of these transitions is as many again, so one test corrects them all.
            previous = self._error[1] if self._error[0] is start else self._compute_error(start)
            error = self._compute_error(self.point)
            is_refused = ~(error - previous > -self.rng.exponential(size=len(error)))
            self.point = _choose_points(is_refused, start, self.point)
            self._error = self.point, np.where(is_refused, previous, error)
            self.statistics.checks += len(error)
            self.statistics.refusals += int(is_refused.sum())
        return is_divergent

    def _compute_error(self, point: Point) -> np.ndarray:
        with np.errstate(all="ignore"):
            exact = self.density.likelihood.compute_value(point.values)
            return exact.sum(axis=1) - point.log_likelihood

    def advance(self, scales: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """One transition, under the surrogate if there is one.

        Returns each chain's acceptance probability, and whether it diverged.
        """
        start, step_count, rng = self.point, self.step_count, self.rng
        angle = min(self.trajectory_length / step_count, 1.25 * self.step_size) * scales
        # Varied lengths break periodic orbits, and short steps free a chain from a tight corner.
        spread = 0.1 if step_count <= 3 else 0.3
        angle = angle * rng.uniform(1 - spread, 1 + spread, len(start.position))
        if self.trajectory_length > QUARTER_TURN:
            step_count = round(step_count * rng.uniform(0.4, 1.6)) or 1
        angle = angle.astype(np.float32)[:, None]
        point, momentum = start, rng.standard_normal(start.position.shape, np.float32)
        with np.errstate(all="ignore"):
            error = -_compute_energy(point, momentum)
            for step in range(step_count):
                momentum += (angle if step else angle / 2) * point.force
                position = np.cos(angle) * point.position + np.sin(angle) * momentum
                momentum = np.cos(angle) * momentum - np.sin(angle) * point.position
                point = self._evaluate(position)
            error += _compute_energy(point, momentum + angle / 2 * point.force)
        error = np.where(np.isfinite(error), error, np.inf)
        is_rejected = error > rng.exponential(size=len(error))
        self.point = _choose_points(is_rejected, start, point)
        is_divergent = error > DIVERGENT_ENERGY
        self.statistics.transitions += len(error)
        self.statistics.gradients += len(error) * step_count
        self.statistics.divergences += int(is_divergent.sum())
        self.statistics.rejections += int(is_rejected.sum())
        return np.exp(-error.clip(0)), is_divergent

    def _evaluate(self, position: np.ndarray) -> Point:
        arguments = self._on_device, self.density.prior, self.tilt, position
        values, *others = map(np.asarray, transform(*arguments))
        with np.errstate(all="ignore"):
            log_likelihood, gradient = (self.surrogate or self.density.likelihood).evaluate(values)
            residual, force = map(np.asarray, pull_back(*arguments, gradient))
            total = log_likelihood.sum(axis=1)
            return Point._make([position, residual + total, force, values, *others, total])


def _choose_points(is_first: np.ndarray, first: Point, second: Point) -> Point:
    pairs = zip(first, second, strict=True)
    return Point(*(np.where(is_first.reshape(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


def _compute_energy(point: Point, momentum: np.ndarray) -> np.ndarray:
    squares = (point.position**2 + momentum**2).sum(axis=1, dtype=float)
    return squares / 2 - point.residual
