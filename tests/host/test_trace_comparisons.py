"""Traces side by side: a run against an older one, and the ranks of a job."""

import gzip
import time
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_traces import event, launched, on_gpu, rank_file, text_of, write
from studies import torchrig
from torch import nn

from torchrig.features.profiler import profiler
from torchrig.features.profiler.traces import terminal
from torchrig.features.profiler.traces.analysis import intervals
from torchrig.features.profiler.traces.analyze import analyse_all


def against(new, old):
    found = analyse_all([new], against=[old])
    assert found["errors"] == []
    (pair,) = found["against"]
    for view in filter(None, (pair["parts"], pair["operators"], pair["kernels"])):
        differences = [part["difference_us"] for part in view]
        assert sum(differences) == pytest.approx(pair["difference_us"], abs=1e-3)
        assert differences == sorted(differences, key=abs, reverse=True)
    return pair


def by_name(parts):
    return {f"{p['name']} {p['shapes']}".strip(): (p["difference_us"], p["change"]) for p in parts}


class Slow(nn.Module):
    """Each takes some hundred times as long as the rest of the model."""

    def __init__(self, how):
        super().__init__()
        self.how, self.square = how, torch.ones(2000, 2000)

    def forward(self, x):
        if self.how == "product":
            self.square @ self.square
        elif self.how == "sleep":
            time.sleep(0.2)
        return x


def profile(file, how, steps):
    model = nn.Sequential(nn.Linear(8, 8), Slow(how), nn.Linear(8, 2))

    def step():
        model(torch.ones(4, 8)).sum().backward()

    with profiler.naming_modules(model):
        recorded = profiler.trace(step, torch.device("cpu"), file, steps)
    return sum(e.cpu_time_total for e in recorded.events() if "ProfilerStep" in e.name) / steps


@pytest.mark.parametrize(
    ("how", "culprit"),
    [("product", "aten::mm 2000x2000, 2000x2000"), ("sleep", "outside any operator, in module::1")],
)
def test_a_planted_slow_layer_is_the_largest_part_of_two_real_runs(tmp_path, how, culprit):
    old_us = profile(old := tmp_path / "old.json.gz", None, 5)
    new_us = profile(new := tmp_path / "new.json.gz", how, 2)
    pair = against(new, old)
    assert pair["difference_us"] == pytest.approx(new_us - old_us, rel=0.1)
    assert next(iter(by_name(pair["parts"]))) == culprit
    assert against(old, new)["parts"][0]["difference_us"] == -pair["parts"][0]["difference_us"]


class SlowInBothPasses(nn.Module):
    FORWARD_S = 0.05
    BACKWARD_S = 0.15

    def forward(self, x):
        time.sleep(self.FORWARD_S)
        y = 2 * x
        y.grad_fn.register_hook(lambda *_: time.sleep(self.BACKWARD_S))
        return y


def test_a_modules_time_is_what_it_slept_and_what_torchs_own_events_say(tmp_path):
    layers = OrderedDict(first=nn.Linear(8, 8), slow=SlowInBothPasses(), last=nn.Linear(8, 2))
    model = nn.Sequential(layers)
    file = tmp_path / "trace.json.gz"
    with profiler.naming_modules(model):
        recorded = profiler.trace(
            lambda: model(torch.ones(4, 8)).sum().backward(), torch.device("cpu"), file, steps=2
        )

    def torchs_seconds(name):
        return sum(e.cpu_time_total for e in recorded.events() if e.name == name) / 2 / 1e6

    slow, *others = analyse_all([file], modules=True)["modules"]
    assert slow["module"] == "slow"
    assert slow["forward_s"] >= SlowInBothPasses.FORWARD_S
    assert slow["backward_s"] >= SlowInBothPasses.BACKWARD_S
    assert slow["forward_s"] == pytest.approx(torchs_seconds("module::slow"), rel=1e-3)
    node = "autograd::engine::evaluate_function: MulBackward0"
    assert slow["backward_s"] == pytest.approx(torchs_seconds(node), rel=1e-3)
    assert {"first", "last"} <= {line["module"] for line in others if line["backward_s"] > 0}


def gpu_run(file, gpu, steps, step_us, work):
    """`work` has an operator, its shapes, a kernel, and that kernel's start and length."""
    events = []
    for step in range(steps):
        at = step * step_us
        events.append(event(f"ProfilerStep#{step}", at, step_us, "user_annotation", 1))
        for index, (operator, shapes, kernel, start, length) in enumerate(work):
            events += launched(operator, at + 3 * index, [(kernel, at + start, length)], shapes)
    # As a loop leaves that ends while the profiler is active.
    events.append(event(f"ProfilerStep#{steps}", steps * step_us, 2, "user_annotation", 1))
    return write(file, *events, **on_gpu(gpu))


def test_runs_on_two_models_of_gpu_are_compared_by_operator_and_per_step(tmp_path):
    square, heads = [[64, 64], [64, 64]], [[1, 2, 8, 8]] * 3
    old = gpu_run(
        tmp_path / "old.json",
        "A100",
        2,
        1000,
        [
            ("aten::mm", square, "ampere_gemm", 100, 400),
            ("aten::_scaled_dot_product_flash_attention", heads, "flash_fwd", 500, 100),
            ("aten::relu", [[64]], "relu", 600, 30),
            ("c10d::allreduce_", None, "ncclKernel", 630, 70),
        ],
    )
    new = gpu_run(
        tmp_path / "new.json",
        "H100",
        3,
        1500,
        [
            ("aten::mm", square, "nvjet", 100, 150),
            ("aten::_scaled_dot_product_cudnn_attention", heads, "cudnn_sdpa", 250, 60),
            ("aten::gelu", [[64]], "gelu", 310, 50),
            ("c10d::allreduce_", None, "ncclDevKernel", 360, 270),
        ],
    )
    pair = against(new, old)
    assert (pair["new_us"], pair["old_us"]) == (1500, 1000)
    assert by_name(pair["parts"]) == {
        "idle": (570, None),
        "aten::mm 64x64, 64x64": (-250, None),
        "communication that compute does not cover": (200, None),
        "aten::gelu 64": (50, "appeared"),
        "attention 1x2x8x8, 1x2x8x8, 1x2x8x8": (-40, None),
        "aten::relu 64": (-30, "vanished"),
    }
    assert by_name(pair["kernels"])["ampere_gemm"] == (-400, "vanished")


def test_a_difference_within_the_spread_of_steps_is_called_chance(tmp_path):
    def run(name, *lengths):
        events = []
        for step, length in enumerate(lengths):
            at = sum(lengths[:step])
            events.append(event(f"ProfilerStep#{step}", at, length, "user_annotation"))
            events.append(event("aten::mm", at + 1, length - 1, "cpu_op"))
        return write(tmp_path / name, *events)

    old = run("old.json", 100, 140)
    assert "may be chance" in against(run("near.json", 110, 150), old)["findings"][-1]
    assert "chance" not in str(against(run("far.json", 150, 190), old)["findings"])


def test_an_empty_last_step_is_pointed_out(shared):
    (found,) = analyse_all([shared / "traces/mi250_minitoy.json.gz"])["traces"]
    assert "ProfilerStep#2 is empty" in str(found["findings"])
    assert terminal.facts(found)["Time per step"] == "9.29 ms (median of 1)"


def test_only_the_kernels_that_overlap_share_their_time(tmp_path):
    both = [event("alone", 0, 900), event("a", 900, 100)]
    old = write(tmp_path / "old.json", *both)
    new = write(tmp_path / "new.json", *both, event("b", 950, 100, tid=8))
    assert by_name(against(new, old)["kernels"]) == {
        "b": (75, "appeared"),
        "a": (-25, None),
        "alone": (0, None),
    }


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 15), st.integers(0, 2)), max_size=8))
def test_shares_equal_a_count_of_microseconds(drawn):
    claims = [(start, start + length, precedence) for start, length, precedence in drawn]
    expected = [0.0] * len(claims)
    for moment in range(45):
        running = {at: claim[2] for at, claim in enumerate(claims) if claim[0] <= moment < claim[1]}
        first = [at for at in running if running[at] == min(running.values())]
        for at in first:
            expected[at] += 1 / len(first)
    assert intervals.split_overlaps(claims) == pytest.approx(expected)


def test_one_gpus_slower_kernel_leaves_anothers_time_alone(tmp_path):
    old, new = (
        write(tmp_path / name, event("gemm", 0, 100, device=0), event("norm", 0, length, device=1))
        for name, length in (("old.json", 10), ("new.json", 90))
    )
    assert by_name(against(new, old)["kernels"]) == {
        "norm": (40, None),
        "idle": (-40, None),
        "gemm": (0, None),
    }


def test_a_wait_within_a_record_function_is_communication(tmp_path):
    old, new = (
        write(
            tmp_path / name,
            event("backward", 0, 30 + waited, "user_annotation", 1),
            event("aten::mm", 0, 20, "cpu_op", 1),
            event("gloo:all_reduce", 10, 10 + waited, "user_annotation", 2),
        )
        for name, waited in (("old.json", 5), ("new.json", 505))
    )
    assert by_name(against(new, old)["parts"]) == {
        "communication that compute does not cover": (500, None),
        "aten::mm": (0, None),
        "outside any operator, in backward": (0, None),
    }


def test_the_parts_of_public_traces_add_up_and_none_differs_from_itself(shared):
    new, old = (shared / f"traces/{name}.json.gz" for name in ("h100_bert", "mi250_minitoy"))
    assert against(new, old)["difference_us"] != 0
    assert {part["difference_us"] for part in against(new, new)["parts"]} == {0}


def test_a_job_is_the_mean_of_its_ranks(tmp_path):
    for side, lengths in (("new", (100, 300)), ("old", (100, 100))):
        for rank, length in enumerate(lengths):
            rank_file(tmp_path / side, rank, event("gemm", 0, length), name=side + "{}.json")
    assert against(tmp_path / "new", tmp_path / "old")["difference_us"] == 100


def two_jobs(folder, name="rank{}.json"):
    """Return the files of the new side and of the old."""
    return [
        [rank_file(folder / side, rank, event("gemm", 0, 10), name=name) for rank in range(2)]
        for side in ("new", "old")
    ]


@pytest.mark.parametrize("name", ["rank{}.json", "t{}.json.gz", "host_{}.17.pt.trace.json"])
@pytest.mark.parametrize(
    "content",
    [
        b"",
        b" \n",
        b"[]",
        b"{}",
        b'{"schemaVersion": 1, "traceEvents": []}',
        b"\0" * 64,
        gzip.compress(b""),
        b"version https://git-lfs.github.com/spec/v1",
        text_of(event("ProfilerStep#1", 0, 10, "user_annotation")).encode(),
    ],
    ids=range(9),
)
def test_an_empty_rank_file_on_either_side_is_refused(tmp_path, name, content):
    new, _ = two_jobs(tmp_path, name)
    new[1].write_bytes(content)
    for first, second in (("new", "old"), ("old", "new"), ("new", "new")):
        results = analyse_all([tmp_path / first], against=[tmp_path / second])
        assert not results["against"]
        assert new[1].name in results["errors"][0]


def test_other_files_beside_the_ranks_are_only_skipped(tmp_path):
    two_jobs(tmp_path)
    (tmp_path / "new/args.json").write_text("")
    (tmp_path / "new/metrics_rank0.json").write_text('{"loss": 2.5}')
    assert against(tmp_path / "new", tmp_path / "old")["difference_us"] == 0


def test_a_missing_rank_is_refused_and_a_smaller_job_is_compared(tmp_path):
    new, old = two_jobs(tmp_path)
    assert against(new[1], old[0])
    new[1].unlink()
    said = torchrig("trace", tmp_path / "new", "--against", tmp_path / "old", status=2)
    assert "0 on the new side, and 0, 1 on the old" in said
    rank_file(tmp_path / "new", 0, event("gemm", 0, 30), world_size=1)
    assert against(tmp_path / "new", tmp_path / "old")["difference_us"] == 20


def test_runs_with_no_marks_are_compared_by_their_optimizers_steps(tmp_path):
    def run(name, steps):
        events = []
        for step in range(steps):
            events.append(event("aten::mm", 100 * step, 90, "cpu_op"))
            events.append(event("Optimizer.step#SGD.step", 100 * step + 90, 10, "user_annotation"))
        return write(tmp_path / name, *events)

    pair = against(run("new.json", 6), run("old.json", 2))
    assert pair["new_us"] == pair["old_us"] == pytest.approx(100)


def test_what_cannot_be_compared_is_refused(tmp_path):
    gpu = write(tmp_path / "a/gpu.json", event("gemm", 0, 5))
    cpu = write(tmp_path / "a/cpu.json", event("aten::mm", 0, 5, "cpu_op"))
    assert "Only one side has work on a device" in torchrig(
        "trace", gpu, "--against", cpu, status=2
    )
    assert "Cannot pair" in analyse_all([gpu.parent], against=[gpu])["errors"][0]
    assert len(analyse_all([gpu.parent], against=[gpu.parent])["against"]) == 2
    write(tmp_path / "b/gpu.json", event("gemm", 0, 5))
    assert "several runs" in analyse_all([tmp_path], against=[gpu])["errors"][0]


@pytest.mark.slow
def test_a_study_compares_its_traces_in_the_report_and_the_archive(folder):
    write(folder.path / "new/t.json", event("gemm", 0, 100), event("lab_ring", 100, 50))
    write(folder.path / "old/t.json", event("gemm", 0, 100))
    config = "experiments: {}\ntraces: new\ntraces_against: old\ncommunication_kernels: ^lab_"
    folder.config(config).run("report")
    assert "communication +50 µs" in (folder.results / "report.html").read_text()
    write(folder.path / "old/t.json", event("gemm", 0, 30))
    folder.run("report", "archive")
    (archive,) = folder.results.glob("archives/*.zip")
    torchrig("report", archive, folder.path / "again")
    for place in (folder.results, folder.path / "again"):
        assert "operators +70 µs, communication +50 µs" in (place / "report.html").read_text()
    assert "The archive holds" in torchrig("verify", archive)
    assert "not a regular expression" in folder.config(config + "(").run("report", status=2)
