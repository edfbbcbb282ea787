"""The [planning] section, which is also the options of `isdm plan`."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from isdm_gis.core.settings import METRES_PER_UNIT, InputPath, Names, Settings, as_list

Export = Literal["marxan", "prioritizr", "zonation"]
SQUARE_METRES_IN = {"km2": 1e6, "km²": 1e6, "ha": 1e4}
# A hexagon's area over the square of its width between opposite sides.
HEXAGON_SHAPE = math.sqrt(3) / 2


def parse_hexagon_width(size: object) -> float:
    """Metres between opposite sides, from such a length or from an area."""
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(m|km|km2|km²|ha)\s*", str(size).lower())
    if not match or float(match[1]) == 0:
        raise ValueError(
            f'{size!r} is not a size. Give a width, as "5km", or an area, as "25km2" or "100ha".'
        )
    if match[2] in METRES_PER_UNIT:
        return float(match[1]) * METRES_PER_UNIT[match[2]]
    return math.sqrt(float(match[1]) * SQUARE_METRES_IN[match[2]] / HEXAGON_SHAPE)


def _reject_percentage(value: object) -> object:
    if isinstance(value, int | float) and 1 < value <= 100:
        raise ValueError(f"{value:g} is over 1. Give a share, such as {value / 100:g}.")
    return value


Fraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_reject_percentage)]


class PlanningSettings(Settings):
    """docs/planning.md explains each key."""

    units: InputPath | None = None
    units_layer: str | None = None
    id: str | None = None
    cost: str | None = None
    hexagons: Annotated[float, BeforeValidator(parse_hexagon_width)] | None = None
    protected: InputPath | None = None
    protected_layer: str | None = None
    threshold: Annotated[Fraction, Field(lt=1)] | None = None
    survey_detection: Fraction = 1.0
    exports: Annotated[tuple[Export, ...], BeforeValidator(as_list)] | None = None
    amount: Literal["mean", "lower"] = "mean"
    target: Fraction = 0.3
    include_unreliable: Names = ()
    scenario: Annotated[str | None, BeforeValidator(str)] = None  # TOML reads 2100 as a number

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.units and self.hexagons:
            raise ValueError("give 'units' or 'hexagons', not both.")
        needs = {"units_layer": "units", "id": "units", "cost": "units"}
        for key, needed in (needs | {"protected_layer": "protected"}).items():
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"'{key}' goes with '{needed}'; give that too, or remove it.")
        for export in self.selected_exports:
            if export != "zonation" and not self.has_units:
                raise ValueError(f"the export for {export} needs 'units' or 'hexagons'.")
        return self

    @property
    def has_units(self) -> bool:
        return bool(self.units or self.hexagons)

    @property
    def selected_exports(self) -> tuple[Export, ...]:
        if self.exports is not None:
            return self.exports
        return ("marxan", "prioritizr", "zonation") if self.has_units else ("zonation",)
