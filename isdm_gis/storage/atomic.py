"""Atomic writes and directory locks. A file that isdm did not write is never replaced.

Each output directory has a hidden registry of the files written there, with their checksums.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from isdm_gis.core.errors import InputError, IsdmError

REGISTRY_FILE = ".isdm-files.json"
TEMPORARY_PREFIX = ".isdm-scratch-"
# GIS programs cache statistics and overviews in these, which would show the old raster.
RASTER_CACHES = (".aux.xml", ".ovr")
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NEARLY_FULL_BYTES = 2**24  # a library that fails removes its own unfinished file
LOCK_FILE = ".isdm-lock"


def to_directory_name(name: str) -> str:
    """A species' or scenario's name in lower case, with all but letters and digits as _."""
    directory = re.sub(r"\W", "_", unicodedata.normalize("NFC", name).lower())
    reserved_on_windows = re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", directory)
    return directory + "_" if reserved_on_windows else directory


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_writable(paths: Iterable[Path], *, overwrite: bool) -> None:
    """Raise InputError if one of `paths` cannot be written. Creates no file."""
    for path in paths:
        if path.is_file() and not overwrite and not is_unmodified_output(path):
            raise InputError(
                f"{path} exists, and isdm did not write it or it has been edited since. "
                "Choose another output, or pass --overwrite to replace it."
            )
        with translate_write_errors(path):
            if path.exists():
                path.open("r+b").close()
            nearest = next(directory for directory in path.absolute().parents if directory.exists())
            tempfile.TemporaryFile(dir=nearest).close()


@contextmanager
def write_directory_atomically(
    directory: Path, *, overwrite: bool, stale_paths: Iterable[Path] = (), index_file: str = ""
) -> Iterator[Path]:
    """Yield a staging directory whose files move into `directory` only if the block succeeds.

    `index_file` names the others, so it is removed last and published first.
    """
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        parent = make_temporary_directory(directory)
    with parent:
        with make_staging_directory(Path(parent.name), destination=directory) as staging_path:
            yield staging_path
        staged = StagedFiles.from_directory(staging_path, directory, index_file)
        check_writable(staged.changes, overwrite=overwrite)
        with translate_write_errors(directory):
            staged.publish(path for path in stale_paths if path not in staged.checksums)


@contextmanager
def write_file_atomically(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging path that becomes `path`, sidecars too, only if the block succeeds."""
    check_writable([path], overwrite=overwrite)
    with write_directory_atomically(path.parent, overwrite=overwrite) as staging_path:
        yield staging_path / path.name


def make_temporary_directory(parent: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(
        prefix=f"{TEMPORARY_PREFIX}{os.getpid()}-", dir=parent, ignore_cleanup_errors=True
    )


@contextmanager
def make_staging_directory(parent: Path, *, destination: Path) -> Iterator[Path]:
    """A new directory in `parent`, removed only on failure. A full disk is named as the cause."""
    with translate_write_errors(destination):
        staging_path = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield staging_path
        # GDAL does not report every write that fails.
        if not shutil.disk_usage(staging_path).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    except Exception as error:
        is_disk_full = getattr(error, "errno", None) in DISK_FULL_ERRNOS
        is_disk_full |= shutil.disk_usage(parent).free < NEARLY_FULL_BYTES and not isinstance(
            error, IsdmError
        )
        shutil.rmtree(staging_path, ignore_errors=True)
        if is_disk_full:
            raise _make_disk_full_error(destination) from None
        raise


@dataclass(frozen=True)
class StagedFiles:
    """Staged files to publish in `directory`. Both mappings are keyed by destination."""

    directory: Path
    checksums: dict[Path, str]
    changes: dict[Path, Path]  # without the files that are there already, which stay untouched

    @classmethod
    def from_directory(
        cls, staging_path: Path, directory: Path, index_file: str = ""
    ) -> StagedFiles:
        files = sorted(
            filter(Path.is_file, staging_path.rglob("*")), key=lambda f: (f.name != index_file, f)
        )
        moves = {
            directory / file.relative_to(staging_path): file
            for file in files
            if file.name != REGISTRY_FILE
        }
        checksums = {path: compute_checksum(file) for path, file in moves.items()}
        unchanged = {
            path
            for path, sha in checksums.items()
            if get_recorded_checksum(path) == sha and is_unmodified_output(path)
        }
        return cls(
            directory, checksums, {path: moves[path] for path in moves if path not in unchanged}
        )

    def publish(self, stale: Iterable[Path] = ()) -> None:
        # All old files go before any new one arrives: an interruption cannot mix two runs.
        remove_files([*stale, *reversed(self.changes)], self.directory)
        for directory in {path.parent for path in self.changes}:
            directory.mkdir(parents=True, exist_ok=True)
            added = {
                path.name: self.checksums[path] for path in self.changes if path.parent == directory
            }
            _write_registry(directory, _read_registry(directory) | added)
        for path, new in self.changes.items():
            new.replace(path)


def remove_files(files: Sequence[Path], root: Path) -> None:
    """Remove `files`, their registry entries, and emptied directories below `root`."""
    for old in files:
        for suffix in ("", *RASTER_CACHES) if old.suffix == ".tif" else ("",):
            old.with_name(old.name + suffix).unlink(missing_ok=True)
    directories = {path.parent for path in files}
    for directory in directories:
        registry = _read_registry(directory)
        if (
            remaining := {name: registry[name] for name in registry if (directory / name).exists()}
        ) != registry:
            _write_registry(directory, remaining)
    remove_empty_directories(directories, root)


def remove_empty_directories(directories: Iterable[Path], root: Path) -> None:
    """Remove each of `directories` and their parents that is empty and below `root`."""
    for directory in directories:
        for candidate in (directory, *directory.parents):
            if root in candidate.parents:
                _call_ignoring_os_error(candidate.rmdir)


def is_unmodified_output(path: Path) -> bool:
    """Whether isdm wrote the file, and nobody has edited it since."""
    return (
        (recorded := get_recorded_checksum(path)) is not None
        and path.is_file()
        and recorded == compute_checksum(path)
    )


def get_recorded_checksum(path: Path) -> str | None:
    return _read_registry(path.parent).get(path.name)


def _read_registry(directory: Path) -> dict[str, str]:
    try:
        return dict(json.loads((directory / REGISTRY_FILE).read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError:
        return {}


def _write_registry(directory: Path, checksums: dict[str, str]) -> None:
    if not checksums:
        (directory / REGISTRY_FILE).unlink(missing_ok=True)
        return
    with make_temporary_directory(directory) as staging_path:
        (temporary_file := Path(staging_path, REGISTRY_FILE)).write_text(
            json.dumps(checksums, indent=1)
        )
        temporary_file.replace(directory / REGISTRY_FILE)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS:
            raise _make_disk_full_error(path) from None
        raise InputError(
            f"cannot write {path}: {error.strerror}. Close any program that has it open, "
            "or choose another output."
        ) from None


def _make_disk_full_error(path: Path) -> InputError:
    return InputError(
        f"cannot write {path}: the disk is full. Free some space, and run this again."
    )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The system frees the lock of a process that dies, so a lock is never stale."""
    from filelock import FileLock, Timeout

    missing = [
        candidate
        for candidate in (directory, *directory.absolute().parents)
        if not candidate.exists()
    ]
    with ExitStack() as stack:
        for candidate in reversed(missing):
            stack.callback(_call_ignoring_os_error, candidate.rmdir)
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(directory / LOCK_FILE, timeout=0))
            except Timeout:
                raise InputError(
                    f"another isdm is writing {directory}. Wait for it, or choose another output."
                ) from None
        # On Windows, releasing the lock removes its file.
        stack.callback(_call_ignoring_os_error, (directory / LOCK_FILE).unlink)
        _remove_orphaned_directories(directory)
        yield


def _remove_orphaned_directories(directory: Path) -> None:
    for staging_path in [
        s for depth in range(5) for s in directory.glob("*/" * depth + f"{TEMPORARY_PREFIX}*")
    ]:
        from psutil import pid_exists

        pid = staging_path.name.removeprefix(TEMPORARY_PREFIX).split("-")[0]
        if pid.isdecimal() and not pid_exists(int(pid)):
            shutil.rmtree(staging_path, ignore_errors=True)


def _call_ignoring_os_error(operation: Callable[[], None]) -> None:
    with suppress(OSError):
        operation()
