"""A formula fitted to training data: the terms that turn any table into a design."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, SerializeAsAny

from isdm_gis.core.errors import InputError, format_names, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.core.progress import emit_notice
from isdm_gis.model.design import Design, build_sparse
from isdm_gis.model.formula import Formula, Power, ProductSpec, SmoothSpec
from isdm_gis.model.parameters import Parameter, qualify
from isdm_gis.model.terms import TERMS
from isdm_gis.model.terms.base import (
    DenseTerm,
    IndexedTerm,
    Term,
    TermOptions,
    validate_coefficient_count,
)
from isdm_gis.model.terms.linear import Linear, Signed
from isdm_gis.model.terms.random_effect import RandomEffect
from isdm_gis.model.variables import Indicator, Scaled, Serializable, evaluate_expression

MAX_DESIGN_BYTES = 4e9


def _parse_term(value: Any) -> Any:
    return TERMS[value["kind"]].model_validate(value) if isinstance(value, Mapping) else value


class LinearPredictor(Serializable):
    """A sum of terms. It needs the columns `names`, and uses the columns `groups` if given."""

    names: tuple[str, ...]
    terms: tuple[Annotated[SerializeAsAny[Term], BeforeValidator(_parse_term)], ...]

    @classmethod
    def fit(cls, formula: Formula, table: pd.DataFrame, options: TermOptions) -> Self:
        """Fit scalings and bases to `table`, which has one row a training site or visit."""
        _validate_categorical(options.categorical, formula)
        products, terms = list(formula.products), list[Term]()
        smooths = {spec: _reduce_smooth(spec, table) for spec in formula.smooths}
        bases = (s for s in smooths.values() if isinstance(s, SmoothSpec) and s.basis != "lattice")
        validate_coefficient_count(column_count := sum(spec.size - 1 for spec in bases))
        if 4 * len(table) * column_count > MAX_DESIGN_BYTES:
            _validate_site_count(len(table.drop_duplicates(formula.names)), column_count)
        for spec, reduced in smooths.items():
            if isinstance(reduced, ProductSpec):
                products.append(reduced)
                continue
            if spec.basis not in TERMS:
                raise InputError(f"'{spec.label}': unknown bs. {suggest_names(spec.basis, TERMS)}")
            by = Scaled.fit(spec.by, table) if spec.by else None
            fitted = TERMS[spec.basis].fit(reduced, table, options)
            terms += [term.model_copy(update={"by": by}) for term in fitted]
        terms += [RandomEffect.from_spec(spec, table, options) for spec in formula.random_effects]
        linear = [Linear.from_products(products, table, options)] if products else []
        predictor = cls(names=tuple(formula.names), terms=(*linear, *terms))
        validate_coefficient_count(predictor.column_count)
        predictor._validate_rank(table)
        return predictor

    def replace_terms(self, terms: Sequence[Term], extra_names: Sequence[str] = ()) -> Self:
        return type(self)(names=(*self.names, *extra_names), terms=tuple(terms))

    def replace_intercept_sd(self, sd: float) -> Self:
        update = {"intercept_sd": sd}
        return self.replace_terms(
            [t.model_copy(update=update) if isinstance(t, Linear) else t for t in self.terms]
        )

    @property
    def dense_terms(self) -> list[DenseTerm]:
        return [term for term in self.terms if isinstance(term, DenseTerm)]

    @property
    def indexed_terms(self) -> list[IndexedTerm]:
        return [term for term in self.terms if isinstance(term, IndexedTerm)]

    @property
    def groups(self) -> list[str]:
        effects = (term for term in self.terms if isinstance(term, RandomEffect))
        return list(dict.fromkeys(name for term in effects for name in term.groups))

    @property
    def column_count(self) -> int:
        return sum(term.column_count for term in self.dense_terms)

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The levels seen in training, by categorical variable."""
        columns = (c for term in self.terms if isinstance(term, Linear) for c in term.columns)
        factors = (factor for column in columns for factor in column.factors)
        return {factor.name: factor.levels for factor in factors if isinstance(factor, Indicator)}

    def get_dense_parameters(self, options: TermOptions | None = None) -> list[Parameter]:
        """In the order of the matrix's columns. `options` matter only to their priors."""
        return [p for t in self.dense_terms for p in t.get_parameters(options or TermOptions())]

    @property
    def labels(self) -> list[str]:
        """Of the matrix's columns."""
        return [label for parameter in self.get_dense_parameters() for label in parameter.labels]

    @property
    def reported_columns(self) -> dict[int, str]:
        """The labels of the unpenalised and straight-line coefficients, by column."""
        flags = [p.is_reported for p in self.get_dense_parameters() for _ in p.labels]
        return {index: label for index, label in enumerate(self.labels) if flags[index]}

    def build_matrix(self, table: pd.DataFrame, *, covariates_only: bool = False) -> np.ndarray:
        """float32, (rows, columns). A missing value or an unknown level gives NaN.

        With `covariates_only`, spatial and signed columns are 0, and `table` need not have them.
        """
        matrix = np.zeros((len(table), self.column_count), np.float32)
        for term, columns in self._iterate_columns():
            if not (covariates_only and (term.is_spatial or isinstance(term, Signed))):
                term.fill_columns(table, matrix[:, columns])
                if term.by:
                    matrix[:, columns] *= term.compute_multiplier(table)
        return matrix

    def find_defined_rows(self, table: pd.DataFrame) -> np.ndarray:
        """Which rows have a value of every term of the covariates."""
        terms = [t for t in self.dense_terms if not (t.is_spatial or isinstance(t, Signed))]
        columns = (values for term in terms for _, values in term.get_linear_columns(table))
        return np.isfinite(sum(columns, np.zeros(len(table))))

    def collect_keys(self, table: pd.DataFrame) -> dict[str, np.ndarray]:
        """By indexed term, the sorted keys of the levels that `table` takes."""
        return {t.label: np.unique(t.locate_levels(table).keys) for t in self.indexed_terms}

    def build_design(
        self, part: str, table: pd.DataFrame, keys: Mapping[str, np.ndarray]
    ) -> Design:
        """For the training rows of the model's `part`, whose levels are among `keys`."""
        row = np.zeros(len(table), np.intp)
        if self.names:
            row = table.groupby(list(self.names), sort=False, dropna=False).ngroup().to_numpy()
        first = np.unique(row, return_index=True)[1]
        _validate_site_count(len(first), self.column_count)
        names = tuple(qualify(part, parameter.name) for parameter in self.get_dense_parameters())
        design = Design(names, self.build_matrix(table.iloc[first]), row)
        if not (terms := self.indexed_terms):
            return design
        columns, weights, start = [], [], 0
        for term in terms:
            lookup = term.locate_levels(table)
            columns.append(start + np.searchsorted(keys[term.label], lookup.keys).astype(np.int32))
            weights.append(lookup.weights)
            start += len(keys[term.label])
        return replace(
            design,
            indexed_names=tuple(qualify(part, term.label) for term in terms),
            sparse=build_sparse(np.hstack(columns), np.hstack(weights), start),
        )

    def _iterate_columns(self) -> Iterator[tuple[DenseTerm, slice]]:
        start = 0
        for term in self.dense_terms:
            yield term, slice(start, start := start + term.column_count)

    def _validate_rank(self, table: pd.DataFrame) -> None:
        """Refuse a term that the others determine: the data could not tell their effects apart."""
        terms = [term for term in self.dense_terms if not term.by]
        if not (columns := [pair for term in terms for pair in term.get_linear_columns(table)]):
            return
        labels, values = zip(*columns, strict=True)
        if len(table) < len(labels):
            raise InputError(f"{len(table)} records are too few for {len(labels)} linear terms.")
        triangle = np.asarray(np.linalg.qr(np.column_stack(values), mode="r"))
        norms = np.linalg.norm(triangle, axis=0)
        for last in np.flatnonzero(np.abs(triangle.diagonal()) <= 1e-6 * norms):
            loadings = np.linalg.solve(triangle[:last, :last], triangle[:last, last]) * norms[:last]
            others = [labels[i] for i in np.flatnonzero(np.abs(loadings) > 1e-3 * norms[last])]
            cause = f"repeats {format_names(others)}" if others else "is 0 in every record"
            raise InputError(
                f"the term '{labels[last]}' {cause}, so its effect cannot be estimated. "
                "Take it out of the formula."
            )


def validate_design_size(row_count: int, column_count: int, unit: str, hint: str) -> None:
    if (byte_count := 4 * row_count * column_count) > MAX_DESIGN_BYTES:
        raise InputError(
            f"{row_count:,} {unit} and {column_count} coefficients need "
            f"{byte_count / 1e9:.1f} GB, and the limit is {MAX_DESIGN_BYTES / 1e9:.0f} GB. {hint}"
        )


def _validate_site_count(row_count: int, column_count: int) -> None:
    validate_design_size(row_count, column_count, "distinct sites", "Thin the records, or lower k.")


def _validate_categorical(categorical: Collection[str], formula: Formula) -> None:
    bare = {Power(f"`{name}`") for name in categorical}
    used = [p.expression for spec in formula.products for p in spec.powers if p not in bare]
    for expression in [*used, *formula.nonlinear_expressions]:
        if "==" not in expression and "!=" not in expression:
            for name in set(Expression.parse(expression).names) & set(categorical):
                raise InputError(
                    f"'{name}' holds class codes, which have no order. Write it as C({name}), "
                    "or use the share of chosen classes as the covariate."
                )


def _reduce_smooth(spec: SmoothSpec, table: pd.DataFrame) -> SmoothSpec | ProductSpec:
    if len(spec.expressions) > 1 or spec.basis != "tp":
        return spec
    values = evaluate_expression(spec.expressions[0], table)
    distinct_count = len(np.unique(values, equal_nan=False))
    if distinct_count >= spec.size or distinct_count == 1:
        return spec
    result = "it is fitted as a straight line" if distinct_count == 2 else f"k is {distinct_count}"
    emit_notice(f"{spec.label} has only {distinct_count} distinct values, so {result}.")
    if distinct_count > 2:
        return replace(spec, size=distinct_count)
    return ProductSpec(spec.label, tuple(Power(e) for e in (*spec.expressions, spec.by) if e))
