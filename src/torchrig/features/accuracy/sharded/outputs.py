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
    """Whether the candidate, which `side` sets up, is sharded, or either model calls collectives.

    Each rank decides this without asking the others, since a candidate that exchanges nothing may
    be compared on one rank alone.
    """
    if any(map(is_sharded, side.model.state.values())):
        return True
    if dist.get_world_size() == 1:
        return False
    if holds_a_slice(recorded.run.side.model, side.model):  # even if it forgot every collective
        return True
    if calls_collectives(ModelRun(side, recorded.inputs, recorded.store)):
        return True
    if recorded.saved:  # a reference that was read from disk cannot be run
        return False
    if recorded.run.side.model.modules[""] is side.model.modules[""]:
        return False  # both sides have the same root module, which has just been run
    return calls_collectives(recorded.run)


def calls_collectives(run: ModelRun) -> bool:
    """Whether a forward and a backward pass of the model call a collective."""
    operators: set[Any] = set()
    with OperatorRecorder(lambda call: operators.add(call.func)):
        run.trained_parameters(_sum_of_outputs)
    return any(map(is_collective, operators))


def _sum_of_outputs(output: Any) -> Tensor:
    """A loss that works on split outputs, where the user's own may need whole ones."""
    terms = []

    def add_term(_path: str, tensor: Tensor) -> None:
        terms.append(elements(whole(tensor)).sum().float().cpu())

    map_tensors(add_term, output)
    return sum(terms, start=torch.zeros(()))


def batch_checksums(inputs: tuple[Any, Any], peers: PeerRanks) -> list[int]:
    """Return a checksum of each rank's inputs, which shows the ranks that got the same ones."""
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
        split_dims = [dim for dim, size in enumerate(tensor.shape) if size < expected.shape[dim]]
        if len(split_dims) != 1:
            return tensor

        (dim,) = split_dims
        with without_modes():
            parts = peers.gather(whole(tensor.detach()).cpu())
            ranks = ranks_that_join(parts, peers.rank, dim, expected)
            parts = [part.to(tensor.device) for part in parts]
        parts[peers.rank] = tensor  # through which the gradient flows back
        return torch.cat([parts[rank] for rank in ranks], dim)

    def join_all(_module: nn.Module, _args: Any, output: Any) -> Any:
        return map_tensors(join, output, "output")

    with root.register_forward_hook(torch.compiler.disable(join_all)):
        yield


def ranks_that_join(parts: list[Tensor], rank: int, dim: int, expected: Tensor) -> range:
    """Return the ranks whose parts, concatenated along `dim`, make this rank's whole output.

    With data parallelism too, they are one axis of the mesh: either adjacent ranks or strided ones.
    The axis is the one whose parts come closer to the `expected` output.
    """
    world_size = len(parts)
    widths = [part.shape[dim] for part in parts]
    group_size = round(expected.shape[dim] / max(widths))
    is_one_axis = 1 < group_size < world_size and world_size % group_size == 0
    if sum(widths) == expected.shape[dim] or not is_one_axis:
        return range(world_size)

    def distance(ranks: range) -> float:
        values = torch.cat([parts[member] for member in ranks], dim)
        return float((values - expected).norm()) if values.shape == expected.shape else math.inf

    start = rank - rank % group_size
    stride = world_size // group_size
    adjacent = range(start, start + group_size)
    strided = range(rank % stride, world_size, stride)
    return min(adjacent, strided, key=distance)


def joined(local: Diagnosis, peers: PeerRanks) -> Diagnosis:
    """Merge all ranks' diagnoses into one that they share. Its end-to-end errors are rank 0's."""
    diagnoses = peers.gather(local)
    verdicts_by_call: dict[tuple[str, int], dict[int, Verdict]] = {}
    notes: list[str] = []
    skipped: list[str] = []
    for rank, diagnosis in enumerate(diagnoses):
        for verdict in diagnosis.calls:
            verdicts_by_call.setdefault((verdict.name, verdict.call), {})[rank] = verdict
        notes += diagnosis.notes
        skipped += diagnosis.skipped
    return replace(
        diagnoses[0],
        calls=[_most_severe(by_rank) for by_rank in verdicts_by_call.values()],
        notes=list(dict.fromkeys(notes)),
        skipped=list(dict.fromkeys(skipped)),
    )


def _most_severe(by_rank: dict[int, Verdict]) -> Verdict:
    """Return the worst of the ranks' verdicts on one call, with the ranks that are at fault."""
    worst = max(by_rank.values(), key=lambda verdict: (verdict.ran, verdict.severity))
    if not worst.is_culprit or worst.ranks:
        return worst
    ranks = tuple(rank for rank, verdict in by_rank.items() if verdict.is_culprit)
    if len(ranks) < len(by_rank) and not worst.symptom:
        worst = replace(worst, symptom=f"it is right on the other ranks, so {DISAGREE}")
    return replace(worst, ranks=ranks)
