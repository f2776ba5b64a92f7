"""Has the kernel deny every write outside a few folders.

With Landlock, a thread gives up rights for good. It makes a ruleset of the rights to give up, adds
a rule for each place where it keeps them, and then applies the ruleset to itself. See landlock(7).
"""

import errno
import os
import struct
from collections.abc import Iterable

from torchrig.sandbox.kernel import libc

# The numbers of Landlock's three system calls.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446

_ASK_FOR_VERSION = 1
_RULE_FOR_A_FOLDER = 1
_OLDEST_VERSION = 3  # of Linux 6.2; earlier ones cannot stop a file from being truncated

# Each right is one bit.
_WRITE_FILE = 1 << 1
_TRUNCATE = 1 << 14
_CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 14))  # remove, make and move each kind of file
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | _CHANGE_ENTRIES


def allow_writes_only_in(paths: Iterable[str]) -> None:
    """Confine this thread, and all that it starts. This raises OSError if the kernel cannot."""
    version = libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    if version < _OLDEST_VERSION:
        raise libc.os_error(errno.ENOSYS)
    denied_rights = struct.pack("Q", _ALL_WRITES)
    ruleset = libc.call("syscall", _CREATE_RULESET, denied_rights, len(denied_rights), 0)
    for path in paths:
        if os.path.exists(path):
            _add_writable_path(ruleset, path)
    libc.give_up_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _add_writable_path(ruleset: int, path: str) -> None:
    rights = _ALL_WRITES if os.path.isdir(path) else _WRITE_FILE | _TRUNCATE
    descriptor = os.open(path, os.O_PATH)
    rule = struct.pack("=Qi", rights, descriptor)
    libc.call("syscall", _ADD_RULE, ruleset, _RULE_FOR_A_FOLDER, rule, 0)
    os.close(descriptor)
