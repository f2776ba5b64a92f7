"""The ways of guarding the user's files, in the order in which a trial tries them.

A trial is one guarded run of a command. A guard "sets a write aside" if it sends the write to a
temporary copy, which the command then sees in place of the real file. A listener is the descriptor
through which the supervisor gets the command's system calls, each paused until it is answered.

docs/guard.md says where each guard works. In all of them, it is the kernel that stops a write.
"""

import contextlib
import os
import shutil
from pathlib import Path

from torchrig.core.spec import GUARD_VARIABLE
from torchrig.sandbox.kernel import landlock, mounts, seccomp, system_calls
from torchrig.sandbox.layout import SHARED_MEMORY, Layout
from torchrig.sandbox.overlay import Overlays
from torchrig.sandbox.reads import WATCHED_OPERATIONS
from torchrig.sandbox.redirect import changes
from torchrig.sandbox.redirect.calls import RedirectedCalls
from torchrig.sandbox.redirect.restarts import Denied
from torchrig.sandbox.redirect.view import View

# What these programs start runs elsewhere, as no child of the command, and so outside any guard.
_REMOTE_PROGRAMS = (
    "srun",
    "sbatch",
    "salloc",
    "qsub",
    "bsub",
    "jsrun",
    "ssh",
    "rsh",
    "pdsh",
    "docker",
    "podman",
    "kubectl",
    "systemd-run",
)


class Guard:
    """What the supervisor asks of a guard.

    The supervisor calls `prepare`, and then forks the command's first process, which calls `enter`.
    While the command runs, each of its paused system calls goes to `answer`.

    This base class guards nothing, and is used only if the user asks for that.
    """

    name = "off"
    sets_writes_aside = False

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def enter(self) -> int | None:
        """Put the calling process under the guard, or raise OSError if this machine cannot.

        Return the listener for the process's system calls, if the kernel has one to give.
        """
        with contextlib.suppress(OSError):
            if seccomp.can_intercept():
                return seccomp.intercept(WATCHED_OPERATIONS)
        return None

    def prepare(self) -> None:
        """Set up the supervisor's side of the guard, or raise OSError if this machine cannot."""

    def answer(self, call: seccomp.Call) -> None:
        """Answer a system call at which the command has been paused."""
        call.proceed()

    def folder_as_seen(self, folder: str) -> str:
        """Return the command's path for a folder that it has open, given the kernel's path."""
        return folder

    def add_file(self, thread: int, path: str, text: str) -> None:
        """Make a file appear for the command alone, if this guard can.

        `thread` is the id of one of the command's threads, and `path` is as that thread sees it.
        """

    def written(self) -> dict[str, str]:
        """Map the path of each file that was set aside to where it is stored."""
        return {}


class Overlay(Guard):
    """Has the kernel set writes aside, with overlayfs. This needs root's right to mount."""

    name = "overlay"
    sets_writes_aside = True
    as_ordinary_user = False

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._overlays = Overlays(layout, as_ordinary_user=self.as_ordinary_user)

    def enter(self) -> int | None:
        # With a listener, the supervisor denies the remote programs and says why. Without one, they
        # can only be made impossible to run.
        blocked_programs = [] if seccomp.can_intercept() else _installed_remote_programs()
        self._overlays.enter(blocked_programs)
        return super().enter()

    def add_file(self, thread: int, path: str, text: str) -> None:
        if thread == os.getpid():  # the caller is itself inside the overlay
            Path(path).write_text(text)
            return
        with open(mounts.create_in_root_of(thread, path), "w") as file:
            file.write(text)

    def written(self) -> dict[str, str]:
        return self._overlays.written()


class UserOverlay(Overlay):
    """Uses overlayfs without being root, which leaves some folders read-only."""

    name = "user-overlay"
    as_ordinary_user = True


class Redirect(Guard):
    """Has the supervisor set writes aside, by answering each system call on a file itself."""

    name = "redirect"
    sets_writes_aside = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._view = View(layout)
        self._calls = RedirectedCalls(self._view)

    def prepare(self) -> None:
        """Confine the supervisor with Landlock, so that not even its mistakes reach a real file."""
        if not seccomp.can_intercept():
            raise OSError("seccomp has no listener to give")
        copies = [self.layout.copies, self.layout.copies_in_memory]
        with contextlib.suppress(OSError):
            landlock.allow_writes_only_in([*_paths_written_in_place(self.layout), *copies])

    def enter(self) -> int:
        operations = {call.operation for call in system_calls.BY_NUMBER.values()}
        return seccomp.intercept(operations, is_exhaustive=True)

    def answer(self, call: seccomp.Call) -> None:
        self._calls.answer(call)

    def folder_as_seen(self, folder: str) -> str:
        return self._view.path_of(folder)

    def add_file(self, thread: int, path: str, text: str) -> None:
        location = self._view.locate(thread, "/", path, follow=False, for_writing=True)
        changes.create(self._view, location, lambda stored: Path(stored).write_text(text))

    def written(self) -> dict[str, str]:
        return self._view.written()


class ReadOnly(Guard):
    """Sets nothing aside, and has Landlock refuse the writes. This is the last resort."""

    name = "read-only"

    def enter(self) -> int | None:
        landlock.allow_writes_only_in(_paths_written_in_place(self.layout))
        return super().enter()


_GUARDS_IN_ORDER = (Overlay, Redirect, UserOverlay, ReadOnly)


def guards_to_try() -> list[type[Guard]]:
    """Return the guard that the user's variable names, or else every guard, the best first."""
    wanted_name = os.environ.get(GUARD_VARIABLE)
    for guard_class in (*_GUARDS_IN_ORDER, Guard):
        if guard_class.name == wanted_name:
            return [guard_class]
    return list(_GUARDS_IN_ORDER)


def deny_if_remote(program: str) -> None:
    """Raise Denied if this program would start work that no guard of ours can cover."""
    if os.path.basename(program) in _REMOTE_PROGRAMS and os.path.exists(program):
        raise Denied(
            f"running {program}, since what that starts would be unguarded. Give the training "
            "command itself. For several hosts, set `nodes` in a study"
        )


def _paths_written_in_place(layout: Layout) -> list[str]:
    """List the places where Landlock must allow real writes.

    /dev is listed entry by entry, so as to leave out /dev/shm, where users keep files.
    """
    devices = [
        entry.path
        for entry in os.scandir("/dev")
        if entry.path != SHARED_MEMORY and not entry.is_symlink()
    ]
    return [*devices, "/proc", "/sys", layout.channel, layout.temporary, *layout.caches]


def _installed_remote_programs() -> list[str]:
    paths = [shutil.which(program) for program in _REMOTE_PROGRAMS]
    return [os.path.realpath(path) for path in paths if path]
