"""Data parallelism through DDP, ZeRO-1 and FSDP2, and the bytes that each should hold and send."""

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
from torchrig.checks.rank_step import GRADIENTS, TrainerStep
from torchrig.checks.step import Comparison, StepReference
from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.data.fsdp import Unit, fsdp_traffic, padded_bytes, shard_with_fsdp
from torchrig.features.parallel.protocol import STEP, ParallelStrategy
from torchrig.features.parallel.traffic import Traffic
from torchrig.models.meta_init import materialize
from torchrig.models.optimizers import optimizer_state
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, storage_bytes
from torchrig.worker.timing.engine import Variant

# The steps that a replica times beside its ordinary one.
WEAK = "weak"  # for weak scaling: each rank takes a whole batch
SILENT = "silent"  # the collectives do nothing, which shows the time without communication


@dataclass(frozen=True)
class Strategy:
    """The options of one data-parallel strategy."""

    engine: str = "ddp"  # or zero1 or fsdp2. With "none", a control, the ranks do not communicate
    autocast: torch.dtype | None = None
    accumulate: int = 1  # a rank takes its share of the batch in this many parts
    hook: Any = None  # replaces DDP's averaging of a bucket
    find_unused: bool = False  # some ranks leave some parameters without a gradient


def strategy(name: str, half: torch.dtype) -> Strategy:
    """Look a strategy up by its name in the config. `half` is the dtype for autocast."""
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


def _sum_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook that is wrong on purpose: it sums the gradients, and does not average them."""
    request = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return request.get_future().then(lambda future: future.value()[0])


CONTROLS = {
    "missing all-reduce": Strategy("none"),
    "gradients summed, not averaged": Strategy(hook=_sum_hook),
}


class Replica(Trainer, ParallelStrategy):
    """This rank's part in training `work` with data parallelism over `group`."""

    def __init__(self, work: Workload, options: Strategy, device: torch.device, group: Any) -> None:
        self.work = work
        self.options = options
        self.group = group
        self.ranks = group.size()

        local_work = work.copy(device)
        self.inner = local_work.module  # the model without DDP's wrapper
        # The formulas need the sizes of the weights before FSDP2 shards them.
        self._dense_weights = _on_meta(self.inner.parameters())
        self._dense_trained = _on_meta(p for p in self.inner.parameters() if p.requires_grad)
        self._fsdp_units: list[Unit] = []

        if options.engine == "fsdp2":
            mesh = DeviceMesh.from_group(group, device.type)
            self._fsdp_units = shard_with_fsdp(local_work, mesh)
            materialize(self.inner, device)
        elif options.engine != "none":
            local_work = local_work.using(self._wrap_in_ddp())
        self.whole = local_work  # this rank's wrapped model, with the whole batch

        share = self.whole.chunks(self.ranks)[group.rank()]
        make_optimizer = self._build_zero1 if options.engine == "zero1" else None
        super().__init__(share.chunks(options.accumulate), device, options.autocast, make_optimizer)

    def checks(self) -> Iterable[Comparison]:
        return self._reference.check(self._as_step(), tolerance=self._tolerance)

    def controls(self) -> Iterator[Comparison]:
        for name, fault in CONTROLS.items():
            options = replace(self.options, engine=fault.engine, hook=fault.hook)
            broken = Replica(self.work, options, self.device, self.group)
            control = self._reference.control(name, broken._as_step(), tolerance=self._tolerance)
            yield replace(control, labels={"model": self.work.name, "ranks": self.ranks})

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        steps = {STEP: Variant(self.step)}
        if self.work.is_large:  # the other steps would take more memory than a large model leaves
            return steps

        steps[WEAK] = Variant(self.step_on_whole_batch)
        if silent_group is not None:
            silent = Replica(self.work, _for_silent_group(self.options), self.device, silent_group)
            steps[SILENT] = Variant(silent.step)
        return steps

    def step_on_whole_batch(self) -> None:
        """Take a step of weak scaling, in which every rank has as many samples as one device."""
        share = self.chunks
        self.chunks = self.whole.chunks(self.options.accumulate)
        self.step()
        self.chunks = share

    def peak_bytes(self, *, warm: bool = False) -> int | None:
        peak = super().peak_bytes(warm=warm)
        if peak is None or self.device.type != "cpu":
            return peak
        # A buffer that one of gloo's threads happens to free is not counted as freed, which makes
        # the peak too high. So take the least of three measurements.
        for _ in range(2):
            peak = min(peak, super().peak_bytes(warm=True) or peak)
        return peak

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
        """ZeRO's formulas, for all the ranks together."""
        trained_bytes = _total_bytes(self._dense_trained)
        if self.options.engine == "fsdp2":
            multiple = self.ranks if padded else 1
            sizes = {
                "parameters": padded_bytes(self._dense_weights, multiple),
                "gradients": padded_bytes(self._dense_trained, multiple),
            }
        else:
            sizes = {
                "parameters": self.ranks * _total_bytes(self._dense_weights),
                "gradients": self.ranks * trained_bytes,
            }

        states_per_weight = self.work.optimizer.state_per_weight()
        if states_per_weight is not None:
            copies = 1 if self.options.engine in ("zero1", "fsdp2") else self.ranks
            sizes["optimizer"] = states_per_weight * copies * trained_bytes
        return sizes

    def traffic_in_theory(self) -> Traffic:
        if self.options.engine == "fsdp2":
            return fsdp_traffic(self._fsdp_units, self.ranks)

        trained = self._dense_trained
        if self.options.hook:  # outside the controls, the only hook is the one that sends float16
            reduced_bytes = 2 * sum(weight.numel() for weight in trained)
        else:
            reduced_bytes = _total_bytes(trained)
        if self.options.find_unused:  # an int32 for each weight says whether any rank used it
            reduced_bytes += 4 * len(trained)
        theory: Traffic = {"all_reduce": (None, reduced_bytes)}  # DDP picks its own buckets

        if self.options.engine == "zero1":
            stepped = [p for group in self.optimizer.param_groups for p in group["params"]]
            theory["broadcast"] = (len(stepped), _total_bytes(stepped))
        return theory

    def _wrap_in_ddp(self) -> DistributedDataParallel:
        wrapped = DistributedDataParallel(
            self.inner,
            process_group=self.group,
            broadcast_buffers=False,  # each rank keeps its own BatchNorm statistics
            gradient_as_bucket_view=True,
            find_unused_parameters=self.options.find_unused,
        )
        if self.options.hook:
            wrapped.register_comm_hook(self.group, self.options.hook)
        return wrapped

    def _build_zero1(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Shard the workload's optimizer with ZeRO-1.

        ZeRO wants a class to call with this rank's share of each parameter group. A user's function
        builds its optimizer itself, so we build that first and then give it the share.
        """
        optimizer = self.work.optimizer.build(list(parameters), self.inner)

        def take_share(groups: list[dict[str, Any]], **_: Any) -> torch.optim.Optimizer:
            local_weights = {weight for group in groups for weight in group["params"]}
            for weight in optimizer.state.keys() - local_weights:  # Adagrad makes state at once
                del optimizer.state[weight]
            optimizer.param_groups = groups
            return optimizer

        groups = [dict(group) for group in optimizer.param_groups]
        return ZeroRedundancyOptimizer(groups, take_share, self.group)  # type: ignore[arg-type]

    def _as_step(self) -> TrainerStep:
        """Wrap this replica for the step check, which must know the chunks that this rank has."""
        first_chunk = self.group.rank() * self.options.accumulate
        chunk_indexes = range(first_chunk, first_chunk + self.options.accumulate)
        return TrainerStep(self, self.inner, chunk_indexes)

    @cached_property
    def _reference(self) -> StepReference:
        chunks = self.ranks * self.options.accumulate
        return StepReference(self.work, self.device, chunks=chunks, autocast=self.options.autocast)

    @cached_property
    def _tolerance(self) -> float | None:
        """A wider tolerance if the gradients travel in float16. None leaves the usual one."""
        if self.options.hook is not fp16_compress_hook:
            return None
        # Small gradients lose more than a rounding in float16: they underflow.
        gradients = self._reference.results[GRADIENTS]
        as_sent = {
            name: (gradient / self.ranks).half().float() * self.ranks
            for name, gradient in gradients.items()
        }
        underflow_error = min(tensor_error.worst_error(as_sent, gradients), 0.05)
        return tensor_error.tolerance(torch.float16) + 2 * self.ranks * underflow_error


def _for_silent_group(options: Strategy) -> Strategy:
    """The same strategy, for a process group whose collectives do nothing.

    Such a group's futures hold no tensor for DDP, so a hook does the arithmetic and returns one.
    """

    def hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        buffer = bucket.buffer()
        sent = buffer.half() if options.hook else buffer
        sent.div_(group.size())
        future: Any = torch.futures.Future(devices=[] if buffer.is_cpu else [buffer.device])
        future.set_result(buffer.copy_(sent))
        return future

    return replace(options, hook=hook)


def _on_meta(weights: Iterable[Tensor]) -> list[Tensor]:
    return [weight.detach().to("meta") for weight in weights]


def _total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
