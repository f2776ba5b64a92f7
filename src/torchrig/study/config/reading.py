"""Reads config files and command-line overrides into checked settings."""

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from torchrig.core.errors import RigError
from torchrig.study.config.schema import Settings
from torchrig.study.config.values import YamlFloat, YamlInt, comma_listed, explain, refusal

_WORDS = {"null": None, "~": None, "none": None, "": None, "true": True, "false": False}


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses duplicate keys, and remembers how numbers were spelled."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        line_of_key: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":  # YAML's key for a merge
                if key.value in line_of_key:
                    first_line = line_of_key[key.value]
                    problem = f"duplicate key {key.value!r}, first given on line {first_line}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                line_of_key[key.value] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """Read 000500 as decimal and 80:20 as text. YAML 1.1 would use octal and base 60."""
        if ":" in node.value:
            return node.value
        number: YamlInt | YamlFloat
        if node.tag.endswith("float"):
            number = YamlFloat(self.construct_yaml_float(node))
        elif node.value.lstrip("+-").replace("_", "").isdigit():
            number = YamlInt(node.value.replace("_", ""))
        else:
            number = YamlInt(self.construct_yaml_int(node))
        number.text = node.value
        return number


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_text(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_file(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(path.read_bytes(), _Loader)  # bytes, so that YAML sees a byte-order mark
    except OSError as error:
        raise RigError(f"Cannot read the config {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        if "\u00a0".encode() in path.read_bytes():
            hint += " The file has a no-break space, which YAML does not take for a space."
        raise RigError(f"Config: {path}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError as error:
        raise RigError(f"Config: {path} is not UTF-8 text: {error}") from None
    if not isinstance(config, dict | None):
        raise RigError(f"Config: {path} must hold keys and values, such as `preset: quick`.")
    return config or {}


def load_settings(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> Settings:
    """Merge the files and then the overrides. Later sources win, key by key.

    `experiments` is the exception: only the entries of the last source that has this key are run.
    An entry in a later file replaces the earlier one whole. An entry that is named on the command
    line keeps the keys that the files gave it.
    """
    merged: dict[str, Any] = {}
    for layer in map(read_file, files):
        merged = _merge(merged, layer)
        if "experiments" in layer:
            merged["experiments"] = _normalize_entries(layer["experiments"])

    command_line = _parse_strings(dict(overrides or {}))
    if "experiments" in command_line:
        command_line["experiments"] = _normalize_entries(command_line["experiments"])
        from_files = merged.get("experiments", {})
        merged["experiments"] = {
            name: from_files.get(name, {}) for name in command_line["experiments"]
        }
    try:
        return Settings.model_validate(_merge(merged, command_line))
    except ValidationError as error:
        raise explain(error, "", Settings.keys_at) from None


def entry_names(path: Path) -> list[str]:
    return [str(name) for name in _normalize_entries(read_file(path).get("experiments"))]


def _normalize_entries(experiments: Any) -> dict[str, Any]:
    """Return `experiments` as a mapping of mappings. It may also be written as a list of names."""
    if not isinstance(experiments, dict):
        names = comma_listed(experiments)
        if not all(isinstance(name, str) for name in names):
            raise refusal(
                "experiments", experiments, "write each entry as `name: {...}`, with no dash."
            )
        experiments = dict.fromkeys(names)
    return {name: {} if entry in (None, "") else entry for name, entry in experiments.items()}


def _merge(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge(base[key], value)
        else:
            merged[key] = value
    return merged


def _parse_strings(value: Any) -> Any:
    """Convert strings to numbers, booleans and None. `--config` passes nested values as strings."""
    if isinstance(value, dict):
        return {key: _parse_unless_verbatim(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_strings(item) for item in value]
    if not isinstance(value, str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    # A text becomes a number only if that keeps its spelling, so "007" and "2.10" stay text.
    for kind in (int, float):
        try:
            if str(kind(value)) == value and value not in ("nan", "inf"):
                return kind(value)
        except ValueError:
            continue
    return value


def _parse_unless_verbatim(key: str, value: Any) -> Any:
    """Leave command-line words as they are: in `--network none`, none is not null."""
    verbatim = key in ("build_args", "run_args", "launcher") and isinstance(value, list)
    return value if verbatim else _parse_strings(value)
