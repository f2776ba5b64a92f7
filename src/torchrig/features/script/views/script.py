"""Each command's step: its time and rates, its phases, and its ratio to the first command's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import percent, quantity
from torchrig.core.record import FIRST_STEPS, Row, command_folder, is_snapshot
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.report.document import Item, Plot, Table
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import shortened, wrapped
from torchrig.report.results.parts import RecordPart
from torchrig.report.style import GREY, SeriesStyle
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("phase_time", "Kinds of steps")
HIDDEN_TABLES = ("Commands", "Kinds of steps", "Phases by rank")
_RATES, _WORK = ("throughput", "tokens_per_s"), ("mfu", "flops_per_step", "peak_memory")


def view(part: RecordPart) -> Iterator[Item]:
    if not (times := part.rows("time")):
        return
    ratios = part.rows("time_ratio")
    yield from map(_ratio_sentence, ratios)
    for time in times:
        yield f"{_speed(part, time)} {_largest_phase(part, time)}"
    for peak in part.rows("peak"):
        yield f"MFU is a share of {quantity(peak)} for each device ({peak['labels']['source']})."
    yield _phases(part, times)
    if ratios:
        caption = _ratio_sentence(ratios[0])
        axis = f"Time over that of {ratios[0]['labels']['baseline']}"
        yield plots.bars("ratio", caption, ratios, _name, axis, colour=_name, baseline=1)
    shown = [row for metric in ("time", *_RATES) for row in part.rows(metric)]
    yield row_tables.pivot("One step", shown, shown=True)
    shown = [row for metric in _WORK for row in part.rows(metric)]
    if shown:
        yield row_tables.pivot("Its work and memory", shown, shown=True)
    yield row_tables.pivot("Where a step goes", part.rows("phase_time"), shown=True)
    for title in ("Phases by rank", "Kinds of steps", "Commands"):
        if title in part.tables:
            yield row_tables.of_facts(title, part.table(title), shown=True)
    for index, line in enumerate(part.table("Commands")):
        yield from _traces(part, index, line["command"])
        if files := [f for f in _artifacts(part, index) if is_snapshot(f, FIRST_STEPS)]:
            yield from memory.of_artifact(files[0], f"the first steps of {line['command']}")


def _name(labels: dict[str, Any]) -> str:
    return str(labels["command"])


def _ratio_sentence(ratio: Row) -> str:
    labels = ratio["labels"]
    text = f"{labels['command']} takes {quantity(ratio)} the time of {labels['baseline']}"
    caveats = [each for each in ratio.get("warnings", []) if each.startswith("its ")]
    but = f", but {'; and '.join(caveats)}" if caveats else ""
    return f"{text} ({ratio['verdict']}){but}."


def _speed(part: RecordPart, time: Row) -> str:
    name = _name(time["labels"])
    rates = [quantity(row) for metric in _RATES for row in part.rows(metric, command=name)]
    rates += [f"an MFU of {quantity(row)}" for row in part.rows("mfu", command=name)]
    text = f"A step of {name} takes {quantity(time)}"
    return f"{text}: {', '.join(rates)}." if rates else f"{text}."


def _largest_phase(part: RecordPart, time: Row) -> str:
    phases = part.rows("phase_time", command=_name(time["labels"]))
    largest = max(phases, key=lambda row: row["value"])
    share = percent(largest["value"] / sum(row["value"] for row in phases))
    return f"Its longest phase is {largest['labels']['phase']}, with {share}."


def _phases(part: RecordPart, times: list[Row]) -> Plot:
    divisor, unit = formatting.scale_of(times)
    names, phases = [_name(row["labels"]) for row in times], part.values("phase", "phase_time")
    styles = SeriesStyle.of(phase for phase in phases if phase != "rest")
    styles.texts = names

    def draw(axes: Any) -> None:
        places, ends = range(len(names)), [0.0] * len(names)
        for phase in phases:
            rows = [part.one("phase_time", command=name, phase=phase) for name in names]
            widths = [row["value"] / divisor if row else 0 for row in rows]
            colour = GREY if phase == "rest" else styles.colour(phase)
            axes.barh(places, widths, 0.68, left=ends, color=colour, label=phase)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
        whole = {"fmt": "kD", "markerfacecolor": "white", "label": "whole step", **plots.WHISKERS}
        axes.errorbar(
            plots.heights(times, divisor), places, None, plots.arms(times, divisor), **whole
        )
        axes.set_yticks(places, map(wrapped, shortened([*map(styles.printed, names)], 56)))
        axes.set(
            xlabel=plots.titled("Time of a step", unit, "lower"), ylim=(len(names) - 0.4, -0.6)
        )
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        plots.legend(axes)

    caption = f"A step of {names[0]} takes {quantity(times[0])}. {_largest_phase(part, times[0])}"
    return Plot("phases", caption, draw, 0.95 + 0.24 * len(names), "Where a step goes", styles)


def _artifacts(part: RecordPart, index: int) -> list[Path]:
    files = (file for file in part.artifacts if file.parent.name == command_folder(index))
    return [f for f in files if "repeat-" not in f.parts[-3]]


def _traces(part: RecordPart, index: int, name: str) -> Iterator[Item]:
    files = [file for file in _artifacts(part, index) if file.name.startswith("trace-")]
    analysed = analyse_all(files, pictures=True)
    yield from (f"The trace of {name} cannot be shown: {text}" for text in analysed["errors"])
    for job in analysed["collectives"]:
        yield f"In the trace of {name}: {job['text']}"
    for found in analysed["traces"][:1]:
        yield from (f"In the trace of {name}: {text}" for text in found["findings"])
        for item in trace.items(found):
            if isinstance(item, Table):
                yield replace(item, title=f"{item.title}: {name}", shown=False)
            elif index == 0:
                yield replace(item, title=f"{item.title}: {name}")
