"""The `isdm` process, which is also `python -m isdm_gis`."""

import gc

from isdm_gis.cli.interrupts import handle_interrupts


def start() -> None:
    # The libraries make a million objects as they load. Searching those for cycles, then and at
    # exit, would take a quarter of a small fit's time.
    gc.set_threshold(50_000)
    try:
        with handle_interrupts():
            from isdm_gis.cli.main import main

            main(prog_name="isdm")
    finally:
        gc.freeze()


if __name__ == "__main__":
    start()
