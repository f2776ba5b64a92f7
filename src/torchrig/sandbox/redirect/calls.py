"""Carries out the command's system calls on the view, in place of the kernel.

The view is the real files with the command's own changes laid over them. A file is "stored" at some
path on the real disk: its own, or that of a copy. A few folders, such as caches, are "in place",
which means that writes to them are real.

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

from torchrig.sandbox.kernel import libc, system_calls
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.kernel.system_calls import (
    AT_EMPTY_PATH,
    AT_FDCWD,
    AT_REMOVEDIR,
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
)
from torchrig.sandbox.redirect import changes
from torchrig.sandbox.redirect.listings import Listings
from torchrig.sandbox.redirect.restarts import Denied, Restarted, Restarts
from torchrig.sandbox.redirect.view import Location, View, is_folder, is_named_file

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RENAME_NOREPLACE = 1
_STAT_BYTES = 144 if system_calls.MACHINE == "x86_64" else 128
_STATX_BYTES = 256
_STATFS_BYTES = 120
# The offset of a file's modification time in the results of stat and statx.
_MODIFIED_IN_STAT = 88
_MODIFIED_IN_STATX = 112


class RedirectedCalls:
    """Answers each paused call so that the command sees the view, and no real file changes."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._listings = Listings(view)
        self._restarts = Restarts(view)

    def answer(self, call: Call) -> None:
        """Answer the call. If this raises Denied, the call is still waiting for its answer."""
        try:
            if self._restarts.consume_expected(call):
                result = None
            else:
                result = getattr(self, call.operation)(call)
        except Restarted:
            return
        except OSError as error:
            call.fail(error.errno or errno.EIO)
            return
        if result is None:
            call.proceed()
        else:
            call.succeed(result)

    def open(self, call: Call) -> int | None:
        """Open the file where it is stored. A real file is copied before it is written."""
        flags = call.number("flags")
        must_be_new = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or must_be_new)
        is_writing = bool(flags & _WRITING) and not flags & os.O_PATH
        location = self._locate(call, follow=follow, for_writing=is_writing)
        if location.is_unchanged and (not is_writing or self._is_in_place(location)):
            return None  # the kernel finds the right file, and the call is a read or a real write
        may_create = is_writing and flags & os.O_CREAT
        if must_be_new or (may_create and not location.exists()):
            os.umask(call.umask())
            return changes.create(
                self.view, location, lambda stored: _open_for_command(call, stored)
            )
        if is_writing and flags & os.O_TMPFILE == os.O_TMPFILE:  # a new file that has no name
            os.umask(call.umask())
            return _open_for_command(call, os.path.dirname(self.view.new_copy_path(location)))
        if is_writing and _is_file(location):
            keep_content = not flags & os.O_TRUNC
            return _open_for_command(
                call, self.view.make_writable(location, keep_content=keep_content)
            )
        if location.is_unchanged:  # a device or a named pipe, or a folder, which the kernel refuses
            return None
        if not (_is_file(location) or is_folder(location.require_stored())):
            # We could not hand over a descriptor of a link, and opening a named pipe would block.
            self._restarts.restart_with_stored_path(call, location)  # raises Restarted
        return _open_for_command(call, location.require_stored())

    def stat(self, call: Call) -> int | None:
        """Describe the stored file, and write the description into the command's buffer."""
        location = self._locate(call)
        changed_at_ns = self.view.changed_at_ns.get(location.stored or "")
        if location.is_unchanged and changed_at_ns is None:
            return None
        stored = location.require_stored()
        flags = call.number("flags")
        buffer = ctypes.create_string_buffer(_STATX_BYTES)
        if call.name == "statfs":
            _system_call("statfs", stored, buffer)
            call.write(call.wide_number("buffer"), buffer.raw[:_STATFS_BYTES])
            return 0
        if call.name == "statx":
            size = _STATX_BYTES
            time_offset = _MODIFIED_IN_STATX
            _system_call("statx", AT_FDCWD, stored, flags, call.number("mask"), buffer)
        else:
            size = _STAT_BYTES
            time_offset = _MODIFIED_IN_STAT
            _system_call("newfstatat", AT_FDCWD, stored, buffer, flags)
        if changed_at_ns:  # Python's imports go by a folder's time
            seconds, nanoseconds = divmod(changed_at_ns, 10**9)
            struct.pack_into("qq", buffer, time_offset, seconds, nanoseconds)
        call.write(call.wide_number("buffer"), buffer.raw[:size])
        return 0

    def access(self, call: Call) -> int | None:
        """Say that every file can be written, even on a read-only mount, since a copy can be."""
        location = self._locate(call)
        mode = call.number("mode")
        if location.is_unchanged and (not mode & os.W_OK or self._is_in_place(location)):
            return None
        if not os.access(location.require_stored(), mode & ~os.W_OK, follow_symlinks=False):
            raise os_error(errno.EACCES)
        return 0

    def read_link(self, call: Call) -> int | None:
        location = self._locate(call, follow=False)
        if location.is_unchanged:
            return None
        target = os.fsencode(os.readlink(location.require_stored()))[: call.number("size")]
        call.write(call.wide_number("buffer"), target)
        return len(target)

    def list_folder(self, call: Call) -> int | None:
        return self._listings.answer(call)

    def get_working_folder(self, call: Call) -> int | None:
        """Give the path that the command knows, if its working folder is stored elsewhere."""
        stored = call.folder()
        path = self.view.path_of(stored)
        if path == stored:
            return None
        data = os.fsencode(path) + b"\0"
        if len(data) > call.wide_number("size"):
            raise os_error(errno.ERANGE)
        call.write(call.wide_number("buffer"), data)
        return len(data)

    def set_working_folder(self, call: Call) -> None:
        location = self._locate(call)
        if not location.is_unchanged:
            self._restarts.restart_with_stored_path(call, location)

    def execute(self, call: Call) -> None:
        location = self._locate(call)
        if not location.is_unchanged:
            self._restarts.execute(call, location)

    def make_folder(self, call: Call) -> int:
        os.umask(call.umask())
        return self._create(call, lambda stored: os.mkdir(stored, call.number("mode")))

    def symlink(self, call: Call) -> int:
        return self._create(call, lambda stored: os.symlink(call.text("target"), stored))

    def link(self, call: Call) -> int:
        """Make a hard link. A real file is copied first, or writes to the link would reach it."""
        follow = bool(call.number("flags") & AT_SYMLINK_FOLLOW)
        old = self._locate(call, follow=follow, for_writing=True)
        new = self._locate_new(call)
        if is_folder(old.require_stored()):
            raise os_error(errno.EPERM)

        def link_to(stored: str) -> None:
            source = self.view.make_writable(old)
            libc.call("linkat", AT_FDCWD, source, AT_FDCWD, stored, call.number("flags"))

        changes.create(self.view, new, link_to)
        return 0

    def remove(self, call: Call) -> int:
        as_folder = bool(call.number("flags") & AT_REMOVEDIR)
        changes.remove(self.view, self._locate_entry(call), as_folder=as_folder)
        return 0

    def rename(self, call: Call) -> int:
        old = self._locate_entry(call)
        new = self._locate_new(call)
        if call.number("flags") & ~_RENAME_NOREPLACE:
            raise os_error(errno.EINVAL)  # as on a file system that cannot exchange two names
        if call.number("flags") and new.exists():
            raise os_error(errno.EEXIST)
        changes.rename(self.view, old, new)
        return 0

    def truncate(self, call: Call) -> int:
        length = call.wide_number("length")
        location = self._locate(call, for_writing=True)
        os.truncate(self.view.make_writable(location, keep_content=length > 0), length)
        return 0

    def set_mode(self, call: Call) -> int | None:
        return self._set_metadata(call, lambda stored: os.chmod(stored, call.number("mode")))

    def set_times(self, call: Call) -> int | None:
        def set_times_on(stored: str) -> None:
            times = call.read("times", struct.calcsize("4q")) if call.wide_number("times") else None
            if call.name == "utimensat":
                _system_call("utimensat", AT_FDCWD, stored, times, AT_SYMLINK_NOFOLLOW)
            else:
                _system_call("utime" if call.name == "utime" else "utimes", stored, times)

        return self._set_metadata(call, set_times_on)

    def set_owner(self, call: Call) -> int:
        """Only check that the file exists, since a trial has no use for owners."""
        self._locate(call).require_stored()
        return 0

    def get_attribute(self, call: Call) -> None:
        """Let the kernel read a real file's extended attributes. A changed file has none."""
        location = self._locate(call)
        if not location.is_unchanged:
            location.require_stored()
            raise os_error(errno.ENOTSUP)

    def set_attribute(self, call: Call) -> None:
        raise os_error(errno.ENOTSUP)  # as on a file system without extended attributes

    def make_special_file(self, call: Call) -> int:
        """Answer `mknod`, which makes a named pipe, a socket or an empty file. Deny a device."""
        mode = call.number("mode")
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise Denied(f"making a device at {self.view.path_at(self._locate_entry(call))}")
        os.umask(call.umask())
        return self._create(call, lambda stored: os.mknod(stored, mode))

    def bind(self, call: Call) -> None:
        """Have the command make its Unix socket's file among the copies."""
        location = self._locate_socket(call)
        if location and not (location.is_unchanged and self._is_in_place(location)):
            # Only the place is reserved here, since it is the kernel that makes the file.
            stored = changes.create(self.view, location, lambda place: place)
            self._restarts.restart_with_socket_at(call, location, stored)

    def connect(self, call: Call) -> None:
        location = self._locate_socket(call)
        if location and not location.is_unchanged:
            self._restarts.restart_with_socket_at(call, location, location.require_stored())

    def _locate(self, call: Call, *, follow: bool = True, for_writing: bool = False) -> Location:
        """Find where the call's path leads. `follow` says whether a final link is followed."""
        path = call.path
        if call.operation != "open" and call.number("flags") & AT_SYMLINK_NOFOLLOW:
            follow = False
        if path.startswith("/"):
            return self.view.locate(call.thread, "/", path, follow=follow, for_writing=for_writing)
        # A null pointer stands for the descriptor's own file. So does an empty string with the flag
        # AT_EMPTY_PATH, which `open` does not have. Without the flag, it names nothing.
        is_empty_string = not path and call.wide_number("path") != 0
        may_be_empty = call.operation != "open" and call.number("flags") & AT_EMPTY_PATH
        if is_empty_string and not may_be_empty and call.operation in ("open", "stat", "access"):
            raise os_error(errno.ENOENT)
        start = call.folder()
        if not is_named_file(start) and call.number("folder") != AT_FDCWD:
            # The descriptor's file was deleted or never had a name, so reach it through /proc.
            start = f"/proc/{call.thread}/fd/{call.number('folder')}"
        return self.view.locate(call.thread, start, path, follow=follow, for_writing=for_writing)

    def _locate_entry(self, call: Call, path: str = "path", folder: str = "folder") -> Location:
        """Locate a name that is to be made or removed, and not what it may be a link to.

        `path` and `folder` name the two arguments of the call that say where the entry is.
        """
        text = call.text(path)
        if not text:
            raise os_error(errno.ENOENT)
        start = "/" if text.startswith("/") else call.folder(folder)
        text = text.rstrip("/") or "/"
        return self.view.locate(call.thread, start, text, follow=False, for_writing=True)

    def _locate_new(self, call: Call) -> Location:
        """Locate the new name of a rename or a hard link."""
        return self._locate_entry(call, "new_path", "new_folder")

    def _is_in_place(self, location: Location) -> bool:
        """Say whether this is one of the few places, such as a cache, where writes are real."""
        return self.view.layout.is_written_in_place(os.path.join(location.folder, location.name))

    def _locate_socket(self, call: Call) -> Location | None:
        """Locate the file of a Unix socket. Return None for any socket that has no path."""
        address = call.read("address", call.number("size"))
        # The address has two bytes for its family, and then a path that ends with a zero.
        path = os.fsdecode(address[2:].partition(b"\0")[0])
        if not (path and address.startswith(struct.pack("H", socket.AF_UNIX))):
            return None
        return self.view.locate(call.thread, call.folder(), path, follow=True, for_writing=True)

    def _create(self, call: Call, make: Callable[[str], None]) -> int:
        changes.create(self.view, self._locate_entry(call), make)
        return 0

    def _set_metadata(self, call: Call, set_metadata: Callable[[str], None]) -> int | None:
        """Set a mode or times on a copy. A real folder keeps its own, and the call succeeds."""
        location = self._locate(call, for_writing=True)
        if location.is_unchanged and self._is_in_place(location):
            return None
        stored = location.require_stored()
        if _is_file(location) and self.view.is_current(location):
            set_metadata(self.view.make_writable(location))
        elif self.view.is_copy(stored) or self._is_in_place(location):
            set_metadata(stored)
        return 0


def _open_for_command(call: Call, stored: str) -> int:
    """Open a file as the call asks, and return the descriptor that the command then has of it."""
    flags = call.number("flags")
    if flags & os.O_PATH:  # such a descriptor cannot be handed over
        flags &= os.O_DIRECTORY | os.O_CLOEXEC
    descriptor = os.open(stored, flags, call.number("mode"))
    try:
        return call.give_descriptor(descriptor, flags)
    finally:
        os.close(descriptor)


def _is_file(location: Location) -> bool:
    return stat.S_ISREG(os.lstat(location.require_stored()).st_mode)


def _system_call(name: str, *arguments: object) -> None:
    libc.call("syscall", system_calls.NUMBERS[name], *arguments)
