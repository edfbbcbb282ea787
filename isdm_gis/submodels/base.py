"""What the metamodel needs of any kind of sub-model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from isdm_gis.covariates.extract import CovariateExtractor
from isdm_gis.fit.fit import Fit
from isdm_gis.geo.points import Points
from isdm_gis.model.joint import JointModel
from isdm_gis.model.likelihoods.constraints import Imputations
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.submodels.settings import BaseSubmodelSettings


@dataclass(frozen=True)
class SubmodelContext:
    """The surveys and covariates that a sub-model is set among."""

    names: Sequence[str]  # of the model's formula
    classes: Collection[str]
    typical: Mapping[str, float | str]
    survey_points: Sequence[Points]
    extractors: Mapping[str | None, CovariateExtractor]  # by scenario; None is the present
    unmapped_reason: str | None
    seed: int
    year: int | None = None  # whose layers a sub-model's cells take


@dataclass(frozen=True, eq=False)
class Submodel(ABC):
    """`covariates` has one row for each of its cells or treatments."""

    name: str
    settings: BaseSubmodelSettings
    covariates: pd.DataFrame

    @abstractmethod
    def add_to(self, model: JointModel, weight: float, *, imputed: bool) -> JointModel:
        """With this evidence. Unless `imputed`, unseen data take their expected values."""

    @abstractmethod
    def disagreement(
        self, naive: Fit, naive_map: np.ndarray, extractor: CovariateExtractor
    ) -> np.ndarray:
        """Its own occupancy less the naive model's, by cell of the grid; NaN where it is silent."""

    def imputations(self, design: LinearPredictor) -> list[Imputations]:
        return []

    def covers_scenario(self, scenario: str | None) -> bool:
        """Whether it has an answer of its own for this scenario. None is the present."""
        return True

    def describe(self) -> dict[str, Any]:
        return self.settings.described
