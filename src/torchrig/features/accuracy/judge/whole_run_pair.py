"""Makes real, whole runs of the candidate and of the reference, and measures their differences.

A *real* run has no hooks between its modules, unlike the *recorded* run from which calls are
replayed. A *gap* is one result's distance from the reference's. *Jitter* is noise of the size of a
rounding, and a *spread* is how far it moves a result.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchrig.checks import tensor_error
from torchrig.core.errors import RigError, describe_error
from torchrig.features.accuracy.judge.calibration import (
    ALARM,
    MISSING,
    Distances,
    Gap,
    coarsest,
    is_half,
    measure_gap,
)
from torchrig.features.accuracy.judge.jitter import TRIALS_FOR_FLIPS, measure_spreads
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import (
    CPU,
    GRADIENT,
    ROOT,
    ResultKey,
    Results,
    gradient_key,
)
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun, RunMode
from torchrig.features.accuracy.replay.rounding import Float64Mode, Jitter
from torchrig.models.tensor_values import elements, is_strided


class RunFails(CannotCheck):
    """A whole run raised an error. The message gives its type and first line."""


@dataclass
class WholeRunPair:
    """The candidate's and the reference's whole run, in one precision and one mode.

    Most of its members call collectives under a rank group, so all ranks must use them together.
    """

    pass_: PrecisionPass
    mode: RunMode

    @cached_property
    def candidate(self) -> RealRun:
        pass_ = self.pass_
        recorded = pass_.reference
        return RealRun(pass_.side, recorded.inputs, recorded.loss, self.mode, pass_.compilation)

    @property
    def eager_candidate(self) -> RealRun:
        return replace(self.candidate, compilation=None)

    @cached_property
    def reference(self) -> RealRun:
        """The reference on the CPU, with its weights rounded as the candidate stores them."""
        setup = self.pass_.reference.run.side
        weights = {}
        for name, dtype in self.rounded_weights.items():
            weight = setup.model.state[name].detach()
            weights[name] = StoredTensor(TensorLayout.of(weight), partial(weight.to, CPU, dtype))
        setup = replace(setup, device=CPU, loss_scale=self.pass_.side.loss_scale, weights=weights)
        return replace(self.eager_candidate, side=setup)

    @cached_property
    def rounded_weights(self) -> dict[str, torch.dtype]:
        """The dtypes of weights that the candidate stores more coarsely than this pass computes."""
        pass_ = self.pass_
        reference_state = pass_.reference.model.state
        dtypes = {}
        for name, weight in pass_.side.model.state.items():
            if name not in reference_state or not weight.is_floating_point():
                continue
            # A saved reference runs on the candidate's own module, so `reference_state` does not
            # show the dtypes that were saved.
            may_differ = pass_.reference.saved or weight.dtype != reference_state[name].dtype
            if may_differ and weight.itemsize < pass_.dtype.itemsize:
                dtypes[name] = weight.dtype
        return pass_.peers.union(dtypes)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype that any call may round to."""
        dtype = self.pass_.coarsest_dtype(self.pass_.calls.values())
        if self.pass_.reference.saved:  # its results cannot be made again from rounded weights
            return coarsest(dtype, *self.rounded_weights.values())
        return dtype

    def run(self, real_run: RealRun, **options: Any) -> RealResults:
        """Make a run on every rank. If it fails on any, raise the same error on all."""

        def run_here() -> RealResults:
            try:
                return self.pass_.run_whole(real_run, **options)
            except RigError:
                raise
            except (torch.OutOfMemoryError, MemoryError):
                raise CannotCheck("it runs out of memory") from None
            except Exception as error:
                raise RunFails(describe_error(error)) from None

        return self.pass_.peers.attempt(run_here)

    @cached_property
    def truth(self) -> RealResults:
        """The results of the reference's real run."""
        try:
            return self.run(self.reference)
        except RunFails as error:
            raise CannotCheck(f"the reference raises {error}") from None

    def recorded_results(self) -> Results:
        """This rank's share of the results of the reference's recorded run."""
        pass_ = self.pass_
        loss_scale = pass_.side.loss_scale
        outputs = pass_.calls[ROOT].outputs
        results = {("forward", path): stored.values() for path, stored in outputs.items()}
        for (kind, name), stored in pass_.reference.keeper.state.items():
            if kind == "buffer":
                results["buffer", name] = stored.values()
            elif self.mode.grad_enabled:
                values = stored.values()
                results[gradient_key(name)] = values if loss_scale == 1 else values * loss_scale
        return pass_.own_share(results)

    def measure_gaps(self, actual: Results, expected: Results) -> list[Gap]:
        """Return a gap for each result that differs from the expected one.

        Each gap's `explained` is a cheap bound, which takes no further run: a fixed tolerance, plus
        what rounding explained in the replays of single calls.
        """
        gaps = [self._measure_gap(key, actual.get(key), truth) for key, truth in expected.items()]
        return [gap for gap in gaps if gap]

    def _measure_gap(self, key: ResultKey, actual: Tensor | None, truth: Tensor) -> Gap | None:
        """Return None for a result that is exactly right, or that is not to be compared."""
        pass_ = self.pass_
        direction, tensor_name = key
        is_missing = False
        if actual is None and direction == "backward":
            name = tensor_name.removeprefix(GRADIENT)
            weight = pass_.side.model.state.get(name)
            if weight is None or not weight.requires_grad:
                return None  # a weight that only one side has, or trains, has been reported already
            actual = _zeros_like(truth)
            # In half precision, a flipped route may leave an expert with no token and no call. Its
            # gradient then counts as zero, and not as missing.
            module, _, _ = name.rpartition(".")
            is_called = (module, 0) in pass_.run.calls
            is_missing = is_called or not is_half(self.dtype)
        if direction != "forward" and (actual is None or actual.shape != truth.shape):
            return None
        if actual is not None and _is_equal(actual, truth):
            return None

        gap = measure_gap(key, actual, truth, self.dtype)
        if math.isnan(gap.size) or not elements(truth).isfinite().any():
            return None
        if gap.explained:  # it is 0 for integers, which must be exact, and for a gap with trouble
            gap.explained += tensor_error.tolerance(self.dtype) / ALARM * gap.size
            gap.explained += pass_.explained.get(key, 0.0)
        if is_missing:
            gap.trouble = MISSING
        return gap

    def spreads(self, truth: Results, gaps: list[Gap]) -> Iterator[Distances]:
        """Yield, for each trial, how far jitter moves the results in `truth`.

        `gaps` holds every result in which the candidate differs. It shows whether the forward pass
        needs jitter, or only the backward pass.
        """
        pass_ = self.pass_
        if pass_.reference.saved:
            # Half precision can flip a ReLU or a route, and four saved trials are too few for that.
            if is_half(self.dtype):
                return iter(())
            saved_root = pass_.reference.saved(pass_.make_case(ROOT, stubs=[]))
            return saved_root.spreads(self.dtype, truth)

        dtypes = {self.dtype, *(tensor.dtype for tensor in pass_.reference.model.state.values())}
        widest = torch.float64 if torch.float64 in dtypes else torch.float32
        # If the forward pass is the reference's to the last bit, no ReLU or route has flipped.
        forward_differs = pass_.on_any_rank(
            bool(pass_.compilation)
            or self.mode != RunMode()
            or any(gap.direction != "backward" for gap in gaps)
            or any(row.maximum != 0 for row in pass_.comparer.rows if row.kind == "output")
        )

        def rerun(jitter: Jitter) -> Results:
            mode = Float64Mode(widest, jitter)
            forward_mode = mode if forward_differs else None
            moved = self.run(self.reference, forward_mode=forward_mode, backward_mode=mode)
            results = pass_.own_share(moved.results)
            for key, tensor in truth.items():
                direction, _ = key
                if direction == "backward" and key not in results:  # its expert got no token
                    results[key] = _zeros_like(tensor)
            return results

        return measure_spreads(
            rerun, truth, self.dtype, trials=TRIALS_FOR_FLIPS, failures=(RunFails,)
        )


def _zeros_like(tensor: Tensor) -> Tensor:
    """Zeros that take no memory."""
    return torch.zeros(()).expand(tensor.shape)


def _is_equal(one: Tensor, other: Tensor) -> bool:
    """A quick test for exact equality, which is False for all but dense tensors of one dtype.

    It is False for one-byte dtypes too. The caller then measures the gap.
    """
    is_alike = is_strided(one) and is_strided(other) and one.dtype == other.dtype
    return is_alike and one.itemsize > 1 and torch.equal(one.cpu(), other.cpu())
