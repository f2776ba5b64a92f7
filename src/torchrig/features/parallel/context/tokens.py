"""Which tokens of a sequence a rank holds."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torchrig.features.parallel.exchange import all_gather
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.traffic import ExpectedTraffic


@lru_cache(maxsize=32)
def token_order(tokens: int, ranks: int, is_balanced: bool, device: torch.device) -> Tensor:
    """Each rank's positions, as a row.

    Under a causal mask late tokens have more work, so a balanced order gives each rank one run
    from the start and one from the end.
    """
    runs = 2 * ranks if is_balanced else ranks
    if tokens % runs:
        raise CannotSplit(f"its {tokens} tokens do not divide into {runs} equal runs")
    order = torch.arange(tokens, device=device).view(runs, -1)
    return torch.cat([order[:ranks], order[ranks:].flip(0)], 1) if is_balanced else order


@dataclass(frozen=True)
class OwnTokens:
    group: ProcessGroup
    is_balanced: bool
    expected: ExpectedTraffic

    @property
    def ranks(self) -> int:
        return self.group.size()

    def positions(self, tokens: int, device: torch.device) -> Tensor:
        return token_order(tokens, self.ranks, self.is_balanced, device)[self.group.rank()]

    def split(self, whole: Tensor, dim: int) -> Tensor:
        return whole.index_select(dim, self.positions(whole.shape[dim], whole.device))

    def gather(self, own: Tensor, dim: int) -> Tensor:
        joined = all_gather(own, self.group, dim)
        size = (1, self.ranks * own.nbytes)
        self.expected.add({"all_gather": size}, {"reduce_scatter": size}, joined)
        order = token_order(joined.shape[dim], self.ranks, self.is_balanced, own.device)
        return joined.index_select(dim, order.flatten().argsort())
