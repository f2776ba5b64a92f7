"""Compares a port, a model with other module names, with its reference.

A *pair* is a call of the reference and the candidate's call that does the same. Calls are paired by
their weights and order (pairs.py), and each pair's own code is judged (pair_verdicts.py). A pair's
*edges* are the tensors that enter and leave it. If those turn out not to correspond, the pair is
dropped, which *merges* it into the pair around it, and the pairs are judged again.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from torchrig.core.errors import RigError, counted, listed
from torchrig.features.accuracy.diagnosis import WITHIN, Diagnosis, Difference, Verdict
from torchrig.features.accuracy.judge.candidate import CandidateSettings
from torchrig.features.accuracy.judge.precision_ladder import (
    Precision,
    climb_ladder,
    merge_verdicts,
)
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.ports.pair_verdicts import Port, Verdicts, faulty_pairs, judge_pairs
from torchrig.features.accuracy.ports.pairs import CallTree, Pair, pair_calls
from torchrig.features.accuracy.ports.running_statistics import find_other_momenta
from torchrig.features.accuracy.ports.weights import (
    WHOLE,
    Part,
    WeightMap,
    match_weights,
    with_biases,
)
from torchrig.features.accuracy.record.end_to_end import sizes_of_difference
from torchrig.features.accuracy.record.run import Key, ModelRun
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.case import ROOT
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.workload import default_loss


def is_port(reference: FunctionalModule, candidate: FunctionalModule) -> bool:
    """Whether each has weights under names that the other lacks."""
    reference_names = reference.weight_names()
    candidate_names = candidate.weight_names()
    return bool(reference_names - candidate_names and candidate_names - reference_names)


def compare_port(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    names: Mapping[str, str],
) -> Diagnosis:
    """Judge `model` pair by pair. `names` holds the pairs that the user has stated."""
    precision = settings.precision(recorded, model)
    setup = settings.setup(recorded, model)
    run = ModelRun(replace(setup, random=True), recorded.inputs, recorded.store)
    # This run shows only the candidate's calls, shapes and random draws. `record` needs a plain
    # run before it, and keeps no values here.
    run.unrecorded()
    run.record(default_loss, lambda _kind, _call, _path, tensor: TensorLayout.of(tensor))

    with_dropout = []
    if setup.random:  # the setup has this field from the reference's run
        with_dropout.append("the reference")
    if run.draws and run.draws.made:
        with_dropout.append("the candidate")

    reference = CallTree(recorded.model, recorded.run.calls)
    candidate = CallTree(model, run.calls)
    pairs, weights = _match(reference, candidate, names)
    port = Port(
        recorded=recorded,
        setup=replace(setup, random=bool(with_dropout)),
        reference=reference,
        candidate=candidate,
        weights=weights,
        weight_dtype=_weight_dtype(candidate) or precision.dtype,
    )

    diagnosis = Diagnosis(calls=[], end_to_end=[], precision=precision.name)
    if with_dropout:
        sides = " and ".join(with_dropout)
        diagnosis.notes.append(
            f"There is dropout in {sides}, which was switched off and not compared."
        )
    else:
        diagnosis.end_to_end.extend(_output_differences(recorded, run, root=pairs[0]))

    verdicts = _judge_in_each_precision(port, pairs, precision, diagnosis.skipped)
    verdicts |= dict(find_other_momenta(reference, candidate, verdicts))
    diagnosis.calls.extend(_verdicts_of_all_calls(candidate, verdicts))
    diagnosis.skipped.extend(_unchecked(port))
    inner_pairs = len(verdicts) - 1  # without the pair of the two models themselves
    diagnosis.notes.append(
        f"The models have other names, so {counted(inner_pairs, 'call')} were paired by their"
        " weights and order."
    )
    return diagnosis


def _weight_dtype(tree: CallTree) -> torch.dtype | None:
    return next((w.dtype for w in tree.weights.values() if w.is_floating_point()), None)


def _match(
    reference: CallTree, candidate: CallTree, names: Mapping[str, str]
) -> tuple[list[Pair], WeightMap]:
    """Pair the two models' calls, the models themselves first, and match their weights."""
    weights = match_weights(reference.weights, candidate.weights)
    if reference.weights and not weights and not names:
        raise RigError(
            "The candidate has other names than the reference, and none of its weights' values. "
            "Copy the reference's weights into it."
        )
    pairs = pair_calls(reference, candidate, weights, names)
    weights = with_biases(weights, reference.weights, candidate.weights)
    return pairs, _match_the_rest_by_order(weights, pairs, reference, candidate)


def _match_the_rest_by_order(
    weights: WeightMap, pairs: list[Pair], reference: CallTree, candidate: CallTree
) -> WeightMap:
    """Weights whose values tell nothing, such as a norm's ones, go by their order within a pair."""
    weights = dict(weights)
    taken = _candidates_names(weights)

    def name_length(pair: Pair) -> int:
        name, _ = pair.reference
        return len(name)  # a module's name is longer than that of any module around it

    innermost_first = sorted(pairs, key=name_length, reverse=True)
    for pair in innermost_first:
        sources = [n for n in _weights_within(reference, pair.reference) if n not in weights]
        copies = [n for n in _weights_within(candidate, pair.candidate) if n not in taken]
        source_shapes = [reference.weights[name].shape for name in sources]
        if source_shapes == [candidate.weights[name].shape for name in copies]:
            for source, copy in zip(sources, copies, strict=True):
                weights[source] = [Part(copy, axis=WHOLE, lines=[0], own_axis=WHOLE, own_lines=[0])]
            taken.update(copies)
    return weights


def _weights_within(tree: CallTree, call: Key) -> list[str]:
    module, _ = call
    state = tree.model.state_within(module)
    return [name for name in tree.weights if name in state]


def _candidates_names(weights: WeightMap) -> set[str]:
    """The candidate's weights that have a counterpart in the reference."""
    return {part.name for parts in weights.values() for part in parts}


def _judge_in_each_precision(
    port: Port, pairs: list[Pair], own: Precision, skipped: list[str]
) -> Verdicts:
    """Return the worst verdict of each pair that is left after merging.

    Float32 comes first, since it shows best which pairs must be merged.
    """
    judged: dict[Precision, Verdicts] = {}

    def judge(precision: Precision) -> tuple[Precision, Verdicts]:
        if not judged:
            return precision, _judge_and_merge(port, pairs, precision)
        # The second precision judges the pairs that the first has left after merging.
        [in_float32] = judged.values()
        return precision, judge_pairs(port, list(in_float32), precision)

    for precision, verdicts in climb_ladder(own, judge, skipped, float32_first=True):
        judged[precision] = verdicts

    # A fault between the pairs shows only in a run with nothing put in at their edges.
    if not any(faulty_pairs(verdicts) for verdicts in judged.values()):
        root = pairs[0]
        finest = next(iter(judged))
        whole_run = judge_pairs(port, [root], finest)[root]
        if whole_run.is_culprit:
            judged[own][root] = replace(whole_run, symptom="only the whole run shows it")

    return {
        pair: merge_verdicts(verdict, [verdicts[pair] for verdicts in judged.values()])
        for pair, verdict in judged[own].items()
    }


def _judge_and_merge(port: Port, pairs: list[Pair], precision: Precision) -> Verdicts:
    """Judge the pairs, and merge faulty ones into their parents for as long as that helps.

    Two models may divide their work differently, as with a residual inside or outside a block.
    Then a pair and its neighbour both look faulty, and neither does once they are judged together.
    """
    verdicts = judge_pairs(port, pairs, precision)
    while len(faulty_pairs(verdicts)) > 1:
        merged = _first_helpful_merge(port, verdicts, precision)
        if merged is None:
            break
        verdicts = merged
    return verdicts


def _first_helpful_merge(port: Port, verdicts: Verdicts, precision: Precision) -> Verdicts | None:
    """Return the verdicts after the first merge that mends enough and adds no fault, if any."""
    faults = faulty_pairs(verdicts)
    for dropped, least_mended in _merges_to_try(port.reference, list(verdicts), faults):
        merged = judge_pairs(port, [pair for pair in verdicts if pair not in dropped], precision)
        remaining_faults = faulty_pairs(merged)
        mended = faults - dropped - remaining_faults
        if remaining_faults <= faults and len(mended) >= least_mended:
            return merged
    return None


def _merges_to_try(
    tree: CallTree, pairs: list[Pair], faults: set[Pair]
) -> Iterator[tuple[set[Pair], int]]:
    """Yield each set of faulty pairs to drop, with how many other faults that must mend.

    A faulty pair under a faulty parent is dropped if that mends some other fault. Several faulty
    siblings are dropped together, and need mend nothing else. The same module in repeated layers,
    such as blocks.*.norm, is dropped in all of them at once.
    """
    paired_calls = {pair.reference for pair in pairs}
    faulty_calls = {pair.reference for pair in faults}

    # The faulty pairs, by their parent's name and then by their own, without layer numbers.
    families: dict[str, dict[str, set[Pair]]] = defaultdict(lambda: defaultdict(set))
    for pair in pairs:
        if pair in faults and not pair.is_stated:
            parent = tree.enclosing(pair.reference, paired_calls)
            families[_without_numbers(parent)][_without_numbers(pair.reference)].add(pair)

    for siblings in families.values():
        all_siblings = set().union(*siblings.values())
        parents = {tree.enclosing(pair.reference, paired_calls) for pair in all_siblings}
        if parents & faulty_calls:
            for same_in_each_layer in siblings.values():
                yield same_in_each_layer, 1
        if len(siblings) > 1:
            yield all_siblings, 0


def _without_numbers(call: Key) -> str:
    """Turn the name blocks.3.norm into blocks.*.norm."""
    name, _ = call
    return re.sub(r"\d+(?=\.|$)", "*", name) if "." in name else name


def _verdicts_of_all_calls(candidate: CallTree, verdicts: Verdicts) -> Iterator[Verdict]:
    """A call that is in no pair was judged with the pair around it."""
    by_call = {pair.candidate: verdict for pair, verdict in verdicts.items()}
    for name, number in candidate.calls:
        yield by_call.get((name, number)) or Verdict(
            name,
            number,
            candidate.model.classes[name],
            WITHIN,
            precision=by_call[ROOT].precision,
            reason="it has no counterpart in the reference",
        )


def _unchecked(port: Port) -> Iterator[str]:
    """Yield a sentence for each part of the two models that was not compared."""
    for side, tree, matched in (
        ("reference", port.reference, set(port.weights)),
        ("candidate", port.candidate, _candidates_names(port.weights)),
    ):
        trained = [name for name, weight in tree.weights.items() if weight.requires_grad]
        unmatched = [name for name in trained if name not in matched]
        if unmatched:
            yield f"The {side}'s {listed(unmatched)} had no counterpart to compare with."

    trained_by_one = []
    for name, parts in port.weights.items():
        reference_trains = port.reference.weights[name].requires_grad
        for part in parts:
            candidate_trains = port.candidate.weights[part.name].requires_grad
            if reference_trains != candidate_trains and part.name not in trained_by_one:
                trained_by_one.append(part.name)
    if trained_by_one:
        yield f"Only one of the models trains {listed(trained_by_one)}."

    if port.candidate.model.has_compiled_code:
        yield "The candidate's compiled code was run eagerly. Compare it with its own eager model."


def _output_differences(
    recorded: RecordedReference, candidates_run: ModelRun, root: Pair
) -> Iterator[Difference]:
    for reference_path, candidate_path in root.outputs:
        expected = recorded.run.output[reference_path]
        if expected.numel():
            actual = candidates_run.output[candidate_path].reshape(expected.shape)
            sizes = sizes_of_difference(actual, expected, scale=1.0)
            yield Difference("", 0, "output", candidate_path, *sizes)
