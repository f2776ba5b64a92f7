"""Trains an MLP from a DataLoader, on one rank and on all, to show that its loss falls."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from torchrig.core.metrics import Metric
from torchrig.features.parallel import ranks
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.features.training.emulation import would_overrun
from torchrig.models import catalog
from torchrig.models.tasks import clusters
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer, adam, autocast_to
from torchrig.models.training_loop import train
from torchrig.models.workload import Sizes, Workload
from torchrig.torch_internals import cuda
from torchrig.worker.context import Context


class Clusters(TensorDataset):
    """Synthetic points and their classes, which an MLP learns in a few steps."""

    def __init__(self, size: int, features: int, classes: int, seed: int) -> None:
        draw = clusters([features], classes, torch.Generator().manual_seed(seed))
        super().__init__(*draw(size))


class LoaderRun:
    """This rank's part of a training run. The global batches do not depend on the rank count."""

    def __init__(
        self,
        work: Workload,
        data: Clusters,
        device: torch.device,
        group: Any,
        autocast: torch.dtype | None,
        workers: int,
    ) -> None:
        ranks = group.size()
        self.device = device
        self.work = work.copy(device)
        if ranks > 1:
            self.work = self.work.using(
                DistributedDataParallel(self.work.module, process_group=group)
            )
        self.trainer = Trainer([self.work], device, autocast, partial(adam, lr=1e-3))
        self.sampler = DistributedSampler[Any](data, ranks, group.rank())
        self.loader = DataLoader(
            data,
            batch_size=work.chunks(ranks)[0].batch,
            sampler=self.sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=cuda.is_cuda(device),
            drop_last=True,
        )

    def epoch(self) -> list[Tensor]:
        """Train for an epoch. The losses stay on the device, as reading one would synchronise."""
        losses = list(train(self.trainer, ([batch] for batch in self._batches())))
        self.sampler.set_epoch(self.sampler.epoch + 1)
        return losses

    def describe(self) -> dict[str, Any]:
        """The device, the shape and the dtypes that this rank really used in its last step."""
        batch = self.trainer.chunks[0]
        module: nn.Module = getattr(batch.module, "module", batch.module)  # without DDP's wrapper
        with torch.no_grad(), autocast_to(self.device, self.trainer.autocast):
            output = batch.using(module).forward()
            loss = batch.loss(output)
        assert batch.targets is not None
        return {
            "on": str(output.device),
            "shard": " x ".join(map(str, batch.args[0].shape)),
            "inputs": batch.args[0].dtype,
            "labels": batch.targets.dtype,
            "weights": next(module.parameters()).dtype,
            "outputs": output.dtype,
            "loss": loss.dtype,
        }

    def _batches(self) -> Iterator[Workload]:
        for batch in self.loader:
            points, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
            yield replace(self.work, args=(points,), targets=labels)


EPOCHS = 4
SUBJECT = "built-in MLP"
NOT_YOUR_MODEL = (
    f"The loss curve and the loader throughput are those of a {SUBJECT} on synthetic data,"
    " whatever `model` is. They say nothing of your own model or loader."
)
LOADER_THROUGHPUT = Metric("loader_throughput", "samples/s", "higher")


def train_from_loader(ctx: Context, autocast: torch.dtype | None, workers: int, steps: int) -> None:
    """Check that the loss falls on one rank and on all, and then time an epoch of each."""
    ctx.progress("mlp: training from a DataLoader")
    work = catalog.load("mlp", Sizes(batch=64).with_divisible_batch(ctx.world_size), seed=ctx.seed)
    steps_per_epoch = math.ceil(max(steps, 16) / EPOCHS)
    dataset = Clusters(size=work.batch * steps_per_epoch, features=784, classes=10, seed=ctx.seed)
    build = partial(LoaderRun, work, dataset, ctx.device, autocast=autocast, workers=workers)

    precision = f"{dtype_name(autocast)} autocast" if autocast else "float32"
    if autocast and "autocast" not in ctx.configured:
        # The steps run four times: to learn and then to be timed, each on one rank and on all.
        reason = would_overrun(ctx, work, autocast, 4 * steps)
        if reason:
            ctx.omit(f"the training run in {precision}", reason)
            return
    if all(finding["text"] != NOT_YOUR_MODEL for finding in ctx.partial_record["findings"]):
        ctx.finding(NOT_YOUR_MODEL)

    epochs = {}  # the epoch to time, for each number of ranks
    for count in sorted({1, ctx.world_size}):
        group = RankGroup(ctx, count, build)
        learned = _check_learning(group, {"precision": precision, "ranks": count})
        if learned and not ranks.too_few_cores(ctx, count):
            epochs[count] = group.variant(lambda run: run.epoch)
    if not epochs:
        return

    timings = ctx.time(epochs)
    for count in epochs:
        labels = {"precision": precision, "ranks": count, "workers": workers}
        row = ctx.record_rate(LOADER_THROUGHPUT, len(dataset), "", timings, count, **labels)
        row["resources"] = ranks.resources(ctx, count)
        row["subject"] = SUBJECT


def _check_learning(group: RankGroup[LoaderRun], labels: dict[str, Any]) -> bool:
    """Train, record the loss curve, and check that the loss fell."""

    def train_all_epochs(run: LoaderRun) -> list[float]:
        losses = []
        for _ in range(EPOCHS):
            losses += [float(loss) for loss in run.epoch()]
        return losses

    ctx = group.ctx
    losses_by_rank = group.gather(train_all_epochs)
    curve = [fmean(losses) for losses in zip(*losses_by_rank, strict=True)]

    run = {"subject": SUBJECT} | labels
    for step, loss in enumerate(curve, start=1):
        ctx.table("Loss curve", [run | {"step": step, "loss": loss}])
    for rank, facts in enumerate(group.gather(LoaderRun.describe)):
        ctx.table("Ranks in the training run", [run | {"rank": rank} | facts])
    return ctx.check("loss falls to under half", curve[-1] / curve[0], 0.5, **labels)
