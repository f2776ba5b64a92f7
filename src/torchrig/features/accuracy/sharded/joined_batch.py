"""Records a one-process reference on all ranks' inputs, and gives each rank its share of that.

The reference's loss is the sum of the ranks' own losses. So a rank's gradient of an activation is
its share of the reference's, and the ranks' mean gradient of anything that they all hold, such as a
weight, is the reference's divided by the number of batches.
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
    map_inputs,
    named_inputs,
)
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.sharded.outputs import batch_checksums
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import is_sharded, is_strided, shape_of
from torchrig.torch_internals.dispatch import without_modes

Shapes = dict[tuple[Key, str], torch.Size]  # of each call's inputs and outputs, by their paths
_CANNOT_JOIN = 'batch="joined" cannot join the ranks\' inputs'


@dataclass(frozen=True)
class Share:
    """The range along one dimension of a joined tensor that is this rank's."""

    dim: int
    start: int
    length: int
    order: tuple[int, ...] = ()  # the joined indices, rank by rank, where those are not in order

    def of(self, joined: Tensor) -> Tensor:
        """The range is cut short if it does not fit, as when jitter has changed a route."""
        if self.order and joined.shape[self.dim] == len(self.order):
            own = self.order[self.start : self.start + self.length]
            return joined.index_select(self.dim, torch.tensor(own, device=joined.device))
        return joined[(slice(None),) * self.dim + (slice(self.start, self.start + self.length),)]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        joined = torch.cat([*parts], self.dim)
        if self.order:
            return joined.index_select(self.dim, torch.tensor(self.order).argsort())
        return joined


@dataclass(frozen=True)
class JoinedBatch:
    """All ranks' inputs, concatenated in the order of the ranks."""

    peers: PeerRanks
    ranks: list[int]  # for each batch that was joined, the first rank that has it
    own: int  # which of those batches this rank has
    sizes: list[int]  # the samples in each, or the tokens of each of its sequences
    inputs: tuple[Any, Any]
    how: str = "joined"  # or sequence, or zigzag

    def join_alike(self, inputs: tuple[Any, Any]) -> tuple[Any, Any]:
        """Join other inputs of the same shapes. All ranks must call this together."""
        return join_inputs(inputs, self.peers, self.own, self.how).inputs

    def own_output(self, output: Any, share: Callable[[str, Tensor], Share | None]) -> Any:
        """This rank's share of the reference's output. All ranks must call backward together."""
        return map_tensors(lambda at, t: _OwnOutput.apply(t, share(at, t), self), output, "output")

    def share(self, joined: torch.Size, by_rank: Sequence[torch.Size | None]) -> Share | None:
        """This rank's share of a tensor, given its shape on each rank. None means all of it.

        The batch lies along the first dimension in which the ranks' sizes add up to the joined one.
        """
        shapes = [shape for rank in self.ranks if (shape := by_rank[rank]) is not None]
        if not 1 < len(shapes) == len(self.ranks) or {*map(len, shapes)} != {len(joined)}:
            return None
        for dim, size in enumerate(joined):
            sizes = [shape[dim] for shape in shapes]
            if size and sum(sizes) == size:
                order = () if self.how == "joined" else _token_order(self.how, self.sizes, size)
                return Share(dim, sum(sizes[: self.own]), sizes[self.own], order)
        return None

    def own_gradient(self, joined: Tensor, share: Share | None) -> Tensor:
        return share.of(joined) if share else joined / len(self.ranks)


def _token_order(how: str, lengths: list[int], size: int) -> tuple[int, ...]:
    """A dimension of this `size` holds one sequence, or several that were flattened into it."""
    tokens, ranks = sum(lengths), len(lengths)
    if size % tokens:
        return ()
    places = torch.arange(size).view(-1, tokens)
    if how == "sequence":
        parts = list(places.split(lengths, 1))
    else:
        runs = places.chunk(2 * ranks, 1)
        parts = [torch.cat([runs[rank], runs[-1 - rank]], 1) for rank in range(ranks)]
    return tuple(torch.cat([part.flatten() for part in parts]).tolist())


def join_inputs(
    inputs: tuple[Any, Any], peers: PeerRanks, replica: int, how: str = "joined"
) -> JoinedBatch:
    """Concatenate the ranks' inputs along their first dimension, or along that of their tokens.

    Ranks with equal inputs and the same `replica` number work on one batch together, as in tensor
    parallelism, and that batch is taken once.
    """
    everyone = peers.gather(peers.raising_everywhere(lambda: _tensors_to_join(inputs)))
    if any(each.keys() != everyone[0].keys() for each in everyone):
        raise RigError(f"{_CANNOT_JOIN}: the ranks give different numbers or names of tensors.")
    args, kwargs = inputs
    given = [*enumerate(args), *sorted(kwargs.items())]
    settings = peers.gather([(at, v) for at, v in given if isinstance(v, int | float | str)])
    if other := next((each for each in settings if repr(each) != repr(settings[0])), None):
        raise RigError(
            f"{_CANNOT_JOIN}: one rank's other arguments are {other}, not {settings[0]}."
        )
    labels = list(zip(batch_checksums(inputs, peers), peers.gather(replica), strict=True))
    ranks = sorted({labels.index(label) for label in labels})
    batches = [everyone[rank] for rank in ranks]
    if how == "joined":
        sizes = [next(len(t) for t in batch.values() if t.ndim) for batch in batches]
        join_parts = partial(_joined_tensor, sizes=sizes)
    else:
        sizes = _sequence_lengths(how, batches)
        join_parts = partial(_joined_sequence, how=how, lengths=sizes)
    made: dict[int, Tensor] = {}  # one tensor that was passed twice stays one

    def join(path: str, own: Tensor) -> Tensor:
        if id(own) not in made:
            values = join_parts(path, [batch[path] for batch in batches])
            made[id(own)] = values.to(own.device).requires_grad_(own.requires_grad)
        return made[id(own)]

    own = ranks.index(labels.index(labels[peers.rank]))
    return JoinedBatch(peers, ranks, own, sizes, map_inputs(join, args, kwargs), how)


def _tensors_to_join(inputs: tuple[Any, Any]) -> dict[str, Tensor]:
    tensors = named_inputs(*inputs)
    for path, tensor in tensors.items():
        if is_sharded(tensor) or not is_strided(tensor):
            raise RigError(f"{_CANNOT_JOIN}: {path} is a DTensor, or is sparse or nested.")
    if not next((len(tensor) for tensor in tensors.values() if tensor.ndim), 0):
        raise RigError(f"{_CANNOT_JOIN}: a rank has no samples.")
    return {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors.items()}


def _joined_tensor(path: str, parts: list[Tensor], sizes: list[int]) -> Tensor:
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


def _sequence_lengths(how: str, batches: list[dict[str, Tensor]]) -> list[int]:
    lengths = [next((t.shape[1] for t in each.values() if t.ndim > 1), 0) for each in batches]
    if not all(lengths):
        raise RigError(f'batch="{how}" needs an input whose second dimension is its tokens.')
    if how == "zigzag" and (len(set(lengths)) > 1 or lengths[0] % 2):
        raise RigError(f'batch="zigzag" needs two equal runs on each rank, not {lengths} tokens.')
    return lengths


def _joined_sequence(path: str, parts: list[Tensor], how: str, lengths: list[int]) -> Tensor:
    """Join one input along its tokens, unless it has none and is the same on all ranks."""
    for dim in (1, 0):
        rest = {(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}
        if len(rest) == 1 and [part.shape[dim : dim + 1] for part in parts] == [*zip(lengths)]:
            return Share(dim, 0, 0, _token_order(how, lengths, sum(lengths))).join(parts)
    if all(torch.equal(part, parts[0]) for part in parts):
        return parts[0]
    raise RigError(
        f'batch="{how}" cannot join {path}: it differs between the ranks, and does not have their'
        " tokens along its first or second dimension."
    )


def shapes_of_calls(run: ModelRun) -> Shapes:
    """Make a forward pass of the candidate, and return the shapes that its calls take and give."""
    run.unrecorded()
    run.record(lambda _: torch.zeros((), requires_grad=True), lambda *noted: shape_of(noted[-1]))
    return {
        (key, path): shape
        for key, call in run.calls.items()
        for path, shape in (call.inputs | call.outputs).items()
    }


@dataclass(frozen=True)
class JoinedReference(RecordedReference):
    """A rank's share of the reference's run, which stands where a run on its own batch would."""

    batch: JoinedBatch = field(kw_only=True)
    joined_calls: dict[Key, RecordedCall] = field(kw_only=True)
    shares: dict[tuple[Key, str], Share] = field(kw_only=True)  # keyed like Shapes


class _OwnOutput(torch.autograd.Function):
    """Takes this rank's share of an output. Its backward joins the gradients of all ranks."""

    @staticmethod
    def forward(ctx: Any, joined: Tensor, share: Share | None, batch: JoinedBatch) -> Tensor:
        ctx.share, ctx.batch = share, batch
        return (share.of(joined) if share else joined).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with without_modes():
            everyone = ctx.batch.peers.gather(gradient.detach().to("cpu", copy=True))
        parts = [everyone[rank] for rank in ctx.batch.ranks]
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
    by_rank = batch.peers.gather(candidate_shapes)
    is_recording = True

    def share(key: Key, path: str, joined: torch.Size) -> Share | None:
        return batch.share(joined, [shapes.get((key, path)) for shapes in by_rank])

    def own_loss(output: Any) -> Tensor:
        if is_recording:  # the candidate gets this loss too, and its output is a share already
            output = batch.own_output(output, lambda path, t: share(("", 0), path, t.shape))
        return loss(output)

    joined = record_reference(model, batch.inputs, own_loss, store)
    is_recording = False
    shares = {
        (key, path): found
        for key, call in joined.run.calls.items()
        for path, kept in (call.inputs | call.outputs).items()
        if kept.layout.form == str(torch.strided) and (found := share(key, path, kept.layout.shape))
    }
    run, keeper = copy.copy(joined.run), copy.copy(joined.keeper)
    made: dict[tuple[StoredTensor, Share], StoredTensor] = {}
    run.calls = {key: _own_call(call, batch, shares, made) for key, call in run.calls.items()}
    run.output = {
        path: shares[("", 0), path].of(tensor) if (("", 0), path) in shares else tensor
        for path, tensor in run.output.items()
    }
    keeper.state = {
        (kind, name): own_stored_gradient(kept, batch, None) if "gradient" in kind else kept
        for (kind, name), kept in keeper.state.items()
    }
    own = replace(joined, run=run, keeper=keeper, inputs=inputs)
    return JoinedReference(**vars(own), batch=batch, joined_calls=joined.run.calls, shares=shares)


def _own_call(
    call: RecordedCall,
    batch: JoinedBatch,
    shares: dict[tuple[Key, str], Share],
    made: dict[tuple[StoredTensor, Share], StoredTensor],
) -> RecordedCall:
    def own(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        found = dict(tensors)
        for path, kept in tensors.items():
            if share := shares.get((call.key, path)):  # one tensor that was passed twice stays one
                found[path] = made.setdefault((kept, share), _derived(kept, share, share.of))
        return found

    gradients = {
        path: own_stored_gradient(kept, batch, shares.get((call.key, path)))
        for path, kept in call.gradients.items()
    }
    return replace(call, inputs=own(call.inputs), outputs=own(call.outputs), gradients=gradients)


def own_stored_gradient(
    kept: StoredTensor, batch: JoinedBatch, share: Share | None
) -> StoredTensor:
    return _derived(kept, share, partial(batch.own_gradient, share=share))


def _derived(
    kept: StoredTensor, share: Share | None, derive: Callable[[Tensor], Tensor]
) -> StoredTensor:
    """A tensor with the shape of `share`, which is computed on demand, and so takes no memory."""
    layout = kept.layout
    if share:
        shape = [*layout.shape[: share.dim], share.length, *layout.shape[share.dim + 1 :]]
        layout = replace(layout, shape=torch.Size(shape), stride=(), offset=0)
    return StoredTensor(layout, lambda: derive(kept.values()))
