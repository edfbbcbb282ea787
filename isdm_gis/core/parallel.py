"""Parallel maps over threads or a cluster. NumPy, GDAL and PROJ release the GIL."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

# Each holds a few tiles, so this bounds the memory on a large machine.
MAX_THREADS = 8
_executor: ContextVar[Callable[..., Iterator[Any]] | None] = ContextVar("spreader", default=None)
CHUNK_SIZE = 1 << 15


def get_cpu_count() -> int:
    """The number of CPUs available to this process."""
    return os.process_cpu_count() or 1


def get_thread_count() -> int:
    return min(get_cpu_count(), MAX_THREADS)


def make_slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def map_distributed[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task]
) -> Iterator[Result]:
    """As `map_parallel`, for work that can be pickled, and so sent to a cluster if there is one."""
    return (_executor.get() or map_parallel)(function, tasks)


@contextmanager
def use_executor(executor: Callable[..., Iterator[Any]]) -> Iterator[None]:
    with _executor.set(executor):
        yield


def map_parallel[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> Iterator[Result]:
    """Results in the order of `tasks`, with a bounded number computed ahead."""
    with ThreadPoolExecutor(get_thread_count()) as pool:
        yield from pool.map(function, tasks, buffersize=2 * get_thread_count())


def map_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task]
) -> list[Result]:
    with ThreadPoolExecutor(get_thread_count()) as pool:
        return list(pool.map(function, tasks))


def compute_in_chunks(
    function: Callable[[slice], np.ndarray], length: int, dtype: type, rows: int | None = None
) -> np.ndarray:
    """Fill an array of shape (`length`,) or (`rows`, `length`) by calling `function` on slices."""
    result: np.ndarray = np.empty(length if rows is None else (rows, length), dtype)

    def fill(chunk: slice) -> None:
        result[..., chunk] = function(chunk)

    map_threads(fill, make_slices(length, CHUNK_SIZE))
    return result
