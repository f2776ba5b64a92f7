"""Commands that are judged by their own metric, from records and logs that are made up here."""

import json

import pytest
from studies import row, torchrig

import torchrig as rig
from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.report import claims, sections
from torchrig.report.results.records import Results

STEP_S = 0.5
EVALUATIONS = [10, 20, 30]
FACTS = {"loss": "made up", "weights": 4.0, "rounding": 1e-5, "dropout": "0.1"}
FACTS |= {"has_ended": True, "has_diverged": False, "logs_too_large": ""}


def score(name, seed, step):
    """It rises, and ends 0.1 higher for `ours`, give or take a thousandth for each seed."""
    return step / 50 + (0.1 + seed / 1000 if name == "ours" else 0) + seed / 100


def study_of(folder, line, file="output.txt", *, ours=None, evaluations=EVALUATIONS, **settings):
    """The training loss of `ours` is the lower. `ours` changes its facts, or its `line`."""
    records = {}
    for name in ("baseline", "ours"):
        changes = dict(ours or {}) if name == "ours" else {}
        header, _, template = changes.pop("line", line).rpartition("\n")
        for seed in range(3):
            key = f"c/command={name}+seed={seed}"
            lines = [
                template.format(step=step, epoch=step // 10 - 1, value=score(name, seed, step))
                for step in EVALUATIONS
            ]
            clock = {"seconds": [STEP_S * step for step in range(31)], "evaluations": evaluations}
            files = {file: "\n".join([header, *lines]).strip(), "clock.json": json.dumps(clock)}
            for path, text in files.items():
                (folder / key / "command-1" / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / key / "command-1" / path).write_text(text)

            run = record.blank("c") | {"uses": "convergence"}
            run["sweep"] = {"command": name, "seed": seed}
            run["arm"] = {"label": "command", "name": name, "seed": seed, "baseline": "baseline"}
            run["arm"] |= {"margin": None, "target": None} | settings
            params = {"steps": 30, "eval_every": 30}
            part = {"device": "cpu", "hardware": {}, "params": params, "preset": "smoke"}
            run["environment"] = {"device": "cpu", "parts": [part], "torch": "2"}
            loss = 2 - score(name, seed, 30)
            run["rows"] = [row("loss", loss, "", step=30), row("time", 15.0)]
            run["tables"] = {record.CURVE: [{"step": 30, "seconds": 15.0}]}
            run["tables"][record.RUN] = [FACTS | changes]
            run["artifacts"] = [f"command-1/{path}" for path in files]
            records[key] = run
    claim = {"name": "high", "experiment": "c", "metric": "final_loss", "min": 0}
    return Results(folder, records, [claim | {"labels": {"command": "ours"}}])


def values(results, metric):
    rows = results.reported["c"]["rows"]
    return [row["value"] for row in rows if row["metric"] == metric]


def verdict(results):
    (line,) = results.reported["c"]["tables"]["Verdicts"]
    return line


@pytest.mark.parametrize(
    ("line", "file", "evaluations"),
    [
        ("step {step}: val acc {value}", "output.txt", []),
        ("epoch {epoch}: val_accuracy={value}, val acc {value}", "output.txt", [0, *EVALUATIONS]),
        ("epoch {epoch}: val acc {value}", "output.txt", []),
        ("Validation acc: {value}", "output.txt", EVALUATIONS),
        ("step,val/acc\n{epoch},{value}", "logs/run/metrics.csv", EVALUATIONS),
        ('{{"step": {step}, "eval_acc": {value}}}', "logs/log.jsonl", EVALUATIONS),
    ],
)
def test_a_metric_gives_the_verdict_and_the_steps_and_time_to_a_target(
    tmp_path, line, file, evaluations
):
    settings = {"metric": "val acc", "better": "higher", "target": 0.5}
    results = study_of(tmp_path, line, file, evaluations=evaluations, **settings)
    assert verdict(results)["verdict"] == "better"
    assert values(results, "loss_difference") == pytest.approx([0.101])
    assert values(results, "steps_to_target") == [30, 20]
    assert values(results, "time_to_target") == [30 * STEP_S, 20 * STEP_S]
    assert not sections.document(results).not_drawn


def test_values_that_cannot_be_placed_among_the_steps_get_no_time(tmp_path):
    settings = {"metric": "acc", "better": "higher", "target": 0.5}
    results = study_of(tmp_path, "step {step}00: val acc {value}", evaluations=[], **settings)
    assert values(results, "steps_to_target") == [3000, 2000]
    assert not values(results, "time_to_target")


@pytest.mark.parametrize(
    ("line", "ours", "expected"),
    [
        ("step {step}: val loss {value}", {"weights": 2.0}, "worse"),
        ("step {step}: val loss {value}, best val loss 0.1", {}, "worse"),
        ("step {step}: val loss {value}, val box loss 1", {}, "better"),
        ("step {step}: val loss {value}, val box loss 1", {"weights": 2.0}, "undecided"),
        ("step {step}: val loss {value}", {"line": "step {step}: loss 1"}, "better"),
        ("step {step}: val_ce_top1 {value}", {}, "better"),
        ("step {step}: reward {value}", {"weights": 4.004}, "undecided"),
        ("step {step}: reward {value}", {"weights": 4.004, "rounding": 0.01}, "better"),
        ("step {step}: reward {value}", {"dropout": "none"}, "undecided"),
    ],
)
def test_without_a_metric_the_only_validation_loss_goes_first(tmp_path, line, ours, expected):
    result = verdict(study_of(tmp_path, line, ours=ours))
    assert result["verdict"] == expected
    if expected == "undecided":
        assert "`reward`" in result["text"] or "`val box loss`" in result["text"]


def test_a_metric_that_one_arm_lacks_decides_nothing(tmp_path):
    ours = {"line": "step {step}: val bleu {value}"}
    settings = {"metric": "val acc", "better": "higher", "target": 5}
    results = study_of(tmp_path, "step {step}: val acc {value}", ours=ours, **settings)
    assert verdict(results)["verdict"] == "undecided" and "`val bleu`" in verdict(results)["text"]
    assert claims.judge_all(results)[0].verdict == "inconclusive"
    assert not values(results, "steps_to_target")


def test_a_run_that_diverged_is_worse_although_its_accuracy_is_finite(tmp_path):
    settings = {"ours": {"has_diverged": True}, "metric": "val acc", "better": "higher"}
    results = study_of(tmp_path, "step {step}: val acc {value}", **settings)
    assert verdict(results)["verdict"] == "worse"


def jobs(folder, entry):
    folder.write("train.py", "").config(f"experiments:\n  convergence: {entry}")
    return folder.study().jobs


def test_another_metric_runs_nothing_and_a_script_runs_to_its_end(folder):
    entry = "{commands: {a: python train.py}, metric: %s}"
    first = jobs(folder, entry % "val loss")[0]
    second = jobs(folder, entry % "top1")[0]
    assert first.params == second.params and first.params["steps"] is None
    assert (first.arm["better"], second.arm["better"]) == ("lower", "higher")


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{metric: val loss}", "`commands`"),
        ("{commands: {a: python train.py}, better: lower}", "`metric`"),
        ("{commands: {a: python train.py}, metric: score}", "better: higher"),
    ],
)
def test_a_metric_that_makes_no_sense_is_refused(folder, entry, said):
    with pytest.raises(RigError, match=said):
        jobs(folder, entry)


@pytest.mark.slow
def test_an_archive_gives_the_metric_that_the_script_computed(folder):
    script = """
import sys, torch
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(1))
optimizer = torch.optim.SGD([weight], float(sys.argv[1]))
start = weight.item()
with open("log.csv", "w") as log:
    print("step,shrink", file=log)
    for step in range(1, 9):
        (weight.square().sum() / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step, weight.item() / start, sep=",", file=log)
"""
    config = """
        experiments:
          convergence:
            commands: {slow: python train.py 0.1, fast: python train.py 0.5}
            metric: shrink
            better: lower
            target: 0.5
    """
    said = folder.write("train.py", script).config(config).run("report", "archive")
    assert "fast is better than slow" in said
    (archive,) = folder.results.glob("archives/*.zip")
    torchrig("verify", archive)
    frame = rig.load(archive).set_index(["metric", "command"]).sort_index()["value"]
    assert frame["final_loss"].tolist() == pytest.approx([0.5**8, 0.9**8], rel=1e-5)
    assert frame["steps_to_target"].tolist() == [1, 7]
