"""The contract of a likelihood. Fitting, assessment and reports use nothing else of it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny

from isdm_gis.core.errors import InputError, suggest_names
from isdm_gis.model.data import Observations, SourceData
from isdm_gis.model.likelihoods.functions import sigmoid
from isdm_gis.model.parameters import Array, Parameter
from isdm_gis.model.predictor import LinearPredictor
from isdm_gis.model.settings import OCCUPANCY, ModelSettings
from isdm_gis.model.terms.base import TermOptions
from isdm_gis.model.variables import Serializable

type Inputs = Mapping[str, Array]


class Factor(Serializable):
    """A term of the joint log density that is a sum over independent sites."""

    @property
    def block_size(self) -> int:
        """Runs of this many sites depend on each other, such as the years of one location."""
        return 1

    @abstractmethod
    def log_prob(self, inputs: Inputs, data: Observations) -> Array:
        """Each site's log-likelihood, less `log_constant`, with shape (..., sites).

        `inputs` are NumPy or JAX arrays with any leading axes: "occupancy" is logit ψ by site,
        "detection" is the source's own predictor by record, and each of `get_parameters` has a
        last axis of 1. Use `array.__array_namespace__()` for functions.
        """

    def log_constant(self, data: Observations) -> Array:
        """The part of each site's log-likelihood that no parameter changes. It is 0 for zeros."""
        return 0.0

    def get_parameters(self) -> list[Parameter]:
        """Its scalar parameters, beside those of its predictor."""
        return []

    def estimate_costs(self, data: Observations) -> np.ndarray:
        """A class for each site. Sites of one class are evaluated together."""
        return np.zeros(data.site_count)


class Likelihood(Factor):
    """How one source observes the species. Fields are options, which a fit stores.

    `kind` is its name in the registry, and in a source's key `likelihood`.
    """

    kind: str
    has_absences: ClassVar[bool] = True  # so that its records can be held out and scored
    has_detection_probability: ClassVar[bool] = True  # if it has absences and a predictor
    state: ClassVar[str] = OCCUPANCY  # the part of the model, and the input, that it is about

    @classmethod
    def accepts(cls, source: SourceData, settings: ModelSettings) -> bool:
        """Whether it is the default for a source that names no likelihood."""
        return False

    @classmethod
    def from_source(cls, source: SourceData, settings: ModelSettings) -> Self:
        return cls()  # type: ignore[call-arg]

    def validate_data(self, source: SourceData) -> None:
        """Raise InputError for records that it cannot describe."""

    def fit_predictor(self, source: SourceData, options: TermOptions) -> LinearPredictor | None:
        """Its own predictor, by default from the source's `detection` formula."""
        formula = source.settings.formula
        return LinearPredictor.fit(formula, source.visits, options) if formula else None

    def build_data(self, source: SourceData) -> Observations:
        """`source` has its records in the order of their sites."""
        return Observations.from_records(source.site, source.detections, trials=source.trials)

    @abstractmethod
    def predict_mean(self, inputs: Inputs, data: Observations) -> np.ndarray:
        """Each record's expected outcome, with shape (draws, records)."""

    @abstractmethod
    def simulate(self, inputs: Inputs, data: Observations, rng: np.random.Generator) -> np.ndarray:
        """New outcomes of the same records, with shape (draws, records)."""

    def predict_detected(self, inputs: Inputs, data: Observations) -> np.ndarray:
        """Each site's probability of at least one detection, with shape (draws, sites)."""
        zeros = data.replace_outcome(np.zeros_like(data.outcome))
        return -np.expm1(np.minimum(self.log_prob(inputs, zeros), 0))

    def to_single_year(self) -> Self:
        """The likelihood of independent sites, each with its own logit ψ."""
        return self

    def to_relative(self, *, is_reference: bool) -> Likelihood:
        """The likelihood to use where nothing separates its detection from the state's level."""
        return self

    def predict_detection(self, inputs: Inputs) -> np.ndarray:
        """The probability of a detection in one trial at an occupied site, from its predictor."""
        return sigmoid(inputs["detection"])

    def separates_detection(self, source: SourceData) -> bool:
        """Whether the records can tell absence from a miss."""
        return source.trials.sum() > source.is_visited.sum()

    def compute_statistics(self, data: Observations) -> dict[str, np.ndarray]:
        """Counts that the predictive check compares, over the leading axes of the outcome."""
        total, trials = data.sites["total"], data.sum_by_site(data.records["trials"])
        masks = {"sites with a detection": total > 0}
        if trials.max() > 1:
            masks["sites with just one detection"] = (total == 1) & (trials > 1)
            masks["sites detected at every trial"] = (total == trials) & (trials > 1)
        return {name: mask.sum(axis=-1) for name, mask in masks.items()}

    def get_misfit_hint(self) -> str:
        return "Its detection model may lack a covariate."

    def find_warnings(self, source: str, parameters: Inputs) -> Iterator[str]:
        """What the posterior draws of its scalar `parameters` show to be wrong."""
        return iter(())


LIKELIHOODS: dict[str, type[Likelihood]] = {}


def register_likelihood(likelihood: type[Likelihood]) -> type[Likelihood]:
    """Make a likelihood available to sources and saved fits, under the default of its `kind`."""
    LIKELIHOODS[likelihood.model_fields["kind"].default] = likelihood
    return likelihood


def get_likelihood_class(kind: str) -> type[Likelihood]:
    if kind not in LIKELIHOODS:
        raise InputError(
            f"no likelihood '{kind}' is registered. {suggest_names(kind, LIKELIHOODS)}"
        )
    return LIKELIHOODS[kind]


def select_likelihood(source: SourceData, settings: ModelSettings) -> Likelihood:
    if kind := source.settings.likelihood:
        if (cls := get_likelihood_class(kind)).state != settings.state:
            raise InputError(
                f"the likelihood '{kind}' is for model.{cls.state}, and this model has "
                f"model.{settings.state}. Remove the key 'likelihood'."
            )
        return cls.from_source(source, settings)
    candidates = (cls for cls in reversed(LIKELIHOODS.values()) if cls.state == settings.state)
    return next(c for c in candidates if c.accepts(source, settings)).from_source(source, settings)


def _parse_likelihood(value: Any) -> Any:
    if isinstance(value, Mapping):
        return get_likelihood_class(value["kind"]).model_validate(value)
    return value


AnyLikelihood = Annotated[SerializeAsAny[Likelihood], BeforeValidator(_parse_likelihood)]


def draw_binomial(trials: np.ndarray, p: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if trials.max() == 1:  # several times faster
        return (rng.random(p.shape, np.float32) < p) * trials
    return rng.binomial(trials.astype(int), p).astype(np.float32)
