"""Speed by size, speed against error, and the roofline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.core.formatting import plain, quantity
from torchrig.core.record import Row
from torchrig.report import ranking
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.results.records import distinct
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("half the sum left out",)


def view(part: RecordPart) -> Iterator[Item]:
    for item in _items(part):
        yield replace(item, names_subject=True) if isinstance(item, Plot) else item


def _items(part: RecordPart) -> Iterator[Item]:
    if (rates := part.select("gflops")).empty:
        return
    best = {str(dtype): frames.largest(own) for dtype, own in rates.groupby("dtype", sort=False)}
    top, single = frames.largest(rates), best.get("float32")
    headline = f"{_lead(top, frames.rows_of(rates))} is {_named(top)}, at {quantity(top)}"
    if single and single is not top:
        headline += f"; float32 reaches {quantity(single)}"
    yield headline + "."
    if emulated := [
        row["dtype"] for row in part.table("Support", native=False) if row["dtype"] in best
    ]:
        yield f"This device has no instructions for {', '.join(emulated)}, which torch emulates."
    for dtype, row in best.items():
        if share := part.one("percent_of_peak", **row["labels"], source="datasheet"):
            yield f"{dtype} reaches {quantity(share)} of the datasheet's peak."
        if share := part.one("percent_of_peak", **row["labels"], source="stated"):
            yield f"{dtype} reaches {quantity(share)} of the peak that the config states."
    if square := [_in_shared_unit(row, best) for row in part.rows("gflops", shape=None)]:
        x_axis = "Side of the square matrices"
        yield plots.lines(
            "speed",
            f"{headline}.",
            square,
            "size",
            lambda r: r["dtype"],
            "Speed",
            x_axis=x_axis,
            title="Matmul speed by size",
        )
    if not (shaped := part.select("gflops", size=None)).empty:
        top = frames.largest(shaped)
        yield plots.bars(
            "shapes",
            f"{_lead(top, frames.rows_of(shaped))} is {_named(top)}.",
            [_in_shared_unit(row, best) for row in frames.rows_of(shaped)],
            lambda r: f"{r['shape']} {r['dtype']}",
            "Speed",
            colour=lambda r: r["dtype"],
            title="Matmul speed by M x N x K",
        )
    yield from _speed_against_error(part, best)
    yield from _roofline(part, best)
    rows = [_in_shared_unit(row, best) for row in part.rows("gflops")]
    rows += part.rows("relative_error")
    rows += [row_tables.without_label(row, "baseline") for row in part.rows("time_ratio")]
    sizes = distinct(map(_size, rows))
    rows.sort(key=lambda r: (sizes.index(_size(r)), list(best).index(r["labels"]["dtype"])))
    yield row_tables.pivot(
        "Speed, error against float64, and time relative to float32", rows, shown=True
    )


def _lead(top: Row, rates: list[Row]) -> str:
    if ranking.ties(top, rates):
        return "No matmul is clearly ahead of all the others. One of the best"
    return "The fastest matmul"


def _in_shared_unit(rate: Row, best: dict[str, Row]) -> Row:
    rate = rate.copy()
    if "int8" in best:
        rate["unit"] = "GFLOP/s; int8: GOP/s"
    return rate


def _named(row: Row) -> str:
    return f"{row['labels']['dtype']} of size {_size(row)}"


def _size(row: Row) -> int | str:
    size: int | str = row["labels"].get("size") or row["labels"]["shape"]
    return size


def _speed_against_error(part: RecordPart, best: dict[str, Row]) -> Iterator[Item]:
    errors = {
        d: e["value"]
        for d, row in best.items()
        if (e := part.one("relative_error", **row["labels"]))
    }
    if not errors:
        return

    def draw(axes: Any) -> None:
        for dtype, error in errors.items():
            style = {"linestyle": "none", "markersize": 5, "label": dtype, **plots.marked(dtype)}
            axes.errorbar(
                [max(error, 1e-16)], [best[dtype]["value"]], plots.arms([best[dtype]]), **style
            )
        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        axes.set(
            xlabel="Relative error against float64",
            ylabel="Best speed (GFLOP/s; int8: GOP/s)"
            if "int8" in best
            else "Best speed (GFLOP/s)",
        )
        axes.grid()
        plots.legend(axes)

    quickest = max(errors, key=lambda dtype: best[dtype]["value"])
    caption = f"The fastest, {quickest}, is off by {plain(errors[quickest], 2)}."
    if tied := ranking.ties(best[quickest], [best[dtype] for dtype in errors]):
        others = ", ".join(row["labels"]["dtype"] for row in tied)
        caption = (
            f"{quickest} is off by {plain(errors[quickest], 2)}. Its speed is not clearly apart"
            f" from that of {others}."
        )
    if min(errors.values()) < 1e-16:
        caption += " Errors under 1e-16 are drawn there."
    yield Plot("speed-against-error", caption, draw, title="Matmul speed against error")


def _roofline(part: RecordPart, best: dict[str, Row]) -> Iterator[Item]:
    if (measured := part.select("bandwidth")).empty:
        return
    memory, peaks = frames.largest(measured), {r["labels"]["dtype"]: r for r in part.rows("peak")}
    yield f"Memory bandwidth is {quantity(memory)} ({memory['labels']['kernel']})."
    points = {
        dtype: [
            (at["value"], r)
            for r in part.rows("gflops", dtype=dtype)
            if (at := part.one("arithmetic_intensity", **r["labels"]))
        ]
        for dtype in best
    }
    every = [x for own in points.values() for x, _ in own]
    ridges = {dtype: peak["value"] / memory["value"] for dtype, peak in peaks.items()}
    left, right = min(*every, *ridges.values()) / 3, 2 * max(*every, *ridges.values())

    def draw(axes: Any) -> None:
        palette, slope = plots.colours(best), [left, max(ridges.values())]
        axes.plot(slope, [x * memory["value"] for x in slope], color="black", linewidth=0.8)
        for dtype, own in points.items():
            axes.plot(
                [ridges[dtype], right],
                [peaks[dtype]["value"]] * 2,
                color=palette[dtype],
                linewidth=0.8,
            )
            rows = [row for _, row in own]
            style = {"linestyle": "none", "label": dtype, "elinewidth": 0.7, **plots.marked(dtype)}
            axes.errorbar(
                [x for x, _ in own], [r["value"] for r in rows], plots.arms(rows), **style
            )
        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        axes.set(xlabel="Arithmetic intensity (FLOP/B)", ylabel="Speed (GFLOP/s)")
        axes.grid()
        plots.legend(axes)

    roofs = " or ".join(sorted({peak["labels"]["source"] for peak in peaks.values()}))
    bound = sum(x < ridges[dtype] for dtype, own in points.items() for x, _ in own)
    caption = (
        f"{bound} of {len(every)} matmuls are memory-bound at the measured "
        f"{quantity(memory, interval=False)}. Each flat roof is that dtype's {roofs} rate."
    )
    yield Plot("roofline", caption, draw, title="Roofline of matmuls")
