"""Named parameters and their priors. Nothing here imports JAX until a prior is evaluated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

type Array = Any  # of NumPy or JAX


class Prior(NamedTuple):
    """A distribution of `numpyro.distributions` by name, with its positional arguments."""

    name: str
    arguments: tuple[Any, ...] = ()

    @property
    def typical_value(self) -> float:
        if self.name == "LogNormal":
            return float(np.exp(self.arguments[0]))
        return float(np.mean(self.arguments)) if self.name == "Uniform" else 1.0

    def build_distribution(self) -> Any:
        import numpyro.distributions as dist

        if self.name == GAMMA_PRECISION:
            power = dist.transforms.PowerTransform(-0.5)
            return dist.TransformedDistribution(dist.Gamma(*self.arguments), power)
        return getattr(dist, self.name)(*self.arguments)


# The prior of an SD whose precision is Gamma(shape, rate), so whose variance is inverse gamma.
GAMMA_PRECISION = "GammaPrecision"


def make_log_normal(median: float, log_sd: float) -> Prior:
    return Prior("LogNormal", (float(np.log(median)), log_sd))


class Hyperparameter(NamedTuple):
    """A scalar that the prior of some parameters depends on. `name` is its term in tables."""

    name: str
    prior: Prior


@dataclass(frozen=True, eq=False)
class Parameter:
    """A vector of coefficients that are independent given their hyperparameters.

    By default each is Normal(mean, sd × scale × √variance), where the scale is the first
    hyperparameter and the variance is `spectrum(frequencies, *other hyperparameters)`. With a
    `prior`, each is instead `sd` times a draw of that, which must have an inverse CDF.

    In a community, entry j of each species is instead Normal(`means`[j], `sds`[j]) where those are
    given, and a `prior` then transforms it as if it were a standard normal.

    `labels` names each entry. An indexed parameter has the integer `keys` of its levels instead.
    """

    name: str
    labels: Sequence[str] = ()
    keys: np.ndarray | None = None
    mean: np.ndarray | float = 0.0
    sd: np.ndarray | float = 1.0
    hyperparameters: tuple[Hyperparameter, ...] = ()
    spectrum: Callable[..., Array] | None = None
    frequencies: np.ndarray | None = None
    prior: Prior | None = None
    means: tuple[Hyperparameter, ...] = ()
    sds: tuple[Hyperparameter, ...] = ()
    is_reported: bool = True  # False where the entries mean nothing one by one

    @property
    def size(self) -> int:
        return len(self.labels if self.keys is None else self.keys)

    def compute_sd(self, hyperparameters: Sequence[Array]) -> Array:
        """The prior SD of each entry, given the values of its hyperparameters."""
        sd = self.sd * (hyperparameters[0] if hyperparameters else 1) * np.ones(self.size)
        if self.spectrum is None:
            return sd
        frequencies = sd.__array_namespace__().asarray(self.frequencies)
        return sd * self.spectrum(frequencies, *hyperparameters[1:]) ** 0.5


def qualify(part: str, name: str) -> str:
    """The name of a part's parameter in a whole model, such as "atlas.coefficients"."""
    return f"{part}.{name}"
