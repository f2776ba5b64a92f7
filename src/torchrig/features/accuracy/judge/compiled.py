"""Judges a candidate's compiled code, after its calls have been judged eagerly.

Each compiled region is run whole, as the user compiled it. A faulty region is narrowed down by
compiling each of its modules alone.

A *region* is a call that starts compiled code, and the calls inside that code are *fused*. A *stub*
is a child that a replay replaces by its recorded outputs. `pass_` holds the reference's and the
candidate's recorded runs in one precision, and each call's verdict (see passes.py).
"""

import math
from dataclasses import replace

from torchrig.features.accuracy.diagnosis import SOUND, WITHIN
from torchrig.features.accuracy.judge.passes import JudgedCase, PrecisionPass
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.end_to_end import EndToEndComparer
from torchrig.features.accuracy.record.run import Key, ModelRun
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.torch_internals import dynamo

_ONLY_COMPILED = "it is right when run eagerly, so the fault is in its compiled code"
_ONLY_FUSED = (
    "it is right when run eagerly, and so is each part when compiled alone, so the fault appears"
    " only when they are fused with its own code"
)


def judge_regions(pass_: PrecisionPass) -> None:
    """Judge each compiled region, and update the pass's verdicts and end-to-end errors."""
    regions = _find_regions(pass_)
    if not regions:
        return
    _run_compiled(pass_, regions)
    try:
        for key, compilation in regions.items():
            _judge_region(pass_, key, compilation)
    finally:
        dynamo.clear_compiled_parts()
    if any(compilation.draws for compilation in regions.values()):
        note = "Compiled code drew its masks with torch's own operators (fallback_random)."
        pass_.notes.append(note)


def _find_regions(pass_: PrecisionPass) -> dict[Key, dynamo.Compilation]:
    """The compiled regions, each keyed by the innermost enclosing call that can be judged alone."""
    reference_calls = pass_.calls
    candidate_calls = pass_.run.calls
    parents = {}
    for key, call in candidate_calls.items():
        parents.update(dict.fromkeys(call.children, key))

    def can_be_judged(key: Key) -> bool:
        name, _ = key
        return key in reference_calls and name not in pass_.pairing.unmatched

    regions = {}
    for key, call in candidate_calls.items():
        if not call.backend:  # it was not compiled
            continue
        region = key
        while not can_be_judged(region):
            region = parents[region]
        draws_random_numbers = bool(candidate_calls[region].draws)
        regions[region] = dynamo.Compilation(call.backend, draws=draws_random_numbers)
    return regions


def _run_compiled(pass_: PrecisionPass, regions: dict[Key, dynamo.Compilation]) -> None:
    """Run the whole model compiled, so that the end-to-end errors are those the user gets."""
    reference = pass_.reference
    # If any region draws random numbers, the whole run is compiled as one that does.
    pass_.compilation = max(regions.values(), key=lambda compilation: compilation.draws)
    pass_.comparer = EndToEndComparer(pass_.calls, reference.keeper, pass_.side.loss_scale)
    fused = {name for (name, _), call in pass_.run.calls.items() if call.fused}
    run = ModelRun(pass_.side, reference.inputs, reference.store, pass_.compilation, fused)
    run.record(reference.loss, pass_.comparer)


def _judge_region(pass_: PrecisionPass, key: Key, compilation: dynamo.Compilation) -> None:
    """Judge one region whole, and bring the eager verdicts of the calls within it up to date."""
    calls = pass_.run.calls
    verdicts = pass_.verdicts
    # Children outside the compiled code are replaced by their recorded outputs. If that replay
    # fails, a second one runs them all.
    stubs = pass_.pairing.stubs(key, must_run=lambda child: calls[child].fused)
    try:
        region = pass_.judge_first_that_runs(key, [stubs, []], compilation)
    except CannotCheck as error:
        if not verdicts[key].is_culprit:
            verdicts[key] = replace(pass_.blank_verdict(key), reason=str(error))
        return

    inner_calls = list(pass_.pairing.live(key, region.case.stubs))  # those that really ran
    alone = replace(compilation, alone=True)
    if region.verdict.is_culprit:
        _narrow_fault(pass_, region, alone)
    else:
        pass_.accept(region)
        # A module that is faulty when run eagerly may take another path when compiled. If it is
        # right when compiled alone, it is cleared.
        for suspect in pass_.culprits(inner_calls):
            part = _judge_compiled_alone(pass_, suspect, alone)
            if part and not part.verdict.is_culprit:
                pass_.accept(part)

    # An eager verdict says nothing of the code that the user runs, so a fused call that is sound
    # counts only as judged within its region.
    for child in inner_calls:
        if verdicts[child].verdict == SOUND and child in calls and calls[child].fused:
            reason = "it is a part of compiled code"
            verdicts[child] = replace(
                verdicts[child], verdict=WITHIN, reason=reason, local_error=math.nan
            )


def _narrow_fault(
    pass_: PrecisionPass, faulty: JudgedCase, compilation: dynamo.Compilation
) -> None:
    """Blame the innermost modules of a faulty region that also fail when compiled alone."""
    key = faulty.case.pair.key
    live_calls = set(pass_.pairing.live(key, faulty.case.stubs))
    parts = [part for part in pass_.pairing.parts(key) if part in live_calls]
    judged_parts = [_judge_compiled_alone(pass_, part, compilation) for part in parts]
    faulty_parts = [part for part in judged_parts if part and part.verdict.is_culprit]
    for part in faulty_parts:
        _narrow_fault(pass_, part, compilation)

    # Blame this call only if nothing in it, compiled or eager, is blamed already.
    is_explained = faulty_parts or pass_.culprits([key, *descendants(pass_.calls, key)])
    if not is_explained:
        symptom = _ONLY_FUSED if parts else _ONLY_COMPILED
        pass_.accept(replace(faulty, verdict=replace(faulty.verdict, symptom=symptom)))


def _judge_compiled_alone(
    pass_: PrecisionPass, key: Key, compilation: dynamo.Compilation
) -> JudgedCase | None:
    try:
        return pass_.judge_case(pass_.make_case(key, stubs=[], compilation=compilation))
    except CannotCheck:  # as when it has nothing to compile
        return None
