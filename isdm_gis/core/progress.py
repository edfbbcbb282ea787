"""Progress and notices. The library reports them here; the command line decides how they look."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

log = logging.getLogger("isdm_gis")


@dataclass(eq=False)
class ProgressTask:
    """A long-running task. `total` is None when its size is unknown."""

    label: str
    total: float | None
    show: Callable[[ProgressTask], None]
    done: float = 0
    finished: bool = False

    def advance(self, increment: float = 1) -> None:
        self.update(self.done + increment)

    def update(self, done: float, total: float | None = None) -> None:
        self.done, self.total = done, total or self.total
        self.show(self)


_display: ContextVar[Callable[[ProgressTask], None]] = ContextVar(
    "display", default=lambda task: None
)
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())
_deferred: ContextVar[bool] = ContextVar("held", default=False)
_silent: ContextVar[bool] = ContextVar("silent", default=False)


@contextmanager
def track_progress(label: str, total: float | None = None) -> Iterator[ProgressTask]:
    """Report the work done inside as one progress bar."""
    current = ProgressTask(label, total, _display.get())
    current.update(0)
    try:
        yield current
    finally:
        current.finished = True
        current.show(current)


@contextmanager
def use_progress_display(display: Callable[[ProgressTask], None]) -> Iterator[None]:
    """Call `display` whenever a task begun inside starts, advances or ends."""
    with _display.set(display):
        yield


def emit_notice(message: str) -> None:
    """Log a warning about a default that was applied or data that were excluded."""
    if _silent.get():
        return
    if not _deferred.get():
        log.warning(message)
    for collected in _collectors.get():
        collected.append(message)


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Also gather the notices given inside, to be stored with a result."""
    collected: list[str] = []
    with _collectors.set((*_collectors.get(), collected)):
        yield collected


@contextmanager
def suppress_notices(silent: bool = True) -> Iterator[None]:
    """Discard notices, for a computation that would emit duplicates."""
    with _silent.set(silent or _silent.get()):
        yield


@contextmanager
def defer_notices(deferred: list[str]) -> Iterator[None]:
    """Collect notices into `deferred` without logging them, for the caller to emit later."""
    with _collectors.set((deferred,)), _deferred.set(True), _silent.set(False):
        yield
