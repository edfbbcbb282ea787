"""For programs that run isdm, as the QGIS plugin does: a way to stop it, and facts as JSON."""

import _thread
import gc
import json
import os
import signal
import threading
import time
from pathlib import Path

import click

from isdm_gis.cli.interrupts import INTERRUPTED_STATUS, raise_interrupt
from isdm_gis.cli.options import EXISTING_FILE, reporting

SECONDS_TO_UNWIND = 1.5


def _stop_with_stdin(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        # On Windows, loading a DLL hangs while another thread waits on standard input itself.
        pipe = os.dup(0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGINT, raise_interrupt)  # a parent may have ignored it
        threading.Thread(target=_stop_at_end_of, args=[pipe], daemon=True).start()


def _stop_at_end_of(pipe: int) -> None:
    from tempfile import TemporaryDirectory

    while os.read(pipe, 1024):
        pass
    _thread.interrupt_main()
    time.sleep(SECONDS_TO_UNWIND)
    # Still inside compiled code, which no interrupt reaches: clear up in its place.
    try:
        for scratch in gc.get_objects():
            if type(scratch) is TemporaryDirectory:
                scratch.cleanup()
    finally:
        os._exit(INTERRUPTED_STATUS)


stop_option = click.option(
    "--stop-with-stdin",
    is_flag=True,
    hidden=True,
    expose_value=False,
    callback=_stop_with_stdin,
    help="Stop and clear up when standard input closes, as it does when the parent dies.",
)


@click.group(hidden=True)
def inspect() -> None:
    """Print facts about files, as JSON."""


@inspect.command()
@click.argument("project", type=EXISTING_FILE)
@reporting
def folders(project: Path) -> None:
    """The name of each species' folder in the results of a PROJECT that has run."""
    from isdm_gis.core.settings import read_toml
    from isdm_gis.storage.atomic import to_directory_name

    species = read_toml(project)["species"]
    names = [species] if isinstance(species, str) else species
    click.echo(json.dumps({name: to_directory_name(name) for name in names}))


@inspect.command()
@click.argument("rasters", nargs=-1)
@reporting
def bands(rasters: tuple[str, ...]) -> None:
    """Whether isdm wrote each of RASTERS, its bands' names, and which of them hold classes."""
    from isdm_gis.geo.raster.source import open_dataset

    found = {}
    for address in rasters:
        with open_dataset(address) as raster:
            found[address] = {
                "ours": raster.tags().get("TIFFTAG_SOFTWARE", "").startswith("isdm-gis"),
                "names": raster.descriptions,
                "classes": [raster.tags(band).get("categorical") == "1" for band in raster.indexes],
            }
    click.echo(json.dumps(found))
