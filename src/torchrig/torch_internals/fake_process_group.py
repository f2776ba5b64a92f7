"""A process group backend whose collectives return at once and send nothing."""

from functools import cache
from typing import Any

import torch.distributed as dist

from torchrig.torch_internals.lookup import private


@cache
def fake_backend() -> str:
    """Register the backend, and return its name."""
    feature = "Timing a step without its communication"
    group_class = private("torch._C._distributed_c10d.FakeProcessGroup", feature)

    def build(group: Any, options: Any) -> Any:
        if hasattr(group_class, "_create_internal"):  # from torch 2.10
            return group_class._create_internal(group.group_rank, group.group_size, options)
        return group_class(group.group_rank, group.group_size)

    dist.Backend.register_backend("fake", build, extended_api=True, devices=["cpu", "cuda", "xpu"])
    return "fake"
