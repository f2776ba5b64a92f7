"""Writes a culprit's operators out as a script that needs only torch."""

import math
from collections.abc import Callable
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


class _ScriptLines:
    """Turns each recorded operator into a line of Python, and keeps the tensors that they read."""

    def __init__(self) -> None:
        self.saved: dict[str, Tensor] = {}
        self._lines: list[tuple[str, set[str], set[str]]] = []  # (text, tensors read, tensors made)
        self._names: dict[int, tuple[str, Tensor]] = {}  # holding the tensor keeps its id unique
        self._memory: dict[str, int] = {}
        self._read: set[str] = set()

    def run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Saves new inputs first, because the operator may change them in place."""
        if func.namespace != "profiler":
            self.text([args, list(kwargs.values())])
        return func(*args, **kwargs)

    def add(self, call: OperatorCall) -> None:
        if call.func.namespace == "profiler":
            return
        self._read = set()
        words = [*map(self.text, call.args)]
        words += [f"{name}={self.text(value)}" for name, value in call.kwargs.items()]
        read, result = self._read, call.result
        parts = result if isinstance(result, tuple | list) else [result]
        made = [self._name(part) if isinstance(part, Tensor) else "_" for part in parts]
        target = ", ".join(made) or "_"
        if len(made) == 1 and parts is result:
            target += ","
        writes = call.written or "batch_norm" in call.name  # its schema hides the running stats
        line = f"{target} = ops.{call.func}({', '.join(words)})"
        self._lines.append((line, read, {*made, *(read if writes else ())} - {"_"}))

    def text(self, value: Any) -> str:
        """The Python source for an argument. A tensor that is new gets a line that loads it."""
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                name = self._name(value)
                self.saved[name] = value.detach().to("cpu", copy=True)
                moved = "" if value.device.type == "cpu" else f".to({str(value.device)!r})"
                self._lines.append((f'{name} = saved["{name}"]{moved}', set(), {name}))
            self._read.add(name := self._names[id(value)][0])
            return name
        if isinstance(value, tuple | list):
            return f"[{', '.join(map(self.text, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if isinstance(value, torch.device | torch.Generator):
            return f"torch.device({str(value)!r})" if isinstance(value, torch.device) else "None"
        return repr(value)

    def lines_for(self, name: str) -> list[str]:
        """The lines that tensor `name` depends on, directly or through in-place writes."""
        needed, kept = {name}, []
        for text, read, made in reversed(self._lines):
            memory = {self._memory[each] for each in needed}
            if made & needed or any(self._memory[each] in memory for each in made & read):
                needed |= read
                kept.append(text)
        self.saved = {key: tensor for key, tensor in self.saved.items() if key in needed}
        return kept[::-1]

    def _name(self, tensor: Tensor) -> str:
        name = self._names.setdefault(id(tensor), (f"t{len(self._names)}", tensor))[0]
        self._memory[name] = (
            storage_id(tensor.untyped_storage())
            if type(tensor) in (Tensor, torch.nn.Parameter)
            else 0
        )
        return name


def write(
    folder: Path,
    verdict: Verdict,
    device: torch.device,
    run: Callable[[], Tensor],
    expected: Tensor,
) -> Path:
    lines = _ScriptLines()
    with OperatorRecorder(lines.add, lines.run_operator, eager=True):
        actual = run()
    result = lines.text(actual)
    body = lines.lines_for(result)
    explained = 1.0 if verdict.verdict == OVERFLOW else verdict.explained
    folder = _free_or_ours(folder)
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


def _free_or_ours(wanted: Path) -> Path:
    """Step aside for files of the user's, since an error here would cost the whole diagnosis."""
    folder, count = wanted, 1
    while any(folder.glob("*")) and not read_text(folder / "reproduce.py").startswith(_FIRST_LINE):
        count += 1
        folder = wanted.with_name(f"{wanted.name}-{count}")
    return folder


def _tf32(backend: str) -> bool:
    """Whether TF32 is on. `allow_tf32` cannot be read once the caller has set `fp32_precision`."""
    backends: Any = torch.backends
    owner = backends.cuda.matmul if backend == "cuda" else backends.cudnn.conv
    return bool(owner.fp32_precision == "tf32")
