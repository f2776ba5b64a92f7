"""The parallel experiments on real ranks, against theory that is worked out again here."""

import pytest
from jobs import caught, omitted, rows, run_job, run_ok, value

from torchrig.core.errors import RigError
from torchrig.features.parallel import collectives
from torchrig.features.parallel.pipeline import stages, timeline
from torchrig.features.parallel.pipeline.timeline import Task
from torchrig.features.parallel.tensor import plans
from torchrig.models import catalog

MLP_BYTES = 4 * (784 * 256 + 256 + 256 * 10 + 10)


def sent(found, strategy):
    table = found["tables"]["Collectives in one step, on rank 0"]
    return {r["collective"]: (r["count"], r["bytes"]) for r in table if r["strategy"] == strategy}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return run_ok(
        tmp_path_factory.mktemp("data"), "data_parallel", ranks=4, params={"model": ["mlp"]}
    )


@pytest.mark.slow
def test_data_parallel_state_follows_the_zero_formulas(data):
    def state(strategy, ranks):
        return sum(r["value"] for r in rows(data, "state_per_rank", strategy=strategy, ranks=ranks))

    for n in (2, 4):
        assert state("ddp", n) == 4 * MLP_BYTES
        assert state("zero1", n) == (2 + 2 / n) * MLP_BYTES
        assert state("fsdp2", n) == pytest.approx(4 / n * MLP_BYTES, rel=0.002)  # 10 rows pad to 12
        for strategy in ("ddp", "zero1", "fsdp2"):
            assert value(data, "peak_memory", strategy=strategy, ranks=n) >= state(strategy, n)


def test_data_parallel_traffic_controls_and_learning(data):
    assert value(data, "communicated", strategy="ddp_accumulate", ranks=2) == MLP_BYTES
    assert value(data, "communicated", strategy="ddp_fp16_gradients", ranks=2) == MLP_BYTES / 2
    assert caught(data) == {"missing all-reduce", "gradients summed, not averaged"}
    curves = {
        n: [
            r["loss"]
            for r in data["tables"]["Loss curve"]
            if (r["ranks"], r["precision"]) == (n, "float32")
        ]
        for n in (1, 4)
    }
    assert curves[4] == pytest.approx(curves[1], rel=1e-3)
    (half,) = [
        r
        for r in data["tables"]["Ranks in the training run"]
        if r["rank"] == 3 and "autocast" in r["precision"]
    ]
    assert (half["shard"], half["outputs"], half["loss"], half["labels"]) == (
        "16 x 784",
        "bfloat16",
        "float32",
        "int64",
    )


def test_no_scaling_is_claimed_with_more_ranks_than_cores(data):
    assert "would share 2 cores" in omitted(data)["scaling at 4 ranks"]
    assert {row["labels"]["ranks"] for row in rows(data, "scaling_efficiency")} == {2}
    assert all("against" in row["resources"] for row in rows(data, "speedup"))


def test_an_uneven_batch_is_refused(tmp_path):
    found = run_job(tmp_path, "data_parallel", ranks=2, params={"batch": 7})
    assert "Set `batch` to a multiple of 4" in found["reason"] and not found["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_pipelines_match_one_device(tmp_path, ranks):
    found = run_ok(
        tmp_path, "model_parallel", ranks=ranks, threads=ranks, params={"model": ["resnet_small"]}
    )
    assert caught(found) == {"dropped micro-batch"}
    checked = {c["labels"]["strategy"] for c in found["checks"] if c["name"] == "gradients match"}
    assert checked >= {"split", "gpipe", "1f1b"}
    assert (
        "interleaved" in checked
        if ranks == 2
        else "8 stages" in omitted(found)["interleaved for resnet_small"]
    )
    assert value(found, "ideal_bubble", strategy="1f1b") == pytest.approx(
        100 * (ranks - 1) / (ranks + 3)
    )
    assert rows(found, "time", strategy="single device, micro-batched", micro_batches=4)
    placed = sum(r["parameters"] for r in found["tables"]["Placement"] if r["strategy"] == "1f1b")
    assert (
        placed
        == found["tables"]["Models"][0]["parameters"]
        == sum(r["parameters"] for r in found["tables"]["Layers"])
    )


@pytest.mark.parametrize(("p", "m"), [(2, 1), (2, 4), (4, 8)])
def test_the_simulation_of_equal_stages_gives_gpipes_bubble(p, m):
    orders = [
        [Task(kind, stage, i) for kind in ("forward", "backward") for i in range(m)]
        for stage in range(p)
    ]
    seconds = [{task: 1.0 + (task.kind == "backward") for task in order} for order in orders]
    assert timeline.bubble(timeline.simulate(orders, seconds)) == pytest.approx(
        (p - 1) / (m + p - 1)
    )


def test_cuts_are_balanced_and_a_wrong_one_is_named():
    splitter = stages.Splitter(catalog.load("resnet_small"))
    places = sorted(set(splitter.cuts.values()))
    times = [1.0] * (len(places) + 1)
    times[0] = len(places)
    assert [splitter.name_of(at) for at in splitter.balanced(times, 2)] == ["conv1"]
    with pytest.raises(RigError, match="no weights"):
        splitter.positions(["layer4", "avgpool"])
    with pytest.raises(RigError, match="Did you mean 'layer2'"):
        splitter.positions(["layer_2"])


def test_a_model_that_cannot_be_split_is_skipped_with_the_reason(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x if x.sum() > 0 else -x)\n"
        "def build():\n"
        "    return Net(4, 4), torch.randn(8, 4)\n"
    )
    found = run_job(tmp_path, "model_parallel", ranks=2, params={"model": ["net.py:build"]})
    assert found["status"] == "skipped" and "cannot be split" in found["reason"]


@pytest.mark.slow
def test_tensor_parallel_matches_dense_and_megatrons_count(tmp_path):
    source = """
    import torch
    from torchrig.core import locations
    from torchrig.core.sources import load_file
    def run(ctx):
        adam = torch.optim.Adam  # as on CUDA, whose default cannot mix DTensor and plain weights
        torch.optim.Adam = lambda *args, **options: adam(*args, foreach=True, **options)
        load_file(locations.EXPERIMENTS / "tensor_parallel.py").run(ctx, model="transformer_small")
    """
    found = run_ok(tmp_path, source, ranks=4)
    assert caught(found) == {
        "missing all-reduce",
        "bias added on every rank",
        "split on the wrong axis",
        "missing all-reduce after a row layer",  # of the strategy `mesh`
    }
    activation = 4 * 2 * 8 * 64
    assert sent(found, "own") == sent(found, "dtensor") == {"all_reduce": (4, 4 * activation)}
    assert (
        sent(found, "sequence")["all_gather"]
        == sent(found, "sequence")["reduce_scatter"]
        == (4, 4 * activation)
    )
    double = [
        c
        for c in found["checks"]
        if c["labels"].get("dtype") == "float64" and c["labels"].get("strategy") == "mesh"
    ]
    assert len(double) == 4 and max(check["error"] for check in double) < 1e-11


@pytest.mark.parametrize(
    ("plan", "ranks", "said"),
    [
        ({"atention.qkv": "column"}, 2, "matches no module. Did you mean 'attention.qkv'"),
        (plans.BLOCK_PLAN, 3, "4 heads do not divide by 3"),
    ],
)
def test_a_wrong_plan_is_an_error(plan, ranks, said):
    with pytest.raises(RigError, match=said):
        plans.resolve(plan, catalog.load("transformer_small").module, ranks)


@pytest.mark.slow
def test_bus_bandwidth_is_that_of_nccl_tests(tmp_path):
    found = run_ok(tmp_path, "collectives", ranks=4, threads=4, params={"sizes": [1000, 65536]})
    for operation, factor in {
        "all_reduce": 1.5,
        "all_gather": 0.75,
        "reduce_scatter": 0.75,
        "broadcast": 1,
        "send_receive": 1,
        "all_to_all": 0.75,
    }.items():
        labels = {"operation": operation, "ranks": 4, "bytes": 65536}
        assert value(found, "bus_bandwidth", **labels) == pytest.approx(
            factor * 65536 / value(found, "time", **labels) / 1e9, rel=1e-5
        )


def test_the_fit_recovers_a_known_line():
    sizes = [2**10, 2**16, 2**24]
    assert collectives.fit(sizes, [3e-5 + size / 2e9 for size in sizes]) == pytest.approx(
        (3e-5, 1 / 2e9)
    )
