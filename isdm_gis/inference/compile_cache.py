"""The on-disk caches of traced and compiled code. Each repairs an unreadable entry."""

import json
import secrets
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from pathlib import Path

MAX_CACHE_BYTES = 200_000_000
MAX_TRACE_COUNT = 2000
MANIFEST_NAME = "verified.json"


def get_or_trace(path: Path, trace: Callable[[], bytearray]) -> bytearray:
    """The serialized trace at `path`. The oldest entries beside it make room for a new one."""
    with suppress(OSError, zstd.ZstdError):
        return bytearray(zstd.decompress(path.read_bytes()))
    content = trace()
    with suppress(OSError):  # a full or read-only disk only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, options = (
            path.with_name(secrets.token_hex(8)),
            {int(zstd.CompressionParameter.checksum_flag): 1},
        )
        draft.write_bytes(zstd.compress(content, options=options))
        draft.replace(path)
        for entry in sorted(path.parent.iterdir(), key=lambda p: -p.stat().st_mtime)[
            MAX_TRACE_COUNT:
        ]:
            entry.unlink()
    return content


def remove_corrupt_entries(cache_directory: Path) -> None:
    """JAX never overwrites an entry that it cannot read.

    A manifest of sizes and mtimes limits decompression to new and modified entries.
    """
    manifest_path = cache_directory / MANIFEST_NAME
    previous, verified = {}, {}
    with suppress(OSError, ValueError, TypeError):
        previous = dict(json.loads(manifest_path.read_bytes()))
    for entry in cache_directory.glob("*-cache"):
        with suppress(OSError):  # another process may evict the entry
            stat = entry.stat()
            state = [stat.st_size, stat.st_mtime_ns]
            try:
                if previous.get(entry.name) != state:
                    zstd.decompress(entry.read_bytes())
                verified[entry.name] = state
            except zstd.ZstdError:
                entry.unlink()
    if verified != previous:
        with suppress(OSError):
            manifest_path.write_text(json.dumps(verified))
