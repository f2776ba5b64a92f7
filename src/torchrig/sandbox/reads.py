"""Notes which files a process opens, from its system calls, whatever program it runs."""

import os

from torchrig.core.file_use import FileUse
from torchrig.sandbox.kernel.seccomp import Call

WATCHED_OPERATIONS = ("open", "execute", "rename")


def note(use: FileUse, call: Call) -> None:
    try:
        if call.operation == "open":
            use.note_open(absolute_path(call), call.number("flags"))
        elif call.operation == "execute":
            use.note_open(absolute_path(call), os.O_RDONLY)
        elif call.operation == "rename":
            use.note_open(absolute_path(call, "new_path", "new_folder"), os.O_WRONLY | os.O_TRUNC)
    except OSError:
        pass  # the thread has been killed, or the kernel will refuse its arguments


def absolute_path(call: Call, argument: str = "path", folder: str = "folder") -> str:
    path = call.path if argument == "path" else call.text(argument)
    return path if path.startswith("/") else f"{call.folder(folder)}/{path}"
