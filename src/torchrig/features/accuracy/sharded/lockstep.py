"""A pass over a candidate whose modules exchange tensors, so that all ranks replay together."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import NOT_CHECKED, WITHIN, Verdict
from torchrig.features.accuracy.judge.calibration import (
    ComputedResults,
    ExpectedResults,
    Gap,
    VerdictWithFaults,
    judge_results,
)
from torchrig.features.accuracy.judge.passes import JudgedCase, PrecisionPass
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.end_to_end import EndToEndComparer
from torchrig.features.accuracy.record.rng import RandomState
from torchrig.features.accuracy.record.run import Key, ModelRun, ModelSetup, TensorSnapshots
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import GRADIENT, ReplayCase, Results
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun, RunMode
from torchrig.features.accuracy.sharded.lockstep_calibration import Select, judge_on_all_ranks
from torchrig.features.accuracy.sharded.shards import Shard
from torchrig.features.accuracy.sharded.symptoms import DISAGREE, symptom
from torchrig.features.accuracy.sharded.weight_gradients import GradientMeans
from torchrig.models.tensor_values import is_sharded, is_strided


@dataclass(frozen=True)
class Sharding:
    """How a candidate's weights and batches are divided among its ranks."""

    peers: PeerRanks
    shards: dict[str, Shard | None]
    means: GradientMeans


class LockstepPass(PrecisionPass):
    def __init__(
        self,
        sharding: Sharding,
        reference: RecordedReference,
        side: ModelSetup,
        dtype: torch.dtype,
        precision: str,
    ) -> None:
        self.sharding, self.peers = sharding, sharding.peers
        super().__init__(reference, side, dtype, precision)
        orders = self.peers.gather([k for k in self.calls if k[0] not in self.pairing.unmatched])
        if any(order != orders[0] for order in orders):
            raise RigError(
                "The reference calls its modules in another order on other ranks. Give all ranks"
                ' one batch, or pass batch="joined".'
            )
        names = self.peers.gather(set(super().gradients()))
        self._has_gradient_everywhere = set.intersection(*names)

    def judge_calls(self) -> None:
        super().judge_calls()
        self._blame_weights_owners()
        for name, shard in self.sharding.shards.items():
            key = self.owner(name)
            if shard is None and name in super().gradients() and not self.verdicts[key].is_culprit:
                reason = (
                    f"the values of {name} do not show which part of the reference's it is, so"
                    " state that in `shards`"
                )
                self.verdicts[key] = replace(self.blank(key), verdict=NOT_CHECKED, reason=reason)

    def judge_call(self, key: Key) -> JudgedCase:
        """Judge the call again with nothing replaced, if its children may hold partial sums.

        A tensor with the full shape may be one rank's term of a sum that a parent completes. Such a
        child looks faulty alone, although its parent is right.
        """
        judged = super().judge_call(key)
        suspects = self.culprits(descendants(self.calls, key))
        blames_own_code = judged.verdict.is_culprit and (judged.case.stubs or suspects)
        if not blames_own_code and not self.may_be_terms(suspects):
            return judged
        try:
            whole = self.judge_case(replace(self.case(key, []), culprits=[]))
        except CannotCheck:
            return judged
        if whole.verdict.is_culprit:
            return judged
        for suspect in suspects:
            reason = "it works on one rank's term of a sum"
            self.verdicts[suspect] = replace(self.blank(suspect), verdict=WITHIN, reason=reason)
        return whole

    def may_be_terms(self, suspects: list[Key]) -> bool:
        """Whether these culprits may add up to a right result, though their parent is sound."""
        return len(suspects) > 1  # it takes two errors to cancel

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        pair = case.pair
        shapes = [[draw.shape for draw in call.draws] for call in (pair.reference, pair.candidate)]
        if any(self.peers.gather(shapes[0] != shapes[1])):
            self.notes.append("Around dropout on a shard, masks were made to keep every element.")
            case = replace(case, keep_all=True)
        return super().judge_case(case)

    def verdict(self, case: ReplayCase, actual: Results, truth: ExpectedResults) -> Verdict:
        assert isinstance(truth, ComputedResults)  # a saved reference has been refused
        blank, dtype = self.blank(case.pair.reference.key), self.allowed_dtype(case)
        weights = self.side.model.state
        actual, select = self.comparable(actual, truth.results)

        def judge(known: ExpectedResults) -> VerdictWithFaults:
            return judge_results(actual, known, dtype, blank, weights)

        everyone, expected = judge_on_all_ranks(judge, truth, select, dtype, self.peers)
        self.add_explained(everyone[self.peers.rank], weights)
        worst = max(everyone, key=_severity)
        if not worst.verdict.is_culprit:
            return worst.verdict
        # Prefer an input's gradient for the symptom, since a weight's may be only a shard.
        telling = [
            gap for gap in worst.faults if gap.tensor.removeprefix(GRADIENT) not in weights
        ] or worst.faults
        key = telling[0].key
        shape = symptom(self.peers, actual.get(key), expected.get(key))
        shapes = self.peers.gather(shape)
        return replace(
            telling[0].as_verdict(worst.verdict, worst.verdict.verdict),
            ranks=_origin([each.faults for each in everyone]),
            symptom=shapes[everyone.index(worst)],
        )

    def comparable(self, actual: Results, truth: Results) -> tuple[Results, Select]:
        """A replay's results as they are compared, and how to select those that they must equal."""
        return self.sharding.means.of_candidate(actual), self.own_share

    def own_share(self, results: Results) -> Results:
        shards, results = self.sharding.shards, self.sharding.means.of_reference(results)
        own = {key: t for key, t in results.items() if key[1].removeprefix(GRADIENT) not in shards}
        for name, shard in shards.items():
            for direction, prefix in (("backward", GRADIENT), ("buffer", "")):
                if shard and (whole := results.get((direction, prefix + shard.source))) is not None:
                    own[direction, prefix + name] = shard.cut(whole.to_dense())
        return own

    def gradients(self) -> dict[str, StoredTensor]:
        whole = super().gradients()
        for name, tensor in self.side.model.state.items():
            if is_sharded(tensor) and name not in self._has_gradient_everywhere:
                whole.pop(name, None)  # all ranks must read a DTensor together
        own = {name: kept for name, kept in whole.items() if name not in self.sharding.shards}
        for name, shard in self.sharding.shards.items():
            if shard and shard.source in whole and is_strided(whole[shard.source].values()):
                part = shard.cut(whole[shard.source].values())
                own[name] = StoredTensor(TensorLayout.of(part), part)
        return own

    def run_whole(self, run: RealRun, *args: Any) -> RealResults:
        real = run(*args)
        if run.side is not self.side:
            return real
        return replace(real, results=self.sharding.means.of_candidate(real.results))

    def source_of(self, name: str) -> str:
        shard = self.sharding.shards.get(name)
        return shard.source if shard else name

    def average_end_to_end(self) -> None:
        """Redo the end-to-end rows of the outputs and weights, from the results that are judged.

        The recorded rows hold this rank's own gradient, which need not equal the reference's.
        """
        reference, side = self.reference, self.side
        run = RealRun(side, reference.inputs, reference.loss, RunMode(), self.compilation)
        try:
            actual = self.peers.attempt(lambda: self.run_whole(run)).results
        except CannotCheck:
            return
        gradients = reference.gradients().items()
        expected = self.own_share({("backward", GRADIENT + n): t.values() for n, t in gradients})
        keeper = TensorSnapshots(reference.store)
        comparer = EndToEndComparer(self.calls, keeper, side.loss_scale)
        for key, tensor in actual.items():
            if key[0] == "forward":
                comparer("output", ("", 0), key[1], tensor)
            elif key in expected:
                name = key[1].removeprefix(GRADIENT)
                kept = StoredTensor(TensorLayout.of(expected[key]), expected[key])
                keeper.state["parameter gradient", name] = kept
                comparer("parameter gradient", (name, 0), name, tensor)
        rows = [*self.comparer.rows, *comparer.rows]
        self.comparer.rows = list({(r.name, r.call, r.kind, r.tensor): r for r in rows}.values())

    def find_differing_masks(self, users_state: RandomState) -> None:
        """Blame dropout that draws different masks on ranks that hold the same tensor.

        Replays give all ranks the same masks, so this runs with the user's own generators.
        """
        if not any(self.peers.gather(bool(self.run.calls["", 0].draws))):
            return
        run = ModelRun(self.side, self.reference.inputs, self.reference.store)
        run.unrecorded()
        users_state.restore()
        run.record(self.reference.loss, lambda *_: None, seed=False)
        for key, call in self.calls.items():
            if key[0] in self.pairing.unmatched or call.children:
                continue
            draws = self.peers.gather(run.calls[key].draws if key in run.calls else [])
            is_whole = [draw.shape for draw in draws[0]] == [draw.shape for draw in call.draws]
            if is_whole and (ranks := tuple(i for i, own in enumerate(draws) if own != draws[0])):
                reason = "is drawn with another random state than on rank 0"
                fields = {"direction": "forward", "tensor": "output", "reason": reason}
                self.mark_faulty(key, ranks=ranks, symptom=DISAGREE, **fields)

    def _blame_weights_owners(self) -> None:
        """Move the blame for a weight's wrong gradient to the module that holds the weight."""
        for key in self.culprits(self.calls):
            verdict = self.verdicts[key]
            name = verdict.tensor.removeprefix(GRADIENT)
            if verdict.direction != "backward" or name not in self.side.model.state:
                continue
            owner = self.owner(name)
            if self.verdicts[owner].verdict == WITHIN:
                blank = self.blank(owner)
                self.verdicts[owner] = replace(
                    verdict, name=blank.name, call=0, module=blank.module
                )
                reason = f"its fault is that of {owner[0]}"
                self.verdicts[key] = replace(self.blank(key), verdict=WITHIN, reason=reason)


def _severity(judgement: VerdictWithFaults) -> tuple[bool, bool, tuple[int, float]]:
    """A sort key in which a wrong forward is worst, since it spoils the backward too."""
    verdict = judgement.verdict
    return verdict.is_culprit, verdict.direction == "forward", verdict.severity


def _origin(faults_by_rank: list[list[Gap]]) -> tuple[int, ...]:
    """The ranks where a fault began: those of the tensor that is wrong on the fewest ranks.

    A collective spreads an error to every rank, so the other tensors say less.
    """
    ranks: dict[tuple[str, str], list[int]] = {}
    for rank, faults in enumerate(faults_by_rank):
        for gap in faults:
            ranks.setdefault(gap.key, []).append(rank)
    fewest = min(ranks.values(), key=len)
    return tuple(fewest)
