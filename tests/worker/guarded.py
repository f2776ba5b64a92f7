"""Runs commands under each guard, as root or not, on kernels that offer more or less."""

import ctypes
import errno
import os
import struct
import textwrap

import pytest

from torchrig.sandbox.kernel import system_calls
from torchrig.sandbox.run import Sandbox, Stopped

SETTING_ASIDE = ("overlay", "redirect", "user-overlay")
ON_X86 = system_calls.MACHINE == "x86_64"
UNSHARE, MOUNT = (272, 165) if ON_X86 else (97, 40)
SECCOMP, PTRACE, LANDLOCK = system_calls.SECCOMP, 101 if ON_X86 else 117, 444


def snapshot(folder):
    def state(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return content, status.st_mode, status.st_mtime_ns, status.st_nlink, status.st_ctime_ns

    return {path: state(path) for path in folder.rglob("*")}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


class Trial:
    """Runs a command to its end, and checks that nothing in or beside its folder has changed."""

    def __init__(self, folder, command, **options):
        before = snapshot(folder.parent)
        arguments = {"steps": 1, "counts_work": False}
        sandbox = Sandbox(
            command, folder, "torchrig.features.script.observer", arguments, **options
        )
        with sandbox.running():
            with pytest.raises(Stopped) as stopped:
                sandbox.wait(stall_s=120)
            self.error, self.output = str(stopped.value), sandbox.output.read_text()
            self.set_aside, self.summary = sandbox.set_aside(), sandbox.summary()
        assert snapshot(folder.parent) == before

    def succeeded(self):
        assert "ended before its first update" in self.error, self.error
        return self


def forbid(*numbers):
    """Make these system calls fail in this process and its children, as Docker's profile does."""
    program = [(0x20, 0, 0, 0)]
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x00050000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc, long = ctypes.CDLL(None), ctypes.c_long
    assert libc.prctl(38, long(1), long(0), long(0), long(0)) == 0
    assert libc.prctl(22, long(2), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


def become_an_ordinary_user():
    os.setgroups([])
    os.setgid(4321)
    os.setuid(4321)
