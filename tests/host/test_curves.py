"""Verdicts on loss curves, against SciPy and published runs."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from torchrig import compare_curves
from torchrig.core.errors import RigError

STEPS = np.arange(0, 101, 10)


def runs(group, ends, *, seeds=True, pace=1.0, since=0, steps=STEPS):
    """Curves that fall from 4 to 2, and are off by each of `ends` from step `since` on."""
    lines = [
        {"group": group, "run": run, "step": step, "loss": 4 - step / 50 + end * (step >= since)}
        | {"seconds": step * pace * (1 + run / 1000)}
        | ({"seed": run} if seeds else {})
        for run, end in enumerate(ends)
        for step in steps
    ]
    return pd.DataFrame(lines)


def judged(baseline, other, **options):
    return compare_curves(pd.concat([baseline, other]), "a", **options)["b"]


@pytest.mark.parametrize(
    ("group", "baseline", "verdict", "losses", "times", "reached"),
    [
        ("fp8", "bf16", "equivalent", (12e-5, -130e-5, 154e-5), (0.9871, 0.9857, 0.9885), 11),
        ("short", "long", "worse", (799e-5, 677e-5, 921e-5), (0.9643, 0.9637, 0.9648), 0),
        ("mudd", "long", "equivalent", (-42e-5, -171e-5, 87e-5), (0.9823, 0.9818, 0.9827), 9),
    ],
)
def test_the_published_runs(shared, group, baseline, verdict, losses, times, reached):
    frame = pd.read_csv(shared / "curves/nanogpt.csv")
    found = compare_curves(frame, baseline=baseline, margin=0.002, target=3.28)[group]
    assert (found.verdict, found.paired, found.target.reached) == (verdict, False, reached)
    assert (found.difference, found.low, found.high) == pytest.approx(losses, abs=6e-6)
    assert (found.time_ratio, found.time.low, found.time.high) == pytest.approx(times, abs=6e-5)
    assert found.speedup_survives == (verdict == "equivalent")
    assert math.isinf(found.target.seconds) == (reached == 0)


@pytest.mark.parametrize("seeds", [True, False])
def test_the_interval_is_scipys_and_only_seeds_pair_runs(seeds):
    rng = np.random.default_rng(0)
    theirs = rng.normal(0, 0.1, 5)
    ours = theirs + rng.normal(0.02, 0.005, 5)
    shuffled = runs("b", ours, seeds=seeds).sample(frac=1, random_state=0)
    found = judged(runs("a", theirs, seeds=seeds), shuffled)
    test = (
        stats.ttest_rel(ours, theirs) if seeds else stats.ttest_ind(ours, theirs, equal_var=False)
    )
    assert (found.low, found.high) == pytest.approx(tuple(test.confidence_interval()))
    assert found.verdict == ("worse" if seeds else "undecided")


def test_runs_with_other_seeds_are_all_kept_and_not_paired():
    found = judged(runs("a", [0, 0.1, 0.2]), runs("b", [0, 0.1, 0.2, 0.9]))
    assert not found.paired and found.difference == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("ends", "margin", "verdict"),
    [
        ([0.001, 0.002, 0.0015], 0.01, "equivalent"),
        ([0.001, 0.002, 0.0015], None, "worse"),
        ([-0.03, -0.031, -0.032], 0.01, "better"),
        ([0, 0, 0], None, "undecided"),
        ([1e-7, 1e-7, 1.1e-7], None, "undecided"),
        ([0.02, -0.02, 0], 0.01, "undecided"),
        ([0.5], 0.01, "undecided"),
        ([-1, -1, math.nan], 0.01, "worse"),
        ([-1, -1, math.inf], None, "worse"),
    ],
)
def test_the_verdict(ends, margin, verdict):
    assert judged(runs("a", [0] * len(ends)), runs("b", ends), margin=margin).verdict == verdict


def test_nan_in_the_baseline_leaves_it_undecided():
    found = judged(runs("a", [0, math.nan]), runs("b", [0, math.nan]), margin=1)
    assert found.verdict == "undecided" and "1 of 2 runs of a gave NaN" in str(found)


def test_the_seeds_that_it_asks_for_are_the_fewest_that_would_decide():
    ends = np.array([0.05, -0.02, 0.04, -0.01, 0.0])
    needed = judged(runs("a", [0] * 5), runs("b", ends)).seeds_needed
    arms = [stats.t.ppf(0.975, n - 1) * ends.std(ddof=1) / n**0.5 for n in (needed, needed - 1)]
    assert arms[0] < ends.mean() < arms[1]


def test_where_curves_part_and_whether_a_speedup_survives():
    found = judged(runs("a", [0] * 3), runs("b", [0.5, 0.51, 0.52], since=40, pace=0.9))
    assert found.parts_at == 40 and found.time_ratio == pytest.approx(0.9)
    # The baseline reaches 2.52 at step 74, and the others near step 100.
    assert found.time_at_equal_loss.value == pytest.approx(0.9 * 99.5 / 74, rel=1e-3)
    assert found.speedup_survives is False


def test_a_run_that_misses_the_target_stays_in_the_median():
    found = judged(runs("a", [0] * 3), runs("b", [-0.2, 0.2, 9]), target=2.41)
    assert (found.target.reached, found.target.steps, found.baseline_target.steps) == (2, 90, 80)
    assert math.isinf(judged(runs("a", [0] * 3), runs("b", [-1, 9, 9]), target=2.41).target.steps)


def test_other_logging_steps_and_a_resumed_run_change_nothing():
    first = runs("b", [0.1, 0.2, 0.3], steps=range(0, 71, 7)).assign(loss=lambda f: f.loss + 0)
    lost = runs("b", [9, 9, 9], steps=[77, 100])
    resumed = runs("b", [0.1, 0.2, 0.3], steps=[77, 100]).assign(seconds=lambda f: f.step - 76.0)
    found = judged(runs("a", [0.1, 0.2, 0.3]), pd.concat([first, lost, resumed]), margin=0.01)
    assert (found.verdict, found.parts_at) == ("equivalent", None)
    assert found.time_ratio == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda f: f.drop(columns="step"), "no column 'step'"),
        (lambda f: f.assign(loss="high"), "'loss' must hold numbers"),
        (lambda f: f.replace({"a": "aa"}), "Did you mean 'aa'"),
        (lambda f: f[f.group == "a"], "no group but 'a'"),
    ],
)
def test_a_bad_frame_is_refused(change, said):
    with pytest.raises(RigError, match=said):
        compare_curves(change(pd.concat([runs("a", [0, 1]), runs("b", [0, 1])])), "a")


def test_a_score_gives_the_mirror_image_of_a_loss():
    frame = pd.concat([runs("a", [0] * 3), runs("b", [0.5, 0.51, 0.52], since=40, pace=0.9)])
    loss = compare_curves(frame, "a", target=2.9)["b"]
    score = compare_curves(frame.assign(loss=-frame.loss), "a", target=-2.9, better="higher")["b"]
    assert (score.verdict, score.difference, score.low) == ("worse", -loss.difference, -loss.high)
    assert (score.target, score.parts_at) == (loss.target, loss.parts_at)
    assert score.time_at_equal_loss == loss.time_at_equal_loss


def test_shorter_runs_get_a_verdict_only_if_they_are_meant_to_be():
    baseline = runs("a", [0, 0.01, 0.02])
    shorter = runs("b", [-1, -0.99, -0.98], steps=STEPS[:6])
    assert judged(baseline, shorter, margin=0.01).verdict == "undecided"
    assert judged(baseline, shorter, margin=0.01, unequal_lengths=True).verdict == "equivalent"


def test_the_times_of_single_steps_are_no_clock():
    other = runs("b", [0, 0.1]).assign(seconds=lambda frame: 1 + frame.step % 20)
    assert judged(runs("a", [0, 0.1]), other).time_ratio is None
