"""The speed of expert parallelism, the load on each expert and rank, and what imbalance costs."""

from collections.abc import Iterator
from typing import Any

from torchrig.core.formatting import plain, quantity
from torchrig.core.record import Row
from torchrig.features.parallel.views import parallel
from torchrig.report import ranking
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("expert_load", "rank_load", "load_imbalance")


def view(part: RecordPart) -> Iterator[Item]:
    yield from parallel.speeds(part)
    for model in parallel.models(part):
        if imbalance := part.one("load_imbalance", model=model):
            yield (said := _imbalance(part, imbalance))
            yield _loads(part, imbalance["labels"], said)
    if rows := part.rows("load_imbalance") + part.rows("imbalance_wait"):
        yield row_tables.pivot("Imbalance, and the time that it adds to a step", rows, shown=True)
    yield from parallel.collectives(part)


def _imbalance(part: RecordPart, imbalance: Row) -> str:
    labels = imbalance["labels"]
    said = (
        f"In a layer of {labels['model']}, the fullest rank gets {plain(imbalance['value'])} times"
        " the mean number of tokens"
    )
    if wait := part.one("imbalance_wait", **labels):
        if wait["value"] > 0 and ranking.differs_from(wait, 0):
            said += f", which adds {quantity(wait)} to a step"
        else:
            said += ", which adds no clear time to a step"
    if part.table("Models", model=labels["model"])[0]["weights"].startswith("random"):
        return f"{said}. Its router is untrained, and a trained one may load them otherwise."
    return f"{said}."


def _loads(part: RecordPart, labels: dict[str, Any], caption: str) -> Plot:
    by_expert = [row["value"] for row in part.rows("expert_load", **labels)]
    by_rank = [row["value"] for row in part.rows("rank_load", **labels)]

    def draw(axes: Any) -> None:
        from matplotlib.ticker import MaxNLocator

        lower = axes.figure.add_subplot(grid := axes.figure.add_gridspec(2, 1)[1])
        axes.set_subplotspec(grid.get_gridspec()[0])
        colours = plots.colours(["Expert", "Rank"])
        for own, name, loads in ((axes, "Expert", by_expert), (lower, "Rank", by_rank)):
            own.bar(range(len(loads)), loads, color=colours[name])
            own.axhline(sum(loads) / len(loads), color="black", linewidth=0.7, linestyle="--")
            own.set(xlabel=name, ylabel="Tokens")
            own.xaxis.set_major_locator(MaxNLocator(8, integer=True))
            own.grid(axis="y")

    return Plot(
        parallel.plot_name(part, "load", labels["model"]),
        f"{caption} Bars are sums over one step's layers, and a dashed line is their mean.",
        draw,
        2.4,
        f"Load on each expert and rank: {labels['model']}",
    )
