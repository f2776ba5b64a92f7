"""The `torchrig` command. Its subcommands come from study_commands.py and from each feature.

A subcommand imports what it needs inside its function, so that `torchrig` starts quickly.
"""

import sys
from typing import Annotated

import typer
from typer import Option

from torchrig import __version__
from torchrig.cli import study_commands
from torchrig.cli.shared import print_lines
from torchrig.core.errors import RigError
from torchrig.core.locations import import_from_features


def make_app() -> typer.Typer:
    """Build the command line from the study's commands and each feature's `COMMANDS`."""
    app = typer.Typer(
        help="Checked PyTorch experiments. In a study, run `snakemake --cores 1 report`.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for module in [study_commands, *import_from_features("commands.py")]:
        for command in module.COMMANDS:
            app.command()(command)
    return app


def main() -> None:
    """Run the command line.

    The exit status is 1 if what was examined does not hold, and 2 if it could not be examined.
    """
    arguments = sys.argv[1:]
    del sys.argv[1:]  # a user's file that calls argparse must not read torchrig's arguments
    try:
        make_app()(arguments)
    except (RigError, OSError) as error:
        print_lines([f"torchrig: {error}"], file=sys.stderr)
        sys.exit(2)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchrig {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Typer reads the options that precede a subcommand from this signature."""
