"""The files of a download: plain, gzipped, or inside a directory, a zip or a tar archive."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, cast

from isdm_gis.core.errors import InputError


@dataclass(frozen=True)
class Member:
    """An open file. `stream` yields its content; `stored` is its `size` bytes as they are kept."""

    name: str
    stream: IO[bytes]
    stored: IO[bytes]
    size: int


@contextmanager
def open_members(path: Path) -> Iterator[list[Member]]:
    """Open every file that `path` is or holds. Nothing is unpacked to disk."""
    with ExitStack() as stack:
        members: list[Member] = []
        with wrap_archive_errors(path.name):
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file.is_file() or file == path:
                    stored = stack.enter_context(file.open("rb"))
                    members += _unpack(file.name, stored, file.stat().st_size, stack)
        yield members


@contextmanager
def wrap_archive_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{name} is damaged or cut short ({error}). Download it again.") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}.") from None


def _unpack(name: str, stored: IO[bytes], size: int, stack: ExitStack) -> Iterator[Member]:
    name = PurePosixPath(name).name
    if name.startswith("._"):  # macOS's notes on another file
        return
    if name.lower().endswith(".zip"):
        archive = stack.enter_context(zipfile.ZipFile(stored))
        for entry in archive.infolist():
            if not entry.is_dir():
                inner = stack.enter_context(archive.open(entry))
                yield from _unpack(entry.filename, inner, entry.file_size, stack)
    elif name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        tar = stack.enter_context(tarfile.open(fileobj=stored))  # noqa: SIM115
        for part in tar.getmembers():
            if part.isfile():
                yield from _unpack(part.name, cast(IO, tar.extractfile(part)), part.size, stack)
    elif name.lower().endswith(".gz"):
        yield Member(name[:-3], cast(IO, gzip.GzipFile(fileobj=stored)), stored, size)
    else:
        yield Member(name, stored, stored, size)
