"""Reads the scalars in a TensorBoard event file, with the standard library alone.

The file is a row of records, each of which holds one `Event` as a protocol buffer. The numbers
below are those of the fields in TensorBoard's event.proto, summary.proto and tensor.proto.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4

# A field's wire type says how its value is encoded.
_VARINT = 0
_LENGTH_DELIMITED = 2
_BYTES_BY_WIRE_TYPE = {1: 8, 5: 4}  # the two types of a fixed size

# Each field's number, named after its message and then the field.
_EVENT_WALL_TIME = 1
_EVENT_STEP = 2
_EVENT_SUMMARY = 5
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE = 2
_VALUE_TENSOR = 8
_TENSOR_DTYPE = 1
_TENSOR_CONTENT = 4
_TENSOR_FLOATS = 5
_TENSOR_DOUBLES = 6
_FORMAT_BY_DTYPE = {1: "<f", 2: "<d"}  # TensorFlow's DT_FLOAT and DT_DOUBLE


class Event(NamedTuple):
    wall_time: float
    step: int
    scalars: dict[str, float]  # by tag
    holds_more: bool  # such as an image, a text or a histogram
    record: bytes  # as it is in the file


def is_event_file(name: str) -> bool:
    return "tfevents" in name


def read_events(file: Path) -> Iterator[Event]:
    """Yield each whole event, or raise ValueError. A killed run's last one may be cut off."""
    size = file.stat().st_size
    position = 0
    with file.open("rb") as stream:
        while position + _HEADER.size <= size:
            header = stream.read(_HEADER.size)
            length, _ = _HEADER.unpack(header)
            position += _HEADER.size + length + _FOOTER_BYTES
            if position > size:
                return
            try:
                yield _parse_event(header + stream.read(length + _FOOTER_BYTES))
            except (LookupError, TypeError, ValueError, struct.error):
                raise ValueError("it holds a damaged event. Copy the file again") from None


def _parse_event(record: bytes) -> Event:
    event = dict(_fields(record[_HEADER.size : -_FOOTER_BYTES]))
    scalars = {}
    holds_more = False
    for field_number, message in _fields(event.get(_EVENT_SUMMARY, b"")):
        value = dict(_fields(message)) if field_number == _SUMMARY_VALUE else {}
        number = _scalar_in(value)
        if number is None:
            holds_more = True
        else:
            scalars[str(value.get(_VALUE_TAG, b""), "utf-8")] = number

    (wall_time,) = struct.unpack("<d", event.get(_EVENT_WALL_TIME, bytes(8)))
    step = event.get(_EVENT_STEP, 0)
    if step >= 2**63:  # a negative one, in two's complement
        step -= 2**64
    return Event(wall_time, step, scalars, holds_more, record)


def _scalar_in(value: dict[int, Any]) -> float | None:
    """Return a value's only number. Keras, and torch with `new_style`, log scalars as tensors."""
    if _VALUE_SIMPLE in value:
        return struct.unpack("<f", value[_VALUE_SIMPLE])[0]
    tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
    number_format = _FORMAT_BY_DTYPE.get(tensor.get(_TENSOR_DTYPE, 0))
    data = tensor.get(_TENSOR_FLOATS) or tensor.get(_TENSOR_DOUBLES) or tensor.get(_TENSOR_CONTENT)
    if not number_format or not data or len(data) != struct.calcsize(number_format):
        return None
    return struct.unpack(number_format, data)[0]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each field's number, with its integer or its bytes."""
    position = 0
    while position < len(message):
        key, position = _read_varint(message, position)
        field_number, wire_type = divmod(key, 8)  # the lowest three bits are the wire type
        if wire_type == _VARINT:
            integer, position = _read_varint(message, position)
            yield field_number, integer
            continue

        if wire_type == _LENGTH_DELIMITED:
            length, position = _read_varint(message, position)
        else:
            length = _BYTES_BY_WIRE_TYPE[wire_type]
        if not field_number or position + length > len(message):
            raise ValueError("this is no protocol buffer")
        yield field_number, message[position : position + length]
        position += length


def _read_varint(message: bytes, position: int) -> tuple[int, int]:
    """Return an integer that has seven bits in each byte, and the position after it."""
    integer = 0
    shift = 0
    while message[position] >= 0x80:  # the top bit says that another byte follows
        integer |= (message[position] - 0x80) << shift
        shift += 7
        position += 1
    return integer | message[position] << shift, position + 1
