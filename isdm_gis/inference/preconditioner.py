"""The space that the chains move in, where the posterior is close to a standard normal.

Each dense term is rotated so that its prior and its marginal information are both diagonal. Its
coefficients' means and SDs are then known functions of the hyperparameters, which removes the
funnel. Indexed terms are scaled level by level, with a low-rank correction for what the dense block
can absorb, and the dense block follows them by regression. Their cost therefore grows with the
levels and not with their square.

The map is invertible and its Jacobian
is counted, so a poor approximation makes sampling slower but never wrong.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from isdm_gis.inference.hyperspace import HyperSpace
from isdm_gis.inference.laplace import Approximation
from isdm_gis.inference.layout import FlatPrior
from isdm_gis.inference.runtime import compile_function
from isdm_gis.model.parameters import Array

STRETCHED_DIRECTIONS = 16
RIDGE_DRAWS = 10.0
GROWTH_DAMPING, MAX_MEAN_SQUARE = 0.7, 6.0


class State(NamedTuple):
    """Each chain's flat vector and hyperparameters, unconstrained or as the model has them."""

    values: np.ndarray  # (chain, species, entry)
    hyperparameters: np.ndarray  # (chain, hyperparameter)


class Preconditioner(NamedTuple):
    """A position has each species' flat vector in turn, and then the hyperparameters."""

    hyperspace: HyperSpace
    drift: np.ndarray  # (feature, species × entry): what the approximation misses of the mean
    blocks: np.ndarray  # (block, species × entry): 1 where an entry belongs to a block
    growth: np.ndarray  # (feature, block): likewise, of the log of its SD
    mixing: np.ndarray  # from the prior precisions of dense entries to those of rotated ones
    information: np.ndarray  # about each rotated entry, in units of its prior precision
    linear: np.ndarray
    response: np.ndarray  # how `linear` moves with a tilt of the log density
    mean_response: np.ndarray | None  # and, negated, with a community's means
    correlation: np.ndarray  # a Cholesky factor, for what the terms share
    axes: np.ndarray
    level_information: np.ndarray
    level_linear: np.ndarray
    level_directions: np.ndarray  # (species, direction, level), orthonormal
    level_stretch: np.ndarray  # along each direction, less 1
    cross: np.ndarray  # (species, dense entry, level)

    @classmethod
    def from_approximation(
        cls, approximation: Approximation, hyperspace: HyperSpace
    ) -> Preconditioner:
        centre = hyperspace.centre
        layout = approximation.density.layout
        state, size = approximation.density.evaluate_prior(centre), layout.dense_size
        prior, level_prior = np.split(state.precision, [size])
        mean, level_mean = np.split(approximation.compute_mean(state), [size], axis=1)
        marginal, cross = approximation.add_prior(prior), approximation.cross
        level_total = approximation.level_information + level_prior
        loadings = approximation.regression * np.sqrt(level_total, dtype=np.float32)[..., None]
        loadings = loadings @ np.linalg.inv(np.linalg.cholesky(marginal)).mT.astype(np.float32)
        variances, vectors = np.linalg.eigh(loadings.mT @ loadings)
        variances = variances[:, -STRETCHED_DIRECTIONS:]
        directions = (loadings @ vectors[..., -STRETCHED_DIRECTIONS:]).mT
        variances = np.where(variances > 1e-3, variances, 0)
        directions = directions / np.sqrt(variances + (variances == 0))[..., None]

        absorbed = cross.mT.astype(float) @ approximation.regression
        precision = marginal + (absorbed + absorbed.mT) / 2
        covariance, root_prior = np.linalg.inv(precision), np.sqrt(prior)
        rotation, mixing = np.zeros((2, *precision.shape))
        information, is_free = np.ones(precision.shape[:2]), np.ones(len(prior), bool)
        for group in layout.shrinkage_groups:
            block, root = (slice(None), *np.ix_(group, group)), root_prior[group]
            shrinkage, vectors = np.linalg.eigh(covariance[block] * np.outer(root, root))
            rotation[block], mixing[block] = vectors.mT * root, (vectors.mT / root) ** 2
            information[:, group], is_free[group] = np.maximum(1 / shrinkage - 1, 0), False
        # The other entries follow the shrunken ones, and are whitened given them.
        factor = np.linalg.cholesky(precision[:, is_free][..., is_free])
        rotation[:, is_free] = np.linalg.solve(factor, precision[:, is_free])

        total = (information + mixing @ prior)[..., None]
        scaled, response = rotation * np.sqrt(total), total * (rotation @ covariance)
        linear = np.matvec(precision, mean) + np.vecmat(level_mean, cross)
        linear -= prior * state.mean[:size]
        has_mean = layout.prior.mean_index is not None
        return cls(
            mean_response=response @ (precision - np.diag(prior)) if has_mean else None,
            hyperspace=hyperspace,
            blocks=np.tile(layout.scale_blocks, len(mean)),
            growth=np.zeros((1 + 2 * len(centre), len(layout.scale_blocks)), np.float32),
            drift=np.zeros((1 + 2 * len(centre), len(mean) * layout.size), np.float32),
            mixing=mixing,
            information=information,
            linear=np.matvec(response, linear),
            response=response,
            correlation=np.linalg.cholesky(scaled @ covariance @ scaled.mT),
            axes=np.linalg.inv(rotation),
            level_information=approximation.level_information.astype(np.float32),
            level_linear=(level_mean * level_total).astype(np.float32),
            level_directions=np.ascontiguousarray(directions),
            level_stretch=np.sqrt(1 + variances) - 1,
            cross=np.ascontiguousarray(cross.mT),
        )

    def correct(self, flat: Array, features: Array) -> tuple[Array, Array]:
        """The position that the approximation takes, and terms of its log Jacobian."""
        if not len(self.blocks):
            return flat + features @ self.drift, 0 * flat[:, :1]
        xp, growth = flat.__array_namespace__(), features @ self.growth
        slopes = 1 + xp.expm1(growth) @ self.blocks
        return flat * slopes + features @ self.drift, growth * self.blocks.sum(axis=1)

    def measure(self, position: np.ndarray, force: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `refine` needs of some draws.

        First, their features times their forces, summed. Given the hyperparameters, the force has
        the position's mean and far less than its variance, so few draws suffice. Second, as
        (2, draw, block), the mean squares of the position and of the log density's gradient.
        """
        flat, whitened = np.split(position, [self.drift.shape[1]], axis=1)
        features = self.hyperspace.compute_features(self.hyperspace.transform(whitened)[0])
        force = force[:, : flat.shape[1]]
        squares = np.array([flat, force - flat]) ** 2 @ self.blocks.T / self.blocks.sum(axis=1)
        return features.T @ force, squares

    def refine(
        self, history: np.ndarray, products: np.ndarray, squares: np.ndarray, position: np.ndarray
    ) -> tuple[Preconditioner, np.ndarray]:
        """Fitted to draws, and `position` in the new space.

        `history` has the draws' hyperparameters, and the next two arguments their `measure`. A
        block's variance becomes the geometric mean of its own and the inverse of its gradient's
        (Seyboldt et al., nutpie).
        """
        features = self.hyperspace.compute_features(history)
        gram = features.T.astype(float) @ features + RIDGE_DRAWS * np.eye(features.shape[1])
        inverse = np.linalg.inv(gram).astype(np.float32)
        drift = inverse @ products
        # The drift removes the mean, which therefore must not count as variance.
        explained = [np.vecdot(features @ ((drift * b) @ drift.T), features) for b in self.blocks]
        explained = np.reshape(explained, (-1, len(features))).T / self.blocks.sum(axis=1)
        variances = np.array([squares[0] - explained, squares[1]])
        means = np.maximum(variances.mean(axis=1), 0.1 / squares[1].mean(axis=0))
        ratios = (variances / means[:, None]).clip(-MAX_MEAN_SQUARE, MAX_MEAN_SQUARE)
        growth = GROWTH_DAMPING * inverse @ features.T @ (ratios[0] - ratios[1]) / 4
        growth[0] += np.log(means[0] / means[1]) / 4
        scales = 1 + np.expm1(features.mean(axis=0) @ self.growth) @ self.blocks
        refined = self._replace(
            drift=self.drift + drift * scales,
            growth=(self.growth + growth).astype(np.float32),
            hyperspace=self.hyperspace.fit(history),
        )
        flat, whitened = np.split(position, [self.drift.shape[1]], axis=1)
        current = self.hyperspace.transform(whitened)[0]
        features = self.hyperspace.compute_features(current)
        origin, unit = (refined.correct(0 * flat + end, features)[0] for end in (0, 1))
        flat = (self.correct(flat, features)[0] - origin) / (unit - origin)
        return refined, np.hstack([flat, refined.hyperspace.whiten(current)], dtype=np.float32)

    def whiten(self, approximation: Approximation, state: State) -> np.ndarray:
        """The position of an unconstrained `state`, before any tilt or refinement."""
        size, evaluate_prior = self.linear.shape[1], approximation.density.evaluate_prior
        prior = np.array([evaluate_prior(row).precision for row in state.hyperparameters])[:, None]
        dense, levels = np.split(state.values, [size], axis=-1)
        total = self.information + np.matvec(self.mixing, prior[..., :size])
        linear = self.linear - np.matvec(self.response, np.matvec(self.cross, levels))
        if self.mean_response is not None:
            mean = approximation.density.layout.prior.compute_mean(state.hyperparameters[:, None])
            dense, linear = dense - mean, linear - np.matvec(self.mean_response, mean)
        rotated = np.matvec(np.linalg.inv(self.axes), dense)
        noise = np.matvec(np.linalg.inv(self.correlation), (rotated * total - linear) / total**0.5)
        total, directions = self.level_information + prior[..., size:], self.level_directions
        level_noise = (levels * total - self.level_linear) / total**0.5
        excess = np.matvec(directions, level_noise) * self.level_stretch / (1 + self.level_stretch)
        flat = np.concatenate([noise, level_noise - np.vecmat(excess, directions)], axis=-1)
        offset = self.hyperspace.whiten(state.hyperparameters)
        return np.hstack([flat.reshape(len(flat), -1), offset], dtype=np.float32)


def _transform(
    space: Preconditioner, prior: FlatPrior, tilt: jax.Array | None, position: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], tuple]:
    def multiply(matrix: np.ndarray, vectors: jax.Array) -> jax.Array:
        return jnp.einsum("sij,csj->csi", matrix, vectors)

    species_count, size = space.linear.shape
    flat, whitened = jnp.split(position, [space.drift.shape[1]], axis=1)
    unconstrained, log_jacobian = space.hyperspace.transform(whitened.astype(float))
    flat, log_slopes = space.correct(flat, space.hyperspace.compute_features(unconstrained))
    noise, level_noise = jnp.split(flat.reshape(len(flat), species_count, -1), [size], axis=-1)
    hyperparameters, log_density = prior.constrain_hyperparameters(unconstrained)
    log_density += log_jacobian + log_slopes.astype(float).sum(axis=1)
    precision, level_precision = prior.compute_precision(hyperparameters[:, None], size)

    levels, shift = level_noise, tilt
    if level_noise.size:
        excess = space.level_stretch * multiply(space.level_directions, level_noise)
        level_noise += jnp.einsum("sji,csj->csi", space.level_directions, excess)
        sd = jax.lax.rsqrt(space.level_information + level_precision)
        levels = sd * (sd * space.level_linear + level_noise)
        terms = jnp.log(level_precision * sd**2) - level_precision * levels**2
        log_density += terms.astype(float).sum(axis=(1, 2)) / 2
        shift = (0 if tilt is None else tilt) - multiply(space.cross, levels).astype(float)

    linear = space.linear if shift is None else space.linear + multiply(space.response, shift)
    mean = prior.compute_mean(hyperparameters[:, None])
    if space.mean_response is not None:
        linear -= jnp.einsum("sij,cj->csi", space.mean_response, mean[:, 0])
    total = space.information + jnp.einsum("sij,cj->csi", space.mixing, precision[:, 0])
    sd, noise = jax.lax.rsqrt(total), multiply(space.correlation, noise.astype(float))
    deviation = multiply(space.axes, sd * (sd * linear + noise))
    dense, terms = mean + deviation, (jnp.log(precision / total) - precision * deviation**2) / 2
    log_density += (terms if tilt is None else terms + tilt * dense).sum(axis=(1, 2))
    return (prior.constrain(dense, levels), log_density), (hyperparameters, dense, unconstrained)


@compile_function
def transform(
    space: Preconditioner, prior: FlatPrior, tilt: jax.Array | None, position: jax.Array
) -> tuple[jax.Array, ...]:
    """The model's parameters and hyperparameters, and the dense block and they unconstrained."""
    (values, _), others = _transform(space, prior, tilt, position)
    return values, *others


@compile_function
def pull_back(
    space: Preconditioner,
    prior: FlatPrior,
    tilt: jax.Array | None,
    position: jax.Array,
    likelihood_gradient: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The log density less the log-likelihood, and the gradient of the whole by the position.

    Both are relative to a standard normal.
    """
    (_, log_density), pull = jax.vjp(lambda z: _transform(space, prior, tilt, z)[0], position)
    (gradient,) = pull((likelihood_gradient, jnp.ones_like(log_density)))
    return log_density + (position.astype(float) ** 2).sum(axis=1) / 2, gradient + position
