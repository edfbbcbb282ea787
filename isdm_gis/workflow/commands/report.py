"""Writing the reports of an output directory."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from isdm_gis.core.errors import InputError, add_error_context
from isdm_gis.core.progress import emit_notice
from isdm_gis.planning.results import SpeciesResults, StoredPlan, open_species_results
from isdm_gis.report.data import ReportData
from isdm_gis.report.pages import IndexEntry, write_index, write_species_report
from isdm_gis.report.verdict import Verdict, list_lowered_verdicts
from isdm_gis.storage.atomic import lock_directory, write_directory_atomically
from isdm_gis.storage.cache import get_or_compute
from isdm_gis.storage.layout import ModelLayout, OutputLayout, PlanLayout
from isdm_gis.workflow.executor import Executor, JobResult


def write_reports(
    results: Path | str,
    output: Path | str | None = None,
    *,
    planning: Path | str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write each species' report.html and maps.png, and an index of them.

    Parameters
    ----------
    results : path
        The output directory of `run_project`.
    output : path, optional
        The directory to write into. By default `results`.
    planning : path, optional
        The directory of the plan to show. By default RESULTS/planning, if it exists.
    overwrite : bool
        Also replace files that isdm did not write, or that were edited since.

    Returns
    -------
    pathlib.Path
        The index, report.html.
    """
    species = open_species_results(Path(results))
    plan_layout = PlanLayout(Path(planning)) if planning else OutputLayout(Path(results)).plan
    plan = StoredPlan.open(plan_layout) if planning or plan_layout.record.is_file() else None
    if planning and plan and not any(map(plan.was_made_from, species)):
        raise InputError(f"the plan in {planning} is of other fits. Run isdm plan again.")
    layout = OutputLayout(Path(output or results))
    with lock_directory(layout.root):
        render_reports(species, layout, plan, {}, Executor(), overwrite=overwrite)
    if plan and (lowered := list_lowered_verdicts(plan, species)):
        emit_notice(
            f"The plan in {plan_layout.root} predates a lower verdict on {', '.join(lowered)}. "
            "Run isdm plan again before using its exports."
        )
    return layout.report


def warn_of_verdicts(all_species: Iterable[SpeciesResults]) -> None:
    """Repeat the verdicts that call for care, for users who do not open the report."""
    for species in all_species:
        if species.summary.converged and (warning := Verdict.from_results(species).warning):
            emit_notice(f"{species.name}: {warning} Its report says why.")


def render_reports(
    species: Sequence[SpeciesResults],
    layout: OutputLayout,
    plan: StoredPlan | None,
    failures: Mapping[str, str],
    executor: Executor,
    *,
    overwrite: bool,
) -> None:
    if plan and not _has_all_maps(plan):
        emit_notice(
            f"The plan in {plan.layout.root} lacks files, so it is not shown. Run isdm plan again."
        )
        plan = None
    planned = {s.name for s in species if plan and plan.was_made_from(s)}
    if plan and (outdated := {s.name for s in species} & plan.record.fits.keys() - planned):
        emit_notice(
            f"The plan is of earlier fits of {', '.join(sorted(outdated))}, so it is not shown."
        )
    jobs = {
        s.name: partial(_render_species, ReportData(s, plan if s.name in planned else None))
        for s in species
    }
    with write_directory_atomically(layout.root, overwrite=overwrite) as staging:

        def write_files(name: str, result: JobResult) -> None:
            with add_error_context(name):
                if result.error:
                    raise result.error
            for file, content in result.value[1].items():
                (staging / file).parent.mkdir(parents=True, exist_ok=True)
                (staging / file).write_bytes(content)
            result.value[1].clear()

        entries = [r.value[0] for r in executor.run("Reports", jobs, write_files).values()]
        is_current = plan and plan.record.fits.keys() == planned
        write_index(entries, failures, plan if is_current else None, OutputLayout(staging).report)


def _has_all_maps(plan: StoredPlan) -> bool:
    exports = PlanLayout.marxan, PlanLayout.prioritizr, PlanLayout.zonation
    names = (name for name in plan.record.files if not name.startswith(tuple(map(str, exports))))
    return all((plan.layout.root / name).is_file() for name in names)


def _render_species(data: ReportData) -> tuple[IndexEntry, dict[Path, bytes]]:
    """Return the species' index entry, and its files by path relative to the output directory."""

    def render() -> tuple[IndexEntry, dict[Path, bytes]]:
        with TemporaryDirectory() as root:
            layout = ModelLayout(Path(root, data.species.layout.root.name))
            entry = write_species_report(data, layout)
            files = filter(Path.is_file, Path(root).rglob("*"))
            return entry, {file.relative_to(root): file.read_bytes() for file in files}

    return get_or_compute("report", data.list_dependencies(), render)
