"""Runs inside the script: the log of one step, and which of its time was not training."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchrig.features.script.passes import ForwardPass
from torchrig.features.script.steps import DATA, PHASES, REST


@dataclass
class Stretch:
    """A part of a step in one phase. It lasts until the next stretch begins."""

    began: Any  # a time on a CPU, and a device's event on an accelerator
    phase: str
    forward_pass: ForwardPass | None = None  # set only for a pass with no backward to follow
    new_mode: str | None = None  # "train" or "eval", if it began with that call
    has_save: bool = False  # the script saved a file in it


@dataclass
class StepLog:
    """What happened in one step."""

    stretches: list[Stretch] = field(default_factory=list)  # the last only marks the step's end
    events: Counter[str] = field(default_factory=Counter)
    backward_passes: int = 0
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of each micro-batch's first input
    # The size of each batch that was fetched from a DataLoader, as that loader states it.
    batch_sizes: list[int | None] = field(default_factory=list)
    has_replay: bool = False  # it replayed a CUDA graph, whose operators cannot be seen
    workers: int = 0  # the most worker processes of any DataLoader that it fetched from
    losses: list[Tensor] = field(default_factory=list)  # what backward was called on

    def loss(self) -> float | None:
        """Return the sum of the micro-batches' losses. This waits for the device."""
        return sum(map(float, self.losses)) if self.losses else None

    @property
    def forward_passes(self) -> set[ForwardPass]:
        """The step's forward passes that had no backward, such as evaluations and rollouts."""
        return {stretch.forward_pass for stretch in self.stretches if stretch.forward_pass}

    def seconds(self, stretches: Iterable[int] | None = None) -> dict[str, float]:
        """Return the time in each phase, of the stretches with these indices or else of all.

        A device's events must have happened by now.
        """
        by_phase = dict.fromkeys(PHASES, 0.0)
        if stretches is None:
            stretches = range(len(self.stretches) - 1)
        for index in stretches:
            start = self.stretches[index].began
            end = self.stretches[index + 1].began
            seconds = end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3
            by_phase[self.stretches[index].phase] += seconds
        return by_phase

    def checkpoint_stretches(self) -> set[int]:
        """Return the indices of the stretches in which the script saved a file.

        The last stretch is left out. It lies between two steps, where only torchrig saves files.
        """
        return {index for index, stretch in enumerate(self.stretches[:-1]) if stretch.has_save}

    def evaluation_stretches(self, evaluations: Container[ForwardPass]) -> set[int]:
        """Return the indices of the evaluations' stretches, with their loading and metrics."""
        indices = set()
        for index, stretch in enumerate(self.stretches):
            if stretch.forward_pass in evaluations:
                indices |= set(range(self._evaluation_start(index), self._evaluation_end(index)))
        return indices

    def _evaluation_start(self, index: int) -> int:
        """Return the first stretch of the evaluation whose forward pass is at `index`.

        The evaluation takes in the data loading before that pass, back to the call of eval().
        """
        while index > 0 and self.stretches[index].new_mode != "eval":
            if self.stretches[index - 1].phase not in (DATA, REST):
                break
            index -= 1
        return index

    def _evaluation_end(self, index: int) -> int:
        """Return the first stretch after the evaluation whose forward pass is at `index`.

        The evaluation takes in the metrics after that pass, up to the call of train().
        """
        for end in range(index + 1, len(self.stretches) - 1):
            if self.stretches[end].phase != REST or self.stretches[end].new_mode == "train":
                return end
        return len(self.stretches) - 1
