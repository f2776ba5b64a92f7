"""A pass in which the candidate replays each rank's batch, and the reference all of them joined.

This judges a candidate that mixes its ranks' batches on purpose, as SyncBatchNorm does. A tensor
that has the batch in it must equal this rank's share of the reference's. For a gradient or a loss
with no batch in it, only the mean over the ranks must be right.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.call_verdict import ExpectedResults
from torchrig.features.accuracy.judge.passes import JudgedCase
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import (
    GRADIENT,
    ROOT,
    CallPair,
    ReplayCase,
    ResultKey,
    Results,
    gradient_key,
)
from torchrig.features.accuracy.replay.gradients import typical_gradient
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun
from torchrig.features.accuracy.replay.rounding import named_noise
from torchrig.features.accuracy.sharded.joined_batch import (
    JoinedReference,
    Share,
    own_stored_gradient,
)
from torchrig.features.accuracy.sharded.lockstep import LockstepPass, TakeShare
from torchrig.features.accuracy.sharded.weight_gradients import mean_over_ranks
from torchrig.models.tensor_values import elements, is_inexact, is_strided, shape_of

Shares = dict[ResultKey, Share | None]  # None for a result with no batch in it


class JoinedPass(LockstepPass):
    """A LockstepPass in which the two sides replay each call on batches of different sizes.

    The candidate replays this rank's batch (`_own_pair`), and the reference replays the joined
    batch (`_joined_pair`). The reference's results are then cut to this rank's share.
    """

    reference: JoinedReference

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        stubs = [self._own_pair(stub) for stub in case.stubs]
        return super().judge_case(replace(case, pair=self._own_pair(case.pair), stubs=stubs))

    def expected_results(self, case: ReplayCase) -> ExpectedResults:
        stubs = [self._joined_pair(stub) for stub in case.stubs]
        joined_case = replace(case, pair=self._joined_pair(case.pair), stubs=stubs)
        return super().expected_results(joined_case)

    def comparable(self, actual: Results, truth: Results) -> tuple[Results, TakeShare]:
        """Expect this rank's share of each tensor that has the batch in it."""
        shapes_by_rank = self.peers.gather({key: shape_of(t) for key, t in actual.items()})
        shares: Shares = {}
        for key, joined in truth.items():
            if self._is_activation(key) and is_strided(joined):
                shapes = [rank_shapes.get(key) for rank_shapes in shapes_by_rank]
                shares[key] = self.reference.batch.share(joined.shape, shapes)

        averaged = self._average_unbatched(actual, shares)
        averaged, take_weights_share = super().comparable(averaged, truth)
        return averaged, lambda results: take_weights_share(self._own_results(results, shares))

    def run_whole(self, run: RealRun, **options: Any) -> RealResults:
        """Run the candidate on this rank's batch, or the reference on the joined batch.

        In both cases the results have this rank's shapes, so that they can be compared.
        """
        root = self.calls[ROOT]
        shares: Shares = {("forward", path): self._root_share(path) for path in root.outputs}
        shares |= {gradient_key(path): self._root_share(path) for path in root.inputs}
        is_candidate = run.side is self.side
        if is_candidate:
            real = super().run_whole(run, **options)
            return replace(real, results=self._average_unbatched(real.results, shares))

        batch = self.reference.batch

        def joined_loss(output: Any) -> Tensor:
            return run.loss(batch.own_output(output, lambda path, _: self._root_share(path)))

        joined_run = replace(run, loss=joined_loss, prepare_inputs=batch.join_alike)
        real = joined_run(**options)
        return replace(real, results=self._own_results(real.results, shares))

    def own_part(self, direction: str, call: Key, path: str, values: Tensor) -> Tensor | None:
        """Return this rank's part of a joined tensor, or None if only the ranks' mean counts."""
        share = self.reference.shares.get((call, path))
        if share:
            return share.of(values)
        return None if _is_compared_as_mean(direction, values) else values

    def may_be_terms(self, suspects: list[Key]) -> bool:
        """Also allow for a suspect that returns a single number, which may be this rank's loss.

        Such a loss may be right once the parent module has weighted it by the rank's samples.
        """
        for key in suspects:
            if any(output.layout.shape.numel() == 1 for output in self.calls[key].outputs.values()):
                return True
        return super().may_be_terms(suspects)

    def _root_share(self, path: str) -> Share | None:
        return self.reference.shares.get((ROOT, path))

    def _is_activation(self, key: ResultKey) -> bool:
        direction, name = key
        is_weight = name.removeprefix(GRADIENT) in self.reference.model.state
        return direction != "buffer" and not is_weight

    def _average_unbatched(self, actual: Results, shares: Shares) -> Results:
        """Put the ranks' mean in place of each result of which only the mean must be right."""
        keys = []
        for key, share in shares.items():
            direction, _ = key
            if not share and key in actual and _is_compared_as_mean(direction, actual[key]):
                keys.append(key)
        return actual | mean_over_ranks(actual, keys, self.peers)

    def _own_results(self, joined: Results, shares: Shares) -> Results:
        """This rank's share of the reference's results on the joined batch."""
        results = dict(joined)
        for key, tensor in joined.items():
            direction, _ = key
            share = shares.get(key)
            if direction == "backward":
                results[key] = self.reference.batch.own_gradient(tensor, share)
            elif share:
                results[key] = share.of(tensor)
        return results

    def _own_pair(self, pair: CallPair) -> CallPair:
        """The call as the candidate replays it, with its share of the joined call's gradients."""
        gradients = {}
        for path, joined in self._joined_call(pair).gradients.items():
            share = self.reference.shares.get((pair.key, path))
            gradients[path] = own_stored_gradient(joined, self.reference.batch, share)

        call = replace(pair.reference, gradients=gradients, twice_differentiated=False)
        if call.settings != pair.candidate.settings:  # such as the batch size
            call = replace(call, arguments=None)  # so that the candidate's own are used
        return CallPair(call, pair.candidate)

    def _joined_pair(self, pair: CallPair) -> CallPair:
        """The call as the reference replays it, in the dtypes that the candidate has."""
        call = self._joined_call(pair)
        joined_tensors = call.inputs | call.outputs

        def grow_to_joined_shapes(layouts: dict[str, TensorLayout]) -> dict[str, TensorLayout]:
            grown = dict(layouts)
            for path, layout in layouts.items():
                if (call.key, path) in self.reference.shares:
                    shape = joined_tensors[path].layout.shape
                    grown[path] = replace(layout, shape=shape, stride=(), offset=0)
            return grown

        candidate = replace(
            pair.candidate,
            inputs=grow_to_joined_shapes(pair.candidate.inputs),
            outputs=grow_to_joined_shapes(pair.candidate.outputs),
            gradients={},
        )
        return CallPair(call, candidate)

    def _joined_call(self, pair: CallPair) -> RecordedCall:
        """The reference's call, with a gradient for every tensor that a replay may need one for.

        Where a gradient is missing, a replay would draw noise of the tensor's shape. The two sides'
        shapes differ, so their noise would differ too. So the noise is drawn here, for the joined
        shape. For the same reason, second derivatives are checked only through the call that takes
        them.
        """
        call = self.reference.joined_calls[pair.key]
        size = typical_gradient(call) or self.reference.usual_gradient
        layouts = pair.candidate.inputs | pair.candidate.outputs
        gradients = {}
        for path, stored in (call.inputs | call.outputs).items():
            recorded = call.gradients.get(path)
            if recorded and elements(recorded.values()).isfinite().all():
                gradients[path] = recorded
            elif path in layouts and is_inexact(stored.layout.dtype):
                layout = replace(stored.layout, stride=(), offset=0, on_cpu=layouts[path].on_cpu)
                gradients[path] = _noise_gradient(layout, size, name=f"{call.key}{path}")
        return replace(call, gradients=gradients, twice_differentiated=False)


def _is_compared_as_mean(direction: str, tensor: Tensor) -> bool:
    """Whether only the ranks' mean must be right, for a tensor with no batch in it.

    That is so for a gradient, and for a single number, which may be each rank's own loss.
    """
    return is_inexact(tensor.dtype) and (direction == "backward" or tensor.numel() == 1)


def _noise_gradient(layout: TensorLayout, size: float, name: str) -> StoredTensor:
    dtype = torch.promote_types(layout.dtype, torch.float32)
    return StoredTensor(layout, lambda: (size * named_noise(layout.shape, name)).to(dtype))
