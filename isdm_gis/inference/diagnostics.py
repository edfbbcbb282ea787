"""Rank-normalised ESS and R-hat (Vehtari et al. 2021), and the convergence rule."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy.special import ndtri

from isdm_gis.core.parallel import map_parallel

MIN_TAIL_ESS = 200
MAX_R_HAT = 1.01
MAX_DIVERGENT_FRACTION = 0.005
# Stopping the moment that the rule holds would favour lucky estimates.
MARGIN = 1.2
VALUES_PER_BLOCK = 200_000
WORST_R_HAT = 99.0  # also for chains that never moved, as JSON has no infinity


@dataclass(frozen=True)
class Diagnostics:
    """One value a quantity. A quantity that never moved has an ESS of 0."""

    bulk_ess: np.ndarray
    tail_ess: np.ndarray
    r_hat: np.ndarray

    @classmethod
    def from_draws(cls, draws: np.ndarray, lanes_per_chain: int = 1) -> Self:
        """`draws` is (chain, draw, quantity). Each chain may join several lanes, end to end.

        R-hat is then nested (Margossian et al. 2024). It is the worse of two splits of each chain:
        into its first and last lanes, and into the early and late draws of all its lanes.
        """
        blocks = np.array_split(draws, draws.size // VALUES_PER_BLOCK + 1, axis=2)
        diagnose = partial(_diagnose, lanes_per_chain=lanes_per_chain)
        results = map_parallel(diagnose, [block for block in blocks if block.size])
        return cls(*np.concatenate(list(results), axis=1))


@dataclass(frozen=True)
class Convergence:
    """The worst values over all monitored quantities. The names are those of summary.json."""

    bulk_ess: float
    tail_ess: float
    r_hat: float
    divergent_share: float
    wanted_ess: int

    @classmethod
    def from_diagnostics(
        cls, diagnostics: Diagnostics, divergent_fraction: float, target_ess: int
    ) -> Self:
        worst = diagnostics.bulk_ess.min(), diagnostics.tail_ess.min(), diagnostics.r_hat.max()
        bulk_ess, tail_ess, r_hat = map(float, worst)
        return cls(bulk_ess, tail_ess, r_hat, divergent_fraction, target_ess)

    @property
    def is_met(self) -> bool:
        return not self.failures

    @property
    def diverges(self) -> bool:
        return self.divergent_share >= MAX_DIVERGENT_FRACTION

    @property
    def failures(self) -> list[str]:
        conditions = {
            f"bulk ESS is {self.bulk_ess:.0f}, under {self.wanted_ess}": (
                self.bulk_ess < self.wanted_ess
            ),
            f"tail ESS is {self.tail_ess:.0f}, under {MIN_TAIL_ESS}": self.tail_ess < MIN_TAIL_ESS,
            f"R-hat is {self.r_hat:.3f}, over {MAX_R_HAT}": self.r_hat > MAX_R_HAT,
            f"{self.divergent_share:.1%} of draws diverged": self.diverges,
        }
        return [failure for failure, holds in conditions.items() if holds]

    @property
    def shortfall(self) -> float:
        """About how many times longer the chains must be, to meet the rule with its margin."""
        return MARGIN * max(
            self.wanted_ess / max(self.bulk_ess, 1),
            MIN_TAIL_ESS / max(self.tail_ess, 1),
            (self.r_hat - 1) / (MAX_R_HAT - 1),
        )


def _diagnose(draws: np.ndarray, lanes_per_chain: int) -> np.ndarray:
    """From here on, arrays are (quantity, half of a chain, draw)."""
    chain_count, half = len(draws), draws.shape[1] // 2
    split = np.stack([draws[:, :half], draws[:, -half:]], axis=1).reshape(-1, half, draws.shape[2])
    split = split.transpose(2, 0, 1).copy()
    ordered = np.sort(split.reshape(len(split), -1), axis=1)
    lower, fraction = np.divmod(np.array([0.05, 0.5, 0.95]) * (ordered.shape[1] - 1), 1)
    below, above = ordered[:, lower.astype(int)], ordered[:, lower.astype(int) + 1]
    low, median, high = (below + fraction * (above - below)).T[..., None, None]
    scores = [_compute_normal_scores(split), _compute_normal_scores(np.abs(split - median))]
    if lanes_per_chain > 1:
        lanes = [values.reshape(len(split), chain_count, lanes_per_chain, -1) for values in scores]
        length = lanes[0].shape[-1] // 2
        scores += [
            np.concatenate([v[..., :length], v[..., -length:]], 1).reshape(*split.shape[:2], -1)
            for v in lanes
        ]
    with np.errstate(all="ignore"):
        r_hat = np.sqrt(np.max([np.divide(*_compute_variances(v)) for v in scores], axis=0))
        tail_ess = np.minimum(_compute_ess(split <= low), _compute_ess(split <= high))
        return np.array([_compute_ess(scores[0]), tail_ess, np.fmin(r_hat, WORST_R_HAT)])


def _compute_variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over all chains, and within one."""
    within = draws.var(axis=2, ddof=1).mean(axis=1)
    return within * (1 - 1 / draws.shape[2]) + draws.mean(axis=2).var(axis=1, ddof=1), within


def _compute_ess(draws: np.ndarray) -> np.ndarray:
    """By Geyer's initial monotone sequence. NumPyro's own would load JAX, and is slower."""
    length, count = draws.shape[2], draws[0].size
    values = draws.astype(np.float32)
    overall, within = (variance[:, None] for variance in _compute_variances(values))
    padded = min(n << (2 * length // n).bit_length() for n in (2, 3, 5))  # a fast length
    spectrum = np.fft.rfft(values - values.mean(axis=2, keepdims=True), padded)
    covariance = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded) / length
    correlation = 1 - (within - covariance[:, : length // 2 * 2]) / overall
    correlation[:, 0] = 1
    pairs = np.minimum.accumulate(correlation[:, ::2] + correlation[:, 1::2], axis=1)
    next_lag = 2 * (pairs[:, :-1] > 0).sum(axis=1)  # which Stan adds, for alternating chains
    time = 2 * pairs.clip(0).sum(axis=1, dtype=float) - 1
    time += correlation[np.arange(len(draws)), next_lag].clip(0)
    # Strongly alternating chains can estimate an autocorrelation time below zero.
    return np.where(overall[:, 0] > 0, count / time.clip(1 / np.log10(count)), 0)


def _compute_normal_scores(draws: np.ndarray) -> np.ndarray:
    values = draws.reshape(len(draws), -1)
    count = values.shape[1]
    score_of_twice_rank = ndtri((np.arange(2 * count + 1) / 2 + 1 / 8) / (count + 1 / 4))
    order = values.argsort(axis=1)
    # Rejected moves repeat a value, and ties share their mean rank.
    is_first = np.ones(values.shape, bool)
    is_first[:, 1:] = np.diff(np.take_along_axis(values, order, axis=1)) != 0
    starts = np.flatnonzero(is_first)
    lengths, scores = np.diff(starts, append=values.size), np.empty(values.shape, np.float32)
    ordered = score_of_twice_rank[2 * (starts % count) + lengths].repeat(lengths)
    np.put_along_axis(scores, order, ordered.reshape(values.shape), axis=1)
    return scores.reshape(draws.shape)
