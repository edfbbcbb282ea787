"""Plots where the species is never missed."""

import numpy as np

from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.base import Inputs, Likelihood, draw_binomial
from isdm_gis.model.likelihoods.functions import log_binomial_coefficient, sigmoid, softplus
from isdm_gis.model.parameters import Array
from isdm_gis.model.settings import ModelSettings


class PerfectDetection(Likelihood):
    """occupied plots ~ Binomial(plots, ψ). A site's records are summed into one."""

    kind: str = "perfect"

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        return source.settings.perfect

    def build_data(self, source: SourceData) -> Observations:
        outcome, trials = (np.bincount(source.site, v) for v in (source.detections, source.trials))
        return Observations.from_records(None, outcome, trials=trials)

    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        logit = inputs["occupancy"]
        return logit * data.outcome - softplus(logit) * data.records["trials"]

    def log_constant(self, data: Observations) -> Array:
        return log_binomial_coefficient(data.records["trials"], data.outcome)

    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        return data.records["trials"] * sigmoid(inputs["occupancy"])

    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        return draw_binomial(data.records["trials"], sigmoid(inputs["occupancy"]), rng)

    def separates_detection(self, source: SourceData) -> bool:
        return True
