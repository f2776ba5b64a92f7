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
    """`files` is a folder with the files that a rerun needs, and that the archive does not hold."""
    with tempfile.TemporaryDirectory(prefix="torchrig-verify-") as scratch:
        manifest = archive_zip.unpack(archive, folder := Path(scratch))
        if not _passes(
            say,
            archive_zip.tampering(folder),
            f"Checksums: all {len(archive_zip.files_of(folder)) - 1} files match.",
        ):
            return False
        found = archive_zip.results_in(folder, manifest)
        try:
            agrees = _agrees_with_itself(found, manifest, say)
            holds = _judge(found, say)
            for line in not_held.needs(manifest):
                say(line)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RigError(f"{archive} holds a malformed record or claim: {error!r}") from None
    if not agrees:
        return False
    if rerun and not _rerun(archive, found, manifest, say, config, files):
        return False
    return holds


def _agrees_with_itself(found: Results, manifest: dict[str, Any], say: LinePrinter) -> bool:
    count = sum(bool(row.get("samples")) for _, _, row in found.rows())
    recomputed = f"Statistics: {count} recomputed from their raw samples."
    agrees = _passes(say, list(verify_statistics.disagreements(found)), recomputed)
    try:
        settings = load_settings([found.folder.parent / "study/config/config.yaml"])
    except RigError as error:
        say(f"Its config cannot be read. {error}")
        return False
    about = Citation(settings.archive.title, settings.archive.authors, settings.archive.license)
    same_release = verify_outputs.is_of_this_release(found.folder.parent)
    inputs = verify_inputs.check(found, settings, manifest, same_release=same_release)
    outputs = verify_outputs.check(found, manifest, about, same_release=same_release)
    agrees &= _passes(say, inputs.problems, "Config, code and data: as the records give them.")
    what = "Report, tables and paper files" if same_release else "Tables"
    agrees &= _passes(say, outputs.problems, f"{what}: redrawn from the records.")
    for text in [*outputs.unchecked, *inputs.unchecked]:
        say(f"Not checked: {text}.")
    return agrees


def _passes(say: LinePrinter, problems: list[str], otherwise: str) -> bool:
    for line in problems[:MOST_NAMED] or [otherwise]:
        say(line)
    if len(problems) > MOST_NAMED:
        say(f"... and {len(problems) - MOST_NAMED} more.")
    return not problems


def _judge(found: Results, say: LinePrinter, incomparable: Mapping[str, str] = {}) -> bool:
    """Print each claim's verdict, and return whether all hold and no job failed.

    `incomparable` maps an entry to the reason why its claims cannot be judged.
    """
    judged = [
        (
            replace(
                each,
                verdict=claims.INCONCLUSIVE,
                reason=incomparable[each.claim["experiment"]],
            )
            if each.claim["experiment"] in incomparable
            else each
        )
        for each in claims.judge_all(found)
    ]
    bad = {
        key: each for key, each in found.records.items() if each["status"] in ("failed", "crashed")
    }
    for line in [
        *(f"{key}: {each['status']}. {each['reason']}" for key, each in bad.items()),
        *map(str, judged),
    ]:
        say(line)
    return not bad and all(each.verdict == claims.HOLDS for each in judged)


def _rerun(
    archive: Path,
    before: Results,
    manifest: dict[str, Any],
    say: LinePrinter,
    config: Sequence[str],
    files: Path | None,
) -> bool:
    """Run the archived study again, in a folder that is kept so that its report can be read."""
    folder = Path(tempfile.mkdtemp(prefix="torchrig-rerun-"))
    unpacked = archive_zip.open_intact(archive, folder)
    try:
        Secrets({}).require([each["params"] for each in before.records.values()])
        other_data = not_held.supply(manifest, files, folder / "study")
    except RigError:
        shutil.rmtree(folder)
        raise
    say(f"\nThis now runs the archive's own code, with your permissions, in {folder}.")
    out = folder / "rerun"
    command = [
        sys.executable,
        "-P",
        "-m",
        "snakemake",
        "--cores",
        "1",
        "report",
        "--config",
        f"results={out}",
        *config,
    ]
    search_path = [folder / "code/src", *archive_zip.python_path(folder)]
    search_path += map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        HUB_PINS: json.dumps({m: at for r in before.records.values() for m, at in _hub(r).items()}),
    }
    subprocess.run(command, cwd=folder / "study", env=variables, stdin=subprocess.DEVNULL)
    if absent := [key for key in before.records if not (out / key / "record.json").is_file()]:
        raise RigError(f"The rerun left no record of {', '.join(absent[:5])}. Its output is above.")
    after = replace(
        unpacked,
        folder=out,
        records={k: record.read(out / k / "record.json") for k in before.records},
    )
    say("\nHow this run differs from the archived one:")
    differences = [
        f"{fact}: {then} -> {now}" for fact, then, now in diff.environments(before, after)
    ]
    differences += [f"{name}: other content" for name in other_data]
    for line in differences or ["in nothing that the records hold"]:
        say(f"  {line}")
    say(f"The rerun, whose report is {out / 'report.html'}:")
    incomparable = _incomparable(before, after)
    if other_data:
        incomparable |= dict.fromkeys(after.entries(), f"it read another {other_data[0]}")
    return _judge(after, say, incomparable)


def _incomparable(before: Results, after: Results) -> dict[str, str]:
    reasons = {}
    for key, now in after.records.items():
        then = before.records[key]
        if now["environment"].get("preset") not in (then["environment"].get("preset"), None):
            reasons[now["name"]] = "it ran with another preset, and so other sizes"
        elif _hub(now) and _hub(now) != _hub(then):  # release 0.1.0's code takes no pins
            reasons[now["name"]] = "it ran with another revision of a hub model"
    return reasons


def _hub(found: record.Record) -> dict[str, str]:
    return dict((found.get("inputs") or {}).get("hub revisions", {}))
