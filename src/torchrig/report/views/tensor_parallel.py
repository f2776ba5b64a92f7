"""How close each split comes to the dense model, and what it sends."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torchrig.report import plots, tables
from torchrig.report.document import Item, Plot
from torchrig.report.numbers import plain
from torchrig.report.views import parallel
from torchrig.results.records import Part


def view(part: Part) -> Iterator[Item]:
    compared = [check for check in part.checks if "dtype" in check["labels"]]
    if real := [check for check in compared if not check["control"]]:
        worst = {
            dtype: max(
                c["error"] or 0
                for c in real
                if c["labels"]["dtype"] == dtype and "after" not in c["name"]
            )
            for dtype in dict.fromkeys(check["labels"]["dtype"] for check in real)
        }
        sizes = " and ".join(f"{plain(error, 2)} in {dtype}" for dtype, error in worst.items())
        failed = sum(not check["passed"] for check in real)
        said = (
            f"{failed} of {len(real)} comparisons with the dense model fail."
            if failed
            else f"Every split matches the dense model: outputs and gradients are within {sizes}."
        )
        yield said
        yield _errors(compared, said)
    yield from parallel.speeds(part)
    if sent := part.table("Collectives in one step, on rank 0"):
        yield tables.of_facts("Collectives in one step, beside theory", sent, shown=True)


def _errors(checks: list[dict[str, Any]], said: str) -> Plot:
    worst: dict[str, dict[str, float]] = defaultdict(dict)
    for check in sorted(checks, key=lambda check: check["control"]):
        labels = check["labels"]
        name = (
            f"control: {check['name']}"
            if check["control"]
            else f"{labels['model']}, {labels['strategy']}"
        )
        if check["error"]:
            share = check["error"] / check["tolerance"]
            worst[name][labels["dtype"]] = max(share, worst[name].get(labels["dtype"], 0))

    def draw(axes: Any) -> None:
        dtypes = plots.colours(dtype for shares in worst.values() for dtype in shares)
        for index, (dtype, colour) in enumerate(dtypes.items()):
            points = [
                (shares[dtype], y) for y, shares in enumerate(worst.values()) if dtype in shares
            ]
            axes.plot(
                *zip(*points, strict=True),
                plots.MARKERS[index],
                color=colour,
                label=dtype,
                markerfacecolor="none",
                markersize=4.5,
            )
        axes.axvline(1, color="black", linewidth=0.7, linestyle="--")
        plots.log_axis(axes.xaxis)
        axes.set_yticks(range(len(worst)), [plots.short(name, 34) for name in worst])
        axes.set(xlabel="Worst error over its tolerance", ylim=(len(worst) - 0.4, -0.6))
        axes.grid()
        plots.legend(axes)

    return Plot(
        "errors",
        f"{said} A control is broken on purpose, and must lie right of the line.",
        draw,
        0.8 + 0.17 * len(worst),
    )
