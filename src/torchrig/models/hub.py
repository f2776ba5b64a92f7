"""Loads models from timm and transformers, and makes inputs and a loss that suit them.

The host reads the keyword arguments of `from_timm` and `from_transformers` from this file's source,
to check a config's `model_args` without importing torch.
"""

import contextlib
import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrig.core.errors import RigError, first_line, nearest
from torchrig.models.optional import need
from torchrig.models.workload import Sizes, Workload, batch_first, classifier, default_loss
from torchrig.params import Size, hub_repository, hub_revision


def from_timm(
    name: str,
    sizes: Sizes,
    shape: tuple[int, ...] | None,
    /,
    *,
    pretrained: bool = True,
    **options: Any,
) -> Workload:
    """Load a timm model with random images. `options` go to `timm.create_model`."""
    timm = need("timm", "timm")
    model = f"timm:{name}"
    repository = hub_repository(model)
    revision = hub_revision(model)
    source = f"hf-hub:{repository}@{revision}" if revision else f"hf-hub:{repository}"
    with _naming_failures(model):
        module = timm.create_model(source, pretrained=pretrained, **options)

    images = torch.randn(sizes.batch, *(shape or module.pretrained_cfg["input_size"]))
    if module.num_classes:
        work = classifier(module, images, module.num_classes)
    else:  # a backbone with no head
        work = Workload("", module, (images,))
    return replace(work, weights=_describe_weights(repository, revision, pretrained=pretrained))


def from_transformers(
    name: str,
    sizes: Sizes,
    shape: tuple[int, ...] | None,
    /,
    *,
    pretrained: bool = True,
    tokens: Size | None = None,
    **changes: Any,
) -> Workload:
    """Load a transformers model with random inputs.

    `changes` override attributes of the model's config, such as `num_hidden_layers`.
    """
    transformers = need("transformers", "transformers")
    repository = hub_repository(f"hf:{name}")
    revision = hub_revision(f"hf:{name}")
    with _naming_failures(f"hf:{repository}"):
        config = _load_config(transformers, repository, revision, changes)
        model_class = _model_class(transformers, config)
        if pretrained:
            module = model_class.from_pretrained(
                repository, revision=revision, config=config, dtype=torch.float32
            )
        else:
            # AutoModel is built by `from_config`, and any other class by its constructor.
            build = getattr(model_class, "from_config", model_class)
            module = build(config).float().eval()

    inputs = _make_inputs(module, config, replace(sizes, tokens=tokens or sizes.tokens), shape)
    weights = _describe_weights(repository, revision, pretrained=pretrained)
    work = _add_loss(Workload("", module, kwargs=inputs, weights=weights))
    token_inputs = [f"input.{key}" for key in ("input_ids", "decoder_input_ids") if key in inputs]
    return batch_first(work, token_inputs)


def _load_config(
    transformers: Any, repository: str, revision: str | None, changes: dict[str, Any]
) -> Any:
    """Load the config with `changes`. It is built anew, as some attributes derive from others."""
    config = transformers.AutoConfig.from_pretrained(
        repository, revision=revision, trust_remote_code=False
    )
    if not changes:
        return config

    settings = config.to_dict()
    for key in changes:
        if not hasattr(config, key):
            raise RigError(
                f"The config of hf:{repository} has no {key!r}. {nearest(key, settings)}"
            )
    for key, value in changes.items():
        settings[config.attribute_map.get(key, key)] = value  # GPT-2 calls hidden_size `n_embd`
    if "num_hidden_layers" in changes and "layer_types" not in changes:
        settings.pop("layer_types", None)  # it has one entry for each of the original layers
    return type(config).from_dict(settings)


def _model_class(transformers: Any, config: Any) -> Any:
    """Return the class that the model was published as, so that it keeps its head."""
    for architecture in config.architectures or []:
        model_class = getattr(transformers, architecture, None)
        if model_class is not None:
            return model_class
    return transformers.AutoModel


def _make_inputs(
    module: Any, config: Any, sizes: Sizes, shape: tuple[int, ...] | None
) -> dict[str, Any]:
    """Return random keyword arguments for the module's `forward`."""
    main_input = module.main_input_name
    shape = shape or _usual_shape(main_input, config, sizes)
    inputs: dict[str, Any]
    if main_input == "input_ids":
        tokens = torch.randint(config.get_text_config().vocab_size, (sizes.batch, *shape))
        inputs = {main_input: tokens, "attention_mask": torch.ones_like(tokens)}
    else:
        inputs = {main_input: torch.randn(sizes.batch, *shape)}

    accepted = inspect.signature(module.forward).parameters
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        vocabulary = config.get_text_config(decoder=True).vocab_size
        inputs["decoder_input_ids"] = torch.randint(vocabulary, (sizes.batch, sizes.tokens))
    if "use_cache" in accepted:
        inputs["use_cache"] = False  # as in training
    return inputs


def _usual_shape(main_input: str, config: Any, sizes: Sizes) -> tuple[int, ...]:
    """Return the shape of one sample of text, of an image, of a spectrogram or of raw audio."""
    if main_input == "input_ids":
        return (sizes.tokens,)
    if main_input == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        image_size = getattr(vision, "image_size", 224)
        sides = image_size if isinstance(image_size, list) else [image_size, image_size]
        return (getattr(vision, "num_channels", 3), *sides)
    if main_input == "input_features" and hasattr(config, "max_source_positions"):
        return (config.num_mel_bins, 2 * config.max_source_positions)
    if main_input == "input_values":
        samples_per_token = math.prod(getattr(config, "conv_stride", [320]))
        return (sizes.tokens * samples_per_token,)
    raise RigError(f"There is no usual shape for this model's {main_input}. Give `input_shape`.")


def _add_loss(work: Workload) -> Workload:
    """Give a model that returns class logits random targets and a cross-entropy loss."""
    if next(work.module.parameters()).is_meta:  # it cannot run yet, and no target's value matters
        return replace(work, criterion=_loss_for_any_targets)
    with torch.no_grad():
        logits = _class_logits(work.forward())
    if logits is None:
        return work
    targets = torch.randint(logits.shape[-1], logits.shape[:-1])
    return replace(work, targets=targets, criterion=_cross_entropy)


def _class_logits(output: Any) -> Tensor | None:
    """Return the output's logits, if it has them and they are over at least two classes."""
    logits = getattr(output, "logits", None)
    return logits if logits is not None and logits.shape[-1] >= 2 else None


def _cross_entropy(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(output.logits.flatten(0, -2), targets.flatten())


def _loss_for_any_targets(output: Any, _: None) -> Tensor:
    """Return a cross-entropy against targets of zero, which costs as much as the usual loss.

    This is for a model that could not run at loading, so that its logits' shape was not known.
    """
    logits = _class_logits(output)
    if logits is None:
        return default_loss(output)
    targets = torch.zeros(logits.shape[:-1], dtype=torch.int64, device=logits.device)
    return _cross_entropy(output, targets)


def _describe_weights(repository: str, revision: str | None, *, pretrained: bool) -> str:
    """Say where the weights came from. The hub's cache names each folder after its commit."""
    from huggingface_hub import try_to_load_from_cache

    origin = repository
    config_path = try_to_load_from_cache(repository, "config.json", revision=revision)
    if isinstance(config_path, str):
        origin += f" at {Path(config_path).parent.name}"
    return origin if pretrained else f"random, for the config of {origin}"


@contextlib.contextmanager
def _naming_failures(model: str) -> Iterator[None]:
    """Turn a library's failure to load into an error that names the model."""
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise RigError(f"Cannot load {model}: {first_line(error)}") from None
