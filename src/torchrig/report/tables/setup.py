"""Describes the hardware, software and statistics behind the results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchrig.core import formatting
from torchrig.core.metrics import RANGE, SEEDS
from torchrig.core.record import BUSY, Record, Row, doubt
from torchrig.report.document import Table
from torchrig.report.results.records import Results, all_hardware, distinct, is_forecast


def facts(found: Record) -> dict[str, str]:
    """Returns a job's hardware and software by name. It is empty for a job that never started."""
    given = found["environment"]
    if "device" not in given:
        return {}
    shown = {
        "hardware": "; ".join(all_hardware([found])),
        "CPU": given.get("cpu"),
        "memory": given.get("memory_bytes") and f"{given['memory_bytes'] / 2**30:.0f} GiB",
        "GPUs present": ", ".join(given.get("gpus") or []) or "none",
        "driver": given.get("driver"),
        "NCCL transport": _transports(given),
        "runtime": given.get("runtime"),
        "image": given.get("image_id") and f"{given.get('image')} ({given['image_id']})",
        "scheduler": "yes" if given.get("scheduled") else None,
        "system": given.get("os"),
        "Python": given.get("python"),
        "PyTorch": given.get("torch"),
        "CUDA": given.get("cuda") if given["device"] == "cuda" else None,
        "torchrig": " at ".join(filter(None, [given.get("torchrig"), _commit(given, "torchrig_")])),
        "study commit": _commit(given, ""),
        "preset": ", ".join(distinct(part["preset"] for part in given.get("parts", []))),
        "CPU allocator": "keeps freed memory" if keeps_freed_memory([found]) else None,
        "seed": given.get("seed"),
        "processes per interval": given.get("repeats"),
        "variables": formatting.label_text(given.get("variables") or {}),
    }
    return {name: str(value) for name, value in shown.items() if value not in (None, "")}


def keeps_freed_memory(records: Iterable[Record]) -> bool:
    parts = (part for found in records for part in found["environment"].get("parts", []))
    return any(part.get("keeps_freed_memory") and "forecast_for" not in part for part in parts)


def convolves_in_tf32(row: Row) -> bool:
    return "convolutions" in row.get("tf32", "")


def peak_sentences(rows: Sequence[Row]) -> list[str]:
    """Says which peaks the MFUs among `rows` are over, if there are any."""
    peaks = distinct(row["peak"] for row in rows if "peak" in row and "mfu" in row["metric"])
    return [f"MFU is over the {' or the '.join(peaks)} peak."] if peaks else []


def main_hardware(results: Results) -> str:
    """Returns the hardware that most jobs were measured on, which the page names at its top."""
    counts = Counter(name for found in measured(results) for name in all_hardware([found]))
    return max(counts, key=counts.__getitem__, default="")


def captions(
    text: str, rows: Sequence[Row], hardware: str, page_hardware: str, point: str = ""
) -> tuple[str, str]:
    """Adds the conditions of `rows` to a caption. Returns it for the paper and for the page.

    A paper's caption always names the hardware. The page's does only if it is not `page_hardware`.
    `point` is the sweep's point, if there is one.
    """
    clause, remarks = f"On {hardware}", []
    if any(doubt(row, (BUSY,)) for row in rows):
        clause += ", which was busy with other work"
        remarks.append("The machine was busy with other work.")
    if any(map(convolves_in_tf32, rows)):
        clause += ", with any float32 convolutions in TF32"
        remarks.append("Any float32 convolutions ran in TF32.")
    if point:
        clause += f" with {point}"
        remarks.append(f"With {point}.")
    short = " ".join([text, *remarks])
    full = f"{text} {clause}." if hardware else short
    return full, short if hardware == page_hardware else full


def measured(results: Results) -> list[Record]:
    started = (found for found in results.records.values() if "device" in found["environment"])
    return [found for found in started if not is_forecast(found)]


def values(records: Iterable[Record], name: str) -> list[str]:
    return distinct(value for found in records if (value := facts(found).get(name)))


def table(results: Results) -> Table:
    """Builds the set-up table. Where experiments differ, it lists which had each value."""
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    started = set()
    for name, jobs in results.entries().items():
        for pair in distinct(pair for found in jobs.values() for pair in facts(found).items()):
            users[pair[0]][pair[1]].append(name)
            started.add(name)
    body = [
        [fact, value, "all" if len(names) == len(started) else ", ".join(names)]
        for fact, versions in users.items()
        for value, names in versions.items()
    ]
    return Table("Set-up", ["Property", "Value", "Experiments"], body, 3)


def sentences(results: Results, *, mention_busy: bool = True) -> list[str]:
    """Says where and how the results were measured. The page has its own busy-machine warning."""
    real = {key: found for key, found in results.records.items() if not is_forecast(found)}
    said = _of_measurements(replace(results, records=real))
    busy = distinct(name for name, _, row in results.rows() if doubt(row, (BUSY,)))
    if busy and mention_busy:
        said.append(
            f"The machine was busy with other work during parts of {', '.join(busy)}, so the "
            "figures that are marked busy may be far off."
        )
    if names := distinct(key.partition("/")[0] for key in results.records if key not in real):
        said.append(
            f"The figures of {', '.join(names)} are forecasts, not measurements. Their ranges are"
            " from the forecast's errors on published runs."
        )
    return said


def _of_measurements(results: Results) -> list[str]:
    if not (records := measured(results)):
        return []
    environments = [found["environment"] for found in records]
    places = distinct(
        (
            "on the host, not in a container"
            if e.get("runtime") == "host"
            else f"in a container ({e.get('runtime')})"
        )
        for e in environments
    )
    days = sorted({found["started"][:10] for found in records if "started" in found})
    dates = ""
    if len(days) == 1:
        dates = f", on {days[0]}"
    elif days:
        dates = f", from {days[0]} to {days[-1]}"
    said = [
        f"Measured on {' and '.join(all_hardware(records))} with PyTorch "
        f"{' and '.join(values(records, 'PyTorch'))}, {' and '.join(places)}, with the "
        f"{' and '.join(values(records, 'preset'))} preset{dates}."
    ]
    if all(e["device"] == "cpu" for e in environments):
        said.append("No GPU was used: every figure is a CPU's, and ranks are CPU processes.")
    elif any(
        p["hardware"].get("runs_on") == "CPU" for e in environments for p in e.get("parts", [])
    ):
        said.append("No accelerator was used: every figure is that of XLA on a CPU.")
    elif any(len(e.get("parts", [])) > 1 for e in environments):
        said.append(
            "There were fewer GPUs than ranks, so the multi-rank parts ran on CPU ranks, and"
            " say so."
        )
    said += _methods(results)
    if rounded := distinct(name for name, _, row in results.rows() if convolves_in_tf32(row)):
        said.append(
            f"In {', '.join(rounded)}, float32 convolutions and RNNs were timed in TF32, which is"
            " PyTorch's default."
        )
    return said


def _methods(results: Results) -> list[str]:
    """Says which statistic the values and their brackets are, for each entry."""
    by_processes = defaultdict(list)
    for name, _, row in results.rows():
        if row.get("samples") and "interval" not in row:
            by_processes[len(row.get("runs", [0]))].append(name)
    said = []
    for processes, names in sorted(by_processes.items()):
        start = f"In {', '.join(distinct(names))}, figures" if len(by_processes) > 1 else "Figures"
        if processes == 1:
            method = (
                "medians, and brackets and error bars are 95% intervals over samples within a "
                "process"
            )
        else:
            method = (
                f"means of the medians of {processes} fresh processes (geometric, if positive), "
                "and brackets and error bars are 95% t intervals over those"
            )
        said.append(f"{start} are {method}.")
    if seeded := distinct(name for name, _, row in results.rows() if row.get("interval") == SEEDS):
        said.append(
            f"In {', '.join(seeded)}, figures are means over seeds, with 95% t intervals. Its arms "
            "were not timed in turns."
        )
    if ranged := distinct(
        row["metric"] for _, _, row in results.rows() if row.get("interval") == RANGE
    ):
        said.append(
            f"For {', '.join(ranged)}, brackets are the range of the values that were seen."
        )
    return said


def _transports(environment: Record) -> str:
    ranks = [rank for part in environment.get("parts", []) for rank in part.get("ranks", [])]
    links = {link for rank in ranks for link in rank.get("transport", "").split(", ")}
    return ", ".join(sorted(links - {""}))


def _commit(environment: Record, prefix: str) -> str | None:
    commit = environment.get(f"{prefix}commit")
    if not commit:
        return None
    return (
        f"{commit[:12]} with uncommitted edits"
        if environment.get(f"{prefix}dirty")
        else commit[:12]
    )
