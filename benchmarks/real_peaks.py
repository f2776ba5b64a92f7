"""An experiment that sets a forecast's peak memory beside that of real steps on CPU ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from torchrig import Context
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.memory import MemoryModel
from torchrig.features.forecast.precisions import PRECISIONS
from torchrig.features.forecast.sizing import StepSizer
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.features.parallel.data import fsdp
from torchrig.features.parallel.mesh.layouts import MeshPlanner
from torchrig.features.parallel.tensor import plans
from torchrig.features.parallel.tensor.split import Split
from torchrig.models import catalog
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.params import Mesh, Model, Size

RANKS = 2


def run(ctx: Context, *, model: list[Model], batch: Size = 8, pixels: Size = 64) -> None:
    for name in model:
        work = catalog.load(name, catalog.Sizes(batch, pixels, 256), batch=batch)
        work.module.train()
        plan = plans.own_plan(work.module)
        if work.name.startswith("transformer"):
            plan = plans.BLOCK_PLAN
        traced = TracedModel(work, torch.float32, on_gpu=False, plan=plan)
        memory_model = MemoryModel(
            StepSizer(traced.step(batch)), PRECISIONS["float32"], fused_optimizer=False
        )
        layouts = {
            "one rank": ParallelLayout(dp=1, micro_batch=batch),
            "FSDP2": ParallelLayout(dp=2, micro_batch=batch, sharding="fsdp"),
        }
        if traced.experts:
            layouts = {"EP": ParallelLayout(dp=2, micro_batch=batch // 2, ep=2)}
        elif plan:
            layouts["TP"] = ParallelLayout(dp=1, tp=2, micro_batch=batch)
        if work.tokens and not traced.why_no_cp(2):
            layouts["CP"] = ParallelLayout(dp=1, micro_batch=batch, cp=2)
        for name, layout in layouts.items():
            trainer = _trainer(ctx, work, layout, plan)
            # torch's profiler can miss what gloo's threads free, which only ever adds.
            real = min(trainer.peak_bytes() or 0 for _ in range(3))
            forecast = memory_model.peak(layout, 1).total
            if ctx.rank == 0:
                ctx.record("forecast_over_real", forecast / real, model=work.name, layout=name)
            dist.barrier()


def _trainer(ctx: Context, work: Workload, layout: ParallelLayout, plan: dict[str, str]) -> Trainer:
    if layout.ep * layout.cp > 1:
        planner = MeshPlanner(ctx, work, Mesh(ep=layout.ep, cp=layout.cp))
        (mesh_layout,) = planner.layouts("mesh", fsdp=False)
        return mesh_layout.build(dist.group.WORLD)  # type: ignore[arg-type, return-value]
    if layout.tp > 1:
        split = Split(work, "own", plans.resolve(plan, work.module, 2), ctx.device)
        for tensor in split.work.tensors.values():
            tensor.requires_grad_(False)  # only its checks want the inputs' gradients
        return split
    work = work.copy()
    if layout.sharding == "fsdp":
        fsdp.shard_with_fsdp(work, init_device_mesh("cpu", (2,)))
    return Trainer([work], ctx.device)
