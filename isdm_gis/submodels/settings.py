"""The [submodels.NAME] and [metamodel] sections."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from isdm_gis.core.settings import InputPath, Names, Settings
from isdm_gis.covariates.recipes import Files
from isdm_gis.geo.settings import RasterOptions
from isdm_gis.model.formula import parse_formula
from isdm_gis.model.settings import FormulaText

MAX_WEIGHT = 1e6
MAX_TRIALS = 1_000_000


def _weight(weight: float) -> float:
    if not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(
            f"{weight:g} is not a weight. Give 1 to count the sub-model in full, less to trust it "
            f"less, or 0 to leave it out. It cannot be negative, or over {MAX_WEIGHT:,.0f}."
        )
    return weight


def _trials(value: Any) -> Any:
    if value != "sites" and not (type(value) is int and 1 <= value <= MAX_TRIALS):
        raise ValueError(f'{value!r} is not a whole number from 1 to {MAX_TRIALS:,}, or "sites".')
    return value


class BaseSubmodelSettings(Settings):
    kind: ClassVar[str]
    weight: Annotated[float, AfterValidator(_weight)] = 1.0
    species: Names = ()
    scenario: Annotated[str | None, BeforeValidator(str)] = None  # TOML reads 2100 as a number

    @property
    def files(self) -> tuple[Path, ...]:
        raise NotImplementedError

    @property
    def described(self) -> dict[str, Any]:
        """As a fit stores it, with files by name alone."""
        files = [file.name for file in self.files]
        return {"kind": self.kind, "weight": self.weight, "scenario": self.scenario, "files": files}


class RasterSettings(BaseSubmodelSettings, RasterOptions):
    kind = "probability raster"
    probability: Files
    trials: Annotated[int | Literal["sites"], BeforeValidator(_trials)] = 1

    @property
    def files(self) -> tuple[Path, ...]:
        return self.probability


class ExperimentSettings(BaseSubmodelSettings):
    kind = "experiment"
    experiment: InputPath
    layer: str | None = None
    decimal: Literal[".", ","] | None = None
    growth: str | None = None
    standard_error: str | None = None
    probability: str | None = None
    formula: FormulaText
    at: dict[str, float | str] = Field(default_factory=dict)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.experiment,)

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        value = tuple(map(bool, (self.growth, self.standard_error, self.probability)))
        if value not in ((True, True, False), (False, False, True)):
            raise ValueError(
                "name the experiment's columns: either 'growth' and 'standard_error', or "
                "'probability'."
            )
        formula = parse_formula(self.formula)
        if formula.smooths or formula.random_effects:
            raise ValueError(
                f"'{self.formula}': an experiment's formula cannot hold s() or (1 | g). Use a "
                "polynomial, such as rain + I(rain**2); the model's own formula may still use "
                "s(rain)."
            )
        if not formula.names:
            raise ValueError("the formula must name the covariates that the experiment varied.")
        for name in self.at.keys() & formula.names:
            raise ValueError(
                f"at: the experiment varies '{name}', so it cannot be held. Remove it."
            )
        return self


class PriorFitSettings(BaseSubmodelSettings):
    kind = "earlier fit"
    fit: InputPath
    fitted_as: str | None = None

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.fit,)

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.scenario:
            raise ValueError("an earlier fit is the prior of every map; remove 'scenario'.")
        if self.weight > 1:
            raise ValueError(
                f"weight = {self.weight:g} would count the earlier records more than once. Give a "
                "weight from 0 to 1."
            )
        return self


KINDS: dict[str, type[BaseSubmodelSettings]] = {
    "experiment": ExperimentSettings,
    "fit": PriorFitSettings,
    "probability": RasterSettings,
}


def _parse_submodel(value: Any, info: ValidationInfo) -> BaseSubmodelSettings:
    for key, kind in KINDS.items():
        if isinstance(value, Mapping) and key in value:
            return kind.model_validate(value, context=info.context)
    raise ValueError(
        "a sub-model is a section with one of the keys 'probability' (a raster), 'experiment' "
        "(a table) and 'fit' (an earlier fit.nc)."
    )


SubmodelSettings = Annotated[BaseSubmodelSettings, PlainValidator(_parse_submodel)]


class MetamodelSettings(Settings):
    """`surface` names the two covariates that a figure shows ψ and its SD over."""

    surface: tuple[str, str] | None = None
