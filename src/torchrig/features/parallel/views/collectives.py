"""Bus bandwidth by message size."""

from collections.abc import Iterator

from torchrig.core.formatting import amount, quantity
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("result is exact", "fitted_bus_bandwidth")


def view(part: RecordPart) -> Iterator[Item]:
    for ranks in reversed(part.values("ranks", "bus_bandwidth")):
        finding = _describe_best_bandwidth(part, ranks)
        yield finding
        yield plots.lines(
            f"bandwidth-{ranks}-ranks",
            finding,
            part.rows("bus_bandwidth", ranks=ranks),
            x="bytes",
            series=lambda labels: labels["operation"],
            axis="Bus bandwidth",
            x_axis="Message size",
            title=f"Bus bandwidth on {ranks} ranks",
        )

    if part.checks:
        yield f"Checks of the exact results: {row_tables.tally(part.checks)}."
    fits = part.rows("fitted_latency") + part.rows("fitted_bus_bandwidth")
    if fits:
        title = "Latency and bandwidth from a linear fit of time to size"
        yield row_tables.pivot(title, fits, shown=True)


def _describe_best_bandwidth(part: RecordPart, ranks: int) -> str:
    """State the all-reduce's best bandwidth, or any collective's if no all-reduce was timed."""
    candidates = part.select("bus_bandwidth", ranks=ranks, operation="all_reduce")
    if candidates.empty:
        candidates = part.select("bus_bandwidth", ranks=ranks)
    best = frames.largest(candidates)
    operation = best["labels"]["operation"]

    sentence = (
        f"{operation} over {best['resources']} reaches a bus bandwidth of {quantity(best)} at"
        f" {amount(best['labels']['bytes'], 'B')}"
    )
    latency = part.one("fitted_latency", ranks=ranks, operation=operation)
    if latency:
        sentence += f", with a fitted latency of {quantity(latency)}"
    return f"{sentence}."
