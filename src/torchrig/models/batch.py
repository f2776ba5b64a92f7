"""Describes a batch, and lists the batch dimensions that the shapes of the inputs allow.

Inputs are named by their paths, such as `input[0]`, `input.attention_mask` and `targets`. Shapes
often allow several answers, so this file only ranks the candidates. batch_probe.py chooses among
them by running the model.

An input *follows the batch* if one of its dimensions runs over the samples. An input is *shared* if
every sample uses the whole of it, as with a causal mask.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from torchrig.core.errors import counted
from torchrig.models.pytree import IsLeaf, map_tensors, named_tensors
from torchrig.models.tensor_values import holds_integers, is_strided

Inputs = tuple[tuple[Any, ...], dict[str, Any], Any]  # args, kwargs and targets
TARGETS = "targets"


@dataclass(frozen=True)
class Batch:
    """How many samples and tokens a batch holds, and where the samples lie in each input."""

    samples: int | None  # None where the inputs do not tell
    # The batch dimension of each batched input. All samples share the inputs that are not listed.
    # It is empty for a batch that cannot be cut into its samples.
    dims: Mapping[str, int] = field(default_factory=dict)
    tokens: int | None = None  # of all the samples
    token_source: str = ""  # how the tokens were counted, for the report
    token_input: str | None = None  # the input that holds the token ids
    notes: tuple[str, ...] = ()  # what a reader of the numbers must know

    @property
    def text(self) -> str:
        """The batch in words, such as "8 samples along dimension 0 of input[0], targets"."""
        if self.samples is None:
            return "unknown samples"
        paths_by_dim: dict[int, list[str]] = {}
        for path, dim in self.dims.items():
            paths_by_dim.setdefault(dim, []).append(path)
        places = [f"dimension {dim} of {', '.join(paths)}" for dim, paths in paths_by_dim.items()]
        count = counted(self.samples, "sample")
        return f"{count} along {' and '.join(places)}" if places else count


@dataclass(frozen=True)
class Candidate:
    """One guess at the number of samples, and at the batch dimension of each input."""

    samples: int
    dims: dict[str, int]  # by path, for the inputs that follow the batch
    dim: int  # the batch dimension of the main inputs: 0, or 1 if the sequence comes first
    is_list: bool  # the samples are the items of a list
    unexplained: int  # how many inputs neither follow the batch nor fit the shape of a sample

    @property
    def has_targets(self) -> bool:
        return any(is_target(path) for path in self.dims)


def candidate_dims(inputs: Inputs) -> list[Candidate]:
    """List the batch dimensions that the shapes allow, the likeliest first. A graph has none."""
    if is_graph(inputs):
        return []
    candidates = _list_candidates(inputs) + _tensor_candidates(inputs)
    return sorted(candidates, key=lambda candidate: (candidate.dim, candidate.unexplained))


def select(inputs: Inputs, dims: Mapping[str, int], samples: Sequence[int]) -> Inputs:
    """Return the inputs of the samples with these indices, in this order.

    `dims` has the batch dimension of each input that follows the batch, by path. If `samples` is a
    range, a batch-first tensor is not copied: its result is a view.
    """

    def select_from(path: str, value: Any) -> Any:
        if path not in dims:
            return value
        if isinstance(value, PackedSequence):
            sequences = unpack_sequence(value)
            return pack_sequence([sequences[i] for i in samples], enforce_sorted=False)
        if not isinstance(value, Tensor):  # a list or a tuple of samples
            return type(value)(value[i] for i in samples)
        if value.is_nested:
            parts = value.unbind()
            return torch.nested.nested_tensor([parts[i] for i in samples], layout=value.layout)
        if isinstance(samples, range) and dims[path] == 0 and is_strided(value):
            return value[samples.start : samples.stop : samples.step]
        return value.index_select(dims[path], torch.tensor(samples, device=value.device))

    return map_inputs(select_from, inputs, is_leaf=lambda path, _: path in dims)


def map_inputs(function: Any, inputs: Inputs, is_leaf: IsLeaf | None = None) -> Inputs:
    """Apply `map_tensors` to the positional inputs, the keyword inputs and the targets."""

    def is_inner_leaf(path: str, value: Any) -> bool:
        # The tuple of positional inputs is never itself a list of samples.
        return is_leaf is not None and path != "input" and is_leaf(path, value)

    args, kwargs, targets = inputs
    return (
        map_tensors(function, args, "input", is_inner_leaf),
        map_tensors(function, kwargs, "input", is_inner_leaf),
        map_tensors(function, targets, TARGETS, is_inner_leaf),
    )


def leaves(inputs: Inputs, is_leaf: IsLeaf | None = None) -> dict[str, Any]:
    """Return the tensors by their paths. A container for which `is_leaf` is true stays whole."""
    by_path: dict[str, Any] = {}
    map_inputs(by_path.setdefault, inputs, is_leaf)
    return by_path


def sizes_of(value: Any) -> tuple[int, ...]:
    """A tensor's shape. A list, a packed sequence and a nested tensor have only their length."""
    if isinstance(value, PackedSequence):
        return (int(value.batch_sizes[0]),)
    if not isinstance(value, Tensor):
        return (len(value),)
    return (value.size(0),) if value.is_nested else tuple(value.shape)


def is_graph(inputs: Inputs) -> bool:
    """Say whether the inputs are a graph: an edge list beside a tensor with a row for each node.

    An edge list has the shape (2, edges). It is known by its name, or else by its values.
    """
    values = leaves(inputs, _is_packed)
    tensors = {path: value for path, value in values.items() if isinstance(value, Tensor)}
    row_counts = {sizes_of(t)[0] for t in tensors.values() if t.ndim and t.is_floating_point()}

    for path, edges in tensors.items():
        if not _may_be_edge_list(edges):
            continue
        if re.search(r"(\b|_)edges?(\b|_)", path):
            return True
        # The tokens of two samples beside a square mask look like this too, but then the rows of
        # the floating inputs number 2, or as many as the supposed edges.
        edge_count = edges.shape[1]
        has_node_rows = 2 not in row_counts and bool(row_counts - {1, edge_count})
        if has_node_rows and int(edges.max()) < max(row_counts):
            return True
    return False


def _may_be_edge_list(tensor: Tensor) -> bool:
    if not is_strided(tensor) or tensor.dtype != torch.int64:
        return False
    return tensor.ndim == 2 and len(tensor) == 2 and tensor.numel() > 0


def _list_candidates(inputs: Inputs) -> list[Candidate]:
    """Return the candidates in which the samples are the items of lists."""
    lists_and_tensors = leaves(inputs, lambda _, value: _is_list_of_samples(value)).values()
    lengths = {len(value) for value in lists_and_tensors if _is_list_of_samples(value)}
    candidates = []
    for length in sorted(lengths):
        values = leaves(inputs, partial(_is_packed_or_list, length))
        candidates += _candidates_for(values, samples=length, dim=0)
    return candidates


def _tensor_candidates(inputs: Inputs) -> list[Candidate]:
    """Return the candidates in which the samples lie along dimension 0 or 1 of an input."""
    tensors = leaves(inputs, _is_packed)
    input_shapes = [sizes_of(value) for path, value in tensors.items() if not is_target(path)]
    candidates = []
    for dim in (0, 1):
        sizes = [shape[dim] for shape in input_shapes if len(shape) > dim]
        for size in dict.fromkeys(sizes):
            if size > 0:
                candidates += _candidates_for(tensors, samples=size, dim=dim)
    return candidates


def _candidates_for(values: dict[str, Any], samples: int, dim: int) -> list[Candidate]:
    """Return up to three candidates for which of `values` follow a batch of `samples`.

    1. The inputs whose dimension `dim` has the size `samples`.
    2. Those, and the inputs that have this size in the other of the first two dimensions.
    3. The inputs of the first candidate, without any that look like a shared mask or positions.

    In all three, the targets may have the batch in either dimension.
    """
    shapes = {path: sizes_of(value) for path, value in values.items()}
    # An RNN's state has the batch second, and a padding mask has it first, whatever the input has.
    other_dim = 1 - dim
    in_main_dim: dict[str, int] = {}
    in_other_dim: dict[str, int] = {}
    for path, shape in shapes.items():
        if len(shape) > dim and shape[dim] == samples:
            in_main_dim[path] = dim
        elif len(shape) > other_dim and shape[other_dim] == samples:
            in_other_dim[path] = other_dim

    targets = {path: other_dim for path in in_other_dim if is_target(path)}
    # If the sequence is as long as the batch, a square mask or an arange only looks batched.
    not_shared = {path: dim for path in in_main_dim if not _may_be_shared(values[path])}

    candidates: list[Candidate] = []
    for dims in (in_main_dim | targets, in_main_dim | in_other_dim, not_shared | targets):
        has_only_targets = all(is_target(path) for path in dims)
        if has_only_targets or any(dims == earlier.dims for earlier in candidates):
            continue
        unexplained = _unexplained_inputs(shapes, dims)
        # Unexplained integers are indices or offsets into the batch, which a cut would invalidate.
        if any(_is_index(values[path]) and not is_target(path) for path in unexplained):
            continue
        is_list = any(_is_list_of_samples(values[path]) for path in dims)
        candidates.append(
            Candidate(samples, dims, dim=dim, is_list=is_list, unexplained=len(unexplained))
        )
    return candidates


def _unexplained_inputs(shapes: dict[str, tuple[int, ...]], dims: dict[str, int]) -> list[str]:
    """Return the inputs that do not follow the batch, and that the samples cannot share either.

    A shared input, such as a mask, starts with sizes that occur within one sample. Targets are
    never shared.
    """
    sizes_in_sample = {1}
    for path, batch_dim in dims.items():
        sizes_in_sample |= {size for dim, size in enumerate(shapes[path]) if dim != batch_dim}

    unexplained = []
    for path, shape in shapes.items():
        can_be_shared = not is_target(path) and sizes_in_sample.issuperset(shape[:2])
        if path not in dims and not can_be_shared:
            unexplained.append(path)
    return unexplained


def _may_be_shared(value: Any) -> bool:
    """Say whether `value` looks like positions (an arange) or like a square attention mask."""
    if not isinstance(value, Tensor) or not is_strided(value) or value.is_meta:
        return False
    if value.ndim == 1:
        return torch.equal(value, torch.arange(len(value), device=value.device).to(value.dtype))
    return value.ndim == 2 and value.shape[0] == value.shape[1] and len(value.unique()) <= 2


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and holds_integers(value)


def is_target(path: str) -> bool:
    return path.startswith(TARGETS)


def _is_packed(_: str, value: Any) -> bool:
    return isinstance(value, PackedSequence)


def _is_packed_or_list(length: int, _: str, value: Any) -> bool:
    if isinstance(value, PackedSequence):
        return True
    return _is_list_of_samples(value) and len(value) == length


def _is_list_of_samples(value: Any) -> bool:
    """Say whether `value` is a list of like items: tensors of one rank, or dicts of one form."""
    if type(value) not in (list, tuple):
        return False
    forms = set()
    for item in value:
        tensors = named_tensors(item)
        forms.add(tuple((path, tensor.ndim, tensor.dtype) for path, tensor in tensors.items()))
    form_without_tensors = ()
    return len(forms) == 1 and form_without_tensors not in forms
