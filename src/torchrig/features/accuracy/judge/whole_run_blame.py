"""Narrows a fault of the whole run to a module, and says which kind of fault it looks like."""

import math
from collections.abc import Iterable

import torch

from torchrig.features.accuracy.diagnosis import WITHIN
from torchrig.features.accuracy.judge.calibration import Gap, measure_gap, unit_roundoff
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.record.store import StoredTensor
from torchrig.features.accuracy.replay.boundaries import Crossing
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.features.accuracy.replay.real_run import RunMode

_MOST_OWNERS = 20
_SOUND_ALONE = "every call is sound alone"


def first_wrong_call(
    judged: PrecisionPass,
    expected: dict[Crossing, StoredTensor],
    actual: dict[Crossing, StoredTensor],
    fault: Gap,
    dtype: torch.dtype,
) -> Key | None:
    """The call whose own code first hands on a tensor with an error of the fault's order."""
    error = fault.distance / (fault.size or 1.0)
    error = error if error < 1 else 1.0
    limit = math.sqrt(error * unit_roundoff(dtype))  # halfway from one rounding to the fault
    if dtype.itemsize <= 2:  # healthy errors reach that, so they must stay below the fault's own
        limit = max(limit, error / 3)
    found = None
    for crossing, kept in expected.items():
        if crossing.call[0] in judged.pairing.unmatched or _is_partial(judged, crossing):
            continue
        if (values := judged.own_part(*crossing[:3], kept.values())) is None:
            continue
        if crossing in actual:
            gap = measure_gap(("", ""), actual[crossing].values(), values, dtype)
            is_wrong = not math.isnan(gap.size) and not gap.distance <= limit * gap.size
        else:
            is_wrong = crossing.direction == "backward" and _was_reached(crossing, actual)
        if is_wrong:
            found = crossing.maker
            break
    return next(filter(None, judged.peers.gather(found)), None)


def _is_partial(judged: PrecisionPass, crossing: Crossing) -> bool:
    """Whether the candidate may rightly hold another tensor here, such as a term of a sum."""
    verdict = judged.verdicts.get(crossing.call)
    return verdict is None or (bool(judged.peers.group) and verdict.verdict == WITHIN)


def _was_reached(crossing: Crossing, actual: dict[Crossing, StoredTensor]) -> bool:
    """Whether the tensor that should have got this gradient passed by in the forward pass."""
    return any(other[:3] == ("forward", crossing.call, crossing.path) for other in actual)


def owners(judged: PrecisionPass, faults: list[Gap]) -> list[Key]:
    """The modules that hold the wrong weights and buffers, or else the model itself."""
    names = [gap.tensor.removeprefix(GRADIENT) for gap in faults]
    if not all(name in judged.side.model.state for name in names):
        return [("", 0)]
    keys = list(dict.fromkeys(map(judged.owner, names)))
    return keys if len(keys) <= _MOST_OWNERS else [enclosing(judged, (key[0] for key in keys))]


def enclosing(judged: PrecisionPass, modules: Iterable[str]) -> Key:
    """The first call of the smallest module that holds all of `modules`."""
    common = []
    for parts in zip(*(name.split(".") for name in modules), strict=False):
        if len(set(parts)) > 1:
            break
        common.append(parts[0])
    key = (".".join(common), 0)
    return key if key in judged.calls else judged.owner(key[0])


def compiled_code(judged: PrecisionPass, symptom: str) -> tuple[Key, str]:
    """The smallest module around all compiled code, for a fault that an eager run does not have."""
    regions = [key[0] for key, call in judged.run.calls.items() if call.backend]
    return enclosing(judged, regions), f"{symptom}. It is right when run eagerly"


def symptom(judged: PrecisionPass, mode: RunMode, faults: list[Gap]) -> str:
    if mode.second_call:
        return "the first call is right, so it leaves state that spoils the second"
    if not mode.grad_enabled:
        return "it is right with gradients enabled, so it takes another path under no_grad"
    if _is_right_when_recorded(judged, faults):
        return (
            f"{_SOUND_ALONE}, and so is a run whose inputs need gradients, so it looks like a path"
            " that only the real run takes"
        )
    if all(gap.trouble == "is missing" for gap in faults):
        return f"{_SOUND_ALONE}, but no gradient reaches the weight in the whole run"
    if all(_is_used_twice(judged, gap.tensor.removeprefix(GRADIENT)) for gap in faults):
        return (
            f"{_SOUND_ALONE}, and the weight is tied or used twice, so it looks as if it keeps only"
            " one of its gradients"
        )
    return f"{_SOUND_ALONE}, so it looks like state or memory that one call leaves for another"


def _is_right_when_recorded(judged: PrecisionPass, faults: list[Gap]) -> bool:
    recorded = {
        row.tensor: row.relative
        for row in judged.comparer.rows
        if row.kind in ("parameter gradient", "buffer") or (row.name, row.kind) == ("", "output")
    }
    return all(
        recorded.get(gap.tensor.removeprefix(GRADIENT), math.inf) * gap.size < gap.distance / 3
        or gap.tensor == "the whole run"
        for gap in faults
    )


def _is_used_twice(judged: PrecisionPass, weight: str) -> bool:
    is_tied = len(judged.side.model.aliases().get(weight, ())) > 1
    return is_tied or (weight.rpartition(".")[0], 1) in judged.calls
