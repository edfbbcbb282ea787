"""One run of an algorithm: its parameters' values, read as plain Python."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Mapping

from qgis.core import (
    NULL,
    QgsProcessingAlgorithm,
    QgsProcessingContext,
    QgsProcessingException,
    QgsProcessingFeedback,
    QgsProcessingParameterDefinition,
)

from ..running.command import format_options, run_isdm


@dataclass(frozen=True)
class Input:
    """A parameter of an algorithm: its QGIS definition, and how its value is read."""

    name: str
    label: str
    help: str = ""
    default: Any = None
    required: bool = False
    advanced: bool = False

    def build_definition(self) -> QgsProcessingParameterDefinition:
        parameter = self.create_parameter()
        flags = parameter.flags()
        if not self.required and self.default is None and not parameter.isDestination():
            flags |= QgsProcessingParameterDefinition.Flag.FlagOptional
        if self.advanced:
            flags |= QgsProcessingParameterDefinition.Flag.FlagAdvanced
        parameter.setFlags(flags)
        parameter.setHelp(self.help)
        return parameter

    def create_parameter(self) -> QgsProcessingParameterDefinition:
        raise NotImplementedError

    def read(self, job: Job) -> Any:
        raise NotImplementedError

    def is_blank(self, job: Job) -> bool:
        value = job.parameters.get(self.name)
        return value is None or value == NULL or value in ("", [])


@dataclass
class Job:
    algorithm: QgsProcessingAlgorithm
    form: Mapping[str, Input]
    parameters: dict[str, Any]
    context: QgsProcessingContext
    feedback: QgsProcessingFeedback
    _values: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        """A parameter's value, or None if it is blank. Each is read once: reading may export."""
        if name not in self._values:
            self._values[name] = self.form[name].read(self)
        return self._values[name]

    def read(self, kind: str, name: str, *more: Any) -> Any:
        """What QGIS's parameterAs<kind> gives."""
        reader = getattr(self.algorithm, f"parameterAs{kind}")
        return reader(self.parameters, name, self.context, *more)

    def get_values(self, *names: str) -> dict[str, Any]:
        """Those that are filled in or ticked. In lower case, their names are isdm's keys."""
        values = {name.lower(): self[name] for name in names}
        return {k: v for k, v in values.items() if v is not None and v is not False}

    def format_label(self, name: str) -> str:
        return f"'{self.form[name].label}'"

    def require_at_most_one(self, *names: str) -> str | None:
        filled = [name for name in names if self[name] is not None and self[name] is not False]
        if len(filled) > 1:
            raise QgsProcessingException(f"Fill in only one of {self._format_labels(filled)}.")
        return filled[0] if filled else None

    def require_exactly_one(self, *names: str) -> str:
        if filled := self.require_at_most_one(*names):
            return filled
        raise QgsProcessingException(f"Fill in one of {self._format_labels(names)}.")

    def _format_labels(self, names: Iterable[str]) -> str:
        *others, last = map(self.format_label, names)
        return f"{', '.join(others)} and {last}"

    def run_command(self, *arguments: str | Path | None, **options: Any) -> None:
        """Run a command that writes to the parameter OUTPUT, unless `options` say otherwise."""
        options = {**self.get_values(*{"OUTPUT", "OVERWRITE"} & {*self.form}), **options}
        run_isdm([*filter(None, arguments), *format_options(options)], self.feedback)
