"""Carries out the command's system calls on the view, in place of the kernel.

There is a method for each operation of `system_calls`. It returns the call's result, or None to
let the kernel make the call, which it does only where nothing real can change by that.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Callable

from torchrig.sandbox.kernel import libc, restart, system_calls
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.kernel.system_calls import (
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
)
from torchrig.sandbox.redirect import changes
from torchrig.sandbox.redirect.listings import Listings
from torchrig.sandbox.redirect.view import Location, View, is_folder, is_named_file

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RENAME_NOREPLACE = 1
_STAT_BYTES = 144 if system_calls.MACHINE == "x86_64" else 128
_STATX_BYTES, _STATFS_BYTES = 256, 120


class Denied(Exception):
    """A change that cannot be set aside. The text says what it was."""


class _Restarted(Exception):
    """The call has been answered, and the thread will make it again."""


class RedirectedCalls:
    def __init__(self, view: View) -> None:
        self.view = view
        self._listings = Listings(view)
        self._restarted_threads: set[int] = set()

    def answer(self, call: Call) -> None:
        """Answer the call, or raise Denied and leave that to the caller."""
        try:
            result = getattr(self, call.operation)(call)
        except _Restarted:
            return
        except OSError as error:
            call.fail(error.errno or errno.EIO)
            return
        if result is None:
            call.proceed()
        else:
            call.succeed(result)

    def open(self, call: Call) -> int | None:
        flags, mode = call.number("flags"), call.number("mode")
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or must_be_new)
        is_writing = bool(flags & _WRITING) and not flags & os.O_PATH
        location = self._locate(call, follow=follow, for_writing=is_writing)
        if location.is_unchanged and (not is_writing or self._is_in_place(location)):
            return None
        if flags & os.O_PATH:  # such a descriptor cannot be handed over
            flags &= os.O_DIRECTORY | os.O_CLOEXEC | os.O_NOFOLLOW

        def open_stored(stored: str) -> int:
            return os.open(stored, flags, mode)

        if must_be_new or (flags & os.O_CREAT and not location.exists()):
            descriptor = changes.create(self.view, location, open_stored)
        elif flags & os.O_TMPFILE == os.O_TMPFILE:
            descriptor = open_stored(os.path.dirname(self.view.free_place(location)))
        elif flags & (_WRITING & ~os.O_CREAT) and _is_file(location):
            keep_content = not flags & os.O_TRUNC
            descriptor = open_stored(self.view.writable(location, keep_content=keep_content))
        elif location.is_unchanged:  # it exists, and is a device, or is not to be written
            location.existing()
            return None
        else:
            descriptor = open_stored(self._never_blocking(location))
        try:
            return call.give(descriptor, flags)
        finally:
            os.close(descriptor)

    def stat(self, call: Call) -> int | None:
        location = self._locate(call)
        if location.is_unchanged:
            return None
        stored, flags = location.existing(), call.number("flags")
        buffer = ctypes.create_string_buffer(_STATX_BYTES)
        if call.name == "statx":
            size = _STATX_BYTES
            _system_call("statx", AT_FDCWD, stored, flags, call.number("mask"), buffer)
        elif call.name == "statfs":
            size = _STATFS_BYTES
            _system_call("statfs", stored, buffer)
        else:
            size = _STAT_BYTES
            _system_call("newfstatat", AT_FDCWD, stored, buffer, flags)
        call.write(call.wide("buffer"), buffer.raw[:size])
        return 0

    def access(self, call: Call) -> int | None:
        """Everything can be written, also on a container's read-only mounts."""
        location, mode = self._locate(call), call.number("mode")
        if location.is_unchanged and (not mode & os.W_OK or self._is_in_place(location)):
            return None
        if not os.access(location.existing(), mode & ~os.W_OK, follow_symlinks=False):
            raise os_error(errno.EACCES)
        return 0

    def read_link(self, call: Call) -> int | None:
        location = self._locate(call, follow=False)
        if location.is_unchanged:
            return None
        target = os.fsencode(os.readlink(location.existing()))[: call.number("size")]
        call.write(call.wide("buffer"), target)
        return len(target)

    def list_folder(self, call: Call) -> int | None:
        return self._listings.answer(call)

    def get_working_folder(self, call: Call) -> int | None:
        stored = call.folder()
        path = self.view.path_of(stored)
        if path == stored:
            return None
        data = os.fsencode(path) + b"\0"
        if len(data) > call.wide("size"):
            raise os_error(errno.ERANGE)
        call.write(call.wide("buffer"), data)
        return len(data)

    def set_working_folder(self, call: Call) -> None:
        if call.thread in self._restarted_threads:
            self._restarted_threads.remove(call.thread)
            return
        location = self._locate(call)
        if not location.is_unchanged and not self._is_edited_script(call, location):
            self._restart(call, location.existing())

    execute = set_working_folder

    def make_folder(self, call: Call) -> int:
        mode = call.number("mode")
        return self._create(call, lambda stored: os.mkdir(stored, mode))

    def symlink(self, call: Call) -> int:
        return self._create(call, lambda stored: os.symlink(call.text("target"), stored))

    def link(self, call: Call) -> int:
        """A real file is copied first, or a write through its new name would reach it."""
        follow = bool(call.number("flags") & AT_SYMLINK_FOLLOW)
        old, new = self._locate(call, follow=follow, for_writing=True), self._locate_new(call)
        if is_folder(old.existing()):
            raise os_error(errno.EPERM)

        def link_to(stored: str) -> None:
            source = self.view.writable(old)
            libc.call("linkat", AT_FDCWD, source, AT_FDCWD, stored, call.number("flags"))

        changes.create(self.view, new, link_to)
        return 0

    def remove(self, call: Call) -> int:
        as_folder = bool(call.number("flags") & AT_REMOVEDIR)
        changes.remove(self.view, self._locate_entry(call), as_folder=as_folder)
        return 0

    def rename(self, call: Call) -> int:
        old, new = self._locate_entry(call), self._locate_new(call)
        if call.number("flags") & ~_RENAME_NOREPLACE:
            raise os_error(errno.EINVAL)  # as on a file system that cannot exchange two names
        if call.number("flags") and new.exists():
            raise os_error(errno.EEXIST)
        changes.rename(self.view, old, new)
        return 0

    def truncate(self, call: Call) -> int:
        length = call.wide("length")
        location = self._locate(call, for_writing=True)
        os.truncate(self.view.writable(location, keep_content=length > 0), length)
        return 0

    def set_mode(self, call: Call) -> int | None:
        return self._set_metadata(call, lambda stored: os.chmod(stored, call.number("mode")))

    def set_times(self, call: Call) -> int | None:
        def set_on(stored: str) -> None:
            times = call.read("times", struct.calcsize("4q")) if call.wide("times") else None
            if call.name == "utimensat":
                _system_call("utimensat", AT_FDCWD, stored, times, AT_SYMLINK_NOFOLLOW)
            else:
                _system_call("utime" if call.name == "utime" else "utimes", stored, times)

        return self._set_metadata(call, set_on)

    def set_owner(self, call: Call) -> int:
        """A trial has no use for owners, so this only has to succeed."""
        self._locate(call).existing()
        return 0

    def get_attribute(self, call: Call) -> None:
        location = self._locate(call)
        if not location.is_unchanged:
            location.existing()
            raise os_error(errno.ENOTSUP)

    def set_attribute(self, call: Call) -> None:
        raise os_error(errno.ENOTSUP)  # as on a file system without extended attributes

    def make_special_file(self, call: Call) -> None:
        self._require_in_place(self._locate_entry(call), "a named pipe or a device")

    def bind(self, call: Call) -> None:
        address = call.read("address", call.number("size"))
        (family,) = struct.unpack_from("H", address)
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if family == socket.AF_UNIX and path:
            location = self.view.locate(
                call.thread, call.folder(), path, follow=False, for_writing=True
            )
            self._require_in_place(location, "a socket")

    def _locate(self, call: Call, *, follow: bool = True, for_writing: bool = False) -> Location:
        path = call.path
        if call.operation != "open" and call.number("flags") & AT_SYMLINK_NOFOLLOW:
            follow = False
        if path.startswith("/"):
            return self.view.locate(call.thread, "/", path, follow=follow, for_writing=for_writing)
        if not path and call.wide("path") and call.operation in ("open", "stat", "access"):
            raise os_error(errno.ENOENT)
        start = call.folder()
        if not is_named_file(start) and call.number("folder") != AT_FDCWD:
            start = f"/proc/{call.thread}/fd/{call.number('folder')}"
        return self.view.locate(call.thread, start, path, follow=follow, for_writing=for_writing)

    def _locate_entry(self, call: Call, path: str = "path", folder: str = "folder") -> Location:
        """Locate a name that is to be made or removed, and not what it may be a link to."""
        text = call.text(path)
        if not text:
            raise os_error(errno.ENOENT)
        start = "/" if text.startswith("/") else call.folder(folder)
        text = text.rstrip("/") or "/"
        return self.view.locate(call.thread, start, text, follow=False, for_writing=True)

    def _locate_new(self, call: Call) -> Location:
        return self._locate_entry(call, "new_path", "new_folder")

    def _is_in_place(self, location: Location) -> bool:
        return self.view.layout.is_written_in_place(os.path.join(location.folder, location.name))

    def _require_in_place(self, location: Location, what: str) -> None:
        if not (location.is_unchanged and self._is_in_place(location)):
            path = os.path.join(self.view.path_of(location.folder), location.name)
            raise Denied(f"making {what} at {path}. Make it under $TMPDIR")

    def _create(self, call: Call, make: Callable[[str], None]) -> int:
        changes.create(self.view, self._locate_entry(call), make)
        return 0

    def _set_metadata(self, call: Call, set_on: Callable[[str], None]) -> int | None:
        """A real folder keeps its mode and times, and the call succeeds all the same."""
        location = self._locate(call, for_writing=True)
        if location.is_unchanged and self._is_in_place(location):
            return None
        stored = location.existing()
        if _is_file(location):
            set_on(self.view.writable(location))
        elif self.view.is_copy(stored) or self._is_in_place(location):
            set_on(stored)
        return 0

    def _never_blocking(self, location: Location) -> str:
        """Opening a named pipe would wait for a process that is itself waiting for an answer."""
        stored = location.existing()
        if stat.S_ISFIFO(os.lstat(stored).st_mode):
            raise Denied(f"opening the named pipe {stored} by a path that the command has changed")
        return stored

    def _is_edited_script(self, call: Call, location: Location) -> bool:
        """Whether the kernel would start the right interpreter, which then opens the new text.

        That keeps the script's own path as its `$0`.
        """
        real = os.path.join(call.folder(), call.path)
        if call.operation != "execute" or not os.access(real, os.X_OK):
            return False
        with open(real, "rb") as old, open(location.existing(), "rb") as new:
            first_line = old.readline(256)
            return first_line.startswith(b"#!") and first_line == new.readline(256)

    def _restart(self, call: Call, stored: str) -> None:
        try:
            restart.with_path(call, stored)
        except PermissionError:
            raise Denied(
                f"entering or running {call.path}, which the command has made itself, since "
                "ptrace is forbidden here"
            ) from None
        self._restarted_threads.add(call.thread)
        raise _Restarted


def _is_file(location: Location) -> bool:
    return stat.S_ISREG(os.lstat(location.existing()).st_mode)


def _system_call(name: str, *arguments: object) -> None:
    libc.call("syscall", system_calls.NUMBERS[name], *arguments)
