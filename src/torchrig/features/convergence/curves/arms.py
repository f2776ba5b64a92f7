"""Joins the records of an entry's arms and seeds into one, which holds the verdicts.

An arm is one of the things that are compared: a model, a variant, a strategy or a command. Each arm
and seed is a job with a record of its own. The joined record is never stored. It is drawn from the
runs' records whenever results are read.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core import formatting, metrics
from torchrig.core.files import digest
from torchrig.core.record import BUSY, CURVE, PARTIAL, RUN, Record, Row, doubt, number, warn
from torchrig.features.convergence.curves import script_metric
from torchrig.features.convergence.curves.rows import make_record
from torchrig.features.convergence.curves.runs import Run
from torchrig.features.convergence.curves.script_logs import read_script_logs
from torchrig.features.convergence.curves.script_metric import ChosenMetric, CommandRun
from torchrig.features.convergence.curves.verdict import UNDECIDED, Question

# The parameters in which arms may differ.
_ARM_PARAMS = {"model", "model_args", "variants", "strategies", "commands", "optimizer"}
# For each label of arms, the parameter that lists them.
_PARAM_BY_LABEL = {"model": "model", "variant": "variants", "strategy": "strategies"}
_UNEQUAL_LENGTHS = "Let each script end by itself, or choose `steps` at which all of them evaluate."
# The rows that mean nothing unless both arms' losses measure the same thing.
_COMPARED_LOSSES = ("loss_difference", "time_ratio_at_equal_loss")


def joined(records: dict[str, Record], folder: Path) -> dict[str, Record]:
    """Return `records`, with one record in place of the runs of each entry or point of a sweep.

    `folder` holds the records' own folders, in which commands have left their logs.
    """
    groups: dict[str, dict[str, Record]] = defaultdict(dict)
    for key, record in records.items():
        group_key = _entry_key(record) if "arm" in record else key
        groups[group_key][key] = record

    result = {}
    for key, group in groups.items():
        is_plain_job = key in group
        result[key] = group[key] if is_plain_job else _join_runs(group, folder)
    return result


def _entry_key(record: Record) -> str:
    point = formatting.label_text(_sweep_point(record))
    return f"{record['name']}/{point}" if point else record["name"]


def _sweep_point(record: Record) -> dict[str, Any]:
    """Return a run's values of the user's sweep, without its arm and its seed."""
    run_labels = (record["arm"]["label"], "seed")
    return {name: value for name, value in record["sweep"].items() if name not in run_labels}


def _join_runs(records: dict[str, Record], folder: Path) -> Record:
    """Return the joined record of the runs of one entry, or of one point of its sweep."""
    first = next(iter(records.values()))
    arm = first["arm"]  # its baseline, margin and target are the same in every run
    finished = [record for record in records.values() if record["status"] == "ok"]
    metric = _choose_metric(records, folder)
    runs_by_arm = defaultdict(list)
    for record, run in zip(finished, metric.runs, strict=True):
        runs_by_arm[record["arm"]["name"]].append(run)

    question = Question(
        arm["baseline"],
        arm["margin"],
        arm["target"],
        # A script that ends without an error has not died, so its last value is its final one.
        unequal_lengths=all(_facts(record).get("has_ended") for record in finished),
        metric=metric.name,
        unit=metric.unit,
        remedy=_UNEQUAL_LENGTHS,
    )
    if metric.is_missing:
        question = replace(question, margin=None, target=None)
    joined_record, _ = make_record(runs_by_arm, question, label=arm["label"])
    joined_record["name"] = first["name"]
    joined_record["uses"] = first["uses"]
    joined_record["sweep"] = _sweep_point(first)
    joined_record["environment"] = _environment(finished[0] if finished else first)

    joined_record["files"] = []
    for key, record in records.items():
        file_names = ("record.json", *record["artifacts"])
        joined_record["files"] += [f"{key}/{name}" for name in file_names]
        joined_record["findings"] += record["findings"]
        joined_record["omitted"] += record["omitted"]
    joined_record["findings"] += _findings(finished, metric)
    joined_record["tables"]["Models"] = _distinct_models(finished)
    joined_record["tables"]["Runs"] = list(map(_describe_run, finished, metric.runs))

    _mark_times(joined_record, finished)
    _withhold_for_metric(joined_record, metric)
    _withhold_unsound_verdicts(joined_record, list(records.values()))
    return joined_record


def _choose_metric(records: dict[str, Record], folder: Path) -> ChosenMetric:
    """Return the curve of each run that finished. A model's is the loss that its job measured."""
    finished = {key: record for key, record in records.items() if record["status"] == "ok"}
    arm = next(iter(records.values()))["arm"]
    if arm["label"] != "command" or not finished:
        return ChosenMetric("loss", [_read_run(record) for record in finished.values()])

    runs = []
    for key, record in finished.items():
        logs = read_script_logs(record, folder / key)
        runs.append(CommandRun(record["arm"]["name"], _read_run(record), _facts(record), logs))
    return script_metric.choose(runs, arm)


def _withhold_for_metric(joined_record: Record, metric: ChosenMetric) -> None:
    """Give no verdict on an arm whose metric is in doubt, and let no claim rest on its rows."""
    for name, reason in metric.doubts.items():
        _withhold_verdicts(joined_record, reason, only_arm=name)
    for row in joined_record["rows"]:
        if metric.is_missing and row["metric"] in ("loss", "final_loss", *_COMPARED_LOSSES):
            warn(row, f"{PARTIAL}: this is of the training loss, since `metric` was not read")
        elif row["metric"] in _COMPARED_LOSSES and row["labels"].get("command") in metric.doubts:
            warn(row, f"{PARTIAL}: the training losses may not measure the same thing")
        if row["metric"] == "time_ratio_at_equal_loss":
            row["verdict"] = metrics.verdict(row)
    if metric.is_missing:
        _add_alarm(joined_record, next(iter(metric.doubts.values())))  # all arms have one reason


def _withhold_unsound_verdicts(joined_record: Record, records: list[Record]) -> None:
    """Give no verdict if runs are missing, are of different configs, or ignore their seeds."""
    lost = [record for record in records if record["status"] != "ok"]
    runs_by_arm = defaultdict(list)
    for record in records:
        if record["status"] == "ok":
            runs_by_arm[record["arm"]["name"]].append(_read_run(record))
    # These runs have the loss and not the chosen metric, since accuracies may be equal by chance.
    unseeded_arms = [name for name, runs in runs_by_arm.items() if _are_copies(runs)]
    if lost:
        joined_record["status"] = "failed" if len(lost) < len(records) else lost[0]["status"]
        joined_record["reason"] = (
            f"{len(lost)} of its {len(records)} runs gave no result."
            f" With {formatting.label_text(lost[0]['sweep'])}: {lost[0]['reason']}"
        )
        _withhold_verdicts(joined_record, "Some runs gave no result.")
    elif _are_of_several_configs(records):
        reason = "Its runs were made with different settings or files, so run the entry again."
        _add_alarm(joined_record, reason)
        _withhold_verdicts(joined_record, reason)
    elif unseeded_arms:
        arm = unseeded_arms[0]
        reason = f"All runs of {arm} have the same losses, so their seed changes nothing."
        _add_alarm(joined_record, f"{reason} A command needs `{{seed}}`.")
        _withhold_verdicts(joined_record, reason)


def _add_alarm(joined_record: Record, text: str) -> None:
    joined_record["findings"].append({"text": text, "alarm": True})


def _distinct_models(records: list[Record]) -> list[dict[str, Any]]:
    """Return one line of the table Models for each model, that of its first run.

    The lines are in the order of the models' last runs.
    """
    by_model: dict[str, dict[str, Any]] = {}
    for record in records:
        for line in _table_lines(record, "Models"):
            first_line = by_model.pop(line["model"], line)
            by_model[line["model"]] = first_line  # which puts the model last
    return list(by_model.values())


def _is_of_last_part(record: Record, labels: dict[str, Any]) -> bool:
    """Whether a row or a table's line with these `labels` comes from the part that trained.

    A job usually has one part. With too few GPUs for its ranks it has a second part, and only that
    one trains. Each part's rows then name its device, under the part's `label`.
    """
    part = record["environment"]["parts"][-1]
    return labels.get(part.get("label"), part["device"]) == part["device"]


def _rows(record: Record, metric: str) -> list[Row]:
    rows = (row for row in record["rows"] if row["metric"] == metric)
    return [row for row in rows if _is_of_last_part(record, row["labels"])]


def _table_lines(record: Record, table: str) -> list[dict[str, Any]]:
    return [line for line in record["tables"].get(table, []) if _is_of_last_part(record, line)]


def _facts(record: Record) -> dict[str, Any]:
    """Return what a run says of itself: what its loss is, its checksums and how it ended."""
    return _table_lines(record, RUN)[0]


def _environment(record: Record) -> dict[str, Any]:
    """Return a run's environment as that of the whole entry, with only the part that trained."""
    environment = record["environment"]
    if not environment.get("parts"):
        return environment | {"parts": []}
    part = environment["parts"][-1]
    part = part | {"params": _shared_params(part["params"], record["arm"])}
    return environment | {"parts": [part], "device": part["device"]}


def _shared_params(params: dict[str, Any], arm: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters that all of an entry's runs have in common."""
    if arm["label"] == "command":  # the other parameters are defaults that had no effect
        shared = {key: params[key] for key in ("steps", "eval_every")}
    else:
        varying = (_PARAM_BY_LABEL[arm["label"]], "seeds", "metric", "better")
        shared = {key: value for key, value in params.items() if key not in varying}
    return shared | {
        key: arm[key] for key in ("margin", "target", "metric", "better") if key in arm
    }


def _read_run(record: Record) -> Run:
    seed = record["arm"]["seed"]
    loss_rows = _rows(record, metrics.LOSS.name)
    return Run(
        name=f"seed {seed}",
        seed=seed,
        steps=np.array([row["labels"]["step"] for row in loss_rows], dtype=float),
        losses=np.array([number(row) for row in loss_rows]),
        seconds=np.array([line["seconds"] for line in _table_lines(record, CURVE)], dtype=float),
    )


def _describe_run(record: Record, run: Run) -> dict[str, Any]:
    arm = record["arm"]
    return {
        arm["label"]: arm["name"],
        "seed": arm["seed"],
        "steps": int(_read_run(record).steps[-1]),
        "final_loss": f"{run.losses[-1]:.6g}" if run.diverged_at is None else "NaN",
        "time_s": _rows(record, metrics.TIME.name)[0]["value"],
    }


def _findings(records: list[Record], metric: ChosenMetric) -> Iterator[Any]:
    """Say what the loss is, and in what the runs differ although they should not."""
    facts_by_run = {}
    for record in records:
        facts_by_run[record["arm"]["name"], record["arm"]["seed"]] = _facts(record)
    for facts in facts_by_run.values():
        yield {"text": metric.note or f"The loss is {facts['loss']}.", "alarm": False}

    for (name, seed), facts in facts_by_run.items():
        baseline = records[0]["arm"]["baseline"]
        baseline_facts = facts_by_run.get((baseline, seed), facts)
        for checksum, subject in (("weights", "first weights"), ("data", "order of data")):
            is_command = "rounding" in facts  # a command has no checksums, only its first loss
            if checksum not in facts or is_command:
                continue
            if not math.isclose(facts[checksum] or 0, baseline_facts[checksum] or 0, rel_tol=1e-6):
                text = (
                    f"{name} does not seem to share its {subject} with {baseline}, so it needs"
                    " more seeds for an equally narrow interval."
                )
                yield {"text": text, "alarm": False}

    hardware = sorted(set(map(_hardware_name, records)))
    if len(hardware) > 1:
        text = f"Its runs were on different hardware, so their times differ: {', '.join(hardware)}."
        yield {"text": text, "alarm": True}


def _arm_label(joined_record: Record) -> str:
    """Return the label under which rows and tables name their arm, such as `variant`."""
    return joined_record["tables"]["Goals"][0]["label"]


def _hardware_name(record: Record) -> str:
    return str(record["environment"]["parts"][-1]["hardware"].get("name"))


def _mark_times(joined_record: Record, records: list[Record]) -> None:
    """Give each row of times its arm's resources, and the warnings of its arm and its baseline.

    If a ratio of times is then in doubt, nothing is said of whether that arm's speed-up survives.
    """
    busy_by_arm: dict[Any, str | None] = {}
    resources_by_arm = {}
    hardware_by_arm = defaultdict(set)
    for record in records:
        arm = record["arm"]["name"]
        time_row = _rows(record, metrics.TIME.name)[0]
        busy_by_arm[arm] = busy_by_arm.get(arm) or doubt(time_row, (BUSY,))
        resources_by_arm[arm] = _facts(record).get("resources")
        hardware_by_arm[arm].add(_hardware_name(record))

    label = _arm_label(joined_record)
    for row in joined_record["rows"]:
        is_time_or_time_ratio = row["unit"] in ("s", "x")
        if not is_time_or_time_ratio:
            continue
        arm = row["labels"][label]
        warn(row, busy_by_arm[arm] or busy_by_arm.get(row["labels"].get("baseline")))
        if resources_by_arm[arm]:
            row["resources"] = resources_by_arm[arm]
        if "verdict" in row:
            if len(hardware_by_arm[arm] | hardware_by_arm[row["labels"]["baseline"]]) > 1:
                warn(row, f"{PARTIAL}: the runs were on different hardware")
            row["verdict"] = metrics.verdict(row)

    doubted_arms = {
        row["labels"][label] for row in joined_record["rows"] if "verdict" in row and doubt(row)
    }
    for line in joined_record["tables"].get("Verdicts", []):
        if line[label] in doubted_arms:
            line["speedup_survives"] = None


def _are_of_several_configs(records: list[Record]) -> bool:
    """Whether the runs' settings or files differ in more than their arms and seeds.

    This happens after a change to the config, when the rerun is interrupted.
    """
    shared_versions = set()
    versions_by_arm = defaultdict(set)
    for record in records:
        params = {key: value for key, value in record["params"].items() if key != "seeds"}
        shared_versions.add(digest({key: params[key] for key in params.keys() - _ARM_PARAMS}))
        arm_version = digest([params, record.get("models"), record.get("sources")])
        versions_by_arm[record["arm"]["name"]].add(arm_version)
    return any(len(versions) > 1 for versions in (shared_versions, *versions_by_arm.values()))


def _are_copies(runs: list[Run]) -> bool:
    return len(runs) > 1 and all(np.array_equal(run.losses, runs[0].losses) for run in runs)


def _withhold_verdicts(joined_record: Record, reason: str, only_arm: str | None = None) -> None:
    """Make the verdict of every arm, or of `only_arm`, undecided, and drop the alarm it raised."""
    label = _arm_label(joined_record)
    for line in joined_record["tables"].get("Verdicts", []):
        if only_arm not in (None, line[label]):
            continue
        joined_record["findings"] = [
            finding for finding in joined_record["findings"] if finding["text"] != line["text"]
        ]
        line |= {"verdict": UNDECIDED, "text": f"{line[label]} is undecided. {reason}"}
        line |= {"parts_at": None, "seeds_needed": None, "speedup_survives": None}
    for row in joined_record["rows"]:
        if row["metric"] == "loss_difference" and only_arm in (None, row["labels"][label]):
            row["verdict"] = UNDECIDED
