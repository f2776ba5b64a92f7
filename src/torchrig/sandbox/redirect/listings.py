"""Answers `getdents64` for a folder that the command has changed."""

import itertools
import os
import re
import stat
import struct
from collections import deque
from pathlib import Path

from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.redirect.view import View

_ENTRY = struct.Struct("=QqHB")  # inode, offset of the next entry, length, type; then the name
_FIRST_MARK = 0x7A000000


class Listings:
    """A listing takes several calls, and the kernel keeps its place as the descriptor's offset.

    So the command's descriptor is replaced by one whose offset marks a listing of ours. Rewinding,
    closing and reopening then work as they always do.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        self._marks = itertools.count(_FIRST_MARK)
        self._unread: dict[tuple[str, int], deque[bytes]] = {}  # by folder and mark

    def answer(self, call: Call) -> int | None:
        """Return the number of bytes listed, or None if the kernel's own listing is right."""
        folder = call.folder()
        if not self._view.has_changes(folder):
            return None
        info = Path(f"/proc/{call.thread}/fdinfo/{call.number('folder')}").read_text()
        offset = int(re.findall(r"pos:\s*(-?\d+)", info)[0])
        if offset == 0:
            offset = self._start(call, folder)
        unread = self._unread.get((folder, offset))
        if unread is None:  # the listing began before the folder was changed
            return None
        data = bytearray()
        while unread and len(data) + len(unread[0]) <= call.number("size"):
            data += unread.popleft()
        call.write(call.wide("buffer"), bytes(data))
        return len(data)

    def _start(self, call: Call, folder: str) -> int:
        mark = next(self._marks)
        types = {".": stat.S_IFDIR, "..": stat.S_IFDIR} | self._view.entries(folder)
        self._unread[folder, mark] = deque(_packed(*entry, mark) for entry in types.items())
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            os.lseek(descriptor, mark, os.SEEK_SET)
            call.give(descriptor, os.O_CLOEXEC, replacing=call.number("folder"))
        finally:
            os.close(descriptor)
        return mark


def _packed(name: str, file_type: int, mark: int) -> bytes:
    text = os.fsencode(name)
    length = (_ENTRY.size + len(text) + 8) // 8 * 8  # with a final zero, in whole words
    any_inode = 1  # a zero would hide the entry
    return (_ENTRY.pack(any_inode, mark, length, file_type >> 12) + text).ljust(length, b"\0")
