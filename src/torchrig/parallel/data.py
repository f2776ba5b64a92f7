"""Data parallelism through torch.distributed's engines, and what theory expects of each."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from torchrig.models import snapshots
from torchrig.models.training import TIMING_RATE, Trainer, adam, optimizer_state
from torchrig.models.workload import Workload, local_part, storage_bytes
from torchrig.numerics import errors
from torchrig.parallel.traffic import Traffic


@dataclass(frozen=True)
class Strategy:
    engine: str = "ddp"  # or zero1, fsdp2, or none
    autocast: torch.dtype | None = None
    accumulate: int = 1
    hook: Any = None  # replaces DDP's averaging of a bucket


def strategy(name: str, half: torch.dtype) -> Strategy:
    return {
        "ddp": Strategy(),
        "zero1": Strategy("zero1"),
        "fsdp2": Strategy("fsdp2"),
        "ddp_autocast": Strategy(autocast=half),
        "ddp_accumulate": Strategy(accumulate=2),
        "ddp_fp16_gradients": Strategy(hook=fp16_compress_hook),
    }[name]


def _sum_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def for_silent_group(how: Strategy) -> Strategy:
    """The same arithmetic on each bucket. A silent group's own futures hold no tensor for DDP."""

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


class Replica(Trainer):
    """This rank's part in training `work` over `group`."""

    def __init__(
        self, work: Workload, how: Strategy, device: torch.device, group: Any, **adam_options: Any
    ) -> None:
        self.how, self.ranks = how, group.size()
        whole = work.copy(device)
        self.inner = module = whole.module
        self.units: list[list[nn.Parameter]] = []
        self._whole_parameters = [p.detach().to("meta") for p in module.parameters()]
        self._trained = [p.requires_grad for p in module.parameters()]
        if how.engine == "fsdp2":
            self.units = shard_with_fsdp(whole, DeviceMesh.from_group(group, device.type))
        elif how.engine != "none":
            # Each rank keeps its own BatchNorm statistics, so only gradients travel.
            module = DistributedDataParallel(
                module, process_group=group, broadcast_buffers=False, gradient_as_bucket_view=True
            )
            if how.hook:
                module.register_comm_hook(group, how.hook)
        self.whole = whole.using(module)
        share = self.whole.chunks(self.ranks)[group.rank()]

        def make(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
            if how.engine != "zero1":
                return adam(parameters, **adam_options)
            options = {"lr": TIMING_RATE} | adam_options
            return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, group, **options)  # type: ignore[arg-type]

        super().__init__(share.chunks(how.accumulate), device, how.autocast, make)

    def step_on_whole_batch(self) -> None:
        """Weak scaling: every rank takes as much as the single device did."""
        share, self.chunks = self.chunks, self.whole.chunks(self.how.accumulate)
        self.step()
        self.chunks = share

    def state_bytes(self) -> dict[str, int]:
        """Measured between backward and the update, when all three exist."""
        self.backward()
        parameters = list(self.inner.parameters())
        found = {
            "parameters": storage_bytes(parameters),
            "gradients": storage_bytes(p.grad for p in parameters if p.grad is not None),
            "optimizer": storage_bytes(optimizer_state(self.optimizer)),
        }
        self.update()
        return found

    def state_in_theory(self, *, padded: bool = True) -> dict[str, int]:
        """Summed over the ranks. Adam keeps two numbers for each trained one."""
        everything, trained = self._whole_parameters, self._trained_parameters()
        if self.how.engine == "fsdp2":
            pad = self.ranks if padded else 1
            sizes = _padded(everything, pad), _padded(trained, pad), 2 * _padded(trained, 1)
        else:
            copies = 1 if self.how.engine == "zero1" else self.ranks
            weights, gradients = _padded(everything, 1), _padded(trained, 1)
            sizes = self.ranks * weights, self.ranks * gradients, 2 * copies * gradients
        return dict(zip(("parameters", "gradients", "optimizer"), sizes, strict=True))

    def traffic_in_theory(self) -> Traffic:
        trained = self._trained_parameters()
        if self.how.engine == "fsdp2":
            return fsdp_traffic(self.units, self.ranks)
        size = sum(2 * p.numel() for p in trained) if self.how.hook else _padded(trained, 1)
        theory: Traffic = {"all_reduce": (None, size)}  # DDP picks its own buckets
        if self.how.engine == "zero1":
            theory["broadcast"] = (len(trained), size)
        return theory

    def _trained_parameters(self) -> list[Tensor]:
        return [p for p, on in zip(self._whole_parameters, self._trained, strict=True) if on]


class Reference:
    """One process that works through the ranks' shares in turn, so BatchNorm sees the same ones."""

    def __init__(
        self, work: Workload, chunks: int, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        self.start = snapshots.weights(work.module)
        trainer = Trainer(work.copy(device).chunks(chunks), device, autocast)
        trainer.backward()
        trainer.scaler.unscale_(trainer.optimizer)
        self.gradients = snapshots.gradients(trainer.module)
        self.adam_options = {"lr": 1.0, "eps": errors.rms(self.gradients.values())}
        trainer.optimizer.param_groups[0].update(self.adam_options)
        trainer.update()
        self.update = errors.changes(snapshots.weights(trainer.module), self.start)

    def errors(self, trainer: Trainer, module: nn.Module) -> dict[str, float]:
        """Of one step of `trainer`, which must have been made with `adam_options`."""
        gradients = trainer.checked_step(module)
        update = errors.changes(snapshots.weights(module), self.start)
        return {
            "gradients": errors.worst_error(gradients, self.gradients),
            "updated weights": errors.worst_error(update, self.update),
        }

    def tolerance(self, how: Strategy, ranks: int) -> float:
        if how.hook is not fp16_compress_hook:
            return errors.tolerance(how.autocast or next(iter(self.gradients.values())).dtype)
        # Small gradients lose more than a rounding in float16: they underflow.
        sent = {name: (g / ranks).half().float() * ranks for name, g in self.gradients.items()}
        lost = min(errors.worst_error(sent, self.gradients), 0.05)
        return errors.tolerance(torch.float16) + 2 * ranks * lost


def shard_with_fsdp(work: Workload, mesh: DeviceMesh) -> list[list[nn.Parameter]]:
    """Shard each block, then the root. Gives each unit's parameters as they were; the root last."""
    units, taken = [], set[int]()
    before = list(work.module.parameters())
    for block in _blocks(work):
        units.append(list(block.parameters()))
        taken |= set(map(id, units[-1]))
        fully_shard(block, mesh=mesh)
    units.append([p for p in before if id(p) not in taken])
    fully_shard(work.module, mesh=mesh)
    shapes = [[(local_part(p), p.requires_grad) for p in unit] for unit in units]
    return [[nn.Parameter(p.detach().to("meta"), on) for p, on in unit] for unit in shapes]


def fsdp_traffic(units: list[list[nn.Parameter]], ranks: int) -> Traffic:
    """Each block is gathered for forward and again for backward. The root stays gathered."""
    gathers = [unit for unit in (*units, *units[:-1]) if unit]
    scatters = [kept for unit in units if (kept := [p for p in unit if p.requires_grad])]
    return {
        "all_gather": (len(gathers), sum(_padded(unit, ranks) for unit in gathers)),
        "reduce_scatter": (len(scatters), sum(_padded(unit, ranks) for unit in scatters)),
    }


def _blocks(work: Workload) -> list[nn.Module]:
    """The outermost members of containers that run once and have trained weights of their own."""
    calls = Counter[nn.Module]()
    hooks = [
        m.register_forward_hook(lambda m, *_: calls.update([m])) for m in work.module.modules()
    ]
    with torch.no_grad():
        work.resized(min(work.batch, 2)).forward()
    for hook in hooks:
        hook.remove()
    owners = Counter(id(p) for _, p in work.module.named_parameters(remove_duplicate=False))

    def inside(module: nn.Module) -> Iterable[nn.Module]:
        for child in module.children():
            own = list(child.parameters())
            fits = any(p.requires_grad for p in own) and all(owners[id(p)] == 1 for p in own)
            listed = isinstance(module, nn.Sequential | nn.ModuleList)
            # A lone layer's output is often changed in place, which would lose FSDP's hook on it.
            whole = any(child.children()) and calls[child] == 1
            yield from [child] if listed and fits and whole else inside(child)

    return list(inside(work.module))


def _padded(tensors: Iterable[Tensor], ranks: int) -> int:
    """Bytes, with each first dimension rounded up to a multiple of `ranks`."""
    return sum(
        math.ceil(len(t) / ranks) * ranks * t[0].nbytes if t.ndim else t.nbytes for t in tensors
    )


class _WithLoss(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.module, self.criterion = work.module, work.criterion

    def forward(self, args: Any, kwargs: Any, targets: Any) -> Tensor:
        return self.criterion(self.module(*args, **kwargs), targets)[None]


def in_one_process(work: Workload, device_ids: list[int]) -> Workload:
    """nn.DataParallel, with each device taking the loss of its own share as a rank would."""
    return replace(
        work,
        module=nn.DataParallel(_WithLoss(work), device_ids),
        args=(work.args, work.kwargs, work.targets),
        kwargs={},
        criterion=lambda losses, _: losses.mean(),
    )
