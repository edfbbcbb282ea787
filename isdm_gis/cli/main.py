"""The command group. Command modules import the library inside their functions, to start fast."""

from typing import Any

import click

from isdm_gis import __version__
from isdm_gis.cli import projects, rasters, subprocess_api, surveys
from isdm_gis.cli.interrupts import exit_as_interrupted


class InterruptibleGroup(click.Group):
    """Click would turn KeyboardInterrupt into exit status 1."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            exit_as_interrupted()


@click.group(cls=InterruptibleGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="isdm")
@subprocess_api.stop_option
def main() -> None:
    """Map where species live, from survey files and rasters.

    Exit status: 0 done, 2 bad input, 3 not converged, 130 interrupted, 1 a fault in isdm.
    """


for command in (
    projects.example,
    rasters.grid,
    rasters.align,
    surveys.import_group,
    surveys.thin,
    surveys.summarize,
    projects.check,
    projects.run,
    projects.fit,
    projects.predict,
    projects.validate,
    projects.compare,
    projects.plan,
    projects.report,
    subprocess_api.inspect,
):
    main.add_command(command)
