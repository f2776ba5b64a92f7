"""Layer-wise accuracy: the same weights, inputs and targets on a CPU and on the candidate.

Each module call is replayed alone and judged against float64, by what rounding explains. The
end-to-end errors, which each layer inherits from those before it, are kept beside the verdicts.
"""

from collections import Counter
from dataclasses import asdict
from typing import Literal

import torch
from torch import nn

import torchrig
from torchrig import Context, Metric
from torchrig.core.record import Labels, trace_name
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.accuracy.judge.calibration import ALARM
from torchrig.features.accuracy.named_candidate import Candidate
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.workload import Sizes, Workload
from torchrig.params import Model, Positive

EXPECTED_S = {"smoke": 8, "quick": 15}
PRESETS = {"smoke": {"model": ["cyclegan_small"]}}
SIZES = {
    "smoke": Sizes(batch=2, pixels=16, tokens=8),
    "quick": Sizes(batch=2, pixels=32, tokens=32),
    "full": Sizes(batch=2, pixels=256, tokens=128),
}
CALLS = Metric("calls", "count", discrete=True)
CULPRITS = Metric("culprits", "count", "lower", discrete=True)
UNCHECKED = Metric("unchecked_calls", "count", "lower", discrete=True)
SKIPPED = Metric("skipped_checks", "count", "lower", discrete=True)
MEDIAN_ERROR = Metric("median_relative_error", better="lower")


def run(
    ctx: Context,
    *,
    model: list[Model] = ["cyclegan"],
    candidate: Model | None = None,
    autocast: Literal["auto", "none", "float16", "bfloat16"] = "auto",
    dtype: Literal["float32", "float16", "bfloat16"] | None = None,
    loss_scale: Positive | None = None,
    fail_on_fault: bool = True,
    trace: bool = False,
    memory_mib: Positive = 1024,
    compile: bool = False,
    backend: str | None = None,
) -> None:
    """
    candidate: A second implementation. It is given `model`'s weights, unless its names differ.
    autocast: `auto` is a script's own, or else bfloat16 if nothing else sets the candidate apart.
    dtype: Cast the candidate's weights to this.
    loss_scale: By default 1, or for float16 a power of two that suits the gradients.
    fail_on_fault: Fail on a culprit or an incomplete diagnosis. If false, those are only findings.
    trace: Also keep a profiler trace of the candidate's training step.
    memory_mib: Recorded tensors past this go to disk.
    compile: Run the candidate under torch.compile.
    backend: Compile it with this backend, in place of `inductor`.
    """
    has_several_models = not isinstance(model, str) and len(model) > 1
    if compile and not backend:
        backend = "inductor"
    _run_control(ctx)

    def diagnose(work: Workload, index: int) -> None:
        checked = Candidate.named(
            work, candidate, ctx.device, autocast, dtype, backend=backend, seed=ctx.seed
        )
        ctx.table("Models", [work.describe()])
        ctx.progress(f"{work.name}: replaying each call")
        folder = ctx.out / (f"reproducers-model{index + 1}" if index else "reproducers")
        diagnosis = checked.diagnose(
            loss_scale=loss_scale, memory_mib=memory_mib, reproducers=folder
        )

        labels: Labels = {"model": work.name, "precision": diagnosis.precision}
        ctx.table("Candidates", [{"model": work.name, "candidate": checked.name}])
        _record_diagnosis(ctx, diagnosis, labels)
        _record_findings(
            ctx,
            diagnosis,
            prefix=f"{work.name}: " if has_several_models else "",
            suffix=f" The candidate is {checked.name}." if checked.name != work.name else "",
        )
        if fail_on_fault:
            ctx.check("no layer is at fault", len(diagnosis.culprits), 0, **labels)
            ctx.check("every call is checked", len(diagnosis.missed), 0, **labels)
            ctx.check("no check is skipped", len(diagnosis.skipped), 0, **labels)

        if trace and ctx.device.type == "xla":
            ctx.omit("the trace", "torch's profiler sees only XLA's tracing")
        elif trace:
            checked.trace_step(ctx.out / trace_name("candidate", index, None))

    options = ctx.model_options | {"seed": ctx.seed}
    works = ctx.loaded_models(model, SIZES[ctx.preset], catalog.load, **options)
    for index, work in enumerate(works):
        with ctx.failures.of_model(work.name):
            diagnose(work, index)
    if fail_on_fault:
        for name in ctx.failures.errors:  # each model that raised an error gets a failed check
            ctx.check("the compare runs to its end", error=1, tolerance=0, model=name)


def _record_diagnosis(ctx: Context, diagnosis: Diagnosis, labels: Labels) -> None:
    for verdict, count in Counter(call.verdict for call in diagnosis.calls).items():
        ctx.record(CALLS, count, **labels, verdict=verdict)
    ctx.record(CULPRITS, len(diagnosis.culprits), **labels)
    ctx.record(UNCHECKED, len(diagnosis.missed), **labels)
    ctx.record(SKIPPED, len(diagnosis.skipped), **labels)

    for kind in ("output", "output gradient", "parameter gradient"):
        errors = [row.relative for row in diagnosis.end_to_end if row.kind == kind]
        if errors:
            ctx.record(MEDIAN_ERROR, torch.tensor(errors).median(), **labels, tensors=kind)

    model_column = {"model": labels["model"]}
    ctx.table("Verdicts", [model_column | asdict(call) for call in diagnosis.calls])
    ctx.table("End to end", [model_column | asdict(row) for row in diagnosis.end_to_end])


def _record_findings(ctx: Context, diagnosis: Diagnosis, prefix: str, suffix: str) -> None:
    for reason in diagnosis.skipped:
        ctx.finding(f"{prefix}Incomplete: {reason}{suffix}", alarm=True)
    for fault in [*diagnosis.missed[:5], *diagnosis.faults]:
        ctx.finding(f"{prefix}{fault}{suffix}", alarm=True)
    for note in [*diagnosis.ill_conditioned[:5], *diagnosis.notes]:
        ctx.finding(f"{prefix}{note}")


def _run_control(ctx: Context) -> None:
    """The compare must name a layer whose output is 1% too large, on this device."""
    reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    broken = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    broken.load_state_dict(reference.state_dict())
    broken[1].register_forward_hook(lambda _, __, output: 1.01 * output)
    faults = torchrig.compare(reference, broken, torch.randn(4, 8), ctx.device).faults
    # nn.Sequential names the broken Tanh "1". A score above ALARM counts as a fault.
    score = max((fault.score for fault in faults if fault.name == "1"), default=0)
    ctx.check("planted fault", score, ALARM, control=True)
    devices.release_cache(ctx.device)
