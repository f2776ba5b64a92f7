"""Planted faults and healthy rewrites of small kernels, under the compare and assert_close."""

import time
from collections import Counter
from typing import Any

import torch

import torchrig
from benchmarks.kernel_cases import FAMILIES, Kernel

TOLERANCES: dict[str, Any] = {"assert_close": {}, "at 1e-2": {"rtol": 1e-2, "atol": 1e-2}}


def is_close(reference: Kernel, kernel: Kernel, inputs: Any, **tolerances: Any) -> bool:
    """Test as people do: compare the output and the first input's gradient with assert_close."""
    results = []
    for function in (reference, kernel):
        leaf = inputs[0].clone().requires_grad_()
        output = function(leaf.clone(), *inputs[1:])
        gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        results.append((output, *torch.autograd.grad(output, leaf, gradient.to(output.dtype))))
    try:
        torch.testing.assert_close(*results, check_dtype=False, **tolerances)
    except AssertionError:
        return False
    return True


def count_alarms(dtype: torch.dtype) -> None:
    alarms = {"faults": Counter[str](), "healthy": Counter[str]()}
    slowest_s = 0.0
    for name, family in FAMILIES.items():
        torch.manual_seed(0)
        inputs = [t.to(dtype) if t.is_floating_point() else t for t in family.inputs()]
        kernels = {fault: family.make(fault) for fault in ("", *family.faults)}
        for case, kernel in (kernels | family.rewrites).items():
            start = time.perf_counter()
            diagnosis = torchrig.compare(family.reference, kernel, inputs)
            slowest_s = max(slowest_s, time.perf_counter() - start)

            is_faulty = case in family.faults
            counts = alarms["faults" if is_faulty else "healthy"]
            counts["cases"] += 1
            counts["compare"] += not diagnosis.ok
            for rule, tolerances in TOLERANCES.items():
                counts[rule] += not is_close(family.reference, kernel, inputs, **tolerances)
            if diagnosis.ok == is_faulty or not diagnosis.complete:
                print(f"  {name}, {case or 'by hand'}: {diagnosis}")
    print(f"{dtype}: alarms {alarms}. The slowest check took {slowest_s:.1f} s.")


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        count_alarms(dtype)


if __name__ == "__main__":
    main()
