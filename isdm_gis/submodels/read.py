"""From a species' [submodels] sections to sub-models."""

from collections.abc import Mapping

from isdm_gis.core.errors import add_error_context
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.storage.hashing import require_unchanged_inputs
from isdm_gis.submodels.base import Submodel, SubmodelContext
from isdm_gis.submodels.prior_fit import PriorFit
from isdm_gis.submodels.settings import (
    BaseSubmodelSettings,
    ExperimentSettings,
    PriorFitSettings,
    RasterSettings,
)


def read_prior_fit(sections: Mapping[str, BaseSubmodelSettings]) -> PriorFit | None:
    """It is read first, because the model takes its bases and its projected CRS."""
    for name, settings in sections.items():
        if isinstance(settings, PriorFitSettings):
            with add_error_context(f"sub-model '{name}'"), require_unchanged_inputs(settings):
                return PriorFit.read(name, settings)
    return None


def read_submodels(
    sections: Mapping[str, BaseSubmodelSettings], context: SubmodelContext, naive: LinearPredictor
) -> list[Submodel]:
    submodels: list[Submodel] = []
    for name, settings in sections.items():
        with add_error_context(f"sub-model '{name}'"), require_unchanged_inputs(settings):
            if isinstance(settings, RasterSettings):
                # Imported here so that a project with no grid loads no raster library.
                from isdm_gis.submodels.raster import ProbabilityRaster

                submodels.append(ProbabilityRaster.read(name, settings, context, naive))
            elif isinstance(settings, ExperimentSettings):
                from isdm_gis.submodels.experiment import Experiment

                submodels.append(Experiment.read(name, settings, context, naive))
    return submodels
