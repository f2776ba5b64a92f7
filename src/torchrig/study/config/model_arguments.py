"""Checks a model and its `--model-arg`s from the command line, as a config's are checked."""

import ast
from pathlib import Path
from typing import Any

import yaml

from torchrig.core import secret_values
from torchrig.core.errors import RigError
from torchrig.core.files import from_strict_json
from torchrig.core.signature import Parameter, Signature
from torchrig.params import DefinedModel
from torchrig.study.config.parameters import ParameterChecker
from torchrig.study.config.reading import load_settings, read_text

# The signature of an experiment whose only parameter is `model: Model`.
_ONE_MODEL = Signature({"model": Parameter(ast.Name("Model"), None)}, takes_any=False)


def assignments(option: str, words: list[str]) -> dict[str, Any]:
    """Parse the NAME=VALUE words of a command-line option. Each value is read as YAML."""
    values = {}
    for word in words:
        name, equals_sign, value = word.partition("=")
        name = name.strip()
        if not equals_sign:
            raise RigError(f"{option} {word}: write it as NAME=VALUE.")
        if name in values:
            raise RigError(f"{option} gives {name} more than once. Keep one of its values.")
        try:
            values[name] = read_text(value)
        except yaml.YAMLError:
            values[name] = value
    return values


def defined_model(model: str, words: list[str], root: Path) -> DefinedModel:
    """Check a model and its arguments, which `words` gives as NAME=VALUE.

    If `root` is a study, `model` may be one of the names under `models` in its config.
    """
    model_args = assignments("--model-arg", words)
    config = root / "config/config.yaml"
    definitions = {}
    is_plain_name = ":" not in model  # unlike FILE.py:FUNCTION or hf:NAME
    if is_plain_name and config.is_file():
        settings = load_settings([config])
        definitions = settings.models
        secret_values.set_for_job(settings.secrets)

    checker = ParameterChecker(_ONE_MODEL, root, "compare", definitions)
    params, named = checker.check({"model": model, "model_args": model_args}, other_keys=[])
    definition = named.models.get(params["model"], {})
    return DefinedModel(params["model"], **from_strict_json(definition))
