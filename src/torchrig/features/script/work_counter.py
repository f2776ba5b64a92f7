"""Runs inside the script: counts one rank's FLOPs, samples and tokens in a step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchrig.features.script import memory
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.step_log import StepLog
from torchrig.features.script.steps import BACKWARD, DATA, FORWARD, NO_GRADIENTS, OPTIMIZER
from torchrig.hardware import devices
from torchrig.models import flop_counter
from torchrig.models.batch import Inputs, candidate_dims
from torchrig.models.batch_probe import ForwardRun, token_lookups
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import dtype_name, is_strided
from torchrig.sandbox import inside
from torchrig.torch_internals import autograd, dispatch, dynamo

# If a compiled step takes more than this share of the device's memory, it may not fit when eager.
_EAGER_FITS_BELOW = 0.3


class _OuterCall(NamedTuple):
    """The script's own call of a module with weights, with gradients on."""

    inputs: Inputs
    output_nodes: set[Any]  # the `grad_fn` of each output


class WorkCounter:
    """Counts one step.

    A micro-batch is the input of the first module whose output a backward pass goes through.
    """

    def __init__(self, phases: PhaseTracker, device: torch.device) -> None:
        self.phases = phases
        self.device = device
        self._flops_by_dtype: dict[str, float] = defaultdict(float)
        self._recomputed_flops = 0.0
        self._ranks_per_batch = 1  # more under tensor parallelism, whose ranks share a batch
        self._devices: set[torch.device] = set()  # those on which FLOPs were counted
        self._module_depth = 0  # how many calls of modules are running, one within another
        self._offloading = ExitStack()  # holds `save_on_cpu` during an outermost call
        self._module_names: dict[nn.Module, str] = {}
        self._micro_batch = _empty_run()  # what the modules have shown since the last backward
        self._outer_calls: list[_OuterCall] = []  # since the last backward
        self._micro_batches_by_update: dict[int, list[ForwardRun]] = {}
        # Compiled code is counted eagerly, and then keeps far more activations than usual. If they
        # may not fit, they are offloaded to the CPU.
        self._is_short_of_memory = dynamo.compiled_frames() > 0 and _fills_much_of(device)

    @contextmanager
    def counting(self) -> Iterator[flop_counter.FlopCount]:
        self.phases.on_backward = self._backward_starts
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._module_starts))
            stack.enter_context(
                register_module_forward_hook(self._module_ends, with_kwargs=True, always_call=True)
            )
            yield stack.enter_context(flop_counter.counting(self._add_flops))

    def totals(self) -> dict[str, Any]:
        """Return the step's counts, in the form that `StepWork` reads."""
        step = self.phases.step
        # A GAN's two optimizers each have their own passes over the same batch. So only one update
        # counts: that with the fewest micro-batches.
        micro_batches = min(self._micro_batches_by_update.values(), key=len, default=[])
        loaded_samples = sum(size for size in step.batch_sizes if size)
        samples, is_confirmed = _count_samples(micro_batches, loaded_samples)
        micro_batch_size = samples // len(micro_batches) if samples and micro_batches else None

        lookups = []
        inputs: list[Tensor] = []
        for micro_batch in micro_batches:
            lookups += token_lookups(micro_batch, micro_batch_size)
            inputs += filter(is_strided, named_tensors(micro_batch.inputs).values())

        # Adding Counters drops the counts of zero.
        events = step.events + Counter({NO_GRADIENTS: bool(step.forward_passes)})
        by_dtype = self._flops_by_dtype
        flops = sum(by_dtype.values())
        return {
            "is_counted": True,
            "devices": sum(device.type != "cpu" for device in self._devices) or 1,
            "flops": flops,
            "executed_flops": flops + self._recomputed_flops,
            "dtype": max(by_dtype, key=lambda dtype: by_dtype[dtype], default="float32"),
            "samples": samples,
            "is_confirmed": is_confirmed,
            "micro_batches": len(micro_batches),
            "tokens": sum(lookup.indices.numel() for lookup in lookups),
            "embeddings": list(dict.fromkeys(lookup.name for lookup in lookups)),
            "ranks_per_batch": self._ranks_per_batch,
            "gets_activations": any(tensor.requires_grad for tensor in inputs),
            "checksum": [float(tensor.detach().cpu().double().sum()) for tensor in inputs],
            "first_shape": list(inputs[0].shape) if inputs else [],
            "padding_share": _padding_share(micro_batches),
            "events": events,
            "backward_passes": step.backward_passes,
            "shapes": step.shapes,
        }

    def _add_flops(
        self, operator: str, inputs: Sequence[Tensor], flops: int, is_recomputed: bool
    ) -> None:
        if self.phases.phase in (DATA, OPTIMIZER):
            return  # a loader's augmentations and Muon's matmuls are not the model's

        self._devices.update(tensor.device for tensor in inputs[:1])

        # An operator on DTensors is seen whole by each rank of their mesh.
        meshes = [tensor.device_mesh for tensor in inputs if hasattr(tensor, "device_mesh")]
        ranks = max((mesh.size() for mesh in meshes), default=1)
        self._ranks_per_batch = max(self._ranks_per_batch, ranks)
        if is_recomputed:
            self._recomputed_flops += flops / ranks
        else:
            self._flops_by_dtype[self._compute_dtype(operator, inputs)] += flops / ranks

    def _compute_dtype(self, operator: str, inputs: Sequence[Tensor]) -> str:
        """Name the dtype whose peak rate applies to an operator."""
        floats = [tensor for tensor in inputs if tensor.is_floating_point()]
        dtype = dtype_name(floats[0].dtype) if floats else "float32"
        kind = "convolutions" if "conv" in operator else "products"
        # `tf32_in_use` gives a text such as "products and convolutions".
        if dtype == "float32" and kind in (devices.tf32_in_use(self.device) or ""):
            return "tf32"
        return "float8" if dtype.startswith("float8") else dtype

    def _is_training_forward(self) -> bool:
        other_phases = (DATA, BACKWARD, OPTIMIZER)
        return self.phases.is_training_thread and self.phases.phase not in other_phases

    def _module_starts(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_training_forward():
            return
        if self._module_depth == 0:
            # The FLOP counter is a dispatch mode that was entered in the optimizer's hook, and a
            # compiled optimizer's step switches such a mode off. This empty block removes all
            # modes and puts them back, which switches it on again.
            with dispatch.without_modes():
                pass
            for name, submodule in module.named_modules():
                self._module_names.setdefault(submodule, name)
            if self._is_short_of_memory:
                self._offloading.enter_context(torch.autograd.graph.save_on_cpu())
        self._module_depth += 1

    def _module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """Note what a module's call shows about the batch, and keep it if it is an outer call."""
        # nn.DataParallel runs its replicas on other threads, within the training thread's call.
        may_be_replica = self._module_depth > 0 and self.phases.phase == FORWARD
        if self._is_training_forward():
            self._module_depth -= 1
        elif not may_be_replica:
            return
        if self._module_depth == 0:
            self._offloading.close()
        if not torch.is_grad_enabled():
            return

        # After an exception in forward, torch calls this hook without the keyword arguments.
        inputs = [*args, *kwargs.values()] if isinstance(kwargs, dict) else []
        name = self._module_names.get(module) or type(module).__name__
        self._micro_batch.note(name, module, inputs[0] if inputs else None)

        has_weights = next(module.parameters(), None) is not None
        if self._module_depth == 0 and has_weights and inputs:
            nodes = {tensor.grad_fn for tensor in named_tensors(output).values()}
            without_targets = (args, kwargs, None)
            self._outer_calls.append(_OuterCall(inputs=without_targets, output_nodes=nodes))

    def _backward_starts(self, roots: list[Any]) -> None:
        """End the micro-batch. Its inputs are those of the first call that leads to `roots`."""
        if self._outer_calls:
            # Not every call is trained on: an RL agent may choose an action with gradients on.
            # In a pipeline, no call may lead to `roots`, since a backward can belong to an earlier
            # micro-batch. The first call then stands in.
            nodes = set(autograd.nodes_behind(roots))
            trained = [call for call in self._outer_calls if call.output_nodes & nodes]
            self._micro_batch.inputs = (trained or self._outer_calls)[0].inputs
            update = self.phases.updates
            self._micro_batches_by_update.setdefault(update, []).append(self._micro_batch)
        self._micro_batch = _empty_run()
        self._outer_calls = []


def work_from_shapes(logs: Sequence[StepLog]) -> dict[str, Any]:
    """Return what the timed steps tell of a step's work, in case no step can be counted.

    That is only its samples: as many as its loaders deliver, or else its inputs' first sizes.
    """
    # Prefer the latest step that has shapes, and no evaluation or rollout.
    plain_logs = [log for log in logs if log.shapes and not log.forward_passes]
    log = (plain_logs or logs)[-1]
    loaded_samples = sum(size for size in log.batch_sizes if size)
    first_sizes = sum(shape[0] for shape in log.shapes if len(shape) > 1)
    _, world_size = inside.rank_of_world()
    # Ranks may share a batch, which only a counted step would show.
    samples = (loaded_samples or first_sizes) if world_size == 1 else None
    return {
        "is_counted": False,
        "flops": 0,
        "samples": samples,
        "is_confirmed": bool(loaded_samples) and loaded_samples == first_sizes,
        "micro_batches": len(log.shapes),
        "tokens": 0,
        "ranks_per_batch": 1,
        "gets_activations": False,
        "checksum": [],
        "first_shape": list(log.shapes[0]) if log.shapes else [],
        "events": {},
        "backward_passes": log.backward_passes,
        "shapes": log.shapes,
    }


def _fills_much_of(device: torch.device) -> bool:
    total_bytes = 0 if device.type == "cpu" else devices.describe(device)["memory_bytes"]
    peak_bytes = memory.accelerator_peak_bytes(device, with_graph_pools=True) or 0
    return bool(total_bytes) and peak_bytes > _EAGER_FITS_BELOW * total_bytes


def _empty_run() -> ForwardRun:
    return ForwardRun(inputs=((), {}, None))


def _padding_share(micro_batches: list[ForwardRun]) -> float:
    """Return the share of the tokens that an `attention_mask` marks as padding."""
    padding = 0
    tokens = 0
    for micro_batch in micro_batches:
        for name, tensor in named_tensors(micro_batch.inputs).items():
            if "attention_mask" in name and tensor.dim() == 2:
                padding += int((tensor == 0).sum())
                tokens += tensor.numel()
    return padding / tokens if tokens else 0.0


def _count_samples(micro_batches: list[ForwardRun], loaded_samples: int) -> tuple[int | None, bool]:
    """Return a step's samples, and whether anything besides the inputs' shapes confirms them.

    The shapes allow several counts, one for each dimension that may be the batch. A DataLoader
    can confirm one of those, and so can a module that knows its batch, such as an LSTM.
    """
    if any(run.is_unbatched for run in micro_batches):
        return loaded_samples or None, bool(loaded_samples)

    sizes_by_micro_batch = []
    for run in micro_batches:
        sizes_by_micro_batch.append([candidate.samples for candidate in candidate_dims(run.inputs)])
    possible_counts = [sum(sizes) for sizes in zip(*sizes_by_micro_batch, strict=False)]

    if loaded_samples and (loaded_samples in possible_counts or not possible_counts):
        return loaded_samples, True
    first_sequences = [run.sequences[0] for run in micro_batches if run.sequences]
    stated_by_modules = sum(batch for batch, _length in first_sequences)
    if stated_by_modules in possible_counts:
        return stated_by_modules, True
    return (possible_counts[0] if possible_counts else None), False
