"""Handles the calls that only the command itself can make, such as changing its working folder.

The command is made to repeat such a call with another path: the one at which the file is really
stored, such as that of a copy.
"""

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
    """Restarts calls, and recognises them when they come back.

    The methods that restart a call never return. They raise Restarted, or an error.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        # By thread, the name and the changed arguments of the call that it is about to repeat.
        self._expected: dict[int, tuple[str, dict[str, int]]] = {}

    def consume_expected(self, call: Call) -> bool:
        """Say whether this call is a restart of ours, and if so, stop expecting it.

        Such a call has its stored path already, so it must not be redirected again.
        """
        name, arguments = self._expected.get(call.thread, ("", {}))
        if name != call.name:
            return False
        if any(call.wide_number(key) != value for key, value in arguments.items()):
            return False
        del self._expected[call.thread]
        return True

    def restart_with_stored_path(self, call: Call, location: Location) -> None:
        stored = location.require_stored()
        self._restart(call, location, lambda stack: {"path": stack.push_text(stored)})

    def execute(self, call: Call, location: Location) -> None:
        """Run a program that the command has written or moved.

        A script's interpreter is started directly, so that its `$0` is not the stored path.
        """
        if not os.access(location.require_stored(), os.X_OK):
            raise os_error(errno.EACCES)
        with open(location.require_stored(), "rb") as file:
            first_line = os.fsdecode(file.readline(256))
        interpreter_words = first_line[2:].strip().split(maxsplit=1)
        is_script = first_line.startswith("#!") and interpreter_words
        if not is_script:
            self.restart_with_stored_path(call, location)  # this raises Restarted
        interpreter = self._view.locate(
            call.thread, call.folder(), interpreter_words[0], follow=True
        )
        interpreter_path = interpreter.require_stored()
        memory = call.read("arguments", _MOST_ARGUMENT_BYTES)
        old_argv = array.array("Q", memory[: len(memory) // 8 * 8])  # pointers, of 8 bytes each

        def make_arguments(stack: Stack) -> dict[str, int]:
            """Replace argv[0] by the interpreter's words and the script's path."""
            argv = array.array("Q", map(stack.push_text, [*interpreter_words, call.path]))
            end = old_argv.index(0, 1)  # a null pointer ends the array
            argv += old_argv[1 : end + 1]
            return {"path": stack.push_text(interpreter_path), "arguments": stack.push(bytes(argv))}

        self._restart(call, location, make_arguments)

    def restart_with_socket_at(self, call: Call, location: Location, stored: str) -> None:
        address = struct.pack("H", socket.AF_UNIX) + os.fsencode(stored) + b"\0"
        self._restart(
            call, location, lambda stack: {"address": stack.push(address), "size": len(address)}
        )

    def _restart(self, call: Call, location: Location, make_arguments: NewArguments) -> None:
        try:
            changed_arguments = restart.restart_with_arguments(call, make_arguments)
            self._expected[call.thread] = (call.name, changed_arguments)
        except PermissionError:
            raise Denied(
                f"`{call.name}` on {self._view.path_at(location)}, which the command has made "
                "itself. That needs ptrace, which is forbidden here"
            ) from None
        raise Restarted
