"""Checks that an archive's report, paper files and metadata follow from its records.

They are drawn again by this torchrig, and never by the archive's code. Another release or another
matplotlib draws other bytes, so less can be checked then. `CheckResult.unchecked` lists the rest.
"""

import base64
import re
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.report import paper
from torchrig.report.build import write_report
from torchrig.report.file_sets import LISTING
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results
from torchrig.study.publish import metadata

_PICTURE = re.compile(rb'src="data:image/png;base64,([^"]*)"')


@dataclass
class CheckResult:
    """What is wrong in one part of an archive, and what could not be checked there."""

    problems: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def libraries() -> dict[str, str]:
    """Return the versions of the libraries that a figure's bytes depend on."""
    from matplotlib import ft2font

    versions = {name: version(name) for name in ("matplotlib", "pillow", "fonttools")}
    return versions | {"freetype": ft2font.__freetype_version__, "zlib": zlib.ZLIB_RUNTIME_VERSION}


def is_of_this_release(folder: Path) -> bool:
    """Say whether an archive has our code. Version numbers would not tell two commits apart."""

    def code(package: Path) -> dict[str, bytes]:
        return {name: file.read_bytes() for name, file in locations.code_files(package).items()}

    return code(folder / "code/src/torchrig") == code(locations.PACKAGE)


def check(
    results: Results, manifest: dict[str, Any], about: metadata.Citation, *, same_release: bool
) -> CheckResult:
    """Compare the generated files that the archive holds with the same files drawn again."""
    held = _read_generated_files(results)
    findings = CheckResult(problems=_mismatched_figures(held))
    if not same_release:
        _check_tables(results, manifest, held, findings)
        return findings

    expected = _redraw(results)
    other_libraries = _other_libraries(manifest)
    if other_libraries:
        findings.unchecked.append(
            f"what its figures show, since they were drawn with {other_libraries}. Their names,"
            " titles and captions were checked"
        )
        held = _without_pictures(held)
        expected = _without_pictures(expected)
    findings.problems += _differences(held, expected, prefix="results/")

    folder = results.folder.parent
    expected = _rewrite_metadata(folder, results, about, manifest)
    held = {name: (folder / name).read_bytes() for name in expected if (folder / name).is_file()}
    findings.problems += _differences(held, expected, prefix="")
    return findings


def _read_generated_files(results: Results) -> dict[str, bytes]:
    """Read everything under results/, except the records and their artifacts."""
    measured: set[str] = set()
    for key, record in results.records.items():
        measured |= {f"{key}/{name}" for name in ("record.json", *record["artifacts"])}
    files = archive_zip.files_of(results.folder)
    return {name: path.read_bytes() for name, path in files.items() if name not in measured}


def _redraw(results: Results) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="torchrig-redraw-") as scratch:
        write_report(results, Path(scratch))
        with suppress(RigError):  # a claim or a figure picks no row, which the report now says
            paper.write_paper(results, Path(scratch, "paper"))
        files = archive_zip.files_of(Path(scratch)).items()
        return {name: path.read_bytes() for name, path in files if path.name != LISTING}


def _rewrite_metadata(
    folder: Path, results: Results, about: metadata.Citation, manifest: dict[str, Any]
) -> dict[str, bytes]:
    """Return the README, the citation files and the RO-Crate, as they should be."""
    day = metadata.day_of(results)
    sizes = {
        name: path.stat().st_size
        for name, path in archive_zip.files_of(folder).items()
        if name not in (archive_zip.SUMS, metadata.CRATE)
    }
    texts = metadata.citation_files(about, results, day, manifest)
    texts[metadata.CRATE] = metadata.crate(about, results, day, sizes)
    return {name: text.encode() for name, text in texts.items()}


def _other_libraries(manifest: dict[str, Any]) -> str:
    """Name the drawing libraries whose versions differ from the archive's. Empty if none does."""
    theirs = manifest.get("drawn_with", {})
    return ", ".join(
        f"{name} {theirs.get(name, 'of an unknown version')} (here {ours})"
        for name, ours in libraries().items()
        if theirs.get(name) != ours
    )


def _without_pictures(files: dict[str, bytes]) -> dict[str, bytes]:
    return {
        name: b"" if name.endswith((".png", ".pdf")) else _PICTURE.sub(b"", data)
        for name, data in files.items()
    }


def _differences(held: dict[str, bytes], expected: dict[str, bytes], prefix: str) -> list[str]:
    names = [name for name in sorted(held | expected) if held.get(name) != expected.get(name)]
    return [f"Does not follow from the records: {prefix}{name}" for name in names]


def _mismatched_figures(held: dict[str, bytes]) -> list[str]:
    """Check that report.md links every figure file, and that report.html embeds the same ones.

    This holds for an archive of any release. Return the problem, if there is one.
    """
    links = re.findall(rb"(?m)^!\[.*\]\((figures/[\w-]+\.png)\)$", held.get("report.md", b""))
    linked = [link.decode() for link in links]
    figure_files = {name for name in held if name.startswith("figures/")}
    pictures = [base64.b64encode(held.get(name, b"")) for name in linked]
    if set(linked) == figure_files and pictures == _PICTURE.findall(held.get("report.html", b"")):
        return []
    return ["The figures in results/report.html are not those in results/figures/."]


def _check_tables(
    results: Results, manifest: dict[str, Any], held: dict[str, bytes], findings: CheckResult
) -> None:
    """Check another release's archive, of which only the tables can be redrawn."""
    unchecked = ["the text of report.html and report.md", "what its figures show", "their captions"]
    unchecked += ["paper/setup.tex and appendix.tex", "README.md and the citation files"]
    layout = manifest.get("table_layout")
    expected = {"summary.csv": paper.summary_file(results, layout).encode()}

    if paper.can_redraw(results, layout):
        for name, text in paper.number_files(results, layout).items():
            expected[f"paper/{name}"] = text.encode()
        names = [name for name in held if name in expected or name.startswith("paper/tables/")]
    else:
        unchecked.append("paper/tables/ and numbers.tex")
        names = [name for name in held if name in expected]

    for name in names:
        # Earlier releases had no LaTeX for letters such as the Greek ones, and wrote a code such
        # as [U+03B1] instead. A table with such a code may rightly differ, and is left unchecked.
        if name in expected and b"{[}U+" in held[name] and held[name] != expected[name]:
            unchecked.append(name)
            expected[name] = held[name]

    held_tables = {name: held[name] for name in names}
    findings.problems += _differences(held_tables, expected, prefix="results/")
    findings.unchecked.append(f"{'; '.join(unchecked)}. Another release of torchrig wrote them")
