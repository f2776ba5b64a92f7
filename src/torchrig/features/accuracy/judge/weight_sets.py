"""Checks that both sides have the same weights, train the same ones, and tie the same ones."""

from dataclasses import dataclass

from torchrig.core.errors import listed
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.models.functional_module import FunctionalModule


@dataclass(frozen=True)
class _WeightSet:
    """A model's weights and buffers, under each of their names."""

    trains: dict[str, bool]
    aliases: dict[str, list[str]]  # all the names of the same tensor
    parameters: set[str]

    @staticmethod
    def of(model: FunctionalModule) -> "_WeightSet":
        aliases = {alias: names for names in model.aliases().values() for alias in names}
        trains = {
            alias: model.state[name].requires_grad
            for name, names in model.aliases().items()
            for alias in names
        }
        return _WeightSet(trains, aliases, model.weight_names())

    @staticmethod
    def of_reference(reference: RecordedReference) -> "_WeightSet":
        if not reference.saved:
            return _WeightSet.of(reference.run.side.model)
        # A folder holds a tied weight under its first name, and lists the buffers that were used.
        saved = reference.run.side.weights
        return _WeightSet(
            {name: kept.layout.requires_grad for name, kept in saved.items()},
            {name: [name] for name in saved},
            {name for name in saved if ("buffer", name) not in reference.keeper.state},
        )


def compare_weight_sets(judged: PrecisionPass) -> None:
    """Blame a difference that changes what is trained. Any other makes the diagnosis incomplete."""
    reference, candidate = (
        _WeightSet.of_reference(judged.reference),
        _WeightSet.of(judged.side.model),
    )
    ours, own = reference.trains, candidate.trains
    theirs = judged.peers.union({judged.source_of(name): trains for name, trains in own.items()})
    sets = {"reference": reference, "candidate": candidate}
    _compare_names(judged, ours, theirs, sets)
    _compare_frozen(judged, ours, theirs)
    _compare_ties(judged, reference, candidate)


def _compare_names(
    judged: PrecisionPass,
    ours: dict[str, bool],
    theirs: dict[str, bool],
    sets: dict[str, _WeightSet],
) -> None:
    sides = {"reference": (ours, theirs), "candidate": (theirs, ours)}
    alone = {}
    for side, (own, other) in sides.items():
        aliases = sets[side].aliases
        names = [name for name in own if not other.keys() & aliases.get(name, [name])]
        weights = judged.peers.union(dict.fromkeys(sets[side].parameters))
        alone[side] = [name for name in names if own[name]]
        if frozen := [name for name in names if not own[name] and name in weights]:
            judged.skipped.append(f"Only the {side} has {listed(frozen)}, which it does not train.")
    if all(alone.values()):  # a port may hold the same values under other names, or fused
        judged.skipped.append(
            f"Only the reference has {listed(alone['reference'])}, and only the candidate has"
            f" {listed(alone['candidate'])}, so their gradients were not compared."
        )
        return
    used = judged.peers.union(dict.fromkeys(judged.reference.gradients()))
    used |= judged.peers.union(dict.fromkeys(judged.comparer.with_gradient))
    for side, names in alone.items():
        for name in names:
            if name in used:
                _blame(judged, name, f"is a trained weight that only the {side} has")
        if blamed := [name for name in names if name in used]:
            judged.notes.append(f"Only the {side} has {listed(blamed)}.")
        if unused := [name for name in names if name not in used]:
            judged.skipped.append(f"Only the {side} has {listed(unused)}, which got no gradient.")


def _compare_frozen(judged: PrecisionPass, ours: dict[str, bool], theirs: dict[str, bool]) -> None:
    for side, own, other in (("reference", ours, theirs), ("candidate", theirs, ours)):
        names = [name for name in own if own[name] and other.get(name) is False]
        if not names:
            continue
        said = f"Only the {side} trains {listed(names)}."
        if not any(other.values()):  # a model that trains nothing is meant for inference
            judged.skipped.append(said)
            continue
        judged.notes.append(said)
        for name in names:
            _blame(judged, name, f"is trained only by the {side}")


def _compare_ties(judged: PrecisionPass, reference: _WeightSet, candidate: _WeightSet) -> None:
    ours, theirs = reference.aliases, candidate.aliases
    weights, found = reference.parameters, {}
    for side, own, other in (("reference", ours, theirs), ("candidate", theirs, ours)):
        for name, aliases in own.items():
            first = next((alias for alias in aliases if alias in other), name)
            if name in weights and name in other and first not in other[name]:
                found[name] = f"is tied to {first} only in the {side}"
    for name, reason in judged.peers.union(found).items():
        judged.notes.append(f"{name} {reason}.")
        if reference.trains.get(name) and judged.run.trains:
            _blame(judged, name, f"{reason}, so the two models train it differently")


def _blame(judged: PrecisionPass, weight: str, reason: str) -> None:
    judged.mark_faulty(judged.owner(weight), direction="backward", tensor=weight, reason=reason)
