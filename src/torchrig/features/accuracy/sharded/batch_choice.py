"""Chooses the batch that the reference runs on: each rank's own, or all of them joined."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchrig.core.errors import RigError, listed
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.accuracy.judge.candidate import CandidateSettings
from torchrig.features.accuracy.judge.reference import RecordedReference, record_reference
from torchrig.features.accuracy.judge.zero_weights import check_behind_zeros
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.store import Store
from torchrig.features.accuracy.sharded import all_ranks, outputs, sample_mixing, wrappers
from torchrig.features.accuracy.sharded.shards import StatedShards
from torchrig.models.functional_module import FunctionalModule

_SPLIT_SEQUENCES = 'If each rank has a part of every sequence, pass batch="sequence" or "zigzag".'


@dataclass(frozen=True)
class ShardedCompare:
    """The arguments of a compare on several ranks. All ranks must call its methods together."""

    reference: FunctionalModule
    inputs: tuple[Any, Any]  # this rank's own
    loss: Callable[[Any], Tensor]
    store: Store
    candidate: nn.Module
    settings: CandidateSettings
    shards: StatedShards
    peers: PeerRanks

    def on_own_batches(self, recorded: RecordedReference, *, may_join: bool) -> Diagnosis:
        """Judge each rank against `recorded`, which is the reference's run on its own batch.

        A layer that mixes the ranks' samples, such as SyncBatchNorm, seems faulty that way. With
        `may_join`, the candidate is then judged on the joined batch, and that diagnosis is the
        answer if it clears every culprit.
        """
        record = partial(record_reference, self.reference, self.inputs, self.loss, self.store)
        diagnosis = self._diagnose(recorded, record)
        share_one_batch = len(set(outputs.batch_checksums(self.inputs, self.peers))) == 1
        # Joining needs ranks with different batches, and a reference that runs in one process.
        if share_one_batch or any(self.peers.gather(outputs.calls_collectives(recorded.run))):
            return diagnosis

        if not diagnosis.ok and self._candidate_mixes_batches(recorded):
            note = 'If that is on purpose, pass batch="joined".'
            if may_join:
                try:
                    joined = self.on_joined_batch("joined")
                except RigError as error:
                    note = f"The joined batch could not be tried: {error}"
                else:
                    if _clears_culprits(joined, diagnosis):
                        return joined
                    problems = [*joined.faults, *joined.missed]
                    note = f'With batch="joined" it is not sound either: {problems[0]}'
            diagnosis.notes.append(
                "The reference ran on each rank's own batch, and the candidate mixes the ranks'"
                f" batches. {note} {_SPLIT_SEQUENCES}"
            )
        diagnosis.notes.extend(_batch_dependence_notes(self._batch_dependent_modules(recorded)))
        return diagnosis

    def on_joined_batch(self, joining: str) -> Diagnosis:
        """Judge each rank against its share of the reference's run on all ranks' inputs.

        `joining` is the argument `batch` of `compare`: "joined", "sequence" or "zigzag".
        """
        record = partial(
            all_ranks.record_on_joined_batch,
            self.reference,
            self.inputs,
            self.loss,
            self.store,
            candidate=self.candidate,
            settings=self.settings,
            peers=self.peers,
            joining=joining,
        )
        recorded = record()
        diagnosis = self._diagnose(recorded, record)

        sizes = " + ".join(map(str, recorded.batch.sizes))
        what = f"batch of {sizes} samples" if joining == "joined" else f"{sizes} tokens"
        diagnosis.notes.append(f"The reference ran on the ranks' joined {what}.")
        if not diagnosis.ok:
            dependent = self._batch_dependent_modules(recorded)
            blamed = [name for name in dependent if name in diagnosis.culprits]
            diagnosis.notes.extend(_batch_dependence_notes(blamed))
        return diagnosis

    def _diagnose(
        self, recorded: RecordedReference, record_again: Callable[[], RecordedReference]
    ) -> Diagnosis:
        """Judge the candidate, and again with other values in any zero weights that hide faults."""

        def diagnose(recorded: RecordedReference) -> Diagnosis:
            return all_ranks.compare_on_all_ranks(
                recorded, self.candidate, self.settings, self.shards, self.peers
            )

        return check_behind_zeros(
            diagnose(recorded),
            recorded,
            candidates_weights=partial(
                all_ranks.weight_copies, recorded, self.candidate, self.shards, self.peers
            ),
            compare_again=lambda: diagnose(record_again()),
            peers=self.peers,
        )

    def _candidate_mixes_batches(self, recorded: RecordedReference) -> bool:
        with wrappers.unwrapped(self.candidate) as module:
            setup = self.settings.setup(recorded, FunctionalModule(module))
            return sample_mixing.depends_on_other_ranks(setup, self.inputs, self.peers)

    def _batch_dependent_modules(self, recorded: RecordedReference) -> list[str]:
        names = sample_mixing.batch_dependent_modules(recorded.run.side, self.inputs)
        return list(self.peers.union(dict.fromkeys(names)))


def _clears_culprits(joined: Diagnosis, own: Diagnosis) -> bool:
    """Whether the `joined` diagnosis has no fault, and did check each culprit of the `own` one."""
    unchecked = {call.name for call in joined.missed}
    return joined.ok and unchecked.isdisjoint(own.culprits)


def _batch_dependence_notes(modules: list[str]) -> list[str]:
    if not modules:
        return []
    names = listed([name or "the model itself" for name in modules])
    return [
        f"In {names}, a sample's result depends on the rest of its rank's batch, as in a plain"
        " BatchNorm. Unless that is synchronised, the ranks together do not compute what one"
        " process would on the whole batch."
    ]
