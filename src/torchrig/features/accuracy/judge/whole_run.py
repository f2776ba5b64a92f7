"""Judges the candidate's real, whole run: its outputs, buffers, and each weight's total gradient.

Every call has been found sound by now, so the error must be what their rounding adds up to. This
finds what no replay of one call can: a tensor that one module overwrites while another needs it, a
tied weight that keeps one of its gradients, or a cache that goes stale. The run is also judged
under no_grad, and in a second call if the first leaves state behind.

The *recorded* run is the one with hooks on every module, from which calls are replayed. A *real*
run has no hooks, as when the user runs the model. A *gap* is one result's distance from the
reference's. The *cheap bound* on a gap is a fixed tolerance plus what the replays have explained.
Only beyond that is the reference run again with jitter, to measure what rounding explains.

With several ranks each decision is shared, so that all ranks make the same runs.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from torchrig.checks import tensor_error
from torchrig.core.errors import listed
from torchrig.core.formatting import percent
from torchrig.features.accuracy.diagnosis import Difference
from torchrig.features.accuracy.judge import whole_run_blame
from torchrig.features.accuracy.judge.calibration import (
    MISSING,
    Distances,
    Gap,
    calibrate,
    has_fault,
    is_half,
)
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.whole_run_pair import RunFails, WholeRunPair
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.replay.case import CPU, ROOT, ResultKey, Results, gradient_key
from torchrig.features.accuracy.replay.real_run import RealResults, RunMode, held_tensors
from torchrig.models.tensor_values import elements

LARGE = 0.1  # if rounding explains a float32 error above this, it could as well hide a fault
# A gradient this far below the model's usual one is zero but for rounding, as that of a bias before
# a norm is, so its relative error means nothing.
_NEGLIGIBLE = 1e-3


def judge_whole_run(passes: list[PrecisionPass], grad_enabled: bool) -> None:
    """Judge the whole run in each pass, unless a call is at fault already.

    The finest precision comes first, since it narrows a fault best. `grad_enabled` is the grad mode
    in which the user called `compare`.
    """
    for pass_ in reversed(passes):
        mode = RunMode(keep_all=_dropout_masks_differ(pass_))
        if pass_.on_any_rank(any(other.has_culprit for other in passes)):
            # The culprit's error would be found again, and no other. One run is still made, for
            # its note on the weights that get no gradient.
            is_finest_pass = pass_ is passes[-1]
            if is_finest_pass:
                with suppress(CannotCheck):
                    _run_candidate(WholeRunPair(pass_, mode))
            return

        _judge_first_and_second_call(pass_, mode, is_presumed=False)
        # A model in eval mode is presumed to run under no_grad too, whatever the user's grad mode.
        is_in_eval_mode = not pass_.side.model.modules[""].training
        if not grad_enabled or is_in_eval_mode:
            no_grad = replace(mode, grad_enabled=False)
            _judge_first_and_second_call(pass_, no_grad, is_presumed=grad_enabled)


def _judge_first_and_second_call(pass_: PrecisionPass, mode: RunMode, *, is_presumed: bool) -> None:
    """Judge one call of the model, and also a second call if any module keeps state."""
    first_call = _WholeRunCheck(WholeRunPair(pass_, mode), is_presumed)
    first_call.judge()

    stateful_here = dict.fromkeys([*first_call.stateful, *_modules_with_extra_tensors(pass_)])
    stateful = list(pass_.peers.union(stateful_here))
    if stateful:
        second_runs = WholeRunPair(pass_, replace(mode, second_call=True))
        _WholeRunCheck(second_runs, is_presumed, stateful).judge()


def _modules_with_extra_tensors(pass_: PrecisionPass) -> list[str]:
    """The modules that hold a tensor which the reference's do not, such as a cache that is full."""
    originals = pass_.reference.model.modules
    return [
        name
        for name, module in pass_.side.model.modules.items()
        if name in originals and held_tensors(module).keys() - held_tensors(originals[name]).keys()
    ]


def _dropout_masks_differ(pass_: PrecisionPass) -> bool:
    """Whether the two sides' dropout masks differ, in their shapes or in the order of drawing."""
    reference = pass_.calls
    candidate = pass_.run.calls
    reference_shapes = [draw.shape for draw in reference[ROOT].draws]
    candidate_shapes = [draw.shape for draw in candidate[ROOT].draws]

    drawing = {key for key in reference.keys() & candidate.keys() if reference[key].draws}
    reference_order = [key for key in reference if key in drawing]
    candidate_order = [key for key in candidate if key in drawing]

    differ = reference_shapes != candidate_shapes or reference_order != candidate_order
    return pass_.on_any_rank(differ and not pass_.reference.saved)


def _run_candidate(runs: WholeRunPair) -> RealResults:
    """Make the real run, and note the trainable weights that it leaves with no gradient."""
    real = runs.run(runs.candidate)
    without_gradient = [
        name
        for name, weight in runs.pass_.side.model.state.items()
        if weight.requires_grad and gradient_key(name) not in real.results
    ]
    if without_gradient and runs.mode.is_first_step:
        runs.pass_.notes.append(f"No gradient reaches the candidate's {listed(without_gradient)}.")
    return real


@dataclass
class _WholeRunCheck:
    """Judges the candidate's whole run in one precision and one mode."""

    runs: WholeRunPair
    is_presumed: bool  # the user did not call in this mode, but is likely to
    stateful: list[str] = field(default_factory=list)  # the modules in which a call leaves state

    @property
    def pass_(self) -> PrecisionPass:
        return self.runs.pass_

    def judge(self) -> None:
        """Mark any fault in the pass's verdicts. A run that cannot be judged counts as skipped."""
        pass_ = self.pass_
        if pass_.on_any_rank(pass_.has_culprit):
            return
        try:
            self._judge_real_run()
            _explain_end_to_end_errors(self.runs)
        except CannotCheck as reason:
            if is_half(pass_.dtype):
                return  # the float32 pass decides
            run = "A second call" if self.runs.mode.second_call else "The whole run"
            if not self.runs.mode.grad_enabled:
                run += " under no_grad"
            pass_.skipped.append(f"{run} could not be judged in {pass_.precision}: {reason}.")

    def _judge_real_run(self) -> None:
        """Run the candidate, and compare it with the reference's recorded run or its real one."""
        pass_ = self.pass_
        runs = self.runs
        is_saved = bool(pass_.reference.saved)
        if runs.mode.second_call and is_saved:
            names = listed([name or "the model" for name in self.stateful])
            pass_.skipped.append(
                f"A call leaves state in {names}, and a saved reference has no second call."
            )
            return

        try:
            real = _run_candidate(runs)
        except RunFails as error:
            if self.is_presumed:  # the user will see it, should they ever run the model that way
                pass_.notes.append(f"Under no_grad, the candidate raises {error}.")
            else:
                whole_run_blame.blame_error(runs, error, self.stateful)
            return
        self.stateful = self.stateful or real.stateful

        # Most candidates are within the cheap bound of the recorded run, which costs nothing more.
        is_as_recorded = not (runs.mode.second_call or runs.mode.keep_all or runs.rounded_weights)
        if is_as_recorded or is_saved:
            expected = runs.recorded_results()
            if not pass_.on_any_rank(has_fault(runs.measure_gaps(real.results, expected))):
                return
        if not is_saved:  # a saved reference cannot run again, so its recorded results stay
            expected = pass_.own_share(runs.truth.results)
        gaps = runs.measure_gaps(real.results, expected)
        if pass_.on_any_rank(has_fault(gaps)):
            self._judge_doubtful_gaps(real, gaps, expected)

    def _judge_doubtful_gaps(self, real: RealResults, gaps: list[Gap], expected: Results) -> None:
        """Decide on a run that is beyond the cheap bound: blame it, excuse it, or give up."""
        pass_ = self.pass_
        missing = [g for g in gaps if g.direction == "backward" and g.trouble == MISSING]
        missing = [gap for gap in missing if gap.is_fault]
        if not pass_.on_any_rank(bool(missing)):  # rounding explains no missing gradient
            if whole_run_blame.blame_overwrites(self.runs, expected):
                return
            self._require_the_same_random_numbers(real)
            self._allow_for_rounding(gaps, expected)

        if pass_.on_any_rank(has_fault(gaps)):
            faults = missing or [gap for gap in gaps if gap.is_fault]
            whole_run_blame.blame_faults(self.runs, faults, expected)
            return

        large_here = [gap for gap in gaps if _is_large(gap, expected)]
        large = whole_run_blame.gather_gaps(pass_, large_here)
        if large:
            worst = max(large, key=lambda gap: gap.relative_error)
            raise CannotCheck(
                f"{worst.tensor} is off by {percent(worst.relative_error)}, and the model is so"
                " ill-conditioned that rounding could explain it"
            )

    def _require_the_same_random_numbers(self, real: RealResults) -> None:
        """Raise CannotCheck if the candidate drew random numbers that the reference cannot share.

        `draws.hidden` names a random operator whose results could not be replaced by shared ones.
        """
        differ = False
        if real.draws and real.draws.hidden:
            if self.pass_.reference.saved:
                differ = self.pass_.side.device != CPU or is_half(self.runs.dtype)
            elif self.runs.truth.draws:
                differ = real.draws.made != self.runs.truth.draws.made
        if self.pass_.on_any_rank(differ):
            raise CannotCheck("the two models cannot be given the same random numbers")

    def _allow_for_rounding(self, gaps: list[Gap], expected: Results) -> None:
        """Raise `explained` in each gap that is a fault, by how far jitter moves its result."""
        doubtful = [gap for gap in gaps if gap.is_fault]
        spreads = self.runs.spreads({gap.key: expected[gap.key] for gap in doubtful}, gaps)
        trials = calibrate(doubtful, _unbounded_if_noise(spreads, doubtful), peers=self.pass_.peers)
        if not trials:
            raise CannotCheck("the effect of rounding on the reference could not be measured")


def _unbounded_if_noise(spreads: Iterator[Distances], gaps: list[Gap]) -> Iterator[Distances]:
    """Let rounding explain any error in a result that is mere noise.

    That is so if jitter changes the result's shape, makes it overflow, or moves it by more than its
    own size.
    """
    for spread in spreads:
        for gap in gaps:
            if spread.get(gap.key, math.inf) > gap.size:
                spread = spread | {gap.key: math.inf}
        yield spread


def _explain_end_to_end_errors(runs: WholeRunPair) -> None:
    """Account for large float32 errors in the end-to-end table, once the real run is found right.

    The table comes from the recorded run. A harmless cause gets a note. If the recorded run got an
    output or a weight's gradient wrong, the candidate's results vary between runs, and this raises
    CannotCheck.
    """
    pass_ = runs.pass_
    large_rows = [row for row in pass_.comparer.rows if row.relative > LARGE]
    if not large_rows or not runs.mode.is_first_step or is_half(runs.dtype):
        return
    if pass_.has_culprit or runs.rounded_weights:
        return
    if runs.mode.keep_all:
        pass_.notes.append(
            "The two models draw other dropout masks, and the end-to-end errors include that."
            " The whole run was judged with masks that keep every element."
        )
        return
    if pass_.peers.group:  # the table may compare one rank's term of a sum with the whole
        return

    expected = runs.recorded_results()
    for row in large_rows:
        key = _result_key(row)
        if key is None or key not in expected:
            continue
        size = float(elements(expected[key]).double().norm())
        explained = pass_.explained.get(key, 0.0)
        gap = Gap(*key, size=size, distance=row.relative * size, explained=explained)
        if gap.is_fault and _is_large(gap, expected):
            raise CannotCheck(
                f"it is right, but in the recorded run {gap.tensor} was off by"
                f" {percent(row.relative)}, so the candidate's results vary between runs"
            )

    inner_rows = [row for row in large_rows if row.name and row.kind.startswith("output")]
    if inner_rows:
        row = inner_rows[0]
        pass_.notes.append(
            f"End to end, the {row.kind} of {row.name} is off by {percent(row.relative)}. That"
            " reaches neither the model's output nor a weight's gradient."
        )


def _result_key(row: Difference) -> ResultKey | None:
    """The whole run's result that a row of the end-to-end table is about, if any."""
    if row.kind == "parameter gradient":
        return gradient_key(row.tensor)
    if row.kind == "output" and not row.name:
        return "forward", row.tensor
    return None


def _is_large(gap: Gap, expected: Results) -> bool:
    """Whether an error is large beside its own tensor, and not negligible beside the others."""
    if gap.distance <= LARGE * gap.size:
        return False
    usual = tensor_error.rms(
        elements(tensor)
        for (direction, _), tensor in expected.items()
        if direction == gap.direction
    )
    is_negligible = gap.distance <= _NEGLIGIBLE * usual * math.sqrt(expected[gap.key].numel())
    return not is_negligible
