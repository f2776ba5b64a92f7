"""Infers from its values which part of a reference tensor each of a rank's tensors holds."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from torchrig.core.errors import RigError, nearest
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import is_sharded, is_strided

Cut = Callable[[Tensor], Tensor]  # from a whole tensor to this rank's part
StatedShards = Mapping[str, int | Cut]  # maps a name pattern to the split dimension, or to a Cut
_PADDING = -1


@dataclass(frozen=True)
class Shard:
    source: str  # the name of the reference's tensor
    cut: Cut


@dataclass(frozen=True)
class _Slices:
    """Selects slices along one dimension, in any order. A padding index gives zeros."""

    dim: int
    whole_size: int
    indices: tuple[int, ...]

    def __call__(self, tensor: Tensor) -> Tensor:
        indices = torch.tensor(self.indices, dtype=torch.int64)
        part = tensor.index_select(self.dim, indices.clamp(min=0))
        return part.index_fill(self.dim, (indices == _PADDING).nonzero().flatten(), 0)


def find_shards(
    reference: FunctionalModule,
    candidate: FunctionalModule,
    stated: StatedShards,
    rank: int,
    ranks: int,
) -> dict[str, Shard | None]:
    """The shard of each tensor that is not just the reference's tensor of the same name.

    It is None where the values do not show which part the tensor is.
    """
    for pattern in stated:
        if not any(fnmatchcase(name, pattern) for name in candidate.state):
            raise RigError(
                f"shards: no tensor is named {pattern!r}. {nearest(pattern, candidate.state)}"
            )
    found: dict[str, Shard | None] = {}
    for name, local in candidate.state.items():
        whole = reference.state.get(name)
        how = next((how for pattern, how in stated.items() if fnmatchcase(name, pattern)), None)
        if is_sharded(local) or not is_strided(local):
            continue
        if whole is not None and how is not None:
            found[name] = Shard(name, _stated_cut(name, how, whole, local, rank, ranks))
        elif whole is not None and whole.shape != local.shape:
            cut = _cut_from_values(_values(whole, local), _values(local, local))
            found[name] = cut and Shard(name, cut)
        elif twin := _renamed(name, local, reference):
            found[name] = Shard(twin, lambda tensor: tensor)
    found |= _renamed_like_siblings(found, reference, candidate)
    for name in [name for name, shard in found.items() if shard is None]:
        found[name] = _shard_like_siblings(
            name, found, reference.state[name], candidate.state[name]
        )
    return found


def holds_a_slice(reference: FunctionalModule, candidate: FunctionalModule) -> bool:
    for name, local in candidate.state.items():
        whole = reference.state.get(name)
        is_smaller = whole is not None and is_strided(local) and local.numel() < whole.numel()
        if is_smaller and _cut_from_values(
            _values(reference.state[name], local), _values(local, local)
        ):
            return True
    return False


def _values(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.detach().to("cpu", like.dtype)


def _stated_cut(
    name: str, how: int | Cut, whole: Tensor, local: Tensor, rank: int, ranks: int
) -> Cut:
    def equal_share(tensor: Tensor) -> Tensor:
        assert isinstance(how, int)
        return tensor.chunk(ranks, how)[rank]

    cut = equal_share if isinstance(how, int) else how
    try:
        shape = list(cut(whole.detach().cpu()).shape)
    except IndexError as error:
        raise RigError(f"shards: {name} cannot be cut as stated: {error}") from None
    if shape != list(local.shape):
        raise RigError(f"shards: {name} has the shape {list(local.shape)}, but as stated {shape}.")
    return cut


def _cut_from_values(whole: Tensor, local: Tensor) -> Cut | None:
    if cut := _slices(whole, local):
        return cut
    if whole.ndim == 2 and (transposed := _slices(whole.T, local)):
        return lambda tensor: transposed(tensor.T)
    if whole.ndim > 1 and (flat := _slices(whole.flatten(), local)):
        return lambda tensor: flat(tensor.flatten())
    return None


def _slices(whole: Tensor, local: Tensor) -> _Slices | None:
    dims = [dim for dim, size in enumerate(local.shape) if whole.shape[dim : dim + 1] != (size,)]
    if whole.ndim != local.ndim or len(dims) != 1:
        return None
    dim, size = dims[0], whole.shape[dims[0]]
    whole, local = whole.movedim(dim, 0), local.movedim(dim, 0)
    if not len(local):
        return _Slices(dim, size, ())
    firsts = (whole == local[0]).reshape(size, -1).all(1).nonzero().flatten().tolist()
    starts = [at for at in firsts[:64] if torch.equal(whole[at : at + len(local)], local)]
    if len(starts) == 1 and len(firsts) <= 64:
        return _Slices(dim, size, tuple(range(starts[0], starts[0] + len(local))))
    places = defaultdict(list)
    for at, row in enumerate(_row_bytes(whole)):
        places[row].append(at)
    matches = [places.get(row, [_PADDING]) for row in _row_bytes(local)]
    indices = tuple(match[0] for match in matches)
    is_clear = all(len(match) == 1 for match in matches) and max(indices) != _PADDING
    return _Slices(dim, size, indices) if is_clear else None


def _row_bytes(tensor: Tensor) -> list[bytes]:
    rows = tensor.reshape(len(tensor), -1).contiguous().view(torch.uint8).numpy()
    return [row.tobytes() for row in rows]


def _renamed(name: str, local: Tensor, reference: FunctionalModule) -> str | None:
    """The name of the one reference tensor with these values, if that is another name.

    For example, expert 0 of rank 1 may be the reference's expert 4.
    """

    def is_equal(whole: Tensor) -> bool:
        if whole.shape != local.shape or not is_strided(whole):
            return False
        return torch.equal(_values(whole, local), _values(local, local))

    if name in reference.state and is_equal(reference.state[name]):
        return None
    twins = [other for other, whole in reference.state.items() if is_equal(whole)]
    return twins[0] if len(twins) == 1 else None


def _renamed_like_siblings(
    found: dict[str, Shard | None], reference: FunctionalModule, candidate: FunctionalModule
) -> dict[str, Shard]:
    """The other tensors of a module that has another name, such as an expert's bias of zeros."""
    modules = {
        name.rpartition(".")[0]: shard.source.rpartition(".")[0]
        for name, shard in found.items()
        if shard and shard.source != name
    }
    renamed = {}
    for name in candidate.state:
        module, _, attribute = name.rpartition(".")
        source = f"{modules.get(module)}.{attribute}"
        if name not in found and module in modules and source in reference.state:
            renamed[name] = Shard(source, lambda tensor: tensor)
    return renamed


def _indices_in_each_part(cut: _Slices, size: int) -> tuple[int, ...]:
    """What `cut` takes of each part of a fused weight, such as QKV, if that is the same for all."""
    if not size or cut.whole_size % size:
        return ()
    parts = {
        tuple(at - start for at in cut.indices if start <= at < start + size)
        for start in range(0, cut.whole_size, size)
    }
    return parts.pop() if len(parts) == 1 else ()


def _shard_like_siblings(
    name: str, found: dict[str, Shard | None], whole: Tensor, local: Tensor
) -> Shard | None:
    """Infer the shard of a tensor whose values say nothing, such as a bias of zeros.

    It is cut like the module's other tensors of that size, or else like those of the module's
    parent. A fused weight counts as several tensors of that size.
    """
    dims = [dim for dim in range(whole.ndim) if local.shape[dim : dim + 1] != (whole.shape[dim],)]
    if whole.ndim != local.ndim or len(dims) != 1:
        return None
    dim, module = dims[0], name.rpartition(".")[0]
    for scope in (module, module.rpartition(".")[0]):
        cuts = [
            shard.cut
            for other, shard in found.items()
            if shard and isinstance(shard.cut, _Slices)
            if not scope or other.startswith(f"{scope}.")
        ]
        alike = [cut.indices for cut in cuts if cut.whole_size == whole.shape[dim]]
        fused = [_indices_in_each_part(cut, whole.shape[dim]) for cut in cuts]
        choices = {indices for indices in alike or fused if len(indices) == local.shape[dim]}
        if len(choices) == 1:
            return Shard(name, _Slices(dim, whole.shape[dim], choices.pop()))
    return None
