"""Writes paper/: figures, tables, numbers and text that a LaTeX document can include.

A layout is a version of the format of the tables and numbers. Earlier layouts can still be written,
so that `torchrig verify` can check the files in an old archive.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import RigError
from torchrig.core.record import BUSY, Row, doubt
from torchrig.report import claims, compute, headers, sections
from torchrig.report.authored import own_items
from torchrig.report.comparison import headline
from torchrig.report.document import Comparison, Document, Plot, Table
from torchrig.report.file_sets import write_set
from torchrig.report.render import latex, pages
from torchrig.report.results.records import Results, all_hardware, with_distinct_labels
from torchrig.report.tables import row_tables, setup, strategies

# `torchrig verify` redraws an archive's tables only if they have this layout. Raise it with any
# change to their names, columns or rounding, or to numbers.tex or summary.csv.
TABLE_LAYOUT = 5
_EARLY_LAYOUTS = (1, 2, 3, 4)  # which need `Results.by_early_rules`
_LAYOUTS_WITH_OLD_HEADERS = (1, 2, 3)
_LAYOUTS_WITH_PLAIN_TABLES = (1, 2)  # no fitting to the width, and no unrounded numbers in the CSV
ROWS_PER_FLOAT = 45


def write_paper(results: Results, out: Path) -> list[str]:
    """Writes the paper files, and returns warnings about what could not be drawn.

    The numbers of an experiment that failed a check are left out, so that none can be cited.
    """
    judgements = claims.judge_all(results)
    passed = _passed(results)
    document = sections.document(results, only=passed)
    errors = claims.errors(judgements) + document.authored.problems
    if errors:
        raise RigError(" ".join(errors))

    files: dict[str, str | bytes] = {}
    for name, data in pages.pictures(document, "pdf").items():
        files[f"figures/{name}.pdf"] = data
    leading_tables = _leading_tables(document.authored.tables, document.comparison)
    tables = list(_tables(passed, leading_tables, headers.CURRENT))
    files |= _number_files(passed, judgements, tables, TABLE_LAYOUT)

    variables = _describe_setup(passed) | {
        "figures": _figures(document),
        "tables": [(name, table, len(table.rows) <= ROWS_PER_FLOAT) for name, table in tables],
        "compute": compute.sentences(results, reported=passed),
        "comparison": document.comparison,
        "figures_in": latex.figures,
        "judged": judgements,
        "left_out": sorted(results.records.keys() - passed.records.keys()),
    }
    template_names = ["setup", "appendix", "floats", "example"]
    if document.comparison:
        template_names.append("comparison")
    for name in template_names:
        template = pages.environment(latex.text).get_template(f"{name}.tex.j2")
        files[f"{name}.tex"] = template.render(variables)

    write_set(out, files)
    return document.not_drawn + document.name_warnings


def _leading_tables(authored: list[Table], comparison: Comparison | None) -> list[Table]:
    """Returns the comparison's table, and then the author's tables.

    If one of the author's tables has the same name, it is the comparison's table that is renamed.
    """
    if comparison is None:
        return authored
    taken = {table.name.lower() for table in authored}
    name = sections.file_name(comparison.table.name, taken)
    return [replace(comparison.table, name=name), *authored]


def _figures(document: Document) -> list[Plot]:
    # A paper's figure has no title, so a built-in plot's title goes in front of its caption.
    figures = document.authored.plots
    for section in document.sections:
        for plot in section.plots:
            figures.append(replace(plot, caption=f"{plot.title}. {plot.caption}"))
    return figures


def _describe_setup(results: Results) -> dict[str, Any]:
    """Returns the templates' variables that say where and how the results were measured."""
    records = list(results.records.values())
    return {
        "sentences": setup.sentences(results),
        "was_timed": any("calls_per_sample" in row for _, _, row in results.rows()),
        "keeps_freed_memory": setup.keeps_freed_memory(records),
        "facts": [list(map(_shorten_digests, line)) for line in setup.table(results).rows],
        "hardware": "; ".join(all_hardware(records)),
        "checks": row_tables.tally([check for record in records for check in record["checks"]]),
        "compute_by_entry": compute.by_entry_lines(results),
        "disk": formatting.amount(max(_disk_bytes(results), 1), "B"),
        "in_container": any(record["environment"].get("image_id") for record in records),
    }


def number_files(results: Results, layout: Any = TABLE_LAYOUT) -> dict[str, str]:
    """Returns numbers.tex and the files of tables/, as a release with `layout` wrote them."""
    results = replace(results, by_early_rules=layout in _EARLY_LAYOUTS)
    has_old_headers = layout in _LAYOUTS_WITH_OLD_HEADERS
    spelling = headers.OLD if has_old_headers else headers.CURRENT
    authored_spelling = headers.OLD_AUTHORED if has_old_headers else headers.CURRENT

    passed = _passed(results)
    authored = own_items.section(results, kinds=("tables",), spelling=authored_spelling)
    comparison = None if results.by_early_rules else headline.build(results)
    tables = _tables(passed, _leading_tables(authored.tables, comparison), spelling)
    return _number_files(passed, claims.judge_all(results), tables, layout)


def summary_file(results: Results, layout: Any) -> str:
    """Returns summary.csv, as a release with `layout` wrote it. None means the first release."""
    is_early = layout is None or layout in _EARLY_LAYOUTS
    return row_tables.summary_csv(replace(results, by_early_rules=is_early))


def _number_files(
    results: Results,
    judgements: list[claims.Judgement],
    tables: Iterable[tuple[str, Table]],
    layout: int,
) -> dict[str, str]:
    rows = latex.keys(_named_rows(results, judgements))
    if results.by_early_rules:
        rows = {key: _without_busy(row) for key, row in rows.items()}
    files = {"numbers.tex": latex.macros(rows, marks_bare_numbers=not results.by_early_rules)}
    for name, table in tables:
        if layout in _LAYOUTS_WITH_PLAIN_TABLES:
            files[f"tables/{name}.tex"] = latex.tabular(table)
            files[f"tables/{name}.csv"] = row_tables.table_csv(replace(table, numbers={}))
        else:
            files[f"tables/{name}.tex"] = latex.fitted(table)
            files[f"tables/{name}.csv"] = row_tables.table_csv(table)
    return files


def can_redraw(results: Results, layout: object) -> bool:
    """Whether `number_files` can reproduce the files that a release with `layout` wrote.

    Layout 1 kept only one of two rows whose labels print alike, and did not mark impossible values,
    so it is reproduced only for results that have neither.
    """
    if layout != 1:
        return layout in (*_EARLY_LAYOUTS, TABLE_LAYOUT)
    if any(doubt(row) for _, _, row in results.rows()):
        return False
    for entry in results.entries():
        rows = [row for _, _, row in results.rows(entry)]
        if with_distinct_labels(rows) != rows:
            return False
    keys = [_number_key(entry, row) for entry, _, row in results.rows()]
    return len(set(keys)) == len(keys)


def _passed(results: Results) -> Results:
    """Returns the results without the jobs that failed or crashed.

    A verdict over arms and seeds needs all of its runs, so one lost run takes the others with it.
    """
    lost_jobs = set()
    incomplete_entries = set()
    for key, record in results.records.items():
        if record["status"] not in ("ok", "skipped"):
            lost_jobs.add(key)
            if "arm" in record:
                incomplete_entries.add(record["name"])

    records = {
        key: record
        for key, record in results.records.items()
        if key not in lost_jobs and record["name"] not in incomplete_entries
    }
    return replace(results, records=records, claims=[])


def _tables(
    results: Results, leading: list[Table], spelling: headers.Headers
) -> Iterator[tuple[str, Table]]:
    """Yields the `leading` tables and then the built-in ones, each with its file's name."""
    for table in leading:
        yield table.name, table
    taken = {table.name.lower() for table in leading}
    names = results.presentation.get("names", {})

    strategy_results = _with_unmarked_times(results) if results.by_early_rules else results
    strategy_table = strategies.table(strategy_results, spelling)
    if strategy_table:
        hardware = "; ".join(all_hardware(results.records.values()))
        title = f"{strategy_table.title}. On {hardware}."
        yield sections.file_name("strategies", taken), replace(strategy_table, title=title)

    for entry, jobs in results.entries().items():
        hardware = "; ".join(all_hardware(jobs.values()))
        for table in sections.number_tables(jobs, spelling):
            title = f"{names.get(entry, entry)}: {table.title}. On {hardware}."
            yield sections.file_name(f"{entry}-{table.name}", taken), replace(table, title=title)


def _without_busy(row: Row) -> Row:
    row = row.copy()
    row["warnings"] = [text for text in row.get("warnings", []) if not text.startswith(BUSY)]
    return row


def _with_unmarked_times(results: Results) -> Results:
    """Returns a copy whose `time` rows lack their warnings about a busy machine.

    The table of strategies in an early layout printed times without that mark.
    """
    records = {}
    for key, record in results.records.items():
        rows = [_without_busy(row) if row["metric"] == "time" else row for row in record["rows"]]
        records[key] = record | {"rows": rows}
    return replace(results, records=records)


def _named_rows(results: Results, judgements: list[claims.Judgement]) -> Iterator[tuple[str, Row]]:
    """Yields each row that a paper can cite, with its key. A claim's row has a second key."""
    citable = [row for _, _, row in results.rows()]
    for judgement in judgements:
        if judgement.row and judgement.row in citable:
            yield f"claim/{judgement.claim['name']}", judgement.row
    for entry in results.entries():
        for row in with_distinct_labels([row for _, _, row in results.rows(entry)]):
            yield _number_key(entry, row), row


def _number_key(entry: str, row: Row) -> str:
    """Returns the key by which a paper cites a row: ENTRY/METRIC/LABEL=VALUE,LABEL=VALUE."""
    labels = ",".join(f"{label}={value}" for label, value in sorted(row["labels"].items()))
    return "/".join(part for part in (entry, row["metric"], labels) if part)


def _shorten_digests(text: str) -> str:
    """Cuts each digest to the 12 digits that Docker lists. A whole one is wider than a column."""
    return re.sub(r"(sha256:[0-9a-f]{12})[0-9a-f]+", r"\1", text)


def _disk_bytes(results: Results) -> int:
    files = []
    for key, record in results.records.items():
        files += [results.folder / key / name for name in ("record.json", *record["artifacts"])]
    return sum(file.stat().st_size for file in files if file.is_file())
