"""Checks an archive from its data alone, and on request measures its study again."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchrig import metrics, record
from torchrig.archive import container
from torchrig.errors import RigError
from torchrig.record import Row
from torchrig.report import claims, diff, numbers, paper, tables
from torchrig.results.records import Results

MOST_NAMED = 40
Say = Callable[[str], None]


def verify(archive: Path, say: Say, *, rerun: bool = False, config: Sequence[str] = ()) -> bool:
    with tempfile.TemporaryDirectory(prefix="torchrig-verify-") as scratch:
        manifest = container.unpack(archive, folder := Path(scratch))
        if not _passes(
            say,
            container.tampering(folder),
            f"Checksums: all {len(container.files_of(folder)) - 1} files match.",
        ):
            return False
        found = container.results_in(folder, manifest)
        try:
            count = sum(bool(row.get("samples")) for _, _, row in found.rows())
            agrees = _passes(
                say,
                list(_disagreements(found)),
                f"Statistics: {count} recomputed from their raw samples.",
            )
            agrees &= _passes(
                say, list(_stale_tables(found, manifest, say)), "Tables: redrawn from the records."
            )
            holds = _judge(found, say)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise RigError(f"{archive} holds a malformed record or claim: {error!r}") from None
    if not agrees:
        return False
    if rerun and not _rerun(archive, found, say, config):
        return False
    return holds


def _passes(say: Say, problems: list[str], otherwise: str) -> bool:
    for line in problems[:MOST_NAMED] or [otherwise]:
        say(line)
    if len(problems) > MOST_NAMED:
        say(f"... and {len(problems) - MOST_NAMED} more.")
    return not problems


def _disagreements(found: Results) -> Iterator[str]:
    for key, each in found.records.items():
        for row in each["rows"]:
            if not _follows(row):
                yield (
                    f"Does not follow from its samples: {key}: {row['metric']}"
                    f" ({numbers.label_text(row['labels'])})"
                )
        for check in each["checks"]:
            within = check["error"] is not None and check["error"] <= check["tolerance"]
            if check["passed"] != (within != check["control"]):
                yield f"Does not follow from its error: {key}: check {check['name']!r}"
        if each["status"] == "ok" and not all(check["passed"] for check in each["checks"]):
            yield f"{key} is marked ok, with a check that did not pass."


def _follows(row: Row) -> bool:
    if not row.get("samples"):
        return row.get("low") is None and row.get("high") is None
    discrete = row.get("interval") == metrics.RANGE
    again = metrics.summarize(row["samples"], row.get("runs"), discrete=discrete)
    size = max(map(abs, row["samples"]))
    pairs: list[tuple[Any, Any]] = [
        (again[name], row.get(name)) for name in ("value", "low", "high")
    ]
    same = all(
        a is b if a is None or b is None else math.isclose(a, b, abs_tol=1e-12 * size)
        for a, b in pairs
    )
    verdict = metrics.verdict({**row, **again})
    return same and row.get("verdict", verdict) == verdict


def _stale_tables(found: Results, manifest: dict[str, object], say: Say) -> Iterator[str]:
    expected = {"summary.csv": tables.summary_csv(found)}
    if paper.can_redraw(found, manifest.get("table_layout")):
        expected |= {f"paper/{name}": text for name, text in paper.number_files(found).items()}
    else:
        say("The paper's tables have another release's layout, so only summary.csv is redrawn.")
    for name, text in expected.items():
        if not (path := found.folder / name).is_file() or path.read_bytes() != text.encode():
            yield f"Does not follow from the records: results/{name}"


def _judge(found: Results, say: Say, incomparable: Sequence[str] = ()) -> bool:
    judged = [
        (
            replace(
                each,
                verdict=claims.INCONCLUSIVE,
                reason="it ran with another preset, and so other sizes",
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


def _rerun(archive: Path, before: Results, say: Say, config: Sequence[str]) -> bool:
    """In a folder that stays, so that the new report can be read."""
    folder = Path(tempfile.mkdtemp(prefix="torchrig-rerun-"))
    unpacked = container.open_intact(archive, folder)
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
    search_path = [folder / "code/src", *container.python_path(folder)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, search_path))}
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
    for line in differences or ["in nothing that the records hold"]:
        say(f"  {line}")
    presets = [
        {k: r["environment"].get("preset") for k, r in side.records.items()}
        for side in (before, after)
    ]
    resized = [
        after.records[key]["name"]
        for key in after.records
        if presets[1][key] not in (presets[0][key], None)
    ]
    say(f"The rerun, whose report is {out / 'report.html'}:")
    return _judge(after, say, resized)
