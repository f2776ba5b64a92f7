"""One verdict for the ranks that make a check, whichever those are."""

import pytest
from jobs import rows, run_job, run_ok, value


def verdicts(found, metric):
    return {row["value"] for row in rows(found, metric)}


@pytest.mark.parametrize("check", ["ctx.check", "partial(ranks.check, ctx)"])
@pytest.mark.parametrize("bad_rank", [0, 2])
def test_a_nan_on_any_rank_fails_on_all_and_nothing_hangs(tmp_path, check, bad_rank):
    source = f"""
    from functools import partial
    import torch
    from torchrig.checks.tensor_error import worst_error
    from torchrig.features.parallel import ranks
    def run(ctx):
        expected = {{"a": torch.ones(2), "b": torch.ones(2)}}
        actual = expected | {{"b": torch.ones(2) * (torch.nan if ctx.rank == {bad_rank} else 1)}}
        passed = {check}("close", worst_error(actual, expected), 0.1)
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
        delays = {"sleep": lambda: time.sleep(1.5), "compute": lambda: x @ x @ x @ x}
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
                ctx.record("passed", ctx.check("alone", 0, 1, before=name), before=name)
            step()
    """
    found = run_ok(tmp_path, source, ranks=2, timeout_s=50)
    assert len(found["checks"]) == 8 and verdicts(found, "passed") == {True}


def test_checks_of_one_rank_do_not_split_the_verdict_of_a_shared_one(tmp_path):
    source = """
    def run(ctx):
        for turn in range(6):
            if ctx.rank == turn % 2:
                ctx.check("before", 0, 1, turn=turn)
                ctx.check("before too", 0, 1, turn=turn)
            ctx.record("passed", ctx.check("shared", ctx.rank == turn // 3, 0), turn=turn)
            if ctx.rank == 0:
                ctx.check("after", 0, 1, turn=turn)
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
        if ctx.check("own", ctx.rank, 0, shard=ctx.rank):
            ctx.measure({"a": lambda: None})
    """
    found = run_job(tmp_path, source, ranks=2, timeout_s=60)
    assert "Rank 1 ended without this ctx.measure" in found["reason"]


def test_a_check_that_names_its_ranks_waits_for_exactly_those(tmp_path):
    source = """
    import time, torch.distributed as dist
    from torchrig.worker import rendezvous
    def run(ctx):
        rendezvous.IDLE_WAIT_S = rendezvous.LONGEST_WAIT_S = 0 if ctx.rank == 0 else 1e9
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


def test_a_rank_that_comes_too_late_gets_the_same_answer_and_still_fails_the_run(tmp_path):
    source = """
    import torch, torch.distributed as dist
    from torchrig.worker import rendezvous
    def run(ctx):
        rendezvous.IDLE_WAIT_S = 0.1
        if ctx.rank == 1:
            dist.recv(torch.ones(1), 0)
        ctx.record("passed", ctx.check("late", ctx.rank, 0))
        if ctx.rank == 0:
            dist.send(torch.ones(1), 1)
    """
    found = run_job(tmp_path, source, ranks=2, timeout_s=60)
    assert len(rows(found, "passed")) == 1 and found["status"] == "failed"
    assert "List its ranks in `on_ranks`" in found["findings"][0]["text"]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("ctx.check('c', 0, 0, on_ranks=[0])", "Rank 1 of 2 made the check"),
        ("ctx.check('c', 0, 0, on_ranks=[0, 1], shard=ctx.rank)", "or waits elsewhere"),
    ],
)
def test_ranks_that_are_named_wrongly_are_an_error_and_no_hang(tmp_path, call, said):
    found = run_job(tmp_path, f"def run(ctx):\n    {call}\n", ranks=2, timeout_s=60)
    assert said in found["reason"]
