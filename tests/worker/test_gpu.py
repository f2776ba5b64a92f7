"""What only a real GPU can show: `pytest -m gpu`."""

import pytest
import torch
from jobs import rows, run_ok, value

import torchrig
from benchmarks import faults
from benchmarks.subjects import SUBJECTS
from torchrig import devices, locations
from torchrig.signature import read_signature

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


def test_a_time_agrees_with_device_events():
    x = torch.randn(4096, 4096, device=CUDA)
    measured = torchrig.measure({"mm": lambda: x @ x})["mm"].value
    start, end = devices.event(CUDA), devices.event(CUDA)
    start.record()
    for _ in range(20):
        x @ x
    end.record()
    end.synchronize()
    assert 0.5 < measured / (start.elapsed_time(end) / 20e3) < 2  # unsynchronised, it would be 0.01


def test_tf32_is_used_only_where_it_is_named(tmp_path):
    if "tf32" not in devices.native_dtypes(CUDA):
        pytest.skip("this GPU has no TF32")
    found = run_ok(
        tmp_path,
        "precision",
        device="cuda",
        params={"sizes": [1024], "dtypes": ["tf32", "float32"]},
    )
    assert (
        value(found, "relative_error", dtype="float32")
        < 1e-5
        < value(found, "relative_error", dtype="tf32")
    )
    assert rows(found, "time")[0]["device_state"]["sm_mhz"] > 0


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
