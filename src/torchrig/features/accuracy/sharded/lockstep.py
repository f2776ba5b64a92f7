"""A pass over a candidate whose modules exchange tensors, so that all ranks replay together.

Every rank replays the same call at the same time, or its collectives would hang. Each rank compares
its results with its own share of the reference's, and all ranks then take the worst verdict.

A call's stubs are the children that return their recorded outputs in its replay, and do not run. A
culprit is a call whose verdict puts it at fault.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import WITHIN, Verdict
from torchrig.features.accuracy.judge.calibration import Distances, Gap
from torchrig.features.accuracy.judge.call_verdict import (
    ExpectedResults,
    Judgement,
    ReplayedResults,
    judge_results,
)
from torchrig.features.accuracy.judge.jitter import measure_spreads
from torchrig.features.accuracy.judge.passes import JudgedCase, PrecisionPass
from torchrig.features.accuracy.judge.precision_ladder import Precision
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.end_to_end import EndToEndComparer
from torchrig.features.accuracy.record.rng import RandomState
from torchrig.features.accuracy.record.run import Key, ModelRun, ModelSetup, TensorSnapshots
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import (
    GRADIENT,
    ROOT,
    ReplayCase,
    ResultKey,
    Results,
    gradient_key,
)
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun, RunMode
from torchrig.features.accuracy.replay.rounding import Jitter
from torchrig.features.accuracy.replay.runner import replay_in_float64, replay_on_reference
from torchrig.features.accuracy.sharded.shards import Shard
from torchrig.features.accuracy.sharded.symptoms import DISAGREE, symptom
from torchrig.features.accuracy.sharded.weight_gradients import GradientMeans
from torchrig.models.tensor_values import is_sharded, is_strided

TakeShare = Callable[[Results], Results]  # from the reference's results to those of this rank


@dataclass(frozen=True)
class Sharding:
    """How a candidate's weights and batches are divided among its ranks."""

    peers: PeerRanks
    shards: dict[str, Shard | None]  # None for a weight whose part of the whole is not known
    means: GradientMeans


class _RankResults:
    """ExpectedResults that are this rank's share of the reference's.

    The reference may have collectives of its own, and its weights' gradients are averaged over
    ranks. So a replay that fails on one rank counts as failed on all.
    """

    def __init__(self, whole: ReplayedResults, take_share: TakeShare, peers: PeerRanks) -> None:
        self.results = take_share(whole.results)
        self.widest = whole.widest
        self._case = whole.case
        self._take_share = take_share
        self._peers = peers

    def spreads(self, dtype: torch.dtype, keys: Collection[ResultKey]) -> Iterator[Distances]:
        def rerun(jitter: Jitter) -> Results:
            return self._share_of(partial(replay_in_float64, self._case, jitter))

        truth = {key: self.results[key] for key in keys}
        return measure_spreads(rerun, truth, dtype, failures=(CannotCheck,))

    def jittered_results(self, dtype: torch.dtype) -> Iterator[Results]:
        return iter(())  # a trial may call collectives, so one rank cannot make it alone

    def run_in_candidates_precision(self) -> Results | None:
        try:
            return self._share_of(partial(replay_on_reference, self._case))
        except CannotCheck:
            return None

    def _share_of(self, replay: Callable[[], Results]) -> Results:
        return self._take_share(self._peers.attempt(replay))


class LockstepPass(PrecisionPass):
    """A PrecisionPass that all ranks make together, each against its share of the reference."""

    def __init__(
        self,
        sharding: Sharding,
        reference: RecordedReference,
        side: ModelSetup,
        precision: Precision,
    ) -> None:
        self.sharding = sharding
        self.peers = sharding.peers
        super().__init__(reference, side, precision)

        own_order = [key for key in self.calls if key[0] not in self.pairing.unmatched]
        orders = self.peers.gather(own_order)
        if any(order != orders[0] for order in orders):
            raise RigError(
                "The reference calls its modules in another order on other ranks. Give all ranks"
                ' one batch, or pass batch="joined".'
            )
        names_by_rank = self.peers.gather(set(reference.gradients()))
        self._has_gradient_everywhere = set.intersection(*names_by_rank)

    def judge_calls(self) -> None:
        """Judge every call, and withdraw a passing verdict if a weight's shard is not known."""
        super().judge_calls()
        self._blame_weights_owners()
        for name, shard in self.sharding.shards.items():
            key = self.owner_of(name)
            is_unchecked = shard is None and name in self.reference.gradients()
            if is_unchecked and not self.verdicts[key].is_culprit:
                reason = (
                    f"the values of {name} do not show which part of the reference's it is, so"
                    " state that in `shards`"
                )
                self.verdicts[key] = replace(self.blank_verdict(key), reason=reason)

    def judge_call(self, key: Key) -> JudgedCase:
        """Judge the call, and again without stubs if its children may hold partial sums.

        A tensor with the full shape may be one rank's term of a sum that a parent completes. Such a
        child looks faulty alone, although its parent is right. So if the call is right when its
        children really run, the children are cleared.
        """
        judged = super().judge_call(key)
        suspects = self.culprits(descendants(self.calls, key))
        has_replaced_children = bool(judged.case.stubs or suspects)
        # A replaced child returns the whole sum, so a parent that completes the sum looks faulty.
        may_complete_a_sum = judged.verdict.is_culprit and has_replaced_children
        may_have_partial_sums = may_complete_a_sum or self.may_be_terms(suspects)
        if not may_have_partial_sums:
            return judged

        try:
            with_children = self.judge_case(replace(self.make_case(key, stubs=[]), culprits=[]))
        except CannotCheck:
            return judged
        if with_children.verdict.is_culprit:
            return judged
        for suspect in suspects:
            self._mark_as_within(suspect, "it works on one rank's term of a sum")
        return with_children

    def may_be_terms(self, suspects: list[Key]) -> bool:
        """Whether the `suspects`, which are faulty alone, may be terms of a sum that is right."""
        return len(suspects) > 1  # it takes two errors to cancel

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        """Judge a replay. Dropout drops nothing if the two sides' masks have different shapes."""
        reference_masks = [draw.shape for draw in case.pair.reference.draws]
        candidate_masks = [draw.shape for draw in case.pair.candidate.draws]
        if self.on_any_rank(reference_masks != candidate_masks):
            self.notes.append("Around dropout on a shard, masks were made to keep every element.")
            case = replace(case, keep_all=True)
        return super().judge_case(case)

    def judge_replay(self, case: ReplayCase, actual: Results, expected: ExpectedResults) -> Verdict:
        """Return the worst rank's verdict, with the ranks at fault and a symptom."""
        assert isinstance(expected, ReplayedResults)  # a saved reference has been refused
        weights = self.side.model.state
        actual, take_share = self.comparable(actual, expected.results)
        share = _RankResults(expected, take_share, self.peers)
        blank = self.blank_verdict(case.pair.key)
        own = judge_results(actual, share, self.allowed_dtype(case), blank, weights, self.peers)
        self.add_explained(own, weights)

        judgements = self.peers.gather(own)
        worst = max(judgements, key=_severity)
        if not worst.verdict.is_culprit:
            return worst.verdict

        # Prefer an input's gradient for the symptom, since a weight's may be only a shard.
        activation_faults = [
            gap for gap in worst.faults if gap.tensor.removeprefix(GRADIENT) not in weights
        ]
        shown = (activation_faults or worst.faults)[0]
        own_symptom = symptom(self.peers, actual.get(shown.key), share.results.get(shown.key))
        symptoms = self.peers.gather(own_symptom)
        return replace(
            shown.as_verdict(worst.verdict, worst.verdict.verdict),
            ranks=_ranks_of_origin([judgement.faults for judgement in judgements]),
            symptom=symptoms[judgements.index(worst)],
        )

    def comparable(self, actual: Results, truth: Results) -> tuple[Results, TakeShare]:
        """Return the candidate's results as they are compared, and a function for the reference's.

        That function cuts the reference's results to this rank's share. Only JoinedPass needs
        `truth`, which is the reference's results before any cut.
        """
        return self.sharding.means.of_candidate(actual), self.own_share

    def own_share(self, results: Results) -> Results:
        """The reference's results, with each weight's gradient and buffer cut to this rank's."""
        shards = self.sharding.shards
        results = self.sharding.means.of_reference(results)
        share = {
            (direction, name): tensor
            for (direction, name), tensor in results.items()
            if name.removeprefix(GRADIENT) not in shards
        }
        for name, shard in shards.items():
            if not shard:
                continue
            for direction, prefix in (("backward", GRADIENT), ("buffer", "")):
                whole = results.get((direction, prefix + shard.source))
                if whole is not None:
                    share[direction, prefix + name] = shard.cut(whole.to_dense())
        return share

    def gradients(self) -> dict[str, StoredTensor]:
        """The reference's gradients of its weights, cut to the shards that this rank holds."""
        shards = self.sharding.shards
        whole = super().gradients()
        for name, tensor in self.side.model.state.items():
            if is_sharded(tensor) and name not in self._has_gradient_everywhere:
                whole.pop(name, None)  # all ranks must read a DTensor together

        share = {name: gradient for name, gradient in whole.items() if name not in shards}
        for name, shard in shards.items():
            if shard and shard.source in whole and is_strided(whole[shard.source].values()):
                part = shard.cut(whole[shard.source].values())
                share[name] = StoredTensor(TensorLayout.of(part), part)
        return share

    def run_whole(self, run: RealRun, **options: Any) -> RealResults:
        """Run the whole model. The candidate's gradients are averaged, as its wrapper would."""
        real = run(**options)
        is_reference = run.side is not self.side
        if is_reference:
            return real
        return replace(real, results=self.sharding.means.of_candidate(real.results))

    def source_of(self, name: str) -> str:
        shard = self.sharding.shards.get(name)
        return shard.source if shard else name

    def average_end_to_end(self) -> None:
        """Redo the end-to-end rows of the outputs and weights, from the results that are judged.

        The recorded rows hold this rank's own gradient, which need not equal the reference's.
        """
        reference = self.reference
        run = RealRun(self.side, reference.inputs, reference.loss, RunMode(), self.compilation)
        try:
            actual = self.peers.attempt(partial(self.run_whole, run)).results
        except CannotCheck:
            return
        gradients = reference.gradients().items()
        expected = self.own_share({gradient_key(name): g.values() for name, g in gradients})

        # The comparer looks up what it expects of each weight's gradient in `references`.
        references = TensorSnapshots(reference.store)
        comparer = EndToEndComparer(self.calls, references, self.side.loss_scale)
        for key, tensor in actual.items():
            direction, tensor_name = key
            if direction == "forward":
                comparer("output", ROOT, tensor_name, tensor)
            elif key in expected:
                name = tensor_name.removeprefix(GRADIENT)
                stored = StoredTensor(TensorLayout.of(expected[key]), expected[key])
                references.state["parameter gradient", name] = stored
                comparer("parameter gradient", (name, 0), name, tensor)

        self.comparer.rows_by_tensor |= comparer.rows_by_tensor

    def find_differing_masks(self, users_state: RandomState) -> None:
        """Blame dropout that draws different masks on ranks that hold the same tensor.

        Replays give all ranks the same masks, so this runs with the user's own generators.
        """
        if not self.on_any_rank(bool(self.run.calls[ROOT].draws)):
            return
        run = ModelRun(self.side, self.reference.inputs, self.reference.store)
        run.unrecorded()  # `record` needs what this first run finds out
        users_state.restore()
        run.record(self.reference.loss, lambda *_: None, seed=False)

        for key, call in self.calls.items():
            name, _ = key
            if name in self.pairing.unmatched or call.children:
                continue
            draws_by_rank = self.peers.gather(run.calls[key].draws if key in run.calls else [])
            first_draws = draws_by_rank[0]
            # A mask with the reference's shape is for a whole tensor, and not for a shard.
            is_whole = [draw.shape for draw in first_draws] == [draw.shape for draw in call.draws]
            ranks = [rank for rank, draws in enumerate(draws_by_rank) if draws != first_draws]
            if is_whole and ranks:
                self.mark_faulty(
                    key,
                    direction="forward",
                    tensor="output",
                    reason="is drawn with another random state than on rank 0",
                    ranks=tuple(ranks),
                    symptom=DISAGREE,
                )

    def _blame_weights_owners(self) -> None:
        """Move the blame for a weight's wrong gradient to the module that holds the weight."""
        for key in self.culprits(self.calls):
            verdict = self.verdicts[key]
            name = verdict.tensor.removeprefix(GRADIENT)
            if verdict.direction != "backward" or name not in self.side.model.state:
                continue
            owner_key = self.owner_of(name)
            if self.verdicts[owner_key].verdict == WITHIN:
                owner = self.blank_verdict(owner_key)
                moved = replace(verdict, name=owner.name, call=0, module=owner.module)
                self.verdicts[owner_key] = moved
                self._mark_as_within(key, f"its fault is that of {owner.name}")

    def _mark_as_within(self, key: Key, reason: str) -> None:
        self.verdicts[key] = replace(self.blank_verdict(key), verdict=WITHIN, reason=reason)


def _severity(judgement: Judgement) -> tuple[bool, bool, tuple[int, float]]:
    """A sort key in which a wrong forward is worst, since it spoils the backward too."""
    verdict = judgement.verdict
    return verdict.is_culprit, verdict.direction == "forward", verdict.severity


def _ranks_of_origin(faults_by_rank: list[list[Gap]]) -> tuple[int, ...]:
    """The ranks where a fault began: those of the tensor that is wrong on the fewest ranks.

    A collective spreads an error to every rank, so the other tensors say less.
    """
    wrong_ranks: dict[ResultKey, list[int]] = {}
    for rank, faults in enumerate(faults_by_rank):
        for gap in faults:
            wrong_ranks.setdefault(gap.key, []).append(rank)
    fewest = min(wrong_ranks.values(), key=len)
    return tuple(fewest)
