"""Whether a fit's draws identify the level of abundance."""

from collections.abc import Iterator, Mapping

import numpy as np

from isdm_gis.model.abundance import compute_mean
from isdm_gis.model.joint import Component, JointModel
from isdm_gis.model.likelihoods.counts import NMixture, PerfectCounts
from isdm_gis.model.likelihoods.series import MAX_TERM_COUNT
from isdm_gis.model.settings import ABUNDANCE

# Posterior SDs of logs of means. Above the first, the priors pull the level of abundance down.
MAX_DETECTION_SD, MAX_LEVEL_SD = 0.3, 0.5
DRAW_COUNT, BOUND_DRAW_COUNT = 800, 16
RECORDS_PER_BLOCK = 2000


def find_relative_abundance_reason(
    model: JointModel, draws: Mapping[str, np.ndarray]
) -> str | None:
    """Why the level is unknown, if it is. `draws` are by name, as (draw, size)."""
    stride = max(len(next(iter(draws.values()))) // DRAW_COUNT, 1)
    draws = {name: values[::stride] for name, values in draws.items()}
    surveys = [c for c in model.sources if model.observation[c.name].likelihood.has_absences]
    at_site_scale = [c for c in surveys if not model.observation[c.name].has_offset]
    if (sd := min(_compute_detection_sd(c, draws) for c in at_site_scale)) > MAX_DETECTION_SD:
        return f"the log of mean detection has an SD of {sd:.2f}, over {MAX_DETECTION_SD}"
    totals = {source.name: _sum_abundance(source, draws) for source in surveys}
    if (sd := np.log(sum(totals[source.name] for source in at_site_scale)).std()) > MAX_LEVEL_SD:
        return f"the log of mean abundance has an SD of {sd:.2f}, over {MAX_LEVEL_SD}"
    for source in surveys:
        # The draws with the most individuals are those that come nearest to the bound on N.
        largest = np.argsort(-totals[source.name])[:BOUND_DRAW_COUNT]
        if _reaches_bound(source, {name: values[largest] for name, values in draws.items()}):
            return (
                f"the posterior of N at a site of '{source.name}' reaches its bound, "
                f"{MAX_TERM_COUNT:,} above the site's highest count"
            )
    return None


def _iterate_blocks(source: Component) -> Iterator[Component]:
    return map(source.take, source.split_sites(RECORDS_PER_BLOCK))


def _sum_abundance(source: Component, draws: Mapping[str, np.ndarray]) -> np.ndarray:
    log_means = (block.designs[ABUNDANCE].multiply(draws) for block in _iterate_blocks(source))
    return np.sum([compute_mean(values).sum(axis=1) for values in log_means], axis=0)


def _reaches_bound(source: Component, draws: Mapping[str, np.ndarray]) -> bool:
    return isinstance(likelihood := source.likelihood, NMixture) and any(
        likelihood.find_truncated_sites(block.compute_inputs(draws), block.data).any()
        for block in _iterate_blocks(source)
    )


def _compute_detection_sd(source: Component, draws: Mapping[str, np.ndarray]) -> float:
    """Of the log of the mean over its records. It is 0 if detection is perfect."""
    if not isinstance(likelihood := source.likelihood, NMixture):
        return 0.0 if type(likelihood) is PerfectCounts else np.inf
    blocks = (
        likelihood.predict_detection(b.compute_inputs(draws)) for b in _iterate_blocks(source)
    )
    return float(np.log(np.sum([values.sum(axis=1) for values in blocks], axis=0)).std())
