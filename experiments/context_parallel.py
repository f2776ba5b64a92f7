"""Context parallelism: each rank holds a part of every sequence.

Attention gets the other parts from a ring of keys and values, or by an all-to-all over heads.
Outputs, every gradient and the update are compared with the unsplit model's, at each length.
Dropout is off. Activation memory is what the forward pass saves for backward.
"""

import math
from dataclasses import replace
from typing import Literal

from torchrig import Context
from torchrig.features.parallel import large
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.context.activations import record_unsplit
from torchrig.features.parallel.context.lengths import resize_to_each_length
from torchrig.features.parallel.context.mixing import refuse_other_mixing
from torchrig.features.parallel.mesh.layouts import MeshPlanner, choose_mesh
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, MeshSizes, Model, Optimizer, Size

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 12, "quick": 40}
PRESETS = {"smoke": {"model": ["llama_small"]}, "quick": {"model": ["llama_small"]}}
SIZES = {
    "smoke": Sizes(batch=1, pixels=32, tokens=16),
    "quick": Sizes(batch=1, pixels=32, tokens=1024),
    "full": Sizes(batch=1, pixels=224, tokens=8192),
}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["llama"],
    check_args: CheckArgs | None = None,
    optimizer: Optimizer = "Adam",
    lengths: list[Size] | None = None,
    strategies: list[Literal["ring", "all_to_all"]] = ["ring", "all_to_all"],
    mesh: MeshSizes | None = None,
    plan: dict[str, Literal["column", "row", "colwise", "rowwise"]] | None = None,
    experts: str | None = None,
) -> None:
    """
    lengths: Tokens in a sequence. By default a quarter, a half and all of the model's own.
    strategies: With a `dp` in `mesh`, or with `check_args`, each runs under FSDP2.
    plan: As in `tensor_parallel`, for a `tp` in `mesh`.
    experts: As in `expert_parallel`, for an `ep` in `mesh`.
    """
    # `grid` is None if these ranks cannot form the mesh. Only the unsplit model is measured then.
    grid = choose_mesh(ctx, mesh or {"cp": ctx.world_size})
    fsdp = bool(check_args) or (grid is not None and grid.dp > 1)
    # In the ring, each rank has one run of tokens from each end of the sequence. So a sequence's
    # length must divide into this many runs.
    token_runs = 2 * (grid.cp if grid else 1)

    def measure(work: Workload) -> None:
        refuse_other_mixing(work.checked, ctx.device)
        for length, resized in resize_to_each_length(ctx, work, lengths, token_runs):
            labels = {"sequence_length": length}
            layouts = []
            if grid:
                planner = MeshPlanner(ctx, resized, grid, plan, experts)
                for method in dict.fromkeys(strategies):
                    name = f"{method}_fsdp2" if fsdp else method
                    layouts += planner.layouts(name, fsdp=fsdp, method=method, labels=labels)
            record_unsplit(ctx, resized, labels)
            measure_strategies(ctx, resized, layouts, baselines=[Baseline(labels=labels)])

    sizes = SIZES[ctx.preset]
    tokens = max(lengths) if lengths else math.ceil(sizes.tokens / token_runs) * token_runs
    batch = grid.dp * grid.ep if grid else 1  # one sequence for each share of the batch
    sizes = replace(sizes, batch=batch, tokens=tokens)
    works = large.load_each(ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options)
    measure_each(ctx, works, measure)
