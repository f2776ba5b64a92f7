import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_traces import EPOCH, event, text_of
from studies import torchrig

from torchrig.features.profiler.traces.analysis import kernels
from torchrig.features.profiler.traces.analyze import analyse, analyse_all
from torchrig.features.profiler.traces.readers import chrome_json, trace_files
from torchrig.features.profiler.traces.readers.trace_files import TraceError


@pytest.fixture
def read(tmp_path):
    def analysed(text, name="t.json"):
        (tmp_path / name).write_bytes(
            text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
        )
        return analyse(tmp_path / name)

    return analysed


def test_every_public_trace_gives_the_expected_figures(shared):
    found = json.loads(torchrig("trace", shared / "traces", "--json"))
    by_name = {each["file"]: each for each in found["traces"]}
    for name, expected in json.loads((shared / "traces/expected.json").read_text()).items():
        top = expected.pop("top_kernels")
        assert {key: by_name[name][key] for key in expected} == pytest.approx(expected, abs=0.01), (
            name
        )
        for ours, theirs in zip(by_name[name]["top_kernels"][: len(top)], top, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=0.01)
    assert not [each["warnings"] for each in found["traces"] if each["warnings"]]
    assert by_name["h100_bert.json.gz"]["findings"][0].startswith(
        "Launch-bound: the GPU is idle 92% of the span"
    )
    assert [each["file"] for each in found["slowest_ranks"]] == ["nccl128_rank1.json.gz"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    work=st.lists(
        st.tuples(
            st.sampled_from(["gemm", "ncclKernel", "copy"]), st.integers(1, 60), st.integers(1, 20)
        ),
        min_size=1,
        max_size=25,
    ),
    decoy=st.sampled_from(['"},{"', "]}", "é\\", '}, {"traceEvents": [']),
    indent=st.sampled_from([None, 0, 2]),
    piece=st.integers(1, 400),
    packed=st.booleans(),
)
def test_figures_equal_a_count_of_microseconds_however_the_file_is_cut(
    tmp_path_factory, work, decoy, indent, piece, packed
):
    events = [
        event(
            name,
            EPOCH + at,
            n,
            "gpu_memcpy" if name == "copy" else "kernel",
            i,
            text=decoy,
            nested=[{}, {"a": 1}],
        )
        for i, (name, at, n) in enumerate(work)
    ]
    document = {
        "note": decoy,
        "number": 12345.5,
        "traceEvents": events,
        "distributedInfo": {"rank": 3},
    }
    data = json.dumps(document, indent=indent, sort_keys=packed, ensure_ascii=False).encode()
    (file := tmp_path_factory.mktemp("cut") / "t").write_bytes(
        gzip.compress(data) if packed else data
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_files, "PIECE_BYTES", piece + 2)
        found = analyse(file)
    compute, talk, copies = (
        {t for name, at, n in work if name == kind for t in range(at, at + n)}
        for kind in ("gemm", "ncclKernel", "copy")
    )
    busy = compute | talk | copies
    assert (found["rank"], found["events"], found["warnings"]) == (3, len(work), [])
    assert (found["compute_us"], found["communication_us"], found["memory_us"]) == (
        len(compute),
        len(talk),
        len(copies),
    )
    assert found["span_us"] - found["idle_us"] == len(busy) and found["span_us"] == max(
        busy
    ) + 1 - min(busy)
    assert found["overlap_pct"] == (
        pytest.approx(100 * len(compute & talk) / len(talk)) if talk else None
    )


@pytest.mark.parametrize(
    ("raw", "name", "warned"),
    [
        ("C:\\Users\\me\\x.py", "C:\\Users\\me\\x.py", "mended"),
        ('say "hi", twice', 'say "hi", twice', "mended"),
        ("two\nlines", "two\nlines", None),
        ("bad\udcffbyte", "bad?byte", "replaced"),
    ],
)
def test_a_broken_name_costs_no_event(read, raw, name, warned):
    found = read(
        text_of(
            event("a", 0, 1), event("BROKEN", 2, 9), event("b", 12, 1), traceName="BROKEN"
        ).replace("BROKEN", raw)
    )
    assert (found["top_kernels"][0]["name"], found["compute_us"]) == (name, 11)
    assert (warned in found["warnings"][0]) if warned else not found["warnings"]


def test_an_event_past_mending_is_dropped_and_counted(read):
    found = read(
        text_of(event("a", 0, 1), event("b", 777, 1), event("c", 5, 1)).replace("777", "7#7")
    )
    assert found["compute_us"] == 2 and found["warnings"] == [
        "1 x event that could not be read, and was dropped."
    ]


def test_a_bare_array_with_string_pids_and_no_category(read):
    events = [
        {"name": name, "ph": "X", "ts": ts, "dur": dur, "tid": 0, "pid": "CPU functions"}
        for name, ts, dur in (("outer", 0, 10), ("inner", 2, 3))
    ]
    found = read(json.dumps(events))
    assert [(o["name"], o["self_us"]) for o in found["operators"]] == [("outer", 7), ("inner", 3)]
    assert found["rank"] is None and found["span_us"] is None


def test_a_kernel_at_time_zero_is_dropped_only_among_epoch_times(read):
    found = read(text_of(event("a", 0, 5), event("b", EPOCH, 5)))
    assert found["span_us"] == 5 and "time 0" in found["warnings"][0]
    assert read(text_of(event("a", 0, 5), event("b", 10, 5)))["span_us"] == 15


def test_a_fifth_of_a_microsecond_keeps_its_length(read):
    assert read(text_of(event("a", EPOCH + 0.5, 0.2), event("a", EPOCH + 3, 0.2)))[
        "compute_us"
    ] == pytest.approx(0.4)


def test_a_kernel_that_outlasts_its_successor_does_not_top_the_ranking(read):
    found = read(
        text_of(event("stuck", 10, 3e6), event("real", 20, 5), event("long", 10, 3e6, tid=8))
    )
    assert [kernel["name"] for kernel in found["top_kernels"]] == ["long", "real"]
    assert "stuck that outlasts" in found["warnings"][0]


def test_launches_give_the_operator_the_delay_and_the_wait(read):
    found = read(
        text_of(
            event("ProfilerStep#1", 0, 200, "user_annotation", 1),
            event("aten::linear", 0, 120, "cpu_op", 1),
            event("aten::empty", 1, 2, "cpu_op", 1),
            *(
                event("cudaLaunchKernel", at, 4, "cuda_runtime", 1, correlation=at)
                for at in (10, 100)
            ),
            *(event("gemm", at + 7, 3, correlation=at) for at in (10, 100)),
        )
    )
    assert found["top_kernels"][0]["operators"] == ["aten::linear"]
    assert (found["launch_delay_us"]["median"], found["host_wait_us"], found["step_us"]) == (
        3,
        104 - 20,
        200,
    )


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (text_of(*[event("a", 0, 1)] * 9)[:-30], "truncated: its JSON"),
        (gzip.compress(text_of(event("a", 0, 1)).encode())[:-12], "truncated: its gzip"),
        (b"", "it is empty"),
        (b"PK\x03\x04....", "a zip file"),
        ('{"rows": []}', "no `traceEvents`"),
        ("[1, 2]", "none of its 0 events"),
        ('[{"args": ' + "[" * 100_000, "nests too deeply"),
        ('[{"name": "' + "x" * 2 * chrome_json.MAX_EVENT_BYTES, "over the limit of 16 MiB"),
    ],
    ids=range(8),
)
def test_an_unreadable_file_gets_its_cause(read, data, said):
    with pytest.raises(TraceError, match=said):
        read(data)


@pytest.mark.parametrize(
    ("name", "short", "collective"),
    [
        (
            "void at::native::vectorized_gather_kernel<16, long>(char*)",
            "vectorized_gather_kernel",
            False,
        ),
        (
            "std::enable_if<(8)>(0), void>::type vllm::cross_device_reduce_1stage<half>(int)",
            "cross_device_reduce_1stage",
            True,
        ),
        (
            "void at::native::elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)",
            "elementwise_kernel<CUDAFunctor_add>",
            False,
        ),
    ],
)
def test_kernel_names(name, short, collective):
    assert (kernels.readable(name), kernels.is_collective(name)) == (short, collective)


def test_self_time_agrees_with_key_averages(tmp_path):
    import torch

    from torchrig.features.profiler import profiler
    from torchrig.models import catalog
    from torchrig.models.training import Trainer

    cpu, file = torch.device("cpu"), tmp_path / "t.json.gz"
    profile = profiler.trace(Trainer([catalog.load("resnet_small")], cpu).step, cpu, file)
    theirs = {
        e.key: e.self_cpu_time_total for e in profile.key_averages() if e.key.startswith("aten::")
    }
    ours = {
        o["name"]: o["self_us"]
        for o in analyse(file)["operators"]
        if o["name"].startswith("aten::")
    }
    assert ours == pytest.approx(theirs, abs=0.5)


def test_one_bad_file_does_not_hide_the_rest_and_names_stay_text(tmp_path):
    (tmp_path / "good.json").write_text(
        text_of(event("<script>alert(1)</script>\x1b[2J$x^$", 0, 5, "cpu_op"))
    )
    (tmp_path / "cut.json").write_text('{"traceEvents": [{"ph"')
    output = torchrig("trace", tmp_path, "--html", tmp_path / "page.html", status=2)
    assert "cut.json is truncated" in output and "good.json" in output and "\x1b" not in output
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "data:image/png" in page
    assert "No such file" in analyse_all([tmp_path / "absent"])["errors"][0]


@pytest.mark.slow
def test_a_study_reports_and_archives_the_traces_that_it_lists(folder):
    folder.write("../elsewhere/t.json", text_of(event("first_kernel", 0, 5)))
    folder.config("experiments: {}\ntraces: ../elsewhere").run("report")
    folder.write("../elsewhere/t.json", text_of(event("second_kernel", 0, 5))).run(
        "report", "archive"
    )
    page = (folder.results / "report.html").read_text()
    assert "second_kernel" in page and "recorded separately" in page
    torchrig("report", next(folder.results.glob("archives/*.zip")), folder.path / "again")
    assert "second_kernel" in (folder.path / "again/report.html").read_text()
    assert "t.json is truncated" in folder.write("../elsewhere/t.json", "[{").run(
        "report", status=1
    )
