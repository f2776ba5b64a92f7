"""One pass over the candidate, in one precision: run it whole, then judge each call alone."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.numerics import errors, reproducer
from torchrig.numerics.diagnosis import FAULTY, NOT_CHECKED, OVERFLOW, Verdict
from torchrig.numerics.end_to_end import Comparer
from torchrig.numerics.judge import judge
from torchrig.numerics.recording import Key, Run, Side, TensorSnapshots
from torchrig.numerics.replay import CannotCheck, Case, Pair
from torchrig.numerics.step import MakeOptimizer, Step
from torchrig.numerics.store import Store


@dataclass(frozen=True)
class Recorded:
    """The reference's run, which all passes share."""

    run: Run
    keeper: TensorSnapshots
    store: Store
    inputs: tuple[Any, Any]
    loss: Callable[[Any], Tensor]


class Pass:
    def __init__(self, reference: Recorded, side: Side, dtype: torch.dtype, precision: str) -> None:
        self.reference, self.side, self.dtype, self.precision = reference, side, dtype, precision
        self.calls = reference.run.calls
        self.run = Run(side, reference.inputs, reference.store)
        self.comparer = Comparer(self.calls, reference.keeper, side.loss_scale)
        self.run.record(reference.loss, self.comparer)
        self.verdicts: dict[Key, Verdict] = {}
        self._evidence: dict[Key, Case | Step] = {}
        self._unmatched = self._mismatches()

    def judge_calls(self) -> None:
        for key in self.calls:  # children end, and so are judged, before their parents
            try:
                if key[0] in self._unmatched:
                    raise CannotCheck(self._unmatched[key[0]])
                self.verdicts[key] = self._judge(key)
            except CannotCheck as reason:
                self.verdicts[key] = replace(self.blank(key), reason=str(reason))
        self._find_harmful_overwrites()
        self._find_unexplained_nan()

    def judge_optimizer(self, reference: MakeOptimizer, candidate: MakeOptimizer) -> None:
        for (kind, name), gradient in self.reference.keeper.state.items():
            own = self.side.model.state.get(name)
            if (
                kind == "parameter gradient"
                and own is not None
                and own.shape == gradient.layout.shape
            ):
                step = Step(name, gradient, self.side, reference, candidate)
                if (gap := step.gap()).is_fault:
                    key = self._owner(name)
                    kind = FAULTY if math.isfinite(gap.distance) else OVERFLOW
                    self._accuse(key, gap.as_verdict(self.verdicts[key], kind), step)

    def recording_changed_output(self) -> bool:
        return self._differs(self.run.unrecorded())

    def write_reproducer(self, verdict: Verdict, folder: Path) -> Path | None:
        """None where the fault lies between calls, and no single replay shows it."""
        evidence, key = (
            self._evidence.get((verdict.name, verdict.call)),
            (verdict.direction, verdict.tensor),
        )
        if isinstance(evidence, Step):
            run, expected = evidence.on_candidate, evidence.in_float64()
        elif evidence and key in evidence.on_candidate():
            run, expected = lambda: evidence.on_candidate()[key], evidence.in_float64()[key]
        else:
            return None
        return reproducer.write(folder, verdict, self.side.device, run, expected)

    def blank(self, key: Key) -> Verdict:
        module = self.side.model.modules.get(key[0], self.reference.run.side.model.modules[key[0]])
        return Verdict(*key, type(module).__name__, NOT_CHECKED, precision=self.precision)

    def _mismatches(self) -> dict[str, str]:
        """Modules that the two sides call differently. They count as part of their parent."""
        ours, theirs = (Counter(name for name, _ in run) for run in (self.calls, self.run.calls))
        found = {
            name: f"the candidate calls it {theirs[name]} times, and the reference {count}"
            for name, count in ours.items()
            if theirs[name] != count
        }
        for key, call in self.calls.items():
            if key[0] and key[0] not in found:
                shapes = {path: kept.layout.shape for path, kept in call.inputs.items()}
                if shapes != {path: at.shape for path, at in self.run.calls[key].inputs.items()}:
                    found[key[0]] = "the candidate gives it other inputs"
        return {name: f"{why}, so it counts as part of its parent" for name, why in found.items()}

    def _judge(self, key: Key) -> Verdict:
        pair = Pair(self.calls[key], self.run.calls[key])
        stubs = [
            Pair(self.calls[child], self.run.calls[child])
            for child in pair.reference.children
            if child[0] not in self._unmatched and child in pair.candidate.children
        ]
        stubs = [stub for stub in stubs if _same_outputs(stub)]
        try:
            verdict = self._judge_case(pair, stubs)
        except CannotCheck:
            if not stubs:
                raise
            return self._judge_case(pair, [])
        if stubs and verdict.verdict == FAULTY and verdict.direction == "forward":
            # A second implementation may share the work out differently, and still be right.
            evidence = self._evidence[key]
            try:
                if not (whole := self._judge_case(pair, [])).is_culprit:
                    return whole
            except CannotCheck:
                pass
            self._evidence[key] = evidence
        return verdict

    def _judge_case(self, pair: Pair, stubs: list[Pair]) -> Verdict:
        key, replaced = pair.reference.key, {stub.reference.key for stub in stubs}
        live = [child for child in pair.reference.children if child not in replaced]
        if culprit := self._culprit_among(live):
            raise CannotCheck(f"it cannot be run apart from {culprit}, which is at fault")
        case = Case(pair, stubs, self.reference.run.side.model, self.side)
        try:
            verdict = judge(case, self._coarsest(pair, stubs), self.blank(key))
        except CannotCheck:
            raise
        except Exception as error:  # it ran inside the model, so this is the replay's limit
            said = (str(error).strip().splitlines() or [""])[0]
            raise CannotCheck(
                f"run alone, it raises {type(error).__name__}: {said:.200}"
            ) from error
        if verdict.is_culprit:
            self._evidence[key] = case
        return verdict

    def _coarsest(self, pair: Pair, stubs: list[Pair]) -> torch.dtype:
        """A reference that itself drops to half precision allows the candidate to."""
        calls = [each.reference for each in (pair, *stubs)]
        dtypes = [
            kept.layout.dtype for c in calls for kept in (*c.inputs.values(), *c.outputs.values())
        ]
        dtypes += [call.autocast for call in calls if call.autocast]
        return max(
            [self.dtype, *(d for d in dtypes if d.is_floating_point)],
            key=lambda d: torch.finfo(d).eps,
        )

    def _culprit_among(self, keys: list[Key]) -> str | None:
        for key in keys:
            if self.verdicts[key].is_culprit:
                return key[0]
            if inner := self._culprit_among(self.calls[key].children):
                return inner
        return None

    def _find_harmful_overwrites(self) -> None:
        """Working in place is fine, unless something later reads what was overwritten."""
        cleared: set[str] = set()
        for key, call in self.calls.items():
            theirs = self.run.calls.get(key)
            extra = (
                [path for path in theirs.overwrites if path not in call.overwrites]
                if theirs
                else []
            )
            if not extra or key[0] in cleared or self._culprit_among(call.children):
                continue
            cleared.add(key[0])
            if self._differs(self.run.unrecorded(shielded=key[0])):
                reason = "is overwritten in place, and the model reads it again later"
                fields: Any = {"direction": "forward", "tensor": extra[0], "reason": reason}
                self._accuse(
                    key, replace(self.verdicts[key], verdict=FAULTY, explained=0, **fields)
                )

    def _find_unexplained_nan(self) -> None:
        """Errors that are each small can add up to an overflow, and so can the loss scale."""
        if any(verdict.is_culprit for verdict in self.verdicts.values()):
            return
        for row in (row for row in self.comparer.rows if math.isnan(row.maximum)):
            key = (row.name, row.call) if "output" in row.kind else self._owner(row.tensor)
            direction = "backward" if "gradient" in row.kind else "forward"
            tensor = f"the gradient of {row.tensor}" if direction == "backward" else row.tensor
            self._accuse(
                key,
                replace(self.verdicts[key], verdict=OVERFLOW, direction=direction, tensor=tensor),
            )
            return

    def _accuse(self, key: Key, verdict: Verdict, evidence: Step | None = None) -> None:
        if not self.verdicts[key].is_culprit:
            self.verdicts[key] = verdict
            if evidence:
                self._evidence[key] = evidence

    def _owner(self, tensor: str) -> Key:
        """The first call of the innermost module around a parameter that is called at all."""
        name = tensor.rpartition(".")[0]
        return (name, 0) if (name, 0) in self.calls else self._owner(name)

    def _differs(self, output: dict[str, Tensor]) -> bool:
        def finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {
                k: t.double().nan_to_num(0, 0, 0) for k, t in tensors.items() if not t.is_complex()
            }

        ours = finite(self.run.output)
        return bool(ours) and errors.worst_error(finite(output), ours) > errors.tolerance(
            self.dtype
        )


def _same_outputs(pair: Pair) -> bool:
    shapes = {path: kept.layout.shape for path, kept in pair.reference.outputs.items()}
    return shapes == {path: layout.shape for path, layout in pair.candidate.outputs.items()}
