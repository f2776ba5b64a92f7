"""The system calls that take a path, with their numbers and the names of their arguments.

Calls that do the same thing share an operation, so `rmdir`, `unlink` and `unlinkat` are all
"remove". The argument `folder` is the descriptor from which a relative `path` starts. In a call
that has no `path`, such as `fchmod`, `folder` is the descriptor of the file itself.
"""

import os
from dataclasses import dataclass

AT_FDCWD = -100  # as a `folder`, this stands for the working folder
AT_SYMLINK_NOFOLLOW = 0x100
AT_REMOVEDIR = 0x200
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000

MACHINE = os.uname().machine
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # as seccomp names them
SECCOMP = 317 if MACHINE == "x86_64" else 277
IOCTL = 16 if MACHINE == "x86_64" else 29
# With these requests, `chattr` changes a file that is open only for reading.
SET_FLAGS_REQUESTS = (0x40086602, 0x401C5820)
# Later calls may change files in ways that this table does not know. The first is setxattrat.
FIRST_UNKNOWN = 463
# These reach files behind the table's back: openat2, io_uring_setup and open_by_handle_at.
# Programs are used to kernels that lack them.
UNSUPPORTED = (437, 425, 304 if MACHINE == "x86_64" else 265)


@dataclass(frozen=True)
class SystemCall:
    """One system call, and where to find each of its arguments."""

    name: str
    operation: str
    positions: dict[str, int]  # of its arguments
    implied: dict[str, int]  # the values of the arguments that this form lacks


BY_NUMBER: dict[int, SystemCall] = {}


def _define(
    name: str, x86_64: int, aarch64: int | None, operation: str, arguments: str, **implied: int
) -> None:
    """Enter a call in BY_NUMBER, under its number on this machine's architecture.

    `x86_64` and `aarch64` are its numbers, and `aarch64` is None for an old call that ARM lacks.
    `arguments` names its arguments in order, up to the last one that is needed. `implied` gives
    values for arguments that the call lacks, as `rmdir` is an `unlinkat` with a certain flag.
    """
    number = x86_64 if MACHINE == "x86_64" else aarch64
    if number is not None:
        defaults = {"folder": AT_FDCWD, "new_folder": AT_FDCWD, "path": 0, "flags": 0}
        positions = {argument: index for index, argument in enumerate(arguments.split())}
        BY_NUMBER[number] = SystemCall(
            name=name, operation=operation, positions=positions, implied=defaults | implied
        )


_define("open", 2, None, "open", "path flags mode")
_define("openat", 257, 56, "open", "folder path flags mode")
_define("creat", 85, None, "open", "path mode", flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
_define("execve", 59, 221, "execute", "path arguments")
_define("execveat", 322, 281, "execute", "folder path arguments")
_define("rename", 82, None, "rename", "path new_path")
_define("renameat", 264, 38, "rename", "folder path new_folder new_path")
_define("renameat2", 316, 276, "rename", "folder path new_folder new_path flags")

_define("stat", 4, None, "stat", "path buffer")
_define("lstat", 6, None, "stat", "path buffer", flags=AT_SYMLINK_NOFOLLOW)
_define("newfstatat", 262, 79, "stat", "folder path buffer flags")
_define("statx", 332, 291, "stat", "folder path flags mask buffer")
_define("statfs", 137, 43, "stat", "path buffer")
_define("access", 21, None, "access", "path mode")
_define("faccessat", 269, 48, "access", "folder path mode")
_define("faccessat2", 439, 439, "access", "folder path mode flags")
_define("readlink", 89, None, "read_link", "path buffer size")
_define("readlinkat", 267, 78, "read_link", "folder path buffer size")
_define("getdents64", 217, 61, "list_folder", "folder buffer size")
_define("getcwd", 79, 17, "get_working_folder", "buffer size")
_define("chdir", 80, 49, "set_working_folder", "path")

_define("mkdir", 83, None, "make_folder", "path mode")
_define("mkdirat", 258, 34, "make_folder", "folder path mode")
_define("rmdir", 84, None, "remove", "path", flags=AT_REMOVEDIR)
_define("unlink", 87, None, "remove", "path")
_define("unlinkat", 263, 35, "remove", "folder path flags")
_define("link", 86, None, "link", "path new_path")
_define("linkat", 265, 37, "link", "folder path new_folder new_path flags")
_define("symlink", 88, None, "symlink", "target path")
_define("symlinkat", 266, 36, "symlink", "target folder path")
_define("mknod", 133, None, "make_special_file", "path mode")
_define("mknodat", 259, 33, "make_special_file", "folder path mode")
_define("bind", 49, 200, "bind", "socket address size")
_define("connect", 42, 203, "connect", "socket address size")
_define("truncate", 76, 45, "truncate", "path length")

_define("chmod", 90, None, "set_mode", "path mode")
_define("fchmod", 91, 52, "set_mode", "folder mode")
_define("fchmodat", 268, 53, "set_mode", "folder path mode")
_define("fchmodat2", 452, 452, "set_mode", "folder path mode flags")
_define("chown", 92, None, "set_owner", "path")
_define("fchown", 93, 55, "set_owner", "folder")
_define("lchown", 94, None, "set_owner", "path", flags=AT_SYMLINK_NOFOLLOW)
_define("fchownat", 260, 54, "set_owner", "folder path user group flags")
_define("utime", 132, None, "set_times", "path times")
_define("utimes", 235, None, "set_times", "path times")
_define("futimesat", 261, None, "set_times", "folder path times")
_define("utimensat", 280, 88, "set_times", "folder path times flags")

_define("getxattr", 191, 8, "get_attribute", "path")
_define("lgetxattr", 192, 9, "get_attribute", "path", flags=AT_SYMLINK_NOFOLLOW)
_define("listxattr", 194, 11, "get_attribute", "path")
_define("llistxattr", 195, 12, "get_attribute", "path", flags=AT_SYMLINK_NOFOLLOW)
_define("setxattr", 188, 5, "set_attribute", "path")
_define("lsetxattr", 189, 6, "set_attribute", "path", flags=AT_SYMLINK_NOFOLLOW)
_define("fsetxattr", 190, 7, "set_attribute", "folder")
_define("removexattr", 197, 14, "set_attribute", "path")
_define("lremovexattr", 198, 15, "set_attribute", "path", flags=AT_SYMLINK_NOFOLLOW)
_define("fremovexattr", 199, 16, "set_attribute", "folder")

NUMBERS = {call.name: number for number, call in BY_NUMBER.items()}
