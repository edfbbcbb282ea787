"""The project file: each package's settings, composed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from isdm_gis.assessment.settings import AssessedSpecification, merged
from isdm_gis.core.errors import InputError, add_error_context, suggest_names
from isdm_gis.core.settings import read_toml
from isdm_gis.geo.settings import GridSettings
from isdm_gis.planning.settings import PlanningSettings
from isdm_gis.storage.atomic import to_directory_name
from isdm_gis.storage.layout import OutputLayout

MAX_DIRECTORY_NAME_BYTES = 200


class Project(AssessedSpecification):
    grid: GridSettings | None = None
    planning: PlanningSettings | None = None
    overrides: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        reserved = [OutputLayout.observations.name, OutputLayout.planning.name]
        reserved += [OutputLayout.community.name] * self.model.community
        _check_directory_names("species", self.species, reserved)
        _check_directory_names("scenarios", self.scenarios)
        for name in self.overrides.keys() - self.species:
            raise ValueError(
                f"overrides: '{name}' is not a species. {suggest_names(name, self.species)}"
            )
        _check_directory_names("submodels", self.submodels)
        return self

    @property
    def has_grid(self) -> bool:
        return self.grid is not None

    @property
    def is_yearly(self) -> bool:
        """Whether it has yearly layers, whose years then depend on the records."""
        return any(recipe.is_yearly for recipe in self.covariates.values())

    @property
    def rasters(self) -> tuple[Any, ...]:
        """The settings that the grid and its layers are made from."""
        return self.grid, self.covariates, self.scenarios


@dataclass(frozen=True)
class ProjectFile:
    path: Path
    given: Mapping[str, Any]
    project: Project

    @classmethod
    def open(cls, path: Path) -> Self:
        with add_error_context(path.name):
            document = read_toml(path)
            return cls(path.absolute(), document, Project.parse(document, path.absolute().parent))

    def by_species(self) -> dict[str, Project]:
        """The project as it stands for each species, once its overrides apply."""
        projects = {
            name: self.changed(name, {}, f"overrides.'{name}'")
            if name in self.project.overrides
            else self.project
            for name in self.project.species
        }
        with add_error_context(self.path.name):
            _check_submodels_unshared(projects)
        return projects

    def changed(self, species: str, changes: Mapping[str, Any], section: str) -> Project:
        """With the species' overrides and then `changes`. Errors name `section`."""
        overrides = self.project.overrides.get(species, {})
        with add_error_context(f"{self.path.name}: {section}"):
            fixed_keys = {"species", "overrides"} & {*overrides, *changes}
            for key in fixed_keys | {"variants", "validation", "compare"} & {*changes}:
                raise InputError(f"'{key}' cannot be set here; remove it.")
            return Project.parse(merged(merged(self.given, overrides), changes), self.path.parent)


def _check_submodels_unshared(projects: Mapping[str, Project]) -> None:
    """A mechanistic model is of one species, and would silently distort another's map."""
    owners: dict[str, str] = {}
    for species, project in projects.items():
        for name, submodel in project.get_submodels(species).items():
            content = submodel.model_dump_json(exclude={"weight"})
            if not submodel.species and owners.setdefault(content, species) != species:
                raise InputError(
                    f"submodels.{name} would inform both {owners[content]} and {species}. Say "
                    f'which it is for, as species = ["{owners[content]}"].'
                )


def _check_directory_names(key: str, names: Iterable[str], reserved: Iterable[str] = ()) -> None:
    owners = {directory: f"the run's {directory}" for directory in reserved}
    for name in names:
        directory = to_directory_name(name)
        if not name.strip() or len(directory.encode()) > MAX_DIRECTORY_NAME_BYTES:
            raise ValueError(f"{key}: '{name}' is blank or too long to name a folder. Rename it.")
        if directory in owners:
            raise ValueError(
                f"{key}: '{name}' and {owners[directory]} would share one folder. Rename one."
            )
        owners[directory] = f"'{name}'"
