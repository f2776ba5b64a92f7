"""An out-of-tree device, `npu`, that computes real numbers on the CPU.

Like a GPU, it refuses tensors from another device, and its work is queued: an operator's `cost_s`
only passes when someone waits. simulated_gpu.py adds what is particular to CUDA. Registering a
device cannot be undone, so it is used in a process of its own.
"""

import contextlib
import os
import time
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
faults = {}  # operator to a function of its result
cost_s = {}  # operator to the device time that it queues


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def record(self, stream=None):
        self.at = max(time.perf_counter(), module.busy_until)

    def query(self):
        return time.perf_counter() >= self.at

    def elapsed_time(self, end):
        return 1e3 * (end.at - self.at)

    def wait(self, stream=None):
        pass

    synchronize = wait


class Stream(torch.cpu.Stream):
    def record_event(self):
        return Event()


class Module:
    Event, Stream = Event, Stream
    stream = staticmethod(lambda stream: contextlib.nullcontext())
    current_stream = staticmethod(lambda device=None: Stream())
    get_rng_state = staticmethod(lambda device=None: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device=None: None)
    devices = 1
    name = "npu"
    busy_until = 0.0
    current = 0

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def manual_seed_all(self, seed):
        pass

    def device_count(self):
        return self.devices

    def get_device_properties(self, device):
        is_other = str(device.index) in os.environ.get("NPU_UNLIKE", "")
        return SimpleNamespace(name="Small NPU" if is_other else "Ascend NPU")

    def current_device(self):
        return self.current

    def set_device(self, index):
        self.current = torch.device(index).index if isinstance(index, torch.device) else index

    def get_amp_supported_dtype(self):
        return []

    def synchronize(self, device=None):
        time.sleep(max(0.0, self.busy_until - time.perf_counter()))

    def launch(self, func, args, kwargs, device):
        """Run an operator on the CPU tensors behind its arguments, and queue its cost."""
        result = faults.get(func, lambda x: x)(func(*args, **kwargs))
        self.busy_until = max(time.perf_counter(), self.busy_until) + cost_s.get(func, 0)
        return result

    def hold(self, data, index):
        """Note that the CPU tensor `data` stands for memory on a device."""


module = Module()


class OnNpu(torch.Tensor):
    @staticmethod
    def __new__(cls, data, device):
        index = module.current if device.index is None else device.index
        module.hold(data, index)
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            data.shape,
            strides=data.stride(),
            storage_offset=data.storage_offset(),
            dtype=data.dtype,
            device=torch.device(module.name, index),
        )
        self.real_data = data
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __repr__(self):
        return f"OnNpu({self.real_data}, {self.device})"

    def __reduce_ex__(self, protocol):
        """It is loaded on the CPU, as under `map_location`."""
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter, (self.real_data, self.requires_grad)
        return self.real_data.__reduce_ex__(protocol)

    def new_tensor(self, data):
        """torch's own asks a device guard for the index, and ours always says 0."""
        return torch.tensor(data, dtype=self.dtype).to(self.device)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        places = {t.device for t in tensors if isinstance(t, cls) or t.ndim}
        crosses = func in (
            aten.copy_.default,
            aten._has_compatible_shallow_copy_type.default,
            aten.index.Tensor,
        )
        if len(places) > 1 and not crosses:
            raise RuntimeError(f"{func}: expected one device, but found {sorted(map(str, places))}")
        target = kwargs.get("device") or next(t.device for t in tensors if isinstance(t, cls))
        inner = tree_map(lambda t: t.real_data if isinstance(t, cls) else t, (args, kwargs))
        if "device" in kwargs:
            inner[1]["device"] = torch.device("cpu")
        result = module.launch(func, *inner, target)
        if target.type != module.name or (
            not isinstance(args[0], (cls, list)) and func is aten.copy_.default
        ):
            return result
        result = tree_map(lambda t: cls(t, target) if isinstance(t, torch.Tensor) else t, result)
        return return_and_correct_aliasing(func, args, kwargs, result)


def install(devices=1, backend=module):
    global module
    module = backend
    module.devices = devices
    _setup_privateuseone_for_python_backend(module.name, module)
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` skips a wrapper
    torch.distributed.Backend.backend_capability["gloo"].append(module.name)
    torch.autograd.set_multithreading_enabled(False)

    def empty(size, *, dtype=None, device=None, memory_format=None, **_):
        return OnNpu(torch.empty(size, dtype=dtype, memory_format=memory_format), device)

    def empty_strided(size, stride, *, dtype=None, device=None, **_):
        return OnNpu(torch.empty_strided(size, stride, dtype=dtype), device)

    def copy_from(source, target, non_blocking=False):
        getattr(target, "real_data", target).copy_(getattr(source, "real_data", source))
        return target

    module.library = torch.library.Library("aten", "IMPL")
    module.library.impl("empty.memory_format", empty, "PrivateUse1")
    module.library.impl("empty_strided", empty_strided, "PrivateUse1")
    module.library.impl("_copy_from", copy_from, "PrivateUse1")
    return torch.device(module.name, 0)
