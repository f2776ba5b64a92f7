"""Calls into the C library, with failures raised as OSError."""

import ctypes
import os
from typing import Any

# Options of prctl(2), which changes the settings of a process.
PR_SET_CHILD_SUBREAPER = 36  # adopt each descendant whose parent has ended
PR_SET_NO_NEW_PRIVS = 38
_LIBRARY = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: Any) -> int:
    """Call a function that returns -1 on failure. Text is passed as a path, and None as NULL."""
    result: int = getattr(_LIBRARY, function)(*map(_as_c_value, arguments))
    if result == -1:
        raise os_error(ctypes.get_errno())
    return result


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def give_up_privileges() -> None:
    """Make setuid programs run without their privileges, as seccomp and Landlock require first."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def _as_c_value(value: Any) -> Any:
    if isinstance(value, int):
        return ctypes.c_long(value)  # ctypes would pass 32 bits
    if isinstance(value, str):
        return os.fsencode(value)
    return value
