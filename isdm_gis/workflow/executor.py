"""Running a command's jobs on threads or a Dask cluster, with a status for each species."""

import logging
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from isdm_gis.core.errors import InputError, IsdmError, NotConvergedError
from isdm_gis.core.parallel import get_cpu_count, use_executor
from isdm_gis.core.progress import (
    ProgressTask,
    defer_notices,
    emit_notice,
    track_progress,
    use_progress_display,
)
from isdm_gis.storage.cache import Cache, use_cache
from isdm_gis.storage.hashing import (
    InputSnapshot,
    compute_software_hash,
    get_active_snapshot,
    use_snapshot,
)

CONNECT_TIMEOUT_SECONDS = 10
MAX_LOCAL_JOBS = 8  # more would only contend for the GIL
TILES_PER_TASK = 32


@dataclass(frozen=True)
class JobResult:
    value: Any = None
    error: IsdmError | None = None
    notices: Sequence[str] = ()


@dataclass(frozen=True)
class Executor:
    """Jobs are partials. A cluster gets each positional argument once, however many share it.

    `shared_path` is an existing path that cluster workers must be able to see.
    """

    cache: Cache | None = None
    shared_path: Path | None = None
    client: Any = None

    def run[Key: Hashable](
        self,
        label: str,
        jobs: Mapping[Key, partial],
        on_result: Callable[[Key, JobResult], None] = lambda key, result: None,
        bytes_each: float = 0,
    ) -> dict[Key, JobResult]:
        """Call `on_result` on this thread as each job ends. A failure does not stop other jobs."""
        results: dict[Key, JobResult] = {}
        if not jobs:
            return results
        # The BLAS limit is process-wide, so it is set once. It also makes results reproducible.
        with track_progress(label, len(jobs)) as progress, threadpool_limits(1, "blas"):

            def report(key: Key, result: JobResult) -> None:
                results[key] = result
                for message in result.notices:
                    emit_notice(message)
                on_result(key, result)
                progress.advance()

            if self.client:
                self._run_on_cluster(jobs, report)
            elif (thread_count := _choose_thread_count(len(jobs), bytes_each)) > 1:
                _run_on_threads(jobs, report, thread_count, progress.show)
            else:
                for key, job in jobs.items():
                    report(key, _run_job(job))
        return {key: results[key] for key in jobs}

    def _run_on_cluster[Key: Hashable](
        self, jobs: Mapping[Key, partial], report: Callable[..., None]
    ) -> None:
        import distributed
        from dask import delayed

        assert self.cache
        assert self.shared_path
        # Data in the graph, unlike scattered data, outlive the worker that held them.
        arguments = {id(value): value for job in jobs.values() for value in job.args}
        nodes = {key: delayed(_Opaque(value), traverse=False) for key, value in arguments.items()}
        context = _Opaque(
            _WorkerContext(
                self.cache, self.shared_path, compute_software_hash(), get_active_snapshot()
            )
        )
        tasks = [
            delayed(_run_on_worker)(
                context,
                _Opaque(partial(job.func, **job.keywords)),
                *(nodes[id(a)] for a in job.args),
            )
            for job in jobs.values()
        ]
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a large graph
            keys = dict(zip(self.client.compute(tasks), jobs, strict=True))
        for future in distributed.as_completed(keys, loop=self.client.loop):
            try:
                result = future.result()
            except distributed.KilledWorker:
                result = JobResult(
                    error=IsdmError("every worker that tried it died. Give them more memory.")
                )
            except Exception as error:
                hint = "Check that its scheduler is up, and has this isdm-gis, as its workers must."
                result = JobResult(error=IsdmError(f"the cluster failed: {error!r}. {hint}"))
            report(keys[future], result)


@contextmanager
def connect_to_cluster(address: str | None) -> Iterator[Any]:
    """A client of the dask.distributed scheduler at `address`, if one is given."""
    if address is None:
        yield None
        return
    from distributed import Client

    logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address}: {error}. Give the address that it printed, "
            "as tcp://HOST:8786."
        ) from None
    with client:
        if not client.nthreads():
            emit_notice(f"The cluster at {address} has no workers yet. The run waits for them.")
        yield client


def _run_job(job: Callable[[], Any]) -> JobResult:
    notices: list[str] = []
    try:
        with defer_notices(notices):
            return JobResult(job(), None, notices)
    except IsdmError as error:
        return JobResult(None, type(error)(str(error)), notices)
    except MemoryError:
        return JobResult(None, IsdmError("memory ran out. isdm check estimates the need."), notices)
    except Exception:
        return JobResult(None, IsdmError(f"a fault in isdm:\n{traceback.format_exc()}"), notices)


def _choose_thread_count(job_count: int, bytes_each: float) -> int:
    if job_count == 1:
        return 1
    import psutil

    memory_limit = 0.8 * psutil.virtual_memory().available // max(bytes_each, 1)
    return int(min(job_count, get_cpu_count(), memory_limit, MAX_LOCAL_JOBS))


def _run_on_threads[Key: Hashable](
    jobs: Mapping[Key, partial],
    report: Callable[..., None],
    thread_count: int,
    show: Callable[[ProgressTask], None],
) -> None:
    cancelled = threading.Event()

    def show_or_cancel(task: ProgressTask) -> None:
        """A running thread cannot be killed, so it stops at its next progress update."""
        if cancelled.is_set() and not task.finished:
            raise KeyboardInterrupt
        show(task)

    pool = ThreadPoolExecutor(thread_count)
    try:
        with use_progress_display(show_or_cancel):
            keys = {pool.submit(copy_context().run, _run_job, jobs[key]): key for key in jobs}
        for future in as_completed(keys):
            report(keys[future], future.result())
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


class _Opaque:
    """Prevents Dask from traversing a value for tasks, and from rebuilding it."""

    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(frozen=True)
class _WorkerContext:
    cache: Cache
    shared_path: Path
    software_hash: str = field(repr=False)
    snapshot: InputSnapshot = field(repr=False)

    def validate(self) -> None:
        if self.software_hash != compute_software_hash():
            raise InputError(
                "a worker has other versions of isdm-gis or its libraries than this program. Use "
                "one environment for both, and restart the workers after an upgrade."
            )
        if not self.shared_path.exists():
            raise InputError(
                f"a worker cannot see {self.shared_path.parent}. Put the inputs and the output on "
                "a file system that the cluster shares."
            )


def _run_on_worker(context: _Opaque, function: _Opaque, *arguments: _Opaque) -> JobResult:
    def job() -> Any:
        context.value.validate()
        threadpool_limits(1, "blas")  # not restored: other jobs on this worker may overlap
        with (
            use_cache(context.value.cache),
            use_snapshot(context.value.snapshot),
            use_executor(_map_on_workers),
        ):
            return function.value(*(argument.value for argument in arguments))

    return _run_job(job)


def _map_on_workers(function: Callable[[Any], Any], tiles: Sequence[Any]) -> Iterator[Any]:
    """Submit the tiles of a large map from the worker that has its fit."""
    from dask import delayed
    from distributed import worker_client

    if len(tiles) <= TILES_PER_TASK:
        yield from map(function, tiles)
        return
    shared = delayed(_Opaque(function), traverse=False)
    starts = range(0, len(tiles), TILES_PER_TASK)
    tasks = [delayed(_map_tiles)(shared, _Opaque(tiles[i : i + TILES_PER_TASK])) for i in starts]
    with worker_client() as client:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            futures = client.compute(tasks, priority=1)
        for future in futures:
            yield from future.result()


def _map_tiles(function: _Opaque, tiles: _Opaque) -> list[Any]:
    threadpool_limits(1, "blas")
    return list(map(function.value, tiles.value))


@dataclass(frozen=True)
class SpeciesBatch[Result]:
    """A command's results and errors by species. `remarks` replace the status "done"."""

    species: list[str]
    results: dict[str, Result] = field(default_factory=dict)
    failed: dict[str, IsdmError] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)

    @property
    def done(self) -> dict[str, Result]:
        """In the project's order."""
        succeeded = self.results.keys() - self.failed.keys()
        return {name: self.results[name] for name in self.species if name in succeeded}

    def fail(self, failures: Mapping[str, IsdmError | None]) -> None:
        """Record the first error of each species."""
        for name, failure in failures.items():
            if failure:
                self.failed.setdefault(name, failure)

    def require_some_done(self) -> dict[str, Result]:
        if not self.done:
            self.raise_failures()
        return self.done

    @property
    def statuses(self) -> dict[str, str]:
        labels = {InputError: "bad input", NotConvergedError: "not converged"}
        return {
            name: labels.get(type(self.failed[name]), "failed")
            if name in self.failed
            else self.remarks.get(name, "done")
            for name in self.species
        }

    def raise_failures(self) -> None:
        """Raise one error for all failures. Bad input takes precedence, and convergence is last."""
        if not self.failed:
            return
        by_message: dict[str, list[str]] = {}
        for name in filter(self.failed.__contains__, self.species):
            by_message.setdefault(str(self.failed[name]), []).append(name)
        lines = [f"{', '.join(names)}: {message}" for message, names in by_message.items()]
        lines += [f"No problem with {', '.join(self.done)}."] if self.done else []
        kinds = {
            InputError if isinstance(error, InputError) else type(error)
            for error in self.failed.values()
        }
        kind = next(filter(kinds.__contains__, (InputError, IsdmError, NotConvergedError)))
        error = kind("\n".join(lines))
        error.statuses = self.statuses
        raise error
