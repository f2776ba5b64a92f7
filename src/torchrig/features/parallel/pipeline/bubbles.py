"""Records a pipeline's measured step and bubble, beside the formula and a prediction.

The bubble is the share of the ranks' time in which they are idle. A task is one stage's forward or
backward pass on one micro-batch, or the optimizer's update. A span is a task with its times.
"""

import statistics
from collections.abc import Callable
from typing import Any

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
    """Record the step, and compare it with one device that takes the same micro-batches.

    With one micro-batch the ranks only take turns, so the row is the overhead of the split. With
    more, the row is the gain from pipelining.
    """
    timed.record_step()
    if timed.is_large:
        return

    ctx = timed.group.ctx
    micro_batches = timed.labels["micro_batches"]
    pairs = zip(timed.seconds(), timed.seconds(Baseline(chunks=micro_batches)), strict=True)
    slowdowns = [split_s / unsplit_s for split_s, unsplit_s in pairs]
    if micro_batches == 1:
        ctx.record(OVERHEAD, samples=[100 * (ratio - 1) for ratio in slowdowns], **timed.labels)
    else:
        ctx.record(GAIN, samples=[1 / ratio for ratio in slowdowns], **timed.labels)


def record_pipeline(timed: Timed) -> None:
    """Record the step and its bubble, each beside a prediction, and the median step's timeline.

    The prediction runs the pipeline's own order of tasks, with the time that each task took when
    its rank worked alone, and with messages that cost nothing.
    """
    record_split(timed)
    group = timed.group
    ctx = group.ctx
    labels = timed.labels
    step_seconds = timed.seconds()

    # Each of these lists has, for every timed step, the spans of every rank.
    measured = _gather_steps(timed, lambda pipeline: pipeline.recorder)
    alone = _gather_steps(timed, lambda pipeline: pipeline.alone.recorder)
    orders = [[span.task for span in spans] for spans in measured[0]]  # the same in every step
    predicted = [timeline.simulate(orders, timeline.durations(step)) for step in alone]

    predicted_seconds = [max(spans[-1].end_s for spans in step) for step in predicted]
    ctx.record(PREDICTED_TIME, samples=predicted_seconds, **labels)
    pairs = zip(step_seconds, predicted_seconds, strict=True)
    unexplained_seconds = [measured_s - predicted_s for measured_s, predicted_s in pairs]
    ctx.record(UNEXPLAINED_TIME, samples=unexplained_seconds, **labels)

    for metric, steps in ((BUBBLE, measured), (PREDICTED_BUBBLE, predicted)):
        ctx.record(metric, samples=[100 * timeline.bubble(step) for step in steps], **labels)
    stages_per_rank = group.gather(lambda pipeline: len(pipeline.placement.own))[0]
    ideal = timeline.ideal_bubble(group.size, labels["micro_batches"], stages_per_rank)
    ctx.record(IDEAL_BUBBLE, 100 * ideal, **labels)

    median_step = measured[step_seconds.index(statistics.median_low(step_seconds))]
    for rank, spans in enumerate(median_step):
        for task, start_s, end_s in spans:
            line = {"rank": rank, **task._asdict(), "start_s": start_s, "end_s": end_s}
            ctx.table("Timeline", [labels | line])


def _gather_steps(
    timed: Timed, get_recorder: Callable[[Any], timeline.Recorder]
) -> list[list[timeline.Spans]]:
    """Gather the spans of the timed steps from every rank, and return them by step and rank.

    A round of timing is one step. Counting from the end passes over the warm-up, and over a first
    measurement that was repeated because the machine was busy.
    """
    steps = len(timed.seconds())
    skip = timed.timings.later_rounds  # the untimed steps that ran after the last timed one
    by_rank = timed.group.gather(lambda pipeline: get_recorder(pipeline).last(steps, skip=skip))
    return [list(step) for step in zip(*by_rank, strict=True)]
