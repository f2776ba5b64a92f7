"""The fields of a trace event that the analysis reads, and the repair of malformed events."""

import json
import re
from typing import Any

import msgspec

_NOTHING = msgspec.Raw()
_UNPARSED_KEYS = ("Input Dims", "Input type", "Concrete Inputs")


class Args(msgspec.Struct, gc=False):
    """The `args` of any event. Each kind of event fills only a few of these fields."""

    correlation: int | None = None
    allocated: int | None = msgspec.field(default=None, name="Total Allocated")
    change: int = msgspec.field(default=0, name="Bytes")
    address: int | None = msgspec.field(default=None, name="Addr")
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    device_type: int = msgspec.field(default=0, name="Device Type")
    device_id: int = msgspec.field(default=0, name="Device Id")
    device: int | str | None = None
    name: Any = None  # of a process
    task_type: Any = msgspec.field(default=None, name="Task Type")
    # These three stay unparsed until they are needed, which saves time.
    shapes: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_NOTHING, name="Input type")
    arguments: msgspec.Raw = msgspec.field(default=_NOTHING, name="Concrete Inputs")
    collective: str | None = msgspec.field(default=None, name="Collective name")
    elements_in: int = msgspec.field(default=0, name="In msg nelems")
    elements_out: int = msgspec.field(default=0, name="Out msg nelems")
    group_size: int | None = msgspec.field(default=None, name="Group size")
    group: Any = msgspec.field(default="", name="Process Group Ranks")
    group_name: Any = msgspec.field(default="", name="Process Group Name")
    dtype: Any = None


class Event(msgspec.Struct, gc=False):
    """As Chrome names them, `ph` is the type, `ts` the start and `dur` the length in µs."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: Any = None  # of a flow
    args: Args | None = None


decode_events = msgspec.json.Decoder(list[Event], strict=False).decode

# A string value ends at a quote before the next key or the object's end, not at its first quote.
_STRING_VALUE = re.compile(r'(":\s*)"(.{0,65536}?)"(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}))', re.DOTALL)


def mend(text: str) -> Any:
    """Parses an event whose strings were written without escaping.

    Returns None if that fails too.
    """
    try:
        return json.loads(_STRING_VALUE.sub(_escape_value, text), strict=False)
    except ValueError:
        return None


def as_event(value: Any) -> Event | None:
    """Convert parsed JSON to an event. If an argument has a wrong type, all are dropped."""
    if not isinstance(value, dict):
        return None

    name = value.get("name")
    if isinstance(name, str):
        value["name"] = name.encode(errors="replace").decode()  # it may have half a surrogate pair
    args = value.get("args")
    if isinstance(args, dict):
        for key in args.keys() & _UNPARSED_KEYS:
            args[key] = msgspec.Raw(json.dumps(args[key]).encode())

    for attempt in (value, value | {"args": None}):
        try:
            return msgspec.convert(attempt, Event, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            continue
    return None


def _escape_value(match: re.Match[str]) -> str:
    """Escape a matched string value, unless it is valid JSON already."""
    separator, value = match.groups()
    try:
        json.loads(f'"{value}"', strict=False)
    except ValueError:
        return separator + json.dumps(value)
    return match[0]
