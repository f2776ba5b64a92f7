"""Finds the runs and metrics in a table, which may come from CSV, JSON or a plain log.

A table has a column for each metric, or a column for each run, or is in long form, with the
metric's name in one column and its value in another.

A column's role is what its header says it holds, such as `step`, `seed` or `split`. columns.py
lists the roles. An axis is a column that counts progress, in a unit such as steps or epochs.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError, listed
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.intervals import Values
from torchrig.features.convergence.curves.readers import columns, run_names
from torchrig.features.convergence.curves.readers.series import (
    EPOCH,
    STEP,
    Labels,
    NotALog,
    Series,
)

# The roles whose columns hold text that says which series a row belongs to.
_KEY_ROLES = ("group", "run", "run_id", "seed", "split", "metric")
_MOST_BATCH_SIZES = 4  # a column `batch` with more values counts batches
_MOST_KINDS_OF_ROW = 10  # in a column that names splits, and perhaps events such as `checkpoint`
_TRUTH_BY_CELL = {"true": True, "1": True, "false": False, "0": False}


def read_table(cells: pd.DataFrame) -> list[Series]:
    """Return every metric of every run. The cells are numbers or text."""
    if not columns.has_axis(cells.columns):
        headers = listed(list(cells.columns), 12)
        raise NotALog(f"It has no column of steps or epochs. It has {headers}.")
    if cells.empty:
        raise NotALog("It has no logged numbers.")
    return _name_columns_of_runs(list(_Table(cells).series()))


class _Table:
    """A table whose columns are sorted by role, and parsed as numbers where they should be.

    The columns with no role are the `other_headers`. Each of those is a metric or a setting.
    """

    def __init__(self, cells: pd.DataFrame) -> None:
        self.cells = _with_flag_as_split(cells.reset_index(drop=True))
        roles = self._find_roles()
        self.header_by_role = {role: headers[0] for role, headers in roles.items() if headers}
        self.axes = [(unit, header) for unit in columns.AXES for header in roles.get(unit, [])]
        with_role = {*self.header_by_role.values(), *(header for _, header in self.axes)}
        self.other_headers = [header for header in self.cells.columns if header not in with_role]

        self.numbers: dict[str, Values] = {}
        self.problems: dict[str, str] = {}  # by header, why a column is not all numbers
        key_headers = [self.header_by_role.get(role) for role in _KEY_ROLES]
        for header in self.cells.columns:
            if header not in key_headers:
                self._convert(header)
        self.axes = [axis for axis in self.axes if self._is_usable_axis(*axis)]

    def _find_roles(self) -> dict[str, list[str]]:
        """Return the headers that may have each role.

        Some headers have two uses, and their cells tell which one applies. `name` may hold the
        names of runs or of metrics, and `batch` may count steps or give the batch size.
        """
        roles = columns.headers_by_role(self.cells.columns)
        if "value" not in roles:
            roles.pop("metric", None)
        elif "metric" not in roles and any(map(metric_names.direction, self._distinct("name"))):
            roles["metric"] = ["name"]
            roles["run"].remove("name")

        roles["split"] = [
            header
            for header in roles.get("split", [])
            if any(map(metric_names.split_of, self._distinct(header)))
        ]
        with_role = {header for headers in roles.values() for header in headers}
        for header in self.cells.columns:
            if header not in with_role and self._names_splits(header):
                roles["split"].append(header)
        if "batch" in roles.get(STEP, []) and len(self._distinct("batch")) <= _MOST_BATCH_SIZES:
            roles[STEP].remove("batch")
        return roles

    def _names_splits(self, header: str) -> bool:
        """Whether a column of any name, such as `type` or `event`, holds both `train` and `val`."""
        column = self.cells[header]
        if pd.api.types.is_numeric_dtype(column) or column.nunique() > _MOST_KINDS_OF_ROW:
            return False
        cells = set(self._distinct(header))
        marks_evaluations = len(cells) > 1 and bool(cells & {"val", "valid", "validation", "eval"})
        return marks_evaluations or len(set(map(metric_names.split_of, cells)) - {None}) > 1

    def _distinct(self, header: str) -> list[str]:
        return list(map(str, self.cells[header].unique())) if header in self.cells else []

    def _convert(self, header: str) -> None:
        self.numbers[header], unreadable = columns.to_numbers(self.cells[header])
        if unreadable is not None:
            self.problems[header] = f"Its column {header!r} holds {unreadable!r:.60}, not a number."

    def _is_usable_axis(self, unit: str, header: str) -> bool:
        """Refuse an unreadable first choice of steps, and pass over any other."""
        if header in self.problems:
            if (unit, header) == self.axes[0]:
                raise RigError(self.problems[header])
            return False
        if unit == STEP and not pd.api.types.is_numeric_dtype(self.cells[header]):
            has_separator = self.cells[header].astype(str).str.contains(r"\d[.,]\d{3}$")
            if has_separator.any():
                step = self.cells[header][has_separator].iloc[0]
                raise RigError(
                    f"It has the step {step!r}. Write steps with no thousands separator."
                )
        return True

    def series(self) -> Iterator[Series]:
        """Yield a series for each column of values, in each set of rows that is of one run."""
        roles = [role for role in _KEY_ROLES if role in self.header_by_role]
        key_headers = [self.header_by_role[role] for role in roles]
        swept_headers = self._find_swept_settings(key_headers)
        swept_headers = swept_headers or self._find_settings_of_runs(key_headers)
        value_headers = [header for header in self.other_headers if header not in swept_headers]
        if "value" in self.header_by_role:
            value_headers.append(self.header_by_role["value"])

        for rows in self._partition(key_headers + swept_headers):
            texts = {role: self._text(self.header_by_role[role], rows[0]) for role in roles}
            labels = Labels(
                group=texts.get("group"),
                run=texts.get("run"),
                run_id=texts.get("run_id"),
                seed=texts.get("seed"),
                swept=tuple((name, self._text(name, rows[0]) or "none") for name in swept_headers),
            )
            settings = self._constant_settings(rows)
            for header in value_headers:
                is_value = header == self.header_by_role.get("value")
                metric = (texts.get("metric") or metric_names.UNNAMED) if is_value else header
                if texts.get("split") and not metric_names.split_of(metric):
                    metric = f"{texts['split']}/{metric}"
                logged_rows = rows[~np.isnan(self.numbers[header][rows])]
                if len(logged_rows):
                    series = self._make_series(metric, header, logged_rows)
                    yield replace(series, labels=labels, settings=settings)

    def _partition(self, headers: list[str]) -> list[np.ndarray]:
        """Return the numbers of the rows that agree in these columns, for each such set of rows."""
        if not headers:
            return [np.arange(len(self.cells))]
        part_numbers = self.cells.groupby(headers, sort=False, dropna=False).ngroup()
        return [np.asarray(rows) for rows in part_numbers.groupby(part_numbers).indices.values()]

    def _text(self, header: str, row: int) -> str | None:
        """Return a cell as a label, in which 3.0 is `3`. An empty cell gives None."""
        cell = self.cells[header].iloc[row]
        return None if pd.isna(cell) else str(cell).strip().removesuffix(".0") or None

    def _find_swept_settings(self, key_headers: list[str]) -> list[str]:
        """Return the columns that tell apart curves which would otherwise repeat their steps."""
        keys_and_steps = self.cells[key_headers + [header for _, header in self.axes]]
        repeat_count = keys_and_steps.duplicated().sum()
        if not repeat_count:
            return []

        swept_headers = []
        for header in self.other_headers:
            column = self.cells[header]
            if self._is_metric(header) or column.isna().any() or (column == "").any():
                continue
            with_column = pd.concat([keys_and_steps, column], axis=1)
            if with_column.duplicated().sum() == repeat_count:
                continue
            # A measurement such as a time differs too, but does not stay for a whole curve.
            curve_lengths = with_column.drop_duplicates().value_counts([*key_headers, header])
            if curve_lengths.median() > 2:
                swept_headers.append(header)
        return swept_headers

    def _find_settings_of_runs(self, key_headers: list[str]) -> list[str]:
        """Return the columns in which each run has one value, which it shares with other runs.

        Runs that have seeds need no such search, since a sweep shows in seeds that come twice.
        """
        run_header = self.header_by_role.get("run") or self.header_by_role.get("run_id")
        if not run_header or "seed" in self.header_by_role:
            return []
        if run_names.seed_in((str(self.cells[run_header].iloc[0]),)):
            return []
        runs = self.cells.groupby(key_headers, dropna=False)
        if runs.size().min() < 3:
            return []

        headers = []
        for header in self.other_headers:
            is_shared = 1 < self.cells[header].nunique() <= runs.ngroups / 2
            if is_shared and not self._is_metric(header) and runs[header].nunique().max() == 1:
                headers.append(header)
        return headers

    def _is_metric(self, header: str) -> bool:
        """A column `precision` is a metric if it holds numbers, and a setting if it holds `fp8`."""
        return bool(metric_names.direction(header)) and not np.isnan(self.numbers[header]).all()

    def _constant_settings(self, rows: np.ndarray) -> dict[str, str]:
        """Return the well-known settings, such as `lr`, that have one value in all of `rows`."""
        settings = {}
        for header in self.other_headers:
            is_known = columns.SETTING_NAMES.fullmatch(header) and not self._is_metric(header)
            text = self._text(header, rows[0]) if is_known else None
            if text and self.cells[header].iloc[rows].nunique() == 1:
                settings[header] = text
        return settings

    def _make_series(self, metric: str, header: str, rows: np.ndarray) -> Series:
        """Return the `rows` of column `header`, along the first axis that all of them have."""
        values = self.numbers[header][rows]
        steps_by_unit: dict[str, Values] = {}
        for unit, axis_header in self.axes:
            steps = self.numbers[axis_header][rows]
            if np.isfinite(steps).all():
                steps_by_unit.setdefault(unit, steps)
        if not steps_by_unit:
            problem = f"Some of its values of {metric!r} have no step. Fill those steps in."
            return Series(metric, np.zeros(len(rows)), values, problem=problem)

        unit, steps = next(iter(steps_by_unit.items()))
        if unit == STEP and EPOCH in steps_by_unit:
            steps = _count_through_epochs(steps, steps_by_unit[EPOCH])
        seconds = None
        if "seconds" in self.header_by_role:
            seconds = self.numbers[self.header_by_role["seconds"]][rows]
        if unit == EPOCH and (steps % 1).any():
            # Trainer prints a rounded epoch and no step, so several lines may share an epoch.
            is_last = np.append(np.diff(steps) != 0, True)
            steps = steps[is_last]
            values = values[is_last]
            seconds = None if seconds is None else seconds[is_last]
        return Series(metric, steps, values, unit, seconds, problem=self.problems.get(header))


def _with_flag_as_split(cells: pd.DataFrame) -> pd.DataFrame:
    """Replace a column such as `is_val` or `training`, of true and false, with a column `split`."""
    if "split" in cells:
        return cells
    for header in cells.columns:
        split = metric_names.SPLIT_BY_WORD.get(header.lower().removeprefix("is_"))
        if not split:
            continue
        flags = cells[header].astype(str).str.lower().map(_TRUTH_BY_CELL)
        if flags.notna().all():
            is_training = split == metric_names.TRAINING
            other_split = metric_names.VALIDATION if is_training else metric_names.TRAINING
            return cells.drop(columns=header).assign(split=np.where(flags, split, other_split))
    return cells


def _count_through_epochs(steps: Values, epochs: Values) -> Values:
    """If the steps start again in each epoch, count them on from one epoch to the next."""
    is_new_epoch = np.diff(epochs) > 0
    has_fractional_epochs = (epochs % 1).any()
    steps_rise_across_epochs = (np.diff(steps)[is_new_epoch] > 0).any()
    if has_fractional_epochs or steps_rise_across_epochs or not is_new_epoch.any():
        return steps
    counts_from_zero = steps.min() == 0
    epoch_length = steps.max() + counts_from_zero
    return steps + (epochs - epochs.min()) * epoch_length


def _name_columns_of_runs(all_series: list[Series]) -> list[Series]:
    """If the headers name runs, move those names from the metrics to the labels."""
    headers = {series.metric for series in all_series}
    is_wandb_chart = sum(" - " in header for header in headers) > len(headers) / 2
    has_run_labels = any(series.labels.run or series.labels.seed for series in all_series)
    run_headers = set(filter(run_names.is_name_of_run, headers))
    has_plain_metric = any(map(metric_names.direction, headers - run_headers))
    has_only_run_columns = len(run_headers) >= 2 and not has_plain_metric and not has_run_labels
    if not (is_wandb_chart or has_only_run_columns):
        return all_series

    renamed = []
    for series in all_series:
        if is_wandb_chart:  # whose columns are `RUN - METRIC`, or `Group: GROUP - METRIC`
            run, _, metric = series.metric.rpartition(" - ")
            run = run.rpartition(": ")[2]
        else:
            run, metric = run_names.separate_metric(series.metric)
        is_run = run and (is_wandb_chart or not columns.SETTING_NAMES.fullmatch(run))
        is_wandb_band = metric.endswith(("__MIN", "__MAX"))
        if is_run and not is_wandb_band:
            labels = replace(series.labels, run=run)
            renamed.append(replace(series, metric=metric, labels=labels, seconds=None))
    return renamed
