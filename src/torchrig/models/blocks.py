"""Finds a model's repeated blocks, which are the units of sharding and of checkpointing."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchrig.models.workload import Workload


def blocks_of(work: Workload) -> list[nn.Module]:
    """Find the blocks from a trial forward pass, which shows how often each module is called."""
    if work.smaller:
        # A large model has no weights yet, and cannot run. Find the blocks of its smaller version,
        # and assume that each module of those classes is called once.
        block_types = {type(block) for block in blocks_of(work.smaller)}
        assumed_calls = Counter(m for m in work.module.modules() if type(m) in block_types)
        return repeated_blocks(work.module, assumed_calls)

    calls = Counter[nn.Module]()

    def count_call(module: nn.Module, *_: object) -> None:
        calls[module] += 1

    hooks = [module.register_forward_hook(count_call) for module in work.module.modules()]
    with torch.no_grad():
        work.few_samples().forward()
    for hook in hooks:
        hook.remove()
    return repeated_blocks(work.module, calls)


def repeated_blocks(
    root: nn.Module, calls: Counter[nn.Module], *, frozen_too: bool = False
) -> list[nn.Module]:
    """Return the outermost members of a Sequential or a ModuleList that qualify as blocks.

    A block runs once in a forward pass, has submodules, and has trained weights that it shares with
    no other module. With `frozen_too`, its weights need not be trained. `calls` says how often each
    module runs in a forward pass.
    """
    owner_counts = Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))

    def is_block(module: nn.Module) -> bool:
        weights = list(module.parameters())
        has_weights = any(frozen_too or weight.requires_grad for weight in weights)
        has_tied_weights = any(owner_counts[id(weight)] > 1 for weight in weights)
        # A lone layer's output is often changed in place, which would lose FSDP's hook on it.
        has_submodules = any(module.children())
        return has_weights and not has_tied_weights and has_submodules and calls[module] == 1

    def blocks_within(parent: nn.Module) -> Iterable[nn.Module]:
        is_container = isinstance(parent, nn.Sequential | nn.ModuleList)
        for child in parent.children():
            if is_container and is_block(child):
                yield child
            else:
                yield from blocks_within(child)

    return list(blocks_within(root))


def checkpoint_blocks(work: Workload) -> None:
    """Make each block recompute its activations in backward."""
    for block in blocks_of(work):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
