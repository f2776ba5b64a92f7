"""Judges the candidate's real, whole run: its outputs, buffers, and each weight's total gradient.

Every call has been found sound by now, so the error must be what their rounding adds up to. Under a
rank group each decision is shared, so that all ranks make the same runs.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torchrig.checks import tensor_error
from torchrig.core.errors import RigError, listed
from torchrig.core.formatting import percent
from torchrig.features.accuracy.diagnosis import FAULTY, OVERFLOW
from torchrig.features.accuracy.judge import whole_run_blame
from torchrig.features.accuracy.judge.calibration import (
    ALARM,
    TRIALS_FOR_FLIPS,
    Distances,
    Gap,
    coarsest,
    distances,
    measure_gap,
    underflow,
    unit_roundoff,
)
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.boundaries import ModuleBoundaries
from torchrig.features.accuracy.replay.case import CPU, GRADIENT, Results
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun, RunMode, held_tensors
from torchrig.features.accuracy.replay.rounding import Float64Mode
from torchrig.models.tensor_values import elements, is_strided

LARGE = 0.1  # if rounding explains a float32 error above this, it could as well hide a fault
# A gradient this far below the model's usual one is zero but for rounding, as that of a bias before
# a norm is, so its relative error means nothing.
_NEGLIGIBLE = 1e-3
_MOST_OVERWRITERS = 20
_MISSING = "is missing"


class _RunFails(CannotCheck):
    """A whole run raised an error. The message gives its type and first line."""


def judge_whole_run(passes: list[PrecisionPass], grad_enabled: bool) -> None:
    """Judge the finest pass first, since it narrows a fault best. `grad_enabled` is the user's."""
    for judged in reversed(passes):
        check = _WholeRun(judged, RunMode(keep_all=_draws_differ(judged)))
        has_culprit = any(each.culprits(each.verdicts) for each in passes)
        if any(judged.peers.gather(has_culprit)):  # its error would be found again, and no other
            if judged is passes[-1]:
                with suppress(CannotCheck):
                    check.run_candidate()
            return
        checks = [check]
        if not grad_enabled or not judged.side.model.modules[""].training:
            mode = replace(check.mode, grad_enabled=False)
            checks.append(_WholeRun(judged, mode, is_presumed=grad_enabled))
        for check in checks:
            check.judge()
            stateful = dict.fromkeys([*check.stateful, *_with_extra_tensors(judged)])
            if stateful := judged.peers.union(stateful):
                mode = replace(check.mode, second_call=True)
                _WholeRun(judged, mode, list(stateful), check.is_presumed).judge()


def _with_extra_tensors(judged: PrecisionPass) -> list[str]:
    """The modules that hold a tensor which the reference's do not, such as a cache that is full."""
    ours = judged.reference.run.side.model.modules
    return [
        name
        for name, module in judged.side.model.modules.items()
        if name in ours and held_tensors(module).keys() - held_tensors(ours[name]).keys()
    ]


def _draws_differ(judged: PrecisionPass) -> bool:
    """Whether the two sides' dropout masks differ, in their shapes or in the order of drawing."""
    ours, theirs = judged.calls, judged.run.calls
    shapes = [[draw.shape for draw in calls["", 0].draws] for calls in (ours, theirs)]
    drawing = {key for key in ours.keys() & theirs.keys() if ours[key].draws}
    orders = [[key for key in calls if key in drawing] for calls in (ours, theirs)]
    differ = not judged.reference.saved and (shapes[0] != shapes[1] or orders[0] != orders[1])
    return any(judged.peers.gather(differ))


@dataclass
class _WholeRun:
    """Judges the candidate's whole run in one precision and one mode."""

    judged: PrecisionPass
    mode: RunMode
    stateful: list[str] = field(default_factory=list)  # the modules in which a call leaves state
    is_presumed: bool = False  # the user did not call in this mode, but is likely to

    def judge(self) -> None:
        judged = self.judged
        if self._any(bool(judged.culprits(judged.verdicts))):
            return
        try:
            self._judge()
            self._check_table()
        except CannotCheck as reason:
            if judged.dtype.itemsize > 2:  # a half-precision pass leaves that to the float32 pass
                run = "A second call" if self.mode.second_call else "The whole run"
                run += "" if self.mode.grad_enabled else " under no_grad"
                judged.skipped.append(f"{run} could not be judged in {judged.precision}: {reason}.")

    def run_candidate(self) -> RealResults:
        """Make the real run, and name the trainable weights that it leaves with no gradient."""
        real = self._run(self._candidate)
        state = self.judged.side.model.state
        trained = [name for name, tensor in state.items() if tensor.requires_grad]
        names = [name for name in trained if ("backward", GRADIENT + name) not in real.results]
        if names and self.mode.grad_enabled and not self.mode.second_call:
            self.judged.notes.append(f"No gradient reaches the candidate's {listed(names)}.")
        return real

    def _judge(self) -> None:
        is_saved = bool(self.judged.reference.saved)
        if self.mode.second_call and is_saved:
            names = listed([name or "the model" for name in self.stateful])
            self.judged.notes.append(
                f"A call leaves state in {names}, and a saved reference has no second call."
            )
            return
        try:
            real = self.run_candidate()
        except _RunFails as error:
            self._blame_error(error)
            return
        self.stateful = self.stateful or real.stateful
        actual = real.results
        # Most candidates are within the cheap bound of the recorded run, which costs nothing more.
        is_recorded = not (self.mode.second_call or self.mode.keep_all or self._rounded_weights)
        if is_recorded or is_saved:
            expected = self._recorded()
            if not self._any(_has_fault(self._gaps(actual, expected))):
                return
        if not is_saved:
            expected = self.judged.own_share(self._truth.results)
        gaps = self._gaps(actual, expected)
        if not self._any(_has_fault(gaps)):
            return
        if not self._any(bool(_missing(gaps))):
            if self._blame_overwrites(expected):
                return
            self._require_the_same_noise(real)
            self._calibrate(gaps, expected)
        if self._any(_has_fault(gaps)):
            self._blame(_missing(gaps) or [gap for gap in gaps if gap.is_fault], expected)
            return
        large = [gap for gap in gaps if _is_large(gap, expected)]
        if everyones := [gap for own in self.judged.peers.gather(large) for gap in own]:
            worst = max(everyones, key=_relative)
            raise CannotCheck(
                f"{worst.tensor} is off by {percent(_relative(worst))}, and the model is so"
                " ill-conditioned that rounding could explain it"
            )

    @cached_property
    def _dtype(self) -> torch.dtype:
        """The coarsest dtype that any call may round to."""
        judged = self.judged
        dtype = judged.coarsest_dtype(judged.calls.values())
        if judged.reference.saved:  # its results cannot be made again from rounded weights
            return coarsest(dtype, *self._rounded_weights.values())
        return dtype

    @cached_property
    def _rounded_weights(self) -> dict[str, torch.dtype]:
        """The dtypes of weights that the candidate stores more coarsely than this pass computes."""
        state = self.judged.side.model.state
        ours = self.judged.reference.run.side.model.state
        own = {
            name: tensor.dtype
            for name, tensor in state.items()
            if name in ours and tensor.is_floating_point()
            if tensor.itemsize < self.judged.dtype.itemsize
            if self.judged.reference.saved or tensor.dtype != ours[name].dtype
        }
        return self.judged.peers.union(own)

    @cached_property
    def _candidate(self) -> RealRun:
        judged, reference = self.judged, self.judged.reference
        return RealRun(judged.side, reference.inputs, reference.loss, self.mode, judged.compilation)

    @cached_property
    def _reference(self) -> RealRun:
        side = self.judged.reference.run.side
        weights = {}
        for name, dtype in self._rounded_weights.items():
            tensor = side.model.state[name].detach()
            weights[name] = StoredTensor(TensorLayout.of(tensor), partial(tensor.to, CPU, dtype))
        side = replace(side, device=CPU, loss_scale=self.judged.side.loss_scale, weights=weights)
        return replace(self._candidate, side=side, compilation=None)

    @cached_property
    def _truth(self) -> RealResults:
        try:
            return self._run(self._reference)
        except _RunFails as error:
            raise CannotCheck(f"the reference raises {error}") from None

    def _recorded(self) -> Results:
        """The results of the reference's recorded run."""
        reference, scale = self.judged.reference, self.judged.side.loss_scale
        outputs = self.judged.calls["", 0].outputs
        results = {("forward", path): kept.values() for path, kept in outputs.items()}
        for (kind, name), kept in reference.keeper.state.items():
            if kind == "buffer":
                results["buffer", name] = kept.values()
            elif self.mode.grad_enabled:
                values = kept.values()
                results["backward", GRADIENT + name] = values if scale == 1 else values * scale
        return self.judged.own_share(results)

    def _run(self, run: RealRun, *args: Any) -> RealResults:
        """Make a run on every rank. If it fails on any, raise the same error on all."""

        def run_here() -> RealResults:
            try:
                return self.judged.run_whole(run, *args)
            except RigError:
                raise
            except (torch.OutOfMemoryError, MemoryError):
                raise CannotCheck("it runs out of memory") from None
            except Exception as error:
                said = (str(error).strip().splitlines() or [""])[0]
                raise _RunFails(f"{type(error).__name__}: {said:.200}".rstrip(".")) from None

        return self.judged.peers.attempt(run_here)

    def _any(self, is_true: bool) -> bool:
        return any(self.judged.peers.gather(is_true))

    def _gaps(self, actual: Results, expected: Results) -> list[Gap]:
        """The results that differ, each with the cheap bound of what rounding explains."""
        state, gaps = self.judged.side.model.state, []
        for key, truth in expected.items():
            own, is_missing = actual.get(key), False
            if own is None and key[0] == "backward":
                name = key[1].removeprefix(GRADIENT)
                if name not in state or not state[name].requires_grad:
                    continue  # a weight that only one side has, or trains, has been said already
                own = torch.zeros(()).expand(truth.shape)
                # In half precision, a flipped route may leave an expert with no token and no call.
                is_called = (name.rpartition(".")[0], 0) in self.judged.run.calls
                is_missing = is_called or self._dtype.itemsize > 2
            if key[0] != "forward" and (own is None or own.shape != truth.shape):
                continue
            if own is not None and _is_equal(own, truth):
                continue
            gap = measure_gap(key, own, truth, self._dtype)
            if math.isnan(gap.size) or not elements(truth).isfinite().any():
                continue
            if gap.explained:
                gap.explained += tensor_error.tolerance(self._dtype) / ALARM * gap.size
                gap.explained += self.judged.explained.get(key, 0.0)
            gap.trouble = _MISSING if is_missing else gap.trouble
            gaps.append(gap)
        return gaps

    def _require_the_same_noise(self, real: RealResults) -> None:
        differs = False
        if real.draws and real.draws.hidden:
            if self.judged.reference.saved:
                differs = self.judged.side.device != CPU or self._dtype.itemsize <= 2
            elif self._truth.draws:
                differs = real.draws.made != self._truth.draws.made
        if self._any(differs):
            raise CannotCheck("the two models cannot be given the same random numbers")

    def _calibrate(self, gaps: list[Gap], expected: Results) -> None:
        """Raise each gap's `explained` by the effect of jitter, until no gap is a fault."""
        doubtful = [gap for gap in gaps if gap.is_fault]
        floors = {gap.key: gap.explained for gap in doubtful}
        is_calibrated = False
        for response in self._responses({key: expected[key] for key in floors}, gaps):
            is_calibrated = True
            for gap in doubtful:
                # If jitter changes a result's shape, makes it overflow, or moves it by more than
                # its own size, then the result is noise, and rounding explains any error.
                moved = response.get(gap.key, math.inf)
                moved = math.inf if moved > gap.size else moved
                gap.explained = max(gap.explained, floors[gap.key] + moved)
            if not self._any(_has_fault(doubtful)):
                return
        if not is_calibrated:
            raise CannotCheck("the effect of rounding on the reference could not be measured")

    def _responses(self, truth: Results, gaps: list[Gap]) -> Iterator[Distances]:
        """Yield, for each trial, how far jitter the size of a rounding moves these results."""
        judged, dtype = self.judged, self._dtype
        if judged.reference.saved:
            if dtype.itemsize > 2:  # its four trials are too few for half precision's flips
                case = judged.case(("", 0), [])
                yield from judged.reference.saved(case).responses(dtype, truth)
            return
        is_wide = any(t.dtype == torch.float64 for t in self._reference.side.model.state.values())
        widest = torch.float64 if is_wide or dtype == torch.float64 else torch.float32
        # If the forward pass is the reference's to the last bit, no ReLU or route has flipped.
        forward_differs = self._any(
            bool(judged.compilation)
            or self.mode != RunMode()
            or any(gap.direction != "backward" for gap in gaps)
            or any(row.maximum != 0 for row in judged.comparer.rows if row.kind == "output")
        )
        for trial in range(TRIALS_FOR_FLIPS):
            jitter = Float64Mode(unit_roundoff(dtype), underflow(dtype), trial, widest)
            try:
                moved = self._run(self._reference, {}, jitter if forward_differs else None, jitter)
            except _RunFails:
                continue  # jitter pushed a computed index out of range
            results = judged.own_share(moved.results)
            for key, tensor in truth.items():
                if key[0] == "backward" and key not in results:  # its expert got no token
                    results[key] = torch.zeros(()).expand(tensor.shape)
            yield distances(results, truth)

    def _blame_overwrites(self, expected: Results) -> bool:
        """Blame each module that overwrites a shared tensor, if giving it a copy mends the run.

        The candidate is compared with itself, so this works however ill-conditioned the model is.
        """
        eager, model = replace(self._candidate, compilation=None), self.judged.side.model

        def isolating(names: Any) -> Results:
            return self._run(eager, ModuleBoundaries(model, names).arounds).results

        try:
            everywhere = ModuleBoundaries(model)
            self._run(eager, everywhere.arounds)
            suspects = self.judged.peers.union(everywhere.overwriters())
            del everywhere
            if not suspects:
                return False
            mended = isolating(suspects)
            noise = distances(isolating(suspects), mended)  # kernels may not be deterministic

            def harm(results: Results) -> Gap | None:
                errors = distances(mended, expected)
                gaps = self._gaps(results, mended)
                for gap in gaps:
                    gap.explained += noise.get(gap.key, 0.0)
                changed = {gap.key for gap in gaps if gap.is_fault}
                worse = [
                    gap
                    for gap in self._gaps(results, expected)
                    if gap.key in changed and gap.is_fault
                    if not gap.distance <= errors.get(gap.key, math.inf)
                ]
                return next(filter(None, self.judged.peers.gather(_worst(worse))), None)

            if not (together := harm(isolating(()))):
                return False
            tried = list(suspects)[:_MOST_OVERWRITERS]
            harms = {name: harm(isolating(suspects.keys() - {name})) for name in tried}
        except _RunFails:
            return False
        guilty = {name: gap for name, gap in harms.items() if gap} or dict.fromkeys(tried, together)
        for name, gap in guilty.items():
            symptom = (
                f"it overwrites {suspects[name]}, which other code still needs. With a copy of that"
                " tensor the error goes away"
            )
            self._mark((name, 0), gap, symptom)
        return True

    def _blame(self, faults: list[Gap], expected: Results) -> None:
        judged, eager = self.judged, replace(self._candidate, compilation=None)
        everyones = [gap for own in judged.peers.gather(faults) for gap in own]
        worst = _worst(everyones)
        assert worst is not None
        symptom = whole_run_blame.symptom(judged, self.mode, everyones)
        key = None
        with suppress(CannotCheck):
            if judged.compilation:
                gaps = self._gaps(self._run(eager).results, expected)
                errors = [gap.distance for gap in gaps if gap.key == worst.key]
                if not self._any(not ALARM * max(errors, default=0.0) < worst.distance):
                    key, symptom = whole_run_blame.compiled_code(judged, symptom)
            if key is None and not judged.reference.saved:
                crossings = []
                for run in (self._reference, eager):
                    boundaries = ModuleBoundaries(run.side.model, store=judged.reference.store)
                    self._run(run, boundaries.arounds)
                    crossings.append(boundaries.crossings)
                ours, theirs = crossings
                key = whole_run_blame.first_wrong_call(judged, ours, theirs, worst, self._dtype)
        keys = [key] if key else whole_run_blame.owners(judged, everyones)
        for key in keys:
            own = [gap for gap in everyones if whole_run_blame.owners(judged, [gap]) == [key]]
            self._mark(key, _worst(own) or worst, symptom)

    def _blame_error(self, error: _RunFails) -> None:
        """Blame a candidate that raises an error in a real run, unless the reference does too."""
        if self.is_presumed:  # the user will see it, should they ever run the model that way
            self.judged.notes.append(f"Under no_grad, the candidate raises {error}.")
            return
        if not self.judged.reference.saved:
            _ = self._truth  # this raises CannotCheck if the reference fails too
        gap = Gap("forward", "the whole run", 1.0, 1.0, 0.0, f"raises {error}")
        key = whole_run_blame.enclosing(self.judged, self.stateful or [""])
        self._mark(key, gap, whole_run_blame.symptom(self.judged, self.mode, [gap]))

    def _mark(self, key: Key, gap: Gap, symptom: str) -> None:
        verdicts = self.judged.verdicts
        key = key if key in verdicts else self.judged.owner(key[0])
        kind = FAULTY if math.isfinite(gap.distance) else OVERFLOW
        verdicts[key] = replace(gap.as_verdict(verdicts[key], kind), symptom=symptom)

    def _check_table(self) -> None:
        """Let no large float32 error in the end-to-end table stand unexplained."""
        judged = self.judged
        rows = [row for row in judged.comparer.rows if row.relative > LARGE]
        is_first_step = self.mode.grad_enabled and not self.mode.second_call
        if not rows or not is_first_step or self._dtype.itemsize <= 2:
            return
        if judged.culprits(judged.verdicts) or self._rounded_weights:
            return
        if self.mode.keep_all:
            judged.notes.append(
                "The two models draw other dropout masks, and the end-to-end errors include that."
                " The whole run was judged with masks that keep every element."
            )
            return
        if judged.peers.group:  # the table may compare one rank's term of a sum with the whole
            return
        expected = self._recorded()
        for row in rows:
            key = ("forward", row.tensor) if (row.name, row.kind) == ("", "output") else None
            if row.kind == "parameter gradient":
                key = ("backward", GRADIENT + row.tensor)
            if key in expected:
                size = float(elements(expected[key]).double().norm())
                gap = Gap(*key, size, row.relative * size, judged.explained.get(key, 0.0))
                if gap.is_fault and _is_large(gap, expected):
                    raise CannotCheck(
                        f"it is right, but in the recorded run {gap.tensor} was off by"
                        f" {percent(row.relative)}, so the candidate's results vary between runs"
                    )
        if inner := [row for row in rows if row.name and row.kind.startswith("output")]:
            judged.notes.append(
                f"End to end, the {inner[0].kind} of {inner[0].name} is off by"
                f" {percent(inner[0].relative)}. That reaches neither the model's output nor a"
                " weight's gradient."
            )


def _is_equal(one: Tensor, other: Tensor) -> bool:
    is_alike = is_strided(one) and is_strided(other) and one.dtype == other.dtype
    return is_alike and one.itemsize > 1 and torch.equal(one.cpu(), other.cpu())


def _has_fault(gaps: list[Gap]) -> bool:
    return any(gap.is_fault for gap in gaps)


def _missing(gaps: list[Gap]) -> list[Gap]:
    return [g for g in gaps if g.is_fault and (g.direction, g.trouble) == ("backward", _MISSING)]


def _relative(gap: Gap) -> float:
    return gap.distance / (gap.size or gap.distance or 1.0)


def _worst(gaps: list[Gap]) -> Gap | None:
    """A wrong output is worst, since it spoils the gradients too."""
    return max(gaps, key=lambda gap: (gap.direction == "forward", gap.score), default=None)


def _is_large(gap: Gap, expected: Results) -> bool:
    if gap.distance <= LARGE * gap.size:
        return False
    usual = tensor_error.rms(elements(t) for key, t in expected.items() if key[0] == gap.direction)
    return not gap.distance <= _NEGLIGIBLE * usual * math.sqrt(expected[gap.key].numel())
