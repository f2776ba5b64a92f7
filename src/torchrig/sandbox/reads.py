"""Notes which files a process opens, from its system calls, whatever program it runs."""

import os
from collections.abc import Callable

from torchrig.core.file_use import FileUse
from torchrig.sandbox.kernel.seccomp import Call

WATCHED_OPERATIONS = ("open", "execute", "rename", "link", "symlink", "stat", "access")


def note_call(use: FileUse, call: Call, folder_as_seen: Callable[[str], str] = str) -> str:
    """Add a paused call to `use`, and return the absolute path that the call is about.

    `folder_as_seen` turns the kernel's path of a folder into the path that the paused process
    knows. By default the two are the same. The result is "" if the call's path cannot be read.
    """

    def make_absolute(path: str, folder_argument: str) -> str:
        if path.startswith("/"):
            return path
        return f"{folder_as_seen(call.folder(folder_argument))}/{path}"

    try:
        path = make_absolute(call.path, "folder")
        if call.operation in ("stat", "access"):
            use.note_look(path)
        elif call.operation in ("open", "execute"):
            use.note_open(path, call.number("flags"))
        elif call.operation == "symlink":
            use.note_new_name(path, os.path.join(os.path.dirname(path), call.text("target")))
        else:  # a rename or a hard link
            new_path = make_absolute(call.text("new_path"), "new_folder")
            # A rename with flags either keeps an existing `new_path`, or may swap the two names.
            replaces = call.operation == "rename" and not call.number("flags")
            use.note_new_name(new_path, path, replaces=replaces)
    except OSError:
        return ""  # the thread has been killed, or the kernel will refuse its arguments
    return path
