"""The summary that ends a run in the terminal, and whether the run succeeded."""

from collections import defaultdict
from collections.abc import Sequence

from torchrig.core import record
from torchrig.core.errors import counted
from torchrig.report.results.records import Results, busy_note, distinct, entry_name, is_forecast
from torchrig.study import report_freshness
from torchrig.study.config.jobs import Job, Study

MOST_LINES = 20
MOST_WARNINGS = 3  # for each job


def headline(key: str, result: record.Record) -> str:
    """Say how a job ended, without the reasons and warnings that the summary gives."""
    if result["status"] != "ok":
        return f"{key}: {result['status'].upper()}."
    checks = len(result["checks"])
    omitted = len(result["omitted"])
    kind = "forecast number" if is_forecast(result) else "number"
    notes = [f"{result.get('duration_s', 0):.0f} s", counted(len(result["rows"]), kind)]
    if checks:
        notes.append(f"{counted(checks, 'check')} passed")
    if omitted:
        notes.append(f"{omitted} skipped")
    return f"{key}: ok ({', '.join(notes)})"


def line(key: str, result: record.Record, printed: dict[str, str] | None = None) -> str:
    """Say how a job ended, with its reason or its warnings.

    `printed` maps each warning that is already on the screen to its job. It is updated here.
    """
    if result["status"] != "ok":
        return f"{headline(key, result)} {result['reason']}"
    printed = {} if printed is None else printed
    warnings = _warnings(key, result)
    new = [text for text in warnings if text not in printed]
    repeated = [text for text in warnings if text in printed]
    shown = new[:MOST_WARNINGS]
    printed.update(dict.fromkeys(shown, key))
    if len(new) > MOST_WARNINGS:
        shown.append(f"The report has {counted(len(new) - MOST_WARNINGS, 'more warning')}.")
    if repeated:
        others = ", ".join(dict.fromkeys(printed[text] for text in repeated))
        shown.append(f"It shares {counted(len(repeated), 'warning')} with {others}.")
    return headline(key, result) + "".join(f"\n    ! {text}" for text in shown)


def _warnings(key: str, result: record.Record) -> list[str]:
    alarms = [finding["text"] for finding in result["findings"] if finding["alarm"]]
    busy = busy_note(key, result)
    if busy:
        alarms.insert(0, busy)
    return list(dict.fromkeys(alarms))


def summarize_run(study: Study, jobs: Sequence[Job], targets: set[str]) -> tuple[list[str], bool]:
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


def _read_records(study: Study, jobs: Sequence[Job]) -> dict[str, record.Record]:
    return {job.key: record.read(study.results / job.key / "record.json") for job in jobs}


def _verdicts(study: Study, jobs: Sequence[Job]) -> list[str]:
    """Return the verdicts of the entries that compare ways of training (arms) over seeds."""
    runs = Results(study.results, _read_records(study, [job for job in jobs if job.arm]))
    lines = []
    for key, result in runs.reported.items():
        lines += [f"{key}: {verdict['text']}" for verdict in result["tables"].get("Verdicts", [])]
    return lines


def describe_reuse(notes: dict[str, str]) -> list[str]:
    """Say which results were restored from history, or measured on another machine."""
    entries_by_note = defaultdict(list)
    for key, note in notes.items():
        entries_by_note[note].append(entry_name(key))
    return [
        f"Kept {', '.join(distinct(entries))}: {note}." for note, entries in entries_by_note.items()
    ]


def summarize(study: Study, jobs: Sequence[Job]) -> tuple[list[str], bool]:
    """Return lines that describe `jobs`, and whether none of them crashed or failed."""
    records = _read_records(study, jobs)
    failed = [key for key in records if records[key]["status"] in ("failed", "crashed")]
    warned = [key for key in records if key not in failed and _warnings(key, records[key])]

    shown = list(records) if len(records) <= MOST_LINES else [*failed, *warned][:MOST_LINES]
    printed: dict[str, str] = {}
    lines = [f"  {line(key, records[key], printed)}" for key in shown]
    if len(shown) < len(records):
        lines.append(f"  {len(records)} jobs, of which {len(failed)} failed or crashed")
        if warned:
            lines[-1] += f", and {len(warned)} had warnings"

    for key in failed[:MOST_LINES]:
        log = study.results / key / "attempts" / records[key].get("attempt", "") / "log.txt"
        if records[key]["status"] == "crashed" and log.exists():
            lines.append(f"Log: {log}")

    environments = [result["environment"] for result in records.values() if not is_forecast(result)]
    started = [environment for environment in environments if "device" in environment]
    lines += sorted(set(map(_describe_place, started)))
    return lines, not failed


def _describe_place(environment: dict[str, object]) -> str:
    """Say on which device and in which runtime a job ran."""
    text = f"Ran on {environment['device']}"
    if environment["device"] == "cpu" and environment.get("gpus"):
        text += " (the GPU was not used)"
    runtime = environment.get("runtime")
    text += ", on the host, not in a container" if runtime == "host" else f", in {runtime}"
    if environment.get("runtime_note"):
        text += f" ({environment['runtime_note']})"
    return f"{text}."
