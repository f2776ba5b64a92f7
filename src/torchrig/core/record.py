"""The record: what one attempt at one job found. docs/formats.md describes each field.

An attempt is one run of a job. A job's folder holds the latest record as record.json, the earlier
ones in history/, and each attempt's own files in attempts/.
"""

import json
import os
from collections.abc import Container, Iterable, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict

from torchrig.core import own_outputs
from torchrig.core.errors import RigError
from torchrig.core.files import read_json_or_empty, write_atomic, write_json
from torchrig.core.secret_values import Secrets

FORMAT = 1
STATUSES = ("ok", "failed", "crashed", "skipped")
LISTS = ("rows", "checks", "findings", "omitted")  # the fields of a record that are lists
_BEGINNING = rb'\{\s*"format": *\d+,\s*"name":'  # of every record.json that torchrig has written

# The first words of warnings. A row that is busy, impossible or partial gets no verdict.
BUSY = "busy"
IMPOSSIBLE = "impossible"
PARTIAL = "partial"  # what was measured is known not to stand for the whole
UNDERCOUNTED = "undercounted"  # the row leaves some FLOPs out
DOUBTS = (BUSY, IMPOSSIBLE, PARTIAL, UNDERCOUNTED)  # named wherever the row is printed
FORECAST = "forecast"  # the row was not measured. This is also its `interval`

# Texts that the worker writes and the report recognises.
MISSED_CONTROL = "its check missed a control"  # why a variant was not timed
ONLY_BASELINE = "one rank is only the baseline"  # why a parallel experiment ran no strategy
NOT_IN_TURNS = "not timed in turns: each arm and seed ran as a job of its own"

# The titles of tables. An arm is one of the things that `convergence` compares.
OUTCOMES = "Layouts and their outcomes"  # of a job that ran parallel strategies
CURVE = "Seconds of training"  # of one arm's run with one seed
RUN = "Run"  # also of one arm's run with one seed
OUT_OF_MEMORY_TABLE = "Out of memory"  # the commands that did not fit

# How the names of events begin in a job's traces.
MODULE = "module::"  # a module's call
BACKWARD_NODE = "autograd::engine::evaluate_function"  # one node of a backward pass

# Parts of the names of artifacts.
COMMIT_FOLDER = "commit"  # holds the files that a command used from its commit
LOGS_FOLDER = "logs"  # holds the logs of metrics that a command wrote
CLOCK_FILE = "clock.json"  # a command's time after each step, and when it evaluated
OUT_OF_MEMORY = "out-of-memory"  # a memory snapshot of that moment
FIRST_STEPS = "first-steps"  # a memory snapshot of a script's first steps

ELAPSED = "elapsed.json"  # in a running attempt's .work folder: its seconds so far

Record = dict[str, Any]
Labels = dict[str, Any]  # each value is a bool, a number or a string


class _RequiredRowFields(TypedDict):
    metric: str
    labels: Labels
    unit: str
    value: Any  # a number, or None for one that is not finite
    low: float | None
    high: float | None
    samples: list[float]


class Row(_RequiredRowFields, total=False):
    """One number. It is a plain dict at run time, as in the file."""

    runs: list[int]  # how many of the samples each process gave
    interval: str  # "range" where low and high are the extremes of a discrete metric's samples
    non_finite: str  # "inf" or "-inf", where the value is None for that reason
    floor: float  # `low` was raised to this, since the quantity cannot be lower
    ceiling: float  # of a share of a peak: the most that healthy work can show, if not 100
    verdict: str
    warnings: list[str]
    resources: str
    subject: str  # what was measured, where that is none of the job's models
    tf32: str  # "off", or what ran in TF32 while it was timed
    peak: str  # of a peak rate and of an MFU over it: its source and dtype, as in "stated bfloat16"
    peak_candidate: str  # a dtype, for which the study's measured peak is at least this rate
    per: str  # of a ratio of times: "token" or "sample", where the steps differ in those
    calls_per_sample: int
    device_state: dict[str, Any]
    # From the record's `metrics`, added as the host reads it.
    better: str | None
    discrete: bool
    difference: bool
    job: str  # its record's key, where rows of several are joined


class _RequiredCheckFields(TypedDict):
    name: str
    labels: Labels
    error: float | None  # None where it is not finite
    tolerance: float
    control: bool
    passed: bool


class Check(_RequiredCheckFields, total=False):
    """An error and its tolerance. A control is broken on purpose, and passes if it is caught."""

    rank: int  # the rank that had the worst error
    tensor: str  # the tensor that had the worst error


class RecordError(RigError):
    """A file that is not a whole record."""


class NewerFormat(RigError):
    """A file from a later release, which must be neither misread nor replaced."""


def blank(name: str, status: str = "ok", reason: str | None = None) -> Record:
    return {
        "format": FORMAT,
        "name": name,
        "status": status,
        "reason": reason,
        "params": {},
        "environment": {},
        **{key: [] for key in LISTS},
        "metrics": {},
        "tables": {},
        "artifacts": [],
    }


def new_attempt() -> str:
    """A name for one attempt, which sorts by time."""
    return f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S}Z-{os.urandom(2).hex()}"


def row_key(row: Mapping[str, Any]) -> str:
    """Return a key that is equal for two rows, or two checks, of the same quantity."""
    name = row["metric"] if "metric" in row else row.get("name")
    return json.dumps([name, row["labels"]], sort_keys=True)


def doubt(
    row: Mapping[str, Any], kinds: tuple[str, ...] = (BUSY, IMPOSSIBLE, PARTIAL)
) -> str | None:
    """Return the row's first warning of one of these `kinds`, or None if it has none."""
    for warning in row.get("warnings", []):
        if warning.startswith(kinds):
            return str(warning)
    return None


def doubt_kinds(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the kinds in DOUBTS for which any of the rows has a warning."""
    warnings = [warning for row in rows for warning in row.get("warnings", [])]
    return [kind for kind in DOUBTS if any(warning.startswith(kind) for warning in warnings)]


def warn(row: Row, warning: str | None) -> None:
    if warning and warning not in row.get("warnings", []):
        row["warnings"] = [*row.get("warnings", []), warning]


def set_warning(row: Row, warning: str | None) -> None:
    """Replace the row's warnings with `warning`, or with none.

    This is for a derived row, which is as disturbed as its source, whatever was measured last.
    """
    row.pop("warnings", None)
    warn(row, warning)


def number(row: Mapping[str, Any]) -> float:
    """Return the row's value, with NaN or an infinity in place of the file's null."""
    return float(row.get("non_finite", "nan")) if row["value"] is None else row["value"]


def free_name(name: str, taken: Container[str], prefix: str) -> str:
    """Prefix `name` until it is not `taken`, so that our label gives way to a user's."""
    while name in taken:
        name = f"{prefix}_{name}"
    return name


def trace_name(mode: str, model_index: int, rank: int | None) -> str:
    """The file of a profiled step. A job's second and later models are numbered."""
    return f"trace-{_file_stem(mode, model_index, rank)}.json.gz"


def snapshot_name(what: str, model_index: int, rank: int | None) -> str:
    """The file of a CUDA memory snapshot. `what` is a mode, FIRST_STEPS or OUT_OF_MEMORY."""
    return f"memory-{_file_stem(what, model_index, rank)}.pickle"


def is_snapshot(file: Path, what: str = "") -> bool:
    return file.match(f"memory-{what}*.pickle")


def _file_stem(what: str, model_index: int, rank: int | None) -> str:
    stem = what
    if model_index:
        stem += f"-model{model_index + 1}"
    if rank is not None:
        stem += f"-rank{rank}"
    return stem


def command_folder(index: int) -> str:
    """The folder of the output and the traces of a job's command."""
    return f"command-{index + 1}"


def parse(data: bytes, where: str) -> Record:
    """Parse and check a record, and fill in its optional fields. `where` names it in errors."""
    try:
        record = json.loads(data, parse_constant=_refuse_constant)
        version = record["format"]
        if isinstance(version, int) and version > FORMAT:
            raise NewerFormat(
                f"{where} has format {version}, and this torchrig reads up to {FORMAT}. "
                "Upgrade torchrig."
            )
        _require_shape(record)
    except KeyError as error:
        raise RecordError(f"{where} is damaged: it has no {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise RecordError(f"{where} is damaged: {error}") from None
    return blank(record["name"]) | record


def read(path: Path) -> Record:
    return parse(path.read_bytes(), str(path))


def without_secrets(record: Record, secrets: Secrets) -> Record:
    """Take the known secrets out of all that the experiment's own code has produced."""
    experiments_fields = ("reason", "params", "tables", *LISTS)
    return record | {field: secrets.redacted(record[field]) for field in experiments_fields}


def require_replaceable(folder: Path) -> None:
    """Raise if `folder` holds a record.json that torchrig did not write, as a user's folder may."""
    is_a_jobs_folder = (folder / "attempts").is_dir()
    if not is_a_jobs_folder:
        own_outputs.require_replaceable(
            folder / "record.json", _BEGINNING, own_outputs.OTHER_RESULTS
        )


def publish(folder: Path, record: Record, attempt: str) -> None:
    """Make `record` the job's latest, once the one before it is safe in history/."""
    files = sorted(path for path in (folder / "attempts" / attempt).rglob("*") if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in files]
    record["attempt"] = attempt
    record["artifacts"] = [name for name in names if "/.work/" not in name]
    _copy_latest_to_history(folder)
    write_json(folder / "record.json", record)


def interrupted_attempts(folder: Path) -> list[Record]:
    """Return a record of how long each of a job's unpublished attempts ran before it was killed."""
    records = []
    for work in sorted(folder.glob("attempts/*/.work")):
        attempt = work.parent.name
        if not _is_published(folder, attempt):
            interrupted = blank(folder.name, "crashed", "It was interrupted.")
            elapsed_s = read_json_or_empty(work / ELAPSED).get("seconds", 0)
            records.append(interrupted | {"attempt": attempt, "duration_s": elapsed_s})
    return records


def _is_published(folder: Path, attempt: str) -> bool:
    latest = folder / "record.json"
    in_latest = latest.exists() and attempt.encode() in latest.read_bytes()
    return in_latest or (folder / "history" / f"{attempt}.json").exists()


def restore(folder: Path, earlier: Path) -> None:
    """Make a record from history/ the latest again."""
    _copy_latest_to_history(folder)
    earlier.replace(folder / "record.json")


def _copy_latest_to_history(folder: Path) -> None:
    latest = folder / "record.json"
    if not latest.exists():
        return
    data = latest.read_bytes()
    try:
        attempt = parse(data, str(latest)).get("attempt") or new_attempt()
        name = Path(f"{attempt}.json").name  # an edited record must not name another folder
    except RecordError:
        name = f"{new_attempt()}.damaged"
    write_atomic(folder / "history" / name, data)


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not strict JSON")


def _require_shape(record: Record) -> None:
    """Raise KeyError for a field that is missing, and ValueError for one of the wrong type."""
    if record["format"] != FORMAT or record["status"] not in STATUSES:
        raise ValueError("its format or status is unknown")
    rows = record["rows"]
    checks = record["checks"]

    optional_number = int | float | None
    _require_types(record, name=str, params=dict, environment=dict)
    for row in rows:
        _require_types(row, metric=str, labels=dict, unit=str, value=optional_number)
    for check in checks:
        _require_types(check, name=str, labels=dict, error=optional_number, passed=bool)


def _require_types(item: Mapping[str, Any], /, **types: Any) -> None:
    for field, expected_type in types.items():
        if not isinstance(item[field], expected_type):
            raise ValueError(f"{field} is {item[field]!r:.40}")
