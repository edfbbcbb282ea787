"""Recipes: the entries of [covariates] and of each scenario in the project file."""

import glob
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    WrapValidator,
    model_validator,
)

from isdm_gis.core.errors import InputError, add_error_context, format_names, suggest_names
from isdm_gis.core.expression import Expression
from isdm_gis.core.settings import (
    Metres,
    Settings,
    as_list,
    make_missing_file_error,
    read_toml,
    resolve_project_path,
)
from isdm_gis.geo.settings import FieldValues, GridSettings, RasterOptions

MAX_RADIUS = 100_000
# What a layer can be made from, each with the other keys that it takes.
KEYS_BY_KIND = {
    "raster": {
        *("band", "variable", "time", "combine", "crs", "nodata", "fill"),
        *("derive", "elevation_unit", "classes", "radius", "sample"),
    },
    "lines": {"layer", "keep", "crs", "radius", "sample"},
    "distance": {"layer", "keep", "crs", "sample"},
    "expression": set(),
}
COORDINATES = ("x", "y")
FILE_KEYS = ("raster", "lines", "distance")
YEAR_PLACEHOLDER = "{year}"


def _expand_patterns(patterns: tuple[Path, ...], info: ValidationInfo) -> tuple[Path, ...]:
    root = resolve_project_path(Path(), info)
    files = []
    for pattern in patterns:
        path = resolve_project_path(pattern, info)
        wildcard = str(pattern.expanduser())
        matches = [path] if path.exists() else glob.glob(wildcard, root_dir=root, recursive=True)  # noqa: PTH207
        if not matches:
            raise make_missing_file_error(path)
        files += sorted(root / match for match in matches)
    return tuple(dict.fromkeys(files))


Files = Annotated[
    tuple[Path, ...],
    Field(min_length=1),
    BeforeValidator(as_list),
    AfterValidator(_expand_patterns),
]
FilesByYear = Annotated[dict[Annotated[int, Field(ge=1000, le=9999)], Files], Field(min_length=1)]


def extract_year(pattern: str, text: str) -> int | None:
    """The four digits that `{year}` matches, or None if `text` does not match the glob."""
    years = [
        match
        for match in re.finditer(r"(?=([1-9]\d{3}))", text)
        if re.match(_translate_glob(pattern.replace(YEAR_PLACEHOLDER, match[1])), text)
    ]
    # The year of 20190630 is 2019, and not 1906.
    leading = [match for match in years if not text[: match.start()][-1:].isdigit()]
    if len(distinct := {int(match[1]) for match in leading or years}) > 1:
        raise InputError(
            f"in '{text}', {YEAR_PLACEHOLDER} of '{pattern}' could be any of "
            f"{format_names(sorted(distinct))}. Write more of the name in place of the wildcard."
        )
    return distinct.pop() if distinct else None


@lru_cache(maxsize=4096)
def _translate_glob(pattern: str) -> str:
    return glob.translate(pattern, recursive=True, include_hidden=True)


@cache
def _get_adapter(by_year: bool) -> TypeAdapter:
    return TypeAdapter(FilesByYear if by_year else Files)


def _find_yearly_files(patterns: list[str], info: ValidationInfo) -> dict[int, tuple[Path, ...]]:
    root, files = resolve_project_path(Path(), info), dict[int, dict[Path, None]]()
    for pattern in (str(Path(text).expanduser()) for text in patterns):
        if YEAR_PLACEHOLDER not in pattern:
            raise ValueError(f"'{pattern}' lacks {YEAR_PLACEHOLDER}. Every path needs it, or none.")
        wildcard = pattern.replace(YEAR_PLACEHOLDER, "[0-9]" * 4)
        matches = sorted(glob.glob(wildcard, root_dir=root, recursive=True))  # noqa: PTH207
        years = {match: year for match in matches if (year := extract_year(pattern, match))}
        if not years:
            raise ValueError(
                f"no file matches {root / pattern}, where {YEAR_PLACEHOLDER} is four digits. "
                "Paths in a project are relative to the project file."
            )
        for match, year in years.items():
            files.setdefault(year, {})[root / match] = None
    return {year: tuple(files[year]) for year in sorted(files)}


def _validate_layer_files(value: Any, _handler: Any, info: ValidationInfo) -> Any:
    """The union's own validator would report each error once for each of its types."""
    patterns = list(map(str, value if isinstance(value, list | tuple) else [value]))
    if not isinstance(value, Mapping) and any(YEAR_PLACEHOLDER in text for text in patterns):
        return _find_yearly_files(patterns, info)
    return _get_adapter(isinstance(value, Mapping)).validate_python(value, context=info.context)


LayerFiles = Annotated[
    tuple[Path, ...] | dict[int, tuple[Path, ...]], WrapValidator(_validate_layer_files)
]
Codes = Annotated[tuple[int, ...], BeforeValidator(as_list)]


class Recipe(RasterOptions):
    """How one covariate is made. docs/covariates.md explains each key."""

    raster: LayerFiles | None = None
    lines: LayerFiles | None = None
    distance: LayerFiles | None = None
    expression: str | None = None
    column: str | None = None

    layer: str | None = None
    keep: FieldValues | None = None
    fill: float | None = None

    derive: Literal["mean", "majority", "slope"] | None = None
    elevation_unit: Literal["m", "ft"] | None = None
    classes: Codes | None = None
    radius: Metres | None = None
    sample: Literal["cell", "point"] | None = None

    @property
    def has_layer(self) -> bool:
        """Whether it can be put on a grid. A `column` alone cannot."""
        return any(getattr(self, kind) is not None for kind in KEYS_BY_KIND)

    @property
    def files(self) -> tuple[Path, ...]:
        """The files and directories that it reads, in all years."""
        files = self.raster or self.lines or self.distance or ()
        return sum(files.values(), ()) if isinstance(files, dict) else files

    @property
    def files_by_year(self) -> dict[int, tuple[Path, ...]] | None:
        files = self.raster or self.lines or self.distance
        return files if isinstance(files, dict) else None

    @property
    def is_yearly(self) -> bool:
        """Whether its files, band or time depend on the year."""
        return bool(self.files_by_year) or YEAR_PLACEHOLDER in f"{self.band} {self.time}"

    def resolve_year(self, year: int) -> Self:
        """The recipe of one of its years."""
        update: dict[str, Any] = {}
        if files := self.files_by_year:
            update = {key: files[year] for key in FILE_KEYS if getattr(self, key)}
        if isinstance(self.band, str):
            update["band"] = self.band.replace(YEAR_PLACEHOLDER, str(year))
        if self.time:
            update["time"] = tuple(end.replace(YEAR_PLACEHOLDER, str(year)) for end in self.time)
        return self.model_copy(update=update)

    @property
    def categorical(self) -> bool:
        return self.derive == "majority"

    @property
    def inputs(self) -> list[str]:
        """The covariates that its expression reads."""
        return [] if self.expression is None else Expression.parse(self.expression).names

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        provided = [key for key, value in self if value is not None]
        kinds = [kind for kind in KEYS_BY_KIND if kind in provided]
        if len(kinds) > 1 or not (kinds or self.column):
            raise ValueError(
                f"give exactly one of {format_names(KEYS_BY_KIND)}, or a column alone."
            )
        kind = kinds[0] if kinds else "column"
        for key in provided:
            if key not in {kind, "column", *KEYS_BY_KIND.get(kind, ())}:
                valid_kinds = " or ".join(
                    other for other, keys in KEYS_BY_KIND.items() if key in keys
                )
                raise ValueError(f"'{key}' goes with {valid_kinds}, not with {kind}; remove it.")
        if len({YEAR_PLACEHOLDER in end for end in self.time or ()}) > 1:
            raise ValueError(f"both ends of time need {YEAR_PLACEHOLDER}, or neither.")
        if self.classes == ():
            raise ValueError("classes is empty. List the codes, as [41, 42, 43].")
        if self.classes and self.derive:
            raise ValueError(f"give classes or derive = '{self.derive}', not both.")
        if self.combine and (self.classes or self.categorical):
            raise ValueError("class codes cannot be combined; choose one band or time.")
        if self.elevation_unit and self.derive != "slope":
            raise ValueError("elevation_unit goes with derive = 'slope'; remove it.")
        if self.column and self.sample:
            raise ValueError("records take either their column or a sample; give one of the two.")
        if self.radius and self.radius > MAX_RADIUS:
            raise ValueError(
                f"a radius of {self.radius / 1000:g} km is over the limit of "
                f"{MAX_RADIUS // 1000} km. Check its unit."
            )
        if self.expression is not None and not self.inputs:
            raise ValueError(f"the expression '{self.expression}' must name another covariate.")
        return self


def sort_by_dependency(names: Iterable[str], recipes: Mapping[str, Recipe]) -> list[str]:
    """`names` and all that their expressions read, each after its inputs."""
    inputs: dict[str, list[str]] = {}
    pending = list(names)
    for name in pending:
        if name not in inputs:
            inputs[name] = recipes[name].inputs if name in recipes else []
            for other in inputs[name]:
                if other not in recipes:
                    raise InputError(
                        f"covariate '{name}': its expression reads '{other}', which is not a "
                        f"covariate. {suggest_names(other, recipes)}"
                    )
            pending += inputs[name]
    try:
        return list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        raise InputError(
            f"expressions have a circular dependency: {format_names(error.args[1])}. Give one of "
            "them another name or other inputs."
        ) from None


def list_mappable_covariates(recipes: Mapping[str, Recipe]) -> list[str]:
    """The covariates that can be put on a grid: those with a layer behind every input."""
    return [
        name
        for name in recipes
        if all(recipes[other].has_layer for other in sort_by_dependency([name], recipes))
    ]


def list_yearly_covariates(names: Iterable[str], recipes: Mapping[str, Recipe]) -> list[str]:
    """Those of `names` with a yearly recipe, or with an expression that depends on one."""
    yearly = {name for name, recipe in recipes.items() if recipe.is_yearly}
    return [name for name in names if yearly.intersection(sort_by_dependency([name], recipes))]


@dataclass(frozen=True)
class RecordRequirements:
    """The columns and coordinates that records need for covariate extraction."""

    columns: list[str]  # of their source
    needs_cell: bool  # whether any value needs the record's point on the grid
    varies_within_cell: bool  # whether records in one cell may get different values


def get_record_requirements(
    names: Sequence[str], recipes: Mapping[str, Recipe]
) -> RecordRequirements:
    """Look through expressions to what `names` come from. A name with no recipe is a column."""
    sort_by_dependency(names, recipes)  # rejects unknown inputs and circles
    columns, samples = [], set()
    pending = list(names)
    for name in pending:
        recipe = recipes.get(name) or Recipe(column=name)
        if recipe.column:
            columns.append(recipe.column)
        elif recipe.expression:
            pending += [other for other in recipe.inputs if other not in pending]
        else:
            samples.add(recipe.sample)
    return RecordRequirements(
        columns=list(dict.fromkeys(columns)),
        needs_cell=bool(samples),
        varies_within_cell=bool(columns) or "point" in samples,
    )


class RecipeFile(Settings):
    grid: GridSettings | None = None
    covariates: dict[str, Recipe] = Field(min_length=1)
    scenarios: dict[str, dict[str, Recipe]] = Field(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _ignore_other_sections(cls, provided: Any, validate: Any) -> Any:
        return validate({key: provided[key] for key in cls.model_fields if key in provided})

    @classmethod
    def read(cls, path: Path) -> RecipeFile:
        with add_error_context(str(path)):
            return cls.parse(read_toml(path), path.absolute().parent)

    def get_scenario(self, name: str) -> dict[str, Recipe]:
        if name not in self.scenarios:
            raise InputError(
                f"there is no scenario '{name}'. {suggest_names(name, self.scenarios)}"
            )
        return self.scenarios[name]
