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
    """Return the positions of every rank's tokens, with the shape (ranks, tokens / ranks).

    The sequence is cut into runs of consecutive tokens. Under a causal mask late tokens have more
    work, so a balanced order gives each rank one run from the start and one from the end.
    """
    run_count = 2 * ranks if is_balanced else ranks
    if tokens % run_count:
        raise CannotSplit(f"its {tokens} tokens do not divide into {run_count} equal runs")
    runs = torch.arange(tokens, device=device).view(run_count, -1)
    if not is_balanced:
        return runs
    return torch.cat([runs[:ranks], runs[ranks:].flip(0)], dim=1)


@dataclass(frozen=True)
class OwnTokens:
    """Splits tensors into this rank's tokens, and gathers them again."""

    group: ProcessGroup
    is_balanced: bool
    expected: ExpectedTraffic  # each collective adds to this the traffic that it should cause

    @property
    def ranks(self) -> int:
        return self.group.size()

    def positions(self, tokens: int, device: torch.device) -> Tensor:
        """Return the positions that this rank holds, in a sequence of `tokens`."""
        return token_order(tokens, self.ranks, self.is_balanced, device)[self.group.rank()]

    def split(self, whole: Tensor, dim: int) -> Tensor:
        return whole.index_select(dim, self.positions(whole.shape[dim], whole.device))

    def gather(self, local: Tensor, dim: int) -> Tensor:
        """All-gather the tokens along `dim`, and put them back in the order of the sequence."""
        by_rank = all_gather(local, self.group, dim)
        one_call = (1, self.ranks * local.nbytes)  # the count and the bytes
        self.expected.add({"all_gather": one_call}, {"reduce_scatter": one_call}, by_rank)

        order = token_order(by_rank.shape[dim], self.ranks, self.is_balanced, local.device)
        return by_rank.index_select(dim, order.flatten().argsort())
