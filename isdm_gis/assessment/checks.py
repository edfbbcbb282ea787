"""The checks of every fit against its training records, such as residual autocorrelation."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr

from isdm_gis.assessment.detection import find_detection_warnings
from isdm_gis.assessment.loo import leave_one_out
from isdm_gis.assessment.predictive import replicate_sources
from isdm_gis.core.progress import emit_notice, track_progress
from isdm_gis.fit.build import Fitted, Training
from isdm_gis.fit.fit import Fit
from isdm_gis.model.formula import parse_formula
from isdm_gis.modeling.pointwise import DrawBudget, find_locations, iterate_log_likelihoods

NEIGHBOURS = 8
LOO_BUDGET = DrawBudget(4e6, 200, 4000)
MISFIT_SDS = 3.0
NOTABLE_AUTOCORRELATION = 0.02


def morans_i(points: np.ndarray, residuals: np.ndarray) -> dict[str, float] | None:
    """Moran's I over each point's nearest neighbours, with an approximate one-sided p-value."""
    from scipy.spatial import KDTree

    n, z = len(points), residuals - residuals.mean()
    if n < 3 * NEIGHBOURS or not z.any():
        return None
    tree = KDTree(points, balanced_tree=False)
    near = tree.query(points, range(2, NEIGHBOURS + 2), workers=-1)[1]
    s0 = n * NEIGHBOURS
    index = z @ z[near].sum(axis=1) / (z @ z) / NEIGHBOURS
    # Cliff and Ord's moments, for weights of 0 and 1.
    s1 = s0 + float((near[near] == np.arange(n)[:, None, None]).sum())
    s2 = float(((NEIGHBOURS + np.bincount(near.ravel(), minlength=n)) ** 2).sum())
    kurtosis = n * (z**4).sum() / (z @ z) ** 2
    square = n * ((n * n - 3 * n + 3) * s1 - n * s2 + 3.0 * s0**2)
    square -= kurtosis * ((n * n - n) * s1 - 2 * n * s2 + 6.0 * s0**2)
    variance = square / ((n - 1.0) * (n - 2) * (n - 3) * s0**2) - 1 / (n - 1) ** 2
    return {"morans_i": float(index), "p": float(ndtr(-(index + 1 / (n - 1)) / np.sqrt(variance)))}


def check_fit(fitted: Fitted, seed: int) -> dict[str, Any]:
    """The figures for summary.json. What looks wrong is also given as a notice."""
    training, rng = fitted.training, np.random.default_rng(seed)
    with track_progress("Checking the fit"):
        location, kilometres = find_locations(training)
        loo = leave_one_out(iterate_log_likelihoods(fitted, location, LOO_BUDGET))
        predictive, residuals = replicate_sources(fitted, rng)
        detection_warnings = list(find_detection_warnings(fitted, location, rng))
        is_known = ~np.isnan(kilometres[:, 0])
        pooled = np.bincount(location, residuals[0]) / np.sqrt(np.bincount(location, residuals[1]))
        moran = morans_i(kilometres[is_known], pooled[is_known]) if is_known.any() else None
    checks = {
        "loo": loo,
        "posterior_predictive": predictive,
        "residual_autocorrelation": moran,
        "level_identified": fitted.fit.metadata.relative_reason is None,
    }
    warnings = [*_find_warnings(checks, training), *find_parameter_warnings(fitted.fit)]
    warnings += detection_warnings
    for warning in warnings:
        emit_notice(f"{training.species}: {warning}")
    return checks | {"warnings": warnings}


def _find_warnings(checks: dict[str, Any], training: Training) -> Iterator[str]:
    for row in checks["posterior_predictive"]:
        if abs(row["observed"] - row["expected"]) > MISFIT_SDS * row["sd"] + 1:
            hint = training.model.observation[row["source"]].likelihood.get_misfit_hint()
            yield (
                f"'{row['source']}' has {row['observed']:,} {row['statistic']}, where the model "
                f"expects {row['expected']:,.0f} (SD {row['sd']:.0f}). {hint}"
            )
    has_counts = any(s.has_counts for s in training.sources if not s.presence_only)
    if training.settings.abundance and not has_counts:
        yield (
            "no source has counts, so abundance is inferred from how often the species is "
            "detected, and any other cause of that reads as abundance. Add a source with 'counts'."
        )
    moran = checks["residual_autocorrelation"]
    if moran and moran["p"] < 0.001 and moran["morans_i"] > NOTABLE_AUTOCORRELATION:
        yield (
            f"nearby places have like residuals (Moran's I {moran['morans_i']:.2f}), so intervals "
            f"may be too narrow. {suggest_spatial_term(training.settings.state_formula)}"
        )
    if checks["loo"]["unreliable_places"] > 0.01 * checks["loo"]["places"]:
        yield (
            f"{checks['loo']['unreliable_places']} places each sway the fit so much that LOO is "
            "unreliable. Use isdm validate."
        )


def suggest_spatial_term(formula: str) -> str:
    """What to do about spatial pattern that the occupancy `formula` misses."""
    smooths = parse_formula(formula).smooths
    bases = {spec.basis for spec in smooths if spec.is_spatial and not spec.by}
    if "lattice" in bases:
        return "Add a covariate, or thin the records."
    if bases:
        return (
            "Remove the options of s(x, y) so that it follows local pattern, or thin the records."
        )
    return "Add a covariate or s(x, y), or thin the records."


def find_parameter_warnings(fit: Fit) -> Iterator[str]:
    for name, source in fit.metadata.sources.items():
        yield from source.observation.likelihood.find_warnings(name, fit.get_terms(name))
