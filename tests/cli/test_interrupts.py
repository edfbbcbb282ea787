import subprocess
import sys

import pytest

SCRIPT = """
import signal, time
from isdm_gis.__main__ import start
from isdm_gis.cli.main import main

def interrupt(*arguments):
    signal.raise_signal(signal.SIGINT)

@main.command()
def direct():
    interrupt()

@main.command()
def converted():
    try:
        interrupt()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None

@main.command()
def discarded():
    type("Finalized", (), {"__del__": interrupt})()
    for _ in range(1000):
        time.sleep(0.01)
    print("not interrupted")

signal.signal(signal.SIGINT, signal.default_int_handler)
start()
"""


@pytest.mark.parametrize("command", ["direct", "converted", "discarded"])
def test_sigint_exits_130_without_a_traceback(command):
    result = subprocess.run([sys.executable, "-c", SCRIPT, command], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.strip()) == (130, "", "Aborted!")
