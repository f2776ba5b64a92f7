"""Sends rows to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torchrig.features.parallel.exchange import all_to_all
from torchrig.features.parallel.traffic import ExpectedTraffic
from torchrig.torch_internals.autograd import is_in_backward

# Takes the rows that arrived, each one's expert among this rank's, and which of those any rank
# called, even with no rows. It gives a result for each row.
RunExperts = Callable[[Tensor, Tensor, list[int]], Tensor]


class Dispatch(Protocol):
    """A `Dispatcher`, or the forecast's stand-in for one."""

    rank: int
    ranks: int

    def __call__(
        self, layer: str, rows: Tensor, choices: Tensor, called: Tensor, run: RunExperts, /
    ) -> Tensor: ...


@dataclass
class Dispatcher:
    """All layers of one model share it. Rank r holds the r-th run of each layer's experts."""

    group: ProcessGroup
    expected: ExpectedTraffic
    is_balanced: bool = False  # the router is ignored, and all experts get equal loads
    reverses_results: bool = False  # a control
    loads: dict[str, list[int]] = field(default_factory=dict)  # by layer, of this rank's experts

    def __post_init__(self) -> None:
        self.rank, self.ranks = self.group.rank(), self.group.size()

    def __call__(
        self, layer: str, rows: Tensor, choices: Tensor, called: Tensor, run: RunExperts
    ) -> Tensor:
        """`choices` has each row's expert, and `called` a 0 or 1 for each expert of the layer."""
        ranks, experts = self.ranks, len(called)
        if self.is_balanced:
            choices = torch.arange(len(rows), device=rows.device) % experts
        own_counts = torch.stack([torch.bincount(choices, minlength=experts), called], 1)
        counts = all_to_all(own_counts, self.group).view(ranks, -1, 2)
        sent = own_counts[:, 0].view(ranks, -1).sum(1).tolist()
        received, (loads, calls) = counts[..., 0].sum(1).tolist(), counts.sum(0).T.tolist()
        own_choices = torch.arange(experts // ranks, device=rows.device).repeat(ranks)
        own_choices = own_choices.repeat_interleave(
            counts[..., 0].flatten(), output_size=sum(received)
        )
        order = choices.argsort(stable=True)
        arrived = all_to_all(rows[order], self.group, sent, received)
        used = [expert for expert, load in enumerate(loads) if load or calls[expert]]
        returned = all_to_all(run(arrived, own_choices, used), self.group, received, sent)

        if not is_in_backward():
            self.loads[layer] = loads
        self.expected.add({"all_to_all": (1, own_counts.nbytes)})
        for result, going, coming in ((arrived, sent, received), (returned, received, sent)):
            row_bytes = result.shape[1] * result.itemsize
            there, back = ({"all_to_all": (1, sum(n) * row_bytes)} for n in (going, coming))
            self.expected.add(there, back, result)
        results = returned[order.argsort()]
        return results.flip(0) if self.reverses_results else results
