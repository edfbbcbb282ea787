"""A disk cache of computed values, keyed by a hash of their dependencies.

An entry is a pickle, signed with a secret of this user's. One that came with somebody else's
directory fails the signature, so it is never unpickled.
"""

import hashlib
import hmac
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from platformdirs import user_cache_path

from isdm_gis.core.progress import defer_notices, emit_notice
from isdm_gis.storage.hashing import collect_paths, compute_cache_key, require_unchanged_inputs

MAX_UNUSED_BYTES = 2e9  # of the entries that the latest run did not use
PARTIAL_SUFFIX = "unfinished"


@cache
def _load_secret() -> bytes:
    file, generated = user_cache_path("isdm-gis") / "secret", secrets.token_bytes(32)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.stat().st_size != len(generated):
            file.touch(0o600)
            file.write_bytes(generated)
        if len(stored := file.read_bytes()) == len(generated):
            return stored
    return generated


@dataclass(frozen=True)
class Cache:
    """Entries that hold raw records go into `records_directory`."""

    directory: Path
    records_directory: Path
    secret: bytes = field(default_factory=_load_secret, repr=False)

    def list_entries(self) -> set[Path]:
        return {*self.directory.glob("*"), *self.records_directory.glob("*")}

    def trim(self, used_since: float) -> None:
        total_bytes = 0
        for entry in sorted(self.list_entries(), key=os.path.getmtime, reverse=True):
            stat = entry.stat()
            total_bytes += stat.st_size * (stat.st_mtime < used_since)
            if total_bytes > MAX_UNUSED_BYTES or entry.suffix == f".{PARTIAL_SUFFIX}":
                entry.unlink()

    def load(self, stem: Path) -> Any:
        for entry in stem.parent.glob(f"{stem.name}.*"):
            with suppress(OSError), entry.open("rb") as file:
                if entry.suffix[1:] == self._compute_signature(stem, file):
                    file.seek(0)
                    os.utime(entry)
                    return pickle.load(file)
        return None

    def save(self, stem: Path, value: Any) -> None:
        temporary_file = stem.with_name(f"{secrets.token_hex(8)}.{PARTIAL_SUFFIX}")
        try:
            stem.parent.mkdir(parents=True, exist_ok=True)
            with temporary_file.open("w+b") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
                file.seek(0)
                signature = self._compute_signature(stem, file)
            temporary_file.replace(stem.with_suffix(f".{signature}"))
        except OSError:  # a full disk is for the outputs to report
            with suppress(OSError):
                temporary_file.unlink()

    def _compute_signature(self, stem: Path, file: BufferedIOBase) -> str:
        signer = hmac.new(self.secret, stem.name.encode(), "sha256")
        return hashlib.file_digest(file, lambda: signer).hexdigest()[:32]


_active_cache: ContextVar[Cache | None] = ContextVar("store", default=None)
_entry_locks = WeakValueDictionary[Path, Any]()
_entry_locks_guard = threading.Lock()


@contextmanager
def use_cache(active_cache: Cache) -> Iterator[None]:
    with _active_cache.set(active_cache):
        yield


def get_or_compute[Value](
    kind: str, dependencies: Any, compute: Callable[[], Value], *, contains_records: bool = False
) -> Value:
    """Cache the result and notices of `compute`, which must depend only on `dependencies`."""
    if (active_cache := _active_cache.get()) is None:
        return compute()
    directory = active_cache.records_directory if contains_records else active_cache.directory
    notices: list[str] = []
    try:
        with ExitStack() as stack:
            with require_unchanged_inputs(collect_paths(dependencies)):
                stem = directory / f"{kind}-{compute_cache_key(dependencies)}"
                with _entry_locks_guard:
                    lock = _entry_locks.setdefault(stem, threading.RLock())
                stack.enter_context(lock)
                if stored := active_cache.load(stem):
                    value, notices = stored
                else:
                    with defer_notices(notices):
                        value = compute()
            if not stored:
                active_cache.save(stem, (value, notices))
        return value
    finally:
        for message in notices:
            emit_notice(message)
