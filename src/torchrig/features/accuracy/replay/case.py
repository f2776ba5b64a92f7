"""Describes one recorded call that is to be run alone, and names the results of such a replay.

A replay replaces the call's children by stubs that return their recorded outputs. What is left is
the module's own code, so a residual add is blamed on the block that does it. Values come from the
reference's run, which no fault has touched. Dtypes, strides and offsets come from the candidate's
run, since some faults depend on them. runner.py runs the replay.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.end_to_end import MASK
from torchrig.features.accuracy.record.run import Key, ModelSetup, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import elements, is_strided
from torchrig.torch_internals import dynamo

# A direction (forward, backward or buffer), and the tensor's name as a verdict prints it.
ResultKey = tuple[str, str]
Results = dict[ResultKey, Tensor]
GRADIENT = "the gradient of "
ROOT: Key = ("", 0)  # the call of the model itself
CPU = torch.device("cpu")


def gradient_key(name: str) -> ResultKey:
    return "backward", GRADIENT + name


def possessive(call: Key) -> str:
    """The start of the names of a call's tensors in its parent's results, as in "norm's "."""
    name, number = call
    return f"{name} (call {number + 1})'s " if number else f"{name}'s "


@dataclass(frozen=True)
class CallPair:
    """One module call, as recorded on the reference and on the candidate."""

    reference: RecordedCall
    candidate: RecordedCall

    @property
    def key(self) -> Key:
        return self.reference.key

    @property
    def name(self) -> str:
        name, _ = self.key
        return name

    @property
    def unshared_outputs(self) -> set[str]:
        """The outputs that the two sides do not have in common.

        Either only one side gives them, such as attention weights, or they are of another kind on
        each side, such as a mask that is boolean on one and float on the other.

        A replay leaves them out. No stub can replace such a call, so if anything does use them, the
        replay of its parent shows that.
        """
        if self.key == ROOT:
            return set()
        reference = self.reference.outputs
        candidate = self.candidate.outputs
        unshared = reference.keys() ^ candidate.keys()
        for path in reference.keys() & candidate.keys():
            layout = reference[path].layout
            if layout.kind != candidate[path].kind and not layout.requires_grad:
                unshared.add(path)
        return unshared


@dataclass(frozen=True)
class ReplayCase:
    """One call to replay, on the candidate, on the reference or in float64."""

    pair: CallPair
    stubs: list[CallPair]  # the calls within it that are replaced, in order
    reference: FunctionalModule
    side: ModelSetup  # the candidate's
    # The faulty calls within it, in whose place the candidate's replay runs the reference's code.
    culprits: list[CallPair] = field(default_factory=list)
    compilation: dynamo.Compilation | None = None
    keep_all: bool = False  # dropout drops nothing
    widest: torch.dtype = torch.float64  # float32 for code that has no float64 form
    usual_gradient: float = 1.0  # a size for noise, if the call has no gradient of its own
    # The two sides called its children differently, as when rounding sends a token to another
    # expert. Measuring what rounding explains then takes more trials.
    may_flip: bool = False
    # Whether a float64 replay starts from this weight or input as the candidate has rounded it.
    rounds: Callable[[str], bool] = lambda _: True

    def recorded_outputs(self) -> dict[str, StoredTensor]:
        """The tensors that the call made in the reference's own run, where nothing was cast."""
        outputs = dict(self.pair.reference.outputs)
        for stub in self.stubs:
            for path, stored in stub.reference.inputs.items():
                outputs[possessive(stub.key) + path] = stored
        return outputs

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype that takes the place of `dtype` in a float64 replay."""
        if dtype.is_complex:
            return self.widest.to_complex()
        return self.widest if dtype.is_floating_point else dtype

    def passes_on(self, child: CallPair, path: str) -> bool:
        """Whether on both sides the input `path` of `child` is another stub's output, untouched."""
        source = child.reference.sources.get(path)
        if not source or source != child.candidate.sources.get(path):
            return False
        source_call, _ = source
        return any(stub.key == source_call for stub in self.stubs)

    def narrowest_dtype(self, name: str, weight: Tensor) -> torch.dtype:
        """The narrowest dtype that the candidate's copy of this weight has been through."""
        stored = self.side.model.state.get(name, weight).dtype
        if not stored.is_floating_point:
            stored = weight.dtype
        return min(stored, self.side.cast(stored), key=lambda dtype: dtype.itemsize)


def round_input(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `values` to `dtype`. Mask values are clamped, and an overflow raises CannotCheck."""
    rounded = values.to(dtype)
    if not dtype.is_floating_point or elements(rounded).isfinite().all():
        return rounded
    if elements(values).isnan().any():
        raise CannotCheck("its input already holds NaN")

    if is_strided(values):
        limit = torch.finfo(dtype).max
        is_mask = values.isfinite() & (values.abs() > MASK)
        rounded = torch.where(is_mask, rounded.clamp(-limit, limit), rounded)
    before = elements(values)
    after = elements(rounded)
    if (after.isinf() & before.isfinite()).any() or (before == torch.inf).any():
        raise CannotCheck("its input has already overflowed")
    return rounded
