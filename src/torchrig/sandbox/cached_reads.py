"""Makes the files behind a cache of Hugging Face's `datasets` count as read.

Once that library has cached a data set, it checks only the modification times of the data files,
and never opens them. They would then not count as inputs of the job, although an edit changes
what the script trains on. So we open each of them, and close it again.
"""

import contextlib
import functools
import os
from types import ModuleType
from typing import Any

from torchrig.sandbox.import_hooks import after_import


def install() -> None:
    """Make `datasets`, if it is ever imported, open each data file that it resolves."""
    after_import("datasets.data_files", _open_resolved_files)


def _open_resolved_files(module: ModuleType) -> None:
    if not hasattr(module, "DataFilesList"):  # the user's own package may be called `datasets`
        return
    initialize = module.DataFilesList.__init__

    @functools.wraps(initialize)
    def initialize_and_open(files: list[Any], *args: Any, **kwargs: Any) -> None:
        initialize(files, *args, **kwargs)
        for file in files:
            with contextlib.suppress(OSError):  # it may be a URL
                path = str(file).removeprefix("file://")
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))

    module.DataFilesList.__init__ = initialize_and_open
