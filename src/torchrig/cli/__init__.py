"""The `torchrig` command, with a module for each subcommand.

A subcommand imports what it needs inside its function, so that `torchrig` starts quickly.
"""

import sys
from typing import Annotated

import typer
from typer import Option

from torchrig import __version__
from torchrig.cli.compare_command import compare
from torchrig.cli.curves_command import curves
from torchrig.cli.diff_command import diff
from torchrig.cli.doctor_command import doctor
from torchrig.cli.forecast_command import forecast
from torchrig.cli.init_command import init
from torchrig.cli.memory_command import memory
from torchrig.cli.report_command import report
from torchrig.cli.script_command import script
from torchrig.cli.shared import print_lines
from torchrig.cli.trace_command import trace
from torchrig.cli.verify_command import verify
from torchrig.core.errors import RigError

app = typer.Typer(
    help="Checked PyTorch experiments. In a study, run `snakemake --cores 1 report`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_TOOLS = (script, compare, curves, forecast, trace, memory)
for _command in (init, doctor, *_TOOLS, verify, report, diff):
    app.command()(_command)


def main() -> None:
    """Exits with 1 if what was examined does not hold, and 2 if it could not be examined."""
    arguments = sys.argv[1:]
    del sys.argv[1:]  # a user's file that calls argparse must not read torchrig's arguments
    try:
        app(arguments)
    except (RigError, OSError) as error:
        print_lines([f"torchrig: {error}"], sys.stderr)
        sys.exit(2)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"torchrig {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, help="Print the version.")
    ] = False,
) -> None:
    pass
