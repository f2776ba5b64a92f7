"""Writes a culprit's operators out as a script that needs only torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.core.files import read_text
from torchrig.features.accuracy.diagnosis import OVERFLOW, Verdict
from torchrig.features.accuracy.judge.calibration import ALARM
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.torch_internals.tensors import storage_id

_SCRIPT = """\
# A reproducer, written by torchrig.
#
{heading}
#
# These are the operators that it ran, on its own inputs. tensors.pt holds those, and the result in
# float64. Exits with 1 while the fault is there. Seen with torch {version} on {device}.
import sys
from pathlib import Path

import torch

torch.set_num_threads({threads})
torch.set_grad_enabled(False)
torch.backends.cuda.matmul.allow_tf32 = {tf32_matmul}
torch.backends.cudnn.allow_tf32 = {tf32_conv}
ops = torch.ops
saved = torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)

{body}

actual, expected = {result}.cpu().double(), saved["expected"]
error = float("inf")
if actual.shape == expected.shape:
    error = float((actual - expected).norm() / (expected.norm() or 1))
print("actual:  ", actual.flatten()[:6])
print("expected:", expected.flatten()[:6])
print(f"relative error {{error:.3g}}, where up to {allowed:.3g} could be rounding")
sys.exit(0 if error <= {allowed!r} else 1)
"""
_FIRST_LINE = _SCRIPT.partition("\n")[0]


@dataclass(frozen=True)
class _Line:
    """A line of the script, with the variables that it reads and those that it makes or changes."""

    text: str
    reads: set[str]
    writes: set[str]


class _ScriptLines:
    """Turns each recorded operator into a line of Python, and keeps the tensors that they read."""

    def __init__(self) -> None:
        self.saved: dict[str, Tensor] = {}  # the tensors that the script loads, by variable
        self._lines: list[_Line] = []
        self._variables: dict[int, tuple[str, Tensor]] = {}  # holding a tensor keeps its id unique
        self._storages: dict[str, int] = {}  # by variable, to follow writes through views
        self._reads: set[str] = set()  # by the line that is being written

    def run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator, after saving its new inputs, since it may change them in place."""
        if func.namespace != "profiler":
            self.source([args, list(kwargs.values())])  # this saves each tensor that is new
        return func(*args, **kwargs)

    def add(self, call: OperatorCall) -> None:
        """Add the line for an operator that has just run."""
        if call.func.namespace == "profiler":
            return
        self._reads = set()
        arguments = [self.source(value) for value in call.args]
        arguments += [f"{name}={self.source(value)}" for name, value in call.kwargs.items()]

        is_sequence = isinstance(call.result, tuple | list)
        results = call.result if is_sequence else [call.result]
        targets = [self._variable(value) if isinstance(value, Tensor) else "_" for value in results]
        left_side = ", ".join(targets) or "_"
        if is_sequence and len(targets) == 1:
            left_side += ","

        writes = set(targets) - {"_"}
        # An in-place operator counts as changing all that it reads. So does batch_norm, whose
        # schema does not declare that it updates the running statistics.
        if call.written or "batch_norm" in call.name:
            writes |= self._reads
        text = f"{left_side} = ops.{call.func}({', '.join(arguments)})"
        self._lines.append(_Line(text, self._reads, writes))

    def source(self, value: Any) -> str:
        """The Python source for an argument. A tensor that is new gets a line that loads it."""
        if isinstance(value, Tensor):
            if id(value) not in self._variables:
                self._load(value)
            variable, _ = self._variables[id(value)]
            self._reads.add(variable)
            return variable
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, torch.Generator):
            return "None"
        return repr(value)

    def keep_only_lines_for(self, variable: str) -> list[str]:
        """Return the lines that `variable` depends on, directly or through in-place writes.

        The tensors that those lines do not load are dropped from `saved`.
        """
        needed = {variable}
        needed_lines = []
        for line in reversed(self._lines):
            needed_storages = {self._storages[name] for name in needed}
            changed_storages = {self._storages[name] for name in line.writes & line.reads}
            if line.writes & needed or changed_storages & needed_storages:
                needed |= line.reads
                needed_lines.append(line.text)
        self.saved = {name: tensor for name, tensor in self.saved.items() if name in needed}
        return needed_lines[::-1]

    def _load(self, tensor: Tensor) -> None:
        variable = self._variable(tensor)
        self.saved[variable] = tensor.detach().to("cpu", copy=True)
        text = f'{variable} = saved["{variable}"]'
        if tensor.device.type != "cpu":
            text += f".to({str(tensor.device)!r})"
        self._lines.append(_Line(text, reads=set(), writes={variable}))

    def _variable(self, tensor: Tensor) -> str:
        """The tensor's name in the script, which is made up when the tensor is first seen."""
        variable, _ = self._variables.setdefault(id(tensor), (f"t{len(self._variables)}", tensor))
        has_storage = type(tensor) in (Tensor, torch.nn.Parameter)
        self._storages[variable] = storage_id(tensor.untyped_storage()) if has_storage else 0
        return variable


def write(
    folder: Path,
    verdict: Verdict,
    device: torch.device,
    run: Callable[[], Tensor],
    expected: Tensor,
) -> Path:
    """Write a script that repeats the operators of `run`, and fails unless they give `expected`."""
    lines = _ScriptLines()
    with OperatorRecorder(lines.add, lines.run_operator, eager=True):
        actual = run()
    result = lines.source(actual)
    body = lines.keep_only_lines_for(result)

    explained = 1.0 if verdict.verdict == OVERFLOW else verdict.explained
    folder = _usable_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(lines.saved | {"expected": expected.double().clone()}, folder / "tensors.pt")
    script = _SCRIPT.format(
        heading="# " + " ".join(str(verdict).split()),
        version=torch.__version__,
        device=device.type,
        threads=torch.get_num_threads(),
        tf32_matmul=_tf32("cuda"),
        tf32_conv=_tf32("cudnn"),
        body="\n".join(body),
        result=result,
        allowed=ALARM * explained,
    )
    (folder / "reproduce.py").write_text(script, encoding="utf-8")
    return folder / "reproduce.py"


def _usable_folder(wanted: Path) -> Path:
    """The wanted folder, or a numbered one beside it if it holds files of the user's.

    An earlier reproducer is overwritten. Raising an error instead would cost the whole diagnosis.
    """
    folder = wanted
    count = 1
    while any(folder.glob("*")) and not read_text(folder / "reproduce.py").startswith(_FIRST_LINE):
        count += 1
        folder = wanted.with_name(f"{wanted.name}-{count}")
    return folder


def _tf32(backend: str) -> bool:
    """Whether TF32 is on for matmuls ("cuda") or for convolutions ("cudnn").

    This reads `fp32_precision`, since `allow_tf32` cannot be read once the user has set that.
    """
    backends: Any = torch.backends
    owner = backends.cuda.matmul if backend == "cuda" else backends.cudnn.conv
    return bool(owner.fp32_precision == "tf32")
