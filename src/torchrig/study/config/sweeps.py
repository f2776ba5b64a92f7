"""Turns a sweep's values into a job's parameters, its labels and the name of its folder."""

import math
import re
from typing import Any

from torchrig.core.files import digest, from_strict_json
from torchrig.study.config.values import YamlNumber

_MODEL_ARG = "model_args."
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def dotted_keys(entry: dict[str, Any]) -> set[str]:
    """Return an entry's keys as a sweep would spell them, which includes `model_args.NAME`."""
    keys = set(entry)
    if isinstance(entry.get("model_args"), dict):
        keys |= {f"{_MODEL_ARG}{name}" for name in entry["model_args"]}
    return keys


def is_model_arg(key: Any) -> bool:
    return str(key).startswith(_MODEL_ARG)


def nest_model_args(params: dict[str, Any]) -> dict[str, Any]:
    """Move each `model_args.NAME` key into the `model_args` mapping."""
    dotted = [key for key in params if is_model_arg(key)]
    nested = {key: value for key, value in params.items() if key not in dotted}
    for key in dotted:
        model_args = nested.get("model_args") or {}
        if isinstance(model_args, dict):  # anything else is refused when it is checked
            nested["model_args"] = model_args | {key.removeprefix(_MODEL_ARG): params[key]}
    return nested


def point_labels(swept: list[str], params: dict[str, Any]) -> dict[str, Any]:
    """Return a label for each of the swept keys, with its value from a job's checked `params`.

    `model_args.NAME` is shortened to NAME, unless a swept parameter has that name.
    """
    labels = {}
    for key in swept:
        if is_model_arg(key):
            name = key.removeprefix(_MODEL_ARG)
            label = key if name in swept else name
            labels[label] = _label_value(params["model_args"][name])
        else:
            labels[key] = _label_value(params.get(key))
    return labels


def placeholder_label(value: Any) -> Any:
    """Return the label for a swept value that fills a command's placeholder, such as `{lr}`.

    The label is a number if the value spells one, even as 1e-3, which YAML reads as text.
    """
    if isinstance(value, YamlNumber):
        value.is_text = value.text != str(value)  # so that a stored config keeps its spelling
        value = value.text
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("-").isdigit() else float(value)
    return value


def _label_value(value: Any) -> Any:
    """Reduce a parameter's value to a finite number, a boolean or text."""
    value = from_strict_json(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict) and list(value) == ["name"]:  # an optimizer with no options
        return value["name"]
    if isinstance(value, list):
        return _label_value(value[0]) if len(value) == 1 else ", ".join(map(str, value))
    return value if isinstance(value, bool | int | float | str) else str(value)


def folder_name(point: dict[str, Any]) -> str:
    """Name a sweep point's folder from its values alone, so that adding a point moves no other.

    A name that had to be cleaned or cut ends in a digest, so that two points never share it.
    """
    text = "+".join(f"{key}={value}" for key, value in sorted(point.items()))
    safe = re.sub(r"[^a-z0-9_.=+-]", "_", text.lower())[:80]
    return safe if safe == text else f"{safe}-{digest(point)[:8]}"
