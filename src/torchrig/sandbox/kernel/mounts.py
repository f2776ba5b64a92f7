"""Mount namespaces, and the kinds of mount that the overlay guard makes in one.

A mount shows a file system at a path. A mount namespace is a private table of mounts, so a process
that has one can rearrange its tree of files without any other process noticing.
"""

import contextlib
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from torchrig.sandbox.kernel import libc

# Flags of unshare(2).
_NEW_MOUNT_NAMESPACE = 0x20000
_NEW_USER_NAMESPACE = 0x10000000

_OPENAT2 = 437  # the number of this system call
_RESOLVE_IN_ROOT = 0x10  # its flag for treating a folder as "/"

# Flags of mount(2).
_READ_ONLY = 1
_REMOUNT = 0x20
_BIND = 0x1000
_MOVE = 0x2000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a remount must repeat


@dataclass(frozen=True)
class Mount:
    file_system: str
    is_read_only: bool


def visible_mounts() -> dict[str, Mount]:
    """Return the mounts by their paths. Of several at one path, the last hides the others."""
    mounts = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, escaped, file_system, options, *_ = line.split(" ")
        # The kernel writes a space in a path as the octal escape \040.
        path = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        mounts[path] = Mount(file_system=file_system, is_read_only="ro" in options.split(","))
    return mounts


def enter_own_namespace(*, as_ordinary_user: bool) -> None:
    """Make the mounts that this process adds from now on visible only to it and its children.

    Only root may mount. An ordinary user first enters a user namespace, which grants that right
    inside it, and keeps the same user and group there.
    """
    user = os.getuid()
    group = os.getgid()
    if as_ordinary_user:
        libc.call("unshare", _NEW_USER_NAMESPACE)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    libc.call("unshare", _NEW_MOUNT_NAMESPACE)
    libc.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def bind(source: str, target: str) -> None:
    """Show `source`, with the mounts below it, at `target` too."""
    libc.call("mount", source, target, None, _BIND | _RECURSIVE, None)


def bind_read_only(source: str, target: str) -> None:
    """Show `source` at `target`, without the mounts below it."""
    libc.call("mount", source, target, None, _BIND, None)
    locked_flags = os.statvfs(target).f_flag & _LOCKED_FLAGS
    flags = _BIND | _REMOUNT | _READ_ONLY | locked_flags
    libc.call("mount", None, target, None, flags, None)


def mount_overlay(*, lower: str, upper: str, work: str, target: str, options: str) -> None:
    """Show `lower` at `target`, with every change going to `upper`.

    `work` is an empty folder beside `upper`, in which the kernel prepares its copies.
    """
    with contextlib.ExitStack() as stack:
        # A path with a comma or a colon could not stand in the options.
        for name, path in {"lowerdir": lower, "upperdir": upper, "workdir": work}.items():
            descriptor = os.open(path, os.O_PATH)
            stack.callback(os.close, descriptor)
            options += f",{name}=/proc/self/fd/{descriptor}"
        libc.call("mount", "overlay", target, "overlay", 0, options)


def create_in_root_of(pid: int, path: str) -> int:
    """Create a file where another process sees `path`, and return a descriptor of it.

    A plain path through /proc/PID/root would follow an absolute link out, to the real files.
    """
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    # This is a `struct open_how`: the flags, the mode, and how to resolve the path.
    open_options = struct.pack("3Q", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, _RESOLVE_IN_ROOT)
    try:
        return libc.call("syscall", _OPENAT2, root, path, open_options, len(open_options))
    finally:
        os.close(root)


def make_root(folder: str) -> None:
    """Make `folder` this process's "/", so that its paths lead only to what is mounted there."""
    os.chdir(folder)
    libc.call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
