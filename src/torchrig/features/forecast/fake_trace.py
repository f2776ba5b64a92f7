"""What a trace holds: the operators of one training step, and the storages that they use.

Operators and storages are known by their indices in the trace's two lists. An operator's index also
serves as the time at which it runs.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torchrig.core.flop_rules import Gemm


class StorageAccess(NamedTuple):
    """One operator's read or write of a storage."""

    storage: int
    bytes: int


@dataclass
class Storage:
    """One allocation, which all views of a tensor share."""

    bytes: int
    born: int = -1  # the operator that made it, or -1 for weights and inputs
    freed: float = math.inf  # the first operator that ran after it was freed
    weight: str | None = None  # if it is a parameter, the parameter's name
    gradient_of: int | None = None  # the storage of the parameter whose gradient it is
    is_trained: bool = False


@dataclass
class TracedOperator:
    name: str
    module: str
    origin: int  # its own index, or in backward that of the forward operator it differentiates
    inputs: list[int]  # the storages of all its arguments, even those that it does not read in full
    reads: list[StorageAccess]
    writes: list[StorageAccess]
    gemms: list[Gemm]
    attention_flops: int  # as MFU counts them, or 0 unless it is a fused attention kernel
    attention_share: float  # what its kernel really computes, as a multiple of attention_flops
    has_rule: bool  # without a cost rule, it is costed by its bytes alone
    is_replay: bool  # its FLOPs are recomputation, as under the model's own checkpointing


@dataclass
class FakeTrace:
    """One forward and backward pass at one batch size."""

    batch: int
    operators: list[TracedOperator] = field(default_factory=list)  # views are left out
    storages: list[Storage] = field(default_factory=list)
    backward_from: int = 0  # the first operator of the backward pass
    blocks: list[str] = field(default_factory=list)  # the repeated modules, in order
    # For each module whose work depends on data, the first operator that got made-up values.
    guessing: dict[str, str] = field(default_factory=dict)
    # For a block that stands for several equal ones, their number.
    repeats: dict[str, int] = field(default_factory=dict)
    # For each stack of experts, which is traced as one expert, their number.
    experts: dict[str, int] = field(default_factory=dict)

    @property
    def forward_operators(self) -> list[TracedOperator]:
        return self.operators[: self.backward_from]

    @property
    def backward_operators(self) -> list[TracedOperator]:
        return self.operators[self.backward_from :]

    def experts_at(self, name: str) -> int:
        """Return the number of experts in the stack that a module or weight is in, or else 0."""
        for stack, count in self.experts.items():
            if f"{name}.".startswith(f"{stack}."):
                return count
        return 0
