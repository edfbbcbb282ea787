"""The schema of summary.json. Keys that no reader uses pass through unchanged."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from isdm_gis.planning.reliability import MapUncertainty
from isdm_gis.storage.layout import ModelLayout


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow")


class SourceSummary(_Section):
    role: str
    records: int
    sites: int
    sites_detected: int


class SubmodelSummary(_Section):
    kind: str
    weight: float
    information_share: float | None = None
    conflict: bool | None = None
    conflict_note: str | None = None


class MapSummary(_Section):
    cells: int
    extrapolated_share: float
    abundance_extrapolated_share: float | None = None


class ScenarioSummary(_Section):
    """`cells` is None if it is not mapped. `fit` is relative to the species' directory."""

    cells: int | None = None
    extrapolated_share: float | None = None
    abundance_extrapolated_share: float | None = None
    fit: str = ModelLayout.fit.name
    converged: bool = True
    submodels: dict[str, SubmodelSummary] = {}

    @property
    def has_own_fit(self) -> bool:
        return self.fit != ModelLayout.fit.name


class CheckSummary(_Section):
    loo: dict[str, Any] | None = None
    posterior_predictive: list[dict[str, Any]] = []
    residual_autocorrelation: dict[str, Any] | None = None
    warnings: list[str] = []


class Provenance(_Section):
    """`visits` has, by source and detection covariate, the typical value and the usual range."""

    settings: dict[str, Any] = {}
    inputs: list[dict[str, Any]] = []
    visits: dict[str, dict[str, Any]] = {}


class RunSummary(_Section):
    """One fitted model's summary.json. Older results and naive models lack the optional keys."""

    species: str
    converged: bool
    occupancy_scale: Literal["absolute", "relative"]
    abundance_scale: Literal["absolute", "relative"] | None = None
    why_relative: str | None
    formula: str
    sources: dict[str, SourceSummary]
    submodels: dict[str, SubmodelSummary] = {}
    convergence: dict[str, Any]
    sampling: dict[str, Any]
    seed: int
    software: dict[str, str]
    mapped: bool
    why_not_mapped: str | None
    checks: CheckSummary | None = None
    scenarios: dict[str, ScenarioSummary]
    map: MapSummary | None = None
    map_uncertainty: MapUncertainty | None = None
    notices: list[str] = []
    provenance: Provenance = Provenance()
    median_detection: dict[str, list[float]] = {}

    def write(self, path: Path) -> None:
        text = json.dumps(self.model_dump(exclude_unset=True), indent=2, ensure_ascii=False)
        path.write_text(text + "\n", encoding="utf-8")
