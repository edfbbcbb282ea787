"""How data depend on the latent state, and the registry of those likelihoods."""

from isdm_gis.model.likelihoods.base import LIKELIHOODS, Likelihood, register_likelihood
from isdm_gis.model.likelihoods.binomial import PerfectDetection
from isdm_gis.model.likelihoods.counts import (
    AbundancePresences,
    NMixture,
    PerfectCounts,
    RelativeCounts,
)
from isdm_gis.model.likelihoods.dynamic import DynamicOccupancy, DynamicPerfectDetection
from isdm_gis.model.likelihoods.occupancy import ImperfectDetection
from isdm_gis.model.likelihoods.point_process import PresenceOnly

__all__ = ["LIKELIHOODS", "Likelihood", "register_likelihood"]

# A source takes the last one that accepts it.
register_likelihood(ImperfectDetection)
register_likelihood(DynamicOccupancy)
register_likelihood(PerfectDetection)
register_likelihood(DynamicPerfectDetection)
register_likelihood(PresenceOnly)
register_likelihood(NMixture)
register_likelihood(PerfectCounts)
register_likelihood(RelativeCounts)
register_likelihood(AbundancePresences)
