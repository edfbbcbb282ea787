"""A JointModel as a plain NumPyro model, with named sites, plates and observed histories."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from isdm_gis.model.joint import Component, JointModel
from isdm_gis.model.likelihoods import Likelihood
from isdm_gis.model.parameters import Parameter, qualify


def run_model(model: JointModel, *, observed: bool | None = None) -> None:
    """Sample every parameter, and then each source's histories: the real ones if `observed`.

    By default they are observed unless the model is masked, which is how `Predictive` runs it.
    """
    if observed is None:
        observed = numpyro.get_mask() is not False
    values = {}
    for part, parameters in model.parameters.items():
        for parameter in parameters:
            values[qualify(part, parameter.name)] = _sample_parameter(part, parameter)
    for component in model.components:
        inputs, weight = component.compute_inputs(values), component.data.sites["weight"]
        if component.name not in model.observation:
            log_prob = component.likelihood.log_prob(inputs, component.data)
            numpyro.factor(component.name, (weight * log_prob).sum())
            continue
        histories = Histories(component, inputs)
        with numpyro.plate(qualify(component.name, "site"), component.data.site_count):
            outcome = histories.from_records(component.data.outcome) if observed else None
            numpyro.sample(component.name, histories, obs=outcome)


def _sample_parameter(part: str, parameter: Parameter) -> jax.Array:
    name, sd = qualify(part, parameter.name), parameter.sd
    hyperparameters = [
        numpyro.sample(
            qualify(part, hyperparameter.name), hyperparameter.prior.build_distribution()
        )
        for hyperparameter in parameter.hyperparameters
    ]
    if not parameter.size:
        return jnp.zeros(0)
    with numpyro.plate(f"{name}_term", parameter.size):
        if parameter.prior:
            return sd * numpyro.sample(name, parameter.prior.build_distribution())
        if not hyperparameters:
            return numpyro.sample(name, dist.Normal(parameter.mean, sd))
        standardized = numpyro.sample(f"{name}_z", dist.Normal())  # non-centred, as NUTS needs
        values = parameter.mean + parameter.compute_sd(hyperparameters) * standardized
        return numpyro.deterministic(name, values)


class Histories(dist.Distribution):
    """A source's outcomes as (site, visit). A site with fewer visits is padded with zeros."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("inputs",)
    pytree_aux_fields = ("component",)

    def __init__(self, component: Component, inputs: Mapping[str, jax.Array]) -> None:
        self.component, self.inputs = component, inputs
        super().__init__((component.data.site_count,), (int(self._index[1].max()) + 1,))

    @property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        site = self.component.data.record_site
        return site, np.arange(len(site)) - np.searchsorted(site, site)

    @property
    def _dtype(self) -> type:
        return np.float32 if (self.component.data.outcome % 1).any() else np.int32

    def from_records(self, outcome: Any) -> jax.Array:
        histories = jnp.zeros((*outcome.shape[:-1], *self.shape()), self._dtype)
        return histories.at[..., *self._index].set(outcome.astype(self._dtype))

    def log_prob(self, value: jax.Array) -> jax.Array:
        likelihood, outcome = self.component.likelihood, jnp.asarray(value)[..., *self._index]
        data = self.component.data.replace_outcome(outcome.astype(jnp.float32))
        data = data._replace(records=jax.tree.map(jnp.asarray, data.records))
        return likelihood.log_prob(self.inputs, data) + likelihood.log_constant(data)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        likelihood, data = self.component.likelihood, self.component.data
        assert isinstance(likelihood, Likelihood)
        shape, count = (*sample_shape, len(data.outcome)), int(np.prod(sample_shape))

        def simulate(inputs: Mapping[str, Any], seed: Any) -> np.ndarray:
            repeated = {name: np.tile(np.asarray(v), (count, 1)) for name, v in inputs.items()}
            outcome = likelihood.simulate(repeated, data, np.random.default_rng(np.asarray(seed)))
            return outcome.reshape(shape).astype(self._dtype)

        result = jax.ShapeDtypeStruct(shape, self._dtype)
        seed = jax.random.bits(key, (2,), np.uint32)
        return self.from_records(
            jax.pure_callback(simulate, result, self.inputs, seed, vmap_method="sequential")
        )
