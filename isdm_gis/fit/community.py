"""From one posterior of several species to a Fit for each."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from isdm_gis.fit.build import (
    Fitted,
    Training,
    build_fit,
    choose_probes,
    compute_monitored,
    hash_table,
)
from isdm_gis.fit.metadata import Membership
from isdm_gis.fit.summaries import coefficient_table
from isdm_gis.inference.sampler import sample
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.joint import JointModel
from isdm_gis.model.parameters import qualify
from isdm_gis.storage.cache import get_or_compute

type NamedDraws = Mapping[str, np.ndarray]


def make_community_fits(
    model: JointModel,
    pooled: Training,
    members: Sequence[Training],
    sampling: SamplingSettings,
    seed: int,
) -> tuple[list[Fitted], pd.DataFrame]:
    """The fits of `members`, which are the species of `model`, and their shared coefficients."""
    probes = choose_probes(pooled, np.random.default_rng(seed))
    posterior = get_or_compute(
        "draws",
        (model, hash_table(probes), pooled.years, sampling, seed),
        partial(sample, model, partial(_monitor, model, pooled, probes), sampling, seed),
    )
    draws = posterior.draws
    identifier = hashlib.sha256(draws[model.coefficient_names[0]].tobytes()).hexdigest()[:16]
    shares = _compute_borrowed_shares(model, draws, probes)
    fits = []
    for index, training in enumerate(members):
        membership = Membership(
            identifier=identifier, species_count=len(members), borrowed_share=shares[index]
        )
        own = replace(posterior, draws=_select_species(draws, index))
        fits.append(build_fit(training, own, seed, membership))
    return fits, _tabulate_shared(model, draws)


def _select_species(draws: NamedDraws, index: int) -> dict[str, np.ndarray]:
    return {n: v[:, :, index : index + 1] if v.ndim > 2 else v for n, v in draws.items()}


def _monitor(
    model: JointModel, pooled: Training, probes: pd.DataFrame, draws: NamedDraws
) -> Iterator[np.ndarray]:
    """The coefficients come first, as they are few and mix the most slowly."""
    names = [name for name, parameter in model.named_parameters.items() if parameter.is_reported]
    columns = (draws[name] for name in (*names, *model.named_hyperparameters))
    yield np.concatenate([v.reshape(*v.shape[:2], -1) for v in columns], axis=-1, dtype=np.float32)
    for index in range(model.species_count):
        yield from compute_monitored(
            pooled.model, pooled.years, probes, (), _select_species(draws, index)
        )


def _compute_borrowed_shares(
    model: JointModel, draws: NamedDraws, probes: pd.DataFrame
) -> np.ndarray:
    """By species: the posterior variance of its pattern, over that of a species with no records.

    This is the pooling factor of Gelman and Pardoe (2006), for the shared terms at `probes`.
    """
    part, parameters = next(iter(model.predictors)), model.named_parameters
    matrix = model.predictor.build_matrix(probes, covariates_only=True).astype(float)
    pattern = matrix - matrix.mean(axis=0)
    pattern = pattern if np.abs(pattern).max() > 1e-6 else matrix  # the intercept is all there is
    gram = pattern.T @ pattern

    def compute_variance(values: np.ndarray) -> float:
        return float((gram * np.cov(values.reshape(-1, len(gram)), rowvar=False)).sum())

    means, variances = [], []
    for name in model.coefficient_names:
        parameter = parameters[name]
        own_means, own_sds, scales = (
            [draws[qualify(part, each.name)] for each in hyperparameters]
            for hyperparameters in (parameter.means, parameter.sds, parameter.hyperparameters)
        )
        means.append(np.stack(own_means, axis=-1) if own_means else 0 * draws[name][:, :, 0])
        typical = [np.median(values) for values in own_sds or scales]
        variances.append(np.square(typical if own_sds else parameter.compute_sd(typical)))
    prior = compute_variance(np.concatenate(means, -1)) + gram.diagonal() @ np.hstack(variances)
    by_species = np.concatenate([draws[name] for name in model.coefficient_names], axis=-1)
    posterior = [compute_variance(values) for values in np.moveaxis(by_species, 2, 0)]
    return np.minimum(np.array(posterior) / max(prior, 1e-30), 1).round(3)


def _tabulate_shared(model: JointModel, draws: NamedDraws) -> pd.DataFrame:
    tables = []
    for part, parameters in model.parameters.items():
        shared = [h for p in parameters if p.is_reported for h in (*p.means, *p.sds)]
        names = [h.name for h in (*shared, *(h for p in parameters for h in p.hyperparameters))]
        if names:
            values = np.stack([draws[qualify(part, name)] for name in names], axis=-1)
            tables.append(coefficient_table(part, names, values))
    return pd.concat(tables, ignore_index=True)
