"""One table of all the parallel strategies that a study ran.

It has a line for each layout, which is one model under one strategy, with its number of ranks and
its other sizes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import OUTCOMES, Record, Row
from torchrig.report import headers
from torchrig.report.document import Table
from torchrig.report.results.parts import RecordPart, parts_of
from torchrig.report.results.records import Results, matches
from torchrig.report.tables import row_tables

# A parallel job's record has the table OUTCOMES. Those of release 0.1.0 lack it, so they are
# recognised by the names of their experiments.
_PARALLEL = ("data_parallel", "model_parallel", "tensor_parallel")
_LAYOUT_LABELS = ("model", "strategy", "ranks", "micro_batches", "mesh", "sequence_length")
_TITLE = (
    "Strategies. A speed-up is paired with the same step on one rank: same autocast, same"
    " accumulation"
)
_COLUMNS = [
    "experiment",
    "model",
    "strategy",
    "ran on",
    "samples/s",
    "speed-up",
    "peak memory per rank",
    "communicated",
    "checks",
]
_LABEL_COLUMNS = 4  # from "experiment" to "ran on"
_NUMBER_COLUMNS = 4  # from "samples/s" to "communicated"


@dataclass(frozen=True)
class _Line:
    texts: list[str]  # one for each column after the experiment's
    rows: list[Row | None]  # the row behind each column of numbers


def table(results: Results, spelling: headers.Headers = headers.CURRENT) -> Table | None:
    """Builds the table, or returns None if the study ran no parallel experiment."""
    body = []
    lines = []
    for key, record in results.records.items():
        if OUTCOMES in record["tables"] or record.get("uses") in _PARALLEL:
            for line in _job_lines(record, results.folder / key):
                body.append([key, *line.texts])
                lines.append(line)
    if not lines:
        return None

    numbers = {}
    for index in range(_NUMBER_COLUMNS):
        column = [row_tables.in_unit(line.rows[index], divisor=1) for line in lines]
        numbers[_LABEL_COLUMNS + index] = column
    columns = [spelling.label(name) for name in _COLUMNS]
    return Table(_TITLE, columns, body, labels=_LABEL_COLUMNS, shown=True, numbers=numbers)


def name_of(labels: dict[str, Any]) -> str:
    """Names a strategy together with its layout, as in `gpipe, 4 micro-batches`."""
    name = str(labels["strategy"]).replace(", micro-batched", "")
    if (labels.get("micro_batches") or 1) > 1:
        name += f", {labels['micro_batches']} micro-batches"
    if labels.get("mesh"):
        name += f", {labels['mesh']}"
    if labels.get("sequence_length"):
        name += f", {labels['sequence_length']:,} tokens"
    return name


def _job_lines(record: Record, folder: Path) -> list[_Line]:
    try:
        return [line for part in parts_of(record, folder) for line in _part_lines(part)]
    except (KeyError, TypeError, AttributeError) as error:  # the report is still written
        texts = ["", f"Could not be drawn: {error!r}"]
        texts += [""] * (len(_COLUMNS) - 1 - len(texts))  # `table` fills the experiment's column
        return [_Line(texts, rows=[None] * _NUMBER_COLUMNS)]


def _part_lines(part: RecordPart) -> Iterator[_Line]:
    """Yields a line for each layout, even one that failed its checks and was not timed."""
    models = {model["model"] for model in part.table("Models")}
    # A model whose number of samples is unknown has no throughput, so its step time is shown.
    with_throughput = part.values("model", "throughput")
    times = [row for row in part.rows("time") if row["labels"].get("model") not in with_throughput]
    items: list[Any] = [*part.rows("throughput"), *times, *part.rows("peak_memory"), *part.checks]

    seen = []
    for item in items:
        layout = {name: item["labels"].get(name) for name in _LAYOUT_LABELS}
        is_whole_model = layout["model"] in models  # and not a single layer
        is_one_rank_strategy = layout["ranks"] == 1 and not _is_baseline(layout)
        belongs_in_table = layout["strategy"] and is_whole_model and not is_one_rank_strategy
        if not belongs_in_table or layout in seen:
            continue
        seen.append(layout)
        yield _layout_line(
            part, layout, item["labels"], counts_samples=layout["model"] in with_throughput
        )


def _layout_line(
    part: RecordPart, layout: dict[str, Any], labels: dict[str, Any], *, counts_samples: bool
) -> _Line:
    """Builds a layout's line. `labels` are those of its first row or check."""

    def prefer_strong_scaling(metric: str) -> Row | None:
        return part.one(metric, **layout, scaling="strong") or part.one(metric, **layout)

    throughput = prefer_strong_scaling("throughput")
    time = prefer_strong_scaling("time")
    if throughput:
        ran_on = throughput["resources"]
        speed_text = formatting.cell(throughput)
    elif time and not counts_samples:
        ran_on = time["resources"]
        speed_text = f"unknown; a step takes {formatting.quantity(time)}"
    else:
        ran_on = f"{layout['ranks']} {part.environment['device']} ranks"
        speed_text = "not timed"

    speedup = prefer_strong_scaling("speedup")
    speedup_text = formatting.cell(speedup) if speedup else ""
    if speedup and "baseline" in speedup["labels"]:
        speedup_text += f" against {speedup['labels']['baseline']}"

    sizes = [part.one("peak_memory", **layout), part.one("communicated", **layout)]
    size_texts = [formatting.quantity(size) if size else "" for size in sizes]

    checks = [check for check in part.checks if matches(check["labels"], layout)]
    checks_text = row_tables.tally(checks)
    if _is_baseline(layout):
        checks_text = "baseline"
    elif "checked_with" in labels:
        checks_text += f", with {labels['checked_with']}"

    texts = [layout["model"], name_of(layout), ran_on, speed_text, speedup_text]
    return _Line([*texts, *size_texts, checks_text], rows=[throughput, speedup, *sizes])


def _is_baseline(layout: dict[str, Any]) -> bool:
    return str(layout["strategy"]).startswith("single device")
