"""Adds a launch on more GPUs to a job's record, as a further point of its scaling curves.

Each launch has a single-device baseline of its own, which its speed-ups are paired with.
"""

from typing import Any

from torchrig.core.record import OUTCOMES, Record, row_key


def extend(part: Record, wider: Record, ranks: int) -> None:
    """Add `wider`, the result of a launch on `ranks` ranks, to `part`, the result on fewer.

    The rows of `part` are kept even if `wider` crashed. A crash raises an alarm, unless it is
    `refused`, which means that torchrig itself raised a RigError.
    """
    if wider["status"] != "ok":
        part["omitted"].append({"what": f"{ranks} ranks", "reason": wider["reason"]})
        if wider["status"] == "crashed" and not wider["refused"]:
            text = f"The run on {ranks} ranks crashed. {wider['reason']}"
            part["findings"].append({"text": text, "alarm": True})
        return
    part["rows"] += [row for row in wider["rows"] if row["labels"].get("ranks") == ranks]
    part["metrics"] = wider["metrics"] | part["metrics"]
    part["environment"] = wider["environment"]
    _add_checks(part, wider, ranks)
    _add_tables(part, wider, ranks)
    for finding in wider["findings"]:
        if finding not in part["findings"]:
            part["findings"].append(finding | {"text": f"On {ranks} ranks: {finding['text']}"})
    for omission in wider["omitted"]:
        if omission not in part["omitted"]:
            part["omitted"].append(omission | {"what": f"{omission['what']} on {ranks} ranks"})


def _add_checks(part: Record, wider: Record, ranks: int) -> None:
    """Append the checks that are new, and those that did not pass even if `part` has them."""
    known = set(map(row_key, part["checks"]))
    for check in wider["checks"]:
        check["labels"].setdefault("ranks", ranks)
        if row_key(check) not in known or not check["passed"]:
            part["checks"].append(check)


def _add_tables(part: Record, wider: Record, ranks: int) -> None:
    """Append the new lines. A table whose lines do not name their ranks is added as a new one."""
    tables: dict[str, list[dict[str, Any]]] = part["tables"]

    # Strategies that were timed together share a group's number, which must stay unique.
    groups_before = max((line["group"] or 0 for line in tables.get(OUTCOMES, [])), default=0)
    for line in wider["tables"].get(OUTCOMES, []):
        if line["group"]:
            line["group"] += groups_before

    for name, lines in wider["tables"].items():
        if all("ranks" in line for line in lines):
            tables.setdefault(name, []).extend(line for line in lines if line["ranks"] == ranks)
        elif lines != tables.get(name):
            tables[f"{name}, on {ranks} ranks"] = lines
