"""Shared command options, and the display of progress, notices and errors."""

import functools
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from isdm_gis.core.errors import IsdmError
from isdm_gis.core.progress import ProgressTask, log, use_progress_display

JSON_INTERVAL_SECONDS = 0.2
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)
OUTPUT_FOLDER = click.Path(file_okay=False, path_type=Path)

overwrite_option = click.option(
    "--overwrite", is_flag=True, help="Also replace files that isdm did not write."
)


class PlainDisplay(logging.Handler):
    """Notices and errors as text, with no progress."""

    def emit(self, record: logging.LogRecord) -> None:
        self.show_message("notice", record.getMessage())

    def show_message(self, kind: str, text: str) -> None:
        click.echo(f"{kind.capitalize()}: {text}", file=sys.stderr)

    def show(self, task: ProgressTask) -> None:
        pass


class BarDisplay(PlainDisplay):
    """Progress bars while standard error is a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self.bars: dict[ProgressTask, Any] = {}
        self.progress: Any = None

    def show(self, task: ProgressTask) -> None:
        if not sys.stderr.isatty() and not self.bars:
            return
        if not self.bars:
            self._start()
        if task not in self.bars:
            self.bars[task] = self.progress.add_task(task.label, total=task.total)
        self.progress.update(self.bars[task], completed=task.done, total=task.total)
        if task.finished:
            self.progress.remove_task(self.bars.pop(task))
            if not self.bars:
                self.progress.stop()

    def _start(self) -> None:
        from rich import console, progress

        self.progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self.progress.start()


class JsonDisplay(PlainDisplay):
    """One JSON object a line, for programs."""

    last_update = 0.0

    def show_message(self, kind: str, text: str) -> None:
        click.echo(json.dumps({"event": kind, "message": text}), err=True)

    def show(self, task: ProgressTask) -> None:
        is_due = time.monotonic() - self.last_update > JSON_INTERVAL_SECONDS
        if is_due or task.finished or task.done == 0:
            self.last_update = time.monotonic()
            state = {"task": task.label, "done": task.done, "total": task.total}
            line = {"event": "progress", **state, "finished": task.finished}
            click.echo(json.dumps(line, default=float), err=True)


def show_statuses(by_species: Mapping[str, str]) -> None:
    """The table that ends a run, on standard output."""
    width = max(map(len, ["species", *by_species]))
    for species, status in [("species", "status"), *by_species.items()] if by_species else ():
        click.echo(f"{species:<{width}}  {status}")


DISPLAYS = {"bar": BarDisplay, "json": JsonDisplay, "none": PlainDisplay}


@contextmanager
def use_display(style: str) -> Iterator[PlainDisplay]:
    display = DISPLAYS[style]()
    log.addHandler(display)
    try:
        with use_progress_display(display.show):
            yield display
    finally:
        log.removeHandler(display)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Add --progress, and turn a failure meant for users into a message and an exit status."""

    @click.option(
        "--progress",
        type=click.Choice(list(DISPLAYS)),
        default="bar",
        help="A bar on a terminal (the default), JSON lines, or none.",
    )
    @functools.wraps(command)
    def run(progress: str, **arguments: Any) -> None:
        with use_display(progress) as display:
            try:
                command(**arguments)
            except IsdmError as error:
                display.show_message("error", str(error))
                show_statuses(error.statuses)
                sys.exit(error.exit_status)

    return run
