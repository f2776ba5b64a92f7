"""One table of all the parallel strategies that a study ran."""

from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import OUTCOMES
from torchrig.report import headers
from torchrig.report.document import Table
from torchrig.report.results.parts import RecordPart, parts_of
from torchrig.report.results.records import Results, matches
from torchrig.report.tables import row_tables

# Records of release 0.1.0 have no table of outcomes, so they are recognised by these names.
_PARALLEL = ("data_parallel", "model_parallel", "tensor_parallel")
_OF_A_LAYOUT = ("model", "strategy", "ranks", "micro_batches", "mesh", "sequence_length")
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


def table(results: Results, spelling: headers.Headers = headers.CURRENT) -> Table | None:
    body, figures = [], []
    for key, found in results.records.items():
        if OUTCOMES in found["tables"] or found.get("uses") in _PARALLEL:
            try:
                parts = parts_of(found, results.folder / key)
                lines = [pair for part in parts for pair in _lines(part)]
                body += [[key, *line] for line, _ in lines]
                figures += [rows for _, rows in lines]
            except (KeyError, TypeError, AttributeError) as error:  # the report is still written
                line = [key, "", f"Could not be drawn: {error!r}"]
                body.append(line + [""] * (len(_COLUMNS) - len(line)))
                figures.append([None] * 4)
    plain = {
        4 + at: [rows[at] and row_tables.in_unit(rows[at], 1) for rows in figures]
        for at in range(4)
    }
    return Table(_TITLE, [*map(spelling.label, _COLUMNS)], body, 4, True, plain) if body else None


def name_of(labels: dict[str, Any]) -> str:
    name = str(labels["strategy"]).replace(", micro-batched", "")
    if (labels.get("micro_batches") or 1) > 1:
        name += f", {labels['micro_batches']} micro-batches"
    if labels.get("mesh"):
        name += f", {labels['mesh']}"
    if labels.get("sequence_length"):
        name += f", {labels['sequence_length']:,} tokens"
    return name


def _lines(part: RecordPart) -> Iterator[tuple[list[str], list[Any]]]:
    """Yields a line for each strategy, even one that failed its checks and was not timed."""
    seen = []
    with_rates = part.values("model", "throughput")  # the samples of any other model are unknown
    times = [row for row in part.rows("time") if row["labels"].get("model") not in with_rates]
    items: list[Any] = [*part.rows("throughput"), *times, *part.rows("peak_memory"), *part.checks]
    for item in items:
        own = {k: item["labels"].get(k) for k in _OF_A_LAYOUT}
        baseline = str(own["strategy"]).startswith("single device")
        is_part = own["model"] not in {model["model"] for model in part.table("Models")}
        if own in seen or is_part or not own["strategy"] or (own["ranks"] == 1 and not baseline):
            continue
        seen.append(own)
        rate, speedup, time = (
            part.one(metric, **own, scaling="strong") or part.one(metric, **own)
            for metric in ("throughput", "speedup", "time")
        )
        sizes = [part.one(metric, **own) for metric in ("peak_memory", "communicated")]
        checks = [check for check in part.checks if matches(check["labels"], own)]
        if rate:
            where, speed = rate["resources"], formatting.cell(rate)
        elif time and own["model"] not in with_rates:
            where, speed = time["resources"], f"unknown; a step takes {formatting.quantity(time)}"
        else:
            where, speed = f"{own['ranks']} {part.environment['device']} ranks", "not timed"
        gain, verdict = formatting.cell(speedup) if speedup else "", row_tables.tally(checks)
        if speedup and "baseline" in speedup["labels"]:
            gain += f" against {speedup['labels']['baseline']}"
        if "checked_with" in item["labels"]:
            verdict += f", with {item['labels']['checked_with']}"
        line = [
            own["model"],
            name_of(own),
            where,
            speed,
            gain,
            *(formatting.quantity(size) if size else "" for size in sizes),
            "baseline" if baseline else verdict,
        ]
        yield line, [rate, speedup, *sizes]
