"""The posterior's mode and its Gaussian approximation. They shape the sampler's space, no more.

Arrays have a leading axis of species, which are independent given the hyperparameters. Curvature
comes from differences of the lanes' gradients, so any likelihood works, with no further code.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from isdm_gis.inference.layout import FlatPrior, Layout
from isdm_gis.inference.likelihood import LogLikelihood
from isdm_gis.inference.runtime import compile_function, put_on_device
from isdm_gis.model.joint import JointModel
from isdm_gis.model.parameters import qualify

LANE_COUNT = 16
DIFFERENCE_STEP = 0.05  # in posterior SDs
MAX_HESSIANS, STEPS_PER_HESSIAN = 20, 4
MAX_OBSERVATION_STEP = 1.5  # a longer one can land on a plateau where p is 0 or 1
NEGLIGIBLE_GAIN = 0.3  # in log density
MAX_HYPERPARAMETER_SHIFT = 5.0  # for rare species jagam's SDs would otherwise run away
MIN_HYPERPARAMETER_CURVATURE = 0.4


class PriorState(NamedTuple):
    """The prior at one value of the hyperparameters, with derivatives by them."""

    mean: np.ndarray
    precision: np.ndarray
    log_precision_jacobian: np.ndarray  # of the dense block
    log_density_gradient: np.ndarray


@dataclass(frozen=True, eq=False)
class Density:
    """A model's posterior over the flat vector of its `layout`."""

    model: JointModel
    layout: Layout
    likelihood: LogLikelihood
    lane_count: int

    @classmethod
    def from_model(cls, model: JointModel, lane_count: int = LANE_COUNT) -> Self:
        layout, lanes = Layout.from_model(model), lane_count * model.species_count
        likelihood = LogLikelihood.from_components(model.components, layout, lanes)
        return cls(model, layout, likelihood, lane_count)

    @cached_property
    def prior(self) -> FlatPrior:
        return put_on_device(self.layout.prior)

    @cached_property
    def column_scales(self) -> np.ndarray:
        """About how far a unit of each dense entry moves its predictor."""
        scales = np.ones(self.layout.size)
        for design in (d for c in self.model.components for d in c.designs.values()):
            rows, index = design.matrix, self.layout.get_index(*design.dense_names)
            size = np.sqrt((rows[:: len(rows) // 500 + 1].astype(float) ** 2).mean(axis=0))
            scales[index] = np.maximum(scales[index], size)
        return scales[: self.layout.dense_size]

    def evaluate_prior(self, hyperparameters: np.ndarray) -> PriorState:
        layout, mean = self.layout, np.zeros(self.layout.size)
        if not len(hyperparameters):
            return PriorState(
                mean, layout.prior.precision, np.zeros((layout.dense_size, 0)), mean[:0]
            )
        mean[: layout.dense_size] = layout.prior.compute_mean(hyperparameters)
        state = _evaluate_prior(layout.dense_size, self.prior, hyperparameters)
        return PriorState(mean, *map(np.asarray, state))

    def constrain(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The model's parameters at `points`, and their derivatives entry by entry."""
        if not self.prior.constraints and self.prior.mean is None:
            return points, 1.0
        values, slopes = _constrain(self.layout.dense_size, self.prior, points)
        return np.asarray(values), np.asarray(slopes)

    def evaluate_likelihood(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At `points` as (lane, species, entry): its value and gradient."""
        values, slopes = self.constrain(points)
        value, gradient = self.likelihood.evaluate(values)
        return value, np.nan_to_num(gradient * slopes, posinf=0, neginf=0)

    def compute_information(
        self,
        points: np.ndarray,
        basis: np.ndarray,
        compute_gradient: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """The negative Hessian's dense columns as (species, entry, column), averaged over `points`.

        `points` is one point, or one for each lane. The columns of `basis` are steps to take.
        The function is by default the log-likelihood.
        """
        size, lane_count = self.layout.dense_size, self.lane_count
        compute_gradient = compute_gradient or (lambda points: self.evaluate_likelihood(points)[1])
        start = np.ascontiguousarray(np.broadcast_to(points, (lane_count, *points.shape[1:])))
        gradient, columns = compute_gradient(start), []
        steps_per_batch, steps = lane_count // len(points), np.moveaxis(basis, -1, 0)
        for first in range(0, size, steps_per_batch):
            moved = start.copy()
            moved[..., :size] += steps[np.arange(first, first + steps_per_batch) % size]
            change = gradient - compute_gradient(moved)
            columns.append(change.reshape(steps_per_batch, *points.shape).mean(axis=1))
        changes = np.moveaxis(np.concatenate(columns)[:size], 0, -1)
        inverse = np.linalg.inv(basis)
        # Differences are as precise in one step as in another, so symmetrise in their basis.
        dense = basis.mT @ changes[:, :size]
        dense = inverse.mT @ (dense + dense.mT) @ inverse / 2
        return np.concatenate([dense, changes[:, size:] @ inverse.astype(np.float32)], axis=1)


@dataclass(frozen=True, eq=False)
class Approximation:
    """The likelihood as a Gaussian, in the dense block β and the indexed block u.

    With u integrated out it is exp(linear · β - β · information · β / 2). Given β, each level has
    its prior's precision plus `level_information`, and a mean of `level_linear` over that precision
    less `regression` @ β. `cross` is the information that u and β share.
    """

    density: Density
    information: np.ndarray
    linear: np.ndarray
    level_information: np.ndarray
    level_linear: np.ndarray
    level_damping: np.ndarray  # what a Newton step adds to each level's prior precision
    level_precision: np.ndarray  # of the prior that `level_linear` was found under
    regression: np.ndarray
    cross: np.ndarray

    @classmethod
    def from_points(
        cls,
        density: Density,
        points: np.ndarray,
        hyperparameters: np.ndarray,
        previous: Approximation | None = None,
    ) -> Self:
        """Averaged over `points` as (batch, lane or 1, species, entry)."""
        size, precision = (
            density.layout.dense_size,
            density.evaluate_prior(hyperparameters).precision,
        )
        if previous:
            basis = previous.compute_covariance_root(precision)
        else:
            scales = np.maximum(np.sqrt(precision[:size]), density.column_scales)
            basis = np.broadcast_to(np.diag(0.1 / scales), (points.shape[2], size, size))
        columns = sum(density.compute_information(p, DIFFERENCE_STEP * basis) for p in points)
        information, cross = np.split(columns / len(points), [size], axis=1)
        cross = cross.astype(np.float32)
        lanes = np.broadcast_to(points[-1], (density.lane_count, *points.shape[2:])).copy()
        diagonal = lumped = np.zeros(cross.shape[:2])
        if cross.size:
            variance = np.r_[np.zeros(size), 1 / precision[size:]]
            both = density.likelihood.compute_level_information(
                density.constrain(lanes)[0], variance
            )
            diagonal, lumped = (values[:, size:] for values in both)
        regression = cross / (lumped + precision[size:])[..., None].astype(np.float32)
        information = information - cross.mT @ regression
        # The likelihood is not concave. Reflecting its negative curvature keeps every step sound.
        scale = np.sqrt(np.abs(np.diagonal(information, axis1=1, axis2=2)) + precision[:size])
        values, vectors = np.linalg.eigh(information / scale[:, None] / scale[..., None])
        axes = vectors * scale[..., None]
        information = (axes * np.abs(values)[:, None]) @ axes.mT
        # The linear terms are set by `recentre`.
        return cls(
            density,
            information,
            scale,
            diagonal,
            diagonal,
            lumped,
            precision[size:],
            regression,
            cross,
        )

    def recentre(self, point: np.ndarray, gradient: np.ndarray, precision: np.ndarray) -> Self:
        """With the same curvature, and the likelihood's `gradient` at `point`."""
        size = self.density.layout.dense_size
        (dense, levels), level_precision = np.split(point, [size], axis=1), precision[size:]
        residual = gradient[:, size:] - level_precision * levels
        step = residual / (self.level_damping + level_precision)
        linear = gradient[:, :size] + np.matvec(self.information, dense)
        intercept = levels + step + np.matvec(self.regression, dense.astype(np.float32))
        return replace(
            self,
            linear=linear - np.vecmat(step.astype(np.float32), self.cross),
            level_linear=intercept * (self.level_information + level_precision),
            level_precision=level_precision,
        )

    def add_prior(self, precision: np.ndarray) -> np.ndarray:
        """The dense block's posterior precision."""
        return self.information + np.diag(precision[: self.linear.shape[1]])

    def compute_covariance_root(self, precision: np.ndarray) -> np.ndarray:
        return np.linalg.inv(np.linalg.cholesky(self.add_prior(precision))).mT

    def compute_mean(self, prior: PriorState) -> np.ndarray:
        linear = self.linear + (prior.precision * prior.mean)[: self.linear.shape[1]]
        dense = np.linalg.solve(self.add_prior(prior.precision), linear[..., None])[..., 0]
        return np.hstack([dense, self.compute_levels(dense, prior.precision)[0]])

    def compute_levels(self, dense: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, ...]:
        """The mean and precision of the levels, given the dense block."""
        total = self.level_information + precision[..., dense.shape[-1] :]
        shift = np.matvec(self.regression, dense.astype(np.float32))
        shift = shift * (self.level_information + self.level_precision)
        return (self.level_linear - shift) / total, total

    def optimize_hyperparameters(self, hyperparameters: np.ndarray) -> np.ndarray:
        """The best within a step: the approximation does not hold far from where it was made."""
        if not len(start := hyperparameters):
            return start
        covariance = self.compute_hyperparameter_covariance(start)
        limits = (
            self.density.layout.hyperparameter_start + MAX_HYPERPARAMETER_SHIFT * np.c_[-1, 1].T
        )
        low, high = np.clip([start - 1, start + 1], *limits)
        for _ in range(4):
            step = covariance @ self._compute_marginal_gradient(hyperparameters)
            hyperparameters = np.clip(hyperparameters + step.clip(-0.5, 0.5), low, high)
        return hyperparameters

    def compute_hyperparameter_covariance(self, hyperparameters: np.ndarray) -> np.ndarray:
        """From differences across a wide step, since these posteriors are skewed."""
        steps, gradient = 0.4 * np.eye(len(hyperparameters)), self._compute_marginal_gradient
        rows = [gradient(hyperparameters - s) - gradient(hyperparameters + s) for s in steps]
        curvature = np.reshape(rows, steps.shape) / 0.8
        values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
        return (vectors / np.maximum(np.abs(values), MIN_HYPERPARAMETER_CURVATURE)) @ vectors.T

    def _compute_marginal_gradient(self, hyperparameters: np.ndarray) -> np.ndarray:
        """Of the hyperparameters' log density, with the flat vector integrated out."""
        layout, prior = self.density.layout, self.density.evaluate_prior(hyperparameters)
        size, count = layout.dense_size, len(hyperparameters)
        covariance = np.linalg.inv(self.add_prior(prior.precision))
        dense = np.matvec(covariance, self.linear + (prior.precision * prior.mean)[:size])
        levels, total = self.compute_levels(dense, prior.precision)
        variances = np.hstack([np.diagonal(covariance, axis1=1, axis2=2), 1 / total])
        deviations = np.hstack([dense, levels]) - prior.mean
        slopes = (1 - prior.precision * (variances + deviations**2)).sum(axis=0) / 2
        gradient = prior.log_density_gradient + slopes[:size] @ prior.log_precision_jacobian
        gradient -= 2 * np.bincount(layout.prior.scale_index[size:], slopes[size:], count + 1)[:-1]
        if layout.prior.mean_index is not None:
            pulls = (prior.precision * deviations.sum(axis=0))[:size]
            gradient += np.bincount(layout.prior.mean_index, pulls, count + 1)[:-1]
        return gradient


class Mode(NamedTuple):
    approximation: Approximation
    point: np.ndarray
    hyperparameters: np.ndarray


def find_mode(
    density: Density, start: Mode | None = None, *, fix_hyperparameters: bool = False
) -> Mode:
    """Alternate Newton steps with the hyperparameters that best suit the approximation so far."""
    layout, approximation = density.layout, start and start.approximation
    point = start.point if start else np.zeros((density.model.species_count, layout.size))
    hyperparameters = start.hyperparameters if start else layout.hyperparameter_start
    prior = density.evaluate_prior(hyperparameters)
    point, gradient, gain = _search_line(density, point, 0 * point, prior)
    for iteration in range(MAX_HESSIANS):
        approximation = Approximation.from_points(
            density, point[None, None], hyperparameters, approximation
        ).recentre(point, gradient, prior.precision)
        total_gain = 0.0
        for step in range(STEPS_PER_HESSIAN):
            is_near = (iteration or start) and gain < layout.dense_size / 4
            if is_near and not fix_hyperparameters and not step % 2:
                hyperparameters = approximation.optimize_hyperparameters(hyperparameters)
                prior = density.evaluate_prior(hyperparameters)
            target = approximation.compute_mean(prior)
            point, gradient, gain = _search_line(density, point, target - point, prior)
            approximation = approximation.recentre(point, gradient, prior.precision)
            total_gain += gain
        if is_near and total_gain < NEGLIGIBLE_GAIN * (1 + 3 * len(hyperparameters)):
            break
    assert approximation is not None
    return Mode(approximation, point, hyperparameters)


def _search_line(
    density: Density, point: np.ndarray, step: np.ndarray, prior: PriorState
) -> tuple[np.ndarray, np.ndarray, float]:
    """Each species' best point along `step`, the likelihood's gradient there, and the top gain."""
    model, layout = density.model, density.layout
    own = [qualify(part, p.name) for part in model.observation for p in model.parameters[part]]
    index = layout.get_index(*own)
    index = index[index < layout.dense_size]
    length = np.abs(step[:, index] * density.column_scales[index]).max(axis=1, initial=1e-9)
    strides = np.r_[0, np.geomspace(2, 0.2, density.lane_count - 5), 0.1, 0.03, 0.01, 0.001]
    strides = strides[:, None] * np.minimum(MAX_OBSERVATION_STEP / length, 1)
    points = point + strides[..., None] * step
    values, gradients = density.evaluate_likelihood(points)
    heights = np.nan_to_num(values - (points - prior.mean) ** 2 @ prior.precision / 2, nan=-np.inf)
    best = heights.argmax(axis=0), np.arange(len(point))
    return points[best], gradients[best], float((heights[best] - heights[0]).max())


@partial(compile_function, static_count=1)
def _evaluate_prior(dense_size: int, prior: FlatPrior, unconstrained: jax.Array) -> tuple:
    def evaluate(unconstrained: jax.Array) -> tuple[tuple, jax.Array]:
        hyperparameters, log_density = prior.constrain_hyperparameters(unconstrained)
        dense, indexed = prior.compute_precision(hyperparameters, dense_size)
        return (jnp.log(dense), log_density), jnp.concatenate([dense, indexed])

    derivatives, precision = jax.jacfwd(evaluate, has_aux=True)(unconstrained)
    return precision, *derivatives


@partial(compile_function, static_count=1)
def _constrain(dense_size: int, prior: FlatPrior, points: jax.Array) -> tuple:
    def constrain(points: jax.Array) -> jax.Array:
        return prior.constrain(points[..., :dense_size], points[..., dense_size:].astype("f4"))

    return jax.jvp(constrain, (points,), (jnp.ones_like(points),))
