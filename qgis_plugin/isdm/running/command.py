"""Running the isdm command in its own environment, with progress and errors in Processing."""

from __future__ import annotations

import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from configparser import ConfigParser
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Callable, Mapping, Sequence

from qgis.core import QgsApplication, QgsProcessingException, QgsProcessingFeedback, QgsSettings
from qgis.PyQt.QtCore import QCoreApplication, QThread

# With these, the child would load QGIS's Python, PROJ, GDAL or Qt in place of its own.
QGIS_VARIABLE_PREFIXES = (
    *("PYTHON", "__PYVENV", "VIRTUAL_ENV", "CONDA_", "PROJ_", "GDAL_", "GEOTIFF_", "CPL_", "OGR_"),
    *("QT_", "QGIS_", "OSGEO4W_", "GISBASE", "LD_LIBRARY_PATH", "LD_PRELOAD", "DYLD_", "MPL"),
)
POLL_SECONDS = 0.05

Listener = Callable[[str], None]


def build_child_variables() -> dict[str, str]:
    variables = {
        k: v for k, v in os.environ.items() if not k.upper().startswith(QGIS_VARIABLE_PREFIXES)
    }
    if sys.platform == "win32":
        # PATH is also where Windows looks for DLLs. QGIS lies in ROOT/apps/qgis.
        root = Path(os.environ.get("OSGEO4W_ROOT") or QgsApplication.prefixPath()).resolve()
        directories = filter(None, variables.get("PATH", "").split(os.pathsep))
        variables["PATH"] = os.pathsep.join(
            directory
            for directory in directories
            if root not in (Path(directory).resolve() / "_").parents
        )
    return variables


def run_subprocess(
    command: Sequence[str | Path],
    feedback: QgsProcessingFeedback,
    on_output: Listener,
    on_error: Listener,
    *,
    variables: Mapping[str, str] = {},
    stop_timeout: float = 0,
) -> int:
    """Pass on each line that `command` prints, and return its exit status.

    To cancel, its standard input is closed, and after `stop_timeout` seconds it is killed.
    """
    _stop_if_cancelled(feedback)
    try:
        child = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env={**build_child_variables(), **variables},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except OSError as error:
        raise QgsProcessingException(f"Cannot start {command[0]}: {error.strerror}.") from None
    lines: queue.Queue[tuple[Listener, str] | None] = queue.Queue()
    for pipe, listener in ((child.stdout, on_output), (child.stderr, on_error)):
        threading.Thread(target=_forward_lines, args=(pipe, listener, lines), daemon=True).start()
    try:
        open_pipes = 2
        while open_pipes:
            _stop_if_cancelled(feedback)
            with suppress(queue.Empty):
                if line := lines.get(timeout=POLL_SECONDS):
                    line[0](line[1])
                else:
                    open_pipes -= 1
        return child.wait()
    finally:
        _terminate_process(child, stop_timeout)


def _forward_lines(pipe: IO[str], listener: Listener, lines: queue.Queue) -> None:
    with pipe:
        for line in pipe:
            lines.put((listener, line.rstrip("\n")))
    lines.put(None)


def _stop_if_cancelled(feedback: QgsProcessingFeedback) -> None:
    # qgis_process runs on the main thread, and hears Ctrl+C only as an event.
    application = QCoreApplication.instance()
    if QThread.currentThread() == application.thread():
        application.processEvents()
    if feedback.isCanceled():
        raise QgsProcessingException("Cancelled.")


def _terminate_process(child: subprocess.Popen, stop_timeout: float) -> None:
    assert child.stdin
    child.stdin.close()
    if child.returncode is not None:
        return
    with suppress(subprocess.TimeoutExpired):
        child.wait(stop_timeout)
    if sys.platform == "win32":
        if child.returncode is None:
            taskkill = Path(os.environ["SYSTEMROOT"], "System32", "taskkill.exe")
            subprocess.run(
                [str(taskkill), "/F", "/T", "/PID", str(child.pid)],
                capture_output=True,
                creationflags=subprocess.CREATE_NO_WINDOW,
            )
    else:
        with suppress(ProcessLookupError, PermissionError):  # its group is already empty
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()


PLUGIN_DIRECTORY = Path(__file__).parents[1]
SETTING = "isdm/python"
SET_UP = "Run 'Set up' (isdm:setup), under 'Start here' in the Processing Toolbox."
PYTHONS = ("bin/python", "Scripts/python.exe", "python.exe")

_checked_pythons: set[Path] = set()


def read_plugin_version() -> str:
    metadata = ConfigParser(interpolation=None)
    metadata.read(PLUGIN_DIRECTORY / "metadata.txt", encoding="utf-8")
    return metadata["general"]["version"]


def find_python(environment: Path) -> Path:
    """The interpreter of a virtual or conda environment. Links stay, as they lead out of it."""
    for python in (environment / name for name in PYTHONS):
        if python.is_file():
            return python
    raise QgsProcessingException(
        f"{environment} is not a Python environment: it has none of {', '.join(PYTHONS)}."
    )


def build_isdm_command(python: Path) -> list[str]:
    return [str(python), "-I", "-u", "-X", "utf8", "-m", "isdm_gis"]


def load_python_path() -> Path | None:
    stored = QgsSettings().value(SETTING, "")
    return Path(stored) if stored else None


def save_python_path(python: Path) -> None:
    settings = QgsSettings()
    settings.setValue(SETTING, str(python))
    settings.sync()


def get_checked_python(feedback: QgsProcessingFeedback) -> Path:
    python = load_python_path()
    if python is None:
        raise QgsProcessingException(f"The plugin needs setting up, once. {SET_UP}")
    if not python.exists():
        raise QgsProcessingException(f"The plugin's Python, {python}, is gone. {SET_UP}")
    if python not in _checked_pythons:
        check_version(python, feedback, SET_UP)
    return python


def check_version(python: Path, feedback: QgsProcessingFeedback, hint: str) -> None:
    output_lines: list[str] = []
    error_lines: list[str] = []
    if run_subprocess(
        [*build_isdm_command(python), "--version"],
        feedback,
        output_lines.append,
        error_lines.append,
    ):
        cause = "".join(error_lines[-1:])
        raise QgsProcessingException(f"isdm-gis does not start in {python} ({cause}). {hint}")
    version = "".join(output_lines).rpartition(" ")[2]
    if version != read_plugin_version():
        raise QgsProcessingException(
            f"{python} has isdm-gis {version}, and the plugin needs {read_plugin_version()}. {hint}"
        )
    _checked_pythons.add(python)


STOP_TIMEOUT_SECONDS = 5


def format_options(values: Mapping[str, Any]) -> list[str]:
    """True is a flag, a list repeats its option, and a tuple is one option's several values."""
    arguments: list[str] = []
    for key, value in values.items():
        option = "--" + key.replace("_", "-")
        if isinstance(value, tuple):
            arguments += [option, *map(str, value)]
        elif value is True:
            arguments.append(option)
        elif value is not None and value is not False:
            arguments += [
                f"{option}={item}" for item in (value if type(value) is list else [value])
            ]
    return arguments


def run_isdm(arguments: Sequence[str | Path], feedback: QgsProcessingFeedback) -> None:
    items = list(map(str, arguments))
    feedback.pushCommandInfo(shlex.join(["isdm", *items]))
    _run(items, feedback, feedback.pushInfo)


def run_inspect(arguments: Sequence[str | Path], feedback: QgsProcessingFeedback) -> Any:
    """What `isdm inspect` says."""
    lines: list[str] = []
    _run(["inspect", *map(str, arguments)], feedback, lines.append)
    return json.loads(lines[-1])


def _run(arguments: list[str], feedback: QgsProcessingFeedback, on_output: Listener) -> None:
    command = build_isdm_command(get_checked_python(feedback))
    events = _EventHandler(feedback)
    status = run_subprocess(
        [*command, "--stop-with-stdin", *arguments, "--progress=json"],
        feedback,
        on_output,
        events.handle_line,
        stop_timeout=STOP_TIMEOUT_SECONDS,
    )
    if status:
        raise QgsProcessingException(events.describe_failure(status))


class _EventHandler:
    """The JSON lines on the command's standard error."""

    def __init__(self, feedback: QgsProcessingFeedback) -> None:
        self.feedback = feedback
        self.errors: list[str] = []
        self.last_line = ""
        self.outermost_task: str | None = None

    def handle_line(self, line: str) -> None:
        try:
            event = json.loads(line)
            kind = event["event"]
        except (ValueError, TypeError, KeyError):  # a library's warning, or a traceback
            self.last_line = line.strip() or self.last_line
            self.feedback.pushConsoleInfo(line)
            return
        if kind == "progress":
            self._show_progress(event)
        elif kind == "error":
            self.errors.append(event["message"])
        elif kind == "notice":
            self.feedback.pushWarning(event["message"])

    def _show_progress(self, event: Mapping[str, Any]) -> None:
        """There is one bar, so a task inside another is not shown, unless that has one step."""
        if event["total"] == 1:
            return
        if self.outermost_task is None:
            self.outermost_task = event["task"]
            self.feedback.setProgressText(event["task"])
        if event["task"] == self.outermost_task:
            self.feedback.setProgress(100 * event["done"] / event["total"] if event["total"] else 0)
            if event["finished"]:
                self.outermost_task = None

    def describe_failure(self, status: int) -> str:
        if self.errors:
            return "\n".join(self.errors)
        if status < 0:
            return f"isdm was ended by signal {-status}, as happens when memory runs out."
        return f"isdm stopped with status {status}: {self.last_line}"
