"""`python file_operations.py SEED` works on the working folder at random, and prints each result.

Two runs on equal folders print the same, unless the file system behaves differently.
"""

import errno
import os
import random
import sys

NAMES = ("a", "b", "c")
generator = random.Random(int(sys.argv[1]))
top = os.getcwd()


def path():
    parts = generator.choices(NAMES, k=generator.choice((1, 1, 2, 2, 3)))
    if len(parts) == 3 and generator.random() < 0.1:
        parts[1:] = [".", parts[2]]
    return os.path.join(generator.choice(("", top)), *parts)


def write(mode):
    with open(path(), mode) as file:
        return file.write("x" * generator.randrange(4))


def read():
    with open(path()) as file:
        return file.read()


def describe(status):
    is_folder = status.st_mode >> 12 == 4
    return status.st_mode >> 12 if is_folder else (status.st_mode, status.st_size)


def chmod_file():
    if os.path.isfile(name := path()):
        os.chmod(name, 0o640)
        os.utime(name, (5, 5))
        return os.stat(name).st_mtime
    return None


def through_a_descriptor():
    folder = os.open(path(), os.O_DIRECTORY)
    os.close(os.open(generator.choice(NAMES), os.O_CREAT | os.O_WRONLY, 0o644, dir_fd=folder))
    return sorted(os.listdir(folder))


def from_inside():
    try:
        os.chdir(path())
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(top)


def tree():
    return sorted(
        (os.path.relpath(at, top), sorted(folders), sorted(files))
        for at, folders, files in os.walk(top)
    )


OPERATIONS = {
    **{f"write {mode}": lambda mode=mode: write(mode) for mode in ("w", "a", "x", "r+")},
    "read": read,
    "mkdir": lambda: os.mkdir(path()),
    "makedirs": lambda: os.makedirs(path(), exist_ok=True),
    "rmdir": lambda: os.rmdir(path()),
    "unlink": lambda: os.unlink(path()),
    "rename": lambda: os.rename(path(), path()),
    "symlink": lambda: os.symlink(path(), path()),
    "readlink": lambda: os.readlink(path()).replace(top, "TOP"),
    "truncate": lambda: os.truncate(path(), 1),
    "stat": lambda: describe(os.stat(path())),
    "lstat": lambda: os.lstat(path()).st_mode >> 12,
    "access": lambda: os.access(path(), os.W_OK),
    "chmod": chmod_file,
    "descriptor": through_a_descriptor,
    "chdir": from_inside,
    "tree": tree,
}

for _ in range(400):
    name = generator.choice(list(OPERATIONS))
    try:
        print(name, OPERATIONS[name]())
    except OSError as error:
        # Where a rename is wrong in two ways, it is free which error comes.
        print(name, "fails" if name == "rename" else errno.errorcode[error.errno])
