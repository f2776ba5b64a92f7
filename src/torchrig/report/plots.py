"""Figures made for a paper's column. The report shows the very same ones."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from torchrig.report import numbers
from torchrig.report.document import Plot
from torchrig.report.numbers import Figure

WIDTH_IN = 3.35
DPI = 240
# Okabe and Ito's colour-blind-safe palette, with two of Paul Tol's.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, INDIGO, OLIVE, GREY = "#56B4E9", "#CC79A7", "#332288", "#999933", "#777777"
_PALETTE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INDIGO, OLIVE)
_FAMILIES = (
    ("float32", "bfloat16", "float16", "int8", "tf32", "float8", "float64"),
    (
        "ddp",
        "ddp_autocast",
        "zero1",
        "fsdp2",
        "ddp_accumulate",
        "ddp_fp16_gradients",
        "nn.DataParallel",
    ),
    ("gpipe", "1f1b", "interleaved", "split", "split in one process"),
    ("own", "dtensor", "sequence", "mesh"),
    ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "send_receive"),
    ("forward", "backward", "optimizer"),
)
_FIXED = {name: _PALETTE[index] for family in _FAMILIES for index, name in enumerate(family)}
_ARROWS: dict[str | None, str] = {"higher": " ↑", "lower": " ↓"}
MARKERS = "os^Dv<>P"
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

Named = Callable[[dict[str, Any]], Any]  # from a row's labels


def render(plot: Plot, kind: str) -> bytes:
    """`kind` is png or pdf. The same plot always gives the same bytes."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")
        figure = matplotlib.figure.Figure((WIDTH_IN, plot.height_in), layout="constrained")
        plot.draw(figure.add_subplot())
        data = io.BytesIO()
        undated = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(data, format=kind, dpi=DPI, metadata=undated)
    return data.getvalue()


def colours(names: Iterable[Any]) -> dict[Any, str]:
    """A known variant always has its own colour, and a baseline is grey."""
    found = {
        name: GREY if str(name).startswith(("single device", "defaults")) else _FIXED.get(name, "")
        for name in names
    }
    free = [colour for colour in _PALETTE if colour not in found.values()] or list(_PALETTE)
    unknown = [name for name, colour in found.items() if not colour]
    return found | {name: free[index % len(free)] for index, name in enumerate(unknown)}


def legend(
    axes: Any, handles: Sequence[Any] | None = None, names: Sequence[str] | None = None
) -> None:
    if handles is None or names is None:
        handles, names = axes.get_legend_handles_labels()
    # matplotlib hides an entry whose name starts with an underscore.
    shown = [short(f" {name}" if name.startswith("_") else name, 58) for name in names]
    columns = max(1, min(4, 62 // (7 + max(map(len, shown), default=1))))
    axes.figure.legend(handles, shown, loc="outside upper center", ncols=columns, columnspacing=1.2)


def log_axis(axis: Any, base: int = 10) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)
    low, high = sorted(axis.get_view_interval())
    if base == 2:
        axis.set_major_locator(LogLocator(2, numticks=6))
    if base == 10 and high < 40 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: numbers.plain(value, 1) if value < 1e-3 else f"{value:,.7g}")
    )
    axis.set_minor_formatter(NullFormatter())


def short(text: Any, length: int = 44) -> str:
    line = "".join(c if c.isprintable() else " " for c in str(text))
    return line if len(line) <= length else line[: length - 1] + "…"


def _wrapped(text: str, width: int = 30) -> str:
    """A long name breaks after an underscore, where it has one."""
    if len(text) > width and " " not in text and (cut := text.rfind("_", 10, width) + 1):
        text = f"{text[:cut]} {text[cut:]}"
    return textwrap.fill(text, width)


def titled(name: str, unit: str, better: str | None = None) -> str:
    """An arrow points the better way, as it does in the field's tables."""
    if unit:
        name += f" ({'×' if unit == 'x' else unit})"
    return short(name, 60) + _ARROWS.get(better, "")


def _whole_ticks(axis: Any, rows: Sequence[Figure], divisor: float) -> None:
    """No tick lies between two values of a count."""
    from matplotlib.ticker import MaxNLocator

    if rows[0].get("discrete") and divisor == 1 and axis.get_scale() == "linear":
        axis.set_major_locator(MaxNLocator(5, integer=True))


def arms(rows: Sequence[Figure], divisor: float = 1.0) -> list[list[float]]:
    return [
        [0 if row.get(end) is None else abs(row[end] - row["value"]) / divisor for row in rows]
        for end in ("low", "high")
    ]


def bars(
    name: str,
    caption: str,
    rows: Sequence[Figure],
    label: Named,
    axis: str,
    *,
    colour: Named | None = None,
    baseline: float | None = None,
    marks: tuple[str, Sequence[float | None]] | None = None,
) -> Plot:
    """A bar for each row, with its interval. `marks` are what theory expects of each."""
    divisor, unit = numbers.scale(rows[0]["unit"], (row["value"] for row in rows))
    ticks = [_wrapped(short(label(row["labels"]), 56)) for row in rows]

    def draw(axes: Any) -> None:
        keys = [(colour or (lambda _: ""))(row["labels"]) for row in rows]
        palette, places = colours(keys), range(len(rows))
        axes.barh(
            places,
            [row["value"] / divisor for row in rows],
            0.68,
            xerr=arms(rows, divisor) if any(row.get("low") is not None for row in rows) else None,
            color=[palette[key] for key in keys],
            error_kw={"linewidth": 0.7, "capsize": 1.5, "capthick": 0.7},
        )
        if baseline is not None:
            axes.axvline(baseline / divisor, color="black", linewidth=0.7, linestyle="--")
        if marks:
            known = [(x / divisor, y) for y, x in enumerate(marks[1]) if x is not None]
            axes.plot(*zip(*known, strict=True), "kD", markerfacecolor="white", label=marks[0])
            legend(axes)
        axes.set_yticks(places, ticks)
        axes.set(xlabel=titled(axis, unit, rows[0].get("better")), ylim=(len(rows) - 0.4, -0.6))
        axes.locator_params(axis="x", nbins=5)
        _whole_ticks(axes.xaxis, rows, divisor)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")

    step = 0.24 if any("\n" in tick for tick in ticks) else 0.17
    margins_in = 0.75 if marks else 0.55
    return Plot(name, caption, draw, margins_in + step * max(len(rows), 2))


def lines(
    name: str,
    caption: str,
    rows: Sequence[Figure],
    x: str,
    series: Named,
    axis: str,
    *,
    x_axis: str | None = None,
    baseline: float | None = None,
) -> Plot:
    """A line for each series over the numeric label `x`. A wide range gets a log axis."""
    divisor, unit = numbers.scale(rows[0]["unit"], (row["value"] for row in rows))
    ordered = pd.Series(sorted(rows, key=lambda row: row["labels"][x]), dtype=object)
    names = [str(series(row["labels"])) for row in ordered]
    groups = {key: list(own) for key, own in ordered.groupby(pd.Series(names), sort=False)}
    places = sorted({row["labels"][x] for row in rows})
    values = [row["value"] for row in rows]

    def draw(axes: Any) -> None:
        palette, handles = colours(groups), []
        for index, (key, own) in enumerate(groups.items()):
            points = [row["labels"][x] for row in own], [row["value"] / divisor for row in own]
            style = {"color": palette[key], "marker": MARKERS[index % 8], "elinewidth": 0.7}
            handles.append(axes.errorbar(*points, arms(own, divisor), **style)[0])
        if baseline is not None:
            axes.axhline(baseline / divisor, color="black", linewidth=0.7, linestyle="--")
        if places[0] > 0 and places[-1] >= 4 * places[0]:
            log_axis(axes.xaxis, 2 if places[0] >= 1 else 10)
        if len(places) <= 7:
            sizes = [
                numbers.amount(at, "B") if x == "bytes" else numbers.plain(at) for at in places
            ]
            axes.set_xticks(places, sizes)
        if min(values) > 0 and max(values) > 30 * min(values):
            log_axis(axes.yaxis)
        elif min(values) >= 0:
            axes.set_ylim(0, 1.06 * axes.get_ylim()[1])
        _whole_ticks(axes.yaxis, rows, divisor)
        axes.set(xlabel=short(x_axis or x, 60), ylabel=titled(axis, unit, rows[0].get("better")))
        axes.grid()
        if any(key != "" for key in groups):
            legend(axes, handles, [str(key) for key in groups])

    return Plot(name, caption, draw)
