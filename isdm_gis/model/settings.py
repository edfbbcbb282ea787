"""The [model] section, and the keys of a source that say how it observes the species."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, PositiveFloat, model_validator

from isdm_gis.core.settings import Metres, Names, Settings, SquareKilometres
from isdm_gis.model.formula import YEAR, Formula, parse_formula

STATE_PARTS = "occupancy", "abundance", "colonization", "extinction"
OCCUPANCY, ABUNDANCE, COLONIZATION, EXTINCTION = STATE_PARTS
DYNAMIC_PARTS = OCCUPANCY, COLONIZATION, EXTINCTION
NEGATIVE_BINOMIAL = "negative-binomial"
PERFECT = "perfect"
FALSE_POSITIVE_RATE = "false positive rate"  # as a term of a source
Role = Literal["likelihood", "false-positive", "covariate", "excluded"]


def list_quantities(state: str) -> list[str]:
    """What a model of that state predicts at a site."""
    return list(dict.fromkeys([OCCUPANCY, state]))


def _parsable(text: str) -> str:
    parse_formula(text)
    return text


FormulaText = Annotated[str, AfterValidator(_parsable)]


class RandomEffectPrior(Settings):
    """The shape and scale of an inverse gamma prior on each variance."""

    inverse_gamma: tuple[PositiveFloat, PositiveFloat]


class ModelSettings(Settings):
    occupancy: FormulaText | None = None
    abundance: FormulaText | None = None
    abundance_distribution: Literal["poisson", "negative-binomial"] | None = None
    site_area: SquareKilometres | None = None
    colonization: FormulaText | None = None
    extinction: FormulaText | None = None
    community: bool = False
    standardize: bool = True
    prior_sd: PositiveFloat = 2.5
    smoothing_prior: Literal["lognormal", "jagam"] = "lognormal"
    random_effect_prior: RandomEffectPrior | None = None
    summary_form: Literal["log", "raw"] = "log"
    summary_radius: Metres = 1000.0

    @model_validator(mode="after")
    def _check_state(self) -> Self:
        if self.occupancy is None and self.abundance is None:
            raise ValueError("the key 'occupancy' is missing; add it, or 'abundance' for counts.")
        if self.abundance is None:
            for key in ("abundance_distribution", "site_area"):
                if getattr(self, key):
                    raise ValueError(f"'{key}' needs 'abundance' instead of 'occupancy'.")
        elif self.occupancy is not None:
            raise ValueError(
                "give 'occupancy' or 'abundance', not both. An abundance model maps occupancy too."
            )
        elif self.colonization or self.extinction:
            raise ValueError(
                "'abundance' does not take 'colonization' and 'extinction'. Remove them, and add a "
                "year term for a trend."
            )
        return self

    @model_validator(mode="after")
    def _check_dynamics(self) -> Self:
        if (self.colonization is None) != (self.extinction is None):
            raise ValueError(
                "a dynamic model needs both 'colonization' and 'extinction'. For a constant rate, "
                'give the formula "1".'
            )
        if self.is_dynamic and YEAR in self.formulas[OCCUPANCY].columns:
            raise ValueError(
                "in a dynamic model, 'occupancy' is of the first year alone, so it cannot use "
                f"'{YEAR}'. Move that term to 'colonization' or 'extinction'."
            )
        return self

    @property
    def state(self) -> str:
        """The part that sets the level of the state."""
        return OCCUPANCY if self.abundance is None else ABUNDANCE

    @property
    def state_formula(self) -> str:
        return getattr(self, self.state)

    @property
    def is_dynamic(self) -> bool:
        return self.colonization is not None

    @property
    def formulas(self) -> dict[str, Formula]:
        """The state's formulas, by part. The first sets its level."""
        return {part: parse_formula(text) for part in STATE_PARTS if (text := getattr(self, part))}

    @property
    def formula(self) -> Formula:
        """All the state's terms together, for the variables that they read."""
        formulas = self.formulas.values()
        return Formula(
            tuple(spec for formula in formulas for spec in formula.products),
            tuple(spec for formula in formulas for spec in formula.smooths),
            tuple(spec for formula in formulas for spec in formula.random_effects),
        )


class ObservationSettings(Settings):
    detection: FormulaText | None = None
    likelihood: str | None = None
    effort: Names = ()
    site_by_cell: bool = False
    support: Metres | None = None
    bias: FormulaText | None = None
    role: Role = "likelihood"
    split_year: int | None = None
    historic_role: Role | None = None

    @model_validator(mode="after")
    def _one_linear_detection_model(self) -> Self:
        if sum(map(bool, (self.detection, self.effort, self.bias))) > 1:
            raise ValueError("a source takes only one of 'detection', 'effort' and 'bias'.")
        if self.perfect and "false-positive" in (self.role, self.historic_role):
            raise ValueError("perfect detection has no false positives. Remove one of the two.")
        if self.historic_role and self.split_year is None:
            raise ValueError("'historic_role' needs 'split_year', the first year that is current.")
        return self

    @property
    def perfect(self) -> bool:
        return (self.detection or "").strip().casefold() == PERFECT

    @property
    def formula(self) -> Formula | None:
        """The detection or bias formula, or None when detection is perfect or follows effort."""
        if self.perfect or self.effort:
            return None
        return parse_formula(self.detection or self.bias or "1")

    @property
    def columns(self) -> list[str]:
        """The names that the detection model reads."""
        return self.formula.columns if self.formula else list(self.effort)
