"""The one rule for an operator's FLOPs, from its name and the shapes of its arguments.

The FLOP counter, the profiler, trace analysis and the forecast all call it. `shapes` and
`arguments` both have one entry for each of the operator's positional arguments. `shapes` holds the
shapes of those that are tensors, and `arguments` holds the values of the others.
"""

import math
import re
from collections.abc import Callable, Sequence
from itertools import compress, dropwhile
from typing import Any, NamedTuple

# Each matmul operator, with the position of its left operand.
MATMULS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "_int_mm": 0,
    "_scaled_mm": 0,
    "_scaled_mm_v2": 0,
    "_grouped_mm": 0,
    "_scaled_grouped_mm": 0,
    "_scaled_grouped_mm_v2": 0,
    "hspmm": 0,
    "_sparse_mm_reduce_impl": 0,
    "_sparse_sparse_matmul": 0,
    # These first take the tensor that the product is added to.
    "addmm": 1,
    "addmm_": 1,
    "_addmm_activation": 1,
    "addmv": 1,
    "addmv_": 1,
    "baddbmm": 1,
    "baddbmm_": 1,
    "addbmm": 1,
    "addbmm_": 1,
    "_sparse_addmm": 1,
    "sspaddmm": 1,
    "sparse_sampled_addmm": 1,
}
# The last of these occurs only in traces of torch 1.10 and earlier.
CONVOLUTIONS = ("convolution", "convolution_backward", "cudnn_convolution_backward")
FLEX_ATTENTION = ("flex_attention", "flex_attention_backward")
# By kind of operator. `skippable_share` explains these figures.
SKIPPABLE_SHARES = {"matmul": 0.0, "attention": 1 / 2, "convolution": 8 / 9}
# An aten operator with one of these in its name does far more arithmetic than it moves bytes.
_ARITHMETIC = re.compile(
    r"fft|linalg_(?!vector_norm|cross)|mm(_|$)|matmul|(^|_)linear(_backward|$)|conv(?!ert)|attention"
    r"|(rnn|lstm|gru)(?!_cell)|transformer|solve|cholesky|geqrf|ormqr"
)
_NAMESPACES_WITHOUT_ARITHMETIC = (
    "c10d",
    "_c10d_functional",
    "c10d_functional",
    "_dtensor",
    "profiler",
    "prim",
)
Shapes = Sequence[Any]


class Gemm(NamedTuple):
    """`batch` multiplications of an m x k matrix by a k x n one."""

    batch: int
    m: int
    n: int
    k: int

    @property
    def flops(self) -> int:
        """A multiply-add counts as two."""
        return 2 * math.prod(self)


def kind_of(operator: str) -> str | None:
    """Return "matmul", "convolution" or "attention", or None for any other operator."""
    name = operator.removeprefix("aten::")
    if name in MATMULS:
        return "matmul"
    if name in CONVOLUTIONS:
        return "convolution"
    if name in FLEX_ATTENTION:
        return "attention"
    # Unfused attention has no backward operator of its own: its matmuls count as matmul there.
    return "attention" if name.startswith("_scaled_dot_product") else None


def skippable_share(operator: str) -> float:
    """Return the most of an operator's counted FLOPs that a healthy kernel may never execute.

    A causal mask hides half of attention's scores, and a block mask can hide nearly all of them.
    A convolution may skip its padding, which is eight ninths of a 3 x 3 window on a 1 x 1 image,
    or use Winograd's method, which saves up to three quarters.
    """
    if operator.rpartition("::")[2] in FLEX_ATTENTION:
        return 0.99
    return SKIPPABLE_SHARES.get(kind_of(operator) or "", 0.0)


def has_rule(operator: str) -> bool:
    return kind_of(operator) is not None or operator.removeprefix("aten::") in _MATMUL_LIKE


def may_compute(operator: str) -> bool:
    """Whether an operator may do more than elementwise work, memory traffic or communication."""
    namespace, _, name = operator.rpartition("::")
    if namespace == "aten":
        return bool(_ARITHMETIC.search(name))
    return namespace not in _NAMESPACES_WITHOUT_ARITHMETIC


def flops(
    operator: str, shapes: Shapes, arguments: Sequence[Any], *, executed: bool = False
) -> int | None:
    """Return the FLOPs of one call, or None if there is no rule or a trace lacks what it needs.

    By default attention counts in full, as MFU's convention has it. With `executed`, the scores
    that a fused causal kernel skips are left out, so that the count can be set against a peak.
    """
    if kind_of(operator) == "attention" and shapes:
        return _attention_flops(operator, shapes, skips_masked=executed and is_causal(arguments))
    operator_gemms = gemms(operator, shapes, arguments)
    if operator_gemms is None:
        return None
    return sum(gemm.flops for gemm in operator_gemms)


def gemms(operator: str, shapes: Shapes, arguments: Sequence[Any]) -> list[Gemm] | None:
    """The GEMMs of a matmul, or the implicit ones of a convolution or a similar operator."""
    name = operator.removeprefix("aten::")
    if name in MATMULS and shapes:
        return [matmul_gemm(operator, shapes)]
    if not (shapes and arguments):  # old traces have no strides or groups
        return None
    if name in _MATMUL_LIKE:
        return [_MATMUL_LIKE[name](shapes, arguments)]
    if name == "convolution":
        return [_convolution_forward(shapes, arguments)]
    if name == "convolution_backward":
        return _convolution_backward(shapes, arguments)
    return None


def matmul_gemm(operator: str, shapes: Shapes) -> Gemm:
    left_index = MATMULS[operator.removeprefix("aten::")]
    left, right = shapes[left_index : left_index + 2]
    *batch, m, k = left
    n = right[-1] if len(right) > 1 else 1  # a vector is one column
    if "grouped" in operator and len(right) == 2:
        batch = []  # the groups share out the columns, so each column meets one matrix
    return Gemm(math.prod(batch), m, n, k)


def convolution_gemm(batch: int, sizes: Sequence[int], weight: Sequence[int], groups: int) -> Gemm:
    """A convolution as a GEMM, with a row for each of the window's positions in `sizes`.

    `weight` is the shape (output channels, input channels / groups, *window).
    """
    positions = batch * math.prod(sizes)
    return Gemm(batch=groups, m=positions, n=weight[0] // groups, k=math.prod(weight[1:]))


def output_sizes(x: Sequence[int], weight: Sequence[int], arguments: Sequence[Any]) -> list[int]:
    """The spatial sizes of the output of `aten::convolution`, for an input of shape `x`."""
    # The operator's arguments are: input, weight, bias, stride, padding, dilation, transposed,
    # output_padding and groups.
    input_sizes = x[2:]  # after the batch and the channels
    # A list of one value applies to every spatial dimension.
    strides, paddings, dilations = (
        values if len(values) > 1 else values * len(input_sizes) for values in arguments[3:6]
    )
    is_transposed = arguments[6]

    sizes = []
    dimensions = zip(input_sizes, weight[2:], strides, paddings, dilations, strict=True)
    for size, window, stride, padding, dilation in dimensions:
        span = dilation * (window - 1) + 1
        if is_transposed:
            sizes.append((size - 1) * stride - 2 * padding + span)
        else:
            sizes.append((size + 2 * padding - span) // stride + 1)
    return sizes


def is_causal(arguments: Sequence[Any]) -> bool:
    """Read `is_causal` from the arguments of one of torch's attention operators.

    Its position differs between them, but it is always the first flag after the dropout rate.
    """
    # The dropout rate is the first float.
    scalars = [value for value in arguments if isinstance(value, bool | float)]
    from_dropout_on = list(dropwhile(lambda value: isinstance(value, bool), scalars))
    first_after_dropout = from_dropout_on[1:2]  # an empty list if there is none
    return first_after_dropout == [True]


def short_name(operator: str) -> str:
    return operator.removeprefix("aten::").replace("_scaled_dot_product", "sdp")


def _convolution_forward(shapes: Shapes, arguments: Sequence[Any]) -> Gemm:
    x, weight = shapes[:2]
    is_transposed = arguments[6]
    groups = arguments[8]
    # A transposed convolution applies its window at each position of its input.
    sizes = x[2:] if is_transposed else output_sizes(x, weight, arguments)
    return convolution_gemm(x[0], sizes, weight, groups)


def _convolution_backward(shapes: Shapes, arguments: Sequence[Any]) -> list[Gemm]:
    """Return the GEMMs for the input's and the weight's gradient, where those are asked for."""
    output_gradient, x, weight = shapes[:3]
    is_transposed = arguments[7]
    groups = arguments[9]
    output_mask = arguments[10]  # which of the input's, weight's and bias's gradients to compute
    sizes = x[2:] if is_transposed else output_gradient[2:]

    forward = convolution_gemm(x[0], sizes, weight, groups)
    for_input = Gemm(groups, m=forward.m, n=forward.k, k=forward.n)
    for_weight = Gemm(groups, m=forward.n, n=forward.k, k=forward.m)
    return list(compress([for_input, for_weight], output_mask))


def _attention_flops(operator: str, shapes: Shapes, *, skips_masked: bool) -> int:
    """Count attention on (..., tokens, width). Forward has two matmuls, and backward has four."""
    is_backward = operator.endswith("backward")
    starts_with_gradient = is_backward and operator not in FLEX_ATTENTION
    query, key, value = shapes[1:4] if starts_with_gradient else shapes[:3]
    queries = query[-2]
    keys = key[-2]

    scores: float = queries * keys
    is_fused = not operator.endswith("math")  # the unfused form computes the masked scores too
    if skips_masked and is_fused:
        triangle = min(queries, keys) ** 2 / 2
        # CUDA's flash kernel ends the diagonal at the last query. The others start it at the first.
        if operator.removesuffix("_backward").endswith("flash_attention"):
            scores = triangle + queries * max(0, keys - queries)
        else:
            scores = triangle + keys * max(0, queries - keys)

    heads = math.prod(query[:-2])  # of the whole batch
    flops_per_score = 2 * heads * (query[-1] + value[-1])
    return int((2 if is_backward else 1) * flops_per_score * scores)


def _trilinear(shapes: Shapes, arguments: Sequence[Any]) -> Gemm:
    """Count nn.Bilinear's operator, forward and backward, which is an einsum of three tensors.

    Its arguments list the dimensions that each tensor lacks, and then those that are summed.
    """
    size_by_dim: dict[int, int] = {}
    for shape, lacking in zip(shapes[:3], arguments[3:6], strict=True):
        present = [dim for dim in range(len(shape) + len(lacking)) if dim not in lacking]
        size_by_dim.update(zip(present, shape, strict=True))

    summed_dims = arguments[6]
    output = [size_by_dim[dim] for dim in sorted(size_by_dim) if dim not in summed_dims]
    summed = [size_by_dim[dim] for dim in summed_dims]
    return Gemm(1, m=math.prod(output[:1]), n=math.prod(output[1:]), k=math.prod(summed))


def _distances(left: Sequence[int], right: Sequence[int]) -> Gemm:
    """Each pair of points counts as a dot product, as it is when torch runs cdist as a matmul."""
    batch = max(math.prod(left[:-2]), math.prod(right[:-2]))
    return Gemm(batch, left[-2], right[-2], left[-1])


def _pairwise_distances(points: Sequence[int]) -> Gemm:
    """Count pdist on points of shape (count, width), as one dot product for each pair."""
    pairs = math.comb(points[0], 2)
    return Gemm(1, m=pairs, n=1, k=points[1])


def _conv_tbc(shapes: Shapes, arguments: Sequence[Any]) -> Gemm:
    """Count a 1-D convolution over (time, batch, channels)."""
    steps, batch, _ = shapes[0]
    window, in_channels, out_channels = shapes[1]
    padding = arguments[3] if len(arguments) > 3 else 0
    positions = batch * (steps + 2 * padding - window + 1)
    return Gemm(1, m=positions, n=out_channels, k=window * in_channels)


def _dot(shapes: Shapes, _: Sequence[Any]) -> Gemm:
    return Gemm(1, m=1, n=1, k=shapes[0][0])


def _outer_product(shapes: Shapes, _: Sequence[Any]) -> Gemm:
    """Count `addr(added, left, right)`, whose last two arguments are vectors."""
    left, right = shapes[1], shapes[2]
    return Gemm(1, m=left[0], n=right[0], k=1)


def _int8_weight_matmul(shapes: Shapes, _: Sequence[Any]) -> Gemm:
    """Count an input of shape (m, k) times a weight that is stored as (n, k)."""
    x, weight = shapes[0], shapes[1]
    return Gemm(1, m=x[0], n=weight[0], k=x[1])


# Operators that do a matmul's arithmetic under another name, each with its GEMM. A backward
# operator's first argument is the gradient, so its inputs come one place later.
_MATMUL_LIKE: dict[str, Callable[[Shapes, Sequence[Any]], Gemm]] = {
    "_trilinear": _trilinear,
    "conv_tbc": _conv_tbc,
    "dot": _dot,
    "vdot": _dot,
    "addr": _outer_product,
    "addr_": _outer_product,
    "_euclidean_dist": lambda shapes, _: _distances(*shapes[:2]),
    "_cdist_forward": lambda shapes, _: _distances(*shapes[:2]),
    "_cdist_backward": lambda shapes, _: _distances(*shapes[1:3]),
    "_pdist_forward": lambda shapes, _: _pairwise_distances(shapes[0]),
    "_pdist_backward": lambda shapes, _: _pairwise_distances(shapes[1]),
    "_weight_int8pack_mm": _int8_weight_matmul,
}
