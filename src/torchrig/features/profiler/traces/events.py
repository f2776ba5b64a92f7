"""The fields of a trace event that the analysis reads, and the repair of malformed events."""

import json
import re
from typing import Any

import msgspec

_NOTHING = msgspec.Raw()
_RAW = ("Input Dims", "Input type", "Concrete Inputs")


class Args(msgspec.Struct, gc=False):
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
_VALUE = re.compile(r'(":\s*)"(.{0,65536}?)"(?=\s*(?:,\s*"[^"\n]{1,80}"\s*:|\}))', re.DOTALL)


def mend(text: str) -> Any:
    """Parses an event whose strings were written without escaping.

    Returns None if that fails too.
    """
    try:
        return json.loads(_VALUE.sub(_escaped, text), strict=False)
    except ValueError:
        return None


def as_event(value: Any) -> Event | None:
    """Converts parsed JSON to an event.

    If an argument has a wrong type, the event is kept without any.
    """
    if not isinstance(value, dict):
        return None
    if isinstance(name := value.get("name"), str):
        value["name"] = name.encode(errors="replace").decode()  # half a surrogate pair
    if isinstance(args := value.get("args"), dict):
        args |= {key: msgspec.Raw(json.dumps(args[key]).encode()) for key in _RAW if key in args}
    for attempt in (value, value | {"args": None}):
        try:
            return msgspec.convert(attempt, Event, strict=False)
        except (msgspec.ValidationError, UnicodeError):
            continue
    return None


def _escaped(match: re.Match[str]) -> str:
    try:
        json.loads(f'"{match[2]}"', strict=False)
    except ValueError:
        return match[1] + json.dumps(match[2])
    return match[0]
