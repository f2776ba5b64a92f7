"""Time by phase, operator and module, with each trace's own analysis."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from torchrig.core.flop_rules import short_name
from torchrig.core.formatting import quantity
from torchrig.core.record import snapshot_name, trace_name
from torchrig.features.profiler.traces.analysis import location_differences
from torchrig.features.profiler.traces.analysis.shapes import every_line
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.report import ranking
from torchrig.report.document import Item, Plot, of_model
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("profiler_overhead",)


def view(part: RecordPart) -> Iterator[Item]:
    models = [line["model"] for line in part.table("Models")]
    for index in range(1, len(models)):
        for mode in reversed(part.values("mode", "time")):
            yield from _against_first(part, models, index, mode)
    for index, model in enumerate(models):
        items = _of_model(part.of_model(model), index)
        yield from items if len(models) == 1 else of_model(model, items)


def _against_first(part: RecordPart, models: list[str], index: int, mode: str) -> Iterator[Item]:
    """Where a later model gains or loses time and memory, from the two models' traces."""
    first, later = models[0], models[index]
    said = []
    for metric, labels in (("time", {"phase": "step"}), ("peak_memory", {})):
        new, old = (part.one(metric, model=name, mode=mode, **labels) for name in (later, first))
        if new and old:
            what = "a step takes" if labels else "memory peaks at"
            said.append(f"{what} {quantity(new)} against {quantity(old)}")
    scope = f"In {mode}, {later} against {first}"
    yield f"{scope}: {', and '.join(said)}."
    new_files, old_files = (_artifacts(part, trace_name, mode, at) for at in (index, 0))
    if not (new_files and old_files):
        return
    for pair in analyse_all(new_files, against=old_files)["against"]:
        if findings := " ".join(location_differences.findings(pair)):
            yield f"{scope}, under the profiler: {findings}"
        yield from trace.location_tables(pair, f"{scope}, under the profiler", first, later)
        if plot := trace.module_plot(pair, f"Slower than {first} by"):
            name, title = f"against-{mode}-{later}", f"{later} against {first} in {mode}"
            yield replace(plot, name=name, title=title)


def _of_model(part: RecordPart, index: int) -> Iterator[Item]:
    for mode in reversed(part.values("mode", "time")):
        step = part.one("time", mode=mode, phase="step")
        assert step is not None
        said = f"One {mode} step of {step['labels']['model']} takes {quantity(step)}"
        phases = [row for row in part.rows("time", mode=mode) if row is not step]
        if phases:
            said += ": " + ", ".join(
                f"{r['labels']['phase']} {quantity(r, interval=False)}" for r in phases
            )
        if peak := part.one("peak_memory", mode=mode):
            said += f". Its peak memory is {quantity(peak)}"
        yield said + "."
        if phases:
            yield plots.bars(
                "phases",
                said + ".",
                [*phases, step],
                lambda r: r["phase"],
                "Unprofiled time",
                colour=lambda r: r["phase"].replace("step", "defaults"),
                title=f"Phases of a {mode} step",
            )
        yield from _rates(part, mode)
        yield from _operators(part, mode)
        yield from _traces(part, mode, index)
        for file in _artifacts(part, snapshot_name, mode, index)[:1]:
            yield from memory.of_artifact(file, mode)


def _rates(part: RecordPart, mode: str) -> Iterator[Item]:
    rates = []
    for row in part.rows("gflops", mode=mode):
        if share := part.one("percent_of_peak", **row["labels"]):
            implied = 100 * row["value"] / share["value"]
            peak = min(part.rows("peak"), key=lambda peak: abs(peak["value"] - implied))
            rates.append(
                f"{row['labels']['operators']} {quantity(row)}, {quantity(share, interval=False)}"
                f" of {quantity(peak, interval=False)} in {peak['labels']['dtype']}"
            )
    if rates:
        yield f"In {mode}, against the matmul peak: {'; '.join(rates)}."
    if overhead := part.one("profiler_overhead", mode=mode):
        yield ranking.change("Profiling", f"the time of the {mode} step", overhead)


def _operators(part: RecordPart, mode: str) -> Iterator[Item]:
    if not (listed := part.table("Operators", mode=mode)):
        return
    operators = pd.DataFrame(listed).groupby("operator", sort=False)
    shares = 100 * operators["share"].sum().nlargest(8)
    rows = [
        {"value": share, "unit": "%", "labels": {"name": name}} for name, share in shares.items()
    ]
    name, share = shares.index[0], shares.iloc[0]
    caption = f"In {mode}, {name} takes {share:.0f}% of the operators' time on {listed[0]['on']}."
    yield plots.bars(
        f"operators-{mode}",
        caption,
        rows,
        lambda r: short_name(r["name"]),
        "Share of self time",
        title=f"Top operators in {mode}",
    )
    hidden = ["model", "mode", "device"]
    if mode == "inference":
        hidden.append("backward_s")
    top = [{k: v for k, v in row.items() if k not in hidden} for row in listed[:8]]
    yield row_tables.of_facts(f"Top operators in one {mode} step", top, shown=True)
    if modules := [
        {k: v for k, v in row.items() if k not in hidden}
        for row in part.table("Modules", mode=mode)
    ]:
        yield row_tables.of_facts(
            f"Top modules in one {mode} step, without their children", modules[:6], shown=True
        )


def _artifacts(part: RecordPart, name_of: Callable[..., str], mode: str, index: int) -> list[Path]:
    ranks = [None, *range(len(part.environment.get("ranks", [])))]
    names = {name_of(mode, index, rank) for rank in ranks}
    return [f for f in part.artifacts if f.name in names and "repeat-" not in f.parent.name]


def _traces(part: RecordPart, mode: str, index: int) -> Iterator[Item]:
    analysed = analyse_all(_artifacts(part, trace_name, mode, index), pictures=True)
    yield from (f"The trace cannot be shown: {text}" for text in analysed["errors"])
    yield from (f"In {mode}: {each['text']}" for each in analysed["slowest_ranks"])
    for job in analysed["collectives"]:
        yield from trace.collectives(job)
    for found in analysed["traces"][:1]:
        if found["span_us"]:
            yield from (f"In {mode}: {text}" for text in found["findings"])
        elif every_line(found):  # the other tables would repeat the record's own
            yield trace.shapes_table(found)
        for item in trace.items(found):
            if isinstance(item, Plot):
                yield replace(item, name=f"{item.name}-{mode}", title=f"{item.title} in {mode}")
            elif found["span_us"]:
                yield item
