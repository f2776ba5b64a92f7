"""Builds the report's comparison of training commands: a table, and a sentence for each command.

The comparison sets each command against its baseline in speed, memory and quality. Speed and memory
come from a `script` entry, and quality from a `convergence` entry. A `Match` pairs the two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchrig.core import formatting
from torchrig.core.errors import listed
from torchrig.core.record import Row, doubt_kinds
from torchrig.report import headers, relative, style
from torchrig.report.authored.own_tables import MISSING
from torchrig.report.comparison import matching
from torchrig.report.comparison.matching import Match, Point
from torchrig.report.document import Comparison, Table
from torchrig.report.pairs import RATE_PER
from torchrig.report.relative import Names
from torchrig.report.results.records import Results, all_hardware, distinct
from torchrig.report.tables import row_tables, setup

NAME = "comparison"  # of its files in paper/


@dataclass(frozen=True)
class _Line:
    """One command at one point of a sweep."""

    match: Match
    point: Point
    command: str

    def speed(self, metric: str, command: str | None = None) -> Row | None:
        """Returns the speed entry's row at this point, for `command` or else this line's own."""
        entry = self.match.speed
        return entry.row(command or self.command, self.point, metric) if entry else None

    def quality(self, metric: str) -> Row | None:
        entry = self.match.quality
        return entry.row(self.command, self.point, metric) if entry else None

    @property
    def is_out_of_memory(self) -> bool:
        entry = self.match.speed
        return entry is not None and (self.command, self.point) in entry.out_of_memory

    @property
    def memory_ratio(self) -> Row | None:
        memory = self.speed("peak_memory")
        baseline_memory = self.speed("peak_memory", self.match.baseline)
        if not memory or not baseline_memory or self.command == self.match.baseline:
            return None
        return relative.divide(memory, baseline_memory)


@dataclass(frozen=True)
class _Column:
    header: str
    rows: list[Row | None]  # one for each line
    shows_verdict: bool = False  # in place of the number
    shows_out_of_memory: bool = False


def build(results: Results) -> Comparison | None:
    """Returns the comparison, or None if no entry that ended well has several commands."""
    matches = matching.find_matches(results)
    if not matches:
        return None
    names = results.presentation.get("names", {})

    lines = []
    sentences = []
    for match in matches:
        for point in match.points:
            lines += [_Line(match, point, name) for name in [match.baseline, *match.commands]]
        scope = f"In {_entry_names(match, names)}, " if len(matches) > 1 else ""
        sentences += [scope + _sentence(match, command, names) for command in match.commands]
    return Comparison(sentences, _table(results, matches, lines, names))


def _entry_names(match: Match, names: Names) -> str:
    return " and ".join(style.printed(entry.name, names) for entry in match.entries)


def _sentence(match: Match, command: str, names: Names) -> str:
    """Sets one command against the baseline, over all points of a sweep."""
    lines = [_Line(match, point, command) for point in match.points]
    time_ratios = _present([line.speed("time_ratio") for line in lines])
    memory_ratios = _present([line.memory_ratio for line in lines])
    differences = _present([line.quality("loss_difference") for line in lines])
    baseline = style.printed(match.baseline, names)

    clauses = []
    if time_ratios:
        clauses.append(relative.time_clause(time_ratios, names))
    if memory_ratios:
        clause = f"needs {relative.span(memory_ratios, names)} the peak memory"
        # A ratio has `per` if it is for each token or sample, since the steps differ in those.
        if any("per" in ratio for ratio in time_ratios):
            clause += " for a step of another size"
        clauses.append(clause)
    if match.quality and differences:
        metric = _quality_name(match.quality, names)
        against = "" if time_ratios else f" against {baseline}"
        clause = f"is {relative.verdicts(differences)} in final {metric}{against}"
        # An undecided difference may be between two losses that do not measure the same thing.
        decided = [row for row in differences if row["verdict"] != "undecided"]
        decided = [row for row in decided if row["value"] is not None]
        if decided:
            clause += f", with a difference of {relative.span(decided, names)}"
        clauses.append(clause)

    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    text = ", ".join(clauses) or f"could not be compared with {baseline}"
    text += relative.caveats(time_ratios, names)
    gaps = "".join(f"; {gap}" for gap in _out_of_memory_clauses(match, command, names))
    return f"{style.printed(command, names)} {text}{gaps}."


def _out_of_memory_clauses(match: Match, command: str, names: Names) -> Iterator[str]:
    """Says at which points a command or its baseline ran out of memory."""
    for name in (match.baseline, command):
        points = [point for point in match.points if _Line(match, point, name).is_out_of_memory]
        if points:
            places = listed([relative.point_text(dict(point), names) for point in points])
            where = f" at {places}" if places else ""
            yield f"{style.printed(name, names)} runs out of memory{where}"


def _quality_name(entry: matching.Entry, names: Names) -> str:
    metric = entry.quality_metric
    return headers.in_a_sentence(names[metric]) if metric in names else metric


def _present(rows: list[Row | None]) -> list[Row]:
    return [row for row in rows if row]


def _table(results: Results, matches: list[Match], lines: list[_Line], names: Names) -> Table:
    label_columns = _label_columns(matches, lines, names)
    header_texts = list(label_columns)
    texts_by_column = list(label_columns.values())
    numbers = {}
    all_rows = []
    for column in [*_speed_columns(lines, names), *_quality_columns(lines, names)]:
        rows = _present(column.rows)
        if not rows:
            continue
        all_rows += rows
        if column.shows_verdict:
            header_texts.append(column.header)
            texts_by_column.append([row["verdict"] if row else MISSING for row in column.rows])
            continue
        divisor, unit = formatting.scale_of(rows)
        column_index = len(texts_by_column)
        numbers[column_index] = [row_tables.in_unit(row, divisor) for row in column.rows]
        header_texts.append(headers.with_unit(column.header, unit))
        texts = [_cell(row, divisor) for row in column.rows]
        if column.shows_out_of_memory:
            for index, line in enumerate(lines):
                if line.is_out_of_memory:
                    texts[index] = "OOM"
        texts_by_column.append(texts)

    records = [record for match in matches for entry in match.entries for record in entry.records]
    caption, page_caption = setup.captions(
        " ".join(_caption(results, matches, all_rows, names)),
        all_rows,
        hardware="; ".join(all_hardware(records)),
        page_hardware=setup.main_hardware(results),
    )
    return Table(
        title=caption,
        columns=header_texts,
        rows=[list(line) for line in zip(*texts_by_column, strict=True)],
        labels=len(label_columns),
        shown=True,
        numbers=numbers,
        name=NAME,
        page_title=page_caption,
    )


def _cell(row: Row | None, divisor: float) -> str:
    if row is None:
        return MISSING
    per = f" per {row['per']}" if "per" in row else ""
    return formatting.cell(row, divisor) + per


def _label_columns(matches: list[Match], lines: list[_Line], names: Names) -> dict[str, list[str]]:
    """Returns the columns that name the lines, by their headers."""
    columns = {}
    if len(matches) > 1:
        columns["Entries"] = [_entry_names(line.match, names) for line in lines]
    for label in distinct(label for line in lines for label, _ in line.point):
        values = [dict(line.point).get(label, MISSING) for line in lines]
        header = names.get(label) or headers.title(label)
        columns[header] = [style.printed(value, names) for value in values]
    header = names.get(matching.COMMAND, "Command")
    columns[header] = [style.printed(line.command, names) for line in lines]
    return columns


def _speed_columns(lines: list[_Line], names: Names) -> Iterator[_Column]:
    ratios = [line.speed("time_ratio") for line in lines]
    times = [line.speed("time") for line in lines]
    yield _Column(names.get("time", "Step"), times, shows_out_of_memory=True)
    # Where steps differ in work, their times cannot be compared, and the ratio is that of a rate.
    for unit in distinct(ratio["per"] for ratio in _present(ratios) if "per" in ratio):
        metric = RATE_PER[unit]
        header = names.get(metric) or headers.title(metric)
        yield _Column(header, [line.speed(metric) for line in lines])
    yield _Column(names.get("time_ratio", "Time ratio"), ratios)
    yield _Column("Speed", ratios, shows_verdict=True)
    memories = [line.speed("peak_memory") for line in lines]
    yield _Column(names.get("peak_memory", "Peak memory"), memories, shows_out_of_memory=True)
    yield _Column("Memory ratio", [line.memory_ratio for line in lines])


def _quality_columns(lines: list[_Line], names: Names) -> Iterator[_Column]:
    """Yields a column of final values for each metric, and then the differences."""
    # The name of each line's metric, or None for a line with no quality entry.
    metrics = [line.match.quality and _quality_name(line.match.quality, names) for line in lines]
    for metric in distinct(filter(None, metrics)):
        finals = [
            line.quality("final_loss") if line_metric == metric else None
            for line, line_metric in zip(lines, metrics, strict=True)
        ]
        yield _Column(f"Final {metric}", finals)
    differences = [line.quality("loss_difference") for line in lines]
    yield _Column("Difference", differences)
    yield _Column("Quality", differences, shows_verdict=True)


def _caption(
    results: Results, matches: list[Match], rows: list[Row], names: Names
) -> Iterator[str]:
    baselines = distinct(style.printed(match.baseline, names) for match in matches)
    yield f"Each command against {' or '.join(baselines)}, with 95% intervals."

    timed = distinct(style.printed(match.speed.name, names) for match in matches if match.speed)
    if timed:
        yield f"Speed and memory are from {', '.join(timed)}, and times are paired round by round."
    trained = {match.quality.name: match.quality for match in matches if match.quality}
    for entry in trained.values():
        goals = entry.records[0]["tables"]["Goals"][0]
        margin = f", with a margin of {formatting.plain(goals['margin'])}"
        yield (
            f"The {_quality_name(entry, names)} ({goals['better']} is better) is a mean over seeds"
            f" from {style.printed(entry.name, names)}{margin if goals['margin'] else ''}."
        )

    if relative.caveats(rows, names):
        yield "The commands are not shown to start from the same loss."
    absent = matching.left_out(results)
    if absent:
        yield f"Left out: {listed(absent)}."
    yield from setup.doubt_sentences(doubt_kinds(rows))
