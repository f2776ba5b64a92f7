"""Shows a memory snapshot's analysis as findings, a timeline and tables."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError
from torchrig.features.profiler.memory import terminal
from torchrig.features.profiler.memory.analyze import analyse
from torchrig.features.profiler.memory.findings import Device, describe_peak, format_bytes
from torchrig.report import style
from torchrig.report.document import Item, Plot, Section, Table
from torchrig.report.figures import plots


def sections(analysis: dict[str, Any]) -> list[Section]:
    comparisons = []
    for comparison in analysis["against"]:
        title = f"Device {comparison['device']} against {comparison['file']}"
        table = Table("The difference", *terminal.difference_grid(comparison), shown=True)
        comparisons.append(Section(title, items=[*comparison["findings"], table]))

    devices = [
        Section(f"Device {device['device']}", alarms=device["warnings"], items=list(_items(device)))
        for device in analysis["devices"]
    ]
    return comparisons + devices


def view_snapshot_file(file: Path, scope: str) -> Iterator[Item]:
    """Show a job's snapshot. `scope` says what ran, as in `training`."""
    try:
        devices = analyse(file, pictures=True)["devices"]
    except RigError as error:
        yield f"The memory snapshot of {scope} cannot be shown: {error}"
        return
    for device in devices:
        where = f"{scope}, on device {device['device']}" if len(devices) > 1 else scope
        for item in (*_items(device), *device["warnings"]):
            if isinstance(item, str):
                yield f"In {where}: {item}"
            elif isinstance(item, Plot):
                yield replace(item, name=f"{item.name}-{where}", title=f"{item.title} in {where}")
            else:
                yield replace(item, title=f"{item.title} in {where}")


def _items(device: Device) -> Iterator[str | Plot | Table]:
    yield from device["findings"]
    if device["events"] and device["peak_requested_bytes"]:
        yield _timeline(device)
    yield Table("Memory by source", *terminal.sources_grid(device), labels=2, shown=True)
    yield Table("Reserved against requested", *terminal.reserve_grid(device), shown=True)


def _timeline(device: Device) -> Plot:
    """Stack the largest sources' bytes over the allocator's events."""
    picture = device["pictures"]
    peak = device["peak_requested_bytes"]
    divisor, unit = formatting.scale("B", [peak])
    layers = dict(picture["sources"])
    colours = plots.colours(picture["sources"])
    if any(picture["others"]):
        layers["other lines"] = picture["others"]
        colours["other lines"] = style.GREY

    def in_unit(sizes: list[int]) -> list[float]:
        return [size / divisor for size in sizes]

    def draw(axes: Any) -> None:
        moments = picture["moments"]
        heights = [in_unit(sizes) for sizes in layers.values()]
        axes.stackplot(moments, heights, labels=layers, colors=colours.values(), step="post", lw=0)
        reserved = in_unit(picture["reserved"])
        axes.step(moments, reserved, "k--", where="post", linewidth=0.7, label="reserved")

        axes.plot(
            device["peak_event"],
            peak / divisor,
            "kD",
            markerfacecolor="white",
            clip_on=False,
            label=f"peak, {format_bytes(peak)}",
        )
        for moment in picture["failures"]:
            plots.mark_gap(axes, moment, "out of memory", style.RED)

        axes.set(xlabel="Allocator events", ylabel=f"Requested ({unit})")
        axes.set_xlim(0, device["events"])
        plots.legend(axes)

    caption = describe_peak(device)
    return Plot(
        "memory-by-source", caption, draw, height_in=3.2, title="Memory by source", wide=True
    )
