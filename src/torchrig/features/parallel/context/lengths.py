"""The same model on sequences of other lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.parallel.context.sequence import attention_length
from torchrig.models.batch import map_inputs
from torchrig.models.workload import Workload
from torchrig.worker.context import Context

_SHORTEST = 8  # of the lengths that are chosen by default


def at_each_length(
    ctx: Context, work: Workload, lengths: Sequence[int] | None, runs: int
) -> Iterator[tuple[int, Workload]]:
    """By default a quarter, a half and all of its own, if they divide into `runs` equal runs."""
    tokens = attention_length(work.checked.few_samples().copy(ctx.device))
    if input_length(work.checked) != tokens:
        if lengths:
            raise RigError(
                f"lengths: {work.name} does not have its {tokens} tokens along dimension 1 of its "
                "input. Sweep an argument of its function instead."
            )
        yield tokens, work
        return
    own = input_length(work)
    shorter = [own // part for part in (4, 2) if own % (part * runs) == 0]
    for length in sorted({*lengths} if lengths else {own, *(n for n in shorter if n >= _SHORTEST)}):
        changed = _with_length(work, length)
        try:
            with torch.no_grad():
                probe = changed.checked.copy(ctx.device)
                if length != own and not probe.loss(probe.forward()).isfinite():
                    raise ValueError("its loss is not finite, as when no token has a label")
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            reason = f"it does not run at that length: {str(error).strip():.200}"
            ctx.omit(f"{work.name} at {length} tokens", reason)
        else:
            yield length, changed


def input_length(work: Workload) -> int:
    ids = work.token_ids if work.token_ids is not None else next(iter(work.tensors.values()))
    return ids.shape[1] if ids.ndim > 1 else 0


def _with_length(work: Workload, length: int) -> Workload:
    """Its sequences are cut short, or repeated. A smaller model is never made longer."""
    own = input_length(work)

    def resized(_: str, tensor: Tensor) -> Tensor:
        if tensor.shape[1:2] != (own,):
            return tensor
        return tensor.index_select(1, torch.arange(length) % own)

    changed = work.with_inputs(map_inputs(resized, work.all_inputs))
    if work.smaller and length < input_length(work.smaller):
        return replace(changed, smaller=_with_length(work.smaller, length))
    return changed
