"""Integrated species distribution models, from survey files and rasters to occupancy maps."""

from importlib import import_module
from typing import Any

from isdm_gis.core.proj_database import unset_incompatible_proj_variables

__version__ = "0.1.0"

unset_incompatible_proj_variables()

# Loaded on first use, so that a command pays only for the libraries it needs.
_PUBLIC = {
    "InputError": "core.errors",
    "NotConvergedError": "core.errors",
    "Grid": "geo.grid",
    "make_grid": "geo.build",
    "align": "covariates.api",
    "sample_covariates": "covariates.api",
    "describe_stack": "covariates.io",
    "read_stack": "covariates.io",
    "save_stack": "covariates.io",
    "import_ebird": "surveys.api",
    "import_bbs": "surveys.api",
    "import_gbif": "surveys.api",
    "thin": "surveys.api",
    "summarize": "surveys.api",
    "summarize_at": "surveys.api",
    "write_layer": "surveys.api",
    "Model": "modeling.model",
    "Community": "modeling.community",
    "Source": "modeling.source",
    "Likelihood": "model.likelihoods",
    "register_likelihood": "model.likelihoods",
    "Observations": "model.data",
    "SourceData": "model.data",
    "Parameter": "model.parameters",
    "Prior": "model.parameters",
    "Fit": "fit.fit",
    "load_fit": "fit.fit",
    "check_project": "workflow.commands.check",
    "run_project": "workflow.commands.run",
    "validate_project": "workflow.commands.validate",
    "compare_project": "workflow.commands.compare",
    "summarize_units": "planning.species",
    "plan_species": "planning.species",
    "make_hexagons": "planning.units",
    "write_plan": "workflow.commands.plan",
    "write_reports": "workflow.commands.report",
    "write_example": "example",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
