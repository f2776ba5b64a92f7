"""Plots one trace: its timeline, its memory over time, and its shapes on the roofline."""

from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting
from torchrig.core.flop_rules import short_name
from torchrig.features.profiler.traces.analysis import shapes
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.hardware import datasheets
from torchrig.report import style
from torchrig.report.document import Plot
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import shortened

# A timeline lane's colour, by the last word of its name.
_LANE_COLOURS = {"operators": style.GREY, "compute": style.BLUE, "communication": style.ORANGE}
_LANE_HEIGHT = 0.8  # lanes are 1 apart
_LEAST_VISIBLE_SHARE = 0.05
_MOST_STEP_MARKS = 50


def all_plots(analysis: Analysis) -> Iterator[Plot]:
    if analysis["pictures"]["lanes"] and analysis["pictures"]["span_us"]:
        yield _timeline(analysis)
    if any(analysis["peak_memory_bytes"].values()):
        yield _memory(analysis)

    with_roof = [line for line in shapes.all_lines(analysis) if line["roof_us"]]
    for gpu in dict.fromkeys(line["gpu"] for line in with_roof):
        yield _roofline(analysis, gpu, [line for line in with_roof if line["gpu"] == gpu])


def _timeline(analysis: Analysis) -> Plot:
    picture = analysis["pictures"]
    lanes = picture["lanes"]
    divisor, unit = formatting.scale("s", [picture["span_us"] / 1e6])
    end = picture["span_us"] / 1e6 / divisor

    def draw_lane(axes: Any, name: str, shares: list[float], bottom: int) -> None:
        edges = [end * index / len(shares) for index in range(len(shares) + 1)]
        visible_shares = [max(share, _LEAST_VISIBLE_SHARE) if share > 0 else 0 for share in shares]
        tops = [bottom + _LANE_HEIGHT * share for share in visible_shares]
        colour = _LANE_COLOURS.get(name.rpartition(" ")[2], style.GREEN)
        axes.axhspan(bottom, bottom + _LANE_HEIGHT, color="#f1f1f1", linewidth=0, zorder=0)
        axes.stairs(tops, edges, baseline=bottom, fill=True, color=colour)

    def draw(axes: Any) -> None:
        for index, (name, shares) in enumerate(lanes.items()):
            draw_lane(axes, name, shares, bottom=-index)
        for step in analysis["steps"][:_MOST_STEP_MARKS]:
            start = (step["start_us"] - picture["origin_us"]) / 1e6 / divisor
            axes.axvline(start, color="black", linewidth=0.5, linestyle=":")

        middles = [_LANE_HEIGHT / 2 - index for index in range(len(lanes))]
        axes.set_yticks(middles, shortened([short_name(name) for name in lanes], 20))
        axes.tick_params(axis="y", length=0)
        axes.set(xlim=(0, end), xlabel=f"Time ({unit})")

    finding = analysis["findings"][0]
    marks = ", and dotted lines start steps" if analysis["steps"] else ""
    caption = f"{finding} A lane's height is the share of time that it is busy{marks}."
    return Plot("timeline", caption, draw, height_in=0.6 + 0.26 * len(lanes), title="Timeline")


def _roofline(analysis: Analysis, gpu: str, lines: list[dict[str, Any]]) -> Plot:
    """Plot the shapes that ran on one model of GPU. `lines` come longest first."""
    tb_per_s = (datasheets.peak_gb_per_s(gpu) or 0) / 1e3
    longest_us = lines[0]["kernel_us"]
    dtype_by_peak = {line["peak_tflops"]: line["peak_dtype"] for line in lines}
    # The x axis covers every shape, and the corner of every roof.
    intensities = [_intensity(line) for line in lines]
    intensities += [peak / tb_per_s for peak in dtype_by_peak]
    left = min(intensities) / 2
    right = 3 * max(intensities)

    def draw(axes: Any) -> None:
        for peak, dtype in dtype_by_peak.items():
            xs = [left, peak / tb_per_s, right]
            ys = [left * tb_per_s, peak, peak]
            axes.plot(xs, ys, color="black", linewidth=0.7)
            axes.annotate(dtype, (right, peak), ha="right", va="bottom", fontsize=6)

        for kind, colour in plots.colours(shapes.LISTS.values()).items():
            points = [line for line in analysis[kind] if line in lines]
            if points:
                axes.scatter(
                    [_intensity(line) for line in points],
                    [line["tflops"] for line in points],
                    s=[6 + 50 * line["kernel_us"] / longest_us for line in points],
                    color=colour,
                    alpha=0.75,
                    linewidths=0,
                    label="matmuls" if kind == shapes.LISTS["matmul"] else kind,
                )

        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        axes.set_ylim(top=2.5 * max(dtype_by_peak))
        axes.set(xlabel="Arithmetic intensity (FLOP/B)", ylabel="Rate (TFLOP/s)")
        axes.grid()
        plots.legend(axes)

    worst = max(lines, key=lambda line: line["lost_us"])
    caption = (
        f"{shapes.title(worst)} loses the most against the datasheet of the {gpu}:"
        f" {formatting.duration(worst['lost_us'])}. A mark's area grows with its time."
    )
    return Plot("roofline", caption, draw, title="Roofline")


def _intensity(line: dict[str, Any]) -> float:
    return line["flops"] / line["bytes"]


def _memory(analysis: Analysis) -> Plot:
    peaks = analysis["peak_memory_bytes"]
    fullest = max(peaks, key=lambda device: peaks[device])
    all_curves = analysis["pictures"]["memory"]
    # A device with at most a hundredth of the fullest one's peak is not drawn.
    curves = {
        device: points
        for device, points in all_curves.items()
        if peaks[device] > peaks[fullest] / 100
    }
    end_us = max(points[-1][0] for points in all_curves.values())
    size_divisor, size_unit = formatting.scale("B", [peaks[fullest]])
    time_divisor, time_unit = formatting.scale("s", [end_us / 1e6])

    def draw(axes: Any) -> None:
        for device, colour in plots.colours(curves).items():
            times = [time_us / 1e6 / time_divisor for time_us, _ in curves[device]]
            sizes = [size / size_divisor for _, size in curves[device]]
            axes.step(times, sizes, where="post", color=colour, linewidth=0.7, label=device)
        axes.set(xlabel=f"Time ({time_unit})", ylabel=f"Allocated ({size_unit})")
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        axes.grid()
        if curves:
            plots.legend(axes)

    caption = f"Allocations on {fullest} peak at {formatting.amount(peaks[fullest], 'B')}."
    if fullest == "cpu":
        caption += " A CPU's count leaves out what was allocated before profiling began."
    return Plot("memory", caption, draw, height_in=1.9, title="Memory over time")
