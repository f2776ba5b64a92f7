"""Checks the optimizer on each of the candidate's parameters, from the same gradients.

One step from the real gradient finds an update that is lost or misplaced, as with a weight that is
not contiguous. Most of an optimizer's rule has no effect in the first step, so several more steps
are taken from made-up gradients. Each update is compared with the reference optimizer's in float64.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.accuracy.judge.calibration import Gap, calibrate, coarsest, unit_roundoff
from torchrig.features.accuracy.judge.jitter import measure_spreads
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import Results
from torchrig.features.accuracy.replay.rounding import WIDER, Jitter, noise
from torchrig.models.operator_recorder import OperatorRecorder
from torchrig.models.tensor_values import elements, whole

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]

# Each step's gradient size, relative to the real one. A moving average's beta shows only when the
# size changes, AMSGrad only when it falls far, and RAdam changes its rule at the sixth step.
_GRADIENT_SIZES = (1.0, 4.0, 0.5, 2.0, 1.0, 0.1, 0.01, 0.01)
_MOST_ELEMENTS = 2**14  # several steps are taken on a corner of the weight that is no larger
# Elements share this many sequences of gradients. If each had its own, some momentum would come
# within a rounding of zero, and Lion would take its sign.
_SEQUENCES = 256
# A kernel that computes the bias correction 1 - 0.999 ** step in float32 is off by this much.
_BIAS_CORRECTION_ERROR = 3e-5


def default_optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    if all(p.grad is not None and p.grad.is_sparse for p in parameters):
        return torch.optim.SparseAdam(parameters, lr=0.01)
    return torch.optim.Adam(parameters, lr=0.01)


@dataclass(frozen=True)
class OptimizerStepCheck:
    """Steps one parameter on the candidate and in float64, and compares the two updates.

    It takes one step from the real gradient. Given a `corner`, which is a small block cut from the
    weight, it takes several steps on that block instead, from made-up gradients.
    """

    name: str  # of the parameter
    gradient: StoredTensor  # the real one, as the reference computed it
    side: ModelSetup  # the candidate's
    reference_optimizer: MakeOptimizer
    candidate_optimizer: MakeOptimizer
    corner: Tensor | None = None

    def on_candidate(self) -> Tensor:
        """The candidate's update. A half-precision weight is stepped as a float32 master copy."""
        return self._update(
            self.candidate_optimizer, self.side.device, self._dtype, self._gradients
        )

    def in_float64(self) -> Tensor:
        return self._reference_update(self._gradients)

    def judge(self) -> tuple["OptimizerStepCheck", Gap]:
        """Check one step, and if that is right, several. Return the last check and its gap."""
        gap = self._measure_gap()
        if gap.is_fault:
            return self, gap
        try:
            several_steps = replace(self, corner=_corner(self._weight))
            if several_steps._runs_the_same_stock_code():
                return self, gap
            return several_steps, several_steps._measure_gap()
        except Exception:  # the optimizer needs the weight's own shape, as one with a mask does
            several_steps = replace(self, corner=self._weight)
            return several_steps, several_steps._measure_gap()

    def _measure_gap(self) -> Gap:
        """How far the candidate's update is from the reference's, and what rounding explains."""
        truth = self.in_float64()
        actual = self.on_candidate()
        size = float(truth.norm())
        distance = float(truth.sub_(actual.cpu()).norm())

        # Each step rounds the weight itself, which is usually far larger than its update.
        steps = len(self._gradients)
        limits = torch.finfo(self._dtype)
        weight_rounding = limits.eps * float(self._weight.to(self._dtype).norm())
        explained = unit_roundoff(self._dtype) * size + steps * weight_rounding + limits.tiny
        tensor = f"the update of {self.name}"
        if steps > 1:
            tensor += f" over {steps} steps"
            explained += _BIAS_CORRECTION_ERROR * size
        # A gradient that is not finite has been blamed on its own module already.
        if not math.isfinite(size):
            distance = explained = 0.0

        gap = Gap("optimizer", tensor, size=size, distance=distance, explained=explained)
        if gap.is_fault:
            self._allow_for_rounded_gradients(gap)
        return gap

    def _allow_for_rounded_gradients(self, gap: Gap) -> None:
        """Calibrate `gap` by how far jitter on the gradients moves the reference's update.

        The jitter is a rounding of the coarsest dtype that the reference's optimizer computes in,
        which for Muon is bfloat16.
        """
        dtypes = {self._dtype.to_real()}
        with OperatorRecorder(lambda call: dtypes.update(t.dtype for t in call.outputs)):
            truth = self.in_float64()
        dtype = coarsest(*(dtype for dtype in dtypes if dtype.is_floating_point))

        def rerun(jitter: Jitter) -> Results:
            gradients = []
            for step, gradient in enumerate(self._gradients):
                pattern = noise(gradient.shape, seed=2 * step + jitter.pair)
                gradients.append(gradient * (1 + jitter.sign * jitter.unit * pattern))
            return {gap.key: self._reference_update(gradients)}

        gap.explained += unit_roundoff(dtype) * gap.size
        calibrate([gap], measure_spreads(rerun, {gap.key: truth}, dtype))

    def _runs_the_same_stock_code(self) -> bool:
        """Whether both sides run one of torch's own optimizers alike, so their rules must agree."""
        if self.side.device.type != "cpu":
            return False
        parameter = nn.Parameter(self._weight.to("cpu", self._dtype, copy=True))
        parameter.grad = torch.zeros_like(parameter)
        if self.gradient.layout.form == str(torch.sparse_coo):
            parameter.grad = parameter.grad.to_sparse()

        reference = self.reference_optimizer([parameter])
        candidate = self.candidate_optimizer([parameter])
        is_stock = type(reference).__module__.startswith("torch.optim.")
        if type(reference) is not type(candidate) or not is_stock:
            return False
        # A fused kernel is compiled for each dtype, so float32's can be wrong alone.
        return _settings(reference) == _settings(candidate) and not reference.defaults.get("fused")

    @cached_property
    def _weight(self) -> Tensor:
        if self.corner is not None:
            return self.corner
        if self.name in self.side.weights:
            return self.side.weights[self.name].values()
        return whole(self.side.model.state[self.name].detach())

    @cached_property
    def _gradients(self) -> list[Tensor]:
        """The gradient of each step. Made-up ones have about the real gradient's RMS."""
        real = self.gradient.values()
        if self.corner is None:
            return [real]
        numbers = elements(real)
        rms = float(numbers.norm()) / math.sqrt(numbers.numel() or 1)
        size = rms or 1.0
        sequence_of_element = (noise(self._weight.shape, seed=0).abs() * _SEQUENCES).long()
        gradients = []
        for step, factor in enumerate(_GRADIENT_SIZES, start=1):
            values = size * factor * noise(torch.Size([_SEQUENCES]), seed=step)
            gradient = values[sequence_of_element].to(self._dtype)
            gradients.append(gradient.to_sparse(real.sparse_dim()) if real.is_sparse else gradient)
        return gradients

    @property
    def _dtype(self) -> torch.dtype:
        """The dtype in which the candidate's optimizer steps the weight: float32 or wider."""
        if self._weight.is_complex():
            return self._weight.dtype
        return torch.promote_types(self.side.cast(self._weight.dtype), torch.float32)

    def _reference_update(self, gradients: list[Tensor]) -> Tensor:
        wide = WIDER.get(self._dtype, self._dtype)
        return self._update(self.reference_optimizer, "cpu", wide, gradients)

    def _update(
        self, make: MakeOptimizer, device: object, dtype: torch.dtype, gradients: list[Tensor]
    ) -> Tensor:
        """Step a copy of the weight once for each gradient, and return how it has changed."""
        layout = TensorLayout.of(self._weight)
        before = self._weight.cpu().to(self._dtype)
        parameter = nn.Parameter(layout.fill(before, device, dtype))
        optimizer = None
        for gradient in gradients:
            parameter.grad = layout.fill(gradient, device, dtype)
            if optimizer is None:  # `make` may look at the gradient
                optimizer = make([parameter])
            optimizer.step()
        return parameter.detach().cpu().sub_(before)


def _corner(weight: Tensor) -> Tensor:
    """A contiguous copy of the start of each dimension, with at most _MOST_ELEMENTS elements."""
    shape = list(weight.shape)
    while math.prod(shape) > _MOST_ELEMENTS:
        longest = shape.index(max(shape))
        shape[longest] = math.ceil(shape[longest] / 2)
    return weight[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: repr(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
