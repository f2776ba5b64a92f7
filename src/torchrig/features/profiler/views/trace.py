"""A profiler trace's analysis as findings, pictures and tables."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.flop_rules import short_name
from torchrig.core.formatting import duration, signed_duration
from torchrig.features.profiler.traces import terminal
from torchrig.features.profiler.traces.analysis import differences, shapes
from torchrig.features.profiler.traces.analysis.findings import Analysis, file_name
from torchrig.hardware import datasheets
from torchrig.report import style
from torchrig.report.document import Item, Plot, Section, Table, with_model_in_title
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import shortened

MOST_PICTURED = 16
# A timeline lane's colour, by the last word of its name.
_LANES = {"operators": style.GREY, "compute": style.BLUE, "communication": style.ORANGE}


def sections(analysed: dict[str, list[Any]]) -> list[Section]:
    slowest = {(each["file"], each["rank"]): each["text"] for each in analysed["slowest_ranks"]}
    traces = []
    for index, found in enumerate(analysed["traces"]):
        verdict = slowest.get((found["file"], found["rank"]))
        traces.append(_of_trace(found, verdict, pictured=index < MOST_PICTURED or bool(verdict)))
    if traces:
        traces[0].omitted += analysed["notes"] + analysed["skipped"]
    jobs = [
        Section(f"Collectives of {job['job']}", items=list(collectives(job)))
        for job in analysed["collectives"]
    ]
    every = [*map(_comparison, analysed["against"]), *traces, *jobs]
    if every:
        every[0].alarms = analysed["warnings"] + every[0].alarms
    return every


def _of_trace(found: Analysis, verdict: str | None, *, pictured: bool) -> Section:
    section = Section(file_name(found), where=terminal.heading(found), alarms=found["warnings"])
    section.items += found["findings"]
    if verdict:
        section.items.append(verdict)
    for item in items(found):
        if isinstance(item, Table):
            section.items.append(item)
        elif pictured:
            caption = f"{item.caption} From {terminal.heading(found)}."
            section.items.append(with_model_in_title(found["file"], replace(item, caption=caption)))
    return section


def collectives(job: dict[str, Any]) -> Iterator[Item]:
    yield job["text"]
    if job["kinds"]:
        yield Table("Collectives across the ranks", *terminal.of_collectives(job), 1, True)


def _comparison(pair: dict[str, Any]) -> Section:
    section = Section(pair["title"], items=list(pair["findings"]))
    section.items += location_tables(pair, "The difference", "Old", "New")
    if by_module := module_plot(pair, "Slower than the old run by"):
        section.items.append(by_module)
    if largest := pair["parts"][: terminal.MOST_LINES]:
        plot = plots.bars(
            "difference",
            " ".join(pair["findings"][:2]),
            [
                {"value": part["difference_us"] / 1e6, "unit": "s", "labels": part}
                for part in largest
            ],
            differences.title,
            "Slower than the old run by",
            title="The largest parts of a step's difference",
        )
        section.items.append(replace(plot, wide=True))
    for view, heading in (("parts", "by operator and shape"), ("kernels", "by kernel")):
        if pair[view]:
            grid = terminal.of_differences(pair[view], heading)
            section.items.append(Table(f"The difference, {heading}", *grid, 1, True))
    return section


def module_plot(pair: dict[str, Any], axis: str) -> Plot | None:
    if not (lines := pair["modules"][: terminal.MOST_LINES]):
        return None
    rows = [{"value": x["difference_us"] / 1e6, "unit": "s", "labels": x} for x in lines]
    caption = (
        f"The largest difference is in {lines[0]['name']}:"
        f" {signed_duration(lines[0]['difference_us'])} in a profiled step."
    )
    title = "A step's difference, by module"
    plot = plots.bars("modules", caption, rows, lambda x: x["name"], axis, title=title)
    return replace(plot, wide=True)


def location_tables(pair: dict[str, Any], title: str, old: str, new: str) -> list[Table]:
    return [
        Table(f"{title}, by {by}", *terminal.of_locations(pair, by, old, new), 1, True)
        for by in ("phase", "module")
        if pair[f"{by}s"]
    ]


def items(found: Analysis) -> Iterator[Plot | Table]:
    if found["pictures"]["lanes"] and found["pictures"]["span_us"]:
        yield _timeline(found)
    if any(found["peak_memory_bytes"].values()):
        yield _memory(found)
    placed = [line for line in shapes.every_line(found) if line["roof_us"]]
    for model in dict.fromkeys(line["gpu"] for line in placed):
        yield _roofline(found, model, [line for line in placed if line["gpu"] == model])
    if len(found["devices"]) > 1:
        yield Table(f"Devices of {found['file']}", *terminal.of_devices(found), 1, True)
    if found["phases"]:
        yield Table(f"Phases of {found['file']}", *terminal.of_phases(found), 1, True)
    if shapes.every_line(found):
        yield shapes_table(found)
    if facts := terminal.facts(found):
        yield Table(
            f"Summary of {found['file']}",
            ["Quantity", "Value"],
            [*map(list, facts.items())],
            2,
            True,
        )
    if top := terminal.top(found):
        yield _top_table(found, top)
    if found["steps"]:
        body = [[step["name"], duration(step["time_us"])] for step in found["steps"]]
        yield Table(f"Steps of {found['file']}", ["Step", "Time"], body)


def shapes_table(found: Analysis) -> Table:
    return Table(f"Heaviest shapes of {found['file']}", *terminal.of_shapes(found), 2, True)


def _top_table(found: Analysis, top: list[tuple[str, str, str, str]]) -> Table:
    if not found["top_kernels"]:
        body = [[name, time, calls] for time, calls, name, _ in top]
        headings = ["Operator", "Self time", "Calls"]
        return Table(f"Top operators of {found['file']}", headings, body, 1, True)
    body = [[name, origin, time, calls] for time, calls, name, origin in top]
    headings = ["Kernel", "Launched by", "Time", "Calls"]
    return Table(f"Top kernels of {found['file']}", headings, body, 2, True)


def _timeline(found: Analysis) -> Plot:
    picture = found["pictures"]
    divisor, unit = formatting.scale("s", [picture["span_us"] / 1e6])
    end, lanes = picture["span_us"] / 1e6 / divisor, picture["lanes"]

    def draw(axes: Any) -> None:
        for index, (name, shares) in enumerate(lanes.items()):
            edges = [end * i / len(shares) for i in range(len(shares) + 1)]
            heights = [0.8 * max(share, 0.05 * (share > 0)) - index for share in shares]
            axes.axhspan(-index, 0.8 - index, color="#f1f1f1", linewidth=0, zorder=0)
            axes.stairs(
                heights,
                edges,
                baseline=-index,
                fill=True,
                color=_LANES.get(name.rpartition(" ")[2], style.GREEN),
            )
        for step in found["steps"][:50]:
            at = (step["start_us"] - picture["origin_us"]) / 1e6 / divisor
            axes.axvline(at, color="black", linewidth=0.5, linestyle=":")
        names = [short_name(name) for name in lanes]
        axes.set_yticks([0.4 - i for i in range(len(lanes))], shortened(names, 20))
        axes.tick_params(axis="y", length=0)
        axes.set(xlim=(0, end), xlabel=f"Time ({unit})")

    marks = ", and dotted lines start steps" if found["steps"] else ""
    caption = f"{found['findings'][0]} A lane's height is the share of time that it is busy{marks}."
    return Plot("timeline", caption, draw, 0.6 + 0.26 * len(lanes), "Timeline")


def _roofline(found: Analysis, name: str, lines: list[dict[str, Any]]) -> Plot:
    tb_per_s, most_us = (datasheets.peak_gb_per_s(name) or 0) / 1e3, lines[0]["kernel_us"]
    peaks = {line["peak_tflops"]: line["peak_dtype"] for line in lines}
    reached = [line["flops"] / line["bytes"] for line in lines] + [p / tb_per_s for p in peaks]
    left, right = min(reached) / 2, 3 * max(reached)

    def draw(axes: Any) -> None:
        for peak, dtype in peaks.items():
            xs, ys = [left, peak / tb_per_s, right], [left * tb_per_s, peak, peak]
            axes.plot(xs, ys, color="black", linewidth=0.7)
            axes.annotate(dtype, (right, peak), ha="right", va="bottom", fontsize=6)
        for kind, colour in plots.colours(shapes.LISTS.values()).items():
            if own := [line for line in found[kind] if line in lines]:
                label = "matmuls" if kind == shapes.LISTS["matmul"] else kind
                sizes = [6 + 50 * line["kernel_us"] / most_us for line in own]
                places = zip(*((e["flops"] / e["bytes"], e["tflops"]) for e in own), strict=True)
                axes.scatter(*places, sizes, color=colour, alpha=0.75, linewidths=0, label=label)
        plots.log_axis(axes.xaxis)
        plots.log_axis(axes.yaxis)
        axes.set_ylim(top=2.5 * max(peaks))
        axes.set(xlabel="Arithmetic intensity (FLOP/B)", ylabel="Rate (TFLOP/s)")
        axes.grid()
        plots.legend(axes)

    worst = max(lines, key=lambda line: line["lost_us"])
    caption = (
        f"{shapes.title(worst)} loses the most against the datasheet of the {name}:"
        f" {duration(worst['lost_us'])}. A mark's area grows with its time."
    )
    return Plot("roofline", caption, draw, title="Roofline")


def _memory(found: Analysis) -> Plot:
    peaks = found["peak_memory_bytes"]
    fullest = max(peaks, key=peaks.__getitem__)
    series = {
        name: points
        for name, points in found["pictures"]["memory"].items()
        if peaks[name] > peaks[fullest] / 100
    }
    size, size_unit = formatting.scale("B", [peaks[fullest]])
    time, time_unit = formatting.scale(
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
        f"Allocations on {fullest} peak at {formatting.amount(peaks[fullest], 'B')}.{caveat}",
        draw,
        1.9,
        "Memory over time",
    )
