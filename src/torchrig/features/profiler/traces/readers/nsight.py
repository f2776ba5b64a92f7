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

# The export's tables.
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_COPIES = "CUPTI_ACTIVITY_KIND_MEMCPY"
_FILLS = "CUPTI_ACTIVITY_KIND_MEMSET"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_LAUNCHES = "CUPTI_ACTIVITY_KIND_RUNTIME"
_RANGES = "NVTX_EVENTS"
_GPUS = "TARGET_INFO_GPU"
_ORDINALS = "TARGET_INFO_CUDA_DEVICE"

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
# These columns refer to the table StringIds, except for the `name` of a GPU.
_STRING_IDS = {"demangledName", "shortName", "name", "nameId", "textId"}
# The event types of ranges: push and pop, or start and end, from NVTX or from NVTXT. None stands
# for an export that has no such column.
_RANGE_TYPES = (59, 60, 70, 71, None)
_DIRECTIONS = {1: " HtoD", 2: " DtoH", 8: " DtoD", 10: " PtoP"}
_ID_BITS = 24  # a globalTid's lowest 24 bits are the thread id, and the next 24 the process id
_OPERATOR = re.compile(r"\w+::[\w:]+$|autograd::engine::|nccl(:|[A-Z])|record_param_comms")
_FROM_TORCH = re.compile(r", (?:seq|op_id|sizes|input_op_ids) = ")  # as emit_nvtx appends them
_SEQUENCE = re.compile(r", seq = (\d+)")
_SIZES = re.compile(r", sizes = (\[[\[\]\d, ]*\])")


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read(path: Path) -> Trace:
    trace = Trace({}, Counter())
    with _open_export(path) as export:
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
    """Copy only the columns that are read and the strings that they use, each text rewritten."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with _open_export(source) as export, closing(sqlite3.connect(target)) as copy, copy:
        string_ids: set[int] = set()
        for table in sorted(export.tables & _COLUMNS.keys()):
            columns = _COLUMNS[table]
            copy.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            insert = f"INSERT INTO {table} VALUES ({', '.join('?' * len(columns))})"
            for row in export.rows(table):
                for column, value in zip(columns, row, strict=True):
                    if table != _GPUS and column in _STRING_IDS and isinstance(value, int):
                        string_ids.add(value)
                values = [rewrite(value) if isinstance(value, str) else value for value in row]
                copy.execute(insert, values)

        copy.execute("CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value)")
        strings = [(string_id, rewrite(export.text(string_id))) for string_id in sorted(string_ids)]
        copy.executemany("INSERT INTO StringIds VALUES (?, ?)", strings)


class _Export:
    """An open export, whose tables and columns vary with the version of Nsight."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._query = connection.execute
        table_names = self._query("SELECT name FROM sqlite_master WHERE type = 'table'")
        self.tables = {name for (name,) in table_names}
        self.text = lru_cache(2**16)(self._text)

    def rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        """Return the rows' `_COLUMNS`. A missing column reads as None, a missing table as empty."""
        if table not in self.tables:
            return iter(())
        present = {column[1] for column in self._query(f"PRAGMA table_info({table})")}
        columns = [f'"{name}"' if name in present else "NULL" for name in _COLUMNS[table]]
        return self._query(f"SELECT {', '.join(columns)} FROM {table}")

    def _text(self, value: int | str | None) -> str:
        """Return a column's text, which is stored either in place or as an id into StringIds."""
        if not (isinstance(value, int) and "StringIds" in self.tables):
            return value if isinstance(value, str) else ""
        row = self._query("SELECT value FROM StringIds WHERE id = ?", (value,)).fetchone()
        return row[0] if row else ""


@contextmanager
def _open_export(path: Path) -> Iterator[_Export]:
    try:
        uri = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield _Export(connection)
    except (sqlite3.Error, TypeError) as error:
        raise TraceError(f"is truncated or damaged: {error}.") from None


def _add_work(trace: Trace, export: _Export) -> None:
    gpu_by_ordinal = _identify_gpus(trace, export)
    for table in (_KERNELS, _COPIES, _FILLS, _GRAPHS):
        # `details` has a kernel's names, or a copy's direction. Times are in nanoseconds.
        for start, end, ordinal, global_pid, correlation, *details in export.rows(table):
            if table == _KERNELS:
                name = _kernel_name(export, details)
            elif table == _GRAPHS:
                name = "(CUDA graph)"
                trace.faults["CUDA graph whose kernels need `--cuda-graph-trace node`"] += 1
            else:
                name = "Memset" if table == _FILLS else "Memcpy" + _DIRECTIONS.get(details[0], "")
                trace.copies.add(name)
            if not _accept_event(trace, start, end):
                continue

            pid = _pid(global_pid)
            device = gpu_by_ordinal.get((pid, ordinal), ordinal or 0)
            name = trace.names.setdefault(name, name)
            tag = _unique_correlation(pid, correlation)
            trace.streams[device, None].add(start / 1e3, (end - start) / 1e3, name, tag)


def _kernel_name(export: _Export, name_columns: list[Any]) -> str:
    """Return the first of the names that this version of Nsight has stored."""
    for column in name_columns:
        name = export.text(column)
        if name:
            return name
    return "(unnamed kernel)"


def _identify_gpus(trace: Trace, export: _Export) -> dict[tuple[int, int], int]:
    """Put the GPUs' names into the trace's header, and return the ordinals that need mapping.

    An ordinal is a process's own number for a GPU. With CUDA_VISIBLE_DEVICES, two processes may
    give one ordinal to different GPUs. Only then are devices numbered as the machine numbers them,
    and the result maps each (process, ordinal) to that number.
    """
    gpus = {gpu: {"name": name, "numSms": sms} for gpu, name, sms in export.rows(_GPUS)}
    gpu_by_ordinal = {(pid, ordinal): gpu for pid, ordinal, gpu in export.rows(_ORDINALS)}
    meanings = defaultdict(set)
    for (_, ordinal), gpu in gpu_by_ordinal.items():
        meanings[ordinal].add(gpu)

    is_ambiguous = any(len(gpu_ids) > 1 for gpu_ids in meanings.values())
    if is_ambiguous or not gpu_by_ordinal:
        trace.header["deviceProperties"] = [{"id": gpu, **gpus[gpu]} for gpu in gpus]
        return gpu_by_ordinal
    trace.header["deviceProperties"] = [
        {"id": ordinal, **gpus.get(gpu, {})} for ordinal, (gpu,) in meanings.items()
    ]
    return {}


def _add_launches(trace: Trace, export: _Export) -> None:
    @cache
    def name_without_version(name_id: int) -> str:
        return re.sub(r"_v\d+$", "", export.text(name_id))

    for start, end, thread, correlation, name_id in export.rows(_LAUNCHES):
        if _accept_event(trace, start, end):
            pid = _pid(thread)
            name = name_without_version(name_id)
            tag = _unique_correlation(pid, correlation)
            trace.launches[pid, thread].add(start / 1e3, (end - start) / 1e3, name, tag)


def _add_ranges(trace: Trace, export: _Export) -> None:
    """Add a range as an operator if torch's emit_nvtx or NCCL made it, else as an annotation."""
    for start, end, thread, event_type, text, text_id in export.rows(_RANGES):
        text = export.text(text) or export.text(text_id)
        is_instant = event_type not in _RANGE_TYPES or (event_type is None and end is None)
        if is_instant or not text or not _accept_event(trace, start, end):
            continue

        name = _FROM_TORCH.split(text, maxsplit=1)[0]
        is_from_torch = name != text
        name = trace.names.setdefault(name, name)
        sequence = _SEQUENCE.search(text)
        is_from_library = is_from_torch or name.startswith("nccl")
        is_operator = sequence or (is_from_library and _OPERATOR.match(name))

        spans = trace.threads[_pid(thread), thread]
        if name.startswith(MODULE) or not is_operator:
            trace.annotations.add(name)
        elif sizes := _SIZES.search(text):
            inputs = Inputs(raw_shapes=sizes[1].encode(), raw_types=b"", raw_arguments=b"")
            spans.inputs[len(spans.start)] = trace.inputs.setdefault(inputs, inputs)
        spans.add(start / 1e3, (end - start) / 1e3, name, int(sequence[1]) if sequence else -1)


def _accept_event(trace: Trace, start: int | None, end: int | None) -> bool:
    """Count an event, and return whether its times are valid."""
    trace.events += 1
    if start is None or end is None or end < start:
        trace.faults["event with no end or a negative length, which was dropped"] += 1
        return False
    return True


def _pid(global_id: int | None) -> int:
    return (global_id or 0) >> _ID_BITS & (2**_ID_BITS - 1)


def _unique_correlation(pid: int, correlation: int | None) -> int:
    """Combine a correlation id with its process, since each process counts its own ids.

    The process's 24 bits and the id's 29 make 53, so the result is exact as a float.
    """
    return -1 if correlation is None else pid << 29 | correlation % 2**29
