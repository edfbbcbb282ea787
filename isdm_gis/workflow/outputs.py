"""Writing a run's covariates, fits, tables and records."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from isdm_gis.core.progress import suppress_notices
from isdm_gis.fit.fit import Fit
from isdm_gis.fit.netcdf import write_fit
from isdm_gis.modeling.inputs import Inputs, Rasters
from isdm_gis.planning.summary import RunSummary
from isdm_gis.storage.layout import ModelLayout, OutputLayout
from isdm_gis.storage.tables import write_csv
from isdm_gis.workflow.manifest import Steps


def list_planned_files(layout: OutputLayout, steps: Steps, maps: bool) -> Iterator[Path]:
    """List what a run will write, so that the paths can be checked before any fit."""
    common = steps.projects[steps.common]
    if common.grid:
        yield from (layout.covariates, layout.covariate_style, layout.covariate_table)
    if common.model.community:
        yield layout.community_coefficients
    if maps:
        yield layout.report
        if any(project.validation for project in steps.projects.values()):
            yield from (layout.validation, layout.calibration)
        if common.planning:
            yield from (layout.plan.record, layout.plan.unit_layer, layout.plan.richness)
        for source in common.used_sources:
            yield from (layout.get_source_layer(source), layout.get_source_summary(source))
    for name, project in steps.projects.items():
        species, submodels = layout.get_species(name), project.get_submodels(name)
        yield from [species.report] * maps
        yield from (species.get_scenario(submodel.scenario).fit for submodel in submodels.values())
        for model in (species, species.naive) if submodels else (species,):
            yield from (model.fit, model.coefficients, model.ledger, model.summary)
            if maps and project.has_years and project.unmapped_reason and model is species:
                yield model.trend_table
            if maps and not project.unmapped_reason:
                from isdm_gis.fit.rasters import list_trend_files, map_files

                yield from map_files(model.root, state := project.model.state)
                if project.has_years and model is species:
                    yield from list_trend_files(model.root, is_dynamic=project.model.is_dynamic)
                for scenario in project.scenarios:
                    directory = model.get_scenario(scenario).root
                    yield from map_files(directory, state, has_baseline=True)


def write_covariates(rasters: Rasters, layout: OutputLayout | ModelLayout) -> None:
    if rasters.stack is not None:
        from isdm_gis.covariates.io import describe_stack, write_stack

        write_stack(rasters.stack, layout.covariates)
        write_csv(describe_stack(rasters.stack, rasters.grid), layout.covariate_table)


def write_fit_files(fit: Fit, layout: ModelLayout) -> None:
    layout.root.mkdir(parents=True, exist_ok=True)
    write_fit(layout.fit, fit.metadata, fit.data)
    write_csv(fit.coefficients(), layout.coefficients)


def write_tables(
    fit: Fit, ledger: pd.DataFrame, extra: Mapping[str, Any], layout: ModelLayout
) -> None:
    """`extra` has the fields of RunSummary that the fit does not."""
    write_fit_files(fit, layout)
    write_csv(ledger, layout.ledger)
    RunSummary(**fit.summary() | dict(extra)).write(layout.summary)


def write_records(inputs: Inputs, directory: Path) -> None:
    from isdm_gis.surveys.io.export import write_observations

    write_observations(
        {part.name: part.survey for part in inputs.subsets}, inputs.rasters.grid, directory
    )


def write_summaries(
    fit: Fit, averaged: Rasters, exact: Rasters, layout: OutputLayout, maps: bool
) -> None:
    """Block averages go beside the fit. Exact layers and their maps go in observations/."""
    names = fit.metadata.summaries
    if not names or averaged.stack is None or exact.stack is None:
        return
    from isdm_gis.covariates.io import write_stack
    from isdm_gis.fit.rasters import write_maps

    write_stack(averaged.stack[names], layout.get_species(fit.species).block_summaries)
    layout.observations.mkdir(exist_ok=True)
    write_stack(exact.stack[names], layout.get_exact_summaries(fit.species))
    if maps:
        with suppress_notices():
            write_maps(fit.predict(exact.stack), layout.get_exact_maps(fit.species).root)
