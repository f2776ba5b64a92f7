"""Keeps a signal from failing a system call that is paused until our listener answers it.

A signal never interrupts an ordinary call on a local file, so Python does not try `stat` again
after one. But a call that seccomp has paused can be interrupted, and `os.path.exists` would then
answer False for a file that exists. A DataLoader's handler of SIGCHLD is enough to cause that.
"""

import functools
import signal
from typing import Any

# These signals are sent in order to end a wait, so they must still interrupt a call.
_MEANT_TO_INTERRUPT = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def restart_interrupted_calls() -> None:
    """Patch `signal`, so that the kernel repeats a call that is interrupted by a signal.

    This applies to the signals whose handlers are set from now on.
    """
    set_handler = signal.signal
    set_timer = signal.setitimer

    @functools.wraps(set_handler)
    def set_restarting_handler(number: int, handler: Any) -> Any:
        previous = set_handler(number, handler)
        signal.siginterrupt(number, number in _MEANT_TO_INTERRUPT)
        return previous

    @functools.wraps(set_timer)
    def set_restarting_timer(which: int, seconds: float, interval: float = 0.0, /) -> Any:
        if which == signal.ITIMER_REAL and interval:  # it ticks, and is no timeout
            signal.siginterrupt(signal.SIGALRM, False)
        return set_timer(which, seconds, interval)

    signal.signal = set_restarting_handler  # type: ignore[assignment]
    signal.setitimer = set_restarting_timer
