"""Whose work it is: devices other than one CUDA GPU, communication, and shared kernels."""

import json

import pytest
from made_traces import EPOCH, event, launched, write
from studies import torchrig

from torchrig.features.profiler.traces.analysis import kernels
from torchrig.features.profiler.traces.analyze import analyse, analyse_all

HOST, NPU, SUMMARY, NETWORK, OTHER = range(1, 6)
PROCESSES = {NPU: "Ascend Hardware", SUMMARY: "Overlap Analysis", NETWORK: "Communication"}


def on(pid, name, ts, dur, task_type=None, tid=0):
    args = {"Task Type": task_type} if task_type else {}
    return {
        "ph": "X",
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": f"{ts}",
        "dur": dur,
        "args": args,
    }


def ascend(tmp_path, *events, **header):
    names = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for pid, name in (PROCESSES | {OTHER: "AI Core Utilization"}).items()
    ]
    operator = event("aten::mm", 0, 5, "cpu_op") | {"pid": HOST}
    return analyse(write(tmp_path / "trace_view.json", *names, operator, *events, **header))


def test_the_ascend_sample(shared):
    found = analyse(shared / "traces/made_ascend.json")
    assert (found["compute_us"], found["span_us"], found["idle_us"]) == (80, 150, 70)
    assert found["top_kernels"][0]["operator_us"] == {"aten::mm": 80}
    assert (found["device"], found["warnings"]) == ("Ascend NPU", [])
    assert "the NPU is idle 47%" in found["findings"][0]


@pytest.mark.parametrize("task_type", ["AI_VECTOR_CORE", "MIX_AIC", "FFTS_PLUS", "NEW_ONE", None])
def test_an_ascends_compute_is_its_computing_track_whatever_the_task_types(tmp_path, task_type):
    found = ascend(
        tmp_path,
        on(NPU, "MatMul", 10, 30, task_type),
        on(SUMMARY, "Computing", 10, 30),
        on(NPU, "EVENT_WAIT", 0, 500, "EVENT_WAIT", tid=1),
        on(NPU, "MEMCPY_ASYNC", 40, 5, "SDMA_SQE"),
        on(NPU, "hcom_allReduce_1", 30, 40, "HCCL", tid=2),
        on(NETWORK, "hcom_allReduce_1", 30, 40),
        on(NETWORK, "Notify_Wait", 30, 35, tid=1),
        on(SUMMARY, "Communication", 30, 40, tid=1),
        on(SUMMARY, "Free", 70, 900, tid=2),
    )
    keys = ("span_us", "compute_us", "communication_us", "memory_us", "overlap_pct", "warnings")
    assert [found[key] for key in keys] == [60, 30, 40, 5, 25, []]
    assert [(k["name"], k["count"]) for k in found["top_kernels"]] == [
        ("hcom_allReduce_1", 1),
        ("MatMul", 1),
    ]


def test_an_ascend_without_a_summary_is_read_by_its_tasks(tmp_path):
    found = ascend(
        tmp_path,
        on(NPU, "MatMul", 10, 30, "AI_CORE"),
        on(NPU, "NOTIFY_WAIT", 40, 10, "NOTIFY_WAIT"),
        on(NPU, "hcom_allReduce_1", 50, 20, "HCCL"),
    )
    assert (found["compute_us"], found["communication_us"], found["idle_us"]) == (30, 20, 10)


def test_what_an_ascend_did_outside_its_tracks_is_counted(tmp_path):
    found = ascend(
        tmp_path,
        on(NPU, "MatMul", 10, 30, "AI_CORE"),
        on(SUMMARY, "Computing", 10, 30),
        on(NPU, "Odd", 50, 7, "DVPP"),
        on(OTHER, "sample", 0, 9),
    )
    assert found["compute_us"] == 30
    assert [(each["count"], each["time_us"]) for each in found["left_out"]] == [(1, 7), (1, 9)]


def test_an_ascends_short_tasks_keep_their_lengths_at_times_since_the_epoch(tmp_path):
    starts = [f"{EPOCH + 10 * index}.5" for index in range(20)]
    tasks = [on(NPU, "Add", start, 1.3, "AI_CORE") for start in starts]
    track = [on(SUMMARY, "Computing", start, 1.3) for start in starts]
    assert ascend(tmp_path, *tasks, *track)["compute_us"] == pytest.approx(26)


def test_an_ascend_with_only_a_summary_is_not_absent(tmp_path):
    assert ascend(tmp_path, on(SUMMARY, "Computing", 10, 80))["compute_us"] == 80


def test_a_fused_task_within_the_computing_track_is_compute(tmp_path):
    task = on(NPU, "aclnnMatmulAllReduce", 10, 30, "MIX_AIC")
    found = ascend(tmp_path, task, on(SUMMARY, "Computing", 10, 30))
    assert (found["top_kernels"][0]["kind"], found["communication_us"]) == ("compute", 0)


def test_each_of_two_ascends_gets_the_summary_that_fits_its_tasks(tmp_path):
    names = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": PROCESSES[like]}}
        for pid, like in ((6, NPU), (7, SUMMARY))
    ]
    first = [on(NPU, "a", 10, 30, "AI_CORE"), on(7, "Computing", 10, 30)]
    second = [on(6, "b", 100, 70, "AI_CORE"), on(SUMMARY, "Computing", 100, 70)]
    found = ascend(tmp_path, *names, *first, *second)
    assert [device["compute_us"] for device in found["devices"]] == [30, 70]


def test_an_ascend_jobs_ranks_are_told_apart(tmp_path):
    for rank in range(2):
        (folder := tmp_path / f"host_{rank}_ascend_pt/ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        (folder.parent / f"profiler_info_{rank}.json").write_text("{}")
        talk = on(NETWORK, f"hcom_allReduce__7_{rank}_1", 50 + 40 * rank, 50 - 40 * rank)
        ascend(folder, on(NPU, "MatMul", 10, 30 + 40 * rank, "AI_CORE"), talk)
    said = torchrig("trace", tmp_path)
    assert "host_1_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json (rank 1" in said
    assert "Rank 1 is late most often" in said


def test_an_ascend_keeps_the_rank_that_its_header_gives(tmp_path):
    task = on(NPU, "MatMul", 10, 30, "AI_CORE")
    assert ascend(tmp_path, task, distributedInfo={"rank": 3})["rank"] == 3


def test_begin_and_end_events_are_counted(tmp_path):
    halves = [event("gemm", ts, None) | {"ph": ph} for ph, ts in (("B", 10), ("E", 510))]
    found = analyse(write(tmp_path / "t.json", event("aten::mm", 0, 5, "cpu_op"), *halves))
    assert [(each["count"], each["time_us"]) for each in found["left_out"]] == [(1, 500)]


def test_an_ascends_shapes_are_text(tmp_path):
    shapes = {"Input Dims": "64,32;\r\n32,16", "Input type": "c10::BFloat16;\r\nc10::BFloat16"}
    flow = {"cat": "async_npu", "name": "torch_to_npu", "id": 1}
    found = ascend(
        tmp_path,
        event("aten::mm", 10, 5, "cpu_op", **shapes) | {"pid": HOST},
        flow | {"ph": "s", "pid": HOST, "tid": 7, "ts": "10"},
        flow | {"ph": "f", "pid": NPU, "tid": 0, "ts": "20"},
        on(NPU, "MatMul", 20, 4, "AI_CORE"),
    )
    (line,) = found["products"]
    assert [line[key] for key in ("m", "n", "k", "dtype", "kernel_us")] == [
        64,
        16,
        32,
        "bfloat16",
        4,
    ]


def test_mtia_agrees_with_hta(shared):
    found = analyse(shared / "traces/mtia_rank0.json.gz")
    # HTA's span starts at the third event, 7,489 us in. It rounds each of the 25,814 events.
    assert found["span_us"] - 7489 == pytest.approx(13_328_347, abs=2)
    assert found["idle_us"] == pytest.approx(5_648_827, abs=25_814)
    assert found["memory_us"] > 0 and not found["warnings"]


def test_cupti_ranges_are_kernels_whose_times_support_no_finding(shared):
    found = analyse(file := shared / "traces/cupti_ranges.json.gz")
    assert found["compute_us"] > 0 and found["top_kernels"]
    (finding,) = found["findings"]
    assert "their times are not" in finding
    assert "no real times" in analyse_all([file], against=[file])["errors"][0]


@pytest.mark.parametrize("category", ["tpu_op", ""])
def test_an_unknown_kind_is_counted_and_no_device_is_called_absent(tmp_path, category):
    unknown = [event("fused", at, 1500, category) | {"pid": 9} for at in (0, 2000)]
    found = analyse(write(tmp_path / "t.json", event("aten::mm", 0, 5, "cpu_op"), *unknown))
    (warning,) = found["warnings"]
    assert warning.startswith("2 x event of an unknown kind") and "3 ms" in warning
    assert "no GPU work" not in str(found["findings"])
    assert [operator["name"] for operator in found["operators"]] == ["aten::mm"]


def test_launches_without_kernels_do_not_mean_that_there_is_no_gpu(tmp_path):
    operator, launch, _ = launched("aten::mm", 0, [("gemm", 5, 5)])
    (finding,) = analyse(write(tmp_path / "t.json", operator, launch))["findings"]
    assert "does not hold" in finding


def test_two_gpus_that_take_turns_are_each_half_idle(shared):
    found = analyse(shared / "traces/made_two_gpus.json")
    assert (found["span_us"], found["idle_us"], found["compute_us"]) == (20_000, 0, 20_000)
    assert [device["compute_us"] for device in found["devices"]] == [10_000, 10_000]
    for device in found["devices"]:
        assert device["idle_us"] == device["span_us"] - 10_000 > 7000
        assert f"Device {device['device']}: {device['findings'][0]}" in found["findings"]
    assert "idle 0%" not in str(found["findings"])


def test_a_gpu_that_works_briefly_is_not_called_busy_throughout(tmp_path):
    second = event("gemm", 100, 100, device=1)
    found = analyse(write(tmp_path / "t.json", event("gemm", 0, 100, device=0), second))
    for device in found["devices"]:
        assert "50% of the file's span" in device["findings"][0]


@pytest.mark.parametrize(
    "name",
    [
        "void dpsk::ep::internode::dispatch<false, 8, false, 7, 8>(int4*, float*, long*)",
        "void deep_ep::intranode::combine<__nv_bfloat16, 8, 768>(__nv_bfloat16*, float*)",
        "void deep_ep::internode_ll::dispatch<true, 3, 10, 7168>(void*, float*)",
        "void (anonymous namespace)::combineKernel<__nv_bfloat16, 32u, true, true>(int*)",
        "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
        "_ZN7deep_ep9intranode8dispatchILi8EEEvP4int4",
        "void c10d::symmetric_memory::barrier_kernel(unsigned int**, int)",
        "nvshmemi_proxy_rma_entrypoint(void*, void*)",
        "void mori::moe::EpDispatchIntraNodeKernel<hip_bfloat16>(Args)",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<__half, 8>(Params)",
        "void userbuffers_fp16_sum_inplace_gpu_rr_rs<8>(int, int)",
    ],
)
def test_communication_outside_nccl(name):
    assert kernels.is_collective(name)


@pytest.mark.parametrize(
    "name",
    [
        "void flash::flash_fwd_splitkv_combine_kernel<Traits, 4>(Params)",
        "void grouped_gemm<deep_ep::internode::Config>(nvshmem_team_t)",
        "void at::native::_scatter_gather_elementwise_kernel<128, 4>(int)",
        "small_reduce_kernel",
        "triton_poi_fused_all_gather_into_tensor_mul_3",
        "void vllm::moe::moe_align_block_size_kernel<int>(int*)",
    ],
)
def test_compute_with_a_name_like_communications(name):
    assert not kernels.is_collective(name)


def test_a_user_adds_a_pattern(tmp_path):
    file = write(tmp_path / "t.json", event("gemm", 0, 5), event("void lab::ring(int)", 5, 7))
    (found,) = json.loads(torchrig("trace", file, "--json", "--communication", "lab::"))["traces"]
    assert (found["compute_us"], found["communication_us"]) == (5, 7)
    assert "not a regular expression" in torchrig("trace", file, "--communication", "(", status=2)


def test_a_shared_kernel_goes_to_its_operators_by_time(tmp_path):
    events = launched("c10d::allreduce_", 0, [("rccl_main_kernel", 10, 71_000)])
    for at in (100_000, 100_100, 100_200):
        events += launched("c10d::broadcast_", at, [("rccl_main_kernel", at + 10, 21)])
    found = analyse(write(tmp_path / "t.json", *events))
    (kernel,) = found["top_kernels"]
    assert kernel["operator_us"] == {"c10d::allreduce_": 71_000, "c10d::broadcast_": 63}
    assert "launched by c10d::allreduce_ (100%)" in found["findings"][-1]
