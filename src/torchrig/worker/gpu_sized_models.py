"""The models that the `full` preset sizes to the GPU's memory, such as a bfloat16 `llama`."""

from typing import Any

from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.workload import Workload
from torchrig.params import DefinedModel
from torchrig.worker.context import Context

_SHAPES = {
    "llama_1b_bf16": {"layers": 20, "width": 2048, "heads": 16},
    "llama_370m_bf16": {"layers": 24, "width": 1024, "heads": 8},
    "llama_130m_bf16": {"layers": 12, "width": 768, "heads": 6},
}
# Each row has the least GiB that a card must have, a model, and a batch size. A training step takes
# about half of such a card.
_BY_MEMORY = (
    (70, "llama_1b_bf16", 8),
    (38, "llama_1b_bf16", 3),
    (20, "llama_370m_bf16", 3),
    (7, "llama_130m_bf16", 2),
)
_TOKENS = 2048
_SMALL_CARD_GIB = 20  # six float32 steps of the default models hold 9 GiB before any activation


def is_small_card(ctx: Context) -> bool:
    """Whether the GPU is too small for the default models of the `full` preset.

    The answer is no if the user has chosen the models, since those are never shrunk.
    """
    if ctx.preset != "full" or devices.runs_on_cpu(ctx.device) or "model" in ctx.configured:
        return False
    memory_bytes: int = devices.describe(ctx.device)["memory_bytes"] or 0
    return 0 < memory_bytes < _SMALL_CARD_GIB * 2**30


def large_llama(ctx: Context, optimizer: Any) -> list[Workload]:
    """Return a list of one llama that suits the GPU's memory.

    The list is empty unless `full` runs an experiment's default models on an accelerator.
    """
    user_choices = ctx.configured & {"model", "model_args", "weights", "batch", "input_shape"}
    if ctx.preset != "full" or devices.runs_on_cpu(ctx.device) or user_choices:
        return []
    hardware = devices.describe(ctx.device)
    sized = choose_for_memory(hardware["memory_bytes"] or 0)
    if sized is None or "bfloat16" not in hardware["native_dtypes"]:
        ctx.omit("a large llama", "it needs bfloat16 arithmetic, and 8 GB of device memory")
        return []
    model, batch = sized
    return [catalog.load(model, batch=batch, seed=ctx.seed, optimizer=optimizer)]


def choose_for_memory(memory_bytes: int) -> tuple[DefinedModel, int] | None:
    """Return the model and batch for a GPU's total memory, so equal GPUs get the same work."""
    for least_gib, name, batch in _BY_MEMORY:
        if memory_bytes >= least_gib * 2**30:
            args = _SHAPES[name] | {"tokens": _TOKENS, "attention": "fused", "dtype": "bfloat16"}
            return DefinedModel(name, "llama", args), batch
    return None
