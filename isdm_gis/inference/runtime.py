"""How the sampler's functions are compiled and run."""

import hashlib
import os
import re
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
from jax import export
from platformdirs import user_cache_path
from threadpoolctl import threadpool_limits

from isdm_gis.inference.compile_cache import MAX_CACHE_BYTES, get_or_trace, remove_corrupt_entries
from isdm_gis.model.likelihoods import LIKELIHOODS
from isdm_gis.model.terms import TERMS

# Fits on several threads, or workers, share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_tracing = threading.RLock()  # NumPyro keeps its handlers in one stack for all threads


def compile_function(function: Callable[..., Any], static_count: int = 0) -> Callable[..., Any]:
    """jax.jit with 64-bit numbers allowed, without changing JAX for the rest of the program.

    The first `static_count` arguments are part of the compiled code. Traces are cached on disk, as
    tracing and importing NumPyro take longer than a small fit. Results are plain tuples and dicts.
    """

    @wraps(function)
    def trace(*arguments: Any) -> Any:
        static, (leaves, tree) = (
            arguments[:static_count],
            jax.tree.flatten(arguments[static_count:]),
        )

        def call_with_leaves(*leaves: Any) -> Any:
            import numpyro

            # By default a GPU multiplies float32 matrices with only three digits. A CPU has them
            # all, and asking it for them costs it its vector instructions.
            precision = None if jax.default_backend() == "cpu" else "highest"
            with (
                _tracing,
                numpyro.validation_enabled(False),
                jax.default_matmul_precision(precision),
            ):
                return function(*static, *jax.tree.unflatten(tree, leaves))

        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
        signature = re.sub(r" at 0x\w+", "", repr((function, static, tree, shapes)))
        key = hashlib.sha256(
            (_hash_code(*TERMS.values(), *LIKELIHOODS.values()) + signature).encode()
        )
        content = get_or_trace(
            user_cache_path("isdm-gis") / "traces" / key.hexdigest(),
            lambda: export.export(jax.jit(call_with_leaves))(*shapes).serialize(),
        )
        return export.deserialize(content).call(*leaves)

    jitted = jax.jit(trace, static_argnums=range(static_count), compiler_options=COMPILER_OPTIONS)

    @wraps(function)
    def call(*arguments: Any) -> Any:
        with jax.enable_x64():
            return jitted(*arguments)

    return call


@cache
def _hash_code(*classes: type) -> str:
    """Of all that a trace depends on besides its arguments."""
    versions = [version(name) for name in ("jax", "jaxlib", "numpyro")]
    digest, package = (
        hashlib.sha256(repr([versions, jax.default_backend()]).encode()),
        Path(__file__).parents[1],
    )
    for path in sorted([*package.glob("model/**/*.py"), *package.glob("inference/*.py")]):
        digest.update(path.read_bytes())
    # A user's own term or likelihood may be edited anywhere, so its traces serve one process.
    is_builtin = all(cls.__module__.startswith("isdm_gis.") for cls in classes)
    return digest.hexdigest() if is_builtin else secrets.token_hex()


def put_on_device(arrays: Any) -> Any:
    """Hand arrays to JAX once, rather than at every call."""
    with jax.enable_x64():
        return jax.device_put(arrays)


def enable_compile_cache() -> None:
    """Cache compiled code on disk between runs, unless the user has set up JAX's cache."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        remove_corrupt_entries(cache_directory := user_cache_path("isdm-gis"))
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """The matrices are small, and idle BLAS threads spin on the cores that the chains need."""
    with threadpool_limits(1, "blas"):
        yield
