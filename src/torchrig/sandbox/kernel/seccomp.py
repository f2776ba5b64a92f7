"""Has the kernel pause a process at chosen system calls, until another process has answered them.

A process installs a filter, a tiny program that the kernel runs at each of its system calls. In
return it gets a listener, a file descriptor that it passes to another process. That process reads
each paused call from the listener, and lets it proceed, fails it, or supplies its result.

This is seccomp's user notification. It needs no privilege and no namespace, every program that the
process starts inherits it, and nothing can switch it off. See seccomp_unotify(2).
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import signal
import struct
import time
from collections.abc import Collection
from functools import cache

from torchrig.sandbox.kernel import libc, seccomp_filter, system_calls
from torchrig.sandbox.kernel.system_calls import AT_FDCWD

_OLDEST_KERNEL = (5, 9)  # which can hand a descriptor to the paused process
_USUAL_PATH_BYTES = 256
_MOST_PATH_BYTES = 4096

# The operation of seccomp(2) that installs a filter, and its flags.
_SET_MODE_FILTER = 1
_KEEP_SPECULATION = 0x04  # older kernels would otherwise slow the process down, against Spectre
_NEW_LISTENER = 0x08
_FINISH_RECEIVED_CALLS = 0x20  # even if a signal comes meanwhile; since Linux 5.19

# The ioctl requests that a listener takes, and the C structures that go with them.
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_NOTIFICATION = struct.Struct("QI4xi12x6q")  # id, thread, call's number, arguments
_ANSWER = struct.Struct("QqiI")  # id, result, negative errno, flags
_DESCRIPTOR = struct.Struct("QIIII")  # id, flags, ours, theirs, their flags
_LET_THE_KERNEL_DO_IT = 1  # a flag of _SEND
_AT_THIS_NUMBER = 1  # a flag of _ADD_DESCRIPTOR
_WAKE_ON_THIS_CPU = 1  # a flag of _SET_FLAGS


def intercept(operations: Collection[str], *, is_exhaustive: bool = False) -> int:
    """Pause this thread, and all that it starts, at these operations. Return the listener.

    With `is_exhaustive`, calls that might change a file unseen fail as if the kernel lacked them.
    This raises OSError if the kernel cannot do it, or if the thread already has a listener.
    """
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if release < _OLDEST_KERNEL or system_calls.MACHINE not in system_calls.ARCHITECTURES:
        raise libc.os_error(errno.ENOSYS)
    instructions = seccomp_filter.build_filter(operations, is_exhaustive=is_exhaustive)
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(instructions), ctypes.addressof(buffer))

    def install(flags: int) -> int:
        return libc.call("syscall", system_calls.SECCOMP, _SET_MODE_FILTER, flags, program)

    libc.give_up_privileges()
    try:
        return install(_NEW_LISTENER | _KEEP_SPECULATION | _FINISH_RECEIVED_CALLS)
    except OSError:  # the kernel may be too old for the last flag
        return install(_NEW_LISTENER | _KEEP_SPECULATION)


@cache
def can_intercept() -> bool:
    """Whether a child of this process can get a listener, and this process can then serve it."""
    from_child, to_parent = os.pipe()
    child = os.fork()
    if child == 0:  # it says that it has a listener, and then waits to be inspected and killed
        with contextlib.suppress(OSError):
            intercept([])
            os.write(to_parent, b".")
            time.sleep(60)
        os._exit(0)
    os.close(to_parent)
    works = bool(os.read(from_child, 1)) and can_inspect(child)
    os.close(from_child)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    return works


def can_inspect(pid: int) -> bool:
    """Whether this process may read the paths that `pid` passes. Yama can forbid that."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDWR))
    except OSError:
        return False
    return True


class Listener:
    """The receiving end. Once it is closed, every intercepted call fails."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        with contextlib.suppress(OSError):  # since Linux 6.6, and several times as fast
            fcntl.ioctl(descriptor, _SET_FLAGS, _WAKE_ON_THIS_CPU)

    def receive(self) -> "Call | None":
        """Take the next call, or return None if its thread has been killed meanwhile."""
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, notification)
        except FileNotFoundError:
            return None
        return Call(self.descriptor, *_NOTIFICATION.unpack(notification))


class Call:
    """One paused system call. Its thread waits until `proceed`, `succeed` or `fail` is called.

    An `argument` is one of the names that `system_calls` gives to the call's arguments, such as
    "path" or "flags".

    Every file that a script opens waits for this code, so it is written for speed.
    """

    def __init__(
        self, listener: int, identity: int, thread: int, number: int, *values: int
    ) -> None:
        self._listener = listener
        self._identity = identity
        kind = system_calls.BY_NUMBER[number]
        self._kind = kind
        self._values = values
        self._path: str | None = None
        self.thread = thread
        self.name = kind.name
        self.operation = kind.operation

    def wide_number(self, argument: str) -> int:
        """Return an argument of 64 bits, such as an address or a length."""
        position = self._kind.positions.get(argument)
        return self._kind.implied[argument] if position is None else self._values[position]

    def number(self, argument: str) -> int:
        """Return a signed argument of 32 bits. The rest of its register may hold anything."""
        return (self.wide_number(argument) + 2**31) % 2**32 - 2**31

    def position_of(self, argument: str) -> int:
        return self._kind.positions[argument]

    @property
    def path(self) -> str:
        if self._path is None:
            self._path = self.text("path")
        return self._path

    def text(self, argument: str) -> str:
        """Read the C string that an argument points to. A null pointer gives an empty string."""
        if not self.wide_number(argument):
            return ""
        data = self.read(argument, _USUAL_PATH_BYTES)
        if 0 not in data:
            data = self.read(argument, _MOST_PATH_BYTES)
        return os.fsdecode(data.partition(b"\0")[0])

    def folder(self, argument: str = "folder") -> str:
        """Return the path of the descriptor in this argument, or of the thread's working folder."""
        descriptor = self.number(argument)
        link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
        return os.readlink(f"/proc/{self.thread}/{link}")

    def umask(self) -> int:
        """Return the permission bits that the thread withholds from the files that it creates."""
        with open(f"/proc/{self.thread}/status", "rb") as status:
            return int(re.findall(rb"Umask:\s*(\d+)", status.read())[0], 8)

    def read(self, argument: str, size: int) -> bytes:
        """Read the memory that an argument points to. It may end before `size` bytes."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.wide_number(argument))
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        """Write `data` into the thread's memory, as the kernel does with a call's output."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def give_descriptor(self, descriptor: int, flags: int, *, replacing: int | None = None) -> int:
        """Copy one of our descriptors into the thread's process, and return its number there.

        With `replacing`, the copy takes that number, in place of what the process had open there.
        """
        placement = 0 if replacing is None else _AT_THIS_NUMBER
        fields = (self._identity, placement, descriptor, replacing or 0, flags & os.O_CLOEXEC)
        return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(_DESCRIPTOR.pack(*fields)))

    def proceed(self) -> None:
        """Let the kernel carry the call out as it was made."""
        self._answer(0, 0, _LET_THE_KERNEL_DO_IT)

    def succeed(self, result: int = 0) -> None:
        """Make the call return `result`, without the kernel carrying it out."""
        self._answer(result, 0, 0)

    def fail(self, code: int) -> None:
        """Make the call fail with the errno `code`, without the kernel carrying it out."""
        self._answer(0, -code, 0)

    def _answer(self, result: int, error: int, flags: int) -> None:
        try:  # noqa: SIM105
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(self._identity, result, error, flags))
        except FileNotFoundError:
            pass  # the thread has been killed
