"""Scores of the predicted chance of at least one detection, with their standard errors.

Errors come from each record's influence on the score (for AUC, DeLong's), summed within the units
that were held out together, since those records are not independent.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import log_expit, logit, stdtrit

MIN_PROBABILITY = 1e-9
CALIBRATION_BINS = 10
# For each score, the sign that makes a difference an improvement.
BETTER = {"brier": -1, "auc": 1, "log_score": 1}


@dataclass(frozen=True)
class Estimate:
    value: float
    influence: np.ndarray  # by unit

    @property
    def error(self) -> float:
        units = len(self.influence)
        return float(np.sqrt(self.influence @ self.influence * units / (units - 1 or np.nan)))

    @property
    def half_width(self) -> float:
        """Half the width of a 95% interval, by Student's t, since blocks may be few."""
        return self.error * float(stdtrit(len(self.influence) - 1, 0.975))

    def __sub__(self, other: Estimate) -> Estimate:
        """The paired difference of two scores of the same records."""
        return Estimate(self.value - other.value, self.influence - other.influence)


def estimates(records: pd.DataFrame) -> dict[str, Estimate]:
    """Each score in BETTER, from the columns observed, predicted and unit."""
    observed, probability = records["observed"].to_numpy(bool), records["predicted"].to_numpy(float)
    unit = pd.factorize(records["unit"])[0]

    mean_of = partial(_estimate_mean, unit)
    area, influence = _auc(observed, probability)
    return {
        "brier": mean_of((probability - observed) ** 2),
        "auc": Estimate(area, np.bincount(unit, influence)),
        "log_score": mean_of(_compute_log_scores(records)),
    }


def estimate_outcome_log_score(records: pd.DataFrame) -> Estimate:
    """The log score of each record's count or, where it has none, of its detection."""
    scores = records["count_log_score"].to_numpy(float)
    scores = np.where(np.isnan(scores), _compute_log_scores(records), scores)
    return _estimate_mean(pd.factorize(records["unit"])[0], scores)


def _compute_log_scores(records: pd.DataFrame) -> np.ndarray:
    observed, probability = records["observed"].to_numpy(bool), records["predicted"].to_numpy(float)
    return np.log(np.where(observed, probability, 1 - probability).clip(MIN_PROBABILITY))


def compute_score_row(records: pd.DataFrame) -> dict[str, float]:
    row = {
        "records": len(records),
        "detected": int(records["observed"].sum()),
        "expected": records["predicted"].sum(),
    }
    for name, estimate in estimates(records).items():
        row |= {name: estimate.value, f"{name}_se": estimate.error}
    return row | {"calibration_slope": _calibration_slope(records)} | _score_counts(records)


def _estimate_mean(unit: np.ndarray, values: np.ndarray) -> Estimate:
    return Estimate(values.mean(), np.bincount(unit, values - values.mean()) / len(values))


def _score_counts(records: pd.DataFrame) -> dict[str, float]:
    """Of the records that have a count. `count_bias` is the mean of predicted less observed."""
    if "count" not in records or (counted := records.dropna(subset="count")).empty:
        return {}
    unit, errors = pd.factorize(counted["unit"])[0], counted["count_predicted"] - counted["count"]
    row = {
        "individuals": counted["count"].sum(),
        "individuals_expected": counted["count_predicted"].sum(),
        "count_rmse": np.sqrt((errors**2).mean()),
    }
    for name, values in {
        "count_bias": errors,
        "count_log_score": counted["count_log_score"],
    }.items():
        estimate = _estimate_mean(unit, values.to_numpy(float))
        row |= {name: estimate.value, f"{name}_se": estimate.error}
    return row


def compute_calibration_curve(records: pd.DataFrame) -> pd.DataFrame:
    """The share detected in each tenth of the predictions, with Wilson's 95% interval.

    Records that were held out together and err together count as fewer `effective_records`.
    """
    tenth = np.ceil(records["predicted"].rank(pct=True) * CALIBRATION_BINS).to_numpy()
    bins = records.groupby(tenth)
    curve = bins[["predicted", "observed"]].mean().assign(records=bins.size())
    error = records["observed"] - records["predicted"]
    error -= error.groupby(tenth).transform("mean")
    together = (
        (error.groupby([tenth, records["unit"].to_numpy()]).sum() ** 2).groupby(level=0).sum()
    )
    design_effect = (together / (error**2).groupby(tenth).sum()).fillna(1).clip(lower=1)
    curve["effective_records"] = curve["records"] / design_effect
    observed, spread = curve["observed"], 1.96**2 / curve["effective_records"]
    middle, half_width = (
        observed + spread / 2,
        np.sqrt(spread * observed * (1 - observed) + spread**2 / 4),
    )
    limits = {"lower": middle - half_width, "upper": middle + half_width}
    return curve.assign(**{k: (v / (1 + spread)).clip(0, 1) for k, v in limits.items()})


def compute_auc_draws(observed: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """The AUC of each draw of `chances`, which is (draw, record)."""
    return np.array([_auc(observed, draw)[0] for draw in probabilities])


def _auc(observed: np.ndarray, probability: np.ndarray) -> tuple[float, np.ndarray]:
    if observed.all() or not observed.any():
        return np.nan, np.full(len(observed), np.nan)

    def share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        others = np.sort(others)
        return (
            (others.searchsorted(values) + others.searchsorted(values, "right")) / 2 / len(others)
        )

    wins, losses = (
        share_below(probability[observed], probability[~observed]),
        share_below(probability[~observed], probability[observed]),
    )
    influence = np.empty(len(observed))
    influence[observed] = (wins - wins.mean()) / len(wins)
    influence[~observed] = (losses.mean() - losses) / len(losses)
    return wins.mean(), influence


def _calibration_slope(records: pd.DataFrame) -> float:
    """Of a logistic regression of outcomes on logit predictions. Below 1 is overconfident."""
    from scipy.optimize import minimize

    observed = records["observed"].to_numpy(bool)
    logits = logit(records["predicted"].to_numpy(float).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
    if observed.all() or not observed.any():
        return np.nan
    if (
        logits[observed].min() >= logits[~observed].max()
        or logits[observed].max() <= logits[~observed].min()
    ):
        return np.nan  # the predictions are all alike, or separate the outcomes
    side = 2 * observed - 1
    return minimize(lambda b: -log_expit(side * (b[0] + b[1] * logits)).mean(), [0, 1]).x[1]
