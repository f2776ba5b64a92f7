"""Draws a figure that the author specified: lines, bars, a heat map or a scatter plot.

`selector.spec` is the figure's entry under `figures` in the config. Its `metric` goes on the y
axis, and its `x` names a label or, for a scatter plot, a second metric. Its `series` are the labels
that tell lines or bars apart. A `Point` is a tuple of the series' values and then the value of `x`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import Row, doubt_kinds
from torchrig.report import ranking, relative
from torchrig.report.authored.selection import Point, RowSelector, SpecError
from torchrig.report.document import Plot
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import short, shortened, wrapped
from torchrig.report.headers import in_a_sentence
from torchrig.report.results.records import distinct
from torchrig.report.style import SeriesStyle, series_name

_GROUP_WIDTH = 0.8  # of a group of bars, where the groups are 1 apart


def figure(name: str, selector: RowSelector) -> Plot:
    """Builds the figure that `selector.spec` describes, with its title and captions."""
    spec = selector.spec
    x_is_metric = selector.has_metric(spec["x"])
    if spec["kind"] == "scatter" and x_is_metric:
        plot, rows = _metric_against_metric(selector)
    else:
        plot, rows = _metric_against_label(selector)
    if plot.styles:
        plot.styles.names = spec["names"]

    x_name = selector.metric_name(spec["x"]) if x_is_metric else selector.label_name(spec["x"])
    title = f"{selector.metric_name(spec['metric'])} by {in_a_sentence(x_name)}"
    models = [selector.printed(row["labels"]["model"]) for row in rows if "model" in row["labels"]]

    gaps_note = plots.gaps_note(rows).strip()
    notes = [gaps_note] if gaps_note else []
    caption, page_caption = selector.captions(_finding(selector, rows, title), rows, notes)
    return replace(
        plot,
        name=name,
        title=plots.title_naming_models(title, models),
        caption=caption,
        page_caption=page_caption,
        wide=spec["width"] == 2,
        doubts=doubt_kinds(rows),
    )


def _metric_against_label(selector: RowSelector) -> tuple[Plot, list[Row]]:
    """Plots the metric over the label `x`, and returns the plot and its rows."""
    spec = selector.spec
    points = selector.points(spec["metric"], [*spec["series"], spec["x"]])
    rows = list(points.values())
    is_numeric = all(type(point[-1]) in (int, float) for point in points)
    kind = spec["kind"] or ("line" if is_numeric else "bar")
    if kind in ("line", "scatter") and not is_numeric:
        raise SpecError(f"a {kind} needs numbers for x, and {spec['x']} is text. Use `kind: bar`.")
    _require_positive("y_scale", spec["y_scale"], [row["value"] for row in rows])

    make_plot = {"line": _lines, "scatter": _lines, "bar": _bars, "heatmap": _heat_map}[kind]
    return make_plot(selector, points), rows


def _finding(selector: RowSelector, rows: Sequence[Row], title: str) -> str:
    """Returns the default caption, which sets each series against the baseline.

    Without a baseline, it names the best point if that is clearly the best.
    """
    comparison = _against_baseline(selector, rows)
    if comparison:
        return f"{title}. {comparison}"

    candidates = [row for row in rows if row["value"] is not None]
    if selector.spec["baseline"]:  # the baseline's ratio to itself is 1, which is no finding
        candidates = [row for row in candidates if row["value"] != 1 or row["low"] is not None]
    if not candidates:
        return title

    lower_is_better = candidates[0].get("better") == "lower"
    pick = min if lower_is_better else max
    best = pick(candidates, key=lambda row: row["value"])
    value = formatting.quantity(best)
    point = _describe_point(selector, best)
    if selector.spec["baseline"] and not ranking.differs_from(best, 1):
        return f"{title}. It is {value} for {point}, which is not clearly apart from the baseline"

    tied = ranking.ties(best, candidates, selector.pairs.are_apart)
    if tied:
        caveat = ranking.not_apart_from([_describe_point(selector, row) for row in tied])
        return f"{title}. It is {value} for {point}. {caveat.removesuffix('.')}"
    return f"{title}. The {'lowest' if lower_is_better else 'highest'} is {value}, for {point}"


def _against_baseline(selector: RowSelector, rows: Sequence[Row]) -> str | None:
    """Words how the rows compare with a baseline, or returns None if they cannot be compared.

    The baseline is the figure's own, or else one that its experiments were measured against.
    """
    spec = selector.spec
    is_scatter_of_metrics = selector.has_metric(spec["x"])
    if spec["baseline"] and (is_scatter_of_metrics or len(spec["baseline"]) > 1):
        return None
    baselines = selector.baselines
    if spec["baseline"]:
        # `rows` are ratios already, and the wording starts from the rows that were measured.
        baselines = set(spec["baseline"].values())
        selector = replace(selector, spec={**spec, "baseline": None})
        rows = list(selector.points(spec["metric"], [*spec["series"], spec["x"]]).values())
    subject = in_a_sentence(selector.metric_name(spec["metric"]))
    return relative.finding(rows, subject, baselines, selector.pairs, selector.names)


def _describe_point(selector: RowSelector, row: Row) -> str:
    """Names a row by its series and its x, as in `ours, sequence length 512`."""
    labels = row["labels"]
    x = selector.spec["x"]
    words = [selector.printed(labels[name]) for name in selector.spec["series"]]
    if x in labels:
        value = selector.printed(labels[x])
        if not isinstance(labels[x], str):
            value = f"{in_a_sentence(selector.label_name(x))} {value}"
        words.append(value)
    return ", ".join(words) or "all"


def _require_positive(key: str, scale: str | None, values: Sequence[Any]) -> None:
    if scale == "log" and any(value is not None and value <= 0 for value in values):
        raise SpecError(f"`{key}: log` would hide the values that are 0 or less.")


def _series_name(selector: RowSelector, labels: dict[str, Any]) -> str:
    return series_name(selector.spec["series"], labels)


def _axis_title(selector: RowSelector, metric: str, rows: list[Row]) -> str:
    _, unit = formatting.scale_of(rows)
    return plots.titled(selector.metric_name(metric), unit, rows[0].get("better"))


def _x_values(selector: RowSelector, points: dict[Point, Row]) -> list[Any]:
    """Returns the distinct values of `x`, in the author's order."""
    return selector.ordered_values(selector.spec["x"], [point[-1] for point in points])


def _extra_series_labels(selector: RowSelector, rows: list[Row]) -> list[str]:
    """Returns the labels that must also split a series, so that no line joins two models' points.

    A series with a different model at each x, as in a scaling study, stays one line.
    """
    by_series = defaultdict(list)
    for row in rows:
        by_series[_series_name(selector, row["labels"])].append(row)

    def splits(label: str, series_rows: list[Row]) -> bool:
        """Whether the series has several values of `label`, and one of them at several points."""
        values = {row["labels"][label] for row in series_rows}
        return 1 < len(values) < len(series_rows)

    extra_labels = []
    for label in ("experiment", "model"):
        in_every_row = all(label in row["labels"] for row in rows)
        if in_every_row and any(splits(label, series_rows) for series_rows in by_series.values()):
            extra_labels.append(label)
    return extra_labels


def _lines(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    spec = selector.spec
    rows = list(points.values())
    series_labels = [*spec["series"], *_extra_series_labels(selector, rows)]
    _require_positive("x_scale", spec["x_scale"], [point[-1] for point in points])
    return plots.lines(
        name="",
        caption="",
        rows=rows,
        x=spec["x"],
        series=partial(series_name, series_labels),
        axis=selector.metric_name(spec["metric"]),
        baseline=1.0 if spec["baseline"] else None,
        scales=(spec["x_scale"], spec["y_scale"]),
        joined=spec["kind"] != "scatter",
        lost=selector.lost_points(),
    )


def _bars(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    """Plots a group of bars for each x, with a bar for each series."""
    spec = selector.spec
    rows = list(points.values())
    divisor, _ = formatting.scale_of(rows)
    groups = _x_values(selector, points)
    series = distinct(_series_name(selector, row["labels"]) for row in rows)
    bar_width = _GROUP_WIDTH / len(series)
    colour_by_group = not spec["series"] and all(isinstance(group, str) for group in groups)
    styles = SeriesStyle.of(groups if colour_by_group else series)

    def draw(axes: Any) -> None:
        handles = {}
        for row in rows:
            name = _series_name(selector, row["labels"])
            group = row["labels"][spec["x"]]
            from_left_edge = bar_width * (series.index(name) + 0.5)  # to the middle of the bar
            x = groups.index(group) + from_left_edge - _GROUP_WIDTH / 2
            colour = styles.colour(group if colour_by_group else name)
            handles[name] = axes.bar(
                x,
                plots.heights([row], divisor),
                width=0.92 * bar_width,
                yerr=plots.arms([row], divisor) if row.get("low") is not None else None,
                color=colour,
                error_kw=plots.WHISKERS,
            )
            if row["value"] is None:
                plots.mark_gap(axes, x, plots.not_finite(row), colour, line=series.index(name))
        if spec["baseline"]:
            axes.axhline(1, **plots.BASELINE_STYLE)

        _name_ticks(axes, [selector.printed(group) for group in groups])
        plots.value_axis(axes.yaxis, rows, divisor, spec["y_scale"] or "linear")
        axes.set(
            xlabel=short(selector.label_name(spec["x"])),
            ylabel=_axis_title(selector, spec["metric"], rows),
            xlim=(-0.5, len(groups) - 0.5),
        )
        axes.grid(axis="y")
        if spec["series"]:
            names = [styles.printed(name) for name in series]
            plots.legend(axes, [handles[name] for name in series], names)

    return Plot(name="", caption="", draw=draw, styles=styles)


def _name_ticks(axes: Any, names: list[str]) -> None:
    """Sets the x tick labels, and slants them if they would overlap."""
    names = shortened(names, 30)
    ticks = range(len(names))
    letters_per_tick = int(plots.LETTERS_PER_INCH * axes.figure.get_figwidth()) // len(names)
    words = " ".join(names).split()
    if all(len(word) <= letters_per_tick for word in words):
        axes.set_xticks(ticks, [wrapped(name, max(letters_per_tick, 1)) for name in names])
    else:
        axes.set_xticks(ticks, names, rotation=35, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", length=0)


def _heat_map(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    """Plots a line of cells for each series. A cell with no result is blank."""
    spec = selector.spec
    rows = list(points.values())
    divisor, _ = formatting.scale_of(rows)
    columns = _x_values(selector, points)
    lines = distinct(point[:-1] for point in points)
    cells = []
    for line in lines:
        cells.append([points.get((*line, column)) for column in columns])

    def scaled(cell: Row | None) -> float:
        return plots.heights([cell], divisor)[0] if cell else math.nan

    def draw(axes: Any) -> None:
        values = [list(map(scaled, line_cells)) for line_cells in cells]
        mesh = axes.pcolormesh(
            range(len(columns)), range(len(lines)), values, shading="nearest", norm=spec["y_scale"]
        )
        numbers_fit = len(columns) <= 2.5 * axes.figure.get_figwidth()
        for y, line_cells in enumerate(cells):
            for x, cell in enumerate(line_cells):
                if cell and cell["value"] is None:
                    axes.text(x, y, plots.not_finite(cell), ha="center", va="center")
                elif cell and numbers_fit:
                    is_dark = mesh.norm(values[y][x]) < 0.55
                    colour = "white" if is_dark else "black"
                    text, _, _ = formatting.rounded(cell, divisor)  # without its interval
                    axes.text(x, y, text, ha="center", va="center", color=colour, fontsize=6)

        _name_ticks(axes, [selector.printed(column) for column in columns])
        line_names = [", ".join(map(selector.printed, line)) for line in lines]
        axes.set_yticks(range(len(lines)), shortened(line_names, 24))
        axes.set(
            xlabel=short(selector.label_name(spec["x"])),
            ylabel=short(", ".join(map(selector.label_name, spec["series"]))),
            ylim=(len(lines) - 0.5, -0.5),
        )
        colour_bar = axes.figure.colorbar(mesh, label=_axis_title(selector, spec["metric"], rows))
        colour_bar.solids.set_rasterized(False)

    return Plot(name="", caption="", draw=draw, height_in=max(1.8, 0.7 + 0.2 * len(lines)))


def _metric_against_metric(selector: RowSelector) -> tuple[Plot, list[Row]]:
    """Plots a point for each set of labels that the two metrics share.

    Returns the plot, and for each point the row that the caption is about.
    """
    spec = selector.spec
    labels = distinct([*spec["series"], *selector.shared_labels(spec["x"], spec["metric"])])
    y_points = selector.points(spec["metric"], labels)
    x_points = selector.points(spec["x"], labels)
    shared_points = [point for point in y_points if point in x_points]
    if not shared_points:
        raise SpecError(f"no row of {spec['metric']} has the labels of a row of {spec['x']}.")

    x_rows = [x_points[point] for point in shared_points]
    y_rows = [y_points[point] for point in shared_points]
    pairs = list(zip(x_rows, y_rows, strict=True))
    _require_positive("x_scale", spec["x_scale"], [row["value"] for row in x_rows])
    _require_positive("y_scale", spec["y_scale"], [row["value"] for row in y_rows])
    styles = SeriesStyle.of(_series_name(selector, row["labels"]) for row in y_rows)

    def draw(axes: Any) -> None:
        x_divisor, _ = formatting.scale_of(x_rows)
        y_divisor, _ = formatting.scale_of(y_rows)
        handles = {}
        notes_drawn = 0
        for x_row, y_row in pairs:
            name = _series_name(selector, y_row["labels"])
            marker, _, _ = axes.errorbar(
                plots.heights([x_row], x_divisor),
                plots.heights([y_row], y_divisor),
                yerr=plots.arms([y_row], y_divisor),
                xerr=plots.arms([x_row], x_divisor),
                linestyle="none",
                color=styles.colour(name),
                marker=styles.marker(name),
                elinewidth=0.7,
            )
            handles[name] = marker  # the legend shows no error bars
            if x_row["value"] is None or y_row["value"] is None:
                note = f"{styles.printed(name)}: NaN or ∞".lstrip(": ")
                _note_in_corner(axes, note, styles.colour(name), line=notes_drawn)
                notes_drawn += 1

        plots.value_axis(axes.xaxis, x_rows, x_divisor, spec["x_scale"])
        plots.value_axis(axes.yaxis, y_rows, y_divisor, spec["y_scale"])
        axes.set(
            xlabel=_axis_title(selector, spec["x"], x_rows),
            ylabel=_axis_title(selector, spec["metric"], y_rows),
        )
        axes.grid()
        if spec["series"]:
            plots.legend(axes, list(handles.values()), [styles.printed(name) for name in handles])

    # A point whose x is not finite is missing too, and the caption must count it.
    caption_rows = []
    for x_row, y_row in pairs:
        row = (x_row if x_row["value"] is None else y_row).copy()
        row["warnings"] = [*x_row.get("warnings", []), *y_row.get("warnings", [])]
        caption_rows.append(row)
    return Plot(name="", caption="", draw=draw, styles=styles), caption_rows


def _note_in_corner(axes: Any, text: str, colour: str, line: int) -> None:
    y = 1 - 0.07 * line
    axes.text(0.02, y, short(text), color=colour, transform=axes.transAxes, va="top", fontsize=6)
