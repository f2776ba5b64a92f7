"""Selects the rows for an author's figure or table. Each of its points needs exactly one row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError, nearest
from torchrig.core.record import IMPOSSIBLE, Row, doubt
from torchrig.report import headers, style
from torchrig.report.ranking import interval_ends
from torchrig.report.results.records import (
    Results,
    all_hardware,
    device_label,
    distinct,
    is_exactly,
    is_typed_as,
    lost_points,
    with_distinct_labels,
)
from torchrig.report.tables import setup

Spec = Mapping[str, Any]
Point = tuple[Any, ...]  # a value for each axis
_MOST_LISTED = 12


class SpecError(RigError):
    """A mistake in the specification of a figure or table. It fails the run."""


class NoResultError(Exception):
    """The specification is valid, but its experiments gave no result to draw."""


@dataclass(frozen=True)
class RowSelector:
    """Answers the queries of one figure's or table's specification against the results."""

    spec: Spec
    results: Results
    spelling: headers.Headers = headers.CURRENT

    @property
    def names(self) -> dict[str, str]:
        return {**self.results.presentation.get("names", {}), **self.spec["names"]}

    def printed(self, value: Any) -> str:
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
        points = self._one_each(metric, axes, self.spec["where"])
        self._require_all_that_is_listed(metric)
        self._require_devices_apart(list(points.values()), axes)
        if len(units := distinct(row["unit"] for row in points.values())) > 1:
            raise SpecError(
                f"{metric} has the units {' and '.join(units)}. Choose one with `where`."
            )
        if self.spec["baseline"]:
            points = self._over_baseline(points, metric, axes)
        return {point: points[point] for point in self.in_order(points, axes)}

    def in_order(self, keys: Iterable[Point], axes: Sequence[str]) -> list[Point]:
        keys = distinct(keys)
        places = [self._places(axis, [key[at] for key in keys]) for at, axis in enumerate(axes)]
        return sorted(keys, key=lambda key: [*map(list.index, places, key)])

    def captions(
        self, finding: str, rows: Sequence[Row], notes: Sequence[str] = ()
    ) -> tuple[str, str]:
        """Returns the captions for the paper and for the page.

        Each is the author's text or else `finding`, followed by the caveats that always apply.
        """
        said = [self.spec["caption"] or finding, *notes, *setup.peak_sentences(rows)]
        if self.spec["baseline"]:
            values = ", ".join(map(self.printed, self.spec["baseline"].values()))
            said.append(f"Relative to {values}, with both sides' intervals combined.")
        if absent := self._absent():
            said.append(f"Left out: {', '.join(absent[:4])}{' and more' if absent[4:] else ''}.")
        if any(doubt(row, (IMPOSSIBLE,)) for row in rows):
            said.append("A value here is impossible, and the report says why.")
        records = [self.results.reported[key] for key in distinct(row["job"] for row in rows)]
        text = " ".join(text if text.endswith((".", "?", "!")) else f"{text}." for text in said)
        hardware = "; ".join(_hardware(records, rows))
        return setup.captions(text, rows, hardware, setup.main_hardware(self.results))

    def lost_points(self) -> list[dict[str, Any]]:
        """Returns the sweep points that `where` selects, but whose jobs gave no result."""
        entries = self.results.entries()
        jobs = [
            found for name in self.spec["experiment"] for found in entries.get(name, {}).values()
        ]
        points = []
        for point in lost_points(jobs):
            where = {name: wanted for name, wanted in self.spec["where"].items() if name in point}
            if _where([{"labels": point}], where):  # type: ignore[typeddict-item]
                points.append(point)
        return points

    def has_metric(self, metric: str) -> bool:
        return any(row["metric"] == metric for row in self._rows())

    def shared_labels(self, *metrics: str) -> list[str]:
        """Returns the labels that every selected row of these metrics has."""
        rows = _where([row for row in self._rows() if row["metric"] in metrics], self.spec["where"])
        names = distinct(name for row in rows for name in row["labels"])
        return [name for name in names if all(name in row["labels"] for row in rows)]

    def _rows(self) -> list[Row]:
        """Returns the rows of jobs that passed their checks, with the added label `experiment`."""
        rows: list[Any] = []
        for name in self.spec["experiment"]:
            keys = {id(found): key for key, found in self.results.entries().get(name, {}).items()}
            rows += [
                row | {"labels": {"experiment": name} | row["labels"], "job": keys[id(found)]}
                for _, found, row in self.results.rows(name)
                if found["status"] == "ok"
            ]
        return rows

    def _absent(self) -> list[str]:
        statuses = {"failed": "failed a check", "skipped": "skipped", "crashed": "crashed"}
        return [
            f"{key} ({statuses[found['status']]})"
            for name in self.spec["experiment"]
            for key, found in self.results.entries().get(name, {}).items()
            if found["status"] != "ok"
        ]

    def _one_each(self, metric: str, axes: Sequence[str], where: Spec) -> dict[Point, Row]:
        named = [row for row in self._rows() if row["metric"] == metric]
        picked = [row for row in _where(named, where) if all(a in row["labels"] for a in axes)]
        if not picked and (absent := self._absent()):
            raise NoResultError(f"it has no rows from {', '.join(absent[:4])}")
        if not named:
            metrics = distinct(row["metric"] for row in self._rows())
            hint = (
                nearest(metric, metrics) if len(metrics) <= 24 else f"Valid: {', '.join(metrics)}."
            )
            raise SpecError(f"no row has the metric {metric!r}. {hint}")
        if not picked:
            wanted = [*(f"{name}={value}" for name, value in where.items()), *axes]
            raise SpecError(
                f"no {metric} row has {', '.join(wanted)}. The labels are {_listed(named)}."
            )
        by_point = defaultdict(list)
        for row in with_distinct_labels(picked):
            by_point[tuple(row["labels"][axis] for axis in axes)].append(row)
        for point, rows in by_point.items():
            if len(rows) > 1:
                place = (
                    formatting.label_text(dict(zip(axes, point, strict=True))) or "the only point"
                )
                raise SpecError(
                    f"{len(rows)} {metric} rows fall on {place}. Choose with `where`, or put a"
                    f" label on an axis. They differ in {_listed(rows, only_varied=True)}."
                )
        return {point: rows[0] for point, rows in by_point.items()}

    def _require_all_that_is_listed(self, metric: str) -> None:
        """Raises if a listed value selects no row, so that a typo cannot silently drop a series."""
        metrics = self.spec.get("metrics") or [metric]
        named = [row for row in self._rows() if row["metric"] in metrics]
        picked = _where(named, self.spec["where"])
        lists = {"experiment": self.spec["experiment"], **self.spec["where"]}
        for name, values in lists.items():
            if not isinstance(values, list) or len(values) < 2 or self._absent():
                continue
            for value in values:
                if value is not None and not _where(picked, {name: value}):
                    raise SpecError(
                        f"it picks no {' or '.join(metrics)} row with {name}={value}."
                        f" The labels are {_listed(named)}."
                    )

    def _require_devices_apart(self, rows: list[Row], axes: Sequence[str]) -> None:
        """Raises if rows from CPU ranks and from GPUs would be drawn as one series."""
        for label in distinct(device_label(self.results.reported[row["job"]]) for row in rows):
            kinds = distinct(row["labels"][label] for row in rows if label in row["labels"])
            if len(kinds) > 1 and label not in axes:
                raise SpecError(
                    f"its rows ran on {' and '.join(kinds)}. Choose one with `where`, or put the"
                    f" label `{label}` on an axis."
                )

    def _over_baseline(
        self, points: dict[Point, Row], metric: str, axes: Sequence[str]
    ) -> dict[Point, Row]:
        baseline = self.spec["baseline"]
        shared = [axis for axis in axes if axis not in baseline]
        bases = self._one_each(metric, shared, {**self.spec["where"], **baseline})
        divided = {}
        for point, row in points.items():
            place = {axis: row["labels"][axis] for axis in shared}
            if (base := bases.get(tuple(place.values()))) is None:
                where = formatting.label_text(place)
                missing = f"{formatting.label_text(baseline)} has no {metric} at {where}"
                if self._absent():
                    raise NoResultError(f"its baseline {missing}")
                raise SpecError(f"the baseline {missing}. Leave that point out, with `where`.")
            divided[point] = _ratio(row, base)
        return divided

    def _places(self, axis: str, values: list[Any]) -> list[Any]:
        """Orders an axis's values.

        Numbers ascend. Text follows `where`, then `names`, then run order.
        """
        values = distinct(values)
        if all(isinstance(value, int | float) for value in values):
            values.sort()
        listed = self.spec["where"].get(axis)
        typed = listed if isinstance(listed, list) else [*self.spec["names"], *self.names]
        first = [value for word in typed for value in values if is_typed_as(value, word)]
        return distinct([*first, *values])


def _where(rows: list[Row], where: Spec) -> list[Row]:
    for name, wanted in where.items():
        kept: list[Row] = []
        for value in wanted if isinstance(wanted, list) else [wanted]:
            if value is None:
                kept += [row for row in rows if name not in row["labels"]]
                continue
            alike = [row for row in rows if is_typed_as(row["labels"].get(name), value)]
            # `layer: 1` and `layer: "1"` may both be there.
            kept += [row for row in alike if is_exactly(row["labels"], {name: value})] or alike
        rows = list({id(row): row for row in kept}.values())
    return rows


def _listed(rows: Sequence[Row], *, only_varied: bool = False) -> str:
    said = []
    for name in distinct(name for row in rows for name in row["labels"]):
        values = distinct(str(row["labels"].get(name, "null")) for row in rows)
        if len(values) > 1 or not (only_varied or name == "experiment"):
            more = ", ..." if values[_MOST_LISTED:] else ""
            said.append(f"{name} ({', '.join(values[:_MOST_LISTED])}{more})")
    return "; ".join(said) or "none"


def _hardware(records: list[Any], rows: Sequence[Row]) -> list[str]:
    """Names the hardware of `rows`.

    Of a job on two types of device, only the one they ran on counts.
    """
    narrowed = []
    for found in records:
        parts = found["environment"].get("parts", [])
        used = {row["labels"].get(device_label(found) or "") for row in rows}
        parts = [part for part in parts if part.get("device") in used] or parts
        narrowed.append(found | {"environment": found["environment"] | {"parts": parts}})
    return all_hardware(narrowed)


def _ratio(row: Row, base: Row) -> Row:
    """Divides a row by its baseline.

    The interval spans the ratios of all bounds, so it is conservative.
    """
    ratio: Any = {"unit": "x", "value": None, "low": None, "high": None, "discrete": False}
    ratio["warnings"] = [*row.get("warnings", []), *base.get("warnings", [])]
    if row["labels"] == base["labels"] and row["value"]:
        ratio["value"] = 1.0
    elif row["value"] is not None and base["value"]:
        ratio["value"] = row["value"] / base["value"]
        tops, bottoms = interval_ends(row), interval_ends(base)
        if bottoms[0] * bottoms[1] > 0 and len({*tops}) + len({*bottoms}) > 2:
            ratios = [top / bottom for top in tops for bottom in bottoms]
            ratio |= {"low": min(ratios), "high": max(ratios)}
    return row | ratio
