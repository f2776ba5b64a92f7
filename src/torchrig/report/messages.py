"""Collects what a reader must be told about the jobs: problems, alarms, notes and omissions.

A problem says why a job failed, crashed or was skipped. An alarm is a finding that the reader must
not miss, and a note is any other finding. An omission names what a job left out, and says why.

Each section lists the messages of its own jobs. The most important alarms also move to the top of
the page, where they are called warnings.
"""

from torchrig.core import formatting
from torchrig.core.record import IMPOSSIBLE, Record, Row, doubt
from torchrig.report.document import Section
from torchrig.report.results.records import (
    Results,
    busy_note,
    distinct,
    entry_name,
    how_to_measure_again,
    labelled,
)

MOST_NOTES = 40
MOST_WARNINGS = 9
_MOST_BUSY_JOBS = 2  # if more jobs ran on a busy machine, they share one warning


def add_to_section(section: Section, jobs: dict[str, Record]) -> None:
    """Adds the jobs' messages to their section, without repeats and up to a limit."""
    for key, record in jobs.items():
        _add_job(section, key, record)

    for texts in (section.problems, section.alarms, section.notes, section.omitted):
        texts[:] = distinct(texts)
        if len(texts) > MOST_NOTES:
            texts[MOST_NOTES:] = [f"... and {len(texts) - MOST_NOTES} more, in the records."]


def _add_job(section: Section, key: str, record: Record) -> None:
    prefix = f"{formatting.label_text(record['sweep'])}: " if record.get("sweep") else ""
    if record["status"] != "ok":
        section.problems.append(f"{prefix}{record['status'].capitalize()}. {record['reason']}")

    for finding in record["findings"]:
        texts = section.alarms if finding["alarm"] else section.notes
        texts.append(prefix + finding["text"])
    section.alarms += [prefix + alarm for alarm in _alarms_about_rows(key, record)]

    for omission in record["omitted"]:
        section.omitted.append(f"{prefix}{omission['what']}: {omission['reason'].rstrip('.')}.")

    job_files = [f"{key}/{name}" for name in ("record.json", *record["artifacts"])]
    section.files += record.get("files", job_files)


def _alarms_about_rows(key: str, record: Record) -> list[str]:
    """Returns the alarms about values that are from a busy machine, not finite, or impossible."""
    alarms = []
    rows = labelled(record, "rows")
    note = busy_note(key, record)
    if note:
        alarms.append(note)

    # Only the record that joins the runs of arms and seeds has `files`. Its verdict says itself
    # which runs gave NaN, or never reached the target.
    is_verdict_on_runs = "files" in record
    not_finite = [row for row in rows if row["value"] is None]
    if not_finite and not is_verdict_on_runs:
        alarms.append(_describe_not_finite(not_finite))

    for row in rows:
        warning = doubt(row, (IMPOSSIBLE,))
        if warning:
            alarms.append(f"{row['metric']} ({formatting.label_text(row['labels'])}) is {warning}.")
    return alarms


def _describe_not_finite(rows: list[Row]) -> str:
    first, *others = rows
    labels = formatting.label_text(first["labels"]) or "no labels"
    more = f", and so are {len(others)} more" if others else ""
    return f"{first['metric']} ({labels}) is NaN or infinite{more}."


def move_alarms_to_top(results: Results, sections: list[Section]) -> list[str]:
    """Returns the warnings for the top of the page, and notes in each section which alarms moved.

    The warnings name the jobs that a busy machine disturbed, and then each section's first alarm.
    """
    busy_notes = {}
    for key, record in results.records.items():
        note = busy_note(key, record)
        if note:
            busy_notes[key] = note

    busy_alarms = []
    first_alarms = []
    for section in sections:
        about_busy = [text for text in section.alarms if text.endswith(tuple(busy_notes.values()))]
        busy_alarms += [(section, text) for text in about_busy]
        others = [text for text in section.alarms if text not in about_busy]
        if others:
            first_alarms.append((section, others[0]))

    if len(busy_notes) <= _MOST_BUSY_JOBS:
        return _quote_alarms(busy_alarms + first_alarms, limit=MOST_WARNINGS)

    entries = distinct(map(entry_name, busy_notes))
    shared_warning = (
        f"Numbers of {', '.join(entries)} came from a busy machine, are marked, and may be far"
        f" off. {how_to_measure_again(entries)}"
    )
    return [shared_warning, *_quote_alarms(first_alarms, limit=MOST_WARNINGS - 1)]


def _quote_alarms(alarms: list[tuple[Section, str]], limit: int) -> list[str]:
    """Turns up to `limit` alarms into warnings, and adds each to its section's `alarms_at_top`.

    The last warning from a section says how many more alarms that section has.
    """
    for section, text in alarms[:limit]:
        section.alarms_at_top.append(text)

    warnings = []
    for section, text in alarms[:limit]:
        warning = f"{section.name}: {text}"
        left_below = len(section.alarms) - len(section.alarms_at_top)
        if left_below and text == section.alarms_at_top[-1]:
            warning += f" ({left_below} more below.)"
        warnings.append(warning)
    if len(alarms) > limit:
        warnings.append(f"... and {len(alarms) - limit} more, below.")
    return warnings
