"""A memory snapshot's analysis as findings, a timeline and tables."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError
from torchrig.features.profiler.memory import terminal
from torchrig.features.profiler.memory.analyze import analyse
from torchrig.features.profiler.memory.findings import Device, of_peak, size
from torchrig.report import style
from torchrig.report.document import Item, Plot, Section, Table
from torchrig.report.figures import plots


def sections(analysed: dict[str, Any]) -> list[Section]:
    pairs = [
        Section(
            f"Device {pair['device']} against {pair['file']}",
            items=[
                *pair["findings"],
                Table("The difference", *terminal.of_difference(pair), 1, True),
            ],
        )
        for pair in analysed["against"]
    ]
    return pairs + [
        Section(f"Device {found['device']}", alarms=found["warnings"], items=list(_items(found)))
        for found in analysed["devices"]
    ]


def of_artifact(file: Path, scope: str) -> Iterator[Item]:
    """A job's snapshot. `scope` says what ran, as in `training`."""
    try:
        devices = analyse(file, pictures=True)["devices"]
    except RigError as error:
        yield f"The memory snapshot of {scope} cannot be shown: {error}"
        return
    for found in devices:
        own = f"{scope}, on device {found['device']}" if len(devices) > 1 else scope
        for item in (*_items(found), *found["warnings"]):
            if isinstance(item, str):
                yield f"In {own}: {item}"
            elif isinstance(item, Plot):
                yield replace(item, name=f"{item.name}-{own}", title=f"{item.title} in {own}")
            else:
                yield replace(item, title=f"{item.title} in {own}")


def _items(found: Device) -> Iterator[str | Plot | Table]:
    yield from found["findings"]
    if found["events"] and found["peak_requested_bytes"]:
        yield _timeline(found)
    yield Table("Memory by source", *terminal.of_sources(found), 2, True)
    yield Table("Reserved against requested", *terminal.of_reserve(found), 1, True)


def _timeline(found: Device) -> Plot:
    picture, peak = found["pictures"], found["peak_requested_bytes"]
    divisor, unit = formatting.scale("B", [peak])
    layers, colours = dict(picture["sources"]), plots.colours(picture["sources"])
    if any(picture["others"]):
        layers["other lines"], colours["other lines"] = picture["others"], style.GREY

    def draw(axes: Any) -> None:
        moments = picture["moments"]
        heights = [[each / divisor for each in sizes] for sizes in layers.values()]
        axes.stackplot(moments, heights, labels=layers, colors=colours.values(), step="post", lw=0)
        reserved = [each / divisor for each in picture["reserved"]]
        axes.step(moments, reserved, "k--", where="post", linewidth=0.7, label="reserved")
        mark = {"markerfacecolor": "white", "clip_on": False, "label": f"peak, {size(peak)}"}
        axes.plot(found["peak_event"], peak / divisor, "kD", **mark)
        for moment in picture["failures"]:
            plots.mark_gap(axes, moment, "out of memory", style.RED)
        axes.set(xlabel="Allocator events", ylabel=f"Requested ({unit})", xlim=(0, found["events"]))
        plots.legend(axes)

    return Plot("memory-by-source", of_peak(found), draw, 3.2, "Memory by source", wide=True)
