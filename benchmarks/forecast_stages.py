"""The forecast's pipeline stages, against the CPU time of the real stages of `model_parallel`.

CPU time on one thread hardly depends on what else the machine runs.
"""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from torchrig.features.forecast import machines
from torchrig.features.forecast.fitted import MatmulRate
from torchrig.features.forecast.forecaster import Forecaster
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.measured_machine import CPU_CONSTANTS
from torchrig.features.forecast.step import StageBlocks
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.features.parallel.pipeline.stage import Stage
from torchrig.features.parallel.pipeline.stages import Splitter, backward_from, stage_inputs
from torchrig.models import catalog

LAYERS = 16
MODEL = {"layers": LAYERS, "width": 256, "heads": 4, "ffn": 1024, "tokens": 128}
VOCABULARIES = (2048, 16384)  # a head with the weights of half a block, and of four
MICRO_BATCH = 2
MICRO_BATCHES = 1024  # so many that the slowest stage decides the step


def cpu_seconds(function: Callable[[], object]) -> float:
    """Return the least CPU time of several calls."""
    seconds = []
    for _ in range(4):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


def this_core() -> Machine:
    """Describe one core by its rates in CPU time. It keeps a GPU's links, so sends are free."""
    square = torch.randn(512, 512)
    flops = 2 * 512**3 / cpu_seconds(lambda: square @ square)
    source = torch.randn(2**24)
    target = torch.empty_like(source)
    return replace(
        machines.built_in("h100-80gb", None, None),
        is_gpu=False,
        peak_flops=flops,
        burst_matmul=MatmulRate(flops, idle_area=0, idle_depth=0, launch_s=10e-6),
        bytes_per_s=2 * source.nbytes / cpu_seconds(lambda: target.copy_(source)),
        constants=CPU_CONSTANTS,
    )


def slowest_stage_s(splitter: Splitter, stage_blocks: StageBlocks) -> float:
    """Cut the real model, and time each stage's forward and backward pass, with the loss."""
    work = splitter.work
    ends = itertools.accumulate(stage_blocks[:-1])
    cuts = [f"blocks.{end - 1}" if end else "embedding" for end in ends]
    stages = splitter.stages(splitter.positions(cuts))

    def run(stage: Stage, received: tuple[Tensor, ...]) -> None:
        output = stage(*received, chunk=work)
        backward_from(splitter.loss(output, work.targets) if stage is stages[-1] else output)

    inputs = stage_inputs(stages, work)
    return max(cpu_seconds(partial(run, *pair)) for pair in zip(stages, inputs, strict=True))


def main() -> None:
    torch.set_num_threads(1)
    machine = this_core()
    for vocab in VOCABULARIES:
        work = catalog.load("llama", model_args=MODEL | {"vocab": vocab}).resized(MICRO_BATCH)
        traced = TracedModel(work, torch.float32, on_gpu=False)
        forecaster = Forecaster(traced, machine, "float32", MICRO_BATCH * MICRO_BATCHES)
        splitter = Splitter(work)
        for pp in (2, 4, 8):
            layout = ParallelLayout(dp=1, pp=pp, micro_batch=MICRO_BATCH)
            balanced = forecaster.forecast_layout(layout)
            equal = forecaster.forecast_layout(replace(layout, balance="blocks"))
            balanced_s = slowest_stage_s(splitter, balanced.stage_blocks)
            equal_s = slowest_stage_s(splitter, equal.stage_blocks)
            print(
                f"Vocabulary {vocab}, stages of {balanced.stage_blocks}: equal over balanced is"
                f" {equal_s / balanced_s:.2f}, and {equal.step_s / balanced.step_s:.2f} by forecast"
            )


if __name__ == "__main__":
    main()
