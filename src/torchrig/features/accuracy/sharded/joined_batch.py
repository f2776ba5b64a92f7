"""Records a one-process reference on all ranks' inputs, and gives each rank its share of the run.

The joined batch is all ranks' inputs, concatenated. A rank's share of a joined tensor is the part
that belongs to that rank's own samples or tokens.

The reference's loss is the sum of the ranks' own losses. So a rank's gradient of an activation is
its share of the reference's gradient. For a tensor that all ranks hold, such as a weight, the
ranks' mean gradient is the reference's gradient divided by the number of batches.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.accuracy.judge.reference import RecordedReference, record_reference
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import (
    Key,
    ModelRun,
    RecordedCall,
    TensorSnapshots,
    map_inputs,
    named_inputs,
    scalar_arguments,
)
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.sharded.outputs import batch_checksums
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import is_sharded, is_strided, shape_of
from torchrig.torch_internals.dispatch import without_modes

Shapes = dict[tuple[Key, str], torch.Size]  # of each call's inputs and outputs, by their paths
_ROOT: Key = ("", 0)  # the call of the model itself
_CANNOT_JOIN = 'batch="joined" cannot join the ranks\' inputs'


@dataclass(frozen=True)
class Share:
    """The range along one dimension of a joined tensor that is this rank's."""

    dim: int
    start: int
    length: int
    order: tuple[int, ...] = ()  # the joined indices, rank by rank, where those are not in order

    def of(self, joined: Tensor) -> Tensor:
        """Return this rank's part of a joined tensor.

        The range is cut short if it does not fit, as when jitter has changed a route.
        """
        span = slice(self.start, self.start + self.length)
        if self.order and joined.shape[self.dim] == len(self.order):
            indices = torch.tensor(self.order[span], device=joined.device)
            return joined.index_select(self.dim, indices)
        earlier_dims = (slice(None),) * self.dim
        return joined[(*earlier_dims, span)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Put all ranks' parts together into the joined tensor."""
        return _concatenate(parts, self.dim, self.order)


Shares = dict[tuple[Key, str], Share]  # keyed like Shapes


@dataclass(frozen=True)
class JoinedBatch:
    """All ranks' inputs, concatenated in the order of the ranks.

    `how` is the argument `batch` of `compare`. With "joined", each rank has its own samples. With
    "sequence", it has one run of every sequence's tokens, and with "zigzag" a run from each end.
    """

    peers: PeerRanks
    ranks: list[int]  # for each batch that was joined, the first rank that has it
    own: int  # the index of this rank's batch, in `ranks` and `sizes`
    sizes: list[int]  # each batch's number of samples, or if tokens are joined its sequence length
    inputs: tuple[Any, Any]  # the joined args and kwargs
    how: str = "joined"

    def join_alike(self, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
        """Join other inputs of the same shapes. All ranks must call this together."""
        return join_inputs(inputs, self.peers, self.own, self.how).inputs

    def own_output(self, output: Any, share: Callable[[str, Tensor], Share | None]) -> Any:
        """Return this rank's share of the reference's output. All ranks must run backward together.

        `share` finds the Share of one output tensor, from its path and its joined values.
        """

        def take_share(path: str, joined: Tensor) -> Tensor:
            return _OwnOutput.apply(joined, share(path, joined), self)

        return map_tensors(take_share, output, "output")

    def share(self, joined: torch.Size, by_rank: Sequence[torch.Size | None]) -> Share | None:
        """Find this rank's share of a tensor, given its shape on each rank. None means all of it.

        The batch lies along the first dimension in which the ranks' sizes add up to the joined one.
        """
        if len(self.ranks) < 2:
            return None
        shapes = []
        for rank in self.ranks:
            shape = by_rank[rank]
            if shape is None or len(shape) != len(joined):
                return None
            shapes.append(shape)

        for dim, size in enumerate(joined):
            sizes = [shape[dim] for shape in shapes]
            if size and sum(sizes) == size:
                order = () if self.how == "joined" else _token_order(self.how, self.sizes, size)
                return Share(dim, start=sum(sizes[: self.own]), length=sizes[self.own], order=order)
        return None

    def own_gradient(self, joined: Tensor, share: Share | None) -> Tensor:
        """Return this rank's share of a gradient, or the ranks' mean if they all hold it."""
        return share.of(joined) if share else joined / len(self.ranks)


def _concatenate(parts: Sequence[Tensor], dim: int, order: tuple[int, ...]) -> Tensor:
    """Concatenate the ranks' parts, and undo their `order` if they have one."""
    joined = torch.cat(list(parts), dim)
    if order:
        return joined.index_select(dim, torch.tensor(order).argsort())
    return joined


def _token_order(split: str, lengths: list[int], size: int) -> tuple[int, ...]:
    """Return the indices of a joined dimension as the ranks hold them, rank after rank.

    A dimension of this `size` holds one sequence, or several that were flattened into it. Rank i
    has `lengths[i]` tokens of each: one run of them, or with "zigzag" a run from each end. The
    result is empty if the dimension does not hold whole sequences.
    """
    tokens = sum(lengths)
    if size % tokens:
        return ()
    indices = torch.arange(size).view(-1, tokens)  # [sequences, tokens]
    if split == "sequence":
        parts = list(indices.split(lengths, dim=1))
    else:
        runs = indices.chunk(2 * len(lengths), dim=1)
        parts = [torch.cat([runs[rank], runs[-1 - rank]], dim=1) for rank in range(len(lengths))]
    return tuple(torch.cat([part.flatten() for part in parts]).tolist())


def join_inputs(
    inputs: tuple[Any, Any], peers: PeerRanks, replica: int, how: str = "joined"
) -> JoinedBatch:
    """Concatenate the ranks' inputs along their first dimension, or along that of their tokens.

    Ranks with equal inputs and the same `replica` number work on one batch together, as in tensor
    parallelism, and that batch is taken once.
    """
    tensors_by_rank = peers.gather(peers.raising_everywhere(lambda: _tensors_to_join(inputs)))
    if any(tensors.keys() != tensors_by_rank[0].keys() for tensors in tensors_by_rank):
        raise RigError(f"{_CANNOT_JOIN}: the ranks give different numbers or names of tensors.")
    _require_equal_scalars(inputs, peers)

    batch_ids = list(zip(batch_checksums(inputs, peers), peers.gather(replica), strict=True))
    first_ranks = sorted({batch_ids.index(batch_id) for batch_id in batch_ids})
    batches = [tensors_by_rank[rank] for rank in first_ranks]
    if how == "joined":
        sizes = [_sample_count(batch) for batch in batches]
        join_parts = partial(_join_samples, sizes=sizes)
    else:
        sizes = _sequence_lengths(how, batches)
        join_parts = partial(_join_tokens, split=how, lengths=sizes)

    joined: dict[int, Tensor] = {}  # one tensor that was passed twice stays one

    def join(path: str, local: Tensor) -> Tensor:
        if id(local) not in joined:
            values = join_parts(path, [batch[path] for batch in batches])
            joined[id(local)] = values.to(local.device).requires_grad_(local.requires_grad)
        return joined[id(local)]

    first_with_this_batch = batch_ids.index(batch_ids[peers.rank])
    return JoinedBatch(
        peers=peers,
        ranks=first_ranks,
        own=first_ranks.index(first_with_this_batch),
        sizes=sizes,
        inputs=map_inputs(join, *inputs),
        how=how,
    )


def _require_equal_scalars(inputs: tuple[Any, Any], peers: PeerRanks) -> None:
    first, *others = peers.gather(scalar_arguments(*inputs))
    for other in others:
        if repr(other) != repr(first):
            raise RigError(f"{_CANNOT_JOIN}: one rank's other arguments are {other}, not {first}.")


def _sample_count(tensors: dict[str, Tensor]) -> int:
    """Return the length of the first input that is not a single number, or else 0."""
    return next((len(tensor) for tensor in tensors.values() if tensor.ndim), 0)


def _tensors_to_join(inputs: tuple[Any, Any]) -> dict[str, Tensor]:
    tensors = named_inputs(*inputs)
    for path, tensor in tensors.items():
        if is_sharded(tensor) or not is_strided(tensor):
            raise RigError(f"{_CANNOT_JOIN}: {path} is a DTensor, or is sparse or nested.")
    if not _sample_count(tensors):
        raise RigError(f"{_CANNOT_JOIN}: a rank has no samples.")
    return {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors.items()}


def _join_samples(path: str, parts: list[Tensor], sizes: list[int]) -> Tensor:
    """Concatenate one input, unless it is the same on all ranks and has no row for each sample."""
    has_samples = all(part.shape[:1] == (size,) for part, size in zip(parts, sizes, strict=True))
    if not has_samples and all(torch.equal(part, parts[0]) for part in parts):
        return parts[0]
    if not all(part.ndim for part in parts):
        raise RigError(f"{_CANNOT_JOIN}: {path} is a single number that differs between ranks.")
    if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
        shapes = " and ".join(dict.fromkeys(str(list(part.shape)) for part in parts))
        raise RigError(
            f"{_CANNOT_JOIN}: {path} has the shapes {shapes}. Only the first dimension may differ,"
            " so pad them alike."
        )
    return torch.cat(parts)


def _sequence_lengths(split: str, batches: list[dict[str, Tensor]]) -> list[int]:
    """Return each batch's tokens: the second dimension of its first input that has one."""
    lengths = []
    for batch in batches:
        second_dims = [tensor.shape[1] for tensor in batch.values() if tensor.ndim > 1]
        if not second_dims or not second_dims[0]:
            raise RigError(f'batch="{split}" needs an input whose second dimension is its tokens.')
        lengths.append(second_dims[0])
    if split == "zigzag" and (len(set(lengths)) > 1 or lengths[0] % 2):
        raise RigError(f'batch="zigzag" needs two equal runs on each rank, not {lengths} tokens.')
    return lengths


def _join_tokens(path: str, parts: list[Tensor], split: str, lengths: list[int]) -> Tensor:
    """Join one input along its tokens, unless it has none and is the same on all ranks."""
    for dim in (1, 0):  # the input is [samples, tokens, ...], or else [tokens, ...]
        has_tokens = all(
            part.ndim > dim and part.shape[dim] == length
            for part, length in zip(parts, lengths, strict=True)
        )
        other_dims = {(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}
        if has_tokens and len(other_dims) == 1:
            return _concatenate(parts, dim, _token_order(split, lengths, sum(lengths)))
    if all(torch.equal(part, parts[0]) for part in parts):
        return parts[0]
    raise RigError(
        f'batch="{split}" cannot join {path}: it differs between the ranks, and does not have their'
        " tokens along its first or second dimension."
    )


def shapes_of_calls(run: ModelRun) -> Shapes:
    """Make a forward pass of the candidate, and return the shapes that its calls take and give."""

    def unrelated_loss(_output: Any) -> Tensor:
        return torch.zeros((), requires_grad=True)  # so that backward never enters the model

    def note_shape(_kind: str, _key: Key, _path: str, tensor: Tensor) -> torch.Size:
        return shape_of(tensor)

    run.unrecorded()  # `record` needs what this first run finds out
    run.record(unrelated_loss, note_shape)
    shapes: Shapes = {}
    for key, call in run.calls.items():
        for path, shape in (call.inputs | call.outputs).items():
            shapes[key, path] = shape
    return shapes


@dataclass(frozen=True)
class JoinedReference(RecordedReference):
    """A rank's share of the reference's run, which stands where a run on its own batch would."""

    batch: JoinedBatch = field(kw_only=True)
    joined_calls: dict[Key, RecordedCall] = field(kw_only=True)  # before any share was taken
    shares: Shares = field(kw_only=True)


class _OwnOutput(torch.autograd.Function):
    """Takes this rank's share of an output. Its backward joins the gradients of all ranks."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, share: Share | None, batch: JoinedBatch) -> Tensor:
        ctx.share = share
        ctx.batch = batch
        return (share.of(joined) if share else joined).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with without_modes():
            gradients = ctx.batch.peers.gather(gradient.detach().to("cpu", copy=True))
        parts = [gradients[rank] for rank in ctx.batch.ranks]
        joined = ctx.share.join(parts) if ctx.share else torch.stack(parts).sum(0)
        return joined.to(gradient.device), None, None


def record_joined(
    model: FunctionalModule,
    inputs: tuple[Any, Any],
    loss: Callable[[Any], Tensor],
    store: Store,
    batch: JoinedBatch,
    candidate_shapes: Shapes,
) -> JoinedReference:
    """Record the reference on the joined batch. `inputs` and `loss` are this rank's own."""
    shapes_by_rank = batch.peers.gather(candidate_shapes)
    is_recording = True

    def find_share(key: Key, path: str, joined_shape: torch.Size) -> Share | None:
        return batch.share(joined_shape, [shapes.get((key, path)) for shapes in shapes_by_rank])

    def find_output_share(path: str, joined_output: Tensor) -> Share | None:
        return find_share(_ROOT, path, joined_output.shape)

    def local_loss(output: Any) -> Tensor:
        # The recording keeps this loss, and it is later applied to the candidate's output too.
        # That output is already one rank's share, so only the reference's is cut.
        if is_recording:
            output = batch.own_output(output, find_output_share)
        return loss(output)

    joined = record_reference(model, batch.inputs, local_loss, store)
    is_recording = False

    shares: Shares = {}
    for key, call in joined.run.calls.items():
        for path, stored in (call.inputs | call.outputs).items():
            if stored.layout.form != str(torch.strided):
                continue
            share = find_share(key, path, stored.layout.shape)
            if share:
                shares[key, path] = share

    local = replace(
        joined,
        run=_local_run(joined.run, batch, shares),
        keeper=_local_snapshots(joined.keeper, batch),
        inputs=inputs,
    )
    return JoinedReference(**vars(local), batch=batch, joined_calls=joined.run.calls, shares=shares)


def _local_run(joined_run: ModelRun, batch: JoinedBatch, shares: Shares) -> ModelRun:
    """Return a copy of the run, in which each tensor is this rank's share."""
    parts: dict[tuple[StoredTensor, Share], StoredTensor] = {}  # a tensor passed twice stays one

    def take_shares(key: Key, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        local = dict(tensors)
        for path, stored in tensors.items():
            share = shares.get((key, path))
            if share:
                part = _derive_lazily(stored, share, share.of)
                local[path] = parts.setdefault((stored, share), part)
        return local

    run = copy.copy(joined_run)
    run.calls = {}
    for key, call in joined_run.calls.items():
        gradients = {
            path: own_stored_gradient(stored, batch, shares.get((key, path)))
            for path, stored in call.gradients.items()
        }
        run.calls[key] = replace(
            call,
            inputs=take_shares(key, call.inputs),
            outputs=take_shares(key, call.outputs),
            gradients=gradients,
        )
    run.output = {}
    for path, tensor in joined_run.output.items():
        share = shares.get((_ROOT, path))
        run.output[path] = share.of(tensor) if share else tensor
    return run


def _local_snapshots(joined: TensorSnapshots, batch: JoinedBatch) -> TensorSnapshots:
    """Return a copy of the snapshots, in which each weight's gradient is the ranks' mean."""
    snapshots = copy.copy(joined)
    snapshots.state = dict(joined.state)
    for (kind, name), stored in joined.state.items():
        if "gradient" in kind:
            snapshots.state[kind, name] = own_stored_gradient(stored, batch, share=None)
    return snapshots


def own_stored_gradient(
    stored: StoredTensor, batch: JoinedBatch, share: Share | None
) -> StoredTensor:
    """Return `batch.own_gradient` of a recorded gradient, to be computed on demand."""
    return _derive_lazily(stored, share, partial(batch.own_gradient, share=share))


def _derive_lazily(
    stored: StoredTensor, share: Share | None, derive: Callable[[Tensor], Tensor]
) -> StoredTensor:
    """Return `derive` of a stored tensor, which is computed on demand to save memory.

    The result has the shape of `share`, or without one the shape of `stored`.
    """
    layout = stored.layout
    if share:
        shape = list(layout.shape)
        shape[share.dim] = share.length
        layout = replace(layout, shape=torch.Size(shape), stride=(), offset=0)
    return StoredTensor(layout, lambda: derive(stored.values()))
