"""What an allocation's stack tells: the user's source line, and the phase of the step."""

import posixpath
import re
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

FORWARD, BACKWARD, OPTIMIZER, SET_UP, UNKNOWN = "forward", "backward", "optimizer", "set-up", ""
_TORCH = r"(^|/)torch/(\w+/|_\w*\.py|functional\.py|serialization\.py)"
_OF_TORCH = re.compile(_TORCH)
_OF_A_LIBRARY = re.compile(
    rf"{_TORCH}|(site|dist)-packages/|/lib/python3\.\d+/|torchinductor|^<(frozen|string|eval)"
    r"|/torchrig/(features/(script|profiler)|sandbox|worker|torch_internals)/"
    r"|/torchrig/(script|profiling|timing)/"  # in the snapshots that release 0.1.0 stored
)
_MAKES_WEIGHTS = {"__init__", "_apply", "load_state_dict", "from_pretrained", "reset_parameters"}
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
    source: str  # the line that it is shown under
    frame: Frame | None = None  # the user's innermost, or else a library's
    phase: str = UNKNOWN
    kind: str | None = None  # where the frames alone tell
    forwards: int = 0  # how many modules deep it is
    calls: tuple[Frame, ...] = ()  # its Python frames


NO_FRAMES = Stack("(no frames)")
BEFORE_RECORDING = Stack("(before the recording began)")


class StackReader:
    """Reads each distinct stack once. A file has few of them, and many copies of each."""

    def __init__(self) -> None:
        self.stacks = {BEFORE_RECORDING: 0, NO_FRAMES: 1}  # each with its index
        self._by_list: dict[int, int] = {}
        self._by_objects: dict[tuple[int, ...], int] = {}
        self._by_values = cache(self._add)

    def index_of(self, frames: list[dict[str, Any]]) -> int:
        """Events share their list of frames, or the frames, or nothing, by torch's version."""
        if (index := self._by_list.get(id(frames))) is None:
            objects = tuple(map(id, frames))
            if (index := self._by_objects.get(objects)) is None:
                index = self._by_objects[objects] = self._by_values(tuple(map(_FIELDS, frames)))
            self._by_list[id(frames)] = index
        return index

    def _add(self, fields: tuple[tuple[str, int, str], ...]) -> int:
        frames = [Frame(file.replace("\\", "/"), line, name) for file, line, name in fields]
        return self.stacks.setdefault(_read(frames), len(self.stacks))


def _read(frames: list[Frame]) -> Stack:
    """The frames come innermost first, and those of C++ lie between those of Python."""
    if not frames:
        return NO_FRAMES
    calls = tuple(f for f in frames if f.file.endswith((".py", ".ipynb", ">")))
    forwards = [f for f in calls if f.function == "forward" and "/nn/parallel/" not in f.file]
    phase, kind = _phase_and_kind(frames, calls)
    if not calls:
        source = "(backward, with no Python frames)" if phase == BACKWARD else "(no Python frames)"
        return Stack(source, None, phase, kind)
    frame = next((f for f in calls if not _OF_A_LIBRARY.search(f.file)), calls[0])
    source = str(frame)
    # One line of a script may call a whole model that a library defines.
    inside = [f for f in calls[: calls.index(frame)] if f in forwards]
    if model := next((f for f in inside if not _OF_TORCH.search(f.file)), None):
        source += f", in {model}"
    return Stack(source, frame, phase, kind, len(forwards), calls)


def _phase_and_kind(frames: list[Frame], calls: tuple[Frame, ...]) -> tuple[str, str | None]:
    functions = {frame.function for frame in calls}
    in_module = not functions.isdisjoint(("forward", "_call_impl"))
    if any("AccumulateGrad" in frame.function for frame in frames):
        return BACKWARD, "gradients"
    if "backward" in functions or any("autograd::Engine::" in f.function for f in frames):
        return BACKWARD, "activations" if in_module else None  # which checkpointing recomputes
    if in_module:
        return FORWARD, "activations"
    if any(re.search(r"(^|/)optim(izers?)?(/|\.py)", frame.file) for frame in calls):
        return OPTIMIZER, None
    if any(f.function == "__init__" and "/nn/parallel/" in f.file for f in calls):
        return SET_UP, "gradients"  # DDP's buckets
    if any(f.function in _MAKES_WEIGHTS and _makes_a_model(f) for f in calls):
        return SET_UP, "weights"
    return UNKNOWN, None


def _makes_a_model(frame: Frame) -> bool:
    return frame.function != "__init__" or bool(re.search("/nn/modules/|model", frame.file))
