"""Recorded tensors: their values, in memory or on disk, and their layouts."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.models.tensor_values import is_inexact, is_sharded, is_strided, shape_of, whole
from torchrig.torch_internals.autograd import view_base

_SMALLEST_SPILLED_BYTES = 2**16  # a smaller activation is not worth a file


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
        stride: tuple[int, ...] = ()
        offset = 0
        placement = None
        if is_sharded(tensor):
            placement = tensor.device_mesh, tensor.placements  # type: ignore[attr-defined]
        elif is_strided(tensor):
            stride = tensor.stride()
            offset = int(tensor.storage_offset())
        return TensorLayout(
            shape=shape_of(tensor),
            dtype=tensor.dtype,
            stride=stride,
            offset=offset,
            on_cpu=tensor.device.type == "cpu",
            requires_grad=tensor.requires_grad,
            form="nested" if tensor.is_nested else str(tensor.layout),
            placement=placement,
        )

    @property
    def is_partial(self) -> bool:
        """Whether it is a DTensor awaiting a sum over ranks, which `fill` cannot rebuild."""
        if not self.placement:
            return False
        _, placements = self.placement
        return any(placement.is_partial() for placement in placements)

    @property
    def kind(self) -> str:
        """The kind of its numbers. A mask of one kind has other values than a mask of another."""
        if self.dtype == torch.bool:
            return "boolean"
        return "inexact" if is_inexact(self.dtype) else "integer"

    def fill(self, values: Tensor, device: Any, dtype: torch.dtype) -> Tensor:
        """Return a new tensor with this layout and these values. Gaps between elements are zero."""
        if self.placement:
            return self._distribute(values.to(device=device, dtype=dtype, copy=True))
        if self._plain_copy_suffices(values):
            return values.to(device=device, dtype=dtype, copy=True)

        last_index = sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )
        storage = torch.zeros(self.offset + max(last_index, 0) + 1, dtype=dtype, device="cpu")
        # All elements along a broadcast axis share their memory, so only the first is written.
        distinct = tuple(slice(1) if step == 0 else slice(None) for step in self.stride)
        storage.as_strided(self.shape, self.stride, self.offset)[distinct] = values.cpu()[distinct]
        return storage.to(device).as_strided(self.shape, self.stride, self.offset).detach()

    def _plain_copy_suffices(self, values: Tensor) -> bool:
        """Whether `values.to(...)` gives this layout, so that no storage need be built for it."""
        if not is_strided(values) or len(self.stride) != values.ndim:
            return True  # there are no strides to restore
        has_this_layout = self.offset == 0 and self.stride == values.stride()
        return values.is_contiguous() and (has_this_layout or not values.numel())

    def _distribute(self, values: Tensor) -> Tensor:
        from torch.distributed.tensor import Replicate, distribute_tensor

        mesh, placements = self.placement
        placements = [Replicate() if place.is_partial() else place for place in placements]
        return distribute_tensor(values.contiguous(), mesh, placements, src_data_rank=None)


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A recorded tensor, whose values are in memory, in a file, or computed on demand."""

    layout: TensorLayout
    where: Tensor | Path | Callable[[], Tensor]

    def values(self) -> Tensor:
        """Return the values, on the CPU. The caller must not change them."""
        if isinstance(self.where, Tensor):
            return self.where
        if isinstance(self.where, Path):
            return torch.load(self.where)
        return self.where()


class Store:
    """Keeps tensors in memory up to a budget, and in a temporary folder past it."""

    def __init__(self, budget_bytes: float) -> None:
        self._free_bytes = budget_bytes
        self._folder = tempfile.TemporaryDirectory(prefix="torchrig-compare-")
        self.spilled = 0  # how many tensors went to disk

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
        """Return a context in which autograd's saved activations also go to disk past a budget."""
        free_bytes = self._free_bytes / 2  # activations get half of what the store has left

        def pack(tensor: Tensor) -> Tensor | StoredTensor:
            nonlocal free_bytes
            if type(tensor) is not Tensor or not is_strided(tensor):
                return tensor.detach()
            # Only activations on the CPU are moved, and no weight or view of one.
            if tensor.device.type != "cpu" or isinstance(view_base(tensor), torch.nn.Parameter):
                return tensor.detach()
            free_bytes -= tensor.nbytes
            if free_bytes >= 0 or tensor.nbytes < _SMALLEST_SPILLED_BYTES:
                return tensor.detach()
            return self.keep(tensor)

        def unpack(saved: Tensor | StoredTensor) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            return saved.layout.fill(saved.values(), "cpu", saved.layout.dtype)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
