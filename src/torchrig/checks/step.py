"""The step check: compares a training step's outputs, gradients and update with a reference.

The reference is the unsplit model on one device, with the same weights and the same batch. Each
tensor is judged on its own by its relative L2 error, so a fault in a small tensor cannot hide
behind the large ones. Every parallel strategy, and every control of one, is judged by
`StepReference.compare_step`. A control that is caught therefore shows that the check works.

A `kind` is one kind of result: outputs, input gradients, gradients or the update. A tensor's noise
is how far simulated rounding moves it from the reference, and its noise bound is that noise times
a margin. Noise matters only for a step that runs other kernels, as under autocast or torch.compile.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks import tensor_error
from torchrig.checks.rank_step import (
    GRADIENTS,
    INPUT_GRADIENTS,
    OUTPUTS,
    UPDATE,
    RankStep,
    StepResults,
    TrainerStep,
    join_chunks,
)
from torchrig.checks.rounding_noise import HalfRounding, jitter_weights
from torchrig.checks.tensor_error import Distance, TensorError, Tensors
from torchrig.hardware import devices
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.tensor_values import is_strided
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload

CHECK_NAMES = {
    OUTPUTS: "outputs match",
    INPUT_GRADIENTS: "input gradients match",
    GRADIENTS: "gradients match",
    UPDATE: "updated weights match",
}

_NOISE_TRIALS = 2  # steps with simulated rounding, from which the noise is measured
# Other kernels flip a few ReLUs, which moves a healthy ResNet's gradients by 1% in float32.
_OTHER_KERNELS_RTOL = 0.02
# A tensor is allowed twice its noise bound, up to this share of its norm, so that a doubled
# gradient fails. It is always allowed one noise bound: `too_noisy` lists where that is over 100%.
_MAX_ROUNDING_RTOL = 0.7
# The noise bound is this many times the measured noise. Under autocast, healthy convolutional
# networks were off by up to 1.3 times the measured noise.
_NOISE_MARGIN = 1.75
# Noise that is measured on few elements is itself uncertain, so `_FEW_SAMPLES / samples` is added
# to the margin. That is about Student's t at 99.9%, which is 31.6 for two samples.
_FEW_SAMPLES = 60
_RUN_TO_RUN_MARGIN = 4  # times the difference between two runs of the reference
_MAX_OPTIMIZER_RTOL = 0.1  # low enough that a skipped update, or one from a single shard, fails


@dataclass(frozen=True)
class Comparison:
    """One rank's error against the reference. An `error` from `worst_error` names its tensor."""

    name: str
    error: float
    tolerance: float
    labels: dict[str, Any] = field(default_factory=dict)


class StepReference:
    """The results of the unsplit model on one device, and how far a step may be from them.

    The reference takes the batch in `chunks` equal parts, as ranks or micro-batches do, so that
    BatchNorm sees the same samples. The update is that of `steps` optimizer steps. With `steps=0`
    there is no update to compare.
    """

    def __init__(
        self,
        work: Workload,
        device: torch.device,
        *,
        chunks: int = 1,
        autocast: torch.dtype | None = None,
        steps: int = 1,
        lr: float = 1.0,
        input_gradients: bool = False,
    ) -> None:
        self.work = work
        self.device = device
        self.chunks = chunks
        self.autocast = autocast
        self.steps = steps
        self.input_gradients = input_gradients
        # Each tensor's noise, by the dtype of the rounding, then by kind, and then by name.
        self._noise_by_dtype: dict[torch.dtype, dict[str, dict[str, float]]] = {}

        step = self._new_step()
        self._results_by_chunk = step.run_backward(input_gradients=input_gradients)
        self.results = _collect_results(step, self._results_by_chunk)

        # With Adam's usual eps, a gradient that is only noise moves its weight by a whole step
        # either way. With eps set to the gradients' RMS, the update is smooth in the gradient.
        gradient_rms = tensor_error.rms(self.results.get(GRADIENTS, {}).values())
        self.optimizer_options = {"lr": lr, "eps": gradient_rms}
        if steps:
            self.results[UPDATE] = step.run_update(self.optimizer_options, steps)

    def check(
        self,
        trainer: Trainer | RankStep,
        module: nn.Module | None = None,
        *,
        tolerance: float | None = None,
    ) -> list[Comparison]:
        """Take one step with `trainer`, and compare its outputs, its gradients and its update.

        `module` is the model inside a wrapper such as DDP. The step changes the trainer's weights
        and its optimizer's options.
        """
        step = self._as_step(trainer, module)
        return list(self.compare_step(step, list(self.results), tolerance=tolerance).values())

    def control(
        self,
        name: str,
        trainer: Trainer | RankStep,
        module: nn.Module | None = None,
        *,
        tolerance: float | None = None,
        kind: str = GRADIENTS,
    ) -> Comparison:
        """Check a `trainer` that is broken on purpose. Its fault must show in results of `kind`."""
        step = self._as_step(trainer, module)
        comparisons = self.compare_step(step, [kind], tolerance=tolerance)
        return replace(comparisons[kind], name=name)

    def compare_step(
        self, step: RankStep, kinds: Sequence[str], *, tolerance: float | None = None
    ) -> dict[str, Comparison]:
        """Run a rank's step, and compare each of these kinds of result with the reference's."""
        actual_results = self._run(step, update=UPDATE in kinds)
        expected_results = self._expected_results(step.chunk_indexes)

        comparisons = {}
        for kind in kinds:
            actual, expected = step.align(
                kind, actual_results.get(kind, {}), expected_results.get(kind, {})
            )
            if kind == OUTPUTS:
                if not expected:  # this rank has no output with a counterpart in the reference
                    continue
                actual, expected = _zero_shared_non_finite(actual, expected)
            comparisons[kind] = self.compare(
                CHECK_NAMES[kind],
                kind,
                {kind: dict(actual)},
                expected=expected,
                tolerance=tolerance,
            )
        return comparisons

    def run(self, trainer: Trainer, module: nn.Module | None = None) -> StepResults:
        """Return a step's results. This changes the trainer's weights and optimizer options."""
        return self._run(TrainerStep(trainer, module), update=True)

    def compare(
        self,
        name: str,
        kind: str,
        actual: StepResults,
        *,
        expected: Tensors | None = None,
        tolerance: float | None = None,
        rounding: torch.dtype | None = None,
    ) -> Comparison:
        """Compare each tensor of one kind, and return the one that uses most of its allowance.

        `expected` is a rank's part of the reference's tensors. `tolerance` replaces that of the
        dtype. `rounding` is for a step that runs other kernels, in that precision: each tensor is
        then also allowed a multiple of the noise that such rounding causes in that very tensor.
        """
        tensors = actual.get(kind, {})
        if expected is None:
            expected = self.results[kind]
        rtol = self.tolerance(kind, tolerance)

        comparisons = []
        for tensor_name, gap in tensor_error.distances(tensors, expected).items():
            scale = gap.scale  # the tensor's norm, with a floor for tiny tensors
            allowed = rtol * scale  # an L2 distance
            if rounding and math.isfinite(gap.distance):
                tensor = tensors[tensor_name]
                allowed += self._allowed_noise(kind, tensor_name, gap, tensor, rounding)
                if gap.norm > allowed:  # above the noise, so report the error over its own norm
                    scale = gap.norm
            error = TensorError(gap.distance / scale, tensor_name)
            comparisons.append(Comparison(name, error, allowed / scale))
        return max(comparisons, key=_share_of_allowance)

    def tolerance(self, kind: str, override: float | None = None) -> float:
        """The relative error allowed to a step that does the same arithmetic in another order."""
        allowed = override
        if allowed is None:
            allowed = tensor_error.tolerance(self.autocast or self.work.dtype)
        allowed += self._run_to_run_errors.get(kind, 0.0)
        if kind == UPDATE:
            allowed += self.steps * (self._optimizer_noise + self._storage_error)
        return allowed

    def too_noisy(self, rounding: torch.dtype) -> list[str]:
        """The gradients of ordinary size that would pass even if they were doubled."""
        gradients = self.results[GRADIENTS]
        names = []
        for name, gap in tensor_error.distances(gradients, gradients).items():
            if gap.norm != gap.scale:  # it is tiny beside the other gradients
                continue
            if self._allowed_noise(GRADIENTS, name, gap, gradients[name], rounding) > gap.norm:
                names.append(name)
        return names

    def _new_step(self) -> TrainerStep:
        chunks = self.work.copy(self.device).chunks(self.chunks)
        return TrainerStep(Trainer(chunks, self.device, self.autocast))

    def _as_step(self, trainer: Trainer | RankStep, module: nn.Module | None) -> RankStep:
        if isinstance(trainer, RankStep):
            return trainer
        return _UndescribedStep(trainer, module, self.work.chunks(self.chunks))

    def _run(self, step: RankStep, *, update: bool) -> StepResults:
        results = _collect_results(step, step.run_backward(input_gradients=self.input_gradients))
        if update:
            results[UPDATE] = step.run_update(self.optimizer_options, self.steps)
        return results

    def _expected_results(self, chunk_indexes: Sequence[int] | None) -> StepResults:
        """The reference's results, with the outputs and input gradients of only these chunks."""
        if chunk_indexes is None:
            return self.results
        return self.results | join_chunks([self._results_by_chunk[i] for i in chunk_indexes])

    def _allowed_noise(
        self, kind: str, name: str, gap: Distance, actual: Tensor, rounding: torch.dtype
    ) -> float:
        """The L2 distance by which other kernels in the precision `rounding` may move a tensor."""
        if rounding not in self._noise_by_dtype:
            self._noise_by_dtype[rounding] = self._measure_noise(rounding)
        noise = self._noise_by_dtype[rounding][kind].get(name, 0.0)

        cap = _MAX_ROUNDING_RTOL * gap.norm
        if kind == GRADIENTS and noise < cap and not actual.any():
            return 0.0  # the gradient is all zeros, and the reference's is more than noise

        samples = _NOISE_TRIALS * max(1, actual.numel())
        noise_bound = noise * (_NOISE_MARGIN + _FEW_SAMPLES / samples)
        rtol = tensor_error.tolerance(rounding)
        if kind != OUTPUTS:
            rtol = max(rtol, _OTHER_KERNELS_RTOL)

        if noise > gap.norm:  # the tensor is truly zero, or as good as zero in this precision
            return rtol * gap.scale + 2 * noise_bound
        capped = min(cap, rtol * gap.norm + 2 * noise_bound)
        return max(noise_bound, capped)

    def _measure_noise(self, rounding: torch.dtype) -> dict[str, dict[str, float]]:
        """Each tensor's largest distance from the reference, over steps with simulated rounding."""
        noise: dict[str, dict[str, float]] = defaultdict(dict)
        for trial in range(_NOISE_TRIALS):
            for kind, tensors in self._run_with_rounding(rounding, seed=trial).items():
                for name in tensors.keys() & self.results[kind].keys():
                    distance = float((tensors[name].double() - self.results[kind][name]).norm())
                    if math.isfinite(distance):
                        noise[kind][name] = max(distance, noise[kind].get(name, 0.0))
        return noise

    def _run_with_rounding(self, rounding: torch.dtype, seed: int) -> StepResults:
        step = self._new_step()
        jitter_weights(step.module, rounding, seed)
        is_half_precision = rounding.itemsize <= 2
        with HalfRounding(rounding) if is_half_precision else nullcontext():
            results = _collect_results(step, step.run_backward())
        if self.steps:
            results[UPDATE] = step.run_update(self.optimizer_options, self.steps)
        return results

    @cached_property
    def _run_to_run_errors(self) -> dict[str, float]:
        """By kind, the relative error that is allowed since the device does not repeat its results.

        Many of a GPU's backward kernels add in whichever order their threads arrive.
        """
        if devices.runs_on_cpu(self.device):
            return {}
        errors = {}
        for kind, tensors in self._run(self._new_step(), update=bool(self.steps)).items():
            actual, expected = _zero_shared_non_finite(tensors, self.results[kind])
            error = tensor_error.worst_error(actual, expected)
            errors[kind] = min(_RUN_TO_RUN_MARGIN * error, _OTHER_KERNELS_RTOL)
        return errors

    @cached_property
    def _optimizer_noise(self) -> float:
        """The relative error that the optimizer adds to the error of its gradients.

        Adam with a large `eps` adds nothing. Lion takes signs and Muon works in bfloat16, so any
        other is given three times its response to gradients that are jittered by rounding.
        """
        if self.work.optimizer == OptimizerChoice():  # the default, which is Adam
            return 0.0

        step = self._new_step()
        step.run_backward()
        generator = torch.Generator().manual_seed(0)
        for weight in step.module.parameters():
            if weight.grad is not None:
                size = tensor_error.tolerance(weight.dtype) * tensor_error.rms([weight.grad])
                weight.grad += size * torch.randn(weight.shape, generator=generator).to(weight.grad)

        update = step.run_update(self.optimizer_options, self.steps)
        response = tensor_error.worst_error(update, self.results[UPDATE])
        return min(_MAX_OPTIMIZER_RTOL, 3 * response)

    @cached_property
    def _storage_error(self) -> float:
        """The relative error of an update from being rounded to the last digit of its weight."""
        weight_rms = tensor_error.rms(weight.detach() for weight in self.work.module.parameters())
        update_rms = tensor_error.rms(self.results[UPDATE].values())
        return torch.finfo(self.work.dtype).eps * max(1.0, weight_rms) / update_rms


class _UndescribedStep(TrainerStep):
    """The step of a user's trainer, which does not say what part of the batch it has.

    Its chunks are recognised among the reference's by their inputs. If they are not found, or if
    the outputs are sharded, the outputs have no counterpart and are not compared.
    """

    def __init__(
        self, trainer: Trainer, module: nn.Module | None, reference_chunks: Sequence[Workload]
    ) -> None:
        super().__init__(trainer, module, _find_chunks(trainer.chunks, reference_chunks))

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        if kind != OUTPUTS:
            return actual, expected
        if self.chunk_indexes is None or _shapes(actual) != _shapes(expected):
            return {}, {}
        return actual, expected


def _find_chunks(chunks: Sequence[Workload], among: Sequence[Workload]) -> list[int] | None:
    """Each chunk's index in `among`, or None if one of them is not there."""
    indexes = []
    for chunk in chunks:
        matches = [index for index, other in enumerate(among) if _have_same_inputs(chunk, other)]
        if not matches:
            return None
        indexes.append(matches[0])
    return indexes


def _have_same_inputs(first: Workload, second: Workload) -> bool:
    if not first.tensors or first.tensors.keys() != second.tensors.keys():
        return False
    for name, tensor in first.tensors.items():
        other = second.tensors[name]
        are_plain = all(type(side) is Tensor and is_strided(side) for side in (tensor, other))
        if not are_plain or not torch.equal(tensor, other.to(tensor)):
            return False
    return True


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _collect_results(step: RankStep, results_by_chunk: list[StepResults]) -> StepResults:
    """The results of the backward pass that `step` has just run."""
    results = join_chunks(results_by_chunk)
    gradients = step.read_gradients()
    if gradients:
        results[GRADIENTS] = gradients
    return results


def _zero_shared_non_finite(actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
    """Set to zero each element that is the same infinity, or NaN, on both sides.

    A healthy model may mask its logits with -inf, which would make their distance NaN.
    """
    actual = dict(actual)
    expected = dict(expected)
    for name in actual.keys() & expected.keys():
        ours, theirs = actual[name], expected[name]
        if not is_strided(theirs) or ours.shape != theirs.shape or theirs.isfinite().all():
            continue
        shared = (theirs.isinf() & (ours == theirs)) | (theirs.isnan() & ours.isnan())
        actual[name] = ours.masked_fill(shared, 0)
        expected[name] = theirs.masked_fill(shared, 0)
    return actual, expected


def _share_of_allowance(comparison: Comparison) -> float:
    return comparison.error / (comparison.tolerance or 1e-300)
