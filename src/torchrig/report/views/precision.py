"""Speed by size, speed against error, and the roofline."""

from collections.abc import Iterator
from typing import Any

from torchrig.record import Row
from torchrig.report import plots, tables
from torchrig.report.document import Item, Plot
from torchrig.report.numbers import plain, quantity
from torchrig.results.records import Part, distinct


def view(part: Part) -> Iterator[Item]:
    if not (rates := part.rows("gflops")):
        return
    best = {
        dtype: _fastest(part.rows("gflops", dtype=dtype))
        for dtype in part.values("dtype", "gflops")
    }
    top, single = _fastest(rates), best.get("float32")
    headline = f"The fastest product is {_named(top)}, at {quantity(top)}"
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
    unit: Row = {"unit": "GFLOP/s; int8: GOP/s"} if "int8" in best else {}
    if square := [row | unit for row in rates if "size" in row["labels"]]:
        caption = f"Matmul speed by size. {headline}."
        yield plots.lines(
            "speed",
            caption,
            square,
            "size",
            lambda r: r["dtype"],
            "Speed",
            x_axis="Side of the square matrices",
        )
    if shaped := [row | unit for row in rates if "shape" in row["labels"]]:
        caption = f"Matmul speed by M x N x K. The fastest of these is {_named(_fastest(shaped))}."
        yield plots.bars(
            "shapes",
            caption,
            shaped,
            lambda r: f"{r['shape']} {r['dtype']}",
            "Speed",
            colour=lambda r: r["dtype"],
        )
    yield from _speed_against_error(part, best)
    yield from _roofline(part, best)
    shown = [
        row | unit if row["metric"] == "gflops" else row
        for row in part.all_rows
        if row["metric"] in ("gflops", "relative_error", "time_ratio")
    ]
    unpaired = [
        r | {"labels": {k: v for k, v in r["labels"].items() if k != "baseline"}} for r in shown
    ]
    products = distinct(_product(row) for row in unpaired)
    unpaired.sort(key=lambda r: (products.index(_product(r)), [*best].index(r["labels"]["dtype"])))
    yield tables.pivot(
        "Speed, error against float64, and time over float32's", unpaired, shown=True
    )


def _fastest(rows: list[Row]) -> Row:
    return max(rows, key=lambda row: row["value"])


def _named(row: Row) -> str:
    return f"{row['labels']['dtype']} of size {_product(row)}"


def _product(row: Row) -> int | str:
    size: int | str = row["labels"].get("size") or row["labels"]["shape"]
    return size


def _speed_against_error(part: Part, best: dict[str, Row]) -> Iterator[Item]:
    errors = {
        d: e["value"]
        for d, row in best.items()
        if (e := part.one("relative_error", **row["labels"]))
    }
    if not errors:
        return

    def draw(axes: Any) -> None:
        palette = plots.colours(errors)
        for index, (dtype, error) in enumerate(errors.items()):
            style = {
                "color": palette[dtype],
                "fmt": plots.MARKERS[index],
                "markersize": 5,
                "label": dtype,
            }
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
    caption = (
        f"Speed against error. The fastest, {quickest}, is off by {plain(errors[quickest], 2)}."
    )
    yield Plot(
        "speed-against-error",
        caption + " Errors under 1e-16 are drawn there." * (min(errors.values()) < 1e-16),
        draw,
    )


def _roofline(part: Part, best: dict[str, Row]) -> Iterator[Item]:
    if not (measured := part.rows("bandwidth")):
        return
    memory, peaks = _fastest(measured), {r["labels"]["dtype"]: r for r in part.rows("peak")}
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
        for index, (dtype, own) in enumerate(points.items()):
            axes.plot(
                [ridges[dtype], right],
                [peaks[dtype]["value"]] * 2,
                color=palette[dtype],
                linewidth=0.8,
            )
            rows = [row for _, row in own]
            style = {
                "color": palette[dtype],
                "fmt": plots.MARKERS[index],
                "label": dtype,
                "elinewidth": 0.7,
            }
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
        f"Roofline: {bound} of {len(every)} products lie under the slope of the measured "
        f"{quantity(memory, interval=False)}. Each flat roof is that dtype's {roofs} rate."
    )
    yield Plot("roofline", caption, draw)
