"""Creates, removes and renames entries of the view, with the errors that the kernel would give.

The view is the real files with the command's own changes laid over them. Usually only a copy and
the view's table change. Writes are real only in a folder "written in place", such as a cache.
"""

import errno
import os
import shutil
from collections.abc import Callable
from typing import TypeVar

from torchrig.core.files import is_within
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.redirect.view import Location, View, is_folder

_Result = TypeVar("_Result")
_MOST_NAME_BYTES = 255


def create(view: View, location: Location, make: Callable[[str], _Result]) -> _Result:
    """Add a new entry, which `make` creates at the path that it is given."""
    if location.exists():
        raise os_error(errno.EEXIST)
    _check_new_name(location)
    if view.layout.is_written_in_place(location.folder):
        return make(os.path.join(location.folder, location.name))
    stored = view.new_copy_path(location)
    result = make(stored)
    view.put(location, stored)
    return result


def remove(view: View, location: Location, *, as_folder: bool) -> None:
    """Hide an entry from the command. Only a copy, or what is written in place, is deleted."""
    stored = location.require_stored()
    if is_folder(stored) != as_folder:
        raise os_error(errno.ENOTDIR if as_folder else errno.EISDIR)
    if as_folder and view.list_entries(stored):
        raise os_error(errno.ENOTEMPTY)
    is_in_place = view.layout.is_written_in_place(location.folder)
    if not is_in_place:
        view.put(location, None)
    if view.is_copy(stored) or is_in_place:
        delete = os.rmdir if as_folder else os.unlink
        delete(stored)


def rename(view: View, old: Location, new: Location) -> None:
    """Give an entry a new name, which usually changes only the view's table.

    Data moves only if a name lies in a folder that is written in place, such as TMPDIR.
    """
    stored = old.require_stored()
    _check_new_name(new)
    if stored == new.stored:
        return
    if is_within(view.path_of(new.folder), view.path_of(stored)):
        raise os_error(errno.EINVAL)  # a folder cannot move into itself
    is_old_in_place = view.layout.is_written_in_place(old.folder)
    is_new_in_place = view.layout.is_written_in_place(new.folder)
    if is_old_in_place and is_new_in_place:
        os.rename(stored, os.path.join(new.folder, new.name))
        return
    if is_new_in_place and is_folder(stored):
        raise os_error(errno.EXDEV)  # as between two disks, where programs copy instead
    if new.exists():
        remove(view, new, as_folder=is_folder(stored))
    new = new._replace(stored=None)  # the new name is free now
    if is_old_in_place:
        create(view, new, lambda copy: shutil.move(stored, copy))
    elif is_new_in_place and view.is_copy(stored):  # it may be open, and must stay the same file
        view.put(old, None)
        create(view, new, lambda real: shutil.move(stored, real))
    elif is_new_in_place:  # a real file, which must stay where it is
        create(view, new, lambda real: shutil.copy2(stored, real, follow_symlinks=False))
        remove(view, old, as_folder=False)
    else:
        view.put(old, None)
        view.put(new, stored)


def _check_new_name(location: Location) -> None:
    """Raise as the kernel would if the folder is missing or the name is too long."""
    os.stat(f"{location.folder}/")
    if len(os.fsencode(location.name)) > _MOST_NAME_BYTES:
        raise os_error(errno.ENAMETOOLONG)
