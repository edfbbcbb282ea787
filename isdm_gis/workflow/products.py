"""Updating the outputs that carry a verdict: the plan, range.csv, trend.csv and the reports."""

from collections.abc import Mapping, Sequence

import pandas as pd

from isdm_gis.core.errors import InputError, IsdmError, NotConvergedError, add_error_context
from isdm_gis.core.progress import emit_notice, suppress_notices
from isdm_gis.modeling.inputs import Inputs
from isdm_gis.planning.results import SpeciesResults, StoredPlan
from isdm_gis.storage.atomic import is_unmodified_output
from isdm_gis.workflow.manifest import SPECIES, OutputDirectory, get_step_name
from isdm_gis.workflow.provenance import plain_settings


def check_planning(inputs: Mapping[str, Inputs], *, quietly: bool = False) -> None:
    """Validate [planning] before any fit."""
    first = next(iter(inputs.values()))
    if not (settings := first.project.planning):
        return
    from isdm_gis.planning.units import PlanningArea
    from isdm_gis.workflow.commands.plan import validate_included_species

    with add_error_context("planning"), suppress_notices(quietly):
        validate_included_species(settings, first.project.species)
        for species in inputs:
            project = inputs[species].project
            if reason := project.unmapped_reason:
                raise InputError(f"{species} has no map to plan from, as {reason}.")
            if project.grid != first.project.grid or project.planning != settings:
                raise InputError(
                    f"all species share one plan, and {species} overrides the grid or [planning]. "
                    "Remove [planning], and use isdm plan --species."
                )
            if settings.scenario and settings.scenario not in project.scenarios:
                raise InputError(f"'{settings.scenario}' is not one of the project's [scenarios].")
        assert first.rasters.stack is not None
        PlanningArea.read(first.rasters.stack, settings)


def write_products(
    output: OutputDirectory, fitted: Sequence[str], failed: Mapping[str, IsdmError]
) -> None:
    """`fitted` are the species whose directories are up to date. Some may also have `failed`."""
    species = [SpeciesResults.open(output.layout.get_species(name)) for name in fitted]
    # Other errors may quote a record's coordinates, and the index is shared.
    failures = {
        name: str(error) if isinstance(error, NotConvergedError) else "see the command's output."
        for name, error in failed.items()
    }
    planned = [s for s in species if s.name not in failed] if output.steps.planning else []
    if planned and failed:
        emit_notice(f"The plan and its exports lack {', '.join(failed)}, which failed.")
    _update_products(output, species, planned, failures)


def refresh_reports(output: OutputDirectory) -> None:
    """Update the existing plan and reports, after a command that does not write its own."""
    layouts = [output.layout.get_species(name) for name in output.steps.projects]
    species = [SpeciesResults.open(layout) for layout in layouts if layout.summary.exists()]
    plan, settings, planned = StoredPlan.find(output.layout.plan), output.steps.planning, []
    # plan.json records no directories, so only the project's own plan can be rebuilt.
    if output.changed and plan and settings and plan.record.settings == plain_settings(settings):
        by_name = {s.name: s for s in species}
        if plan.record.fits.keys() <= by_name.keys():
            planned = [by_name[name] for name in plan.record.fits]
    has_stale_reports = output.changed and any(layout.report.exists() for layout in layouts)
    _update_products(output, species, planned, {} if has_stale_reports else None)


def _update_products(
    output: OutputDirectory,
    species: list[SpeciesResults],
    planned: Sequence[SpeciesResults],
    failures: dict[str, str] | None,
) -> None:
    """Write the reports even if the plan fails, unless `failures` is None."""
    plan_error = None
    try:
        _update_verdicts(output, species, planned)
    except IsdmError as error:
        plan_error = error
    if failures is not None:
        from isdm_gis.workflow.commands.report import render_reports, warn_of_verdicts

        with suppress_notices():
            plan = StoredPlan.find(output.layout.plan)
            render_reports(
                species, output.layout, plan, failures, output.executor, overwrite=output.overwrite
            )
        warn_of_verdicts(species)
    if plan_error:
        raise plan_error


def _update_verdicts(
    output: OutputDirectory, species: Sequence[SpeciesResults], planned: Sequence[SpeciesResults]
) -> None:
    """Remove a plan that overstates a verdict, and build the project's plan of `planned`."""
    if plan := StoredPlan.find(output.layout.plan):
        from isdm_gis.report.verdict import list_lowered_verdicts

        # Before any rebuild, which may fail or be interrupted.
        if lowered := list_lowered_verdicts(plan, species):
            plan.remove()
            if not planned:
                emit_notice(
                    f"The plan in {plan.layout.root} predated a lower verdict on "
                    f"{', '.join(lowered)}, and has been removed. Run isdm plan again."
                )
    for results in species:
        if is_unmodified_output(results.layout.range_table):
            _label_range_table(output, results)
        if is_unmodified_output(results.layout.trend_table):
            _label_trend_table(output, results)
    if planned and (settings := output.steps.planning):
        from isdm_gis.workflow.commands.plan import build_plan, is_plan_current

        if not is_plan_current(planned, output.layout.plan, settings):
            with add_error_context("planning"):
                build_plan(planned, output.layout.plan, settings, overwrite=output.overwrite)


def _label_trend_table(output: OutputDirectory, species: SpeciesResults) -> None:
    from isdm_gis.report.verdict import LABELS, Verdict

    table = pd.read_csv(species.layout.trend_table, dtype=str, keep_default_na=False)
    table["verdict"] = LABELS[Verdict.from_results(species).level]
    step = get_step_name(SPECIES, species.name)
    output.amend(step, species.layout.trend_table, table.to_csv(index=False).encode())


def _label_range_table(output: OutputDirectory, species: SpeciesResults) -> None:
    """Set range.csv's `verdict`, which depends on validation and so cannot be set with the fit."""
    from isdm_gis.report.verdict import LABELS, Verdict

    verdict = Verdict.from_results(species)
    naive = Verdict.from_results(SpeciesResults.open(species.layout.naive))

    def get_label(model: str, scenario: str) -> str:
        """A naive row has the worse of its own model's verdict and the species'."""
        verdicts = [verdict, naive] if model == species.layout.naive.root.name else [verdict]
        name = scenario if scenario in species.scenarios else scenario.removeprefix("'")
        return LABELS[max(each.get_level(name) for each in verdicts)]

    table = pd.read_csv(species.layout.range_table, dtype=str, keep_default_na=False)
    table["verdict"] = list(map(get_label, table["model"], table["scenario"], strict=True))
    step = get_step_name(SPECIES, species.name)
    output.amend(step, species.layout.range_table, table.to_csv(index=False).encode())
