"""Records with no absences, counted in each cell of the grid."""

from typing import ClassVar

import numpy as np

from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.base import Inputs, Likelihood
from isdm_gis.model.likelihoods.functions import log_gamma, softplus
from isdm_gis.model.parameters import Array
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ModelSettings
from isdm_gis.model.terms.base import TermOptions

MIN_LOGIT = -60.0  # softplus below this would soon be 0 in float32
# A tighter prior on how often presences are recorded would pull on the level of ψ.
BIAS_INTERCEPT_SD = 10.0


class PresenceOnly(Likelihood):
    """counts ~ Poisson(exposure × -log(1 - ψ) × exp(bias)). The predictor is the bias."""

    kind: str = "presence-only"
    has_absences: ClassVar[bool] = False

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return source.presence_only

    def fit_predictor(self, source: SourceData, options: TermOptions) -> LinearPredictor | None:
        predictor = super().fit_predictor(source, options)
        assert predictor is not None
        return predictor.replace_intercept_sd(BIAS_INTERCEPT_SD)

    def build_data(self, source: SourceData) -> Observations:
        assert source.area is not None
        exposure = source.area * source.detections.sum() / source.area.sum()
        return Observations.from_records(None, source.detections, log_exposure=np.log(exposure))

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        log_mean = self._compute_log_mean(inputs, data)
        return data.outcome * log_mean - log_mean.__array_namespace__().exp(log_mean)

    def log_constant(self, data: Observations) -> Array:
        return -log_gamma(data.outcome + 1)

    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        return np.exp(self._compute_log_mean(inputs, data))

    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        return rng.poisson(self.predict_mean(inputs, data).clip(max=1e9)).astype(np.float32)

    def separates_detection(self, source: SourceData) -> bool:
        return False

    def compute_statistics(self, data: Observations) -> dict[str, np.ndarray]:
        """Records that crowd into fewer cells than expected were not made independently."""
        return {"cells with a record": (data.outcome > 0).sum(axis=-1)}

    def get_misfit_hint(self) -> str:
        return "Thin it, or add to its bias formula what draws people to those cells."

    def compute_intensity(self, inputs: Inputs) -> Array:
        xp = inputs["occupancy"].__array_namespace__()
        return softplus(xp.maximum(inputs["occupancy"], MIN_LOGIT))

    def _compute_log_mean(self, inputs: Inputs, data: Observations) -> Array:
        xp = (intensity := self.compute_intensity(inputs)).__array_namespace__()
        return xp.log(intensity) + inputs["detection"] + data.records["log_exposure"]
