"""Joins the records of an entry's arms and seeds into one, which holds the verdicts.

That record is never stored. It is drawn from the runs' own whenever results are read.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchrig.core import formatting, metrics
from torchrig.core.files import digest
from torchrig.core.record import BUSY, CURVE, RUN, Record, Row, doubt, number, warn
from torchrig.features.convergence.curves.rows import record_of
from torchrig.features.convergence.curves.runs import Run
from torchrig.features.convergence.curves.verdict import UNDECIDED

_OF_AN_ARM = {"model", "model_args", "variants", "strategies", "commands", "optimizer"}


def joined(records: dict[str, Record]) -> dict[str, Record]:
    """`records`, with one in place of the runs of each entry, or of each point of its sweep."""
    groups: dict[str, dict[str, Record]] = defaultdict(dict)
    for key, found in records.items():
        if "arm" not in found:
            groups[key][key] = found
        elif point := formatting.label_text(_point(found)):
            groups[f"{found['name']}/{point}"][key] = found
        else:
            groups[found["name"]][key] = found
    return {key: own[key] if key in own else _of_runs(own) for key, own in groups.items()}


def _point(found: Record) -> dict[str, Any]:
    own = (found["arm"]["label"], "seed")
    return {name: value for name, value in found["sweep"].items() if name not in own}


def _of_runs(records: dict[str, Record]) -> Record:
    first = next(iter(records.values()))
    arm, ran = first["arm"], [found for found in records.values() if found["status"] == "ok"]
    groups = defaultdict(list)
    for found in ran:
        groups[found["arm"]["name"]].append(_run(found))
    whole, _ = record_of(groups, arm["label"], arm["baseline"], arm["margin"], arm["target"])
    whole |= {"name": first["name"], "uses": first["uses"], "sweep": _point(first)}
    whole["environment"] = _environment((ran or [first])[0])
    whole["files"] = [
        f"{k}/{n}" for k in records for n in ("record.json", *records[k]["artifacts"])
    ]
    for kind in ("findings", "omitted"):
        whole[kind] += [item for found in records.values() for item in found[kind]]
    whole["findings"] += [
        {"text": text, "alarm": is_alarm} for text, is_alarm in _notes(ran, whole)
    ]
    models = [line for found in ran for line in _lines(found, "Models")]
    whole["tables"]["Models"] = list({line["model"]: line for line in models[::-1]}.values())[::-1]
    whole["tables"]["Runs"] = [_described(found) for found in ran]
    _mark_times(whole, ran)
    if lost := [found for found in records.values() if found["status"] != "ok"]:
        status = "failed" if ran else lost[0]["status"]
        which = formatting.label_text(lost[0]["sweep"])
        whole |= {
            "status": status,
            "reason": f"{len(lost)} of its {len(records)} runs gave no result.",
        }
        whole["reason"] += f" With {which}: {lost[0]['reason']}"
        _withhold_verdicts(whole, "Some runs gave no result.")
    elif _are_of_several_configs(ran):
        reason = "Its runs were made with different settings or files, so run the entry again."
        whole["findings"].append({"text": reason, "alarm": True})
        _withhold_verdicts(whole, reason)
    elif copies := [name for name, runs in groups.items() if _are_copies(runs)]:
        reason = f"All runs of {copies[0]} have the same losses, so their seed changes nothing."
        whole["findings"].append({"text": f"{reason} A command needs `{{seed}}`.", "alarm": True})
        _withhold_verdicts(whole, reason)
    return whole


def _is_of_last_part(found: Record, labels: dict[str, Any]) -> bool:
    """With too few GPUs for its ranks, a job has a second part, and only that one trains."""
    part = found["environment"]["parts"][-1]
    return labels.get(part.get("label"), part["device"]) == part["device"]


def _rows(found: Record, metric: str) -> list[Row]:
    rows = (row for row in found["rows"] if row["metric"] == metric)
    return [row for row in rows if _is_of_last_part(found, row["labels"])]


def _lines(found: Record, table: str) -> list[dict[str, Any]]:
    return [line for line in found["tables"].get(table, []) if _is_of_last_part(found, line)]


def _environment(found: Record) -> dict[str, Any]:
    parts = found["environment"].get("parts", [])[-1:]
    own = [part | {"params": _shared_params(part["params"], found)} for part in parts]
    device = {"device": parts[0]["device"]} if parts else {}
    return found["environment"] | {"parts": own} | device


def _shared_params(params: dict[str, Any], found: Record) -> dict[str, Any]:
    arms = {
        "model": "model",
        "variant": "variants",
        "strategy": "strategies",
        "command": "commands",
    }
    kept = {k: v for k, v in params.items() if k not in (arms[found["arm"]["label"]], "seeds")}
    if found["arm"]["label"] == "command":  # the others are defaults that had no effect
        kept = {key: kept[key] for key in ("steps", "eval_every")}
    return kept | {key: found["arm"][key] for key in ("margin", "target")}


def _run(found: Record) -> Run:
    losses, seed = _rows(found, metrics.LOSS.name), found["arm"]["seed"]
    steps = np.array([row["labels"]["step"] for row in losses], dtype=float)
    seconds = np.array([line["seconds"] for line in _lines(found, CURVE)], dtype=float)
    return Run(f"seed {seed}", seed, steps, np.array([*map(number, losses)]), seconds)


def _described(found: Record) -> dict[str, Any]:
    arm, run = found["arm"], _run(found)
    line = {arm["label"]: arm["name"], "seed": arm["seed"], "steps": int(run.steps[-1])}
    loss = "NaN" if run.diverged_at is not None else f"{run.losses[-1]:.6g}"
    return line | {"final_loss": loss, "time_s": _rows(found, metrics.TIME.name)[0]["value"]}


def _notes(ran: list[Record], whole: Record) -> Iterator[tuple[str, bool]]:
    facts = {(f["arm"]["name"], f["arm"]["seed"]): _lines(f, RUN)[0] for f in ran}
    yield from ((f"The loss is {each['loss']}.", False) for each in facts.values())
    for (name, seed), own in facts.items():
        baseline = ran[0]["arm"]["baseline"]
        theirs = facts.get((baseline, seed), own)
        for key, what in (("weights", "first weights"), ("data", "order of data")):
            if key in own and not math.isclose(own[key] or 0, theirs[key] or 0, rel_tol=1e-6):
                text = f"{name} does not seem to share its {what} with {baseline}"
                yield f"{text}, so it needs more seeds for an equally narrow interval.", False
    parts = [found["environment"]["parts"][-1] for found in ran]
    if len(names := sorted({str(part["hardware"].get("name")) for part in parts})) > 1:
        yield (
            f"Its runs were on different hardware, so their times differ: {', '.join(names)}.",
            True,
        )


def _mark_times(whole: Record, ran: list[Record]) -> None:
    """A row of times is as disturbed as the runs of its arm and of its baseline."""
    label, resources = whole["tables"]["Goals"][0]["label"], {}
    busy: dict[Any, str | None] = {}
    for found in ran:
        name = found["arm"]["name"]
        busy[name] = busy.get(name) or doubt(_rows(found, metrics.TIME.name)[0], (BUSY,))
        resources[name] = _lines(found, RUN)[0].get("resources")
    for row in (row for row in whole["rows"] if row["unit"] in ("s", "x")):
        warn(row, busy[row["labels"][label]] or busy.get(row["labels"].get("baseline")))
        if resources[row["labels"][label]]:
            row["resources"] = resources[row["labels"][label]]
        if "verdict" in row:
            row["verdict"] = metrics.verdict(row)


def _are_of_several_configs(ran: list[Record]) -> bool:
    """As after a change to the config, whose rerun was interrupted."""
    shared, by_arm = set(), defaultdict(set)
    for found in ran:
        params = {key: value for key, value in found["params"].items() if key != "seeds"}
        shared.add(digest({key: params[key] for key in params.keys() - _OF_AN_ARM}))
        by_arm[found["arm"]["name"]].add(
            digest([params, found.get("models"), found.get("sources")])
        )
    return any(len(versions) > 1 for versions in (shared, *by_arm.values()))


def _are_copies(runs: list[Run]) -> bool:
    return len(runs) > 1 and all(np.array_equal(run.losses, runs[0].losses) for run in runs)


def _withhold_verdicts(whole: Record, reason: str) -> None:
    label = whole["tables"]["Goals"][0]["label"]
    for line in whole["tables"].get("Verdicts", []):
        whole["findings"] = [each for each in whole["findings"] if each["text"] != line["text"]]
        line |= {"verdict": UNDECIDED, "text": f"{line[label]} is undecided. {reason}"}
    for row in whole["rows"]:
        if row["metric"] == "loss_difference":
            row["verdict"] = UNDECIDED
