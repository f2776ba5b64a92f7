"""Makes a check, picks the worst of several ranks' versions of it, and words a failure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torchrig.core.files import plain
from torchrig.core.formatting import label_text
from torchrig.core.record import Check, Labels, row_key


def make(
    name: str,
    error: Any,
    tolerance: float,
    control: bool,
    labels: Mapping[str, Any],
    rank: int | None,
) -> Check:
    """Build one rank's check. A NaN or infinite error is stored as None, and exceeds any limit."""
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"ctx.check({name!r}) needs a finite tolerance of 0 or more")
    number = plain(error)
    size = None if number is None else abs(float(number))
    is_within = size is not None and bool(size <= tolerance)
    check: Check = {
        "name": str(name),
        "labels": scalar_labels(labels),
        "error": size,
        "tolerance": float(tolerance),
        "control": bool(control),
        "passed": not is_within if control else is_within,
    }
    if rank is not None:
        check["rank"] = rank
    worst_tensor = getattr(error, "tensor", None)  # the result of `worst_error` names it
    if worst_tensor:
        check["tensor"] = str(worst_tensor)
    return check


def severity(check: Check) -> tuple[bool, float]:
    """Return a check's sort key: whether its error exceeds the tolerance, and then that error."""
    error = math.inf if check["error"] is None else check["error"]
    return error > check["tolerance"], error


def worst(versions: Iterable[Check]) -> Check:
    """Pick the most severe version.

    So an excessive error on any one rank is enough to fail a check, or to catch a control.
    """
    return max(versions, key=severity)


def worst_of_each(checks: Iterable[Check]) -> list[Check]:
    """Keep the worst version of each check, which is identified by its name and labels."""
    versions_by_key = defaultdict(list)
    for check in checks:
        versions_by_key[row_key(check)].append(check)
    return [worst(versions) for versions in versions_by_key.values()]


def describe(check: Check) -> str:
    """Name a check with its labels, whatever order they were given in."""
    labels = dict(sorted(check["labels"].items()))
    return f"'{check['name']}'{_in_brackets(labels)}"


def failure(checks: Iterable[Check]) -> str | None:
    """Return a job's reason for failing, if any of `checks` did not pass."""
    failed = [check for check in checks if not check["passed"]]
    if not failed:
        return None

    check = failed[0]
    if check["control"]:
        text = f"Control '{check['name']}' was not caught"
    else:
        text = f"Check '{check['name']}' failed"
    error = "NaN" if check["error"] is None else f"{check['error']:.3g}"
    text += f"{_in_brackets(check['labels'])}: error {error}"
    if "tensor" in check:
        text += f" in {check['tensor']}"
    if "rank" in check:
        text += f" on rank {check['rank']}"
    text += f", tolerance {check['tolerance']:.3g}."
    if len(failed) > 1:
        text += f" {len(failed) - 1} more did not pass."
    return text


def _in_brackets(labels: Labels) -> str:
    return f" ({label_text(labels)})" if labels else ""


def scalar_labels(labels: Mapping[str, Any]) -> Labels:
    """Make each label a scalar, so that it can be a table cell, an axis tick or a config key."""
    scalars = {}
    for name, value in labels.items():
        as_json = plain(value)
        scalars[name] = as_json if isinstance(as_json, bool | int | float | str) else str(value)
    return scalars
