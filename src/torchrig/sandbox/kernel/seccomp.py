"""Has the kernel pause a process at chosen system calls, until another process has answered them.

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

from torchrig.sandbox.kernel import libc, system_calls
from torchrig.sandbox.kernel.system_calls import AT_EMPTY_PATH, AT_FDCWD

_OLDEST_KERNEL = (5, 9)  # which can hand a descriptor to the paused process
_USUAL_PATH_BYTES, _MOST_PATH_BYTES = 256, 4096

# Classic BPF: instructions, the offsets of a call's fields, and what a filter can answer.
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_Instruction = tuple[int, int, int, int]  # code, steps to skip if true, and if false, constant

_SET_MODE_FILTER = 1
_KEEP_SPECULATION = 0x04  # older kernels would otherwise slow the process down, against Spectre
_NEW_LISTENER = 0x08
_FINISH_RECEIVED_CALLS = 0x20  # even if a signal comes meanwhile; since Linux 5.19

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_NOTIFICATION = struct.Struct("QI4xi12x6q")  # id, thread, call's number, arguments
_ANSWER = struct.Struct("QqiI")  # id, result, negative errno, flags
_DESCRIPTOR = struct.Struct("QIIII")  # id, flags, ours, theirs, their flags
_LET_THE_KERNEL_DO_IT = _AT_THIS_NUMBER = _WAKE_ON_THIS_CPU = 1


def intercept(operations: Collection[str], *, is_exhaustive: bool = False) -> int:
    """Pause this thread, and all that it starts, at these operations. Return the listener.

    With `is_exhaustive`, calls that might change a file unseen fail as if the kernel lacked them.
    This raises OSError if the kernel cannot do it, or if the thread already has a listener.
    """
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if release < _OLDEST_KERNEL or system_calls.MACHINE not in system_calls.ARCHITECTURES:
        raise libc.os_error(errno.ENOSYS)
    instructions = _filter(operations, is_exhaustive)
    code = b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(instructions), ctypes.addressof(buffer))

    def install(flags: int) -> int:
        return libc.call("syscall", system_calls.SECCOMP, _SET_MODE_FILTER, flags, program)

    libc.give_up_privileges()
    try:
        return install(_NEW_LISTENER | _KEEP_SPECULATION | _FINISH_RECEIVED_CALLS)
    except OSError:
        return install(_NEW_LISTENER | _KEEP_SPECULATION)


def _filter(operations: Collection[str], is_exhaustive: bool) -> list[_Instruction]:
    unknown = _NO_SUCH_CALL if is_exhaustive else _ALLOW
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_IF_EQUAL, 1, 0, system_calls.ARCHITECTURES[system_calls.MACHINE]),
        (_RETURN, 0, 0, unknown),
        (_LOAD, 0, 0, _NUMBER),
        (_IF_AT_LEAST, 0, 1, system_calls.FIRST_UNKNOWN),
        (_RETURN, 0, 0, unknown),
    ]
    if is_exhaustive:
        requests = [(_LOAD, 0, 0, _ARGUMENTS + 8)]
        for request in system_calls.SET_FLAGS_REQUESTS:
            requests += [(_IF_EQUAL, 0, 1, request), (_RETURN, 0, 0, _NO_SUCH_CALL)]
        requests.append((_RETURN, 0, 0, _ALLOW))
        program += [(_IF_EQUAL, 0, len(requests), system_calls.IOCTL), *requests]
    for number in system_calls.UNSUPPORTED:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, unknown)]
    for number, call in system_calls.BY_NUMBER.items():
        if call.operation not in operations:
            continue
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if call.operation == "stat" and "flags" in call.positions:
            # This is how the C library makes an fstat, which has no path and is very common.
            flags = _ARGUMENTS + 8 * call.positions["flags"]
            is_fstat = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, AT_EMPTY_PATH)]
            body = [*is_fstat, (_RETURN, 0, 0, _ALLOW), *body]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


@cache
def can_intercept() -> bool:
    """Whether a child of this process can get a listener, and this process can then serve it."""
    from_child, to_parent = os.pipe()
    child = os.fork()
    if child == 0:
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

    Every file that a script opens waits for this code, so it is written for speed.
    """

    def __init__(
        self, listener: int, identity: int, thread: int, number: int, *values: int
    ) -> None:
        self._listener = listener
        self._identity = identity
        self._kind = kind = system_calls.BY_NUMBER[number]
        self._values = values
        self._path: str | None = None
        self.thread = thread
        self.name = kind.name
        self.operation = kind.operation

    def wide(self, argument: str) -> int:
        """An argument of 64 bits, such as an address or a length."""
        position = self._kind.positions.get(argument)
        return self._kind.implied[argument] if position is None else self._values[position]

    def number(self, argument: str) -> int:
        """A signed argument of 32 bits. The rest of its register may hold anything."""
        return (self.wide(argument) + 2**31) % 2**32 - 2**31

    def position_of(self, argument: str) -> int:
        return self._kind.positions[argument]

    @property
    def path(self) -> str:
        if self._path is None:
            self._path = self.text("path")
        return self._path

    def text(self, argument: str) -> str:
        if not self.wide(argument):
            return ""
        data = self.read(argument, _USUAL_PATH_BYTES)
        if 0 not in data:
            data = self.read(argument, _MOST_PATH_BYTES)
        return os.fsdecode(data.partition(b"\0")[0])

    def folder(self, argument: str = "folder") -> str:
        """The path of the descriptor in this argument, or of the thread's working folder."""
        descriptor = self.number(argument)
        link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
        return os.readlink(f"/proc/{self.thread}/{link}")

    def umask(self) -> int:
        with open(f"/proc/{self.thread}/status", "rb") as status:
            return int(re.findall(rb"Umask:\s*(\d+)", status.read())[0], 8)

    def read(self, argument: str, size: int) -> bytes:
        """Read the memory that an argument points to. It may end before `size` bytes."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.wide(argument))
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def give(self, descriptor: int, flags: int, *, replacing: int | None = None) -> int:
        """Copy one of our descriptors into the thread's process, and return its number there."""
        placement = 0 if replacing is None else _AT_THIS_NUMBER
        fields = (self._identity, placement, descriptor, replacing or 0, flags & os.O_CLOEXEC)
        return fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(_DESCRIPTOR.pack(*fields)))

    def proceed(self) -> None:
        """Let the kernel carry the call out as it was made."""
        self._answer(0, 0, _LET_THE_KERNEL_DO_IT)

    def succeed(self, result: int = 0) -> None:
        self._answer(result, 0, 0)

    def fail(self, code: int) -> None:
        self._answer(0, -code, 0)

    def _answer(self, result: int, error: int, flags: int) -> None:
        try:  # noqa: SIM105
            fcntl.ioctl(self._listener, _SEND, _ANSWER.pack(self._identity, result, error, flags))
        except FileNotFoundError:
            pass  # the thread has been killed
