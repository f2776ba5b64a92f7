"""Sends rows to the ranks that hold their experts, and brings the results back.

A row is one token for one of its chosen experts. A layer takes three all-to-alls: the number of
rows for each expert, the rows themselves, and their results.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torchrig.features.parallel.exchange import all_to_all
from torchrig.features.parallel.traffic import ExpectedTraffic
from torchrig.torch_internals.autograd import is_in_backward

# Runs this rank's experts, and returns a result for each row. Its three arguments are:
# - the rows that arrived;
# - each row's expert, as an index among this rank's experts;
# - the indices of this rank's experts that any rank's model called, even with no rows.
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
    """Routes rows for all the layers of one model.

    A layer's experts are divided equally and in order, so rank 0 holds the first ones.
    """

    group: ProcessGroup
    expected: ExpectedTraffic
    is_balanced: bool = False  # the router is ignored, and all experts get equal loads
    reverses_results: bool = False  # a fault on purpose, which the checks must catch
    # For each layer, the rows that each of this rank's experts got in the latest forward pass.
    loads: dict[str, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rank = self.group.rank()
        self.ranks = self.group.size()

    def __call__(
        self, layer: str, rows: Tensor, choices: Tensor, called: Tensor, run: RunExperts
    ) -> Tensor:
        """Return each row's result from its expert, in the order of `rows`.

        `rows` is (rows, width), and `choices` has each row's expert. `called` has a 1 for each of
        the layer's experts that the model called on this rank, and a 0 for the others.
        """
        experts = len(called)
        local_experts = experts // self.ranks
        if self.is_balanced:
            choices = torch.arange(len(rows), device=rows.device) % experts

        # Tell each rank how many rows each of its experts will get, and which experts were called.
        rows_by_expert = torch.bincount(choices, minlength=experts)
        sent_counts = torch.stack([rows_by_expert, called], dim=1)
        counts = all_to_all(sent_counts, self.group).view(self.ranks, local_experts, 2)
        arriving_rows = counts[..., 0]  # (sending rank, local expert)
        send_sizes = rows_by_expert.view(self.ranks, local_experts).sum(1).tolist()
        receive_sizes = arriving_rows.sum(1).tolist()
        # For each local expert: the rows that it gets, and the number of ranks that called it.
        loads, calls = counts.sum(0).T.tolist()
        used_experts = [expert for expert in range(local_experts) if loads[expert] or calls[expert]]

        # Every rank sorts its rows by expert, so the counts tell which expert a row arrives for.
        local_choices = torch.arange(local_experts, device=rows.device).repeat(self.ranks)
        local_choices = local_choices.repeat_interleave(
            arriving_rows.flatten(), output_size=sum(receive_sizes)
        )
        order = choices.argsort(stable=True)
        arrived = all_to_all(rows[order], self.group, send_sizes, receive_sizes)
        returned = all_to_all(
            run(arrived, local_choices, used_experts), self.group, receive_sizes, send_sizes
        )

        if not is_in_backward():  # in backward, checkpointing is only running the layer again
            self.loads[layer] = loads
        self.expected.add({"all_to_all": (1, sent_counts.nbytes)})
        self._expect_exchange(arrived, sent_rows=sum(send_sizes))
        self._expect_exchange(returned, sent_rows=sum(receive_sizes))

        results = returned[order.argsort()]
        return results.flip(0) if self.reverses_results else results

    def _expect_exchange(self, received: Tensor, sent_rows: int) -> None:
        """Add an all-to-all to the expected traffic. Backward sends a gradient for `received`."""
        row_bytes = received.shape[1] * received.itemsize
        forward = {"all_to_all": (1, sent_rows * row_bytes)}
        backward = {"all_to_all": (1, len(received) * row_bytes)}
        self.expected.add(forward, backward, received)
