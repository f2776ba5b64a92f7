"""What this device is, what aligned sizes are worth on it, and how to train fastest on it.

A setting is recommended only if the step's results still match and a second, fresh measurement
confirms the gain. The largest batch comes from measured memory, never from a formula.
"""

import time
from typing import Any, Literal

import torch

from torchrig import Context, devices, machine
from torchrig.errors import RigError
from torchrig.models import architectures, catalog
from torchrig.models.batch_size import BatchSearch
from torchrig.models.catalog import Sizes
from torchrig.models.padding import pad_hidden
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, train_without_dropout
from torchrig.numerics import matmul, tuning
from torchrig.numerics.errors import relative_error, tolerance
from torchrig.numerics.tuning import DEFAULTS, Setting, Tuned, Yardstick
from torchrig.params import File, InputShape, Model, Positive, Size
from torchrig.record import Row
from torchrig.worker.context import BUDGET_S

PRESETS = {
    "smoke": {"model": ["mlp", "resnet_small"], "width": 128, "compile": False, "max_batch": 16},
    "quick": {"width": 512, "compile": False},
}
SIZES = {"smoke": Sizes(4, 32, 16), "quick": Sizes(16, 64, 32), "full": Sizes(64, 224, 128)}
CPU_MEMORY_MIB = {"smoke": 512, "quick": 384, "full": 4096}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet18"],
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    parts: list[Literal["alignment", "tuning", "batch"]] = ["alignment", "tuning", "batch"],
    width: Size = 4096,
    hidden: Size = 250,
    compile: bool = True,
    memory_mib: Positive | None = None,
    max_batch: Size = 65536,
) -> None:
    """
    parts: Which of the three parts run.
    width: About how wide the products are that show what alignment is worth.
    hidden: The MLP's hidden width, before it is padded to a multiple of 64.
    compile: Also try torch.compile.
    memory_mib: The batch search's budget. By default 90% of a GPU's free memory, or a preset's.
    max_batch: The batch search stops here.
    """
    budget_bytes = _memory_budget(ctx, memory_mib)
    if "alignment" in parts:
        ctx.progress("alignment")
        _alignment(ctx, -(-width // 64) * 64)
        _padding(ctx, hidden)
    for name in model if {"tuning", "batch"} & {*parts} else []:
        work = catalog.load(
            name,
            SIZES[ctx.preset],
            batch=batch,
            input_shape=input_shape,
            weights=weights,
            seed=ctx.seed,
        )
        train_without_dropout(work.module)
        ctx.table("Models", [work.describe()])
        if "tuning" in parts:
            ctx.progress(f"{work.name}: settings")
            _tune(ctx, work, compile)
        if "batch" in parts:
            ctx.progress(f"{work.name}: batch size")
            _batch_size(ctx, work, budget_bytes, max_batch)


def _alignment(ctx: Context, base: int) -> None:
    widths = {64: base, 16: base + 16, 8: base + 8, 1: base + 1}  # by the multiple that each is of
    half = str(devices.autocast_dtype(ctx.device)).removeprefix("torch.")
    for dtype in ("float32", half, "int8"):
        if dtype not in devices.native_dtypes(ctx.device):
            ctx.omit(f"alignment in {dtype}", "this device would only emulate it")
            continue
        cells = {}
        for multiple, width in widths.items():
            try:
                cell = matmul.Matmul(dtype, (base, width, width), ctx.device)
            except RuntimeError as failure:
                ctx.omit(f"{dtype} at width {width}", str(failure).splitlines()[0])
                continue
            error = cell.kernel_error()
            if ctx.check(
                "product matches float64", error, cell.tolerance, dtype=dtype, width=width
            ):
                cells[multiple] = cell.variant()
        if 64 not in cells:
            continue
        timings, unit = ctx.time(cells), "GOP/s" if dtype == "int8" else "GFLOP/s"
        for multiple in cells:
            labels = {"dtype": dtype, "width": widths[multiple], "multiple_of": multiple}
            flops = matmul.flops((base, widths[multiple], widths[multiple]))
            ctx.record_rate("gflops", flops / 1e9, unit, timings, multiple, **labels)
            pairs = zip(timings.samples[64], timings.samples[multiple], strict=True)
            rates = [(widths[multiple] / base) ** 2 * aligned / own for aligned, own in pairs]
            if multiple != 64:
                ctx.record("rate_over_aligned", samples=rates, unit="x", **labels)


def _padding(ctx: Context, hidden: int) -> None:
    inputs = torch.randn(SIZES[ctx.preset].batch * 16, 784)
    plain = catalog.classifier(architectures.mlp(hidden=hidden), inputs, 10)
    padded = plain.copy()
    pad_hidden(padded.module.fc1, padded.module.fc2)  # type: ignore[arg-type]
    wide = padded.module.get_parameter("fc1.bias").numel()
    if wide == hidden:
        ctx.omit("padding", f"a hidden width of {hidden} is already a multiple of 64")
        return
    expected, exact = plain.copy(dtype=torch.float64).forward(), padded.copy(dtype=torch.float64)
    allowed = tolerance(torch.float64)
    kept = ctx.check(
        "padding keeps the outputs", relative_error(exact.forward(), expected), allowed
    )
    with torch.no_grad():
        exact.module.get_parameter("fc1.bias")[hidden:] = 1
        exact.module.get_parameter("fc2.weight")[:, hidden:] = 1
    ctx.check("padded with ones", relative_error(exact.forward(), expected), allowed, control=True)
    if kept:
        both = {f"hidden {hidden}": plain, f"padded to {wide}": padded}
        steps = {name: Trainer([w.copy(ctx.device)], ctx.device).step for name, w in both.items()}
        ctx.measure(steps, part="padding")


def _tune(ctx: Context, work: Workload, compile: bool) -> None:
    yardstick, settings, screened = Yardstick(work, ctx.device), {}, {}
    _, error, allowed = yardstick.judge(yardstick.plain, loss_factor=2)
    ctx.check("gradients doubled", error, allowed, control=True, model=work.name)
    for name, setting in tuning.candidates(work, ctx.device).items():
        if name == "compile" and not compile:
            setting = "it is slow to start; set `compile: true`"
        if isinstance(setting, str):
            ctx.omit(f"{name} for {work.name}", setting)
        elif tuned := _if_it_matches(ctx, work, setting, yardstick):
            settings[name], screened[name] = setting, tuned.variant()
    screened = {DEFAULTS.name: yardstick.plain.variant()} | screened
    first = ctx.measure(screened, model=work.name, part="screening")
    gains = {name: first.ratio(name, DEFAULTS.name) for name in settings}
    winners = [
        settings[n] for n, gain in gains.items() if gain.verdict == "faster" or gain.value < 0.95
    ]
    del screened
    # The best of several noisy results is biased, so a winner must win again, in fresh copies.
    fresh = {s.name: Tuned(work, s, ctx.device) for s in ([DEFAULTS, *winners] if winners else [])}
    if len(winners) > 1:
        together = tuning.combine(winners)
        if tuned := _if_it_matches(ctx, work, together, yardstick):
            settings[together.name], fresh[together.name] = together, tuned
    confirmed = {}
    if fresh:
        variants = {name: tuned.variant() for name, tuned in fresh.items()}
        second = ctx.measure(
            variants, 2 * BUDGET_S[ctx.preset], model=work.name, part="confirmation"
        )
        ratios = {name: second.ratio(name, DEFAULTS.name) for name in list(fresh)[1:]}
        confirmed = {
            name: ratio.value for name, ratio in ratios.items() if ratio.verdict == "faster"
        }
    best = settings[min(confirmed, key=confirmed.__getitem__)] if confirmed else DEFAULTS
    paste = "\n".join(best.paste)
    ctx.table("Recommendation", [{"model": work.name, "setting": best.name, "paste": paste}])
    for line in best.paste or ["nothing helps: keep the defaults"]:
        ctx.progress(f"  {line}")


def _if_it_matches(
    ctx: Context, work: Workload, setting: Setting, yardstick: Yardstick
) -> Tuned | None:
    labels: dict[str, Any] = {"model": work.name, "variant": setting.name}
    try:
        tuned = Tuned(work, setting, ctx.device)
        if setting.name == "compile":
            trainer, seconds = tuned.trainer(lr=0.0), []
            for _ in range(2):
                start = time.perf_counter()
                with tuned.switches():
                    float(trainer.step())
                seconds.append(time.perf_counter() - start)
            ctx.record("compile_time", seconds[0] - seconds[1], unit="s", **labels)
        what, error, allowed = yardstick.judge(tuned)
    except RuntimeError as failure:
        ctx.omit(f"{setting.name} for {work.name}", f"it fails: {str(failure).strip():.200}")
        return None
    row = {"worst": what, "error": error, "allowed": allowed, "matches": error <= allowed}
    ctx.table("Results against the defaults", [labels | row])
    if error > allowed:
        text = f"{setting.name} changes the {what} of {work.name} by {error:.2g}"
        ctx.finding(f"{text}, where rounding explains {allowed:.2g}. It was not timed.", alarm=True)
    return tuned if error <= allowed else None


def _memory_budget(ctx: Context, memory_mib: float | None) -> float | None:
    if ctx.device.type != "cpu":
        free = devices.free_bytes(ctx.device)
        return memory_mib * 2**20 if memory_mib else free and 0.9 * free
    # A trial can overshoot to twice the budget, and a CPU has no error to catch: only the killer.
    safe_mib = 0.4 * machine.memory_bytes() / 2**20
    if memory_mib and memory_mib > safe_mib:
        raise RigError(f"memory_mib: {memory_mib:g} is not safe here. Use at most {safe_mib:.0f}.")
    return (memory_mib or min(CPU_MEMORY_MIB[ctx.preset], safe_mib)) * 2**20


def _batch_size(ctx: Context, work: Workload, budget_bytes: float | None, max_batch: int) -> None:
    what, model = f"batch size for {work.name}", work.name
    if not budget_bytes or devices.extra_peak_bytes(ctx.device, lambda: None) is None:
        ctx.omit(what, f"torch does not report the peak memory of {ctx.device.type}")
        return
    search = BatchSearch(work, ctx.device, budget_bytes)
    if not (trials := search.run(max_batch)):
        ctx.omit(what, f"a batch of 2 needs more than {budget_bytes / 2**20:,.0f} MiB (memory_mib)")
        return
    for trial in trials:
        ctx.record("peak_memory", trial.step_bytes, unit="B", model=model, batch=trial.batch)
        if trial.predicted_bytes:
            predicted = round(trial.predicted_bytes)
            ctx.record("predicted_peak_memory", predicted, unit="B", model=model, batch=trial.batch)
    largest = trials[-1].batch
    limit = "max_batch" if largest == max_batch else "memory"
    ctx.record("memory_budget", round(budget_bytes), unit="B", model=model)
    ctx.record("largest_batch", largest, unit="samples", model=model, limit=limit)
    batches = [t.batch for t in trials if t.batch.bit_count() == 1 or t.batch == largest]
    rates: dict[int, Row] = {}
    while batches and not rates:
        try:
            timings = ctx.time({batch: search.variant(batch) for batch in batches})
            for b in batches:
                rates[b] = ctx.record_rate(
                    "throughput", b, "samples/s", timings, b, model=model, batch=b
                )
        except torch.OutOfMemoryError:
            ctx.omit(
                f"throughput of {model} at {batches.pop()}", "it fits only in unfragmented memory"
            )
        devices.release_cache(ctx.device)
    if rates:  # the smallest that is as good as the best, give or take 3%
        top = max(row["value"] for row in rates.values())
        best = min(batch for batch, row in rates.items() if row["value"] >= 0.97 * top)
        ctx.record("best_batch", best, unit="samples", model=model)
