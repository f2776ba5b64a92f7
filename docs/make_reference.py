"""Writes docs/reference.md: `python docs/make_reference.py`."""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main

from torchrig import cli
from torchrig.core import locations
from torchrig.core.signature import read_signature
from torchrig.study.config import schema

_SHARED = {
    "model": "See [models](own-work.md#models).",
    "optimizer": "See [optimizers](own-work.md#optimizers).",
    "check_args": "Make [a smaller model to check](parallel.md#a-model-larger-than-a-device).",
    "mesh": "Ranks along `dp`, `tp`, `ep` and `cp`. See [meshes](parallel.md#meshes).",
    "weights": "A safetensors file or a state dict.",
    "batch": "The whole batch, over all ranks. By default the preset's, or a model file's own.",
    "samples": "In the model's own batch, [where its inputs do not tell](own-work.md#the-batch).",
    "tokens_per_sample": "Likewise. It may be a mean.",
    "input_shape": "Of one sample, as [3, 224, 224] or 3x224x224.",
}
_KEYS: dict[str, type[schema.ConfigSection]] = {
    "Top level": schema.Settings,
    "An entry of `experiments`": schema.Entry,
    "`resources` in an entry": schema.Resources,
    "`container`": schema.Container,
    "An item of `claims`": schema.Claim,
    "An entry of `figures`": schema.FigureSpec,
    "An entry of `tables`": schema.TableSpec,
    "`archive`": schema.Archive,
}


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in line) + " |"
        for line in lines
    )


def shown(value: Any) -> str:
    return (
        "" if value is None or isinstance(value, schema.ConfigSection) else f"`{json.dumps(value)}`"
    )


def config_keys() -> Iterator[str]:
    for title, model in _KEYS.items():
        fields = model.model_fields.items()
        rows = (
            [f"`{name}`", "required" if f.is_required() else shown(f.default), f.description or ""]
            for name, f in fields
        )
        yield from (f"### {title}", table(["Key", "Default", "Meaning"], rows))


def experiments() -> Iterator[str]:
    for name, file in locations.builtin_experiments().items():
        found = read_signature(file)
        meanings = _SHARED | dict(re.findall(r"^(\w+): (.*)$", found.run_doc, re.MULTILINE))
        rows = []
        for key, parameter in found.parameters.items():
            assert parameter.annotation
            default = found.defaults[key]
            presets = [
                f"{preset}: {shown(own[key])}"
                for preset, own in found.presets.items()
                if key in own
            ]
            kind = (
                ast.unparse(parameter.annotation)
                .removesuffix(" | None")
                .replace("Literal", "one of ")
                .replace("'", "")
            )
            rows.append(
                [
                    f"`{key}`",
                    f"`{kind}`",
                    "; ".join(filter(None, [shown(default), *presets])),
                    meanings[key],
                ]
            )
        yield from (f"### {name}", f"{found.doc} Default `ranks`: {found.ranks}.")
        yield table(["Parameter", "Type", "Default", "Meaning"], rows)


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(cli.make_app())
    for name, command in group.commands.items():
        arguments = [
            p.metavar or p.name.upper() for p in command.params if p.param_type_name == "argument"
        ]
        yield from (f"### torchrig {' '.join([name, *arguments])}", command.help)
        if rows := [
            [f"`{p.opts[0] if p.opts[0][0] == '-' else p.metavar or p.name.upper()}`", p.help]
            for p in command.params
            if p.help
        ]:
            yield table(["Argument", "Meaning"], rows)


def text() -> str:
    parts = [
        "# Reference",
        "Generated from the code by `python docs/make_reference.py`.",
        "## Config keys",
        *config_keys(),
        "## Experiments",
        "[Your own work](own-work.md#parameters) explains the types.",
        *experiments(),
        "## Commands",
        (
            "The exit status is 1 if what was examined does not hold, and 2 if it could not be"
            " examined."
        ),
        *commands(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(text())
