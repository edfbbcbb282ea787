"""Kinds of parameter. Each makes its QGIS definition and reads its value, None when blank."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Mapping

from qgis import core
from qgis.core import QgsProcessingException
from qgis.core import QgsProcessingParameterDefinition as Definition

from .job import Input, Job
from .layer_files import (
    LayerFile,
    compute_bounds_in_degrees,
    format_crs,
    resolve_raster_file,
    resolve_source_file,
)

Kind = core.QgsProcessing.SourceType
NO_HEADER = (
    "QGIS has not found the table's header. Remove any title rows above it, save the table as "
    "CSV, and load that."
)


class Text(Input):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterString(self.name, self.label, self.default)

    def read(self, job: Job) -> Any:
        text = job.read("String", self.name).strip()
        if self.required and not text:
            raise QgsProcessingException(f"Fill in '{self.label}'.")
        return text or None


@dataclass(frozen=True)
class TextList(Text):
    """A list typed on one line."""

    separator: str = "[,;]"

    def read(self, job: Job) -> Any:
        items = map(str.strip, re.split(self.separator, super().read(job) or ""))
        return list(filter(None, items)) or None


@dataclass(frozen=True)
class Number(Input):
    minimum: float = 0
    maximum: float = 1e9
    integer: bool = False

    def create_parameter(self) -> Definition:
        number = core.QgsProcessingParameterNumber
        kind = number.Type.Integer if self.integer else number.Type.Double
        parameter = number(
            self.name, self.label, kind, self.default, False, self.minimum, self.maximum
        )
        parameter.setMetadata({"widget_wrapper": {"decimals": 3}})
        return parameter

    def read(self, job: Job) -> Any:
        if self.is_blank(job):
            return self.default
        return job.read("Int" if self.integer else "Double", self.name)


@dataclass(frozen=True)
class Flag(Input):
    default: Any = False

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterBoolean(self.name, self.label, self.default)

    def read(self, job: Job) -> Any:
        return job.read("Boolean", self.name)


@dataclass(frozen=True)
class Choice(Input):
    """`options` maps what the user sees to the value. The first is the default."""

    default: Any = 0
    options: Mapping[str, Any] = field(default_factory=dict)

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterEnum(
            self.name, self.label, list(self.options), False, self.default
        )

    def read(self, job: Job) -> Any:
        return list(self.options.values())[job.read("Enum", self.name)]


@dataclass(frozen=True)
class Choices(Choice):
    default: Any = None

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterEnum(
            self.name, self.label, list(self.options), True, self.default, True
        )

    def read(self, job: Job) -> Any:
        chosen = self.default if self.name not in job.parameters else None
        chosen = chosen if self.is_blank(job) else job.read("Enums", self.name)
        return [list(self.options.values())[index] for index in chosen or ()] or None


@dataclass(frozen=True)
class File(Input):
    file_filter: str = ""
    is_directory: ClassVar[bool] = False

    def create_parameter(self) -> Definition:
        file = core.QgsProcessingParameterFile
        behaviour = file.Behavior.Folder if self.is_directory else file.Behavior.File
        file_filter = self.file_filter and f"{self.file_filter};;All files (*.*)"
        return file(self.name, self.label, behaviour, fileFilter=file_filter)

    def read(self, job: Job) -> Any:
        if not (text := job.read("File", self.name)):
            return None
        path = Path(text).expanduser().absolute()
        if not path.exists():
            raise QgsProcessingException(f"'{self.label}': {path} does not exist.")
        return path


class Directory(File):
    is_directory = True


class Crs(Input):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterCrs(self.name, self.label)

    def read(self, job: Job) -> Any:
        return None if self.is_blank(job) else format_crs(job.read("Crs", self.name))


class Extent(Input):
    """Read as west, south, east and north, in degrees."""

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterExtent(self.name, self.label)

    def read(self, job: Job) -> Any:
        if self.is_blank(job):
            return None
        extent, crs = job.read("Extent", self.name), job.read("ExtentCrs", self.name)
        return compute_bounds_in_degrees(extent, crs, job.context)


@dataclass(frozen=True)
class Features(Input):
    """A vector layer or its selection, read as a file. With `single_layer`, the file's only layer.

    With `records`, it may be delimited text, whose keys name its coordinates.
    """

    kind: Any = Kind.TypeVector
    single_layer: bool = False
    records: bool = False

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterFeatureSource(self.name, self.label, [self.kind])

    def read(self, job: Job) -> LayerFile | None:
        return (
            None
            if self.is_blank(job)
            else resolve_source_file(job, self.name, self.single_layer, self.records)
        )


@dataclass(frozen=True)
class Column(Input):
    parent: str = "INPUT"
    multiple: ClassVar[bool] = False

    def create_parameter(self) -> Definition:
        # Of any type: QGIS often reads the numbers of a CSV file as text.
        return core.QgsProcessingParameterField(
            self.name, self.label, parentLayerParameterName=self.parent, allowMultiple=self.multiple
        )

    def read(self, job: Job) -> Any:
        if self.is_blank(job):
            return None
        kind = "Strings" if hasattr(job.algorithm, "parameterAsStrings") else "Fields"
        names = job.read(kind, self.name)
        source = job.read("Source", self.parent)
        field_names = source.fields().names() if source is not None else []
        unnamed_count = len([name for name in field_names if re.fullmatch(r"[Ff]ield_?\d+", name)])
        hint = f" {NO_HEADER}" if unnamed_count >= len(field_names) / 2 else ""
        for name in names:
            if name not in field_names:
                raise QgsProcessingException(
                    f"'{self.label}': the layer has no field '{name}'. Its fields are: "
                    f"{', '.join(field_names)}.{hint}"
                )
        if hint:
            job.feedback.pushWarning(NO_HEADER)
        return names if self.multiple else names[0]


class Columns(Column):
    multiple = True


class Raster(Input):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterRasterLayer(self.name, self.label)

    def read(self, job: Job) -> LayerFile | None:
        if self.is_blank(job):
            return None
        if (layer := job.read("RasterLayer", self.name)) is None:
            raise QgsProcessingException(
                job.algorithm.invalidRasterError(job.parameters, self.name)
            )
        return resolve_raster_file(layer)


@dataclass(frozen=True)
class Band(Input):
    parent: str = "RASTER"

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterBand(self.name, self.label, None, self.parent)

    def read(self, job: Job) -> Any:
        band = 0 if self.is_blank(job) else job.read("Int", self.name)
        return band if band > 0 else None


@dataclass(frozen=True)
class Layers(Input):
    kind: Any = Kind.TypeMapLayer

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterMultipleLayers(self.name, self.label, self.kind)

    def read(self, job: Job) -> Any:
        layers = [] if self.is_blank(job) else job.read("LayerList", self.name)
        requested = job.parameters.get(self.name)
        requested = list(filter(None, requested)) if isinstance(requested, list) else []
        # QGIS passes over a layer that does not open, which would change the model unseen.
        if len(layers) < len(requested):
            opened = ", ".join(layer.name() for layer in layers) or "none"
            raise QgsProcessingException(
                f"'{self.label}': only {len(layers)} of {len(requested)} layers open ({opened})."
            )
        if self.required and not layers:
            raise QgsProcessingException(f"Choose at least one layer under '{self.label}'.")
        return layers


class RasterOutput(Input):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterRasterDestination(self.name, self.label)

    def read(self, job: Job) -> Any:
        return Path(job.read("OutputLayer", self.name)).absolute()


class PointsOutput(RasterOutput):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterVectorDestination(
            self.name, self.label, Kind.TypeVectorPoint
        )


class DirectoryOutput(Input):
    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterFolderDestination(self.name, self.label)

    def read(self, job: Job) -> Any:
        return Path(job.read("FileOutput", self.name)).absolute()


class TableOutput(Input):
    """Written by the plugin, through the algorithm's parameterAsSink."""

    def create_parameter(self) -> Definition:
        return core.QgsProcessingParameterFeatureSink(self.name, self.label, Kind.TypeVector)
