"""Judges each pair's own code, and merges pairs whose edges turn out not to correspond."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError, counted, listed
from torchrig.features.accuracy.diagnosis import NOT_CHECKED, WITHIN, Diagnosis, Difference, Verdict
from torchrig.features.accuracy.judge.calibration import (
    TRIALS_FOR_FLIPS,
    Distances,
    distances,
    judge_results,
    underflow,
    unit_roundoff,
)
from torchrig.features.accuracy.judge.candidate import CandidateSettings, in_float32
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.ports.forced_run import (
    Edge,
    ForcedResults,
    ForcedRun,
    is_root_input,
)
from torchrig.features.accuracy.ports.pairs import ROOT, CallTree, Pair, pair_calls
from torchrig.features.accuracy.ports.weights import (
    WHOLE,
    Part,
    WeightMap,
    gathered,
    match_weights,
    with_biases,
)
from torchrig.features.accuracy.record.end_to_end import sizes_of_difference
from torchrig.features.accuracy.record.run import ModelRun, ModelSetup
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.case import CPU, GRADIENT, Results
from torchrig.features.accuracy.replay.rounding import Float64Mode
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import dtype_name
from torchrig.models.workload import default_loss

Verdicts = dict[Pair, Verdict]


def is_port(reference: FunctionalModule, candidate: FunctionalModule) -> bool:
    """Whether each has weights under names that the other lacks."""
    ours, theirs = reference.weight_names(), candidate.weight_names()
    return bool(ours - theirs and theirs - ours)


@dataclass(frozen=True)
class _Port:
    recorded: RecordedReference
    ours: CallTree  # the reference
    theirs: CallTree
    weights: WeightMap
    stored: torch.dtype  # of the candidate's weights


def compare_port(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    names: Mapping[str, str],
) -> Diagnosis:
    side, dtype = settings.side(recorded, model)
    run = ModelRun(replace(side, random=True), recorded.inputs, recorded.store)
    run.unrecorded()
    run.record(default_loss, lambda _, __, ___, tensor: TensorLayout.of(tensor))
    draws = {"the reference": side.random, "the candidate": bool(run.draws and run.draws.made)}
    side = replace(side, random=any(draws.values()))
    ours, theirs = CallTree(recorded.run.side.model, recorded.run.calls), CallTree(model, run.calls)
    weights = match_weights(ours.weights, theirs.weights)
    if ours.weights and not weights and not names:
        raise RigError(
            "The candidate has other names than the reference, and none of its weights' values. "
            "Copy the reference's weights into it."
        )
    pairs = pair_calls(ours, theirs, weights, names)
    weights = _with_rest(with_biases(weights, ours.weights, theirs.weights), pairs, ours, theirs)
    stored = next((t.dtype for t in theirs.weights.values() if t.is_floating_point()), dtype)
    port = _Port(recorded, ours, theirs, weights, stored)

    precision = dtype_name(dtype) + (" autocast" if dtype == settings.autocast else "")
    found = Diagnosis([], [] if side.random else [*_end_to_end(recorded, run, pairs[0])], precision)
    if side.random:
        drawing = " and ".join(name for name in draws if draws[name])
        found.notes.append(
            f"There is dropout in {drawing}, which was switched off and not compared."
        )
    passes = [_Pass(port, side, dtype, precision)]
    if dtype.itemsize <= 2:
        passes.insert(0, _Pass(port, in_float32(side), torch.float32, "float32"))
    by_pass: list[Verdicts] = []
    for each in passes:
        try:
            verdicts = each.judge(pairs) if by_pass else _merging(each, pairs)
        except RigError:
            raise
        except Exception as error:  # a kernel may refuse float32 with any kind of error
            if each is passes[-1]:
                raise
            found.skipped.append(
                f"There was no float32 pass, since the candidate raises: {error!s:.200}"
            )
            continue
        by_pass.append(verdicts)
        pairs = list(verdicts)
    if not any(map(_faulty, by_pass)):  # a fault between the pairs shows only without their edges
        whole = passes[-len(by_pass)].judge(pairs[:1])[pairs[0]]
        if whole.is_culprit:
            by_pass[-1][pairs[0]] = replace(whole, symptom="only the whole run shows it")
    found.calls.extend(_calls(port, by_pass))
    found.skipped.extend(_unchecked(port))
    found.notes.append(
        f"The models have other names, so {counted(len(pairs) - 1, 'call')} were paired by their "
        "weights and order."
    )
    return found


def _with_rest(
    weights: WeightMap, pairs: list[Pair], ours: CallTree, theirs: CallTree
) -> WeightMap:
    """Weights whose values tell nothing, such as a norm's ones, go by their order within a pair."""
    weights, taken = dict(weights), {part.name for parts in weights.values() for part in parts}
    for pair in sorted(pairs, key=lambda pair: -len(pair.reference[0])):
        left = []
        for tree, key, known in ((ours, pair.reference, weights), (theirs, pair.candidate, taken)):
            within = tree.model.state_within(key[0])
            left.append([name for name in tree.weights if name in within and name not in known])
        shapes = [ours.weights[name].shape for name in left[0]]
        if shapes == [theirs.weights[name].shape for name in left[1]]:
            weights |= {a: [Part(b, WHOLE, [0], WHOLE, [0])] for a, b in zip(*left, strict=True)}
            taken |= set(left[1])
    return weights


@dataclass(frozen=True)
class _Pass:
    port: _Port
    side: ModelSetup
    dtype: torch.dtype
    precision: str

    def judge(self, pairs: list[Pair]) -> Verdicts:
        """A shared weight's gradient has the faults of all its users, so it is judged last."""
        judging = _Judging(self, pairs)
        verdicts = {pair: judging.verdict(pair, with_shared=False) for pair in pairs}
        if not _faulty(verdicts) and judging.shared:
            verdicts = {pair: judging.verdict(pair, with_shared=True) for pair in pairs}
        return verdicts


class _Judging:
    """One forced run of each side, with its results sorted by the pair whose code made them."""

    def __init__(self, of: _Pass, pairs: list[Pair]) -> None:
        self.of, self.port, self.pairs = of, of.port, pairs
        self._by_key = {pair.reference: pair for pair in pairs}
        dtypes: dict[Edge, torch.dtype] = {}
        actual = ForcedRun(self.port.recorded, of.side, pairs, True, dtypes)(of.side.convert)
        self.widest = torch.float64
        wide = replace(
            self.port.recorded.run.side,
            device=CPU,
            cast=lambda _: self.widest,
            cast_input=lambda _: self.widest,
            random=of.side.random,
        )
        self._reference = ForcedRun(self.port.recorded, wide, pairs, False, dtypes)
        try:
            truth = self._reference(self._widened, Float64Mode())
        except RuntimeError:  # an operator has no float64 kernel
            self.widest = torch.float32
            truth = self._reference(self._widened)
        self._weights = [
            name
            for name, parts in self.port.weights.items()
            if name in truth.weight_gradients
            if all(self.port.theirs.weights[part.name].requires_grad for part in parts)
        ]
        self.truth, self.actual = (
            self._sorted(truth),
            self._sorted(self._as_reference(actual, truth)),
        )
        self._trials: list[dict[Pair, Results]] = []

    @cached_property
    def shared(self) -> set[tuple[str, str]]:
        aliases, calls = self.port.ours.model.aliases(), self.port.ours.by_name
        names = [
            n for n in self._weights if aliases[n][1:] or calls.get(n.rpartition(".")[0], [])[1:]
        ]
        return {self._weight_key(name) for name in names}

    def verdict(self, pair: Pair, *, with_shared: bool) -> Verdict:
        name = pair.candidate[0]
        blank = Verdict(*pair.candidate, self.port.theirs.model.classes[name], NOT_CHECKED)
        blank = replace(blank, precision=self.of.precision)
        results = {k: t for k, t in self.truth[pair].items() if with_shared or k not in self.shared}
        weights = [self._weight_key(name)[1].removeprefix(GRADIENT) for name in self._weights]
        try:
            expected = _Expected(self, pair, results, self.widest)
            return judge_results(self.actual[pair], expected, self.of.dtype, blank, weights).verdict
        except CannotCheck as reason:
            return replace(blank, reason=str(reason))

    def jittered(self, trial: int) -> dict[Pair, Results]:
        if trial == len(self._trials):
            dtype = self.of.dtype
            mode = Float64Mode(unit_roundoff(dtype), underflow(dtype), trial, self.widest)
            try:
                self._trials.append(self._sorted(self._reference(self._widened, mode)))
            except (RuntimeError, IndexError):  # jitter pushed a computed index out of range
                self._trials.append(defaultdict(dict))
        return self._trials[trial]

    def _widened(self, name: str, tensor: Tensor) -> Tensor:
        """The reference starts from its weights as the candidate has rounded them."""
        if name in self.port.ours.weights and tensor.is_floating_point():
            dtypes = (self.port.stored, self.of.side.cast(self.port.stored))
            tensor = tensor.to(min(dtypes, key=lambda dtype: dtype.itemsize))
        return tensor.to(CPU, self.widest if tensor.is_floating_point() else None, copy=True)

    def _as_reference(self, own: ForcedResults, truth: ForcedResults) -> ForcedResults:
        """The candidate's results in the reference's shapes. A gradient that it lacks is zero."""

        def shaped(tensors: dict[Edge, Tensor], like: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
            return {
                e: tensors.get(e, torch.zeros_like(t)).reshape(t.shape) for e, t in like.items()
            }

        held = self.port.theirs.weights.items()
        gradients = {
            name: torch.zeros(()).expand(w.shape) for name, w in held
        } | own.weight_gradients
        weights = {}
        for name in self._weights:
            weights[name] = gathered(
                self.port.weights[name], gradients, truth.weight_gradients[name]
            )
        return ForcedResults(
            shaped(own.made, truth.made), shaped(own.gradients, truth.gradients), weights
        )

    def _sorted(self, found: ForcedResults) -> dict[Pair, Results]:
        results: dict[Pair, Results] = defaultdict(dict)
        for edge, tensor in found.made.items():
            if not is_root_input(edge):
                owner, text = self._owner(edge, is_own=edge[1] == "outputs")
                results[owner]["forward", text] = tensor
        for edge, tensor in found.gradients.items():
            owner, text = self._owner(edge, is_own=edge[1] == "inputs")
            results[owner]["backward", GRADIENT + text] = tensor
        for name in found.weight_gradients.keys() & self._weights:
            results[self._holder(name)][self._weight_key(name)] = found.weight_gradients[name]
        return results

    def _owner(self, edge: Edge, *, is_own: bool) -> tuple[Pair, str]:
        pair, kind, index = edge
        path, (name, call) = getattr(pair, kind)[index][1], pair.candidate
        if is_own:
            return pair, path
        parent = self._by_key[self.port.ours.enclosing(pair.reference, self._by_key)]
        return parent, f"{name}{f' (call {call + 1})' if call else ''}'s {path}"

    def _holder(self, weight: str) -> Pair:
        name = weight.rpartition(".")[0]
        return self._by_key.get((name, 0)) or self._holder(name)

    def _weight_key(self, name: str) -> tuple[str, str]:
        own = listed([part.name for part in self.port.weights[name]])
        return "backward", f"{GRADIENT}{own} (the reference's {name})"


@dataclass
class _Expected:
    judging: _Judging
    pair: Pair
    results: Results
    widest: torch.dtype

    def responses(
        self, dtype: torch.dtype, keys: Collection[tuple[str, str]]
    ) -> Iterator[Distances]:
        for trial in range(TRIALS_FOR_FLIPS):
            moved = self.judging.jittered(trial)[self.pair]
            yield distances(moved, {key: self.results[key] for key in keys})

    def reference_gap(self, key: tuple[str, str], dtype: torch.dtype) -> float | None:
        return None


def _faulty(verdicts: Verdicts) -> set[Pair]:
    return {pair for pair, verdict in verdicts.items() if verdict.is_culprit}


def _merging(judged: _Pass, pairs: list[Pair]) -> Verdicts:
    """Two models may divide their work differently, as with a residual inside or outside a block.

    Then a pair and its neighbour both look faulty, and neither does once they are judged together.
    """
    verdicts = judged.judge(pairs)
    while len(faults := _faulty(verdicts)) > 1:
        for dropped, least_mended in _to_merge(judged.port.ours, list(verdicts), faults):
            merged = judged.judge([pair for pair in verdicts if pair not in dropped])
            if (
                _faulty(merged) <= faults
                and len(faults - dropped - _faulty(merged)) >= least_mended
            ):
                verdicts = merged
                break
        else:
            break
    return verdicts


def _to_merge(
    tree: CallTree, pairs: list[Pair], faults: set[Pair]
) -> Iterator[tuple[set[Pair], int]]:
    """Pairs to drop, and how many others that must mend. Repeated layers go together."""

    def pattern(key: Any) -> str:
        return re.sub(r"\d+(?=\.|$)", "*", key[0]) if "." in key[0] else key[0]

    keys = {pair.reference for pair in pairs}
    by_parent: dict[str, dict[str, set[Pair]]] = defaultdict(lambda: defaultdict(set))
    at_fault = {pair.reference for pair in faults}
    for pair in (pair for pair in pairs if pair in faults and not pair.is_stated):
        by_parent[pattern(tree.enclosing(pair.reference, keys))][pattern(pair.reference)].add(pair)
    for siblings in by_parent.values():
        every = set().union(*siblings.values())
        parents = [tree.enclosing(pair.reference, keys) for pair in every]
        if at_fault.intersection(parents):
            yield from ((group, 1) for group in siblings.values())
        if len(siblings) > 1:
            yield every, 0


def _calls(port: _Port, by_pass: list[Verdicts]) -> Iterator[Verdict]:
    own = {}
    for pair, verdict in by_pass[-1].items():
        culprits = [each[pair] for each in by_pass if each[pair].is_culprit]
        worst = max(culprits, key=lambda each: each.severity, default=verdict)
        own[pair.candidate] = replace(worst, local_error=verdict.local_error)
    for key in port.theirs.calls:
        within = Verdict(
            *key, port.theirs.model.classes[key[0]], WITHIN, precision=own[ROOT].precision
        )
        yield own.get(key) or replace(within, reason="it has no counterpart in the reference")


def _unchecked(port: _Port) -> Iterator[str]:
    held = {part.name for parts in port.weights.values() for part in parts}
    for side, tree, known in (
        ("reference", port.ours, port.weights),
        ("candidate", port.theirs, held),
    ):
        if alone := [n for n, t in tree.weights.items() if t.requires_grad and n not in known]:
            yield f"The {side}'s {listed(alone)} had no counterpart to compare with."
    parts = [(n, part) for n, parts in port.weights.items() for part in parts]
    trains = [
        (port.ours.weights[n].requires_grad, port.theirs.weights[p.name].requires_grad)
        for n, p in parts
    ]
    if differing := [p.name for (_, p), (a, b) in zip(parts, trains, strict=True) if a != b]:
        yield f"Only one of the models trains {listed(list(dict.fromkeys(differing)))}."
    if port.theirs.model.has_compiled_code:
        yield "The candidate's compiled code was run eagerly. Compare it with its own eager model."


def _end_to_end(recorded: RecordedReference, run: ModelRun, root: Pair) -> Iterator[Difference]:
    for ours, theirs in root.outputs:
        expected = recorded.run.output[ours]
        if expected.numel():
            actual = run.output[theirs].reshape(expected.shape)
            yield Difference("", 0, "output", theirs, *sizes_of_difference(actual, expected, 1.0))
