"""The three rules that all parts of the compare share: calibration, jitter, and the ladder."""

import pytest
import torch

from torchrig.core.errors import RigError
from torchrig.features.accuracy.judge.calibration import Gap, calibrate, unit_roundoff
from torchrig.features.accuracy.judge.jitter import measure_spreads
from torchrig.features.accuracy.judge.precision_ladder import climb_ladder, own_precision

KEY = ("forward", "output")


def gap_of(distance):
    return Gap(*KEY, size=100.0, distance=distance, explained=1.0)


def test_calibration_takes_only_the_trials_that_it_needs():
    gap = gap_of(9.0)
    spreads = iter([{KEY: 1.0}, {KEY: 2.0}, {KEY: 50.0}])
    assert calibrate([gap], spreads) == 2
    assert gap.explained == 3.0
    assert calibrate([gap], spreads) == 0


def test_calibration_keeps_the_largest_spread_and_not_their_sum():
    gap = gap_of(20.0)
    calibrate([gap], [{KEY: 4.0}, {KEY: 3.0}, {}])
    assert gap.explained == 5.0
    assert gap.is_fault


def test_a_truth_that_rounds_too_explains_twice_as_much():
    gap = gap_of(20.0)
    calibrate([gap], [{KEY: 4.0}], truth_rounds_too=True)
    assert gap.explained == 10.0


def test_a_rank_with_no_fault_takes_the_trials_of_another_and_keeps_its_tolerance():
    class BesideAFaultyRank:
        def gather(self, value):
            return [value, True]

    gap = gap_of(1.0)
    assert calibrate([gap], [{KEY: 4.0}] * 3, peers=BesideAFaultyRank()) == 3
    assert gap.explained == 1.0


def test_a_trial_that_jitter_breaks_is_passed_over():
    def rerun(jitter):
        if jitter.trial == 1:
            raise IndexError
        return {KEY: torch.tensor(1 + jitter.sign * jitter.unit, dtype=torch.float64)}

    spreads = measure_spreads(rerun, {KEY: torch.tensor(1.0)}, torch.bfloat16)
    assert list(spreads) == [{KEY: unit_roundoff(torch.bfloat16)}] * 3


@pytest.mark.parametrize(
    ("dtype", "autocast", "names"),
    [
        (torch.float32, None, ["float32"]),
        (torch.float16, None, ["float16", "float32"]),
        (torch.float32, torch.bfloat16, ["bfloat16 autocast", "float32"]),
    ],
)
def test_only_half_precision_is_judged_again(dtype, autocast, names):
    own = own_precision([dtype], autocast)
    assert list(climb_ladder(own, lambda precision: precision.name, skipped=[])) == names


def test_only_the_added_float32_may_fail_and_only_in_the_candidate():
    def climb(failing_dtype, error):
        def judge(precision):
            if precision.dtype == failing_dtype:
                raise error

        skipped = []
        list(climb_ladder(own_precision([torch.float16], None), judge, skipped))
        return skipped

    [reason] = climb(torch.float32, TypeError("only half"))
    assert reason == "There was no float32 pass, since the candidate raises: only half"
    with pytest.raises(TypeError):
        climb(torch.float16, TypeError())
    with pytest.raises(RigError):
        climb(torch.float32, RigError("a bad argument"))
