"""Has a paused thread make its system call again, with another path.

No process can change another's working folder, or run a program for it. So for `chdir` and
`execve`, the thread is stopped with ptrace for a moment, and one of its registers is changed.
"""

import ctypes
import os
import struct

from torchrig.sandbox.kernel import libc
from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.kernel.system_calls import MACHINE

_DETACH, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4205, 0x4206, 0x4207
_GENERAL_REGISTERS = 1
_ERESTARTNOINTR = 513  # the kernel's own code for "make this call again"
_ANY_THREAD = 0x40000000
_RED_ZONE_BYTES = 128  # below the stack pointer, which a function may be using
# The number of registers, and the places of the stack pointer and of the first two arguments.
_COUNT, _STACK_POINTER, _ARGUMENTS = (27, 19, (14, 13)) if MACHINE == "x86_64" else (34, 31, (0, 1))


def with_path(call: Call, path: str) -> None:
    """Answer `call` by restarting it. This raises OSError, unanswered, if ptrace is forbidden."""
    libc.call("ptrace", _SEIZE, call.thread, 0, 0)
    libc.call("ptrace", _INTERRUPT, call.thread, 0, 0)
    call.fail(_ERESTARTNOINTR)
    _, status = os.waitpid(call.thread, _ANY_THREAD)
    if not os.WIFSTOPPED(status):
        return
    try:
        _point_at(call, os.fsencode(path) + b"\0")
    finally:
        stopped_by_us = status >> 16
        libc.call("ptrace", _DETACH, call.thread, 0, 0 if stopped_by_us else os.WSTOPSIG(status))


def _point_at(call: Call, path: bytes) -> None:
    registers = (ctypes.c_uint64 * _COUNT)()
    vector = ctypes.create_string_buffer(
        struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
    )
    libc.call("ptrace", _GET_REGISTERS, call.thread, _GENERAL_REGISTERS, vector)
    address = registers[_STACK_POINTER] - _RED_ZONE_BYTES - len(path)
    call.write(address, path)
    registers[_ARGUMENTS[call.position_of("path")]] = address
    libc.call("ptrace", _SET_REGISTERS, call.thread, _GENERAL_REGISTERS, vector)
