"""FLOP/s by shape, against TraceLens, torch's own counter and the datasheet."""

import pytest
import torch
from made_traces import launched, on_gpu, write
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torchrig.features.profiler.traces.analyze import analyse

H100 = on_gpu("NVIDIA H100 80GB HBM3")


def profiled(file, step):
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    profile.export_chrome_trace(str(file))
    return analyse(file)


def total_flops(lines):
    return sum(line["calls"] * line["flops"] for line in lines)


def test_products_match_tracelens(shared):
    found = analyse(shared / "traces/h100_bert.json.gz")
    lines = [line for line in found["products"] if line["operator"] == "aten::addmm"]
    assert [tuple(line[key] for key in ("m", "n", "k", "calls")) for line in lines] == [
        (141, 512, 512, 17),
        (141, 30522, 512, 1),
        (141, 512, 2048, 4),
        (141, 2048, 512, 4),
    ]
    times = [line["kernel_us"] for line in lines]
    assert times == pytest.approx([98.718, 41.280, 33.089, 24.511], abs=0.001)
    assert lines[1]["tflops"] == pytest.approx(2 * 141 * 30522 * 512 / 41.280e6)
    assert {(line["dtype"], line["batch"]) for line in lines} == {("bfloat16", 1)}
    assert "pad 30522 to a multiple of 8" in found["findings"][-1]


def test_a_real_steps_flops_are_those_of_torchs_counter(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, 3, dilation=2),
        nn.ConvTranspose2d(8, 4, 3, stride=2),
        nn.Linear(9, 5),
    )

    def step():
        y = model(torch.ones(2, 3, 16, 16))
        (y @ y.mT).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    found = profiled(tmp_path / "t.json", step)
    assert total_flops(found["products"] + found["convolutions"]) == counter.get_total_flops()
    first = next(
        line
        for line in found["convolutions"]
        if line["operator"] == "aten::convolution" and line["input"] == [2, 3, 16, 16]
    )
    assert first["bytes"] == 4 * (2 * 3 * 16 * 16 + 8 * 3 * 3 * 3 + 2 * 8 * 8 * 8)


@pytest.mark.parametrize("causal", [False, True])
def test_causal_attention_counts_half(tmp_path, causal):
    q = torch.ones(2, 4, 32, 16, requires_grad=True)
    attend = nn.functional.scaled_dot_product_attention
    found = profiled(
        tmp_path / "t.json", lambda: attend(q, q, q, is_causal=causal).sum().backward()
    )
    forward = 2 * 2 * (2 * 4 * 32 * 32 * 16) // (2 if causal else 1)
    assert sorted(line["flops"] for line in found["attention"]) == [forward, 2 * forward]


def test_an_old_trace_without_strides_gives_resnet50s_published_flops(shared):
    found = analyse(shared / "traces/v100_resnet50_2021.json.gz")
    forward = [line for line in found["convolutions"] if line["operator"] == "aten::convolution"]
    per_image = total_flops(forward) / len(found["steps"]) / 32
    assert per_image + 2 * 2048 * 1000 == pytest.approx(8.178e9, rel=0.001)
    assert any("too little to count FLOPs" in text for text in found["findings"])
    assert any("no datasheet" in text for text in found["findings"])


def test_products_of_every_form_are_counted(tmp_path):
    a, b, vector = torch.ones(6, 5), torch.ones(5, 4), torch.ones(5)

    def step():
        torch.zeros(6, 4).addmm_(a, b)
        torch.addbmm(torch.zeros(6, 4), a.expand(3, 6, 5), b.expand(3, 5, 4))
        a @ vector

    found = profiled(tmp_path / "t.json", step)
    assert total_flops(found["products"]) == 2 * 6 * 5 * (4 + 3 * 4 + 1)


def test_each_model_of_gpu_has_its_own_rate_and_roof(tmp_path):
    events = []
    for device, time_us in enumerate((200, 600)):
        *host, kernel = launched("aten::mm", 10 * device, [("gemm", 50, time_us)], [[4096] * 2] * 2)
        events += [*host, kernel | {"pid": device}]
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "Unused"]
    listed = [{"id": index, "name": name} for index, name in enumerate(names)]
    found = analyse(write(tmp_path / "t.json", *events, deviceProperties=listed))
    assert [(e["kernel_us"], e["peak_tflops"]) for e in found["products"]] == [
        (600, 312),
        (200, 989.4),
    ]
    assert "Unused" not in found["device"]


def test_a_rate_above_the_roof_is_pointed_out(tmp_path):
    events = launched("aten::mm", 0, [("gemm", 10, 5)], [[4096] * 2] * 2)
    found = analyse(write(tmp_path / "t.json", *events, **H100))
    assert found["findings"][-1].startswith("Above the roofline")


def test_no_shape_of_a_public_trace_stands_above_its_roof(shared):
    found = analyse(shared / "traces/h100_bert.json.gz")
    lines = found["products"] + found["attention"]
    assert found["attention"] and all(0 < line["roof_us"] < line["kernel_us"] for line in lines)


def test_findings_rank_shapes_by_the_time_lost_and_not_by_their_time(tmp_path):
    events = [
        *launched("aten::mm", 0, [("gemm", 10, 1200)], [[8192, 8192], [8192, 8192]]),
        *launched("aten::mm", 2000, [("gemm", 2010, 500)], [[1, 4096], [4096, 4099]]),
    ]
    found = analyse(write(tmp_path / "t.json", *events, **H100))
    square, thin = found["products"]
    assert square["roof_us"] == pytest.approx(2 * 8192**3 / 989.4e6)
    assert thin["roof_us"] == pytest.approx(2 * (4096 + 4096 * 4099 + 4099) / 3.35e6)
    roofline, unaligned = found["findings"][-2:]
    assert roofline.startswith("Furthest under the roofline: mm (M 1, N 4099, K 4096) loses 490 µs")
    assert "pad 4099 to a multiple of 8" in unaligned and "8192" not in unaligned


@pytest.mark.parametrize(
    ("kernel", "time_us", "peak"),
    [("sgemm", 3000, 67), ("sm90_xmma_gemm_f32f32_tf32f32", 3000, 494.7), ("nvjet", 400, 494.7)],
)
def test_float32_is_held_against_the_tf32_peak_where_it_ran_so(tmp_path, kernel, time_us, peak):
    events = launched("aten::mm", 0, [(kernel, 10, time_us)], [[4096] * 2] * 2, "float")
    (line,) = analyse(write(tmp_path / "t.json", *events, **H100))["products"]
    assert line["peak_tflops"] == pytest.approx(peak)


@pytest.mark.parametrize("shapes", [[[], []], [["a", 2], [2, 2]], "text", [[2, 2]], [None, 1]])
def test_shapes_that_make_no_sense_cost_only_their_line(tmp_path, shapes):
    events = [
        each
        for at, operator in enumerate(
            ("aten::mm", "aten::convolution", "aten::_scaled_dot_product")
        )
        for each in launched(operator, 100 * at, [("gemm", 100 * at + 10, 5)], shapes)
    ]
    found = analyse(write(tmp_path / "t.json", *events, **H100))
    assert found["compute_us"] == 15 and found["products"] == []
