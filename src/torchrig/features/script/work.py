"""Counts one rank's FLOPs, samples and tokens in a step of a running script."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchrig.features.script.names import BACKWARD, DATA, OPTIMIZER
from torchrig.features.script.phases import PhaseTracker
from torchrig.hardware import devices
from torchrig.models import flop_counter
from torchrig.models.batch import candidate_dims
from torchrig.models.batch_probe import ForwardRun, token_lookups
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import dtype_name, is_strided
from torchrig.torch_internals import dispatch


class WorkCounter:
    """A micro-batch is the input of the first module that runs with gradients before a backward."""

    def __init__(self, phases: PhaseTracker, device: torch.device) -> None:
        self.phases, self.device = phases, device
        self._flops: Counter[str] = Counter()  # by dtype
        self._recomputed, self._ranks_per_batch, self._depth = 0.0, 1, 0
        self._names: dict[nn.Module, str] = {}
        self._run = ForwardRun(((), {}, None))
        self._by_update: dict[int, list[ForwardRun]] = {}

    @contextmanager
    def counting(self) -> Iterator[flop_counter.FlopCount]:
        self.phases.on_backward = self._backward_starts
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._module_starts))
            stack.enter_context(
                register_module_forward_hook(self._module_ends, with_kwargs=True, always_call=True)
            )
            yield stack.enter_context(flop_counter.counting(self._add_flops))

    def found(self) -> dict[str, Any]:
        step = self.phases.step
        drawn = sum(filter(None, step.batches))
        # A GAN's two optimizers each have their own passes over one batch.
        runs = min(self._by_update.values(), key=len, default=[])
        samples, is_confirmed = _samples(runs, drawn)
        each = samples // len(runs) if samples and runs else None
        lookups = [lookup for run in runs for lookup in token_lookups(run, each)]
        inputs = [t for run in runs for t in named_tensors(run.inputs).values() if is_strided(t)]
        return {
            "flops": self._flops.total(),
            "executed_flops": self._flops.total() + self._recomputed,
            "dtype": next((dtype for dtype, _ in self._flops.most_common(1)), "float32"),
            "samples": samples,
            "is_confirmed": is_confirmed,
            "micro_batches": len(runs),
            "tokens": sum(indices.numel() for _, _, indices in lookups),
            "embeddings": list(dict.fromkeys(name for name, _, _ in lookups)),
            "ranks_per_batch": self._ranks_per_batch,
            "gets_activations": any(tensor.requires_grad for tensor in inputs),
            "checksum": [float(t.detach().cpu().double().sum()) for t in inputs],
            "events": +step.events,
            "shapes": step.shapes,
        }

    def _add_flops(self, name: str, inputs: Sequence[Tensor], flops: int, is_again: bool) -> None:
        """Muon's matmuls and a loader's augmentations are not the model's."""
        if self.phases.phase in (DATA, OPTIMIZER):
            return
        # An operator on DTensors is seen whole by each rank of their mesh.
        ranks = max((t.device_mesh.size() for t in inputs if hasattr(t, "device_mesh")), default=1)
        self._ranks_per_batch = max(self._ranks_per_batch, ranks)
        if is_again:
            self._recomputed += flops / ranks
        else:
            self._flops[self._dtype(name, inputs)] += flops / ranks  # type: ignore[assignment]

    def _dtype(self, operator: str, inputs: Sequence[Tensor]) -> str:
        dtype = next((dtype_name(t.dtype) for t in inputs if t.is_floating_point()), "float32")
        kind = "convolutions" if "conv" in operator else "products"
        if dtype == "float32" and kind in (devices.tf32_in_use(self.device) or ""):
            return "tf32"
        return "float8" if dtype.startswith("float8") else dtype

    def _is_training_forward(self) -> bool:
        return self.phases.is_own_thread and self.phases.phase not in (DATA, BACKWARD, OPTIMIZER)

    def _module_starts(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_training_forward():
            return
        if self._depth == 0:
            # A compiled optimizer's step switches off a mode that its hook has entered.
            with dispatch.without_modes():
                pass
            self._names = {part: name for name, part in module.named_modules()} | self._names
        self._depth += 1

    def _module_ends(self, module: nn.Module, args: Any, kwargs: Any, *_: Any) -> None:
        if not self._is_training_forward():
            return
        self._depth -= 1
        if not torch.is_grad_enabled():
            return
        first = next(iter((*args, *kwargs.values())), None) if isinstance(kwargs, dict) else None
        self._run.note(self._names.get(module) or type(module).__name__, module, first)
        has_weights = next(module.parameters(), None) is not None
        if self._depth == 0 and has_weights and not any(self._run.inputs[:2]):
            self._run.inputs = (args, kwargs, None)

    def _backward_starts(self, _: list[Any]) -> None:
        if any(self._run.inputs[:2]):
            self._by_update.setdefault(self.phases.updates, []).append(self._run)
        self._run = ForwardRun(((), {}, None))


def _samples(runs: list[ForwardRun], drawn: int) -> tuple[int | None, bool]:
    """A step's samples, and whether a loader or a module that knows its batch confirms them."""
    options = [[candidate.samples for candidate in candidate_dims(run.inputs)] for run in runs]
    totals = [sum(sizes) for sizes in zip(*options, strict=False)]
    if drawn and (drawn in totals or not totals):
        return drawn, True
    told = sum(run.sequences[0][0] for run in runs if run.sequences)
    if told in totals:
        return told, True
    return next(iter(totals), None), False
