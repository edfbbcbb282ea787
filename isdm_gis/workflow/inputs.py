"""Reading a project's rasters and surveys once, and estimating the cost of fitting them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from isdm_gis.core.errors import InputError, IsdmError, add_error_context
from isdm_gis.core.progress import suppress_notices
from isdm_gis.covariates.recipes import list_mappable_covariates
from isdm_gis.modeling.cost import TYPICAL_COEFFICIENT_COUNT, Cost, FitSize
from isdm_gis.modeling.inputs import (
    Inputs,
    Rasters,
    list_gridded_sources,
    need_places,
    read_surveys,
)
from isdm_gis.modeling.yearly import find_surveyed_years
from isdm_gis.storage.hashing import require_unchanged_inputs
from isdm_gis.surveys.table import SurveyTable
from isdm_gis.workflow.project import Project

if TYPE_CHECKING:
    from isdm_gis.geo.grid import Grid

SECONDS_PER_CELL, BYTES_PER_CELL = 8e-6, 100


@dataclass
class Reader:
    """`jobs` are all the species and projects that will be asked for, so one pass serves many."""

    jobs: Sequence[tuple[str, Project]]
    _memo: list[tuple[tuple, Any]] = field(default_factory=list)

    def inputs(self, project: Project) -> Inputs:
        @require_unchanged_inputs(project.rasters, project.used_sources)
        def read() -> Inputs:
            grid = self._memoize(("grid", project.grid), lambda: _build_grid(project))
            get_surveys = partial(
                self._memoize, self._survey_key(project), lambda: self._read(project, grid)
            )
            years = find_surveyed_years(project, get_surveys()) if project.is_yearly else None
            rasters = self._memoize(
                (*project.rasters, years), lambda: _build_rasters(project, grid, years)
            )
            return Inputs(project, rasters, get_surveys())

        return self._memoize((project,), read)

    def _memoize(self, key: tuple, make: Callable[[], Any]) -> Any:
        # Settings hold dicts, so they compare but do not hash.
        for cached_key, value in self._memo:
            if cached_key == key:
                return value
        self._memo.append((key, value := make()))
        return value

    def _survey_key(self, project: Project) -> tuple:
        unthinned = {
            name: source.survey.model_copy(update={"thin": None})
            for name, source in project.used_sources.items()
        }
        located_sources = [
            name for name, source in project.used_sources.items() if source.survey.needs_places
        ]
        return (
            unthinned,
            project.grid,
            list_gridded_sources(project),
            need_places(project),
            located_sources,
        )

    def _read(self, project: Project, grid: Grid | None) -> dict[str, SurveyTable]:
        key = self._survey_key(project)
        return read_surveys([job for job in self.jobs if self._survey_key(job[1]) == key], grid)


def read_projects(
    projects: Mapping[str, Project],
) -> tuple[dict[str, Inputs], dict[str, IsdmError]]:
    """By species, its inputs or else its own fault. A fault that is the project's is raised."""
    rasters: list[tuple[tuple, Any]] = []

    def read(species: Iterable[str]) -> dict[str, Inputs]:
        reader = Reader([(name, projects[name]) for name in species], list(rasters))
        try:
            inputs = {name: reader.inputs(project) for name, project in reader.jobs}
        finally:
            rasters[:] = [pair for pair in reader._memo if isinstance(pair[1], Rasters)]
        for species_inputs in inputs.values():
            _ = species_inputs.subsets  # for the faults of splitting and thinning
        return inputs

    try:
        return read(projects), {}
    except InputError as error:
        if len(projects) == 1:
            raise
        joint_error = error
    errors: dict[str, IsdmError] = {}
    with suppress_notices():
        for tried_count, species in enumerate(projects, start=1):
            try:
                read([species])
            except InputError as error:
                errors[species] = error
            if len(errors) == tried_count > 1 and {*map(str, errors.values())} == {
                str(joint_error)
            }:
                raise joint_error
        if len(errors) in (0, len(projects)):
            raise joint_error
    return read(name for name in projects if name not in errors), errors


def _build_grid(project: Project) -> Grid | None:
    if project.grid is None:
        return None
    from isdm_gis.geo.build import build_grid

    with add_error_context("grid"):
        return build_grid(project.grid)


def _build_rasters(project: Project, grid: Grid | None, years: range | None) -> Rasters:
    if grid is None:
        return Rasters()
    from isdm_gis.covariates.stack import build_scenario, build_stack

    stack = build_stack(project.covariates, grid, years)
    if not list_mappable_covariates(project.covariates):
        stack = grid.to_dataset({"region": np.where(grid.mask, 1, np.nan).astype(np.float32)})
    scenarios = {}
    for name, replacements in project.scenarios.items():
        with add_error_context(f"scenario '{name}'"):
            scenarios[name] = build_scenario(project.covariates, replacements, stack, grid)
    return Rasters(grid, stack, scenarios)


def estimate_cost(species: str, inputs: Inputs, size: FitSize) -> Cost:
    project, rasters = inputs.project, inputs.rasters
    fit = Cost.from_fit_size(size, project.sampling.ess)
    models = 2 if project.get_submodels(species) else 1
    fits = models * (1 + (len(project.validation.shares) if project.validation else 0))
    mask = None if project.unmapped_reason or not rasters.grid else rasters.grid.mask
    cells, area = (0, 0) if mask is None else (int(mask.sum()), mask.size)
    maps = models * (1 + 2 * len(rasters.scenarios))
    stacks = filter(None, [rasters.stack, *rasters.scenarios.values()])
    return Cost(
        fits * fit.seconds + maps * cells * SECONDS_PER_CELL,
        fit.bytes + sum(stack.nbytes for stack in stacks) + area * models * BYTES_PER_CELL,
    )


def estimate_job_bytes(inputs: Iterable[Inputs]) -> float:
    """What a job may need, before its model is known."""
    return max((estimate_cost("", i, _guess_fit_size(i)).bytes for i in inputs), default=0)


def _guess_fit_size(inputs: Inputs) -> FitSize:
    record_count = sum(len(subset.survey) for subset in inputs.subsets)
    return FitSize(record_count, record_count * TYPICAL_COEFFICIENT_COUNT)
