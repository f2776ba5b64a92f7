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
from torchrig.models.zero_weights import perturbed_zeros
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
    """Add to `diagnosis` what `compare_again` finds with both sides' zeros perturbed alike."""
    values = _perturbed_zeros(recorded)
    try:
        if not all(peers.gather(bool(values))) or not _reveal_something(values, recorded, peers):
            return diagnosis
    except CannotCheck:
        why = "the reference does not run with other values there"
        diagnosis.skipped.append(_stays_hidden(recorded, list(values), why, peers))
        return diagnosis
    model = recorded.run.side.model
    copies = [] if recorded.saved else [c for c in candidates_weights() if c.source in values]
    held = peers.union({copy.source: True for copy in copies})
    unknown = peers.union({c.source: True for c in copies if not _holds_its_source(c, model)})
    if hidden := [name for name in values if name not in held or name in unknown]:
        why = "it is not known which of the candidate's values stand for them"
        why = "a saved reference cannot be run with other weights" if recorded.saved else why
        diagnosis.skipped.append(_stays_hidden(recorded, hidden, why, peers))
    values = {name: tensor for name, tensor in values.items() if name not in hidden}
    if not values:
        return diagnosis
    copies += [WeightCopy(model.state[name], name) for name in values]
    with _holding(values, copies):
        return _merged(diagnosis, compare_again(), list(values))


def _perturbed_zeros(recorded: RecordedReference) -> dict[str, Tensor]:
    side = recorded.run.side
    saved = side.model.with_tensor_copies("", side.convert) if recorded.saved else nullcontext()
    with saved:
        found = perturbed_zeros(side.model.modules[""])
    return {plain_name(name): tensor.cpu() for name, tensor in found.items()}


def _reveal_something(
    values: dict[str, Tensor], recorded: RecordedReference, peers: PeerRanks
) -> bool:
    """Whether fewer gradients are zero once the reference's weights have these values.

    Zeros that are only added, such as a class token's, hide nothing and cost no second compare.
    """
    side = recorded.run.side
    kept = {name: StoredTensor(TensorLayout.of(t), t) for name, t in values.items()}
    perturbed = replace(side, weights={**side.weights, **kept})
    before = peers.attempt(lambda: _count_zero_gradients(recorded, side))
    after = peers.attempt(lambda: _count_zero_gradients(recorded, perturbed))
    return any(peers.gather(after < before))


class _ZeroCounter(OperatorMode):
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


def _holds_its_source(copy: WeightCopy, reference: FunctionalModule) -> bool:
    own = whole(copy.parameter.detach()).cpu()
    source = reference.state[copy.source].detach().cpu()
    return copy.cut is not None and torch.equal(own, copy.cut(source).to(own.dtype))


@contextmanager
def _holding(values: dict[str, Tensor], copies: list[WeightCopy]) -> Iterator[None]:
    """A context in which the user's own parameters hold `values`, so that wrappers see them too.

    Writing through `.data` leaves a graph that the user has built on them valid.
    """
    changed = {id(copy.parameter): copy for copy in copies if copy.source in values}.values()
    before = [(copy.parameter, copy.parameter.detach().clone()) for copy in changed]
    try:
        for copy in changed:
            assert copy.cut is not None
            own, part = copy.parameter, copy.cut(values[copy.source])
            own.data.copy_(TensorLayout.of(own).fill(part, own.device, own.dtype))
        yield
    finally:
        for parameter, original in before:
            parameter.data.copy_(original)


def _stays_hidden(recorded: RecordedReference, names: list[str], why: str, peers: PeerRanks) -> str:
    gradients = recorded.gradients().items()
    zero = peers.union({name: True for name, g in gradients if not elements(g.values()).any()})
    behind = f" The gradient of {listed(list(zero))} is zero, right or wrong." if zero else ""
    return f"What the zeros in {listed(names)} hide was not checked, since {why}.{behind}"


def _merged(own: Diagnosis, perturbed: Diagnosis, names: list[str]) -> Diagnosis:
    """The model's own diagnosis, with the faults and the gaps of the perturbed one."""
    calls = {(call.name, call.call): call for call in own.calls}
    for call in perturbed.calls:
        known = calls.get((call.name, call.call))
        if known and known.is_culprit:
            continue
        if call.is_culprit:
            call = replace(call, symptom=". ".join(filter(None, [call.symptom, _WAS_HIDDEN])))
        if call.is_culprit or (call in perturbed.missed and known not in own.missed):
            local_error = known.local_error if known else call.local_error
            calls[call.name, call.call] = replace(call, local_error=local_error)
    note = (
        f"The zeros in {listed(names)} would hide a fault behind them, so the models were also"
        " compared with the same random values there."
    )
    skipped = [reason for reason in perturbed.skipped if reason not in own.skipped]
    return replace(
        own,
        calls=list(calls.values()),
        notes=[*own.notes, note],
        skipped=own.skipped + [f"{reason} That is with the zeros perturbed." for reason in skipped],
        reproducers=perturbed.reproducers | own.reproducers,
    )
