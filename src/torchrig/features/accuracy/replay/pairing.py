"""Matches the candidate's calls with the reference's, and chooses those that can be replaced.

A call's *key* is its module's name and the number of the call. When a call is replayed alone, a
*stub* replaces a call within it by that call's recorded outputs.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import CallPair


class Pairing:
    """Pairs each call of the reference with the candidate's call of the same name and number.

    A module is `unmatched` if its calls cannot be paired, so that it cannot be judged alone. All
    ranks agree on these, and on which calls a stub can replace.
    """

    def __init__(
        self,
        reference: dict[Key, RecordedCall],
        candidate: dict[Key, RecordedCall],
        peers: PeerRanks,
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self._peers = peers
        self.unmatched = peers.union(self._find_mismatches())  # the reason, by the module's name

        matched = [
            self.pair((name, number)) for name, number in reference if name not in self.unmatched
        ]
        irreplaceable = dict.fromkeys(pair.name for pair in matched if not _is_replaceable(pair))
        self._irreplaceable = set(peers.union(irreplaceable)) | set(self.unmatched)

    def pair(self, key: Key) -> CallPair:
        return CallPair(self.reference[key], self.candidate[key])

    def stubs(self, key: Key, must_run: Callable[[Key], bool] = lambda _: False) -> list[CallPair]:
        """The outermost calls within `key` that recorded outputs can replace.

        A call for which `must_run` is true is not replaced, though its children may be.
        """
        candidates_calls = set(descendants(self.candidate, key))

        def stubs_within(parent: Key) -> Iterator[CallPair]:
            sides = [self.reference[parent], self.candidate.get(parent)]
            if any(call and call.needs_children for call in sides):
                return
            for child in self.reference[parent].children:
                name, _ = child
                can_be_replaced = name not in self._irreplaceable and child in candidates_calls
                if not can_be_replaced or must_run(child):
                    yield from stubs_within(child)
                else:
                    yield self.pair(child)

        return list(stubs_within(key))

    def live(self, key: Key, stubs: list[CallPair]) -> Iterator[Key]:
        """The calls that really run when `key` is replayed with `stubs`, outer ones first."""
        replaced = {stub.key for stub in stubs}
        for child in self.reference[key].children:
            if child not in replaced:
                yield child
                yield from self.live(child, stubs)

    def parts(self, key: Key) -> Iterator[Key]:
        """The outermost calls within `key` that can be judged alone."""
        for child in self.reference[key].children:
            name, _ = child
            if name in self.unmatched:
                yield from self.parts(child)
            else:
                yield child

    def _find_mismatches(self) -> dict[str, str]:
        """Map each module whose calls cannot be paired on this rank to the reason."""
        reference_counts = Counter(name for name, _ in self.reference)
        candidate_counts = Counter(name for name, _ in self.candidate)
        reasons = {}
        for name, count in reference_counts.items():
            other = candidate_counts[name]
            if other != count:
                reasons[name] = f"the candidate calls it {other} times, and the reference {count}"

        for counts in self._peers.gather(reference_counts):  # an expert may get no token on a rank
            differing_counts = (reference_counts - counts) + (counts - reference_counts)
            for name in differing_counts:
                reasons[name] = "the reference does not call it equally often on every rank"

        for name, number in self.reference:
            if name and name not in reasons:  # the model itself is always judged
                reason = self._why_tensors_differ(self.pair((name, number)))
                if reason:
                    reasons[name] = reason
        return reasons

    def _why_tensors_differ(self, pair: CallPair) -> str | None:
        is_sharded = bool(self._peers.group)
        if not _are_alike(pair.reference.inputs, pair.candidate.inputs):
            if is_sharded:
                return "its inputs are not whole"
            return "the candidate gives it other inputs"
        if is_sharded and not _are_alike(pair.reference.outputs, pair.candidate.outputs):
            return "its outputs are not whole"
        return None


def descendants(calls: dict[Key, RecordedCall], key: Key) -> Iterator[Key]:
    for child in calls[key].children:
        yield child
        yield from descendants(calls, child)


def _is_replaceable(pair: CallPair) -> bool:
    """Whether both sides call it alike. If not, a recorded output would hide the difference."""
    return (
        pair.reference.settings == pair.candidate.settings
        and pair.reference.tracks_gradients == pair.candidate.tracks_gradients
        and _are_alike(pair.reference.outputs, pair.candidate.outputs)
    )


def _are_alike(reference: dict[str, StoredTensor], candidate: dict[str, TensorLayout]) -> bool:
    """Whether the candidate's tensors could hold the reference's values, if only rounded."""

    def outline(layout: TensorLayout) -> tuple:
        return layout.shape, layout.form, layout.kind, layout.is_partial

    expected = {path: outline(stored.layout) for path, stored in reference.items()}
    return expected == {path: outline(layout) for path, layout in candidate.items()}
