"""The settings, inputs and visit statistics that a run records. It holds no coordinates."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from isdm_gis.fit.summaries import INTERVAL
from isdm_gis.model.variables import compute_typical_values
from isdm_gis.storage.atomic import compute_checksum
from isdm_gis.storage.hashing import get_active_snapshot, require_unchanged_inputs

if TYPE_CHECKING:
    from isdm_gis.fit.fit import Fit
    from isdm_gis.modeling.model import Model
    from isdm_gis.workflow.project import Project

MAX_SAMPLED_VISITS = 1001
# Files are read whole, smallest first, until this many bytes are spent. The rest are sampled.
BYTES_READ_WHOLE = 2**28
SAMPLES, BYTES_PER_SAMPLE = 16, 2**16
# A filter's values may name observers or places, and other species' settings are not this fit's.
UNRECORDED = {"keep", "overrides", "variants", "compare", "species"}


def compute_median_detection(prepared: Model, fit: Fit) -> dict[str, list[float]]:
    """By source: the median record's detection probability, as a mean and its 95% interval."""
    visits_by_source = {
        source.name: source.drop_padding().visits for source in prepared.naive.sources
    }
    summary = {}
    for name in [name for name in fit.metadata.detection_sources if name in visits_by_source]:
        visits = visits_by_source[name]
        sample = visits.sample(min(len(visits), MAX_SAMPLED_VISITS), random_state=0)
        medians = np.median(fit.compute_detection_draws(name, sample), axis=1)
        values = medians.mean(), *np.quantile(medians, INTERVAL)
        summary[name] = [float(f"{value:.4g}") for value in values]
    return summary


def summarize_visits(prepared: Model) -> dict[str, Any]:
    """By source and detection covariate: the median or mode, and the 1% and 99% quantiles."""
    summary = {}
    for source in prepared.naive.sources:
        design = prepared.naive.model.observation[source.name].predictor
        visits = source.drop_padding().visits[list(design.names if design else ())]
        summary[source.name] = _summarize_covariates(visits, design.levels if design else {})
    return summary


def _summarize_covariates(visits: pd.DataFrame, categorical: Collection[str]) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for name, typical in compute_typical_values(visits, categorical).items():
        if isinstance(typical, str):
            summary[name] = {"typical": typical}
            continue
        low, high = np.quantile(visits[name].to_numpy(float), [0.01, 0.99])
        low, high = (low, high) if low < high else (visits[name].min(), visits[name].max())
        # Rounded, as a covariate may be a coordinate.
        step = 10 ** np.floor(np.log10(float(high) - float(low) or 1) - 1)
        low, high = (float(f"{round(end / step) * step:.10g}") for end in (low, high))
        median = np.median(visits[name].to_numpy(float))
        summary[name] = {"typical": float(f"{median:.4g}"), "low": low, "high": high}
    return summary


def provenance(prepared: Model) -> dict[str, Any]:
    used = _select_fit_settings(prepared.project, prepared.naive.species)
    snapshot = get_active_snapshot()
    return {
        "settings": plain_settings(used),
        "inputs": [snapshot.checksums[file] for file in _sort_files(snapshot.get_file_sizes(used))],
        "visits": summarize_visits(prepared),
    }


def record_checksums(projects: Mapping[str, Project]) -> None:
    """Call this before the inputs are read: a file may be saved again while its fit runs."""
    snapshot = get_active_snapshot()
    for species, project in projects.items():
        used = _select_fit_settings(project, species)
        sizes, total_bytes = snapshot.get_file_sizes(used), 0
        if sizes.keys() <= snapshot.checksums.keys():
            continue
        with require_unchanged_inputs(used):
            for file in _sort_files(sizes):
                total_bytes += sizes[file]
                whole = total_bytes <= BYTES_READ_WHOLE
                if file not in snapshot.checksums:
                    snapshot.checksums[file] = _compute_checksum(file, sizes[file], whole)


def _select_fit_settings(project: Project, species: str) -> Project:
    own = {"sources": project.used_sources, "submodels": project.get_submodels(species)}
    return project.model_copy(update=own | {"planning": None, "validation": None})


def _sort_files(sizes: Mapping[Path, int]) -> list[Path]:
    return sorted(sizes, key=lambda file: (sizes[file], file.name))


def plain_settings(value: Any) -> Any:
    """Settings as JSON, with files by name alone: a folder could name a person or a site."""
    if isinstance(value, BaseModel):
        given = {key: one for key, one in value if key not in UNRECORDED}
        return plain_settings({k: v for k, v in given.items() if v not in (None, (), {})})
    if isinstance(value, Mapping):
        return {str(key): plain_settings(one) for key, one in value.items()}
    if isinstance(value, tuple | list):
        return [plain_settings(one) for one in value]
    if isinstance(value, Path):
        return value.name
    return value if isinstance(value, str | int | float | None) else str(value)


def _compute_checksum(path: Path, size: int, whole: bool) -> dict[str, Any]:
    sampled = not whole and size > SAMPLES * BYTES_PER_SAMPLE
    sha256 = None
    with suppress(OSError):  # its reader reports that, for the species that need the file
        sha256 = _compute_sampled_checksum(path, size) if sampled else compute_checksum(path)
    return {"file": path.name, "bytes": size, "sha256": sha256, "sampled": sampled}


def _compute_sampled_checksum(path: Path, size: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for sample in range(SAMPLES):
            file.seek((size - BYTES_PER_SAMPLE) * sample // (SAMPLES - 1), os.SEEK_SET)
            digest.update(file.read(BYTES_PER_SAMPLE))
    return digest.hexdigest()
