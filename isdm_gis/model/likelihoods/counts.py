"""How counts, detections and presences depend on N, the number of individuals at a site."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from isdm_gis.core.errors import InputError
from isdm_gis.model import abundance
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.base import Inputs, Likelihood, draw_binomial
from isdm_gis.model.likelihoods.functions import (
    log_binomial_coefficient,
    log_binomial_kernel,
    log_gamma,
)
from isdm_gis.model.likelihoods.occupancy import DetectionModel
from isdm_gis.model.likelihoods.overlaps import add_overlap_ratios
from isdm_gis.model.likelihoods.point_process import PresenceOnly
from isdm_gis.model.likelihoods.series import Series, sum_series
from isdm_gis.model.parameters import Array
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ABUNDANCE, ModelSettings
from isdm_gis.model.terms.base import TermOptions

REFERENCE_INTERCEPT_SD = 0.01
INFINITE_COST = 16  # above the class of any finite sum


class CountLikelihood(Likelihood):
    """A record's outcome is a count where `is_counted`, and otherwise detections in its trials.

    `inputs["abundance"]` is log λ by site.
    """

    state: ClassVar[str] = ABUNDANCE

    def build_data(self, source: SourceData) -> Observations:
        counts = np.full(len(source.site), np.nan) if source.counts is None else source.counts
        is_counted = ~np.isnan(counts)
        return Observations.from_records(
            source.site,
            np.where(is_counted, counts, source.detections),
            trials=source.trials,
            is_counted=is_counted,
            uncounted_fraction=np.full(len(counts), source.uncounted_fraction),
        )

    @abstractmethod
    def compute_expected_counts(self, inputs: Inputs, data: Observations) -> np.ndarray:
        """The mean of each record's count in one trial."""

    @abstractmethod
    def draw_outcomes(
        self, inputs: Inputs, data: Observations, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """By record, a count, and the probability of a detection in one trial of the replicate."""

    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        mean = self.compute_expected_counts(inputs, data)
        detected = -np.expm1(abundance.compute_log_zero(mean, abundance.compute_alpha(inputs)))
        return data.records["trials"] * np.where(data.records["is_counted"], mean, detected)

    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        """Counts are withheld at random, as often as in the source, and their outcome is then 1."""
        counts, probability = self.draw_outcomes(inputs, data, rng)
        trials, fraction = data.records["trials"], data.records["uncounted_fraction"]
        if not fraction.any():
            return (counts * trials).astype(np.float32)
        is_withheld = rng.random(counts.shape, np.float32) < fraction
        detections = draw_binomial(trials, probability, rng)
        return np.where(is_withheld, detections, counts * trials).astype(np.float32)

    def compute_statistics(self, data: Observations) -> dict[str, np.ndarray]:
        if data.records["uncounted_fraction"].min() == 1:
            return super().compute_statistics(data)
        counts, visits = data.outcome.astype(float), data.sum_by_site(data.records["trials"])
        statistics = {
            "sites with a detection": (data.sites["total"] > 0).sum(axis=-1),
            "individuals counted": counts.sum(axis=-1),
            "in summed squared counts": (counts**2).sum(axis=-1),
        }
        if visits.max() > 1:
            totals = data.sum_by_site(counts)
            chi_squares = visits * data.sum_by_site(counts**2) / np.maximum(totals, 1) - totals
            statistics["in chi-square between visits"] = chi_squares.sum(axis=-1)
        return statistics

    def get_misfit_hint(self) -> str:
        return (
            'If abundance is Poisson, set abundance_distribution = "negative-binomial". Otherwise '
            "abundance or detection may lack a covariate or a random effect."
        )


class NMixture(DetectionModel, CountLikelihood):
    """A count is Binomial(N, p), and a trial detects the species with probability 1 - (1 - p)^N.

    The N individuals are thinned by Q, the probability that all visits miss one. Those left have
    the same family of distribution, which gives the closed forms. `Series` has the other sites.
    """

    kind: str = "n-mixture"

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return True

    def build_data(self, source: SourceData) -> Observations:
        return add_overlap_ratios(super().build_data(source))

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        return self._evaluate(inputs, data)[0]

    def log_constant(self, data: Observations) -> Array:
        series, xp = Series.from_data(data), data.outcome.__array_namespace__()
        start, trials = data.expand_to_records(series.start), data.records["trials"]
        choices = log_binomial_coefficient(xp.where(series.counts > 0, start, trials), data.outcome)
        return data.sum_by_site(choices) - log_gamma(series.start + 1)

    def find_truncated_sites(self, inputs: Inputs, data: Observations) -> np.ndarray:
        """Where the sum over N stops at its bound, with shape (draws, sites)."""
        return self._evaluate(inputs, data)[1]

    def to_relative(self, *, is_reference: bool) -> Likelihood:
        return RelativeCounts(is_reference=is_reference)

    def estimate_costs(self, data: Observations) -> np.ndarray:
        series = Series.from_data(data)
        return (
            np.ceil(np.log2(1 + series.start * series.is_needed))
            + INFINITE_COST * series.is_infinite
        )

    def compute_expected_counts(self, inputs: Inputs, data: Observations) -> np.ndarray:
        mean = abundance.compute_mean(inputs[ABUNDANCE])
        return data.expand_to_records(mean) * self.predict_detection(inputs)

    def draw_outcomes(
        self, inputs: Inputs, data: Observations, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        mean, alpha = abundance.compute_mean(inputs[ABUNDANCE]), abundance.compute_alpha(inputs)
        number = data.expand_to_records(abundance.draw_abundance(mean, alpha, rng))
        counts = rng.binomial(number, self.predict_detection(inputs))
        return counts, -np.expm1(number * self.compute_log_miss(inputs))

    def _evaluate(self, inputs: Inputs, data: Observations) -> tuple[Array, Array]:
        xp, series = inputs[ABUNDANCE].__array_namespace__(), Series.from_data(data)
        mean, alpha = abundance.compute_mean(inputs[ABUNDANCE]), abundance.compute_alpha(inputs)
        log_miss = self.compute_log_miss(inputs)
        log_q = data.sum_by_site(log_miss * (data.records["trials"] - series.detections))
        # The mean of the individuals that some visit finds, or of all in an infinite series.
        found = xp.where(series.is_infinite, mean, -mean * xp.expm1(log_q))
        log_rate = xp.log(mean) + log_q - abundance.compute_log_shrinkage(found, alpha)
        log_sum, is_truncated = sum_series(series, log_rate, alpha, log_miss)

        log_misses = data.sum_by_site(log_miss * series.detections)
        log_undetected = abundance.compute_log_zero(-xp.exp(log_rate) * xp.expm1(log_misses), alpha)
        is_single = (data.sum_by_site(series.detections) > 0) & ~series.is_needed
        log_detected = log_binomial_kernel(log_undetected, is_single, is_single * xp.float32(1))
        log_prob = (
            data.sum_by_site(log_binomial_kernel(log_miss, series.counts, 0))
            + abundance.compute_log_zero(found, alpha)
            + series.start * log_rate
            + abundance.compute_log_rising(series.start, alpha)
        )
        return log_prob + log_detected + log_sum, is_truncated


class PerfectCounts(CountLikelihood):
    """Each record or trial is a plot of its own. Its count is N, and its detection is N > 0."""

    kind: str = "perfect-counts"

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return source.settings.perfect

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        xp, alpha = inputs[ABUNDANCE].__array_namespace__(), abundance.compute_alpha(inputs)
        mean = self.compute_expected_counts(inputs, data)
        counts = data.outcome * data.records["is_counted"]
        log_zero = abundance.compute_log_zero(mean, alpha)
        return data.sum_by_site(
            log_binomial_kernel(log_zero, data.outcome - counts, data.records["trials"])
            + counts * (xp.log(mean) - abundance.compute_log_shrinkage(mean, alpha))
            + abundance.compute_log_rising(counts, alpha)
        )

    def log_constant(self, data: Observations) -> Array:
        counts = data.outcome * data.records["is_counted"]
        choices = log_binomial_coefficient(data.records["trials"], data.outcome - counts)
        return data.sum_by_site(choices - log_gamma(counts + 1))

    def compute_expected_counts(self, inputs: Inputs, data: Observations) -> np.ndarray:
        return data.expand_to_records(abundance.compute_mean(inputs[ABUNDANCE]))

    def draw_outcomes(
        self, inputs: Inputs, data: Observations, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        mean, alpha = self.compute_expected_counts(inputs, data), abundance.compute_alpha(inputs)
        occupancy = -np.expm1(abundance.compute_log_zero(mean, alpha))
        return abundance.draw_abundance(mean, alpha, rng), occupancy

    def separates_detection(self, source: SourceData) -> bool:
        return True


class RelativeCounts(PerfectCounts):
    """Single visits that identify only λp. The predictor is log p, up to a constant.

    With logit p, the posterior would be a curved ridge that only the priors bound. The intercept of
    the source that `is_reference` is held near 0, so that λ is its count on an average visit.
    """

    kind: str = "relative-counts"
    is_reference: bool = False
    has_detection_probability: ClassVar[bool] = False

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return False

    def validate_data(self, source: SourceData) -> None:
        if names := source.settings.effort:
            terms = " + ".join(f"log1p({name})" for name in names)
            raise InputError(
                "model.abundance does not take 'effort' for single visits whose detection no "
                f'other source identifies. Replace it with detection = "{terms}".'
            )
        if super(PerfectCounts, self).separates_detection(source):
            raise InputError(f"the likelihood '{self.kind}' does not take repeat visits or trials.")

    def fit_predictor(self, source: SourceData, options: TermOptions) -> LinearPredictor | None:
        predictor = super().fit_predictor(source, options)
        if predictor and self.is_reference:
            return predictor.replace_intercept_sd(REFERENCE_INTERCEPT_SD)
        return predictor

    def compute_expected_counts(self, inputs: Inputs, data: Observations) -> np.ndarray:
        log_mean = data.expand_to_records(inputs[ABUNDANCE]) + inputs.get("detection", 0)
        return abundance.compute_mean(log_mean)

    def separates_detection(self, source: SourceData) -> bool:
        return False


class AbundancePresences(PresenceOnly):
    """counts ~ Poisson(exposure × λ × exp(bias))"""

    kind: str = "abundance-presence-only"
    state: ClassVar[str] = ABUNDANCE

    def compute_intensity(self, inputs: Inputs) -> Array:
        return abundance.compute_mean(inputs[ABUNDANCE])
