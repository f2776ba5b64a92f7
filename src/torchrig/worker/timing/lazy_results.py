"""Refuses a call that returns its work undone, since timing it would measure nothing."""

import inspect
import io
from collections.abc import AsyncIterator, Iterator


def require_finished(result: object, role: str, name: object) -> object:
    """Return `result`, or raise if its work runs only when it is iterated or awaited.

    `role` and `name` tell in the error's message what returned `result`, as in "variant 'fused'".
    """
    if inspect.isawaitable(result):
        remedy = "Await it within the call, as in `lambda: loop.run_until_complete(f())`."
    elif isinstance(result, AsyncIterator):
        remedy = "Consume it in a coroutine, and run that with `loop.run_until_complete`."
    elif isinstance(result, Iterator) and not _holds_its_items(result):
        remedy = "Consume it within the call, as in `lambda: list(f())`."
    else:
        return result
    if inspect.iscoroutine(result):
        result.close()  # or Python would also warn that it was never awaited
    raise TypeError(
        f"{role} {name!r} returned a lazy {type(result).__name__} object, whose work has not run. "
        f"{remedy} If only its creation is meant, return nothing."
    )


def _holds_its_items(iterator: object) -> bool:
    """Whether it is an open file, or iterates over a finished container such as a list."""
    # The names of the built-in iterators' types begin so, as `list_iterator` does.
    containers = ("list_", "tuple_", "dict_", "set_", "str_", "bytes_", "range_", "reversed")
    kind = type(iterator)
    is_builtin = kind.__module__ == "builtins" and kind.__name__.startswith(containers)
    return is_builtin or isinstance(iterator, io.IOBase)
