"""`torchrig trace` analyses profiler traces, and `torchrig memory` a CUDA memory snapshot."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchrig.cli.shared import AsJson, Html, print_json, print_lines
from torchrig.core.errors import RigError


def trace(
    paths: Annotated[
        list[Path],
        Argument(metavar="PATH...", help="Chrome traces, Nsight SQLite exports, or folders."),
    ],
    as_json: AsJson = False,
    html: Html = None,
    against: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="An older trace or job, to say why it differs."),
    ] = None,
    communication: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Further kernels that are communication.")
    ] = None,
) -> None:
    """Analyse traces of PyTorch's profiler or of Nsight Systems."""
    from torchrig.features.profiler.traces import analyze, terminal

    results = analyze.analyse_all(
        paths, pictures=html is not None, communication=communication or [], against=against or []
    )
    if html and results["traces"]:
        _write_trace_page(results, html)
        for analysis in results["traces"]:
            del analysis["pictures"]
    if as_json:
        print_json(results)
    else:
        print_lines(terminal.lines(results))
    if results["errors"]:
        raise RigError("\ntorchrig: ".join(results["errors"]))


def memory(
    snapshot: Annotated[
        Path, Argument(help="What torch.cuda.memory._dump_snapshot wrote, plain or gzip.")
    ],
    as_json: AsJson = False,
    html: Html = None,
    against: Annotated[
        Path | None, Option(metavar="OLD", help="An older snapshot, to say why the peak differs.")
    ] = None,
) -> None:
    """Say what fills a GPU's memory, and why it ran out."""
    from torchrig.features.profiler.memory import analyze, terminal

    analysis = analyze.analyse(snapshot, against=against, pictures=html is not None)
    if html:
        _write_memory_page(analysis, html)
        for device in analysis["devices"]:
            del device["pictures"]
    if as_json:
        print_json(analysis)
    else:
        print_lines(terminal.lines(analysis))


def _write_trace_page(results: dict[str, list[Any]], file: Path) -> None:
    from torchrig.features.profiler.views import trace as view
    from torchrig.report import sections
    from torchrig.report.document import Document
    from torchrig.report.render import pages

    lead = [slowest["text"] for slowest in results["slowest_ranks"]]
    parts = sections.named(view.sections(results))
    pages.write_html(Document("Profiler traces", lead, parts, problems=results["errors"]), file)


def _write_memory_page(analysis: dict[str, Any], file: Path) -> None:
    from torchrig.features.profiler.views import memory as view
    from torchrig.report import sections
    from torchrig.report.document import Document
    from torchrig.report.render import pages

    parts = sections.named(view.sections(analysis))
    pages.write_html(Document(f"Memory of {analysis['file']}", [], parts), file)


COMMANDS = [trace, memory]
