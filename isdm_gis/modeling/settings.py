"""The settings of a model: its sources, covariates and sub-models, checked against each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from isdm_gis.core.errors import InputError, format_names, suggest_names
from isdm_gis.core.progress import emit_notice
from isdm_gis.core.settings import Names, Settings
from isdm_gis.covariates.extract import drop_coordinate_names
from isdm_gis.covariates.recipes import (
    COORDINATES,
    Recipe,
    list_mappable_covariates,
    list_yearly_covariates,
    sort_by_dependency,
)
from isdm_gis.inference.settings import SamplingSettings
from isdm_gis.model.formula import YEAR, Formula
from isdm_gis.model.settings import PERFECT, ModelSettings, ObservationSettings
from isdm_gis.modeling.default_detection import DEFAULT_FORMULAS, DefaultDetection
from isdm_gis.submodels.settings import (
    BaseSubmodelSettings,
    MetamodelSettings,
    PriorFitSettings,
    SubmodelSettings,
)
from isdm_gis.surveys.settings import FORMATS, SurveySettings, TableSettings

PAPER_EBIRD_EFFORT = ("duration", "distance")


class SourceSettings(Settings):
    """One [sources.NAME] section, split into what to read and how it observes the species."""

    survey: SurveySettings
    observation: ObservationSettings

    @model_validator(mode="wrap")
    @classmethod
    def _split_keys(cls, section: Any, handler: Any, info: ValidationInfo) -> Self:
        if isinstance(section, cls):
            return section
        if not isinstance(section, Mapping):
            raise ValueError('a source is a section of keys, such as path = "surveys.csv".')
        name = str(section.get("format", "table")).casefold()
        if name not in FORMATS:
            raise ValueError(
                f"unknown format '{section['format']}'. {suggest_names(name, FORMATS)}"
            )
        valid_keys = [*FORMATS[name].model_fields, *ObservationSettings.model_fields]
        for key in section.keys() - valid_keys:
            raise ValueError(f"unknown key '{key}'. {suggest_names(key, valid_keys)}")
        if section.get("site") and section.get("site_by_cell"):
            raise ValueError("give 'site' or 'site_by_cell', not both.")
        survey_keys = {**section, "format": name}
        observation_keys = {
            key: survey_keys.pop(key) for key in ObservationSettings.model_fields & section.keys()
        }
        source = cls.model_construct(
            survey=FORMATS[name].model_validate(survey_keys, context=info.context),
            observation=ObservationSettings.model_validate(observation_keys),
        )
        source._check_presence_only()
        if section.get("stops_crs") and not section.get("stops"):
            raise ValueError("'stops_crs' is the CRS of the table 'stops'. Add that, or remove it.")
        return source

    @property
    def presence_only(self) -> bool:
        return self.survey.format == "gbif" or getattr(self.survey, "presence_only", False)

    @property
    def roles(self) -> set[str]:
        return {self.observation.role, self.observation.historic_role or self.observation.role}

    @property
    def by_record(self) -> bool:
        """Whether its records enter the likelihood one by one, each with its covariates."""
        return not self.presence_only and bool(self.roles & {"likelihood", "false-positive"})

    @property
    def is_ebird_checklists(self) -> bool:
        return self.survey.format == "ebird" and not self.presence_only

    @property
    def unused_keys(self) -> list[str]:
        """The keys that are set but have no effect while no record is in the likelihood."""
        if self.roles & {"likelihood", "false-positive"}:
            return []
        values = {"thin": self.survey.thin, "site": self.survey.site, **dict(self.observation)}
        role_keys = ("role", "split_year", "historic_role")
        return [key for key, value in values.items() if value and key not in role_keys]

    def resolve_detection(self, covariates: Mapping[str, Recipe]) -> Self:
        """Give a download its default detection model, unless `detection` or `effort` is set."""
        observation, file_format = self.observation, self.survey.format
        if file_format not in DEFAULT_FORMULAS or not self.by_record or observation.detection:
            return self
        has_effort = "effort" in observation.model_fields_set
        # False positives are proportional to effort only in the effort model.
        needs_effort = self.is_ebird_checklists and "false-positive" in self.roles
        if not (has_effort or needs_effort or observation.likelihood == PERFECT):
            observation = DefaultDetection.from_settings(observation, file_format, covariates)
        elif self.is_ebird_checklists:
            effort = observation.effort if has_effort else PAPER_EBIRD_EFFORT
            # A covariate shadows the column of its name, and column lookup ignores underscores.
            layers = {name for name, recipe in covariates.items() if not recipe.column}
            shadowed = layers & {*PAPER_EBIRD_EFFORT}
            effort = tuple(f"{name}_" if name in shadowed else name for name in effort)
            observation = observation.model_copy(update={"effort": effort})
        return self.model_copy(update={"observation": observation})

    def _check_presence_only(self) -> None:
        observation = self.observation
        if observation.bias and not self.presence_only:
            raise ValueError("'bias' is for presence-only records; surveys take 'detection'.")
        for key in ("site", "sampling", "same_download") if self.presence_only else ():
            if getattr(self.survey, key, None):
                raise ValueError(f"presence-only records do not take '{key}'; remove it.")
        keys = ("detection", "effort", "support", "site_by_cell")
        keys_set = [key for key in keys if getattr(observation, key)] + [
            *self.roles & {"false-positive"}
        ]
        if keys_set and self.presence_only:
            raise ValueError(
                f"presence-only records do not take '{keys_set[0]}'. Give what makes a cell more "
                "often visited as a 'bias' formula."
            )


class Specification(Settings):
    """The sections of a project that define its models."""

    species: Annotated[Names, Field(min_length=1)]
    seed: NonNegativeInt = 1
    covariates: dict[str, Recipe] = Field(default_factory=dict)
    scenarios: dict[str, dict[str, Recipe]] = Field(default_factory=dict)
    sources: dict[str, SourceSettings] = Field(min_length=1)
    submodels: dict[str, SubmodelSettings] = Field(default_factory=dict)
    model: ModelSettings
    metamodel: MetamodelSettings = Field(default_factory=MetamodelSettings)
    sampling: SamplingSettings = Field(default_factory=SamplingSettings)

    @field_validator("sources")
    @classmethod
    def _resolve_detection(
        cls, sources: dict[str, SourceSettings], info: ValidationInfo
    ) -> dict[str, SourceSettings]:
        covariates = info.data.get("covariates", {})
        return {name: source.resolve_detection(covariates) for name, source in sources.items()}

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        for name, source in self.sources.items():
            _check_species_spelling(name, source.survey.names, self.species)
        for name in self.covariates.keys() & COORDINATES:
            raise ValueError(f"covariates.{name}: x and y are the coordinates. Rename it.")
        for name in self.sources.keys() & self.model.formulas.keys():
            raise ValueError(f"sources.{name}: that name is the model's own part. Rename it.")
        if not self.used_sources:
            raise ValueError("every source has the role 'excluded', so there is nothing to fit.")
        sort_by_dependency(self.covariates, self.covariates)
        grid_keys = [
            f"sources.{name}.site_by_cell"
            for name, source in self.sources.items()
            if source.observation.site_by_cell
        ]
        for key in (
            [] if self.has_grid else grid_keys + [f"scenarios.{name}" for name in self.scenarios]
        ):
            raise ValueError(f"{key} needs a [grid]; add one.")
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for name in [name for formula in self.formulas for name in formula.groups]:
            recipe = self.covariates.get(name)
            if recipe and recipe.raster and not (recipe.categorical or recipe.column):
                raise ValueError(
                    f"covariates.{name} groups a random effect, so its values must not be "
                    'averaged. Add derive = "majority" to its recipe.'
                )
        layers = [*list_mappable_covariates(self.covariates), *[YEAR] * self.has_years]
        for name, source in self.used_sources.items():
            if source.presence_only and "likelihood" in source.roles:
                for group in [group for group in self.model.formula.groups if group not in layers]:
                    raise ValueError(
                        f"model.{self.model.state} has a random effect of '{group}', but the "
                        f"presence-only source '{name}' is fitted in every cell of the map, and "
                        f"cells have no '{group}'. Remove it from that formula, or "
                        "group by a categorical layer of [covariates]."
                    )
        return self

    @model_validator(mode="after")
    def _check_submodels(self) -> Self:
        for name, submodel in self.submodels.items():
            if name in {*self.sources, *self.model.formulas, "prior"}:
                raise ValueError(f"submodels.{name}: a source or a part has that name. Rename it.")
            if submodel.scenario is not None and submodel.scenario not in self.scenarios:
                raise ValueError(
                    f"submodels.{name}.scenario: '{submodel.scenario}' is not one of the project's "
                    f"[scenarios]. {suggest_names(submodel.scenario, self.scenarios)}"
                )
            for other in {*submodel.species} - {*self.species}:
                hint = suggest_names(other, self.species)
                raise ValueError(f"submodels.{name}.species: '{other}' is not a species. {hint}")
        for species in self.species:
            sections = self.get_submodels(species)
            if len(fits := [n for n in sections if isinstance(sections[n], PriorFitSettings)]) > 1:
                raise ValueError(
                    f"submodels: {format_names(fits)} cannot both be the prior. Keep one."
                )
        surface, formula = self.metamodel.surface or (), self.model.formula
        classes = {*self.classes, *formula.categories}
        continuous = [
            n for n in drop_coordinate_names(formula.names, self.spatial) if n not in classes
        ]
        if len({*surface} & {*continuous}) < len(surface):
            raise ValueError(
                f"metamodel.surface: name two different ones of {format_names(continuous)}."
            )
        return self

    @model_validator(mode="after")
    def _check_abundance(self) -> Self:
        if self.model.abundance is None:
            return self
        fix = "or fit model.occupancy."
        for name in self.submodels:
            raise ValueError(
                f"submodels.{name}: model.abundance does not take sub-models, which are evidence "
                f"of occupancy. Remove it, {fix}"
            )
        for name, source in self.used_sources.items():
            if "false-positive" in source.roles:
                raise ValueError(
                    f"sources.{name}: model.abundance does not take the role 'false-positive'. "
                    f"Use the role 'covariate', {fix}"
                )
            survey = source.survey
            is_long = isinstance(survey, TableSettings) and survey.species_column
            if source.by_record and is_long and len(survey.counts) > 1:  # type: ignore[attr-defined]
                raise ValueError(
                    f"sources.{name}: model.abundance does not take several columns of 'counts' "
                    "with a 'species_column'. Give each visit its own rows, add the visit to "
                    "'survey', and name the 'site'."
                )
        return self

    @model_validator(mode="after")
    def _check_dynamics(self) -> Self:
        if not self.model.is_dynamic:
            return self
        rule = "a dynamic model (with 'colonization' and 'extinction') does not take"
        fix = "Remove it, or fit a trend with a year term instead."
        if not self.has_years:
            raise ValueError(f"covariates.{YEAR}: {rule} a layer of that name. Rename it.")
        supports = {source.observation.support for source in self.used_sources.values()}
        for name, source in self.used_sources.items():
            conflicts = {
                "presence-only records": source.presence_only,
                "the role 'covariate'": "covariate" in source.roles,
                "the key 'likelihood'": source.observation.likelihood,
                "sources that differ in 'support'": len(supports) > 1
                and source.observation.support,
            }
            for feature in filter(conflicts.get, conflicts):
                raise ValueError(f"sources.{name}: {rule} {feature}. {fix}")
        for name in self.submodels:  # it has no year, so its level would move the trend
            raise ValueError(f"submodels.{name}: {rule} sub-models. {fix}")
        return self

    @model_validator(mode="after")
    def _check_community(self) -> Self:
        if not self.model.community:
            return self
        if len({*self.species}) < 2:
            raise ValueError("model.community needs at least two species. Add some, or remove it.")
        conflicts = {
            "'colonization' and 'extinction'": self.model.is_dynamic,
            "'abundance'": self.model.abundance,
            "[submodels]": self.submodels,
            "[overrides]": getattr(self, "overrides", None),
            "the role 'covariate'": any("covariate" in s.roles for s in self.sources.values()),
        }
        for feature in filter(conflicts.get, conflicts):
            raise ValueError(
                f"model.community does not take {feature}. Remove that, or fit the species apart."
            )
        return self

    def check_presence_covariates(self, source: str, find_column: Callable[[str], object]) -> None:
        """Presences are compared with cells, so they cannot take a recipe's `column` or `sample`.

        Such a key is an error if `find_column` finds that column in `source`, or if no survey
        takes the key either.
        """

        def list_inputs(name: str) -> list[str]:
            names = [*self.model.formula.names, *self.sources[name].observation.columns]
            return sort_by_dependency(names, self.covariates)

        surveys = [name for name, other in self.sources.items() if other.by_record]
        survey_inputs = {name for survey in surveys for name in list_inputs(survey)}
        for name in list_inputs(source):
            recipe = self.covariates.get(name)
            if not recipe or not (recipe.column or recipe.sample == "point"):
                continue
            key = "column" if recipe.column else "sample"
            rule = (
                f"covariates.{name} has '{key}', but presence-only records are compared with the "
                "grid's cells, so they take the layer's value in their cell."
            )
            if name not in survey_inputs:
                raise InputError(f"{rule} Remove '{key}' from the recipe.")
            if recipe.column and find_column(recipe.column):
                raise InputError(
                    f"{rule} Remove 'column' from the recipe, or the column '{recipe.column}' "
                    "from this source."
                )
            emit_notice(f"source '{source}': {rule}")

    def list_yearly_inputs(self, source: str) -> list[str]:
        """The yearly covariates that the records of `source` take."""
        settings = self.sources[source]
        if settings.roles <= {"covariate", "excluded"}:
            return []
        names = dict.fromkeys([*self.model.formula.columns, *settings.observation.columns])
        return list_yearly_covariates(names, self.covariates)

    def get_submodels(self, species: str) -> dict[str, BaseSubmodelSettings]:
        return {
            name: submodel
            for name, submodel in self.submodels.items()
            if species in (submodel.species or [species])
        }

    @property
    def has_validation_blocks(self) -> bool:
        return False

    @property
    def has_years(self) -> bool:
        """Whether the map changes with the year. It averages over a group such as route:year."""
        formula = self.model.formula
        has_term = YEAR in formula.names or any(s.groups == (YEAR,) for s in formula.random_effects)
        has_term = has_term or self.model.is_dynamic
        return has_term and YEAR not in list_mappable_covariates(self.covariates)

    @property
    def has_grid(self) -> bool:
        return bool(list_mappable_covariates(self.covariates))

    @property
    def used_sources(self) -> dict[str, SourceSettings]:
        return {
            name: source for name, source in self.sources.items() if source.roles != {"excluded"}
        }

    @property
    def classes(self) -> list[str]:
        return [name for name, recipe in self.covariates.items() if recipe.categorical]

    @property
    def formulas(self) -> list[Formula]:
        """The state's formula, and the detection or bias formula of each source that has one."""
        own = (source.observation.formula for source in self.used_sources.values())
        return [self.model.formula, *filter(None, own)]

    @property
    def spatial(self) -> bool:
        """Whether x and y in the formulas are coordinates. A lone x, with no grid, is a column."""
        used = set(COORDINATES) & set(self.model.formula.names)
        return len(used) >= (1 if self.has_grid else 2) or any(f.has_field for f in self.formulas)

    @property
    def unmapped_reason(self) -> str | None:
        if not self.has_grid:
            return "the project has no [grid]"
        names = drop_coordinate_names(self.model.formula.names, self.spatial)
        layers = [*list_mappable_covariates(self.covariates), *[YEAR] * self.has_years]
        if columns := [name for name in names if name not in layers]:
            return f"[covariates] has no layer for {format_names(columns)}"
        return None


def _check_species_spelling(source: str, named: Collection[str], species: Sequence[str]) -> None:
    """`names` may list species that are not fitted this time, but not one that nearly is."""
    unnamed = {name.casefold(): name for name in species if name not in named}
    for name in {*named} - {*species}:
        for match in get_close_matches(name.casefold(), unnamed, n=1, cutoff=0.92):
            raise ValueError(
                f"sources.{source}.names: '{name}' is not a species. Did you mean "
                f"'{unnamed[match]}'?"
            )
