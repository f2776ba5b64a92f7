"""Loads an experiment's file, works out its arguments, and calls its `run`."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrig.core import locations, secret_values, sources
from torchrig.core.errors import RigError
from torchrig.core.files import from_strict_json
from torchrig.core.signature import MODEL_OPTIONS, Signature, read_signature
from torchrig.core.spec import Spec
from torchrig.models.from_script import load as from_script
from torchrig.params import SCRIPT, DefinedModel, split_model
from torchrig.sandbox import cached_reads, watch
from torchrig.worker.context import Context


def run_experiment(spec: Spec, ctx: Context) -> None:
    """Call `run` with the config's parameters, which override the preset's and the defaults."""
    run = _load_run_function(spec)
    signature = read_signature(Path(spec.file))
    # The implied parameters are the model options, such as `batch`, that `run` does not declare.
    defaults = _default_values(run) | dict.fromkeys(signature.implied)
    arguments = signature.presets.get(ctx.preset, {}) | from_strict_json(spec.params)
    ctx.partial_record["params"] = defaults | arguments
    ctx.configured = frozenset(spec.params)

    model_args = arguments.pop("model_args", {}) if signature.takes_model_args else {}
    arguments = _reveal_secrets(arguments, signature)
    definitions = from_strict_json(spec.models)
    for name, parameter in signature.parameters.items():
        if parameter.is_of("Model") and name in ctx.partial_record["params"]:
            arguments[name] = _define_models(
                ctx.partial_record["params"][name], definitions, model_args
            )

    # An option that `run` does not declare reaches the model through `ctx.models` alone.
    ctx.model_options = {name: (defaults | arguments).get(name) for name in MODEL_OPTIONS}
    for name in signature.implied:
        arguments.pop(name, None)
    run(ctx, **arguments)
    ctx.end_if_models_failed({row["labels"].get("model") for row in ctx.partial_record["rows"]})


def runs_commands(spec: Spec) -> bool:
    """Whether the job runs the user's commands, such as a training script.

    The commands then open the job's devices themselves, and CPU ranks cannot stand in for GPUs.
    """
    signature = read_signature(Path(spec.file))
    values = signature.defaults | spec.params
    return any(value and signature.has(name, "Command") for name, value in values.items())


def take_script_models(spec: Spec) -> None:
    """Run the script of each `script:` model now, so that loading the model later reuses that."""
    os.chdir(spec.root)
    names = [model["uses"] for model in spec.models.values()]
    for value in spec.params.values():
        names += value if isinstance(value, list) else [value]
    for name in names:
        if isinstance(name, str) and name.startswith(f"{SCRIPT}:"):
            _, command = split_model(name)
            with suppress(RigError):  # the load raises it again
                from_script.first_step(command, spec.seed)


def _load_run_function(spec: Spec) -> Callable[..., object]:
    """Import the experiment from inside the study's folder, noting each file that it uses."""
    os.chdir(spec.root)
    sources.watch(lambda path, *_: _watch_if_users_code(Path(path), spec))
    cached_reads.install()
    sys.path.append(spec.root)
    sys.argv[:] = [spec.file]  # a user's file that calls argparse must not read the worker's
    return sources.load_file(Path(spec.file)).run


def _watch_if_users_code(loaded: Path, spec: Spec) -> None:
    """Start to watch which files are read, once any of the user's code is loaded.

    Our own code reads only what the config names, so it is spared the cost of the watch.
    """
    # Where the checkout is the study, the user's experiments lie beside ours.
    is_in_checkout = Path(spec.root) == locations.BUNDLE
    if is_in_checkout or not loaded.is_relative_to(locations.EXPERIMENTS):
        watch.start()


def _default_values(function: Callable[..., object]) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is not parameter.empty
    }


def _reveal_secrets(arguments: dict[str, Any], signature: Signature) -> dict[str, Any]:
    """Put each secret's value in place of its placeholder.

    Commands and models become labels, so they keep their placeholders until they are run.
    """
    secrets = secret_values.job_secrets()
    revealed = {}
    for name, value in arguments.items():
        is_label = signature.has(name, "Command") or signature.has(name, "Model")
        revealed[name] = value if is_label else secrets.revealed(value)
    return revealed


def _define_models(model: Any, definitions: dict[str, Any], model_args: dict[str, Any]) -> Any:
    """Attach the config's definition, or else the entry's `model_args`, to a model's name.

    `model` may also be a list of names, each of which is treated so.
    """
    if isinstance(model, list | tuple):
        return type(model)(_define_models(name, definitions, model_args) for name in model)
    if not isinstance(model, str):
        return model
    if model in definitions:
        return DefinedModel(model, **definitions[model])
    return DefinedModel(model, args=model_args) if model_args else model
