"""Sees which files an experiment reads, also in compiled code and in the programs that it starts.

The worker is the process that starts a job's ranks. Each rank has the kernel pause its system calls
on files, and hands the listener for those calls to a thread of the worker, which notes each call.

That thread cannot be in the rank itself, whose C code may open a file while it holds the
interpreter's lock. Nor can it be in a child of the rank, since Linux may let only a process's
ancestors read its memory.
"""

import contextlib
import json
import os
import secrets
import select
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torchrig.core import file_use
from torchrig.core.file_use import FileUse
from torchrig.sandbox import reads, signals
from torchrig.sandbox.kernel import seccomp

_ADDRESS = "TORCHRIG_WATCH"  # this variable names the worker's socket
_Result = TypeVar("_Result")

# The state of a rank, which `start` sets.
_to_worker: socket.socket | None = None
_unwatched_thread: ThreadPoolExecutor | None = None
_has_failed = False


def serve_ranks(study: str) -> None:
    """Start the threads that answer the ranks' calls. Call this in the worker, before any rank."""
    server = socket.socket(socket.AF_UNIX)
    os.environ[_ADDRESS] = f"torchrig-{secrets.token_hex(8)}"
    server.bind(f"\0{os.environ[_ADDRESS]}")  # the leading zero makes a socket that has no file
    server.listen()

    def accept_ranks() -> None:
        while True:
            connection, _ = server.accept()
            threading.Thread(target=_serve_rank, args=(connection, study), daemon=True).start()

    threading.Thread(target=accept_ranks, daemon=True).start()


def start() -> None:
    """Start reporting this rank's calls to the worker, unless that has been tried already.

    Call this before any code of the user's runs.
    """
    global _to_worker, _unwatched_thread, _has_failed
    if _to_worker or _has_failed:
        return
    _unwatched_thread = ThreadPoolExecutor(max_workers=1)
    # A first task starts the thread. It must exist before the watch does, or it would inherit it.
    _unwatched_thread.submit(lambda: None).result()
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{os.environ.get(_ADDRESS)}")
        if not connection.recv(1):
            raise PermissionError("the worker may not read this rank's memory")
        listener = seccomp.intercept(reads.WATCHED_OPERATIONS)
    except OSError:
        _has_failed = True
        connection.close()
        return
    socket.send_fds(connection, [b"."], [listener])
    os.close(listener)
    _to_worker = connection
    signals.restart_interrupted_calls()


def summary() -> dict[str, Any]:
    """Return what this rank and its children have read since `start`, as a `FileUse.summary`."""
    if _to_worker is None:
        return file_use.joined([]) | {"is_complete": not _has_failed}
    _to_worker.sendall(b"?")
    return dict(json.loads(_to_worker.makefile("rb").readline()))


def start_unwatched(start_process: Callable[[], _Result]) -> _Result:
    """Call `start_process` on a thread that the watch does not cover, and return its result.

    A process can have only one listener, and a guarded command needs that for its guard.
    """
    if _unwatched_thread is None:
        return start_process()
    # Each thread has its own set of cores, and the process should inherit this thread's.
    _unwatched_thread.submit(os.sched_setaffinity, 0, os.sched_getaffinity(0))
    return _unwatched_thread.submit(start_process).result()


def _serve_rank(connection: socket.socket, study: str) -> None:
    """Take a rank's listener and answer its calls, if it is our user's and we may inspect it."""
    with connection, contextlib.suppress(OSError):
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("3i", credentials)
        if user != os.getuid() or not seccomp.can_inspect(pid):
            return
        connection.sendall(b".")
        _, descriptors, *_ = socket.recv_fds(connection, bufsize=1, maxfds=1)
        for descriptor in descriptors:
            _answer_calls(seccomp.Listener(descriptor), connection, study)
            os.close(descriptor)


def _answer_calls(listener: seccomp.Listener, connection: socket.socket, study: str) -> None:
    """Note each call and let it proceed, until the rank and all of its children have ended.

    The rank may ask once, through `connection`, for a summary of what it has read.
    """
    use = FileUse()
    events = select.poll()
    events.register(listener.descriptor, select.POLLIN)
    events.register(connection, select.POLLIN)
    while True:
        for descriptor, event in events.poll():
            if descriptor == connection.fileno():
                events.unregister(connection)
                if event == select.POLLIN:  # a question, and not the rank hanging up
                    connection.sendall(json.dumps(use.summary(study)).encode() + b"\n")
            elif event & select.POLLIN:
                call = listener.receive()
                if call is not None:
                    reads.note_call(use, call)
                    call.proceed()
            else:  # no process uses the listener any more
                return
