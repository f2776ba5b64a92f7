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
    for model in parallel.models_by_size(part):
        imbalance = part.one("load_imbalance", model=model)
        if imbalance:
            finding = _describe_imbalance(part, imbalance)
            yield finding
            yield _plot_loads(part, imbalance["labels"], finding)

    rows = part.rows("load_imbalance") + part.rows("imbalance_wait")
    if rows:
        yield row_tables.pivot("Imbalance, and the time that it adds to a step", rows, shown=True)
    yield from parallel.collectives_table(part)


def _describe_imbalance(part: RecordPart, imbalance: Row) -> str:
    labels = imbalance["labels"]
    sentence = (
        f"In a layer of {labels['model']}, the fullest rank gets {plain(imbalance['value'])} times"
        " the mean number of tokens"
    )
    wait = part.one("imbalance_wait", **labels)
    if wait and wait["value"] > 0 and ranking.differs_from(wait, 0):
        sentence += f", which adds {quantity(wait)} to a step"
    elif wait:
        sentence += ", which adds no clear time to a step"

    weights = part.table("Models", model=labels["model"])[0]["weights"]
    if weights.startswith("random"):
        return f"{sentence}. Its router is untrained, and a trained one may load them otherwise."
    return f"{sentence}."


def _plot_loads(part: RecordPart, labels: dict[str, Any], caption: str) -> Plot:
    by_expert = [row["value"] for row in part.rows("expert_load", **labels)]
    by_rank = [row["value"] for row in part.rows("rank_load", **labels)]

    def draw(axes: Any) -> None:
        from matplotlib.ticker import MaxNLocator

        grid = axes.figure.add_gridspec(2, 1)
        axes.set_subplotspec(grid[0])
        lower_axes = axes.figure.add_subplot(grid[1])
        colours = plots.colours(["Expert", "Rank"])
        for panel, name, loads in ((axes, "Expert", by_expert), (lower_axes, "Rank", by_rank)):
            panel.bar(range(len(loads)), loads, color=colours[name])
            panel.axhline(sum(loads) / len(loads), color="black", linewidth=0.7, linestyle="--")
            panel.set(xlabel=name, ylabel="Tokens")
            panel.xaxis.set_major_locator(MaxNLocator(8, integer=True))
            panel.grid(axis="y")

    return Plot(
        parallel.plot_name(part, "load", labels["model"]),
        f"{caption} Bars are sums over one step's layers, and a dashed line is their mean.",
        draw,
        height_in=2.4,
        title=f"Load on each expert and rank: {labels['model']}",
    )
