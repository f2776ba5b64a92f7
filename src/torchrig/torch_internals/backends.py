"""Private calls into oneDNN and torch-xla."""

import os
from typing import Any

import torch

from torchrig.torch_internals.lookup import private_attribute

_ONEDNN_CHECK_BY_DTYPE = {
    "bfloat16": "_is_mkldnn_bf16_supported",
    "float16": "_is_mkldnn_fp16_supported",
}


def onednn_allows(dtype: str) -> bool:
    """Say whether oneDNN, torch's library of CPU kernels, may use the instructions for `dtype`.

    The variable ONEDNN_MAX_CPU_ISA can forbid instructions that the CPU has.
    """
    check_name = _ONEDNN_CHECK_BY_DTYPE.get(dtype)
    if check_name is None:
        return True
    is_limited = "ONEDNN_MAX_CPU_ISA" in os.environ or "DNNL_MAX_CPU_ISA" in os.environ
    # Every job asks this as it describes its device. So a torch that lacks the check is an error
    # only if the user has set a limit.
    if not is_limited and not hasattr(torch.ops.mkldnn, check_name):
        return True
    feature = "Telling what ONEDNN_MAX_CPU_ISA allows"
    is_supported = private_attribute(torch.ops.mkldnn, check_name, feature)
    return bool(is_supported())


def is_xla_initialized(torch_xla: Any) -> bool:
    return _xla_binding(torch_xla, "_xla_runtime_is_initialized")()


def set_xla_matmul_precision(torch_xla: Any, precision: str) -> None:
    _xla_binding(torch_xla, "_xla_set_mat_mul_precision")(precision)


def _xla_binding(torch_xla: Any, name: str) -> Any:
    """Return a function of torch-xla's C++ extension."""
    feature = "Running on an XLA device"
    extension = private_attribute(torch_xla, "_XLAC", feature)
    return private_attribute(extension, name, feature)
