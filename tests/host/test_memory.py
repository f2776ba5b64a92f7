"""Memory snapshots, against public files' figures and an allocator that keeps its own counts."""

import gzip
import json
import os
import pickle
import random

import pytest
from studies import HOSTILE, results, torchrig

from benchmarks.made_snapshots import BACKWARD, MIB, UPDATE, Allocator, frame, in_model, in_script
from torchrig.core.errors import RigError
from torchrig.features.profiler.memory.analyze import analyse
from torchrig.report import sections
from torchrig.report.results.records import Results
from torchrig.study.publish.scrub import Scrubber

TOTALS = ("requested_bytes", "reserved_bytes", "peak_requested_bytes", "peak_reserved_bytes")


@pytest.fixture
def read(tmp_path):
    def of_one_device(allocator, **changes):
        (found,) = analyse(allocator.dump(tmp_path / "snapshot.pickle", **changes))["devices"]
        return found

    return of_one_device


def trained(steps, **options):
    allocator = Allocator()
    allocator.train(steps, **options)
    return allocator


def by_source(found):
    return {line["source"]: line["bytes"] for line in found["peak_by_source"]}


@pytest.mark.parametrize(
    ("name", "requested", "reserved", "peak"),
    [
        ("lm_128_training", 6_808_535_044, 7_235_174_400, 7_013_335_044),
        ("lm_512_training", 6_829_260_804, 12_660_506_624, 12_426_629_128),
        ("lm_1024_inference", 1_701_711_872, 3_204_448_256, 2_877_435_904),
    ],
)
def test_public_snapshots_have_their_published_figures(shared, name, requested, reserved, peak):
    (found,) = analyse(shared / f"memory/{name}.pickle")["devices"]
    assert [found[key] for key in TOTALS] == [requested, reserved, peak, reserved]
    assert sum(by_source(found).values()) == sum(found["peak_by_kind"].values()) == peak
    assert sum(found["reserved_beyond_requested"].values()) == reserved - requested
    assert sum(found["reserved_beyond_peak"].values()) == found["reserved_at_peak_bytes"] - peak
    assert found["peak_by_source"][0]["source"] == "(before the recording began)"
    assert not found["leaks"] and not found["warnings"]
    assert not any("site-packages" in line.get("file", "") for line in found["peak_by_source"])


@pytest.mark.parametrize("seed", range(10))
def test_any_history_and_any_tail_of_it_give_the_allocators_own_peaks(read, seed):
    rng, allocator, live, levels = random.Random(seed), Allocator(), [], []
    for _ in range(200):
        if live and rng.random() < 0.45:
            allocator.free(
                live.pop(rng.randrange(len(live))), is_used_by_a_stream=rng.random() < 0.1
            )
        elif rng.random() < 0.1:
            allocator.empty_cache()
        else:
            live.append(allocator.allocate(rng.randrange(1, 5 * MIB), in_model(rng.randrange(9))))
        levels.append((len(allocator.events), allocator.requested))
    found = read(allocator)
    assert found["peak_requested_bytes"] == allocator.peak_requested
    assert found["peak_reserved_bytes"] == allocator.peak_reserved
    extra = found["reserved_beyond_requested"]
    assert found["requested_bytes"] + extra["awaiting_streams"] == allocator.requested
    assert found["requested_bytes"] + sum(extra.values()) == found["reserved_bytes"]
    tail = read(allocator, device_traces=[allocator.events[levels[120][0] :]])
    assert tail["peak_requested_bytes"] == max(level for _, level in levels[120:])
    assert "max_entries" in tail["warnings"][0]


def test_the_peak_is_told_by_line_and_by_kind(read):
    found = read(trained(3))
    mib = {"weights": 4, "optimizer": 8, "activations": 12, "temporaries": 2, "gradients": 1}
    assert found["peak_by_kind"] == {k: n * MIB for k, n in mib.items()} | {"unknown": 1000}
    assert by_source(found)["project/model.py:30 (forward)"] == 12 * MIB
    assert by_source(found)["project/train.py:23 (main)"] == 8 * MIB


def test_a_librarys_model_is_named_beside_the_line_that_calls_it(read):
    allocator = Allocator()
    library = frame("/venv/site-packages/transformers/modeling_llama.py", 7, "forward")
    allocator.allocate(MIB, [library, *in_script(5)])
    allocator.allocate(512, [])
    assert list(by_source(read(allocator))) == [
        "project/train.py:5 (main), in transformers/modeling_llama.py:7 (forward)",
        "(backward, with no Python frames)",
    ]


def test_a_leak_is_named_with_its_rate_and_healthy_steps_have_none(read):
    (leak,) = read(trained(6, leak=5000))["leaks"]
    assert (leak["source"], leak["bytes_per_step"]) == ("project/train.py:21 (main)", 5000)
    healthy = read(trained(6))
    assert healthy["steps"] == 6 and not healthy["leaks"]


def test_steps_come_from_the_optimizers_annotations_where_there_are_any(read):
    allocator, ends = Allocator(), []
    for _ in range(5):
        allocator.allocate(MIB, in_model(30))
        fields = {"stage": "END", "name": "Optimizer.step#SGD.step", "device": 0}
        ends.append(fields | {"time_us": allocator.events[-1]["time_us"]})
    assert read(allocator, external_annotations=ends)["leaks"][0]["bytes_per_step"] == MIB
    assert not read(allocator)["leaks"]  # these could be the layers of one forward pass


@pytest.mark.parametrize("then_backward", [False, True])
@pytest.mark.parametrize(
    "loop_body",
    [
        [in_model(12, depth=1)],
        [in_model(12, depth=1), in_model(30), in_model(31)],
        [in_script(40), in_script(41)],  # plain functions
        [in_script(19), in_model(30), in_model(31)],  # the script loops over layers or time
    ],
    ids=range(4),
)
def test_a_loop_within_one_forward_pass_has_no_steps_and_no_leak(read, loop_body, then_backward):
    allocator = Allocator()
    saved = [allocator.allocate(MIB, frames) for _ in range(8) for frames in loop_body]
    if then_backward:
        for address in reversed(saved):
            allocator.allocate(512, BACKWARD)
            allocator.free(address)
    device = read(allocator)
    assert device["steps"] == then_backward
    assert not device["leaks"]


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_a_leak_in_a_loop_of_inference_is_found(read, keeps_graph):
    allocator = Allocator()
    for _ in range(6):
        batch = allocator.allocate(1000, in_script(19))
        for line in [30, 31] * 4:
            activation = allocator.allocate(MIB, in_model(line))
            if not keeps_graph:
                allocator.free(activation)
        allocator.allocate(5000, in_model(95, depth=1))
        allocator.free(batch)
    device = read(allocator)
    assert device["steps"] == 6
    leaked_bytes = sum(leak["bytes_per_step"] for leak in device["leaks"])
    assert leaked_bytes == 5000 + 8 * MIB * keeps_graph


def test_the_growing_cache_of_one_generation_is_no_leak(read):
    allocator = Allocator()
    in_generate = [frame("/project/model.py", 200, "generate"), *in_script(20)]
    for _ in range(8):
        allocator.free(allocator.allocate(MIB, in_model(30)))
        allocator.allocate(512, in_model(31))
        allocator.free(allocator.allocate(8, in_generate))
    assert not read(allocator)["leaks"]


def test_a_step_is_an_update_and_not_a_micro_batch_or_a_rare_log(read):
    allocator = Allocator()
    for step in range(12):
        for _ in range(3):
            activation = allocator.allocate(MIB, in_model(30))
            allocator.free(allocator.allocate(MIB, BACKWARD))
            allocator.free(activation)
        allocator.free(allocator.allocate(MIB, UPDATE))
        allocator.allocate(4096, in_script(21))
        if step % 4 == 0:
            allocator.free(allocator.allocate(4, in_script(25)))
    device = read(allocator)
    assert device["steps"] == 12
    assert [leak["bytes_per_step"] for leak in device["leaks"]] == [4096]


def with_gaps(**segment):
    """Two blocks of 1 MiB in 8 MiB, with 3 MiB free after each."""
    allocator = Allocator()
    allocator.reserve(8 * MIB, **segment)
    blocks = [allocator.allocate(size * MIB, in_model(30)) for size in (1, 3, 1, 3)]
    allocator.free(blocks[1])
    allocator.free(blocks[3])
    return allocator


@pytest.mark.parametrize(
    ("segment", "asked", "device_free", "cause", "said"),
    [
        ({}, 5, 1, "fragmentation", "expandable_segments:True"),
        ({}, 9, 1, "demand", "2 MiB is missing. The largest kind is activations"),
        ({}, 9, 100, "limit", "set_per_process_memory_fraction"),
        ({"stream": 7}, 2, 0, "fragmentation", "fewer streams"),
        ({"pool": (0, 1)}, 2, 0, "fragmentation", "share one pool"),
    ],
)
def test_an_out_of_memory_event_gets_its_cause(read, segment, asked, device_free, cause, said):
    allocator = with_gaps(**segment)
    allocator.note("oom", size=asked * MIB, device_free=device_free * MIB, frames=in_model(44))
    allocator.allocate(2 * MIB, in_script(50))  # the script goes on, and fills a gap
    allocator.reserve(64 * MIB)
    found = read(allocator)
    (failure,) = found["out_of_memory"]
    assert (failure["cause"], failure["largest_free_block_bytes"]) == (cause, 3 * MIB)
    assert (failure["asked_bytes"], failure["reserved_bytes"]) == (asked * MIB, 8 * MIB)
    text = " ".join(found["findings"])
    assert "model.py:44" in text and said in text
    assert ("expandable" in text) == ("expandable" in said)


def test_an_expandable_segment_is_mapped_and_unmapped_in_pieces(read):
    allocator = Allocator()
    allocator.reserve(4 * MIB)
    start = allocator.segments[0]["address"]
    allocator.segments[0]["is_expandable"] = True
    allocator.events[0]["action"] = "segment_map"
    allocator.allocate(MIB, in_model(30))
    allocator.note("segment_map", addr=start + 4 * MIB, size=6 * MIB)
    allocator.note("oom", size=20 * MIB, device_free=0)
    for offset, size in ((8, 2), (4, 4)):
        allocator.note("segment_unmap", addr=start + offset * MIB, size=size * MIB)
    found = read(allocator)
    assert (found["reserved_bytes"], found["peak_reserved_bytes"]) == (4 * MIB, 10 * MIB)
    assert found["out_of_memory"][0]["largest_free_block_bytes"] == 9 * MIB


def test_several_devices_no_history_and_gzip(tmp_path):
    first, third = trained(1), Allocator(device=2)
    third.allocate(700, in_script(1))
    file = tmp_path / "both.pickle.gz"
    segments = first.snapshot()["segments"] + third.snapshot()["segments"]
    both = {"segments": segments, "device_traces": [first.events, [], []]}
    file.write_bytes(gzip.compress(pickle.dumps(both)))
    zero, two = analyse(file)["devices"]
    assert zero["peak_requested_bytes"] == first.peak_requested and not zero["warnings"]
    assert [two[key] for key in ("device", *TOTALS)] == [2, 700, 2 * MIB, 700, 2 * MIB]
    assert "no history" in two["warnings"][0] and by_source(two) == {
        "project/train.py:1 (main)": 700
    }


def test_against_names_the_lines_that_account_for_the_change(tmp_path):
    old, new = trained(2), trained(2, activation=5 * MIB)
    files = [each.dump(tmp_path / name) for each, name in ((new, "new"), (old, "old"))]
    (pair,) = analyse(files[0], against=files[1])["against"]
    changed = {x["source"]: x["difference_bytes"] for x in pair["sources"] if x["difference_bytes"]}
    assert changed == {"project/model.py:30 (forward)": 8 * MIB}
    assert pair["difference_bytes"] == new.peak_requested - old.peak_requested


def test_a_peak_is_not_compared_with_a_snapshot_that_has_no_history(tmp_path):
    whole = trained(2).dump(tmp_path / "whole")
    bare = trained(2).dump(tmp_path / "bare", device_traces=[[]])
    with pytest.raises(RigError, match="has a history"):
        analyse(whole, against=bare)
    assert analyse(bare, against=bare)["against"][0]["difference_bytes"] == 0


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (pickle.dumps({"segments": [Command()]}), "needs posix.mkdir"),
        (pickle.dumps(trained(1).snapshot())[:-200], "truncated"),
        (gzip.compress(pickle.dumps(trained(1).snapshot()))[:-200], "truncated"),
        (b"", "empty"),
        (b'{"traceEvents": []}', "not a pickled snapshot"),
        (pickle.dumps({"weights": [1]}), "no `segments`"),
        (pickle.dumps({"segments": [{"device": 0}]}), "an entry has no 'address'"),
        (pickle.dumps([1, 2]), "not laid out as a memory snapshot"),
    ],
    ids=range(8),
)
def test_a_foreign_file_is_refused_and_runs_nothing(tmp_path, monkeypatch, data, said):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "file").write_bytes(data)
    with pytest.raises(RigError, match=said):
        analyse(file)
    assert not (tmp_path / "ran").exists()


def test_the_command_needs_no_torch_and_keeps_a_file_name_as_text(tmp_path):
    allocator = trained(3)
    allocator.allocate(99 * MIB, [frame(f"{HOSTILE}.py", 1, "main")])
    file, page = allocator.dump(tmp_path / "snapshot"), tmp_path / "page.html"
    found = json.loads(torchrig("memory", file, "--json", "--html", page, "--against", file))
    assert found["devices"][0]["peak_requested_bytes"] == allocator.peak_requested
    assert "<img" in page.read_text() and "<script>$y$" not in page.read_text()


def test_the_report_explains_the_snapshot_of_a_job_that_crashed(tmp_path):
    allocator = with_gaps()
    allocator.note("oom", size=5 * MIB, device_free=0, frames=in_model(44))
    (tmp_path / "mine").mkdir()
    allocator.dump(tmp_path / "mine/memory-out-of-memory.pickle")
    (found,) = results([]).records.values()
    found |= {"status": "crashed", "artifacts": ["memory-out-of-memory.pickle"]}
    (section,) = sections.document(Results(tmp_path, {"mine": found})).sections
    assert "The cause is fragmentation" in section.sentences[1] and len(section.plots) == 1


def test_an_archived_snapshot_has_no_home_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/project")
    source, target = trained(2).dump(tmp_path / "memory-training.pickle"), tmp_path / "copy"
    Scrubber(tmp_path, b"").copy(source, target)
    assert b"/project" in source.read_bytes() and b"/project" not in target.read_bytes()
    before, after = (analyse(file)["devices"][0] for file in (source, target))
    assert [*by_source(after).values()] == [*by_source(before).values()]
