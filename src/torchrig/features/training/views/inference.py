"""Latency by batch, its tail, and a language model's first token and decoding."""

from collections.abc import Iterator

from torchrig.core.formatting import quantity
from torchrig.core.record import Row
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

# report/views.py reads these names, and says what each means.
IDENTIFIED_BY = ("time_p99", "time_to_first_token")


def view(part: RecordPart) -> Iterator[Item]:
    times = part.rows("time")
    if not times:
        return
    # Each model's rows are recorded from its smallest batch up.
    at_smallest_batch = [part.rows("time", model=name)[0] for name in part.values("model", "time")]
    headline = " ".join(_latency(part, row) for row in at_smallest_batch)
    yield headline

    sized = [row for row in times if "batch" in row["labels"]]
    if sized:
        yield _by_batch("latency", headline, sized, "Median latency")
    rows = times + part.rows("time_p99") + part.rows("throughput")
    yield row_tables.pivot("Latency: its median and its 99th percentile", rows, shown=True)
    yield from _decoding(part)


def _decoding(part: RecordPart) -> Iterator[Item]:
    decoding = part.select("tokens_per_s")
    if decoding.empty:
        return
    smallest = decoding["batch"].min()
    for rate in part.rows("tokens_per_s", batch=smallest):
        # The first token's row has the same labels, apart from `new`, the number of new tokens.
        labels = row_tables.without_label(rate, "new")["labels"]
        first = part.one("time_to_first_token", **labels)
        assert first is not None
        yield (
            f"After a prompt of {labels['prompt']} tokens at batch {smallest},"
            f" {labels['model']} gives its first token in {quantity(first)}, and then"
            f" {quantity(rate)}."
        )

    best = frames.largest(decoding)
    caption = (
        f"Greedy decoding with a cache, over the whole batch. {best['labels']['model']} reaches"
        f" {quantity(best)} at batch {best['labels']['batch']}."
    )
    yield _by_batch("decoding", caption, frames.rows_of(decoding), "Decoding speed")


def _latency(part: RecordPart, median: Row) -> str:
    labels = median["labels"]
    batch = f"At batch {labels['batch']}" if "batch" in labels else "On its own batch"
    text = f"{batch}, {labels['model']} answers in {quantity(median)}"
    tail = part.one("time_p99", **labels)
    if tail:
        text += f", and in {quantity(tail)} at the 99th percentile"
    return text + "."


def _by_batch(name: str, caption: str, rows: list[Row], axis: str) -> Plot:
    return plots.lines(
        name, caption, rows, "batch", lambda labels: labels["model"], axis, x_axis="Batch size"
    )
