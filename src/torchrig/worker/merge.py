"""Joins what several ranks, repeats and device types found into one record.

A *launch* is one start of a job's ranks. A *part* is all the launches on one type of device. The
*versions* of a row or a check are those that several ranks or launches made with the same name and
labels. These functions may change the records that they are given.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torchrig.core import file_use, metrics, sources
from torchrig.core.record import (
    LISTS,
    ONLY_BASELINE,
    Check,
    Record,
    Row,
    free_name,
    number,
    row_key,
    warn,
)
from torchrig.worker import verdicts

# If the user has a label with the name of one that we add, ours gets this prefix.
_PREFIX = "process"


def merge_ranks(results: Sequence[Record]) -> Record:
    """Join the ranks of one launch.

    A number that all ranks agree on is kept once. Otherwise each rank's gets a `rank` label.
    """
    for kind in ("rows", "checks"):
        label_names = _label_names(results, kind)
        for result in results:
            _label_duplicates(result[kind], label_names)

    merged = _merge_common_fields(results)
    merged["rows"] = _merge_rows_of_ranks(results)
    merged["checks"] = verdicts.worst_of_each(_all_items(results, "checks"))
    merged["tables"] = _merge_tables_of_ranks(results)
    merged["params"] = next((result["params"] for result in results if result["params"]), {})

    # A rank that crashed as it started has no environment.
    environments = [result["environment"] for result in results if result["environment"]]
    places = [environment.pop("place") for environment in environments]
    shared = environments[0] if environments else {"hardware": {}}
    merged["environment"] = shared | {"ranks": sorted(places, key=lambda place: place["rank"])}
    return merged


def merge_repeats(results: Sequence[Record]) -> Record:
    """Join the launches of a job with `repeats`.

    Their samples are pooled, so that an interval covers the spread between processes. The tables
    are those of the first launch.
    """
    merged = _merge_common_fields(results)
    declared = metrics.describe(_all_items(results, "rows"), merged["metrics"])
    merged["metrics"] = {name: metric.stored() for name, metric in declared.items()}
    if len(results) > 1:
        merged["checks"] = [
            _worst_of_repeats(versions) for versions in _group_versions(results, "checks")
        ]
        merged["rows"] = [
            _pool_samples(versions, discrete=declared[versions[0]["metric"]].discrete)
            for versions in _group_versions(results, "rows")
        ]
    for row in merged["rows"]:
        metrics.cut_interval_at_zero(row, declared[row["metric"]])
        warn(row, metrics.impossibility(row))
    return merged


def merge_devices(parts_by_device: dict[str, Record]) -> Record:
    """Join the parts of a job that ran on two types of device, and say which each row is from."""
    parts = list(parts_by_device.values())
    if len(parts) == 1:
        return parts[0]

    label = free_name("device", _labels_and_columns(parts), _PREFIX)
    any_part_ran = any(part["status"] == "ok" and not _is_only_a_baseline(part) for part in parts)
    tables: dict[str, list[Any]] = defaultdict(list)
    for device, part in parts_by_device.items():
        _mark_with_device(part, label, device)
        for name, lines in part["tables"].items():
            tables[name] += [{label: device} | line for line in lines]
        # The job as a whole is not skipped if its other part has measured something.
        if part["status"] == "skipped" and any_part_ran:
            part["omitted"].append({"what": f"the part on {device}", "reason": part["reason"]})
            part |= {"status": "ok", "reason": None}

    merged = _merge_common_fields(parts)
    for kind in LISTS:
        merged[kind] = _all_items(parts, kind)
    merged["tables"] = dict(tables)
    return merged


def _is_only_a_baseline(part: Record) -> bool:
    """Say whether a parallel experiment had only one rank here, and so ran no strategy."""
    return any(omission["reason"] == ONLY_BASELINE for omission in part["omitted"])


def _mark_with_device(part: Record, label: str, device: str) -> None:
    part["environment"]["label"] = label
    for item in part["rows"] + part["checks"]:
        item["labels"] = {label: device} | item["labels"]
    for finding in part["findings"]:
        finding["text"] = f"On {device}: {finding['text']}"
    for omission in part["omitted"]:
        omission["what"] += f" on {device}"


def _merge_common_fields(results: Sequence[Record]) -> Record:
    """Return the first result, with the status, notes and dependencies of all of them."""
    merged = results[0] | _overall_status(results)
    for kind in ("findings", "omitted"):
        merged[kind] = _without_duplicates(_all_items(results, kind))
    for field in ("metrics", "sources", "roots"):
        merged[field] = {}
        for result in results:
            merged[field] |= result.get(field, {})
    for field in ("modules", "code", "searched", "globbed"):
        merged[field] = sorted(set(_all_items(results, field)))
    merged["opened"] = file_use.joined(result["opened"] for result in results if "opened" in result)
    return merged


def _overall_status(results: Sequence[Record]) -> dict[str, Any]:
    """Return the first status that is not `ok`, with its reason.

    If all are `ok`, but they loaded different versions of one file, the status is `crashed`.
    `refused` says that a crash was a RigError.
    """
    for result in results:
        if result["status"] != "ok":
            refused = result.get("refused", False)
            return {"status": result["status"], "reason": result["reason"], "refused": refused}

    digests: dict[str, str] = {}
    for result in results:
        for path, digest in result.get("sources", {}).items():
            if digests.setdefault(path, digest) != digest:
                reason = f"{Path(path).name} {sources.CHANGED_MEANWHILE}"
                return {"status": "crashed", "reason": reason, "refused": False}
    return {"status": "ok", "reason": None, "refused": False}


def _merge_rows_of_ranks(results: Sequence[Record]) -> list[Row]:
    versions: dict[str, dict[int, Row]] = defaultdict(dict)
    for result in results:
        for row in result["rows"]:
            rank = result["environment"]["place"]["rank"]
            versions[row_key(row)][rank] = row

    label_names = _label_names(results, "rows")
    rows = []
    for row_by_rank in versions.values():
        first = next(iter(row_by_rank.values()))
        values = {(row["value"], row.get("non_finite")) for row in row_by_rank.values()}
        if len(values) == 1:
            rows.append(first)
            continue
        label = free_name("rank", label_names[first["metric"]], _PREFIX)
        for rank, row in row_by_rank.items():
            row["labels"][label] = rank
            rows.append(row)
    return rows


def _merge_tables_of_ranks(results: Sequence[Record]) -> dict[str, list[Any]]:
    """Keep a table once if the ranks agree on it, and otherwise append each rank's lines."""
    tables = {}
    for name in _without_duplicates(_all_items(results, "tables")):
        versions = _without_duplicates(result["tables"].get(name, []) for result in results)
        tables[name] = list(chain.from_iterable(versions))
    return tables


def _worst_of_repeats(versions: list[Check]) -> Check:
    """Every process must pass a check, and every process must catch a control."""
    if versions[0]["control"]:
        return min(versions, key=verdicts.severity)
    return verdicts.worst(versions)


def _pool_samples(versions: list[Row], *, discrete: bool) -> Row:
    """Make one row of the versions that the repeats recorded. A plain value is one sample."""
    row = versions[0].copy()
    for warning in _all_items(versions, "warnings"):
        warn(row, warning)
    values = [version["value"] for version in versions]
    if None in values:  # None stands for NaN or an infinity
        row.update({"value": None, "low": None, "high": None, "samples": []})
        row.pop("non_finite", None)
        total = sum(map(number, versions))  # NaN, unless all infinities have one sign
        if math.isinf(total):
            row["non_finite"] = str(total)
        return row
    if not row["samples"] and len(set(values)) == 1:
        return row

    runs = [version["samples"] or [version["value"]] for version in versions]
    row["samples"] = list(chain.from_iterable(runs))
    row["runs"] = []
    for version, run in zip(versions, runs, strict=True):
        row["runs"] += version.get("runs", [len(run)])  # a launch may start processes of its own
    row.update(metrics.summarize(row["samples"], row["runs"], discrete=discrete))
    if "verdict" in row:
        row["verdict"] = metrics.verdict(row)
    return row


def _group_versions(results: Sequence[Record], kind: str) -> Iterable[list[Any]]:
    """Group the rows, or the checks, that have the same name and labels."""
    groups = defaultdict(list)
    for item in _all_items(results, kind):
        groups[row_key(item)].append(item)
    return groups.values()


def _label_names(results: Sequence[Record], kind: str) -> dict[str, set[str]]:
    """Return the names of the labels that each metric, or each check, has anywhere."""
    names: dict[str, set[str]] = defaultdict(set)
    for item in _all_items(results, kind):
        names[_name(item)].update(item["labels"])
    return names


def _labels_and_columns(parts: Sequence[Record]) -> set[str]:
    names: set[str] = set()
    for part in parts:
        for item in part["rows"] + part["checks"]:
            names.update(item["labels"])
        for line in chain.from_iterable(part["tables"].values()):
            names.update(line)
    return names


def _label_duplicates(items: list[Any], label_names: dict[str, set[str]]) -> None:
    """Add an `occurrence` label, since two rows must never share a name and labels."""
    totals = Counter(map(row_key, items))
    seen: Counter[str] = Counter()
    for item in items:
        key = row_key(item)
        if totals[key] > 1:
            seen[key] += 1
            label = free_name("occurrence", label_names[_name(item)], _PREFIX)
            item["labels"][label] = seen[key]


def _name(row_or_check: Mapping[str, Any]) -> str:
    return str(row_or_check["metric"] if "metric" in row_or_check else row_or_check["name"])


def _all_items(results: Iterable[Mapping[str, Any]], field: str) -> list[Any]:
    return [item for result in results for item in result.get(field, [])]


def _without_duplicates(items: Iterable[Any]) -> list[Any]:
    """Keep the first of equal items, which need not be hashable."""
    distinct: list[Any] = []
    for item in items:
        if item not in distinct:
            distinct.append(item)
    return distinct
