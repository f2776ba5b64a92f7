"""A profiler trace's analysis as findings, pictures and tables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.report import looks, numbers, plots
from torchrig.report.document import Plot, Section, Table, naming
from torchrig.report.lettering import shortened
from torchrig.traces import text
from torchrig.traces.findings import Analysis, duration

MOST_PICTURED = 16
_LANES = {"CPU operators": looks.GREY, "GPU compute": looks.BLUE, "GPU communication": looks.ORANGE}


def sections(analysed: dict[str, list[Any]]) -> list[Section]:
    slowest, found = {each["file"]: each["text"] for each in analysed["slowest_ranks"]}, []
    for index, each in enumerate(analysed["traces"]):
        section = Section(each["file"], where=text.heading(each), alarms=each["warnings"])
        section.items += [
            *each["findings"],
            *([slowest[each["file"]]] if each["file"] in slowest else []),
        ]
        for item in items(each):
            if isinstance(item, Table):
                section.items.append(item)
            elif index < MOST_PICTURED or each["file"] in slowest:
                caption = f"{item.caption} From {text.heading(each)}."
                section.items.append(naming(each["file"], replace(item, caption=caption)))
        found.append(section)
    if found:
        found[0].omitted += analysed["skipped"]
    return found


def items(found: Analysis) -> Iterator[Plot | Table]:
    if found["pictures"]["lanes"] and found["pictures"]["span_us"]:
        yield _timeline(found)
    if any(found["peak_memory_bytes"].values()):
        yield _memory(found)
    if facts := text.facts(found):
        yield Table(
            f"Figures of {found['file']}", ["figure", "value"], [*map(list, facts.items())], 2, True
        )
    if top := text.top(found):
        kernels = bool(found["top_kernels"])
        columns = (
            ["kernel", "launched by", "time", "calls"]
            if kernels
            else ["operator", "self time", "calls"]
        )
        body = [[name, *[origin] * kernels, time, calls] for time, calls, name, origin in top]
        yield Table(f"Top {columns[0]}s of {found['file']}", columns, body, 1 + kernels, True)
    if found["steps"]:
        body = [[step["name"], duration(step["time_us"])] for step in found["steps"]]
        yield Table(f"Steps of {found['file']}", ["step", "time"], body)


def _timeline(found: Analysis) -> Plot:
    picture = found["pictures"]
    divisor, unit = numbers.scale("s", [picture["span_us"] / 1e6])
    end, lanes = picture["span_us"] / 1e6 / divisor, picture["lanes"]

    def draw(axes: Any) -> None:
        for index, (name, shares) in enumerate(lanes.items()):
            edges = [end * i / len(shares) for i in range(len(shares) + 1)]
            heights = [0.8 * max(share, 0.05 * (share > 0)) - index for share in shares]
            axes.axhspan(-index, 0.8 - index, color="#f1f1f1", linewidth=0, zorder=0)
            axes.stairs(
                heights, edges, baseline=-index, fill=True, color=_LANES.get(name, looks.GREEN)
            )
        for step in found["steps"][:50]:
            at = (step["start_us"] - picture["origin_us"]) / 1e6 / divisor
            axes.axvline(at, color="black", linewidth=0.5, linestyle=":")
        names = [n.removeprefix("aten::").replace("_scaled_dot_product", "sdp") for n in lanes]
        axes.set_yticks([0.4 - i for i in range(len(lanes))], shortened(names, 20))
        axes.tick_params(axis="y", length=0)
        axes.set(xlim=(0, end), xlabel=f"Time ({unit})")

    marks = ", and dotted lines start steps" if found["steps"] else ""
    caption = f"{found['findings'][0]} Height is the busy share of each moment{marks}."
    return Plot("timeline", caption, draw, 0.6 + 0.26 * len(lanes), "Timeline")


def _memory(found: Analysis) -> Plot:
    peaks = found["peak_memory_bytes"]
    fullest = max(peaks, key=peaks.__getitem__)
    series = {
        name: points
        for name, points in found["pictures"]["memory"].items()
        if peaks[name] > peaks[fullest] / 100
    }
    size, size_unit = numbers.scale("B", [peaks[fullest]])
    time, time_unit = numbers.scale(
        "s", [max(points[-1][0] for points in found["pictures"]["memory"].values()) / 1e6]
    )

    def draw(axes: Any) -> None:
        for name, colour in plots.colours(series).items():
            moments, sizes = zip(*series[name], strict=True)
            axes.step(
                [m / 1e6 / time for m in moments],
                [s / size for s in sizes],
                where="post",
                color=colour,
                linewidth=0.7,
                label=name,
            )
        axes.set(xlabel=f"Time ({time_unit})", ylabel=f"Allocated ({size_unit})")
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        axes.grid()
        if series:
            plots.legend(axes)

    caveat = ""
    if fullest == "cpu":
        caveat = " A CPU's count leaves out what was allocated before profiling began."
    return Plot(
        "memory",
        f"Allocations on {fullest} peak at {numbers.amount(peaks[fullest], 'B')}.{caveat}",
        draw,
        1.9,
        "Memory over time",
    )
