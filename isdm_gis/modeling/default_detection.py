"""The detection formulas of downloads that have no `detection` or `effort` key.

A default must accept any records, so blanks are imputed and inestimable terms are omitted.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Self

import pandas as pd

from isdm_gis.core.errors import InputError
from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.model.formula import parse_formula
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import ObservationSettings
from isdm_gis.model.terms.base import TermOptions

# docs/calibration.md has the simulations that chose these.
TIMING_TERMS = "s({day}, k=5) + s({time}, k=5)"
DEFAULT_FORMULAS = {
    "ebird": "log1p({duration}) + log1p({distance}) + " + TIMING_TERMS,
    "bbs": TIMING_TERMS + " + (1 | {country}:{state}:{route})",
}
ROUTE_COLUMNS = ("country", "state", "route")
# Imputed where a whole column is blank. Its term is then omitted, except for held-out records.
TYPICAL_VALUES = {"duration": 30.0, "distance": 0.0, "day": 166.0, "time": 8.0}


class DefaultDetection(ObservationSettings):
    """Settings whose `detection` is a format's default, not the user's."""

    @classmethod
    def from_settings(
        cls, settings: ObservationSettings, file_format: str, covariates: Collection[str]
    ) -> Self:
        # A covariate shadows the column of its name, and column lookup ignores underscores.
        columns = {n: f"{n}_" if n in covariates else n for n in (*TYPICAL_VALUES, *ROUTE_COLUMNS)}
        detection = DEFAULT_FORMULAS[file_format].format_map(columns)
        return cls.model_construct(None, **dict(settings) | {"detection": detection})

    def impute_blanks(self, source: str, values: pd.DataFrame) -> pd.DataFrame:
        """A blank takes its column's median."""
        for name in values.columns[values.isna().any()]:
            column = values[name].astype(float)
            median = column.median() if column.count() else TYPICAL_VALUES[name.rstrip("_")]
            if column.count():
                emit_notice(
                    f"source '{source}': {column.isna().sum():,} record(s) have no '{name}', so "
                    f"the default detection model gives them the median, {median:g}."
                )
            values = values.assign(**{name: column.fillna(median)})
        return values

    def drop_inestimable_terms(self, visits: pd.DataFrame) -> Self:
        """Omit each term that is constant in `visits`, or collinear with the earlier terms."""
        terms: list[str] = []
        for term in str(self.detection).split(" + "):
            with suppress(InputError), suppress_notices():
                formula = parse_formula(" + ".join([*terms, term]))
                LinearPredictor.fit(formula, visits, TermOptions())
                terms.append(term)
        return self.model_copy(update={"detection": " + ".join(terms) or "1"})
