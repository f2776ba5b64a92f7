"""Selects the rows for an author's figure or table.

The labels that a figure or table lays out, such as its `series` and its `x`, are its axes. A point
has one value for each axis, and needs exactly one row. A selection that is ambiguous, or that
silently leaves something out, is refused.

A *specification* (`spec`) is the config's entry for one figure or table. Its `where` keeps the rows
with certain labels, and its `baseline` has the labels of the rows that the others are divided by.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError, nearest
from torchrig.core.record import Record, Row, doubt_kinds
from torchrig.report import headers, relative, style
from torchrig.report.pairs import Pairs
from torchrig.report.results.records import (
    Results,
    device_label,
    distinct,
    entry_name,
    hardware,
    is_exactly,
    is_typed_as,
    label_names,
    labelled,
    lost_points,
    with_distinct_labels,
)
from torchrig.report.tables import setup

Spec = Mapping[str, Any]
Point = tuple[Any, ...]  # a value for each axis
_MOST_LISTED = 12  # values of a label, in an error message
_MOST_ABSENT = 4  # jobs without a result that a caption or a message names


class SpecError(RigError):
    """A mistake in the specification of a figure or table. It fails the run."""


class NoResultError(Exception):
    """The specification is valid, but its experiments gave no result to draw."""


@dataclass(frozen=True)
class RowSelector:
    """Answers the queries of one figure's or table's specification against the results."""

    spec: Spec
    results: Results
    spelling: headers.Headers = headers.CURRENT  # how the names of metrics and labels are written

    @cached_property
    def pairs(self) -> Pairs:
        """The paired ratios among these rows. The tables of an early archive used none."""
        return Pairs([] if self.results.by_early_rules else self._rows())

    @property
    def baselines(self) -> set[Any]:
        """The commands or models that these experiments measured the others against."""
        return relative.baselines_in(self._rows())

    @property
    def names(self) -> dict[str, str]:
        """The study's printed names, overridden by those of this figure or table."""
        return {**self.results.presentation.get("names", {}), **self.spec["names"]}

    def printed(self, value: Any) -> str:
        """Returns a label's value as the reader sees it, under the author's name if it has one."""
        return style.printed(value, self.names)

    def label_name(self, label: str) -> str:
        printed = self.printed(label)
        is_renamed = label in self.names or printed != label
        return printed if is_renamed else self.spelling.label(label)

    def metric_name(self, metric: str) -> str:
        name = self.names.get(metric) or self.spelling.metric(metric)
        return f"Relative {headers.in_a_sentence(name)}" if self.spec["baseline"] else name

    def points(self, metric: str, axes: Sequence[str]) -> dict[Point, Row]:
        """Returns each point's row in the author's order, divided by any baseline."""
        points = self._row_per_point(metric, axes, self.spec["where"])
        self._require_listed_values(metric)
        self._require_devices_apart(list(points.values()), axes)
        units = distinct(row["unit"] for row in points.values())
        if len(units) > 1:
            raise SpecError(
                f"{metric} has the units {' and '.join(units)}. Choose one with `where`."
            )

        if self.spec["baseline"]:
            points = self._divide_by_baseline(points, metric, axes)
        return {point: points[point] for point in self.in_order(points, axes)}

    def in_order(self, points: Iterable[Point], axes: Sequence[str]) -> list[Point]:
        """Returns the distinct points, sorted by the first axis, then by the second, and so on."""
        points = distinct(points)
        orders = []
        for index, axis in enumerate(axes):
            orders.append(self.ordered_values(axis, [point[index] for point in points]))

        def positions(point: Point) -> list[int]:
            return [order.index(value) for order, value in zip(orders, point, strict=True)]

        return sorted(points, key=positions)

    def ordered_values(self, axis: str, values: list[Any]) -> list[Any]:
        """Returns an axis's distinct values in the author's order.

        The values that `where` lists, or else `names`, come first and in that order. Of the rest,
        numbers ascend, and text keeps the order in which it ran.
        """
        values = distinct(values)
        if all(isinstance(value, int | float) for value in values):
            values.sort()

        authors_order = self.spec["where"].get(axis)
        if not isinstance(authors_order, list):
            authors_order = [*self.spec["names"], *self.names]
        leading = []
        for word in authors_order:
            leading += [value for value in values if is_typed_as(value, word)]
        return distinct([*leading, *values])

    def captions(
        self, finding: str, rows: Sequence[Row], notes: Sequence[str] = ()
    ) -> tuple[str, str]:
        """Returns the captions for the paper and for the page.

        Each is the author's text or else `finding`, followed by the caveats that always apply.
        """
        sentences = [self.spec["caption"] or finding, *notes, *setup.peak_sentences(rows)]
        if self.spec["baseline"]:
            values = ", ".join(map(self.printed, self.spec["baseline"].values()))
            sentences.append(f"Relative to {values}, {_how_divided(rows)}.")
        absent = self._absent_jobs()
        if absent:
            more = " and more" if len(absent) > _MOST_ABSENT else ""
            sentences.append(f"Left out: {', '.join(absent[:_MOST_ABSENT])}{more}.")
        sentences += setup.doubt_sentences(doubt_kinds(rows))
        text = " ".join(map(_end_sentence, sentences))

        records = [self.results.reported[key] for key in distinct(row["job"] for row in rows)]
        hardware_names = "; ".join(_hardware(records, rows))
        return setup.captions(text, rows, hardware_names, setup.main_hardware(self.results))

    def lost_points(self) -> list[dict[str, Any]]:
        """Returns the sweep points that `where` selects, but whose jobs gave no result."""
        points = []
        for point in lost_points(record for _, record in self._jobs()):
            # A lost point has only its sweep's labels, so the other conditions cannot apply to it.
            where = {name: wanted for name, wanted in self.spec["where"].items() if name in point}
            if _where([{"labels": point}], where):  # type: ignore[typeddict-item]
                points.append(point)
        return points

    def has_metric(self, metric: str) -> bool:
        return any(row["metric"] == metric for row in self._rows())

    def shared_labels(self, *metrics: str) -> list[str]:
        """Returns the labels that every selected row of these metrics has."""
        rows = _where([row for row in self._rows() if row["metric"] in metrics], self.spec["where"])
        return [name for name in label_names(rows) if all(name in row["labels"] for row in rows)]

    def _jobs(self) -> list[tuple[str, Record]]:
        """Returns the key and the record of each job of the specification's experiments."""
        entries = self.results.entries()
        jobs: list[tuple[str, Record]] = []
        for name in self.spec["experiment"]:
            jobs += entries.get(name, {}).items()
        return jobs

    def _rows(self) -> list[Row]:
        """Returns the rows of the jobs that passed their checks.

        Each row gains the label `experiment`, and the field `job` with its job's key.
        """
        rows = []
        for key, record in self._jobs():
            if record["status"] == "ok":
                for row in labelled(record, "rows"):
                    labels = {"experiment": entry_name(key)} | row["labels"]
                    rows.append(row | {"labels": labels, "job": key})
        return rows

    def _absent_jobs(self) -> list[str]:
        """Names the jobs that gave no result, each with its reason."""
        reasons = {"failed": "failed a check", "skipped": "skipped", "crashed": "crashed"}
        return [
            f"{key} ({reasons[record['status']]})"
            for key, record in self._jobs()
            if record["status"] != "ok"
        ]

    def _row_per_point(self, metric: str, axes: Sequence[str], where: Spec) -> dict[Point, Row]:
        """Maps each point to its row, and raises if a point has several."""
        rows_by_point = defaultdict(list)
        for row in with_distinct_labels(self._select(metric, axes, where)):
            point = tuple(row["labels"][axis] for axis in axes)
            rows_by_point[point].append(row)

        for point, rows in rows_by_point.items():
            if len(rows) > 1:
                labels = dict(zip(axes, point, strict=True))
                place = formatting.label_text(labels) or "the only point"
                raise SpecError(
                    f"{len(rows)} {metric} rows fall on {place}. Choose with `where`, or put a"
                    f" label on an axis. They differ in {_describe_labels(rows, only_varied=True)}."
                )
        return {point: rows[0] for point, rows in rows_by_point.items()}

    def _select(self, metric: str, axes: Sequence[str], where: Spec) -> list[Row]:
        """Returns the metric's rows that match `where` and have all axes, or raises if none do."""
        metric_rows = [row for row in self._rows() if row["metric"] == metric]
        selected = [row for row in _where(metric_rows, where) if row["labels"].keys() >= set(axes)]
        if selected:
            return selected

        absent = self._absent_jobs()
        if absent:
            raise NoResultError(f"it has no rows from {', '.join(absent[:_MOST_ABSENT])}")
        if not metric_rows:
            metrics = distinct(row["metric"] for row in self._rows())
            hint = (
                nearest(metric, metrics) if len(metrics) <= 24 else f"Valid: {', '.join(metrics)}."
            )
            raise SpecError(f"no row has the metric {metric!r}. {hint}")
        conditions = [f"{name}={value}" for name, value in where.items()]
        raise SpecError(
            f"no {metric} row has {', '.join([*conditions, *axes])}."
            f" The labels are {_describe_labels(metric_rows)}."
        )

    def _require_listed_values(self, metric: str) -> None:
        """Raises if a listed value selects no row, so that a typo cannot silently drop a series."""
        if self._absent_jobs():  # the value may be that of a job that gave no result
            return
        metrics = self.spec.get("metrics") or [metric]
        metric_rows = [row for row in self._rows() if row["metric"] in metrics]
        selected = _where(metric_rows, self.spec["where"])
        conditions = {"experiment": self.spec["experiment"], **self.spec["where"]}
        for name, values in conditions.items():
            if not isinstance(values, list) or len(values) < 2:
                continue
            for value in values:
                if value is not None and not _where(selected, {name: value}):
                    raise SpecError(
                        f"it picks no {' or '.join(metrics)} row with {name}={value}."
                        f" The labels are {_describe_labels(metric_rows)}."
                    )

    def _require_devices_apart(self, rows: list[Row], axes: Sequence[str]) -> None:
        """Raises if rows from CPU ranks and from GPUs would be drawn as one series."""
        # A job that ran on two types of device has a label that says on which each row ran.
        for label in distinct(device_label(self.results.reported[row["job"]]) for row in rows):
            devices = distinct(row["labels"][label] for row in rows if label in row["labels"])
            if len(devices) > 1 and label not in axes:
                raise SpecError(
                    f"its rows ran on {' and '.join(devices)}. Choose one with `where`, or put the"
                    f" label `{label}` on an axis."
                )

    def _divide_by_baseline(
        self, points: dict[Point, Row], metric: str, axes: Sequence[str]
    ) -> dict[Point, Row]:
        """Divides each row by the baseline's row that agrees with it on the remaining axes."""
        baseline = self.spec["baseline"]
        shared_axes = [axis for axis in axes if axis not in baseline]
        baseline_rows = self._row_per_point(metric, shared_axes, {**self.spec["where"], **baseline})

        ratios = {}
        for point, row in points.items():
            shared_labels = {axis: row["labels"][axis] for axis in shared_axes}
            baseline_row = baseline_rows.get(tuple(shared_labels.values()))
            if baseline_row is None:
                place = formatting.label_text(shared_labels)
                problem = f"{formatting.label_text(baseline)} has no {metric} at {place}"
                if self._absent_jobs():
                    raise NoResultError(f"its baseline {problem}")
                raise SpecError(f"the baseline {problem}. Leave that point out, with `where`.")
            ratios[point] = relative.divide(row, baseline_row, self.pairs.ratio(row, baseline_row))
        return ratios


def _where(rows: list[Row], where: Spec) -> list[Row]:
    """Keeps the rows that match `where`, which gives each label a value or a list of values."""
    for name, wanted in where.items():
        values = wanted if isinstance(wanted, list) else [wanted]
        matching: dict[int, Row] = {}  # by id, because two spellings of a value select the same row
        for value in values:
            matching |= {id(row): row for row in _rows_labelled(rows, name, value)}
        rows = list(matching.values())
    return rows


def _rows_labelled(rows: list[Row], name: str, value: Any) -> list[Row]:
    """Returns the rows whose label has this value. None selects the rows without the label."""
    if value is None:
        return [row for row in rows if name not in row["labels"]]
    alike = [row for row in rows if is_typed_as(row["labels"].get(name), value)]
    # `layer: 1` and `layer: "1"` may both be there.
    exact = [row for row in alike if is_exactly(row["labels"], {name: value})]
    return exact or alike


def _describe_labels(rows: Sequence[Row], *, only_varied: bool = False) -> str:
    """Lists the rows' labels and values for an error message: `model (a, b); batch (8)`."""
    descriptions = []
    for name in label_names(rows):
        values = distinct(str(row["labels"].get(name, "null")) for row in rows)
        if len(values) == 1 and (only_varied or name == "experiment"):
            continue
        more = ", ..." if len(values) > _MOST_LISTED else ""
        descriptions.append(f"{name} ({', '.join(values[:_MOST_LISTED])}{more})")
    return "; ".join(descriptions) or "none"


def _end_sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _hardware(records: list[Record], rows: Sequence[Row]) -> list[str]:
    """Names the hardware of `rows`. If a job used two types of device, only theirs is named."""
    names = []
    for record in records:
        environment = record["environment"]
        parts = environment.get("parts", [])  # one for each type of device
        label = device_label(record) or ""
        devices = {row["labels"].get(label) for row in rows}
        used_parts = [part for part in parts if part.get("device") in devices]
        names += [hardware(environment, part) for part in used_parts or parts]
    return distinct(names)


def _how_divided(ratios: Sequence[Row]) -> str:
    """Says, for a caption, how the intervals of these ratios were computed."""
    are_paired = ["is_paired" in ratio for ratio in ratios if ratio.get("low") is not None]
    if not any(are_paired):
        return "with both sides' intervals combined"
    if all(are_paired):
        return "paired round by round"
    return "paired where the two were timed in turns, and else with their intervals combined"
