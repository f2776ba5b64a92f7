"""Explains why a command stopped early, from its exit status and its output."""

import errno
import os
import re
import signal

from torchrig.core.out_of_memory import says_out_of_memory

_LAST_LINES = 20
_MOST_LINE_CHARACTERS = 300
_PYTHON_ERROR = re.compile(r"(\S+ )?[\w.]+Error\b")  # such as "[rank1]: ValueError"
_MEMORY_ERROR = re.compile(r"(\S+ )?[\w.]*MemoryError\b")  # Python's, NumPy's or torch's
_KILLED_RANK = re.compile(r"failed \(exitcode: -9\)|terminated with signal SIGKILL")
# By guard, the errors with which the kernel denies a write. The supervisor does not learn of these
# denials, so they are looked for in the command's output.
_SIGNS_OF_A_DENIAL = {
    "overlay": (errno.EROFS, errno.EXDEV),
    "user-overlay": (errno.EROFS, errno.EXDEV, errno.EOVERFLOW, errno.EACCES),
    "read-only": (errno.EACCES, errno.EXDEV),
}


def describe_exit(status: int) -> str:
    """Describe an exit status, in words that follow the command's name in a sentence.

    As in a shell, a status of 128 plus a signal's number means that this signal killed it.
    """
    if status == 0:
        return "ended"
    if status == 128 + signal.SIGKILL:
        return "was killed, most likely for running out of memory,"
    if status - 128 in signal.valid_signals():
        return f"was killed by a signal ({signal.strsignal(status - 128)})"
    return f"exited with status {status}"


def find_out_of_memory(status: int, output: str) -> str | None:
    """Return the evidence that the command ended for want of memory, if there is any."""
    for line in output.splitlines():
        if _MEMORY_ERROR.match(line) or (_PYTHON_ERROR.match(line) and says_out_of_memory(line)):
            return line.strip()[:_MOST_LINE_CHARACTERS]
    if status == 128 + signal.SIGKILL or _KILLED_RANK.search(output):
        return "it was killed, as Linux kills a process when memory has run out"
    return None


def quote_end_of_output(output: str) -> str:
    """Quote the last lines of the output, and the first Python error that came before them.

    A launcher such as torchrun prints a long report, which pushes a rank's error out of the end.
    """
    lines = _shortened_lines(output)
    if not lines:
        return "It printed nothing."
    quoted = ["The end of its output:"]
    earlier_errors = [line for line in lines[:-_LAST_LINES] if _PYTHON_ERROR.match(line)]
    if earlier_errors:
        quoted += [earlier_errors[0], "..."]
    quoted += lines[-_LAST_LINES:]
    return "\n    ".join(quoted)


def find_denied_writes(output: str, guard: str) -> list[str]:
    """Describe the first error in the output that this guard causes."""
    signs = [os.strerror(code) for code in _SIGNS_OF_A_DENIAL.get(guard, ())]
    for line in _shortened_lines(output):
        if any(sign in line for sign in signs):
            return [f"a write that `{guard}` cannot set aside: {line.strip()}"]
    return []


def _shortened_lines(output: str) -> list[str]:
    return [line[-_MOST_LINE_CHARACTERS:] for line in output.splitlines() if line.strip()]
