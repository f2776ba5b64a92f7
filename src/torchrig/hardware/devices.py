"""One interface to every kind of torch device: CPU, CUDA, ROCm, MPS, XPU, Ascend NPU and XLA.

The functions come in this order: choosing a device, synchronisation, memory, dtypes, describing the
device for the record, and torch's global switches. A `kind` is a device type, such as "cuda". What
can be known without torch is in machine.py.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from itertools import accumulate, dropwhile
from typing import Any

import torch

from torchrig.core.errors import RigError, nearest
from torchrig.core.out_of_memory import says_out_of_memory
from torchrig.hardware import datasheets, machine, xla
from torchrig.torch_internals import cuda, triton_precision
from torchrig.torch_internals.backends import onednn_allows

# Bits of NVML's clock event reasons. Idling and chosen application clocks are not throttling.
_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "temperature",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_VECTOR_FLAGS = ("avx2", "fma", "avx512f", "avx_vnni", "avx512_vnni", "amx_tile", "asimd", "sve")
# A CPU multiplies a dtype natively if /proc/cpuinfo lists any of its flags.
_CPU_DTYPE_FLAGS = {
    "float16": ("avx512_fp16", "amx_fp16", "asimdhp"),
    "bfloat16": ("avx512_bf16", "amx_bf16", "bf16"),
    "int8": ("avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm"),
}
_MIN_COMPUTE_CAPABILITY = {
    "tf32": (8, 0),
    "float16": (5, 3),
    "bfloat16": (8, 0),
    "int8": (6, 1),
    "float8": (8, 9),
}
# The GTX 16 series and the T400 to T1200 are Turing chips made without Tensor Cores.
_WITHOUT_TENSOR_CORES = {"GTX", "T400", "T500", "T550", "T600", "T1000", "T1200"}
_ASSUMED_CACHE_BYTES = 128 * 2**20  # for a device that reports no cache
# torch reports an AMD GPU's L2 of a few MB. Behind it lies a last-level cache of up to this size.
_INFINITY_CACHE_BYTES = 256 * 2**20
# What a plain script gets, and so what training is timed under. Checks run with TF32 off.
TORCH_DEFAULTS = {"tf32_matmul": False, "tf32_conv": True, "cudnn_benchmark": False}
_FAMILIES = {
    "cpu": "CPU",
    "cuda": "CUDA",
    "mps": "MPS",
    "xpu": "XPU",
    "npu": "Ascend NPU",
    "xla": "XLA",
}


# Choosing a device


def default_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator:
        return accelerator.type
    return "xla" if xla.is_in_use() else "cpu"


def refuse_lazy(kind: str) -> None:
    if kind == "lazy":
        raise RigError("The lazy device is not supported: a timer would see only its tracing.")


def choose_type(wanted: str) -> str:
    """Return the device type that a config's `device` means here, or raise why there is none."""
    available = default_type()
    if wanted == "auto":
        return _choose_automatically(available)

    refuse_lazy(wanted)
    if wanted == "xla":
        if not xla.is_installed():
            raise RigError(
                "device: 'xla' needs torch-xla, which needs torch 2.9. In an environment of its "
                "own, run `pip install torch==2.9.1 torchvision==0.24.1 torch-xla==2.9.0`."
            )
        return wanted
    if wanted in ("cpu", available):
        return wanted

    if cuda.is_cuda(wanted) and (gpu := machine.first_gpu()):
        name, driver = gpu
        raise RigError(f"device: 'cuda' is not available. {unused_gpu(name, driver)}")
    raise RigError(
        f"device: {wanted!r} is not available to torch {torch.__version__} here. "
        f"{nearest(wanted, {'auto', 'cpu', available})}"
    )


def _choose_automatically(available: str) -> str:
    if cuda.is_cuda(available) and torch.version.hip and not _has_rocm_kernels(0):
        available = "cpu"  # ROCm also lists GPUs that it cannot use, such as a laptop's graphics
    if available == "cpu" and os.environ.get("PJRT_DEVICE") and xla.is_installed():
        return "xla"
    return available


def unused_gpu(name: str, driver: str) -> str:
    """Explain why this build of torch cannot use a GPU that the machine has."""
    return machine.unused_gpu(
        name, driver, torch=torch.__version__, is_rocm_build=bool(torch.version.hip)
    )


def require_kernels(kind: str) -> None:
    """Refuse a GPU that this build has no kernels for. torch would fail at the first one."""
    if not cuda.is_cuda(kind):
        return
    targets = cuda.backend().get_arch_list()

    if torch.version.hip:
        if not _has_rocm_kernels(0):  # later GPUs are used only if they are of the same model
            name = cuda.backend().get_device_name(0)
            raise RigError(
                f"torch {torch.__version__} has no kernels for the {name},"
                f" only for {', '.join(targets)}. Choose another GPU with HIP_VISIBLE_DEVICES."
            )
        return

    for index in range(cuda.backend().device_count()):
        major, minor = cuda.backend().get_device_capability(index)
        if not any(_runs_on(target, major, minor) for target in targets):
            name = f"{cuda.backend().get_device_name(index)} (compute capability {major}.{minor})"
            raise RigError(
                f"torch {torch.__version__} has no kernels for the {name}, only for"
                f" {', '.join(targets)}. Use our image, which has CUDA 12.6 for older GPUs, or"
                " another build of torch, or leave that GPU out of CUDA_VISIBLE_DEVICES."
            )


def _has_rocm_kernels(index: int) -> bool:
    """Say whether the build lists the GPU's architecture. A generic target may serve any GPU."""
    # A name may go on with features, as in gfx90a:xnack-.
    targets = [target.partition(":")[0] for target in cuda.backend().get_arch_list()]
    architecture = _properties(torch.device(cuda.DEVICE_TYPE, index)).gcnArchName.partition(":")[0]
    has_generic_target = any("generic" in target or "spirv" in target for target in targets)
    return not targets or architecture in targets or has_generic_target


def _runs_on(target: str, major: int, minor: int) -> bool:
    """Say whether code built for `target` runs on a GPU of compute capability `major.minor`.

    sm_86 runs on later minor versions, and the driver compiles compute_86 for any later GPU.
    """
    form, _, number = target.partition("_")
    # A number may end in a letter, as in sm_90a and sm_100f.
    built_major, built_minor = divmod(int(number.rstrip("af")), 10)
    if (built_major, built_minor) > (major, minor):
        return False
    return form == "compute" or built_major == major


def count(kind: str) -> int:
    """Count the usable devices: the first, and those of the same model that directly follow it.

    CUDA lists its fastest device first. Other models run other kernels, so their gradients would
    differ and their times would not scale.
    """
    return len(names(kind)) - len(unlike(kind))


def names(kind: str) -> list[str]:
    if kind in ("cpu", "xla"):  # asking XLA would take its device from the rank that needs it
        return [kind]
    indices = range(torch.get_device_module(kind).device_count())
    return [getattr(_properties(torch.device(kind, index)), "name", kind) for index in indices]


def unlike(kind: str) -> list[str]:
    """The names of the devices that `count` leaves out: all from the first of another model on."""
    all_names = names(kind)
    return list(dropwhile(lambda name: name == all_names[0], all_names))


def without_opening(kind: str, index: int) -> torch.device:
    """Return a device that can be described, but that this process has not taken yet.

    A CUDA context takes half a gigabyte, and in exclusive-process mode it locks others out.
    """
    return torch.device(kind, index) if cuda.is_cuda(kind) else select(kind, index)


def select(kind: str, index: int) -> torch.device:
    """Make a device the current one of this process, and return it. This opens a CUDA context."""
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "xla":
        xla.keep_float32()
        return xla.select()
    backend = torch.get_device_module(kind)
    if hasattr(backend, "set_device"):
        backend.set_device(index)
    return torch.device(kind, index)


# Synchronisation


def synchronize(device: torch.device) -> None:
    """Wait for `device`, and for any other of its type on which this process holds memory."""
    waiter(device)()


def waiter(device: torch.device) -> Callable[[], None]:
    """Return a function that does what `synchronize` does, and is fit for a timed region.

    Finding the devices in use takes about 0.1 ms for each, so that is done here, beforehand.
    """
    if device.type in ("cpu", "meta"):
        return lambda: None
    backend = module_of(device)
    if not hasattr(backend, "memory_reserved"):
        return backend.synchronize

    devices_in_use = in_use(device)

    def wait() -> None:
        for used in devices_in_use:
            backend.synchronize(used.index)

    return wait


def in_use(device: torch.device) -> list[torch.device]:
    """List `device`, and any other of its type on which this process holds memory."""
    if device.type in ("cpu", "meta") or not hasattr(module_of(device), "memory_reserved"):
        return [device]
    backend = module_of(device)
    own_index = backend.current_device() if device.index is None else device.index
    return [
        torch.device(device.type, index)
        for index in range(backend.device_count())
        if index == own_index or backend.memory_reserved(index)
    ]


def is_lost(device: torch.device) -> bool:
    """Whether an error has ended the device's context, as an illegal memory access does.

    Every later call in this process then raises the same error. Other errors are raised only once.
    """
    for _ in range(2):  # the first try may raise a pending error that leaves the context intact
        with suppress(RuntimeError):
            synchronize(device)
            return False
    return True


def refuse_if_lost(device: torch.device) -> None:
    if is_lost(device):
        raise RigError(f"An earlier error has ended the context of {device}. Start a new process.")


def end_graph(device: torch.device) -> None:
    """On XLA, run all pending operators as one graph. Otherwise each tensor read compiles anew."""
    if device.type == "xla":
        xla.end_graph()


def runs_on_cpu(device: torch.device) -> bool:
    """Whether the host's own cores do the arithmetic, as they do for XLA's CPU plug-in."""
    return device.type == "cpu" or (device.type == "xla" and xla.hardware() == "CPU")


def has_events(device: torch.device) -> bool:
    is_known_to_have = cuda.is_cuda(device) or device.type in ("xpu", "npu")
    return is_known_to_have and hasattr(module_of(device), "Event")


def event(device: torch.device) -> Any:
    return module_of(device).Event(enable_timing=True)


# Memory


def cache_bytes(device: torch.device) -> int:
    """The size of the device's last-level cache, or a generous guess where it reports none."""
    if runs_on_cpu(device):
        return machine.cpu_cache_bytes()
    reported = getattr(_properties(device), "L2_cache_size", 0)
    if _is_amd(device):
        return max(reported, _INFINITY_CACHE_BYTES)
    return reported or _ASSUMED_CACHE_BYTES


def free_bytes(device: torch.device) -> int | None:
    """The memory that this process could still allocate, or None if the backend does not tell."""
    if device.type == "cpu" or not hasattr(module_of(device), "mem_get_info"):
        return None
    release_cache(device)
    free, _ = module_of(device).mem_get_info(device)
    return int(free)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or says_out_of_memory(str(error))


def release_cache(device: torch.device) -> None:
    backend = module_of(device)
    if hasattr(backend, "empty_cache"):
        backend.empty_cache()


def extra_peak_bytes(device: torch.device, call: Callable[[], object]) -> int | None:
    """Run `call`, and return the most tensor memory that it held above what was held before.

    Return None if the backend keeps no such figure.
    """
    if device.type == "cpu":
        return _extra_peak_bytes_on_cpu(call)
    backend = module_of(device)
    if not hasattr(backend, "max_memory_allocated"):
        call()  # it may hold a collective that other ranks wait for
        return None

    synchronize(device)
    backend.reset_peak_memory_stats(device)
    allocated_before = backend.memory_allocated(device)
    call()
    synchronize(device)
    return int(backend.max_memory_allocated(device) - allocated_before)


def _extra_peak_bytes_on_cpu(call: Callable[[], object]) -> int:
    """The CPU's allocator keeps no statistics, so add up the profiler's allocations and frees."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    running_totals = accumulate((event.nbytes() for event in events), initial=0)
    return max(running_totals)


# Dtypes


def autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that `auto` means. Callers always pass it to autocast, and record it."""
    if device.type in ("cpu", "xla") or "bfloat16" in native_dtypes(device):
        return torch.bfloat16
    return torch.float16


def can_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether autocast to `dtype` really turns on.

    Where it cannot, torch only warns, and float32 would then be reported as autocast.
    """
    with warnings.catch_warnings(), suppress(RuntimeError, AssertionError):
        warnings.simplefilter("ignore")
        with torch.autocast(device.type, dtype):
            return torch.is_autocast_enabled(device.type)
    return False


def require_autocast(device: torch.device, dtype: torch.dtype | None) -> None:
    if dtype is not None and not can_autocast(device, dtype):
        raise RigError(
            f"{device.type} has no autocast to {dtype}. Cast the weights instead, or use another"
            " dtype."
        )


def has_float64(device: torch.device) -> bool:
    if device.type == "xla":
        return runs_on_cpu(device)
    return device.type not in ("mps", "npu") and getattr(_properties(device), "has_fp64", True)


def native_dtypes(device: torch.device) -> list[str]:
    """The dtypes that the hardware multiplies itself. torch may emulate others, slowly."""
    native = ["float64", "float32"] if has_float64(device) else ["float32"]
    if runs_on_cpu(device):
        cpu_flags = machine.cpu_flags()
        for dtype, dtype_flags in _CPU_DTYPE_FLAGS.items():
            if cpu_flags.intersection(dtype_flags) and onednn_allows(dtype):
                native.append(dtype)
    elif device.type == "xla":
        native.append("bfloat16")
    elif _is_nvidia(device):
        capability = cuda.backend().get_device_capability(device)
        native += [dtype for dtype, least in _MIN_COMPUTE_CAPABILITY.items() if capability >= least]
    else:
        native.append("float16")
        backend = module_of(device)
        if hasattr(backend, "is_bf16_supported") and backend.is_bf16_supported():
            native.append("bfloat16")
    return native


# Describing the device


def describe(device: torch.device) -> dict[str, Any]:
    """Return the facts about the device that a record keeps."""
    family = _FAMILIES.get(device.type, device.type)
    facts = {"family": family, "native_dtypes": native_dtypes(device)}
    if device.type == "cpu":
        return facts | _describe_cpu()
    if device.type == "xla":
        return facts | _describe_xla()
    return facts | _describe_accelerator(device, family)


def _describe_cpu() -> dict[str, Any]:
    flags = machine.cpu_flags()
    return {
        "name": machine.cpu_name(),
        "memory_bytes": machine.memory_bytes(),
        "vector_instructions": [flag for flag in _VECTOR_FLAGS if flag in flags],
        "bf16_instructions": [flag for flag in _CPU_DTYPE_FLAGS["bfloat16"] if flag in flags],
        "torch_dispatch": torch.backends.cpu.get_cpu_capability(),
    }


def _describe_xla() -> dict[str, Any]:
    hardware = xla.hardware()
    model = machine.cpu_name() if hardware == "CPU" else xla.device_kind()
    return {"name": f"XLA on a {hardware} ({model})", "memory_bytes": None, "runs_on": hardware}


def _describe_accelerator(device: torch.device, family: str) -> dict[str, Any]:
    properties = _properties(device)
    name = getattr(properties, "name", family)
    facts = {"name": name, "memory_bytes": getattr(properties, "total_memory", None)}
    if _is_amd(device):
        compute_units = getattr(properties, "multi_processor_count", None)
        facts["name"] = datasheets.name_of(name, compute_units)
        facts["family"] = "ROCm"
        facts["architecture"] = properties.gcnArchName
    elif _is_nvidia(device):
        lacks_tensor_cores = not _WITHOUT_TENSOR_CORES.isdisjoint(name.split())
        facts["compute_capability"] = f"{properties.major}.{properties.minor}"
        facts["tensor_cores"] = properties.major >= 7 and not lacks_tensor_cores
    return facts


def nvidia_uuid(device: torch.device) -> str | None:
    """The GPU's UUID as nvidia-smi writes it, or None for any other device."""
    return f"GPU-{_properties(device).uuid}" if _is_nvidia(device) else None


def is_exclusive(device: torch.device) -> bool:
    """Say whether the driver lets only one process open this GPU."""
    uuid = nvidia_uuid(device)
    if uuid is None:
        return False
    mode_by_uuid = {row[0]: row[-1] for row in machine.query_gpus("uuid,compute_mode")}
    return mode_by_uuid.get(uuid, "").lower().startswith("exclusive")


def clocks(device: torch.device) -> dict[str, Any]:
    """Read an NVIDIA GPU's present clocks, temperature and reasons for throttling."""
    if not _is_nvidia(device) or not cuda.backend().is_initialized():
        return {}
    fields = "clocks.sm,clocks.mem,temperature.gpu,clocks_throttle_reasons.active"
    rows = machine.query_gpus(fields, f"--id={nvidia_uuid(device)}")
    if not rows or len(rows[0]) != 4:
        return {}

    # A field that the GPU lacks reads [N/A].
    sm_mhz, memory_mhz, temperature_c, throttle_mask = rows[0]
    readings = {"sm_mhz": sm_mhz, "memory_mhz": memory_mhz, "temperature_c": temperature_c}
    state: dict[str, Any] = {name: int(text) for name, text in readings.items() if text.isdigit()}
    if throttle_mask.startswith("0x"):
        bits = int(throttle_mask, 16)
        state["throttled"] = [reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit]
    return state


# torch's global switches


@contextmanager
def switches(
    *,
    tf32_matmul: bool | None = None,
    tf32_conv: bool | None = None,
    cudnn_benchmark: bool | None = None,
    cudnn_deterministic: bool | None = None,
    threads: int | None = None,
) -> Iterator[None]:
    """Set torch's global switches within this context. A switch that is None is left alone.

    TF32 is set only through `allow_tf32`, which torch.compile and most users' code read. torch
    raises once that switch is mixed with the newer `fp32_precision`.
    """
    wanted = {
        (torch.backends.cuda.matmul, "allow_tf32"): tf32_matmul,
        (torch.backends.cudnn, "allow_tf32"): tf32_conv,
        (torch.backends.cudnn, "benchmark"): cudnn_benchmark,
        (torch.backends.cudnn, "deterministic"): cudnn_deterministic,
    }
    new_values = {switch: value for switch, value in wanted.items() if value is not None}
    old_values = {(backend, name): getattr(backend, name) for backend, name in new_values}
    threads_before = torch.get_num_threads()
    try:
        for (backend, name), value in new_values.items():
            setattr(backend, name, value)
        if threads is not None and threads != threads_before:
            torch.set_num_threads(threads or 1)
        yield
    finally:
        for (backend, name), value in old_values.items():
            setattr(backend, name, value)
        if torch.get_num_threads() != threads_before:
            torch.set_num_threads(threads_before)


def triton_without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which Triton multiplies float32 in full. Only a GPU has TF32."""
    return triton_precision.without_tf32() if cuda.is_cuda(device) else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full within this context, whichever of torch's switches the user has set.

    torch has a new switch, `fp32_precision`, and older ones such as `allow_tf32`. The older ones
    are set too, since torch raises on reading one that disagrees with the new one. If the user has
    made them disagree already, that error is suppressed, and the older ones are left alone.
    """
    backends: Any = torch.backends
    operators = (
        backends.cuda.matmul,
        backends.mkldnn.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
    )
    with ExitStack() as undo:
        for operator in operators:
            undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            undo.enter_context(switches(tf32_conv=False))
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


def torch_defaults() -> AbstractContextManager[None]:
    """Return a context with the TF32 and cuDNN switches that a plain training script has."""
    return switches(**TORCH_DEFAULTS)


def tf32_in_use(device: torch.device) -> str | None:
    """Name the operators that round float32 to TF32 at present. None if the device has no TF32."""
    if not cuda.is_cuda(device) or "tf32" not in native_dtypes(device):
        return None
    backends: Any = torch.backends
    settings = {"products": backends.cuda.matmul, "convolutions": backends.cudnn.conv}
    rounded = [name for name, setting in settings.items() if setting.fp32_precision == "tf32"]
    return " and ".join(rounded) or "off"


# Backends


def module_of(device: torch.device) -> Any:
    """Return the device's backend, such as `torch.cuda`."""
    return xla if device.type == "xla" else torch.get_device_module(device.type)


def _properties(device: torch.device) -> Any:
    """Return the device's properties, or None if its backend has none."""
    backend = module_of(device)
    if not hasattr(backend, "get_device_properties"):
        return None
    return backend.get_device_properties(device)


def _is_nvidia(device: torch.device) -> bool:
    return cuda.is_cuda(device) and not torch.version.hip


def _is_amd(device: torch.device) -> bool:
    """A ROCm build of torch calls its GPUs "cuda" too."""
    return cuda.is_cuda(device) and bool(torch.version.hip)
