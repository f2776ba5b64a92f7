"""The commands that work on a study or its archive, and belong to no feature."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchrig.cli.shared import AsJson, Html, print_json, print_lines
from torchrig.core.errors import RigError


def init(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Make a study: a Snakefile and a config."""
    from torchrig.study import scaffold

    scaffold.init(folder)
    what_next = "Edit config/config.yaml there, and run `snakemake --cores 1 report`."
    print_lines([f"Made a study in {folder.resolve()}", what_next])


def doctor(
    self_test: Annotated[
        bool,
        Option("--self-test", help="Also run the GPU checks, and write a file for a bug report."),
    ] = False,
) -> None:
    """Say which devices, runtime and ranks a run would use, and what is missing."""
    if self_test:
        from torchrig.study.self_test import SelfTest

        test = SelfTest(Path.cwd().resolve())
        print_lines(test.lines())
        raise typer.Exit(0 if test.passed else 1)
    from torchrig.study import doctor

    print_lines(doctor.lines(Path.cwd().resolve()))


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


def report(
    source: Annotated[Path, Argument(help="A study, a folder of records or an archive.")],
    folder: Annotated[Path, Argument(help="A new folder, or SOURCE itself.")],
) -> None:
    """Redraw the report and the paper files from records alone."""
    from torchrig.report import build, claims
    from torchrig.study.load import left_out_note, open_results

    with tempfile.TemporaryDirectory() as scratch:
        results = open_results(source, Path(scratch))
        warnings = [verdict.warning for verdict in claims.judge_all(results) if verdict.warning]
        if warnings and source.is_dir():  # a study's config can be mended, unlike an archive's
            raise RigError(" ".join(warnings))
        if folder.resolve() == source.resolve():
            folder = results.folder
        document = build.redraw(results, folder)
    if results.left_out:
        print_lines([left_out_note(results)])
    print_lines(warnings)
    print_lines([*document.not_drawn, *document.name_warnings, f"Report: {folder / 'report.html'}"])


def diff(
    a: Annotated[Path, Argument(help="A study, its results or an archive: the baseline.")],
    b: Annotated[Path, Argument(help="The results to compare with the baseline.")],
    fail_on_regression: Annotated[
        bool,
        Option("--fail-on-regression", help="Exit with 1 if B is worse, and 2 if it may be."),
    ] = False,
    spread: Annotated[
        float | None, Option(min=0, help="The fraction by which runs may differ by chance.")
    ] = None,
    every_row: Annotated[
        bool, Option("--all", help="Also print the rows that did not change.")
    ] = False,
    as_json: AsJson = False,
    html: Html = None,
) -> None:
    """Compare two sets of results."""
    from torchrig.report import diff
    from torchrig.report.render import pages
    from torchrig.study import staleness
    from torchrig.study.load import open_results

    if spread is not None and not spread < 1:
        raise RigError(f"--spread {spread:g} is not a fraction under 1. For 10%, give 0.1.")
    with tempfile.TemporaryDirectory() as scratch_a, tempfile.TemporaryDirectory() as scratch_b:
        old = open_results(a, Path(scratch_a))
        new = open_results(b, Path(scratch_b))
        comparison = diff.compare(old, new, spread)
    stale_in_a = [f"In A, {text}" for text in staleness.warnings(a, old)]
    stale_in_b = [f"In B, {text}" for text in staleness.warnings(b, new)]
    document = diff.document(comparison, str(a), str(b), stale_in_a + stale_in_b)
    if as_json:
        summary = {"regressions": comparison.regressions, "stale": stale_in_a + stale_in_b}
        print_json(summary | asdict(comparison))
    else:
        print_lines(pages.terminal(document, every_table=every_row))
    if html:
        pages.write_html(document, html)
    if not fail_on_regression:
        return
    if comparison.regressions:
        raise typer.Exit(1)
    open_questions = stale_in_b + comparison.open_questions
    if open_questions:
        # `main` turns a RigError into exit status 2.
        raise RigError(f"It is not known whether B is worse. {' '.join(open_questions)}")


COMMANDS = [init, doctor, verify, report, diff]
