"""The verdict on each arm, its mean loss curves, and its difference from the baseline."""

from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import plain, quantity
from torchrig.core.record import Row
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.style import SeriesStyle
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("Goals", "final_loss")
HIDDEN_TABLES = ("Goals", "Verdicts", "Differences", "Mean times", "Runs at the target")
Band = tuple[list[float], list[float], list[float], list[float]]  # x, mean, low and high


def view(part: RecordPart) -> Iterator[Item]:
    if not (part.table("Goals") and part.all_rows):
        return
    goals, verdicts = part.table("Goals")[0], part.table("Verdicts")
    label, target = goals["label"], goals["target"]
    yield from (line["text"] for line in verdicts)
    finals = [row for row in part.all_rows if row["metric"] == "final_loss"]
    names = [row["labels"][label] for row in finals]
    if not verdicts:
        yield f"{names[0]} ends at a loss of {quantity(finals[0])}, with no arm to compare it with."
    for line in verdicts:
        yield from _curve_and_speed(part, line, {label: line[label]})
    for line in part.table("Runs at the target") if target is not None else ():
        yield _to_target(part, line, label, target)
    caption = verdicts[0]["text"] if verdicts else f"{names[0]} ends at {quantity(finals[0])}."
    bands = "Bands are 95% intervals of the mean over the runs."
    by_step = {name: _losses(part, {label: name}) for name in names}
    yield _curves("loss", f"{caption} {bands}", by_step, "Step", target)
    if times := {name: part.table("Mean times", **{label: name}) for name in names}:
        yield from _by_time(by_step, times, target, bands)
    if verdicts:
        yield _differences(part, label, names, goals["margin"])
    for title, metrics in (
        ("Final losses", ("final_loss", "loss_difference")),
        ("Times", ("time", "time_ratio", "time_ratio_at_equal_loss")),
        ("To the target", ("steps_to_target", "time_to_target")),
    ):
        rows = [row for metric in metrics for row in part.all_rows if row["metric"] == metric]
        if rows:
            rows = [row_tables.without_label(row, "baseline") for row in rows]
            yield row_tables.pivot(title, rows, shown=True)


def _curve_and_speed(part: RecordPart, line: dict[str, Any], arm: dict[str, str]) -> Iterator[str]:
    (name,) = arm.values()
    if line["parts_at"] is not None:
        yield f"The curve of {name} parts from the baseline's at step {line['parts_at']:,}."
    if whole := part.one("time_ratio", **arm):
        text = f"A run of {name} takes {quantity(whole)} the time of the baseline's"
        if equal := part.one("time_ratio_at_equal_loss", **arm):
            text += f", and {quantity(equal)} to a loss that all their runs reach"
        if whole["verdict"] == "faster" and line["verdict"] == "worse":
            text += ": it ends above the baseline's loss, so the speed-up does not survive"
        elif whole["verdict"] == "faster":
            survives = "survives" if line["speedup_survives"] else "is not shown to survive"
            text += f": the speed-up {survives} at equal loss"
        yield f"{text} (not timed in turns)."


def _to_target(part: RecordPart, line: dict[str, Any], label: str, target: float) -> str:
    arm = {label: line[label]}
    text = f"{line['reached']} of {line['runs']} runs of {line[label]} reach a loss of {target:g}"
    if steps := part.one("steps_to_target", **arm):
        time = part.one("time_to_target", **arm)
        took = f" and {quantity(time, interval=False)}" if time else ""
        text += f", and the median of all {line['runs']} takes {plain(steps['value'])} steps{took}"
    return f"{text}."


def _band(x: list[float], rows: list[Any], value: str = "value") -> Band:
    ends = (
        [row[value] if row[end] is None else row[end] for row in rows] for end in ("low", "high")
    )
    return x, [row[value] for row in rows], *ends  # type: ignore[return-value]


def _losses(part: RecordPart, arm: dict[str, str]) -> Band:
    """The loss before training would squeeze the rest of the curve into a corner."""
    rows: list[Row] = part.rows("loss", **arm)
    rows = [row for row in rows if row["labels"]["step"] or len(rows) < 5]
    return _band([row["labels"]["step"] for row in rows], rows)


def _by_time(
    by_step: dict[str, Band], times: dict[str, list[Any]], target: float | None, bands: str
) -> Iterator[Plot]:
    if not all(times.values()):
        return
    divisor, unit = formatting.scale("s", [lines[-1]["seconds"] for lines in times.values()])
    by_time = {}
    for name, (steps, *rest) in by_step.items():
        seconds = {line["step"]: line["seconds"] / divisor for line in times[name]}
        by_time[name] = ([seconds[step] for step in steps], *rest)
    caption = f"The mean loss over the mean time of training. Arms were not timed in turns. {bands}"
    yield _curves("loss-by-time", caption, by_time, f"Time of training ({unit})", target)  # type: ignore[arg-type]


def _draw_bands(axes: Any, bands: dict[str, Band], styles: SeriesStyle) -> None:
    for name, (x, mean, low, high) in bands.items():
        style = {"color": styles.colour(name), "marker": styles.marker(name)}
        axes.plot(x, mean, markevery=max(1, len(x) // 10), label=styles.printed(name), **style)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid()


def _curves(
    name: str, caption: str, bands: dict[str, Band], x_axis: str, target: float | None
) -> Plot:
    styles = SeriesStyle.of(bands)
    means = [mean for _, own, *_ in bands.values() for mean in own]

    def draw(axes: Any) -> None:
        _draw_bands(axes, bands, styles)
        if target is not None:
            axes.axhline(target, color="black", linewidth=0.7, linestyle="--", label="target")
        axes.set(xlabel=x_axis, ylabel=plots.titled("Loss", "", "lower"))
        if means and min(means) > 0 and max(means) > 5 * min(means):
            axes.set_ylim(0.7 * min(*means, max(target or 1e30, 1e-30)), 1.3 * max(means))
            plots.log_axis(axes.yaxis)
        plots.legend(axes)

    title = f"Loss by {x_axis.partition(' (')[0].lower()}"
    return Plot(name, caption, draw, title=title, styles=styles)


def _differences(part: RecordPart, label: str, names: list[str], margin: float | None) -> Plot:
    bands, styles = {}, SeriesStyle.of(names)
    for name in names[1:]:
        lines = [x for x in part.table("Differences", **{label: name}) if x["mean"] is not None]
        bands[name] = _band([line["step"] for line in lines], lines, "mean")
    # Early differences may be far larger than the margin, and would hide the end of the curves.
    late = [
        abs(end)
        for _, _, *ends in bands.values()
        for each in ends
        for end in each[len(each) // 2 :]
    ]
    reach = 1.5 * max([*late, margin or 0])

    def draw(axes: Any) -> None:
        _draw_bands(axes, bands, styles)
        axes.axhline(0, color="black", linewidth=0.7)
        for sign in (1, -1) if margin else ():
            line = {"color": "black", "linewidth": 0.7, "linestyle": ":"}
            axes.axhline(sign * (margin or 0), label="margin" if sign > 0 else None, **line)
        if reach:
            axes.set_ylim(max(-reach, axes.get_ylim()[0]), min(reach, axes.get_ylim()[1]))
        axes.set(xlabel="Step", ylabel=plots.titled("Difference of the loss", "", "lower"))
        plots.legend(axes)

    how = "paired by seed" if all(line["paired"] for line in part.table("Verdicts")) else "unpaired"
    caption = f"Each arm's loss minus that of {names[0]}, {how}, with 95% intervals."
    return Plot("difference", caption, draw, title=f"Difference from {names[0]}", styles=styles)
