"""Shows the verdict on each arm, its mean loss curve, and its difference from the baseline.

An arm is one of the ways of training that are compared. `goals` is the one line of the record's
table Goals, which curves/rows.py writes: the metric and its direction, the unit of the steps, the
margin, the target, and the label that names the arms.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torchrig.core import formatting
from torchrig.core.formatting import plain, quantity
from torchrig.report import headers
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.style import SeriesStyle
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("Goals", "final_loss")
HIDDEN_TABLES = ("Goals", "Verdicts", "Differences", "Mean times", "Runs at the target")
_ABOUT_BANDS = "Bands are 95% intervals of the mean over the runs."
_TABLES = {
    "Final losses": ("final_loss", "loss_difference"),
    "Times": ("time", "time_ratio", "time_ratio_at_equal_loss"),
    "To the target": ("steps_to_target", "time_to_target"),
}


class Band(NamedTuple):
    """A curve with its interval."""

    x: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]


def view(part: RecordPart) -> Iterator[Item]:
    if not part.table("Goals") or not part.all_rows:
        return
    goals = part.table("Goals")[0]
    label = goals["label"]  # what an arm is, such as `variant`
    target = goals["target"]
    verdicts = part.table("Verdicts")
    finals = [row for row in part.all_rows if row["metric"] == "final_loss"]
    names = [row["labels"][label] for row in finals]  # the baseline first

    yield from (verdict["text"] for verdict in verdicts)
    if not verdicts:
        final = f"a final {goals['metric']} of {quantity(finals[0])}"
        yield f"{names[0]} has {final}, with no arm to compare it with."
    for verdict in verdicts:
        yield from _curve_and_speed_sentences(part, verdict, goals)
    if target is not None:
        for line in part.table("Runs at the target"):
            yield _target_sentence(part, line, goals)

    finding = " ".join(verdict["text"] for verdict in verdicts)
    finding = finding or f"{names[0]} ends at {quantity(finals[0])}."
    loss_bands = {name: _loss_band(part, {label: name}) for name in names}
    yield _loss_plot("loss", f"{finding} {_ABOUT_BANDS}", loss_bands, goals["unit"].title(), goals)
    times = {name: part.table("Mean times", **{label: name}) for name in names}
    if times and all(times.values()):
        yield _loss_by_time_plot(loss_bands, times, goals)
    if verdicts:
        yield _difference_plot(part, names, goals)

    spelling = _headers_for(goals["metric"])
    for title, metrics in _TABLES.items():
        rows = []
        for metric in metrics:
            rows += [row for row in part.all_rows if row["metric"] == metric]
        if rows:
            rows = [row_tables.without_label(row, "baseline") for row in rows]
            yield row_tables.pivot(title, rows, shown=True, spelling=spelling)


def _headers_for(metric: str) -> headers.Headers:
    """Rows are called `final_loss` and so on, whatever the metric is. Their headers name it."""
    if metric == "loss":
        return headers.CURRENT
    titles = {
        "final_loss": f"Final {metric}",
        "loss_difference": f"Difference in {metric}",
        "time_ratio_at_equal_loss": f"Time ratio at equal {metric}",
    }
    return headers.Headers(metric=lambda name: titles.get(name) or headers.title(name))


def _curve_and_speed_sentences(
    part: RecordPart, verdict: dict[str, Any], goals: dict[str, Any]
) -> Iterator[str]:
    label = goals["label"]
    name = verdict[label]
    if verdict["parts_at"] is not None:
        place = f"{goals['unit']} {verdict['parts_at']:,}"
        yield f"The curve of {name} parts from the baseline's at {place}."

    ratio = part.one("time_ratio", **{label: name})
    if not ratio:
        return
    text = f"A run of {name} takes {quantity(ratio)} the time of the baseline's"
    ratio_at_equal_loss = part.one("time_ratio_at_equal_loss", **{label: name})
    if ratio_at_equal_loss:
        text += f", and {quantity(ratio_at_equal_loss)} to a value that all their runs reach"
    if ratio["verdict"] == "faster" and verdict["verdict"] == "worse":
        text += ": it ends worse than the baseline, so the speed-up does not survive"
    elif ratio["verdict"] == "faster":
        survives = "survives" if verdict["speedup_survives"] else "is not shown to survive"
        text += f": the speed-up {survives} at equal {goals['metric']}"
    yield f"{text} (not timed in turns)."


def _target_sentence(part: RecordPart, line: dict[str, Any], goals: dict[str, Any]) -> str:
    label = goals["label"]
    target = f"{goals['target']:g} in {goals['metric']}"
    arm = {label: line[label]}
    text = f"{line['reached']} of {line['runs']} runs of {line[label]} reach {target}"
    steps = part.one("steps_to_target", **arm)
    if steps:
        time = part.one("time_to_target", **arm)
        took = f" and {quantity(time, interval=False)}" if time else ""
        units = "entries" if goals["unit"] == "entry" else f"{goals['unit']}s"
        text += (
            f", and the median of all {line['runs']} takes {plain(steps['value'])} {units}{took}"
        )
    return f"{text}."


def _band(x: list[float], rows: list[Any], mean_key: str = "value") -> Band:
    """Where a row has no interval, the band shrinks to its mean."""

    def ends(key: str) -> list[float]:
        return [row[mean_key] if row[key] is None else row[key] for row in rows]

    return Band(x, [row[mean_key] for row in rows], ends("low"), ends("high"))


def _loss_band(part: RecordPart, arm: dict[str, str]) -> Band:
    rows = part.rows("loss", **arm)
    if len(rows) >= 5:  # the loss before training would squeeze the rest into a corner
        rows = [row for row in rows if row["labels"]["step"] != 0]
    return _band([row["labels"]["step"] for row in rows], rows)


def _loss_by_time_plot(
    bands_by_step: dict[str, Band], times: dict[str, list[Any]], goals: dict[str, Any]
) -> Plot:
    """`times` has each arm's lines of the table Mean times."""
    divisor, unit = formatting.scale("s", [lines[-1]["seconds"] for lines in times.values()])
    bands = {}
    for name, band in bands_by_step.items():
        time_by_step = {line["step"]: line["seconds"] / divisor for line in times[name]}
        bands[name] = band._replace(x=[time_by_step[step] for step in band.x])

    caption = (
        f"The mean {goals['metric']} over the mean time of training. Arms were not timed in turns."
        f" {_ABOUT_BANDS}"
    )
    return _loss_plot("loss-by-time", caption, bands, f"Time of training ({unit})", goals)


def _draw_bands(axes: Any, bands: dict[str, Band], styles: SeriesStyle) -> None:
    for name, (x, mean, low, high) in bands.items():
        style = {"color": styles.colour(name), "marker": styles.marker(name)}
        axes.plot(x, mean, markevery=max(1, len(x) // 10), label=styles.printed(name), **style)
        axes.fill_between(x, low, high, color=style["color"], alpha=0.2, linewidth=0)
    axes.grid()


def _loss_plot(
    name: str, caption: str, bands: dict[str, Band], x_axis: str, goals: dict[str, Any]
) -> Plot:
    target = goals["target"]
    y_axis = "Loss" if goals["metric"] == "loss" else goals["metric"]
    styles = SeriesStyle.of(bands)
    means = [mean for band in bands.values() for mean in band.mean]

    def draw(axes: Any) -> None:
        _draw_bands(axes, bands, styles)
        if target is not None:
            axes.axhline(target, color="black", linewidth=0.7, linestyle="--", label="target")
        axes.set(xlabel=x_axis, ylabel=plots.titled(y_axis, "", goals["better"]))
        needs_log_axis = means and min(means) > 0 and max(means) > 5 * min(means)
        if needs_log_axis:
            lowest = min(means)
            if target:
                lowest = min(lowest, max(target, 1e-30))  # a log axis needs a positive limit
            axes.set_ylim(0.7 * lowest, 1.3 * max(means))
            plots.log_axis(axes.yaxis)
        plots.legend(axes)

    x_without_unit, _, _ = x_axis.partition(" (")
    title = f"{y_axis} by {x_without_unit.lower()}"
    return Plot(name, caption, draw, title=title, styles=styles)


def _difference_plot(part: RecordPart, names: list[str], goals: dict[str, Any]) -> Plot:
    label = goals["label"]
    margin = goals["margin"]
    baseline, *others = names
    styles = SeriesStyle.of(names)
    bands = {}
    for name in others:
        lines = part.table("Differences", **{label: name})
        lines = [line for line in lines if line["mean"] is not None]
        bands[name] = _band([line["step"] for line in lines], lines, mean_key="mean")

    # Early differences may be far larger than the margin, and would hide the end of the curves.
    late_ends = [margin or 0]
    for band in bands.values():
        middle = len(band.x) // 2
        late_ends += band.low[middle:] + band.high[middle:]
    y_limit = 1.5 * max(map(abs, late_ends))

    def draw(axes: Any) -> None:
        _draw_bands(axes, bands, styles)
        axes.axhline(0, color="black", linewidth=0.7)
        if margin:
            dotted = {"color": "black", "linewidth": 0.7, "linestyle": ":"}
            axes.axhline(margin, label="margin", **dotted)
            axes.axhline(-margin, **dotted)
        if y_limit:
            bottom, top = axes.get_ylim()
            axes.set_ylim(max(-y_limit, bottom), min(y_limit, top))
        y_axis = plots.titled(f"Difference of the {goals['metric']}", "", goals["better"])
        axes.set(xlabel=goals["unit"].title(), ylabel=y_axis)
        plots.legend(axes)

    are_paired = all(verdict["paired"] for verdict in part.table("Verdicts"))
    pairing = "paired by seed" if are_paired else "unpaired"
    caption = (
        f"Each arm's {goals['metric']} minus that of {baseline}, {pairing}, with 95% intervals."
    )
    return Plot("difference", caption, draw, title=f"Difference from {baseline}", styles=styles)
