"""Stores tensors as NumPy files, which run no code when loaded. Equal tensors share a file."""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.models.tensor_values import dtype_name, is_sparse

Entry = dict[str, Any]  # a tensor's layout and files, as JSON


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[StoredTensor, Entry] = {}
        self._written: set[str] = set()  # a file from an interrupted save may be cut short
        self._kept: dict[int, StoredTensor] = {}  # one tensor that was passed twice stays one

    def put(self, tensor: Tensor) -> Entry:
        return self._put(tensor.detach().cpu(), TensorLayout.of(tensor))

    def put_kept(self, kept: StoredTensor) -> Entry:
        if kept not in self._entries:
            self._entries[kept] = self._put(kept.values(), kept.layout) | {"id": len(self._entries)}
        return self._entries[kept]

    def kept(self, entry: Entry) -> StoredTensor:
        """The tensor that `entry` describes. Its values are read from disk on demand."""
        layout = TensorLayout(
            torch.Size(entry["shape"]),
            named_dtype(entry["dtype"]),
            tuple(entry["stride"]),
            entry["offset"],
            entry["on_cpu"],
            entry["requires_grad"],
            entry["form"],
        )
        kept = StoredTensor(layout, partial(self._tensor, entry))
        return self._kept.setdefault(entry["id"], kept) if "id" in entry else kept

    def _put(self, values: Tensor, layout: TensorLayout) -> Entry:
        if values.is_nested:
            raise RigError("A reference with nested tensors cannot be saved.")
        entry = {name: value for name, value in vars(layout).items() if name != "placement"}
        entry |= {"shape": list(layout.shape), "dtype": dtype_name(layout.dtype)}
        if is_sparse(values):
            values = values.to_sparse_coo().coalesce()
            entry["indices"], values = self._write(values.indices()), values.values()
        return entry | {"values": self._write(values)}

    def _tensor(self, entry: Entry) -> Tensor:
        values = self._read(entry["values"], named_dtype(entry["dtype"]))
        if "indices" not in entry:
            return values
        indices = self._read(entry["indices"], torch.int64)
        sparse = torch.sparse_coo_tensor(indices, values, entry["shape"], check_invariants=True)
        return sparse.coalesce().to_sparse(layout=getattr(torch, entry["form"].rpartition(".")[2]))

    def _write(self, tensor: Tensor) -> str:
        if tensor.is_floating_point() and tensor.itemsize < 4:  # NumPy has no bfloat16 or float8
            tensor = tensor.float()
        array = tensor.resolve_conj().contiguous().numpy()
        name = _digest(array)
        self._folder.mkdir(parents=True, exist_ok=True)
        if name not in self._written:
            np.save(self._folder / f"{name}.npy", array, allow_pickle=False)
            self._written.add(name)
        return name

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        try:
            if not re.fullmatch(r"[0-9a-f]+", name):
                raise ValueError("that is not a hexadecimal digest")
            array = np.load(self._folder / f"{name}.npy", allow_pickle=False)
            if _digest(array) != name:
                raise ValueError("its contents have changed")
        except (OSError, ValueError, EOFError) as error:
            raise RigError(f"The saved reference is damaged, at {name}.npy: {error}") from None
        return torch.from_numpy(array).to(dtype)


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype in torch {torch.__version__}")
    return dtype


def _digest(array: np.ndarray) -> str:
    found = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    found.update(array.tobytes())
    return found.hexdigest()[:32]
