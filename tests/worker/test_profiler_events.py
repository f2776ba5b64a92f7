"""A GPU profile's operators, as torch's own events."""

from types import SimpleNamespace

import torch
from torch.autograd.profiler_util import FunctionEvent

from torchrig.features.profiler.profiler import Events

FLOPS = 2 * 8**3


def event(name, kernel_us, *children):
    shapes = [[8, 8], [8, 8]] if name == "aten::mm" else []
    made = FunctionEvent(1, name, 0, 0, 100, input_shapes=shapes, use_device="cuda")
    made.concrete_inputs = []
    if kernel_us:
        made.append_kernel("kernel", 0, kernel_us)
    for child in children:
        made.append_cpu_child(child)
        child.set_cpu_parent(made)
    return made


def events_of(*events):
    return Events(SimpleNamespace(events=lambda: events), torch.device("cuda"), steps=1)


def test_an_operator_whose_kernels_were_dropped_counts_for_the_step_and_not_for_the_rate():
    events = events_of(event("aten::mm", 10), event("aten::mm", 0))
    assert events.work()["matmul"] == [(2 * FLOPS, 10e-6)]
    assert events.work(executed=True)["matmul"] == [(FLOPS, 10e-6)]


def test_an_overhead_event_with_an_operators_kernels_adds_no_time():
    overhead = event("Activity Buffer Request", 10)
    events = events_of(event("aten::mm", 10, overhead), overhead)
    assert events.work()["matmul"] == [(FLOPS, 10e-6)]
    assert sum(line["self_s"] for line in events.by_operator()) == 10e-6
