"""The second device as `gpu`, with the interface and the habits of `torch.cuda`.

Work is queued, an illegal access ends the context, memory is limited, and each process opens a
context of its own. torch loads this in every process as it does a vendor's backend, once
`jobs.on_gpus` has set the environment, and torchrig then takes it for CUDA.
"""

import contextlib
import itertools
import os
import socket
import sys
import time
import weakref
from types import SimpleNamespace

import second_device
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.hardware import machine
from torchrig.sandbox.import_hooks import after_import
from torchrig.torch_internals import autograd, cuda

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
OWN_FILES = (__file__, second_device.__file__)


class Allocator:
    """One device's memory. It caches nothing, so each allocation is a segment of its own."""

    def __init__(self, index):
        self.index = index
        self.total = int(os.environ["GPU_MEMORY"])
        self.allocated = 0
        self.peak = 0
        self.pooled = 0  # what captures have set aside, which counts as free
        self.blocks = {}  # by address: the size, and the frames
        self.events = []
        self.addresses = itertools.count(2**40, 2**40)

    def allocate(self, storage):
        size = storage.nbytes()
        if gpu.capture is not None:
            self.pooled += size
            return
        if self.allocated + size > self.total:
            free = self.total - self.allocated
            self.note("oom", size=size, device_free=free, frames=frames())
            for observer in gpu.observers:
                observer(self.index, size, self.total, free)
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        address = next(self.addresses)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.blocks[address] = (size, frames())
        self.note("segment_alloc", addr=address, size=size)
        self.note("alloc", addr=address, size=size, frames=self.blocks[address][1])
        weakref.finalize(storage, self.free, address).atexit = False

    def free(self, address):
        size, _ = self.blocks.pop(address)
        self.allocated -= size
        for action in ("free_requested", "free_completed", "segment_free"):
            self.note(action, addr=address, size=size)

    def note(self, action, **fields):
        if gpu.stacks:
            self.events.append({"action": action, "stream": 0, "frames": [], **fields})

    def segments(self):
        for address, (size, stack) in list(self.blocks.items()):
            block = {"size": size, "requested_size": size, "address": address, "frames": stack}
            yield {
                "device": self.index,
                "address": address,
                "total_size": size,
                "stream": 0,
                "segment_type": "large",
                "blocks": [block | {"state": "active_allocated"}],
            }


def frames():
    """A GPU's backward runs on a thread of autograd's, which has no Python frames."""
    if not gpu.stacks or autograd.is_in_backward():
        return []
    stack = []
    frame = sys._getframe()
    while frame:
        code = frame.f_code
        if stack or not (code.co_filename in OWN_FILES or "/torch/utils/" in code.co_filename):
            stack.append(
                {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
            )
        frame = frame.f_back
    return stack


class Event(second_device.Event):
    def record(self, stream=None):
        if gpu.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted on a captured event")
        super().record()


class CUDAGraph:
    """Replays its operators on the same tensors, where no hook and no mode sees them."""

    def capture_begin(self):
        gpu.capture = self.calls = []

    def capture_end(self):
        gpu.capture = None

    def replay(self):
        with torch._C._DisableTorchDispatch():
            for func, args, kwargs, results in self.calls:
                new = second_device.Module.launch(gpu, func, args, kwargs, None)
                for result, values in zip(tree_leaves(results), tree_leaves(new), strict=True):
                    if isinstance(result, torch.Tensor) and not result.is_set_to(values):
                        result.copy_(values)


class Gpu(second_device.Module):
    name = "gpu"
    Event, CUDAGraph = Event, CUDAGraph

    def __init__(self):
        self.has_started = False
        self.once_started = []
        self.contexts = {}  # by index
        self.allocators = {}
        self.storages = WeakIdKeyDictionary()
        self.observers = []
        self.stacks = None  # which frames the history has, while it is recorded
        self.capture = None
        self.error_at = None  # when a queued illegal access takes effect
        self.memory = SimpleNamespace(_record_memory_history=self.record, _snapshot=self.snapshot)

    # Starting, and contexts

    def device_count(self):
        return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else self.devices

    def is_available(self):
        return self.device_count() > 0

    def is_initialized(self):
        return self.has_started

    def _lazy_call(self, call):
        call() if self.has_started else self.once_started.append(call)

    def start(self):
        if not self.device_count():
            raise RuntimeError("No CUDA GPUs are available")
        self.has_started = True
        while self.once_started:
            self.once_started.pop(0)()

    def open(self, device=None):
        """Return the device's allocator, after opening a context if this process has none."""
        allocator = self.allocator(device)
        if allocator.index not in self.contexts:
            self.start()
            context = socket.socket(socket.AF_UNIX)
            if "GPU_EXCLUSIVE" in os.environ:
                try:
                    context.bind(f"\0{os.environ['GPU_EXCLUSIVE']}-{allocator.index}")
                except OSError:
                    raise RuntimeError("CUDA error: the device is busy or unavailable") from None
            self.contexts[allocator.index] = context
        return allocator

    def allocator(self, device=None):
        index = device.index if isinstance(device, torch.device) else device
        index = self.current if index is None else index
        if index not in self.allocators:
            self.allocators[index] = Allocator(index)
        return self.allocators[index]

    def set_device(self, index):
        super().set_device(index)
        self.open()

    def get_device_properties(self, device):
        self.start()
        return SimpleNamespace(
            name="Simulated GPU",
            major=7,
            minor=5,
            uuid=f"simulated-{device.index}",
            total_memory=self.allocator(device).total,
            L2_cache_size=2**16,
        )

    def get_device_capability(self, device=None):
        return 7, 5

    def get_arch_list(self):
        return ["sm_75"]

    # Work, and errors that stay

    def access_illegally(self):
        """Like a kernel, this returns at once. The error comes when the host next waits."""
        self.error_at = time.perf_counter() + 60

    def raise_if_lost(self):
        if self.error_at is not None and time.perf_counter() >= self.error_at:
            raise RuntimeError(ILLEGAL_ACCESS)

    def get_rng_state(self, device=None):
        self.raise_if_lost()
        return super().get_rng_state(device)

    def set_rng_state(self, state, device=None):
        self.raise_if_lost()

    def synchronize(self, device=None):
        self.open(device)
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        super().synchronize()
        self.error_at = self.error_at and 1e-9
        self.raise_if_lost()

    def launch(self, func, args, kwargs, device):
        reads_a_value = func is torch.ops.aten._local_scalar_dense.default
        if reads_a_value or device.type == "cpu":
            self.synchronize(next(iter(self.contexts)))
        self.raise_if_lost()
        result = super().launch(func, args, kwargs, device)
        if self.capture is not None:
            self.capture.append((func, args, kwargs, result))
        return result

    @contextlib.contextmanager
    def graph(self, graph):
        self.synchronize()
        graph.capture_begin()
        yield
        graph.capture_end()

    # The allocator

    def hold(self, data, index):
        allocator = self.open(index)
        if data.layout == torch.strided and data.untyped_storage() not in self.storages:
            allocator.allocate(data.untyped_storage())
            self.storages[data.untyped_storage()] = True

    def memory_allocated(self, device=None):
        return self.allocator(device).allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return self.allocator(device).peak

    def reset_peak_memory_stats(self, device=None):
        self.allocator(device).peak = self.allocator(device).allocated

    def mem_get_info(self, device=None):
        allocator = self.open(device)
        return allocator.total - allocator.allocated, allocator.total

    def get_allocator_backend(self):
        return "native"

    def memory_snapshot(self):
        pool = {"segment_pool_id": (0, 1), "allocated_size": 0}
        return [pool | {"device": i, "total_size": a.pooled} for i, a in self.allocators.items()]

    def record(self, enabled, context="all", stacks="all", max_entries=None):
        self.stacks = enabled and stacks
        for allocator in self.allocators.values():
            allocator.events = []

    def snapshot(self):
        if self.stacks == "all" or "GPU_SNAPSHOTS_FAIL" in os.environ:
            raise ValueError("stoi")  # as torch does for C++ frames, where addr2line is missing
        allocators = [self.allocator(index) for index in range(self.devices)]
        return {
            "segments": [segment for each in allocators for segment in each.segments()],
            "device_traces": [list(allocator.events) for allocator in allocators],
        }


gpu = Gpu()


def query_driver(fields, *_):
    mode = "Exclusive_Process" if "GPU_EXCLUSIVE" in os.environ else "Default"
    modes = [[f"GPU-simulated-{index}", mode] for index in range(gpu.device_count())]
    return modes if fields == "uuid,compute_mode" else []


def copy_between_devices_in_python():
    """nn.DataParallel's copies are written in C++ for CUDA alone."""
    comm = torch.nn.parallel.comm

    def to(tensor, index):
        return tensor.to(torch.device(gpu.name, index))

    comm.scatter = lambda tensor, devices, sizes, dim, streams: tuple(
        map(to, tensor.chunk(len(devices), dim), devices)
    )
    comm.gather = lambda tensors, dim, index: torch.cat([to(t, index) for t in tensors], dim)
    comm.broadcast_coalesced = lambda tensors, devices: [
        [to(tensor, index) for tensor in tensors] for index in devices
    ]
    comm.reduce_add_coalesced = lambda by_device, index: tuple(
        sum(to(tensor, index) for tensor in tensors) for tensors in zip(*by_device, strict=True)
    )
    current_stream = torch.accelerator.current_stream
    torch.accelerator.current_stream = lambda device=None: (
        current_stream() if device is None else contextlib.nullcontext()  # its threads enter one
    )
    torch.accelerator.device_index = lambda device: contextlib.nullcontext()


def keep_fsdps_storage(module):
    """FSDP2 frees and regrows a tensor's storage, which a simulated tensor does not have."""
    module.alloc_storage = module.free_storage = lambda tensor: None


def install():
    second_device.install(int(os.environ["GPU_DEVICES"]), gpu)
    torch._C._gpu_attach_out_of_memory_observer = gpu.observers.append
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    copy_between_devices_in_python()
    after_import("torch.distributed.fsdp._fully_shard._fsdp_param", keep_fsdps_storage)
    machine.query_gpus = query_driver
    cuda.DEVICE_TYPE = gpu.name
