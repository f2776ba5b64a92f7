"""Ways for a process to end with the one that started it, even after SIGKILL.

On one host, Linux can kill a child when its parent dies. That does not reach into a container or to
another host, so there the parent holds a lock on a file, and the child watches that lock.
"""

import atexit
import ctypes
import fcntl
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

ANSWER_S = 10.0  # how long a `watcher` waits for the lock's holder to call `answer`


def die_with_parent() -> None:
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


def kill_forks_with_parent() -> None:
    """Make forked children, such as DataLoader workers, die with this process.

    Linux ties a child to the thread that forked it, so this applies only to the calling thread.
    """
    calling_thread = threading.get_ident()

    def after_fork() -> None:
        if threading.get_ident() == calling_thread:
            die_with_parent()

    os.register_at_fork(after_in_child=after_fork)


def acquire_lock(path: Path) -> IO[bytes] | None:
    """Lock `path` until the file is closed or this process dies. None if another holds it."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:
        pass  # some cluster file systems have no locks, and work must go on there
    return file


def is_locked(path: Path) -> bool | None:
    """Say whether a process holds the lock, or None if the file system has no locks.

    Unlike a process id, a lock is visible from inside a container.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def interrupt_when_stopped(path: Path) -> None:
    """Raise KeyboardInterrupt on a signal, or once no process on this host holds `path`."""

    def stop(signal_number: int, _: object) -> None:
        is_timer = signal_number == signal.SIGALRM
        # `is_locked` gives None where there are no locks, and that is no reason to stop.
        if not is_timer or is_locked(path) is False:
            # A signal and the lock's release often come together. A second interrupt would
            # break off the clean-up.
            signal.signal(signal.SIGALRM, lambda *_: None)
            raise KeyboardInterrupt

    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        # nohup and a shell's & make a process ignore some of these, which must stay so.
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, stop)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)  # look at the lock ten times a second
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)


def watcher(path: Path) -> Callable[[], bool]:
    """Return a function that says whether the process that locked `path` has died.

    If the file does not exist, the answer is always no. If it is unlocked from the start, either
    the holder is dead or its lock is not visible on this host. We then write to the file, and a
    live holder has ANSWER_S seconds to clear it by calling `answer`.
    """
    if is_locked(path):
        return lambda: not is_locked(path)
    if not path.exists():
        return lambda: False
    path.write_bytes(b"?")
    deadline = time.monotonic() + ANSWER_S

    def has_died() -> bool:
        nonlocal deadline
        if path.exists() and not path.read_bytes():
            # The holder has answered. Any later content was written by another node's worker.
            deadline = math.inf
        return time.monotonic() > deadline

    return has_died


def answer(path: Path) -> None:
    """Show a `watcher` that this process is alive, by clearing what it wrote to `path`."""
    if path.read_bytes():  # opening it, unlike a stat, gets past NFS's cache
        path.write_bytes(b"")
