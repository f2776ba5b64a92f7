"""Reads the scalars of a TensorBoard event file."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves.readers.series import Series

# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_FORMAT_BY_DTYPE = {1: "<f", 2: "<d"}  # TensorFlow's DT_FLOAT and DT_DOUBLE


def read_events(file: Path) -> list[Series]:
    """Parse the records directly, since TensorBoard's loader computes checksums in Python."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ModuleNotFoundError:
        raise RigError("To read event files, run `pip install tensorboard`.") from None

    points_by_tag = defaultdict(list)
    start = 0.0
    for record in _records(file):
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise RigError("It holds a damaged event. Copy the file again.") from None
        start = start or event.wall_time
        for value in event.summary.value:
            number = value.simple_value if value.HasField("simple_value") else _scalar(value.tensor)
            if number is not None:
                points_by_tag[value.tag].append((event.step, number, event.wall_time))

    all_series = []
    for tag, points in points_by_tag.items():
        steps, values, wall_times = np.array(points, dtype=float).T
        all_series.append(Series(tag, steps, values, seconds=wall_times - start))
    return all_series


def _records(file: Path) -> Iterator[bytes]:
    """Yield each whole record. The last one of a run that was killed may be cut off."""
    size = file.stat().st_size
    position = 0
    with file.open("rb") as stream:
        while position + _HEADER.size <= size:
            length, _ = _HEADER.unpack(stream.read(_HEADER.size))
            position += _HEADER.size + length + _FOOTER_BYTES
            if position <= size:
                yield stream.read(length + _FOOTER_BYTES)[:length]


def _scalar(tensor: Any) -> float | None:
    """Return a tensor's only number. Keras, and torch with `new_style`, log scalars as tensors."""
    if tensor.dtype not in _FORMAT_BY_DTYPE or any(
        dim.size != 1 for dim in tensor.tensor_shape.dim
    ):
        return None
    numbers = tensor.float_val or tensor.double_val
    if numbers:
        return numbers[0]
    return struct.unpack(_FORMAT_BY_DTYPE[tensor.dtype], tensor.tensor_content)[0]
