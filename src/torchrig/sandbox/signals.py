"""Keeps a signal from failing a call that is waiting for the listener.

A call on a local file is never interrupted, so Python does not try `stat` again, and
`os.path.exists` would answer False. A DataLoader's handler of SIGCHLD is enough for that.
"""

import functools
import signal
from typing import Any

# These are sent to end a wait, which they must go on doing.
_MEANT_TO_INTERRUPT = (signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def restart_interrupted_calls() -> None:
    set_handler, set_timer = signal.signal, signal.setitimer

    @functools.wraps(set_handler)
    def setting_handler(number: int, handler: Any) -> Any:
        previous = set_handler(number, handler)
        signal.siginterrupt(number, number in _MEANT_TO_INTERRUPT)
        return previous

    @functools.wraps(set_timer)
    def setting_timer(which: int, seconds: float, interval: float = 0.0, /) -> Any:
        if which == signal.ITIMER_REAL and interval:  # it ticks, and is no timeout
            signal.siginterrupt(signal.SIGALRM, False)
        return set_timer(which, seconds, interval)

    signal.signal = setting_handler  # type: ignore[assignment]
    signal.setitimer = setting_timer
