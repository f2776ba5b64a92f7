"""One verdict for the ranks that make a check, whichever those are."""

import pytest
from jobs import rows, run_job, run_ok, value


def verdicts(found, metric):
    return {row["value"] for row in rows(found, metric)}


@pytest.mark.parametrize("bad_rank", [0, 2])
def test_a_nan_on_any_rank_fails_on_all_and_nothing_hangs(tmp_path, bad_rank):
    source = f"""
    import torch
    from torchrig.checks.tensor_error import worst_error
    def run(ctx):
        expected = {{"a": torch.ones(2), "b": torch.ones(2)}}
        actual = expected | {{"b": torch.ones(2) * (torch.nan if ctx.rank == {bad_rank} else 1)}}
        passed = ctx.check("close", worst_error(actual, expected), 0.1)
        ctx.record("passed", passed)
        if passed:
            ctx.measure({{"a": lambda: None}})
    """
    found = run_job(tmp_path, source, ranks=3, timeout_s=60)
    assert (
        found["reason"]
        == f"Check 'close' failed: error NaN in b on rank {bad_rank}, tolerance 0.1."
    )
    assert verdicts(found, "passed") == {False} and not rows(found, "time")


@pytest.mark.slow
def test_a_late_rank_is_waited_for_whether_it_sleeps_computes_or_communicates(tmp_path):
    source = """
    import time, torch, torch.distributed as dist
    def run(ctx):
        x = torch.ones(1500, 1500)
        delays = {"sleep": lambda: time.sleep(6), "compute": lambda: x @ x @ x @ x}
        for how, delay in delays.items():
            if ctx.rank == 1:
                delay()
            ctx.record("passed", ctx.check(how, ctx.rank == 1, 0), how=how)
            if ctx.rank == 1:
                delay()
                dist.send(x, 2)
            if ctx.rank == 2:
                dist.recv(x, 1)
            ctx.record("passed", ctx.check(f"relayed {how}", ctx.rank == 2, 0), relayed=how)
    """
    found = run_job(tmp_path, source, ranks=3, timeout_s=90)
    assert len(rows(found, "passed")) == 4 and verdicts(found, "passed") == {False}


@pytest.mark.slow
def test_a_check_on_some_ranks_works_whatever_the_others_do_next(tmp_path):
    source = """
    import torch, torch.distributed as dist
    def run(ctx):
        x = torch.ones(1)
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        next_steps = {
            "barrier": dist.barrier,
            "all_reduce": lambda: dist.all_reduce(x),
            "async": lambda: dist.all_reduce(x, async_op=True).wait(),
            "receive": lambda: dist.recv(x, 0) if ctx.rank else dist.send(x, 1),
            "backward": lambda: net(x).backward(),
            "gather": lambda: ctx.gather(0),
            "measure": lambda: ctx.measure({"a": lambda: None}, 0.01),
            "end": lambda: None,
        }
        for name, step in next_steps.items():
            if ctx.rank == 0:
                ctx.record("passed", ctx.check("a", 0, 1, on_ranks=[0], before=name), before=name)
            step()
    """
    found = run_ok(tmp_path, source, ranks=2, timeout_s=50)
    assert len(found["checks"]) == 8 and verdicts(found, "passed") == {True}


def test_checks_of_one_rank_do_not_split_the_verdict_of_a_shared_one(tmp_path):
    source = """
    def run(ctx):
        for turn in range(6):
            if ctx.rank == turn % 2:
                ctx.check("before", 0, 1, on_ranks=[ctx.rank], turn=turn)
                ctx.check("before too", 0, 1, on_ranks=[ctx.rank], turn=turn)
            ctx.record("passed", ctx.check("shared", ctx.rank == turn // 3, 0), turn=turn)
            if ctx.rank == 0:
                ctx.check("after", 0, 1, on_ranks=[0], turn=turn)
    """
    found = run_job(tmp_path, source, ranks=2, timeout_s=60)
    assert len(rows(found, "passed")) == 6 and verdicts(found, "passed") == {False}
    assert {check["name"] for check in found["checks"] if not check["passed"]} == {"shared"}


def test_a_control_is_caught_if_one_rank_catches_it(tmp_path):
    source = "def run(ctx):\n    ctx.record('caught', ctx.check('c', ctx.rank, 0, control=True))\n"
    assert value(run_ok(tmp_path, source, ranks=2), "caught") is True


def test_a_measurement_that_a_rank_never_joins_is_an_error_and_no_hang(tmp_path):
    source = """
    def run(ctx):
        if ctx.check("own", ctx.rank, 0, on_ranks=[ctx.rank], shard=ctx.rank):
            ctx.measure({"a": lambda: None})
    """
    found = run_job(tmp_path, source, ranks=2, timeout_s=60)
    assert "waits at ctx.measure, but rank 1 has ended" in found["reason"]


def test_a_check_that_names_its_ranks_waits_for_exactly_those(tmp_path):
    source = """
    import time, torch.distributed as dist
    def run(ctx):
        if ctx.rank < 2:
            time.sleep(0.7 * ctx.rank)
            ctx.record("passed", ctx.check("pair", ctx.rank, 0, on_ranks=[0, 1]))
        else:
            ctx.record("alone", ctx.check("single", 0, 0, on_ranks=[2]))
        dist.barrier()
    """
    found = run_job(tmp_path, source, ranks=3, timeout_s=60)
    assert verdicts(found, "passed") == {False} and verdicts(found, "alone") == {True}
    assert found["reason"] == "Check 'pair' failed: error 1 on rank 1, tolerance 0."


@pytest.mark.parametrize(
    "next_step",
    [
        "pass",
        "dist.barrier()",
        "net(torch.ones(1)).backward()",
        "ctx.check('shared', 0, 1)",
        pytest.param("dist.all_reduce(torch.ones(1), group=pair)", marks=pytest.mark.slow),
        pytest.param("ctx.gather(0)", marks=pytest.mark.slow),
        pytest.param("ctx.measure({'a': lambda: None})", marks=pytest.mark.slow),
    ],
)
def test_a_check_on_one_rank_without_on_ranks_is_an_error_and_no_hang(tmp_path, next_step):
    source = f"""
    import torch, torch.distributed as dist
    def run(ctx):
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        pair = dist.new_group([0, 1])
        if ctx.rank == 0:
            ctx.record("passed", ctx.check("alone", 0, 1))
        {next_step}
    """
    found = run_job(tmp_path, source, ranks=2, timeout_s=60)
    assert found["status"] == "crashed" and not rows(found, "passed")
    assert "the check 'alone'" in found["reason"] and "on_ranks=[0]" in found["reason"]


def test_ranks_that_wait_for_each_other_in_a_ring_get_an_error(tmp_path):
    source = "def run(ctx):\n    ctx.check('c', 0, 1, on_ranks=[ctx.rank, (ctx.rank + 1) % 3])\n"
    found = run_job(tmp_path, source, ranks=3, timeout_s=60)
    assert "waits at the check 'c'" in found["reason"]


def test_a_rank_that_has_sent_more_messages_is_not_taken_to_be_in_a_collective(tmp_path):
    source = """
    import time, torch, torch.distributed as dist
    def run(ctx):
        x = torch.ones(1)
        dist.monitored_barrier()
        if ctx.rank == 0:
            dist.send(x, 1)
            dist.send(x, 2)
            time.sleep(1.5)
        else:
            dist.recv(x, 0)
        ctx.record("passed", ctx.check("late", ctx.rank == 0, 0))
    """
    found = run_job(tmp_path, source, ranks=3, timeout_s=60)
    assert found["status"] == "failed" and verdicts(found, "passed") == {False}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("ctx.check('c', 0, 0, on_ranks=[0])", "Rank 1 of 2 made the check"),
        (
            "ctx.check('c', 0, 0, on_ranks=[0, 1], shard=ctx.rank)",
            "waits at the check 'c' (shard=1)",
        ),
    ],
)
def test_ranks_that_are_named_wrongly_are_an_error_and_no_hang(tmp_path, call, said):
    found = run_job(tmp_path, f"def run(ctx):\n    {call}\n", ranks=2, timeout_s=60)
    assert said in found["reason"]
