"""A model's named parameters as one flat vector, and their prior as arrays."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from isdm_gis.model.joint import JointModel
from isdm_gis.model.parameters import Array, Parameter, Prior, qualify

# An indexed term this small joins the dense block, where all its correlations are whitened.
MAX_DENSE_TERM_LEVELS, MAX_DENSE_LEVELS = 128, 256
DENSE_ALIGNMENT = 16
BAND_EDGES = [6, 16, 40]


def pad_length(length: int) -> int:
    """Round up to one of four lengths an octave, so that similar data share compiled code."""
    step = max(1 << max(length.bit_length() - 3, 0), 64 if length > 16 else 8)
    return -(-length // step) * step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spectrum:
    """The relative prior variances of the dense entries `index`."""

    function: Callable[..., Any] = field(metadata={"static": True})
    frequencies: np.ndarray
    index: np.ndarray
    hyperparameter_index: np.ndarray


class PriorGroup(NamedTuple):
    """The `entries` that have one family of prior, with its arguments for each."""

    entries: np.ndarray
    arguments: tuple[np.ndarray, ...]


class FlatPrior(NamedTuple):
    """The flat vector is independent normals, given the hyperparameters.

    `constrain` turns it into the model's parameters. Hyperparameters are unconstrained too.
    """

    precision: np.ndarray  # where the hyperparameters are 1
    scale_index: np.ndarray  # of the hyperparameter that scales each SD; one past the last if none
    mean_index: np.ndarray | None  # likewise, of each dense entry's mean in a community
    spectra: tuple[Spectrum, ...]
    hyperpriors: dict[str, PriorGroup]
    constraints: dict[str, tuple[PriorGroup, np.ndarray]]  # with a multiplier for each entry
    mean: np.ndarray | None

    def constrain_hyperparameters(self, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Their values, and their log prior density on the unconstrained scale."""
        from numpyro.distributions import biject_to

        values, log_density = unconstrained, jnp.zeros(unconstrained.shape[:-1])
        for name, (index, arguments) in self.hyperpriors.items():
            distribution = Prior(name, arguments).build_distribution()
            transform, raw = biject_to(distribution.support), unconstrained[..., index]
            value = transform(raw)
            terms = distribution.log_prob(value) + transform.log_abs_det_jacobian(raw, value)
            values, log_density = values.at[..., index].set(value), log_density + terms.sum(-1)
        return values, log_density

    def compute_mean(self, hyperparameters: Array) -> Array:
        """Of the dense block, in NumPy or JAX."""
        if self.mean_index is None:
            return 0.0
        xp = hyperparameters.__array_namespace__()
        zero = xp.zeros((*hyperparameters.shape[:-1], 1))
        return xp.concatenate([hyperparameters, zero], axis=-1)[..., self.mean_index]

    def compute_precision(
        self, hyperparameters: jax.Array, dense_size: int
    ) -> tuple[jax.Array, jax.Array]:
        """Of the dense block, and in float32 of the indexed block."""
        factors = jnp.append(hyperparameters, jnp.ones((*hyperparameters.shape[:-1], 1)), -1)
        # No SD is near 0, but a mean or a correlation may be.
        factors = 1 / jnp.maximum(factors**2, 1e-12)
        dense = self.precision[:dense_size] * factors[..., self.scale_index[:dense_size]]
        for spectrum in self.spectra:
            variances = jnp.vectorize(
                lambda values, s=spectrum: s.function(s.frequencies, *values), signature="(h)->(n)"
            )(hyperparameters[..., spectrum.hyperparameter_index])
            dense = dense.at[..., spectrum.index].divide(variances, unique_indices=True)
        # A one-hot product, as the transpose of a long gather is a slow scatter.
        scales = jax.nn.one_hot(
            self.scale_index[dense_size:], factors.shape[-1], dtype="f4", axis=0
        )
        return dense, (factors.astype("f4") @ scales) * self.precision[dense_size:].astype("f4")

    def constrain(self, dense: jax.Array, indexed: jax.Array) -> jax.Array:
        """The model's parameters as one float32 vector, from the flat vector's two blocks."""
        for name, ((index, arguments), multiplier) in self.constraints.items():
            quantile = jax.lax.erfc(-dense[..., index].clip(-8, 8) * 0.5**0.5) / 2
            values = Prior(name, arguments).build_distribution().icdf(quantile)
            dense = dense.at[..., index].set(multiplier * values)
        values = jnp.concatenate([dense.astype("f4"), indexed], axis=-1)
        return values if self.mean is None else values + self.mean


@dataclass(frozen=True, eq=False)
class Layout:
    """The dense block comes first, then the indexed block. Both are padded to standard lengths."""

    slices: Mapping[str, slice]
    dense_size: int
    size: int
    prior: FlatPrior
    hyperparameter_names: tuple[str, ...]
    hyperparameter_start: np.ndarray
    # (block, entry), for the indexed terms and the coefficients whose scale follows theirs
    scale_blocks: np.ndarray

    @classmethod
    def from_model(cls, model: JointModel) -> Self:
        parameters = model.named_parameters
        dense = {name for name, parameter in parameters.items() if parameter.keys is None}
        level_count = 0
        for name in sorted(parameters, key=lambda name: parameters[name].size):
            if name not in dense and (size := parameters[name].size) <= MAX_DENSE_TERM_LEVELS:
                level_count += size
                dense |= {name} if level_count <= MAX_DENSE_LEVELS else set()
        slices, stop = {}, 0
        for name in filter(dense.__contains__, parameters):
            slices[name] = slice(stop, stop := stop + parameters[name].size)
        stop = dense_size = -(-stop // DENSE_ALIGNMENT) * DENSE_ALIGNMENT
        for name in [name for name in parameters if name not in dense]:
            slices[name] = slice(stop, stop := stop + parameters[name].size)
        size = dense_size + pad_length(stop - dense_size)
        priors = {name: h.prior for name, h in model.named_hyperparameters.items()}
        start = [p.arguments[0] if p.name == "LogNormal" else 0.0 for p in priors.values()]
        prior = _flatten_prior(model, slices, dense_size, size)
        names = [name for name, parameter in parameters.items() if parameter.keys is not None]
        names += model.coefficient_names[:1] if names else ()
        blocks = np.zeros((len(names), size), np.float32)
        for row, name in zip(blocks, names, strict=True):
            row[slices[name]] = 1
        return cls(slices, dense_size, size, prior, tuple(priors), np.array(start), blocks)

    def get_index(self, *names: str) -> np.ndarray:
        return np.r_[np.zeros(0, int), *(self.slices[name] for name in names)]

    @property
    def shrinkage_groups(self) -> list[np.ndarray]:
        """The dense entries whose SDs each hyperparameter scales.

        A spectrum is split into bands, within which its prior variances change alike.
        """
        scale_index = self.prior.scale_index[: self.dense_size]
        groups = [np.flatnonzero(scale_index == i) for i in range(len(self.hyperparameter_names))]
        starts = {spectrum.index[0] for spectrum in self.prior.spectra}
        return [
            band
            for group in filter(len, groups)
            for band in np.split(group, BAND_EDGES if group[0] in starts else [])
            if len(band)
        ]

    def unflatten(self, values: np.ndarray, hyperparameters: np.ndarray) -> dict[str, np.ndarray]:
        """By name, views of the last axes of both."""
        named = {name: values[..., entries] for name, entries in self.slices.items()}
        return named | {n: hyperparameters[..., i] for i, n in enumerate(self.hyperparameter_names)}


def _flatten_prior(
    model: JointModel, slices: Mapping[str, slice], dense_size: int, size: int
) -> FlatPrior:
    numbers = {name: number for number, name in enumerate(model.named_hyperparameters)}
    precision, mean, scale_index = np.ones(size), np.zeros(size), np.full(size, len(numbers))
    spectra, constrained = [], dict[int, Prior]()
    multiplier, mean_index = np.ones(size), scale_index.copy()

    def add_parameter(part: str, parameter: Parameter) -> None:
        index = np.arange(size)[slices[qualify(part, parameter.name)]]
        for target, own in ((mean_index, parameter.means), (scale_index, parameter.sds)):
            target[index[: len(own)]] = [numbers[qualify(part, each.name)] for each in own]
        if parameter.prior:
            constrained.update(dict.fromkeys(index.tolist(), parameter.prior))
            multiplier[index] = parameter.sd
            return
        precision[index], mean[index] = np.asarray(parameter.sd, float) ** -2, parameter.mean
        shared = np.array([numbers[qualify(part, h.name)] for h in parameter.hyperparameters], int)
        if len(shared):
            scale_index[index] = shared[0]
        if parameter.spectrum and parameter.frequencies is not None:
            spectra.append(Spectrum(parameter.spectrum, parameter.frequencies, index, shared[1:]))

    for part, parameters in model.parameters.items():
        for parameter in parameters:
            add_parameter(part, parameter)
    hyperpriors = dict(enumerate(h.prior for h in model.named_hyperparameters.values()))
    return FlatPrior(
        precision,
        scale_index.astype(np.int32),
        mean_index[:dense_size] if (mean_index < len(numbers)).any() else None,
        tuple(spectra),
        _group_priors(hyperpriors),
        {name: (g, multiplier[g.entries]) for name, g in _group_priors(constrained).items()},
        mean.astype(np.float32) if mean.any() else None,
    )


def _group_priors(priors: Mapping[int, Prior]) -> dict[str, PriorGroup]:
    """By family, so that the compiled code does not grow with the number of terms."""
    members = defaultdict(list)
    for index, prior in priors.items():
        members[prior.name].append(index)
    return {
        name: PriorGroup(np.array(index), tuple(np.array([priors[i].arguments for i in index]).T))
        for name, index in members.items()
    }
