"""The iterator of a DataLoader, which has no public class."""

from typing import Any

from torchrig.torch_internals.lookup import private, private_attribute

_FEATURE = "Timing a DataLoader"


def iterator_class() -> Any:
    return private("torch.utils.data.dataloader._BaseDataLoaderIter", _FEATURE)


def workers_of(iterator: Any) -> int:
    return private_attribute(iterator, "_num_workers", _FEATURE)


def batch_size_of(iterator: Any) -> int | None:
    sampler = private_attribute(iterator, "_index_sampler", _FEATURE)
    return getattr(sampler, "batch_size", None)
