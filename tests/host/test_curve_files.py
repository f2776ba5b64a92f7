"""Every shape of exported runs is read rightly, gets no verdict, or is refused."""

import json
import math
import re

import curve_shapes as shapes
import pytest
from studies import HOSTILE, torchrig

from torchrig import compare_curves
from torchrig.core.errors import RigError
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.readers import read_curves, read_run


def judge(folder, files, metric=None, better=None):
    curves = read_curves([shapes.write(folder, files)], metric, better)
    verdicts = compare_curves(curves.frame, "bf16", margin=0.01, better=curves.better)
    assert list(verdicts) == ["fp8"]
    return verdicts["fp8"]


@pytest.mark.parametrize("name", shapes.READ)
def test_a_shape_gives_the_true_difference(tmp_path, name):
    shape = shapes.READ[name]
    make_files, metric = shape if isinstance(shape, tuple) else (shape, None)
    files = make_files()
    result = judge(tmp_path, files, metric)
    assert result.verdict == "worse"
    assert result.difference == pytest.approx(shapes.DIFFERENCE, abs=1e-6)
    assert result.paired or not any("seed" in path for path in files)


@pytest.mark.parametrize("name", shapes.DIVERGED)
def test_a_diverged_group_is_worse(tmp_path, name):
    result = judge(tmp_path, shapes.DIVERGED[name]())
    assert result.verdict == "worse" and math.isnan(result.difference)


@pytest.mark.parametrize("name", shapes.UNDECIDED)
def test_incomplete_runs_get_no_verdict(tmp_path, name):
    result = judge(tmp_path, shapes.UNDECIDED[name]())
    assert result.verdict == "undecided" and result.time_ratio is None


@pytest.mark.parametrize("name", shapes.REFUSED)
def test_an_unclear_shape_is_refused_with_its_cause(tmp_path, name):
    make_files, cause = shapes.REFUSED[name]
    with pytest.raises(RigError, match=re.escape(cause)):
        judge(tmp_path, make_files())


@pytest.mark.parametrize(
    ("better", "names"),
    [
        ("lower", "loss Loss/val valLoss eval_ppl dice_loss top1_error val_bpb eval/wer"),
        ("higher", "val_acc eval_top1 metrics/mAP50-95(B) eval_f1 Acc@1 charts/episodic_return"),
        (None, "loss_scale lr grad_norm score reward_std neg_loss val_loss_weight value"),
    ],
)
def test_the_direction_of_a_name(better, names):
    assert {name: metric_names.direction(name) for name in names.split()} == dict.fromkeys(
        names.split(), better
    )


def test_a_score_is_judged_in_its_own_direction(tmp_path):
    files = shapes.each("{g}_seed{s}.csv", "step,val_acc,score", "{t},{acc},{acc}")
    for metric, better in (("val_acc", None), (None, None), ("score", "higher")):
        result = judge(tmp_path, files, metric, better)
        assert result.verdict == "worse"
        assert result.difference == pytest.approx(-shapes.DIFFERENCE)
    assert judge(tmp_path, files, "score", "lower").verdict == "better"
    with pytest.raises(RigError, match="--better"):
        judge(tmp_path, files, "score")


def test_a_healthy_loss_may_be_rounded_to_zero(tmp_path):
    history = [{"step": step, "loss": loss} for step, loss in enumerate([2, 0.1, 0.0002, 0.0])]
    shapes.write(tmp_path, {"trainer_state.json": json.dumps({"log_history": history})})
    assert read_run(tmp_path).curve("loss").points["loss"].tolist() == [2, 0.1, 0.0002, 0]


def test_steps_are_counted_on_through_the_epochs(tmp_path):
    shapes.write(tmp_path, shapes.READ["steps that restart in each epoch"]())
    points = read_run(tmp_path / "fp8_seed1.csv").curve("loss").points
    assert points["step"].tolist() == list(shapes.STEPS)


def test_a_run_gives_every_metric_of_its_folder(tmp_path):
    files = {
        "stdout.log": "step 5: val loss 3.5\nstep 9: val loss 3.25\n",
        "out/log.jsonl": '{"epoch": 1, "bleu": 20}\n{"epoch": 2, "bleu": 25}\n',
        "data.txt": "To be, or not to be",
    }
    shapes.write(tmp_path, files)
    run = read_run(tmp_path)
    assert run.metrics() == {"val loss", "bleu"}
    assert run.curve("val_loss").points[["step", "loss"]].values.tolist() == [[5, 3.5], [9, 3.25]]
    assert run.curve("bleu").unit == "epoch"


def test_files_that_are_passed_over_are_named(tmp_path):
    curves = read_curves([shapes.write(tmp_path, shapes.READ["other files beside the runs"]())])
    assert all(name in curves.notes[0] for name in ("README.txt", "summary.csv", "args.json"))


def test_linked_runs_are_read_once(tmp_path):
    shapes.write(tmp_path / "store", shapes.plain("{g}/seed{s}/metrics.csv"))
    (tmp_path / "runs").mkdir()
    for name, target in {"bf16": "store/bf16", "fp8": "store/fp8", "loop": "runs"}.items():
        (tmp_path / "runs" / name).symlink_to(tmp_path / target)
    assert judge(tmp_path / "runs", {}).difference == pytest.approx(shapes.DIFFERENCE)


def test_the_command_needs_no_torch_and_fails_on_a_worse_group(tmp_path):
    shapes.write(tmp_path, shapes.each("{g}_seed{s}.csv", "epoch,score", "{e},{acc}"))
    files = [f"{HOSTILE[1:] if f.name[0] == 'f' else 'a'}={f}" for f in sorted(tmp_path.iterdir())]
    options = ["--baseline", "a", "--metric", "score", "--better", "higher"]
    said = torchrig("curves", *files, *options, "--html", tmp_path / "x.html", status=1)
    assert f"{HOSTILE[1:]} is worse than a" in said and "`score`" in said
    page = (tmp_path / "x.html").read_text()
    assert page.count("<img") == 2 and "<script>$y" not in page
