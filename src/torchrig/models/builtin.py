"""Builds the built-in and torchvision models, each with a random batch and a loss.

A seed must always give the same weights and data, so the order of the random draws matters here.
The workloads have an empty name, which catalog.py fills in.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrig.core.errors import RigError, nearest
from torchrig.core.sources import call_with
from torchrig.models import architectures, language
from torchrig.models.workload import Sizes, Workload, batch_first, classifier
from torchrig.params import LANGUAGE_MODELS, SMALL

SampleShape = tuple[int, ...] | None  # the config's `input_shape`, if it has one

_WITH_AUX_HEADS = ("googlenet", "inception_v3")


def from_builtin(name: str, sizes: Sizes, shape: SampleShape, /, **args: Any) -> Workload:
    """Build one of `params.BUILTIN_MODELS`. Only the language models take `args`."""
    if name.removesuffix("_small") in LANGUAGE_MODELS:
        return _language_model(name, sizes, shape, args)
    if args:
        raise RigError(f"{name} takes no arguments, and was given {', '.join(args)}.")

    if name == "mlp":
        return _mlp(sizes, shape)
    if name.startswith("transformer"):
        return _transformer_block(name, sizes, shape)
    if name.startswith("cyclegan"):
        return _cyclegan(name, sizes, shape)
    return _resnet(name, sizes, shape)


def from_torchvision(name: str, sizes: Sizes, shape: SampleShape) -> Workload:
    from torchvision import models

    classifiers = models.list_models(models)
    if name not in classifiers:
        suggestion = nearest(name, classifiers)
        raise RigError(f"torchvision has no classification model {name!r}. {suggestion}")

    options = {"aux_logits": False, "init_weights": True} if name in _WITH_AUX_HEADS else {}
    module = models.get_model(name, weights=None, **options)
    pixels = getattr(module, "image_size", 299 if name == "inception_v3" else 224)
    return classifier(module, _random_images(sizes.batch, shape, pixels), classes=1000)


def _language_model(name: str, sizes: Sizes, shape: SampleShape, args: dict[str, Any]) -> Workload:
    defaults = {"tokens": shape[0] if shape else sizes.tokens}
    if name.endswith("_small"):
        defaults |= SMALL
    build = getattr(language, name.removesuffix("_small"))
    model = call_with(name, build, defaults | args)

    text = torch.randint(model.vocab, (sizes.batch, model.tokens + 1))
    tokens = text[:, :-1].contiguous()
    labels = text[:, 1:].contiguous()
    # Given labels, the model returns its own loss.
    work = Workload("", model, (tokens, labels), criterion=lambda loss, _: loss)
    return batch_first(work, token_inputs=["input[0]"])


def _mlp(sizes: Sizes, shape: SampleShape) -> Workload:
    inputs = torch.randn(sizes.batch * sizes.mlp_factor, *(shape or (784,)))
    module = architectures.mlp(inputs.shape[-1], classes=sizes.classes)
    return classifier(module, inputs, sizes.classes)


def _transformer_block(name: str, sizes: Sizes, shape: SampleShape) -> Workload:
    width, heads = (768, 12) if name == "transformer" else (64, 4)
    definition = ""
    # Tensor parallelism gives each shard whole heads, so use more heads if the width allows it.
    shardable_heads = math.lcm(heads, sizes.shards)
    if shardable_heads != heads and width % shardable_heads == 0:
        heads = shardable_heads
        definition = f"{name} with {heads} heads"

    inputs = torch.randn(sizes.batch, *(shape or (sizes.tokens, width)))
    block = architectures.TransformerBlock(inputs.shape[-1], heads)
    targets = torch.randn_like(inputs)
    return Workload(
        "", block, (inputs,), targets=targets, criterion=F.mse_loss, definition=definition
    )


def _cyclegan(name: str, sizes: Sizes, shape: SampleShape) -> Workload:
    images = _random_images(sizes.batch, shape, sizes.pixels)
    if name == "cyclegan":
        generator = architectures.cyclegan(filters=64, blocks=9)
    else:
        generator = architectures.cyclegan(filters=8, blocks=2)
    targets = torch.rand_like(images) * 2 - 1  # in the range of the generator's final tanh
    # CycleGAN's own L1 loss has a jump in the gradient, at which two precisions may disagree.
    return Workload("", generator, (images,), targets=targets, criterion=F.mse_loss)


def _resnet(name: str, sizes: Sizes, shape: SampleShape) -> Workload:
    images = _random_images(sizes.batch, shape, sizes.pixels)
    if name == "resnet_small":
        return classifier(architectures.resnet_small(sizes.classes), images, sizes.classes)

    from torchvision import models

    return classifier(models.get_model(name, num_classes=sizes.classes), images, sizes.classes)


def _random_images(batch: int, shape: SampleShape, pixels: int) -> Tensor:
    return torch.randn(batch, *(shape or (3, pixels, pixels)))
