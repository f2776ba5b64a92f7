"""Compares the models a second time, with values in the weights whose zeros hide something.

Behind a zero gate, LoRA's B or a zero-initialised residual or head, every gradient is zero whether
the code is right or wrong.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import listed
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.real_run import RealRun, RunMode
from torchrig.models.functional_module import FunctionalModule, plain_name
from torchrig.models.tensor_values import elements, whole
from torchrig.models.zero_weights import values_for_zeros
from torchrig.torch_internals.dispatch import OperatorMode, operator_name, tensors_in

_WAS_HIDDEN = "Zero weights hide this fault until they have other values"


@dataclass(frozen=True)
class WeightCopy:
    """A parameter that holds the reference's weight `source`, or the part that `cut` selects."""

    parameter: Tensor
    source: str
    cut: Callable[[Tensor], Tensor] | None = torch.clone  # None if the part is not known


def same_named_weights(module: nn.Module) -> list[WeightCopy]:
    return [WeightCopy(weight, plain_name(name)) for name, weight in module.named_parameters()]


def check_behind_zeros(
    diagnosis: Diagnosis,
    recorded: RecordedReference,
    candidates_weights: Callable[[], list[WeightCopy]],
    compare_again: Callable[[], Diagnosis],
    peers: PeerRanks,
) -> Diagnosis:
    """Add to `diagnosis` what `compare_again` finds with both sides' zeros perturbed alike.

    That is done only if the reference has weights that are all zero, and they hide something.
    `candidates_weights` lists the candidate's parameters, each with the reference's weight that it
    holds. A weight that cannot be perturbed on both sides is reported in `diagnosis.skipped`.
    """
    new_values = _values_for_zeros(recorded)
    if not all(peers.gather(bool(new_values))):
        return diagnosis
    try:
        if not _reveal_something(new_values, recorded, peers):
            return diagnosis
    except CannotCheck:
        why = "the reference does not run with other values there"
        diagnosis.skipped.append(_say_what_stays_hidden(recorded, list(new_values), why, peers))
        return diagnosis

    if recorded.saved:
        copies = []
        why = "a saved reference cannot be run with other weights"
    else:
        copies = [copy for copy in candidates_weights() if copy.source in new_values]
        why = "it is not known which of the candidate's values stand for them"
    changeable = _changeable_weights(copies, recorded.model, peers)
    hidden = [name for name in new_values if name not in changeable]
    if hidden:
        diagnosis.skipped.append(_say_what_stays_hidden(recorded, hidden, why, peers))

    new_values = {name: tensor for name, tensor in new_values.items() if name in changeable}
    if not new_values:
        return diagnosis
    # The reference's own parameters are changed along with the candidate's.
    copies += [WeightCopy(recorded.model.state[name], name) for name in new_values]
    with _holding(new_values, copies):
        return _merge_diagnoses(diagnosis, compare_again(), list(new_values))


def _values_for_zeros(recorded: RecordedReference) -> dict[str, Tensor]:
    """Random values for each of the reference's weights that is all zeros."""
    setup = recorded.run.side
    # A saved reference's weights are in the model only within `with_tensor_copies`.
    with setup.model.with_tensor_copies("", setup.convert) if recorded.saved else nullcontext():
        values = values_for_zeros(setup.model.modules[""])
    return {plain_name(name): tensor.cpu() for name, tensor in values.items()}


def _reveal_something(
    new_values: dict[str, Tensor], recorded: RecordedReference, peers: PeerRanks
) -> bool:
    """Whether fewer gradients are zero once the reference's weights have these values.

    Zeros that are only added, such as a class token's, hide nothing and cost no second compare.
    """
    setup = recorded.run.side
    stored = {name: StoredTensor(TensorLayout.of(t), t) for name, t in new_values.items()}
    perturbed = replace(setup, weights={**setup.weights, **stored})
    zeros_before = peers.attempt(lambda: _count_zero_gradients(recorded, setup))
    zeros_after = peers.attempt(lambda: _count_zero_gradients(recorded, perturbed))
    return any(peers.gather(zeros_after < zeros_before))


class _ZeroCounter(OperatorMode):
    """Counts the operators' results that are all zero."""

    def __init__(self) -> None:
        self.count = 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view and "empty" not in operator_name(func):
            self.count += sum(not elements(tensor).any() for tensor in tensors_in(result))
        return result


def _count_zero_gradients(recorded: RecordedReference, side: ModelSetup) -> int:
    """How many tensors of the backward pass are all zero, within modules as well as between."""
    counter = _ZeroCounter()
    inputs = side.inputs(recorded.inputs, want_gradients=recorded.run.trains)
    RealRun(side, inputs, recorded.loss, RunMode())(backward_mode=counter)
    return counter.count


def _changeable_weights(
    copies: list[WeightCopy], reference: FunctionalModule, peers: PeerRanks
) -> set[str]:
    """The reference's weights that the candidate has, and of which every copy is a known part."""
    held = peers.union(dict.fromkeys(copy.source for copy in copies))
    unknown_here = [copy.source for copy in copies if not _holds_its_source(copy, reference)]
    return held.keys() - peers.union(dict.fromkeys(unknown_here)).keys()


def _holds_its_source(copy: WeightCopy, reference: FunctionalModule) -> bool:
    values = whole(copy.parameter.detach()).cpu()
    source = reference.state[copy.source].detach().cpu()
    return copy.cut is not None and torch.equal(values, copy.cut(source).to(values.dtype))


@contextmanager
def _holding(new_values: dict[str, Tensor], copies: list[WeightCopy]) -> Iterator[None]:
    """A context in which the user's own parameters hold `new_values`, so wrappers see them too.

    Writing through `.data` leaves a graph that the user has built on them valid.
    """
    # The reference and the candidate may share a parameter, which is then changed only once.
    distinct = {id(copy.parameter): copy for copy in copies if copy.source in new_values}.values()
    originals = [(copy.parameter, copy.parameter.detach().clone()) for copy in distinct]
    try:
        for copy in distinct:
            assert copy.cut is not None
            weight = copy.parameter
            part = copy.cut(new_values[copy.source])
            weight.data.copy_(TensorLayout.of(weight).fill(part, weight.device, weight.dtype))
        yield
    finally:
        for weight, original in originals:
            weight.data.copy_(original)


def _say_what_stays_hidden(
    recorded: RecordedReference, names: list[str], why: str, peers: PeerRanks
) -> str:
    text = f"What the zeros in {listed(names)} hide was not checked, since {why}."
    gradients = recorded.gradients().items()
    zero_here = [name for name, gradient in gradients if not elements(gradient.values()).any()]
    zero_gradients = list(peers.union(dict.fromkeys(zero_here)))
    if zero_gradients:
        text += f" The gradient of {listed(zero_gradients)} is zero, right or wrong."
    return text


def _merge_diagnoses(original: Diagnosis, perturbed: Diagnosis, names: list[str]) -> Diagnosis:
    """The model's own diagnosis, with the faults and the unchecked calls of the perturbed one."""
    calls = {(call.name, call.call): call for call in original.calls}
    for call in perturbed.calls:
        earlier = calls.get((call.name, call.call))
        if earlier and earlier.is_culprit:
            continue
        if call.is_culprit:
            symptom = f"{call.symptom}. {_WAS_HIDDEN}" if call.symptom else _WAS_HIDDEN
            call = replace(call, symptom=symptom)
        is_newly_unchecked = call in perturbed.missed and earlier not in original.missed
        if call.is_culprit or is_newly_unchecked:
            local_error = earlier.local_error if earlier else call.local_error
            calls[call.name, call.call] = replace(call, local_error=local_error)

    note = (
        f"The zeros in {listed(names)} would hide a fault behind them, so the models were also"
        " compared with the same random values there."
    )
    newly_skipped = [
        f"{reason} That is with the zeros perturbed."
        for reason in perturbed.skipped
        if reason not in original.skipped
    ]
    return replace(
        original,
        calls=list(calls.values()),
        notes=[*original.notes, note],
        skipped=original.skipped + newly_skipped,
        reproducers=perturbed.reproducers | original.reproducers,
    )
