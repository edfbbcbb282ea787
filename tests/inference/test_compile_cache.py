import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys
import jax
from isdm_gis.inference import runtime

runtime.MAX_CACHE_BYTES = int(sys.argv[1])
runtime.enable_compile_cache()
for length in range(1, 9):
    jax.jit(lambda x: x + 1).lower(jax.ShapeDtypeStruct([length], "float32")).compile()
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME")


def compile_functions(cache_home, max_bytes=10**8):
    """The size of each cache entry after a new process has compiled eight functions."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, str(max_bytes)]
    subprocess.run(command, env=environment, check=True)
    return {entry: entry.stat().st_size for entry in cache_home.glob("isdm-gis/*-cache")}


def test_truncated_entries_are_compiled_again(tmp_path):
    compile_functions(tmp_path)
    truncated, emptied, intact, *_ = compile_functions(tmp_path)  # now in the manifest
    mtime = intact.stat().st_mtime_ns
    os.truncate(truncated, 100)
    os.truncate(emptied, 0)
    sizes = compile_functions(tmp_path)
    assert len(sizes) == 8
    assert min(sizes.values()) > 100
    assert intact.stat().st_mtime_ns == mtime


def test_the_cache_stays_within_its_size_limit(tmp_path):
    max_bytes = sum(compile_functions(tmp_path / "unlimited").values()) // 2
    assert 0 < sum(compile_functions(tmp_path / "limited", max_bytes).values()) <= max_bytes
