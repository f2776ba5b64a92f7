"""Each tensor-parallel strategy's error against the dense model, its speed and its collectives."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from torchrig.core.formatting import plain
from torchrig.features.parallel.views import parallel
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import shortened
from torchrig.report.results.parts import RecordPart

IDENTIFIED_BY = ("NumPy identity",)


def view(part: RecordPart) -> Iterator[Item]:
    # The comparisons with the dense model, and their controls, are the checks that have a dtype.
    compared = [check for check in part.checks if "dtype" in check["labels"]]
    has_real_checks = any(not check["control"] for check in compared)
    if has_real_checks:
        checks = pd.DataFrame([check["labels"] | dict(check) for check in compared])
        checks["error"] = checks["error"].astype(float)
        verdict = _describe_errors(checks[~checks["control"]])
        yield verdict
        yield _plot_errors(checks, verdict)
    yield from parallel.speeds(part)
    yield from parallel.collectives_table(part)


def _describe_errors(checks: pd.DataFrame) -> str:
    failed = (~checks["passed"]).sum()
    if failed:
        return f"{failed} of {len(checks)} comparisons with the dense model fail."
    first_step = checks[~checks["name"].str.contains("after")]  # not "weights after 3 steps match"
    worst = first_step.groupby("dtype", sort=False)["error"].max()
    sizes = " and ".join(f"{plain(error, 2)} in {dtype}" for dtype, error in worst.items())
    return f"Every split matches the dense model: outputs and gradients are within {sizes}."


def _plot_errors(checks: pd.DataFrame, verdict: str) -> Plot:
    """Plot the worst error over its tolerance, for each split or control and each dtype."""
    # An error of zero has no place on a log axis.
    checks = checks[checks["error"] != 0].sort_values("control", kind="stable")
    splits = checks["model"] + ", " + checks["strategy"]
    # A line of the plot is named for its model and strategy, or for its control.
    checks["line"] = splits.mask(checks["control"], "control: " + checks["name"])
    checks["share"] = (checks["error"] / checks["tolerance"]).fillna(math.inf)
    worst = checks.pivot_table("share", index="line", columns="dtype", aggfunc="max", sort=False)

    def draw(axes: Any) -> None:
        for dtype in worst.columns:
            style = {"linestyle": "none", "markerfacecolor": "none", "markersize": 4.5}
            axes.plot(worst[dtype], range(len(worst)), label=dtype, **plots.marked(dtype), **style)
        for line, is_not_finite in enumerate((worst == math.inf).any(axis=1)):
            if is_not_finite:
                place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
                axes.text(1, line, "NaN or ∞", fontweight="bold", **place)
        axes.axvline(1, color="black", linewidth=0.7, linestyle="--")
        plots.log_axis(axes.xaxis)
        axes.set_yticks(range(len(worst)), shortened(list(worst.index), 34))
        axes.set(xlabel="Worst error / tolerance", ylim=(len(worst) - 0.4, -0.6))
        axes.grid()
        plots.legend(axes)

    return Plot(
        "errors",
        f"{verdict} A control is broken on purpose, and must lie right of the line.",
        draw,
        height_in=0.8 + 0.17 * len(worst),
        title=f"Error against the dense model: {', '.join(checks['model'].dropna().unique())}",
        names_subject=True,
    )
