"""Small kernels as people write them, each with the faults that can be planted in it.

A kernel is made by a function of the fault's name, and is healthy for "". Like a real kernel, it
loads its inputs, computes in float32, and stores its results in the inputs' dtype.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK, EPS = 32, 1e-5
Kernel = Callable[..., Any]


@dataclass(frozen=True)
class Family:
    """One operation: its reference, its faulty kernels, and other healthy ways to write it."""

    inputs: Callable[[], tuple[Any, ...]]
    reference: Kernel
    make: Callable[[str], Kernel]
    faults: tuple[str, ...]
    rewrites: dict[str, Kernel]


def load(x: Tensor, fault: str, misreads_with: str = "assumes contiguous inputs") -> Tensor:
    """Read an input as float32. With the fault `misreads_with`, its strides are ignored."""
    if fault == misreads_with:
        x = x.as_strided(x.shape, torch.empty(x.shape).stride())
    return x.float()


def by_hand(forward: Kernel, backward: Kernel, dtype: torch.dtype | None = None) -> Kernel:
    """Make a kernel with its own `backward`, which gets the output's gradient and the inputs.

    Its output has `dtype`, or else the first input's.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            ctx.save_for_backward(*inputs)
            return forward(*inputs).to(dtype or inputs[0].dtype)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Any:
            inputs = ctx.saved_tensors
            gradients = backward(gradient, *inputs)
            return tuple(None if g is None else g.to(inputs[0].dtype) for g in gradients)

    return Function.apply


def in_float32(function: Kernel) -> Kernel:
    def wide(*inputs: Tensor) -> Tensor:
        floats = [x.float() if x.is_floating_point() else x for x in inputs]
        return function(*floats).to(inputs[0].dtype)

    return wide


def rms_norm(fault: str) -> Kernel:
    cache: dict[Any, Tensor] = {}

    def scale(x: Tensor) -> Tensor:
        width = x.shape[-1]
        columns_read = 1024 if fault == "reads one block of 1,024" else width
        squares = x.square()[..., :columns_read].sum(-1, keepdim=True)
        if fault == "divides by the padded width":
            width = BLOCK * math.ceil(width / BLOCK)
        if fault == "epsilon outside the root":
            return 1 / ((squares / width).sqrt() + EPS)
        return torch.rsqrt(squares / width + (0 if fault == "no epsilon" else EPS))

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        if fault == "caches its weight":
            weight = cache.setdefault(weight.shape, weight.clone())
        out = torch.empty(x.shape)
        rows = len(x)
        if fault == "skips the last rows":
            rows -= rows % 4
        out[:rows] = (load(x, fault) * scale(load(x, fault)) * weight.float())[:rows]
        return out

    def backward(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
        dy = load(gradient, fault, misreads_with="assumes a contiguous gradient")
        inverse_rms = scale(x.float())
        normed = x.float() * inverse_rms
        d_normed = dy * weight.float()
        along = 0 if fault == "backward drops a term" else (d_normed * normed).mean(-1, True)
        dx = inverse_rms * (d_normed - normed * along)
        dw = (dy * normed).sum(0)
        if fault == "overwrites the gradient" and gradient.is_contiguous():
            dx = gradient.copy_(dx)
        if fault == "no gradient for the weight":
            return dx, None
        return dx, dw - (dy * normed)[-1] * (fault == "weight gradient misses a row")

    return by_hand(forward, backward)


def layer_norm(fault: str) -> Kernel:
    def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean = x.mean(-1, True)
        variance = (x - mean).square().mean(-1, True)
        if fault == "variance in one pass":
            variance = x.square().mean(-1, True) - mean.square()
        if fault == "unbiased variance":
            variance = variance * x.shape[-1] / max(1, x.shape[-1] - 1)
        normed = (x - mean) * torch.rsqrt(variance + (1e-6 if fault == "other epsilon" else EPS))
        if fault == "bias before the weight":
            return (normed + bias) * weight
        return normed * weight + bias

    return in_float32(kernel)


def softmax(fault: str) -> Kernel:
    def forward(x: Tensor) -> Tensor:
        x = x.float()
        width = x.shape[-1]
        if fault == "pads with zeros":
            x = F.pad(x, (0, -width % BLOCK))
        top = torch.full((len(x), 1), 0.0 if fault == "maximum starts at zero" else -math.inf)
        total = torch.zeros(len(x), 1)
        for block in x.split(BLOCK, -1):
            new_top = top.maximum(block.amax(-1, True)) * (fault != "no maximum")
            shift = new_top.nan_to_num(neginf=0)
            if fault == "NaN after a masked block":
                shift = new_top
            rescale = 1 if fault == "sum not rescaled" else (top - shift).exp()
            total = total * rescale + (block - shift).exp().sum(-1, True)
            top = new_top
        return ((x - top).exp() / total)[:, :width] * (fault != "returns zeros")

    def backward(gradient: Tensor, x: Tensor) -> Any:
        p = forward(x)
        dy = gradient.float()
        along = (dy * p).sum(-1, True)
        return (p * (dy - (dy.mean(-1, True) if fault == "backward unweighted" else along)),)

    return by_hand(forward, backward)


def attention_reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask)


def attention(fault: str) -> Kernel:
    def kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        scale = 0.25 if fault == "scale fixed for one head width" else q.shape[-1] ** -0.5
        if fault == "mask transposed":
            mask = mask.T
        if fault == "takes a mask for a length":
            mask = torch.arange(mask.shape[-1]) < mask.sum(-1, True)
        keys = k.shape[-2]
        if fault == "drops the last block of keys" and keys > 16:
            keys -= keys % 16
        used_k = k.detach() if fault == "keys get no gradient" else k
        scores = scale * q @ used_k.mT + 0 * k.sum()  # k gets a gradient, if only of zeros
        hidden = -1e4 if fault == "masks with -10,000" else -math.inf
        scores = scores.masked_fill(~mask, hidden)[..., :keys]
        if fault == "NaN in a masked row":
            return scores.softmax(-1) @ v
        top = scores.detach().amax(-1, True).nan_to_num(neginf=0)
        weights = (scores - top).exp()
        total = weights.sum(-1, True)
        values = v.roll(1, 1) if fault == "values of another head" else v
        return weights / total.where(total > 0, 1) @ values[..., :keys, :]

    return in_float32(kernel)


def rotary_inputs() -> tuple[Tensor, ...]:
    angles = (torch.arange(24.0)[:, None] * 100 ** (-torch.arange(8) / 8)).repeat(1, 2)
    return torch.randn(2, 24, 16), angles.cos(), angles.sin()


def rotary_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def rotary(fault: str) -> Kernel:
    def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = x.shape[-1] // 2
        cos = cos[:, :half].float()
        sin = sin[:, :half].float()
        if fault == "positions wrap at 32":
            positions = torch.arange(len(cos)) % 32
            cos = cos[positions]
            sin = sin[positions]
        a, b = (x[..., ::2], x[..., 1::2]) if fault == "interleaved" else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out = turned(load(x, fault), cos, -sin if fault == "turns backwards" else sin)
        if fault == "works in place" and x.is_contiguous():
            x.data.copy_(out)
        return out

    def backward(gradient: Tensor, _: Tensor, cos: Tensor, sin: Tensor) -> Any:
        sin = sin if fault == "backward turns forwards" else -sin
        return turned(gradient.float(), cos, sin), None, None

    return by_hand(forward, backward)


def loss_inputs() -> tuple[Tensor, ...]:
    labels = torch.randint(96, (24,))
    labels[1::5] = -100
    return torch.randn(24, 16), torch.randn(96, 16) / 4, labels


def loss_reference(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((x @ weight.T).float(), labels)


def chunked_loss(fault: str) -> Kernel:
    def loss_and_gradients(x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Return the loss, and its gradients in `x` and in `weight`, eight rows at a time."""
        x = x.float()
        weight = weight.float()
        if fault == "drops the last words":
            weight = weight * (torch.arange(len(weight)) < len(weight) // BLOCK * BLOCK)[:, None]

        losses = []
        logit_gradients = []
        for rows, row_labels in zip(x.split(8), labels.split(8), strict=True):
            logits = rows @ weight.T
            is_counted = (row_labels >= 0).float()
            targets = row_labels.clamp(min=0)
            logs = logits.softmax(-1).log() if fault == "log of softmax" else logits.log_softmax(-1)
            count = len(labels) if fault == "counts ignored labels" else (labels >= 0).sum()
            if fault == "mean of the chunks' means":
                count = is_counted.sum() * math.ceil(len(x) / 8)
            losses.append(-(logs.gather(1, targets[:, None])[:, 0] * is_counted).sum() / count)

            gradient = (logs.exp() - F.one_hot(targets, len(weight))) / count
            if fault != "ignored rows get gradients":
                gradient = gradient * is_counted[:, None]
            logit_gradients.append(gradient)

        d_logits = torch.cat(logit_gradients)
        return torch.stack(losses).sum(), d_logits @ weight, d_logits.T @ x

    def backward(gradient: Tensor, *inputs: Tensor) -> Any:
        scale = 1 if fault == "ignores the incoming gradient" else gradient.float()
        _, dx, dw = loss_and_gradients(*inputs)
        return scale * dx, scale * dw, None

    return by_hand(lambda *inputs: loss_and_gradients(*inputs)[0], backward, torch.float32)


def split_k(fault: str) -> Kernel:
    def product(a: Tensor, b: Tensor) -> Tensor:
        shape = (len(a), b.shape[1])
        depth = len(b)
        out = torch.empty(shape) if fault == "adds to an empty buffer" else torch.zeros(shape)
        if fault == "drops the tail of K":
            depth -= depth % 16
        for start in range(0, depth, 16):
            a_tile = a[:, start : start + 16]
            if fault == "multiplies in float8":
                a_tile = a_tile.to(torch.float8_e5m2).float()
            out += a_tile @ b[start : start + 16]
            if fault == "accumulates in float16":
                out = out.half().float()
        if fault == "skips the last column of tiles":
            out[:, shape[1] // 8 * 8 :] = 0
        return out

    def backward(gradient: Tensor, a: Tensor, b: Tensor) -> Any:
        return gradient.float() @ b.float().T, a.float().T @ gradient.float()

    return by_hand(lambda a, b: product(a.float(), load(b, fault)), backward)


def online_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    top = torch.full_like(q[..., :1], -1e30)
    total = 0 * q[..., :1]
    out = torch.zeros_like(q)
    for keys, values, seen in zip(k.split(8, -2), v.split(8, -2), mask.split(8, -1), strict=True):
        scores = (q @ keys.mT / q.shape[-1] ** 0.5).masked_fill(~seen, -math.inf)
        new_top = top.maximum(scores.detach().amax(-1, True))
        weights = (scores - new_top).exp()
        rescale = (top - new_top).exp()
        total = total * rescale + weights.sum(-1, True)
        out = out * rescale + weights @ values
        top = new_top
    return out / total.where(total > 0, 1)


def complex_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(cos[:, :half], sin[:, :half]).detach()
    return torch.cat([turned.real, turned.imag], -1)


def loss_by_logsumexp(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    x = x.float()
    weight = weight.float()
    right = (x * weight[labels.clamp(min=0)]).sum(-1)
    return ((x @ weight.T).logsumexp(-1) - right)[labels >= 0].mean()


def silu(fault: str) -> Kernel:
    """Its grid is too small only for a large input, and only in that input's own dtype."""
    dtypes: list[torch.dtype] = []

    def without_tail(values: Tensor, dtype: torch.dtype, when: str) -> Tensor:
        dtypes.append(dtype)
        if fault == when and values.numel() >= 2**18 and dtype == dtypes[0]:
            values = values.contiguous()
            values.view(-1)[-8:] = 0
        return values

    def forward(x: Tensor) -> Tensor:
        return without_tail(F.silu(x.float()), x.dtype, when="zeroes the last 8 outputs")

    def backward(gradient: Tensor, x: Tensor) -> Any:
        gate = x.float().sigmoid()
        dx = gradient.float() * gate * (1 + x.float() * (1 - gate))
        return (without_tail(dx, x.dtype, when="zeroes the last 8 gradients"),)

    kernel = by_hand(forward, backward)
    if fault == "returns a wider dtype":
        return lambda x: kernel(x).to(torch.float32 if x.itemsize == 2 else torch.float64)
    return kernel


def router_reference(logits: Tensor) -> Tensor:
    top, chosen = logits.topk(2, -1)
    return torch.zeros_like(logits).scatter(-1, chosen, top.softmax(-1))


def router(fault: str) -> Kernel:
    def kernel(logits: Tensor) -> Tensor:
        left = logits.detach().clamp(min=0 if fault == "best starts at zero" else -3e38)
        picks = []
        for _ in range(2):
            picks.append(left.argmax(-1, keepdim=True))
            left = left.scatter(-1, picks[-1], -math.inf)
        chosen = torch.cat(picks, -1)
        if fault == "picks by a product with one-hot rows":
            top = (F.one_hot(chosen, logits.shape[-1]) * logits[:, None]).sum(-1)
        else:
            top = logits.gather(-1, chosen)
        return torch.zeros_like(logits).scatter(-1, chosen, top.softmax(-1))

    return in_float32(kernel)


def router_by_sort(logits: Tensor) -> Tensor:
    top, chosen = logits.sort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(logits).scatter(-1, chosen[:, :2], top[:, :2].softmax(-1))


FAMILIES = {
    "RMSNorm": Family(
        lambda: (torch.randn(16, 64), torch.randn(64)),
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, True) + EPS) * w,
        rms_norm,
        (
            "no epsilon",
            "epsilon outside the root",
            "divides by the padded width",
            "reads one block of 1,024",
            "skips the last rows",
            "caches its weight",
            "assumes contiguous inputs",
            "assumes a contiguous gradient",
            "backward drops a term",
            "weight gradient misses a row",
            "overwrites the gradient",
            "no gradient for the weight",
        ),
        {
            "torch's": lambda x, w: F.rms_norm(x, w.shape, w, EPS),
            "by the norm": in_float32(
                lambda x, w: x * w / (x.norm(dim=-1, keepdim=True) ** 2 / len(w) + EPS).sqrt()
            ),
        },
    ),
    "LayerNorm": Family(
        lambda: (torch.randn(16, 64), torch.randn(64), torch.randn(64)),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
        layer_norm,
        ("variance in one pass", "unbiased variance", "other epsilon", "bias before the weight"),
        {
            "by var": in_float32(
                lambda x, w, b: (
                    (x - x.mean(-1, True)) / (x.var(-1, False, True) + EPS).sqrt() * w + b
                )
            ),
            "as a group norm": in_float32(lambda x, w, b: F.group_norm(x, 1, eps=EPS) * w + b),
        },
    ),
    "softmax": Family(
        lambda: (torch.randn(16, 64),),
        lambda x: x.softmax(-1),
        softmax,
        (
            "no maximum",
            "maximum starts at zero",
            "sum not rescaled",
            "pads with zeros",
            "returns zeros",
            "backward unweighted",
            "NaN after a masked block",
        ),
        {
            "by logsumexp": in_float32(lambda x: (x - x.logsumexp(-1, True)).exp()),
            "in base 2": in_float32(
                lambda x: F.normalize(torch.exp2((x - x.amax(-1, True)) * math.log2(math.e)), 1, -1)
            ),
        },
    ),
    "attention": Family(
        lambda: (*torch.randn(3, 1, 2, 32, 16), torch.ones(32, 32, dtype=torch.bool).tril()),
        attention_reference,
        attention,
        (
            "scale fixed for one head width",
            "mask transposed",
            "drops the last block of keys",
            "keys get no gradient",
            "masks with -10,000",
            "NaN in a masked row",
            "values of another head",
            "takes a mask for a length",
        ),
        {"online": in_float32(online_attention), "torch's fused": attention_reference},
    ),
    "rotary": Family(
        rotary_inputs,
        rotary_reference,
        rotary,
        (
            "interleaved",
            "turns backwards",
            "backward turns forwards",
            "positions wrap at 32",
            "works in place",
            "assumes contiguous inputs",
        ),
        {"complex": in_float32(complex_rotary), "in its own dtype": rotary_reference},
    ),
    "chunked loss": Family(
        loss_inputs,
        loss_reference,
        chunked_loss,
        (
            "counts ignored labels",
            "mean of the chunks' means",
            "ignored rows get gradients",
            "ignores the incoming gradient",
            "log of softmax",
            "drops the last words",
        ),
        {"by logsumexp": loss_by_logsumexp, "in its own dtype": loss_reference},
    ),
    "split-K matmul": Family(
        lambda: (torch.randn(24, 64), torch.randn(64, 16)),
        torch.matmul,
        split_k,
        (
            "adds to an empty buffer",
            "drops the tail of K",
            "skips the last column of tiles",
            "multiplies in float8",
            "accumulates in float16",
            "assumes contiguous inputs",
        ),
        {
            "transposed": lambda a, b: (b.T @ a.T).T,
            "as a sum": in_float32(lambda a, b: (a[:, :, None] * b).sum(1)),
        },
    ),
    "large SiLU": Family(
        lambda: (torch.randn(512, 512),),
        F.silu,
        silu,
        ("zeroes the last 8 outputs", "zeroes the last 8 gradients", "returns a wider dtype"),
        {
            "by tanh": in_float32(lambda x: x / 2 * (1 + (x / 2).tanh())),
            "in its own dtype": lambda x: x * x.sigmoid(),
        },
    ),
    "router": Family(
        lambda: (torch.randn(32, 64),),
        router_reference,
        router,
        ("best starts at zero", "picks by a product with one-hot rows"),
        {"by a stable sort": router_by_sort, "in float32": in_float32(router_reference)},
    ),
}
