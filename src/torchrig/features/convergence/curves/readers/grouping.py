"""Sorts the series of many logs into runs, and the runs into groups."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from torchrig.core.errors import RigError, listed
from torchrig.features.convergence.curves.readers import run_names
from torchrig.features.convergence.curves.readers.files import Log
from torchrig.features.convergence.curves.readers.logged_run import LoggedRun
from torchrig.features.convergence.curves.readers.series import Labels


@dataclass
class PlacedRun:
    """One run's series, with what tells it from other runs: its path and its labels."""

    place: Path  # the file without its suffix, or the folder, that the run is named after
    labels: Labels
    logged: LoggedRun
    group: str = ""
    seed: str | None = None

    def settings(self) -> dict[str, str]:
        settings: dict[str, str] = {}
        for _, series in self.logged.pieces:
            settings |= series.settings
        return settings | dict(self.labels.swept)


def collect_runs(logs: list[Log], places: dict[Path, Path]) -> list[PlacedRun]:
    """Sort the logs' series into runs. Those of one run have the same place and labels.

    `places` maps each log's own place to that of its run.
    """
    labels_by_place: dict[Path, set[Labels]] = defaultdict(set)
    for log in logs:
        stated_labels = {series.labels for series in log.series} - {Labels()}
        labels_by_place[places[log.place]] |= stated_labels

    runs: dict[tuple[Path, Labels, str | None], PlacedRun] = {}
    for log in logs:
        place = places[log.place]
        for series in log.series:
            labels = series.labels
            if len(labels_by_place[place]) == 1:  # so a log without labels is of the same run
                (labels,) = labels_by_place[place]
            key = (place, labels, log.group)
            if key not in runs:
                group = log.group or labels.group or ""
                runs[key] = PlacedRun(place, labels, LoggedRun(str(log.file)), group)
            runs[key].logged.pieces.append((log, series))
    return list(runs.values())


def name_and_group(runs: list[PlacedRun]) -> None:
    """Fill in each run's name, group and seed."""
    root = Path(os.path.commonpath([run.place.parent for run in runs]))
    runs_by_place = Counter(run.place for run in runs)
    names = [_name_of(run, root, runs_by_place) for run in runs]

    groups = run_names.find_groups(set(names))
    for run, name in zip(runs, names, strict=True):
        # A run with no label `run` is named by its id, so the id is added only to the others.
        details = [run.labels.group, run.labels.run and run.labels.run_id]
        run.logged.name = " ".join(filter(None, ["/".join(name), *details]))
        fallback = run.place.name if len(runs_by_place) == 1 else root.name
        run.group = run.group or groups[name] or fallback
        seed = run.labels.seed or run_names.seed_in(name)
        run.seed = seed and re.sub(r"^0+(?=\d)", "", seed)  # so that seed 03 pairs with seed 3

    _separate_settings(runs)
    _require_distinct_seeds(runs)


def _name_of(run: PlacedRun, root: Path, runs_by_place: Counter[Path]) -> run_names.Name:
    """Name a run by its path below `root`, and by its labels where the path is not enough."""
    path_name = run.place.relative_to(root).parts
    label = run.labels.run or run.labels.run_id
    is_alone_in_place = runs_by_place[run.place] == 1
    is_named_by_path = is_alone_in_place and run_names.is_name_of_run(run.place.name)
    if label and not is_named_by_path:
        label_name = tuple(label.split("/"))
        all_share_one_place = len(runs_by_place) == 1
        return label_name if all_share_one_place else path_name + label_name
    if run.labels.seed and not is_alone_in_place:
        return (*path_name, f"seed{run.labels.seed}")
    return path_name


def _by_group(runs: list[PlacedRun]) -> dict[str, list[PlacedRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.group].append(run)
    return groups


def _separate_settings(runs: list[PlacedRun]) -> None:
    """Runs that differ in a setting are no repeats of each other, so each value gets a group."""
    groups = _by_group(runs)
    for group, members in groups.items():
        values_by_setting = defaultdict(set)
        for run in members:
            for setting, value in run.settings().items():
                values_by_setting[setting].add(value)

        for run in members:
            words = [
                value if value[0].isalpha() else f"{setting}={value}"
                for setting, value in run.settings().items()
                if len(values_by_setting[setting]) > 1
            ]
            if words:
                run.group = " ".join([group, *words] if len(groups) > 1 else words)
                run.logged.name = " ".join([run.logged.name, *words])


def _require_distinct_seeds(runs: list[PlacedRun]) -> None:
    """Refuse a group that has several seeds and repeats one, since it may mix two experiments."""
    for group, members in _by_group(runs).items():
        counts = Counter(run.seed for run in members if run.seed is not None)
        for seed, count in counts.items():
            if count > 1 and len(counts) > 1:
                names = listed([run.logged.name for run in members if run.seed == seed])
                raise RigError(
                    f"The group {group} has seed {seed} more than once: {names}. If these differ"
                    " in a setting, give each its own group. Otherwise keep one of them."
                )
