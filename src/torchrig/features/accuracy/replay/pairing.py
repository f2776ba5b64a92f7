"""Matches the candidate's calls with the reference's, and chooses those that can be replaced."""

from collections import Counter
from collections.abc import Callable, Iterator

from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.case import CallPair


class Pairing:
    def __init__(
        self,
        reference: dict[Key, RecordedCall],
        candidate: dict[Key, RecordedCall],
        peers: PeerRanks,
    ) -> None:
        self.reference, self.candidate, self._peers = reference, candidate, peers
        self.unmatched = peers.union(self._mismatches())  # by name, why it cannot be judged alone
        irreplaceable = {
            key[0]: True
            for key in reference
            if key[0] not in self.unmatched and not _is_replaceable(self.pair(key))
        }
        self._irreplaceable = set(peers.union(irreplaceable)) | set(self.unmatched)

    def pair(self, key: Key) -> CallPair:
        return CallPair(self.reference[key], self.candidate[key])

    def stubs(self, key: Key, keep: Callable[[Key], bool] = lambda _: False) -> list[CallPair]:
        """The outermost calls within `key` that recorded outputs can replace.

        A call for which `keep` is true is not replaced, though its children may be.
        """
        theirs = set(descendants(self.candidate, key))

        def within(parent: Key) -> Iterator[CallPair]:
            sides = [self.reference[parent], self.candidate.get(parent)]
            if any(call and call.needs_children for call in sides):
                return
            for child in self.reference[parent].children:
                if child[0] in self._irreplaceable or child not in theirs or keep(child):
                    yield from within(child)
                else:
                    yield self.pair(child)

        return list(within(key))

    def live(self, key: Key, stubs: list[CallPair]) -> Iterator[Key]:
        """The calls that really run when `key` is replayed with `stubs`, outer ones first."""
        replaced = {stub.reference.key for stub in stubs}
        for child in self.reference[key].children:
            if child not in replaced:
                yield child
                yield from self.live(child, stubs)

    def parts(self, key: Key) -> Iterator[Key]:
        """The outermost calls within `key` that can be judged alone."""
        for child in self.reference[key].children:
            if child[0] in self.unmatched:
                yield from self.parts(child)
            else:
                yield child

    def _mismatches(self) -> dict[str, str]:
        ours, theirs = (
            Counter(name for name, _ in run) for run in (self.reference, self.candidate)
        )
        found = {
            name: f"the candidate calls it {theirs[name]} times, and the reference {count}"
            for name, count in ours.items()
            if theirs[name] != count
        }
        for counts in self._peers.gather(ours):  # an expert may get tokens on one rank only
            for name in (ours - counts) + (counts - ours):
                found[name] = "the reference does not call it equally often on every rank"
        for key in self.reference:
            if key[0] and key[0] not in found and (why := self._mismatch(self.pair(key))):
                found[key[0]] = why
        return found

    def _mismatch(self, pair: CallPair) -> str | None:
        is_sharded = bool(self._peers.group)
        if not _alike(pair.reference.inputs, pair.candidate.inputs):
            return (
                "its inputs are not whole" if is_sharded else "the candidate gives it other inputs"
            )
        if is_sharded and not _alike(pair.reference.outputs, pair.candidate.outputs):
            return "its outputs are not whole"
        return None


def descendants(calls: dict[Key, RecordedCall], key: Key) -> Iterator[Key]:
    for child in calls[key].children:
        yield child
        yield from descendants(calls, child)


def _is_replaceable(pair: CallPair) -> bool:
    """Whether both sides call it alike. If not, a recorded output would hide the difference."""
    ours, theirs = pair.reference, pair.candidate
    if (ours.settings, ours.tracks_gradients) != (theirs.settings, theirs.tracks_gradients):
        return False
    return _alike(ours.outputs, theirs.outputs)


def _alike(recorded: dict, layouts: dict[str, TensorLayout]) -> bool:
    def kind(layout: TensorLayout) -> tuple:
        return layout.shape, layout.form, layout.is_partial

    ours = {path: kind(kept.layout) for path, kept in recorded.items()}
    return ours == {path: kind(layout) for path, layout in layouts.items()}
