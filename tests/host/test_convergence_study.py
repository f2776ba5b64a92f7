"""Arms and seeds as jobs, and the verdict that is drawn from their records."""

import json
import math

import pytest
from studies import row, torchrig

import torchrig as rig
from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.report import claims, paper, sections
from torchrig.report.results.records import Results


def jobs(folder, entry):
    folder.write("train.py", "").config(f"experiments:\n  convergence: {entry}")
    return folder.study().jobs


@pytest.mark.parametrize(
    ("entry", "label", "names"),
    [
        ("{}", "variant", ["plain", "autocast"]),
        ("{model: [mlp, gpt_small]}", "model", ["mlp", "gpt_small"]),
        ("{variants: compile, optimizer: [Adam, SGD]}", "variant", ["plain", "compile", "SGD"]),
        ("{strategies: [ddp, fsdp2]}", "strategy", ["single device", "ddp", "fsdp2"]),
        ("{commands: {a: python train.py, b: python train.py -b}}", "command", ["a", "b"]),
    ],
)
def test_each_arm_and_seed_is_a_job(folder, entry, label, names):
    found = jobs(folder, entry)
    assert [job.sweep for job in found] == [{label: n, "seed": s} for n in names for s in (0, 1)]
    assert {job.ranks for job in found} == {2 if label == "strategy" else 1}
    assert len({json.dumps(job.params) for job in found}) == len(found)


def test_more_seeds_arms_or_another_margin_leave_the_other_jobs_as_they_were(folder):
    before = {job.key: job.params for job in jobs(folder, "{variants: autocast}")}
    later = "{variants: [compile, autocast], seeds: 4, margin: 0.1, target: 2}"
    assert before.items() <= {job.key: job.params for job in jobs(folder, later)}.items()


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{model: [mlp, gpt], variants: compile}", "may differ in only one"),
        ("{commands: {a: python train.py}, clip: 1}", "clip has no effect"),
        ("{repeats: 2}", "Add `seeds`"),
        ("{seeds: [1, 1]}", "comes twice"),
        ("{seeds: 1000000}", "over 2,000 jobs"),
    ],
)
def test_arms_that_make_no_sense_are_refused(folder, entry, said):
    with pytest.raises(RigError, match=said):
        jobs(folder, entry)


def made_up(finals, tmp_path):
    """A run's final loss is None if it crashed."""
    records = {}
    for name, losses in finals.items():
        for seed, loss in enumerate(losses):
            found = record.blank("c", *(["crashed", "Out of memory"] if loss is None else []))
            arm = {"label": "model", "name": name, "seed": seed}
            found["arm"] = arm | {"baseline": "a", "margin": 0.05, "target": 2.5}
            found |= {"uses": "convergence", "sweep": {"model": name, "seed": seed}}
            part = {"device": "cpu", "hardware": {}, "params": {}, "preset": "smoke"}
            found["environment"] = {"device": "cpu", "parts": [part], "torch": "2"}
            points = {0: 3.0, 10: None if loss is None or math.isnan(loss) else loss}
            found["rows"] = [row("loss", v, "", step=s) for s, v in points.items()]
            found["rows"].append(row("time", 1.0))
            times = [{"step": step, "seconds": step / 10 + seed / 100} for step in points]
            found["tables"] = {record.CURVE: times, record.RUN: [{"loss": "made up"}]}
            records[f"c/model={name}+seed={seed}"] = found
    claim = {"name": "same", "experiment": "c", "metric": "loss_difference"}
    return Results(tmp_path, records, [claim | {"verdict": ["equivalent", "better"]}])


@pytest.mark.parametrize(
    ("ours", "verdict", "outcome"),
    [
        ([2.001, 2.1, 2.202], "equivalent", "holds"),
        ([2.3, 2.41, 2.52], "worse", "fails"),
        ([2.001, 2.1, math.nan], "worse", "fails"),
        ([2.001, 2.101, None], "undecided", "inconclusive"),
        ([2.1, 2.1, 2.1], "undecided", "inconclusive"),
    ],
)
def test_no_run_is_dropped_from_a_verdict(tmp_path, ours, verdict, outcome):
    results = made_up({"a": [2.0, 2.1, 2.2], "b": ours}, tmp_path)
    (found,) = [r for _, _, r in results.rows() if r["metric"] == "loss_difference"]
    assert (found["verdict"], claims.judge_all(results)[0].verdict) == (verdict, outcome)
    assert not sections.document(results).not_drawn
    assert ("c/final_loss" in paper.number_files(results)["numbers.tex"]) == (None not in ours)


def test_runs_from_before_and_after_a_change_get_no_verdict(tmp_path):
    results = made_up({"a": [2.0, 2.1, 2.2], "b": [2.3, 2.41, 2.52]}, tmp_path)
    results.records["c/model=b+seed=0"]["params"]["steps"] = 20
    (line,) = results.reported["c"]["tables"]["Verdicts"]
    assert line["verdict"] == "undecided" and "different settings" in line["text"]


@pytest.mark.parametrize(("first_loss", "verdict"), [(4.004, "better"), (2.0, "undecided")])
def test_commands_are_compared_only_if_they_start_at_the_same_loss(tmp_path, first_loss, verdict):
    results = made_up({"a": [2.0, 2.1, 2.2], "b": [1.0, 1.05, 1.1]}, tmp_path)
    for run in results.records.values():
        name = run["arm"]["name"]
        run["arm"]["label"] = "command"
        run["sweep"] = {"command": name, "seed": run["arm"]["seed"]}
        run["environment"]["parts"][0]["params"] = {"steps": 10, "eval_every": 10}
        run["tables"][record.RUN][0]["weights"] = first_loss if name == "b" else 4.0
    (line,) = results.reported["c"]["tables"]["Verdicts"]
    (difference,) = [r for _, _, r in results.rows() if r["metric"] == "loss_difference"]
    assert line["verdict"] == difference["verdict"] == verdict


@pytest.mark.parametrize(("chip", "verdict"), [("fast", "faster"), ("slow", "inconclusive")])
def test_times_from_different_hardware_give_no_speedup(tmp_path, chip, verdict):
    results = made_up({"a": [2.0, 2.1, 2.2], "b": [2.001, 2.1, 2.202]}, tmp_path)
    for run in results.records.values():
        is_baseline = run["arm"]["name"] == "a"
        run["environment"]["parts"][0]["hardware"] = {"name": chip if is_baseline else "fast"}
        run["tables"][record.CURVE][-1]["seconds"] *= 2 if is_baseline else 1
    (ratio,) = [r for _, _, r in results.rows() if r["metric"] == "time_ratio"]
    (line,) = results.reported["c"]["tables"]["Verdicts"]
    assert ratio["verdict"] == verdict and bool(line["speedup_survives"]) == (verdict == "faster")


def test_the_interval_of_a_time_is_never_negative(tmp_path):
    results = made_up({"a": [2.0, 2.1], "b": [2.3, 2.41]}, tmp_path)
    results.records["c/model=b+seed=0"]["tables"][record.CURVE][-1]["seconds"] = 3.0
    times = [r for _, _, r in results.rows() if r["metric"] == "time"]
    assert len(times) == 2 and all(0 <= r["low"] < r["value"] < r["high"] for r in times)


@pytest.mark.slow
def test_a_study_runs_only_new_seeds_and_its_archive_holds_the_verdict(folder):
    config = """
        experiments:
          convergence: {optimizer: [Adam, {name: SGD, lr: 1.0e-5}], target: 2.2, %s}
        claims: [{name: slow, experiment: convergence, verdict: %s}]
    """
    folder.config(config % ("seeds: 1", "worse")).run("convergence")
    first = folder.attempts()
    said = folder.config(config % ("seeds: 3", "worse")).run("report")
    assert "SGD(lr=1e-05) is worse than plain" in said and "Claim 'slow': holds" in said
    assert first.items() < (second := folder.attempts()).items() and len(second) == 6
    said = folder.config(config % ("seeds: 3, margin: 9", "equivalent")).run("report", "archive")
    assert "Claim 'slow': holds" in said and folder.attempts() == second
    (archive,) = folder.results.glob("archives/*.zip")
    torchrig("verify", archive)
    frame = rig.load(archive).set_index(["metric", "variant"]).sort_index()["value"]
    finals = frame["final_loss"]
    assert frame["loss_difference"].item() == pytest.approx(finals.iloc[0] - finals["plain"])
    assert math.isinf(frame["steps_to_target"].iloc[0]) and frame["steps_to_target", "plain"] < 20
