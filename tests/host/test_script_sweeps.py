"""Sweeps of commands: placeholders, points that do not fit, scaling efficiency and Slurm."""

import csv
import json
import shlex

import pytest
from studies import torchrig

from torchrig.core import stats
from torchrig.core.errors import RigError
from torchrig.report import sections
from torchrig.report.results.records import read_folder
from torchrig.sandbox.failure import find_out_of_memory
from torchrig.study.runtimes import cluster

TRAIN = """
import sys, time, torch
length, fits = int(sys.argv[1]), int(sys.argv[2])
if length > fits:
    torch.empty(2**50)
torch.manual_seed(fits)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    model(torch.ones(length, 4)).sum().backward()
    optimizer.step()
"""
ON_RANKS = """
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    time.sleep(0.02 * torch.distributed.get_world_size())
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
"""


def jobs_of(folder, entry, base="device: cpu\n"):
    study = folder.write("train.py", "").config(f"experiments:\n  {entry}", base).study()
    return study, study.jobs


def test_a_swept_key_fills_every_command_and_is_a_numeric_label(folder):
    commands = "{a: 'python train.py --lr={lr} {seed}', b: {run: 'python train.py {lr} {lr}'}}"
    _, jobs = jobs_of(folder, f"script: {{sweep: {{lr: [1e-3, 0.10, 2]}}, commands: {commands}}}")
    assert [job.sweep for job in jobs] == [{"lr": 0.001}, {"lr": 0.1}, {"lr": 2}]
    assert [job.params["commands"] for job in jobs] == [
        {"a": f"python train.py --lr={text} {{seed}}", "b": f"python train.py {text} {text}"}
        for text in ("1e-3", "0.10", "2")
    ]


@pytest.mark.parametrize("spelling", ["--name={name}", '"--name={name}"'])
def test_a_value_stays_within_its_word(folder, spelling):
    value = 'a "b" $c; {name}'
    entry = (
        f"script: {{sweep: {{name: ['{value}']}}, commands: {{a: 'python train.py {spelling}'}}}}"
    )
    _, (job,) = jobs_of(folder, entry)
    assert shlex.split(job.params["commands"]["a"]) == ["python", "train.py", f"--name={value}"]


def test_placeholders_reach_convergence_and_script_models(folder):
    entry = "convergence: {seeds: 2, sweep: {batch: [8]}, commands: {a: 'python train.py {batch}'}}"
    _, jobs = jobs_of(folder, entry)
    assert [job.params["commands"] for job in jobs] == 2 * [{"a": "python train.py 8"}]
    _, (job,) = jobs_of(folder, "training: {sweep: {n: [3]}, model: 'script:train.py {n}'}")
    assert job.params["model"] == ["script:train.py 3"]


@pytest.mark.parametrize(
    ("sweep", "said"),
    [("{lenght: [1]}", "no command has {lenght}"), ("{length: [[1, 2]]}", "a number or a text")],
)
def test_a_key_that_cannot_fill_a_placeholder_is_refused(folder, sweep, said):
    with pytest.raises(RigError, match=said):
        jobs_of(
            folder, f"script: {{sweep: {sweep}, commands: {{a: 'python train.py {{length}}'}}}}"
        )


@pytest.mark.parametrize("key", ["ranks", "gpus"])
def test_under_slurm_each_point_asks_for_its_own_gpus(folder, key):
    command = f"torchrun --nproc_per_node={{{key}}} train.py"
    entry = f"script: {{sweep: {{{key}: [1, 8]}}, commands: {{a: '{command}'}}}}"
    study, jobs = jobs_of(folder, entry, base="device: cuda\n")
    requests = [cluster.resources(study, job, ask_slurm=False) for job in jobs]
    assert [(asked["gres"], asked["cpus_per_task"]) for asked in requests] == [
        ("gpu:1", 4),
        ("gpu:8", 32),
    ]


@pytest.mark.parametrize(
    ("status", "output", "is_out_of_memory"),
    [
        (1, "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\nChildFailedError: ", True),
        (1, "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling", True),
        (1, "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7 TiB", True),
        (1, "E0101 api.py:874] failed (exitcode: -9) local_rank: 0 (pid: 7)", True),
        (137, "", True),
        (1, "warning: out of memory, halving the batch\nKeyError: 'x'", False),
        (139, "", False),
    ],
)
def test_out_of_memory_is_told_from_other_failures(status, output, is_out_of_memory):
    assert bool(find_out_of_memory(status, output)) == is_out_of_memory


def test_independent_errors_add_in_quadrature():
    top = stats.Estimate(200, 200 / 1.003, 200 * 1.003)
    bottom = stats.Estimate(100, 100 / 1.004, 100 * 1.004)
    ratio = stats.unpaired_ratio(top, bottom, factor=50)
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((99.5, 100, 100.5), abs=0.01)


@pytest.mark.slow
def test_a_point_that_does_not_fit_is_drawn_as_such_and_ends_nothing(folder):
    folder.write("train.py", TRAIN).config("""
        peak_tflops: {float32: 0.1}
        experiments:
          script:
            sweep: {length: [2, 8, 32]}
            meant_to_differ: ours
            commands:
              baseline: python train.py {length} 2
              ours: python train.py {length} 8
        """)
    folder.run("report", "archive")
    torchrig("verify", *folder.results.glob("archives/*.zip"))

    with (folder.results / "summary.csv").open() as file:
        rows = list(csv.DictReader(file))

    def points(metric):
        all_labels = [json.loads(row["labels"]) for row in rows if row["metric"] == metric]
        return {(labels["command"], labels["length"]) for labels in all_labels}

    assert points("time") == {("baseline", 2), ("ours", 2), ("ours", 8)}
    assert points("time_ratio") == {("ours", 2)}
    assert not any("first loss" in row["warnings"] for row in rows)

    (section,) = sections.document(read_folder(folder.results)).sections
    assert not section.not_drawn
    assert "baseline runs out of memory (OOM) at length=8 and 32" in section.plots[0].caption
    assert "ours runs out of memory (OOM) at length=32" in section.plots[0].caption


@pytest.mark.slow
def test_a_sweep_over_ranks_gives_scaling_efficiency(folder):
    folder.write("train.py", ON_RANKS).config("""
        peak_tflops: {float32: 0.1}
        experiments:
          script:
            sweep: {ranks: [1, 2]}
            commands:
              it: GLOO_SOCKET_IFNAME=lo torchrun --master-addr 127.0.0.1 --master-port {master_port} train.py
        """)  # noqa: E501
    folder.run("report")
    rows = [row for _, _, row in read_folder(folder.results).rows()]

    def by_ranks(metric):
        return {row["labels"]["ranks"]: row["value"] for row in rows if row["metric"] == metric}

    times = by_ranks("time")
    expected = {1: 100, 2: 100 * times[1] / times[2]}  # as each rank has its own batch
    assert by_ranks("scaling_efficiency") == pytest.approx(expected, rel=0.01)
