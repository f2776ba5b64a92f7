"""A pass in which the candidate replays each rank's batch, and the reference all of them joined."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.calibration import ExpectedResults
from torchrig.features.accuracy.judge.passes import JudgedCase
from torchrig.features.accuracy.record.run import Key, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay import rounding
from torchrig.features.accuracy.replay.case import (
    GRADIENT,
    CallPair,
    ReplayCase,
    Results,
    typical_gradient,
)
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun
from torchrig.features.accuracy.sharded.joined_batch import (
    JoinedReference,
    Share,
    own_stored_gradient,
)
from torchrig.features.accuracy.sharded.lockstep import LockstepPass
from torchrig.features.accuracy.sharded.lockstep_calibration import Select
from torchrig.features.accuracy.sharded.weight_gradients import ResultKey, mean_over_ranks
from torchrig.models.tensor_values import elements, is_inexact, is_strided, shape_of


class JoinedPass(LockstepPass):
    reference: JoinedReference

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        stubs = [self._own_pair(stub) for stub in case.stubs]
        return super().judge_case(replace(case, pair=self._own_pair(case.pair), stubs=stubs))

    def truth(self, case: ReplayCase) -> ExpectedResults:
        stubs = [self._joined_pair(stub) for stub in case.stubs]
        return super().truth(replace(case, pair=self._joined_pair(case.pair), stubs=stubs))

    def comparable(self, actual: Results, truth: Results) -> tuple[Results, Select]:
        """Expect this rank's share of each tensor that has the batch in it."""
        by_rank = self.peers.gather({key: shape_of(tensor) for key, tensor in actual.items()})
        shares = {}
        for key, tensor in truth.items():
            if self._is_activation(key) and is_strided(tensor):
                shapes = [each.get(key) for each in by_rank]
                shares[key] = self.reference.batch.share(tensor.shape, shapes)
        actual, select_weights = super().comparable(self._with_means(actual, shares), truth)
        return actual, lambda results: select_weights(self._own_results(results, shares))

    def run_whole(self, run: RealRun, *args: Any) -> RealResults:
        reference, root = self.reference, self.calls["", 0]
        shares = {("forward", path): self._root_share(path) for path in root.outputs}
        shares |= {("backward", GRADIENT + path): self._root_share(path) for path in root.inputs}
        if run.side is self.side:
            real = super().run_whole(run, *args)
            return replace(real, results=self._with_means(real.results, shares))

        def loss(output: Any) -> Tensor:
            return run.loss(reference.batch.own_output(output, lambda at, _: self._root_share(at)))

        real = replace(run, loss=loss, prepare_inputs=reference.batch.join_alike)(*args)
        return replace(real, results=self._own_results(real.results, shares))

    def own_part(self, direction: str, call: Key, path: str, values: Tensor) -> Tensor | None:
        if share := self.reference.shares.get((call, path)):
            return share.of(values)
        return None if _is_compared_as_mean(direction, values) else values

    def may_be_terms(self, suspects: list[Key]) -> bool:
        """A rank's own loss may be right once its parent has weighted it by its samples."""
        outputs = [kept for key in suspects for kept in self.calls[key].outputs.values()]
        has_a_loss = any(kept.layout.shape.numel() == 1 for kept in outputs)
        return has_a_loss or super().may_be_terms(suspects)

    def _root_share(self, path: str) -> Share | None:
        return self.reference.shares.get((("", 0), path))

    def _is_activation(self, key: ResultKey) -> bool:
        weights = self.reference.run.side.model.state
        return key[0] != "buffer" and key[1].removeprefix(GRADIENT) not in weights

    def _with_means(self, actual: Results, shares: dict[ResultKey, Share | None]) -> Results:
        keys = [
            key
            for key, share in shares.items()
            if not share and key in actual and _is_compared_as_mean(key[0], actual[key])
        ]
        return actual | mean_over_ranks(actual, keys, self.peers)

    def _own_results(self, joined: Results, shares: dict[ResultKey, Share | None]) -> Results:
        own = dict(joined)
        for key, tensor in joined.items():
            share = shares.get(key)
            if key[0] == "backward":
                own[key] = self.reference.batch.own_gradient(tensor, share)
            elif share:
                own[key] = share.of(tensor)
        return own

    def _own_pair(self, pair: CallPair) -> CallPair:
        """The call as the candidate replays it, with its share of the joined call's gradients."""
        key, shares = pair.reference.key, self.reference.shares
        gradients = {
            path: own_stored_gradient(kept, self.reference.batch, shares.get((key, path)))
            for path, kept in self._joined_call(pair).gradients.items()
        }
        own = replace(pair.reference, gradients=gradients, twice_differentiated=False)
        if own.settings != pair.candidate.settings:  # such as the batch size
            own = replace(own, arguments=None)
        return CallPair(own, pair.candidate)

    def _joined_pair(self, pair: CallPair) -> CallPair:
        """The call as the reference replays it, in the dtypes that the candidate has."""
        call, shares = self._joined_call(pair), self.reference.shares
        tensors = call.inputs | call.outputs

        def joined(layouts: dict[str, TensorLayout]) -> dict[str, TensorLayout]:
            return layouts | {
                path: replace(layout, shape=tensors[path].layout.shape, stride=(), offset=0)
                for path, layout in layouts.items()
                if (call.key, path) in shares
            }

        theirs = pair.candidate
        inputs, outputs = joined(theirs.inputs), joined(theirs.outputs)
        return CallPair(call, replace(theirs, inputs=inputs, outputs=outputs, gradients={}))

    def _joined_call(self, pair: CallPair) -> RecordedCall:
        """The reference's call, with a gradient for every tensor that a replay may need one for.

        Left to themselves, replays would draw noise by shape, and the two sides' shapes differ. For
        the same reason, second derivatives are checked only through the call that takes them.
        """
        call = self.reference.joined_calls[pair.reference.key]
        size = typical_gradient(call) or self.reference.usual_gradient
        layouts, gradients = pair.candidate.inputs | pair.candidate.outputs, {}
        for path, kept in (call.inputs | call.outputs).items():
            recorded = call.gradients.get(path)
            if recorded and elements(recorded.values()).isfinite().all():
                gradients[path] = recorded
            elif path in layouts and is_inexact(kept.layout.dtype):
                layout = replace(kept.layout, stride=(), offset=0, on_cpu=layouts[path].on_cpu)
                gradients[path] = _noise(layout, size, zlib.crc32(f"{call.key}{path}".encode()))
        return replace(call, gradients=gradients, twice_differentiated=False)


def _is_compared_as_mean(direction: str, tensor: Tensor) -> bool:
    """Whether only the ranks' mean must be right, for a tensor with no batch in it.

    That is so for a gradient, and for a single number, which may be each rank's own loss.
    """
    return is_inexact(tensor.dtype) and (direction == "backward" or tensor.numel() == 1)


def _noise(layout: TensorLayout, size: float, seed: int) -> StoredTensor:
    dtype = torch.promote_types(layout.dtype, torch.float32)
    return StoredTensor(layout, lambda: (size * rounding.noise(layout.shape, seed)).to(dtype))
