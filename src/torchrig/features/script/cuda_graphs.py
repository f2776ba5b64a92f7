"""Runs inside the script: follows the CUDA graphs that it captures and replays.

A replay runs no Python, so none of torch's hooks fires. What a graph holds is learnt as it is
captured. The hooks must stay out of a capture: an event or a synchronisation would break it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.steps import FORWARD, GRAPH, REST
from torchrig.torch_internals import cuda


@dataclass
class Captured:
    """What one graph holds."""

    losses: list[Tensor] = field(default_factory=list)  # each replay writes to these tensors again
    optimizers: list[Optimizer] = field(default_factory=list)  # those that it steps


class CudaGraphs:
    """Calls `after_replay` for each graph that the script's own loop replays."""

    def __init__(self, phases: PhaseTracker, after_replay: Callable[[Captured], None]) -> None:
        self.capturing: Captured | None = None  # while a capture is under way
        self._phases = phases
        self._after_replay = after_replay
        self._contents: WeakKeyDictionary[Any, Captured] = WeakKeyDictionary()

    def install(self) -> None:
        graph_class = cuda.backend().CUDAGraph
        graph_class.capture_begin = self._wrap_capture_begin(graph_class.capture_begin)
        graph_class.capture_end = self._wrap_capture_end(graph_class.capture_end)
        graph_class.replay = self._wrap_replay(graph_class.replay)

    def _wrap_capture_begin(self, begin: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(begin)
        def begin_and_pause(graph: Any, *args: Any, **kwargs: Any) -> None:
            begin(graph, *args, **kwargs)
            self.capturing = Captured()
            self._contents[graph] = self.capturing
            self._phases.is_paused = True

        return begin_and_pause

    def _wrap_capture_end(self, end: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(end)
        def resume_and_end(graph: Any) -> None:
            self.capturing = None
            self._phases.is_paused = False
            end(graph)

        return resume_and_end

    def _wrap_replay(self, replay: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(replay)
        def replay_and_note(graph: Any) -> None:
            self._phases.step.has_replay = True
            captured = self._contents.get(graph, Captured())
            holds_training = bool(captured.losses or captured.optimizers)
            # FORWARD has no end of its own, so it lasts from an evaluation until this replay.
            is_between_phases = self._phases.phase in (REST, FORWARD)
            is_own_phase = holds_training and self._phases.is_training_thread and is_between_phases
            if not is_own_phase:
                # The replay is a part of the running phase, as those of torch.compile are.
                return replay(graph)
            with self._phases.in_phase(GRAPH):
                replay(graph)
            return self._after_replay(captured)

        return replay_and_note
