"""Lists a folder that the command has changed, by answering the system call `getdents64`."""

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
_FIRST_MARK = 0x7A000000  # `Listings` explains the marks


class Listings:
    """Keeps the entries that each listing in progress has yet to return.

    A listing takes several calls, and the kernel keeps its place as the descriptor's offset. So the
    command's descriptor is replaced by one whose offset is a mark, a number that stands for a
    listing of ours. Rewinding, closing and reopening then work as they always do.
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
        offset = _read_offset(call)
        if offset == 0:
            offset = self._start_listing(call, folder)
        unread = self._unread.get((folder, offset))
        if unread is None:  # the listing began before the folder was changed
            return None
        data = bytearray()
        while unread and len(data) + len(unread[0]) <= call.number("size"):
            data += unread.popleft()
        call.write(call.wide_number("buffer"), bytes(data))
        return len(data)

    def _start_listing(self, call: Call, folder: str) -> int:
        """Queue the folder's entries under a new mark, and make it the descriptor's offset."""
        mark = next(self._marks)
        types = {".": stat.S_IFDIR, "..": stat.S_IFDIR} | self._view.list_entries(folder)
        self._unread[folder, mark] = deque(
            _pack_entry(name, file_type, mark) for name, file_type in types.items()
        )
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            os.lseek(descriptor, mark, os.SEEK_SET)
            call.give_descriptor(descriptor, os.O_CLOEXEC, replacing=call.number("folder"))
        finally:
            os.close(descriptor)
        return mark


def _read_offset(call: Call) -> int:
    """Return the offset of the descriptor that the command is listing."""
    description = Path(f"/proc/{call.thread}/fdinfo/{call.number('folder')}").read_text()
    return int(re.findall(r"pos:\s*(-?\d+)", description)[0])


def _pack_entry(name: str, file_type: int, mark: int) -> bytes:
    """Encode one entry of a folder as the kernel's `struct linux_dirent64`."""
    encoded_name = os.fsencode(name)
    length = (_ENTRY.size + len(encoded_name) + 8) // 8 * 8  # with a final zero, in whole words
    any_inode = 1  # a zero would hide the entry
    entry_type = file_type >> 12  # from an S_IF constant of `stat` to a DT_ constant of dirent.h
    header = _ENTRY.pack(any_inode, mark, length, entry_type)
    return (header + encoded_name).ljust(length, b"\0")
