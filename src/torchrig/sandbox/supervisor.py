"""The parent of a guarded command: `python -m torchrig.sandbox.supervisor`.

Its standard input brings one line of JSON, which says what to run. It starts that under the first
guard that works here, and answers the command's system calls. It kills every process below it when
the command ends, or when its standard input has more to read, as that has however the job dies.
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
_HOOK = (
    "import os, sys; os.environ.setdefault({variable!r}, {channel!r}); "
    "{startup!r} in sys.path or sys.path.insert(0, {startup!r})\n"
)


@dataclass(frozen=True)
class Order:
    words: list[str]
    variables: dict[str, str]
    folder: str
    checkout: Checkout | None
    layout: Layout


class Supervisor:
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
            pid = self._start()
        finally:
            os.close(self._output)
        if pid is None:
            self._write_summary({"guard": None})
            return 1
        try:
            status = self._serve(pid)
        finally:
            _kill_all(pid)
        self._use.is_complete = self._listener is not None
        writes_are_real = self.guard.name == "off"
        use = self._use.summary(self.order.folder, writes_are_real=writes_are_real)
        self._write_summary({"guard": self.guard.name, "written": self.guard.written(), "use": use})
        return status if status >= 0 else 128 - status

    def _start(self) -> int | None:
        """Each guard is tried in a new process, since one that is half set up cannot be left."""
        for kind in guards.to_try():
            if self.order.checkout and not kind.sets_writes_aside:
                continue
            self.guard = kind(self.order.layout)
            try:
                self.guard.prepare()
            except OSError:
                continue
            ours, theirs = socket.socketpair()
            pid = os.fork()
            if pid == 0:
                self._become_the_command(theirs)
            theirs.close()
            with ours:
                is_guarded, descriptors, *_ = socket.recv_fds(ours, 1, 1)
            if is_guarded:
                self._listener = seccomp.Listener(descriptors[0]) if descriptors else None
                return pid
            os.waitpid(pid, 0)
        return None

    def _become_the_command(self, to_supervisor: socket.socket) -> NoReturn:
        order = self.order
        try:
            listener = self.guard.enter()
        except BaseException:
            os._exit(1)
        try:
            socket.send_fds(to_supervisor, [b"."], [] if listener is None else [listener])
            os.setsid()
            for stream in (sys.stdout, sys.stderr):
                os.dup2(self._output, stream.fileno())
            parent_watchdog.die_with_parent()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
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
        os._exit(127)

    def _serve(self, pid: int) -> int:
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
                self._look_at(call)
            self.guard.answer(call)
        except Denied as denial:
            with Path(self.order.layout.channel, DENIALS).open("a", errors="replace") as file:
                print(denial, file=file)
            call.fail(errno.EPERM)

    def _look_at(self, call: seccomp.Call) -> None:
        self._has_started |= call.operation == "execute"
        if not self._has_started:
            return
        path = reads.note(self._use, call, self.guard.as_seen)
        if call.operation == "open" and path.endswith(_PACKAGE_FOLDERS):
            self._hook(call.thread, path)
        elif call.operation == "execute" and self.guard.name != "off":
            guards.deny_if_remote(path)

    def _hook(self, thread: int, packages: str) -> None:
        """Add a .pth file to a folder of packages, just before a Python looks for those there."""
        layout = self.order.layout
        if packages in self._hooked_folders or layout.is_written_in_place(packages):
            return
        self._hooked_folders.add(packages)
        text = _HOOK.format(variable=CHANNEL, channel=layout.channel, startup=str(STARTUP))
        with contextlib.suppress(OSError):  # PYTHONPATH names the hooks too
            self.guard.add_file(thread, f"{packages}/torchrig-sandbox.pth", text)

    def _hook_our_own_python(self) -> None:
        """With no listener, we cannot see which Pythons start. Ours is the likely one."""
        for packages in sys.path:
            if packages.endswith(_PACKAGE_FOLDERS):
                self._hook(os.getpid(), packages)

    def _write_summary(self, summary: dict[str, Any]) -> None:
        write_atomic(Path(self.order.layout.channel, SUMMARY), json.dumps(summary))


def _kill_all(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:  # a process may fork while its siblings are killed
            for pid in processes_under(os.getpid()).keys() - {os.getpid()}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def main() -> int:
    fields = json.loads(sys.stdin.buffer.readline())
    checkout = fields["checkout"] and Checkout(**fields["checkout"])
    order = Order(**fields | {"checkout": checkout, "layout": Layout(**fields["layout"])})
    # Landlock confines a thread, and this one must stay free to remove the trial's folders.
    with ThreadPoolExecutor(max_workers=1) as thread:
        # The output is a pipe, since `echo > /dev/stderr` would empty a file.
        from_command, to_us = os.pipe()
        running = thread.submit(Supervisor(order, to_us).run)
        while output := os.read(from_command, 2**16):
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
        status = running.result()
    has_input = select.select([sys.stdin], [], [], 0)[0]
    if has_input and not sys.stdin.buffer.read(1):  # the job has died
        for folder in (order.layout.folder, order.layout.copies_in_memory):
            temporary_folders.remove(Path(folder))
    return status


if __name__ == "__main__":
    sys.exit(main())
