"""Infers from its values which part of a reference tensor each of a rank's tensors holds.

A model that was split by hand does not say how. But random weights have rows that all differ, so a
rank's rows can be looked up in the reference's. A tensor whose values say nothing, such as a bias
of zeros, is cut like its siblings. Where that fails too, the user states the cut in `shards`.
"""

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
_PADDING = -1  # the index of a slice that the rank has and the reference lacks
_MOST_STARTS = 64  # the most places that are tried as the start of a contiguous shard


@dataclass(frozen=True)
class Shard:
    """Says how to get one of a rank's tensors from the reference's."""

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
    """Return the shard of each tensor that is not just the reference's tensor of the same name.

    A shard is None where the values do not show which part the tensor is.
    """
    for pattern in stated:
        if not any(fnmatchcase(name, pattern) for name in candidate.state):
            raise RigError(
                f"shards: no tensor is named {pattern!r}. {nearest(pattern, candidate.state)}"
            )

    shards: dict[str, Shard | None] = {}
    for name, local in candidate.state.items():
        if is_sharded(local) or not is_strided(local):
            continue
        whole = reference.state.get(name)
        statements = [split for pattern, split in stated.items() if fnmatchcase(name, pattern)]
        stated_split = statements[0] if statements else None  # the first pattern that matches
        if whole is not None and stated_split is not None:
            cut = _stated_cut(stated_split, rank, ranks)
            _require_shape(name, cut, whole, local)
            shards[name] = Shard(name, cut)
        elif whole is not None and whole.shape != local.shape:
            inferred = _infer_cut(whole, local)
            shards[name] = Shard(name, inferred) if inferred else None
        else:
            source = _find_other_name(name, local, reference)
            if source:
                shards[name] = Shard(source, _take_all)

    shards |= _rename_like_siblings(shards, reference, candidate)
    unknown = [name for name, shard in shards.items() if shard is None]
    for name in unknown:
        shards[name] = _cut_like_siblings(
            name, shards, reference.state[name], candidate.state[name]
        )
    return shards


def holds_a_slice(reference: FunctionalModule, candidate: FunctionalModule) -> bool:
    """Whether any of the candidate's tensors is a part of the reference's of the same name."""
    for name, local in candidate.state.items():
        whole = reference.state.get(name)
        if whole is None or not is_strided(local):
            continue
        if local.numel() < whole.numel() and _infer_cut(whole, local):
            return True
    return False


def _take_all(tensor: Tensor) -> Tensor:
    return tensor


def _comparable(whole: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
    """Return both tensors on the CPU, with the reference's rounded to the candidate's dtype."""
    return whole.detach().to("cpu", local.dtype), local.detach().cpu()


def _stated_cut(split: int | Cut, rank: int, ranks: int) -> Cut:
    """Return the user's Cut, or for a dimension one that takes this rank's equal chunk of it."""
    if isinstance(split, int):
        return lambda tensor: tensor.chunk(ranks, dim=split)[rank]
    return split


def _require_shape(name: str, cut: Cut, whole: Tensor, local: Tensor) -> None:
    try:
        shape = list(cut(whole.detach().cpu()).shape)
    except IndexError as error:
        raise RigError(f"shards: {name} cannot be cut as stated: {error}") from None
    if shape != list(local.shape):
        raise RigError(f"shards: {name} has the shape {list(local.shape)}, but as stated {shape}.")


def _infer_cut(whole: Tensor, local: Tensor) -> Cut | None:
    """Find `local` in `whole`: as it is, or transposed, or flattened."""
    whole, local = _comparable(whole, local)
    slices = _find_slices(whole, local)
    if slices:
        return slices
    if whole.ndim == 2:
        of_transposed = _find_slices(whole.T, local)
        if of_transposed:
            return lambda tensor: of_transposed(tensor.T)
    if whole.ndim > 1:
        of_flattened = _find_slices(whole.flatten(), local)
        if of_flattened:
            return lambda tensor: of_flattened(tensor.flatten())
    return None


def _split_dim(whole: Tensor, local: Tensor) -> int | None:
    """Return the dimension in which the two shapes differ, if there is exactly one."""
    if whole.ndim != local.ndim:
        return None
    dims = [dim for dim in range(whole.ndim) if whole.shape[dim] != local.shape[dim]]
    return dims[0] if len(dims) == 1 else None


def _find_slices(whole: Tensor, local: Tensor) -> _Slices | None:
    """Find which slices of `whole` make up `local`. Return None if that is ambiguous."""
    dim = _split_dim(whole, local)
    if dim is None:
        return None
    size = whole.shape[dim]
    whole = whole.movedim(dim, 0)  # so that the slices are rows
    local = local.movedim(dim, 0)
    if not len(local):
        return _Slices(dim, size, ())

    indices = _find_contiguous_rows(whole, local) or _find_scattered_rows(whole, local)
    return _Slices(dim, size, indices) if indices else None


def _find_contiguous_rows(whole: Tensor, local: Tensor) -> tuple[int, ...] | None:
    """Return the indices at which `local` lies in `whole` in one piece, if just one place fits."""
    equals_first_row = (whole == local[0]).reshape(len(whole), -1).all(dim=1)
    possible_starts = equals_first_row.nonzero().flatten().tolist()
    if len(possible_starts) > _MOST_STARTS:
        return None
    starts = [
        start for start in possible_starts if torch.equal(whole[start : start + len(local)], local)
    ]
    if len(starts) != 1:
        return None
    return tuple(range(starts[0], starts[0] + len(local)))


def _find_scattered_rows(whole: Tensor, local: Tensor) -> tuple[int, ...] | None:
    """Look each row up alone. A row that `whole` lacks is taken for padding."""
    indices_by_row = defaultdict(list)
    for index, row in enumerate(_row_bytes(whole)):
        indices_by_row[row].append(index)

    indices = []
    for row in _row_bytes(local):
        matches = indices_by_row.get(row, [_PADDING])
        if len(matches) > 1:
            return None
        indices.append(matches[0])
    is_all_padding = max(indices) == _PADDING
    return None if is_all_padding else tuple(indices)


def _row_bytes(tensor: Tensor) -> list[bytes]:
    rows = tensor.reshape(len(tensor), -1).contiguous().view(torch.uint8).numpy()
    return [row.tobytes() for row in rows]


def _find_other_name(name: str, local: Tensor, reference: FunctionalModule) -> str | None:
    """Return the name of the one reference tensor with these values, if that is another name.

    For example, expert 0 of rank 1 may be the reference's expert 4.
    """

    def equals_local(whole: Tensor) -> bool:
        if whole.shape != local.shape or not is_strided(whole):
            return False
        return torch.equal(*_comparable(whole, local))

    if name in reference.state and equals_local(reference.state[name]):
        return None
    twins = [other for other, whole in reference.state.items() if equals_local(whole)]
    return twins[0] if len(twins) == 1 else None


def _parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def _rename_like_siblings(
    shards: dict[str, Shard | None], reference: FunctionalModule, candidate: FunctionalModule
) -> dict[str, Shard]:
    """Return shards for the other tensors of a renamed module, such as an expert's zero bias."""
    source_modules = {}
    for name, shard in shards.items():
        if shard and shard.source != name:
            source_modules[_parent_name(name)] = _parent_name(shard.source)

    renamed = {}
    for name in candidate.state:
        module, _, attribute = name.rpartition(".")
        if name in shards or module not in source_modules:
            continue
        source = f"{source_modules[module]}.{attribute}"
        if source in reference.state:
            renamed[name] = Shard(source, _take_all)
    return renamed


def _cut_like_siblings(
    name: str, shards: dict[str, Shard | None], whole: Tensor, local: Tensor
) -> Shard | None:
    """Infer the shard of a tensor whose values say nothing, such as a bias of zeros.

    It is cut like the module's other tensors of that size, or else like those of the module's
    parent. A fused weight counts as several tensors of that size.
    """
    dim = _split_dim(whole, local)
    if dim is None:
        return None
    size = whole.shape[dim]

    module = _parent_name(name)
    for scope in (module, _parent_name(module)):
        cuts = _slices_within(scope, shards)
        options = [cut.indices for cut in cuts if cut.whole_size == size]
        if not options:
            options = [_indices_in_each_part(cut, size) for cut in cuts]
        fitting = {indices for indices in options if len(indices) == local.shape[dim]}
        if len(fitting) == 1:
            return Shard(name, _Slices(dim, size, fitting.pop()))
    return None


def _slices_within(module: str, shards: dict[str, Shard | None]) -> list[_Slices]:
    """Return the cuts that were inferred for the tensors in `module`, which may be the root."""
    prefix = f"{module}." if module else ""
    cuts = []
    for name, shard in shards.items():
        if name.startswith(prefix) and shard and isinstance(shard.cut, _Slices):
            cuts.append(shard.cut)
    return cuts


def _indices_in_each_part(cut: _Slices, size: int) -> tuple[int, ...]:
    """Return what `cut` takes of each part of a fused weight, such as QKV, if all are cut alike."""
    if not size or cut.whole_size % size:
        return ()
    patterns = set()
    for start in range(0, cut.whole_size, size):
        in_part = [index - start for index in cut.indices if start <= index < start + size]
        patterns.add(tuple(in_part))
    return patterns.pop() if len(patterns) == 1 else ()
