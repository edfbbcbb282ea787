"""Writing a plan from an output directory."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from isdm_gis import __version__
from isdm_gis.core.errors import InputError, NotConvergedError, add_error_context, suggest_names
from isdm_gis.core.progress import collect_notices
from isdm_gis.planning.plan import PlanWriter
from isdm_gis.planning.results import PlanRecord, SpeciesResults, StoredPlan, open_species_results
from isdm_gis.planning.settings import PlanningSettings
from isdm_gis.planning.units import PlanningArea
from isdm_gis.report.formatting import format_plan_row
from isdm_gis.report.verdict import Verdict
from isdm_gis.storage.atomic import (
    check_writable,
    compute_checksum,
    is_unmodified_output,
    lock_directory,
    to_directory_name,
    write_directory_atomically,
)
from isdm_gis.storage.hashing import compute_cache_key, require_unchanged_inputs
from isdm_gis.storage.layout import OutputLayout, PlanLayout
from isdm_gis.workflow.commands.report import warn_of_verdicts, write_reports
from isdm_gis.workflow.provenance import plain_settings


@dataclass(frozen=True)
class Plan:
    """A written plan: its directory, and the tables of species.csv and units.csv."""

    folder: Path
    species: pd.DataFrame
    units: pd.DataFrame | None

    def sentences(self) -> list[str]:
        """Describe each row of `species` in a sentence."""
        return [format_plan_row(row) for row in self.species.to_dict("records")]


def write_plan(
    results: Path | str,
    output: Path | str | None = None,
    *,
    species: str | Iterable[str] = (),
    overwrite: bool = False,
    **settings: Any,
) -> Plan:
    """Write unit tables, ranges, richness and exports for the species of a run.

    Parameters
    ----------
    results : path
        The output directory of `run_project`.
    output : path, optional
        The directory to write into. By default RESULTS/planning.
    species : str or iterable of str
        The species to plan, in order. By default all.
    overwrite : bool
        Also replace files that isdm did not write, or that were edited since.
    **settings
        The keys of [planning], such as ``units="parcels.gpkg"`` or ``hexagons="5km"``.

    Returns
    -------
    Plan
        `species` has a row per species and scenario, and `units` a row per unit of each. Areas
        are in km².
    """
    parsed, layout = PlanningSettings.parse(settings), OutputLayout(Path(results))
    requested = [species] if isinstance(species, str) else list(species)
    selected = open_species_results(layout.root, requested)
    validate_included_species(parsed, [s.name for s in selected])
    target = layout.plan if output is None else PlanLayout(Path(output))
    with lock_directory(layout.root) if output is None else nullcontext():
        plan = build_plan(selected, target, parsed, overwrite=overwrite)
    if output is None and is_unmodified_output(layout.report):
        write_reports(results, overwrite=overwrite)  # they show the previous plan
    warn_of_verdicts(selected)
    return plan


def validate_included_species(settings: PlanningSettings, species: Collection[str]) -> None:
    for name in settings.include_unreliable:
        if to_directory_name(name) not in map(to_directory_name, species):
            raise InputError(
                f"include_unreliable names '{name}', which is not among the planned species. "
                + suggest_names(name, species)
            )


def is_plan_current(
    species: Sequence[SpeciesResults], layout: PlanLayout, settings: PlanningSettings
) -> bool:
    plan = StoredPlan.find(layout)
    return (
        plan is not None
        and plan.record.key == _compute_key(species, settings)
        and len([*plan.list_unmodified_files()]) == len(plan.record.files)
    )


def _compute_key(species: Sequence[SpeciesResults], settings: PlanningSettings) -> str:
    hashes = [(s.name, s.compute_hash()) for s in species]
    return compute_cache_key(settings, hashes, _collect_verdicts(species))


def _collect_verdicts(species: Sequence[SpeciesResults]) -> dict[str, dict[str, str]]:
    return {s.name: Verdict.from_results(s).get_labels() for s in species}


def build_plan(
    species: Sequence[SpeciesResults],
    layout: PlanLayout,
    settings: PlanningSettings,
    *,
    overwrite: bool,
) -> Plan:
    for results in species:
        with add_error_context(results.name):
            _validate_mappable(results, settings.scenario)
    previous = StoredPlan.find(layout)
    replaced = [layout.unit_layer, layout.prioritizr / layout.unit_layer.name]
    replaced += [layout.root / name for name in previous.record.files] if previous else []
    for path in filter(None, (settings.units, settings.protected)):
        if path.resolve() in map(Path.resolve, replaced):
            raise InputError(f"{path} is an input, which would be lost. Choose another output.")
    main_files = [layout.record, layout.species_table, layout.richness]
    check_writable(main_files + [layout.unit_layer] * settings.has_units, overwrite=overwrite)

    with collect_notices() as notices:
        with add_error_context(species[0].name):
            stack = species[0].fit.covariates()
        with require_unchanged_inputs(settings):
            key = _compute_key(species, settings)
            area = PlanningArea.read(stack, settings)
        with write_directory_atomically(
            layout.root,
            overwrite=overwrite,
            stale_paths=previous.list_unmodified_files() if previous else (),
            index_file=layout.record.name,
        ) as staging:
            writer = PlanWriter(PlanLayout(staging), area, settings, _collect_verdicts(species))
            totals, units = writer.write(species)
            files = filter(Path.is_file, sorted(staging.rglob("*")))
            record = PlanRecord(
                software=f"isdm-gis {__version__}",
                key=key,
                settings=plain_settings(settings),
                fits={s.name: s.compute_hash() for s in species},
                totals=json.loads(totals.to_json(orient="records")),
                notices=notices,
                files={f.relative_to(staging).as_posix(): compute_checksum(f) for f in files},
            )
            text = record.model_dump_json(indent=1)
            PlanLayout(staging).record.write_text(text + "\n", encoding="utf-8")
    return Plan(layout.root, totals, units)


def _validate_mappable(species: SpeciesResults, scenario: str | None) -> None:
    hint = "To plan without it, name the others with --species."
    if not species.fit.converged:
        raise NotConvergedError(f"its fit did not converge, so it has no map. {hint}")
    if species.fit.metadata.stack_checksum is None:
        raise InputError(f"it was fitted without a [grid], so it has no map. {hint}")
    if scenario and scenario not in species.scenarios:
        raise InputError(
            f"it has no scenario '{scenario}'. {suggest_names(scenario, species.scenarios)}"
        )
    if scenario and not species.is_mapped(scenario):
        raise InputError(f"its scenario '{scenario}' was not mapped. Map it with isdm run.")
