"""Joins what several ranks, repeats and device types found into one record."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torchrig.core import file_use, metrics, sources
from torchrig.core.record import LISTS, Check, Record, Row, free_name, number, row_key, warn
from torchrig.worker import verdicts

OURS = "process"  # prefixes a label that we add, if the user has one of that name


def merge_ranks(results: Sequence[Record]) -> Record:
    """A number that all ranks agree on is kept once. Otherwise each rank's is labelled."""
    for kind in ("rows", "checks"):
        taken = _label_names(results, kind)
        for result in results:
            _label_duplicates(result[kind], taken)
    worst = verdicts.worst_of_each(check for result in results for check in result["checks"])
    known = [result["environment"] for result in results if result["environment"]]
    merged = _joined(results) | {
        "rows": _rows_of_ranks(results),
        "checks": worst,
        "tables": _tables_of_ranks(results),
        "params": next((result["params"] for result in results if result["params"]), {}),
    }
    places = sorted((each.pop("place") for each in known), key=lambda place: place["rank"])
    shared = known[0] if known else {"hardware": {}}
    return merged | {"environment": shared | {"ranks": places}}


def merge_repeats(results: Sequence[Record]) -> Record:
    """Intervals gain the spread between processes. Tables are the first process's."""
    merged = _joined(results)
    every_row = [row for result in results for row in result["rows"]]
    described = metrics.describe(every_row, merged["metrics"])
    merged["metrics"] = {name: metric.stored() for name, metric in described.items()}
    if len(results) > 1:
        merged["checks"] = [_worst_of_repeats(same) for same in _grouped(results, "checks")]
        merged["rows"] = [
            _pooled(same, discrete=described[same[0]["metric"]].discrete)
            for same in _grouped(results, "rows")
        ]
    for row in merged["rows"]:
        warn(row, metrics.impossibility(row))
    return merged


def merge_devices(results: dict[str, Record]) -> Record:
    """Where a job ran on two types of device, everything says which."""
    parts = list(results.values())
    if len(parts) == 1:
        return parts[0]
    label = free_name("device", _names_in_use(parts), OURS)
    any_ran = any(part["status"] == "ok" for part in parts)
    tables: dict[str, list[Any]] = defaultdict(list)
    for device, part in results.items():
        part["environment"]["label"] = label
        for item in part["rows"] + part["checks"]:
            item["labels"] = {label: device} | item["labels"]
        for item in part["findings"]:
            item["text"] = f"On {device}: {item['text']}"
        for item in part["omitted"]:
            item["what"] += f" on {device}"
        for name, lines in part["tables"].items():
            tables[name] += [{label: device} | line for line in lines]
        if part["status"] == "skipped" and any_ran:
            part["omitted"].append({"what": f"the part on {device}", "reason": part["reason"]})
            part |= {"status": "ok", "reason": None}
    lists = {key: [item for part in parts for item in part[key]] for key in LISTS}
    return _joined(parts) | lists | {"tables": dict(tables)}


def _rows_of_ranks(results: Sequence[Record]) -> list[Row]:
    versions: dict[str, dict[int, Row]] = defaultdict(dict)
    for result in results:
        for row in result["rows"]:
            versions[row_key(row)][result["environment"]["place"]["rank"]] = row
    taken, rows = _label_names(results, "rows"), []
    for by_rank in versions.values():
        first = next(iter(by_rank.values()))
        if all(_stated(row) == _stated(first) for row in by_rank.values()):
            rows.append(first)
            continue
        label = free_name("rank", taken[first["metric"]], OURS)
        for rank, row in by_rank.items():
            row["labels"][label] = rank
            rows.append(row)
    return rows


def _stated(row: Row) -> tuple[Any, str | None]:
    return row["value"], row.get("non_finite")


def _tables_of_ranks(results: Sequence[Record]) -> dict[str, list[Any]]:
    tables = {}
    for name in _unique(name for result in results for name in result["tables"]):
        versions = _unique(result["tables"].get(name, []) for result in results)
        tables[name] = [line for version in versions for line in version]
    return tables


def _joined(results: Sequence[Record]) -> Record:
    trouble = next((result for result in results if result["status"] != "ok"), results[0])
    if trouble["status"] == "ok" and (edited := _edited_meanwhile(results)):
        trouble = {"status": "crashed", "reason": f"{edited} {sources.CHANGED_MEANWHILE}"}
    return results[0] | {
        "status": trouble["status"],
        "reason": trouble["reason"],
        "refused": trouble.get("refused", False),
        "findings": _unique(item for result in results for item in result["findings"]),
        "omitted": _unique(item for result in results for item in result["omitted"]),
        "metrics": {k: v for result in results for k, v in result["metrics"].items()},
        "sources": {k: v for result in results for k, v in result.get("sources", {}).items()},
        "roots": {k: v for result in results for k, v in result.get("roots", {}).items()},
        **{
            key: sorted({name for result in results for name in result.get(key, [])})
            for key in ("modules", "code", "searched", "globbed")
        },
        "opened": file_use.joined(result["opened"] for result in results if "opened" in result),
    }


def _edited_meanwhile(results: Sequence[Record]) -> str | None:
    digests: dict[str, str] = {}
    for result in results:
        for path, digest in result.get("sources", {}).items():
            if digests.setdefault(path, digest) != digest:
                return Path(path).name
    return None


def _worst_of_repeats(same: list[Check]) -> Check:
    """Every process must pass a check, and every process must catch a control."""
    return min(same, key=verdicts.severity) if same[0]["control"] else verdicts.worst(same)


def _pooled(same: list[Row], *, discrete: bool) -> Row:
    row, values = same[0].copy(), [each["value"] for each in same]
    if None in values:
        total = sum(map(number, same))
        row.update({"value": None, "low": None, "high": None, "samples": []})
        row.pop("non_finite", None)
        if math.isinf(total):
            row["non_finite"] = str(total)
        return row
    if not row["samples"] and len(set(values)) == 1:
        return row
    runs = [each["samples"] or [each["value"]] for each in same]
    row["samples"] = [sample for run in runs for sample in run]
    row["runs"] = [len(run) for run in runs]
    row.update(metrics.summarize(row["samples"], row["runs"], discrete=discrete))
    if warnings := _unique(warning for each in same for warning in each.get("warnings", [])):
        row["warnings"] = warnings
    if "verdict" in row:
        row["verdict"] = metrics.verdict(row)
    return row


def _grouped(results: Sequence[Record], kind: str) -> Iterable[list[Any]]:
    groups = defaultdict(list)
    for result in results:
        for item in result[kind]:
            groups[row_key(item)].append(item)
    return groups.values()


def _label_names(results: Sequence[Record], kind: str) -> dict[str, set[str]]:
    """The user's labels of each metric, or of each check."""
    names: dict[str, set[str]] = defaultdict(set)
    for result in results:
        for item in result[kind]:
            names[_name(item)] |= item["labels"].keys()
    return names


def _names_in_use(parts: Sequence[Record]) -> set[str]:
    labels = [item["labels"] for part in parts for item in part["rows"] + part["checks"]]
    lines = [line for part in parts for table in part["tables"].values() for line in table]
    return {name for names in labels + lines for name in names}


def _label_duplicates(items: list[Any], taken: dict[str, set[str]]) -> None:
    """Add an `occurrence` label, since two rows must never share a name and labels."""
    totals, seen = Counter(map(row_key, items)), Counter[str]()
    for item in items:
        if totals[key := row_key(item)] > 1:
            seen[key] += 1
            item["labels"][free_name("occurrence", taken[_name(item)], OURS)] = seen[key]


def _name(item: dict[str, Any]) -> str:
    return str(item["metric"] if "metric" in item else item["name"])


def _unique(items: Iterable[Any]) -> list[Any]:
    kept: list[Any] = []
    for item in items:
        if item not in kept:
            kept.append(item)
    return kept
