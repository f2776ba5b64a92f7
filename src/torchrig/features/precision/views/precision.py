"""Shows the `precision` experiment: matmul speed by size, speed against error, and the roofline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torchrig.core.formatting import plain, quantity
from torchrig.core.record import Row
from torchrig.report import ranking
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.results.records import distinct
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("half the sum left out",)  # a control that only this experiment records
BestRates = dict[str, Row]  # each dtype's fastest matmul
_SMALLEST_ERROR = 1e-16  # smaller errors are drawn here, since a log axis has no zero


def view(part: RecordPart) -> Iterator[Item]:
    for item in _items(part):
        yield replace(item, names_subject=True) if isinstance(item, Plot) else item


def _items(part: RecordPart) -> Iterator[Item]:
    rates = part.select("gflops")
    if rates.empty:
        return
    best: BestRates = {
        str(dtype): frames.largest(group) for dtype, group in rates.groupby("dtype", sort=False)
    }
    fastest = frames.largest(rates)
    headline = f"{_name_fastest(part, fastest, frames.rows_of(rates))}, at {quantity(fastest)}"
    if "float32" in best and best["float32"] is not fastest:
        headline += f"; float32 reaches {quantity(best['float32'])}"
    headline += "."

    yield headline
    yield from _device_sentences(part, best)
    yield from _speed_plots(part, best, headline)
    yield from _speed_against_error(part, best)
    yield from _roofline(part, best)
    yield _table(part, best)


def _device_sentences(part: RecordPart, best: BestRates) -> Iterator[str]:
    """Say which dtypes are emulated, and how near each comes to a peak that was not measured."""
    not_native = [line["dtype"] for line in part.table("Support", native=False)]
    emulated = [dtype for dtype in not_native if dtype in best]
    if emulated:
        yield f"This device has no instructions for {', '.join(emulated)}, which torch emulates."

    peak_names = {"datasheet": "the datasheet's peak", "stated": "the peak that the config states"}
    for dtype, rate in best.items():
        for source, peak_name in peak_names.items():
            share = part.one("percent_of_peak", **rate["labels"], source=source)
            if share:
                yield f"{dtype} reaches {quantity(share)} of {peak_name}."


def _speed_plots(part: RecordPart, best: BestRates, headline: str) -> Iterator[Item]:
    # A square matmul has the label `size`, and any other has `shape`. None selects an absent label.
    square = part.rows("gflops", shape=None)
    if square:
        yield plots.lines(
            "speed",
            headline,
            [_in_shared_unit(rate, best) for rate in square],
            "size",
            lambda labels: labels["dtype"],
            "Speed",
            x_axis="Side of the square matrices",
            title="Matmul speed by size",
        )

    not_square = part.select("gflops", size=None)
    if not not_square.empty:
        rates = frames.rows_of(not_square)
        yield plots.bars(
            "shapes",
            f"{_name_fastest(part, frames.largest(not_square), rates)}.",
            [_in_shared_unit(rate, best) for rate in rates],
            lambda labels: f"{labels['shape']} {labels['dtype']}",
            "Speed",
            colour=lambda labels: labels["dtype"],
            title="Matmul speed by M x N x K",
        )


def _table(part: RecordPart, best: BestRates) -> Item:
    rows = [_in_shared_unit(rate, best) for rate in part.rows("gflops")]
    rows += part.rows("relative_error")
    rows += [row_tables.without_label(ratio, "baseline") for ratio in part.rows("time_ratio")]
    sizes = distinct(map(_size, rows))
    dtypes = list(best)
    rows.sort(key=lambda row: (sizes.index(_size(row)), dtypes.index(row["labels"]["dtype"])))
    title = "Speed, error against float64, and time relative to float32"
    return row_tables.pivot(title, rows, shown=True)


def _name_fastest(part: RecordPart, fastest: Row, rates: list[Row]) -> str:
    name = f"{fastest['labels']['dtype']} of size {_size(fastest)}"
    if ranking.ties(fastest, rates, part.pairs.are_apart):
        return f"No matmul is clearly ahead of all the others. One of the best is {name}"
    return f"The fastest matmul is {name}"


def _in_shared_unit(rate: Row, best: BestRates) -> Row:
    """Return a copy of the rate, whose unit also covers int8 if that was measured."""
    rate = rate.copy()
    if "int8" in best:
        rate["unit"] = "GFLOP/s; int8: GOP/s"
    return rate


def _size(row: Row) -> int | str:
    size: int | str = row["labels"].get("size") or row["labels"]["shape"]
    return size


def _speed_against_error(part: RecordPart, best: BestRates) -> Iterator[Item]:
    errors = {}
    for dtype, rate in best.items():
        error_row = part.one("relative_error", **rate["labels"])
        if error_row:
            errors[dtype] = error_row["value"]
    if not errors:
        return

    def draw(axes: Any) -> None:
        for dtype, error in errors.items():
            axes.errorbar(
                [max(error, _SMALLEST_ERROR)],
                [best[dtype]["value"]],
                plots.arms([best[dtype]]),
                linestyle="none",
                markersize=5,
                label=dtype,
                **plots.marked(dtype),
            )
        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        unit = "GFLOP/s; int8: GOP/s" if "int8" in best else "GFLOP/s"
        axes.set(xlabel="Relative error against float64", ylabel=f"Best speed ({unit})")
        axes.grid()
        plots.legend(axes)

    fastest = max(errors, key=lambda dtype: best[dtype]["value"])
    caption = f"The fastest, {fastest}, is off by {plain(errors[fastest], 2)}."
    tied = ranking.ties(best[fastest], [best[dtype] for dtype in errors], part.pairs.are_apart)
    if tied:
        others = ", ".join(row["labels"]["dtype"] for row in tied)
        caption = (
            f"{fastest} is off by {plain(errors[fastest], 2)}. Its speed is not clearly apart"
            f" from that of {others}."
        )
    if min(errors.values()) < _SMALLEST_ERROR:
        caption += " Errors under 1e-16 are drawn there."
    yield Plot("speed-against-error", caption, draw, title="Matmul speed against error")


class _Point(NamedTuple):
    """One matmul on the roofline."""

    dtype: str
    intensity: float
    rate: Row


def _roofline_points(part: RecordPart) -> list[_Point]:
    points = []
    for rate in part.rows("gflops"):
        intensity = part.one("arithmetic_intensity", **rate["labels"])
        if intensity:
            points.append(_Point(rate["labels"]["dtype"], intensity["value"], rate))
    return points


def _roofline(part: RecordPart, best: BestRates) -> Iterator[Item]:
    bandwidths = part.select("bandwidth")
    if bandwidths.empty:
        return
    bandwidth = frames.largest(bandwidths)
    yield f"Memory bandwidth is {quantity(bandwidth)} ({bandwidth['labels']['kernel']})."

    peaks = {peak["labels"]["dtype"]: peak for peak in part.rows("peak")}
    points = _roofline_points(part)
    # A dtype's ridge is the intensity at which the memory's sloping roof meets its flat one.
    ridges = {dtype: peak["value"] / bandwidth["value"] for dtype, peak in peaks.items()}
    intensities = [point.intensity for point in points] + list(ridges.values())

    def draw(axes: Any) -> None:
        slope_x = [min(intensities) / 3, max(ridges.values())]
        slope_y = [intensity * bandwidth["value"] for intensity in slope_x]
        axes.plot(slope_x, slope_y, color="black", linewidth=0.8)

        colours = plots.colours(best)
        for dtype in best:
            roof_x = [ridges[dtype], 2 * max(intensities)]
            axes.plot(roof_x, [peaks[dtype]["value"]] * 2, color=colours[dtype], linewidth=0.8)
            matmuls = [point for point in points if point.dtype == dtype]
            axes.errorbar(
                [point.intensity for point in matmuls],
                [point.rate["value"] for point in matmuls],
                plots.arms([point.rate for point in matmuls]),
                linestyle="none",
                label=dtype,
                elinewidth=0.7,
                **plots.marked(dtype),
            )
        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        axes.set(xlabel="Arithmetic intensity (FLOP/B)", ylabel="Speed (GFLOP/s)")
        axes.grid()
        plots.legend(axes)

    sources = " or ".join(sorted({peak["labels"]["source"] for peak in peaks.values()}))
    memory_bound = sum(point.intensity < ridges[point.dtype] for point in points)
    caption = (
        f"{memory_bound} of {len(points)} matmuls are memory-bound at the measured "
        f"{quantity(bandwidth, interval=False)}. Each flat roof is that dtype's {sources} rate."
    )
    yield Plot("roofline", caption, draw, title="Roofline of matmuls")
