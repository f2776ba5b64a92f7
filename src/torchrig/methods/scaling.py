"""The rows of a data-parallel strategy: strong and weak scaling, and its wait on communication."""

from torchrig.methods.strategies import Timed
from torchrig.metrics import Metric
from torchrig.parallel.data import SILENT, WEAK
from torchrig.parallel.protocol import STEP
from torchrig.worker import ranks

EFFICIENCY = Metric("scaling_efficiency", "%", "higher")
COMMUNICATION_WAIT = Metric("communication_wait", "s", "lower", difference=True)


def record_scaling(timed: Timed) -> None:
    """Strong scaling shares one batch out. Weak scaling gives each rank a whole one."""
    ctx, count = timed.team.ctx, timed.team.size
    _record_one_rank(timed)
    for scaling, step, samples in (
        ("strong", STEP, timed.batch),
        ("weak", WEAK, timed.batch * count),
    ):
        speedup = timed.record_step(step, samples, scaling=scaling)
        shares = [100 * sample / count for sample in speedup["samples"]]
        ctx.record(EFFICIENCY, samples=shares, **timed.labels, scaling=scaling)
    pairs = zip(timed.seconds(), timed.seconds(SILENT), strict=True)
    ctx.record(
        COMMUNICATION_WAIT, samples=[real - silent for real, silent in pairs], **timed.labels
    )


def _record_one_rank(timed: Timed) -> None:
    """A strategy's curve starts at its baseline, which all its rank counts share."""
    ctx, baseline, labels = timed.team.ctx, timed.layout.baseline, timed.labels | {"ranks": 1}
    if not any(row["labels"] == labels for row in ctx.found["rows"]):
        ranks.record_step(ctx, timed.timings, baseline, timed.batch, baseline=baseline, **labels)
