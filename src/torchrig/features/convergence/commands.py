"""`torchrig curves` judges the loss curves of runs that were made elsewhere."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument, Option

from torchrig.cli.shared import Html, print_lines, section_lines
from torchrig.core.errors import counted
from torchrig.core.files import plain


def curves(
    sources: Annotated[
        list[str],
        Argument(
            metavar="FILE...",
            help="CSV, trainer_state.json or TensorBoard files, or folders of them. GROUP=FILE "
            "names a file's group.",
        ),
    ],
    baseline: Annotated[str, Option(metavar="NAME", help="The group to compare the others with.")],
    margin: Annotated[
        float | None, Option(help="A difference of the final loss that does not matter.")
    ] = None,
    target: Annotated[float | None, Option(help="A loss, to give the steps and time to.")] = None,
    metric: Annotated[
        str | None, Option(metavar="NAME", help="The column or tag that is the loss.")
    ] = None,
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

    frame, metric = readers.read_curves(sources, metric)
    groups = runs.group_runs(frame)
    verdict.require_baseline(groups, baseline)
    record, verdicts = rows.make_record(
        groups, label="group", baseline=baseline, margin=margin, target=target
    )

    sizes = ", ".join(f"{name} has {counted(len(groups[name]), 'run')}" for name in groups)
    lead = f"The loss is `{metric}`; {sizes}."
    section = sections.draw_without_job("curves", "convergence", record)
    if html:
        document = Document("Loss curves", [lead], [section])
        pages.write_html(document, html)
    if as_json:
        fields = {}
        for name, result in verdicts.items():
            fields[name] = asdict(result)
            fields[name]["time_ratio"] = result.time_ratio
            fields[name]["speedup_survives"] = result.speedup_survives
        print(json.dumps(plain(fields), indent=1))
    else:
        print_lines([lead, *section_lines(section)])

    if any(result.verdict == verdict.WORSE for result in verdicts.values()):
        raise typer.Exit(1)


COMMANDS = [curves]
