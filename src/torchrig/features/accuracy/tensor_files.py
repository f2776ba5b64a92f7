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
    """A folder of arrays, each named by its digest. An Entry says which of them make a tensor."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries: dict[StoredTensor, Entry] = {}
        # Files that were already in the folder are written again, since an interrupted save may
        # have cut them short. So this has only the digests that this object wrote.
        self._written: set[str] = set()
        self._loaded: dict[int, StoredTensor] = {}  # one tensor that was passed twice stays one

    def put(self, tensor: Tensor) -> Entry:
        """Write a tensor, and return the entry that `read` reads it back from."""
        return self._put(tensor.detach().cpu(), TensorLayout.of(tensor))

    def put_recorded(self, stored: StoredTensor) -> Entry:
        """Write a recorded tensor once. Its entry's `id` lets it be read back as one tensor."""
        if stored not in self._entries:
            entry = self._put(stored.values(), stored.layout)
            self._entries[stored] = entry | {"id": len(self._entries)}
        return self._entries[stored]

    def read(self, entry: Entry) -> StoredTensor:
        """Return the tensor that `entry` describes. Its values are read from disk on demand."""
        layout = TensorLayout(
            shape=torch.Size(entry["shape"]),
            dtype=named_dtype(entry["dtype"]),
            stride=tuple(entry["stride"]),
            offset=entry["offset"],
            on_cpu=entry["on_cpu"],
            requires_grad=entry["requires_grad"],
            form=entry["form"],
        )
        stored = StoredTensor(layout, partial(self._load_values, entry))
        if "id" in entry:
            return self._loaded.setdefault(entry["id"], stored)
        return stored

    def _put(self, values: Tensor, layout: TensorLayout) -> Entry:
        if values.is_nested:
            raise RigError("A reference with nested tensors cannot be saved.")
        entry = {name: value for name, value in vars(layout).items() if name != "placement"}
        entry |= {"shape": list(layout.shape), "dtype": dtype_name(layout.dtype)}
        if is_sparse(values):
            values = values.to_sparse_coo().coalesce()
            entry["indices"] = self._write(values.indices())
            values = values.values()
        return entry | {"values": self._write(values)}

    def _load_values(self, entry: Entry) -> Tensor:
        values = self._read(entry["values"], named_dtype(entry["dtype"]))
        if "indices" not in entry:
            return values
        indices = self._read(entry["indices"], torch.int64)
        sparse = torch.sparse_coo_tensor(indices, values, entry["shape"], check_invariants=True)
        layout_name = entry["form"].rpartition(".")[2]  # as in "torch.sparse_csr"
        return sparse.coalesce().to_sparse(layout=getattr(torch, layout_name))

    def _write(self, tensor: Tensor) -> str:
        """Write a dense tensor, and return the digest that names its file."""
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
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype in torch {torch.__version__}")
    return dtype


def _digest(array: np.ndarray) -> str:
    checksum = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    checksum.update(array.tobytes())
    return checksum.hexdigest()[:32]
