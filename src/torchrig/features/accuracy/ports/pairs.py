"""Pairs the candidate's module calls with the reference's, by their weights and their order.

A port has other names and another tree of modules. The user's `names` pair first. Then two modules
pair if they hold the same weights, unless that contradicts how the other pairs are nested. Last,
layers that no weight identifies, such as activations, pair by their place among the pairs so far.

A call's *key* is its module's name and the number of the call. A *path* names a tensor among a
call's inputs or outputs, as in `input[0]`.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.accuracy.ports.weights import WeightMap
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.models.functional_module import FunctionalModule

ROOT: Key = ("", 0)
Paths = tuple[str, str]  # of one tensor, in the reference's call and in the candidate's
_Link = tuple[str, str]  # a weight of the reference, and one of the candidate that holds part of it


@dataclass(frozen=True)
class Pair:
    """A call of the reference, the candidate's that does the same, and their shared tensors."""

    reference: Key
    candidate: Key
    inputs: tuple[Paths, ...]
    outputs: tuple[Paths, ...]
    is_stated: bool = False  # it was not inferred: the user named it, or it is the two models


@dataclass(frozen=True)
class CallTree:
    """One model's recorded calls, and how they are nested."""

    model: FunctionalModule
    calls: dict[Key, RecordedCall]  # in the order in which they end

    @cached_property
    def parents(self) -> dict[Key, Key]:
        parents = {}
        for key, call in self.calls.items():
            for child in call.children:
                parents[child] = key
        return parents

    @cached_property
    def by_name(self) -> dict[str, list[Key]]:
        """The calls of each module."""
        calls = defaultdict(list)
        for name, number in self.calls:
            calls[name].append((name, number))
        return calls

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        state = self.model.state
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, nn.Parameter)}

    def enclosing(self, key: Key, paired: Container[Key]) -> Key:
        """Return the nearest call around `key` that is in `paired`."""
        parent = self.parents.get(key, ROOT)
        return parent if parent in paired or parent == ROOT else self.enclosing(parent, paired)

    def own_weights(self, name: str) -> list[str]:
        """Return the names of the weights that module `name` holds itself, and not in a child."""
        return [weight for weight in self.weights if weight.rpartition(".")[0] == name]


def pair_calls(
    reference: CallTree, candidate: CallTree, weights: WeightMap, names: Mapping[str, str]
) -> list[Pair]:
    """Return the pairs of calls that correspond. The pair of the two models comes first."""
    pairs = [_pair_models(reference.calls[ROOT], candidate.calls[ROOT])]

    for one, other in _stated_modules(names, reference, candidate):
        stated = _pair_modules(reference, candidate, one, other, is_stated=True)
        if not stated:
            raise RigError(f"`names` pairs {one} with {other}, but their calls or shapes differ.")
        pairs += stated

    for one, other in _modules_with_same_weights(reference, candidate, weights):
        taken_in_reference = {pair.reference for pair in pairs}
        taken_in_candidate = {pair.candidate for pair in pairs}
        for pair in _pair_modules(reference, candidate, one, other):
            if pair.reference in taken_in_reference or pair.candidate in taken_in_candidate:
                continue
            pairs.append(pair)

    pairs = _drop_crossing_pairs(pairs, reference, candidate)
    return pairs + _pair_by_order(pairs, reference, candidate, weights)


def _stated_modules(
    names: Mapping[str, str], reference: CallTree, candidate: CallTree
) -> Iterator[tuple[str, str]]:
    """Yield the modules that `names` pairs. Each `*` stands for the same text on both sides."""
    for pattern, template in names.items():
        regex = re.compile("(.+?)".join(re.escape(text) for text in pattern.split("*")))
        matches = [match for match in map(regex.fullmatch, reference.by_name) if match]
        if not matches:
            hint = nearest(pattern, reference.by_name)
            raise RigError(f"`names`: the reference calls no module {pattern!r}. {hint}")

        for match in matches:
            other = template
            for text in match.groups():
                other = other.replace("*", text, 1)
            if other not in candidate.by_name:
                hint = nearest(other, candidate.by_name)
                raise RigError(f"`names`: the candidate calls no module {other!r}. {hint}")
            yield match.string, other


def _modules_with_same_weights(
    reference: CallTree, candidate: CallTree, weights: WeightMap
) -> Iterator[tuple[str, str]]:
    """Yield the names of two modules if each holds all of the other's weights.

    Several nested modules may hold the same weights, as a wrapper and its only layer do. Then the
    two innermost make a pair, and so do the two outermost.
    """
    links: set[_Link] = set()
    # A layer whose weight has its rows in another order gives its outputs in another order, as q's
    # and k's are for another rotary convention. So it cannot be paired itself.
    reordered_layers = set()
    for name, parts in weights.items():
        for part in parts:
            links.add((name, part.name))
            if part.own_lines != sorted(part.own_lines):
                reordered_layers.add(part.name.rpartition(".")[0])

    in_reference = _modules_by_links(reference, {(source, copy): source for source, copy in links})
    in_candidate = _modules_by_links(candidate, {(source, copy): copy for source, copy in links})
    for held in in_reference.keys() & in_candidate.keys():
        reference_chains = _nested_chains(in_reference[held])
        candidate_chains = _nested_chains(in_candidate[held])
        if len(reference_chains) != len(candidate_chains):
            continue
        for reference_chain, candidate_chain in zip(
            reference_chains, candidate_chains, strict=True
        ):
            reference_innermost, *reference_outer = reference_chain
            candidate_innermost, *candidate_outer = candidate_chain
            if candidate_innermost not in reordered_layers:
                yield reference_innermost, candidate_innermost
            if reference_outer and candidate_outer:
                yield reference_outer[-1], candidate_outer[-1]


def _modules_by_links(
    tree: CallTree, weight_of_link: dict[_Link, str]
) -> dict[frozenset[_Link], list[str]]:
    """Group one model's modules by the links whose weights they hold."""
    modules = defaultdict(list)
    for name in tree.by_name:
        if not name:  # the models themselves are paired already
            continue
        state = tree.model.state_within(name)
        held = frozenset(link for link, weight in weight_of_link.items() if weight in state)
        if held:
            modules[held].append(name)
    return modules


def _nested_chains(names: list[str]) -> list[list[str]]:
    """Group modules that lie within each other into chains, each with its innermost first.

    `names` are in the order in which their calls end, so a module comes before those around it. A
    tied weight gives several chains.
    """
    chains: list[list[str]] = []
    for name in names:
        if chains and chains[-1][-1].startswith(f"{name}."):
            chains[-1].append(name)
        else:
            chains.append([name])
    return chains


def _drop_crossing_pairs(pairs: list[Pair], reference: CallTree, candidate: CallTree) -> list[Pair]:
    """Keep a pair only if the nearest pair around it is the same one in both models."""
    while True:
        partners = {pair.reference: pair.candidate for pair in pairs}
        paired_in_candidate = {pair.candidate for pair in pairs}
        nested_alike = []
        for pair in pairs:
            reference_parent = reference.enclosing(pair.reference, partners)
            candidate_parent = candidate.enclosing(pair.candidate, paired_in_candidate)
            if partners[reference_parent] == candidate_parent:
                nested_alike.append(pair)
        if len(nested_alike) == len(pairs):
            return pairs
        pairs = nested_alike  # dropping a pair gives the calls within it another parent


class _Position(NamedTuple):
    """Where an unpaired layer lies among the pairs, which are known by their indices."""

    within: int  # the nearest pair around it
    after: int | None  # the last pair that ended before it, within the same pair
    weight_shapes: tuple[torch.Size, ...]


def _pair_by_order(
    pairs: list[Pair], reference: CallTree, candidate: CallTree, weights: WeightMap
) -> list[Pair]:
    """Pair layers such as activations and norms of ones, if they lie at the same position."""
    matched_in_candidate: set[str] = set()
    for parts in weights.values():
        matched_in_candidate.update(part.name for part in parts)
    in_reference = _unpaired_layers(reference, [pair.reference for pair in pairs], set(weights))
    in_candidate = _unpaired_layers(
        candidate, [pair.candidate for pair in pairs], matched_in_candidate
    )

    new_pairs = []
    for position, reference_keys in in_reference.items():
        candidate_keys = in_candidate.get(position, [])
        if len(reference_keys) != len(candidate_keys):
            continue
        for one, other in zip(reference_keys, candidate_keys, strict=True):
            pair = _pair_if_alike(reference.calls[one], candidate.calls[other])
            if pair and pair.inputs:
                new_pairs.append(pair)
    return new_pairs


def _unpaired_layers(
    tree: CallTree, paired: list[Key], matched_weights: set[str]
) -> dict[_Position, list[Key]]:
    """Group by position the calls that have no children, no pair and no matched weight."""
    pair_indices = {key: index for index, key in enumerate(paired)}
    last_ended: dict[Key, int] = {}  # within each paired call, the last pair that has ended
    layers = defaultdict(list)
    for key, call in tree.calls.items():
        parent = tree.enclosing(key, pair_indices)
        if key in pair_indices:
            last_ended[parent] = pair_indices[key]
            continue

        name, _ = key
        weight_names = tree.own_weights(name)
        is_trivial = isinstance(tree.model.modules[name], nn.Dropout | nn.Identity)
        if call.children or is_trivial or matched_weights.intersection(weight_names):
            continue
        shapes = tuple(tree.weights[weight].shape for weight in weight_names)
        layers[_Position(pair_indices[parent], last_ended.get(parent), shapes)].append(key)
    return layers


def _pair_modules(
    reference: CallTree, candidate: CallTree, one: str, other: str, *, is_stated: bool = False
) -> list[Pair]:
    """Pair the calls of two modules in order, if both are called equally often."""
    reference_keys = reference.by_name[one]
    candidate_keys = candidate.by_name[other]
    if len(reference_keys) != len(candidate_keys):
        return []
    pairs = [
        _pair_if_alike(reference.calls[key], candidate.calls[other_key], is_stated=is_stated)
        for key, other_key in zip(reference_keys, candidate_keys, strict=True)
    ]
    return [pair for pair in pairs if pair]


def _pair_if_alike(
    reference: RecordedCall, candidate: RecordedCall, *, is_stated: bool = False
) -> Pair | None:
    """Pair two calls by their first floating input and their first floating output.

    Further tensors, such as masks and positions, are each side's own.
    """
    inputs = _match_first_tensors(reference.inputs, candidate.inputs)
    outputs = _match_first_tensors(reference.outputs, candidate.outputs)
    if inputs is None or not outputs:
        return None
    return Pair(reference.key, candidate.key, inputs, outputs, is_stated)


def _match_first_tensors(
    reference: Mapping[str, Any], candidate: Mapping[str, Any]
) -> tuple[Paths, ...] | None:
    """Return the paths of each side's first floating tensor, or None if the two are not alike.

    The tuple is empty if neither side has such a tensor.
    """
    reference_shapes = _floating_shapes(reference)
    candidate_shapes = _floating_shapes(candidate)
    if not reference_shapes and not candidate_shapes:
        return ()
    if not reference_shapes or not candidate_shapes:
        return None
    reference_path = next(iter(reference_shapes))
    candidate_path = next(iter(candidate_shapes))
    if not _are_alike(reference_shapes[reference_path], candidate_shapes[candidate_path]):
        return None
    return ((reference_path, candidate_path),)


def _pair_models(reference: RecordedCall, candidate: RecordedCall) -> Pair:
    """Pair the two models' outputs by their names or their order.

    Either model may return more than the other, such as a cache.
    """
    reference_shapes = _floating_shapes(reference.outputs)
    unmatched = _floating_shapes(candidate.outputs)
    outputs = []
    for path, shape in reference_shapes.items():
        alike = [other for other in unmatched if _are_alike(shape, unmatched[other])]
        if alike:
            partner = path if path in alike else alike[0]
            outputs.append((path, partner))
            del unmatched[partner]
    if not outputs:
        raise RigError(
            "No output of the candidate has the shape of one of the reference's: "
            f"{_first_shapes(unmatched)} against {_first_shapes(reference_shapes)}."
        )

    input_paths = _floating_shapes(reference.inputs)
    inputs = tuple((path, path) for path in input_paths if path in candidate.inputs)
    return Pair(ROOT, ROOT, inputs, tuple(outputs), is_stated=True)


def _first_shapes(shapes: dict[str, torch.Size]) -> list[list[int]]:
    return [list(shape) for shape in shapes.values()][:3]


def _floating_shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Size]:
    """Return the shapes of a call's dense floating tensors, given as StoredTensors or layouts."""
    shapes = {}
    for path, recorded in tensors.items():
        layout = getattr(recorded, "layout", recorded)
        if layout.dtype.is_floating_point and layout.form == str(torch.strided):
            shapes[path] = layout.shape
    return shapes


def _are_alike(one: torch.Size, other: torch.Size) -> bool:
    """Whether two shapes are equal, but for dimensions of 1 or a batch flattened into rows."""
    squeezed = [[size for size in shape if size != 1] for shape in (one, other)]
    shorter, longer = sorted(squeezed, key=len)
    if len(shorter) == 2 and len(longer) > 2:
        return shorter[-1] == longer[-1] and one.numel() == other.numel()
    return shorter == longer
