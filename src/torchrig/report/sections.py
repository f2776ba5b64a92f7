"""Turns results into a document."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from torchrig.record import Record
from torchrig.report import claims, numbers, setup, strategies, tables
from torchrig.report.document import Document, Item, Plot, Section, Table
from torchrig.report.views import VIEWS, generic, trace
from torchrig.results.records import (
    Results,
    all_hardware,
    distinct,
    labelled,
    parts_of,
    point_labels,
)
from torchrig.traces.analysis import analyse_all

TITLE = "torchrig report"
MOST_NOTES = 40
_GRAVITY = ("skipped", "ok", "failed", "crashed")
_DRAWN = ("Loss curve", "Timeline", "Recommendation")  # tables that only feed a view


def document(results: Results) -> Document:
    sections = [_section(name, jobs, results.folder) for name, jobs in results.entries().items()]
    judged = claims.judge_all(results)
    problems = [str(each) for each in judged if each.verdict == claims.ERROR]
    lead = setup.sentences(results)
    lead += distinct(
        f"No container was used because {note}."
        for found in results.records.values()
        if (note := found["environment"].get("runtime_note"))
    )
    if results.traces:
        analysed = analyse_all(results.traces, pictures=True)
        sections += trace.sections(analysed)
        problems += [f"Trace: {text}" for text in analysed["errors"]]
    overall = [
        claims.table(judged) if judged else None,
        strategies.table(results),
        setup.table(results),
    ]
    return Document(TITLE, lead, named(sections), [t for t in overall if t and t.rows], problems)


def named(sections: list[Section]) -> list[Section]:
    """Gives each plot a name that is unique, and safe for a file."""
    taken: set[str] = set()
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


def number_tables(jobs: dict[str, Record]) -> list[Table]:
    return tables.of_rows([row for found in jobs.values() for row in labelled(found, "rows")])


def _section(name: str, jobs: dict[str, Record], folder: Path) -> Section:
    status = max((found["status"] for found in jobs.values()), key=_GRAVITY.index)
    section = Section(name, status, "; ".join(all_hardware(jobs.values())))
    for key, found in jobs.items():
        _add_remarks(section, key, found)
    for texts in (section.problems, section.alarms, section.notes, section.omitted):
        if len(texts) > MOST_NOTES:
            texts[MOST_NOTES:] = [f"... and {len(texts) - MOST_NOTES} more, in the records."]
    (key, first), rows = (
        next(iter(jobs.items())),
        [r for f in jobs.values() for r in labelled(f, "rows")],
    )
    view = None if first.get("sweep") else VIEWS.get(first.get("uses", ""))
    if view and first["status"] != "crashed":
        parts = parts_of(first, folder / key)
        for part in parts:
            on = part.environment.get("device") if len(parts) > 1 else None
            section.items += [_placed(item, part.where, on) for item in view(part)]
    elif not view:
        items = generic.view(rows, list(point_labels(first)))
        section.items += [_placed(item, section.where, None) for item in items]
    section.items += [replace(t, shown=not view and len(t.rows) <= 30) for t in number_tables(jobs)]
    if checks := [check for found in jobs.values() for check in labelled(found, "checks")]:
        section.items.append(tables.of_checks(checks))
    section.items += _facts(jobs, skip=_DRAWN if view else ())
    return section


def _add_remarks(section: Section, key: str, found: Record) -> None:
    at = f"{numbers.label_text(found['sweep'])}: " if found.get("sweep") else ""
    if found["status"] != "ok":
        section.problems.append(f"{at}{found['status'].capitalize()}. {found['reason']}")
    for finding in found["findings"]:
        (section.alarms if finding["alarm"] else section.notes).append(at + finding["text"])
    section.omitted += [
        f"{at}{each['what']}: {each['reason'].rstrip('.')}." for each in found["omitted"]
    ]
    section.files += [f"{key}/{name}" for name in ("record.json", *found["artifacts"])]


def _facts(jobs: dict[str, Record], skip: tuple[str, ...]) -> list[Table]:
    own: dict[str, list[dict[str, object]]] = defaultdict(list)
    for found in jobs.values():
        point = point_labels(found)
        for title, rows in found["tables"].items() if found["status"] != "crashed" else ():
            own[title] += [point | row for row in rows]
        for row in labelled(found, "rows"):
            what = {"metric": row["metric"], "labels": numbers.label_text(row["labels"])}
            own["Warnings on the timings"] += [
                what | {"warning": w} for w in row.get("warnings", [])
            ]
        for part in found["environment"].get("parts", []):
            given = {"device": part["device"], "preset": part["preset"]} | part["params"]
            own["Parameters"] += [
                point | {"parameter": k, "value": str(v)} for k, v in given.items() if v is not None
            ]
            own["Ranks"] += [point | rank for rank in part.get("ranks", [])]
    return [
        tables.of_facts(title, rows) for title, rows in own.items() if rows and title not in skip
    ]


def _placed(item: Item, where: str, device: str | None) -> Item:
    """Every figure says where it ran. So does all else, where a job ran on two types of device."""
    if isinstance(item, Plot):
        name = f"{device}-{item.name}" if device else item.name
        return replace(item, name=name, caption=f"{item.caption} On {where}.")
    if device is None:
        return item
    return (
        f"On {device}: {item}"
        if isinstance(item, str)
        else replace(item, title=f"{item.title} (on {device})")
    )
