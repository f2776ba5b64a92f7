"""The best layouts, speed against memory, and the scaling curve: all of them forecasts."""

from collections.abc import Iterator
from typing import Any

from torchrig.core.formatting import quantity
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.style import GREEN, ORANGE
from torchrig.report.tables import row_tables, setup

IDENTIFIED_BY = ("forecast_time",)
HIDDEN_TABLES = ("Forecast layouts", "Forecast advice", "Forecast parts")
_MARKS = {  # by the verdict on memory: the legend's text, the colour and the marker
    "yes": ("fits", GREEN, "o"),
    "tight": ("tight", ORANGE, "s"),
    "no": ("does not fit", "#999999", "x"),
}
# The plot leaves out a layout whose peak memory is over this many times the largest peak that fits.
_MOST_PEAK_RATIO = 2


def view(part: RecordPart) -> Iterator[Item]:
    advice_by_model = part.table("Forecast advice")
    if len(advice_by_model) > 1:
        yield _first_layouts_table(part)
    for line in advice_by_model:
        model = line["model"]
        advice = line["advice"]
        yield f"A forecast, not a measurement, for {line['title']}: {advice[0].lower()}{advice[1:]}"
        yield _speed_against_memory(part, model, advice)
        yield from _scaling_plot(part, model)
        yield from _layout_tables(part, model)


def _first_layouts_table(part: RecordPart) -> Item:
    rows = []
    for metric in ("time", "tokens_per_s", "mfu", "peak_memory"):
        for row in part.rows(f"forecast_{metric}", choice=1):
            rows.append(row_tables.without_label(row, "choice"))
    return row_tables.pivot("Forecast for the first layout of each model", rows, shown=True)


def _scaling_plot(part: RecordPart, model: str) -> Iterator[Plot]:
    curve = part.rows("forecast_best_throughput", model=model)
    if len(curve) < 2:
        return
    largest = curve[-1]
    yield plots.lines(
        f"scaling-{model}",
        f"With the best layout at each size, {model} is forecast to reach {quantity(largest)}"
        f" on {largest['labels']['gpus']} GPUs.",
        curve,
        x="gpus",
        series=lambda _: "",
        axis="Forecast throughput",
        x_axis="GPUs",
        title="Forecast scaling at one batch",
    )


def _layout_tables(part: RecordPart, model: str) -> Iterator[Item]:
    """Yield a table of a model's layouts, and one of the parts of their time and memory."""
    has_tokens = bool(part.rows("forecast_tokens_per_s", model=model))
    speed_metric = "forecast_tokens_per_s" if has_tokens else "forecast_throughput"
    rows = []
    for metric in ("forecast_time", speed_metric, "forecast_mfu", "forecast_peak_memory"):
        rows += [row_tables.without_label(row, "model") for row in part.rows(metric, model=model)]
    if rows:
        yield row_tables.pivot(f"Forecast layouts for {model}", rows, shown=True)

    lines = []
    for line in part.table("Forecast parts", model=model):
        lines.append({name: cell for name, cell in line.items() if name not in ("model", "layout")})
    yield row_tables.tabulate_facts(
        f"Forecast time and memory of {model}, by part", lines, shown=True
    )


def _speed_against_memory(part: RecordPart, model: str, advice: str) -> Plot:
    layouts = part.facts("Forecast layouts", model=model)
    layouts["gib"] = layouts["peak_bytes"] / 2**30
    may_fit = layouts[layouts["fits"] != "no"]
    if not may_fit.empty:
        layouts = layouts[layouts["gib"] <= _MOST_PEAK_RATIO * may_fit["gib"].max()]

    def draw(axes: Any) -> None:
        for verdict, (name, colour, marker) in _MARKS.items():
            points = layouts[layouts["fits"] == verdict]
            if not points.empty:
                style = {"color": colour, "marker": marker, "linewidths": 0.6}
                axes.scatter(points["gib"], points["mfu"], s=7, label=name, **style)

        sure_to_fit = layouts[layouts["fits"] == "yes"]
        if not sure_to_fit.empty:
            best = sure_to_fit.nlargest(1, "mfu")
            style = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.8}
            axes.scatter(best["gib"], best["mfu"], s=45, label="best", **style)

        axes.set(xlabel="Forecast peak memory (GiB)", ylabel="Forecast MFU (%)")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid()
        plots.legend(axes)

    peaks = setup.peak_sentences(part.rows("forecast_mfu", model=model))
    caption = " ".join(["Each mark is a layout's forecast.", advice, *peaks])
    return Plot(f"layouts-{model}", caption, draw, title=f"Forecast speed against memory: {model}")
