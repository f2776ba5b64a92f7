"""Checks that both sides have the same weights, train the same ones, and tie the same ones.

No replay shows such a difference, since a replay compares only the gradients that both sides have.

A *side* is the reference or the candidate. A difference is reported in one of three ways: as a
fault of the module that holds the weight, in `pass_.skipped`, which makes the diagnosis incomplete,
or in `pass_.notes`, which only informs.
"""

from dataclasses import dataclass, replace

from torchrig.core.errors import listed
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.models.functional_module import FunctionalModule


@dataclass(frozen=True)
class _WeightSet:
    """A model's weights and buffers, under each of their names."""

    side: str  # "reference" or "candidate"
    trains: dict[str, bool]  # whether each tensor requires a gradient
    aliases: dict[str, list[str]]  # all the names of the same tensor
    parameters: set[str]  # the names that are not buffers


def _weights_of_model(side: str, model: FunctionalModule) -> _WeightSet:
    trains = {}
    aliases = {}
    for first_name, names in model.aliases().items():
        for name in names:
            trains[name] = model.state[first_name].requires_grad
            aliases[name] = names
    return _WeightSet(side, trains, aliases, model.weight_names())


def _weights_of_reference(reference: RecordedReference) -> _WeightSet:
    if not reference.saved:
        return _weights_of_model("reference", reference.model)
    # A folder holds a tied weight under its first name, and lists the buffers that were used.
    saved = reference.run.side.weights
    return _WeightSet(
        side="reference",
        trains={name: stored.layout.requires_grad for name, stored in saved.items()},
        aliases={name: [name] for name in saved},
        parameters={name for name in saved if ("buffer", name) not in reference.keeper.state},
    )


def compare_weight_sets(pass_: PrecisionPass) -> None:
    """Blame a difference that changes what is trained. Any other makes the diagnosis incomplete."""
    reference = _weights_of_reference(pass_.reference)
    candidate = _weights_of_model("candidate", pass_.side.model)
    # A sharded candidate has what any of its ranks has, and a shard stands for its whole weight.
    trains_here = {pass_.source_of(name): trains for name, trains in candidate.trains.items()}
    candidate = replace(candidate, trains=pass_.peers.union(trains_here))

    _compare_names(pass_, reference, candidate)
    _compare_frozen(pass_, reference, candidate)
    _compare_frozen(pass_, candidate, reference)
    _compare_ties(pass_, reference, candidate)


def _compare_names(pass_: PrecisionPass, reference: _WeightSet, candidate: _WeightSet) -> None:
    """Report the trained weights that only one side has, and blame those that get a gradient."""
    only_reference = _find_unmatched(pass_, reference, candidate)
    only_candidate = _find_unmatched(pass_, candidate, reference)
    if only_reference and only_candidate:  # a port may hold the same values under other names
        pass_.skipped.append(
            f"Only the reference has {listed(only_reference)}, and only the candidate has"
            f" {listed(only_candidate)}, so their gradients were not compared."
        )
        return

    with_gradient = pass_.peers.union(dict.fromkeys(pass_.reference.gradients()))
    with_gradient |= pass_.peers.union(dict.fromkeys(pass_.comparer.with_gradient))
    side = "reference" if only_reference else "candidate"
    unmatched = only_reference or only_candidate
    used = [name for name in unmatched if name in with_gradient]
    unused = [name for name in unmatched if name not in with_gradient]
    for name in used:
        _blame(pass_, name, f"is a trained weight that only the {side} has")
    if used:
        pass_.notes.append(f"Only the {side} has {listed(used)}.")
    if unused:
        pass_.skipped.append(f"Only the {side} has {listed(unused)}, which got no gradient.")


def _find_unmatched(pass_: PrecisionPass, weights: _WeightSet, other: _WeightSet) -> list[str]:
    """Return the trained weights that `other` lacks, and report the frozen ones as skipped."""
    unmatched = []
    for name in weights.trains:
        names_in_other = other.trains.keys() & weights.aliases.get(name, [name])
        if not names_in_other:
            unmatched.append(name)
    parameters = pass_.peers.union(dict.fromkeys(weights.parameters))
    frozen = [name for name in unmatched if not weights.trains[name] and name in parameters]
    if frozen:
        pass_.skipped.append(
            f"Only the {weights.side} has {listed(frozen)}, which it does not train."
        )
    return [name for name in unmatched if weights.trains[name]]


def _compare_frozen(pass_: PrecisionPass, weights: _WeightSet, other: _WeightSet) -> None:
    """Blame each weight that this side trains and the `other` has frozen."""
    trained = [name for name, trains in weights.trains.items() if trains]
    names = [name for name in trained if other.trains.get(name) is False]
    if not names:
        return
    sentence = f"Only the {weights.side} trains {listed(names)}."
    if not any(other.trains.values()):  # a model that trains nothing is meant for inference
        pass_.skipped.append(sentence)
        return
    pass_.notes.append(sentence)
    for name in names:
        _blame(pass_, name, f"is trained only by the {weights.side}")


def _compare_ties(pass_: PrecisionPass, reference: _WeightSet, candidate: _WeightSet) -> None:
    """Note each weight that only one side ties, and blame it if that changes the training."""
    reasons = {}
    for weights, other in ((reference, candidate), (candidate, reference)):
        for name, aliases in weights.aliases.items():
            if name not in reference.parameters or name not in other.aliases:
                continue
            # Of this tensor's names, take the first that the other side has too. The other side
            # must then hold one tensor under both that name and `name`.
            first_shared = next(alias for alias in aliases if alias in other.aliases)
            if first_shared not in other.aliases[name]:
                reasons[name] = f"is tied to {first_shared} only in the {weights.side}"

    for name, reason in pass_.peers.union(reasons).items():
        pass_.notes.append(f"{name} {reason}.")
        if reference.trains.get(name) and pass_.run.trains:
            _blame(pass_, name, f"{reason}, so the two models train it differently")


def _blame(pass_: PrecisionPass, weight: str, reason: str) -> None:
    pass_.mark_faulty(pass_.owner_of(weight), direction="backward", tensor=weight, reason=reason)
