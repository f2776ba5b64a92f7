"""A run's training batches and its held-out ones, in an order that depends on the seed alone."""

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

_MOST_HELD_OUT = 0.2  # of a data set


@dataclass(frozen=True)
class Batches:
    training: Iterator[Any]  # it has no end
    held_out: list[Any]
    source: str  # of the held-out batches, for the report


def of_task(task: Task, batch: int, eval_batches: int) -> Batches:
    held_out = [task(batch) for _ in range(eval_batches)]
    return Batches(map(task, itertools.repeat(batch)), held_out, "a generated task")


def of_data(work: Workload, batch: int | None, eval_batches: int, seed: int) -> Batches:
    """Iterate the model's own data. Without a split of its own, some of it is held out."""
    training, *own_split = (_as_loader(data, batch, work) for data in work.data)
    if isinstance(training.sampler, DistributedSampler) and training.sampler.num_replicas > 1:
        raise RigError(
            f"{work.name}: return a loader of whole batches, which the ranks then split."
        )
    skipped = 0
    if own_split:
        evaluation, source = own_split[0], "its own held-out data"
    elif isinstance(training.dataset, IterableDataset):
        evaluation, skipped, source = training, eval_batches, "the first batches of its stream"
    else:
        training, evaluation = _split(training, eval_batches, work.samples or 1)
        source = "samples of its data that are never trained on"
    with seeded(seed):
        held_out = list(itertools.islice(evaluation, eval_batches))
    if not held_out:
        raise RigError(f"{work.name}: its data is too small to hold a batch out.")
    return Batches(_epochs(work.name, training, skipped, seed), held_out, source)


def _as_loader(data: Any, batch: int | None, work: Workload) -> DataLoader[Any]:
    if not isinstance(data, DataLoader):
        size, shuffle = batch or work.samples or 1, not isinstance(data, IterableDataset)
        return DataLoader(data, size, shuffle, drop_last=not shuffle or len(data) >= size)
    if batch and data.batch_size not in (None, batch):
        sampler = None if isinstance(data.dataset, IterableDataset) else data.sampler
        return _like(data, data.dataset, batch_size=batch, sampler=sampler, drop_last=True)
    return data


def _like(loader: DataLoader[Any], dataset: Any, **order: Any) -> DataLoader[Any]:
    kept = ("collate_fn", "num_workers", "worker_init_fn", "generator", "pin_memory")
    return DataLoader(dataset, **order, **{name: getattr(loader, name) for name in kept})


def _split(
    loader: DataLoader[Any], eval_batches: int, samples: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    """Every arm and seed holds the same samples out. The rest keep the loader's own order."""
    size = None if loader.batch_sampler is None else loader.batch_size or samples
    total = len(loader.dataset)  # type: ignore[arg-type]
    count = min(eval_batches * (size or 1), int(_MOST_HELD_OUT * total))
    held = random.Random(0).sample(range(total), count)
    order: dict[str, Any]
    if loader.batch_sampler is None:  # each item is a batch
        order = {"batch_size": None, "sampler": _Without(loader.sampler, set(held))}
    elif loader.batch_size is None:
        order = {"batch_sampler": _Without(loader.batch_sampler, set(held))}
    else:
        kept = _Without(loader.sampler, set(held))
        order = {"batch_sampler": BatchSampler(kept, loader.batch_size, drop_last=True)}
    evaluation = _like(loader, Subset(loader.dataset, held), batch_size=size)
    return _like(loader, loader.dataset, **order), evaluation


@dataclass
class _Without:
    """A sampler, or a batch sampler, without the held-out indices."""

    sampler: Iterable[Any]
    held: set[int]
    epoch: int = 0

    def __iter__(self) -> Iterator[Any]:
        getattr(self.sampler, "set_epoch", lambda _: None)(self.epoch)
        self.epoch += 1
        for item in self.sampler:
            if not isinstance(item, list | tuple):
                yield from [item] if int(item) not in self.held else []
            elif kept := [index for index in item if int(index) not in self.held]:
                yield kept


def _epochs(name: str, loader: DataLoader[Any], skipped: int, seed: int) -> Iterator[Any]:
    """Each fetch has a seed of its own, so that a model's dropout cannot change the data."""
    seeds, end = random.Random(seed), object()
    while True:
        with seeded(seeds.getrandbits(32)):
            epoch = itertools.islice(loader, skipped, None)
        for count in itertools.count():
            with seeded(seeds.getrandbits(32)):
                batch = next(epoch, end)
            if batch is end and not count:
                raise RigError(f"{name}: its data leaves no whole batch to train on.")
            if batch is end:
                break
            yield batch
