"""Project sections: the QGIS tables that carry them, their formulas, and the project file."""

from __future__ import annotations

import hashlib
import json
import keyword
import re
import shutil
import tempfile
import unicodedata
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from qgis.core import (
    QgsCoordinateReferenceSystem,
    QgsFeature,
    QgsMapLayer,
    QgsProcessingException,
    QgsProcessingUtils,
    QgsVectorLayer,
)

from ..forms.job import Job
from ..forms.loading import name_output

COLUMNS = ["isdm_section", "name", "key", "value"]
PATH_KEYS = (
    *("path", "sampling", "routes", "weather", "species_list", "stops", "route_lines"),
    *("raster", "lines", "distance", "region", "like", "probability", "experiment", "fit"),
)
RESERVED_NAMES = ("x", "y", "occupancy")


@dataclass(frozen=True)
class ProjectSection:
    """The `keys` of [parent.name], where `parent` is such as "sources" or "scenarios.2100"."""

    parent: str
    name: str
    keys: dict[str, Any]

    @property
    def kind(self) -> str:
        kinds = {"sources": "source", "submodels": "sub-model"}
        return kinds.get(self.parent, "covariate")

    def persist_temporary_files(self, directory: Path) -> ProjectSection:
        """With copies under `directory` of its temporary files, which go when QGIS closes."""
        copies = {
            key: _copy_with_sidecars(value, directory, self.name)
            for key, value in self.keys.items()
            if isinstance(value, Path) and is_temporary(value) and value.is_file()
        }
        return replace(self, keys={**self.keys, **copies})


def to_identifier(text: str) -> str:
    """`text` as a name that a formula can hold."""
    name = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", text)).strip("_") or "layer"
    name = name if name.isidentifier() else f"layer_{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in RESERVED_NAMES else name


def is_temporary(path: Path) -> bool:
    return Path(QgsProcessingUtils.tempFolder()) in path.parents


def _copy_with_sidecars(path: Path, directory: Path, name: str) -> Path:
    """Copy a file and its sidecars to a folder named by content, so nothing is ever replaced."""
    files = [f for f in sorted(path.parent.iterdir()) if f.name.startswith(f"{path.stem}.")]
    files = [file for file in files if file.is_file() and not file.name.endswith("-shm")]
    digest = hashlib.sha256(path.name.encode())
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    target = directory / f"{name}-{digest.hexdigest()[:10]}"
    if not target.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".copying-", dir=directory) as temporary_directory:
            staging = Path(temporary_directory, "whole")
            staging.mkdir()
            for file in files:
                shutil.copy(file, staging)
            staging.rename(target)
    return target / path.name


def write_section(job: Job, section: ProjectSection) -> dict[str, Any]:
    """Write to the parameter OUTPUT: one row a key, with its value as JSON."""
    layout = "None?" + "&".join(f"field={column}:string" for column in COLUMNS)
    empty = QgsVectorLayer(layout, "", "memory")
    sink, destination = job.read(
        "Sink", "OUTPUT", empty.fields(), empty.wkbType(), QgsCoordinateReferenceSystem()
    )
    if sink is None:
        raise QgsProcessingException(job.algorithm.invalidSinkError(job.parameters, "OUTPUT"))
    saved = re.match(r"(?:ogr:dbname=')?(.+?\.(?:gpkg|csv))", destination, re.IGNORECASE)
    if saved and not is_temporary(file := Path(saved[1]).absolute()):
        section = section.persist_temporary_files(file.with_name(f"{file.stem}_files"))
    for key, value in section.keys.items():
        row = QgsFeature(empty.fields())
        text = json.dumps(value, default=Path.as_posix)  # ASCII, whatever a CSV's encoding
        row.setAttributes([section.parent, section.name, key, text])
        if not sink.addFeature(row):
            raise QgsProcessingException(f"Cannot write {destination}: {sink.lastError()}")
    scenario = section.parent.partition(".")[2]
    title = f"{section.name} ({section.kind}{scenario and ', ' + scenario})"
    return {"OUTPUT": name_output(job, destination, title)}


def read_sections(layer: QgsMapLayer, kind: str) -> list[ProjectSection]:
    """The sections of that kind in a table that a 'Define' tool wrote. Other layers have none."""
    if not isinstance(layer, QgsVectorLayer) or not set(COLUMNS) <= set(layer.fields().names()):
        return []
    sections: dict[tuple[str, str], ProjectSection] = {}
    for row in layer.getFeatures():
        parent, name, key, text = (str(row[column]) for column in COLUMNS)
        section = sections.setdefault((parent, name), ProjectSection(parent, name, {}))
        if section.kind != kind:
            raise QgsProcessingException(
                f"'{layer.name()}' defines a {section.kind}, not a {kind}."
            )
        try:
            value = json.loads(text)
            section.keys[key] = Path(value) if key in PATH_KEYS and type(value) is str else value
        except ValueError:
            raise QgsProcessingException(
                f"'{layer.name()}': the value of '{key}', {text}, is not JSON. Text needs double "
                f"quotes. Correct it, or define the {kind} again."
            ) from None
    if not sections:
        raise QgsProcessingException(f"The definition '{layer.name()}' is empty. Make it again.")
    return list(sections.values())


LINEAR, QUADRATIC, SMOOTH = "{0}", "{0} + I({0}**2)", "s({0})"


def quote_name(name: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def format_terms(names: Sequence[str], shape: str) -> list[str]:
    return [shape.format(quote_name(name)) for name in names]


def build_detection_formula(numbers: Sequence[str], classes: Sequence[str], curved: bool) -> str:
    return " + ".join(
        format_terms(numbers, QUADRATIC if curved else LINEAR) + format_terms(classes, "C({0})")
    )


def build_occupancy_formula(sections: Sequence[ProjectSection], shape: str, spatial: bool) -> str:
    parts = []
    for section in sections:
        if section.parent == "covariates":
            classes = section.keys.get("derive") == "majority"
            parts += format_terms([section.name], "C({0})" if classes else shape)
    return " + ".join(parts + ["s(x, y)"] * spatial) or "1"


HEADING = "# Written by the isdm plugin of QGIS, which replaces it only while it is unedited ({})."


def format_project(
    top: Mapping[str, Any], sections: Sequence[ProjectSection], directory: Path
) -> str:
    """TOML. Files under `directory`, where it will lie, get relative paths so that all can move."""

    def format_value(item: Any) -> str:
        if isinstance(item, Path):
            item = (item.relative_to(directory) if directory in item.parents else item).as_posix()
        if isinstance(item, Mapping):
            return "{ " + ", ".join(format_lines(item)) + " }"
        if isinstance(item, (list, tuple)):
            return "[" + ", ".join(map(format_value, item)) + "]"
        return _format_literal(item)

    def format_lines(keys: Mapping[str, Any]) -> list[str]:
        return [f"{_format_key(key)} = {format_value(item)}" for key, item in keys.items()]

    blocks = [format_lines(top)]
    for section in sections:
        address = filter(None, [*section.parent.split(".", 1), section.name])
        blocks.append([f"[{'.'.join(map(_format_key, address))}]", *format_lines(section.keys)])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _format_literal(value: Any) -> str:
    # JSON's numbers, booleans and strings are TOML's too, but for the delete character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _format_literal(key)


def _add_checksum(text: str) -> bytes:
    return f"{HEADING.format(hashlib.sha256(text.encode()).hexdigest()[:12])}\n{text}".encode()


def check_replaceable(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        content = path.read_bytes()
        if content != _add_checksum(content.decode(errors="replace").partition("\n")[2]):
            raise QgsProcessingException(
                f"{path} exists, and the plugin did not write it or it has been edited since. "
                "Choose another folder, or use 'Run a project file' to run it as it is."
            )


@contextmanager
def save_project(path: Path, text: str) -> Iterator[None]:
    """Save the project for a run. After a failure, the earlier one stays beside its results."""
    previous = path.read_bytes() if path.exists() else None
    unfinished = path.with_name(f"{path.stem}.unfinished.toml")
    _write_atomically(path, _add_checksum(text))
    try:
        yield
    except QgsProcessingException:
        if previous not in (None, _add_checksum(text)):
            check_replaceable(unfinished, overwrite=False)
            path.replace(unfinished)
            _write_atomically(path, previous or b"")
        raise


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.draft")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)
