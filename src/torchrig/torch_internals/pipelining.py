"""Builds and steps a schedule of torch.distributed.pipelining, alike in every version of torch."""

from typing import Any

import torch
from torch.distributed.pipelining import ScheduleGPipe

_IS_TORCH_2_9 = torch.__version__ < "2.10"


def make_schedule(schedule_class: Any, stages: Any, micro_batches: int, **options: Any) -> Any:
    """Build a schedule, working around two faults of torch 2.9.

    `stages` is a list for an interleaved schedule, and otherwise this rank's only stage.
    """
    if not _IS_TORCH_2_9:
        return schedule_class(stages, micro_batches, **options)

    # To connect NCCL, torch 2.9 first sends 8 bytes into a buffer of 4. gloo aborts on that, and
    # needs no such message. So a CPU stage gets an empty list of these first operations.
    for stage in stages if isinstance(stages, list) else [stages]:
        if stage.device.type == "cpu":
            stage._get_init_p2p_neighbors_ops = list
    if schedule_class is not ScheduleGPipe:
        return schedule_class(stages, micro_batches, **options)

    # torch 2.9 also refuses GPipe with fewer micro-batches than stages, although it runs that well.
    # So the schedule is built with enough of them, and is then given the true number.
    schedule = schedule_class(stages, max(micro_batches, stages.num_stages), **options)
    schedule._n_microbatches = micro_batches
    return schedule


def step_schedule(schedule: Any, *, return_outputs: bool, **arguments: Any) -> Any:
    """Run one step. torch 2.9 lacks `return_outputs`, and joins the outputs in any case."""
    if not _IS_TORCH_2_9:
        arguments["return_outputs"] = return_outputs
    return schedule.step(**arguments)
