"""Which stages a rank holds, and the weights that it shares with other ranks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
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
        self.splitter = splitter
        self.cuts = cuts
        self.device = device
        stage_count = len(cuts) + 1
        # The indices of this rank's stages. `stages`, below, has those of all the ranks.
        self.own = list(range(dist.get_rank(), stage_count, dist.get_world_size()))
        self.has_last_stage = stage_count - 1 in self.own

        if splitter.work.is_large:
            self._materialize_local_weights()
        self.stages = splitter.stages(cuts)
        self.module = nn.ModuleList(self.stages[index] for index in self.own)
        self.optimizer = self._build_optimizer()

        self._ranks_by_weight = self._find_holders()
        self.tied = self._find_tied_weights()

    def copy(self) -> "Placement":
        """The same stages of another copy of the model, with a new optimizer."""
        return Placement(self.splitter.for_copy(), self.cuts, self.device)

    def stage_inputs(self, chunk: Workload) -> list[tuple[Tensor, ...]]:
        """What each stage receives for one micro-batch."""
        if self.splitter.work.is_large:
            return [(), *(self.splitter.received(cut, chunk) for cut in self.cuts)]
        with torch.no_grad():
            return stage_inputs(self.stages, chunk)

    def remote_weight_names(self) -> set[str]:
        """The weights that other ranks' stages hold, and this rank's do not."""
        names = set()
        for name, weight in self.splitter.work.module.named_parameters():
            holders = self._ranks_by_weight.get(weight)
            if holders and dist.get_rank() not in holders:
                names.add(name)
        return names

    def sum_tied_gradients(self) -> None:
        """Sum each tied weight's gradient over its ranks, so that its copies take one update."""
        for weight, group in self.tied:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            dist.all_reduce(weight.grad, group=group)

    def update(self, recorder: Recorder) -> None:
        with recorder.task(Task("optimizer")):
            self.optimizer.step()
            self.optimizer.zero_grad()

    def _build_optimizer(self) -> torch.optim.Optimizer:
        """Build the optimizer of this rank's weights.

        A user's function may group weights by their names, and a stage gives them other names. So
        the function gets the whole model, and the other ranks' weights are taken out afterwards.
        """
        work = self.splitter.work
        trained = [weight for weight in self.module.parameters() if weight.requires_grad]
        optimizer = work.optimizer.build(trained, work.module)

        local_weights = set(self.module.parameters())
        for group in optimizer.param_groups:
            is_local = [weight in local_weights for weight in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key] = list(compress(group[key], is_local))
        for weight in optimizer.state.keys() - local_weights:  # Adagrad makes its state at once
            del optimizer.state[weight]
        return optimizer

    def _find_holders(self) -> dict[nn.Parameter, set[int]]:
        """Return, for each weight, the ranks whose stages hold it."""
        ranks_by_weight = defaultdict(set)
        for index, stage in enumerate(self.stages):
            for weight in stage.parameters():
                ranks_by_weight[weight].add(index % dist.get_world_size())
        return ranks_by_weight

    def _find_tied_weights(self) -> list[tuple[nn.Parameter, Any]]:
        """This rank's trained weights that other ranks hold too, each with its holders' group."""
        tied = []
        for weight, ranks in self._ranks_by_weight.items():
            if weight.requires_grad and len(ranks) > 1:
                group = _make_group(tuple(sorted(ranks)))  # every rank must take part in making it
                if dist.get_rank() in ranks:
                    tied.append((weight, group))
        return tied

    def _materialize_local_weights(self) -> None:
        """Give values to the weights of this rank's stages, which are on the meta device.

        Code between modules may read any weight, so the others become zeros that take no memory.
        """
        stages = self.splitter.stages(self.cuts)
        local_weights = {weight for index in self.own for weight in stages[index].parameters()}
        root = self.splitter.work.module
        with keeping_ties(root):
            for name, weight in list(root.named_parameters()):
                if weight in local_weights:
                    values = torch.empty_like(weight, device=self.device)
                    initialize(name, values)
                else:
                    values = weight.new_zeros((), device=self.device).expand(weight.shape)
                owner_name, _, attribute = name.rpartition(".")
                owner = root.get_submodule(owner_name)
                setattr(owner, attribute, nn.Parameter(values, weight.requires_grad))


@cache
def _make_group(ranks: tuple[int, ...]) -> Any:
    return dist.new_group(list(ranks))
