"""Reads from an allocation's stack the user's source line, and the phase of the step."""

import posixpath
import re
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
SET_UP = "set-up"
UNKNOWN = ""

_TORCH = r"(^|/)torch/(\w+/|_\w*\.py|functional\.py|serialization\.py)"
_TORCH_FILE = re.compile(_TORCH)
_LIBRARY_FILE = re.compile(
    rf"{_TORCH}|(site|dist)-packages/|/lib/python3\.\d+/|torchinductor|^<(frozen|string|eval)"
    r"|/torchrig/(features/(script|profiler)|sandbox|worker|torch_internals)/"
    r"|/torchrig/(script|profiling|timing)/"  # in the snapshots that release 0.1.0 stored
)
# The hooks that watch a script keep a copy of each step's loss, and of a few samples.
_OUR_HOOKS = re.compile(r"/torchrig/(features/)?script/(?!sample\.py)")
_MAKES_WEIGHTS = {"__init__", "_apply", "load_state_dict", "from_pretrained", "reset_parameters"}
_RUN_IN_BACKWARD = {"backward", "recompute_fn"}  # torch's checkpoint recomputes in the latter
_FIELDS = itemgetter("filename", "line", "name")


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.short_file}:{self.line} ({self.function})"

    @property
    def short_file(self) -> str:
        return "/".join(posixpath.normpath(self.file).split("/")[-2:]).lstrip("/")


class Stack(NamedTuple):
    """What an allocation's frames say about it."""

    source: str  # the line of code under which the allocation is listed
    frame: Frame | None = None  # the user's innermost, or else a library's
    phase: str = UNKNOWN
    kind: str | None = None  # such as "weights", or None if the frames alone do not tell
    module_depth: int = 0  # how many modules deep it is
    calls: tuple[Frame, ...] = ()  # its Python frames


NO_FRAMES = Stack("(no frames)")
BEFORE_RECORDING = Stack("(before the recording began)")
IN_BACKWARD_THREAD = Stack("(backward, with no Python frames)", phase=BACKWARD)
OUR_OWN = Stack("(torchrig's own)")


class StackReader:
    """Reads each distinct stack once. A file has few of them, and many copies of each."""

    def __init__(self) -> None:
        self.stacks = {BEFORE_RECORDING: 0, NO_FRAMES: 1}  # each with its index
        self._by_list: dict[int, int] = {}
        self._by_objects: dict[tuple[int, ...], int] = {}
        self._by_values = cache(self._add)
        self._has_native_frames = False

    def index_of(self, frames: list[dict[str, Any]]) -> int:
        """Return the index of the frames' stack in `stacks`.

        Depending on torch's version, events share their list of frames, or only the frames, or
        nothing. Each case has a cache, and the quickest is tried first.
        """
        index = self._by_list.get(id(frames))
        if index is None:
            frame_ids = tuple(map(id, frames))
            index = self._by_objects.get(frame_ids)
            if index is None:
                index = self._by_values(tuple(map(_FIELDS, frames)))
                self._by_objects[frame_ids] = index
            self._by_list[id(frames)] = index
        return index

    def finish(self) -> list[Stack]:
        """Return the stacks by their indices.

        Where only Python's frames were recorded, an allocation with none comes from a thread that
        runs no Python. That is the thread in which autograd runs a GPU's backward passes.
        """
        stacks = list(self.stacks)
        if any(stack.calls for stack in stacks) and not self._has_native_frames:
            stacks[self.stacks[NO_FRAMES]] = IN_BACKWARD_THREAD
        return stacks

    def _add(self, fields: tuple[tuple[str, int, str], ...]) -> int:
        frames = [Frame(file.replace("\\", "/"), line, name) for file, line, name in fields]
        self._has_native_frames |= not all(map(_is_python, frames))
        return self.stacks.setdefault(_read_stack(frames), len(self.stacks))


def _read_stack(frames: list[Frame]) -> Stack:
    """Summarise the frames, which come innermost first, with C++ frames among Python's."""
    if not frames:
        return NO_FRAMES
    calls = tuple(filter(_is_python, frames))
    phase, kind = _phase_and_kind(frames, calls)
    if not calls:
        source = IN_BACKWARD_THREAD.source if phase == BACKWARD else "(no Python frames)"
        return Stack(source, phase=phase, kind=kind)
    if _OUR_HOOKS.search(calls[0].file):
        return OUR_OWN

    user_frames = (call for call in calls if not _LIBRARY_FILE.search(call.file))
    frame = next(user_frames, calls[0])
    source = str(frame)
    # One line of a script may call a whole model that a library defines, so name its layer too.
    for call in calls[: calls.index(frame)]:
        if _is_module_forward(call) and not _TORCH_FILE.search(call.file):
            source += f", in {call}"
            break

    module_depth = sum(map(_is_module_forward, calls))
    return Stack(source, frame, phase, kind, module_depth, calls)


def _is_python(frame: Frame) -> bool:
    return frame.file.endswith((".py", ".ipynb", ">"))


def _is_module_forward(frame: Frame) -> bool:
    """A wrapper such as DDP does not count as a module."""
    return frame.function == "forward" and "/nn/parallel/" not in frame.file


def _phase_and_kind(frames: list[Frame], calls: tuple[Frame, ...]) -> tuple[str, str | None]:
    """Return the phase of the step, and the kind of memory if the frames tell it.

    `frames` includes those of C++, and `calls` has only those of Python.
    """
    functions = {frame.function for frame in calls}
    in_module = not functions.isdisjoint(("forward", "_call_impl"))
    if any("AccumulateGrad" in frame.function for frame in frames):
        return BACKWARD, "gradients"
    in_engine = any("autograd::Engine::" in frame.function for frame in frames)
    if in_engine or not functions.isdisjoint(_RUN_IN_BACKWARD):
        # A module runs within backward when checkpointing recomputes its activations.
        return BACKWARD, "activations" if in_module else None
    if in_module:
        return FORWARD, "activations"
    if any(re.search(r"(^|/)optim(izers?)?(/|\.py)", frame.file) for frame in calls):
        return OPTIMIZER, None
    if any(frame.function == "__init__" and "/nn/parallel/" in frame.file for frame in calls):
        return SET_UP, "gradients"  # DDP's buckets
    if any(frame.function in _MAKES_WEIGHTS and _makes_a_model(frame) for frame in calls):
        return SET_UP, "weights"
    return UNKNOWN, None


def _makes_a_model(frame: Frame) -> bool:
    """Any class has an `__init__`, so that counts only in a module's or a model's file."""
    return frame.function != "__init__" or bool(re.search("/nn/modules/|model", frame.file))
