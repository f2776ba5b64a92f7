"""Data parallelism through torch.distributed's engines, and what theory expects of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from torchrig.checks import tensor_error
from torchrig.checks.step import GRADIENTS, StepReference
from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.data.fsdp import fsdp_traffic, padded_bytes, shard_with_fsdp
from torchrig.features.parallel.protocol import STEP, Comparison, ParallelStrategy
from torchrig.features.parallel.traffic import Traffic
from torchrig.models.meta_init import materialize
from torchrig.models.optimizers import optimizer_state, retuned
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, storage_bytes
from torchrig.worker.timing.engine import Variant

WEAK, SILENT = "weak", "silent"  # the steps that a replica times beside its own


@dataclass(frozen=True)
class Strategy:
    engine: str = "ddp"  # or zero1, fsdp2, or none
    autocast: torch.dtype | None = None
    accumulate: int = 1
    hook: Any = None  # replaces DDP's averaging of a bucket
    find_unused: bool = False  # some ranks leave some parameters without a gradient


def strategy(name: str, half: torch.dtype) -> Strategy:
    known = {
        "ddp": Strategy(),
        "zero1": Strategy("zero1"),
        "fsdp2": Strategy("fsdp2"),
        "ddp_autocast": Strategy(autocast=half),
        "ddp_accumulate": Strategy(accumulate=2),
        "ddp_fp16_gradients": Strategy(hook=fp16_compress_hook),
    }
    if name not in known:
        raise RigError(f"There is no data-parallel strategy {name!r}. {nearest(name, known)}")
    return known[name]


def cannot_run(how: Strategy, work: Workload) -> str | None:
    if how.engine == "fsdp2" and how.find_unused:
        return "FSDP2 would hang on parameters that are unused on only some ranks"
    return None


def _sum_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def for_silent_group(how: Strategy) -> Strategy:
    """A fake process group's futures hold no tensor for DDP, so a hook does its arithmetic."""

    def hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer = bucket.buffer()
        sent = (buffer.half() if how.hook else buffer).div_(group.size())
        done: Any = torch.futures.Future(devices=[] if buffer.is_cpu else [buffer.device])
        done.set_result(buffer.copy_(sent))
        return done

    return replace(how, hook=hook)


CONTROLS = {
    "missing all-reduce": Strategy("none"),
    "gradients summed, not averaged": Strategy(hook=_sum_hook),
}


class Replica(Trainer, ParallelStrategy):
    """This rank's part in training `work` over `group`."""

    def __init__(
        self, work: Workload, how: Strategy, device: torch.device, group: Any, **adam_options: Any
    ) -> None:
        self.work, self.how, self.group, self.ranks = work, how, group, group.size()
        whole = work.copy(device)
        self.inner = module = whole.module
        self.units: list[list[nn.Parameter]] = []
        self._whole_parameters = [p.detach().to("meta") for p in module.parameters()]
        self._trained = [p.requires_grad for p in module.parameters()]
        if how.engine == "fsdp2":
            self.units = shard_with_fsdp(whole, DeviceMesh.from_group(group, device.type))
            materialize(module, device)
        elif how.engine != "none":
            # Each rank keeps its own BatchNorm statistics, so only gradients travel.
            module = DistributedDataParallel(
                module,
                process_group=group,
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=how.find_unused,
            )
            if how.hook:
                module.register_comm_hook(group, how.hook)
        self.whole = whole.using(module)
        share = self.whole.chunks(self.ranks)[group.rank()]

        make = self._zero1 if how.engine == "zero1" else None
        super().__init__(share.chunks(how.accumulate), device, how.autocast, make)
        retuned(self.optimizer, adam_options)

    def checks(self) -> Iterable[Comparison]:
        tolerance = gradient_tolerance(self._reference, self.how, self.ranks)
        return self._reference.check(self, self.inner, tolerance=tolerance)

    def controls(self) -> Iterator[Comparison]:
        tolerance = gradient_tolerance(self._reference, self.how, self.ranks)
        for name, fault in CONTROLS.items():
            how = replace(self.how, engine=fault.engine, hook=fault.hook)
            broken = Replica(self.work, how, self.device, self.group)
            found = self._reference.control(name, broken, broken.inner, tolerance=tolerance)
            yield replace(found, labels={"model": self.work.name, "ranks": self.ranks})

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        if self.work.smaller:  # the others would take more memory
            return {STEP: Variant(self.step)}
        steps = {STEP: self.step, WEAK: self.step_on_whole_batch}
        if silent_group is not None:
            silent = Replica(self.work, for_silent_group(self.how), self.device, silent_group)
            steps[SILENT] = silent.step
        return {name: Variant(step) for name, step in steps.items()}

    def peak_bytes(self, *, warm: bool = False) -> int | None:
        peak = super().peak_bytes(warm=warm)
        if peak is None or self.device.type != "cpu":
            return peak
        # A buffer that one of gloo's threads happens to free is not counted as freed.
        for _ in range(2):
            peak = min(peak, super().peak_bytes(warm=True) or peak)
        return peak

    def step_on_whole_batch(self) -> None:
        """Weak scaling: every rank takes as much as the single device did."""
        share, self.chunks = self.chunks, self.whole.chunks(self.how.accumulate)
        self.step()
        self.chunks = share

    def state_bytes(self) -> dict[str, int]:
        """The bytes held between backward and the update, when the gradients exist too."""
        self.backward()
        parameters = list(self.inner.parameters())
        sizes = {
            "parameters": storage_bytes(parameters),
            "gradients": storage_bytes(p.grad for p in parameters if p.grad is not None),
            "optimizer": storage_bytes(optimizer_state(self.optimizer)),
        }
        self.update()
        return sizes

    def state_in_theory(self, *, padded: bool = True) -> dict[str, int]:
        """The bytes that all ranks together should hold."""
        everything, trained = self._whole_parameters, self._trained_parameters()
        if self.how.engine == "fsdp2":
            pad = self.ranks if padded else 1
            weights, gradients = padded_bytes(everything, pad), padded_bytes(trained, pad)
        else:
            weights, gradients = (
                self.ranks * padded_bytes(each, 1) for each in (everything, trained)
            )
        sizes = {"parameters": weights, "gradients": gradients}
        if (numbers := self.work.optimizer.state_per_weight()) is not None:
            copies = 1 if self.how.engine in ("zero1", "fsdp2") else self.ranks
            sizes["optimizer"] = numbers * copies * padded_bytes(trained, 1)
        return sizes

    def traffic_in_theory(self) -> Traffic:
        trained = self._trained_parameters()
        if self.how.engine == "fsdp2":
            return fsdp_traffic(self.units, self.ranks)
        size = sum(2 * p.numel() for p in trained) if self.how.hook else padded_bytes(trained, 1)
        flags = 4 * len(trained) if self.how.find_unused else 0  # an int32 for each: who used it
        theory: Traffic = {"all_reduce": (None, size + flags)}  # DDP picks its own buckets
        if self.how.engine == "zero1":
            stepped = [p for group in self.optimizer.param_groups for p in group["params"]]
            theory["broadcast"] = (len(stepped), padded_bytes(stepped, 1))
        return theory

    @cached_property
    def _reference(self) -> StepReference:
        chunks = self.ranks * self.how.accumulate
        return StepReference(self.work, self.device, chunks=chunks, autocast=self.how.autocast)

    def _zero1(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """ZeRO wants a class to call with this rank's share of each parameter group.

        A user's function builds its optimizer itself, so that one is given the share instead.
        """
        whole = self.work.optimizer.build(list(parameters), self.inner)

        def with_share(groups: list[dict[str, Any]], **_: Any) -> torch.optim.Optimizer:
            own = {weight for group in groups for weight in group["params"]}
            for weight in whole.state.keys() - own:  # Adagrad makes its state at once
                del whole.state[weight]
            whole.param_groups = groups
            return whole

        groups = [dict(group) for group in whole.param_groups]
        return ZeroRedundancyOptimizer(groups, with_share, self.group)  # type: ignore[arg-type]

    def _trained_parameters(self) -> list[Tensor]:
        return [p for p, on in zip(self._whole_parameters, self._trained, strict=True) if on]


def gradient_tolerance(reference: StepReference, how: Strategy, ranks: int) -> float:
    if how.hook is not fp16_compress_hook:
        return reference.tolerance(GRADIENTS)
    # Small gradients lose more than a rounding in float16: they underflow.
    gradients = reference.results[GRADIENTS]
    sent = {name: (g / ranks).half().float() * ranks for name, g in gradients.items()}
    lost = min(tensor_error.worst_error(sent, gradients), 0.05)
    return tensor_error.tolerance(torch.float16) + 2 * ranks * lost
