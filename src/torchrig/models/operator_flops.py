"""The FLOPs of one operator call on real tensors, which may be sparse or nested."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import flop_counter

from torchrig.core import flop_rules
from torchrig.core.flop_rules import Gemm
from torchrig.models.operator_recorder import OperatorCall
from torchrig.torch_internals import dispatch
from torchrig.torch_internals.tensors import stored_elements

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class OperatorFlops(NamedTuple):
    flops: int
    gemms: list[Gemm]  # none for attention, or where a formula gave the count


def count_call(call: OperatorCall) -> OperatorFlops | None:
    """Count by `flop_rules`, or else by a formula that is registered with torch.

    Return None if the operator has neither.
    """
    if any(tensor.is_nested for tensor in call.inputs):
        return _count_nested(call.name, call.args)

    name = dispatch.full_name(call.func)
    if flop_rules.has_rule(name):
        shapes = argument_shapes(call.args)
        flops = flop_rules.flops(name, shapes, call.args)
        if flops is not None:
            gemms = flop_rules.gemms(name, shapes, call.args) or []
            return OperatorFlops(_scale_by_density(flops, name, call.args), gemms)

    formula = _registered_formula(call.func, call.kwargs)
    if formula:
        flops = int(formula(*call.args, **call.kwargs, out_val=call.result))
        return OperatorFlops(flops, gemms=[])
    return None


def is_countable(func: Any) -> bool:
    return flop_rules.has_rule(dispatch.full_name(func)) or bool(_registered_formula(func, {}))


def argument_shapes(args: Any) -> list[Any]:
    return [tuple(arg.shape) if isinstance(arg, Tensor) else () for arg in args]


def _registered_formula(func: Any, kwargs: dict[str, Any]) -> Any:
    """Return the formula in torch's own FLOP registry for an operator or a Triton kernel."""
    if dispatch.is_higher_order(func) and "kernel_idx" in kwargs:
        func = dispatch.triton_kernel(kwargs["kernel_idx"])
    return flop_counter.flop_registry.get(getattr(func, "overloadpacket", func))


def _scale_by_density(flops: int, operator: str, args: Any) -> int:
    """Reduce a dense matmul's FLOPs by the share of its sparse operands that is not stored.

    A sparse matmul multiplies only the stored values, and a sampled one computes only those.
    """
    name = operator.removeprefix("aten::")
    if name not in flop_rules.MATMULS:
        return flops
    if name == "sparse_sampled_addmm":
        operands = args[:1]  # the pattern of the result
    else:
        left_index = flop_rules.MATMULS[name]  # the right operand is the next argument
        operands = args[left_index : left_index + 2]

    for operand in operands:
        if operand.layout in _SPARSE and operand.numel():
            flops = flops * stored_elements(operand) // operand.numel()
    return flops


def _count_nested(name: str, args: Any) -> OperatorFlops | None:
    """Count a matmul of nested tensors part by part, since a strided one has no shape.

    A backward operator repeats its forward's work once for each gradient that its mask asks for.
    """
    if name == "linear":
        return _count_nested_linear(args[0], weight=args[1], repeats=1)
    if name == "linear_backward":
        inputs, _, weight, mask = args
        # The mask is for the input, the weight and the bias, whose gradient needs no matmul.
        return _count_nested_linear(inputs, weight, repeats=sum(mask[:2]))
    if name in ("matmul", "bmm"):
        return _count_nested_matmul(args[0], args[1], repeats=1)
    if name == "matmul_backward":
        _, left, right, mask = args
        return _count_nested_matmul(left, right, repeats=sum(mask))
    return None


def _count_nested_linear(inputs: Tensor, weight: Tensor, repeats: int) -> OperatorFlops:
    out_features, in_features = weight.shape
    gemm = Gemm(1, inputs.numel() // in_features, out_features, in_features)
    return OperatorFlops(repeats * gemm.flops, [gemm])


def _count_nested_matmul(left: Tensor, right: Tensor, repeats: int) -> OperatorFlops:
    pairs = zip(left.unbind(), right.unbind(), strict=True)
    gemms = [flop_rules.matmul_gemm("bmm", argument_shapes(pair)) for pair in pairs]
    return OperatorFlops(repeats * sum(gemm.flops for gemm in gemms), gemms)
