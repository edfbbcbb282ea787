"""Scoring a project on records that its fits did not see."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isdm_gis.assessment.cross_validation import (
    FoldFits,
    HeldOut,
    Split,
    Validation,
    compare_with_naive,
    validate_inputs,
)
from isdm_gis.assessment.scores import compute_calibration_curve
from isdm_gis.assessment.settings import ValidationSettings
from isdm_gis.core.errors import InputError, IsdmError
from isdm_gis.modeling.fits import INTEGRATED, NAIVE
from isdm_gis.modeling.inputs import Inputs
from isdm_gis.storage.atomic import check_writable, to_directory_name
from isdm_gis.storage.layout import ModelLayout, OutputLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.workflow.executor import JobResult, SpeciesBatch
from isdm_gis.workflow.inputs import estimate_job_bytes, read_projects
from isdm_gis.workflow.manifest import (
    HELD_OUT,
    VALIDATION,
    OutputDirectory,
    Steps,
    get_step_name,
    open_output_directory,
)
from isdm_gis.workflow.products import refresh_reports

VALIDATION_FILES = OutputLayout.validation, OutputLayout.calibration
AUC_DRAW_COUNT = 400


def validate_project(
    project: Path | str,
    output: Path | str | None = None,
    *,
    overwrite: bool = False,
    scheduler: str | None = None,
) -> Validation:
    """Score every species as [validation] says, by default on a random fifth of the locations.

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
    Validation
        The tables `scores`, `calibration` and `predictions` (a row a held-out record).
    """
    steps = Steps.open(project)
    if output is not None:
        check_writable([Path(output) / name for name in VALIDATION_FILES], overwrite=overwrite)
    with open_output_directory(output, steps, overwrite, scheduler) as directory:
        inputs, read_errors = read_projects(steps.projects)
        scoring, batch = (
            Scoring.from_inputs(inputs),
            SpeciesBatch(list(steps.projects), dict.fromkeys(inputs)),
        )
        # Each record is checked, whatever its fold.
        checks = {
            name: partial(validate_inputs, name, species_inputs)
            for name, species_inputs in inputs.items()
        }
        outcomes = directory.executor.run(
            "Folds", {**checks, **scoring.jobs()}, bytes_each=estimate_job_bytes(inputs.values())
        )
        batch.fail(read_errors | {name: outcomes[name].error for name in checks})
        validation = scoring.finish(outcomes, directory, batch)
        refresh_reports(directory)
        batch.raise_failures()
    assert validation
    return validation


@dataclass(frozen=True)
class Scoring:
    """The held-out fits of a command, by species and then by model."""

    models: dict[str, dict[str, FoldFits]]
    failed: dict[str, IsdmError]
    schemes: dict[str, str]

    @classmethod
    def from_inputs(cls, inputs: Mapping[str, Inputs], *, with_naive: bool = False) -> Scoring:
        """`with_naive` also scores a species that has sub-models without them."""
        scoring, splits = cls({}, {}, {}), dict[Inputs, Split]()
        for species, species_inputs in inputs.items():
            try:
                settings = species_inputs.project.validation or ValidationSettings()
                split = splits[species_inputs] = splits.get(species_inputs) or Split.draw(
                    species_inputs, settings
                )
            except InputError as error:
                scoring.failed[species] = error
                continue
            sections = species_inputs.project.get_submodels(species).values() if with_naive else ()
            draws, models = AUC_DRAW_COUNT if sections else 0, {}
            if sections:
                models[NAIVE] = FoldFits(species, species_inputs, split, draws, naive=True)
            if not sections or any(part.weight and not part.scenario for part in sections):
                models[INTEGRATED] = FoldFits(species, species_inputs, split, draws)
            scoring.models[species], scoring.schemes[species] = models, settings.described
        return scoring

    def jobs(self) -> dict[Any, partial]:
        trials = (trial for models in self.models.values() for trial in models.values())
        return {key: job for trial in trials for key, job in trial.jobs().items()}

    def finish(
        self, outcomes: Mapping[Any, JobResult], directory: OutputDirectory, batch: SpeciesBatch
    ) -> Validation | None:
        """Write the scores of the species that have not failed, and add the failures of folds."""
        batch.fail(self.failed)
        predictions = {}
        for species in [name for name in self.models if name not in batch.failed]:
            try:
                held = {
                    name: trial.held_out(outcomes) for name, trial in self.models[species].items()
                }
            except IsdmError as error:
                batch.fail({species: error})
                continue
            if NAIVE in held:
                with directory.stage(get_step_name(HELD_OUT, species)) as staging_directory:
                    write_held_out(held, staging_directory / to_directory_name(species))
            predictions[species] = [*held.values()][-1].predictions
        if not predictions:
            return None
        validation = Validation.from_predictions(predictions, self.schemes)
        with directory.stage(VALIDATION, species=list(predictions)) as staging_directory:
            tables = validation.scores, validation.calibration
            for name, table in zip(VALIDATION_FILES, tables, strict=True):
                write_csv(table, staging_directory / name)
        return validation


def write_held_out(held: dict[str, HeldOut], directory: Path) -> None:
    from isdm_gis.report.figures import held_out_figure

    scores, auc = compare_with_naive(held)
    layout = ModelLayout(directory)
    layout.figures.mkdir(parents=True)
    write_csv(scores, layout.held_out_scores)
    curves = {
        label: compute_calibration_curve(held_out.predictions) for label, held_out in held.items()
    }
    held_out_figure(auc, curves).savefig(layout.get_figure("held_out"))
