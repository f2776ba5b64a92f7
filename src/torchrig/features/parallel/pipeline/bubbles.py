"""A pipeline's rows: its measured step and bubble, beside the formula and a prediction."""

import statistics

from torchrig.core.metrics import Metric
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.layout import Timed
from torchrig.features.parallel.pipeline import timeline

OVERHEAD = Metric("overhead", "%", "lower", difference=True)
GAIN = Metric("gain_from_pipelining", "x", "higher")
PREDICTED_TIME = Metric("predicted_time", "s", "lower")
UNEXPLAINED_TIME = Metric("unexplained_time", "s", "lower", difference=True)
BUBBLE = Metric("bubble", "%", "lower")
PREDICTED_BUBBLE = Metric("predicted_bubble", "%", "lower")
IDEAL_BUBBLE = Metric("ideal_bubble", "%", "lower", discrete=True)


def record_split(timed: Timed) -> None:
    """Record the step, also against one device that takes the same micro-batches."""
    ctx, count = timed.group.ctx, timed.labels["micro_batches"]
    timed.record_step()
    if timed.is_large:
        return
    pairs = zip(timed.seconds(), timed.seconds(Baseline(chunks=count)), strict=True)
    ratios = [split / whole for split, whole in pairs]
    if count == 1:
        ctx.record(OVERHEAD, samples=[100 * (ratio - 1) for ratio in ratios], **timed.labels)
    else:
        ctx.record(GAIN, samples=[1 / ratio for ratio in ratios], **timed.labels)


def record_pipeline(timed: Timed) -> None:
    record_split(timed)
    group, labels, seconds = timed.group, timed.labels, timed.seconds()
    ctx = group.ctx
    # A round is one step. Counting from the end passes over the warm-up, and over a first
    # measurement that was repeated because the machine was busy.
    sampled = {"steps": len(seconds), "skip": timed.timings.later_rounds}
    measured = list(zip(*group.gather(lambda piped: piped.recorder.last(**sampled)), strict=True))
    alone = zip(*group.gather(lambda piped: piped.alone.recorder.last(**sampled)), strict=True)
    orders = [[task for task, _, _ in spans] for spans in measured[0]]
    predicted = [timeline.simulate(orders, timeline.durations(step)) for step in alone]
    ends = [max(spans[-1][2] for spans in step) for step in predicted]
    ctx.record(PREDICTED_TIME, samples=ends, **labels)
    gaps = [real - end for real, end in zip(seconds, ends, strict=True)]
    ctx.record(UNEXPLAINED_TIME, samples=gaps, **labels)
    ctx.record(BUBBLE, samples=[100 * timeline.bubble(step) for step in measured], **labels)
    bubbles = [100 * timeline.bubble(step) for step in predicted]
    ctx.record(PREDICTED_BUBBLE, samples=bubbles, **labels)
    stages_per_rank = group.gather(lambda piped: len(piped.placement.own))[0]
    ideal = timeline.ideal_bubble(group.size, labels["micro_batches"], stages_per_rank)
    ctx.record(IDEAL_BUBBLE, 100 * ideal, **labels)
    median_step = measured[seconds.index(statistics.median_low(seconds))]
    for rank, spans in enumerate(median_step):
        for task, start, end in spans:
            line = {"rank": rank, **task._asdict(), "start_s": start, "end_s": end}
            ctx.table("Timeline", [labels | line])
