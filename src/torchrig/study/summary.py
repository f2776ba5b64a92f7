"""The summary that ends a run in the terminal, and whether the run succeeded."""

from collections import defaultdict
from collections.abc import Sequence

from torchrig.core import record
from torchrig.core.errors import counted
from torchrig.report.results.records import Results, busy_note, is_forecast
from torchrig.study import report_freshness
from torchrig.study.config.jobs import Job, Study

MOST_LINES = 20
MOST_WARNINGS = 3  # for each job


def headline(key: str, found: record.Record) -> str:
    """Say how a job ended, without the reasons and warnings that the summary gives."""
    if found["status"] != "ok":
        return f"{key}: {found['status'].upper()}."
    checks, omitted = len(found["checks"]), len(found["omitted"])
    kind = "forecast number" if is_forecast(found) else "number"
    notes = [f"{found.get('duration_s', 0):.0f} s", counted(len(found["rows"]), kind)]
    if checks:
        notes.append(f"{counted(checks, 'check')} passed")
    if omitted:
        notes.append(f"{omitted} skipped")
    return f"{key}: ok ({', '.join(notes)})"


def line(key: str, found: record.Record, printed: dict[str, str] | None = None) -> str:
    """Say how a job ended, with its reason or its warnings.

    `printed` maps each warning that is already on the screen to its job. It is updated here.
    """
    if found["status"] != "ok":
        return f"{headline(key, found)} {found['reason']}"
    printed = {} if printed is None else printed
    warnings = _warnings(key, found)
    new = [text for text in warnings if text not in printed]
    shown = new[:MOST_WARNINGS]
    printed.update(dict.fromkeys(shown, key))
    if len(new) > MOST_WARNINGS:
        shown.append(f"The report has {counted(len(new) - MOST_WARNINGS, 'more warning')}.")
    if repeated := [text for text in warnings if text not in new]:
        others = ", ".join(dict.fromkeys(printed[text] for text in repeated))
        shown.append(f"It shares {counted(len(repeated), 'warning')} with {others}.")
    return headline(key, found) + "".join(f"\n    ! {text}" for text in shown)


def _warnings(key: str, found: record.Record) -> list[str]:
    alarms = [finding["text"] for finding in found["findings"] if finding["alarm"]]
    if busy := busy_note(key, found):
        alarms.insert(0, busy)
    return list(dict.fromkeys(alarms))


def of_run(study: Study, jobs: Sequence[Job], targets: set[str]) -> tuple[list[str], bool]:
    """Return the jobs' summary followed by what the targets wrote, and whether all went well."""
    lines, ok = summarize(study, jobs)
    lines += _verdicts(study, jobs)
    if targets & {"all", "report"}:
        notes, problems = report_freshness.closing_lines(study)
        lines += [*notes, *problems, f"Report: {study.results / 'report.html'}"]
        ok = ok and not problems
    elif jobs and (study.results / "report.html").exists() and "paper" not in targets:
        lines.append("The report and any paper files change only with the target `report`.")
    if "paper" in targets:
        lines.append(f"Paper files: {study.results / 'paper'}")
    return lines, ok


def _verdicts(study: Study, jobs: Sequence[Job]) -> list[str]:
    keys = [job.key for job in jobs if job.arm]
    runs = Results(study.results, {k: record.read(study.results / k / "record.json") for k in keys})
    return [
        f"{key}: {line['text']}"
        for key, found in runs.reported.items()
        for line in found["tables"].get("Verdicts", [])
    ]


def of_reuse(notes: dict[str, str]) -> list[str]:
    """Say which results were restored from history, or measured on another machine."""
    entries = defaultdict(list)
    for key, note in notes.items():
        entries[note].append(key.partition("/")[0])
    return [f"Kept {', '.join(dict.fromkeys(names))}: {note}." for note, names in entries.items()]


def summarize(study: Study, jobs: Sequence[Job]) -> tuple[list[str], bool]:
    """Return lines that describe `jobs`, and whether none of them crashed or failed."""
    found = {job.key: record.read(study.results / job.key / "record.json") for job in jobs}
    bad = [key for key, each in found.items() if each["status"] in ("failed", "crashed")]
    warned = [key for key, each in found.items() if key not in bad and _warnings(key, each)]
    shown = list(found) if len(found) <= MOST_LINES else [*bad, *warned][:MOST_LINES]
    printed: dict[str, str] = {}
    lines = [f"  {line(key, found[key], printed)}" for key in shown]
    if len(shown) < len(found):
        lines.append(f"  {len(found)} jobs, of which {len(bad)} failed or crashed")
        if warned:
            lines[-1] += f", and {len(warned)} had warnings"
    for key in bad[:MOST_LINES]:
        log = study.results / key / "attempts" / found[key].get("attempt", "") / "log.txt"
        if found[key]["status"] == "crashed" and log.exists():
            lines.append(f"Log: {log}")
    places = {_place(each["environment"]) for each in found.values() if not is_forecast(each)}
    return [*lines, *sorted(places - {""})], not bad


def _place(environment: dict[str, object]) -> str:
    if "device" not in environment:
        return ""
    runtime, note = environment.get("runtime"), environment.get("runtime_note")
    where = "on the host, not in a container" if runtime == "host" else f"in {runtime}"
    unused = environment["device"] == "cpu" and environment.get("gpus")
    return (
        f"Ran on {environment['device']}{' (the GPU was not used)' if unused else ''}, "
        f"{where}{f' ({note})' if note else ''}."
    )
