"""Which stages a rank holds, and the weights that it shares with other ranks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrig.features.parallel.pipeline.stages import Splitter, stage_inputs
from torchrig.features.parallel.pipeline.timeline import Recorder, Task
from torchrig.models.meta_init import initialize
from torchrig.models.workload import Workload, keeping_ties


class Placement:
    """This rank's stages and their optimizer. Stage i lives on rank i modulo the ranks."""

    def __init__(self, splitter: Splitter, cuts: Sequence[int], device: torch.device) -> None:
        self.splitter, self.cuts, self.device = splitter, cuts, device
        self.own = list(range(len(cuts) + 1))[dist.get_rank() :: dist.get_world_size()]
        if splitter.work.smaller:
            _materialize(splitter, cuts, self.own, device)
        self.stages = splitter.stages(cuts)
        self.module = nn.ModuleList(self.stages[index] for index in self.own)
        trained = [p for p in self.module.parameters() if p.requires_grad]
        self.optimizer = splitter.work.optimizer.build(trained, self.module)
        self.holders: dict[nn.Parameter, set[int]] = defaultdict(set)
        for index, stage in enumerate(self.stages):
            for weight in stage.parameters():
                self.holders[weight].add(index % dist.get_world_size())
        self.tied: list[tuple[nn.Parameter, Any]] = []  # each with the group that holds it
        for weight, ranks in self.holders.items():
            if weight.requires_grad and len(ranks) > 1:
                group = _group_of(tuple(sorted(ranks)))
                if dist.get_rank() in ranks:
                    self.tied.append((weight, group))

    def inputs(self, chunk: Workload) -> list[tuple[Tensor, ...]]:
        """What each stage receives for one micro-batch."""
        if self.splitter.work.smaller:
            return [(), *(self.splitter.received(cut, chunk) for cut in self.cuts)]
        with torch.no_grad():
            return stage_inputs(self.stages, chunk)

    def sum_tied_gradients(self) -> None:
        """Each copy of a tied weight then takes the same update."""
        for weight, group in self.tied:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad, group=group)

    def update(self, recorder: Recorder) -> None:
        with recorder.task(Task("optimizer")):
            self.optimizer.step()
            self.optimizer.zero_grad()


def _materialize(
    splitter: Splitter, cuts: Sequence[int], own: list[int], device: torch.device
) -> None:
    """Code between modules may read any weight, so other stages' become zeros that take no room."""
    stages, root = splitter.stages(cuts), splitter.work.module
    held = {weight for index in own for weight in stages[index].parameters()}
    with keeping_ties(root):
        for name, weight in list(root.named_parameters()):
            if weight in held:
                initialize(name, values := torch.empty_like(weight, device=device))
            else:
                values = weight.new_zeros((), device=device).expand(weight.shape)
            owner, _, leaf = name.rpartition(".")
            setattr(root.get_submodule(owner), leaf, nn.Parameter(values, weight.requires_grad))


@cache
def _group_of(ranks: tuple[int, ...]) -> Any:
    return dist.new_group(list(ranks))
