"""A machine from the user's own `precision` and `collectives` records."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.core.record import Record, Row
from torchrig.features.forecast.fitted import EAGER, SOFTWARE, Link, MatmulRate
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.network import Network

RecordPath = str | os.PathLike[str]
_CPU_OPERATOR_S = 10e-6  # Python, autograd and the dispatcher, which run on the same core
_CPU = SOFTWARE[EAGER]._replace(
    **{f"sustained_share_{chip}": 1.0 for chip in ("a100", "h100", "blackwell")},
    **{f"attention_share_{chip}": 0.5 for chip in ("a100", "h100", "blackwell")},
    **dict.fromkeys(("host_operator_us", "host_collective_us", "host_routing_us"), 0.0),
    overlap_cost=1.0,  # the cores that compute also send
)


def from_records(
    paths: Sequence[RecordPath],
    dtype: str,
    gpus: int,
    per_node: int | None,
    node_gbps: float | None,
    domain: int | None = None,
) -> Machine:
    """Describe a machine. Each path is a record, or a study or results folder with records."""
    records = read_records(paths)
    precision = _only(records, "arithmetic_intensity", "precision")
    if precision is None:
        raise RigError(f"No finished `precision` record is in {', '.join(map(str, paths))}.")
    part = precision["environment"]["parts"][0]
    is_gpu, measured = part["device"] != "cpu", between_nodes(records)
    on_one_node = [found for found in records if _nodes(found) == 1]
    collectives = _only(on_one_node, "bus_bandwidth", "collectives")
    per_node = per_node or (8 if is_gpu else gpus)
    links = _links(collectives, part) if collectives else {}
    network = Network(links, per_node, domain or per_node, node_gbps or 0.0, measured)
    if gpus > network.domain and not (node_gbps or measured):
        raise RigError(f"{gpus} GPUs need several nodes of {per_node}, so give `node_gbps`.")
    share = 1.0 if is_gpu else _share_of_cores(precision, collectives, min(gpus, per_node))
    peak = rows_of(precision, "peak", dtype=dtype)[:1]
    matmul, has_float8 = (
        _fit_matmul_rate(precision, dtype, share),
        rows_of(precision, "time", dtype="float8"),
    )
    name = part["hardware"]["name"] + ("" if is_gpu else " (CPU ranks)")
    if not (memory_bytes := part["hardware"]["memory_bytes"]):
        raise RigError(f"The records do not say how much memory {name} has.")
    used = [row for found in (precision, collectives) if found for row in found["rows"]]
    return Machine(
        name=name,
        is_gpu=is_gpu,
        memory_bytes=memory_bytes if is_gpu else memory_bytes / min(gpus, per_node),
        peak_flops=1e9 * share * peak[0]["value"],
        peak=peak[0].get("peak") or f"{peak[0]['labels'].get('source', 'measured')} {dtype}",
        burst_matmul=matmul if is_gpu else matmul._replace(launch_s=_CPU_OPERATOR_S),
        burst_float8=_fit_matmul_rate(precision, "float8", share)
        if has_float8 and is_gpu
        else None,
        bytes_per_s=1e9 * share * max(row["value"] for row in rows_of(precision, "bandwidth")),
        network=network,
        warning=next(filter(None, map(record.doubt, used)), None),
        constants=SOFTWARE[EAGER] if is_gpu else _CPU,
    )


def read_records(paths: Sequence[RecordPath]) -> list[Record]:
    return [record.read(file) for path in paths for file in _files(Path(path))]


def between_nodes(records: list[Record]) -> dict[int, float]:
    """By the number of nodes, a GPU's share of its node's bus bandwidth at the largest message."""
    rates = {}
    for found in records:
        if found["status"] == "ok" and (nodes := _nodes(found)) > 1:
            ranks = len(found["environment"]["parts"][-1]["ranks"])
            if own := rows_of(found, "bus_bandwidth", operation="all_reduce", ranks=ranks):
                largest = max(own, key=lambda row: row["labels"]["bytes"])
                rates[nodes] = 1e9 * largest["value"] * nodes / ranks
    return rates


def _nodes(found: Record) -> int:
    parts = found["environment"].get("parts") or [{}]
    return max(1, len({rank.get("host") for rank in parts[-1].get("ranks", [])}))


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise RigError(f"records: there is no {path}.")
    if path.is_file():
        return [path]
    patterns = ("record.json", "*/record.json", "results/*/record.json")
    files = [file for pattern in patterns for file in sorted(path.glob(pattern))]
    swept = [*path.glob("*/*/record.json"), *path.glob("results/*/*/record.json")]
    return [*files, *(file for file in sorted(swept) if "nodes=" in file.parent.name)]


def _only(records: list[Record], metric: str, kind: str) -> Record | None:
    """Find an experiment's one record by a metric that only it has, since entry names vary."""
    own = [found for found in records if found["status"] == "ok" and rows_of(found, metric)]
    if len(own) > 1:
        names = ", ".join(found["name"] for found in own)
        raise RigError(f"There are several `{kind}` records ({names}). Name the file of one.")
    return own[0] if own else None


def rows_of(found: Record, metric: str, **labels: Any) -> list[Row]:
    rows = [row for row in found["rows"] if row["metric"] == metric]
    return [row for row in rows if labels.items() <= row["labels"].items()]


def _share_of_cores(precision: Record, collectives: Record | None, ranks: int) -> float:
    """Return one CPU rank's threads, as a fraction of those that `precision` ran with."""
    cores = max(found["environment"]["threads"] for found in (precision, collectives) if found)
    return float(max(1, cores // ranks) / precision["environment"]["threads"])


def _fit_matmul_rate(precision: Record, dtype: str, share: float) -> MatmulRate:
    """Fit launch + 2 n^2 (n + idle depth) / rate to the square matmuls, with no negative term."""
    times = [row for row in rows_of(precision, "time", dtype=dtype) if "size" in row["labels"]]
    if not times:
        raise RigError(f"The `precision` record has no {dtype}, which this precision computes in.")
    sides, seconds = np.array([(row["labels"]["size"], row["value"]) for row in times], float).T
    terms = np.stack([2 * sides**3, 2 * sides**2, np.ones_like(sides)], axis=1) / seconds[:, None]
    for used in ([0, 1, 2], [0, 1], [0, 2], [0]):
        weights = np.zeros(3)
        weights[used] = np.linalg.lstsq(terms[:, used], np.ones_like(sides), rcond=None)[0]
        if len(used) <= len(sides) and (weights[used] > 0).all():
            break
    per_flop_s, per_element_s, launch_s = weights
    return MatmulRate(share / per_flop_s, 0, per_element_s / per_flop_s, launch_s)


def _links(collectives: Record, part: Record) -> dict[str, dict[int, Link]]:
    """Read the links' latency and bandwidth, unless they were measured on another device."""
    own = collectives["environment"]["parts"][-1]
    if (own["device"], own["hardware"]["name"]) != (part["device"], part["hardware"]["name"]):
        return {}
    links: dict[str, dict[int, Link]] = {}
    for rate in rows_of(collectives, "fitted_bus_bandwidth"):
        (latency,) = rows_of(collectives, "fitted_latency", **rate["labels"])
        by_ranks = links.setdefault(rate["labels"]["operation"], {})
        by_ranks[rate["labels"]["ranks"]] = Link(max(0.0, latency["value"]), 1e9 * rate["value"])
    return links
