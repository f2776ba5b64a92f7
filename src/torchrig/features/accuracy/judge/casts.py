"""Judges what it costs to cast a model's buffers, weights and inputs to a narrower dtype.

A call's verdict starts from the rounded tensors, so it says only that the code is right. Yet
rounding a rotary embedding's frequencies, for one, moves its output by many roundings.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, ILL_CONDITIONED
from torchrig.features.accuracy.judge.calibration import Gap, measure_gap
from torchrig.features.accuracy.judge.passes import JudgedCase, PrecisionPass
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.replay.case import ReplayCase, Results
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.models.tensor_values import dtype_name, side_by_side

# Relative errors of a call's output. Ordinary weights in bfloat16 cost about 0.2%.
LARGE = 0.05
NOTICEABLE = 0.01  # enough to report a buffer, which costs nothing to keep in float32
_FEWEST_ELEMENTS = 16  # fewer may all be near zero by chance, which makes any error look large
_WIDESPREAD = 0.1  # a few flipped routes or codes spoil a smaller share of the elements
_MOST_TRIED = 16


@dataclass(frozen=True)
class _CastCost:
    gap: Gap  # of the output that it moves most
    name: str
    verdict: str
    symptom: str


def judge_casts(judged: PrecisionPass) -> None:
    """Name each tensor whose cast alone moves a call's output far from the uncast reference's."""
    suspects = {
        key: True
        for key, own in judged.replays.items()
        if own.cast_error > (NOTICEABLE if _has_buffers(judged, key) else LARGE)
    }
    for key in judged.peers.union(suspects):
        if judged.verdicts[key].is_culprit:
            continue
        with suppress(CannotCheck):
            costs = judged.peers.gather(_worst_cost(judged, judged.replays[key]))
            if cost := max(filter(None, costs), key=lambda each: each.gap.score, default=None):
                _mark(judged, key, cost)


def _has_buffers(judged: PrecisionPass, key: Key) -> bool:
    return any(True for _ in judged.reference.run.side.model.modules[key[0]].buffers())


def _worst_cost(judged: PrecisionPass, replayed: JudgedCase) -> _CastCost | None:
    """Replay the call in float64 with nothing rounded, and then with one tensor at a time."""
    case, used = replayed.case, []

    def rounding_only(name: str | None) -> Results:
        def rounds(other: str) -> bool:
            used.append(other)
            return other == name

        return judged.peers.attempt(replace(case, rounds=rounds).in_float64)

    uncast, costs = rounding_only(None), []
    kinds = {name: kind for name in used if (kind := _kind(judged, case, name))}
    names = sorted(judged.peers.union(kinds).items(), key=lambda item: item[1] == "weight")
    for name, kind in names[:_MOST_TRIED]:
        moved = rounding_only(name)
        for key, truth in uncast.items():
            if key[0] == "forward" and key in moved and truth.is_floating_point():
                costs.append(_cost(case, name, kind, key, moved[key], truth))
    return max(filter(None, costs), key=lambda cost: cost.gap.score, default=None)


def _kind(judged: PrecisionPass, case: ReplayCase, name: str) -> str | None:
    """What kind of tensor `name` is, or None if its rounding is not put down to a cast."""
    model, call = case.reference, case.pair.reference
    if name in model.state:
        if case.dtype_of(name, model.state[name]).itemsize >= model.state[name].itemsize:
            return None
        return "weight" if name in model.weight_names() else "buffer"
    # Another module's output is rounded because that module computes in half precision.
    if name not in call.inputs or name in call.sources or name not in case.pair.candidate.inputs:
        return None
    if case.pair.candidate.inputs[name].dtype.itemsize >= call.inputs[name].layout.dtype.itemsize:
        return None
    return "model's input" if call.inputs[name] in judged.calls["", 0].inputs.values() else "input"


def _cost(
    case: ReplayCase,
    name: str,
    kind: str,
    key: tuple[str, str],
    moved: Tensor,
    truth: Tensor,
) -> _CastCost | None:
    state = case.reference.state
    dtype = case.dtype_of(name, state[name]) if name in state else None
    dtype = dtype or case.pair.candidate.inputs[name].dtype
    gap = measure_gap(key, moved, truth, dtype)
    if gap.trouble or truth.numel() < _FEWEST_ELEMENTS or not gap.distance > NOTICEABLE * gap.size:
        return None
    moved, truth = side_by_side(moved, truth)
    is_off = (moved - truth).abs() > NOTICEABLE * gap.size / truth.numel() ** 0.5
    is_large = gap.distance > LARGE * gap.size and is_off.double().mean() > _WIDESPREAD
    if not is_large and kind != "buffer":
        return None
    # A trained weight or an activation has to be in the model's dtype. Any other need not be.
    is_avoidable = not state[name].requires_grad if name in state else kind == "model's input"
    what = f"the {kind} {name}" if name in state else f"its {name}"
    symptom = f"the cast of {what} to {dtype_name(dtype)} alone causes that, so keep it in float32"
    return _CastCost(gap, name, FAULTY if is_large and is_avoidable else ILL_CONDITIONED, symptom)


def _mark(judged: PrecisionPass, key: Key, cost: _CastCost) -> None:
    if cost.name in judged.reference.run.side.model.state:
        owner = judged.owner(cost.name)
        is_within = owner in descendants(judged.calls, key)
        if is_within and judged.verdicts[owner].symptom == cost.symptom:
            return
    verdict = cost.gap.as_verdict(judged.verdicts[key], cost.verdict)
    judged.verdicts[key] = replace(verdict, symptom=cost.symptom)
