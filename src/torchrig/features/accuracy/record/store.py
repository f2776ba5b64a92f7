"""Recorded tensors: their values, in memory or on disk, and their layouts."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.models.tensor_values import is_sharded, is_strided, shape_of, whole
from torchrig.torch_internals.autograd import view_base


@dataclass(frozen=True)
class TensorLayout:
    """Everything about a tensor except its values.

    Some faults need a particular stride or storage offset, which `clone()` would lose.
    """

    shape: torch.Size
    dtype: torch.dtype
    stride: tuple[int, ...]
    offset: int
    on_cpu: bool
    requires_grad: bool
    form: str = "torch.strided"  # or another of torch's layouts, or "nested"
    placement: Any = None  # a DTensor's mesh and placements

    @staticmethod
    def of(tensor: Tensor) -> "TensorLayout":
        stride, offset, placement = (), 0, None
        if is_sharded(tensor):
            placement = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
        elif is_strided(tensor):
            stride, offset = tensor.stride(), int(tensor.storage_offset())  # type: ignore[assignment]
        return TensorLayout(
            shape_of(tensor),
            tensor.dtype,
            stride,
            offset,
            tensor.device.type == "cpu",
            tensor.requires_grad,
            "nested" if tensor.is_nested else str(tensor.layout),
            placement,
        )

    @property
    def is_partial(self) -> bool:
        """Whether it is a DTensor awaiting a sum over ranks, which `fill` cannot rebuild."""
        return bool(self.placement) and any(each.is_partial() for each in self.placement[1])

    def fill(self, values: Tensor, device: Any, dtype: torch.dtype) -> Tensor:
        """A new tensor with this layout and these values. Gaps between its elements are zero."""
        if self.placement:
            from torch.distributed.tensor import Replicate, distribute_tensor

            mesh, placements = self.placement
            placements = [Replicate() if each.is_partial() else each for each in placements]
            copy = values.to(device=device, dtype=dtype, copy=True).contiguous()
            return distribute_tensor(copy, mesh, placements, src_data_rank=None)
        if not is_strided(values) or len(self.stride) != values.ndim:
            return values.to(device=device, dtype=dtype, copy=True)
        alike = not values.numel() or (self.offset == 0 and self.stride == values.stride())
        if alike and values.is_contiguous():
            return values.to(device=device, dtype=dtype, copy=True)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        flat = torch.zeros(self.offset + max(last, 0) + 1, dtype=dtype, device="cpu")
        once = tuple(slice(1 if step == 0 else None) for step in self.stride)  # broadcast axes
        flat.as_strided(self.shape, self.stride, self.offset)[once] = values.cpu()[once]
        return flat.to(device).as_strided(self.shape, self.stride, self.offset).detach()


@dataclass(frozen=True, eq=False)
class StoredTensor:
    layout: TensorLayout
    where: Tensor | Path | Callable[[], Tensor]

    def values(self) -> Tensor:
        """The values, on the CPU. The caller must not change them."""
        if isinstance(self.where, Tensor):
            return self.where
        return torch.load(self.where) if isinstance(self.where, Path) else self.where()


class Store:
    """Keeps tensors in memory up to a budget, and in a temporary folder past it."""

    def __init__(self, budget_bytes: float) -> None:
        self._free_bytes = budget_bytes
        self._folder = tempfile.TemporaryDirectory(prefix="torchrig-compare-")
        self.spilled = 0

    def close(self) -> None:
        self._folder.cleanup()

    def keep(self, tensor: Tensor, *, copy: bool = True) -> StoredTensor:
        """Store a tensor. It is copied by default, since it may later be changed in place."""
        values = whole(tensor.detach()).to("cpu", copy=copy)
        if not is_strided(values):  # a file would lose which nested tensors are ragged alike
            return StoredTensor(TensorLayout.of(tensor), values)
        if values.nbytes <= self._free_bytes:
            self._free_bytes -= values.nbytes
            return StoredTensor(TensorLayout.of(tensor), values)
        self.spilled += 1
        path = Path(self._folder.name) / f"{self.spilled}.pt"
        torch.save(values, path)
        return StoredTensor(TensorLayout.of(tensor), path)

    def saving_activations(self) -> Any:
        """A context in which the activations that autograd saves also go to disk past a budget."""
        free_bytes = self._free_bytes / 2

        def pack(tensor: Tensor) -> Tensor | StoredTensor:
            nonlocal free_bytes
            if type(tensor) is not Tensor or not is_strided(tensor):
                return tensor.detach()
            if tensor.device.type != "cpu" or isinstance(view_base(tensor), torch.nn.Parameter):
                return tensor.detach()
            free_bytes -= tensor.nbytes
            return (
                tensor.detach() if free_bytes >= 0 or tensor.nbytes < 2**16 else self.keep(tensor)
            )

        def unpack(saved: Tensor | StoredTensor) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            return saved.layout.fill(saved.values(), "cpu", saved.layout.dtype)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
