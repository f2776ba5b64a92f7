"""`torchrig curves` judges the loss curves of runs that were made elsewhere."""

import sys
from dataclasses import asdict
from enum import Enum
from typing import Annotated

import typer
from typer import Argument, Option

from torchrig.cli.shared import Html, print_json, print_lines, section_lines
from torchrig.core.errors import counted


class Better(str, Enum):
    LOWER = "lower"
    HIGHER = "higher"


def curves(
    sources: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="CSV, JSON, TensorBoard or log files, or folders of them. GROUP=FILE "
            "names a file's group.",
        ),
    ],
    baseline: Annotated[str, Option(metavar="NAME", help="The group to compare the others with.")],
    margin: Annotated[
        float | None, Option(help="A difference of the final loss that does not matter.")
    ] = None,
    target: Annotated[float | None, Option(help="A loss, to give the steps and time to.")] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The column or tag to judge. By default, the loss.")
    ] = None,
    better: Annotated[
        Better | None, Option(help="Which way the metric is better, if its name does not tell.")
    ] = None,
    unequal_lengths: Annotated[
        bool, Option("--unequal-lengths", help="The runs are meant to end at different steps.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print each verdict, unrounded.")] = False,
    html: Html = None,
) -> None:
    """Say whether each group of training runs learns as well as the baseline.

    Exits with 1 if a group is worse.
    """
    from torchrig.features.convergence.curves import readers, rows, runs, verdict
    from torchrig.report import sections
    from torchrig.report.document import Document
    from torchrig.report.render import pages

    logged = readers.read_curves(sources, metric, better.value if better else None)
    groups = runs.group_runs(logged.frame, logged.better)
    verdict.require_baseline(groups, baseline)
    question = verdict.Question(
        baseline, margin, target, unequal_lengths, metric=logged.metric, unit=logged.unit
    )
    record, verdicts = rows.make_record(groups, question, label="group")

    sizes = ", ".join(f"{name} has {counted(len(groups[name]), 'run')}" for name in groups)
    lead = f"The metric is `{logged.metric}`, and {logged.better} is better; {sizes}."
    section = sections.draw_without_job("curves", "convergence", record)
    section.notes += logged.notes
    if html:
        document = Document("Loss curves", [lead], [section])
        pages.write_html(document, html)
    if as_json:
        fields = {}
        for name, result in verdicts.items():
            fields[name] = asdict(result)
            fields[name]["time_ratio"] = result.time_ratio
            fields[name]["speedup_survives"] = result.speedup_survives
        print_json(fields)
        print_lines(logged.notes, file=sys.stderr)
    else:
        print_lines([lead, *section_lines(section)])

    if any(result.verdict == verdict.WORSE for result in verdicts.values()):
        raise typer.Exit(1)


COMMANDS = [curves]
