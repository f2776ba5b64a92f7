"""The memory behind a tensor, and fake tensors, which have shapes and no values."""

from typing import Any

from torch import Tensor, UntypedStorage

from torchrig.torch_internals.lookup import private, private_attribute


def storage_id(storage: UntypedStorage) -> int:
    """Return a number that no other live storage has.

    Unlike `data_ptr`, this also tells the storages of fake tensors apart.
    """
    return private_attribute(storage, "_cdata", "Telling which tensors share memory")


def uncoalesced_values(sparse: Tensor) -> Tensor:
    """Return the values that a sparse COO tensor stores, even if it is not coalesced.

    The public `values()` refuses such a tensor.
    """
    return private_attribute(sparse, "_values", "Comparing sparse tensors")()


def stored_elements(sparse: Tensor) -> int:
    """Count the values that a sparse tensor of any layout stores."""
    if sparse.is_sparse:
        return uncoalesced_values(sparse).numel()
    return sparse.values().numel()


def new_fake_mode() -> Any:
    """Return a context in which operators make fake tensors. Their inputs may be real."""
    return _fake_tensor_class("FakeTensorMode")(allow_non_fake_inputs=True)


def is_fake(value: Any) -> bool:
    return isinstance(value, _fake_tensor_class("FakeTensor"))


def needs_values_errors() -> tuple[type[Exception], ...]:
    """Return the errors of an operator whose result depends on a fake tensor's values."""
    return (
        _fake_tensor_class("DataDependentOutputException"),
        _fake_tensor_class("DynamicOutputShapeException"),
    )


def no_fake_kernel_errors() -> tuple[type[Exception], ...]:
    """Return the errors of an operator that cannot run on fake tensors at all."""
    return _fake_tensor_class("UnsupportedOperatorException"), NotImplementedError


def _fake_tensor_class(name: str) -> Any:
    return private(f"torch._subclasses.fake_tensor.{name}", "Running a model without its weights")
