"""Turns a model's name into a workload."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from torchrig import locations
from torchrig.errors import RigError, nearest
from torchrig.files import file_digest
from torchrig.models import architectures, hub
from torchrig.models.optional import need
from torchrig.models.workload import Sizes, Workload, classifier, split_inputs
from torchrig.params import split_model
from torchrig.sources import load_file

_WITH_AUX_HEADS = ("googlenet", "inception_v3")


def load(
    model: str,
    sizes: Sizes | None = None,
    *,
    batch: int | None = None,
    input_shape: Sequence[int] | None = None,
    weights: str | None = None,
    seed: int = 0,
) -> Workload:
    """Build `model` on the CPU. The same seed gives the same weights and data on every rank.

    `input_shape` is that of one sample. `weights` is a safetensors file or a state dict.
    """
    try:
        source, name = split_model(model)
    except ValueError as error:
        raise RigError(f"{model!r}: {error}") from None
    sizes = sizes or Sizes()
    shape = tuple(input_shape) if input_shape else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if source.endswith(".py"):
            work = _from_file(model, locations.expand(source, Path.cwd()), name, shape)
            work = work.resized(batch or work.batch)
        else:
            sizes = replace(sizes, batch=batch or sizes.batch)
            work = replace(_loader(source)(name, sizes, shape), name=model)
    return _with_weights(work, weights) if weights else work


def second_implementation(model: str, of: Workload) -> nn.Module:
    """`model`'s module, with the weights and the mode of `of`."""
    module = load(model).module.train(of.module.training)
    try:
        module.load_state_dict(of.module.state_dict())
    except RuntimeError as error:
        raise RigError(f"{model} cannot take the weights of {of.name}: {error!s:.400}") from None
    return module


def _loader(source: str) -> Callable[[str, Sizes, tuple[int, ...] | None], Workload]:
    if source in ("timm", "hf"):
        return hub.from_timm if source == "timm" else hub.from_transformers
    return _from_torchvision if source == "torchvision" else _builtin


def _resnet(name: str, classes: int) -> nn.Module:
    from torchvision import models

    return models.get_model(name, num_classes=classes)


def _builtin(name: str, sizes: Sizes, shape: tuple[int, ...] | None) -> Workload:
    if name == "mlp":
        inputs = torch.randn(sizes.batch, *(shape or (784,)))
        module = architectures.mlp(inputs.shape[-1], classes=sizes.classes)
        return classifier(module, inputs, sizes.classes)
    if name.startswith("transformer"):
        width, heads = (768, 12) if name == "transformer" else (64, 4)
        inputs = torch.randn(sizes.batch, *(shape or (sizes.tokens, width)))
        block = architectures.TransformerBlock(inputs.shape[-1], heads)
        return Workload("", block, (inputs,), {}, torch.randn_like(inputs), F.mse_loss)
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


def _from_file(model: str, path: Path, name: str, shape: tuple[int, ...] | None) -> Workload:
    file = load_file(path)
    if not callable(build := getattr(file, name, None)):
        functions = [key for key, value in vars(file).items() if callable(value)]
        raise RigError(f"{path.name} has no function {name!r}. {nearest(name, functions)}")
    built = build()
    if not (isinstance(built, tuple) and len(built) in (2, 3) and isinstance(built[0], nn.Module)):
        raise RigError(
            f"{model} must return (module, inputs) or (module, inputs, loss), not {built!r:.80}"
        )
    module, inputs, loss = built[0], built[1], built[2] if len(built) > 2 else None
    work = Workload(f"{path.name}:{name}", module, *split_inputs(inputs), weights=f"from {name}()")
    if loss is not None:
        work = replace(work, criterion=lambda output, _: loss(output))
    return _reshaped(work, shape) if shape else work


def _reshaped(work: Workload, shape: tuple[int, ...]) -> Workload:
    if len(work.tensors) != 1:
        raise RigError(
            f"{work.name} has {len(work.tensors)} input tensors, and `input_shape` fits only one. "
            "Set their shapes in the function."
        )
    (old,) = work.tensors.values()
    new = old.flatten()[torch.randint(old.numel(), (len(old), *shape))]  # keeps dtype and range
    args = tuple(new if arg is old else arg for arg in work.args)
    return replace(
        work, args=args, kwargs={k: new if v is old else v for k, v in work.kwargs.items()}
    )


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
