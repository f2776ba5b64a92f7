"""The sizes of a matmul, a convolution or attention, with one call's FLOPs and bytes moved."""

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from torchrig.core import flop_rules
from torchrig.features.profiler.traces.analysis.operator_time import Owner
from torchrig.features.profiler.traces.operator_inputs import ITEM_BYTES, Inputs

Line = dict[str, Any]
Outputs = dict[str, set[tuple[int, ...]]]  # of convolutions, by the shapes of input and weight
_WIDER_RESULTS: dict[str | None, int] = {"float8": 2, "int8": 4}  # usually bfloat16; int32
_ODD_SHAPES = (ValueError, TypeError, LookupError, ZeroDivisionError)


def of_owners(owners: Collection[Owner]) -> dict[Owner, tuple[str, Line]]:
    """Each operator's kind and sizes. One whose shapes make no sense is left out."""
    outputs, found = _outputs(owners), {}
    for owner in owners:
        if not (owner.inputs and (kind := flop_rules.kind_of(owner.name))):
            continue
        with suppress(*_ODD_SHAPES):
            if kind == "matmul":
                found[owner] = kind, _matmul(owner.name, owner.inputs)
            elif kind == "attention":
                found[owner] = kind, _attention(owner.name, owner.inputs)
            else:
                found[owner] = kind, _convolution(owner.name, owner.inputs, outputs)
    return found


def _line(operator: str, sizes: Line, dtype: str | None, flops: int | None, elements: int) -> Line:
    size = ITEM_BYTES[dtype] * elements if dtype and flops else None
    return {"operator": operator, **sizes, "dtype": dtype, "flops": flops, "bytes": size}


def _matmul(operator: str, inputs: Inputs) -> Line:
    shapes, first = inputs.shapes(), flop_rules.MATMULS[operator.removeprefix("aten::")]
    gemm = flop_rules.matmul_gemm(operator, shapes)
    dtype = inputs.dtype(first)
    read = math.prod(shapes[first]) + math.prod(shapes[first + 1])
    written = gemm.batch * gemm.m * gemm.n * _WIDER_RESULTS.get(dtype, 1)
    sizes = {"m": gemm.m, "n": gemm.n, "k": gemm.k, "batch": gemm.batch}
    return _line(operator, sizes, dtype, gemm.flops, read + written)


def _attention(operator: str, inputs: Inputs) -> Line:
    shapes, is_backward = inputs.shapes(), operator.endswith("backward")
    query, key, value = shapes[1:4] if is_backward else shapes[:3]
    elements = 2 * math.prod(query) + math.prod(key) + math.prod(value)
    if is_backward:
        elements *= 2
    flops = flop_rules.flops(operator, shapes, inputs.arguments(), executed=True)
    sizes = {"query": query, "key": key, "causal": flop_rules.is_causal(inputs.arguments())}
    return _line(operator, sizes, inputs.dtype(0), flops, elements)


def _convolution(operator: str, inputs: Inputs, outputs: Outputs) -> Line:
    shapes, arguments = inputs.shapes(), inputs.arguments()
    flops = flop_rules.flops(operator, shapes, arguments)
    if operator.endswith("backward"):
        gradient, x, weight = _backward_shapes(operator, shapes)
        # Each wanted gradient is written, and reads the other operand.
        wanted = sum(arguments[10][:2]) if flops else 0
        elements = math.prod(gradient) + wanted * (math.prod(x) + math.prod(weight))
        return _line(operator, {"input": x, "weight": weight}, inputs.dtype(0), flops, elements)
    x, weight = shapes[:2]
    output: list[int] = []
    if arguments:
        is_transposed, groups = arguments[6], arguments[8]
        channels = weight[1] * groups if is_transposed else weight[0]
        output = [x[0], channels, *flop_rules.output_sizes(x, weight, arguments)]
    elif len(seen := outputs[str([x, weight])]) == 1:
        output = list(*seen)
        # A transposed convolution's window moves over its input, which is the smaller of the two.
        sizes = min(output[2:], x[2:], key=math.prod)
        flops = flop_rules.convolution_gemm(x[0], sizes, weight, groups=1).flops
    elements = math.prod(x) + math.prod(weight) + math.prod(output)
    return _line(operator, {"input": x, "weight": weight}, inputs.dtype(0), flops, elements)


def _outputs(owners: Collection[Owner]) -> Outputs:
    """An old trace has no strides, but a backward call has the shape of the output."""
    outputs: Outputs = defaultdict(set)
    for name, inputs in owners:
        if inputs and flop_rules.kind_of(name) == "convolution" and name.endswith("backward"):
            with suppress(*_ODD_SHAPES):
                gradient, x, weight = _backward_shapes(name, inputs.shapes())
                outputs[str([x, weight])].add(tuple(gradient))
    return outputs


def _backward_shapes(operator: str, shapes: list[Any]) -> list[Any]:
    """The shapes of the output's gradient, the input and the weight."""
    if "cudnn" in operator:
        return [shapes[1], shapes[0], shapes[2]]
    return shapes[:3]
