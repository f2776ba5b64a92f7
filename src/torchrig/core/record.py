"""The record: what one attempt at one job found. docs/formats.md describes each field."""

import json
import os
from collections.abc import Container, Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict

from torchrig.core import own_outputs
from torchrig.core.errors import RigError
from torchrig.core.files import write_atomic, write_json
from torchrig.core.secret_values import Secrets

FORMAT = 1
STATUSES = ("ok", "failed", "crashed", "skipped")
LISTS = ("rows", "checks", "findings", "omitted")
BUSY, IMPOSSIBLE = "busy", "impossible"  # a warning that starts so keeps its row from any verdict
UNDERCOUNTED = "undercounted"  # how the warning starts on a row that leaves some FLOPs out
FORECAST = "forecast"  # the `interval` of a row that was not measured, and how its warning starts
OUTCOMES = "Layouts and their outcomes"  # the table of a job that ran parallel strategies
MISSED_CONTROL = "its check missed a control"  # why a variant was not timed
CURVE, RUN = "Seconds of training", "Run"  # the tables of one arm's run with one seed
NOT_IN_TURNS = "not timed in turns: each arm and seed ran as a job of its own"
# How a module's call, and one node of a backward pass, start their names in a job's traces.
MODULE, BACKWARD_NODE = "module::", "autograd::engine::evaluate_function"
COMMIT_FOLDER = "commit"  # among a command's artifacts, with the files that it used of its commit
OUT_OF_MEMORY, FIRST_STEPS = "out-of-memory", "first-steps"  # what memory snapshots are of
_BEGINNING = rb'\{\s*"format": *\d+,\s*"name":'

Record = dict[str, Any]
Labels = dict[str, Any]  # each value is a bool, a number or a string


class _Number(TypedDict):
    metric: str
    labels: Labels
    unit: str
    value: Any  # a number, or None for one that is not finite
    low: float | None
    high: float | None
    samples: list[float]


class Row(_Number, total=False):
    """One number. It is a plain dict at run time, as in the file."""

    runs: list[int]  # how many of the samples each process gave
    interval: str  # "range" where low and high are the extremes of a discrete metric's samples
    non_finite: str  # "inf" or "-inf", where the value is None for that reason
    verdict: str
    warnings: list[str]
    resources: str
    subject: str  # what was measured, where that is none of the job's models
    tf32: str  # "off", or what ran in TF32 while it was timed
    peak: str  # of a peak rate and of an MFU over it: its source and dtype, as in "stated bfloat16"
    calls_per_sample: int
    device_state: dict[str, Any]
    # From the record's `metrics`, added as the host reads it.
    better: str | None
    discrete: bool
    difference: bool
    job: str  # its record's key, where rows of several are joined


class _Promise(TypedDict):
    name: str
    labels: Labels
    error: float | None  # None where it is not finite
    tolerance: float
    control: bool
    passed: bool


class Check(_Promise, total=False):
    rank: int  # that had the worst error
    tensor: str  # likewise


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
    """What makes two rows, or two checks, the same quantity."""
    return json.dumps([row.get("metric", row.get("name")), row["labels"]], sort_keys=True)


def doubt(row: Mapping[str, Any], kinds: tuple[str, ...] = (BUSY, IMPOSSIBLE)) -> str | None:
    """The warning for which `row` cannot be trusted, if it has one."""
    return next((text for text in row.get("warnings", []) if text.startswith(kinds)), None)


def warn(row: Row, warning: str | None) -> None:
    if warning and warning not in row.get("warnings", []):
        row["warnings"] = [*row.get("warnings", []), warning]


def set_warning(row: Row, warning: str | None) -> None:
    """For a derived row, which is as disturbed as its source, whatever was measured last."""
    row.pop("warnings", None)
    warn(row, warning)


def number(row: Mapping[str, Any]) -> float:
    """Its value, where the file's null stands for NaN or an infinity."""
    return float(row.get("non_finite", "nan")) if row["value"] is None else row["value"]


def free_name(name: str, taken: Container[str], prefix: str) -> str:
    """One of our labels gives way to a user's label of the same name."""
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
    model = f"-model{model_index + 1}" if model_index else ""
    return f"{what}{model}{'' if rank is None else f'-rank{rank}'}"


def command_folder(index: int) -> str:
    """The folder of the output and the traces of a job's command."""
    return f"command-{index + 1}"


def parse(data: bytes, where: str) -> Record:
    try:
        record = json.loads(data, parse_constant=_refuse)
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
    """Take the known secrets out of all that the experiment's own code has written."""
    written = ("reason", "params", "tables", *LISTS)
    return record | {field: secrets.redacted(record[field]) for field in written}


def require_replaceable(folder: Path) -> None:
    """A job's folder may be one of the user's, with a record.json that is no record of ours."""
    if not (folder / "attempts").is_dir():
        own_outputs.require_replaceable(
            folder / "record.json", _BEGINNING, own_outputs.OTHER_RESULTS
        )


def publish(folder: Path, record: Record, attempt: str) -> None:
    """Make `record` the job's latest, once the one before it is safe in history/."""
    files = sorted(path for path in (folder / "attempts" / attempt).rglob("*") if path.is_file())
    names = [path.relative_to(folder).as_posix() for path in files]
    record["attempt"] = attempt
    record["artifacts"] = [name for name in names if "/.work/" not in name]
    _keep_latest(folder)
    write_json(folder / "record.json", record)


def restore(folder: Path, earlier: Path) -> None:
    """Make a record from history/ the latest again."""
    _keep_latest(folder)
    earlier.replace(folder / "record.json")


def _keep_latest(folder: Path) -> None:
    latest = folder / "record.json"
    if not latest.exists():
        return
    data = latest.read_bytes()
    try:
        name = Path(f"{parse(data, str(latest)).get('attempt') or new_attempt()}.json").name
    except RecordError:
        name = f"{new_attempt()}.damaged"
    write_atomic(folder / "history" / name, data)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not strict JSON")


def _require_shape(record: Record) -> None:
    number = int | float | None
    if record["format"] != FORMAT or record["status"] not in STATUSES:
        raise ValueError("its format or status is unknown")
    shapes: list[tuple[list[Any], dict[str, Any]]] = [
        ([record], {"name": str, "params": dict, "environment": dict}),
        (record["rows"], {"metric": str, "labels": dict, "unit": str, "value": number}),
        (record["checks"], {"name": str, "labels": dict, "error": number, "passed": bool}),
    ]
    for items, fields in shapes:
        for item in items:
            for field, kind in fields.items():
                if not isinstance(item[field], kind):
                    raise ValueError(f"{field} is {item[field]!r:.40}")
