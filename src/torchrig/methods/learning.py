"""Trains an MLP from a DataLoader, on one rank and on all, to show that it really learns."""

import math
from functools import partial
from statistics import fmean
from typing import Any

import torch

from torchrig.methods.costs import would_overrun
from torchrig.methods.team import Team
from torchrig.metrics import Metric
from torchrig.models import catalog
from torchrig.models.workload import Sizes
from torchrig.parallel.loader import Clusters, LoaderRun
from torchrig.worker import ranks
from torchrig.worker.context import Context

EPOCHS = 4
LOADER_THROUGHPUT = Metric("loader_throughput", "samples/s", "higher")


def train_from_loader(ctx: Context, autocast: torch.dtype | None, workers: int, steps: int) -> None:
    ctx.progress("mlp: training from a DataLoader")
    work = catalog.load("mlp", Sizes(batch=64).in_parts(ctx.world_size), seed=ctx.seed)
    dataset = Clusters(work.batch * math.ceil(max(steps, 16) / EPOCHS), 784, 10, ctx.seed)
    build = partial(LoaderRun, work, dataset, ctx.device, autocast=autocast, workers=workers)
    precision = f"{str(autocast).removeprefix('torch.')} autocast" if autocast else "float32"
    if autocast and "autocast" not in ctx.configured:
        # It learns once and is then timed for as long again, on one rank and on all.
        reason = would_overrun(ctx, work, autocast, 4 * steps)
        if reason:
            ctx.omit(f"the training run in {precision}", reason)
            return
    epochs = {}
    for count in sorted({1, ctx.world_size}):
        team = Team(ctx, count, build)
        learned = _learns(team, {"precision": precision, "ranks": count})
        if learned and not ranks.too_few_cores(ctx, count):
            epochs[count] = team.variant(lambda run: run.epoch)
    if not epochs:
        return
    timings = ctx.time(epochs)
    for count in epochs:
        labels = {"precision": precision, "ranks": count, "workers": workers}
        row = ctx.record_rate(LOADER_THROUGHPUT, len(dataset), "", timings, count, **labels)
        row["resources"] = ranks.resources(ctx, count)


def _learns(team: Team[LoaderRun], labels: dict[str, Any]) -> bool:
    ctx = team.ctx
    losses = team.gather(lambda run: [float(loss) for _ in range(EPOCHS) for loss in run.epoch()])
    curve = [fmean(step) for step in zip(*losses, strict=True)]
    for step, loss in enumerate(curve, start=1):
        ctx.table("Loss curve", [labels | {"step": step, "loss": loss}])
    for rank, facts in enumerate(team.gather(LoaderRun.describe)):
        ctx.table("Ranks in the training run", [labels | {"rank": rank} | facts])
    return ranks.check(ctx, "loss falls to under half", curve[-1] / curve[0], 0.5, **labels)
