"""Draws a run's training and held-out batches, in an order that depends on the seed alone."""

import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset

from torchrig.core.errors import RigError
from torchrig.models.catalog import seeded
from torchrig.models.tasks import Task
from torchrig.models.workload import Workload

_MOST_HELD_OUT = 0.2  # the largest share of a data set that is held out


@dataclass(frozen=True)
class Batches:
    training: Iterator[Any]  # it has no end
    held_out: list[Any]
    source: str  # of the held-out batches, for the report


def from_task(task: Task, batch: int, eval_batches: int) -> Batches:
    held_out = [task(batch) for _ in range(eval_batches)]
    return Batches(map(task, itertools.repeat(batch)), held_out, "a generated task")


def from_model_data(work: Workload, batch: int | None, eval_batches: int, seed: int) -> Batches:
    """Iterate the model's own data. Without a split of its own, some of it is held out."""
    loaders = [_as_loader(data, batch, work) for data in work.data]
    training = loaders[0]
    if isinstance(training.sampler, DistributedSampler) and training.sampler.num_replicas > 1:
        raise RigError(
            f"{work.name}: return a loader of whole batches, which the ranks then split."
        )

    skipped_batches = 0
    if len(loaders) > 1:
        evaluation = loaders[1]
        source = "its own held-out data"
    elif isinstance(training.dataset, IterableDataset):
        evaluation = training
        skipped_batches = eval_batches
        source = "the first batches of its stream"
    else:
        training, evaluation = _split(training, eval_batches, work.samples or 1)
        source = "samples of its data that are never trained on"

    with seeded(seed):
        held_out = list(itertools.islice(evaluation, eval_batches))
    if not held_out:
        raise RigError(f"{work.name}: its data is too small to hold a batch out.")
    return Batches(_endless_epochs(work.name, training, skipped_batches, seed), held_out, source)


def _as_loader(data: Any, batch: int | None, work: Workload) -> DataLoader[Any]:
    """Return a loader for a Dataset or a DataLoader, with batches of `batch` if that is set."""
    if not isinstance(data, DataLoader):
        size = batch or work.samples or 1
        is_stream = isinstance(data, IterableDataset)
        drop_last = is_stream or len(data) >= size  # a tiny data set keeps its only batch
        return DataLoader(data, batch_size=size, shuffle=not is_stream, drop_last=drop_last)

    if batch and data.batch_size not in (None, batch):
        sampler = None if isinstance(data.dataset, IterableDataset) else data.sampler
        return _copy_loader(data, data.dataset, batch_size=batch, sampler=sampler, drop_last=True)
    return data


def _copy_loader(loader: DataLoader[Any], dataset: Any, **batching: Any) -> DataLoader[Any]:
    """Return a loader that loads as `loader` does, with another data set and batching."""
    return DataLoader(
        dataset,
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        generator=loader.generator,
        pin_memory=loader.pin_memory,
        **batching,
    )


def _split(
    loader: DataLoader[Any], eval_batches: int, default_batch_size: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """Return a loader for training and one for evaluation.

    Every arm and seed holds the same samples out. The rest keep the loader's own order.
    """
    items_are_batches = loader.batch_sampler is None
    batch_size = None if items_are_batches else loader.batch_size or default_batch_size
    item_count = len(loader.dataset)  # type: ignore[arg-type]
    held_out_count = min(eval_batches * (batch_size or 1), int(_MOST_HELD_OUT * item_count))
    held_out = random.Random(0).sample(range(item_count), held_out_count)
    evaluation = _copy_loader(loader, Subset(loader.dataset, held_out), batch_size=batch_size)

    sampler = _SamplerWithout(loader.sampler, set(held_out))
    batching: dict[str, Any]
    if loader.batch_sampler is None:
        batching = {"batch_size": None, "sampler": sampler}
    elif loader.batch_size is None:  # the loader was given a batch sampler
        batching = {"batch_sampler": _SamplerWithout(loader.batch_sampler, set(held_out))}
    else:
        batching = {"batch_sampler": BatchSampler(sampler, loader.batch_size, drop_last=True)}
    return _copy_loader(loader, loader.dataset, **batching), evaluation


@dataclass
class _SamplerWithout:
    """A sampler, or a batch sampler, without the held-out indices."""

    sampler: Iterable[Any]
    held_out: set[int]
    epoch: int = 0

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        self.epoch += 1

        for item in self.sampler:
            if isinstance(item, list | tuple):
                batch = [index for index in item if int(index) not in self.held_out]
                if batch:
                    yield batch
            elif int(item) not in self.held_out:
                yield item


def _endless_epochs(
    model_name: str, loader: DataLoader[Any], skipped_batches: int, seed: int
) -> Iterator[Any]:
    """Yield the loader's batches for ever, without the first `skipped_batches` of each epoch.

    Each fetch has a seed of its own, so that a model's dropout cannot change the data.
    """
    seeds = random.Random(seed)
    end_of_epoch = object()
    while True:
        with seeded(seeds.getrandbits(32)):
            epoch = itertools.islice(loader, skipped_batches, None)

        batch_count = 0
        while True:
            with seeded(seeds.getrandbits(32)):
                batch = next(epoch, end_of_epoch)
            if batch is end_of_epoch:
                break
            batch_count += 1
            yield batch
        if batch_count == 0:
            raise RigError(f"{model_name}: its data leaves no whole batch to train on.")
