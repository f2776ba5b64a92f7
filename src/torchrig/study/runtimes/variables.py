"""The environment variables that change speed or numerics."""

import os
import re
from pathlib import Path

from torchrig.core.files import digest, file_digest
from torchrig.core.spec import THREAD_VARIABLES

# The prefixes of those variables' names.
_TUNING = (
    *("ATEN_", "CUBLAS", "CUDA_", "CUDNN_", "DNNL_", "GOMP_", "HIP_", "KMP_", "MALLOC_", "MKL_"),
    *("NCCL_", "NVIDIA_TF32", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "ROCR_", "TORCH_"),
    *("TORCHINDUCTOR_", "TRITON_", "GLOO_", "XLA_", "PJRT_", "TPU_", "LIBTPU_"),
    *("HIPBLASLT_", "HSA_", "MIOPEN_", "RCCL_", "ROCBLAS_"),
)
_NAMES_AN_OUTPUT_FILE = re.compile("DEBUG|DUMP|LOG|TUNABLE")  # files that a job writes
# Here the name alone marks a secret, since no setting that we record has such a name.
# `secret_rules.is_secret` also weighs the value, so as not to take a model's settings for secrets.
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)(API)?KEY($|_)")
# Anybody may name a variable TORCH_* or TRITON_*. Of those, only these are known to hold a setting.
_OPEN_PREFIXES = ("TORCH_", "PYTORCH_", "TRITON_")
_KNOWN_SETTING = re.compile(
    "(PY)?TORCH_(.*ALLOC_CONF|.*ARCH|BLAS|COMPILE|CPP_LOG|CUDNN|DISTRIBUTED|LINALG|LOGS|NCCL|TUNABLE)"
    "|TRITON_(F32_DEFAULT|.*ARCH)"
)


def tuning_variables() -> dict[str, str]:
    """Return the variables to pass to a job.

    A variable with a path is passed only if it names an existing input file. So folders, such as
    CUDA_HOME, and the files that a job would write are left out.
    """
    ignored = (*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES", "CUDA_VERSION")
    variables = {}
    for name, value in sorted(os.environ.items()):
        if not name.startswith(_TUNING) or name in ignored:
            continue
        if not _is_path(value):
            variables[name] = value
        elif Path(value).is_file() and not _NAMES_AN_OUTPUT_FILE.search(name):
            variables[name] = str(Path(value).resolve())
    return variables


def named_files(variables: dict[str, str]) -> list[Path]:
    """List the files that variables such as NCCL_TOPO_FILE name, for a container to mount."""
    tuning = [value for name, value in variables.items() if name.startswith(_TUNING)]
    return [Path(value) for value in tuning if _is_path(value)]


def recorded_variables() -> dict[str, str]:
    """Return the variables for a record. Secrets are dropped, and possible secrets hashed."""
    recorded = {}
    for name, value in tuning_variables().items():
        if _SECRET.search(name):
            continue
        if _is_path(value):  # its path may name the user, and it is its contents that count
            recorded[name] = f"a file ({file_digest(Path(value))[:12]})"
        elif _may_be_private(name, value):
            recorded[name] = f"hidden ({digest(value)[:6]})"
        else:
            recorded[name] = value
    return recorded


def _may_be_private(name: str, value: str) -> bool:
    """Say whether a value holds a path, or is free text in a variable that we do not know."""
    is_unknown = name.startswith(_OPEN_PREFIXES) and not _KNOWN_SETTING.match(name)
    is_number_or_switch = re.fullmatch(r"-?\d{0,6}|true|false|on|off", value, re.IGNORECASE)
    return "/" in value or (is_unknown and not is_number_or_switch)


def _is_path(value: str) -> bool:
    """Say whether a value is a path, and not a flag that holds one, as in XLA_FLAGS."""
    return "/" in value and "=" not in value.partition("/")[0]
