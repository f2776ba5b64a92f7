"""Finds the candidate's weights in the reference's by their values, also if fused or transposed.

A *line* is a row or a column of a weight, or the whole of a vector. Each is known by a checksum.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.calibration import coarsest
from torchrig.features.accuracy.replay.rounding import noise

WHOLE = -1  # in place of an axis, where the whole weight is one line, as a vector is


@dataclass(frozen=True)
class Part:
    """Some lines of a reference's weight, and where the candidate's weight `name` holds them.

    `lines[i]` along the reference's `axis` is `own_lines[i]` along the candidate's `own_axis`.
    """

    name: str
    axis: int
    lines: list[int]
    own_axis: int
    own_lines: list[int]


WeightMap = dict[str, list[Part]]  # by the name of the reference's weight


class _Place(NamedTuple):
    """Where one line lies among the candidate's weights."""

    name: str
    axis: int
    line: int


def match_weights(reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]) -> WeightMap:
    """Map each reference weight to the parts of the candidate's that hold most of its lines."""
    tensors = [*reference.values(), *candidate.values()]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = coarsest(*dtypes) if dtypes else torch.float32  # both sides are rounded to this

    places: dict[float, list[_Place]] = defaultdict(list)
    for name, tensor in candidate.items():
        for axis, checksums in _line_checksums(tensor, dtype):
            for line, checksum in checksums.items():
                places[checksum].append(_Place(name, axis, line))

    weights: WeightMap = {}
    for name, tensor in reference.items():
        for axis, checksums in _line_checksums(tensor, dtype):
            lines_found = sum(checksum in places for checksum in checksums.values())
            if 2 * lines_found > len(checksums):
                weights[name] = _find_parts(axis, checksums, places)
                break
    return _separate_copies(weights, candidate)


def _find_parts(
    axis: int, checksums: dict[int, float], places: dict[float, list[_Place]]
) -> list[Part]:
    """Group a weight's lines by the candidate's weight and axis that hold them."""
    parts: dict[tuple[str, int], Part] = {}
    for line, checksum in checksums.items():
        for place in places.get(checksum, []):
            holder = place.name, place.axis
            if holder not in parts:
                parts[holder] = Part(place.name, axis, lines=[], own_axis=place.axis, own_lines=[])
            parts[holder].lines.append(line)
            parts[holder].own_lines.append(place.line)
    return list(parts.values())


def _line_checksums(tensor: Tensor, dtype: torch.dtype) -> Iterator[tuple[int, dict[int, float]]]:
    """Yield each axis, with the checksum of each of its lines.

    Lines that repeat, as zeros do, tell nothing and are left out.
    """
    if not tensor.is_floating_point() or tensor.numel() < 2:
        return
    values = tensor.detach().to("cpu", dtype)
    if bool((values == values.flatten()[0]).all()):
        return

    axes = (WHOLE,) if values.ndim == 1 else (0, 1)
    for axis in axes:
        lines = _as_lines(values, axis).contiguous().float()  # [lines, elements]
        # The checksum is a weighted sum of the floats' bits. Integer sums are exact, in whatever
        # order they are added.
        factors = (noise(lines.shape[1:], seed=0) * 2**20).long()
        sums = [(rows.view(torch.int32) * factors).sum(1) for rows in lines.split(4096)]
        checksums = torch.cat(sums).tolist()
        counts = Counter(checksums)
        unique = {line: total for line, total in enumerate(checksums) if counts[total] == 1}
        yield axis, unique


def _as_lines(tensor: Tensor, axis: int) -> Tensor:
    return tensor.reshape(1, -1) if axis == WHOLE else tensor.movedim(axis, 0).flatten(1)


def _separate_copies(weights: WeightMap, candidate: Mapping[str, Tensor]) -> WeightMap:
    """Match weights that are copies of each other by their order.

    The layers of an nn.TransformerEncoder start out equal, so each is found in all of the
    candidate's. If the parts cannot be dealt out evenly, those weights stay unmatched.
    """
    names_by_parts = defaultdict(list)
    for name, parts in weights.items():
        names_by_parts[repr(parts)].append(name)

    candidate_order = {name: index for index, name in enumerate(candidate)}
    separated = dict(weights)
    for copies in names_by_parts.values():
        if len(copies) == 1:
            continue
        parts = sorted(weights[copies[0]], key=lambda part: candidate_order[part.name])
        per_copy, remainder = divmod(len(parts), len(copies))
        for index, name in enumerate(copies):
            separated[name] = [] if remainder else parts[index * per_copy : (index + 1) * per_copy]
    return {name: parts for name, parts in separated.items() if parts}


def with_biases(
    weights: WeightMap, reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]
) -> WeightMap:
    """Add the biases to the map. A bias is fused and reordered as the outputs of its weight are."""

    def bias_fits(tensors: Mapping[str, Tensor], weight: str, axis: int) -> bool:
        bias = tensors.get(_bias_name(weight))
        return bias is not None and len(bias) == tensors[weight].shape[axis]

    biases = {}
    for name, parts in weights.items():
        axis = parts[0].axis
        is_matched_already = _bias_name(name) in weights
        if axis == WHOLE or is_matched_already or not bias_fits(reference, name, axis):
            continue
        if all(bias_fits(candidate, part.name, part.own_axis) for part in parts):
            biases[_bias_name(name)] = [
                replace(part, name=_bias_name(part.name), axis=0, own_axis=0) for part in parts
            ]
    return weights | biases


def _bias_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"


def gathered(parts: list[Part], candidate: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Assemble a tensor in the shape of one reference weight from its `parts` in the candidate.

    `candidate` holds a tensor, such as a gradient, for each of the candidate's weights, and `like`
    is the reference's own tensor. A line that no part holds is taken from `like`, and so is never
    at fault.
    """
    result = like.clone()
    for part in parts:
        source = candidate[part.name].to("cpu", like.dtype)
        if part.axis == WHOLE:
            return source.reshape(like.shape)
        lines = source.movedim(part.own_axis, 0)[part.own_lines]
        target = result.movedim(part.axis, 0)
        target[part.lines] = lines.reshape(-1, *target.shape[1:])
    return result
