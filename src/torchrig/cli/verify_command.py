"""`torchrig verify` checks an archive."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from torchrig.cli.shared import print_lines


def verify(
    archive: Path,
    rerun: Annotated[
        bool, Option("--rerun", help="Also run the archive's code, and judge its claims again.")
    ] = False,
    config: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="For the rerun, such as runtime=host.")
    ] = None,
    files: Annotated[
        Path | None, Option(metavar="DIR", help="For the rerun: the files that the archive lacks.")
    ] = None,
) -> None:
    """Check an archive's checksums, statistics and claims. Exits with 0 only if all hold."""
    from torchrig.study.publish import verify

    if (config or files) and not rerun:
        option = "--config" if config else "--files"
        print_lines([f"Warning: {option} has no effect without --rerun."])
    holds = verify.verify(
        archive, lambda line: print_lines([line]), rerun=rerun, config=config or [], files=files
    )
    print_lines(["The archive holds." if holds else "The archive does NOT hold."])
    raise typer.Exit(0 if holds else 1)
