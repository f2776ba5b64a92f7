"""Starts a group of ranks, watches it, and ends it at the first failure."""

import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torchrig.core import parent_watchdog
from torchrig.core.record import Record, blank
from torchrig.core.spec import Spec
from torchrig.hardware import devices
from torchrig.torch_internals.lookup import MissingInTorch, private
from torchrig.worker import multi_node
from torchrig.worker.rank import Group, run_rank

GRACE_S = 1.0  # for the other ranks to write down their side of a failure
# What a rank reports when it has only lost its peer, and has no error of its own.
_BROKEN_LINK = re.compile("Connection (closed|reset)|DistNetworkError")


def run_group(spec: Spec, group: Group, deadline: float) -> list[Record]:
    """Run the ranks and return their results.

    After a failure, the first result is the one with the real cause.
    """
    Path(group.scratch).mkdir(parents=True)
    Path(group.out).mkdir(parents=True, exist_ok=True)
    if group.nodes > 1:
        cause = _run_across_hosts(spec, group, deadline)
    else:
        # torch's store needs flock, which the results' file system may lack.
        with tempfile.TemporaryDirectory(prefix="torchrig-store-") as store:
            cause = _run_on_this_host(spec, replace(group, store=store), deadline)

    results = _read_results(group)
    if group.ranks > 1:
        for result in results:
            if result["status"] == "crashed" and "place" in result["environment"]:
                result["reason"] += f" [rank {result['environment']['place']['rank']}]"
    # Failures go first, in the order of `at`, the time of a crash. A skip has no such time, and
    # counts as the earliest. A peer's broken connection always follows what broke it.
    results.sort(key=lambda result: (result["status"] == "ok", result.get("at", 0)))
    if cause:
        results.insert(0, blank(spec.name, "crashed", cause))
    return results


def _read_results(group: Group) -> list[Record]:
    files = [group.result_file(rank) for rank in range(group.ranks)]
    return [json.loads(file.read_bytes()) for file in files if file.exists()]


def _run_on_this_host(spec: Spec, group: Group, deadline: float) -> str | None:
    """Start a process for each rank. Return the cause of a failure that no rank wrote down."""
    method = _start_method(spec, group)
    if method == "fork" and group.ranks > 1:
        # Every optimizer imports torch._dynamo. Importing it before the fork saves each rank that.
        with contextlib.suppress(MissingInTorch):
            private("torch._dynamo", "Starting ranks")
    context: Any = multiprocessing.get_context(method)
    processes = [
        context.Process(target=run_rank, args=(spec, group, rank)) for rank in range(group.ranks)
    ]
    try:
        for process in processes:
            process.start()
        return _supervise(spec, group, processes, deadline)
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def _start_method(spec: Spec, group: Group) -> str:
    """Fork where possible, which saves each rank the seconds that importing torch takes."""
    # A fork is unsafe once an accelerator's driver is loaded.
    has_accelerator = devices.default_type() != "cpu" or group.device == "xla"
    # Forks share their parent's memory layout, so they would be too alike for `repeats`.
    if sys.platform != "linux" or has_accelerator or spec.repeats > 1:
        return "spawn"
    return "fork"


def _supervise(
    spec: Spec, group: Group, processes: Sequence[BaseProcess], deadline: float
) -> str | None:
    """Wait until all ranks have ended, one has failed, or the time is up.

    Return the cause of a failure, unless the ranks' result files already tell it.
    """
    is_run_gone = parent_watchdog.watcher(spec.lock)
    while True:
        exit_codes = [process.exitcode for process in processes]
        for rank, code in enumerate(exit_codes):
            if code is not None and not group.result_file(rank).exists():
                return describe_exit(rank, code)
        if any(exit_codes):  # a rank has failed, and has written its result
            _wait_for_an_exit(processes, GRACE_S)
            return None
        if None not in exit_codes:  # all have ended well
            return None
        if time.monotonic() > deadline:
            _log_stacks(processes)
            reason = f"Timed out after {spec.timeout_s:g} s (`timeout_s`)."
            return f"{reason} The log has each rank's stack."
        if is_run_gone():
            raise SystemExit("The run that started this job is gone.")
        _wait_for_an_exit(processes, 0.25)


def describe_exit(rank: int, code: int) -> str:
    if code >= 0:
        return f"Rank {rank} exited with status {code} and left no result."
    hint = " The usual cause is running out of memory." if -code == signal.SIGKILL else ""
    return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"


def _log_stacks(processes: Sequence[BaseProcess]) -> None:
    """Ask each rank to print its stack. They take turns, or the log would mix their lines."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid or 0, signal.SIGUSR1)
        time.sleep(0.3)


def _wait_for_an_exit(processes: Sequence[BaseProcess], timeout_s: float) -> None:
    running = [process.sentinel for process in processes if process.exitcode is None]
    if running:
        multiprocessing.connection.wait(running, timeout_s)


def _run_across_hosts(spec: Spec, group: Group, deadline: float) -> str | None:
    """Start the ranks with torchrun. Return the cause of a failure that no rank wrote down.

    The processes on other hosts cannot be watched, so a rank has ended once its file is there.
    """
    torchrun = multi_node.lead(spec, group)
    is_run_gone = parent_watchdog.watcher(spec.lock)
    try:
        while group.ranks_without_result():
            if torchrun.poll() is not None or multi_node.lost_file(group).exists():
                time.sleep(GRACE_S)
                return _describe_lost_ranks(spec, group)
            if time.monotonic() > deadline:
                return f"Timed out after {spec.timeout_s:g} s (`timeout_s`)."
            if is_run_gone():
                raise SystemExit("The run that started this job is gone.")
            time.sleep(0.1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            torchrun.wait(10)  # it hosts the store, which the other nodes need in order to exit
        return None
    finally:
        torchrun.kill()


def _describe_lost_ranks(spec: Spec, group: Group) -> str | None:
    """Name the ranks that left no file, unless another rank reports an error of its own."""
    for result in _read_results(group):
        if result["status"] != "ok" and not _BROKEN_LINK.search(result["reason"]):
            return None
    lost = group.ranks_without_result()
    if not lost:
        return None
    hosts = sorted({spec.hosts[rank * group.nodes // group.ranks] for rank in lost})
    return (
        f"Ranks {lost} on {', '.join(hosts)} ended with no result. The log has torchrun's report."
    )
