"""Bar and line plots, sized for a paper's column. The report shows the same ones.

Values are divided by a `divisor` before they are drawn, which turns seconds into ms, for example.
A gap is a point that has no value to draw. A doubt is a reason to distrust a number, such as a busy
machine, and is printed above the plot.
"""

import io
import itertools
import math
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import Measurement
from torchrig.core.record import BUSY, IMPOSSIBLE, PARTIAL, UNDERCOUNTED, doubt_kinds, number
from torchrig.report import headers
from torchrig.report.document import Plot
from torchrig.report.figures.figure_labels import printable, short, shortened, wrapped
from torchrig.report.style import SeriesStyle

WIDTH_IN = 3.35  # one column of a paper
WIDE_IN = 6.9  # both columns
LETTERS_PER_INCH = 15
DPI = 240
_STYLE = {
    "font.size": 7,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e3e3e3",
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,  # a $ in a label stays a $
}
_ARROWS: dict[str | None, str] = {"higher": " ↑", "lower": " ↓"}
_NOT_FINITE = {"nan": "NaN", "inf": "∞", "-inf": "−∞"}
_GAP_MARK = "gap"  # the id of a text that stands above the plot for a missing value
_NO_RESULT = "no result"
_OUT_OF_MEMORY = "OOM"
_DODGE = 0.014  # the share of the x axis by which overlapping series are shifted apart
_DOUBT_NOTES = {
    BUSY: "Measured on a busy machine",
    IMPOSSIBLE: "Has an impossible value",
    PARTIAL: "Covers only a part of the work",
    UNDERCOUNTED: "FLOPs are undercounted",
}
WHISKERS = {"linewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
BASELINE_STYLE = {"color": "black", "linewidth": 0.7, "linestyle": "--"}

Named = Callable[[dict[str, Any]], Any]  # makes a name from a row's labels


def render(plot: Plot, kind: str) -> bytes:
    """Renders a plot as png or pdf. The same plot always gives the same bytes.

    A PDF has no title, since in a paper the caption gives it.
    """
    import matplotlib.figure
    import matplotlib.style

    width_in = WIDE_IN if plot.wide else WIDTH_IN
    title_lines = []
    if kind == "png":
        title_lines = textwrap.wrap(short(plot.title, 150), int(LETTERS_PER_INCH * width_in))
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout")
        notes = [_DOUBT_NOTES[doubt] for doubt in plot.doubts or []]
        size = (width_in, plot.height_in + 0.15 * (len(title_lines) + len(notes)))
        figure = matplotlib.figure.Figure(size, layout="constrained")
        axes = figure.add_subplot()
        plot.draw(axes)
        if notes:
            # The notes go above the highest mark of a gap.
            marks = [text for text in axes.texts if text.get_gid() == _GAP_MARK]
            pad = 10 + max((mark.get_position()[1] for mark in marks), default=0)
            axes.set_title("\n".join(notes), loc="right", fontsize=6.5, color="#b00020", pad=pad)
        if title_lines:
            figure.suptitle(
                "\n".join(title_lines), x=0.01, ha="left", fontsize=7.5, fontweight="bold"
            )
        data = io.BytesIO()
        undated = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(data, format=kind, dpi=DPI, metadata=undated)
    return data.getvalue()


def colours(names: Iterable[Any]) -> dict[Any, str]:
    """Returns a colour for each name. Built-in variants always get the same one."""
    names = list(names)
    styles = SeriesStyle.of(names)
    return {name: styles.colour(name) for name in names}


def marked(name: str) -> dict[str, str]:
    """Returns the colour and marker of a built-in variant, as matplotlib arguments."""
    styles = SeriesStyle.of([name])
    return {"color": styles.colour(name), "marker": styles.marker(name)}


def legend(
    axes: Any, handles: Sequence[Any] | None = None, names: Sequence[str] | None = None
) -> None:
    """Puts a legend below the plot, in as many columns as fit."""
    if handles is None or names is None:
        handles, names = axes.get_legend_handles_labels()
    # matplotlib hides an entry whose name starts with an underscore.
    texts = shortened([f" {name}" if name.startswith("_") else name for name in names], 58)

    letters_per_line = int(18.5 * axes.figure.get_figwidth())
    longest_text = max(map(len, texts), default=1)
    letters_per_entry = max(15, 7 + longest_text)  # the handle and the gap take 7
    columns = max(1, letters_per_line // letters_per_entry)
    axes.figure.legend(handles, texts, loc="outside lower center", ncols=columns, columnspacing=1.2)


def log_axis(axis: Any, base: int = 10) -> None:
    """Gives an axis a log scale, with ticks that are written as plain numbers."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    set_scale = getattr(axis.axes, f"set_{axis.axis_name}scale")
    set_scale("log", base=base)
    low, high = sorted(axis.get_view_interval())
    if base == 2:
        axis.set_major_locator(LogLocator(2, numticks=6))
    if base == 10 and high < 40 * low:  # powers of ten alone would give too few ticks
        multiples = (1, 2, 5) if high > 5 * low else range(1, 10)
        axis.set_major_locator(LogLocator(subs=multiples))

    use_exponents = base == 10 and high > 1e8 * low  # many long labels would overlap

    def label(value: float, _: Any) -> str:
        if use_exponents and value > 1e3:
            return f"1e{math.log10(value):.0f}"
        return formatting.plain(value, 1) if value < 1e-3 else f"{value:,.7g}"

    axis.set_major_formatter(FuncFormatter(label))
    axis.set_minor_formatter(NullFormatter())


def value_axis(axis: Any, rows: Sequence[Measurement], divisor: float, scale: str | None) -> None:
    """Sets the scale and ticks of a value axis.

    A wide range gets a log scale. Otherwise the axis starts at 0, and a count gets integer ticks.
    """
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

    values = [row["value"] for row in finite(rows)]
    if not values:
        return
    is_wide = min(values) > 0 and max(values) > 30 * min(values)
    if scale == "log" or (scale is None and is_wide):
        log_axis(axis)
        return

    if min(values) >= 0:
        set_limits = getattr(axis.axes, f"set_{axis.axis_name}lim")
        set_limits(0, 1.06 * axis.get_view_interval()[1])
    if rows[0].get("discrete") and divisor == 1:
        axis.set_major_locator(MaxNLocator(5, integer=True))
    if 1e3 <= max(values) / divisor < 1e7:
        axis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))


def titled(name: str, unit: str, better: str | None = None) -> str:
    """Returns an axis label with its unit, and an arrow that points in the better direction."""
    return headers.with_unit(short(name, 48), short(unit, 24)) + _ARROWS.get(better, "")


def title_of(what: str, rows: Sequence[Measurement]) -> str:
    """Returns the title `what`, followed by the models that the rows are about."""
    models = [str(row["labels"]["model"]) for row in rows if "model" in row["labels"]]
    return title_naming_models(what, models)


def title_naming_models(what: str, models: Iterable[str]) -> str:
    models = list(dict.fromkeys(models))
    if len(models) > 3:
        return f"{what}: {', '.join(models[:2])} and {len(models) - 2} more models"
    return f"{what}: {', '.join(models)}" if models else what


def finite(rows: Iterable[Measurement]) -> list[Measurement]:
    return [row for row in rows if row["value"] is not None]


def not_finite(row: Measurement) -> str:
    """Returns the text that stands in a plot for a value that cannot be drawn.

    `lines` makes up a row for each point that was not measured, with its text in the field `gap`.
    """
    return str(row["gap"]) if "gap" in row else _NOT_FINITE[str(number(row))]


def gaps_note(rows: Sequence[Measurement]) -> str:
    """Returns a sentence about any NaN and infinite values, with a space in front for a caption."""
    count = len(rows) - len(finite(rows))
    if not count:
        return ""
    return f" {count} of {len(rows)} values are NaN or infinite, and are marked so."


def heights(rows: Sequence[Measurement], divisor: float) -> list[float]:
    """Returns the scaled values. A missing one is NaN, at which matplotlib breaks a line."""
    return [math.nan if row["value"] is None else row["value"] / divisor for row in rows]


def arms(rows: Sequence[Measurement], divisor: float = 1.0) -> list[list[float]]:
    """Returns the lengths of the error bars, below and above each value."""

    def distance_to(end: str, row: Measurement) -> float:
        if row.get(end) is None or row["value"] is None:
            return 0
        return float(abs(row[end] - row["value"]) / divisor)

    below = [distance_to("low", row) for row in rows]
    above = [distance_to("high", row) for row in rows]
    return [below, above]


def mark_gap(axes: Any, x: float, text: str, colour: str, line: int = 0) -> None:
    """Marks a missing value above the plot. `line` stacks the marks of several series."""
    axes.annotate(
        text,
        xy=(x, 1),
        xycoords=axes.get_xaxis_transform(),
        xytext=(0, 1 + 7 * line),
        textcoords="offset points",
        color=colour,
        ha="center",
        va="bottom",
        fontsize=6,
        fontweight="bold",
        gid=_GAP_MARK,
    )
    axes.axvline(x, color=colour, linewidth=0.5, linestyle=":")


def bars(
    name: str,
    caption: str,
    rows: Sequence[Measurement],
    label: Named,
    axis: str,
    *,
    colour: Named | None = None,
    baseline: float | None = None,
    marks: tuple[str, Sequence[float | None]] | None = None,
    title: str | None = None,
) -> Plot:
    """Plots a horizontal bar with its interval for each row.

    `label` names a bar, and bars for which `colour` gives the same name share a colour. `axis` is
    the title of the value axis. `marks` adds a diamond to the bars, such as a predicted value. It
    is a pair: the diamonds' text in the legend, and a value or None for each bar.
    """
    divisor, unit = formatting.scale_of(rows)
    colour_names = [colour(row["labels"]) if colour else "" for row in rows]
    bar_names = [label(row["labels"]) for row in rows]
    styles = SeriesStyle.of(colour_names)
    styles.texts = [*bar_names, axis]

    def draw(axes: Any) -> None:
        positions = range(len(rows))
        has_intervals = any(row.get("low") is not None for row in rows)
        axes.barh(
            positions,
            heights(rows, divisor),
            height=0.68,
            xerr=arms(rows, divisor) if has_intervals else None,
            color=[styles.colour(colour_name) for colour_name in colour_names],
            error_kw=WHISKERS,
        )
        for y, row in enumerate(rows):
            if row["value"] is None:
                axes.text(0, y, f" {not_finite(row)}", va="center", fontweight="bold")
        if baseline is not None:
            axes.axvline(baseline / divisor, **BASELINE_STYLE)
        if marks:
            legend_text, predictions = marks
            points = [(x / divisor, y) for y, x in enumerate(predictions) if x is not None]
            axes.plot(*zip(*points, strict=True), "kD", markerfacecolor="white", label=legend_text)
            legend(axes)

        tick_texts = shortened([styles.printed(bar_name) for bar_name in bar_names], 56)
        axes.set_yticks(positions, map(wrapped, tick_texts))
        xlabel = titled(styles.printed(axis), unit, rows[0].get("better"))
        axes.set(xlabel=xlabel, ylim=(len(rows) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=5)
        value_axis(axes.xaxis, rows, divisor, "linear")
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")

    names_wrap = any(len(printable(bar_name)) > 30 for bar_name in bar_names)
    bar_in = 0.24 if names_wrap else 0.17
    margin_in = 0.75 if marks else 0.55
    return Plot(
        name=name,
        caption=caption + gaps_note(rows),
        draw=draw,
        height_in=margin_in + bar_in * max(len(rows), 2),
        title=title_of(title or axis, rows),
        styles=styles,
        doubts=_doubts_of(rows),
    )


def lines(
    name: str,
    caption: str,
    rows: Sequence[Measurement],
    x: str,
    series: Named,
    axis: str,
    *,
    x_axis: str | None = None,
    baseline: float | None = None,
    title: str | None = None,
    scales: tuple[str | None, str | None] = (None, None),
    joined: bool = True,
    lost: Sequence[Mapping[str, Any]] = (),
    out_of_memory: Sequence[dict[str, Any]] = (),
) -> Plot:
    """Plots a line for each series over the numeric label `x`.

    `series` names a row's line. `axis` and `x_axis` are the titles of the y and the x axis.
    `scales` has "linear" or "log" for x and for y, and by default a wide range gets a log axis.
    `lost` are the points of a sweep whose jobs gave no result. Lines are broken at them.
    `out_of_memory` has the labels of each row that is missing because its memory ran out.
    """
    divisor, unit = formatting.scale_of(rows)
    lost_xs = {point[x] for point in lost if type(point.get(x)) in (int, float)}
    gaps = [{"value": None, "labels": labels, "gap": _OUT_OF_MEMORY} for labels in out_of_memory]
    rows_by_series = _split_into_series([*rows, *gaps], x, series, lost_xs)
    styles = SeriesStyle.of(rows_by_series)
    styles.texts = [axis]

    x_scale, y_scale = scales
    xs = sorted({row["labels"][x] for row in [*rows, *gaps]} | lost_xs)
    is_wide = xs[0] > 0 and xs[-1] >= 4 * xs[0]
    is_log = x_scale == "log" or (x_scale is None and is_wide)
    dodge = _DODGE if _intervals_overlap(rows, x) else 0

    def dodged(value: float, series_index: int) -> float:
        """Shifts an x a little, so that the series stand side by side around it."""
        shift = dodge * (series_index - (len(rows_by_series) - 1) / 2)
        if is_log:
            return float(value * (xs[-1] / xs[0]) ** shift)
        return float(value + (xs[-1] - xs[0] or 1) * shift)

    def draw(axes: Any) -> None:
        handles = []
        gaps_at = Counter[float]()
        for index, (series_name, series_rows) in enumerate(rows_by_series.items()):
            drawn = axes.errorbar(
                [dodged(row["labels"][x], index) for row in series_rows],
                heights(series_rows, divisor),
                yerr=arms(series_rows, divisor),
                color=styles.colour(series_name),
                marker=styles.marker(series_name),
                elinewidth=0.7,
                linestyle="-" if joined else "none",
            )
            handles.append(drawn[0])
            _mark_gaps(axes, series_rows, x, styles.colour(series_name), gaps_at)
        if baseline is not None:
            axes.axhline(baseline / divisor, **BASELINE_STYLE)

        if is_log:
            log_axis(axes.xaxis, base=2 if xs[0] >= 1 else 10)
        if len(xs) <= 7:
            axes.set_xticks(xs, _tick_labels(xs, unit="B" if x == "bytes" else ""))
        value_axis(axes.yaxis, rows, divisor, y_scale)
        axes.set(
            xlabel=short(styles.names.get(x) or x_axis or headers.title(x), 60),
            ylabel=titled(styles.printed(axis), unit, rows[0].get("better")),
        )
        axes.grid()
        if any(rows_by_series):  # a single series may have no name
            legend(axes, handles, list(map(styles.printed, rows_by_series)))

    title = title_of(title or f"{axis} by {headers.in_a_sentence(x_axis or x)}", rows)
    caption += gaps_note(rows)
    return Plot(name, caption, draw, title=title, styles=styles, doubts=_doubts_of(rows))


def _doubts_of(rows: Sequence[Measurement]) -> list[str] | None:
    """Returns the kinds of doubt that the rows carry, or None if the rows cannot tell.

    A row without a metric is a number that a view has computed, and lacks the warnings of the rows
    behind it. That makes the doubts unknown, unless the number is a size in bytes.
    """
    if any("metric" not in row and row["unit"] != "B" for row in rows):
        return None
    return doubt_kinds(rows)


def _split_into_series(
    rows: Sequence[Measurement], x: str, series: Named, lost_xs: set[float]
) -> dict[str, list[Measurement]]:
    """Returns each series' rows in the order of `x`, with a row without a value at each lost x."""
    rows_by_series: dict[str, list[Measurement]] = {}
    for row in rows:
        rows_by_series.setdefault(str(series(row["labels"])), []).append(row)

    for series_rows in rows_by_series.values():
        for missing_x in lost_xs - {row["labels"][x] for row in series_rows}:
            series_rows.append({"value": None, "labels": {x: missing_x}, "gap": _NO_RESULT})
        series_rows.sort(key=lambda row: row["labels"][x])
    return rows_by_series


def _mark_gaps(
    axes: Any, rows: Sequence[Measurement], x: str, colour: str, gaps_at: Counter[float]
) -> None:
    """Marks one series' missing values. `gaps_at` counts the gaps of all series at each x."""
    for row in rows:
        if row["value"] is not None:
            continue
        position = row["labels"][x]
        # A lost job leaves a gap in every series, and one mark is enough for them all.
        is_marked_already = row.get("gap") == _NO_RESULT and gaps_at[position] > 0
        if not is_marked_already:
            mark_gap(axes, position, not_finite(row), colour, line=gaps_at[position])
        gaps_at[position] += 1


def _intervals_overlap(rows: Sequence[Measurement], x: str) -> bool:
    """Whether two series overlap at some x, or come so near that one marker would hide another."""
    rows = finite(rows)
    marker_height = 0.03 * max((abs(row["value"]) for row in rows), default=0)
    intervals_by_x = defaultdict(list)
    for row, below, above in zip(rows, *arms(rows), strict=True):
        intervals_by_x[row["labels"][x]].append((row["value"] - below, row["value"] + above))

    for intervals in intervals_by_x.values():
        for (_, lower_top), (upper_bottom, _) in itertools.pairwise(sorted(intervals)):
            if upper_bottom <= lower_top + marker_height:
                return True
    return False


def _tick_labels(values: Sequence[float], unit: str) -> list[str]:
    """Returns tick labels with enough digits to be distinct."""
    if unit:
        amounts = [formatting.amount(value, unit) for value in values]
        if len(set(amounts)) == len(values):
            return amounts
    rounded = [f"{value:,.7g}" for value in values]
    if len(set(rounded)) == len(values):
        return rounded
    return [f"{value:,.17g}" for value in values]
