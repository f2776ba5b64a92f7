"""Checks the tanh approximation of GELU, and times it against the exact function."""

from functools import partial

import torch
from torch.nn.functional import gelu

from torchrig import Context


def run(ctx: Context, *, size: int = 4096) -> None:
    x = torch.randn(size, device=ctx.device)
    exact = partial(gelu, x)
    tanh = partial(gelu, x, approximate="tanh")
    if ctx.check("tanh is close", error=(exact() - tanh()).abs().max(), tolerance=1e-3):
        ctx.measure({"exact": exact, "tanh": tanh})
