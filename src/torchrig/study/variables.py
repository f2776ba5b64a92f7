"""The environment variables that change speed or numerics."""

import os
import re

from torchrig.files import digest
from torchrig.spec import THREAD_VARIABLES

_TUNING = (
    *("ATEN_", "CUBLAS", "CUDA_", "CUDNN_", "DNNL_", "GOMP_", "HIP_", "KMP_", "MALLOC_", "MKL_"),
    *("NCCL_", "NVIDIA_TF32", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "ROCR_", "TORCH_"),
    *("TORCHINDUCTOR_", "GLOO_"),
)
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)(API)?KEY($|_)")
# Anybody may name a variable TORCH_*. Of those, only these are known to hold a setting.
_TORCHS_OWN = re.compile(
    "(PY)?TORCH_(.*ALLOC_CONF|.*ARCH|BLAS|COMPILE|CPP_LOG|CUDNN|DISTRIBUTED|LINALG|LOGS|NCCL|TUNABLE)"
)


def tuning_variables() -> dict[str, str]:
    """For the job. Paths change no speed, and may name the user."""
    ignored = (*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES", "CUDA_VERSION")
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_TUNING) and name not in ignored and "/" not in value
    }


def recorded_variables() -> dict[str, str]:
    """For a record. A secret is left out, and a value that may be one is only a digest."""
    recorded = {}
    for name, value in tuning_variables().items():
        if _SECRET.search(name):
            continue
        is_plain = re.fullmatch(r"-?\d{0,6}|true|false|on|off", value, re.IGNORECASE)
        if name.startswith(("TORCH_", "PYTORCH_")) and not (is_plain or _TORCHS_OWN.match(name)):
            value = f"hidden ({digest(value)[:6]})"
        recorded[name] = value
    return recorded
