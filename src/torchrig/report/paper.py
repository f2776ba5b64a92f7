"""Writes paper/: figures, tables, numbers and text that a LaTeX document can include."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError
from torchrig.core.record import Row, doubt
from torchrig.report import claims, headers, sections
from torchrig.report.authored import own_items
from torchrig.report.document import Table
from torchrig.report.file_sets import write_set
from torchrig.report.render import latex, pages
from torchrig.report.results.records import Results, all_hardware, with_distinct_labels
from torchrig.report.tables import row_tables, setup, strategies

# `torchrig verify` redraws an archive's tables only if they have this layout. Raise it with any
# change to their names, columns or rounding, or to numbers.tex.
TABLE_LAYOUT = 4
ROWS_PER_FLOAT = 45


def write_paper(results: Results, out: Path) -> list[str]:
    """Writes the paper files, and returns warnings about what could not be drawn.

    The numbers of an experiment that failed a check are left out, so that none can be cited.
    """
    judged, passed = claims.judge_all(results), _passed(results)
    document = sections.document(results, only=passed)
    errors = [str(each) for each in judged if each.verdict == claims.ERROR]
    if errors := errors + document.authored.problems:
        raise RigError(" ".join(errors))
    drawn = pages.pictures(document, "pdf")
    # A paper's figure has no title, so a built-in plot's title goes in front of its caption.
    figures = document.authored.plots + [
        replace(plot, caption=f"{plot.title}. {plot.caption}")
        for section in document.sections
        for plot in section.plots
    ]
    files: dict[str, str | bytes] = {f"figures/{name}.pdf": data for name, data in drawn.items()}
    tables = list(_tables(passed, document.authored.tables, headers.CURRENT))
    files |= _number_files(passed, judged, tables, TABLE_LAYOUT)
    records = list(passed.records.values())
    shared = {
        "figures": figures,
        "tables": [(name, table, len(table.rows) <= ROWS_PER_FLOAT) for name, table in tables],
        "sentences": setup.sentences(passed),
        "was_timed": any("calls_per_sample" in row for _, _, row in passed.rows()),
        "keeps_freed_memory": setup.keeps_freed_memory(records),
        "facts": [list(map(_short_digests, fact)) for fact in setup.table(passed).rows],
        "hardware": "; ".join(all_hardware(records)),
        "judged": judged,
        "left_out": sorted(results.records.keys() - passed.records.keys()),
        "checks": row_tables.tally([check for found in records for check in found["checks"]]),
        "minutes": max(1, round(sum(found.get("duration_s", 0) for found in records) / 60)),
        "disk": formatting.amount(max(_disk_bytes(passed), 1), "B"),
        "in_container": any(found["environment"].get("image_id") for found in records),
    }
    for name in ("setup", "appendix", "floats", "example"):
        template = pages.environment(latex.text).get_template(f"{name}.tex.j2")
        files[f"{name}.tex"] = template.render(shared)
    write_set(out, files)
    return document.not_drawn + document.name_warnings


def number_files(results: Results, layout: Any = TABLE_LAYOUT) -> dict[str, str]:
    """Returns numbers.tex and the files of tables/, as a release with `layout` wrote them."""
    built_in, authored = headers.CURRENT, headers.CURRENT
    if layout in (1, 2, 3):
        built_in, authored = headers.OLD, headers.OLD_AUTHORED
    passed, own = _passed(results), own_items.section(results, ("tables",), authored)
    tables = _tables(passed, own.tables, built_in)
    return _number_files(passed, claims.judge_all(results), tables, layout)


def _number_files(
    results: Results,
    judged: list[claims.Judgement],
    tables: Iterable[tuple[str, Table]],
    layout: int,
) -> dict[str, str]:
    files = {"numbers.tex": latex.macros(latex.keys(_named_rows(results, judged)))}
    for name, table in tables:
        if layout in (1, 2):  # which had no width fitting, and no plain numbers in the CSV
            tex, csv = latex.tabular(table), row_tables.table_csv(replace(table, numbers={}))
        else:
            tex, csv = latex.fitted(table), row_tables.table_csv(table)
        files |= {f"tables/{name}.tex": tex, f"tables/{name}.csv": csv}
    return files


def can_redraw(results: Results, layout: object) -> bool:
    """Whether `number_files` can reproduce the files that a release with `layout` wrote.

    Layout 1 kept only one of two rows whose labels print alike, and did not mark impossible values,
    so it is reproduced only for results that have neither.
    """
    if layout != 1:
        return layout in (2, 3, TABLE_LAYOUT)
    if any(doubt(row) for _, _, row in results.rows()):
        return False
    names = [_key(name, row) for name, _, row in results.rows()]
    labels_alike = any(
        with_distinct_labels(rows := [row for _, _, row in results.rows(name)]) != rows
        for name in results.entries()
    )
    return len(set(names)) == len(names) and not labels_alike


def _passed(results: Results) -> Results:
    """A verdict needs all of its runs, so one that is lost takes the others with it."""
    lost = {key for key, each in results.records.items() if each["status"] not in ("ok", "skipped")}
    incomplete = {results.records[key]["name"] for key in lost if "arm" in results.records[key]}
    kept = {
        k: v for k, v in results.records.items() if k not in lost and v["name"] not in incomplete
    }
    return replace(results, records=kept, claims=[])


def _tables(
    results: Results, own: list[Table], spelling: headers.Headers
) -> Iterator[tuple[str, Table]]:
    """Yields the author's tables and then the built-in ones, each with its file's name."""
    yield from ((table.name, table) for table in own)
    taken = {table.name.lower() for table in own}
    if overall := strategies.table(results, spelling):
        where = "; ".join(all_hardware(results.records.values()))
        yield (
            sections.file_name("strategies", taken),
            replace(overall, title=f"{overall.title}. On {where}."),
        )
    for name, jobs in results.entries().items():
        where = "; ".join(all_hardware(jobs.values()))
        for table in sections.number_tables(jobs, spelling):
            title = f"{name}: {table.title}. On {where}."
            yield sections.file_name(f"{name}-{table.name}", taken), replace(table, title=title)


def _named_rows(results: Results, judged: list[claims.Judgement]) -> Iterator[tuple[str, Row]]:
    rows = list(results.rows())
    for each in judged:
        if each.row and any(row == each.row for _, _, row in rows):
            yield f"claim/{each.claim['name']}", each.row
    for name in results.entries():
        for row in with_distinct_labels([row for _, _, row in results.rows(name)]):
            yield _key(name, row), row


def _key(entry: str, row: Row) -> str:
    labels = ",".join(f"{label}={value}" for label, value in sorted(row["labels"].items()))
    return "/".join(filter(None, [entry, row["metric"], labels]))


def _short_digests(text: str) -> str:
    """A whole digest is wider than a column, so it gets the 12 digits that Docker lists."""
    return re.sub(r"(sha256:[0-9a-f]{12})[0-9a-f]+", r"\1", text)


def _disk_bytes(results: Results) -> int:
    files = (
        results.folder / key / name
        for key, found in results.records.items()
        for name in ("record.json", *found["artifacts"])
    )
    return sum(file.stat().st_size for file in files if file.is_file())
