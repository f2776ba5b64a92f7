"""Describes the hardware, software and statistics behind the results."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.metrics import RANGE, SEEDS
from torchrig.core.record import BUSY, IMPOSSIBLE, PARTIAL, UNDERCOUNTED, Record, Row, doubt
from torchrig.report.document import Table
from torchrig.report.results.records import Results, all_hardware, distinct, entry_name, is_forecast


def facts(record: Record) -> dict[str, str]:
    """Returns a job's hardware and software by name. It is empty for a job that never started."""
    environment = record["environment"]
    if "device" not in environment:
        return {}

    memory_bytes = environment.get("memory_bytes")
    image_id = environment.get("image_id")
    torchrig_version = [environment.get("torchrig"), _commit(environment, "torchrig_")]
    shown = {
        "hardware": "; ".join(all_hardware([record])),
        "CPU": environment.get("cpu"),
        "memory": f"{memory_bytes / 2**30:.0f} GiB" if memory_bytes else memory_bytes,
        "GPUs present": ", ".join(environment.get("gpus") or []) or "none",
        "driver": environment.get("driver"),
        "NCCL transport": _transports(environment),
        "runtime": environment.get("runtime"),
        "image": f"{environment.get('image')} ({image_id})" if image_id else None,
        "scheduler": "yes" if environment.get("scheduled") else None,
        "system": environment.get("os"),
        "Python": environment.get("python"),
        "PyTorch": environment.get("torch"),
        "CUDA": environment.get("cuda") if environment["device"] == "cuda" else None,
        "torchrig": " at ".join(part for part in torchrig_version if part),
        "study commit": _commit(environment, ""),
        "preset": ", ".join(distinct(part["preset"] for part in environment.get("parts", []))),
        "CPU allocator": "keeps freed memory" if keeps_freed_memory([record]) else None,
        "seed": environment.get("seed"),
        "processes per interval": _processes_per_interval(record),
        "variables": formatting.label_text(environment.get("variables") or {}),
    }
    return {name: str(value) for name, value in shown.items() if value not in (None, "")}


def _processes_per_interval(record: Record) -> str:
    """Says how many processes the job's intervals are taken over.

    They are counted in the rows, since an experiment may start processes of its own.
    """
    if "arm" in record or any(row.get("interval") == SEEDS for row in record["rows"]):
        return "one for each seed"
    counts = {_process_count(row) for row in record["rows"] if row.get("samples")}
    return " or ".join(map(str, sorted(counts)))


def _process_count(row: Row) -> int:
    return len(row["runs"]) if "runs" in row else 1


def keeps_freed_memory(records: Iterable[Record]) -> bool:
    """Whether any job was measured with the CPU's allocator set to keep freed memory."""
    parts = (part for record in records for part in record["environment"].get("parts", []))
    return any(part.get("keeps_freed_memory") and "forecast_for" not in part for part in parts)


def convolves_in_tf32(row: Row) -> bool:
    return "convolutions" in row.get("tf32", "")


def peak_sentences(rows: Sequence[Row]) -> list[str]:
    """Says which peak FLOP rates the MFUs among `rows` were divided by, if there are any MFUs."""
    peaks = distinct(row["peak"] for row in rows if "peak" in row and "mfu" in row["metric"])
    return [f"MFU is over the {' or the '.join(peaks)} peak."] if peaks else []


def doubt_sentences(kinds: Sequence[str]) -> list[str]:
    """Words a caption's doubts. A busy machine is left to `captions`, which names the hardware."""
    sentences = {
        IMPOSSIBLE: "A value here is impossible, and the report says why.",
        PARTIAL: "A value here covers only a part of the work, and the report says why.",
        UNDERCOUNTED: "A value here is undercounted, since some operators have no count of FLOPs.",
    }
    return [sentences[kind] for kind in kinds if kind in sentences]


def main_hardware(results: Results) -> str:
    """Returns the hardware that most jobs were measured on, which the page names at its top."""
    counts = Counter(name for record in measured(results) for name in all_hardware([record]))
    return max(counts, key=counts.__getitem__, default="")


def captions(
    text: str, rows: Sequence[Row], hardware: str, page_hardware: str, point: str = ""
) -> tuple[str, str]:
    """Adds the conditions of `rows` to a caption. Returns it for the paper and for the page.

    The paper's caption always names the hardware. The caption on the report's page names it only if
    it differs from `page_hardware`. `point` is the sweep's point, if there is one.
    """
    # Each condition is worded twice: to follow the hardware's name, and to stand alone.
    clause = f"On {hardware}"
    remarks = []
    if any(doubt(row, (BUSY,)) for row in rows):
        clause += ", which was busy with other work"
        remarks.append("The machine was busy with other work.")
    if any(map(convolves_in_tf32, rows)):
        clause += ", with any float32 convolutions in TF32"
        remarks.append("Any float32 convolutions ran in TF32.")
    if point:
        clause += f" with {point}"
        remarks.append(f"With {point}.")

    without_hardware = " ".join([text, *remarks])
    for_paper = f"{text} {clause}." if hardware else without_hardware
    for_page = without_hardware if hardware == page_hardware else for_paper
    return for_paper, for_page


def measured(results: Results) -> list[Record]:
    """Returns the records of the jobs that started, other than forecasts."""
    started = [record for record in results.records.values() if "device" in record["environment"]]
    return [record for record in started if not is_forecast(record)]


def values(records: Iterable[Record], name: str) -> list[str]:
    """Returns the distinct values that the fact `name` has among the records."""
    all_facts = map(facts, records)
    return distinct(job_facts[name] for job_facts in all_facts if name in job_facts)


def table(results: Results) -> Table:
    """Builds the set-up table. Where experiments differ, it lists which had each value."""
    # The entries that had each value, by the fact's name and then by the value.
    entries_with: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    started = set()
    for entry, jobs in results.entries().items():
        for record in jobs.values():
            for fact, value in facts(record).items():
                started.add(entry)
                if entry not in entries_with[fact][value]:
                    entries_with[fact][value].append(entry)

    body = []
    for fact, entries_by_value in entries_with.items():
        for value, entries in entries_by_value.items():
            body.append([fact, value, "all" if set(entries) == started else ", ".join(entries)])
    return Table("Set-up", ["Property", "Value", "Experiments"], body, labels=3)


def sentences(results: Results, *, mention_busy: bool = True) -> list[str]:
    """Says where and how the results were measured.

    The report's page turns `mention_busy` off, since it has its own warning about a busy machine.
    """
    measurements = {key: job for key, job in results.records.items() if not is_forecast(job)}
    texts = _describe_measurements(replace(results, records=measurements))

    busy = distinct(entry for entry, _, row in results.rows() if doubt(row, (BUSY,)))
    if busy and mention_busy:
        texts.append(
            f"The machine was busy with other work during parts of {', '.join(busy)}, so the "
            "figures that are marked busy may be far off."
        )

    forecasts = distinct(entry_name(key) for key in results.records if key not in measurements)
    if forecasts:
        texts.append(
            f"The figures of {', '.join(forecasts)} are forecasts, not measurements. Their ranges"
            " are from the forecast's errors on published runs."
        )
    return texts


def _describe_measurements(results: Results) -> list[str]:
    records = measured(results)
    if not records:
        return []

    hardware = " and ".join(all_hardware(records))
    versions = " and ".join(values(records, "PyTorch"))
    runtimes = " and ".join(distinct(map(_describe_runtime, records)))
    presets = " and ".join(values(records, "preset"))
    texts = [
        f"Measured on {hardware} with PyTorch {versions}, {runtimes}, with the {presets} "
        f"preset{_describe_dates(records)}."
    ]
    caveat = _cpu_caveat([record["environment"] for record in records])
    if caveat:
        texts.append(caveat)
    texts += _describe_statistics(results)

    in_tf32 = distinct(entry for entry, _, row in results.rows() if convolves_in_tf32(row))
    if in_tf32:
        texts.append(
            f"In {', '.join(in_tf32)}, float32 convolutions and RNNs were timed in TF32, which is"
            " PyTorch's default."
        )
    return texts


def _describe_runtime(record: Record) -> str:
    runtime = record["environment"].get("runtime")
    return "on the host, not in a container" if runtime == "host" else f"in a container ({runtime})"


def _describe_dates(records: list[Record]) -> str:
    days = sorted({record["started"][:10] for record in records if "started" in record})
    if not days:
        return ""
    return f", on {days[0]}" if len(days) == 1 else f", from {days[0]} to {days[-1]}"


def _cpu_caveat(environments: list[dict[str, Any]]) -> str | None:
    """Says which figures are a CPU's, so that no reader takes them for an accelerator's."""
    if all(environment["device"] == "cpu" for environment in environments):
        return "No GPU was used: every figure is a CPU's, and ranks are CPU processes."
    parts_by_job = [environment.get("parts", []) for environment in environments]
    if any(part["hardware"].get("runs_on") == "CPU" for parts in parts_by_job for part in parts):
        return "No accelerator was used: every figure is that of XLA on a CPU."
    if any(len(parts) > 1 for parts in parts_by_job):
        return (
            "There were fewer GPUs than ranks, so the multi-rank parts ran on CPU ranks, and"
            " say so."
        )
    return None


def _describe_statistics(results: Results) -> list[str]:
    """Says which statistic the values and their brackets are, for each entry."""
    entries_by_processes = defaultdict(list)
    over_seeds = []
    ranged_metrics = []
    for entry, _, row in results.rows():
        if row.get("samples") and "interval" not in row:
            entries_by_processes[_process_count(row)].append(entry)
        elif row.get("interval") == SEEDS:
            over_seeds.append(entry)
        elif row.get("interval") == RANGE:
            ranged_metrics.append(row["metric"])

    texts = []
    for processes, entries in sorted(entries_by_processes.items()):
        subject = "Figures"
        if len(entries_by_processes) > 1:
            subject = f"In {', '.join(distinct(entries))}, figures"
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
        texts.append(f"{subject} are {method}.")

    if over_seeds:
        texts.append(
            f"In {', '.join(distinct(over_seeds))}, figures are means over seeds, with 95% t "
            "intervals. Its arms were not timed in turns."
        )
    if ranged_metrics:
        metrics = ", ".join(distinct(ranged_metrics))
        texts.append(f"For {metrics}, brackets are the range of the values that were seen.")
    return texts


def _transports(environment: Record) -> str:
    ranks = [rank for part in environment.get("parts", []) for rank in part.get("ranks", [])]
    links = {link for rank in ranks for link in rank.get("transport", "").split(", ")}
    return ", ".join(sorted(links - {""}))


def _commit(environment: Record, prefix: str) -> str | None:
    """Names the study's commit, or with the prefix `torchrig_`, torchrig's own."""
    commit = environment.get(f"{prefix}commit")
    if not commit:
        return None
    edits = " with uncommitted edits" if environment.get(f"{prefix}dirty") else ""
    return f"{commit[:12]}{edits}"
