"""Ctrl-C ends the process with exit status 130, wherever the signal arrives."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

INTERRUPTED_STATUS = 130
RETRY_SECONDS = 0.05
_interrupted = threading.Event()


def raise_interrupt(*signal_arguments: object) -> NoReturn:
    _interrupted.set()
    raise KeyboardInterrupt


def exit_as_interrupted() -> NoReturn:
    print("\nAborted!", file=sys.stderr)
    sys.exit(INTERRUPTED_STATUS)


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """For the main thread of the isdm process: it installs process-wide handlers."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, raise_interrupt)
    sys.unraisablehook = _retry_discarded_interrupt
    try:
        yield
    except BaseException as error:
        # Extension modules convert KeyboardInterrupt to ImportError, RuntimeError and others.
        if _interrupted.is_set() and getattr(error, "code", None) != INTERRUPTED_STATUS:
            exit_as_interrupted()
        raise


def _retry_discarded_interrupt(unraisable: Any) -> None:
    """Python discards an exception raised in a finalizer, or in JAX's garbage collector hook."""
    if unraisable.exc_type is KeyboardInterrupt:
        timer = threading.Timer(RETRY_SECONDS, _thread.interrupt_main)
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)
