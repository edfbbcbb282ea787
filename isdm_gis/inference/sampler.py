"""Sampling to the convergence rule, extending and retuning as the draws demand."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from isdm_gis.core.parallel import get_cpu_count
from isdm_gis.core.progress import ProgressTask, track_progress
from isdm_gis.inference.diagnostics import Convergence, Diagnostics
from isdm_gis.inference.hmc import QUARTER_TURN, Chains, SamplerStatistics
from isdm_gis.inference.hyperspace import NO_WARP, HyperSpace
from isdm_gis.inference.laplace import LANE_COUNT, Approximation, Density, find_mode
from isdm_gis.inference.preconditioner import Preconditioner
from isdm_gis.inference.runtime import enable_compile_cache, limit_blas_threads
from isdm_gis.inference.settings import MIN_BULK_ESS, SamplingSettings
from isdm_gis.inference.surrogate import build_surrogate
from isdm_gis.model.joint import JointModel
from isdm_gis.model.likelihoods.constraints import Imputations

GPU_LANE_COUNT, MAX_LANE_COUNT = 64, 160
EFFECTIVE_DRAWS_PER_LANE = 125
MIN_THREADED_VALUES = 200_000  # of the designs; below it, threads only contend
MIN_WARPED_ENTRIES = 20
DISPERSION = 2.0  # of the chains' starts, in posterior SDs
WARM_UP_TRANSITIONS, REFINING_TRANSITIONS = 8, 12
FIRST_DRAWS = 640
MAX_REFUSED_FRACTION = 0.15
MAX_RETUNES = 6
MAX_GOOD_AUTOCORRELATION = 5.0  # draws for each effective one
STORED_PER_EFFECTIVE_DRAW = 8
MIN_STORED_DRAWS, MAX_STORED_BYTES = 1400, 250e6

MIN_IMPUTATIONS, DRAWS_PER_IMPUTATION = 400, 4
SETTLING_TIMES = 3  # autocorrelation times, which leave e⁻⁶ of any offset at the start
MAX_DRAWS_PER_EFFECTIVE = 20

# From draws by name, with shape (chain, draw, species, size), to blocks of (chain, draw, quantity).
# Later blocks are requested only while the earlier ones meet the convergence rule.
type Monitor = Callable[[Mapping[str, np.ndarray]], Iterable[np.ndarray]]


@dataclass(frozen=True)
class Posterior:
    """Draws by name, as (chain, draw, species, size), or (chain, draw) for hyperparameters.

    Each chain joins, one after another, the lanes that began at one dispersed start.
    """

    draws: Mapping[str, np.ndarray]
    is_divergent: np.ndarray
    convergence: Convergence
    statistics: SamplerStatistics
    retunes: int
    imputations: int = 0


class _Draw(NamedTuple):
    values: np.ndarray
    hyperparameters: np.ndarray
    is_divergent: np.ndarray


def sample(
    model: JointModel,
    monitor: Monitor,
    settings: SamplingSettings,
    seed: int,
    imputations: Sequence[Imputations] = (),
) -> Posterior:
    """Draw until the quantities of `monitor` meet the convergence rule, or until the limit."""
    enable_compile_cache()
    min_lanes = LANE_COUNT if jax.default_backend() == "cpu" else GPU_LANE_COUNT
    # A tiny model's time goes on calls, which more lanes share. Each lane stays long.
    min_lanes = max(min_lanes, min(settings.ess // EFFECTIVE_DRAWS_PER_LANE, MAX_LANE_COUNT))
    lane_count = settings.chains * 2 * -(-min_lanes // (2 * settings.chains))
    designs = [design for component in model.components for design in component.designs.values()]
    size = sum(d.matrix.size + (0 if d.sparse is None else 8 * d.sparse.nnz) for d in designs)
    with limit_blas_threads(), ThreadPoolExecutor(get_cpu_count()) as threads:
        with track_progress("Finding the mode"):
            density = Density.from_model(model, lane_count)
            if size * model.species_count > MIN_THREADED_VALUES:
                density = replace(density, likelihood=replace(density.likelihood, map=threads.map))
            run = _Run(Chains(density, np.random.default_rng(seed)), monitor, settings)
            run.start_at_mode()
        # One imputation's draws only show that the chains converge; the pool supplies the ESS.
        with track_progress("Sampling", FIRST_DRAWS) as progress:
            posterior = run.sample(MIN_BULK_ESS if imputations else settings.ess, progress)
        if not imputations or not posterior.convergence.is_met:
            return posterior
        with track_progress("Pooling imputations", MIN_IMPUTATIONS) as progress:
            return run.pool_imputations(imputations, posterior.convergence, progress)


@dataclass
class _Run:
    chains: Chains
    monitor: Monitor
    settings: SamplingSettings
    transition_count: int = 0  # after warm-up, under any tuning
    retunes: int = 0
    autocorrelation_time: float = 1.0
    surrogate_variance: float = 0.008  # of its error in log density
    approximation: Approximation = field(init=False)

    @property
    def lane_count(self) -> int:
        return self.chains.density.lane_count

    @property
    def transitions_left(self) -> int:
        return max(self.settings.draw_limit // self.lane_count, 2) - self.transition_count

    def start_at_mode(self) -> None:
        density, rng, start_count = self.chains.density, self.chains.rng, self.settings.chains
        self.approximation, point, centre = find_mode(density)
        spread = self.approximation.compute_hyperparameter_covariance(centre)
        entry_counts = np.bincount(density.layout.prior.scale_index, minlength=len(centre))
        is_warped = entry_counts[: len(centre)] * len(point) >= MIN_WARPED_ENTRIES
        hyperspace = HyperSpace.from_moments(centre, spread, np.where(is_warped, 1.0, NO_WARP))
        starts = rng.standard_normal((start_count, *point.shape))
        starts[..., : density.layout.dense_size] *= DISPERSION
        offsets = rng.uniform(-1, 1, (start_count, len(centre)))
        starts = np.hstack([starts.reshape(start_count, -1), offsets], dtype=np.float32)
        root = self.approximation.compute_covariance_root(density.evaluate_prior(centre).precision)
        points = np.tile(point, (self.lane_count, 1, 1))
        points[..., : root.shape[1]] += np.matvec(
            root, rng.standard_normal((len(points), *root.shape[:2]))
        )
        self.chains.surrogate = build_surrogate(density, points, root, self.surrogate_variance, rng)
        self.chains.restart(
            Preconditioner.from_approximation(self.approximation, hyperspace),
            starts.repeat(self.lane_count // start_count, axis=0),
        )

    def sample(self, target_ess: int, progress: ProgressTask) -> Posterior:
        chains, layout = self.chains, self.chains.density.layout
        self._warm_up()
        while True:
            draws, convergence = self._draw_until_met_or_stalled(target_ess, progress)
            if convergence.is_met or self.transitions_left <= 0:
                return self._collect(draws, convergence)
            self.retunes += 1
            # What slows indexed terms is mostly their SDs, which a new Hessian does not help.
            is_rebuilt = (self.retunes + (layout.size > layout.dense_size)) % 2
            if convergence.diverges:
                chains.max_step_size = 0.7 * chains.step_size
            elif self.retunes > 1 or not is_rebuilt:
                growth = float(np.clip(np.sqrt(self.autocorrelation_time / 3), 1, 2))
                chains.trajectory_length = min(chains.trajectory_length * growth, 8 * QUARTER_TURN)
            if is_rebuilt:
                self._rebuild_space()
                self._warm_up()
            else:
                self._refine_space()

    def _warm_up(self) -> None:
        self.chains.warm_up(WARM_UP_TRANSITIONS)
        if self.chains.density.layout.hyperparameter_names:
            for _ in range(REFINING_TRANSITIONS * (1 + (self.retunes > 0))):
                self.chains.advance()
                self.chains.record()
            self._refine_space()

    def _refine_space(self) -> None:
        self.chains.refine()
        self.chains.warm_up(WARM_UP_TRANSITIONS // 2, first=WARM_UP_TRANSITIONS // 2)

    def pool_imputations(
        self, imputations: Sequence[Imputations], first: Convergence, progress: ProgressTask
    ) -> Posterior:
        """Each lane works through imputations of its own, which stay fixed while it samples."""
        chains, lane_count, ess = self.chains, self.lane_count, self.settings.ess
        layout, model = chains.density.layout, chains.density.model
        index = layout.get_index(*model.coefficient_names)
        stride = max(round(self.autocorrelation_time), 1)
        settling = int(np.ceil(SETTLING_TIMES * self.autocorrelation_time))
        max_count = MAX_DRAWS_PER_EFFECTIVE * ess // DRAWS_PER_IMPUTATION
        count, restarts = max(MIN_IMPUTATIONS, ess // DRAWS_PER_IMPUTATION), 0
        draws: list[_Draw] = []
        while True:
            while (done := len(draws) * lane_count // DRAWS_PER_IMPUTATION) < count:
                progress.update(done, count)
                tilt = np.zeros((lane_count, 1, layout.dense_size))
                tilt[:, 0, index] = sum(i.draw_tilts(lane_count, chains.rng) for i in imputations)
                chains.set_tilt(tilt)
                draws += map(self._advance, [settling] + [stride] * (DRAWS_PER_IMPUTATION - 1))
            convergence = self._diagnose(draws, ess)
            if convergence.diverges and restarts < MAX_RETUNES:
                # The step was tuned on one imputation, and others have tighter corners.
                chains.step_size, chains.statistics = 0.6 * chains.step_size, SamplerStatistics()
                draws, restarts = [], restarts + 1
            elif convergence.shortfall <= 1 or convergence.diverges or count >= max_count:
                convergence = replace(convergence, r_hat=max(convergence.r_hat, first.r_hat))
                return replace(self._collect(draws, convergence), imputations=done)
            else:
                count = min(int(done * np.clip(convergence.shortfall, 1.15, 3)), max_count)

    def _draw_until_met_or_stalled(
        self, target_ess: int, progress: ProgressTask
    ) -> tuple[list[_Draw], Convergence]:
        """New draws under one tuning. Long chains are thinned, to bound memory and map time."""
        affordable = max(
            MAX_STORED_BYTES / self.chains.point.values[0].nbytes,
            MIN_STORED_DRAWS * target_ess / MIN_BULK_ESS,
        )
        max_stored = max(
            min(STORED_PER_EFFECTIVE_DRAW * target_ess, affordable) // self.lane_count, 32
        )
        draws, stride = self._draw(max(FIRST_DRAWS // self.lane_count, 16), progress), 1
        while True:
            convergence = self._diagnose(draws, target_ess)
            draw_count = self.lane_count * len(draws) * stride
            self.autocorrelation_time = draw_count / max(convergence.bulk_ess, 1)
            # A new tuning discards these draws, so it must be worth it and leave room for more.
            is_slow = self.autocorrelation_time > MAX_GOOD_AUTOCORRELATION * (1 + self.retunes / 2)
            is_stalled = convergence.diverges or (is_slow and convergence.shortfall > 3)
            can_retune = (
                self.retunes < MAX_RETUNES and self.transitions_left > self.transition_count
            )
            if convergence.is_met and convergence.shortfall <= 1:
                return draws, convergence
            if self.transitions_left <= 0 or (is_stalled and can_retune):
                return draws, convergence
            length = int(len(draws) * np.clip(0.9 * convergence.shortfall, 1.25, 2.5))
            while length > max_stored:
                draws, length, stride = draws[::-2][::-1], length // 2, 2 * stride
            draws += self._draw(max(length - len(draws), 1), progress, stride)

    def _draw(self, count: int, progress: ProgressTask, stride: int = 1) -> list[_Draw]:
        count, draws = min(count, -(-self.transitions_left // stride)), []
        total = self.transition_count + count * stride
        for _ in range(count):
            draws.append(self._advance(stride))
            self.transition_count += stride
            progress.update(self.transition_count * self.lane_count, total * self.lane_count)
        return draws

    def _advance(self, stride: int) -> _Draw:
        # Checking a surrogate costs more than a transition on it.
        is_divergent = self.chains.draw(stride * (1 + bool(self.chains.surrogate)))
        point = self.chains.point
        self.chains.record()
        return _Draw(point.values, point.hyperparameters, is_divergent)

    def _rebuild_space(self) -> None:
        """Reshape the space around the chains, which know of skew that the mode does not."""
        chains, density = self.chains, self.chains.density
        # A batch of states costs a gradient a dense entry. Spend half of what the draws did.
        affordable = chains.statistics.gradients // self.lane_count // density.layout.dense_size
        states, gradient = [], np.zeros(chains.point.values.shape[1:])
        for _ in range(6):
            chains.draw(1)
            states.append(chains.state.values)
            gradient += density.evaluate_likelihood(states[-1])[1].mean(axis=0) / 6
        history = np.concatenate(chains.history)
        centre, previous = np.median(history, axis=0), chains.preconditioner.hyperspace
        hyperspace = previous._replace(centre=centre, scale=history.std(axis=0).clip(0.01, 1))
        points = np.array(states[-np.clip(affordable // 2, 1, 6) :])
        precision = density.evaluate_prior(centre).precision
        if chains.surrogate:
            if chains.statistics.refusals > MAX_REFUSED_FRACTION * chains.statistics.checks:
                self.surrogate_variance /= 3
            root = self.approximation.compute_covariance_root(precision)
            chains.surrogate = build_surrogate(
                density, states[-1], root, self.surrogate_variance, chains.rng
            )
        cheapest = replace(density, likelihood=chains.surrogate) if chains.surrogate else density  # type: ignore[arg-type]
        self.approximation = Approximation.from_points(
            cheapest, points, centre, self.approximation
        ).recentre(np.mean(states, axis=(0, 1)), gradient, precision)
        preconditioner = Preconditioner.from_approximation(
            self.approximation, hyperspace.fit(history)
        )
        chains.restart(preconditioner, preconditioner.whiten(self.approximation, chains.state))

    def _stack(self, draws: list[_Draw]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        values, hyperparameters, is_divergent = (
            np.stack(column, axis=1).reshape(
                self.settings.chains,
                len(draws) * self.lane_count // self.settings.chains,
                *column[0].shape[1:],
            )
            for column in zip(*draws, strict=True)
        )
        return self.chains.density.layout.unflatten(values, hyperparameters), is_divergent

    def _diagnose(self, draws: list[_Draw], target_ess: int) -> Convergence:
        blocks, divergent_fraction = [], self.chains.statistics.divergent_fraction
        for quantities in self.monitor(self._stack(draws)[0]):
            lanes_per_chain = self.lane_count // self.settings.chains
            blocks.append(astuple(Diagnostics.from_draws(quantities, lanes_per_chain)))
            diagnostics = Diagnostics(*np.hstack(blocks))
            convergence = Convergence.from_diagnostics(diagnostics, divergent_fraction, target_ess)
            if not convergence.is_met:
                break
        return convergence

    def _collect(self, draws: list[_Draw], convergence: Convergence) -> Posterior:
        return Posterior(*self._stack(draws), convergence, self.chains.statistics, self.retunes)
