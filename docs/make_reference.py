"""Writes docs/reference.md from the code: `python docs/make_reference.py`.

Config keys come from the schema's field descriptions, parameters from the docstring of each
experiment's `run`, and flags from the commands' help.
"""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from torchrig import cli
from torchrig.core import locations
from torchrig.core.signature import Signature, read_signature
from torchrig.study.config import schema

# Parameters that many experiments take, and that their docstrings do not describe.
_SHARED_MEANINGS = {
    "model": "See [models](models.md).",
    "optimizer": "See [optimizers](models.md#optimizers).",
    "check_args": "Make [a smaller model to check](parallel.md#a-model-larger-than-a-device).",
    "mesh": "Ranks along `dp`, `tp`, `ep` and `cp`. See [meshes](parallel.md#meshes).",
    "weights": "A safetensors file or a state dict.",
    "batch": "The whole batch, over all ranks. By default the preset's, or a model file's own.",
    "samples": "The samples in the model's own batch, [if its inputs do not show that]"
    "(models.md#the-batch).",
    "tokens_per_sample": "The mean tokens in a sample, if the inputs do not show that.",
    "input_shape": "The shape of one sample, as [3, 224, 224] or 3x224x224.",
}
_CONFIG_SECTIONS: dict[str, type[schema.ConfigSection]] = {
    "Top level": schema.Settings,
    "An entry of `experiments`": schema.Entry,
    "`resources` in an entry": schema.Resources,
    "`container`": schema.Container,
    "An item of `claims`": schema.Claim,
    "An entry of `figures`": schema.FigureSpec,
    "An entry of `tables`": schema.TableSpec,
    "`archive`": schema.Archive,
}


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    lines = []
    for row in [headers, ["---"] * len(headers), *rows]:
        cells = [" ".join(cell.split()).replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_default(value: Any) -> str:
    if value is None or isinstance(value, schema.ConfigSection):
        return ""
    return f"`{json.dumps(value)}`"


def format_type(annotation: ast.expr) -> str:
    name = ast.unparse(annotation).removesuffix(" | None")
    name = name.replace("Literal", "one of ").replace("'", "")
    return f"`{name}`"


def format_parameter_defaults(signature: Signature, parameter: str) -> str:
    """Give the parameter's own default, followed by that of each preset that has another."""
    defaults = []
    if signature.defaults[parameter] is not None:
        defaults.append(format_default(signature.defaults[parameter]))
    for preset, preset_defaults in signature.presets.items():
        if parameter in preset_defaults:
            defaults.append(f"{preset}: {format_default(preset_defaults[parameter])}")
    return "; ".join(defaults)


def describe_config_keys() -> Iterator[str]:
    for title, section in _CONFIG_SECTIONS.items():
        rows = []
        for key, field in section.model_fields.items():
            default = "required" if field.is_required() else format_default(field.default)
            rows.append([f"`{key}`", default, field.description or ""])
        yield f"### {title}"
        yield format_table(["Key", "Default", "Meaning"], rows)


def describe_experiments() -> Iterator[str]:
    for name, file in locations.builtin_experiments().items():
        signature = read_signature(file)
        documented = dict(re.findall(r"^(\w+): (.*)$", signature.run_doc, re.MULTILINE))
        meanings = _SHARED_MEANINGS | documented

        rows = []
        for key, parameter in signature.parameters.items():
            assert parameter.annotation
            defaults = format_parameter_defaults(signature, key)
            rows.append([f"`{key}`", format_type(parameter.annotation), defaults, meanings[key]])

        yield f"### {name}"
        yield f"{signature.doc} Default `ranks`: {signature.ranks}."
        yield format_table(["Parameter", "Type", "Default", "Meaning"], rows)


def describe_commands() -> Iterator[str]:
    app: Any = typer.main.get_command(cli.make_app())
    for name, command in app.commands.items():
        usage = ["torchrig", name]
        rows = []
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                spelling = parameter.metavar or parameter.name.upper()
                usage.append(spelling)
            else:
                spelling = parameter.opts[0]
            if parameter.help:
                rows.append([f"`{spelling}`", parameter.help])

        yield f"### {' '.join(usage)}"
        yield command.help
        if rows:
            yield format_table(["Argument", "Meaning"], rows)


def make_page() -> str:
    paragraphs = [
        "# Reference",
        "This page is generated from the code by `python docs/make_reference.py`.",
        "## Config keys",
        *describe_config_keys(),
        "## Experiments",
        "[Your own experiment](own-experiments.md#parameters) explains the types.",
        *describe_experiments(),
        "## Commands",
        "A command exits with 1 if it finds a fault, and with 2 if it could not do its work.",
        *describe_commands(),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(make_page())
