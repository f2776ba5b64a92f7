"""Has the kernel deny every write outside a few folders. See landlock(7)."""

import errno
import os
import struct
from collections.abc import Iterable

from torchrig.sandbox.kernel import libc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = _RULE_FOR_A_FOLDER = 1
_OLDEST_VERSION = 3  # of Linux 6.2; earlier ones cannot stop a file from being truncated
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 14))  # remove, make and move each kind of file
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | _CHANGE_ENTRIES


def allow_writes_only_in(paths: Iterable[str]) -> None:
    """Confine this thread, and all that it starts. This raises OSError if the kernel cannot."""
    if libc.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION) < _OLDEST_VERSION:
        raise libc.os_error(errno.ENOSYS)
    handled = struct.pack("Q", _ALL_WRITES)
    ruleset = libc.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in filter(os.path.exists, paths):
        rights = _ALL_WRITES if os.path.isdir(path) else _WRITE_FILE | _TRUNCATE
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights, descriptor)
        libc.call("syscall", _ADD_RULE, ruleset, _RULE_FOR_A_FOLDER, rule, 0)
        os.close(descriptor)
    libc.give_up_privileges()
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
