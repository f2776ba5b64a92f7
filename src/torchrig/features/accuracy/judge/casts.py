"""Judges what it costs to cast a model's buffers, weights and inputs to a narrower dtype.

A call's verdict starts from the rounded tensors, so it says only that the code is right. Yet
rounding a rotary embedding's frequencies, for one, moves its output by many roundings.

A cast's *cost* is how far it alone moves a call's output, relative to the output's norm. `pass_`
holds the reference's and the candidate's recorded runs in one precision, and each call's verdict
(see passes.py).
"""

import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, ILL_CONDITIONED
from torchrig.features.accuracy.judge.calibration import Gap, measure_gap
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.replay.case import ROOT, ReplayCase, ResultKey, Results
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.features.accuracy.replay.runner import replay_in_float64
from torchrig.models.tensor_values import dtype_name, side_by_side

# Relative errors of a call's output. Ordinary weights in bfloat16 cost about 0.2%.
LARGE = 0.05
NOTICEABLE = 0.01  # enough to report a buffer, which costs nothing to keep in float32
_FEWEST_ELEMENTS = 16  # fewer may all be near zero by chance, which makes any error look large
_WIDESPREAD = 0.1  # a few flipped routes or codes spoil a smaller share of the elements
_MOST_TRIED = 16  # casts in one call, since each takes a replay


@dataclass(frozen=True)
class _Cast:
    """A tensor that a call reads, and that the candidate has in a narrower dtype."""

    name: str
    kind: str  # weight, buffer or input
    dtype: torch.dtype  # the narrower one
    # A trained weight or an activation has to be in the model's dtype. Any other need not be.
    is_avoidable: bool

    @property
    def symptom(self) -> str:
        tensor = f"its {self.name}" if self.kind == "input" else f"the {self.kind} {self.name}"
        return (
            f"the cast of {tensor} to {dtype_name(self.dtype)} alone causes that, so keep it in"
            " float32"
        )


@dataclass(frozen=True)
class _CastCost:
    cast: _Cast
    gap: Gap  # of an output that it moves
    verdict: str


def judge_casts(pass_: PrecisionPass) -> None:
    """Name each tensor whose cast alone moves a call's output far from the uncast reference's."""
    suspects = [
        key
        for key, replayed in pass_.replays.items()
        if replayed.cast_error > (NOTICEABLE if _has_buffers(pass_, key) else LARGE)
    ]
    for key in pass_.peers.union(dict.fromkeys(suspects)):
        if pass_.verdicts[key].is_culprit:
            continue
        with suppress(CannotCheck):
            own_worst = _worst(_measure_costs(pass_, pass_.replays[key].case))
            worst = _worst(pass_.peers.gather(own_worst))
            if worst:
                _mark(pass_, key, worst)


def _has_buffers(pass_: PrecisionPass, key: Key) -> bool:
    name, _ = key
    return bool(list(pass_.reference.model.modules[name].buffers()))


def _worst(costs: Iterable[_CastCost | None]) -> _CastCost | None:
    return max((cost for cost in costs if cost), key=lambda cost: cost.gap.score, default=None)


def _measure_costs(pass_: PrecisionPass, case: ReplayCase) -> list[_CastCost | None]:
    """Replay the call in float64 with nothing rounded, and then with one tensor rounded at a time.

    A replay asks its `rounds` callback about each tensor that it reads, so the first replay also
    collects the tensors' names.
    """

    def replay(rounds: Callable[[str], bool]) -> Results:
        return pass_.peers.attempt(partial(replay_in_float64, replace(case, rounds=rounds)))

    names_read = []

    def round_nothing(name: str) -> bool:
        names_read.append(name)
        return False

    uncast = replay(rounds=round_nothing)
    casts_here = {}
    for name in names_read:
        cast = _find_cast(pass_, case, name)
        if cast:
            casts_here[name] = cast
    # Weights come last, since their casts seldom cost much.
    casts = sorted(pass_.peers.union(casts_here).values(), key=lambda cast: cast.kind == "weight")

    costs = []
    for cast in casts[:_MOST_TRIED]:
        moved = replay(rounds=partial(operator.eq, cast.name))
        for key, truth in uncast.items():
            direction, _ = key
            if direction == "forward" and key in moved and truth.is_floating_point():
                costs.append(_measure_cost(cast, key, moved[key], truth))
    return costs


def _find_cast(pass_: PrecisionPass, case: ReplayCase, name: str) -> _Cast | None:
    """Describe the cast that narrows the tensor `name`, or return None if no cast does."""
    model = case.reference
    if name in model.state:
        tensor = model.state[name]
        dtype = case.narrowest_dtype(name, tensor)
        if dtype.itemsize >= tensor.itemsize:
            return None
        kind = "weight" if name in model.weight_names() else "buffer"
        return _Cast(name, kind, dtype, is_avoidable=not tensor.requires_grad)

    call = case.pair.reference
    if name not in call.inputs or name not in case.pair.candidate.inputs:
        return None
    # Another module's output is rounded because that module computes in half precision.
    is_another_modules_output = name in call.sources
    if is_another_modules_output:
        return None
    dtype = case.pair.candidate.inputs[name].dtype
    if dtype.itemsize >= call.inputs[name].layout.dtype.itemsize:
        return None
    is_models_input = call.inputs[name] in pass_.calls[ROOT].inputs.values()
    return _Cast(name, "input", dtype, is_avoidable=is_models_input)


def _measure_cost(cast: _Cast, key: ResultKey, moved: Tensor, truth: Tensor) -> _CastCost | None:
    """Judge how far the cast has moved one output. Return None if that is not worth a report."""
    gap = measure_gap(key, moved, truth, cast.dtype)
    is_noticeable = gap.distance > NOTICEABLE * gap.size
    if gap.trouble or truth.numel() < _FEWEST_ELEMENTS or not is_noticeable:
        return None

    moved, truth = side_by_side(moved, truth)
    # An element is off if it has moved noticeably beside the RMS of the whole output.
    is_off = (moved - truth).abs() > NOTICEABLE * gap.size / truth.numel() ** 0.5
    is_large = gap.distance > LARGE * gap.size and is_off.double().mean() > _WIDESPREAD
    if not is_large and cast.kind != "buffer":
        return None
    return _CastCost(cast, gap, FAULTY if is_large and cast.is_avoidable else ILL_CONDITIONED)


def _mark(pass_: PrecisionPass, key: Key, cost: _CastCost) -> None:
    """Give the call the cost's verdict, unless a module within it has it for the same cast."""
    cast = cost.cast
    if cast.kind != "input":
        owner = pass_.owner_of(cast.name)
        if owner in descendants(pass_.calls, key) and pass_.verdicts[owner].symptom == cast.symptom:
            return
    verdict = cost.gap.as_verdict(pass_.verdicts[key], cost.verdict)
    pass_.verdicts[key] = replace(verdict, symptom=cast.symptom)
