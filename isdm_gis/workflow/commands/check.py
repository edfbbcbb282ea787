"""Finding a project's faults, and its cost, without fitting."""

from functools import partial
from pathlib import Path

import pandas as pd

from isdm_gis.core.progress import emit_notice
from isdm_gis.modeling.cost import Cost, FitSize
from isdm_gis.modeling.inputs import Inputs
from isdm_gis.workflow import products
from isdm_gis.workflow.executor import SpeciesBatch
from isdm_gis.workflow.inputs import estimate_cost, estimate_job_bytes, read_projects
from isdm_gis.workflow.manifest import Steps, open_output_directory


def check_project(project: Path | str) -> pd.DataFrame:
    """Validate a project and build its models, without sampling.

    Parameters
    ----------
    project : path
        The project file.

    Returns
    -------
    pandas.DataFrame
        A row for each species and source. Its `attrs` estimate the `seconds` and the peak `bytes`
        of a run.

    Raises
    ------
    InputError
        If a setting, a file or a record is invalid.
    """
    steps = Steps.open(project)
    with open_output_directory(None, steps) as directory:
        inputs, read_errors = read_projects(steps.projects)
        products.check_planning(inputs)
        jobs = {
            species: partial(_check, species, species_inputs)
            for species, species_inputs in inputs.items()
        }
        outcomes = directory.executor.run(
            "Checking", jobs, bytes_each=estimate_job_bytes(inputs.values())
        )
    batch = SpeciesBatch(
        list(steps.projects), {name: outcome.value for name, outcome in outcomes.items()}
    )
    batch.fail(read_errors | {name: outcome.error for name, outcome in outcomes.items()})
    batch.raise_failures()
    usage, costs = zip(*batch.done.values(), strict=True)
    table = pd.concat(usage, keys=batch.done, names=["species", None]).droplevel(1).reset_index()
    table.attrs = Cost.from_species_costs(costs)._asdict()
    return table


def _check(species: str, inputs: Inputs) -> tuple[pd.DataFrame, Cost]:
    from isdm_gis.modeling.community import build_model
    from isdm_gis.modeling.warnings import emit_warnings

    prepared = build_model(species, inputs)
    emit_warnings(prepared)
    if reason := prepared.training.unidentified_level_reason:
        state = inputs.project.model.state
        emit_notice(f"{species}: {state} will be relative, not absolute, as {reason}.")
    sites = {source.name: len(source.drop_padding().sites) for source in prepared.naive.sources}
    usage = prepared.usage.assign(sites=prepared.usage["source"].map(sites).astype("Int64"))
    species_count = len(inputs.project.species) if inputs.project.model.community else 1
    size = FitSize.from_model(prepared.training.model, species_count)
    return usage, estimate_cost(species, inputs, size)
