"""Reads the SQLite export of Nsight Systems: a device's work, its launches, and NVTX ranges."""

import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from torchrig.core.record import MODULE
from torchrig.features.profiler.traces.event_model import Trace
from torchrig.features.profiler.traces.operator_inputs import Inputs
from torchrig.features.profiler.traces.readers.trace_files import NotATraceError, TraceError

_KERNELS, _COPIES, _FILLS, _GRAPHS, _LAUNCHES = (
    f"CUPTI_ACTIVITY_KIND_{kind}"
    for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE", "RUNTIME")
)
_RANGES, _GPUS, _ORDINALS = "NVTX_EVENTS", "TARGET_INFO_GPU", "TARGET_INFO_CUDA_DEVICE"
_WORK = ("start", "end", "deviceId", "globalPid", "correlationId")
# All that is ever read. An export also has the run's environment variables, with their secrets.
_COLUMNS = {
    _KERNELS: (*_WORK, "demangledName", "shortName", "name"),
    _COPIES: (*_WORK, "copyKind"),
    _FILLS: _WORK,
    _GRAPHS: _WORK,
    _LAUNCHES: ("start", "end", "globalTid", "correlationId", "nameId"),
    _RANGES: ("start", "end", "globalTid", "eventType", "text", "textId"),
    _GPUS: ("id", "name", "smCount"),
    _ORDINALS: ("pid", "cudaId", "gpuId"),
}
_STRING_IDS = {"demangledName", "shortName", "name", "nameId", "textId"}
_RANGE_TYPES = (59, 60, 70, 71, None)  # push and pop, or start and end, from NVTX or from NVTXT
_DIRECTIONS = {1: " HtoD", 2: " DtoH", 8: " DtoD", 10: " PtoP"}
_ID_BITS = 24  # a globalTid ends in that many of the process id, and then of the thread id
_OPERATOR = re.compile(r"\w+::[\w:]+$|autograd::engine::|nccl(:|[A-Z])|record_param_comms")
_FROM_TORCH = re.compile(r", (?:seq|op_id|sizes|input_op_ids) = ")  # as emit_nvtx appends them
_SEQUENCE, _SIZES = re.compile(r", seq = (\d+)"), re.compile(r", sizes = (\[[\[\]\d, ]*\])")


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read(path: Path) -> Trace:
    trace = Trace({}, Counter())
    with _opened(path) as export:
        if not export.tables & {_KERNELS, _COPIES, _FILLS, _GRAPHS, _LAUNCHES, _RANGES}:
            raise NotATraceError(
                "is an SQLite database with no CUDA or NVTX events. Record with"
                " `nsys profile --trace cuda,nvtx`."
            )
        _add_work(trace, export)
        _add_launches(trace, export)
        _add_ranges(trace, export)
    return trace


def copy_events(source: Path, target: Path, rewrite: Callable[[str], str]) -> None:
    """Copies only the columns that are read and the strings that they use, each text rewritten."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _opened(source) as export, closing(sqlite3.connect(target)) as copy, copy:
        used: set[Any] = set()
        for table in sorted(export.tables & _COLUMNS.keys()):
            columns = _COLUMNS[table]
            copy.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            for row in export.rows(table):
                if table != _GPUS:
                    used.update(v for c, v in zip(columns, row, strict=True) if c in _STRING_IDS)
                values = [rewrite(value) if isinstance(value, str) else value for value in row]
                copy.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", values)
        copy.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value)")
        strings = [(n, rewrite(export.text(n))) for n in used if isinstance(n, int)]
        copy.executemany("INSERT INTO StringIds VALUES (?, ?)", sorted(strings))


class _Export:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._query = connection.execute
        listed = self._query("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in listed}
        self.text = lru_cache(2**16)(self._text)

    def rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        """Has None for a column that this version lacks, and no rows for an absent table."""
        if table not in self.tables:
            return iter(())
        present = {column[1] for column in self._query(f"PRAGMA table_info({table})")}
        columns = [f'"{name}"' if name in present else "NULL" for name in _COLUMNS[table]]
        return self._query(f"SELECT {', '.join(columns)} FROM {table}")

    def _text(self, value: int | str | None) -> str:
        if not (isinstance(value, int) and "StringIds" in self.tables):
            return value if isinstance(value, str) else ""
        found = self._query("SELECT value FROM StringIds WHERE id = ?", (value,)).fetchone()
        return found[0] if found else ""


@contextmanager
def _opened(path: Path) -> Iterator[_Export]:
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield _Export(connection)
    except (sqlite3.Error, TypeError) as error:
        raise TraceError(f"is truncated or damaged: {error}.") from None


def _add_work(trace: Trace, export: _Export) -> None:
    devices = _devices(trace, export)
    for table in (_KERNELS, _COPIES, _FILLS, _GRAPHS):
        for start, end, ordinal, process, correlation, *details in export.rows(table):
            if table == _KERNELS:
                name = next(filter(None, map(export.text, details)), "(unnamed kernel)")
            elif table == _GRAPHS:
                name = "(CUDA graph)"
                trace.faults["CUDA graph whose kernels need `--cuda-graph-trace node`"] += 1
            else:
                name = "Memcpy" + _DIRECTIONS.get(details[0], "") if details else "Memset"
                trace.copies.add(name)
            if _has_times(trace, start, end):
                pid, tag = _pid(process), _tag(_pid(process), correlation)
                device = devices.get((pid, ordinal), ordinal or 0)
                name = trace.names.setdefault(name, name)
                trace.streams[device, None].add(start / 1e3, (end - start) / 1e3, name, tag)


def _devices(trace: Trace, export: _Export) -> dict[tuple[int, int], int]:
    """Names the GPUs. Where CUDA_VISIBLE_DEVICES gives two of them one number, it maps those."""
    gpus = {gpu: {"name": name, "numSms": sms} for gpu, name, sms in export.rows(_GPUS)}
    mapped = {(pid, ordinal): gpu for pid, ordinal, gpu in export.rows(_ORDINALS)}
    by_ordinal = defaultdict(set)
    for (_, ordinal), gpu in mapped.items():
        by_ordinal[ordinal].add(gpu)
    if any(len(own) > 1 for own in by_ordinal.values()) or not mapped:
        trace.header["deviceProperties"] = [{"id": gpu, **own} for gpu, own in gpus.items()]
        return mapped
    trace.header["deviceProperties"] = [
        {"id": ordinal, **gpus.get(gpu, {})} for ordinal, (gpu,) in by_ordinal.items()
    ]
    return {}


def _add_launches(trace: Trace, export: _Export) -> None:
    plain = cache(lambda name: re.sub(r"_v\d+$", "", export.text(name)))
    for start, end, thread, correlation, name in export.rows(_LAUNCHES):
        if _has_times(trace, start, end):
            spans, tag = trace.launches[_pid(thread), thread], _tag(_pid(thread), correlation)
            spans.add(start / 1e3, (end - start) / 1e3, plain(name), tag)


def _add_ranges(trace: Trace, export: _Export) -> None:
    """A range is an operator if torch's emit_nvtx or NCCL made it, and else an annotation."""
    for start, end, thread, kind, text, text_id in export.rows(_RANGES):
        text = export.text(text) or export.text(text_id)
        is_mark = kind not in _RANGE_TYPES or (kind is None and end is None)
        if is_mark or not text or not _has_times(trace, start, end):
            continue
        name, sequence = _FROM_TORCH.split(text, 1)[0], _SEQUENCE.search(text)
        name, spans = trace.names.setdefault(name, name), trace.threads[_pid(thread), thread]
        is_operator = _OPERATOR.match(name) and (name != text or name.startswith("nccl"))
        if name.startswith(MODULE) or not (sequence or is_operator):
            trace.annotations.add(name)
        elif sizes := _SIZES.search(text):
            inputs = Inputs(sizes[1].encode(), b"", b"")
            spans.inputs[len(spans.start)] = trace.inputs.setdefault(inputs, inputs)
        spans.add(start / 1e3, (end - start) / 1e3, name, int(sequence[1]) if sequence else -1)


def _has_times(trace: Trace, start: int | None, end: int | None) -> bool:
    trace.events += 1
    if start is None or end is None or end < start:
        trace.faults["event with no end or a negative length, which was dropped"] += 1
        return False
    return True


def _pid(global_id: int | None) -> int:
    return (global_id or 0) >> _ID_BITS & (2**_ID_BITS - 1)


def _tag(pid: int, correlation: int | None) -> int:
    """Each process counts its own correlation ids. The result is exact as a float."""
    return -1 if correlation is None else pid << 29 | correlation % 2**29
