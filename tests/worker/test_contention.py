"""Other work on the machine: how it is seen, waited for and marked."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from jobs import rows, run_ok

from torchrig.hardware import contention, machine
from torchrig.hardware.contention import Counters
from torchrig.worker import contention_monitor
from torchrig.worker.contention_monitor import ContentionMonitor

QUIET = {"wall_s": 2.0, "worked_s": 4.0, "ours_s": 3.95, "waited_s": 0, "stolen_s": 0}
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize(
    ("changes", "cores_there", "said"),
    [
        ({}, 2, None),
        ({"waited_s": 2}, 2, None),  # behind our own threads
        ({"ours_s": 2}, 2, "other programs took 1.0 of our cores"),
        ({"worked_s": 12}, 64, None),  # on cores that we do not need
        ({"worked_s": 12, "waited_s": 2}, 64, "other programs took 4.0"),
        ({"stolen_s": 1.05}, 2, "the hypervisor took 25%"),
        ({"throttled_s": 1}, 2, "a CPU quota held us back"),
    ],
)
def test_what_counts_as_a_disturbance(monkeypatch, changes, cores_there, said):
    monkeypatch.setattr(machine, "physical_cores", lambda: cores_there)
    found = contention.disturbances(Counters(**{"throttled_s": 0} | QUIET | changes), cores=2)
    assert [text[: len(said or "")] for text in found] == ([said] if said else [])


class FakeMachine:
    """Two cores and a clock, which moves only when the test or the monitor spends time."""

    def __init__(self, monkeypatch):
        self.counters = dict.fromkeys([*QUIET, "throttled_s"], 0.0)
        self.others = 0.0  # in cores
        clock = SimpleNamespace(monotonic=self.now, time=self.now, sleep=self.spend)
        monkeypatch.setattr(contention_monitor, "time", clock)
        monkeypatch.setattr(contention, "read_counters", lambda _: Counters(**self.counters))
        monkeypatch.setattr(machine, "physical_cores", lambda: 2)
        self.monitor = ContentionMonitor(0, cores=2)

    def now(self):
        return self.counters["wall_s"]

    def spend(self, seconds, wanted_cores=0.0):
        our_cores = min(wanted_cores, 2 - self.others)
        self.counters["wall_s"] += seconds
        self.counters["worked_s"] += seconds * (our_cores + self.others)
        self.counters["ours_s"] += seconds * our_cores
        self.counters["waited_s"] += seconds * (wanted_cores - our_cores)

    def measure(self, loads):
        """Measure under each of `loads` in turn. Return how many were used, and the warning."""
        remaining = list(loads)

        def work():
            self.others = remaining.pop(0)
            self.spend(1.0, wanted_cores=2)

        _, warning = self.monitor.undisturbed(work, lambda value: [value], wait_s=1)
        return len(loads) - len(remaining), warning


@pytest.mark.parametrize("seconds", [0.05, 0.2, 5])
@pytest.mark.parametrize(
    ("others", "wanted_cores", "is_marked"),
    [(1, 2, True), (1.98, 2, True), (1.98, 1, True), (0.02, 2, False), (1.98, 0.01, False)],
)
def test_work_is_marked_however_short_or_starved_unless_it_sleeps(
    monkeypatch, seconds, others, wanted_cores, is_marked
):
    fake = FakeMachine(monkeypatch)
    fake.others = others
    fake.spend(seconds, wanted_cores)
    assert bool(fake.monitor.since_last_asked()) == is_marked


def test_every_burst_is_timed_again_but_a_steady_load_only_once(monkeypatch):
    fake = FakeMachine(monkeypatch)
    assert [fake.measure([1, 0]) for _ in range(8)] == [(2, None)] * 8
    steady = [fake.measure([1, 1]) for _ in range(2)]
    assert [count for count, _ in steady] == [2, 1] and all(warning for _, warning in steady)
    assert fake.measure([0]) == (1, None)
    assert fake.measure([1, 0]) == (2, None)


def test_throttling_is_read_from_either_version_of_cgroups(tmp_path, monkeypatch):
    for name, line in (("a", "throttled_usec 1500000"), ("b", "throttled_time 500000000")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cpu.stat").write_text(f"nr_throttled 9\n{line}\n")
    monkeypatch.setattr(machine, "_cgroup_folders", lambda _: [tmp_path / "a", tmp_path / "b"])
    assert machine.throttled_s() == pytest.approx(2)


@pytest.mark.parametrize(
    ("busy_until", "results", "marked"), [(0, [1, 2], False), (1, [2, 3], False), (9, [2, 3], True)]
)
def test_a_disturbed_measurement_is_taken_again_once(monkeypatch, busy_until, results, marked):
    taken = []
    monkeypatch.setattr(contention_monitor.time, "sleep", lambda _: None)
    monkeypatch.setattr(contention, "disturbances", lambda *_: [])
    during = {"measuring": False}

    def others(*_, **__):
        is_busy = busy_until == 9 or (during["measuring"] and len(taken) <= busy_until)
        return ["a program used our GPU"] * is_busy

    def measure():
        taken.append(0)
        during["measuring"] = True
        return len(taken)

    def gather(value):
        during["measuring"] = False
        return [value]

    watcher = ContentionMonitor(os.getpid(), 1, SimpleNamespace(causes_since=others))
    found = [watcher.undisturbed(measure, gather, 0.01) for _ in range(2)]
    assert [result for result, _ in found] == results
    assert {warning for _, warning in found} == {"busy: a program used our GPU" if marked else None}


@linux
def test_beside_a_steady_neighbour_every_timed_row_is_marked_and_nothing_else(tmp_path):
    source = """
    import time, torch
    def run(ctx):
        x = torch.ones(200, 200)
        start = time.perf_counter()
        while time.perf_counter() < start + 1:
            x @ x
        ctx.record("by hand", time.perf_counter() - start, "s")
        ctx.measure({"a": lambda: x @ x, "b": lambda: x @ x @ x})
        ctx.record("size", x.nbytes, "B")
    """
    cores = machine.allowed_cores()
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        found = run_ok(tmp_path, source, threads=machine.physical_cores())
    finally:
        for hog in hogs:
            hog.kill()
    marked = {
        r["metric"]
        for r in found["rows"]
        if any(w.startswith("busy") for w in r.get("warnings", []))
    }
    assert marked == {"by hand", "time", "time_ratio"}
    assert rows(found, "time_ratio")[0]["verdict"] == "inconclusive"


@linux
def test_our_own_children_are_no_neighbours():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(30)"])
    try:
        assert child.pid in contention.processes_under(os.getpid())
        assert os.getpid() not in contention.processes_under(child.pid)
    finally:
        child.kill()
