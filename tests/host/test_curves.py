"""Verdicts on loss curves, against SciPy and published runs, and the files that they come in."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from studies import HOSTILE, torchrig

from torchrig import compare_curves
from torchrig.core.errors import RigError
from torchrig.features.convergence.curves.readers import read_curves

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


ENDS = {"a": [0.0, 0.1, 0.2], "b": [0.3, 0.41, 0.52]}
EVERY_RUN = [
    (group, seed, own) for group in ENDS for seed, own in runs(group, ENDS[group]).groupby("run")
]


def as_spreadsheet(folder):
    frame = pd.concat(own for *_, own in EVERY_RUN).rename(columns=str.title)
    frame.to_csv(folder / "all.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")


def as_wandb_chart(folder):
    columns = {
        f"{group}-seed{seed} - val/loss{end}": own.set_index("step")["loss"].iloc[seed:]
        for group, seed, own in EVERY_RUN
        for end in ("", "__MIN", "__MAX")
    }
    pd.DataFrame(columns).sort_index().to_csv(folder / "export.csv", index_label="Step")


def as_one_file_each(folder):
    for group, seed, own in EVERY_RUN:
        own[["step"]].assign(train_loss=9, val_loss=own["loss"]).to_csv(
            folder / f"{group}_seed{seed}.csv", index=False
        )


def as_trainer_states(folder):
    for group, seed, own in EVERY_RUN:
        log = [{"step": int(x.step), "loss": 9, "eval_loss": x.loss} for x in own.itertuples()]
        for last in (2, 10):
            file = folder / f"{group}/seed-{seed}/checkpoint-{10 * last}/trainer_state.json"
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps({"log_history": log[: last + 1]}))


def as_event_files(folder):
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for group, seed, own in EVERY_RUN:
        writer = EventFileWriter(str(folder / group / f"seed{seed}"))
        for line in own.itertuples():
            summary = {"value": [{"tag": "Loss/val", "simple_value": line.loss}]}
            writer.add_event(Event(wall_time=1e9 + line.seconds, step=line.step, summary=summary))
        writer.close()


@pytest.mark.parametrize(
    "write", [as_spreadsheet, as_wandb_chart, as_one_file_each, as_trainer_states, as_event_files]
)
def test_each_format_gives_the_same_paired_verdict(tmp_path, write):
    write(tmp_path)
    frame, _ = read_curves([str(tmp_path)], None)
    found = compare_curves(frame, "a")["b"]
    assert found.paired and found.difference == pytest.approx(0.31, abs=1e-6)


def test_an_empty_cell_was_not_logged_but_nan_was(tmp_path):
    lines = "group,run,step,loss\na,1,1,2\na,1,2,\na,2,1,2.1\nb,1,1,2\nb,2,1,2.1\n"
    for more, verdict in (("", "undecided"), ("b,2,2,NaN", "worse")):
        (tmp_path / "x.csv").write_text(lines + more)
        frame, _ = read_curves([str(tmp_path / "x.csv")], None)
        assert compare_curves(frame, "a")["b"].verdict == verdict


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "cannot be read"),
        ("step;loss\n1.500;2,5\n", "no thousands separator"),
        ("epoch,loss\n1,2\n", "no column of steps"),
        ("step,val_loss,test_loss\n1,2,3\n", "Name the loss with --metric"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, text, said):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(RigError, match=said):
        read_curves([str(tmp_path / "x.csv")], None)


def test_the_command_needs_no_torch_and_fails_on_a_worse_group(tmp_path):
    as_one_file_each(tmp_path)
    files = [f"{HOSTILE[1:] if f.name[0] == 'b' else 'a'}={f}" for f in sorted(tmp_path.iterdir())]
    said = torchrig("curves", *files, "--baseline", "a", "--html", tmp_path / "x.html", status=1)
    assert f"{HOSTILE[1:]} is worse than a" in said and "`val_loss`" in said
    page = (tmp_path / "x.html").read_text()
    assert page.count("<img") == 2 and "<script>$y" not in page
