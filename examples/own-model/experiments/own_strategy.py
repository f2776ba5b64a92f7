"""Data parallelism with plain all-reduces once backward has ended, beside DDP."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist

from torchrig.strategies import (
    Comparison,
    Context,
    Layout,
    ParallelStrategy,
    StepReference,
    Traffic,
    Trainer,
    Workload,
    data_parallel_layout,
    load_model,
    measure_strategies,
)

RANKS = 2


class AfterBackward(Trainer, ParallelStrategy):
    """One rank's part: it trains a copy of the model on its own share of the batch."""

    def __init__(self, work: Workload, device: torch.device, group: dist.ProcessGroup) -> None:
        shares = work.copy(device).chunks(group.size())
        super().__init__([shares[group.rank()]], device)
        self.work = work
        self.group = group

    def backward(self) -> torch.Tensor:
        loss = super().backward()
        for weight in self.module.parameters():
            if weight.grad is not None:
                weight.grad /= self.group.size()
                dist.all_reduce(weight.grad, group=self.group)
        return loss

    def checks(self) -> Iterable[Comparison]:
        return self.one_device().check(self)

    def controls(self) -> Iterable[Comparison]:
        # A plain trainer on this rank's share never averages, so the check must catch it.
        alone = Trainer([self.chunks[0].copy()], self.device)
        return [self.one_device().control("missing all-reduce", alone)]

    def one_device(self) -> StepReference:
        return StepReference(self.work, self.device, chunks=self.group.size())

    def traffic_in_theory(self) -> Traffic:
        sizes = [weight.nbytes for weight in self.module.parameters()]
        return {"all_reduce": (len(sizes), sum(sizes))}


def run(ctx: Context) -> None:
    work = load_model("mlp", batch=64)
    ddp = data_parallel_layout("ddp", work, ctx.device)
    mine = Layout("after backward", partial(AfterBackward, work, ctx.device))
    measure_strategies(ctx, work, [ddp, mine])
