"""Coordinates in which the hyperparameters' posterior is close to a standard normal.

The log of an SD that scales many entries has a long lower tail, and a wall above its median. It is
therefore warped through a softplus, whose `knee` says how much of it moves linearly in the SD.
"""

from typing import NamedTuple

import numpy as np

from isdm_gis.model.parameters import Array

NO_WARP = -12.0
KNEES = np.array([NO_WARP, -1, 0, 1, 2, 3])
KNEE_PENALTY = 0.03  # in log density a draw, for leaving the present knee


class HyperSpace(NamedTuple):
    """hyperparameters = centre + warp(location + axes @ position)"""

    centre: np.ndarray
    knee: np.ndarray
    location: np.ndarray
    axes: np.ndarray
    scale: np.ndarray  # of the features

    @classmethod
    def from_moments(cls, centre: np.ndarray, spread: np.ndarray, knee: np.ndarray) -> HyperSpace:
        scale = np.sqrt(spread.diagonal()).clip(max=1)
        return cls(centre, knee, 0 * centre, np.linalg.cholesky(spread), scale)

    def fit(self, draws: np.ndarray) -> HyperSpace:
        """With the knees, mean and covariance that suit `draws`, and the same features."""
        scores = []
        for knee in KNEES:
            offsets = _unwarp(draws - self.centre, knee)
            log_slopes = _warp(offsets, knee + 0 * offsets)[1].mean(axis=0)
            penalty = KNEE_PENALTY * (knee != self.knee)
            scores.append(-np.log(offsets.std(axis=0) + 1e-9) - log_slopes - penalty)
        knees = KNEES[np.argmax(scores, axis=0)]
        offsets = _unwarp(draws - self.centre, knees)
        location = offsets.mean(axis=0)
        spread = (offsets - location).T @ (offsets - location) / len(draws)
        # Few draws overstate correlations.
        weight = min(0.1 + 4 * len(knees) / len(draws), 1)
        spread = (1 - weight) * spread + np.diag(weight * spread.diagonal() + 1e-4)
        return self._replace(knee=knees, location=location, axes=np.linalg.cholesky(spread))

    def transform(self, position: Array) -> tuple[Array, Array]:
        """The unconstrained hyperparameters, and the log Jacobian up to a constant."""
        shifts, log_slopes = _warp(self.location + position @ self.axes.T, self.knee)
        return self.centre + shifts, log_slopes.sum(axis=-1)

    def whiten(self, hyperparameters: np.ndarray) -> np.ndarray:
        offsets = _unwarp(hyperparameters - self.centre, self.knee) - self.location
        return np.linalg.solve(self.axes, offsets.T).T

    def compute_features(self, hyperparameters: Array) -> Array:
        """A constant and two smooth functions of each, which level off as an SD nears 0."""
        xp = hyperparameters.__array_namespace__()
        ratio = xp.exp(xp.minimum(hyperparameters - self.centre, 10))
        scaled = 3 * (ratio - 1) / (ratio + 2) / self.scale
        columns = [xp.ones((len(scaled), 1)), scaled, 2 * xp.sqrt(2 + scaled**2) - 3.4]
        return xp.concatenate(columns, axis=1).astype("f4")


def _warp(offsets: Array, knee: Array) -> tuple[Array, Array]:
    """A map with value 0 and slope 1 at 0, and the log of its slope."""
    xp = offsets.__array_namespace__()
    base = xp.logaddexp(knee, 0)
    rate = base * (1 + xp.exp(-knee))
    argument = knee + rate * offsets
    softplus = xp.logaddexp(argument, 0)
    return xp.log(softplus / base), xp.log(rate / softplus) + argument - softplus


def _unwarp(shifts: np.ndarray, knee: Array) -> np.ndarray:
    base = np.logaddexp(knee, 0)
    softplus = base * np.exp(shifts)
    return (softplus + np.log(-np.expm1(-softplus)) - knee) / (base * (1 + np.exp(-knee)))
