"""Builds and steps a schedule of torch.distributed.pipelining, alike in every version of torch."""

from typing import Any

import torch
from torch.distributed.pipelining import ScheduleGPipe

_IS_TORCH_2_9 = torch.__version__ < "2.10"


def make_schedule(schedule_class: Any, stages: Any, micro_batches: int, **options: Any) -> Any:
    """`stages` is a list for an interleaved schedule, and else this rank's only stage."""
    if not _IS_TORCH_2_9:
        return schedule_class(stages, micro_batches, **options)

    # To connect NCCL, 2.9 first sends 8 bytes into a buffer of 4. gloo needs none, and aborts.
    for stage in stages if isinstance(stages, list) else [stages]:
        if stage.device.type == "cpu":
            stage._get_init_p2p_neighbors_ops = list
    if schedule_class is not ScheduleGPipe:
        return schedule_class(stages, micro_batches, **options)

    # It also refuses GPipe with fewer micro-batches than stages, although it runs that well.
    schedule = schedule_class(stages, max(micro_batches, stages.num_stages), **options)
    schedule._n_microbatches = micro_batches
    return schedule


def step_schedule(schedule: Any, *, return_outputs: bool, **arguments: Any) -> Any:
    """torch 2.9 always joins the micro-batches' outputs, and has no option for that."""
    if not _IS_TORCH_2_9:
        arguments["return_outputs"] = return_outputs
    return schedule.step(**arguments)
