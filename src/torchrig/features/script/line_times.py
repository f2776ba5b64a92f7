"""Runs inside the script: finds the lines that take time outside the model and the optimizer.

A thread looks at the training thread's stack about once a millisecond. It needs the GIL for that,
so a call that holds the GIL, such as `gc.collect()`, is seen only as it returns. The stack is then
still at the calling line, and so each look stands for all the time since the one before.
"""

import linecache
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from torchrig.core import locations, sources
from torchrig.features.script import phases
from torchrig.features.script.steps import FORWARD, REST

_INTERVAL_S = 0.001
_MOST_LINES = 3
_MOST_CHARACTERS = 60
_STRING = re.compile(r"""(["']).*?(\1|$)""")
_TORCH = str(Path(torch.__file__).parent)
_NOT_BLAMED = (_TORCH, str(locations.PACKAGE))
_MODULE_CALL = torch.nn.modules.module.__file__

Line = tuple[str, int]  # a file, and a line's number in it


class LineTimes:
    """Sums the time of each line. Create it between two steps, on the training thread."""

    def __init__(self, tracker: phases.PhaseTracker) -> None:
        self._phases = tracker
        self._thread = threading.get_ident()
        # These lines hold the whole loop, as `trainer.train()` does, and so explain nothing.
        self._enclosing = set(_stack_of(sys._getframe()))
        self._seconds: dict[Line, float] = defaultdict(float)
        self._watched_s = 0.0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        stop = threading.Event()
        sampler = threading.Thread(target=self._sample_until, args=(stop,), daemon=True)
        usual_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_INTERVAL_S / 10)  # or short stretches of Python would never be seen
        sampler.start()
        try:
            yield
        finally:
            stop.set()
            sampler.join()
            sys.setswitchinterval(usual_interval_s)

    def slowest(self) -> list[dict[str, Any]]:
        """Describe the lines that took the most time, each with its share of the time watched."""
        ranked = sorted(self._seconds.items(), key=lambda item: -item[1])
        return [
            {
                "file": file,
                "line": line,
                "code": _code(file, line),
                "share": seconds / self._watched_s,
            }
            for (file, line), seconds in ranked[:_MOST_LINES]
        ]

    def _sample_until(self, stop: threading.Event) -> None:
        previous_look = time.perf_counter()
        while not stop.wait(_INTERVAL_S):
            stack = _stack_of(sys._current_frames().get(self._thread))
            now = time.perf_counter()
            if not self._is_set_apart():
                self._watched_s += now - previous_look
                line = self._line_to_blame(stack)
                if line:
                    self._seconds[line] += now - previous_look
            previous_look = now

    def _is_set_apart(self) -> bool:
        """Whether the script is saving a checkpoint or evaluating."""
        for stretch in self._phases.step.stretches[-1:]:  # the running stretch, if there is one
            is_evaluating = stretch.forward_pass and stretch.forward_pass.is_in_eval_mode
            return stretch.has_save or bool(is_evaluating)
        return False

    def _line_to_blame(self, stack: list[Line]) -> Line | None:
        """Return the line that the thread's time goes to, or None if it is the training's own.

        That is the user's innermost line within the step. If a library runs the loop, there may be
        none, and then it is the outermost line that is neither torch's nor torchrig's.
        """
        files = [file for file, _ in stack]
        is_waiting_for_device = phases.__file__ in files  # the tracker waits as a phase changes
        # FORWARD lasts until backward, so it also holds lines that are outside the model.
        is_in_model = self._phases.phase == FORWARD and any(map(_runs_a_model, files))
        if self._phases.phase not in (REST, FORWARD) or is_in_model or is_waiting_for_device:
            return None

        within_step = [line for line in stack if line not in self._enclosing]
        users_lines = [(file, number) for file, number in within_step if _is_users(file)]
        if users_lines:
            return users_lines[-1]
        return next((line for line in within_step if not line[0].startswith(_NOT_BLAMED)), None)


def _stack_of(frame: FrameType | None) -> list[Line]:
    """List the lines of a frame and its callers, the outermost first."""
    stack = []
    while frame is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def _runs_a_model(file: str) -> bool:
    return file == _MODULE_CALL or file.startswith(f"{_TORCH}/_dynamo")


@cache
def _is_users(file: str) -> bool:
    return str(sources.as_imported(file)) in sources.loaded


def _code(file: str, line: int) -> str:
    """Return a line's code without its strings and its comment, which may hold a secret."""
    code = _STRING.sub(r"\1...\1", linecache.getline(file, line))
    code = code.partition("#")[0].strip()
    return code if len(code) <= _MOST_CHARACTERS else f"{code[:_MOST_CHARACTERS]}..."
