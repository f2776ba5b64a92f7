"""Judges a candidate's compiled code, after its calls have been judged eagerly.

Each compiled region is run whole, as the user compiled it. A faulty region is narrowed down by
compiling each of its modules alone.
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


def judge_regions(judged: PrecisionPass) -> None:
    regions = _regions(judged)
    if not regions:
        return
    _run_compiled(judged, regions)
    try:
        for key, compilation in regions.items():
            _judge_region(judged, key, compilation)
    finally:
        dynamo.clear_compiled_parts()
    if any(compilation.draws for compilation in regions.values()):
        note = "Compiled code drew its masks with torch's own operators (fallback_random)."
        judged.notes.append(note)


def _regions(judged: PrecisionPass) -> dict[Key, dynamo.Compilation]:
    """The compiled regions, each keyed by the innermost enclosing call that can be judged alone."""
    calls = judged.run.calls
    parents = {child: key for key, call in calls.items() for child in call.children}
    regions = {}
    for key, call in calls.items():
        if call.backend:
            while key not in judged.calls or key[0] in judged.pairing.unmatched:
                key = parents[key]
            regions[key] = dynamo.Compilation(call.backend, draws=bool(calls[key].draws))
    return regions


def _run_compiled(judged: PrecisionPass, regions: dict[Key, dynamo.Compilation]) -> None:
    """Run the whole model compiled, so that the end-to-end errors are those the user gets."""
    reference = judged.reference
    compilation = judged.compilation = max(regions.values(), key=lambda each: each.draws)
    fused = {name for (name, _), call in judged.run.calls.items() if call.fused}
    judged.comparer = EndToEndComparer(judged.calls, reference.keeper, judged.side.loss_scale)
    run = ModelRun(judged.side, reference.inputs, reference.store, compilation, fused)
    run.record(reference.loss, judged.comparer)


def _judge_region(judged: PrecisionPass, key: Key, compilation: dynamo.Compilation) -> None:
    calls, verdicts = judged.run.calls, judged.verdicts
    stubs = judged.pairing.stubs(key, keep=lambda child: calls[child].fused)
    try:
        region = judged.first_that_runs(key, [stubs, []], compilation)
    except CannotCheck as error:
        if not verdicts[key].is_culprit:
            verdicts[key] = replace(judged.blank(key), reason=str(error))
        return
    inside = list(judged.pairing.live(key, region.case.stubs))
    if region.verdict.is_culprit:
        _narrow(judged, region, replace(compilation, alone=True))
    else:
        judged.accept(region)
        for suspect in judged.culprits(inside):  # it may take another path when compiled
            part = _compiled_alone(judged, suspect, replace(compilation, alone=True))
            if part and not part.verdict.is_culprit:
                judged.accept(part)
    for child in inside:
        if verdicts[child].verdict == SOUND and child in calls and calls[child].fused:
            reason = "it is a part of compiled code"
            verdicts[child] = replace(
                verdicts[child], verdict=WITHIN, reason=reason, local_error=math.nan
            )


def _narrow(judged: PrecisionPass, faulty: JudgedCase, compilation: dynamo.Compilation) -> None:
    """Blame the innermost modules of a faulty region that also fail when compiled alone."""
    key = faulty.case.pair.reference.key
    live = set(judged.pairing.live(key, faulty.case.stubs))
    parts = [part for part in judged.pairing.parts(key) if part in live]
    alone = [_compiled_alone(judged, part, compilation) for part in parts]
    culprits = [part for part in alone if part and part.verdict.is_culprit]
    for part in culprits:
        _narrow(judged, part, compilation)
    if not culprits and not judged.culprits([key, *descendants(judged.calls, key)]):
        symptom = _ONLY_FUSED if parts else _ONLY_COMPILED
        judged.accept(replace(faulty, verdict=replace(faulty.verdict, symptom=symptom)))


def _compiled_alone(
    judged: PrecisionPass, key: Key, compilation: dynamo.Compilation
) -> JudgedCase | None:
    try:
        return judged.judge_case(judged.case(key, [], compilation))
    except CannotCheck:  # as when it has nothing to compile
        return None
