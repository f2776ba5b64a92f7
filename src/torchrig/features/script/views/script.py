"""Shows each command's step: its time, rates and phases, and its ratio to the first command's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import counted
from torchrig.core.formatting import percent, quantity
from torchrig.core.record import FIRST_STEPS, Row, command_folder, is_snapshot
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.features.script.views import sweep
from torchrig.report import relative
from torchrig.report.document import Item, Plot, Table
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import shortened, wrapped
from torchrig.report.results.parts import RecordPart
from torchrig.report.style import GREY, SeriesStyle
from torchrig.report.tables import row_tables

# report/views.py reads these names, and says what each means.
IDENTIFIED_BY = ("phase_time", "Kinds of steps")
HIDDEN_TABLES = ("Commands", "Kinds of steps", "Phases by rank")
sweep_view = sweep.draw

_RATES = ("throughput", "tokens_per_s")
_WORK = ("mfu", "flops_per_step", "peak_memory")
_LONGEST_TICK_LABEL = 56  # characters


def view(part: RecordPart) -> Iterator[Item]:
    times = part.rows("time")
    if not times:
        return
    ratios = part.rows("time_ratio")

    yield from map(_ratio_sentence, ratios)
    for time in times:
        yield f"{_speed_sentence(part, time)} {_longest_phase_sentence(part, time)}"
    for peak in part.rows("peak"):
        yield f"MFU is a share of {quantity(peak)} for each device ({peak['labels']['source']})."

    yield _phases_plot(part, times)
    if ratios:
        yield _ratio_plot(ratios)
    yield from _tables(part)
    yield from _traces_and_snapshots(part)


def _traces_and_snapshots(part: RecordPart) -> Iterator[Item]:
    # A command's folder is numbered by its place in the config, which also lists the commands that
    # ran out of memory.
    names = list(part.environment["params"]["commands"])
    for index, line in enumerate(part.table("Commands")):
        files = _artifacts(part, names.index(line["command"]))
        traces = [file for file in files if file.name.startswith("trace-")]
        yield from _trace_items(traces, line["command"], with_plots=index == 0)
        snapshots = [file for file in files if is_snapshot(file, FIRST_STEPS)]
        if snapshots:
            yield from memory.view_snapshot_file(
                snapshots[0], f"the first steps of {line['command']}"
            )


def _tables(part: RecordPart) -> Iterator[Table]:
    for title, metrics in (
        ("One step", ("time", *_RATES)),
        ("Its work and memory", _WORK),
        ("Where a step goes", ("phase_time",)),
    ):
        rows = [row for metric in metrics for row in part.rows(metric)]
        if rows:
            yield row_tables.pivot(title, rows, shown=True)

    for title in ("Phases by rank", "Kinds of steps", "Commands"):
        if title in part.tables:
            yield row_tables.tabulate_facts(title, part.table(title), shown=True)


def _command(labels: dict[str, Any]) -> str:
    return str(labels["command"])


def _ratio_sentence(ratio: Row) -> str:
    clause = relative.time_clause([ratio], names={}) + relative.caveats([ratio], names={})
    return f"{_command(ratio['labels'])} {clause}."


def _speed_sentence(part: RecordPart, time: Row) -> str:
    name = _command(time["labels"])
    rates = [quantity(row) for metric in _RATES for row in part.rows(metric, command=name)]
    rates += [f"an MFU of {quantity(row)}" for row in part.rows("mfu", command=name)]
    text = f"A step of {name} takes {quantity(time)}{_steps_seen(part, name)}"
    return f"{text}: {', '.join(rates)}." if rates else f"{text}."


def _steps_seen(part: RecordPart, name: str) -> str:
    """Return a clause such as `, over 50 steps in each of 3 processes`."""
    line = part.table("Commands", command=name)[0]
    if "steps" not in line:  # in a record of release 0.1
        return ""
    text = f", over {counted(line['steps'], 'step')}"
    if line["period"] > 1:
        text += f" in periods of {line['period']}"
    if line["processes"] > 1:
        text += f" in each of {line['processes']} processes"
    return text


def _longest_phase_sentence(part: RecordPart, time: Row) -> str:
    phases = part.rows("phase_time", command=_command(time["labels"]))
    largest = max(phases, key=lambda row: row["value"])
    share = percent(largest["value"] / sum(row["value"] for row in phases))
    return f"Its longest phase is {largest['labels']['phase']}, with {share}."


def _ratio_plot(ratios: list[Row]) -> Plot:
    caption = " ".join(map(_ratio_sentence, ratios))
    per = sweep.per_phrase(ratios)
    return plots.bars(
        "ratio",
        caption,
        ratios,
        label=_command,
        axis=f"Time ratio{per}",
        colour=_command,
        baseline=1,
        title=f"Time{per} over that of {ratios[0]['labels']['baseline']}",
    )


def _phases_plot(part: RecordPart, times: list[Row]) -> Plot:
    """Stack each command's phases in a bar, and mark the time of its whole step."""
    divisor, unit = formatting.scale_of(times)
    names = [_command(row["labels"]) for row in times]
    phases = part.values("phase", "phase_time")
    styles = SeriesStyle.of(phase for phase in phases if phase != "rest")
    styles.texts = names

    def draw(axes: Any) -> None:
        positions = range(len(names))
        ends = [0.0] * len(names)
        for phase in phases:
            rows = [part.one("phase_time", command=name, phase=phase) for name in names]
            widths = [row["value"] / divisor if row else 0 for row in rows]
            colour = GREY if phase == "rest" else styles.colour(phase)
            axes.barh(positions, widths, height=0.68, left=ends, color=colour, label=phase)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]

        axes.errorbar(
            plots.heights(times, divisor),
            positions,
            xerr=plots.arms(times, divisor),
            fmt="kD",
            markerfacecolor="white",
            label="whole step",
            **plots.WHISKERS,
        )

        tick_labels = shortened([styles.printed(name) for name in names], _LONGEST_TICK_LABEL)
        axes.set_yticks(positions, [wrapped(label) for label in tick_labels])
        axes.set_xlabel(plots.titled("Time of a step", unit, "lower"))
        axes.set_ylim(len(names) - 0.4, -0.6)  # the first command is at the top
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
        plots.legend(axes)

    longest_phase = _longest_phase_sentence(part, times[0])
    caption = f"A step of {names[0]} takes {quantity(times[0])}. {longest_phase}"
    caption = " ".join([*map(_ratio_sentence, part.rows("time_ratio")), caption])
    height_in = 0.95 + 0.24 * len(names)
    return Plot("phases", caption, draw, height_in, title="Where a step goes", styles=styles)


def _artifacts(part: RecordPart, index: int) -> list[Path]:
    """Return the files of the command at `index`, from the job's first repeat."""
    files = [file for file in part.artifacts if file.parent.name == command_folder(index)]
    return [file for file in files if "repeat-" not in file.parent.parent.name]


def _trace_items(files: list[Path], name: str, *, with_plots: bool) -> Iterator[Item]:
    """Show the collectives of a command's ranks, and the first rank's trace."""
    results = analyse_all(files, pictures=True)
    yield from (f"The trace of {name} cannot be shown: {text}" for text in results["errors"])
    for collectives in results["collectives"]:
        yield f"In the trace of {name}: {collectives['text']}"
    if not results["traces"]:
        return

    analysis = results["traces"][0]
    yield from (f"In the trace of {name}: {text}" for text in analysis["findings"])
    for item in trace.plots_and_tables(analysis):
        if isinstance(item, Table):
            yield replace(item, title=f"{item.title}: {name}", shown=False)
        elif with_plots:
            yield replace(item, title=f"{item.title}: {name}")
