"""Words why a command stopped early, from its exit status and its output."""

import errno
import os
import re
import signal

_LAST_LINES = 20
# How the kernel says that a guard has denied a write, where no listener of ours was asked.
_SIGNS_OF_A_DENIAL = {
    "overlay": (errno.EROFS, errno.EXDEV),
    "user-overlay": (errno.EROFS, errno.EXDEV, errno.EOVERFLOW, errno.EACCES),
    "read-only": (errno.EACCES, errno.EXDEV),
}


def ending(status: int) -> str:
    if status == 0:
        return "ended"
    if status == 128 + signal.SIGKILL:
        return "was killed, most likely for running out of memory,"
    if status - 128 in signal.valid_signals():
        return f"was killed by a signal ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


def end_of(output: str) -> str:
    """The last lines, after a rank's own error if a launcher's long report has followed that."""
    lines = _lines(output)
    if not lines:
        return "It printed nothing."
    errors = [line for line in lines[:-_LAST_LINES] if re.match(r"(\S+ )?[\w.]+Error\b", line)]
    before = [errors[0], "..."] if errors else []
    return "\n    ".join(["The end of its output:", *before, *lines[-_LAST_LINES:]])


def denied_writes(output: str, guard: str) -> list[str]:
    """Describe the first error in the output that this guard causes."""
    signs = [os.strerror(code) for code in _SIGNS_OF_A_DENIAL.get(guard, ())]
    errors = [line for line in _lines(output) if any(sign in line for sign in signs)]
    return [f"a write that `{guard}` cannot set aside: {line.strip()}" for line in errors[:1]]


def _lines(output: str) -> list[str]:
    return [line[-300:] for line in output.splitlines() if line.strip()]
