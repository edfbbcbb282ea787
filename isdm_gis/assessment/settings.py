"""The [validation] and [compare] sections."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from isdm_gis.core.settings import Metres, Settings
from isdm_gis.modeling.settings import Specification
from isdm_gis.surveys.settings import Years

ALL_SOURCES = "all"  # in the place of a source's name, in tables of scores
PAPER_HOLDOUT = 0.2
PAPER_SPLIT_YEAR = 2015


class ValidationSettings(Settings):
    folds: int | None = Field(default=None, ge=2, le=20)
    holdout: float | None = Field(default=None, gt=0, le=0.5)
    block: Metres | None = None
    years: Years | None = None

    @model_validator(mode="after")
    def _one_scheme(self) -> Self:
        if self.folds and self.holdout:
            raise ValueError("give 'folds' or 'holdout', not both.")
        if self.years and (self.folds or self.holdout or self.block):
            raise ValueError(
                "'years' holds out whole years, so remove 'folds', 'holdout' and 'block'."
            )
        return self

    @property
    def shares(self) -> list[float]:
        """The share of the records that each fit holds out."""
        return [1 / self.folds] * self.folds if self.folds else [self.holdout or PAPER_HOLDOUT]

    @property
    def described(self) -> str:
        if self.years:
            first, last = self.years
            return f"the records of {first}" + f" to {last}" * (last > first)
        what = f"{self.block / 1000:g}-km blocks" if self.block else "places"
        return f"{self.folds} folds of {what}" if self.folds else f"{self.shares[0]:.0%} of {what}"


class CompareSettings(Settings):
    unreliable: str | None = None
    split_year: int = PAPER_SPLIT_YEAR


class AssessedSpecification(Specification):
    validation: ValidationSettings | None = None
    compare: CompareSettings = Field(default_factory=CompareSettings)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @property
    def has_validation_blocks(self) -> bool:
        return bool(self.validation and self.validation.block)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` merged in recursively."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_tables else value
    return result
