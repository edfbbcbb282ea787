"""What every settings class shares: strict keys, paths, lengths and readable errors."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from isdm_gis.core.errors import InputError, suggest_names

METRES_PER_UNIT = {"m": 1.0, "km": 1000.0}
SQUARE_KM_PER_UNIT = {"m2": 1e-6, "ha": 0.01, "km2": 1.0}


class Settings(BaseModel):
    """An immutable section of the project file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in value:
                if key not in valid_keys:
                    raise ValueError(f"unknown key '{key}'. {suggest_names(str(key), valid_keys)}")
        return value

    @classmethod
    def parse(cls, value: Mapping[str, Any], directory: Path | None = None) -> Self:
        """Validate `value`, taking its paths as relative to `directory`, or raise InputError."""
        try:
            return cls.model_validate(value, context={"directory": directory})
        except ValidationError as error:
            raise InputError("\n".join(dict.fromkeys(map(_format_error, error.errors())))) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError("a project file is TOML text in UTF-8. Save it as that.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"this is not valid TOML: {error}. Text needs straight quotes, and a path takes / "
            "rather than \\."
        ) from None


def _format_error(detail: Any) -> str:
    key = ".".join(str(part) for part in detail["loc"])
    if detail["type"] == "missing":
        return f"the key '{key}' is missing; add it."
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}" if key else str(detail["ctx"]["error"])
    return f"{key} = {detail['input']!r}: {detail['msg']}."


def resolve_project_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve a path against the directory of the project file."""
    return ((info.context or {}).get("directory") or Path.cwd()) / path.expanduser()


def make_missing_file_error(path: Path) -> ValueError:
    return ValueError(
        f"the file {path} does not exist. Paths in a project are relative to the project file."
    )


def _require_existing(path: Path) -> Path:
    if not path.exists():
        raise make_missing_file_error(path)
    return path


def _parse_metres(length: object) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(m|km)\s*", str(length).lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f'{length!r} is not a length. Give it with a unit, as "400m" or "5km".')
    return float(match[1]) * METRES_PER_UNIT[match[2]]


def _parse_square_km(area: object) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(m2|ha|km2)\s*", str(area).lower().replace("²", "2"))
    if not match or float(match[1]) == 0:
        raise ValueError(
            f'{area!r} is not an area. Give it with a unit, as "500m2", "3.14ha" or "1km2".'
        )
    return float(match[1]) * SQUARE_KM_PER_UNIT[match[2]]


def as_list(value: object) -> object:
    """Wrap a scalar in a list."""
    return value if isinstance(value, list | tuple) else [value]


InputPath = Annotated[Path, AfterValidator(resolve_project_path), AfterValidator(_require_existing)]
Metres = Annotated[float, BeforeValidator(_parse_metres)]
SquareKilometres = Annotated[float, BeforeValidator(_parse_square_km)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
