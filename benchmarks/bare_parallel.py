"""An experiment that times our DDP and 1F1B steps beside ones written straight against torch."""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

from torchrig import Context
from torchrig.features.parallel.data import replica
from torchrig.features.parallel.pipeline import stages, strategy
from torchrig.features.parallel.pipeline.placement import Placement
from torchrig.models import catalog
from torchrig.models.training import TIMING_RATE
from torchrig.models.workload import Workload

RANKS = 2
MICRO_BATCHES = 4


def run(ctx: Context, *, budget_s: float = 60) -> None:
    work = catalog.load("resnet18", catalog.Sizes(batch=16, pixels=64))
    ours = replica.Replica(work, replica.Strategy(), ctx.device, dist.group.WORLD)
    ctx.measure({"bare": bare_ddp(work, ctx.rank), "ours": ours.step}, budget_s, strategy="ddp")

    splitter = stages.Splitter(work.copy())
    placement = Placement(splitter, splitter.positions(["layer2"]), ctx.device)
    piped = strategy.Pipeline(placement, "1f1b", MICRO_BATCHES)
    ctx.measure({"bare": bare_1f1b(work, ctx.rank), "ours": piped.step}, budget_s, strategy="1f1b")


def bare_ddp(work: Workload, rank: int) -> Callable[[], None]:
    assert work.targets is not None
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(work.module))
    optimizer = torch.optim.Adam(model.parameters(), TIMING_RATE)
    images = work.args[0].chunk(2)[rank]
    labels = work.targets.chunk(2)[rank]

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bare_1f1b(work: Workload, rank: int) -> Callable[[], None]:
    *layers, head = copy.deepcopy(work.module).children()
    if rank == 0:
        module = nn.Sequential(*layers[:6])  # up to layer2
    else:
        module = nn.Sequential(*layers[6:], nn.Flatten(), head)
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=F.cross_entropy)
    optimizer = torch.optim.Adam(module.parameters(), TIMING_RATE)

    def step() -> None:
        if rank == 0:
            schedule.step(*work.args)
        else:
            schedule.step(target=work.targets)
        optimizer.step()
        optimizer.zero_grad()

    return step
