"""Draws a figure from an author's specification."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import Row
from torchrig.report import ranking
from torchrig.report.authored.selection import Point, RowSelector, SpecError
from torchrig.report.document import Plot
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import short, shortened, wrapped
from torchrig.report.headers import in_a_sentence
from torchrig.report.results.records import distinct
from torchrig.report.style import SeriesStyle, series_name


def figure(name: str, selector: RowSelector) -> Plot:
    spec = selector.spec
    if spec["kind"] == "scatter" and selector.has_metric(spec["x"]):
        plot, rows = _metric_against_metric(selector)
    else:
        points = selector.points(spec["metric"], [*spec["series"], spec["x"]])
        rows = list(points.values())
        is_numeric = all(type(point[-1]) in (int, float) for point in points)
        kind = spec["kind"] or ("line" if is_numeric else "bar")
        if kind in ("line", "scatter") and not is_numeric:
            raise SpecError(
                f"a {kind} needs numbers for x, and {spec['x']} is text. Use `kind: bar`."
            )
        _require_positive("y_scale", spec["y_scale"], [row["value"] for row in rows])
        plot = {"bar": _bars, "heatmap": _heat_map}.get(kind, _lines)(selector, points)
    if plot.styles:
        plot.styles.names = spec["names"]
    name_of = selector.metric_name if selector.has_metric(spec["x"]) else selector.label_name
    x = name_of(spec["x"])
    title = f"{selector.metric_name(spec['metric'])} by {in_a_sentence(x)}"
    renamed = [
        {"labels": {"model": selector.printed(r["labels"]["model"])}}
        for r in rows
        if "model" in r["labels"]
    ]
    gaps = [note] if (note := plots.gaps_note(rows).strip()) else []
    caption, on_page = selector.captions(_finding(selector, rows, title), rows, gaps)
    return replace(
        plot,
        name=name,
        title=plots.title_of(title, renamed),
        caption=caption,
        page_caption=on_page,
        wide=spec["width"] == 2,
    )


def _finding(selector: RowSelector, rows: Sequence[Row], title: str) -> str:
    known = [row for row in rows if row["value"] is not None]
    if selector.spec["baseline"]:  # the baseline's ratio to itself is 1, which is no finding
        known = [row for row in known if row["value"] != 1 or row["low"] is not None]
    if not known:
        return title
    is_lower = known[0].get("better") == "lower"
    best = (min if is_lower else max)(known, key=lambda row: row["value"])
    value, place = formatting.quantity(best), _place(selector, best)
    if selector.spec["baseline"] and not ranking.differs_from(best, 1):
        return f"{title}. It is {value} for {place}, which is not clearly apart from the baseline"
    if tied := ranking.ties(best, known):
        others = ranking.not_apart_from([_place(selector, row) for row in tied])
        return f"{title}. It is {value} for {place}. {others.removesuffix('.')}"
    return f"{title}. The {'lowest' if is_lower else 'highest'} is {value}, for {place}"


def _place(selector: RowSelector, row: Row) -> str:
    labels, x = row["labels"], selector.spec["x"]
    place = [selector.printed(labels[name]) for name in selector.spec["series"]]
    if x in labels:
        value = selector.printed(labels[x])
        if not isinstance(labels[x], str):
            value = f"{in_a_sentence(selector.label_name(x))} {value}"
        place.append(value)
    return ", ".join(place) or "all"


def _require_positive(key: str, scale: str | None, values: Sequence[Any]) -> None:
    if scale == "log" and any(value is not None and value <= 0 for value in values):
        raise SpecError(f"`{key}: log` would hide the values that are 0 or less.")


def _series_name(selector: RowSelector, labels: dict[str, Any]) -> str:
    return series_name(selector.spec["series"], labels)


def _extra_series_labels(selector: RowSelector, rows: list[Row]) -> list[str]:
    """Returns the labels that must also split a series, so that no line joins two models' points.

    A series with a different model at each x, as in a scaling study, stays one line.
    """
    by_series = defaultdict(list)
    for row in rows:
        by_series[_series_name(selector, row["labels"])].append(row["labels"])
    return [
        label
        for label in ("experiment", "model")
        if all(label in row["labels"] for row in rows)
        if any(1 < len({each[label] for each in own}) < len(own) for own in by_series.values())
    ]


def _lines(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    spec, rows = selector.spec, list(points.values())
    series = [*spec["series"], *_extra_series_labels(selector, rows)]
    _require_positive("x_scale", spec["x_scale"], [point[-1] for point in points])
    return plots.lines(
        "",
        "",
        rows,
        spec["x"],
        partial(series_name, series),
        selector.metric_name(spec["metric"]),
        baseline=1.0 if spec["baseline"] else None,
        scales=(spec["x_scale"], spec["y_scale"]),
        joined=spec["kind"] != "scatter",
        lost=selector.lost_points(),
    )


def _bars(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    """Plots a group of bars for each x, with a bar for each series."""
    spec, rows = selector.spec, list(points.values())
    divisor, unit = formatting.scale_of(rows)
    groups = [key[0] for key in selector.in_order((point[-1:] for point in points), [spec["x"]])]
    series = distinct(_series_name(selector, row["labels"]) for row in rows)
    by_name = not spec["series"] and all(isinstance(group, str) for group in groups)
    styles, width = SeriesStyle.of(groups if by_name else series), 0.8 / len(series)

    def draw(axes: Any) -> None:
        handles = {}
        for row in rows:
            name, group = _series_name(selector, row["labels"]), row["labels"][spec["x"]]
            place = groups.index(group) + width * (series.index(name) + 0.5) - 0.4
            colour = styles.colour(group if by_name else name)
            arms = plots.arms([row], divisor) if row.get("low") is not None else None
            style = {"yerr": arms, "color": colour, "error_kw": plots.WHISKERS}
            handles[name] = axes.bar(place, plots.heights([row], divisor), 0.92 * width, **style)
            if row["value"] is None:
                plots.mark_gap(axes, place, plots.not_finite(row), colour, series.index(name))
        if spec["baseline"]:
            axes.axhline(1, color="black", linewidth=0.7, linestyle="--")
        _name_ticks(axes, [selector.printed(group) for group in groups])
        plots.value_axis(axes.yaxis, rows, divisor, spec["y_scale"] or "linear")
        ylabel = plots.titled(selector.metric_name(spec["metric"]), unit, rows[0].get("better"))
        axes.set(
            xlabel=short(selector.label_name(spec["x"])),
            ylabel=ylabel,
            xlim=(-0.5, len(groups) - 0.5),
        )
        axes.grid(axis="y")
        if spec["series"]:
            plots.legend(axes, [handles[name] for name in series], [*map(styles.printed, series)])

    return Plot("", "", draw, styles=styles)


def _name_ticks(axes: Any, names: list[str]) -> None:
    """Sets the x tick labels, and slants them if they would overlap."""
    names, room = shortened(names, 30), int(15 * axes.figure.get_figwidth()) // len(names)
    if all(len(word) <= room for name in names for word in name.split()):
        axes.set_xticks(range(len(names)), [wrapped(name, max(room, 1)) for name in names])
    else:
        axes.set_xticks(range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor")
    axes.tick_params(axis="x", length=0)


def _heat_map(selector: RowSelector, points: dict[Point, Row]) -> Plot:
    """Plots a row of cells for each series. A cell with no result is blank."""
    spec, rows = selector.spec, list(points.values())
    divisor, unit = formatting.scale_of(rows)
    columns = selector.in_order((point[-1:] for point in points), [spec["x"]])
    lines = distinct(point[:-1] for point in points)
    cells = [[points.get(line + column) for column in columns] for line in lines]

    def draw(axes: Any) -> None:
        values = [
            [plots.heights([c], divisor)[0] if c else math.nan for c in line] for line in cells
        ]
        mesh = axes.pcolormesh(
            range(len(columns)), range(len(lines)), values, shading="nearest", norm=spec["y_scale"]
        )
        for y, line in enumerate(cells):
            for x, cell in enumerate(line):
                if cell and cell["value"] is None:
                    axes.text(x, y, plots.not_finite(cell), ha="center", va="center")
                elif cell and len(columns) <= 2.5 * axes.figure.get_figwidth():
                    shade = "white" if mesh.norm(values[y][x]) < 0.55 else "black"
                    text = formatting.rounded(cell, divisor)[0]
                    axes.text(x, y, text, ha="center", va="center", color=shade, fontsize=6)
        _name_ticks(axes, [selector.printed(column[0]) for column in columns])
        names = [", ".join(map(selector.printed, line)) for line in lines]
        axes.set_yticks(range(len(lines)), shortened(names, 24))
        axes.set(
            xlabel=short(selector.label_name(spec["x"])),
            ylabel=short(", ".join(map(selector.label_name, spec["series"]))),
            ylim=(len(lines) - 0.5, -0.5),
        )
        label = plots.titled(selector.metric_name(spec["metric"]), unit, rows[0].get("better"))
        axes.figure.colorbar(mesh, label=label).solids.set_rasterized(False)

    return Plot("", "", draw, max(1.8, 0.7 + 0.2 * len(lines)))


def _metric_against_metric(selector: RowSelector) -> tuple[Plot, list[Row]]:
    """Plots a point for each set of labels that the two metrics share."""
    spec = selector.spec
    axes_labels = distinct([*spec["series"], *selector.shared_labels(spec["x"], spec["metric"])])
    ys, xs = selector.points(spec["metric"], axes_labels), selector.points(spec["x"], axes_labels)
    if not (pairs := [(xs[point], y) for point, y in ys.items() if point in xs]):
        raise SpecError(f"no row of {spec['metric']} has the labels of a row of {spec['x']}.")
    across, up = [x for x, _ in pairs], [y for _, y in pairs]
    _require_positive("x_scale", spec["x_scale"], [row["value"] for row in across])
    _require_positive("y_scale", spec["y_scale"], [row["value"] for row in up])
    styles = SeriesStyle.of(_series_name(selector, row["labels"]) for row in up)

    def draw(axes: Any) -> None:
        (x_by, x_unit), (y_by, y_unit) = (formatting.scale_of(rows) for rows in (across, up))
        handles, lost = {}, 0
        for x, y in pairs:
            name = _series_name(selector, y["labels"])
            style = {
                "color": styles.colour(name),
                "marker": styles.marker(name),
                "elinewidth": 0.7,
            }
            place = plots.heights([x], x_by), plots.heights([y], y_by)
            bars = plots.arms([y], y_by), plots.arms([x], x_by)
            handles[name] = axes.errorbar(*place, *bars, linestyle="none", **style)[0]
            if x["value"] is None or y["value"] is None:
                text = f"{styles.printed(name)}: NaN or ∞".lstrip(": ")
                corner = {"transform": axes.transAxes, "va": "top", "fontsize": 6}
                axes.text(0.02, 1 - 0.07 * lost, short(text), color=styles.colour(name), **corner)
                lost += 1
        plots.value_axis(axes.xaxis, across, x_by, spec["x_scale"])
        plots.value_axis(axes.yaxis, up, y_by, spec["y_scale"])
        axes.set(
            xlabel=plots.titled(selector.metric_name(spec["x"]), x_unit, across[0].get("better")),
            ylabel=plots.titled(selector.metric_name(spec["metric"]), y_unit, up[0].get("better")),
        )
        axes.grid()
        if spec["series"]:
            plots.legend(axes, list(handles.values()), [*map(styles.printed, handles)])

    return Plot("", "", draw, styles=styles), [y if x["value"] is not None else x for x, y in pairs]
