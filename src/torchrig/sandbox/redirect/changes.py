"""Creates, removes and renames entries of the view, with the errors that the kernel would give."""

import errno
import os
import shutil
from collections.abc import Callable
from typing import TypeVar

from torchrig.core.files import is_within
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.redirect.view import Location, View, is_folder

_Result = TypeVar("_Result")


def create(view: View, location: Location, make: Callable[[str], _Result]) -> _Result:
    """Add a new entry, which `make` creates at the path that it is given."""
    if location.exists():
        raise os_error(errno.EEXIST)
    _require_folder(location)
    if view.layout.is_written_in_place(location.folder):
        return make(os.path.join(location.folder, location.name))
    stored = view.free_place(location)
    result = make(stored)
    view.put(location, stored)
    return result


def remove(view: View, location: Location, *, as_folder: bool) -> None:
    stored = location.existing()
    if is_folder(stored) != as_folder:
        raise os_error(errno.ENOTDIR if as_folder else errno.EISDIR)
    if as_folder and view.entries(stored):
        raise os_error(errno.ENOTEMPTY)
    if not view.layout.is_written_in_place(location.folder):
        view.put(location, None)
    if view.is_copy(stored) or view.layout.is_written_in_place(location.folder):
        (os.rmdir if as_folder else os.unlink)(stored)


def rename(view: View, old: Location, new: Location) -> None:
    stored = old.existing()
    _require_folder(new)
    if stored == new.stored:
        return
    if is_within(view.path_of(new.folder), view.path_of(stored)):
        raise os_error(errno.EINVAL)
    is_from_real = view.layout.is_written_in_place(old.folder)
    is_to_real = view.layout.is_written_in_place(new.folder)
    if is_from_real and is_to_real:
        os.rename(stored, os.path.join(new.folder, new.name))
        return
    if is_to_real and is_folder(stored):
        raise os_error(errno.EXDEV)  # as between two disks, where programs copy instead
    if new.exists():
        remove(view, new, as_folder=is_folder(stored))
    new = new._replace(stored=None)
    if is_from_real:
        create(view, new, lambda copy: shutil.move(stored, copy))
    elif is_to_real and view.is_copy(stored):  # it may be open, and must stay the same file
        view.put(old, None)
        create(view, new, lambda real: shutil.move(stored, real))
    elif is_to_real:
        create(view, new, lambda real: shutil.copy2(stored, real, follow_symlinks=False))
        remove(view, old, as_folder=False)
    else:
        view.put(old, None)
        view.put(new, stored)


def _require_folder(location: Location) -> None:
    os.stat(f"{location.folder}/")
    if len(os.fsencode(location.name)) > 255:
        raise os_error(errno.ENAMETOOLONG)
