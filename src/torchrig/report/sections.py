"""Turns results into a document, with a section for each entry of the config's `experiments`.

A section holds its jobs' messages, then figures, then tables of all their numbers. The figures come
from the experiment's view, which is a function that draws its rows. An experiment without a view,
and most sweeps, get generic plots that are chosen from the rows' labels.

`page_hardware` is the hardware that the top of the page names, so that captions need not repeat it.
`authored` is the section of the figures and tables that the study's author has defined.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import (
    BUSY,
    OUT_OF_MEMORY,
    Labels,
    Record,
    Row,
    doubt_kinds,
    free_name,
    is_snapshot,
)
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.report import claims, headers, messages, style, views
from torchrig.report.authored import own_items
from torchrig.report.comparison import headline
from torchrig.report.document import Document, Item, Plot, Section, Table, with_model_in_title
from torchrig.report.figures import generic
from torchrig.report.results.parts import RecordPart, parts_of
from torchrig.report.results.records import (
    Results,
    all_hardware,
    distinct,
    labelled,
    lost_points,
    point_labels,
)
from torchrig.report.tables import row_tables, setup, strategies

TITLE = "torchrig report"
MOST_ROWS_SHOWN = 30  # a longer table of numbers starts folded
MOST_POINTS = 8  # only this many points of a sweep get the experiment's own figures
_SEVERITY = ("skipped", "ok", "failed", "crashed")  # a section takes the last that any job has


def document(results: Results, only: Results | None = None) -> Document:
    """Builds the report. If `only` is given, only its jobs get a section."""
    page_hardware = setup.main_hardware(results)
    all_entries = results.entries()
    sections = []
    for name, jobs in (only or results).entries().items():
        lost = lost_points(all_entries[name].values())
        sections.append(_entry_section(name, jobs, results.folder, lost, page_hardware))

    judgements = claims.judge_all(results)
    problems = claims.errors(judgements)
    if results.traces:
        analysis = analyse_all(
            results.traces,
            pictures=True,
            communication=results.communication_kernels,
            against=results.traces_against,
        )
        sections += trace.sections(analysis)
        problems += [f"Trace: {text}" for text in analysis["errors"]]

    authored = own_items.section(results)
    named(sections, reserved=[plot.name for plot in authored.plots])
    name_warnings = own_items.unused_name_warnings(results, sections)
    name_warnings += own_items.missing_glyph_warnings(results)
    _apply_names_and_colours(authored, sections, results)

    warnings = messages.move_alarms_to_top(results, sections) + name_warnings
    warnings += [judgement.warning for judgement in judgements if judgement.warning]
    study_tables = [strategies.table(results), setup.table(results)]
    return Document(
        title=TITLE,
        lead=_lead(results, page_hardware),
        sections=sections,
        tables=[table for table in study_tables if table and table.rows],
        problems=problems + authored.problems,
        warnings=warnings,
        comparison=headline.build(results),
        claims=claims.table(judgements) if judgements else None,
        authored=authored,
        hardware=page_hardware,
        name_warnings=name_warnings,
    )


def _lead(results: Results, page_hardware: str) -> list[str]:
    """Returns the page's opening sentences, which say where and how the results were measured."""
    lead = setup.sentences(results, mention_busy=False)
    if len(all_hardware(setup.measured(results))) > 1:
        lead.append(
            f"An experiment's figure is from {page_hardware}, unless its caption says otherwise."
        )
    notes = [record["environment"].get("runtime_note") for record in results.records.values()]
    lead += [f"No container was used because {note}." for note in distinct(notes) if note]
    if results.traces:
        lead.append("The listed traces were recorded separately, each on its own device.")
    return lead


def _apply_names_and_colours(authored: Section, sections: list[Section], results: Results) -> None:
    """Gives each series one colour in all plots, and puts the author's `names` into the text."""
    names = dict(results.presentation.get("names", {}))
    metrics = {row["metric"] for _, _, row in results.rows()}
    for metric in names.keys() & metrics:
        names.setdefault(headers.title(metric), names[metric])  # as the built-in plots print it

    all_styles: list[style.SeriesStyle] = []
    for section in (authored, *sections):
        all_styles += [plot.styles for plot in section.plots if plot.styles]
    style.assign_styles(all_styles, names)

    for section in sections:
        values = _text_values(results, section.name)
        section.items = [_with_names(item, names, values) for item in section.items]


def _text_values(results: Results, entry: str) -> set[str]:
    """Returns the words that an entry's labels have as values, and the names of its models."""
    values = {value for _, _, row in results.rows(entry) for value in row["labels"].values()}
    for record in results.entries().get(entry, {}).values():
        values.update(line.get("model") for line in record["tables"].get("Models", []))
    return {value for value in values if isinstance(value, str) and value}


def _with_names(item: Item, names: dict[str, str], values: set[str]) -> Item:
    """Puts the author's `names` into an item's texts. `values` is from `_text_values`."""
    if isinstance(item, str):
        return style.renamed(item, names, values)
    if isinstance(item, Plot):
        return replace(
            item,
            title=style.printed_title(item.title, names, values),
            caption=style.renamed(item.caption, names, values),
            page_caption=style.renamed(item.page_caption, names, values),
        )
    return replace(item, title=style.renamed(item.title, names, values))


def named(sections: list[Section], reserved: Iterable[str] = ()) -> list[Section]:
    """Renames each plot, in place, to a safe file name that is unique and not among `reserved`."""
    taken = {name.lower() for name in reserved}
    for section in sections:
        for index, item in enumerate(section.items):
            if isinstance(item, Plot):
                section.items[index] = replace(
                    item, name=file_name(f"{section.name}-{item.name}", taken)
                )
    return sections


def file_name(text: str, taken: set[str]) -> str:
    """Makes a safe file name that is not among `taken`, and adds the name to `taken`."""
    stem = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:90] or "untitled"
    name = stem
    count = 1
    while name in taken:
        count += 1
        name = f"{stem}-{count}"
    taken.add(name)
    return name


def number_tables(
    jobs: dict[str, Record], spelling: headers.Headers = headers.CURRENT
) -> list[Table]:
    """Returns tables that hold every row of the jobs."""
    return row_tables.tabulate_rows(_all_labelled(jobs, "rows"), spelling=spelling)


def _all_labelled(jobs: dict[str, Record], kind: str) -> list[Any]:
    """Returns the "rows" or the "checks" of all the jobs, with their sweep's labels."""
    return [item for record in jobs.values() for item in labelled(record, kind)]


def draw_without_job(name: str, view: str, record: Record) -> Section:
    """Draws a view of a record that no job made. The section therefore names no hardware."""
    part = parts_of(record, Path())[0]
    section = Section(name, items=list(views.VIEWS[view](part)))
    section.alarms = [finding["text"] for finding in record["findings"]]
    return named([section])[0]


def _entry_section(
    name: str, jobs: dict[str, Record], folder: Path, lost: list[Labels], page_hardware: str
) -> Section:
    """Builds one entry's section. `lost` are the points of its sweep that gave no result."""
    worst_status = max((record["status"] for record in jobs.values()), key=_SEVERITY.index)
    section = Section(name, status=worst_status, where="; ".join(all_hardware(jobs.values())))
    messages.add_to_section(section, jobs)
    _add_out_of_memory_snapshots(section, jobs, folder)

    view = _find_view(jobs)
    first_job = next(iter(jobs.values()))
    if first_job.get("sweep"):
        # The plots across the sweep come first, and then the view of each point.
        if not _add_sweep_view(section, view, jobs, page_hardware):
            _add_generic_plots(section, jobs, lost, page_hardware)
        if view:
            _add_view(section, view, jobs, folder, page_hardware)
    else:
        if view:
            _add_view(section, view, jobs, folder, page_hardware)
        # A user's copy of an experiment may have rows that the original's view does not draw.
        view_covers_all_rows = view in (first_job.get("uses"), "parallel")
        has_plots_or_errors = bool(section.plots or section.not_drawn)
        if not (view_covers_all_rows and has_plots_or_errors):
            _add_generic_plots(section, jobs, lost, page_hardware)

    for table in number_tables(jobs):
        section.items.append(replace(table, shown=not view and len(table.rows) <= MOST_ROWS_SHOWN))
    checks = _all_labelled(jobs, "checks")
    if checks:
        section.items.append(row_tables.tabulate_checks(checks))
    section.items += _fact_tables(jobs, hidden=views.hidden_tables(view))
    return section


def _find_view(jobs: dict[str, Record]) -> str | None:
    for record in jobs.values():
        view = views.name_for(record)
        if view:
            return view
    return None


def _add_out_of_memory_snapshots(section: Section, jobs: dict[str, Record], folder: Path) -> None:
    for key, record in list(jobs.items())[:MOST_POINTS]:
        files = [folder / key / name for name in record["artifacts"]]
        snapshots = [file for file in files if is_snapshot(file, OUT_OF_MEMORY)]
        if snapshots:
            with section.surviving(f"the memory snapshot of {key}"):
                section.items += memory.view_snapshot_file(
                    snapshots[0], f"{key}, as an allocation failed"
                )


def _add_sweep_view(
    section: Section, view: str | None, jobs: dict[str, Record], page_hardware: str
) -> bool:
    """Adds the experiment's own figures of a whole sweep, and says whether it has any."""
    items: list[Item] = []
    with section.surviving("the figures of its sweep"):
        items = views.draw_sweep(view, list(jobs.values()))
    _add_across_jobs(section, items, jobs, page_hardware)
    return bool(items)


def _add_across_jobs(
    section: Section, items: list[Item], jobs: dict[str, Record], page_hardware: str
) -> None:
    """Adds items that are about all the jobs. Each plot's caption gets the jobs' conditions."""
    rows = _all_labelled(jobs, "rows")
    for item in items:
        if isinstance(item, Plot):
            item = _add_conditions(item, rows, section.where, page_hardware)
        section.items.append(item)


def _add_generic_plots(
    section: Section, jobs: dict[str, Record], lost: list[Labels], page_hardware: str
) -> None:
    rows = _all_labelled(jobs, "rows")
    first_job = next(iter(jobs.values()))
    with section.surviving("its plots"):
        items = list(generic.view(rows, list(point_labels(first_job)), lost))
        _add_across_jobs(section, items, jobs, page_hardware)


def _add_view(
    section: Section, view: str, jobs: dict[str, Record], folder: Path, page_hardware: str
) -> None:
    """Adds the experiment's own view, once for each point of a sweep and each type of device."""
    finished = [(key, record) for key, record in jobs.items() if record["status"] != "crashed"]
    for key, record in finished[:MOST_POINTS]:
        point = formatting.label_text(record.get("sweep") or {})
        parts = parts_of(record, folder / key)
        for part in parts:
            device = part.environment["device"] if len(parts) > 1 else None
            with section.surviving(f"the figures of {key}"):
                items = views.VIEWS[view](part)
                captioned = [_complete_caption(item, part, page_hardware, point) for item in items]
                section.items += [_add_scope(item, point, device) for item in captioned]

    if len(finished) > MOST_POINTS:
        section.items.append(
            f"The first {MOST_POINTS} of {len(finished)} points also have figures of their own."
        )


def _fact_tables(jobs: dict[str, Record], hidden: tuple[str, ...]) -> list[Table]:
    """Returns the tables that the jobs recorded, and those of warnings, parameters and ranks."""
    tables: dict[str, list[dict[str, object]]] = defaultdict(list)
    for record in jobs.values():
        point = point_labels(record)
        if record["status"] != "crashed":
            was_busy = BUSY in doubt_kinds(record["rows"])
            for title, lines in record["tables"].items():
                for line in lines:
                    mark = {"machine": BUSY} if was_busy and _holds_a_time(line) else {}
                    tables[title].append(_prepend_point(point, mark | line))

        for row in labelled(record, "rows"):
            labels = formatting.label_text(row["labels"])
            tables["Warnings on the timings"] += [
                {"metric": row["metric"], "labels": labels, "warning": warning}
                for warning in row.get("warnings", [])
            ]

        for part in record["environment"].get("parts", []):
            parameters = {"device": part["device"], "preset": part["preset"]} | part["params"]
            tables["Parameters"] += [
                point | {"parameter": name, "value": str(value)}
                for name, value in parameters.items()
                if value is not None
            ]
            tables["Ranks"] += [_prepend_point(point, rank) for rank in part.get("ranks", [])]

    return [
        row_tables.tabulate_facts(title, lines)
        for title, lines in tables.items()
        if lines and title not in hidden
    ]


def _holds_a_time(line: dict[str, Any]) -> bool:
    return any(name == "seconds" or name.endswith("_s") for name in line)


def _prepend_point(point: dict[str, Any], line: dict[str, Any]) -> dict[str, Any]:
    """Puts a sweep's point in front of a table's line, renaming labels that clash with a column."""
    return {free_name(name, line, "sweep"): value for name, value in point.items()} | line


def _complete_caption(item: Item, part: RecordPart, page_hardware: str, point: str) -> Item:
    """Makes a view's plot name its model and the conditions that it was measured under."""
    if not isinstance(item, Plot):
        return item
    models = part.tables.get("Models", [])
    if len(models) == 1:
        item = with_model_in_title(models[0]["model"], item)
    return _add_conditions(item, part.all_rows, part.where, page_hardware, point)


def _add_conditions(
    plot: Plot, rows: list[Row], hardware: str, page_hardware: str, point: str = ""
) -> Plot:
    """Adds to a plot's captions where it was measured, and any reason to doubt its numbers."""
    doubts = plot.doubts
    if doubts is None:  # the plot's own rows are not known, so any busy row among `rows` counts
        doubts = [BUSY] if BUSY in doubt_kinds(rows) else []
    text = " ".join([plot.caption, *setup.doubt_sentences(doubts)])
    caption, page_caption = setup.captions(text, rows, hardware, page_hardware, point)
    return replace(plot, caption=caption, page_caption=page_caption, doubts=doubts)


def _add_scope(item: Item, point: str, device: str | None) -> Item:
    """Makes an item say which point of a sweep and which type of device it is about."""
    scope = [text for text in (point, device) if text]
    if not scope:
        return item
    if isinstance(item, Plot):
        name = "-".join([*scope, item.name])
        return replace(item, name=name, title=f"{item.title} ({', '.join(scope)})")

    phrases = []
    if point:
        phrases.append(f"with {point}")
    if device:
        phrases.append(f"on {device}")
    text = ", ".join(phrases)
    if isinstance(item, str):
        return f"{text[0].upper()}{text[1:]}: {item}"
    return replace(item, title=f"{item.title} ({text})")
