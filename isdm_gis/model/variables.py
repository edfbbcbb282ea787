"""Variables as the model sees them: scaled once on the training sites, and reused ever after."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from isdm_gis.core.errors import InputError
from isdm_gis.core.expression import Expression

FloatArray = Annotated[
    np.ndarray,
    PlainValidator(lambda values: np.asarray(values, dtype=float)),
    PlainSerializer(lambda values: values.tolist()),
]


class Serializable(BaseModel):
    """Something fitted to the training data that a saved fit stores as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def evaluate_expression(expression: str, table: pd.DataFrame) -> np.ndarray:
    parsed = Expression.parse(expression)
    for name in parsed.names:
        if not pd.api.types.is_numeric_dtype(table[name]):
            raise InputError(
                f"'{name}' holds text, such as '{table[name].dropna().iloc[0]}', where the formula "
                f"needs numbers. Use it as a category, C({name}), or correct the column."
            )
    return parsed.evaluate({name: table[name].to_numpy(dtype=float) for name in parsed.names})


class Scaled(Serializable):
    """((expression - centre) / scale) ** exponent"""

    kind: Literal["scaled"] = "scaled"
    expression: str
    centre: float = 0.0
    scale: float = 1.0
    exponent: int = 1

    @classmethod
    def fit(
        cls, expression: str, table: pd.DataFrame, *, standardize: bool = True, exponent: int = 1
    ) -> Self:
        values = evaluate_expression(expression, table)
        label = expression.replace("`", "")
        if undefined_count := np.isnan(values).sum():
            raise InputError(
                f"'{label}' is undefined or infinite for {undefined_count} of {len(values)} "
                "records. For a variable with zeros, use log1p instead of log."
            )
        if np.ptp(values) <= np.finfo(np.float32).eps * np.abs(values).max():
            raise InputError(
                f"'{label}' is {values[0]:g} in every record, so its effect cannot be estimated. "
                "Take it out of the formula."
            )
        centre, scale = (values.mean(), values.std(ddof=1)) if standardize else (0.0, 1.0)
        return cls(expression=expression, centre=centre, scale=scale, exponent=exponent)

    def evaluate(self, table: pd.DataFrame) -> np.ndarray:
        values = evaluate_expression(self.expression, table)
        return ((values - self.centre) / self.scale) ** self.exponent


class Indicator(Serializable):
    """1 for one level of a variable, 0 for its other `levels`, and NaN for any else."""

    kind: Literal["level"] = "level"
    name: str
    level: str
    levels: tuple[str, ...]

    def evaluate(self, table: pd.DataFrame) -> np.ndarray:
        codes, labels = factorize_levels(table[self.name])
        values = [label == self.level if label in self.levels else np.nan for label in labels]
        return np.array([*values, np.nan], dtype=float)[codes]


def format_level(value: Any) -> str:
    """One spelling for a level, whether a table gave 41 or a raster gave 41.0."""
    return value if isinstance(value, str) else f"{float(value):.15g}"


def factorize_levels(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each value's index in the sorted labels of the levels, or -1 where it is missing."""
    codes, levels = pd.factorize(values, sort=True)
    return codes, [format_level(level) for level in levels]


def compute_typical_values(
    table: pd.DataFrame, categorical: Collection[str]
) -> dict[str, float | str]:
    """Each column's mean, or its most frequent level."""
    return {
        str(name): format_level(column.mode().iloc[0])
        if name in categorical
        else float(column.mean())
        for name, column in table.items()
    }


def aggregate_groups(
    values: pd.DataFrame, group: np.ndarray, categorical: Collection[str]
) -> pd.DataFrame:
    """One row a group, numbered from 0: means of numbers, and the most frequent of levels."""
    rows = pd.DataFrame(index=range(group.max() + 1))
    for name, column in values.items():
        if name in categorical or not pd.api.types.is_numeric_dtype(column):
            counts = column.groupby([group, column]).size().sort_values(kind="stable")
            pairs = counts.index.to_frame(index=False, name=["group", "level"])
            rows[name] = pairs.groupby("group")["level"].last()
        else:
            # Equal values must stay exactly equal, to share a row of the design.
            groups = column.groupby(group)
            rows[name] = groups.mean().clip(groups.min(), groups.max())
    return rows
