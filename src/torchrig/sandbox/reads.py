"""Notes which files a process opens, from its system calls, whatever program it runs."""

import os
from collections.abc import Callable

from torchrig.core.file_use import FileUse
from torchrig.sandbox.kernel.seccomp import Call

WATCHED_OPERATIONS = ("open", "execute", "rename", "link", "symlink", "stat", "access")


def note(use: FileUse, call: Call, as_seen: Callable[[str], str] = str) -> str:
    """Return the absolute path of the call. `as_seen` gives the caller's name for a real folder."""

    def absolute(path: str, folder: str) -> str:
        return path if path.startswith("/") else f"{as_seen(call.folder(folder))}/{path}"

    try:
        path = absolute(call.path, "folder")
        if call.operation in ("stat", "access"):
            use.note_look(path)
        elif call.operation in ("open", "execute"):
            use.note_open(path, call.number("flags"))
        elif call.operation == "symlink":
            use.note_new_name(path, os.path.join(os.path.dirname(path), call.text("target")))
        else:
            new_path = absolute(call.text("new_path"), "new_folder")
            replaces = call.operation == "rename" and not call.number("flags")
            use.note_new_name(new_path, path, replaces=replaces)
    except OSError:
        return ""  # the thread has been killed, or the kernel will refuse its arguments
    return path
