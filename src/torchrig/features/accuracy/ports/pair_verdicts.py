"""Judges the own code of each pair of calls, from one forced run of each model.

A *pair* is a call of the reference and the candidate's call that does the same, and an *edge* is a
tensor that enters or leaves it. A *forced run* replaces each edge by the reference's recorded
tensor, so that no error passes from one pair to the next (see forced_run.py).
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from torchrig.core.errors import listed
from torchrig.features.accuracy.diagnosis import NOT_CHECKED, Verdict
from torchrig.features.accuracy.judge.calibration import Distances
from torchrig.features.accuracy.judge.call_verdict import judge_results
from torchrig.features.accuracy.judge.jitter import TRIALS_FOR_FLIPS, measure_spreads, run_trials
from torchrig.features.accuracy.judge.precision_ladder import Precision
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.ports.forced_run import Edge, ForcedResults, ForcedRun
from torchrig.features.accuracy.ports.pairs import CallTree, Pair
from torchrig.features.accuracy.ports.weights import WeightMap, gathered
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.features.accuracy.replay.case import (
    CPU,
    ROOT,
    ResultKey,
    Results,
    gradient_key,
    possessive,
)
from torchrig.features.accuracy.replay.rounding import Float64Mode, Jitter

Verdicts = dict[Pair, Verdict]


@dataclass(frozen=True)
class Port:
    """Two models with other module names, and how their weights correspond."""

    recorded: RecordedReference
    setup: ModelSetup  # the candidate's, in its own precision
    reference: CallTree
    candidate: CallTree
    weights: WeightMap
    weight_dtype: torch.dtype  # in which the candidate stores its weights


def judge_pairs(port: Port, pairs: list[Pair], precision: Precision) -> Verdicts:
    """Return a verdict for each pair in this precision.

    A shared weight's gradient has the faults of all the calls that use the weight. So such
    gradients are judged only if nothing else is at fault.
    """
    comparison = _ForcedComparison(port, pairs, precision)
    verdicts = {pair: comparison.judge(pair, with_shared_weights=False) for pair in pairs}
    if not faulty_pairs(verdicts) and comparison.shared_gradients:
        verdicts = {pair: comparison.judge(pair, with_shared_weights=True) for pair in pairs}
    return verdicts


def faulty_pairs(verdicts: Verdicts) -> set[Pair]:
    return {pair for pair, verdict in verdicts.items() if verdict.is_culprit}


class _ForcedComparison:
    """One forced run of each side, with its results sorted by the pair whose code made them."""

    def __init__(self, port: Port, pairs: list[Pair], precision: Precision) -> None:
        self._port = port
        self._pairs = pairs
        self._precision = precision
        self._setup = precision.apply_to(port.setup)
        self._by_reference_call = {pair.reference: pair for pair in pairs}
        self._dtypes: dict[Edge, torch.dtype] = {}
        self._jittered: dict[Jitter, dict[Pair, Results]] = {}

        candidate = ForcedRun(port.recorded, self._setup, pairs, self._dtypes, is_candidate=True)
        actual = candidate.run(self._setup.convert)
        self.widest = torch.float64
        try:
            truth = self._run_reference(Float64Mode())
        except RuntimeError:  # an operator has no float64 kernel
            self.widest = torch.float32
            truth = self._run_reference(mode=None)

        self._trained_weights = []  # by the reference's names
        for name, parts in port.weights.items():
            candidate_trains = all(port.candidate.weights[p.name].requires_grad for p in parts)
            if name in truth.weight_gradients and candidate_trains:
                self._trained_weights.append(name)
        self._truth = self._sort_by_pair(truth)
        self._actual = self._sort_by_pair(self._reshape_as_reference(actual, truth))

    @cached_property
    def shared_gradients(self) -> set[ResultKey]:
        """The gradients of the weights that are tied, or whose module is called more than once."""
        reference = self._port.reference
        aliases = reference.model.aliases()
        keys = set()
        for name in self._trained_weights:
            module, _, _ = name.rpartition(".")
            calls = reference.by_name.get(module, [])
            if len(aliases[name]) > 1 or len(calls) > 1:
                keys.add(gradient_key(self._label(name)))
        return keys

    def judge(self, pair: Pair, *, with_shared_weights: bool) -> Verdict:
        name, number = pair.candidate
        module = self._port.candidate.model.classes[name]
        blank = Verdict(name, number, module, NOT_CHECKED, precision=self._precision.name)
        truth = {
            key: tensor
            for key, tensor in self._truth[pair].items()
            if with_shared_weights or key not in self.shared_gradients
        }
        expected = _PairResults(self, pair, truth, self.widest)
        weights = [self._label(weight) for weight in self._trained_weights]
        dtype = self._precision.dtype
        try:
            return judge_results(self._actual[pair], expected, dtype, blank, weights).verdict
        except CannotCheck as reason:
            return replace(blank, reason=str(reason))

    def jittered_results(self, pair: Pair, jitter: Jitter) -> Results:
        """The pair's results in a run of the reference with `jitter`. All pairs share that run."""
        if jitter not in self._jittered:
            self._jittered[jitter] = defaultdict(dict)  # if the run raises, it is not made again
            moved = self._run_reference(Float64Mode(self.widest, jitter))
            self._jittered[jitter] = self._sort_by_pair(moved)
        return self._jittered[jitter][pair]

    def _run_reference(self, mode: Float64Mode | None) -> ForcedResults:
        recorded = self._port.recorded
        setup = replace(
            recorded.run.side,
            device=CPU,
            cast=lambda _: self.widest,
            cast_input=lambda _: self.widest,
            random=self._setup.random,
        )
        reference = ForcedRun(recorded, setup, self._pairs, self._dtypes, is_candidate=False)
        return reference.run(self._copy_reference_weight, mode)

    def _copy_reference_weight(self, name: str, tensor: Tensor) -> Tensor:
        """The reference starts from its weights as the candidate has rounded them."""
        if not tensor.is_floating_point():
            return tensor.to(CPU, copy=True)
        if name in self._port.reference.weights:
            stored = self._port.weight_dtype
            tensor = tensor.to(min(stored, self._setup.cast(stored), key=lambda d: d.itemsize))
        return tensor.to(CPU, self.widest, copy=True)

    def _reshape_as_reference(self, actual: ForcedResults, truth: ForcedResults) -> ForcedResults:
        """The candidate's results in the reference's shapes. A gradient that it lacks is zero."""

        def reshape(tensors: dict[Edge, Tensor], like: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
            return {
                edge: tensors.get(edge, torch.zeros_like(expected)).reshape(expected.shape)
                for edge, expected in like.items()
            }

        weights = self._port.candidate.weights.items()
        zeros = {name: torch.zeros(()).expand(weight.shape) for name, weight in weights}
        candidate_gradients = zeros | actual.weight_gradients
        weight_gradients = {
            name: gathered(
                self._port.weights[name], candidate_gradients, truth.weight_gradients[name]
            )
            for name in self._trained_weights
        }
        return ForcedResults(
            arrived=reshape(actual.arrived, like=truth.arrived),
            gradients=reshape(actual.gradients, like=truth.gradients),
            weight_gradients=weight_gradients,
        )

    def _sort_by_pair(self, forced: ForcedResults) -> dict[Pair, Results]:
        """Give each result to the pair whose own code computed it.

        A call computes its outputs, and the gradients of its inputs and weights. Its parent
        computes the call's inputs, and the gradients of the call's outputs.
        """
        results: dict[Pair, Results] = defaultdict(dict)
        for edge, tensor in forced.arrived.items():
            is_models_input = edge.pair.reference == ROOT and edge.kind == "inputs"
            if not is_models_input:
                maker, name = self._maker(edge, is_own=edge.kind == "outputs")
                results[maker]["forward", name] = tensor
        for edge, gradient in forced.gradients.items():
            maker, name = self._maker(edge, is_own=edge.kind == "inputs")
            results[maker][gradient_key(name)] = gradient
        for name in forced.weight_gradients.keys() & self._trained_weights:
            key = gradient_key(self._label(name))
            results[self._holder(name)][key] = forced.weight_gradients[name]
        return results

    def _maker(self, edge: Edge, *, is_own: bool) -> tuple[Pair, str]:
        """The edge's own pair or else that pair's parent, with the tensor's name in its results."""
        if is_own:
            return edge.pair, edge.candidate_path
        parent = self._port.reference.enclosing(edge.pair.reference, self._by_reference_call)
        name = possessive(edge.pair.candidate) + edge.candidate_path
        return self._by_reference_call[parent], name

    def _holder(self, weight: str) -> Pair:
        """The pair of the innermost paired module that holds this weight of the reference."""
        module = weight.rpartition(".")[0]
        return self._by_reference_call.get((module, 0)) or self._holder(module)

    def _label(self, weight: str) -> str:
        """How a verdict names a weight of the reference: by the candidate's names first."""
        candidate_names = listed([part.name for part in self._port.weights[weight]])
        return f"{candidate_names} (the reference's {weight})"


@dataclass
class _PairResults:
    """The ExpectedResults of one pair."""

    comparison: _ForcedComparison
    pair: Pair
    results: Results
    widest: torch.dtype

    def spreads(self, dtype: torch.dtype, keys: Collection[ResultKey]) -> Iterator[Distances]:
        return measure_spreads(
            lambda jitter: self.comparison.jittered_results(self.pair, jitter),
            {key: self.results[key] for key in keys},
            dtype,
            trials=TRIALS_FOR_FLIPS,
        )

    def jittered_results(self, dtype: torch.dtype) -> Iterator[Results]:
        rerun = partial(self.comparison.jittered_results, self.pair)
        return run_trials(rerun, dtype, TRIALS_FOR_FLIPS)

    def run_in_candidates_precision(self) -> None:
        return None
