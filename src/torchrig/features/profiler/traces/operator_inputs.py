"""What an operator was called with, in a trace that recorded shapes."""

import ast
import json
import re
from typing import Any, NamedTuple

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8": 1}
ITEM_BYTES |= {"int64": 8, "int32": 4, "int8": 1}
# As the profiler spells them, in lower case.
_DTYPES = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "bfloat16": "bfloat16",
    "int": "int32",
    **dict.fromkeys(("long", "long int"), "int64"),
    **dict.fromkeys(("signed char", "char", "byte", "unsigned char"), "int8"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), "float8"),
}


class Inputs(NamedTuple):
    """An operator's recorded inputs.

    They stay unparsed JSON until they are needed, which saves time.
    """

    raw_shapes: bytes
    raw_types: bytes
    raw_arguments: bytes

    def shapes(self) -> list[Any]:
        return [_shape(entry) for entry in _as_list(self.raw_shapes)]

    def dtype(self, index: int) -> str | None:
        types = _as_list(self.raw_types)
        return dtype_named(types[index]) if index < len(types) else None

    def arguments(self) -> list[Any]:
        """Returns the scalar arguments, with None for each tensor.

        Old and Ascend traces record none.
        """
        return [_literal(text) for text in _as_list(self.raw_arguments)]


def dtype_named(name: object) -> str | None:
    return _DTYPES.get(str(name).removeprefix("c10::").lower())


def _as_list(raw: bytes) -> list[Any]:
    value = json.loads(raw or "[]")
    if isinstance(value, str):  # an Ascend's, such as "2,3;3,4"
        return [entry.strip() for entry in value.split(";")]
    return value if isinstance(value, list) else []


def _shape(entry: Any) -> Any:
    if isinstance(entry, str):
        return [int(size) for size in re.findall(r"\d+", entry)]
    return entry


def _literal(text: Any) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return None
