"""A job is not `ok` if the model that it is about was left out."""

from contextlib import nullcontext

import pytest
import torch
from jobs import run_job

from torchrig.core.record import ONLY_BASELINE, blank
from torchrig.worker.context import Context, Skipped
from torchrig.worker.merge import merge_devices
from torchrig.worker.unmeasured import skip_unless_measured

# Its batch is a graph, which has no dimension of samples to split.
GRAPH = """
import torch

class Graph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, nodes, edges):
        return self.layer(nodes).index_add(0, edges[0], nodes[edges[1]]).square().mean()

def build():
    return Graph(), (torch.randn(7, 4), torch.randint(7, (2, 12)))
"""


@pytest.mark.parametrize(
    ("reasons", "is_skipped", "alarms"),
    [
        ({"mlp": None, "mine": None}, False, 0),
        ({"mlp": None, "mine": "is fixed"}, True, 0),
        ({"mlp": "is fixed"}, True, 0),
        ({"mlp": "is fixed", "mine": None}, False, 1),
        ({"ours": "is fixed", "mine": None}, False, 1),
    ],
)
def test_a_built_in_model_does_not_stand_in_for_the_users(tmp_path, reasons, is_skipped, alarms):
    ctx = Context(torch.device("cpu"), tmp_path)
    with pytest.raises(Skipped, match="is fixed") if is_skipped else nullcontext():
        skip_unless_measured(ctx, reasons)
    assert sum(finding["alarm"] for finding in ctx.partial_record["findings"]) == alarms


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "ranks", "params"),
    [("data_parallel", 2, {}), ("hardware", 1, {"parts": ["batch"]})],
)
def test_a_model_whose_batch_is_fixed_skips_the_job(tmp_path, experiment, ranks, params):
    (tmp_path / "graph.py").write_text(GRAPH)
    params = params | {"model": [f"{tmp_path}/graph.py:build"]}
    job = run_job(tmp_path, experiment, ranks=ranks, params=params)
    assert job["status"] == "skipped" and "graph.py:build" in job["reason"]
    assert not job["rows"]


@pytest.mark.parametrize(("reason", "status"), [(ONLY_BASELINE, "skipped"), ("it is slow", "ok")])
def test_one_gpus_baseline_does_not_stand_in_for_the_skipped_ranks(reason, status):
    on_gpu = blank("job") | {"omitted": [{"what": "a part", "reason": reason}]}
    on_cpu_ranks = blank("job", "skipped", "mine cannot be split.")
    assert merge_devices({"cuda": on_gpu, "cpu": on_cpu_ranks})["status"] == status
