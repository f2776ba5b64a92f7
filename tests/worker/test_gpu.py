"""What only a real GPU can show: `pytest -m gpu`."""

import pytest
import torch
from jobs import rows, run_ok, value

import torchrig
from benchmarks import faults
from benchmarks.subjects import SUBJECTS
from torchrig.core import locations
from torchrig.core.signature import read_signature
from torchrig.features.profiler.memory.analyze import analyse
from torchrig.hardware import devices

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
]
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", locations.EXPERIMENT_NAMES)
def test_each_experiment_passes_its_checks(tmp_path, name):
    ranks = read_signature(locations.builtin_experiments()[name]).ranks
    part = run_ok(tmp_path, name, device="cuda", ranks=ranks)["environment"]["parts"][0]
    assert part["ranks"][0]["device"] == "cuda:0"
    assert {rank["backend"] for rank in part["ranks"]} == {"nccl"}


def test_the_self_tests_checks_pass(tmp_path):
    source = "from torchrig import self_test\ndef run(ctx):\n    self_test.run(ctx)\n"
    found = run_ok(tmp_path, source, device="cuda")
    assert len(rows(found, "time_over_plain_script")) == 2


def test_a_row_has_the_clocks_under_load_and_says_where_tf32_was_on(tmp_path):
    params = {"model": ["resnet_small"]}
    (row,) = rows(run_ok(tmp_path, "training", device="cuda", params=params), "time")
    assert row["device_state"]["sm_mhz"] > 0
    assert row.get("tf32") == ("convolutions" if "tf32" in devices.native_dtypes(CUDA) else None)


def test_cpu_ranks_do_not_open_the_gpu(tmp_path):
    source = """
    import torch
    from torchrig.models import catalog, training
    def run(ctx):
        training.Trainer([catalog.load("mlp").copy(ctx.device)], ctx.device).step()
        ctx.record("opened", int(torch.cuda.is_initialized()))
    """
    found = run_ok(tmp_path, source, device="cuda", ranks=torch.cuda.device_count() + 1)
    assert [value(found, "opened", device=kind) for kind in ("cuda", "cpu")] == [1, 0]


@pytest.mark.parametrize("autocast", [None, torch.float16])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_the_compare_is_quiet_on_a_healthy_model_and_names_a_fault(subject, autocast):
    case = faults.plant(subject, "output 1% too large", 0)
    with devices.switches(tf32_matmul=False, tf32_conv=False):
        assert torchrig.compare(case.reference, None, case.inputs, CUDA, autocast).culprits == []
        assert torchrig.compare(
            case.reference, case.candidate, case.inputs, CUDA, autocast
        ).culprits == [case.site]


def test_the_largest_batch_is_found_within_the_real_memory(tmp_path):
    params = {
        "model": ["resnet18"],
        "parts": ["batch"],
        "input_shape": [3, 224, 224],
        "max_batch": 65536,
    }
    found = run_ok(tmp_path, "hardware", device="cuda", params=params)
    peak = value(found, "peak_memory", batch=value(found, "largest_batch", limit="memory"))
    assert 0.5 < peak / value(found, "memory_budget") <= 1


def test_the_profilers_snapshot_has_the_steps_and_their_peak(tmp_path):
    params = {"model": ["llama_small"], "modes": ["training"]}
    found = run_ok(tmp_path, "profiler", device="cuda", params=params)
    (file,) = tmp_path.rglob("memory-training*.pickle")
    (own,) = analyse(file)["devices"]
    assert own["steps"] >= 4 and not own["leaks"]
    assert own["peak_requested_bytes"] >= 0.9 * value(found, "peak_memory")
    assert {"weights", "optimizer"} <= own["peak_by_kind"].keys()
