"""Finds what each entry measured of a command and its baseline, and which entries belong together.

A `script` entry gives speed and memory, and a `convergence` entry gives quality. The two share a
line of the comparison only if they test the same change to the baseline. Otherwise the speed of one
program would be published with the quality of another.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torchrig.core.record import OUT_OF_MEMORY_TABLE, Labels, Record, Row
from torchrig.report import views
from torchrig.report.relative import BASELINE
from torchrig.report.results.records import Results, distinct, entry_name, labelled, point_labels

COMMAND = "command"
SPEED = "script"
QUALITY = "convergence"
_METRICS = {
    SPEED: ("time", "time_ratio", "peak_memory", "tokens_per_s", "throughput"),
    QUALITY: ("final_loss", "loss_difference"),
}
_START_OF_ARGUMENT = re.compile(r"\s+(?=--?[A-Za-z]|[^\s=]+=)")

Point = tuple[tuple[str, Any], ...]  # a sweep's labels, sorted by name. It is empty without a sweep


@dataclass
class Entry:
    """What one entry of the config measured of its commands."""

    name: str
    kind: str  # SPEED or QUALITY
    records: list[Record] = field(default_factory=list)  # of the jobs that ended well
    # Each command's arguments, by the command's name. The baseline comes first.
    arguments: dict[str, frozenset[str]] = field(default_factory=dict)
    # The key is (command, point, metric).
    rows: dict[tuple[str, Point, str], Row] = field(default_factory=dict)
    points: list[Point] = field(default_factory=list)
    out_of_memory: set[tuple[str, Point]] = field(default_factory=set)  # commands, at their points

    @property
    def baseline(self) -> str:
        return next(iter(self.arguments))

    @property
    def other_commands(self) -> list[str]:
        """The names of the commands other than the baseline."""
        return list(self.arguments)[1:]

    @property
    def quality_metric(self) -> str:
        """The script's own name for what the rows call the loss."""
        return str(self.records[0]["tables"]["Goals"][0]["metric"])

    def row(self, command: str, point: Point, metric: str) -> Row | None:
        return self.rows.get((command, point, metric))

    def change(self, command: str) -> frozenset[str]:
        """Returns the arguments that set a command apart from the baseline, marked + or -."""
        added = self.arguments[command] - self.arguments[self.baseline]
        removed = self.arguments[self.baseline] - self.arguments[command]
        return frozenset([f"+{text}" for text in added] + [f"-{text}" for text in removed])


@dataclass(frozen=True)
class Match:
    """The entries that set some commands against one baseline. One of the two may be missing."""

    speed: Entry | None
    quality: Entry | None
    commands: list[str]  # without the baseline

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.speed, self.quality) if entry]

    @property
    def baseline(self) -> str:
        return self.entries[0].baseline

    @property
    def points(self) -> list[Point]:
        return distinct(point for entry in self.entries for point in entry.points)


def find_matches(results: Results) -> list[Match]:
    """Returns the study's comparisons. Each command of an entry is in exactly one.

    A speed entry and a quality entry are joined if each is the other's nearest. The commands that
    are left over get a match with only their own entry.
    """
    entries = [entry for entry in _read_entries(results) if len(entry.arguments) > 1]
    speeds = [entry for entry in entries if entry.kind == SPEED]
    qualities = [entry for entry in entries if entry.kind == QUALITY]

    matches = []
    unmatched = {entry.name: entry.other_commands for entry in entries}
    for speed in speeds:
        quality = _nearest(speed, qualities)
        if quality and _nearest(quality, speeds) is speed:
            # A command that only one of them has cannot be mistaken for another, and so joins too.
            commands = distinct(unmatched[speed.name] + unmatched[quality.name])
            commands = [name for name in commands if not _conflict(speed, quality, name)]
            matches.append(Match(speed, quality, commands))
            for entry in (speed, quality):
                names = unmatched[entry.name]
                unmatched[entry.name] = [name for name in names if name not in commands]
        if unmatched[speed.name]:
            matches.append(Match(speed, None, unmatched[speed.name]))
    for quality in qualities:
        if unmatched[quality.name]:
            matches.append(Match(None, quality, unmatched[quality.name]))
    return matches


def left_out(results: Results) -> list[str]:
    """Names the jobs that would be in the comparison, had they ended well."""
    return [
        f"{key} ({record['status']})"
        for key, record in results.reported.items()
        if not _has_result(record) and _kind(record) and len(_commands(results, key)) > 1
    ]


def _nearest(entry: Entry, others: list[Entry]) -> Entry | None:
    """Returns the one of `others` that tests the same change on the most similar baseline.

    The distance is the number of arguments in which the two baselines differ. A tie gives None.
    """
    distances = []
    for other in others:
        shared = [name for name in entry.other_commands if name in other.arguments]
        if other.baseline != entry.baseline:
            continue
        if any(not _conflict(entry, other, name) for name in shared):
            unshared = entry.arguments[entry.baseline] ^ other.arguments[other.baseline]
            distances.append((len(unshared), other))

    least = min((distance for distance, _ in distances), default=0)
    nearest = [other for distance, other in distances if distance == least]
    return nearest[0] if len(nearest) == 1 else None


def _conflict(one: Entry, other: Entry, command: str) -> bool:
    """Whether both entries have a command of this name, and mean different changes by it."""
    is_in_both = command in one.arguments and command in other.arguments
    return is_in_both and one.change(command) != other.change(command)


def _read_entries(results: Results) -> list[Entry]:
    entries: dict[str, Entry] = {}
    for key, record in results.reported.items():
        kind = _kind(record)
        if not kind or not _has_result(record):
            continue
        name = entry_name(key)
        if name not in entries:
            commands = _commands(results, key)
            arguments = {command: _arguments(text) for command, text in commands.items()}
            entries[name] = Entry(name, kind, arguments=arguments)

        _add_job(entries[name], record)
    return [entry for entry in entries.values() if entry.rows]


def _add_job(entry: Entry, record: Record) -> None:
    entry.records.append(record)
    points = []
    for row in labelled(record, "rows"):
        if row["metric"] in _METRICS[entry.kind] and COMMAND in row["labels"]:
            point = _point(row["labels"])
            points.append(point)
            entry.rows[row["labels"][COMMAND], point, row["metric"]] = row
    for line in record["tables"].get(OUT_OF_MEMORY_TABLE, []):
        point = _point(point_labels(record))
        points.append(point)
        entry.out_of_memory.add((line[COMMAND], point))
    entry.points = distinct(entry.points + points)


def _has_result(record: Record) -> bool:
    """Whether a job ended well. It is also a result that no command fitted into memory."""
    if record["status"] == "skipped":
        return OUT_OF_MEMORY_TABLE in record["tables"]
    return bool(record["status"] == "ok")


def _kind(record: Record) -> str | None:
    """Returns SPEED or QUALITY, or None for a job of any other experiment."""
    view = views.name_for(record)
    return view if view in _METRICS else None


def _commands(results: Results, key: str) -> dict[str, Any]:
    """Returns the commands of a job's entry as the config gives them, the baseline first."""
    commands: dict[str, Any] = {}
    for job_key, record in results.records.items():
        if entry_name(job_key) != entry_name(key):
            continue
        for name, command in (record["params"].get("commands") or {}).items():
            # Where each command ran as a job of its own (an arm), the record names the baseline.
            if name == record.get("arm", {}).get("baseline"):
                commands = {name: command} | commands
            commands.setdefault(name, command)
    return commands


def _arguments(command: str | Mapping[str, str]) -> frozenset[str]:
    """Splits a command into its program, each option with its values, and its commit.

    An option that holds the placeholder `{seed}` is left out.
    """
    if not isinstance(command, str):
        commit = [f"commit {command['commit']}"] if command.get("commit") else []
        return _arguments(command["run"]).union(commit)
    arguments = [" ".join(text.split()) for text in _START_OF_ARGUMENT.split(command)]
    program = arguments[0]
    return frozenset(text for text in arguments if text == program or "{seed}" not in text)


def _point(labels: Labels) -> Point:
    sweep_labels = [name for name in labels if name not in (COMMAND, BASELINE)]
    return tuple((name, labels[name]) for name in sorted(sweep_labels))
