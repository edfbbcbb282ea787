"""Cache keys from settings, arrays, files and the software, and detection of changed inputs.

A command captures a snapshot, computes its keys, and only then reads. Each read ends with a
comparison against the snapshot, so a key always describes the bytes that were read.
"""

import dataclasses
import hashlib
import sqlite3
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from importlib.metadata import version
from inspect import isfunction
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
from pydantic import BaseModel

from isdm_gis.core.errors import InputError, format_names
from isdm_gis.storage.atomic import compute_checksum

# Files are hashed, smallest first, up to this total. The rest are keyed by size and timestamps.
MAX_HASHED_BYTES = 2**26
# What GDAL reads beside a file of the same stem. World files end in w.
SIDECARS = (
    *(".dbf", ".shx", ".prj", ".cpg", ".qpj", ".hdr", ".xml", ".aux", ".msk", ".csvt", "-wal"),
    *(".wld", "w", ".tab", ".dat", ".map", ".id", ".mid", ".gri", ".rdc", ".sgrd", ".xsd"),
)
LIBRARIES = (
    *("formulaic", "h3ronpy", "jax", "numpy", "numpyro", "pandas", "polars", "pyarrow"),
    *("pydantic", "pyogrio", "pyproj", "rasterio", "scipy", "shapely", "xarray"),
)


class FileState(NamedTuple):
    """Any write changes ctime, even one that restores the content and the mtime."""

    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_state(file: Path) -> FileState | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    # SQLite, as root, resets the owner of a write-ahead log even when it only reads.
    ctime_ns = 0 if file.name.endswith("-wal") else stat.st_ctime_ns
    return FileState(stat.st_size, stat.st_mtime_ns, ctime_ns)


def compute_cache_key(*values: Any) -> str:
    """Hash `values`. A Path is hashed by its name and content, not by its directory."""
    digest, files = hashlib.sha256(compute_software_hash().encode()), list[Path]()
    for token in _flatten(values, files):
        digest.update(
            token.view(np.uint8).data
            if isinstance(token, np.ndarray)
            else repr(token).encode() + b"\0"
        )
    digest.update(repr(_compute_file_keys(expand_input_paths(files))).encode())
    return digest.hexdigest()[:32]


@cache
def compute_software_hash() -> str:
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(repr([version(name) for name in LIBRARIES]).encode())
    for file in sorted(package.rglob("*.*")):
        if file.suffix in (".py", ".html", ".css"):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def list_input_files(settings: Any) -> list[Path]:
    """Every file that is read for these settings."""
    return list(filter(Path.is_file, expand_input_paths(collect_paths(settings))))


def collect_paths(settings: Any) -> list[Path]:
    paths: list[Path] = []
    for _ in _flatten(settings, paths):
        pass
    return paths


def expand_input_paths(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(file for files in group_files(paths).values() for file in files))


def group_files(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """By path: the files in a directory, a file's sidecars, and a virtual layer's sources."""
    sidecars = cache(_group_sidecars)
    return {path: _expand_path(path, sidecars) for path in dict.fromkeys(paths)}


def _expand_path(root: Path, sidecars: Callable[[Path], dict[str, list[Path]]]) -> list[Path]:
    result: dict[Path, None] = {}
    pending = [root]
    for path in pending:
        if path.is_dir() or path.suffix.lower() == ".adf":  # one file of an ArcInfo grid
            inside = (path if path.is_dir() else path.parent).rglob("[!.]*")
            files = sorted(filter(Path.is_file, inside))
        else:
            files = [path, *sidecars(path.parent).get(_get_stem(path), ())]
        for file in files:
            if file not in result and file.suffix.lower() == ".vrt":
                pending += _read_vrt_sources(file)
            result[file] = None
    return list(result)


def _flatten(value: Any, paths: list[Path]) -> Iterator[Any]:
    yield type(value).__name__
    if isinstance(value, Path):
        paths.append(value)
        yield value.name
    elif value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield from (value.dtype.str, value.shape, np.ascontiguousarray(value).reshape(-1))
    elif hasattr(value, "isoformat"):
        yield value.isoformat()
    elif hasattr(value, "indptr"):  # a sparse matrix
        yield from _flatten((value.data, value.indices, value.indptr), paths)
    elif isfunction(value) and "<" not in value.__qualname__:  # a name identifies no closure
        yield from (value.__module__, value.__qualname__)
    elif hasattr(value, "to_wkt"):
        yield value.to_wkt()
    else:
        if dataclasses.is_dataclass(value):
            value = [getattr(value, field.name) for field in dataclasses.fields(value)]
        elif isinstance(value, BaseModel | Mapping):
            value = dict(value).items()
        elif isinstance(value, set | frozenset):
            value = sorted(value)
        for item in value:
            yield from _flatten(item, paths)
        yield "end"


def _get_stem(path: Path) -> str:
    return path.name.lower().split(".")[0]


def _group_sidecars(directory: Path) -> dict[str, list[Path]]:
    result: dict[str, list[Path]] = {}
    for file in sorted(directory.glob("*.*")):
        # A GIS that merely shows a GeoPackage leaves an empty -wal beside it.
        if file.name.lower().endswith(SIDECARS) and file.is_file() and file.stat().st_size:
            result.setdefault(_get_stem(file), []).append(file)
    return result


def _read_vrt_sources(virtual: Path) -> list[Path]:
    try:
        elements = ElementTree.parse(virtual).iter()
    except OSError, ElementTree.ParseError:
        return []  # the file's reader reports the error
    sources = []
    for element in elements:
        if element.tag in ("SourceFilename", "SourceDataset", "SrcDataSource") and element.text:
            relative = any(
                key.lower() == "relativetovrt" and on == "1" for key, on in element.items()
            )
            sources.append((virtual.parent if relative else Path()) / element.text.strip())
    return sources


def _compute_file_keys(files: list[Path]) -> list[Any]:
    states: list[Any] = list(map(get_file_state, files))
    if None in states:  # such as a source inside an archive, whose changes cannot be seen
        return [uuid.uuid4()]
    total_bytes = 0
    for index in sorted(range(len(files)), key=lambda index: states[index][0]):
        if (total_bytes := total_bytes + states[index][0]) <= MAX_HASHED_BYTES:
            states[index] = _hash_content(files[index], states[index])
    return states


@lru_cache(maxsize=2**16)
def _hash_content(file: Path, state: tuple[int, ...]) -> str:
    try:
        return compute_checksum(file)
    except OSError:
        return uuid.uuid4().hex  # the file's reader reports the error


@dataclass(frozen=True)
class InputSnapshot:
    """`states` maps each path in some settings to the state of every file read for that path.

    `checksums` has the entries of summary.json, by file, once a run has computed them.
    """

    states: dict[Path, dict[Path, FileState | None]] = field(default_factory=dict)
    checksums: dict[Path, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def capture(cls, *settings: Any) -> Self:
        paths = collect_paths(settings)
        for path in paths:
            _checkpoint_abandoned_log(path)
        groups = group_files(paths)
        return cls({path: {f: get_file_state(f) for f in files} for path, files in groups.items()})

    def get_file_sizes(self, *settings: Any) -> dict[Path, int]:
        """The size in bytes of each input file of `settings` that existed at capture."""
        groups = (self.states[path] for path in collect_paths(settings))
        return {file: state.size for group in groups for file, state in group.items() if state}

    def find_changed_files(self) -> list[Path]:
        """The files modified, added or removed since capture."""
        current = self.capture(list(self.states)).states
        differences = (group.items() ^ current[path].items() for path, group in self.states.items())
        return sorted({file for difference in differences for file, _ in difference})


def _checkpoint_abandoned_log(path: Path) -> None:
    """GDAL would merge a GeoPackage's leftover write-ahead log as it reads, which is no edit."""
    if path.is_file() and Path(f"{path}-wal").exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.execute("PRAGMA schema_version")


_active_snapshot: ContextVar[InputSnapshot | None] = ContextVar("snapshot", default=None)


def get_active_snapshot() -> InputSnapshot:
    return _active_snapshot.get() or InputSnapshot()


@contextmanager
def use_snapshot(snapshot: InputSnapshot) -> Iterator[None]:
    with _active_snapshot.set(snapshot):
        yield


@contextmanager
def require_unchanged_inputs(*settings: Any) -> Iterator[None]:
    """Raise InputError after the block if a file behind `settings` has changed.

    The baseline is the active snapshot or, for a path that it lacks, the start of the block.
    """
    captured, paths = get_active_snapshot().states, collect_paths(settings)
    states = InputSnapshot.capture([path for path in paths if path not in captured]).states
    baseline = InputSnapshot(states | {path: captured[path] for path in paths if path in captured})
    try:
        yield
    except Exception:
        _raise_if_changed(baseline)  # a reader's error about a half-written file would mislead
        raise
    _raise_if_changed(baseline)


def _raise_if_changed(baseline: InputSnapshot) -> None:
    if changed_files := baseline.find_changed_files():
        raise InputError(
            f"{format_names(changed_files)} changed after this command started and before it had "
            "been read completely. Finish saving it, and run the command again."
        ) from None
