"""Kernels beside their reference and its torch.compile: checked, and only then timed.

Each candidate is judged against the reference in float64, at each size and dtype and on the inputs
that tend to break kernels. Those that pass are timed in turns, forward and backward. On a CPU,
Triton kernels run under its interpreter, and are checked but never timed.
"""

import os
from itertools import product
from typing import Any, Literal

import torch

from torchrig import Context
from torchrig.core.formatting import label_text
from torchrig.core.record import Labels
from torchrig.features.kernels import sample
from torchrig.features.kernels.checking import (
    COMPILED,
    REFERENCE,
    DeviceLostBy,
    checked_kernels,
    require_each_checked,
)
from torchrig.features.kernels.loading import build_inputs, load_functions
from torchrig.features.kernels.timing import KernelTimer
from torchrig.hardware import devices
from torchrig.params import Function, Positive

EXPECTED_S = {"smoke": 10, "quick": 60}
PRESETS = {"smoke": {"compile": False, "dtypes": ["float32"]}}
SAMPLE_ROWS = {"smoke": 16, "quick": 512, "full": 8192}


def run(
    ctx: Context,
    *,
    reference: Function | None = None,
    candidates: dict[str, Function] = {},
    inputs: Function | None = None,
    sizes: list[dict[str, Any]] | None = None,
    dtypes: list[Literal["float32", "bfloat16", "float16"]] = ["float32", "bfloat16"],
    compile: bool = True,
    tries: list[Literal["sizes", "layouts", "values", "masks", "repeats"]] | None = None,
    budget_s: Positive | None = None,
) -> None:
    """
    reference: FILE.py:FUNCTION, in plain torch. With no functions at all, RMSNorm is measured.
    candidates: By name, each as FILE.py:FUNCTION. That may be an autograd.Function.
    inputs: FILE.py:FUNCTION, which gets a size's keys and returns the arguments, in float32.
    sizes: Each is a mapping, whose keys become labels. By default `inputs` gets no arguments.
    dtypes: Floating inputs are cast to each.
    compile: Also time the reference under torch.compile.
    tries: The kinds of further inputs that are checked. By default all.
    budget_s: For each timing.
    """
    if ctx.device.type == "xla":
        ctx.skip("XLA compiles whole graphs, and has no kernels of a user's to time.")
    if ctx.device.type == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")

    if reference or candidates or inputs:
        functions, make_inputs = load_functions(reference, candidates, inputs)
    else:
        functions = {REFERENCE: sample.reference, "F.rms_norm": sample.built_in}
        make_inputs = sample.inputs
        if not sizes:
            sizes = [{"rows": SAMPLE_ROWS[ctx.preset], "width": width} for width in (256, 1024)]

    timer = KernelTimer(ctx, budget_s)

    def check_and_time(size: Labels, dtype_name: str) -> None:
        if compile:
            torch.compiler.reset()  # or many sizes would reach its limit, and run eagerly
            functions[COMPILED] = torch.compile(functions[REFERENCE], dynamic=False)
        arguments = build_inputs(make_inputs, size, ctx.seed)
        dtype = getattr(torch, dtype_name)
        labels = {"dtype": dtype_name} | size
        with ctx.failures.out_of_memory(label_text(labels)):
            kernels = checked_kernels(ctx, functions, arguments, dtype, labels, tries)
            timer.measure(kernels, arguments, dtype, labels)

    try:
        with devices.triton_without_tf32(ctx.device):  # as it is off for the reference
            for size, dtype_name in product(sizes or [{}], dict.fromkeys(dtypes)):
                check_and_time(size, dtype_name)
    except DeviceLostBy as kernel:
        ctx.omit("all later checks and times", f"{kernel} has ended the device's context")
        return
    require_each_checked(ctx, candidates)
