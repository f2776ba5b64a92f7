"""Pairs the candidate's module calls with the reference's, by their weights and their order."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.accuracy.ports.weights import WeightMap
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.models.functional_module import FunctionalModule

ROOT: Key = ("", 0)
Paths = tuple[str, str]  # of one tensor, in the reference's call and in the candidate's


@dataclass(frozen=True)
class Pair:
    reference: Key
    candidate: Key
    inputs: tuple[Paths, ...]
    outputs: tuple[Paths, ...]
    is_stated: bool = False


@dataclass(frozen=True)
class CallTree:
    model: FunctionalModule
    calls: dict[Key, RecordedCall]  # in the order in which they end

    @cached_property
    def parents(self) -> dict[Key, Key]:
        return {child: key for key, call in self.calls.items() for child in call.children}

    @cached_property
    def by_name(self) -> dict[str, list[Key]]:
        found = defaultdict(list)
        for key in self.calls:
            found[key[0]].append(key)
        return found

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.model.state.items() if isinstance(t, nn.Parameter)}

    def enclosing(self, key: Key, paired: Any) -> Key:
        """The nearest call around `key` that is in `paired`."""
        parent = self.parents.get(key, ROOT)
        return parent if parent in paired or parent == ROOT else self.enclosing(parent, paired)

    def own_weights(self, name: str) -> list[str]:
        return [weight for weight in self.weights if weight.rpartition(".")[0] == name]


def pair_calls(
    ours: CallTree, theirs: CallTree, weights: WeightMap, names: Mapping[str, str]
) -> list[Pair]:
    """The model itself comes first. `ours` is the reference."""
    pairs = [_root_pair(ours.calls[ROOT], theirs.calls[ROOT])]
    for one, other in _stated(names, ours, theirs):
        if not (found := _of_modules(ours, theirs, one, other, is_stated=True)):
            raise RigError(f"`names` pairs {one} with {other}, but their calls or shapes differ.")
        pairs += found
    for one, other in _by_weights(ours, theirs, weights):
        pairs += _unless_taken(_of_modules(ours, theirs, one, other), pairs)
    pairs = _nested_alike(pairs, ours, theirs)
    return pairs + list(_by_order(pairs, ours, theirs, weights))


def _stated(
    names: Mapping[str, str], ours: CallTree, theirs: CallTree
) -> Iterator[tuple[str, str]]:
    for pattern, template in names.items():
        regex = re.compile("(.+?)".join(map(re.escape, pattern.split("*"))))
        if not (matches := list(filter(None, map(regex.fullmatch, ours.by_name)))):
            hint = nearest(pattern, ours.by_name)
            raise RigError(f"`names`: the reference calls no module {pattern!r}. {hint}")
        for match in matches:
            other = template
            for text in match.groups():
                other = other.replace("*", text, 1)
            if other not in theirs.by_name:
                hint = nearest(other, theirs.by_name)
                raise RigError(f"`names`: the candidate calls no module {other!r}. {hint}")
            yield match.string, other


def _by_weights(ours: CallTree, theirs: CallTree, weights: WeightMap) -> Iterator[tuple[str, str]]:
    """Two modules correspond if each holds all of the other's weights."""
    links = {(name, part.name) for name, parts in weights.items() for part in parts}
    # Such a layer's outputs are in another order, as q's and k's are for another rotary convention.
    reordered = {
        part.name.rpartition(".")[0]
        for parts in weights.values()
        for part in parts
        if part.own_lines != sorted(part.own_lines)
    }
    holders: list[dict[frozenset[Any], list[str]]] = [defaultdict(list), defaultdict(list)]
    for side, tree in enumerate((ours, theirs)):
        for name in filter(None, tree.by_name):
            held = tree.model.state_within(name)
            if own := frozenset(link for link in links if link[side] in held):
                holders[side][own].append(name)
    for own in holders[0].keys() & holders[1].keys():
        chains = [_chains(holders[0][own]), _chains(holders[1][own])]
        for one, other in zip(*chains, strict=False) if len(chains[0]) == len(chains[1]) else ():
            if other[0] not in reordered:
                yield one[0], other[0]
            if one[1:] and other[1:]:
                yield one[-1], other[-1]


def _chains(names: list[str]) -> list[list[str]]:
    """Modules that lie within each other, the innermost first. A tied weight has several chains."""
    chains: list[list[str]] = []
    for name in names:
        if chains and chains[-1][-1].startswith(f"{name}."):
            chains[-1].append(name)
        else:
            chains.append([name])
    return chains


def _by_order(
    pairs: list[Pair], ours: CallTree, theirs: CallTree, weights: WeightMap
) -> Iterator[Pair]:
    """Norms of ones and activations pair if they are alike, and follow the same pair."""
    known = [set(weights), {part.name for parts in weights.values() for part in parts}]
    left: list[dict[Any, list[Key]]] = [defaultdict(list), defaultdict(list)]
    for side, tree in enumerate((ours, theirs)):
        index = {(pair.reference, pair.candidate)[side]: at for at, pair in enumerate(pairs)}
        latest: dict[Key, int] = {}  # within each pair, the last one that has ended
        for key, call in tree.calls.items():
            parent, own = tree.enclosing(key, index), tree.own_weights(key[0])
            is_trivial = isinstance(tree.model.modules[key[0]], nn.Dropout | nn.Identity)
            if key in index:
                latest[parent] = index[key]
            elif not (call.children or is_trivial or known[side] & set(own)):
                shapes = tuple(tree.weights[name].shape for name in own)
                left[side][index[parent], latest.get(parent), shapes].append(key)
    for place, keys in left[0].items():
        if len(keys) == len(left[1].get(place, [])):
            found = (
                _pair(ours.calls[a], theirs.calls[b])
                for a, b in zip(keys, left[1][place], strict=True)
            )
            yield from (pair for pair in found if pair and pair.inputs)


def _of_modules(
    ours: CallTree, theirs: CallTree, one: str, other: str, *, is_stated: bool = False
) -> list[Pair]:
    if len(ours.by_name[one]) != len(theirs.by_name[other]):
        return []
    keys = zip(ours.by_name[one], theirs.by_name[other], strict=True)
    return list(filter(None, (_pair(ours.calls[a], theirs.calls[b], is_stated) for a, b in keys)))


def _pair(one: RecordedCall, other: RecordedCall, is_stated: bool = False) -> Pair | None:
    """Their first floating input and output correspond. Masks and positions are each side's own."""
    found = []
    for ours, theirs in ((one.inputs, other.inputs), (one.outputs, other.outputs)):
        a, b = (list(_floating(tensors).items())[:1] for tensors in (ours, theirs))
        if len(a) != len(b) or (a and not _are_alike(a[0][1], b[0][1])):
            return None
        found.append(tuple((path, its) for (path, _), (its, _) in zip(a, b, strict=True)))
    return Pair(one.key, other.key, found[0], found[1], is_stated) if found[1] else None


def _root_pair(one: RecordedCall, other: RecordedCall) -> Pair:
    """Either model may return more, such as a cache. Outputs pair by their names or their order."""
    ours, left, outputs = _floating(one.outputs), _floating(other.outputs), []
    for path, shape in ours.items():
        alike = [its for its in left if _are_alike(shape, left[its])]
        if its := path if path in alike else next(iter(alike), None):
            outputs.append((path, its))
            del left[its]
    if not outputs:
        raise RigError(
            "No output of the candidate has the shape of one of the reference's: "
            f"{[*map(list, left.values())][:3]} against {[*map(list, ours.values())][:3]}."
        )
    inputs = tuple((path, path) for path in _floating(one.inputs) if path in other.inputs)
    return Pair(ROOT, ROOT, inputs, tuple(outputs), is_stated=True)


def _floating(tensors: Mapping[str, Any]) -> dict[str, torch.Size]:
    layouts = {path: getattr(kept, "layout", kept) for path, kept in tensors.items()}
    return {
        path: layout.shape
        for path, layout in layouts.items()
        if layout.dtype.is_floating_point and layout.form == str(torch.strided)
    }


def _are_alike(one: torch.Size, other: torch.Size) -> bool:
    """Up to dimensions of size 1, and to a batch that is flattened into rows."""
    a, b = ([size for size in shape if size != 1] for shape in (one, other))
    is_flattened = min(len(a), len(b)) == 2 and a[-1] == b[-1] and len(a) != len(b)
    return a == b or (is_flattened and one.numel() == other.numel())


def _unless_taken(found: Iterable[Pair], pairs: list[Pair]) -> list[Pair]:
    ours, theirs = {pair.reference for pair in pairs}, {pair.candidate for pair in pairs}
    return [pair for pair in found if pair.reference not in ours and pair.candidate not in theirs]


def _nested_alike(pairs: list[Pair], ours: CallTree, theirs: CallTree) -> list[Pair]:
    while True:
        partners, paired = {p.reference: p.candidate for p in pairs}, {p.candidate for p in pairs}
        kept = [
            pair
            for pair in pairs
            if partners[ours.enclosing(pair.reference, partners)]
            == theirs.enclosing(pair.candidate, paired)
        ]
        if len(kept) == len(pairs):
            return pairs
        pairs = kept
