"""Reads from NCCL's log which transports it chose, such as P2P or InfiniBand."""

import os
import re
from pathlib import Path

from torchrig.core.files import read_text
from torchrig.hardware import machine

_LEVELS = ("INFO", "TRACE")  # the values of NCCL_DEBUG at which the log names the transports
# As in "Channel 00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA". A network's index is left out.
_LINK = re.compile(r"\bvia (NET/[^/\s]+|P2P|SHM|COLLNET)(?:/\S*?(/GDRDMA))?")


def keep_log(folder: Path, rank: int) -> Path | None:
    """Send NCCL's log to a file, and return the file, or None if the user has chosen another.

    Call this before NCCL starts. NCCL logs only while it connects.
    """
    if "NCCL_DEBUG_FILE" in os.environ:
        return None
    file = folder / f"nccl-rank{rank}.log"
    os.environ["NCCL_DEBUG_FILE"] = str(file)
    if os.environ.get("NCCL_DEBUG", "").upper() not in _LEVELS:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,P2P,SHM")
    return file


def read(log: Path) -> str:
    """Name the transports in `log`, such as "NET/IB/GDRDMA, P2P"."""
    links = {"".join(parts) for parts in _LINK.findall(read_text(log))}
    return ", ".join(sorted(links)) or "unknown"


def warning(transport: str) -> str | None:
    if "NET/Socket" in transport and machine.infiniband_devices():
        return (
            "NCCL used TCP sockets between hosts, though this one has InfiniBand. Its log, among"
            " the artifacts, says why."
        )
    return None
