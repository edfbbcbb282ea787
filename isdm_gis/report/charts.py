"""The response, detection and calibration charts of a species' report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from isdm_gis.fit.fit import Fit
from isdm_gis.fit.summaries import INTERVAL
from isdm_gis.model.settings import FALSE_POSITIVE_RATE
from isdm_gis.report.formatting import make_data_url
from isdm_gis.storage.styles import round_up

POINT_COUNT = 41


@dataclass(frozen=True)
class Chart:
    """`values` has the rows mean, lower and upper. Text in `x` names classes."""

    x_label: str
    y_label: str
    x: Sequence | np.ndarray
    values: np.ndarray
    y_max: float
    is_calibration: bool = False

    def to_data_url(self) -> str:
        from isdm_gis.report.figures import render_chart  # Matplotlib is slow to import

        return make_data_url(render_chart(self), "image/svg+xml")


def make_response_charts(fit: Fit) -> list[Chart]:
    metadata, state = fit.metadata, fit.metadata.state
    layers = [state + suffix for suffix in ("", "_lower", "_upper")]
    curves = {}
    for name in metadata.covariates:
        curve = fit.response(name)
        curves[name] = curve[name].to_numpy(), curve[layers].to_dataarray().to_numpy()
    y_max = round_up(
        max((np.nanmax(values, initial=0) for _, values in curves.values()), default=1)
    )
    label = "relative abundance" if metadata.has_abundance and metadata.relative_reason else state
    return [Chart(name, label, *curve, y_max) for name, curve in curves.items()]


@dataclass(frozen=True)
class DetectionSection:
    """`median` and `false_rate` are a mean with its interval."""

    source: str
    median: list[float] | None
    false_rate: np.ndarray | None
    charts: list[Chart]


def make_detection_sections(
    fit: Fit, visits: Mapping[str, Mapping[str, Any]], medians: Mapping[str, list[float]]
) -> Iterator[DetectionSection]:
    """`visits` has, by source, the typical value and usual range of each detection covariate."""
    for name in fit.metadata.detection_sources:
        source = fit.metadata.sources[name]
        predictor = fit.metadata.all_predictors[name]
        covariates = list(predictor.names)
        if not visits.get(name, {}).keys() >= set(covariates):
            continue
        by_covariate = {covariate: visits[name][covariate] for covariate in covariates}
        typical = {
            covariate: statistics["typical"] for covariate, statistics in by_covariate.items()
        }
        curves = {}
        for covariate, statistics in by_covariate.items():
            if covariate in predictor.levels:
                x: Any = list(predictor.levels[covariate])
            elif statistics["low"] < statistics["high"]:
                x = np.linspace(statistics["low"], statistics["high"], POINT_COUNT)
            else:
                continue
            draws = fit.compute_detection_draws(name, pd.DataFrame(typical | {covariate: x}))
            curves[covariate] = x, _summarize_draws(draws)
        y_max = round_up(max((np.nanmax(c, initial=0) for _, c in curves.values()), default=1))
        false_rate = None
        if source.role == "false-positive":
            false_rate = _summarize_draws(fit.get_terms(name)[FALSE_POSITIVE_RATE][:, None])[:, 0]
        yield DetectionSection(
            name,
            medians.get(name),
            false_rate,
            [
                Chart(covariate, "chance of detection", *curve, y_max)
                for covariate, curve in curves.items()
            ],
        )


def make_calibration_chart(curve: pd.DataFrame) -> Chart:
    values = curve[["observed", "lower", "upper"]].to_numpy(float).T
    y_max = round_up(curve[["predicted", "upper"]].to_numpy(float).max())
    labels = "predicted chance of a detection", "share detected"
    return Chart(*labels, curve["predicted"].tolist(), values, y_max, is_calibration=True)


def _summarize_draws(draws: np.ndarray) -> np.ndarray:
    return np.vstack([draws.mean(axis=0), np.quantile(draws, INTERVAL, axis=0)])
