"""The calls that only the command itself can make. It makes them again, with the stored path."""

import array
import errno
import os
import socket
import struct

from torchrig.sandbox.kernel import restart
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.kernel.restart import NewArguments, Stack
from torchrig.sandbox.kernel.seccomp import Call
from torchrig.sandbox.redirect.view import Location, View

_MOST_ARGUMENT_BYTES = 2**16  # of the pointers to a program's arguments


class Denied(Exception):
    """A change that cannot be set aside. The text says what it was."""


class Restarted(Exception):
    """The call has been answered, and the thread will make it again."""


class Restarts:
    """Each method that restarts a call raises Restarted."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._expected: dict[int, tuple[str, dict[str, int]]] = {}  # by thread

    def is_ours(self, call: Call) -> bool:
        """Whether this is a call that we have restarted, so that it has its stored path already."""
        name, arguments = self._expected.get(call.thread, ("", {}))
        if name != call.name or any(call.wide(key) != value for key, value in arguments.items()):
            return False
        del self._expected[call.thread]
        return True

    def with_stored_path(self, call: Call, location: Location) -> None:
        stored = location.existing()
        self._restart(call, location, lambda stack: {"path": stack.push_text(stored)})

    def execute(self, call: Call, location: Location) -> None:
        """A script's interpreter is started directly, so that its `$0` is not the stored path."""
        if not os.access(location.existing(), os.X_OK):
            raise os_error(errno.EACCES)
        with open(location.existing(), "rb") as file:
            first_line = os.fsdecode(file.readline(256))
        words = first_line[2:].strip().split(maxsplit=1)
        if not (first_line.startswith("#!") and words):
            self.with_stored_path(call, location)
        interpreter = self._view.locate(
            call.thread, call.folder(), words[0], follow=True
        ).existing()
        data = call.read("arguments", _MOST_ARGUMENT_BYTES)
        given = array.array("Q", data[: len(data) // 8 * 8])

        def new_arguments(stack: Stack) -> dict[str, int]:
            first = array.array("Q", map(stack.push_text, [*words, call.path]))
            pointers = first + given[1 : given.index(0, 1) + 1]
            return {"path": stack.push_text(interpreter), "arguments": stack.push(bytes(pointers))}

        self._restart(call, location, new_arguments)

    def with_socket_at(self, call: Call, location: Location, stored: str) -> None:
        address = struct.pack("H", socket.AF_UNIX) + os.fsencode(stored) + b"\0"
        self._restart(
            call, location, lambda stack: {"address": stack.push(address), "size": len(address)}
        )

    def _restart(self, call: Call, location: Location, new_arguments: NewArguments) -> None:
        try:
            self._expected[call.thread] = call.name, restart.with_arguments(call, new_arguments)
        except PermissionError:
            raise Denied(
                f"`{call.name}` on {self._view.path_at(location)}, which the command has made "
                "itself. That needs ptrace, which is forbidden here"
            ) from None
        raise Restarted
