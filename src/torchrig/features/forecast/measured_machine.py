"""A machine from the user's own `precision` and `collectives` records."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core.errors import RigError
from torchrig.core.record import Record, Row, doubt, read
from torchrig.features.forecast.fitted import EAGER, SOFTWARE, Link, MatmulRate
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.network import Network

RecordPath = str | os.PathLike[str]
_CPU_OPERATOR_S = 10e-6  # Python, autograd and the dispatcher, which run on the same core
CPU_CONSTANTS = SOFTWARE[EAGER]._replace(
    sustained_share_a100=1.0,
    sustained_share_h100=1.0,
    sustained_share_blackwell=1.0,
    attention_share_a100=0.5,
    attention_share_h100=0.5,
    attention_share_blackwell=0.5,
    host_operator_us=0.0,
    host_collective_us=0.0,
    host_routing_us=0.0,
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
    """Describe a machine. Each path is a record, or a study or results folder with records.

    The record of the experiment `precision` gives the device's rates, and those of `collectives`
    give its links. `domain` is the number of GPUs that NVLink joins.
    """
    records = read_records(paths)
    precision = _find_only_record(records, "precision", metric="arithmetic_intensity")
    if precision is None:
        raise RigError(f"No finished `precision` record is in {', '.join(map(str, paths))}.")
    on_one_node = [record for record in records if _count_nodes(record) == 1]
    collectives = _find_only_record(on_one_node, "collectives", metric="bus_bandwidth")
    used_records = [precision, collectives] if collectives else [precision]
    environment = precision["environment"]["parts"][0]
    is_gpu = environment["device"] != "cpu"

    per_node = per_node or (8 if is_gpu else gpus)
    network = Network(
        links=_read_links(collectives, environment) if collectives else {},
        per_node=per_node,
        domain=domain or per_node,
        node_gbps=node_gbps or 0.0,
        measured=rates_between_nodes(records),
    )
    is_network_known = node_gbps or network.measured
    if gpus > network.domain and not is_network_known:
        raise RigError(f"{gpus} GPUs need several nodes of {per_node}, so give `node_gbps`.")

    # A GPU rank has its device to itself, while CPU ranks share a node's cores and memory.
    sharing_ranks = 1 if is_gpu else min(gpus, per_node)
    rate_share = 1.0 if is_gpu else _share_of_cores(precision, used_records, sharing_ranks)
    matmul = _fit_matmul_rate(precision, dtype, rate_share)
    float8_matmul = None
    if not is_gpu:
        matmul = matmul._replace(launch_s=_CPU_OPERATOR_S)
    elif select_rows(precision, "time", dtype="float8"):
        float8_matmul = _fit_matmul_rate(precision, "float8", rate_share)

    hardware = environment["hardware"]
    name = hardware["name"] if is_gpu else f"{hardware['name']} (CPU ranks)"
    if not hardware["memory_bytes"]:
        raise RigError(f"The records do not say how much memory {name} has.")
    peak = select_rows(precision, "peak", dtype=dtype)[0]
    gb_per_s = max(row["value"] for row in select_rows(precision, "bandwidth"))
    return Machine(
        name=name,
        is_gpu=is_gpu,
        memory_bytes=hardware["memory_bytes"] / sharing_ranks,
        peak_flops=1e9 * rate_share * peak["value"],
        peak=peak.get("peak") or f"{peak['labels'].get('source', 'measured')} {dtype}",
        burst_matmul=matmul,
        burst_float8=float8_matmul,
        bytes_per_s=1e9 * rate_share * gb_per_s,
        network=network,
        warning=_first_warning(used_records),
        constants=SOFTWARE[EAGER] if is_gpu else CPU_CONSTANTS,
    )


def read_records(paths: Sequence[RecordPath]) -> list[Record]:
    return [read(file) for path in paths for file in _record_files(Path(path))]


def select_rows(record: Record, metric: str, **labels: Any) -> list[Row]:
    rows = [row for row in record["rows"] if row["metric"] == metric]
    return [row for row in rows if labels.items() <= row["labels"].items()]


def rates_between_nodes(records: list[Record]) -> dict[int, float]:
    """Return, by the number of nodes, one GPU's share of its node's all-reduce bus bandwidth.

    The rates are in bytes per second, at the largest message that was measured.
    """
    rates = {}
    for record in records:
        if record["status"] != "ok" or _count_nodes(record) == 1:
            continue
        nodes = _count_nodes(record)
        ranks = len(record["environment"]["parts"][-1]["ranks"])
        rows = select_rows(record, "bus_bandwidth", operation="all_reduce", ranks=ranks)
        if rows:
            largest = max(rows, key=lambda row: row["labels"]["bytes"])
            rates[nodes] = 1e9 * largest["value"] * nodes / ranks
    return rates


def _record_files(path: Path) -> list[Path]:
    """List the records at `path`. A sweep's records are included only if it sweeps `nodes`."""
    if not path.exists():
        raise RigError(f"records: there is no {path}.")
    if path.is_file():
        return [path]
    files = []
    for pattern in ("record.json", "*/record.json", "results/*/record.json"):
        files += sorted(path.glob(pattern))
    sweep_points = sorted([*path.glob("*/*/record.json"), *path.glob("results/*/*/record.json")])
    return files + [file for file in sweep_points if "nodes=" in file.parent.name]


def _count_nodes(record: Record) -> int:
    parts = record["environment"].get("parts") or [{}]
    hosts = {rank.get("host") for rank in parts[-1].get("ranks", [])}
    return max(1, len(hosts))


def _find_only_record(records: list[Record], experiment: str, metric: str) -> Record | None:
    """Find an experiment's one record by a metric that only it has, since entry names vary."""
    matches = [
        record for record in records if record["status"] == "ok" and select_rows(record, metric)
    ]
    if len(matches) > 1:
        names = ", ".join(record["name"] for record in matches)
        raise RigError(f"There are several `{experiment}` records ({names}). Name the file of one.")
    return matches[0] if matches else None


def _first_warning(records: list[Record]) -> str | None:
    for record in records:
        for row in record["rows"]:
            warning = doubt(row)
            if warning:
                return warning
    return None


def _share_of_cores(precision: Record, records: list[Record], ranks: int) -> float:
    """Return one CPU rank's threads, as a fraction of those that `precision` ran with."""
    cores = max(record["environment"]["threads"] for record in records)
    threads_per_rank = max(1, cores // ranks)
    return float(threads_per_rank / precision["environment"]["threads"])


def _fit_matmul_rate(precision: Record, dtype: str, rate_share: float) -> MatmulRate:
    """Fit time = 2 n^2 (n + idle depth) / rate + launch to the record's square matmuls.

    The fit is by least squares on the relative errors. If a coefficient comes out negative, or
    there are too few sizes, the fit is tried again with fewer terms.
    """
    rows = [row for row in select_rows(precision, "time", dtype=dtype) if "size" in row["labels"]]
    if not rows:
        raise RigError(f"The `precision` record has no {dtype}, which this precision computes in.")
    n = np.array([row["labels"]["size"] for row in rows], float)
    seconds = np.array([row["value"] for row in rows], float)

    # Divided by its measured time, the terms of each row should add up to 1.
    ones = np.ones_like(n)
    terms = np.stack([2 * n**3, 2 * n**2, ones], axis=1) / seconds[:, None]
    flops, depth, launch = range(3)  # the columns of `terms`
    for used_terms in ([flops, depth, launch], [flops, depth], [flops, launch], [flops]):
        coefficients = np.zeros(3)
        coefficients[used_terms] = np.linalg.lstsq(terms[:, used_terms], ones, rcond=None)[0]
        if len(used_terms) <= len(rows) and (coefficients[used_terms] > 0).all():
            break

    per_flop_s, per_element_s, launch_s = coefficients
    return MatmulRate(
        flops=rate_share / per_flop_s,
        idle_area=0,
        idle_depth=per_element_s / per_flop_s,
        launch_s=launch_s,
    )


def _read_links(collectives: Record, environment: Record) -> dict[str, dict[int, Link]]:
    """Read the links' latency and bandwidth, if they were measured on `environment`'s device."""
    measured_on = collectives["environment"]["parts"][-1]
    is_same_kind = measured_on["device"] == environment["device"]
    if not is_same_kind or measured_on["hardware"]["name"] != environment["hardware"]["name"]:
        return {}

    links: dict[str, dict[int, Link]] = {}
    for bandwidth in select_rows(collectives, "fitted_bus_bandwidth"):
        labels = bandwidth["labels"]
        (latency,) = select_rows(collectives, "fitted_latency", **labels)
        link = Link(latency_s=max(0.0, latency["value"]), bytes_per_s=1e9 * bandwidth["value"])
        links.setdefault(labels["operation"], {})[labels["ranks"]] = link
    return links
