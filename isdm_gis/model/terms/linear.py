"""Unpenalised terms: products of scaled variables and levels, signed columns, and effort."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.model.formula import Power, ProductSpec
from isdm_gis.model.parameters import Parameter, Prior
from isdm_gis.model.terms.base import DenseTerm, TermOptions, validate_coefficient_count
from isdm_gis.model.variables import Indicator, Scaled, Serializable, factorize_levels

MAX_CLASSES = 100
INTERCEPT = "Intercept"


class Column(Serializable):
    """The product of its factors."""

    label: str
    factors: tuple[Annotated[Scaled | Indicator, Field(discriminator="kind")], ...]

    def evaluate(self, table: pd.DataFrame) -> np.ndarray:
        values = np.ones(len(table))
        for factor in self.factors:
            values *= factor.evaluate(table)
        return values


class Linear(DenseTerm):
    """Columns whose coefficients are Normal(0, prior_sd). The intercept may have its own SD."""

    kind: str = "linear"
    label: str = "coefficients"
    columns: tuple[Column, ...]
    intercept_sd: float | None = None

    @classmethod
    def from_products(
        cls, specs: Sequence[ProductSpec], table: pd.DataFrame, options: TermOptions
    ) -> Self:
        """Text variables and `options.categorical` are categorical without C()."""
        text = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
        specs = [_mark_categories(spec, {*options.categorical, *text}) for spec in specs]
        columns: list[Column] = []
        for spec in specs:
            for column in _fit_columns(spec, specs, table, options.standardize):
                columns.append(column)
                validate_coefficient_count(len(columns))
        return cls(columns=tuple(columns))

    @property
    def column_count(self) -> int:
        return len(self.columns)

    @property
    def labels(self) -> list[str]:
        return [column.label for column in self.columns]

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        is_intercept = np.array(self.labels) == INTERCEPT
        sd = np.where(is_intercept, self.intercept_sd or options.prior_sd, options.prior_sd)
        return [Parameter(self.label, self.labels, sd=sd)]

    def fill_columns(self, table: pd.DataFrame, out: np.ndarray) -> None:
        for index, column in enumerate(self.columns):
            out[:, index] = column.evaluate(table)

    def get_linear_columns(self, table: pd.DataFrame) -> list[tuple[str, np.ndarray]]:
        return [(column.label, column.evaluate(table)) for column in self.columns]


class Signed(Linear):
    """A column whose coefficient is half-normal, with that sign."""

    kind: str = "signed"
    sign: Literal[-1, 1]

    @classmethod
    def from_expression(cls, expression: str, sign: Literal[-1, 1], table: pd.DataFrame) -> Self:
        label = expression.replace("`", "")
        column = Column(label=label, factors=(Scaled.fit(expression, table),))
        return cls(label=label, columns=(column,), sign=sign)

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        prior = Prior("HalfNormal", (options.prior_sd,))
        return [Parameter(self.label, self.labels, sd=self.sign, prior=prior)]


class Effort(Linear):
    """Columns of effort, each divided by its mean, whose coefficients are Exponential(1)."""

    kind: str = "effort"
    label: str = "effort"

    @classmethod
    def from_means(cls, means: dict[str, float]) -> Self:
        columns = [
            Column(label=name, factors=(Scaled(expression=f"`{name}`", scale=mean),))
            for name, mean in means.items()
        ]
        return cls(columns=tuple(columns))

    @property
    def means(self) -> dict[str, float]:
        return {c.label: f.scale for c in self.columns for f in c.factors if isinstance(f, Scaled)}

    def get_parameters(self, options: TermOptions) -> list[Parameter]:
        return [Parameter(self.label, self.labels, prior=Prior("Exponential", (1.0,)))]


def _mark_categories(spec: ProductSpec, categorical: Collection[str]) -> ProductSpec:
    by_power = {Power(f"`{name}`"): name for name in categorical}
    names = tuple(by_power[power] for power in spec.powers if power in by_power)
    powers = tuple(power for power in spec.powers if power not in by_power)
    return replace(spec, powers=powers, categories=spec.categories + names)


def _fit_columns(
    spec: ProductSpec, specs: Sequence[ProductSpec], table: pd.DataFrame, standardize: bool
) -> Iterator[Column]:
    scaled = tuple(
        Scaled.fit(power.expression, table, standardize=standardize, exponent=power.exponent)
        for power in spec.powers
    )
    choices = []
    for name in spec.categories:
        levels = tuple(factorize_levels(table[name])[1])
        if not 1 < len(levels) <= MAX_CLASSES:
            hint = f" For more, use a random effect: (1 | {name})." * (len(levels) > 1)
            raise InputError(
                f"'{name}' has {len(levels)} class(es) among the records "
                f"({format_names(levels, 4)}), "
                f"and a categorical term needs 2 to {MAX_CLASSES}.{hint}"
            )
        # The first level is the reference, unless no other term would carry its effect.
        rest = ({*spec.powers}, {*spec.categories} - {name})
        has_reference = any(({*other.powers}, {*other.categories}) == rest for other in specs)
        choices.append(
            [Indicator(name=name, level=level, levels=levels) for level in levels[has_reference:]]
        )
    for indicators in product(*choices):
        label = spec.label + "".join(f"[{indicator.level}]" for indicator in indicators)
        yield Column(label=label, factors=scaled + indicators)
