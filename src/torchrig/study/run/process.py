"""Runs the worker's processes, logs their output, and kills any that remain."""

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from torchrig.core import parent_watchdog
from torchrig.core.spec import PROGRESS
from torchrig.study.run.progress import Progress

LOG_LIMIT_BYTES = 2**25
PEER_GRACE_S = 5.0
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
    progress: Progress | None = None,
) -> str | None:
    """Run the commands until the first ends. Return the reason if it had to be stopped.

    The log gets whole lines, so that `redact` sees whole secrets.
    The workers watch `lock` to know that this process lives.
    """
    processes: list[subprocess.Popen[bytes]] = []
    progress = progress or Progress("so far")
    progress.show("starting")
    deadline, problem = time.monotonic() + timeout_s, "It did not stop at timeout_s."
    try:
        with (
            parent_watchdog.acquire_lock(lock) or contextlib.nullcontext(),
            selectors.DefaultSelector() as selector,
            log.open("ab", buffering=0) as file,
        ):
            for command in commands:
                process = subprocess.Popen(
                    command,
                    cwd=cwd,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=parent_watchdog.die_with_parent,
                )
                processes.append(process)
                assert process.stdout is not None
                selector.register(process.stdout, selectors.EVENT_READ, bytearray())
            while True:
                ended = processes[0].poll() is not None
                for key, _ in (ready := selector.select(0 if ended else 0.1)):
                    if not (data := os.read(key.fd, 2**16)):
                        selector.unregister(key.fileobj)
                    lines = redact(_whole_lines(key.data, data))
                    if file.tell() < LOG_LIMIT_BYTES:
                        file.write(lines)
                    _show_progress(progress, lines)
                if ended and not ready:
                    file.writelines(redact(bytes(key.data)) for key in selector.get_map().values())
                    return None
                parent_watchdog.answer(lock)
                progress.tick()
                for node, peer in enumerate(processes[1:], start=1):
                    if peer.poll() and deadline > time.monotonic() + PEER_GRACE_S:
                        deadline = time.monotonic() + PEER_GRACE_S
                        problem = f"The worker on node {node} exited with status {peer.returncode}."
                if time.monotonic() > deadline:
                    return problem
    finally:
        for process in processes:
            _stop(process)


def _whole_lines(pending: bytearray, data: bytes) -> bytes:
    """Take the lines that `data` completes. Empty data is the end, which completes the last."""
    pending += data
    end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
    if not data or len(pending) > _LONGEST_LINE_BYTES:
        end = len(pending)
    lines = bytes(pending[:end])
    del pending[:end]
    return lines


def _show_progress(progress: Progress, lines: bytes) -> None:
    for line in lines.split(b"\n"):
        if line.startswith(PROGRESS.encode()):
            progress.show(line[len(PROGRESS) :].decode(errors="replace"))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Kill the whole process group, including DataLoader workers that outlived their rank."""
    for sign, wait_s in ((signal.SIGTERM, 2), (signal.SIGKILL, 5)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, sign)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(wait_s)
    if process.stdout:
        process.stdout.close()
