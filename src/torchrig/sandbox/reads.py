"""Notes which files a process opens, from its system calls, whatever program it runs."""

import os

from torchrig.core.file_use import FileUse
from torchrig.sandbox.kernel.seccomp import Call

WATCHED_OPERATIONS = ("open", "execute", "rename")


def note(use: FileUse, call: Call) -> str:
    """Return the absolute path that was noted."""
    try:
        if call.operation == "rename":
            path, folder, flags = call.text("new_path"), "new_folder", os.O_WRONLY | os.O_TRUNC
        else:
            path, folder, flags = call.path, "folder", call.number("flags")
        if not path.startswith("/"):
            path = f"{call.folder(folder)}/{path}"
    except OSError:
        return ""  # the thread has been killed, or the kernel will refuse its arguments
    use.note_open(path, flags)
    return path
