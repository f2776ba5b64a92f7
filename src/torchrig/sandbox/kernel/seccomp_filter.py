"""Builds the program by which the kernel decides which system calls to pause.

The program is in classic BPF. It has one register, into which it loads a field of the call. A test
of that register skips some instructions, and a return gives the verdict on the call.
"""

import errno
from collections.abc import Collection
from typing import NamedTuple

from torchrig.sandbox.kernel import system_calls
from torchrig.sandbox.kernel.system_calls import AT_EMPTY_PATH, SystemCall

# The codes of the instructions.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06

# The offsets of a call's fields, in bytes.
_NUMBER = 0
_ARCHITECTURE = 4
_ARGUMENTS = 16

# The verdicts.
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000  # pause the call, and tell the listener
_NO_SUCH_CALL = 0x00050000 | errno.ENOSYS


class Instruction(NamedTuple):
    """One instruction, with its fields in the order in which the kernel takes them."""

    code: int
    skip_if_true: int = 0
    skip_if_false: int = 0
    constant: int = 0


def build_filter(operations: Collection[str], *, is_exhaustive: bool) -> list[Instruction]:
    """Return a program that pauses the calls of these operations.

    With `is_exhaustive`, calls that might change a file unseen fail as if the kernel lacked them.
    """
    if_unknown = [_return(_NO_SUCH_CALL if is_exhaustive else _ALLOW)]

    # The calls of another architecture, such as a 32-bit program's, have other numbers.
    our_architecture = system_calls.ARCHITECTURES[system_calls.MACHINE]
    program = [_load(_ARCHITECTURE)]
    program.append(Instruction(_IF_EQUAL, skip_if_true=len(if_unknown), constant=our_architecture))
    program += if_unknown

    program.append(_load(_NUMBER))
    program += _branch(_IF_AT_LEAST, system_calls.FIRST_UNKNOWN, then=if_unknown)
    if is_exhaustive:
        program += _branch(_IF_EQUAL, system_calls.IOCTL, then=_refuse_setting_flags())
    for number in system_calls.UNSUPPORTED:
        program += _branch(_IF_EQUAL, number, then=if_unknown)
    for number, call in system_calls.BY_NUMBER.items():
        if call.operation in operations:
            program += _branch(_IF_EQUAL, number, then=_pause_call(call))
    program.append(_return(_ALLOW))
    return program


def _refuse_setting_flags() -> list[Instruction]:
    """Refuse an ioctl that sets a file's flags, and allow every other."""
    instructions = [_load_argument(1)]  # the request, in ioctl(descriptor, request, ...)
    for request in system_calls.SET_FLAGS_REQUESTS:
        instructions += _branch(_IF_EQUAL, request, then=[_return(_NO_SUCH_CALL)])
    instructions.append(_return(_ALLOW))
    return instructions


def _pause_call(call: SystemCall) -> list[Instruction]:
    """Pause the call, unless it is a `stat` of an open descriptor."""
    instructions = []
    if call.operation == "stat" and "flags" in call.positions:
        # This is how the C library makes an fstat, which has no path and is very common.
        instructions.append(_load_argument(call.positions["flags"]))
        instructions += _branch(_IF_ANY_BIT, AT_EMPTY_PATH, then=[_return(_ALLOW)])
    instructions.append(_return(_NOTIFY))
    return instructions


def _branch(test: int, constant: int, *, then: list[Instruction]) -> list[Instruction]:
    """Run `then` if the register passes the test against `constant`, and skip it otherwise."""
    return [Instruction(test, skip_if_false=len(then), constant=constant), *then]


def _load(offset: int) -> Instruction:
    return Instruction(_LOAD, constant=offset)


def _load_argument(position: int) -> Instruction:
    return _load(_ARGUMENTS + 8 * position)


def _return(verdict: int) -> Instruction:
    return Instruction(_RETURN, constant=verdict)
