"""An experiment that trains many arms and seeds in one job, as `convergence` trains each."""

import torch

from torchrig import Context
from torchrig.checks.step import StepReference
from torchrig.features.convergence.model_run import Recipe, batches_for, train_model
from torchrig.models import catalog
from torchrig.models.training import Trainer
from torchrig.models.training_loop import Schedule
from torchrig.models.workload import Workload
from torchrig.params import ONE_DEVICE, PLAIN

MODEL = "slow_faults.py:build"


def load(fault: str, seed: int) -> Workload:
    optimizer = {"name": "slow_faults.py:Faulty", "fault": fault}
    return catalog.load(MODEL, seed=seed, optimizer=optimizer, model_args={"fault": fault})


def run(ctx: Context, *, seeds: int, steps: int, faults: list[str], twins: list[str]) -> None:
    for fault in faults:
        work = load(fault, 0)
        healthy = StepReference(load("", 0), ctx.device)
        comparisons = healthy.check(Trainer([work], ctx.device))
        passes = all(check.error <= check.tolerance for check in comparisons)
        ctx.table("One step", [{"group": fault, "passes": passes}])

    recipe = Recipe(Schedule("cosine", steps), eval_every=steps // 3)
    for group in (ONE_DEVICE, *faults, *twins):
        variant = group if group in ("compile", "checkpointing") else PLAIN
        strategy = group if group in ("ddp", "fsdp2") else None
        for seed in range(seeds):
            work = load(group if group in faults else "", seed)
            data = batches_for(work, MODEL, None, 8, seed)
            arm = {"variant": variant, "strategy": strategy, "half": torch.bfloat16}
            curve = train_model(ctx, work, data, recipe, seed=seed, **arm)  # type: ignore[arg-type]
            if curve is None:  # only rank 0 has it
                continue
            for step, loss, _ in curve.points:
                line = {"group": group, "run": seed, "seed": seed, "step": step, "loss": loss}
                ctx.table("Curves", [line])
