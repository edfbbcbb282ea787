"""Running a whole project."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from isdm_gis.core.errors import InputError, IsdmError, NotConvergedError
from isdm_gis.core.progress import collect_notices, emit_notice
from isdm_gis.fit.fit import Fit, load_fit
from isdm_gis.modeling.inputs import UNLISTED, Inputs
from isdm_gis.storage.atomic import check_writable
from isdm_gis.storage.layout import OutputLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.workflow import outputs, products
from isdm_gis.workflow.executor import JobResult, SpeciesBatch
from isdm_gis.workflow.inputs import estimate_job_bytes, read_projects
from isdm_gis.workflow.manifest import (
    COMMUNITY,
    COVARIATES,
    HELD_OUT,
    OBSERVATIONS,
    SPECIES,
    VALIDATION,
    OutputDirectory,
    Steps,
    get_step_name,
    open_output_directory,
)
from isdm_gis.workflow.provenance import record_checksums


def run_project(
    project: Path | str,
    output: Path | str,
    *,
    maps: bool = True,
    overwrite: bool = False,
    scheduler: str | None = None,
) -> dict[str, Fit]:
    """Fit every species of a project, and write the results that are not already up to date.

    Parameters
    ----------
    project : path
        The project's TOML file.
    output : path
        The output directory.
    maps : bool
        If false, write only fits and tables: no maps, validation, plan or reports.
    overwrite : bool
        Also replace files that isdm did not write, or that were edited since.
    scheduler : str, optional
        The address of a dask.distributed scheduler. By default jobs run on local threads.

    Returns
    -------
    dict of str to Fit
        The fits by species, in the project's order.

    Raises
    ------
    InputError, NotConvergedError
        If any species fails, after the others have finished.
    """
    return run_batch(project, output, maps, overwrite, scheduler).done


def run_batch(
    project: Path | str, output: Path | str, maps: bool, overwrite: bool, scheduler: str | None
) -> SpeciesBatch[Fit]:
    steps = Steps.open(project)
    check_writable(
        outputs.list_planned_files(OutputLayout(Path(output)), steps, maps), overwrite=overwrite
    )
    with open_output_directory(output, steps, overwrite, scheduler) as directory:
        run = _Run(directory, maps, SpeciesBatch(list(steps.projects)))
        run.run_stale_steps()
        if maps and run.batch.results:
            products.write_products(directory, list(run.batch.results), run.batch.failed)
        else:
            products.refresh_reports(directory)
        run.batch.raise_failures()
    return run.batch


@dataclass
class _Run:
    output: OutputDirectory
    maps: bool
    batch: SpeciesBatch[Fit]
    inputs: Mapping[str, Inputs] = field(default_factory=dict)
    common_written: bool = False

    def run_stale_steps(self) -> None:
        output, projects = self.output, self.output.steps.projects
        output.replanning = self.maps and bool(output.steps.planning)
        current = {
            species: notes
            for species in projects
            if (notes := output.get_current_notes(get_step_name(SPECIES, species)))
            and notes["maps"] >= self.maps
        }
        if self._is_community and (
            len(current) < len(projects) or output.get_current_notes(COMMUNITY) is None
        ):
            current = {}  # the species' draws must be of one run
        stale = [species for species in projects if species not in current]
        scored = [name for name in projects if self.maps and projects[name].validation]
        if not stale and self._scores_are_current(scored):
            scored = []
        reading_notices: list[str] = []
        if stale or scored or self._list_stale_common_steps():
            record_checksums({species: projects[species] for species in stale})
            with collect_notices() as reading_notices:
                self.inputs, read_errors = read_projects(projects)
            self.batch.fail(read_errors)
            if self.maps:
                products.check_planning(self.inputs, quietly=True)
        for species, notes in current.items():
            for message in notes["notices"]:
                emit_notice(message)
            self._record_result(species, notes, "up to date")
        self._run_jobs([name for name in stale if name in self.inputs], scored, reading_notices)
        if self.batch.results:
            self._write_common()
            if output.has_stale_steps:
                output.begin_changes()
        self.batch.results.update(
            {name: self.batch.results.pop(name) for name in projects if name in self.batch.results}
        )

    def _run_jobs(self, stale: list[str], scored: list[str], notices: Sequence[str]) -> None:
        output, jobs = self.output, dict[Any, partial]()
        if scored := [
            name for name in scored if name in self.inputs and name not in self.batch.failed
        ]:
            from isdm_gis.workflow.commands.validate import Scoring

            scoring = Scoring.from_inputs(
                {name: self.inputs[name] for name in scored}, with_naive=True
            )
        members: dict[str, Any] = {}
        if self._is_community and stale:
            members, notices = self._fit_community(stale, notices)
            stale = [species for species in stale if species in members]
        for species in stale:
            jobs[species] = partial(
                _write_species,
                species,
                self.inputs[species],
                members.get(species),
                maps=self.maps,
                own_covariates=output.steps.writes_covariates(species),
                reading_notices=notices,
                scratch=output.temporary_directory,
            )
        jobs |= scoring.jobs() if scored else {}
        results = output.executor.run(
            "Fits", jobs, self._publish, estimate_job_bytes(self.inputs.values())
        )
        if scored:
            scoring.finish(results, output, self.batch)

    @property
    def _is_community(self) -> bool:
        return self.output.steps.file.project.model.community

    def _fit_community(
        self, species: Sequence[str], notices: Sequence[str]
    ) -> tuple[dict[str, Any], Sequence[str]]:
        """Publish the shared coefficients. Returns the members by species, and all notices."""
        job = partial(_sample_community, self.inputs[species[0]])
        result = self.output.executor.run("Community", {COMMUNITY: job})[COMMUNITY]
        members, coefficients = result.value or ({}, None)
        unlisted = InputError(UNLISTED)
        self.batch.fail({name: result.error or unlisted for name in species if name not in members})
        if members:
            self._write_common()
            with self.output.stage(COMMUNITY) as staging:
                OutputLayout(staging).community.mkdir()
                write_csv(coefficients, OutputLayout(staging).community_coefficients)
        return members, [*notices, *result.notices]

    def _publish(self, key: Any, result: JobResult) -> None:
        if not isinstance(species := key, str):
            return
        try:
            if result.error:
                raise result.error
            staging, failure = result.value
            notes = {"maps": self.maps, "failure": failure, "notices": [*result.notices]}
            self._write_common()
            self.output.publish(get_step_name(SPECIES, species), staging, **notes)
            self._record_result(species, notes, "done")
        except IsdmError as error:
            self.batch.fail({species: error})

    def _record_result(self, species: str, notes: Mapping[str, Any], status: str) -> None:
        fit = load_fit(self.output.layout.get_species(species).fit)
        worst = fit.metadata.convergence
        self.batch.results[species] = fit
        self.batch.remarks[species] = (
            f"{status}: converged (ESS {worst.bulk_ess:.0f}, R-hat {worst.r_hat:.3f})"
        )
        self.batch.fail({species: notes["failure"] and NotConvergedError(notes["failure"])})

    def _scores_are_current(self, scored: list[str]) -> bool:
        projects = self.output.steps.projects
        steps = [
            get_step_name(HELD_OUT, name) for name in scored if projects[name].get_submodels(name)
        ]
        notes = self.output.get_current_notes(VALIDATION) if scored else None
        return notes == {"species": scored} and None not in map(
            self.output.get_current_notes, steps
        )

    def _list_stale_common_steps(self) -> list[str]:
        steps = [COVARIATES, OBSERVATIONS] if self.maps else [COVARIATES]
        return [step for step in steps if self.output.get_current_notes(step) is None]

    def _write_common(self) -> None:
        steps = self.output.steps
        if self.common_written or not self.inputs:
            return
        shared = [
            inputs for name, inputs in self.inputs.items() if not steps.has_own_covariates(name)
        ]
        for step in self._list_stale_common_steps() if shared else ():
            with self.output.stage(step) as staging:
                if step == COVARIATES:
                    outputs.write_covariates(shared[0].rasters, OutputLayout(staging))
                else:
                    common = self.inputs.get(steps.common, shared[0])
                    outputs.write_records(common, OutputLayout(staging).observations)
        self.common_written = True


def _sample_community(inputs: Inputs) -> Any:
    from isdm_gis.modeling.community import Community

    return Community.from_inputs(inputs).sample(inputs.project.sampling, inputs.project.seed)


def _write_species(*arguments: Any, **options: Any) -> tuple[Path, str | None]:
    # Imported here, so that a run with nothing to fit never loads JAX.
    from isdm_gis.workflow.species_outputs import write_species

    return write_species(*arguments, **options)
