"""Nsight Systems exports: public ones against their published totals, and small made ones."""

import json
import sqlite3
import zipfile
from contextlib import closing

import pytest
from studies import ANSWER, torchrig

from torchrig.features.profiler.traces.analyze import analyse, analyse_all

SECRET = "hunter2-token"
STRINGS = {
    1: "gemm",
    2: "ncclDevKernel_AllReduce(args)",
    3: "cudaLaunchKernel_v7000",
    4: "backward",
}
KERNEL = "CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, globalPid, correlationId, shortName)"
RANGE = "NVTX_EVENTS (start, end, eventType, globalTid, text, textId)"


def thread(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def export(path, changes=None, backward_ns=6000):
    """Two processes, whose correlation ids are the same. Backward launches on a second thread."""
    tables = {
        "StringIds (id INTEGER PRIMARY KEY, value)": [*STRINGS.items(), (5, f"TOKEN={SECRET}")],
        "TARGET_INFO_SYSTEM_ENV (name, value)": [("TOKEN", SECRET)],
        KERNEL: [
            (2000, 5000, 0, thread(7), 1, 1),
            (12000, 12000 + backward_ns, 0, thread(7), 2, 1),
            (2000, 3000, 1, thread(8), 2, 1),
            (13000, 17000, 1, thread(8), 1, 2),
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId)": [
            (1000, 1100, thread(7, 1), 1, 3),
            (11000, 11100, thread(7, 2), 2, 3),
            (1000, 1100, thread(8, 1), 2, 3),
            (11000, 11100, thread(8, 1), 1, 3),
        ],
        RANGE: [
            (0, 20000, 59, thread(7, 1), "iteration 1", None),
            (500, 1500, 59, thread(7, 1), "forward", None),
            (900, 1200, 59, thread(7, 1), "aten::mm, seq = 3, op_id = 9", None),
            (10000, 11500, 59, thread(7, 1), None, 4),
            (10000, 11500, 60, thread(8, 1), "reduce", None),
            (300, None, 34, thread(7, 1), "a mark", None),
        ],
    } | (changes or {})
    with closing(sqlite3.connect(path)) as connection, connection:
        for table, rows in tables.items():
            if rows:
                connection.execute(f"CREATE TABLE {table}")
                places = ", ".join("?" * len(rows[0]))
                connection.executemany(f"INSERT INTO {table.split()[0]} VALUES ({places})", rows)
    return path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("before", [(1993, 270_875_926, 17_172_652), (2017, 264_324_724, 8_229_100)]),
        ("after", [(1793, 237_473_368, 9_989_016), (1794, 251_362_038, 23_753_085)]),
    ],
)
def test_public_exports_have_their_published_totals(shared, name, expected):
    found = analyse(shared / f"traces/nsys_{name}.sqlite")
    assert [
        (d["kernel_count"], round(1e3 * d["kernel_us"]), round(1e3 * d["communication_us"]))
        for d in found["devices"]
    ] == expected
    assert found["top_kernels"][0]["operators"] == ["flash_attn::_flash_attn_forward"]
    assert all(device["memory_us"] for device in found["devices"]) and not found["warnings"]


def test_a_range_gets_the_kernels_that_its_own_process_launched_within_it(tmp_path):
    found = analyse(export(tmp_path / "run ?#.sqlite"))
    phases = {phase["name"]: phase["kernel_us"] for phase in found["phases"]}
    assert phases == {"iteration 1": 9, "backward": 6, "reduce": 4, "forward": 3}
    assert found["top_kernels"][0]["operator_us"] == {"aten::mm": 3}
    assert [device["communication_us"] for device in found["devices"]] == [0, 4]


def test_tables_may_be_absent_and_the_file_is_left_alone(tmp_path):
    file = export(tmp_path / "bare.sqlite", {RANGE: []})
    before = file.read_bytes()
    assert analyse(file)["kernel_us"] == 14 and analyse(file)["phases"] == []
    assert file.read_bytes() == before and list(tmp_path.iterdir()) == [file]
    assert analyse(export(tmp_path / "host.sqlite", {KERNEL: []}))["span_us"] is None


def test_processes_that_each_see_one_gpu_are_kept_apart(tmp_path):
    changes = {
        KERNEL: [(0, 1000, 0, thread(7), 1, 1), (0, 2000, 0, thread(8), 1, 1)],
        "TARGET_INFO_CUDA_DEVICE (pid, cudaId, gpuId)": [(7, 0, 4), (8, 0, 5)],
        "TARGET_INFO_GPU (id, name)": [(4, "NVIDIA H200"), (5, "NVIDIA B200")],
    }
    found = analyse(export(tmp_path / "two.sqlite", changes))["devices"]
    assert [(d["device"], d["name"], d["kernel_us"]) for d in found] == [
        (4, "NVIDIA H200", 1),
        (5, "NVIDIA B200", 2),
    ]


def test_against_names_the_phase_and_no_output_has_the_environment(tmp_path):
    old, new = export(tmp_path / "old.sqlite"), export(tmp_path / "new.sqlite", backward_ns=10000)
    said = torchrig("trace", new, "--against", old, "--json", "--html", tmp_path / "page.html")
    (pair,) = json.loads(said)["against"]
    phases = {line["name"]: line["difference_us"] for line in pair["phases"]}
    assert phases["backward"] == 2 and phases["forward"] == 0  # in the mean of two devices
    assert sum(phases.values()) == pytest.approx(pair["difference_us"])
    assert SECRET not in said + (tmp_path / "page.html").read_text()


def test_a_report_a_truncated_export_and_another_database_are_refused(tmp_path):
    (report := tmp_path / "my run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    (cut := tmp_path / "cut.sqlite").write_bytes(export(tmp_path / "whole").read_bytes()[:9000])
    with closing(sqlite3.connect(other := tmp_path / "other.sqlite")) as connection:
        connection.execute("CREATE TABLE people (name)")
    errors = analyse_all([report, cut, other])["errors"]
    assert f"nsys export --type sqlite '{report}'" in errors[0]
    assert "truncated or damaged" in errors[1] and "no CUDA or NVTX events" in errors[2]


@pytest.mark.slow
def test_an_archive_has_the_events_and_not_the_environment(folder, tmp_path):
    original = export(folder.path / "run.sqlite")
    folder.write("mine.py", ANSWER).config(
        "experiments: {mine: {uses: mine.py}}\ntraces: [run.sqlite]"
    )
    folder.run("report", "archive")
    (archive,) = folder.results.glob("archives/*.zip")
    with zipfile.ZipFile(archive) as files:
        (name,) = (name for name in files.namelist() if name.endswith("run.sqlite"))
        (copy := tmp_path / "run.sqlite").write_bytes(files.read(name))
    assert SECRET.encode() not in copy.read_bytes() and analyse(copy) == analyse(original)
    torchrig("verify", archive)
