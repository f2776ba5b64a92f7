"""Checks an archive from its data alone, and on request measures its study again."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.core.secret_values import Secrets
from torchrig.params import HUB_PINS
from torchrig.report import claims, diff
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results
from torchrig.study.config.reading import load_settings
from torchrig.study.publish import not_held, verify_inputs, verify_outputs, verify_statistics
from torchrig.study.publish.metadata import Citation

MOST_NAMED = 40
LinePrinter = Callable[[str], None]


def verify(
    archive: Path,
    say: LinePrinter,
    *,
    rerun: bool = False,
    config: Sequence[str] = (),
    files: Path | None = None,
) -> bool:
    """Check an archive, print what was found through `say`, and return whether all is well.

    For a rerun, `config` has overrides as `--config` takes them, and `files` is a folder with the
    files that the archive does not hold.
    """
    with tempfile.TemporaryDirectory(prefix="torchrig-verify-") as scratch:
        folder = Path(scratch)
        manifest = archive_zip.unpack(archive, folder)
        file_count = len(archive_zip.files_of(folder)) - 1  # without the list of checksums
        intact = f"Checksums: all {file_count} files match."
        if not _report_check(say, archive_zip.tampering(folder), success=intact):
            return False

        results = archive_zip.results_in(folder, manifest)
        try:
            is_consistent = _check_consistency(results, manifest, say)
            claims_hold = _judge_claims(results, say)
            for line in not_held.needs(manifest):
                say(line)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RigError(f"{archive} holds a malformed record or claim: {error!r}") from None

    if not is_consistent:
        return False
    if rerun and not _rerun(archive, results, manifest, say, config, files):
        return False
    return claims_hold


def _check_consistency(results: Results, manifest: dict[str, Any], say: LinePrinter) -> bool:
    """Check that the statistics, the config, the code and the report agree with the records."""
    count = sum(bool(row.get("samples")) for _, _, row in results.rows())
    statistics_agree = _report_check(
        say,
        list(verify_statistics.disagreements(results)),
        success=f"Statistics: {count} recomputed from their raw samples.",
    )

    folder = results.folder.parent
    try:
        settings = load_settings([folder / "study/config/config.yaml"])
    except RigError as error:
        say(f"Its config cannot be read. {error}")
        return False

    about = Citation(settings.archive.title, settings.archive.authors, settings.archive.license)
    same_release = verify_outputs.is_of_this_release(folder)
    inputs = verify_inputs.check(results, settings, manifest, same_release=same_release)
    outputs = verify_outputs.check(results, manifest, about, same_release=same_release)

    inputs_agree = _report_check(
        say, inputs.problems, success="Config, code and data: as the records give them."
    )
    redrawn = "Report, tables and paper files" if same_release else "Tables"
    outputs_agree = _report_check(
        say, outputs.problems, success=f"{redrawn}: redrawn from the records."
    )
    for text in [*outputs.unchecked, *inputs.unchecked]:
        say(f"Not checked: {text}.")
    return statistics_agree and inputs_agree and outputs_agree


def _report_check(say: LinePrinter, problems: list[str], success: str) -> bool:
    """Print a check's problems, or else the line `success`. Return whether it passed."""
    if not problems:
        say(success)
        return True
    for problem in problems[:MOST_NAMED]:
        say(problem)
    if len(problems) > MOST_NAMED:
        say(f"... and {len(problems) - MOST_NAMED} more.")
    return False


def _judge_claims(results: Results, say: LinePrinter, incomparable: Mapping[str, str] = {}) -> bool:
    """Print each claim's verdict, and return whether all hold and no job failed.

    `incomparable` maps an entry to the reason why its claims cannot be judged.
    """
    judgements = []
    for judgement in claims.judge_all(results):
        reason = incomparable.get(judgement.claim["experiment"])
        if reason:
            judgement = replace(judgement, verdict=claims.INCONCLUSIVE, reason=reason)
        judgements.append(judgement)

    failures = [
        f"{key}: {job['status']}. {job['reason']}"
        for key, job in results.records.items()
        if job["status"] in ("failed", "crashed")
    ]
    for line in [*failures, *map(str, judgements)]:
        say(line)
    return not failures and all(judgement.verdict == claims.HOLDS for judgement in judgements)


def _rerun(
    archive: Path,
    before: Results,
    manifest: dict[str, Any],
    say: LinePrinter,
    config: Sequence[str],
    files: Path | None,
) -> bool:
    """Run the archived study again, and return whether its claims still hold and no job failed.

    The rerun's folder is kept, so that its report can be read.
    """
    folder = Path(tempfile.mkdtemp(prefix="torchrig-rerun-"))
    unpacked = archive_zip.open_intact(archive, folder)
    try:
        # This raises if the environment lacks a secret that a job's parameters name.
        Secrets({}).require([job["params"] for job in before.records.values()])
        changed_data = not_held.supply(manifest, files, folder / "study")
    except RigError:
        shutil.rmtree(folder)
        raise

    say(f"\nThis now runs the archive's own code, with your permissions, in {folder}.")
    out = folder / "rerun"
    _run_snakemake(folder, out, config, before)

    record_files = {key: out / key / "record.json" for key in before.records}
    absent = [key for key, file in record_files.items() if not file.is_file()]
    if absent:
        raise RigError(f"The rerun left no record of {', '.join(absent[:5])}. Its output is above.")
    records = {key: record.read(file) for key, file in record_files.items()}
    after = replace(unpacked, folder=out, records=records)

    say("\nHow this run differs from the archived one:")
    differences = [
        f"{fact}: {then} -> {now}" for fact, then, now in diff.environments(before, after)
    ]
    differences += [f"{name}: other content" for name in changed_data]
    for line in differences or ["in nothing that the records hold"]:
        say(f"  {line}")

    say(f"The rerun, whose report is {out / 'report.html'}:")
    incomparable = _incomparable_entries(before, after)
    if changed_data:
        incomparable |= dict.fromkeys(after.entries(), f"it read another {changed_data[0]}")
    return _judge_claims(after, say, incomparable)


def _run_snakemake(folder: Path, out: Path, config: Sequence[str], before: Results) -> None:
    """Run an unpacked archive's study with its own torchrig, and with the same hub revisions."""
    search_path = [folder / "code/src", *archive_zip.python_path(folder)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    search_path += [Path(entry) for entry in inherited if entry]

    revisions: dict[str, str] = {}
    for job in before.records.values():
        revisions |= _hub_revisions(job)
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        HUB_PINS: json.dumps(revisions),
    }

    command = [sys.executable, "-P", "-m", "snakemake", "--cores", "1", "report"]
    command += ["--config", f"results={out}", *config]
    subprocess.run(command, cwd=folder / "study", env=variables, stdin=subprocess.DEVNULL)


def _incomparable_entries(before: Results, after: Results) -> dict[str, str]:
    """Return the reason for each entry whose rerun measured other work than the archive did."""
    reasons = {}
    for key, now in after.records.items():
        then = before.records[key]
        revisions = _hub_revisions(now)
        preset = now["environment"].get("preset")
        if preset is not None and preset != then["environment"].get("preset"):
            reasons[now["name"]] = "it ran with another preset, and so other sizes"
        elif revisions and revisions != _hub_revisions(then):  # release 0.1.0's code takes no pins
            reasons[now["name"]] = "it ran with another revision of a hub model"
    return reasons


def _hub_revisions(job: record.Record) -> dict[str, str]:
    return dict((job.get("inputs") or {}).get("hub revisions", {}))
