"""Fitting several variants of a project, and scoring them on the same held-out records."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isdm_gis.assessment.comparison import (
    NOT_CONVERGED,
    Comparison,
    compare_variants,
    draw_reference_split,
)
from isdm_gis.assessment.cross_validation import FoldFits, HeldOut
from isdm_gis.assessment.variants import (
    AS_WRITTEN,
    Variant,
    list_variants,
)
from isdm_gis.core.errors import InputError, IsdmError, NotConvergedError, add_error_context
from isdm_gis.core.progress import suppress_notices
from isdm_gis.modeling.community import build_model
from isdm_gis.storage.atomic import check_writable
from isdm_gis.storage.layout import OutputLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.workflow.executor import Executor, JobResult, SpeciesBatch
from isdm_gis.workflow.inputs import Reader, estimate_job_bytes
from isdm_gis.workflow.manifest import COMPARISON, Steps, open_output_directory
from isdm_gis.workflow.products import refresh_reports
from isdm_gis.workflow.project import Project, ProjectFile

TABLE_FILES = {
    "scores": OutputLayout.comparison,
    "records": OutputLayout.comparison_records,
    "coefficients": OutputLayout.comparison_coefficients,
    "conclusions": OutputLayout.comparison_conclusions,
}
FIGURE_FILES = OutputLayout.comparison_score_figure, OutputLayout.comparison_effect_figure


Plan = list[tuple[Variant, Project | InputError]]


def compare_project(
    project: Path | str,
    output: Path | str | None = None,
    *,
    overwrite: bool = False,
    scheduler: str | None = None,
) -> Comparison:
    """Score the 14 built-in variants and the project's own on the same held-out records.

    Parameters
    ----------
    project : path
        The project file.
    output : path, optional
        The output directory. By default no result is written.
    overwrite : bool
        Whether to replace files that isdm did not write.
    scheduler : str, optional
        The address of a Dask scheduler to run the fits on.

    Returns
    -------
    Comparison
        The tables `scores`, `records`, `coefficients` and `conclusions`.

    Raises
    ------
    NotConvergedError
        If a variant did not converge. The others are written first.
    """
    steps = Steps.open(project)
    if output is not None:
        files = [*TABLE_FILES.values(), *FIGURE_FILES]
        check_writable([Path(output) / name for name in files], overwrite=overwrite)
    plans = {
        species: _plan(steps.file, species, settings)
        for species, settings in steps.projects.items()
    }
    with open_output_directory(output, steps, overwrite, scheduler) as directory:
        batch = _compare(plans, directory.executor)
        comparison = Comparison.joined(list(batch.require_some_done().values()))
        if output is not None:
            with directory.stage(COMPARISON) as staging_directory:
                _write_comparison(comparison, staging_directory)
            refresh_reports(directory)
        batch.raise_failures()
    if len(unconverged := comparison.scores[comparison.scores["verdict"] == NOT_CONVERGED]):
        names = ", ".join(unconverged["species"] + " " + unconverged["variant"])
        raise NotConvergedError(
            f"these did not converge, so they have no scores: {names}. The others are compared."
        )
    return comparison


def _write_comparison(comparison: Comparison, directory: Path) -> None:
    from isdm_gis.report.figures import draw_effects, draw_scores

    for name, file in TABLE_FILES.items():
        write_csv(getattr(comparison, name), directory / file)
    draw_scores(comparison.scores).savefig(directory / FIGURE_FILES[0])
    draw_effects(comparison.coefficients).savefig(directory / FIGURE_FILES[1])


def _plan(file: ProjectFile, species: str, project: Project) -> Plan:
    plan: Plan = []
    for variant in list_variants(project):
        try:
            plan.append(
                (variant, file.changed(species, variant.changes, f"variants.{variant.name}"))
            )
        except InputError as error:
            if variant.is_user_defined:
                raise
            plan.append((variant, error))
    if plan[0][1] == project:
        return plan[:1] + [pair for pair in plan[1:] if pair[0].name != AS_WRITTEN]
    return plan


def _compare(plans: Mapping[str, Plan], executor: Executor) -> SpeciesBatch[Comparison]:
    reader = Reader(
        [
            (name, settings)
            for name, plan in plans.items()
            for _, settings in plan
            if isinstance(settings, Project)
        ]
    )
    batch, families = SpeciesBatch[Comparison](list(plans)), {}
    for species, plan in plans.items():
        try:
            families[species] = _families(species, plan, reader)
        except InputError as error:
            batch.fail({species: error})
    trials = [
        trial for members in families.values() for family in members for trial in family.trials
    ]
    jobs = {key: job for trial in trials for key, job in trial.jobs().items()}
    outcomes = executor.run(
        "Variants", jobs, bytes_each=estimate_job_bytes(trial.inputs for trial in trials)
    )
    for species, members in families.items():
        results = {family.reference: family.results(outcomes) for family in members}
        references = [family_results[reference][1] for reference, family_results in results.items()]
        all_results = (
            result for family_results in results.values() for _, result in family_results.values()
        )
        # Neither bad input nor a failure to converge: the table must not pass it off as those.
        batch.fail(
            {species: next((result for result in all_results if type(result) is IsdmError), None)}
        )
        if isinstance(references[0], IsdmError) and HeldOut not in map(type, references):
            batch.fail({species: references[0]})
        if species not in batch.failed:
            tables = [compare_variants(species, *family) for family in results.items()]
            batch.results[species] = Comparison.joined(tables)
    return batch


def _families(species: str, plan: Plan, reader: Reader) -> list[_Family]:
    # The user's own variants are input like any other: a fault in one stops all before fitting.
    for position, (variant, project) in enumerate(plan):
        if (variant.is_user_defined or not position) and isinstance(project, Project):
            with add_error_context(f"variant '{variant.name}'"), suppress_notices(position > 0):
                build_model(species, reader.inputs(project))
    families: dict[str, _Family] = {}
    for variant, project in plan:
        family = families.setdefault(variant.reference, _Family(species, variant.reference))
        with suppress_notices():
            family.add(variant, project, reader)
    return list(families.values())


@dataclass
class _Family:
    """The variants that share a reference, which comes first and sets the held-out records."""

    species: str
    reference: str
    members: dict[str, tuple[Variant, FoldFits | IsdmError]] = field(default_factory=dict)

    @property
    def trials(self) -> list[FoldFits]:
        return [trial for _, trial in self.members.values() if isinstance(trial, FoldFits)]

    def add(self, variant: Variant, project: Project | InputError, reader: Reader) -> None:
        trial: FoldFits | IsdmError
        try:
            if self.members and not self.trials:
                raise self._without_reference
            if isinstance(project, InputError):
                raise project
            inputs = reader.inputs(project)
            split = (
                self.trials[0].split
                if self.trials
                else draw_reference_split(self.reference, inputs)
            )
            matching = (trial for trial in self.trials if trial.inputs is inputs)
            trial = next(matching, FoldFits(self.species, inputs, split))
        except InputError as error:
            trial = error.with_traceback(None)
        self.members[variant.name] = variant, trial

    def results(
        self, outcomes: Mapping[Any, JobResult]
    ) -> dict[str, tuple[Variant, HeldOut | IsdmError]]:
        results: dict[str, tuple[Variant, HeldOut | IsdmError]] = {}
        for name, (variant, trial) in self.members.items():
            try:
                if results and isinstance(results[self.reference][1], IsdmError):
                    raise self._without_reference
                if isinstance(trial, IsdmError):
                    raise trial
                results[name] = variant, trial.held_out(outcomes)
            except IsdmError as error:
                results[name] = variant, error.with_traceback(None)
        return results

    @property
    def _without_reference(self) -> InputError:
        return InputError(f"the reference, {self.reference}, has no scores.")
