"""Expert parallelism: each rank holds some experts, and tokens go to them by all-to-all.

Each rank has a share of the batch. Outputs, every gradient and the update are compared with the
unsplit model's. Dropout is off, and no token is dropped. Each step is also timed with its tokens
dealt out evenly: the difference is the time lost to imbalance.
"""

from typing import Literal

from torchrig import Context
from torchrig.features.parallel import large
from torchrig.features.parallel.mesh.layouts import MeshPlanner, choose_mesh
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, MeshSizes, Model, Optimizer

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 10, "quick": 20}
PRESETS = {"smoke": {"model": ["moe_small"]}, "quick": {"model": ["moe_small"]}}
SIZES = {
    "smoke": Sizes(batch=4, pixels=32, tokens=8),
    "quick": Sizes(batch=8, pixels=32, tokens=64),
    "full": Sizes(batch=8, pixels=224, tokens=1024),
}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["moe"],
    check_args: CheckArgs | None = None,
    optimizer: Optimizer = "Adam",
    experts: str | None = None,
    strategies: list[Literal["ep", "ep_fsdp2"]] = ["ep", "ep_fsdp2"],
    mesh: MeshSizes | None = None,
    plan: dict[str, Literal["column", "row", "colwise", "rowwise"]] | None = None,
) -> None:
    """
    experts: A pattern for the lists or stacks of experts. By default those called `experts`.
    strategies: The other weights are replicated, or under FSDP2. A `dp` in `mesh` means FSDP2.
    plan: As in `tensor_parallel`, for a `tp` in `mesh`.
    """
    # `grid` is None if these ranks cannot form the mesh. Only the unsplit model is measured then.
    grid = choose_mesh(ctx, mesh or {"ep": ctx.world_size})
    if grid and grid.dp > 1:
        strategies = ["ep_fsdp2"]

    def measure(work: Workload) -> None:
        layouts = []
        if grid:
            planner = MeshPlanner(ctx, work, grid, plan, experts)
            for name in dict.fromkeys(strategies):
                layouts += planner.layouts(name, fsdp=name == "ep_fsdp2")
        measure_strategies(ctx, work, layouts)

    sizes = SIZES[ctx.preset].with_divisible_batch(ctx.world_size)
    works = large.load_each(ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options)
    measure_each(ctx, works, measure)
