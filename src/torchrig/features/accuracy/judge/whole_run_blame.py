"""Narrows a fault of the whole run to a module, and marks that module's verdict.

Each module can be right when it is replayed alone, and the whole run still be wrong. The functions
here rerun the whole model to find the module at fault. `expected` always holds the results that the
candidate should have given, which come from the reference model.

A *gap* is one result's distance from its expected value, and a call's *key* is its module's name
and the number of the call.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import torch

from torchrig.features.accuracy.diagnosis import WITHIN
from torchrig.features.accuracy.judge.calibration import (
    ALARM,
    Distances,
    Gap,
    is_half,
    measure_gap,
    unit_roundoff,
    worst_gap,
)
from torchrig.features.accuracy.judge.jitter import measure_distances
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.whole_run_pair import RunFails, WholeRunPair
from torchrig.features.accuracy.judge.whole_run_symptoms import WHOLE_RUN, describe_symptom
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.record.store import StoredTensor
from torchrig.features.accuracy.replay.boundaries import Crossing, ModuleBoundaries
from torchrig.features.accuracy.replay.case import GRADIENT, ROOT, Results
from torchrig.features.accuracy.replay.real_run import RealRun

_MOST_OWNERS = 20  # if more modules hold wrong weights, the module around them is blamed
_MOST_OVERWRITERS = 20  # so many suspects are tried one by one, which takes a run each
_ROOT_NAME = ""  # torch's name for the model itself


def gather_gaps(pass_: PrecisionPass, gaps: list[Gap]) -> list[Gap]:
    """The gaps of all ranks, in one list."""
    return list(chain.from_iterable(pass_.peers.gather(gaps)))


def blame_error(runs: WholeRunPair, error: RunFails, stateful: list[str]) -> None:
    """Blame a candidate that raises an error in a real run, unless the reference does too.

    `stateful` names the modules that keep state between calls, which are the likely cause.
    """
    pass_ = runs.pass_
    if not pass_.reference.saved:
        _ = runs.truth  # this raises CannotCheck if the reference fails too
    gap = Gap.incomparable(("forward", WHOLE_RUN), f"raises {error}")
    key = _enclosing_call(pass_, stateful or [_ROOT_NAME])
    _mark(pass_, key, gap, describe_symptom(pass_, runs.mode, [gap]))


def blame_overwrites(runs: WholeRunPair, expected: Results) -> bool:
    """Blame each module that overwrites a shared tensor, if giving it a copy mends the run.

    The candidate is compared with itself, so this works however ill-conditioned the model is.
    Returns whether any module was blamed.
    """
    try:
        overwritten = _find_overwriters(runs)
        harms = _measure_harms(runs, list(overwritten), expected) if overwritten else {}
    except RunFails:
        return False

    for name, gap in harms.items():
        symptom = (
            f"it overwrites {overwritten[name]}, which other code still needs. With a copy of that"
            " tensor the error goes away"
        )
        _mark(runs.pass_, (name, 0), gap, symptom)
    return bool(harms)


def _find_overwriters(runs: WholeRunPair) -> dict[str, str]:
    """The modules that change a tensor which they share, each with that tensor's description."""
    boundaries = ModuleBoundaries(runs.pass_.side.model)
    runs.run(runs.eager_candidate, arounds=boundaries.arounds)
    return runs.pass_.peers.union(boundaries.overwriters())


def _measure_harms(runs: WholeRunPair, suspects: list[str], expected: Results) -> dict[str, Gap]:
    """Return the worst error that each suspect causes, for the suspects that cause one.

    A module that is given copies of its input tensors cannot overwrite anything. So a run in which
    all suspects get copies is mended, and a run in which all but one do shows the harm of that one.
    """

    def run_with_copies_for(modules: Collection[str]) -> Results:
        boundaries = ModuleBoundaries(runs.pass_.side.model, modules)
        return runs.run(runs.eager_candidate, arounds=boundaries.arounds).results

    mended = run_with_copies_for(suspects)
    nondeterminism = measure_distances(run_with_copies_for(suspects), mended)
    joint_harm = _worst_harm(runs, run_with_copies_for([]), mended, nondeterminism, expected)
    if not joint_harm:
        return {}

    tried = suspects[:_MOST_OVERWRITERS]
    harms = {}
    for name in tried:
        results = run_with_copies_for(set(suspects) - {name})
        harm = _worst_harm(runs, results, mended, nondeterminism, expected)
        if harm:
            harms[name] = harm
    return harms or dict.fromkeys(tried, joint_harm)  # they may do harm only together


def _worst_harm(
    runs: WholeRunPair,
    results: Results,
    mended: Results,
    nondeterminism: Distances,
    expected: Results,
) -> Gap | None:
    """The worst result that differs from the `mended` run's, and is further from `expected`."""
    changed = set()
    for gap in runs.measure_gaps(results, mended):
        gap.explained += nondeterminism.get(gap.key, 0.0)
        if gap.is_fault:
            changed.add(gap.key)

    mended_errors = measure_distances(mended, expected)
    harmed = []
    for gap in runs.measure_gaps(results, expected):
        is_worse = _exceeds(gap.distance, mended_errors.get(gap.key, math.inf))
        if gap.key in changed and gap.is_fault and is_worse:
            harmed.append(gap)

    worst_of_each_rank = gather_gaps(runs.pass_, [worst_gap(harmed)] if harmed else [])
    return worst_of_each_rank[0] if worst_of_each_rank else None


def _exceeds(distance: float, limit: float) -> bool:
    """Like `distance > limit`, but also true for NaN."""
    return not distance <= limit


def blame_faults(runs: WholeRunPair, own_faults: list[Gap], expected: Results) -> None:
    """Blame the compiled code, the first call to hand on a wrong tensor, or the weights' owners."""
    pass_ = runs.pass_
    faults = gather_gaps(pass_, own_faults)
    worst = worst_gap(faults)
    symptom = describe_symptom(pass_, runs.mode, faults)

    culprit = None
    with suppress(CannotCheck):
        if pass_.compilation and _is_right_eagerly(runs, worst, expected):
            regions = [name for (name, _), call in pass_.run.calls.items() if call.backend]
            culprit = _enclosing_call(pass_, regions)
            symptom += ". It is right when run eagerly"
        elif not pass_.reference.saved:
            culprit = _first_wrong_call(runs, worst)

    culprits = [culprit] if culprit else _owners(pass_, faults)
    for key in culprits:
        faults_in_its_weights = [gap for gap in faults if key in _owners(pass_, [gap])]
        _mark(pass_, key, worst_gap(faults_in_its_weights or faults), symptom)


def _is_right_eagerly(runs: WholeRunPair, fault: Gap, expected: Results) -> bool:
    """Whether the faulty result is far closer to `expected` without compilation, on all ranks."""
    gaps = runs.measure_gaps(runs.run(runs.eager_candidate).results, expected)
    eager_distance = max((gap.distance for gap in gaps if gap.key == fault.key), default=0.0)
    is_far_better = ALARM * eager_distance < fault.distance
    return all(runs.pass_.peers.gather(is_far_better))


def _first_wrong_call(runs: WholeRunPair, fault: Gap) -> Key | None:
    """Return the first call to hand on a tensor whose error is large enough to cause `fault`.

    Both models are run again, and every tensor that enters or leaves a module is recorded. Such a
    tensor is a crossing, and its maker is the call whose own code computed it.
    """
    pass_ = runs.pass_
    expected = _record_crossings(runs, runs.reference)
    actual = _record_crossings(runs, runs.eager_candidate)
    limit = _least_wrong_error(fault, runs.dtype)

    culprit = None
    for crossing, stored in expected.items():
        module, _ = crossing.call
        if module in pass_.pairing.unmatched or _may_be_partial(pass_, crossing):
            continue
        # Under sharding, this rank holds only a part of the reference's tensor.
        wanted = pass_.own_part(crossing.direction, crossing.call, crossing.path, stored.values())
        if wanted is None:
            continue
        if crossing in actual:
            gap = measure_gap(("", ""), actual[crossing].values(), wanted, runs.dtype)
            is_wrong = not math.isnan(gap.size) and _exceeds(gap.distance, limit * gap.size)
        else:  # a gradient that never arrives is wrong, if the candidate did make its tensor
            is_wrong = crossing.direction == "backward" and _passed_forward(crossing, actual)
        if is_wrong:
            culprit = crossing.maker
            break

    culprits = [key for key in pass_.peers.gather(culprit) if key]
    return culprits[0] if culprits else None


def _least_wrong_error(fault: Gap, dtype: torch.dtype) -> float:
    """Return the relative error above which a tensor counts as wrong."""
    fault_error = fault.distance / (fault.size or 1.0)
    if _exceeds(fault_error, 1.0):
        fault_error = 1.0
    # The geometric mean lies halfway from one rounding to the fault, on a logarithmic scale.
    limit = math.sqrt(fault_error * unit_roundoff(dtype))
    if is_half(dtype):
        # In half precision, healthy tensors reach that limit, so it is raised close to the fault.
        return max(limit, fault_error / ALARM)
    return limit


def _record_crossings(runs: WholeRunPair, real_run: RealRun) -> dict[Crossing, StoredTensor]:
    boundaries = ModuleBoundaries(real_run.side.model, store=runs.pass_.reference.store)
    runs.run(real_run, arounds=boundaries.arounds)
    return boundaries.crossings


def _may_be_partial(pass_: PrecisionPass, crossing: Crossing) -> bool:
    """Whether the candidate's tensor may rightly differ from the reference's here.

    That is so in a call that was not judged. It is also so inside a sharded module that was judged
    as a whole, where each rank may hold one term of a sum that is still to be all-reduced.
    """
    verdict = pass_.verdicts.get(crossing.call)
    return verdict is None or (bool(pass_.peers.group) and verdict.verdict == WITHIN)


def _passed_forward(gradient: Crossing, crossings: Iterable[Crossing]) -> bool:
    """Whether the tensor that should have got this gradient passed by in the forward pass."""
    tensor = ("forward", gradient.call, gradient.path)
    return any((other.direction, other.call, other.path) == tensor for other in crossings)


def _owners(pass_: PrecisionPass, faults: list[Gap]) -> list[Key]:
    """The modules that hold the wrong weights and buffers, or else the model itself."""
    names = [gap.tensor.removeprefix(GRADIENT) for gap in faults]
    if not all(name in pass_.side.model.state for name in names):
        return [ROOT]
    owners = list(dict.fromkeys(pass_.owner_of(name) for name in names))
    if len(owners) > _MOST_OWNERS:
        return [_enclosing_call(pass_, [name for name, _ in owners])]
    return owners


def _enclosing_call(pass_: PrecisionPass, modules: list[str]) -> Key:
    """The first call of the smallest module that holds all of `modules`."""
    common_parts = []
    for parts in zip(*(name.split(".") for name in modules), strict=False):
        if len(set(parts)) > 1:
            break
        common_parts.append(parts[0])
    return pass_.first_call_of(".".join(common_parts))


def _mark(pass_: PrecisionPass, key: Key, gap: Gap, symptom: str) -> None:
    """Give the call `key` this fault. If that call has no verdict, the module around it gets it."""
    if key not in pass_.verdicts:
        module, _ = key
        key = pass_.owner_of(module)
    pass_.verdicts[key] = replace(gap.as_fault(pass_.verdicts[key]), symptom=symptom)
