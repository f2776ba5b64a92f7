"""What this device is, what aligned sizes are worth on it, and how to train fastest on it.

A setting is recommended only if the step's results still match and a second, fresh measurement
confirms the gain. The largest batch comes from measured memory, never from a formula.
"""

from typing import Literal

from torchrig import Context
from torchrig.features.training.alignment import measure_alignment, measure_padding
from torchrig.features.training.batch_search import memory_budget, search_batch_sizes
from torchrig.features.training.settings import candidate_settings
from torchrig.features.training.tuner import Tuner
from torchrig.hardware import devices
from torchrig.models.workload import Sizes, Workload, train_without_dropout
from torchrig.params import Model, Optimizer, Positive, Size
from torchrig.worker.unmeasured import skip_unless_measured

EXPECTED_S = {"smoke": 12, "quick": 60}
PRESETS = {
    "smoke": {"model": ["mlp", "resnet_small"], "width": 128, "compile": False, "max_batch": 16},
    "quick": {"width": 512, "compile": False},
}
SIZES = {
    "smoke": Sizes(batch=4, pixels=32, tokens=16, resnet="resnet_small"),
    "quick": Sizes(batch=16, pixels=64, tokens=32, resnet="resnet_small"),
    "full": Sizes(batch=64, pixels=224, tokens=128),
}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet18"],
    optimizer: Optimizer = "Adam",
    parts: list[Literal["alignment", "tuning", "batch"]] = ["alignment", "tuning", "batch"],
    width: Size = 4096,
    hidden: Size = 250,
    compile: bool = True,
    memory_mib: Positive | None = None,
    max_batch: Size = 65536,
) -> None:
    """
    parts: Which of the three parts run.
    width: About how wide the GEMMs are that show what alignment is worth.
    hidden: The MLP's hidden width, before it is padded to a multiple of 64.
    compile: Also try torch.compile.
    memory_mib: The batch search's budget. By default 90% of a GPU's free memory, or a preset's.
    max_batch: The batch search stops here.
    """
    sizes = SIZES[ctx.preset]
    budget_bytes = memory_budget(ctx, memory_mib)
    if "alignment" in parts:
        ctx.progress("alignment")
        with ctx.failures.out_of_memory("alignment"):
            measure_alignment(ctx, width)
            measure_padding(ctx, hidden, batch=16 * sizes.batch)
    if "tuning" not in parts and "batch" not in parts:
        return

    why_unmeasured: dict[str, str | None] = {}  # by model, and None for one that is measured
    for work in ctx.models(model, sizes, optimizer=optimizer):
        why_unmeasured[work.name] = None
        train_without_dropout(work.module)
        if "tuning" in parts:
            ctx.progress(f"{work.name}: settings")
            with ctx.failures.of_model(work.name, part="settings"):
                _recommend_settings(ctx, work, compile=compile)
        if "batch" in parts:
            ctx.progress(f"{work.name}: batch size")
            refusal = None
            with ctx.failures.of_model(work.name, part="batch size"), devices.torch_defaults():
                refusal = search_batch_sizes(ctx, work, budget_bytes, max_batch)
            if refusal:
                ctx.omit(f"batch size for {work.name}", refusal)
            if refusal and "tuning" not in parts:
                why_unmeasured[work.name] = f"has no batch search: {refusal}"
    skip_unless_measured(ctx, why_unmeasured)


def _recommend_settings(ctx: Context, work: Workload, *, compile: bool) -> None:
    # A string in place of a setting is the reason why that setting is not tried.
    candidates = candidate_settings(work, ctx.device)
    if not compile and not isinstance(candidates["compile"], str):
        candidates["compile"] = "it is slow to start; set `compile: true`"
    settings = []
    for name, setting in candidates.items():
        if isinstance(setting, str):
            ctx.omit(f"{name} for {work.name}", setting)
        else:
            settings.append(setting)

    tuner = Tuner(ctx, work)
    best = tuner.confirm(tuner.screen(settings))
    paste = "\n".join(best.paste)
    advice = {"model": work.name, "setting": best.name, "paste": paste, "busy": tuner.busy}
    ctx.table("Recommendation", [advice])

    if best.paste:
        for line in best.paste:
            ctx.progress(f"  {line}")
    elif tuner.busy:
        ctx.progress("  no advice: the machine was busy")
    else:
        ctx.progress("  nothing helps: keep the defaults")
