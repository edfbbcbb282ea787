"""The contract of a term: its prior, its stored basis, and its prediction for new data."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from isdm_gis.core.errors import InputError
from isdm_gis.model.formula import MAX_COEFFICIENTS, SmoothSpec
from isdm_gis.model.parameters import GAMMA_PRECISION, Parameter, Prior
from isdm_gis.model.settings import ModelSettings
from isdm_gis.model.variables import Scaled, Serializable


@dataclass(frozen=True)
class TermOptions:
    """What terms need of the model's settings. `cell_size` is the map's, in km, or 0."""

    standardize: bool = True
    categorical: Collection[str] = ()
    prior_sd: float = 2.5
    jagam: bool = False
    random_effect_prior: Prior | None = None
    cell_size: float = 0.0

    @classmethod
    def from_settings(
        cls, settings: ModelSettings, categorical: Collection[str] = (), cell_size: float = 0.0
    ) -> Self:
        variance = settings.random_effect_prior
        prior = Prior(GAMMA_PRECISION, variance.inverse_gamma) if variance else None
        jagam = settings.smoothing_prior == "jagam"
        return cls(settings.standardize, categorical, settings.prior_sd, jagam, prior, cell_size)


class Term(Serializable):
    """`kind` is its name in the registry and in `s(..., bs=)`. It is multiplied by `by`."""

    kind: str
    label: str
    by: Scaled | None = None

    @classmethod
    def fit(cls, spec: SmoothSpec, table: pd.DataFrame, options: TermOptions) -> Sequence[Self]:
        """The terms for one smooth of a formula, from a table with one row a training site."""
        raise NotImplementedError

    @property
    def is_spatial(self) -> bool:
        return False

    @property
    def resolution(self) -> float | None:
        """Of a spatial term: the size of the smallest feature that it can show, in km."""
        return None

    def compute_multiplier(self, table: pd.DataFrame) -> np.ndarray:
        """The values of `by`, with shape (rows, 1)."""
        values = np.ones(len(table)) if self.by is None else self.by.evaluate(table)
        return values.astype(np.float32)[:, None]


class DenseTerm(Term):
    """A term with a column of the design matrix for each coefficient."""

    @property
    @abstractmethod
    def column_count(self) -> int: ...

    @abstractmethod
    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        """Its coefficients, in the order of its columns."""

    @abstractmethod
    def fill_columns(self, table: pd.DataFrame, out: np.ndarray) -> None:
        """Write its columns into `out`. A missing value or an unknown level gives NaN."""

    def get_linear_columns(self, table: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
        """The labels and values of its unpenalised directions, which no other term may repeat."""
        return []

    def predict_exterior(
        self, table: pd.DataFrame, hyperparameters: Mapping[str, np.ndarray], salt: str
    ) -> tuple[csr_array, np.ndarray] | None:
        """Draws from its prior where its columns do not reach, as factors of (row, draw)."""
        return None


class Lookup(NamedTuple):
    """The levels that each row takes, as int64 `keys` with `weights`, both (rows, entries)."""

    keys: np.ndarray
    weights: np.ndarray


class IndexedTerm(Term):
    """A term with a few of many levels at each row. The levels are Normal(0, SD).

    Prediction takes a level without draws from its prior: jointly over rows, or, where
    `is_integrated`, by averaging the response over it.
    """

    is_integrated: ClassVar[bool] = False

    @abstractmethod
    def locate_levels(self, table: pd.DataFrame) -> Lookup: ...

    @abstractmethod
    def get_parameter(self, keys: np.ndarray, options: TermOptions) -> Parameter:
        """Its levels with these keys. The first hyperparameter is their SD."""

    @property
    @abstractmethod
    def min_locations(self) -> int:
        """A level that fewer locations inform could identify them, so a shared fit omits it."""

    @property
    def sd_name(self) -> str:
        return f"{self.label}[sd]"


def validate_coefficient_count(coefficient_count: int) -> None:
    if coefficient_count > MAX_COEFFICIENTS:
        raise InputError(
            f"the formula needs at least {coefficient_count} coefficients, and the limit is "
            f"{MAX_COEFFICIENTS}. Use fewer terms, classes or a lower k."
        )


TERMS: dict[str, type[Term]] = {}


def register_term(term: type[Term]) -> type[Term]:
    """Make a term available to formulas and saved fits, under the default of its `kind`."""
    TERMS[term.model_fields["kind"].default] = term
    return term
