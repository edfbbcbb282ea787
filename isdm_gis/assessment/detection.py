"""Score tests for detection that varies with habitat or observer, which need no further fit.

The scores of the model's own coefficients are projected out (Neyman's C(α) test). Scores are summed
by location, so that the years and sources of one location need not be independent.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import chdtrc

from isdm_gis.covariates.recipes import COORDINATES
from isdm_gis.fit.build import Fitted, Training
from isdm_gis.model.data import SourceData
from isdm_gis.model.joint import DETECTION, Component, sort_records
from isdm_gis.model.variables import factorize_levels
from isdm_gis.modeling.default_detection import DefaultDetection
from isdm_gis.modeling.pointwise import DrawBudget
from isdm_gis.surveys.io.columns import find_column

# A mean over draws integrates out random effects. At their posterior means they would overfit.
SCORE_BUDGET = DrawBudget(0, 8, 8)
MAX_RECORDS, MAX_SHIFTED_RECORDS = 12_000, 60_000  # of a source; the second is records × visits
MAX_VISITS = 100
MAX_CLASSES = 20
DIFFERENCE_STEP = 1e-5
FAMILY_ERROR_RATE = 0.01
MIN_EFFECT = 0.15  # in logits: for one SD of a covariate, or the SD among observers
MIN_DETECTED_SITES = 10


class ScoreTest(NamedTuple):
    """`effect` is the one-step estimate of `term`, were it added to the source's detection."""

    source: str
    variable: str
    term: str
    effect: float
    p: float


class Scores(NamedTuple):
    """Of a sample of one source's sites. `nuisance` is (site, entry) by parameter."""

    sites: np.ndarray
    records: np.ndarray
    record_site: np.ndarray
    by_record: np.ndarray
    nuisance: dict[str, np.ndarray]


def find_detection_warnings(
    fitted: Fitted, location: np.ndarray, rng: np.random.Generator
) -> Iterator[str]:
    """For each source, its most significant covariate and its observers, if either matters."""
    tests = run_score_tests(fitted.training, SCORE_BUDGET.select_draws(fitted), location, rng)
    threshold, reported = FAMILY_ERROR_RATE / max(len(tests), 1), set()
    state = fitted.fit.metadata.state
    settings = {source.name: source.settings for source in fitted.training.sources}
    for source, variable, term, effect, p in sorted(tests, key=lambda test: test.p):
        kind = source, term.startswith("(")
        if p > threshold or abs(effect) < MIN_EFFECT or kind in reported:
            continue
        reported.add(kind)
        hint = f"Add {term} to its 'detection' formula."
        if isinstance(settings[source], DefaultDetection):
            hint = f'Extend its default, as detection = "{settings[source].detection} + {term}".'
        if efforts := settings[source].effort:
            terms = [*(f"log1p({_quote_name(name)})" for name in efforts), term]
            hint = f'Replace its effort model with detection = "{" + ".join(terms)}".'
        yield (
            f"detection in '{source}' varies with {variable} (score test, "
            f"p {'< 1e-10' if p < 1e-10 else f'= {p:.1g}'}), which can bias {state}. {hint}"
        )


def run_score_tests(
    training: Training,
    draws: Mapping[str, np.ndarray],
    location: np.ndarray,
    rng: np.random.Generator,
) -> list[ScoreTest]:
    """`location` numbers the sites of the sources that have absences, in order."""
    model, samples, start = training.model, [], 0
    if training.unidentified_level_reason:  # nothing then separates detection from occupancy
        return []
    for component, source in zip(model.sources, training.sources, strict=True):
        if model.observation[source.name].likelihood.has_absences:
            locations = location[start : (start := start + len(source.sites))]
            if len(sites := _sample_sites(component, rng)):
                scores = _compute_scores(component, sites, draws, bool(source.settings.effort))
                samples.append((sort_records(source), scores, locations[sites]))
    if not any(scores.by_record.any() for _, scores, _ in samples):
        return []
    distinct = np.unique(np.concatenate([locations for *_, locations in samples]))
    gathers = [_build_indicators(np.searchsorted(distinct, s[2]), len(distinct)).T for s in samples]
    nuisance: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((1, 1), np.float32))
    for (_, scores, _), gather in zip(samples, gathers, strict=True):
        for name, values in scores.nuisance.items():
            nuisance[name] = nuisance[name] + gather @ values
    basis, tests = _orthonormalize(np.hstack(list(nuisance.values()))), list[ScoreTest]()
    for (source, scores, _), gather in zip(samples, gathers, strict=True):
        if scores.by_record.any() and source.detected_site_count >= MIN_DETECTED_SITES:
            tests += _test_covariates(training, source, scores, gather, basis)
            tests += _test_observers(source, scores, gather, basis)
    return tests


def _sample_sites(component: Component, rng: np.random.Generator) -> np.ndarray:
    if component.likelihood.block_size > 1:  # sites then have no likelihoods of their own
        return np.zeros(0, int)
    counts = np.bincount(component.data.record_site)
    max_visits = min(int(np.quantile(counts, 0.98, method="higher")), MAX_VISITS)
    sites = rng.permutation(np.flatnonzero(counts <= max_visits))
    limit = min(MAX_RECORDS, MAX_SHIFTED_RECORDS // max_visits)
    return np.sort(sites[counts[sites].cumsum() <= limit])


def _compute_scores(
    component: Component, sites: np.ndarray, draws: Mapping[str, np.ndarray], uses_effort: bool
) -> Scores:
    """By forward differences. With `uses_effort`, `by_record` is by the log of the effort."""
    part = component.take(sites)
    data, site = part.data, part.data.record_site
    inputs = {name: values.astype(float) for name, values in part.compute_inputs(draws).items()}
    log_prob = part.likelihood.log_prob(inputs, data)

    def differentiate(name: str, direction: np.ndarray | float = 1.0) -> np.ndarray:
        shifted = inputs | {name: inputs[name] + DIFFERENCE_STEP * direction}
        return (part.likelihood.log_prob(shifted, data) - log_prob).mean(axis=0) / DIFFERENCE_STEP

    nuisance = {parameter: differentiate(name)[:, None] for name, parameter in part.scalars.items()}
    by_record = np.zeros(len(site))
    for name, design in part.designs.items():
        if design.by_record:
            visit = np.arange(len(site)) - np.searchsorted(site, site)
            by_visit = np.array([differentiate(name, visit == n) for n in range(visit.max() + 1)])
            score = by_visit[visit, site]
        else:
            score = differentiate(name)
        columns = design.matrix[design.row] * score.astype(np.float32)[:, None]
        columns = data.sum_by_site(columns.T).T if design.by_record else columns
        edges = np.cumsum(
            [draws[parameter].shape[-1] for parameter in design.dense_names], dtype=int
        )
        nuisance.update(zip(design.dense_names, np.split(columns, edges, axis=1), strict=False))
        if name == DETECTION:
            by_record = score * (inputs[name].mean(axis=0) if uses_effort else 1)
    return Scores(sites, component.data.find_records(sites)[0], site, by_record, nuisance)


def _orthonormalize(columns: np.ndarray) -> np.ndarray:
    columns = columns.astype(float)
    gram = columns.T @ columns
    scale = np.sqrt(gram.diagonal()).clip(1e-12)
    values, vectors = np.linalg.eigh(gram / scale / scale[:, None])
    is_kept = values > 1e-8
    return columns @ (vectors[:, is_kept] / np.sqrt(values[is_kept]) / scale[:, None])


def _test_covariates(
    training: Training, source: SourceData, scores: Scores, gather: csr_array, basis: np.ndarray
) -> Iterator[ScoreTest]:
    """Each variable of the state's formula that the source's detection model does not read."""
    classes, table = training.model.predictor.levels, source.sites.iloc[scores.sites]
    excluded = {
        *source.settings.columns,
        *(COORDINATES if training.extractor.projected_crs else ()),
    }
    by_site = np.bincount(scores.record_site, scores.by_record)
    # Dividing by 1 - leverage keeps the test's size in small samples (HC3).
    inflation = 1 / (1 - np.vecdot(basis, basis)).clip(1e-3)
    for name in [name for name in training.settings.formula.names if name not in excluded]:
        term, columns = _quote_name(name), table[[name]].to_numpy()
        if name in classes:
            codes, labels = factorize_levels(table[name])
            columns = codes[:, None] == np.argsort(-np.bincount(codes))[:MAX_CLASSES]
            columns = columns[:, : 1 if len(labels) == 2 else None]
            term = f"C({term})"
        for column in columns.astype(float).T:
            if not np.ptp(column):
                continue
            score = gather @ (by_site * (column - column.mean()) / column.std())
            residual = score - basis @ (basis.T @ score)
            if (information := residual @ residual) > 1e-6 * (score @ score):
                statistic = residual.sum() ** 2 / ((residual * inflation) ** 2).sum()
                effect = residual.sum() / information
                yield ScoreTest(source.name, name, term, effect, chdtrc(1, statistic))


def _test_observers(
    source: SourceData, scores: Scores, gather: csr_array, basis: np.ndarray
) -> Iterator[ScoreTest]:
    """A variance component: the sum of observers' squared scores, as a scaled chi-square."""
    if source.observers is None:
        return
    name = str(source.observers.name)
    if find_column(source.visits, name):
        return
    codes, labels = pd.factorize(source.observers.iloc[scores.records])
    is_known = codes >= 0
    entries = scores.by_record[is_known], (scores.record_site[is_known], codes[is_known])
    matrix = gather @ csr_array(entries, shape=(len(scores.sites), len(labels)))
    # The efficient scores have the covariance gram - loadings @ loadings.T.
    gram, loadings = matrix.T @ matrix, matrix.T @ basis
    totals = matrix.sum(axis=0) - loadings @ basis.sum(axis=0)
    mean = gram.trace() - (loadings**2).sum()
    norm = gram.power(2).sum() - 2 * ((gram @ loadings) * loadings).sum()
    norm += ((loadings.T @ loadings) ** 2).sum()
    if len(labels) > 1 and mean > 1e-6 * gram.trace() and norm > 0:
        p = chdtrc(mean**2 / norm, totals @ totals * mean / norm)
        sd = np.sqrt(max(totals @ totals - mean, 0) / norm)
        yield ScoreTest(source.name, name, f"(1 | {_quote_name(name)})", sd, p)


def _build_indicators(index: np.ndarray, count: int) -> csr_array:
    entries = np.ones(len(index), np.float32), index, np.arange(len(index) + 1)
    return csr_array(entries, shape=(len(index), count))


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"
