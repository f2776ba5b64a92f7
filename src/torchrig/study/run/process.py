"""Runs the worker's processes, logs their output, and kills any that remain."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from torchrig.core import parent_watchdog
from torchrig.core.files import write_json
from torchrig.core.spec import PROGRESS
from torchrig.study.run.progress import Progress

LOG_LIMIT_BYTES = 2**25
PEER_GRACE_S = 5.0  # how long node 0 may go on after another node has failed
# The elapsed time is written again once it has grown by this factor, so a long job writes seldom.
_NOTE_AGAIN_AT = 1.02
_LONGEST_LINE_BYTES = 2**20


def supervise(
    commands: Sequence[Sequence[str]],
    *,
    cwd: Path,
    variables: dict[str, str],
    log: Path,
    redact: Callable[[bytes], bytes],
    timeout_s: float,
    lock: Path,
    elapsed: Path | None = None,
    progress: Progress | None = None,
) -> str | None:
    """Run one command for each node, until node 0's command ends.

    Return None if it ended by itself, and otherwise the reason why it was stopped.

    The workers watch `lock` to know that this process lives. The seconds so far are kept in the
    file `elapsed`, so that they are known even if this process is killed.
    """
    progress = progress or Progress("so far")
    progress.show("starting")
    start_s = time.monotonic()
    noted_s = 0.0
    deadline = start_s + timeout_s
    reason_to_stop = "It did not stop at `timeout_s`."

    processes: list[subprocess.Popen[bytes]] = []
    try:
        with (
            parent_watchdog.acquire_lock(lock) or contextlib.nullcontext(),
            selectors.DefaultSelector() as selector,
            log.open("ab", buffering=0) as file,
        ):
            output = _OutputLog(selector, file, redact, progress)
            for command in commands:
                processes.append(_start(command, cwd, variables))
                output.follow(processes[-1])

            while True:
                has_ended = processes[0].poll() is not None
                had_output = output.copy_available(wait_s=0 if has_ended else 0.1)
                if has_ended and not had_output:
                    output.write_unfinished_lines()
                    return None
                parent_watchdog.answer(lock)  # for the workers that cannot see the lock itself
                progress.tick()
                elapsed_s = time.monotonic() - start_s
                if elapsed and elapsed_s > _NOTE_AGAIN_AT * noted_s + 1:
                    noted_s = elapsed_s
                    with contextlib.suppress(OSError):  # a full disk is the job's to report
                        write_json(elapsed, {"seconds": round(elapsed_s, 2)})

                # If another node fails, node 0 gets a moment to write a record of that.
                for node, peer in enumerate(processes[1:], start=1):
                    has_failed = peer.poll() not in (None, 0)
                    if has_failed and deadline > time.monotonic() + PEER_GRACE_S:
                        deadline = time.monotonic() + PEER_GRACE_S
                        reason_to_stop = (
                            f"The worker on node {node} exited with status {peer.returncode}."
                        )
                if time.monotonic() > deadline:
                    return reason_to_stop
    finally:
        for process in processes:
            _stop(process)


def _start(command: Sequence[str], cwd: Path, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=parent_watchdog.die_with_parent,
    )


@dataclass
class _OutputLog:
    """Copies the processes' output to a log in whole lines, so that `redact` sees whole secrets."""

    selector: selectors.BaseSelector  # a pipe's `data` is its unfinished line
    file: IO[bytes]
    redact: Callable[[bytes], bytes]
    progress: Progress

    def follow(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        self.selector.register(process.stdout, selectors.EVENT_READ, data=bytearray())

    def copy_available(self, wait_s: float) -> bool:
        """Log the lines that have arrived, and say whether any pipe was ready."""
        ready = self.selector.select(wait_s)
        for pipe, _ in ready:
            data = os.read(pipe.fd, 2**16)
            if not data:
                self.selector.unregister(pipe.fileobj)
            lines = self.redact(_take_whole_lines(pipe.data, data))
            if self.file.tell() < LOG_LIMIT_BYTES:
                self.file.write(lines)
            self._show_progress(lines)
        return bool(ready)

    def write_unfinished_lines(self) -> None:
        for pipe in self.selector.get_map().values():
            self.file.write(self.redact(bytes(pipe.data)))

    def _show_progress(self, lines: bytes) -> None:
        for line in lines.split(b"\n"):
            if line.startswith(PROGRESS.encode()):
                self.progress.show(line[len(PROGRESS) :].decode(errors="replace"))


def _take_whole_lines(pending: bytearray, data: bytes) -> bytes:
    """Append `data` to `pending`, and remove and return the complete lines.

    Empty data is the end of the output, which completes the last line.
    """
    pending += data
    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
    if not data or len(pending) > _LONGEST_LINE_BYTES:
        end = len(pending)
    lines = bytes(pending[:end])
    del pending[:end]
    return lines


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill the whole process group, including DataLoader workers that outlived their rank."""
    for stop_signal, wait_s in ((signal.SIGTERM, 2), (signal.SIGKILL, 5)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, stop_signal)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(wait_s)
    if process.stdout:
        process.stdout.close()
