"""A job's ranks: which files they are, and who keeps the others waiting."""

import json

import pytest
from jobs import run_ok
from made_traces import event, launched, rank_file
from studies import torchrig

from torchrig.features.profiler.traces.analyze import analyse_all


def collective(name, start, end, group=(0, 1, 2, 3), elements=(250_000, 250_000)):
    about = {
        "Collective name": name,
        "In msg nelems": elements[0],
        "Out msg nelems": elements[1],
        "Group size": len(group),
        "Process Group Ranks": str(list(group)),
        "dtype": "Float",
    }
    return event("ncclDevKernel", start, end - start, correlation=end, **about)


def test_collectives_split_into_waiting_and_transfer_whatever_the_clocks(tmp_path):
    for rank in range(4):
        clock, pair = 10_000 * rank, (0, 1) if rank < 2 else (2, 3)
        rank_file(
            tmp_path,
            rank,
            collective("allreduce", clock + (400 if rank == 2 else 0), clock + 500),
            collective("allreduce", clock + (1200 if rank == 2 else 1000), clock + 1300),
            collective(
                "_allgather_base",
                clock + (2040 if rank == 1 else 2000),
                clock + 2050,
                pair,
                (500, 1000),
            ),
            world_size=4,
        )
    (job,) = json.loads(torchrig("trace", tmp_path, "--json"))["collectives"]
    keys = ("ranks", "calls", "waiting_us", "transfer_us", "bus_gb_per_s", "late_rank")
    assert [[line[key] for key in keys] for line in job["kinds"]] == [
        [[0, 1, 2, 3], 2, 450, 200, pytest.approx(1e6 * 2 * 3 / 4 / 100e-6 / 1e9), 2],
        [[2, 3], 1, 0, 50, pytest.approx(4000 / 2 / 50e-6 / 1e9), None],
        [[0, 1], 1, 20, 10, pytest.approx(4000 / 2 / 10e-6 / 1e9), 1],
    ]
    assert [call["waiting_us"] for call in job["calls"][:2]] == [300, 150]
    assert "Rank 2 is late most often: 2 times" in job["text"]


def test_collectives_that_cannot_be_matched_are_named(tmp_path):
    rank_file(tmp_path, 0, collective("allreduce", 0, 5), collective("allreduce", 10, 15))
    rank_file(tmp_path, 1, collective("allreduce", 10, 15))
    (job,) = analyse_all([tmp_path])["collectives"]
    assert job["kinds"] == [] and "left out: 3 of allreduce" in job["text"]


def test_calls_of_other_sizes_are_never_one_collective(tmp_path):
    small, large = (10, 10), (10**6, 10**6)
    for rank, sizes in enumerate([(small, large), (large, (20, 20))]):
        calls = [
            collective("allreduce", 100 * at, 100 * at + 50, (0, 1), size)
            for at, size in enumerate(sizes)
        ]
        rank_file(tmp_path, rank, *calls)
    (job,) = analyse_all([tmp_path])["collectives"]
    assert [call["bytes"] for call in job["calls"]] == [4 * 10**6]
    assert "left out: 2 of allreduce" in job["text"]


def test_of_two_ranks_with_different_calls_only_those_that_end_together_are_split(shared):
    (job,) = analyse_all(sorted((shared / "traces").glob("nccl128_*")))["collectives"]
    # The shorter time of each of the five pairs of kernels that end within 0.4 ms of each other.
    transfers_ms = [call["transfer_us"] / 1e3 for call in job["calls"]]
    assert transfers_ms == pytest.approx([57.9, 8.4, 42.5, 13.8, 62.2], abs=0.05)
    assert "Only 2 of 128 ranks" in job["text"] and "left out" in job["text"]


def test_the_rank_that_costs_most_is_named_beside_the_one_that_is_late_most_often(tmp_path):
    for rank, lengths in enumerate([(10, 10, 5000, 100), (20, 20, 10, 101)]):
        ends = [10_000 * at for at in range(1, 5)]
        calls = [
            collective("allreduce", end - n, end, (0, 1))
            for end, n in zip(ends, lengths, strict=True)
        ]
        rank_file(tmp_path, rank, *calls)
    found = analyse_all([tmp_path])
    assert "Rank 0 is late most often: 2 times" in found["collectives"][0]["text"]
    assert "rank 1 causes the most: 100%" in found["collectives"][0]["text"]
    assert found["slowest_ranks"][0]["text"].startswith("None of 2 ranks is clearly the slowest")


def test_a_batch_of_sends_is_no_collective(tmp_path):
    for rank in range(2):
        sends = launched(
            "nccl:coalesced", 0, [("ncclDevKernel_SendRecv", 10 + 50 * rank, 100 - 50 * rank)]
        )
        rank_file(tmp_path, rank, *sends)
    assert analyse_all([tmp_path])["collectives"] == []


@pytest.mark.parametrize(
    ("names", "jobs"),
    [
        (["pod-xk_7.{}.pt.trace.json", "pod-qa_7.{}.pt.trace.json"], 1),
        (["t-model2-rank{}.json"] * 2 + ["t-model3-rank{}.json"] * 2, 2),
        (["left{}.json", "right{}.json"], 0),
    ],
)
def test_files_are_grouped_into_jobs_or_it_is_said_that_they_are_not(tmp_path, names, jobs):
    for index, name in enumerate(names):
        rank_file(tmp_path, index % 2, event("gemm", 0, 5), name=name)
    found = analyse_all([tmp_path])
    assert (len(found["slowest_ranks"]), len(found["notes"])) == (jobs, 0 if jobs else 1)


def test_the_late_rank_of_a_real_job_is_named(tmp_path):
    source = """
    import time, torch
    from torchrig.features.profiler import profiler
    def run(ctx):
        def step():
            time.sleep(0.3 * ctx.rank)
            torch.distributed.all_reduce(torch.ones(1000))
        profiler.trace(step, ctx.device, ctx.out / f"trace-rank{ctx.rank}.json.gz", 3)
        ctx.record("done", 1)
    """
    run_ok(tmp_path, source, ranks=2)
    (job,) = analyse_all(sorted(tmp_path.glob("out/trace-*")))["collectives"]
    (line,) = job["kinds"]
    assert (line["collective"], line["calls"], line["bytes"]) == ("all_reduce", 3, 4000)
    assert job["late_rank"] == 1
