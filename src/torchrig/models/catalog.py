"""Turns a model's name into a workload.

The name says where the model comes from: a function in the user's file, a training script,
torchrig's built-in models, torchvision, timm or transformers. See `params.split_model`.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from torchrig.core import locations, secret_values
from torchrig.core.errors import RigError
from torchrig.core.files import file_digest
from torchrig.core.sources import call_with, load_function
from torchrig.models import builtin, hub
from torchrig.models.batch_probe import ProbeDevice, with_inferred_batch, with_stated_tokens
from torchrig.models.from_script.load import from_script
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.optional import need
from torchrig.models.user_models import as_workload, reshaped
from torchrig.models.workload import Sizes, Workload, batch_first
from torchrig.params import SCRIPT, DefinedModel, names_of_scripts, script_name, split_model

_LIBRARY_LOADERS: dict[str, Callable[..., Workload]] = {
    "builtin": builtin.from_builtin,
    "torchvision": builtin.from_torchvision,
    "timm": hub.from_timm,
    "hf": hub.from_transformers,
}


@dataclass(frozen=True)
class _Request:
    """The arguments of `load` that building a model needs, with the config's definition applied."""

    uses: str  # the model as the config writes it, such as `model.py:build`
    args: dict[str, Any]
    sizes: Sizes
    batch: int | None
    shape: tuple[int, ...] | None  # of one sample
    samples: int | None  # in the model's own batch, if the config states that
    fake_device: ProbeDevice | None


def load(
    model: str,
    sizes: Sizes | None = None,
    *,
    batch: int | None = None,
    input_shape: Sequence[int] | None = None,
    weights: str | None = None,
    seed: int = 0,
    optimizer: Any = None,
    model_args: Mapping[str, Any] | None = None,
    samples: int | None = None,
    tokens_per_sample: float | None = None,
    fake_device: ProbeDevice | None = None,
) -> Workload:
    """Build `model` on the CPU. The same seed gives the same weights and data on every rank.

    `batch` is the number of samples to train on, and `input_shape` is the shape of one sample.
    `weights` names a safetensors file, or a file with a state dict.
    `samples` and `tokens_per_sample` describe the model's own batch, where its inputs do not tell.
    `fake_device` is for the forecast, which builds no weights: the trial runs that find the batch
    dimension are made on it.
    """
    sizes = sizes or Sizes()
    defined = _resolve(model, sizes)
    try:
        source, name = split_model(defined.uses)
    except ValueError as error:
        raise RigError(f"{defined.uses!r}: {error}") from None
    request = _Request(
        uses=defined.uses,
        args=secret_values.job_secrets().revealed(defined.args | dict(model_args or {})),
        sizes=sizes,
        batch=batch,
        shape=tuple(input_shape) if input_shape else None,
        samples=samples or defined.stated.get("samples"),
        fake_device=fake_device,
    )

    with seeded(seed):
        if source.endswith(".py"):
            work = _load_from_file(request, file=source, function_name=name)
        elif source == SCRIPT:
            work = _load_from_script(request, command=name, seed=seed)
        else:
            work = _load_from_library(request, library=source, name=name)

    work = with_stated_tokens(work, tokens_per_sample or defined.stated.get("tokens_per_sample"))
    if batch:
        work = work.resized(batch)

    # A script keeps its own optimizer unless the config chooses one. The config's choice arrives
    # as a mapping, and an experiment's default as the bare name.
    is_default_optimizer = optimizer in (None, "Adam")
    keeps_scripts_optimizer = source == SCRIPT and is_default_optimizer
    if not keeps_scripts_optimizer:
        work = replace(work, optimizer=OptimizerChoice.of(optimizer))

    is_named_in_config = defined != defined.uses  # as a string, a DefinedModel is its name
    if is_named_in_config:
        work = replace(work, name=str(defined))
    if source != SCRIPT and (request.args or is_named_in_config):
        arguments = ", ".join(f"{key}={value}" for key, value in request.args.items())
        work = replace(work, definition=f"{defined.uses}({arguments})")
    return _load_weights(work, weights) if weights else work


def without_download(model: str) -> dict[str, Any]:
    """Return the `model_args` that give a hub's model random weights. Other models need none."""
    uses = model.uses if isinstance(model, DefinedModel) else model
    return {"pretrained": False} if uses.startswith(("hf:", "timm:")) else {}


def load_each(
    models: str | Sequence[str], sizes: Sizes, load: Callable[..., Workload | None], **options: Any
) -> Iterator[tuple[str, Workload | None]]:
    """Load one model, or each of a list in turn, and yield (name, workload).

    `load` is the caller's loader, and is given `options`. If it returns None, None is yielded.

    A user's model is named after its file. If two files have one name, their folders are kept, and
    so are the words in which two commands for one script differ.
    """
    models = [models] if isinstance(models, str) else list(dict.fromkeys(models))
    short_names = [Path(model).name for model in models]
    script_names = names_of_scripts(models)
    for model in models:
        work = load(model, sizes, **options)
        if work is None:
            yield model, None
            continue
        if model in script_names:
            work = replace(work, name=script_names[model])
        elif short_names.count(work.name) > 1:
            work = replace(work, name=str(model))
        yield work.name, work


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators, and restore their states afterwards.

    A Dataset may shuffle or augment with any of the three.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def second_implementation(model: str, of: Workload, seed: int = 0) -> nn.Module:
    """Load `model`'s module, and give it the weights and the training mode of the workload `of`.

    If each module has weights that the other lacks, `model` is a port with names of its own. It
    then keeps its weights, and the accuracy compare pairs them up.
    """
    module = load(model, seed=seed).module.train(of.module.training)
    reference_names = {name for name, _ in of.module.named_parameters()}
    names = {name for name, _ in module.named_parameters()}
    if reference_names - names and names - reference_names:
        return module

    try:
        module.load_state_dict(of.module.state_dict())
    except RuntimeError as error:
        raise RigError(f"{model} cannot take the weights of {of.name}: {error!s:.400}") from None
    return module


def _resolve(model: str, sizes: Sizes) -> DefinedModel:
    """Return `model` as a DefinedModel, with `resnet` replaced by the ResNet that `sizes` names."""
    defined = model if isinstance(model, DefinedModel) else DefinedModel(model)
    if defined.uses != "resnet":
        return defined
    # Unless the config named the model, its rows get the name of the ResNet that really ran.
    name = sizes.resnet if defined == "resnet" else str(defined)
    return DefinedModel(name, sizes.resnet, defined.args, defined.stated)


def _load_from_file(request: _Request, file: str, function_name: str) -> Workload:
    path = locations.expand(file, Path.cwd())
    returned = call_with(request.uses, load_function(path, function_name), request.args)
    work = as_workload(f"{path.name}:{function_name}", returned, request.batch, request.sizes.batch)
    work = replace(work, weights=f"from {function_name}()")
    return _shape_and_describe(work, request)


def _load_from_script(request: _Request, command: str, seed: int) -> Workload:
    if request.args:
        raise RigError(f"{request.uses} takes no `model_args`. Add them to its command.")
    work, is_divisible = from_script(script_name(command), command, seed)
    work = replace(work, definition=request.uses)
    work = _shape_and_describe(work, request)
    if not is_divisible:  # without batch dimensions, the batch can be neither split nor resized
        work = replace(work, described=replace(work.batch_description, dims={}))
    return work


def _shape_and_describe(work: Workload, request: _Request) -> Workload:
    """Apply `input_shape` to a user's inputs, and find their batch dimensions."""
    if request.shape:
        work = reshaped(work, request.shape)
    return with_inferred_batch(work, request.samples, request.fake_device)


def _load_from_library(request: _Request, library: str, name: str) -> Workload:
    """Load a model whose inputs torchrig makes itself, at the requested size."""
    sizes = request.sizes
    if request.batch:
        sizes = replace(sizes, batch=request.batch, mlp_factor=1)
    build = partial(_LIBRARY_LOADERS[library], name, sizes, request.shape)
    work = replace(call_with(request.uses, build, request.args), name=request.uses)
    return work if work.described else batch_first(work)


def _load_weights(work: Workload, weights: str) -> Workload:
    """Load the file `weights` into the module, and record the file's name and digest."""
    path = locations.expand(weights, Path.cwd())
    try:
        if path.suffix == ".safetensors":
            state = need("safetensors.torch", "safetensors").load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        missing, unexpected = work.module.load_state_dict(state, strict=False)
    except RigError:
        raise
    except Exception as error:
        raise RigError(f"{weights} does not hold weights for {work.name}: {error!s:.400}") from None

    # safetensors keeps one name of each set of tied weights, so the others are not missing.
    tensors = work.module.state_dict()
    loaded_addresses = {tensors[name].data_ptr() for name in state if name in tensors}
    missing = [name for name in missing if tensors[name].data_ptr() not in loaded_addresses]
    if missing or unexpected:
        raise RigError(
            f"{weights} does not fit {work.name}. Missing: {missing[:3] or 'none'}. "
            f"Not in the model: {unexpected[:3] or 'none'}."
        )
    return replace(work, weights=f"{path.name}, sha256 {file_digest(path)[:16]}")
