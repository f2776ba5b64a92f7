"""An experiment that times `training`'s step beside a loop written straight against torch."""

import copy

import torch

from torchrig import Context
from torchrig.features.training.variants import Variants
from torchrig.models import catalog
from torchrig.models.optimizers import TIMING_RATE


def run(ctx: Context, *, budget_s: float = 30) -> None:
    work = catalog.load("llama_small", catalog.Sizes(batch=4, tokens=128))
    model, (tokens, labels) = copy.deepcopy(work.module).train(), work.args
    optimizer = torch.optim.Adam(model.parameters(), TIMING_RATE)

    def bare() -> None:
        model(tokens, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    (ours,) = Variants(ctx, work, torch.bfloat16).steps([], [])
    ctx.measure({"bare": bare, "ours": ours.variant}, budget_s)
