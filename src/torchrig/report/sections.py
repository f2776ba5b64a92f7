"""Turns results into a document."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import formatting
from torchrig.core.record import (
    IMPOSSIBLE,
    OUT_OF_MEMORY,
    Labels,
    Record,
    Row,
    doubt,
    free_name,
    is_snapshot,
)
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.features.profiler.views import memory, trace
from torchrig.report import claims, headers, style, views
from torchrig.report.authored import own_items
from torchrig.report.document import Document, Item, Plot, Section, Table, with_model_in_title
from torchrig.report.figures import generic
from torchrig.report.results.parts import RecordPart, parts_of
from torchrig.report.results.records import (
    Results,
    all_hardware,
    busy_note,
    distinct,
    labelled,
    lost_points,
    point_labels,
)
from torchrig.report.tables import row_tables, setup, strategies

TITLE = "torchrig report"
MOST_NOTES = 40
MOST_WARNINGS = 9
MOST_POINTS = 8  # only this many points of a sweep get the experiment's own figures
_SEVERITY = ("skipped", "ok", "failed", "crashed")


def document(results: Results, only: Results | None = None) -> Document:
    """Builds the report. If `only` is given, only its jobs get a section."""
    every_job, hardware = results.entries(), setup.main_hardware(results)
    sections = [
        _section(name, jobs, results.folder, lost_points(every_job[name].values()), hardware)
        for name, jobs in (only or results).entries().items()
    ]
    judged = claims.judge_all(results)
    problems = [str(each) for each in judged if each.verdict == claims.ERROR]
    lead = setup.sentences(results, mention_busy=False)
    if len(all_hardware(setup.measured(results))) > 1:
        lead.append(
            f"An experiment's figure is from {hardware}, unless its caption says otherwise."
        )
    lead += distinct(
        f"No container was used because {note}."
        for found in results.records.values()
        if (note := found["environment"].get("runtime_note"))
    )
    if results.traces:
        lead.append("The listed traces were recorded separately, each on its own device.")
        analysed = analyse_all(
            results.traces,
            pictures=True,
            communication=results.communication_kernels,
            against=results.traces_against,
        )
        sections += trace.sections(analysed)
        problems += [f"Trace: {text}" for text in analysed["errors"]]
    own = own_items.section(results)
    overall = [
        table for table in (strategies.table(results), setup.table(results)) if table and table.rows
    ]
    named(sections, [plot.name for plot in own.plots])
    on_names = own_items.unused_name_warnings(results, sections)
    on_names += own_items.missing_glyph_warnings(results)
    _name_and_colour(own, sections, results)
    warnings = _warnings(results, sections) + on_names
    warnings += [each.warning for each in judged if each.warning]
    verdicts = claims.table(judged) if judged else None
    problems += own.problems
    return Document(
        TITLE, lead, sections, overall, problems, warnings, verdicts, own, hardware, on_names
    )


def _name_and_colour(own: Section, sections: list[Section], results: Results) -> None:
    names = dict(results.presentation.get("names", {}))
    for metric in names.keys() & {row["metric"] for _, _, row in results.rows()}:
        names.setdefault(headers.title(metric), names[metric])  # as the built-in plots print it
    every = [plot.styles for section in (own, *sections) for plot in section.plots if plot.styles]
    style.assign_styles(every, names)
    for section in sections:
        for index, item in enumerate(section.items):
            if isinstance(item, Plot):
                section.items[index] = replace(item, title=style.printed_title(item.title, names))


def _warnings(results: Results, sections: list[Section]) -> list[str]:
    """Returns the warnings for the top of the page, and marks the alarms that moved there.

    They are each section's first alarm, and the jobs that a busy machine disturbed.
    """
    busy = {key: note for key, found in results.records.items() if (note := busy_note(key, found))}
    warnings = []
    if len(busy) > 2:
        entries = distinct(key.partition("/")[0] for key in busy)
        warnings.append(
            f"Numbers of {', '.join(entries)} came from a busy machine, are marked, and may be far"
            f" off. To measure again when it is quiet:"
            f" snakemake --cores 1 {' '.join(entries)} --force"
        )
    moved: list[tuple[Section, str]] = []
    others: list[tuple[Section, str]] = []
    for section in sections:
        on_busy = [text for text in section.alarms if text.endswith(tuple(busy.values()))]
        if len(busy) <= 2:
            moved += [(section, text) for text in on_busy]
        others += [(section, text) for text in section.alarms if text not in on_busy][:1]
    moved += others
    room = MOST_WARNINGS - len(warnings)
    for section, text in moved[:room]:
        section.alarms_at_top.append(text)
    for section, text in moved[:room]:
        below = len(section.alarms) - len(section.alarms_at_top)
        more = f" ({below} more below.)" if below and text == section.alarms_at_top[-1] else ""
        warnings.append(f"{section.name}: {text}{more}")
    if moved[room:]:
        warnings.append(f"... and {len(moved) - room} more, below.")
    return warnings


def named(sections: list[Section], reserved: Iterable[str] = ()) -> list[Section]:
    """Gives each plot a unique name that is safe as a file name."""
    taken = {name.lower() for name in reserved}
    for section in sections:
        for index, item in enumerate(section.items):
            if isinstance(item, Plot):
                section.items[index] = replace(
                    item, name=file_name(f"{section.name}-{item.name}", taken)
                )
    return sections


def file_name(text: str, taken: set[str]) -> str:
    stem = name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:90] or "untitled"
    count = 1
    while name in taken:
        name = f"{stem}-{(count := count + 1)}"
    taken.add(name)
    return name


def number_tables(
    jobs: dict[str, Record], spelling: headers.Headers = headers.CURRENT
) -> list[Table]:
    rows = [row for found in jobs.values() for row in labelled(found, "rows")]
    return row_tables.of_rows(rows, spelling=spelling)


def of_rows_alone(name: str, view: str, found: Record) -> Section:
    """A view of a record that no job made, and that therefore names no hardware."""
    section = Section(name, items=list(views.VIEWS[view](parts_of(found, Path())[0])))
    section.alarms = [finding["text"] for finding in found["findings"]]
    return named([section])[0]


def _section(
    name: str, jobs: dict[str, Record], folder: Path, lost: list[Labels], page_hardware: str
) -> Section:
    status = max((found["status"] for found in jobs.values()), key=_SEVERITY.index)
    section = Section(name, status, "; ".join(all_hardware(jobs.values())))
    for key, found in jobs.items():
        _add_messages(section, key, found)
    for texts in (section.problems, section.alarms, section.notes, section.omitted):
        texts[:] = distinct(texts)
        if len(texts) > MOST_NOTES:
            texts[MOST_NOTES:] = [f"... and {len(texts) - MOST_NOTES} more, in the records."]
    for key, found in list(jobs.items())[:MOST_POINTS]:
        files = [folder / key / name for name in found["artifacts"]]
        for file in [file for file in files if is_snapshot(file, OUT_OF_MEMORY)][:1]:
            with section.surviving(f"the memory snapshot of {key}"):
                section.items += memory.of_artifact(file, f"{key}, as an allocation failed")
    view = next(filter(None, map(views.name_for, jobs.values())), None)
    first = next(iter(jobs.values()))
    if view and not first.get("sweep"):
        _add_views(section, view, jobs, folder, page_hardware)
    has_its_figures = view in (first.get("uses"), "parallel") and not first.get("sweep")
    if not (has_its_figures and (section.plots or section.not_drawn)):
        rows = [row for found in jobs.values() for row in labelled(found, "rows")]
        with section.surviving("its plots"):
            for item in list(generic.view(rows, list(point_labels(first)), lost)):
                if isinstance(item, Plot):
                    item = _with_conditions(item, rows, section.where, page_hardware)
                section.items.append(item)
    if view and first.get("sweep"):
        _add_views(section, view, jobs, folder, page_hardware)
    section.items += [replace(t, shown=not view and len(t.rows) <= 30) for t in number_tables(jobs)]
    if checks := [check for found in jobs.values() for check in labelled(found, "checks")]:
        section.items.append(row_tables.of_checks(checks))
    section.items += _facts(jobs, skip=views.hidden_tables(view))
    return section


def _add_views(
    section: Section, view: str, jobs: dict[str, Record], folder: Path, page_hardware: str
) -> None:
    """Adds the experiment's own view, once for each point of a sweep and each type of device."""
    ran = {key: found for key, found in jobs.items() if found["status"] != "crashed"}
    for key, found in list(ran.items())[:MOST_POINTS]:
        parts = parts_of(found, folder / key)
        for part in parts:
            point = formatting.label_text(found.get("sweep") or {})
            device = part.environment["device"] if len(parts) > 1 else None
            with section.surviving(f"the figures of {key}"):
                items = [
                    _captioned(item, part, page_hardware, point) for item in views.VIEWS[view](part)
                ]
                section.items += [_scoped(item, point, device) for item in items]
    if len(ran) > MOST_POINTS:
        section.items.append(
            f"The first {MOST_POINTS} of {len(ran)} points also have figures of their own."
        )


def _add_messages(section: Section, key: str, found: Record) -> None:
    at = f"{formatting.label_text(found['sweep'])}: " if found.get("sweep") else ""
    if found["status"] != "ok":
        section.problems.append(f"{at}{found['status'].capitalize()}. {found['reason']}")
    for finding in found["findings"]:
        (section.alarms if finding["alarm"] else section.notes).append(at + finding["text"])
    if note := busy_note(key, found):
        section.alarms.append(at + note)
    # A verdict on runs says itself which of them gave NaN, or never reached the target.
    rows = [] if "files" in found else labelled(found, "rows")
    if lost := [row for row in rows if row["value"] is None]:
        first = f"{lost[0]['metric']} ({formatting.label_text(lost[0]['labels']) or 'no labels'})"
        more = f", and so are {len(lost) - 1} more" if lost[1:] else ""
        section.alarms.append(f"{at}{first} is NaN or infinite{more}.")
    for row in labelled(found, "rows"):
        if warning := doubt(row, (IMPOSSIBLE,)):
            what = f"{row['metric']} ({formatting.label_text(row['labels'])})"
            section.alarms.append(f"{at}{what} is {warning}.")
    section.omitted += [
        f"{at}{each['what']}: {each['reason'].rstrip('.')}." for each in found["omitted"]
    ]
    own_files = [f"{key}/{name}" for name in ("record.json", *found["artifacts"])]
    section.files += found.get("files", own_files)


def _facts(jobs: dict[str, Record], skip: tuple[str, ...]) -> list[Table]:
    own: dict[str, list[dict[str, object]]] = defaultdict(list)
    for found in jobs.values():
        point = point_labels(found)
        if found["status"] != "crashed":
            for title, rows in found["tables"].items():
                own[title] += [_with_point(point, row) for row in rows]
        for row in labelled(found, "rows"):
            what = {"metric": row["metric"], "labels": formatting.label_text(row["labels"])}
            own["Warnings on the timings"] += [
                what | {"warning": w} for w in row.get("warnings", [])
            ]
        for part in found["environment"].get("parts", []):
            given = {"device": part["device"], "preset": part["preset"]} | part["params"]
            own["Parameters"] += [
                point | {"parameter": k, "value": str(v)} for k, v in given.items() if v is not None
            ]
            own["Ranks"] += [_with_point(point, rank) for rank in part.get("ranks", [])]
    return [
        row_tables.of_facts(title, rows)
        for title, rows in own.items()
        if rows and title not in skip
    ]


def _with_point(point: dict[str, Any], line: dict[str, Any]) -> dict[str, Any]:
    return {free_name(name, line, "sweep"): value for name, value in point.items()} | line


def _captioned(item: Item, part: RecordPart, page_hardware: str, point: str) -> Item:
    """Makes a view's plot name its model and the conditions that it was measured under."""
    if not isinstance(item, Plot):
        return item
    if len(models := part.tables.get("Models", [])) == 1:
        item = with_model_in_title(models[0]["model"], item)
    return _with_conditions(item, part.all_rows, part.where, page_hardware, point)


def _with_conditions(
    plot: Plot, rows: list[Row], hardware: str, page: str, point: str = ""
) -> Plot:
    caption, on_page = setup.captions(plot.caption, rows, hardware, page, point)
    return replace(plot, caption=caption, page_caption=on_page)


def _scoped(item: Item, point: str, device: str | None) -> Item:
    """Makes an item say which point of a sweep and which type of device it is about."""
    if not (point or device):
        return item
    if isinstance(item, Plot):
        scope = [text for text in (point, device) if text]
        name, title = "-".join([*scope, item.name]), f"{item.title} ({', '.join(scope)})"
        return replace(item, name=name, title=title)
    text = ", ".join(filter(None, [point and f"with {point}", device and f"on {device}"]))
    if isinstance(item, str):
        return f"{text[0].upper()}{text[1:]}: {item}"
    return replace(item, title=f"{item.title} ({text})")
