"""Tells whether a candidate is split over ranks, and joins the ranks' outputs and diagnoses."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrig.features.accuracy.diagnosis import Diagnosis, Verdict
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import ModelRun, ModelSetup, named_inputs
from torchrig.features.accuracy.sharded.shards import holds_a_slice
from torchrig.features.accuracy.sharded.symptoms import DISAGREE
from torchrig.models.operator_recorder import OperatorRecorder
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import elements, is_sharded, is_strided, whole
from torchrig.torch_internals.dispatch import is_collective, without_modes


def exchanges_tensors(recorded: RecordedReference, side: ModelSetup) -> bool:
    """Whether the candidate is sharded, or either model calls collectives.

    Each rank decides this alone, since any other candidate may be compared on one rank.
    """
    if any(map(is_sharded, side.model.state.values())):
        return True
    if dist.get_world_size() == 1:
        return False
    if holds_a_slice(recorded.run.side.model, side.model):  # even if it forgot every collective
        return True
    if calls_collectives(ModelRun(side, recorded.inputs, recorded.store)):
        return True
    if recorded.saved or recorded.run.side.model.modules[""] is side.model.modules[""]:
        return False
    return calls_collectives(recorded.run)


def calls_collectives(run: ModelRun) -> bool:
    """Whether a forward and a backward pass of the model call a collective."""
    operators: set[Any] = set()
    with OperatorRecorder(lambda call: operators.add(call.func)):
        run.trained_parameters(_any_loss)
    return any(map(is_collective, operators))


def _any_loss(output: Any) -> Tensor:
    """A loss that works on split outputs, where the user's own may need whole ones."""
    terms = [torch.zeros(())]
    map_tensors(lambda _, t: terms.append(elements(whole(t)).sum().float().cpu()), output)
    return sum(terms[1:], terms[0])


def batch_checksums(inputs: tuple[Any, Any], peers: PeerRanks) -> list[int]:
    """A checksum of each rank's inputs, which shows the ranks that were given the same ones."""
    checksum = 0
    for tensor in named_inputs(*inputs).values():
        values = elements(whole(tensor.detach())).cpu().double()
        checksum = zlib.crc32(values.numpy().tobytes(), checksum)
    return peers.gather(checksum)


@contextmanager
def whole_outputs(root: nn.Module, recorded: RecordedReference, peers: PeerRanks) -> Iterator[None]:
    """Join the outputs that the model leaves split, such as vocabulary-parallel logits."""

    def join(path: str, tensor: Tensor) -> Tensor:
        expected = recorded.run.output.get(path)
        if expected is None or not is_strided(tensor) or tensor.ndim != expected.ndim:
            return tensor
        dims = [dim for dim, size in enumerate(tensor.shape) if size < expected.shape[dim]]
        if len(dims) != 1:
            return tensor
        with without_modes():
            parts = peers.gather(whole(tensor.detach()).cpu())
            ranks = ranks_that_join(parts, peers.rank, dims[0], expected)
            others = [part.to(tensor.device) for part in parts]
        return torch.cat([tensor if at == peers.rank else others[at] for at in ranks], dims[0])

    hook = torch.compiler.disable(lambda _, __, output: map_tensors(join, output, "output"))
    with root.register_forward_hook(hook):
        yield


def ranks_that_join(parts: list[Tensor], rank: int, dim: int, expected: Tensor) -> range:
    """The ranks whose parts, concatenated along `dim`, make this rank's whole output.

    With data parallelism too, they are one axis of the mesh: either adjacent ranks or strided ones.
    """
    size, everyone = len(parts), range(len(parts))
    widths = [part.shape[dim] for part in parts]
    count = round(expected.shape[dim] / max(widths))
    if sum(widths) == expected.shape[dim] or not 1 < count < size or size % count:
        return everyone
    start, stride = rank - rank % count, size // count

    def distance(ranks: range) -> float:
        values = torch.cat([parts[at] for at in ranks], dim)
        return float((values - expected).norm()) if values.shape == expected.shape else math.inf

    return min(everyone[start : start + count], everyone[rank % stride :: stride], key=distance)


def joined(own: Diagnosis, peers: PeerRanks) -> Diagnosis:
    """Merge all ranks' diagnoses into one that they share. Its end-to-end errors are rank 0's."""
    everyone = peers.gather(own)
    by_call: dict[tuple[str, int], dict[int, Verdict]] = {}
    for rank, diagnosis in enumerate(everyone):
        for verdict in diagnosis.calls:
            by_call.setdefault((verdict.name, verdict.call), {})[rank] = verdict
    notes = dict.fromkeys(note for diagnosis in everyone for note in diagnosis.notes)
    skipped = dict.fromkeys(reason for diagnosis in everyone for reason in diagnosis.skipped)
    calls = [*map(_most_severe, by_call.values())]
    return replace(everyone[0], calls=calls, notes=list(notes), skipped=list(skipped))


def _most_severe(by_rank: dict[int, Verdict]) -> Verdict:
    worst = max(by_rank.values(), key=lambda verdict: (verdict.ran, verdict.severity))
    if not worst.is_culprit or worst.ranks:
        return worst
    ranks = tuple(rank for rank, verdict in by_rank.items() if verdict.is_culprit)
    if len(ranks) < len(by_rank) and not worst.symptom:
        worst = replace(worst, symptom=f"it is right on the other ranks, so {DISAGREE}")
    return replace(worst, ranks=ranks)
