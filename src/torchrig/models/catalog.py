"""Turns a model's name into a workload."""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from torchrig.core import locations, secret_values
from torchrig.core.errors import RigError, nearest
from torchrig.core.files import file_digest
from torchrig.core.sources import exit_as_error, load_function
from torchrig.models import architectures, hub, language
from torchrig.models.batch_probe import ProbeDevice, with_inferred_batch, with_stated_tokens
from torchrig.models.from_script.load import from_script
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.optional import need
from torchrig.models.user_models import as_workload, reshaped
from torchrig.models.workload import Sizes, Workload, batch_first, classifier
from torchrig.params import LANGUAGE_MODELS, SCRIPT, SMALL, DefinedModel, split_model

_WITH_AUX_HEADS = ("googlenet", "inception_v3")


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

    `input_shape` is that of one sample. `weights` is a safetensors file or a state dict.
    `samples` and `tokens_per_sample` describe the model's own batch, where its inputs do not tell.
    `fake_device` is where the forecast, which builds no weights, tries that batch.
    """
    defined = model if isinstance(model, DefinedModel) else DefinedModel(model)
    sizes = sizes or Sizes()
    if defined.uses == "resnet":  # its rows get the name of the one that really ran
        name = sizes.resnet if defined == "resnet" else str(defined)
        defined = DefinedModel(name, sizes.resnet, defined.args, defined.stated)
    try:
        source, name = split_model(defined.uses)
    except ValueError as error:
        raise RigError(f"{defined.uses!r}: {error}") from None
    args = secret_values.of_job().revealed(defined.args | dict(model_args or {}))
    shape = tuple(input_shape) if input_shape else None
    with seeded(seed):
        if source.endswith(".py"):
            path = locations.expand(source, Path.cwd())
            built = call_with(defined.uses, load_function(path, name), args)
            work = as_workload(f"{path.name}:{name}", built, batch, sizes.batch)
            work = replace(reshaped(work, shape) if shape else work, weights=f"from {name}()")
            work = with_inferred_batch(work, samples or defined.stated.get("samples"), fake_device)
        elif source == SCRIPT:
            if args:
                raise RigError(f"{defined.uses} takes no `model_args`. Add them to its command.")
            work, is_divisible = from_script(defined.uses, name, seed)
            work = reshaped(work, shape) if shape else work
            work = with_inferred_batch(work, samples or defined.stated.get("samples"), fake_device)
            if not is_divisible:
                work = replace(work, described=replace(work.batch_description, dims={}))
        else:
            if batch:
                sizes = replace(sizes, batch=batch, mlp_factor=1)
            build = partial(_LOADERS[source], name, sizes, shape)
            work = replace(call_with(defined.uses, build, args), name=defined.uses)
            work = work if work.described else batch_first(work)
    work = with_stated_tokens(work, tokens_per_sample or defined.stated.get("tokens_per_sample"))
    if batch:
        work = work.resized(batch)
    # The config's optimizer is a mapping, and an experiment's default is only a name.
    if source != SCRIPT or optimizer not in (None, "Adam"):
        work = replace(work, optimizer=OptimizerChoice.of(optimizer))
    if defined != defined.uses:
        work = replace(work, name=str(defined))
    if args or defined != defined.uses:
        listed = ", ".join(f"{key}={value}" for key, value in args.items())
        work = replace(work, definition=f"{defined.uses}({listed})")
    return _with_weights(work, weights) if weights else work


def without_download(model: str) -> dict[str, Any]:
    """The `model_args` with which a hub's model gets random weights. Any other needs none."""
    uses = model.uses if isinstance(model, DefinedModel) else model
    return {"pretrained": False} if uses.startswith(("hf:", "timm:")) else {}


def load_each(
    models: str | Sequence[str], sizes: Sizes, load: Callable[..., Workload] = load, **options: Any
) -> Iterator[Workload]:
    """One model or a list, each in turn. Files of one name in two folders keep their folders."""
    models = [models] if isinstance(models, str) else list(dict.fromkeys(models))
    short_names = [Path(model).name for model in models]
    for model in models:
        work = load(model, sizes, **options)
        yield replace(work, name=str(model)) if short_names.count(work.name) > 1 else work


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A Dataset may shuffle or augment with any of the three generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def call_with(model: str, function: Callable[..., Any], args: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(**args)
    except TypeError as error:
        raise RigError(f"{model}: {error}.") from None
    with exit_as_error(model):
        return function(**args)


def second_implementation(model: str, of: Workload, seed: int = 0) -> nn.Module:
    """`model`'s module, in the mode of `of`. It gets its weights, unless it has other names."""
    module = load(model, seed=seed).module.train(of.module.training)
    ours, theirs = (dict(each.named_parameters()).keys() for each in (of.module, module))
    if ours - theirs and theirs - ours:
        return module
    try:
        module.load_state_dict(of.module.state_dict())
    except RuntimeError as error:
        raise RigError(f"{model} cannot take the weights of {of.name}: {error!s:.400}") from None
    return module


def _resnet(name: str, classes: int) -> nn.Module:
    from torchvision import models

    return models.get_model(name, num_classes=classes)


def _language_model(
    name: str, sizes: Sizes, shape: tuple[int, ...] | None, args: dict[str, Any]
) -> Workload:
    family = name.removesuffix("_small")
    usual = {"tokens": shape[0] if shape else sizes.tokens} | (SMALL if name != family else {})
    model = call_with(name, getattr(language, family), usual | args)
    text = torch.randint(model.vocab, (sizes.batch, model.tokens + 1))
    inputs = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    return batch_first(Workload("", model, inputs, criterion=lambda loss, _: loss), ["input[0]"])


def _builtin(name: str, sizes: Sizes, shape: tuple[int, ...] | None, /, **args: Any) -> Workload:
    if name.removesuffix("_small") in LANGUAGE_MODELS:
        return _language_model(name, sizes, shape, args)
    if args:
        raise RigError(f"{name} takes no arguments, and was given {', '.join(args)}.")
    if name == "mlp":
        inputs = torch.randn(sizes.batch * sizes.mlp_factor, *(shape or (784,)))
        module = architectures.mlp(inputs.shape[-1], classes=sizes.classes)
        return classifier(module, inputs, sizes.classes)
    if name.startswith("transformer"):
        width, heads = (768, 12) if name == "transformer" else (64, 4)
        definition = ""
        if heads % sizes.shards and width % (more := math.lcm(heads, sizes.shards)) == 0:
            heads, definition = more, f"{name} with {more} heads"
        inputs = torch.randn(sizes.batch, *(shape or (sizes.tokens, width)))
        block = architectures.TransformerBlock(inputs.shape[-1], heads)
        targets = torch.randn_like(inputs)
        return Workload("", block, (inputs,), {}, targets, F.mse_loss, definition=definition)
    images = torch.randn(sizes.batch, *(shape or (3, sizes.pixels, sizes.pixels)))
    if name.startswith("cyclegan"):
        generator = architectures.cyclegan(*((64, 9) if name == "cyclegan" else (8, 2)))
        # Its own L1 loss has a jump in the gradient, at which two precisions may disagree.
        return Workload("", generator, (images,), {}, torch.rand_like(images) * 2 - 1, F.mse_loss)
    build = architectures.resnet_small if name == "resnet_small" else partial(_resnet, name)
    return classifier(build(sizes.classes), images, sizes.classes)


def _from_torchvision(name: str, sizes: Sizes, shape: tuple[int, ...] | None) -> Workload:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise RigError(f"torchvision has no classification model {name!r}. {nearest(name, known)}")
    extra = {"aux_logits": False, "init_weights": True} if name in _WITH_AUX_HEADS else {}
    module = models.get_model(name, weights=None, **extra)
    pixels = getattr(module, "image_size", 299 if name == "inception_v3" else 224)
    return classifier(module, torch.randn(sizes.batch, *(shape or (3, pixels, pixels))), 1000)


_LOADERS: dict[str, Callable[..., Workload]] = {
    "builtin": _builtin,
    "torchvision": _from_torchvision,
    "timm": hub.from_timm,
    "hf": hub.from_transformers,
}


def _with_weights(work: Workload, weights: str) -> Workload:
    path = locations.expand(weights, Path.cwd())
    try:
        state: Any = (
            need("safetensors.torch", "safetensors").load_file(path)
            if path.suffix == ".safetensors"
            else torch.load(path, map_location="cpu", weights_only=True)
        )
        missing, unexpected = work.module.load_state_dict(state, strict=False)
    except RigError:
        raise
    except Exception as error:
        raise RigError(f"{weights} does not hold weights for {work.name}: {error!s:.400}") from None
    # safetensors keeps one name of each set of tied weights.
    tensors = work.module.state_dict()
    loaded = {tensors[name].data_ptr() for name in state if name in tensors}
    missing = [name for name in missing if tensors[name].data_ptr() not in loaded]
    if missing or unexpected:
        raise RigError(
            f"{weights} does not fit {work.name}. Missing: {missing[:3] or 'none'}. "
            f"Not in the model: {unexpected[:3] or 'none'}."
        )
    return replace(work, weights=f"{path.name}, sha256 {file_digest(path)[:16]}")
