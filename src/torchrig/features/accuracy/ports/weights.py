"""Finds the candidate's weights in the reference's by their values, also if fused or transposed.

A *line* is a row or a column of a weight, or the whole of a vector. Each is known by a checksum.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.calibration import coarsest
from torchrig.features.accuracy.replay.rounding import noise

WHOLE = -1  # in place of an axis, for a vector


@dataclass(frozen=True)
class Part:
    """Some lines of a reference's weight, and where the candidate's weight `name` holds them."""

    name: str
    axis: int
    lines: list[int]
    own_axis: int
    own_lines: list[int]


WeightMap = dict[str, list[Part]]  # by the name of the reference's weight


def match_weights(reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]) -> WeightMap:
    dtypes = [t.dtype for t in (*reference.values(), *candidate.values()) if t.is_floating_point()]
    dtype, places = coarsest(*dtypes or [torch.float32]), defaultdict(list)
    for name, tensor in candidate.items():
        for axis, checksums in _lines(tensor, dtype):
            for line, checksum in checksums.items():
                places[checksum].append((name, axis, line))
    found: WeightMap = {}
    for name, tensor in reference.items():
        for axis, checksums in _lines(tensor, dtype):
            by_holder = defaultdict(list)
            for line, checksum in checksums.items():
                for own, own_axis, own_line in places.get(checksum, []):
                    by_holder[own, own_axis].append((line, own_line))
            parts = [
                Part(own, axis, [a for a, _ in pairs], own_axis, [b for _, b in pairs])
                for (own, own_axis), pairs in by_holder.items()
            ]
            held = {line for part in parts for line in part.lines}
            if checksums and 2 * len(held) > len(checksums) and name not in found:
                found[name] = parts
    return _without_copies(found, candidate)


def _lines(tensor: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, dict[int, float]]]:
    """Each axis, with the checksums of its lines. Lines that repeat, as zeros do, tell nothing."""
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return
    values = tensor.detach().to("cpu", dtype)
    if bool((values == values.flatten()[0]).all()):
        return
    for axis in (WHOLE,) if values.ndim == 1 else (0, 1):
        lines = _as_lines(values, axis).contiguous().float()
        # Integer sums are exact, in whatever order they are added.
        factors = (noise(lines.shape[1:], 0) * 2**20).long()
        sums = [(rows.view(torch.int32) * factors).sum(1) for rows in lines.split(4096)]
        checksums = torch.cat(sums).tolist()
        counts = Counter(checksums)
        yield axis, {line: each for line, each in enumerate(checksums) if counts[each] == 1}


def _as_lines(tensor: Tensor, axis: int) -> Tensor:
    return tensor.reshape(1, -1) if axis == WHOLE else tensor.movedim(axis, 0).flatten(1)


def _without_copies(found: WeightMap, candidate: Mapping[str, Tensor]) -> WeightMap:
    """Layers that are copies of each other, as nn.TransformerEncoder's start, go by their order."""
    by_lines = defaultdict(list)
    for name, parts in found.items():
        by_lines[repr(parts)].append(name)
    kept = dict(found)
    for names in (names for names in by_lines.values() if len(names) > 1):
        parts = sorted(found[names[0]], key=lambda part: list(candidate).index(part.name))
        share, left = divmod(len(parts), len(names))
        for index, name in enumerate(names):
            kept[name] = [] if left else parts[index * share : (index + 1) * share]
    return {name: parts for name, parts in kept.items() if parts}


def with_biases(
    found: WeightMap, reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]
) -> WeightMap:
    """A bias is fused and reordered as the outputs of its weight are."""
    biases = {}
    for name, parts in found.items():
        bias = name.removesuffix("weight") + "bias"
        own = [part.name.removesuffix("weight") + "bias" for part in parts]
        if bias in reference and bias not in found and parts[0].axis != WHOLE:
            fits = len(reference[bias]) == reference[name].shape[parts[0].axis]
            for part, its in zip(parts, own, strict=True):
                fits &= (
                    its in candidate
                    and len(candidate[its]) == candidate[part.name].shape[part.own_axis]
                )
            if fits:
                biases[bias] = [
                    Part(its, 0, p.lines, 0, p.own_lines) for p, its in zip(parts, own, strict=True)
                ]
    return found | biases


def gathered(parts: list[Part], own: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """The candidate's tensors `own`, such as gradients, as the reference lays out `like`.

    A line that no part holds is taken from `like`, and so is never at fault.
    """
    result = like.clone()
    for part in parts:
        theirs = own[part.name].to("cpu", like.dtype)
        if part.axis == WHOLE:
            return theirs.reshape(like.shape)
        lines = theirs.movedim(part.own_axis, 0)[part.own_lines]
        target = result.movedim(part.axis, 0)
        target[part.lines] = lines.reshape(-1, *target.shape[1:])
    return result
