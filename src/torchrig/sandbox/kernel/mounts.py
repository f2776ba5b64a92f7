"""Mount namespaces, and the kinds of mount that the overlay guard makes in one."""

import contextlib
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from torchrig.sandbox.kernel import libc

_NEW_MOUNT_NAMESPACE, _NEW_USER_NAMESPACE = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 0x20, 0x1000, 0x2000, 0x4000, 0x40000
_OPENAT2, _RESOLVE_IN_ROOT = 437, 0x10
_LOCKED_FLAGS = 0x2 | 0x4 | 0x8  # nosuid, nodev and noexec, which a remount must repeat


@dataclass(frozen=True)
class Mount:
    file_system: str
    is_read_only: bool


def visible_mounts() -> dict[str, Mount]:
    """The mounts by their paths. Of several at one path, the last hides the others."""
    mounts = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        _, escaped, file_system, options, *_ = line.split(" ")
        path = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped)
        mounts[path] = Mount(file_system, "ro" in options.split(","))
    return mounts


def enter_own_namespace(*, as_ordinary_user: bool) -> None:
    """From now on, only this process and its children see the mounts that it makes."""
    user, group = os.getuid(), os.getgid()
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
    flags = _BIND | _REMOUNT | _READ_ONLY | os.statvfs(target).f_flag & _LOCKED_FLAGS
    libc.call("mount", None, target, None, flags, None)


def overlay(lower: str, upper: str, work: str, target: str, options: str) -> None:
    """Show `lower` at `target`, with every change going to `upper`."""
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
    how = struct.pack("3Q", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, _RESOLVE_IN_ROOT)
    try:
        return libc.call("syscall", _OPENAT2, root, path, how, len(how))
    finally:
        os.close(root)


def make_root(folder: str) -> None:
    os.chdir(folder)
    libc.call("mount", ".", "/", None, _MOVE, None)
    os.chroot(".")
