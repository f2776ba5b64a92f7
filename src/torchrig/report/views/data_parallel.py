"""Throughput, scaling, memory beside the ZeRO formula, and the loss curve."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torchrig.report import plots, tables
from torchrig.report.document import Item, Plot
from torchrig.report.numbers import amount, quantity
from torchrig.report.views import parallel
from torchrig.results.records import Part


def view(part: Part) -> Iterator[Item]:
    yield from parallel.speeds(part)
    for model in parallel.models(part)[:1]:
        yield from _scaling(part, model)
        yield from _state(part, model)
    yield from _loss_curve(part)
    shown = part.rows("scaling_efficiency", scaling="strong") + part.rows(
        "scaling_efficiency", scaling="weak"
    )
    rows = [
        r
        | {
            "metric": f"{r['labels']['scaling']} scaling",
            "labels": {k: v for k, v in r["labels"].items() if k != "scaling"},
        }
        for r in shown
    ]
    if rows:
        yield tables.pivot(
            "Scaling efficiency, and time waiting on communication",
            rows + part.rows("communication_wait"),
            shown=True,
        )


def _scaling(part: Part, model: str) -> Iterator[Item]:
    for scaling, batch in (
        ("strong", "one batch shared out"),
        ("weak", "a whole batch on each rank"),
    ):
        if not (rows := part.rows("scaling_efficiency", model=model, scaling=scaling)):
            continue
        most = max(row["labels"]["ranks"] for row in rows)
        best = max((r for r in rows if r["labels"]["ranks"] == most), key=lambda row: row["value"])
        caption = (
            f"{scaling.capitalize()} scaling of {model} ({batch}), each strategy against its own"
            f" step on one rank. At {most} ranks {best['labels']['strategy']} is best, with"
            f" {quantity(best)}."
        )
        if len({row["labels"]["ranks"] for row in rows}) > 1:
            yield plots.lines(
                f"{scaling}-scaling",
                caption,
                rows,
                "ranks",
                lambda r: r["strategy"],
                "Efficiency",
                baseline=100,
            )
        else:
            yield plots.bars(
                f"{scaling}-scaling",
                caption,
                rows,
                parallel.strategy_name,
                "Efficiency",
                colour=lambda r: r["strategy"],
                baseline=100,
            )


def _state(part: Part, model: str) -> Iterator[Item]:
    totals: dict[str, dict[tuple[str, int], float]] = {}
    for metric in ("state_per_rank", "state_by_formula"):
        totals[metric] = defaultdict(float)
        for row in part.rows(metric, model=model):
            if row["labels"]["strategy"] in ("ddp", "zero1", "fsdp2"):
                totals[metric][row["labels"]["strategy"], row["labels"]["ranks"]] += row["value"]
    if measured := totals["state_per_rank"]:
        rows = [
            {"value": v, "unit": "B", "labels": {"strategy": s, "ranks": n}}
            for (s, n), v in measured.items()
        ]
        (name, ranks), least = min(measured.items(), key=lambda pair: pair[1])
        caption = (
            f"Parameters, gradients and Adam state of {model}. {name} on {ranks} ranks holds the"
            f" least, {amount(least, 'B')}."
        )
        marks = ("ZeRO formula", [totals["state_by_formula"][key] for key in measured])
        yield plots.bars(
            "state",
            caption,
            rows,
            parallel.strategy_name,
            "State per rank",
            colour=lambda r: r["strategy"],
            marks=marks,
        )


def _loss_curve(part: Part) -> Iterator[Item]:
    curves = defaultdict(list)
    for row in part.table("Loss curve"):
        if row["loss"]:
            curves[row["precision"], row["ranks"]].append((row["step"], row["loss"]))
    if not curves:
        return

    def draw(axes: Any) -> None:
        palette = plots.colours(precision.split()[0] for precision, _ in curves)
        for (precision, ranks), points in curves.items():
            style = (
                {
                    "linestyle": "none",
                    "marker": "o",
                    "markersize": 2,
                    "markevery": max(1, len(points) // 24),
                }
                if ranks > 1
                else {"linewidth": 0.8}
            )
            if precision == "float32":  # the curves should coincide, so the first is drawn wider
                style |= {"markersize": 4.5, "linewidth": 2.4}
            name = f"{precision}, {ranks} rank{'s' * (ranks > 1)}"
            axes.plot(
                *zip(*points, strict=True), color=palette[precision.split()[0]], label=name, **style
            )
        plots.log_axis(axes.yaxis)
        axes.set(xlabel="Step", ylabel="Cross-entropy loss")
        axes.grid()
        plots.legend(axes)

    ends = [points[-1][1] for points in curves.values()]
    first = next(iter(curves.values()))[0][1]
    yield Plot(
        "loss",
        f"An MLP trained from a DataLoader: the loss goes from {first:.3g} to between"
        f" {min(ends):.3g} and {max(ends):.3g}.",
        draw,
    )
