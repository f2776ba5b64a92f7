"""Shows the `profiler` experiment: time by phase, operator and module, and its traces."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from torchrig.core.flop_rules import short_name
from torchrig.core.formatting import quantity
from torchrig.core.record import snapshot_name, trace_name
from torchrig.features.profiler.traces.analysis import by_location
from torchrig.features.profiler.traces.analysis.shapes import all_lines
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.report import ranking
from torchrig.report.document import Item, Plot, label_with_model
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("profiler_overhead",)
HIDDEN_TABLES = ("Modules",)  # which only the records of release 0.1.0 have
_TOP_OPERATORS = 8
_TOP_MODULES = 6


def view(part: RecordPart) -> Iterator[Item]:
    models = [line["model"] for line in part.table("Models")]
    for index in range(1, len(models)):
        for mode in _modes(part):
            yield from _compare_with_first(part, models, index, mode)

    for index, model in enumerate(models):
        items = _model_items(part.of_model(model), index)
        if len(models) > 1:
            yield from label_with_model(model, items)
        else:
            yield from items


def _modes(part: RecordPart) -> list[str]:
    """The last mode, which by default is training, is shown first."""
    return list(reversed(part.values("mode", "time")))


def _compare_with_first(
    part: RecordPart, models: list[str], index: int, mode: str
) -> Iterator[Item]:
    """Show where a later model gains or loses time and memory, from the two models' traces."""
    first = models[0]
    later = models[index]
    scope = f"In {mode}, {later} against {first}"

    clauses = []
    for words, metric, labels in (
        ("a step takes", "time", {"phase": "step"}),
        ("memory peaks at", "peak_memory", {}),
    ):
        later_row = part.one(metric, model=later, mode=mode, **labels)
        first_row = part.one(metric, model=first, mode=mode, **labels)
        if later_row and first_row:
            clauses.append(f"{words} {quantity(later_row)} against {quantity(first_row)}")
    yield f"{scope}: {', and '.join(clauses)}."

    later_files = _artifacts(part, trace_name, mode, index)
    first_files = _artifacts(part, trace_name, mode, 0)
    if not later_files or not first_files:
        return
    for comparison in analyse_all(later_files, against=first_files)["against"]:
        findings = " ".join(by_location.findings(comparison))
        if findings:
            yield f"{scope}, under the profiler: {findings}"
        yield from trace.location_tables(comparison, f"{scope}, under the profiler", first, later)
        plot = trace.module_plot(comparison, f"Slower than {first} by")
        if plot:
            title = f"{later} against {first} in {mode}"
            yield replace(plot, name=f"against-{mode}-{later}", title=title)


def _model_items(part: RecordPart, index: int) -> Iterator[Item]:
    """Show one model. `index` is its place among the job's models, which its files' names have."""
    for mode in _modes(part):
        yield from _step_items(part, mode)
        yield from _rate_sentences(part, mode)
        yield from _operator_items(part, mode)

        trace_files = _artifacts(part, trace_name, mode, index)
        results = analyse_all(trace_files, pictures=True, modules=True)
        # An old record's own table stands in only if its traces are lost or cannot be read.
        yield from _module_tables(results["modules"] or part.table("Modules", mode=mode), mode)
        yield from _trace_items(results, mode)

        snapshots = _artifacts(part, snapshot_name, mode, index)
        if snapshots:
            yield from memory.view_snapshot_file(snapshots[0], mode)


def _step_items(part: RecordPart, mode: str) -> Iterator[Item]:
    step = part.one("time", mode=mode, phase="step")
    assert step is not None
    phases = [row for row in part.rows("time", mode=mode) if row is not step]
    peak = part.one("peak_memory", mode=mode)

    text = f"One {mode} step of {step['labels']['model']} takes {quantity(step)}"
    if phases:
        times = [f"{row['labels']['phase']} {quantity(row, interval=False)}" for row in phases]
        text += f": {', '.join(times)}"
    if peak:
        text += f". Its peak memory is {quantity(peak)}"
    text += "."
    yield text

    if phases:
        yield plots.bars(
            "phases",
            caption=text,
            rows=[*phases, step],
            label=lambda labels: labels["phase"],
            axis="Unprofiled time",
            # The whole step gets the colour that a baseline has in other plots.
            colour=lambda labels: labels["phase"].replace("step", "defaults"),
            title=f"Phases of a {mode} step",
        )


def _rate_sentences(part: RecordPart, mode: str) -> Iterator[str]:
    rates = []
    for rate in part.rows("gflops", mode=mode):
        share = part.one("percent_of_peak", **rate["labels"])
        if not share:
            continue
        # A share's row does not name its peak, so take the peak that explains its value.
        implied_peak = 100 * rate["value"] / share["value"]
        peak = min(part.rows("peak"), key=lambda peak: abs(peak["value"] - implied_peak))
        rates.append(
            f"{rate['labels']['operators']} {quantity(rate)}, {quantity(share, interval=False)}"
            f" of {quantity(peak, interval=False)} in {peak['labels']['dtype']}"
        )
    if rates:
        yield f"In {mode}, against the matmul peak: {'; '.join(rates)}."

    overhead = part.one("profiler_overhead", mode=mode)
    if overhead:
        yield ranking.change("Profiling", f"the time of the {mode} step", overhead)


def _operator_items(part: RecordPart, mode: str) -> Iterator[Item]:
    lines = part.table("Operators", mode=mode)
    if not lines:
        return

    by_operator = pd.DataFrame(lines).groupby("operator", sort=False)
    percents = 100 * by_operator["share"].sum().nlargest(_TOP_OPERATORS)
    bars = [
        {"value": percent, "unit": "%", "labels": {"name": name}}
        for name, percent in percents.items()
    ]
    yield plots.bars(
        f"operators-{mode}",
        caption=(
            f"In {mode}, {percents.index[0]} takes {percents.iloc[0]:.0f}% of the operators' time"
            f" on {lines[0]['on']}."
        ),
        rows=bars,
        label=lambda labels: short_name(labels["name"]),
        axis="Share of self time",
        title=f"Top operators in {mode}",
    )

    top_lines = [_printed_columns(line, mode) for line in lines[:_TOP_OPERATORS]]
    yield row_tables.tabulate_facts(f"Top operators in one {mode} step", top_lines, shown=True)


def _module_tables(modules: list[dict[str, Any]], mode: str) -> Iterator[Item]:
    lines = [_printed_columns(line, mode) for line in modules]
    scope = f"in one {mode} step, without their children"
    if lines:
        yield row_tables.tabulate_facts(f"Top modules {scope}", lines[:_TOP_MODULES], shown=True)
    if len(lines) > _TOP_MODULES:
        yield row_tables.tabulate_facts(f"All modules {scope}", lines)


def _printed_columns(line: dict[str, Any], mode: str) -> dict[str, Any]:
    hidden = {"model", "mode", "device"}
    if mode == "inference":
        hidden.add("backward_s")
    return {column: value for column, value in line.items() if column not in hidden}


def _artifacts(part: RecordPart, name_of: Callable[..., str], mode: str, index: int) -> list[Path]:
    """Return every rank's trace or snapshot of the model at `index`, from the first repeat."""
    # The rank None gives the name of a file that has no rank in it.
    ranks = [None, *range(len(part.environment.get("ranks", [])))]
    names = {name_of(mode, index, rank) for rank in ranks}
    files = [file for file in part.artifacts if file.name in names]
    return [file for file in files if "repeat-" not in file.parent.name]


def _trace_items(results: dict[str, list[Any]], mode: str) -> Iterator[Item]:
    """Show what the ranks' traces say together, and the first rank's trace in detail."""
    yield from (f"The trace cannot be shown: {text}" for text in results["errors"])
    yield from (f"In {mode}: {slowest['text']}" for slowest in results["slowest_ranks"])
    for job in results["collectives"]:
        yield from trace.collective_items(job)
    if not results["traces"]:
        return

    # On a CPU, the trace's findings and most of its tables would repeat the record's own.
    analysis = results["traces"][0]
    has_device_work = bool(analysis["span_us"])
    if has_device_work:
        yield from (f"In {mode}: {text}" for text in analysis["findings"])
    elif all_lines(analysis):
        yield trace.shapes_table(analysis)
    for item in trace.plots_and_tables(analysis):
        if isinstance(item, Plot):
            yield replace(item, name=f"{item.name}-{mode}", title=f"{item.title} in {mode}")
        elif has_device_work:
            yield item
