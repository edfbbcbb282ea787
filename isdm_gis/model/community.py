"""Species fitted together: each dense coefficient is normal over species."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from isdm_gis.model.data import Observations
from isdm_gis.model.joint import JointModel
from isdm_gis.model.parameters import Hyperparameter, Parameter, Prior, make_log_normal
from isdm_gis.model.terms.base import TermOptions

SPECIES_SD_PRIOR = make_log_normal(0.7, 0.75)
SMOOTH_MEAN_FACTOR = 1.5  # the mean smooth's SD, over the typical SD of one species' smooth


def build_community(
    model: JointModel, data: Sequence[Sequence[Observations]], options: TermOptions
) -> JointModel:
    """`model` for several species that share its designs. `data` is by source, then by species.

    A species that a source does not list has a weight of 0 there. Spatial terms and random
    effects have no mean over species, and share only their hyperparameters.
    """
    parameters = {}
    for part, own in model.parameters.items():
        terms = model.all_predictors[part].terms if part in model.all_predictors else ()
        spatial = tuple(term.label for term in terms if term.is_spatial)
        parameters[part] = [
            p if p.keys is not None or p.name.startswith(spatial) else _share(p, options)
            for p in own
        ]
    components = tuple(
        replace(component, data=_stack_species(by_species))
        for component, by_species in zip(model.components, data, strict=True)
    )
    return replace(model, parameters=parameters, components=components, species_count=len(data[0]))


def _share(parameter: Parameter, options: TermOptions) -> Parameter:
    typical = [hyperparameter.prior.typical_value for hyperparameter in parameter.hyperparameters]
    sds = np.ones(parameter.size) if parameter.prior else parameter.compute_sd(typical)
    means = tuple(
        Hyperparameter(f"mean({label})", Prior("Normal", (0.0, float(sd))))
        for label, sd in zip(
            parameter.labels, sds * (SMOOTH_MEAN_FACTOR if typical else 1), strict=True
        )
    )
    if typical:  # a smooth's own SD becomes that of the species about their mean
        return replace(parameter, means=means)
    prior = options.random_effect_prior or SPECIES_SD_PRIOR
    spreads = tuple(Hyperparameter(f"sd({label} | species)", prior) for label in parameter.labels)
    return replace(parameter, sd=parameter.sd if parameter.prior else 1.0, means=means, sds=spreads)


def _stack_species(data: Sequence[Observations]) -> Observations:
    return Observations(
        data[0].site,
        {name: np.stack([each.sites[name] for each in data]) for name in data[0].sites},
        {name: np.stack([each.records[name] for each in data]) for name in data[0].records},
    )
