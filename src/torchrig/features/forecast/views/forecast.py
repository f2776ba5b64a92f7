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
_FITS = {
    "yes": ("fits", GREEN, "o"),
    "tight": ("tight", ORANGE, "s"),
    "no": ("does not fit", "#999999", "x"),
}
_MOST_OVER = 2  # times the largest peak that fits; the plot leaves out what is further off


def view(part: RecordPart) -> Iterator[Item]:
    if len(part.table("Forecast advice")) > 1:
        firsts = [
            row_tables.without_label(row, "choice")
            for metric in ("time", "tokens_per_s", "mfu", "peak_memory")
            for row in part.rows(f"forecast_{metric}", choice=1)
        ]
        yield row_tables.pivot("Forecast for the first layout of each model", firsts, shown=True)
    for line in part.table("Forecast advice"):
        model = line["model"]
        advice = line["advice"][0].lower() + line["advice"][1:]
        yield f"A forecast, not a measurement, for {line['title']}: {advice}"
        yield _speed_against_memory(part, model, line["advice"])
        if len(curve := part.rows("forecast_best_throughput", model=model)) > 1:
            most = curve[-1]
            yield plots.lines(
                f"scaling-{model}",
                f"With the best layout at each size, {model} is forecast to reach {quantity(most)}"
                f" on {most['labels']['gpus']} GPUs.",
                curve,
                "gpus",
                lambda _: "",
                "Forecast throughput",
                x_axis="GPUs",
                title="Forecast scaling at one batch",
            )
        rate = "forecast_tokens_per_s"
        if not part.rows(rate, model=model):
            rate = "forecast_throughput"
        metrics = ("forecast_time", rate, "forecast_mfu", "forecast_peak_memory")
        rows = [
            row_tables.without_label(r, "model") for m in metrics for r in part.rows(m, model=model)
        ]
        if rows:
            yield row_tables.pivot(f"Forecast layouts for {model}", rows, shown=True)
        parts = [
            {name: cell for name, cell in each.items() if name not in ("model", "layout")}
            for each in part.table("Forecast parts", model=model)
        ]
        yield row_tables.of_facts(
            f"Forecast time and memory of {model}, by part", parts, shown=True
        )


def _speed_against_memory(part: RecordPart, model: str, advice: str) -> Plot:
    layouts = part.facts("Forecast layouts", model=model)
    layouts["gib"] = layouts["peak_bytes"] / 2**30
    if not (fitting := layouts[layouts["fits"] != "no"]).empty:
        layouts = layouts[layouts["gib"] <= _MOST_OVER * fitting["gib"].max()]

    def draw(axes: Any) -> None:
        for fits, (name, colour, marker) in _FITS.items():
            if not (own := layouts[layouts["fits"] == fits]).empty:
                style = {"color": colour, "marker": marker, "linewidths": 0.6}
                axes.scatter(own["gib"], own["mfu"], 7, label=name, **style)
        if not (sure := layouts[layouts["fits"] == "yes"]).empty:
            best = sure.nlargest(1, "mfu")
            style = {"facecolors": "none", "edgecolors": "black", "linewidths": 0.8}
            axes.scatter(best["gib"], best["mfu"], 45, label="best", **style)
        axes.set(xlabel="Forecast peak memory (GiB)", ylabel="Forecast MFU (%)")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid()
        plots.legend(axes)

    peaks = setup.peak_sentences(part.rows("forecast_mfu", model=model))
    caption = " ".join(["Each mark is a layout's forecast.", advice, *peaks])
    return Plot(f"layouts-{model}", caption, draw, title=f"Forecast speed against memory: {model}")
