"""The parent of a guarded command: `python -m torchrig.sandbox.supervisor`.

Its standard input brings one line of JSON, which says what to run. It starts that under the first
guard that works here. A guard is one way to keep the command's writes off the user's files, and
`guards.py` has them.

Most guards come with a listener. Through that, the kernel pauses the command at each system call
that names a file, until the supervisor has answered. So the supervisor learns what is read, and the
guard can send a write elsewhere.

The supervisor also hooks each Python that the command starts. That is, it makes the interpreter
import the code in `STARTUP` before the script, and that code watches the training from inside.

It kills every process below it when the command ends, or when its standard input becomes readable
again. That happens when the job sends "stop", and also when the job dies, which closes the pipe.
"""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from torchrig.core import parent_watchdog, temporary_folders
from torchrig.core.file_use import FileUse
from torchrig.core.files import write_atomic
from torchrig.hardware.contention import processes_under
from torchrig.sandbox import guards, reads
from torchrig.sandbox.commit import Checkout
from torchrig.sandbox.kernel import libc, seccomp
from torchrig.sandbox.layout import CHANNEL, DENIALS, STARTUP, SUMMARY, Layout
from torchrig.sandbox.redirect.restarts import Denied

_POLL_S = 0.02
_STDIN = 0
_PACKAGE_FOLDERS = ("/site-packages", "/dist-packages")
# Python runs this line as it starts, whatever a launcher has done to its variables.
_STARTUP_HOOK = (
    "import os, sys; os.environ.setdefault({variable!r}, {channel!r}); "
    "{startup!r} in sys.path or sys.path.insert(0, {startup!r})\n"
)


@dataclass(frozen=True)
class Order:
    """What the job asks the supervisor to run."""

    words: list[str]  # the program and its arguments
    variables: dict[str, str]  # its whole environment
    folder: str  # its working folder
    checkout: Checkout | None  # another commit, to show in place of the user's working tree
    layout: Layout  # where its writes go, and the folder through which it reports


class Supervisor:
    """Runs one order, and notes which files the command reads and writes."""

    def __init__(self, order: Order, output: int) -> None:
        self.order = order
        self._output = output  # a pipe, for the command
        self.guard = guards.Guard(order.layout)
        self._listener: seccomp.Listener | None = None
        self._use = FileUse()
        self._has_started = False  # until then, the calls are those of our own preparations
        self._hooked_folders: set[str] = set()

    def run(self) -> int:
        """Run the command, write the summary, and return its exit status as a shell would."""
        libc.call("prctl", libc.PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon stays below us
        try:
            pid = self._start_under_first_guard()
        finally:
            os.close(self._output)
        if pid is None:
            self._write_summary({"guard": None})
            return 1
        try:
            status = self._answer_calls_until_end(pid)
        finally:
            _kill_all(pid)
        self._use.is_complete = self._listener is not None
        writes_are_real = self.guard.name == "off"
        use = self._use.summary(self.order.folder, writes_are_real=writes_are_real)
        writes = {"written": self.guard.written(), "emptied": self._use.emptied()}
        self._write_summary({"guard": self.guard.name, "use": use, **writes})
        return status if status >= 0 else 128 - status  # Python gives a signal as a negative status

    def _start_under_first_guard(self) -> int | None:
        """Start the command and return its process id, or None if no guard works here."""
        for guard_class in guards.guards_to_try():
            if self.order.checkout and not guard_class.sets_writes_aside:
                continue
            self.guard = guard_class(self.order.layout)
            try:
                self.guard.prepare()
            except OSError:
                continue
            pid = self._fork_command()
            if pid is not None:
                return pid
        return None

    def _fork_command(self) -> int | None:
        """Fork the command and return its process id, or None if it could not enter the guard.

        Each guard is tried in a new process, since a guard that is half set up cannot be left.
        """
        supervisor_end, command_end = socket.socketpair()
        pid = os.fork()
        if pid == 0:
            self._become_the_command(command_end)  # this never returns
        command_end.close()
        with supervisor_end:
            # The child sends one byte once it is under the guard. If it exits instead, we read b"".
            is_guarded, descriptors, *_ = socket.recv_fds(supervisor_end, bufsize=1, maxfds=1)
        if not is_guarded:
            os.waitpid(pid, 0)
            return None
        self._listener = seccomp.Listener(descriptors[0]) if descriptors else None
        return pid

    def _become_the_command(self, to_supervisor: socket.socket) -> NoReturn:
        """Enter the guard, send its listener to the supervisor, and execute the command.

        This runs in the forked child, which must never return into the supervisor's code.
        """
        order = self.order
        try:
            listener = self.guard.enter()
        except BaseException:
            os._exit(1)
        try:
            socket.send_fds(to_supervisor, [b"."], [] if listener is None else [listener])
            self._set_up_command_process()
            if order.checkout:
                order.checkout.lay_over_repository()
            if listener is None:
                self._hook_our_own_python()
            os.chdir(order.folder)
            os.execvpe(order.words[0], order.words, order.variables)
        except OSError as error:
            print(f"{error.filename or order.words[0]}: {error.strerror}", flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(127)  # a shell's status for a command that could not be started

    def _set_up_command_process(self) -> None:
        """Give this process the session, streams and signals that the command should inherit."""
        os.setsid()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self._output, stream.fileno())
        parent_watchdog.die_with_parent()
        os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)

    def _answer_calls_until_end(self, pid: int) -> int:
        """Answer the command's calls, and return its status, or 0 if the job stops it first."""
        events = select.poll()
        events.register(sys.stdin, select.POLLIN)
        if self._listener:
            events.register(self._listener.descriptor, select.POLLIN)
        next_check = 0.0
        while True:
            for descriptor, event in events.poll(_POLL_S * 1000):
                if descriptor == _STDIN:
                    return 0
                if self._listener and event & select.POLLIN:
                    self._answer(self._listener.receive())
            if time.monotonic() > next_check:
                next_check = time.monotonic() + _POLL_S
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    return os.waitstatus_to_exitcode(status)

    def _answer(self, call: seccomp.Call | None) -> None:
        if call is None:
            return
        try:
            if call.operation in reads.WATCHED_OPERATIONS:
                self._inspect_call(call)
            self.guard.answer(call)
        except Denied as denial:
            with Path(self.order.layout.channel, DENIALS).open("a", errors="replace") as file:
                print(denial, file=file)
            call.fail(errno.EPERM)

    def _inspect_call(self, call: seccomp.Call) -> None:
        """Note the call's file, and act on two kinds of call.

        A Python that opens its folder of packages is starting, and gets our hook. A program that
        starts work on another machine, such as ssh, is denied, since no guard reaches there.
        """
        self._has_started |= call.operation == "execute"
        if not self._has_started:
            return
        path = reads.note_call(self._use, call, self.guard.folder_as_seen)
        if call.operation == "open" and path.endswith(_PACKAGE_FOLDERS):
            self._add_startup_hook(call.thread, path)
        elif call.operation == "execute" and self.guard.name != "off":
            guards.deny_if_remote(path)

    def _add_startup_hook(self, thread: int, packages: str) -> None:
        """Add a .pth file to a folder of packages, just before a Python looks for such files."""
        layout = self.order.layout
        if packages in self._hooked_folders or layout.is_written_in_place(packages):
            return
        self._hooked_folders.add(packages)
        text = _STARTUP_HOOK.format(variable=CHANNEL, channel=layout.channel, startup=str(STARTUP))
        with contextlib.suppress(OSError):  # if this fails, PYTHONPATH still leads to the hooks
            self.guard.add_file(thread, f"{packages}/torchrig-sandbox.pth", text)

    def _hook_our_own_python(self) -> None:
        """Hook the likeliest Python, since with no listener we cannot see which ones start."""
        for packages in sys.path:
            if packages.endswith(_PACKAGE_FOLDERS):
                self._add_startup_hook(os.getpid(), packages)

    def _write_summary(self, summary: dict[str, Any]) -> None:
        write_atomic(Path(self.order.layout.channel, SUMMARY), json.dumps(summary))


def _kill_all(group: int) -> None:
    """Kill the command's process group, and then each descendant that has left the group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # `os.wait` raises this once no child is left
        while True:  # a process may fork while its siblings are killed
            for pid in processes_under(os.getpid()).keys() - {os.getpid()}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def _read_order() -> Order:
    fields = json.loads(sys.stdin.buffer.readline())
    if fields["checkout"]:
        fields["checkout"] = Checkout(**fields["checkout"])
    fields["layout"] = Layout(**fields["layout"])
    return Order(**fields)


def _copy_to_stdout(pipe: int) -> None:
    """Pass on what comes through the pipe, until every process has closed its other end."""
    while True:
        output = os.read(pipe, 2**16)
        if not output:
            return
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()


def _has_job_died() -> bool:
    """Say whether our standard input has been closed, without the job having sent "stop"."""
    readable, _, _ = select.select([sys.stdin], [], [], 0)
    return bool(readable) and not sys.stdin.buffer.read(1)


def main() -> int:
    order = _read_order()
    # One guard uses the kernel's Landlock, which limits the calling thread's writes for good.
    # So the supervisor gets a thread of its own, and this one can still remove folders afterwards.
    with ThreadPoolExecutor(max_workers=1) as thread:
        # The output is a pipe, since `echo > /dev/stderr` would empty a file.
        read_end, write_end = os.pipe()
        running = thread.submit(Supervisor(order, output=write_end).run)
        _copy_to_stdout(read_end)
        status = running.result()
    if _has_job_died():
        for folder in (order.layout.folder, order.layout.copies_in_memory):
            temporary_folders.remove(Path(folder))
    return status


if __name__ == "__main__":
    sys.exit(main())
