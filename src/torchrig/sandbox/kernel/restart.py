"""Has a paused thread make its system call again, with other arguments.

No process can change another's working folder, run a program for it or bind its socket. So for such
calls, the thread is stopped with ptrace for a moment, and its registers are changed. They are not
changed back, since the C library's wrappers of these calls do not rely on their old values.
"""

import ctypes
import os
import struct
from collections.abc import Callable

from torchrig.sandbox.kernel import libc
from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.kernel.system_calls import MACHINE

# Requests of ptrace(2), the interface that debuggers use.
_SEIZE = 0x4206  # attach to a thread
_INTERRUPT = 0x4207
_GET_REGISTERS = 0x4204
_SET_REGISTERS = 0x4205
_DETACH = 17

_GENERAL_REGISTERS = 1  # which set of registers to get or set
_ERESTARTNOINTR = 513  # the kernel's own code for "make this call again"
_ANY_THREAD = 0x40000000  # __WALL, with which waitpid(2) also waits for a thread
_RED_ZONE_BYTES = 128  # below the stack pointer, which a function may be using

# The size of ptrace's array of registers, and the positions in it of those that we use.
_REGISTER_COUNT = 27 if MACHINE == "x86_64" else 34
_STACK_POINTER = 19 if MACHINE == "x86_64" else 31
_ARGUMENT_REGISTERS = (14, 13, 12) if MACHINE == "x86_64" else (0, 1, 2)


class Stack:
    """The free part of the thread's stack, which holds what the new arguments point to."""

    def __init__(self, call: Call, pointer: int) -> None:
        self._call = call
        self._address = pointer - _RED_ZONE_BYTES

    def push(self, data: bytes) -> int:
        """Write `data` to the thread's stack, at a multiple of 8 bytes, and return its address."""
        self._address = (self._address - len(data)) // 8 * 8
        self._call.write(self._address, data)
        return self._address

    def push_text(self, text: str) -> int:
        return self.push(os.fsencode(text) + b"\0")


# Such a function pushes what it needs, and returns the new values of a call's arguments by name.
NewArguments = Callable[[Stack], dict[str, int]]


def restart_with_arguments(call: Call, make_arguments: NewArguments) -> dict[str, int]:
    """Answer `call` by restarting it, and return the arguments that were changed.

    This raises PermissionError, with the call unanswered, if ptrace is forbidden.
    """
    libc.call("ptrace", _SEIZE, call.thread, 0, 0)
    libc.call("ptrace", _INTERRUPT, call.thread, 0, 0)
    call.fail(_ERESTARTNOINTR)
    _, status = os.waitpid(call.thread, _ANY_THREAD)
    if not os.WIFSTOPPED(status):  # the thread has ended meanwhile
        return {}
    try:
        return _change_registers(call, make_arguments)
    finally:
        # The upper bits name a ptrace event, such as our interrupt. With none, a signal has stopped
        # the thread, and must still reach it.
        stopped_by_us = status >> 16
        signal_to_deliver = 0 if stopped_by_us else os.WSTOPSIG(status)
        libc.call("ptrace", _DETACH, call.thread, 0, signal_to_deliver)


def _change_registers(call: Call, make_arguments: NewArguments) -> dict[str, int]:
    registers = (ctypes.c_uint64 * _REGISTER_COUNT)()
    address_and_size = ctypes.create_string_buffer(
        struct.pack("PN", ctypes.addressof(registers), ctypes.sizeof(registers))
    )
    libc.call("ptrace", _GET_REGISTERS, call.thread, _GENERAL_REGISTERS, address_and_size)
    arguments = make_arguments(Stack(call, registers[_STACK_POINTER]))
    for name, value in arguments.items():
        registers[_ARGUMENT_REGISTERS[call.position_of(name)]] = value
    libc.call("ptrace", _SET_REGISTERS, call.thread, _GENERAL_REGISTERS, address_and_size)
    return arguments
