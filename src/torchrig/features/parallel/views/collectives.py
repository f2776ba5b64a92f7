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
        rows = part.rows("bus_bandwidth", ranks=ranks)
        preferred = part.select("bus_bandwidth", ranks=ranks, operation="all_reduce")
        if preferred.empty:
            preferred = part.select("bus_bandwidth", ranks=ranks)
        best = frames.largest(preferred)
        operation = best["labels"]["operation"]
        said = (
            f"{operation} over {best['resources']} reaches a bus bandwidth of {quantity(best)} at"
            f" {amount(best['labels']['bytes'], 'B')}"
        )
        if latency := part.one("fitted_latency", ranks=ranks, operation=operation):
            said += f", with a fitted latency of {quantity(latency)}"
        yield said + "."
        yield plots.lines(
            f"bandwidth-{ranks}-ranks",
            said + ".",
            rows,
            "bytes",
            lambda r: r["operation"],
            "Bus bandwidth",
            x_axis="Message size",
            title=f"Bus bandwidth on {ranks} ranks",
        )
    if part.checks:
        yield f"Checks of the exact results: {row_tables.tally(part.checks)}."
    if fits := part.rows("fitted_latency") + part.rows("fitted_bus_bandwidth"):
        yield row_tables.pivot(
            "Latency and bandwidth from a linear fit of time to size", fits, shown=True
        )
