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

_SHORTEST_DEFAULT_LENGTH = 8


def resize_to_each_length(
    ctx: Context, work: Workload, lengths: Sequence[int] | None, runs: int
) -> Iterator[tuple[int, Workload]]:
    """Yield each sequence length, with the workload resized to that length.

    By default the lengths are the model's own, and a half and a quarter of it where those divide
    by `runs`, the number of equal pieces into which the split cuts a sequence. A length at which
    the model fails is reported and left out.
    """
    tokens = attention_length(work.checked.few_samples().copy(ctx.device))
    if input_length(work.checked) != tokens:  # as with an image, whose patches are the tokens
        if lengths:
            raise RigError(
                f"lengths: {work.name} does not have its {tokens} tokens along dimension 1 of its "
                "input. Sweep an argument of its function instead."
            )
        yield tokens, work
        return

    original_length = input_length(work)
    for length in sorted(set(lengths or _default_lengths(original_length, runs))):
        resized = _resize_sequences(work, length)
        try:
            with torch.no_grad():
                probe = resized.checked.copy(ctx.device)
                if length != original_length and not probe.loss(probe.forward()).isfinite():
                    raise ValueError("its loss is not finite, as when no token has a label")
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            reason = f"it does not run at that length: {str(error).strip():.200}"
            ctx.omit(f"{work.name} at {length} tokens", reason)
        else:
            yield length, resized


def input_length(work: Workload) -> int:
    """Return the size of dimension 1 of the token ids, or else of the first input."""
    sequences = work.token_ids
    if sequences is None:
        sequences = next(iter(work.tensors.values()))
    return sequences.shape[1] if sequences.ndim > 1 else 0


def _default_lengths(original_length: int, runs: int) -> list[int]:
    lengths = [original_length]
    for divisor in (2, 4):
        length = original_length // divisor
        if original_length % (divisor * runs) == 0 and length >= _SHORTEST_DEFAULT_LENGTH:
            lengths.append(length)
    return lengths


def _resize_sequences(work: Workload, length: int) -> Workload:
    """Cut the sequences short, or repeat them, to `length` tokens.

    A large model is checked through `work.smaller`, whose sequences are cut but never made longer.
    """
    original_length = input_length(work)

    def resize(_: str, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or tensor.shape[1] != original_length:
            return tensor
        return tensor.index_select(1, torch.arange(length) % original_length)

    resized = work.with_inputs(map_inputs(resize, work.all_inputs))
    if work.smaller and length < input_length(work.smaller):
        return replace(resized, smaller=_resize_sequences(work.smaller, length))
    return resized
